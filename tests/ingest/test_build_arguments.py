"""A build stores the right ids and targets, ignores no argument and loses nothing, through the public names alone."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from fastai.text.core import BaseTokenizer, SentencePieceTokenizer, lowercase

from fastai_compactlm.all import Corpus, CorpusError, PackedDataLoader, TrainBPE, build_corpus, write_corpus
from fastai_compactlm.encode.subwords import BytesEncoder

GPT2, BERT, XLM_R = "openai-community/gpt2", "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"
TEXTS = ["The cat sat, z.B. here.", "THE END is near", "A dog ran off."] * 3
PAIRS = {"prompt_col": "p", "completion_col": "c"}


def get_ids(corpus):
    return [text.ids.tolist() for text in corpus]


def get_texts(corpus):
    return [text.text for text in corpus]


def get_packed_batch(corpus):
    """The inputs and the targets of a packed epoch, without the padding's targets."""
    x, _, y = next(iter(PackedDataLoader(corpus, bs=1, seq_len=64, shuffle=False, drop_last=False)))
    return x.flatten().tolist(), [target for target in y.flatten().tolist() if target >= 0]


def run_command(*args):
    command = [sys.executable, "-c", "from fastai_compactlm.cli import main; main()", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def files(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name} one\n{name} two\n")
    return tmp_path / "a.txt", tmp_path / "b.txt", tmp_path / "c.txt", tmp_path / "corpus"


@pytest.mark.parametrize(
    "options",
    [
        {"tok": TrainBPE(300)},
        {"tok": "bytes"},
        {"tok": BERT, "eos": "[SEP]"},
        {"lang": "de"},
        {"rules": [lowercase]},
        {"tok": BaseTokenizer()},
        {"mark_fields": True},
        {"tok": SentencePieceTokenizer(vocab_sz=40)},
    ],
    ids=["bpe", "bytes", "bert", "lang", "rules", "base", "marks", "sentencepiece"],
)
def test_a_vocab_includes_its_tokenizer(options, tmp_path):
    first = build_corpus(TEXTS, tmp_path, **options)
    for repeated in ({}, options, {name: options[name] for name in options if name == "tok"}):
        second = build_corpus(TEXTS[:2], vocab=Corpus(tmp_path).vocab, **repeated)
        assert get_ids(second) == get_ids(first[:2]) and second.vocab.eos_id == first.vocab.eos_id
        assert get_ids(build_corpus(TEXTS[:2], tmp_path, append=True, **repeated)[9:]) == get_ids(first[:2])


@pytest.mark.parametrize(
    "first, second",
    [
        ({"tok": "bytes"}, {"tok": BaseTokenizer()}),
        ({"tok": "bytes"}, {"tok": str.split}),
        ({"tok": "bytes"}, {"tok": TrainBPE(300)}),
        ({"tok": "bytes"}, {"rules": [lowercase]}),
        ({"tok": "bytes"}, {"lang": "de"}),
        ({}, {"tok": BaseTokenizer()}),
        ({}, {"tok": str.split}),
        ({"lang": "de"}, {"lang": "en"}),
        ({"rules": [str.upper]}, {}),
        ({"tok": str.split}, {}),
    ],
)
def test_a_tokenizer_that_contradicts_the_vocab_is_refused(first, second, tmp_path):
    vocab = build_corpus(TEXTS, tmp_path, **first).vocab
    with pytest.raises(CorpusError):
        build_corpus(TEXTS, vocab=vocab, **second)
    with pytest.raises(CorpusError):
        build_corpus(TEXTS, tmp_path, append=True, **second)


def test_custom_rules_are_passed_again_and_the_rest_is_stored():
    first = build_corpus(TEXTS, lang="de", rules=[str.strip])
    assert get_ids(build_corpus(TEXTS, vocab=first.vocab, rules=[str.strip])) == get_ids(first)


def test_a_bare_list_of_subwords_is_rejected_as_a_word_vocab():
    with pytest.raises(CorpusError, match="tok="):
        build_corpus(TEXTS, vocab=list(build_corpus(TEXTS, tok="bytes").vocab))


@pytest.mark.parametrize("options", [{"mark_fields": False, "min_freq": 1}, {"mark_fields": True, "tok": "bytes"}])
def test_an_append_uses_the_stored_settings(options, tmp_path):
    rows = [{"a": f"x {word}", "b": "y", "text": "not this", "label": 1} for word in "xyxy"]
    columns = {"text_col": pd.Index(["a", "b"]), "keep_cols": "label"}
    build_corpus(rows, tmp_path, **columns, **options)
    build_corpus(rows[:1], tmp_path, append=True, **columns)
    build_corpus(iter(rows[:2]), tmp_path, append=True)
    corpus = build_corpus(pd.DataFrame(rows[:3]), tmp_path, append=True, **columns, **options)
    assert get_ids(corpus) == [get_ids(corpus)[row] for row in (0, 1, 2, 3, 0, 0, 1, 0, 1, 2)]
    with pytest.raises(CorpusError, match="mark_fields"):
        build_corpus(rows, tmp_path, append=True, mark_fields=not options["mark_fields"])


def test_pairs_learn_their_completions_and_skip_those_without_one(tmp_path):
    rows = [{"p": "Q", "c": "ab"}, {"p": "Q", "c": None}, {"p": "Q"}, {"p": "Q", "c": " "}, {"p": None, "c": "c"}]
    corpus = build_corpus(rows, tmp_path, tok="bytes", **PAIRS)
    assert corpus.skipped.tolist() == [1, 2, 3] and get_texts(corpus) == ["Qab", "c"]
    assert get_packed_batch(corpus[:1])[1] == [*b"ab", 255]
    assert get_packed_batch(build_corpus([{"p": "QQ", "c": "d"}], tmp_path, append=True)[2:])[1] == [*b"d", 255]


@pytest.mark.parametrize("tok, template", [(GPT2, "{}<|endoftext|>"), (XLM_R, "<s>{}</s>")])
def test_special_tokens_in_the_text_are_not_duplicated(tok, template):
    corpus = build_corpus(["hello you", template.format("hello you")], tok=tok)
    assert get_packed_batch(corpus[:1])[1] == get_packed_batch(corpus[1:])[1]
    assert get_packed_batch(corpus[:1])[0][:4] == get_packed_batch(corpus[1:])[0][:4]
    prefix, suffix = template.split("{}")
    rows = [{"p": "hello", "c": " you"}, {"p": f"{prefix}hello", "c": f" you{suffix}"}]
    pairs = build_corpus(rows, vocab=corpus.vocab, tok=tok, **PAIRS)
    assert get_packed_batch(pairs[:1])[1] == get_packed_batch(pairs[1:])[1] == get_packed_batch(corpus[:1])[1][-2:]


@pytest.mark.parametrize("options", [{"tok": "bytes"}, {"min_freq": 1}, {"tok": TrainBPE(260)}])
def test_a_script_that_builds_and_appends_is_idempotent(files, options):
    a, b, c, dest = files

    def run_script(**append_options):
        sizes = [len(build_corpus(a, dest, **options))]
        return sizes + [len(build_corpus(path, dest, append=True, **append_options)) for path in (b, c)]

    assert run_script(**options) == [2, 4, 6]
    assert run_script() == [6, 6, 6]
    for modify_file in (lambda path: path.chmod(0o600), lambda path: os.utime(path, (1, 1))):
        for path in (a, b, c):
            modify_file(path)
        assert run_script() == [6, 6, 6]
        inode = (dest / "manifest.json").stat().st_ino
        assert run_script() == [6, 6, 6] and (dest / "manifest.json").stat().st_ino == inode
    Corpus(dest).verify()


def test_an_append_of_other_unknown_words_is_not_a_repeat(tmp_path):
    build_corpus(["a"], tmp_path)
    assert [len(build_corpus([word], tmp_path, append=True)) for word in ("foo", "bar", "foo")] == [2, 3, 3]


@pytest.mark.parametrize("method", ["append", "write_corpus"])
def test_dropping_added_documents_requires_overwrite(files, method):
    a, b, _, dest = files
    vocab = build_corpus(a, dest, tok="bytes").vocab
    build_corpus(b, dest, append=True) if method == "append" else write_corpus([[1], [2]], dest, vocab, append=True)
    assert len(build_corpus(a, dest, tok="bytes")) == 4
    with pytest.raises(CorpusError, match="overwrite=True"):
        build_corpus(a, dest, tok="bytes", compress=True)
    a.write_text("changed\n")
    with pytest.raises(CorpusError, match="overwrite=True"):
        build_corpus(a, dest, tok="bytes")
    assert len(Corpus(dest)) == 4
    assert get_texts(build_corpus(a, dest, tok="bytes", overwrite=True)) == ["changed"]
    assert len(build_corpus(b, dest, append=True)) == 3
    assert get_texts(build_corpus(a, dest, tok="bytes", overwrite=True)) == ["changed"]


def test_a_source_that_has_lost_its_last_shard_has_changed(tmp_path):
    build_corpus(["a", "b"], tmp_path, tok="bytes", shard_size=33)
    build_corpus(["c"], tmp_path, append=True)
    with pytest.raises(CorpusError, match="overwrite=True"):
        build_corpus(["a"], tmp_path, tok="bytes", shard_size=33)


def test_dropping_written_ids_requires_overwrite(tmp_path):
    write_corpus([[0, 1]], tmp_path, ["a", "b"])
    with pytest.raises(CorpusError, match="overwrite=True"):
        build_corpus(["a"], tmp_path, tok="bytes")


def test_the_command_line_has_the_same_guards(files):
    a, b, _, dest = files
    build_corpus(a, dest, tok="bytes")
    build_corpus(b, dest, append=True)
    other = dest.with_name("other")
    assert run_command("build", b, other, "--vocab", dest).returncode == 0
    assert get_texts(Corpus(other)) == ["b one", "b two"]
    assert "another tokenizer" in run_command("build", a, other, "--vocab", dest, "--tok", "words").stderr
    assert "Pass --overwrite to" in run_command("build", b, dest, "--tok", "bytes").stderr
    assert run_command("build", b, dest, "--tok", "bytes", "--overwrite").returncode == 0 and len(Corpus(dest)) == 2


def test_finished_spill_files_are_reused_after_any_error(tmp_path, monkeypatch):
    source, dest = tmp_path / "rows.jsonl", tmp_path / "corpus"
    source.write_text("".join(json.dumps({"text": f"{row} {'word ' * 200}"}) + "\n" for row in range(1500)))
    encoded_rows, errors, encode = [], [OSError, KeyboardInterrupt], BytesEncoder.encode

    def encode_or_raise(self, texts):
        rows = [text[:5] for text in texts.to_pylist()]
        encoded_rows.extend(rows)
        if "1400 " in rows and errors:
            raise errors.pop()
        return encode(self, texts)

    monkeypatch.setattr(BytesEncoder, "encode", encode_or_raise)
    for error in errors[::-1]:
        with pytest.raises(error):
            build_corpus(source, dest, tok="bytes", n_workers=0)
    with pytest.raises(CorpusError, match="txet"):
        build_corpus(source, dest, tok="bytes", n_workers=0, text_col="txet")
    assert len(build_corpus(source, dest, tok="bytes", n_workers=0)) == 1500
    assert encoded_rows.count("100 w") == 1


def test_a_url_as_dest_makes_no_local_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_corpus(iter(["read"]), url := f"memory://{tmp_path.name}/c", tok="bytes")
    assert [text.text for text in Corpus(url)] == ["read"] and not os.listdir()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"min_frq": 1}, "'min_freq'"),
        ({"delimeter": ";"}, "'delimiter'"),
        ({"tok": "bytes", "min_freq": 5}, "min_freq"),
        ({"tok": "bytes", "max_vocab": 100}, "max_vocab"),
        ({"tok": TrainBPE(300), "special_toks": ["<x>"]}, "special_toks"),
        ({"vocab": ["xxunk", "a"], "min_freq": 5}, "min_freq"),
        ({"tok": "bytes", "lang": "de"}, "lang"),
        ({"tok": str.split, "lang": "de"}, "lang"),
        ({"tok": BaseTokenizer(), "lang": "de"}, "lang"),
        ({"text_col": "p", **PAIRS}, "text_col"),
        ({"mark_fields": True, **PAIRS}, "mark_fields"),
        ({"executor": ThreadPoolExecutor(1), "n_workers": 0}, "n_workers"),
        ({"shard_size": 0}, "shard_size"),
        ({"append": True, "overwrite": True}, "only one"),
        ({"append": True, "compress": False}, "compress"),
        ({"append": True, "min_freq": 5}, "min_freq"),
        ({"append": True, "eos": "xxfld"}, "EOS"),
    ],
)
def test_no_argument_is_ignored(options, message, tmp_path):
    if "append" in options:
        build_corpus(TEXTS, tmp_path, compress=True)
    with pytest.raises((CorpusError, TypeError), match=message):
        build_corpus([{"text": "a", "p": "b", "c": "c"}], tmp_path, **options)


