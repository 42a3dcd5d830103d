"""A corpus, or an interrupted build's work, is reused only where it is provably the same."""

import functools
import json
import os
import re
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from fastai.text.core import BaseTokenizer, SentencePieceTokenizer, WordTokenizer, lowercase
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from fastai_compactlm.all import Corpus, CorpusError, TrainBPE, build_corpus
from fastai_compactlm.encode.encoder import to_string_array
from fastai_compactlm.ingest.build import CorpusBuilder
from fastai_compactlm.ingest.spill import _checksum_cells, _hash_text, combine_hashes
from fastai_compactlm.store.manifest import read_manifest, serialize_manifest

build = partial(build_corpus, n_workers=0, progress=False)
TEXTS = ["The cat sat, z.B. here.", "THE END is near", "A dog ran off."] * 3


def get_texts(corpus):
    return [text.text for text in corpus]


def expand_variables(text):
    return os.path.expandvars(text)


@dataclass
class DatabaseRule:
    path: Path

    def __call__(self, text):
        with closing(sqlite3.connect(self.path)) as connection:
            return text.replace("$ANIMAL", connection.execute("select name from animals").fetchone()[0])


class ExpandingTokenizer(BaseTokenizer):
    def __call__(self, items):
        return super().__call__(map(expand_variables, items))


class ExpandingByT5(ByT5Tokenizer):
    def _tokenize(self, text):
        return super()._tokenize(expand_variables(text))


def make_spacy_tokenizer():
    tokenizer = WordTokenizer()
    tokenizer.pipe.__self__.tokenizer.token_match = lambda text: os.getenv("ANIMAL") == "dog" or None
    return tokenizer


def make_lazy_rule():
    exec("lazy import os.path\ndef rule(text): return os.path.expandvars(text)", namespace := {})
    return namespace["rule"]


def make_split_options(rule):
    return {"tok": BaseTokenizer(), "rules": [rule], "min_freq": 1}


USER_CODE = {
    "function": lambda database: make_split_options(expand_variables),
    "library function": lambda database: make_split_options(os.path.expandvars),
    "partial": lambda database: make_split_options(partial(re.sub, r"\$\w+", lambda _: os.environ["ANIMAL"])),
    "wrapper": lambda database: make_split_options(functools.wraps(lowercase)(lambda text: expand_variables(text))),
    "lazy import": lambda database: make_split_options(make_lazy_rule()),
    "dataclass": lambda database: make_split_options(DatabaseRule(database)),
    "tokenizer function": lambda database: {"tok": lambda text: expand_variables(text).split(), "min_freq": 1},
    "tokenizer subclass": lambda database: {"tok": ExpandingTokenizer(), "rules": [], "min_freq": 1},
    "transformers subclass": lambda database: {"tok": ExpandingByT5()},
    "spacy callback": lambda database: {"tok": make_spacy_tokenizer(), "rules": [], "min_freq": 1},
}


@pytest.mark.parametrize("name", USER_CODE)
def test_user_code_gives_no_stale_corpus(tmp_path, monkeypatch, name):
    options, results = USER_CODE[name](database := tmp_path / "animals.db"), []
    for animal in ("cat", "dog"):
        monkeypatch.setenv("ANIMAL", animal)
        with closing(sqlite3.connect(database)) as connection:
            connection.executescript(f"drop table if exists animals; create table animals as select '{animal}' name")
        results.append(build(["a $ANIMAL"], tmp_path / "corpus", **options)[0].tokens)
    assert results[0] != results[1] == build(["a $ANIMAL"], **options)[0].tokens


def test_interrupted_build_with_user_code_mixes_no_results(tmp_path, monkeypatch):
    def rule(text):
        if text.startswith("1400 ") and os.environ["ANIMAL"] == "cat":
            raise KeyboardInterrupt
        return os.environ["ANIMAL"]

    source, dest = tmp_path / "rows.jsonl", tmp_path / "corpus"
    source.write_text("".join(json.dumps({"text": f"{row} {'word ' * 200}"}) + "\n" for row in range(1500)))
    monkeypatch.setenv("ANIMAL", "cat")
    spill_counts = []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            build(source, dest, **make_split_options(rule))
        spill_counts.append(len(list(dest.glob(".partial/run-*"))))
    assert spill_counts[0] == spill_counts[1] > 0
    monkeypatch.setenv("ANIMAL", "dog")
    assert get_texts(build(source, dest, **make_split_options(rule))) == ["dog"] * 1500


