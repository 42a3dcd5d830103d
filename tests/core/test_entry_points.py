"""No public function shows a URL's credentials: in its exceptions, its warnings, its output or its files."""

import traceback
from pathlib import Path

import pandas as pd
import pytest
from stores import SECRET, make_s3_options, run_web_server
from transformers import TrainingArguments

import fastai_compactlm.all as api

CHATS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
GPT2, Loaders = "distilbert/distilgpt2", api.CompactTextDataLoaders
CALLS = {
    "source": lambda url, corpus: api.build_corpus(url, "new", tok="bytes"),
    "source as a Path": lambda url, corpus: api.build_corpus(Path(url), tok="bytes"),
    "dest": lambda url, corpus: api.build_corpus(["one"], url, tok="bytes"),
    "tok": lambda url, corpus: api.build_corpus(["one"], tok=url),
    "tiktoken": lambda url, corpus: api.build_corpus(["one"], tok=f"tiktoken:{url}"),
    "chat_template": lambda url, corpus: api.build_corpus(CHATS, tok=GPT2, chat_col="messages", chat_template=url),
    "Corpus": lambda url, corpus: api.Corpus(url),
    "Corpus of a Path": lambda url, corpus: api.Corpus(Path(url)),
    "write_corpus": lambda url, corpus: api.write_corpus(corpus, Path(url)),
    "from_csv": lambda url, corpus: Loaders.from_csv(url),
    "csv_fname": lambda url, corpus: Loaders.from_csv(".", url),
    "from_folder": lambda url, corpus: Loaders.from_folder(url),
    "from_df": lambda url, corpus: Loaders.from_df(pd.DataFrame({"text": ["one"]}), is_lm=True, tok=url),
    "from_corpus": lambda url, corpus: Loaders.from_corpus(corpus, valid=url),
    "block": lambda url, corpus: api.CompactTextBlock.from_folder(url),
    "import_corpus": lambda url, corpus: api.import_corpus(url, "new", "nanogpt", corpus.vocab),
    "export_corpus": lambda url, corpus: api.export_corpus(corpus, url, "nanogpt"),
    "learner": lambda url, corpus: api.causal_lm_learner(Loaders.from_corpus(corpus, bs=1, seq_len=2), url),
    "trainer": lambda url, corpus: api.causal_lm_trainer(url, corpus, TrainingArguments("out", use_cpu=True)),
    "evaluate_corpus": lambda url, corpus: api.evaluate_corpus(url, corpus),
    "generate_batch": lambda url, corpus: api.generate_batch(url, None, ["one"]),
    "score_continuations": lambda url, corpus: api.score_continuations(url, None, "one", ["two"]),
    "embed_corpus": lambda url, corpus: api.embed_corpus(url, corpus, "vectors.npy"),
    "build_index": lambda url, corpus: api.build_index(url, "index"),
    "open_index": lambda url, corpus: api.open_index(url),
}


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with run_web_server(tmp_path) as server:
        yield server


@pytest.mark.parametrize("name", CALLS)
def test_no_credential_is_shown_or_stored(tmp_path, web, capfd, caplog, recwarn, name):
    url = f"{web.url}/a.csv?sig={SECRET}".replace("//", f"//me:{SECRET}@")
    corpus = api.build_corpus(["one", "two"] * 5, tok="bytes")
    with pytest.raises((ValueError, OSError)) as error:
        CALLS[name](url, corpus)
    shown = [*traceback.format_exception(error.value), *capfd.readouterr(), caplog.text, *map(str, recwarn)]
    assert SECRET not in "".join([*shown, *map(str, tmp_path.rglob("*"))])


def test_an_s3_source_file_needs_no_right_to_list(tmp_path, web):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("one\ntwo")
    corpus = api.build_corpus("s3://notes/a.txt", tok="bytes", storage_options=make_s3_options(web.url))
    assert [text.text for text in corpus] == ["one", "two"]


def test_a_url_follows_the_rules_of_a_directory(tmp_path):
    url, vocab = f"memory://{tmp_path.name}", ["xxeos", "a", "b"]
    first, second = (api.write_corpus([[number]], tmp_path / str(number), vocab) for number in (1, 2))
    api.write_corpus(first, url)
    for other in (second, second[:1], list(second)):
        with pytest.raises(api.CorpusError, match=f"^{url} holds another corpus"):
            api.write_corpus(other, url)
    api.write_corpus(second, url, append=True)
    api.write_corpus(api.Corpus(url), url, compress=True)
    assert [text.text for text in api.write_corpus(second, url, append=True)] == ["a", "b"]