def test_a_loop_of_appends_may_repeat_the_settings_of_the_first_call(tmp_path):
    for text in ("a a b", "b a"):
        corpus = build_corpus([text], tmp_path, append=True, min_freq=2, max_vocab=50, compress=True)
    assert get_texts(corpus) == ["xxbos a a xxunk", "xxbos xxunk a"]


def test_n_workers_limits_the_tasks_on_an_executor():
    running, concurrency = set(), []

    class CountingExecutor(ThreadPoolExecutor):
        def submit(self, function, item):
            def run_and_count():
                running.add(threading.get_ident())
                time.sleep(0.02)
                concurrency.append(len(running))
                running.remove(threading.get_ident())
                return function(item)

            return super().submit(run_and_count)

    with CountingExecutor(8) as executor:
        build_corpus([f"{row}" * 50_000 for row in range(40)], tok="bytes", executor=executor, n_workers=2)
    assert max(concurrency) == 2


SLOW_BUILD = """
import os, pathlib, signal, sys, time
from fastai_compactlm.ingest.build import build_corpus
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background function inherits it as ignored
def tok(text):
    if len(text) > 1000:
        pathlib.Path("started").touch()
        time.sleep(2)
    return text.split()
if __name__ == "__main__":
    build_corpus([f"{row} " * 20_000 for row in range(200)], "corpus", tok=tok, n_workers=2)
"""


