import gzip
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fastai.text.core import BaseTokenizer, TokenizeWithRules, WordTokenizer
from fastai.text.data import make_vocab
from faults import read_files
from hypothesis import given
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest import assembly
from fastai_compactlm.ingest.assembly import find_most_common, merge_counts
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.ingest.spill import count_words
from fastai_compactlm.sources.factory import open_source
from fastai_compactlm.store.corpus import Corpus

SPLIT = {"tok": BaseTokenizer(" "), "rules": []}


@pytest.fixture(scope="module")
def texts():
    """About 3 MB, so several partitions, with a long tail of rare words and file_lines rows that have no text."""
    rng = np.random.default_rng(0)
    docs = [" ".join(f"w{word}" for word in rng.zipf(1.2, size)) for size in rng.integers(0, 200, 6000)]
    return [doc or None for doc in docs]


@given(st.lists(st.lists(st.text("abé ", max_size=2), min_size=1), min_size=1), st.integers(1, 9), st.integers(0, 3))
def test_merged_counts_equal_a_counter(batches, n_words, min_freq):
    tables = []
    for index, tokens in enumerate(batches):
        coded = pa.array(tokens, pa.large_string()).dictionary_encode()
        table = pa.table(count_words(coded.indices.to_numpy(), coded.dictionary))
        tables.append(table.set_column(3, "first", pa.array(table["first"].to_numpy() + 1000 * index)))
    merged = [pa.concat_tables(merge_counts(half, 3)) for half in (tables[:2], tables[2:]) if half]
    expected = [pair for pair in Counter(sum(batches, [])).most_common(n_words) if pair[1] >= min_freq]
    assert list(find_most_common(merge_counts(merged, 2), n_words, min_freq).items()) == expected


@pytest.mark.parametrize("settings", [{}, {"min_freq": 1, "max_vocab": 5000}])
def test_vocab_and_ids_are_fastais_across_partitions_and_shards(texts, settings, monkeypatch):
    monkeypatch.setattr(assembly, "FAN_IN", 2)
    frame = pd.DataFrame({"text": texts, "row": range(len(texts))})
    corpus = build_corpus(frame, keep_cols=["row"], shard_size=100_000, **SPLIT, **settings)
    docs = [text.split(" ") for text in texts if text]
    vocab = make_vocab(Counter(word for doc in docs for word in doc), **settings)
    known = set(vocab)
    assert corpus.vocab == vocab and len(corpus.shards) > 3
    assert [text.tokens for text in corpus] == [[word if word in known else "xxunk" for word in doc] for doc in docs]
    assert corpus.column("row").tolist() == [row for row, text in enumerate(texts) if text]
    assert corpus.skipped.tolist() == [row for row, text in enumerate(texts) if not text]
    assert corpus.manifest["built_from"]["n_unknown"] == sum(word not in known for doc in docs for word in doc)


def test_the_files_do_not_depend_on_the_workers(texts, tmp_path):
    options = {"shard_size": 150_000, "compress": True}
    build_corpus(texts, tmp_path / "serial", n_workers=0, **options)
    build_corpus(texts, tmp_path / "pool", n_workers=3, **options)
    with ThreadPoolExecutor(2) as threads:
        build_corpus(texts, tmp_path / "threads", executor=threads, **options)
    assert read_files(tmp_path / "serial") == read_files(tmp_path / "pool") == read_files(tmp_path / "threads")
    assert build_corpus(iter(texts), **options).fingerprint == Corpus(tmp_path / "serial").fingerprint


def test_reuse_in_a_new_process_until_something_changes(tmp_path):
    source, manifest = tmp_path / "texts.csv", tmp_path / "corpus" / "manifest.json"
    source.write_text("text\none two\ntwo three\n", encoding="utf-8")
    program = """
import sys
from fastai_compactlm.ingest.build import build_corpus
STOP = {"one", "four", sys.argv[1]}
def rule(text): return " ".join(word for word in text.split() if word not in STOP)
print(build_corpus("texts.csv", "corpus", rules=[rule], min_freq=1)[1].text)"""

    def run_program(stop_word):
        text = subprocess.check_output([sys.executable, "-c", program, stop_word], cwd=tmp_path, text=True)
        return text.strip(), manifest.stat().st_mtime_ns

    first = run_program("five")
    assert first[0] == "two three" and run_program("five") == first
    assert run_program("two")[0] == "three"


def test_every_setting_and_the_source_decide_reuse(tmp_path):
    source, manifest = tmp_path / "texts.csv", tmp_path / "corpus" / "manifest.json"
    source.write_text("text,other\naa aa bb,cc\n", encoding="utf-8")

    def is_rebuilt(**options):
        before = manifest.exists() and manifest.read_bytes()
        build_corpus(source, manifest.parent, **options)
        return manifest.read_bytes() != before

    changes = {"min_freq": 1, "max_vocab": 10, "text_col": "other", "keep_cols": ["text"], "lang": "de"}
    changes |= {"rules": [str.upper], "compress": True, "vocab": ["xxunk", "aa"], "tok": WordTokenizer("de", [])}
    options = {}
    for name, value in changes.items():
        options[name] = value
        assert is_rebuilt(**options), name
        write_time = manifest.stat().st_mtime_ns
        assert not is_rebuilt(**options, n_workers=0) and manifest.stat().st_mtime_ns == write_time, name
    times = source.stat()
    source.write_text("text,other\naa aa bb,aa\n", encoding="utf-8")
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert is_rebuilt(**options)


