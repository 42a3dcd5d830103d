"""A validation document is excluded from training by its content."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import VOCAB, make_documents, run_web_server

from fastai_compactlm.all import CompactTextDataLoaders, Corpus, CorpusError, Text, build_corpus, write_corpus
from fastai_compactlm.integrations.fastai.splits import exclude_validation

FRAME = pd.DataFrame({"text": [f"text number {n % 40}" for n in range(60)], "label": ["even", "odd"] * 30})
DOCUMENTS = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=4), min_size=1, max_size=12)


def get_texts(loader):
    return [text.text for text in loader.dataset.corpus]


@settings(max_examples=40)
@given(DOCUMENTS, DOCUMENTS, st.booleans())
def test_exactly_the_equal_documents_are_excluded_regardless_of_mask_and_eos(training, validation, compress):
    training = [*training, [3]]
    corpus = write_corpus(training[::-1], None, VOCAB, compress=compress, shard_size=100)[::-1]
    masked = [Text([*ids, VOCAB.eos_id], VOCAB, [False] + [True] * len(ids), closed=True) for ids in validation]
    remaining = exclude_validation(corpus, {"first": masked[:1], "rest": masked[1:]})
    assert list(map(list, remaining)) == [ids for ids in training if ids not in validation]


@pytest.mark.parametrize("options", [{}, {"packed": True}, {"label_col": "label"}])
def test_from_corpus_excludes_by_content(options):
    corpus = build_corpus(FRAME.assign(is_valid=FRAME.index < 10), tok="bytes", keep_cols=["label", "is_valid"])
    valid = build_corpus(FRAME[:10], tok="bytes", keep_cols=["label"])
    expected = [text for text in FRAME.text if text not in set(FRAME.text[:10])]
    for split in {"valid": valid}, {"valid": corpus[:10]}, {"valid_col": "is_valid"}:
        dls = CompactTextDataLoaders.from_corpus(corpus, bs=2, **split, **options)
        assert (get_texts(dls.train), get_texts(dls.valid)) == (expected, list(FRAME.text[:10]))
    dls = CompactTextDataLoaders.from_corpus(corpus, bs=2, valid=corpus[:10], valid_match="id", **options)
    assert get_texts(dls.train) == list(FRAME.text[10:])
    with pytest.raises(CorpusError, match="leaves none"):
        CompactTextDataLoaders.from_corpus(corpus[40:50], valid=valid, **options)


def test_a_corpus_without_copies_is_returned_unchanged():
    corpus = write_corpus([[1], [2]], None, VOCAB)
    assert all(exclude_validation(corpus, valid) is corpus for valid in (None, corpus[:0], [[3]]))


def test_a_corpus_at_a_url_is_scanned_once_and_never_by_id(tmp_path):
    local = write_corpus(make_documents(600), tmp_path / "corpus")
    valid = write_corpus([local[doc].ids for doc in (7, 300)], None, VOCAB)
    with run_web_server(tmp_path) as web:
        for valid_match, expected, reads_tokens in ("id", [], 0), ("content", [7, 300], 1), ("content", [7, 300], 0):
            web.requests.clear()
            corpus = Corpus(f"{web.url}/corpus", tmp_path / "cache", "20kB")
            remaining = exclude_validation(corpus, valid, valid_match)
            assert np.setdiff1d(range(600), remaining.index).tolist() == expected
            assert any(name.startswith("tokens") for name in web.requests) == reads_tokens


def test_truncation_does_not_hide_validation_documents():
    texts = [f"{index} is a long document" for index in range(6)]
    corpus, valid = (build_corpus(part, tok="bytes", progress=False) for part in (texts, texts[1:3]))
    truncated, stored = corpus.truncate(5, quiet=True), write_corpus(corpus[1:3].truncate(5, quiet=True), None)
    for views in (truncated, valid), (corpus, valid.truncate(8, quiet=True)), (corpus, stored):
        assert [text.text[0] for text in exclude_validation(*views)] == list("0345")


def test_the_other_side_of_a_validation_pair_is_excluded():
    rows = [{"prompt": f"{index}?", "chosen": "yes", "rejected": "no"} for index in range(3)]
    pairs = build_corpus(rows, tok="bytes", chosen_col="chosen", rejected_col="rejected", progress=False)
    assert [text.text for text in exclude_validation(pairs.chosen, pairs[1:2])] == ["1?yes", "2?yes"]
    dls = CompactTextDataLoaders.from_corpus(pairs, valid=pairs[:1])
    assert [len(loader.corpus) for loader in dls.loaders] == [4, 1]