@pytest.mark.parametrize("texts", [("$ANIMAL cat dog", "dog cat"), ("cat dog", "$ANIMAL")])
def test_script_with_user_code_repeats_until_its_results_change(tmp_path, monkeypatch, texts):
    def run_script():
        build(texts[:1], tmp_path, **make_split_options(expand_variables))
        return get_texts(build(texts[1:], tmp_path, append=True, **make_split_options(expand_variables)))

    monkeypatch.setenv("ANIMAL", "cat")
    expected = list(map(expand_variables, texts))
    assert run_script() == run_script() == expected
    monkeypatch.setenv("ANIMAL", "dog")
    with pytest.raises(CorpusError, match="overwrite=True"):
        run_script()
    assert get_texts(Corpus(tmp_path)) == expected


BUILTIN_CODE = {
    "words": lambda directory: {},
    "rules": lambda directory: {"rules": [str.strip, partial(re.sub, "a", "b"), partial(lowercase, add_eos=True)]},
    "bytes": lambda directory: {"tok": "bytes"},
    "bpe": lambda directory: {"tok": TrainBPE(270)},
    "split": lambda directory: {"tok": str.split},
    "transformers": lambda directory: {"tok": ByT5Tokenizer()},
    "sentencepiece": lambda directory: {"tok": SentencePieceTokenizer(vocab_sz=40, cache_dir=directory)},
}


@pytest.mark.parametrize("name", BUILTIN_CODE)
def test_builtin_code_is_reused_without_tokenizing(tmp_path, name):
    first = build(TEXTS, tmp_path / "corpus", **BUILTIN_CODE[name](tmp_path))
    with mock.patch.object(CorpusBuilder, "_stage_shards", side_effect=AssertionError("tokenized again")):
        assert build(TEXTS, tmp_path / "corpus", **BUILTIN_CODE[name](tmp_path)).manifest == first.manifest


@given(st.lists(st.text(max_size=3), min_size=1, max_size=9), st.integers(0, 9))
def test_text_hash_is_independent_of_batches(texts, index):
    def hash_rows(rows):
        return _hash_text(_checksum_cells([to_string_array(rows)] * 2))

    assert combine_hashes(map(hash_rows, (texts[:index], texts[index:]))) == hash_rows(texts) != hash_rows([*texts, ""])


def make_sums(numbers):
    return [f"{n} and {n} make {2 * n}." for n in numbers]


def extract_corpora(release, directory):
    with tarfile.open(Path(__file__).parents[1] / "frozen" / "releases" / f"{release}.tar.xz") as archive:
        archive.extractall(directory, [member for member in archive if "corpora/" in member.name])
    return directory / "corpora"


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_released_corpora_are_reused_by_their_script(tmp_path, release):
    directory = extract_corpora(release, tmp_path)
    expected = json.loads((directory / "expected.json").read_bytes())
    frame = pd.DataFrame({"text": make_sums(range(40)), "parity": [0, 1] * 20})
    pairs = [{"p": f"Q{number}?", "c": f" A{number}"} for number in range(5)]
    extra = [{"text": "7 and 7", "parity": 1}]
    scripts = {
        "appended": (frame, make_sums(range(40, 60)), {"tok": "bytes"}),
        "pairs": (pairs[:3], pairs[3:], {"tok": "bytes", "prompt_col": "p", "completion_col": "c"}),
        "words": (frame, extra, {"keep_cols": ["parity"], "min_freq": 1, "shard_size": 100}),
        "compressed": (frame, extra, {"tok": TrainBPE(270), "compress": True}),
    }
    for name, (first, second, options) in scripts.items():
        for _ in range(2):
            repeated = {key: value for key, value in options.items() if key != "min_freq"}
            build(second, directory / name, append=True, **repeated)
            corpus = build(first, directory / name, **options)
        count = len(expected[name]["ids"])
        assert len(corpus) == count + (second is extra), name
        assert [text.ids.tolist() for text in corpus[:count]] == expected[name]["ids"], name
        assert get_texts(corpus.split(0.25, seed=1)[1]) == expected[name]["valid"], name


def test_appends_are_recognized_in_a_copy_that_a_release_merged(tmp_path):
    """0.2.0's `write_corpus` stored a whole corpus in one shard, and kept only the names of its sources."""
    build(make_sums(range(30)), tmp_path, tok="bytes")
    built_from = {"source": "a + b + c", "source_bytes": 1}
    (tmp_path / "manifest.json").write_bytes(serialize_manifest(read_manifest(tmp_path) | {"built_from": built_from}))
    for _ in range(2):
        build(make_sums(range(10)), tmp_path, tok="bytes")
        for start in (10, 20, 30):
            corpus = build(make_sums(range(start, start + 10)), tmp_path, append=True)
        assert get_texts(corpus) == make_sums(range(40))
