import json
import os
import re
import subprocess
import sys
import traceback

import pandas as pd
import pytest
import typer
from stores import SECRET, run_web_server

from fastai_compactlm.cli.app import app, main
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.summary import compute_padding_fractions
from fastai_compactlm.store.write import write_corpus


def run_python(code, *args, **env):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | env, check=False)


MAIN = "from fastai_compactlm.cli import main; main()"


@pytest.fixture
def reviews(tmp_path, paragraphs):
    texts = [None, *paragraphs[:60]]
    pd.DataFrame({"text": texts, "label": range(len(texts))}).to_csv(tmp_path / "reviews.csv", index=False)
    return tmp_path / "reviews.csv"


def test_build_equals_the_function(run, reviews):
    output = run("build", reviews, "corpus", "--keep-cols", "label", "--min-freq", 2, "--compress")
    expected = build_corpus(reviews, min_freq=2)
    assert list(Corpus("corpus")) == list(expected) and f"{expected.n_tokens:,}" in output
    summary = json.loads(run("info", "corpus", "--json"))
    assert (summary["n_docs"], summary["n_skipped"], summary["compressed"], summary["columns"]) == (
        60,
        1,
        True,
        ["label"],
    )
    assert summary["unknown_rate"] == sum(text.tokens.count("xxunk") for text in expected) / expected.n_tokens
    assert (summary["lengths"]["max"], summary["source_bytes"]) == (expected.lens.max(), reviews.stat().st_size)


def test_reading_options_and_append(run, tmp_path):
    (tmp_path / "a.dat").write_bytes('1\t"café\n'.encode("cp1252"))
    read_options = ["--format", "csv", "--header", "none", "--delimiter", r"\t", "--no-quotes", "--encoding", "cp1252"]
    assert run("build", "a.dat", "corpus", "--tok", "bytes", "--text-col", 1, "-q", *read_options) == ""
    for name in ("b.txt", "c.txt"):
        (tmp_path / name).write_bytes(b"one\ntwo")
    run("build", "b.txt", "c.txt", "corpus", "--append")
    assert [text.text for text in Corpus("corpus")] == ['"café', "one\ntwo", "one\ntwo"]
    assert run("show", "corpus", 1, "--ids", "--max-tokens", 2) == "[1] 7 tokens\n111 110 ...\n\n"