def test_a_spacy_tokenizer_that_has_been_used_is_still_recognized(tmp_path):
    build_corpus(["One text."], tmp_path, tok=(tok := WordTokenizer()))
    write_time = (tmp_path / "manifest.json").stat().st_mtime_ns
    assert list(TokenizeWithRules(tok)(["Some quite new words"]))
    build_corpus(["One text."], tmp_path, tok=WordTokenizer())
    assert (tmp_path / "manifest.json").stat().st_mtime_ns == write_time


def test_an_unpicklable_rule_is_not_reused(tmp_path):
    lock, words = threading.Lock(), ["first"]

    def rule(text):
        with lock:
            return words[0]

    assert build_corpus(["a"], tmp_path, rules=[rule], min_freq=1)[0].text == "first"
    words[0] = "second"
    assert build_corpus(["a"], tmp_path, rules=[rule], min_freq=1)[0].text == "second"


def test_a_truncated_corpus_is_built_again(tmp_path):
    text = build_corpus(["a b"], tmp_path, min_freq=1)[0].text
    os.truncate(next(tmp_path.glob("tokens-*")), 10)
    assert build_corpus(["a b"], tmp_path, min_freq=1)[0].text == text


def test_a_source_that_changes_midway_is_refused(tmp_path):
    source = tmp_path / "texts.csv"
    source.write_text("text\none\n", encoding="utf-8")

    def rule(text):
        if text == "one":
            source.write_text("text\nanother\n", encoding="utf-8")
        return text

    with pytest.raises(CorpusError, match="changed while"):
        build_corpus(source, tmp_path / "corpus", rules=[rule], n_workers=0)


@pytest.mark.parametrize("source", [[], [None, "", " \n"], iter(()), pd.DataFrame({"text": [np.nan]})])
def test_an_empty_source_leaves_no_files(source, tmp_path):
    with pytest.raises(CorpusError, match="no text"):
        build_corpus(source, tmp_path / "corpus")
    assert not list(tmp_path.iterdir())


def test_a_failing_rule_names_the_row_and_keeps_the_old_corpus(texts, tmp_path):
    def rule(text):
        return text.encode("ascii").decode()

    build_corpus(["old"], tmp_path, min_freq=1)
    before = read_files(tmp_path)
    with pytest.raises(CorpusError, match=r"row 5000 .*UnicodeEncodeError.*begins 'café'"):
        build_corpus([*texts[:5000], "café"], tmp_path, tok=BaseTokenizer(), rules=[rule], n_workers=2)
    shutil.rmtree(tmp_path / ".partial")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("options", [{"min_freq": 1}, {"tok": "bytes", "compress": True}])
def test_append_equals_one_build_and_rewrites_nothing(tmp_path, options):
    frame = pd.DataFrame({"text": ["a b", None, "b c", "", "c a"], "label": list("vwxyz")})
    build_corpus(frame[:3], tmp_path, keep_cols=["label"], **options)
    shard = next(tmp_path.glob("offsets-*"))
    write_time = shard.stat().st_mtime_ns
    corpus = build_corpus(frame[3:], tmp_path, keep_cols=["label"], append=True)
    corpus.verify()
    assert [text.text for text in corpus] == [text.text for text in build_corpus(frame, **options)]
    assert (corpus.column("label").tolist(), corpus.skipped.tolist()) == (["v", "x", "z"], [1, 3])
    assert shard.stat().st_mtime_ns == write_time


@pytest.mark.parametrize(
    "options", [{"tok": "bytes"}, {"lang": "de"}, {"vocab": ["xxunk", "b"]}, {"keep_cols": ["label"]}]
)
def test_append_rejects_conflicting_settings(tmp_path, options):
    build_corpus(["a b"], tmp_path, min_freq=1)
    before = read_files(tmp_path)
    with pytest.raises(CorpusError, match="Can't append"):
        build_corpus(pd.DataFrame({"text": ["b"], "label": [1]}), tmp_path, append=True, **options)
    assert read_files(tmp_path) == before


def test_prompts_are_recorded(tmp_path):
    frame = pd.DataFrame({"ask": ["2+2=", None, "hi "], "answer": ["4", None, "there"]})
    corpus = build_corpus(frame, tmp_path, prompt_col="ask", completion_col="answer", tok="bytes")
    assert [text[text.learned.argmax() :].text for text in corpus] == ["4", "there"]
    assert corpus.columns == [] and corpus[1:][0].learned.argmax() == 3


def test_workers_read_many_compressed_files_themselves(tmp_path):
    rng = np.random.default_rng(0)
    lines = [[rng.bytes(500).hex() for _ in range(300)] for _ in range(16)]
    for index, file_lines in enumerate(lines):
        (tmp_path / f"{index:02d}.txt.gz").write_bytes(gzip.compress("\n".join(file_lines).encode(), 1))
    assert (
        max(len(pickle.dumps(partition)) for partition in open_source(tmp_path, unit="line").iter_partitions()) < 10_000
    )
    assert [text.text for text in build_corpus(tmp_path, unit="line", tok="bytes")] == sum(lines, [])


def test_a_shard_size_below_a_document_builds():
    corpus = build_corpus(list("abcdef"), tok="bytes", shard_size=1)
    assert [text.text for text in corpus] == list("abcdef")