@pytest.mark.parametrize("signal_count", [1, 2])
def test_ctrl_c_ends_the_parent_and_its_workers(signal_count, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_BUILD)
    process = subprocess.Popen([sys.executable, "slow.py"], cwd=tmp_path, stderr=subprocess.PIPE, process_group=0)
    try:
        while not (tmp_path / "started").exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)
        for _ in range(signal_count):
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.3)
        assert b"KeyboardInterrupt" in process.communicate(timeout=15)[1]  # the workers too have closed the pipe
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise


PEAK = """
import random, re, sys
from pydoc_data.topics import topics
from fastai_compactlm.ingest.build import build_corpus
tok, kind, size = sys.argv[1] or None, sys.argv[2], int(sys.argv[3])
prose = " ".join(topics.values())
chinese = "".join(random.Random(0).choices([chr(code) for code in range(0x4E00, 0x5000)], k=50_000))
unit = prose if kind == "prose" else chinese
build_corpus([unit], tok=tok, n_workers=0)
text = unit * (size // len(unit.encode())) + "\\U0001fae8"
def get_peak_rss():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = get_peak_rss()
build_corpus([text], tok=tok, n_workers=0)
print(get_peak_rss() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("tok, kind, size", [(GPT2, "prose", 4e6), (GPT2, "chinese", 3e6), ("", "prose", 4e7)])
def test_one_long_document_has_bounded_memory(tok, kind, size):
    growth_bytes = int(subprocess.check_output([sys.executable, "-W", "ignore", "-c", PEAK, tok, kind, str(int(size))]))
    assert growth_bytes < 300e6


def test_a_file_that_a_rule_reads_leaves_no_stale_corpus(tmp_path):
    blocklist, results = tmp_path / "blocklist.txt", []
    for word in ("cat", "dog"):
        blocklist.write_text(word)
        rules = [lambda text: text.replace(blocklist.read_text(), "cow")]
        results.append(get_texts(build_corpus(["cat dog"], tmp_path / "corpus", rules=rules, min_freq=1, n_workers=0)))
    assert results == [["cow dog"], ["cat cow"]]