def test_build_on_a_cluster(run, reviews):
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None, threads_per_worker=1) as cluster:
        run("build", reviews, "corpus", "--tok", "bytes", "--scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 0
    assert list(Corpus("corpus")) == list(build_corpus(reviews, tok="bytes"))


@pytest.mark.parametrize(
    "args, message",
    [
        ("build gone.csv new", "gone.csv: No such file"),
        ("build reviews.csv new --tok bytes --text-col body", "Its columns are: 'text', 'label'.*--header 1"),
        ("build reviews.csv . --tok bytes", "is not a corpus"),
        ("build reviews.csv new --tok bpe", "needs a vocab size"),
        ("build reviews.csv new --vocab gone.txt", "gone.txt"),
        ("info new", "no such directory"),
        ("show corpus 60", "no document 60"),
        ("export corpus reviews.csv -f megatron", None),
        ("import reviews.csv new -f nanogpt", "--vocab"),
        ("train corpus reviews.csv", "exists already"),
    ],
)
def test_errors_are_one_line(run, reviews, args, message):
    build_corpus(reviews, "corpus", tok="bytes")
    if message is None:
        run(*args.split())
    error = run(*args.split(), fails=True)
    assert re.fullmatch(f"compactlm: error: .*{message or 'exists already'}.*", error) and not os.path.exists("new")


def test_a_repeated_single_valued_option_is_an_error_in_every_command(run):
    refused = set()
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            if option.param_type_name == "option" and not (option.multiple or option.is_flag):
                error = run(name, option.opts[0], 1, option.opts[-1], 2, fails=True)
                assert error == f"compactlm: error: {'/'.join(option.opts)} takes one value, but was given 2 times"
                refused.add((name, option.opts[0]))
    assert refused >= {("build", "--completion-col"), ("eval", "--by"), ("export", "--format"), ("show", "--count")}
    assert "--quotes/--no-quotes takes one value" in run("build", "a", "b", "--quotes", "--no-quotes", fails=True)


def test_option_values_are_not_counted_as_options(run):
    build_corpus(["a --ids -m"], "corpus", tok="bytes")
    assert "takes one value" in run("grep", "corpus", "a", "-cm1", "--max-count=1", fails=True)
    assert run("grep", "-m1", "-C", 0, "corpus", "--", "-m") == "[0:8] ...-m\n"
    assert "No such file" in run("build", "gone.txt", "new", "--separator", "--separator", fails=True)


def test_lists_and_flags_may_be_repeated(run, reviews):
    run("build", reviews, "corpus", "--tok", "bytes", "--keep-col", "label", "--keep-col", "text", "-q", "--quiet")
    assert Corpus("corpus").columns == ["label", "text"]


def test_an_option_is_suggested_only_for_a_likely_typo(run):
    assert "(Possible options: --seq-len)" in run("eval", "a", "b", "--seqlen", 3, fails=True)
    assert run("sample", "a", "b", "--steps", 3, fails=True).endswith("No such option: --steps\n")


@pytest.mark.parametrize(
    "args",
    [
        "URL",
        "info corpus URL",
        "show corpus URL",
        "info corpus --cache-dir URL",
        "export corpus URL -f nanogpt",
        "import URL new -f nanogpt --vocab corpus",
        "build reviews.csv new --tok bytes --chat-col text --chat-template URL",
        "train corpus URL",
        "eval URL corpus",
        "sample URL hello",
    ],
)
def test_no_error_shows_a_credential(run, tmp_path, reviews, monkeypatch, args):
    build_corpus(["one"], "corpus", tok="bytes")
    with run_web_server(tmp_path) as web:
        url = f"{web.url}/a.bin?sig={SECRET}".replace("//", f"//me:{SECRET}@")
        assert SECRET not in run(*args.replace("URL", url).split(), fails=True)
        monkeypatch.setenv("COMPACTLM_TRACEBACK", "1")
        with pytest.raises((Exception, SystemExit)) as error:
            main()
    assert SECRET not in "".join(traceback.format_exception(error.value))


def test_copy_does_not_replace_the_same_ids_with_another_eos(run):
    for name in ("a", "b"):
        write_corpus([[2, 2]], name, Vocab(["a", "b", "c"], name))
    assert "holds another corpus" in run("copy", "a", "b", fails=True) and Corpus("b").vocab.eos == "b"


def test_verify_names_the_damaged_file(tmp_path, reviews):
    build_corpus(reviews, tmp_path / "corpus", tok="bytes")
    tokens = next((tmp_path / "corpus").glob("tokens-*"))
    tokens.write_bytes(tokens.read_bytes()[:-1] + b"\xff")
    result = run_python(MAIN, "verify", tmp_path / "corpus")
    assert result.returncode == 1 and tokens.name in result.stderr and result.stderr.count("\n") == 1


def test_info_imports_no_slow_library(tmp_path, reviews):
    build_corpus(reviews, tmp_path / "corpus", tok="bytes", keep_cols="label", compress=True)
    code = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {MAIN}"
    result = run_python(code, "info", tmp_path / "corpus")
    assert "Documents" in result.stdout
    assert not {"torch", "fastai", "numba", "pandas", "matplotlib"} & set(result.stderr.split())
    assert not {"pyarrow", "fsspec"} & set(run_python(code, "--help").stderr.split())


def test_show_and_info_report_the_loss_mask(run):
    build_corpus([{"q": "Why?", "a": "So"}], "pairs", tok="bytes", prompt_col="q", completion_col="a")
    assert run("show", "pairs", "--max-tokens", 5) == "[0] 6 tokens, 2 learned\nWhy?⟦S⟧ ...\n\n"
    assert run("show", "pairs", "--ids").endswith("63 ⟦83 111⟧\n\n")
    assert "33.3%" in run("info", "pairs")


def test_corpus_text_is_escaped(tmp_path):
    name = "<script>\x1b]0;title\x07"
    corpus = build_corpus([{"text": "猫 \x1b[2J", name: "\x9b1m"}], tmp_path / "corpus", tok="bytes", keep_cols=[name])
    assert "<script>" not in corpus._repr_html_() and "&lt;script&gt;" in corpus._repr_html_()
    for command in ("info", "show"):
        result = run_python(MAIN, command, corpus.path, PYTHONIOENCODING="ascii")
        assert result.returncode == 0 and "\\x1b]0;title\\x07" in result.stdout
        assert result.stdout.replace("\n", "").isprintable()


def test_summaries_of_views(reviews):
    corpus = build_corpus(reviews, tok="bytes")
    assert corpus[:2].summary()["n_tokens"] == corpus.lens[:2].sum() and corpus[:2].summary()["n_skipped"] is None
    assert ">0</td>" in corpus[:0]._repr_html_()
    assert set(compute_padding_fractions(corpus[:0].lens).values()) == {0}


@pytest.mark.parametrize(
    "tok, options, model",
    [("words", [], "SequentialRNN"), ("bytes", [], "Qwen3ForCausalLM"), ("words", ["--model", "gpt"], "SmallGPT")],
)
def test_train_exports_a_learner(run, tok, options, model):
    from fastai.learner import load_learner

    with open("few.txt", "w", encoding="utf-8") as few:
        few.write("The cat sat on the mat all day.\n" * 20)
    run("build", "few.txt", "corpus", "--tok", tok)
    assert "valid_loss" in run("train", "corpus", "out/learner.pkl", "--seq-len", 8, "--bs", 8, *options)
    learn = load_learner("out/learner.pkl")
    assert type(learn.model).__name__ == model and learn.predict("The cat", 3).startswith("The cat")
    assert os.listdir("out") == ["learner.pkl"]
    pd.DataFrame({"label": ["a"], "body": ["The cat sat."]}).to_csv("pets.csv", index=False)
    by_name, by_position = (run("eval", "out/learner.pkl", "pets.csv", "--text-col", name) for name in ("body", 1))
    assert by_name.splitlines()[-1] == by_position.splitlines()[-1]


def test_train_a_transformers_model(run, reviews):
    import transformers
    from fastai.learner import load_learner

    tok = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tok.save_pretrained("tiny")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained("tiny")
    run("build", reviews, "bytes", "--tok", "bytes")
    assert "--tok tiny" in run("train", "bytes", "--model", "tiny", fails=True)
    build_corpus(["The cat sat on the mat."] * 20, "corpus", tok="tiny")
    run("train", "corpus", "--model", "tiny", "--seq-len", 32)
    assert load_learner("export.pkl").predict("The cat", 2).startswith("The cat")
    run("export", "corpus", "train.bin", "-f", "nanogpt")
    run("import", "train.bin", "back", "-f", "nanogpt", "--tok", "tiny")
    assert list(Corpus("back")) == list(Corpus("corpus"))


def test_the_demo_learns(run):
    before, after = re.search(r"fell from (\S+) to (\S+)\.", run("demo", "--epochs", 1)).groups()
    assert float(after) < float(before) - 1.5 and sorted(os.listdir()) == ["chats.jsonl", "reviews.csv"]
