"""Phrases, against a search of the ids and of the text."""

import re

import pytest
import tiktoken
from fastai.text.core import SentencePieceTokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.curate.phrase import find_phrase
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.write import write_corpus


def locate_phrase(corpus, phrase):
    return list(zip(*(column.tolist() for column in find_phrase(corpus, phrase)), strict=True))


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.integers(0, 2)), min_size=1), st.lists(st.integers(0, 2), min_size=1, max_size=9), st.data()
)
def test_ids_are_found_wherever_a_document_has_them(docs, phrase, data):
    order = data.draw(st.lists(st.integers(0, len(docs) - 1)))
    view = write_corpus(docs, None, list("abc"), compress=data.draw(st.booleans()), shard_size=100)[order]
    starts = [(index, offset) for index, doc in enumerate(order) for offset in range(len(docs[doc]))]
    assert locate_phrase(view, phrase) == [
        (doc, offset) for doc, offset in starts if docs[order[doc]][offset:][: len(phrase)] == phrase
    ]


def train_metaspace_tokenizer(texts):
    tok = Tokenizer(models.BPE(unk_token="<unk>"))
    tok.pre_tokenizer, tok.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tok.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=2000, special_tokens=["<unk>"], show_progress=False))
    return tok


def make_tiktoken_encoding(_):
    merges = [b"th", b"the", b" the", b"ob", b"ct", b"ct.", b"()", b'()"', b" o", b"  "]
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + merges)}
    return tiktoken.Encoding("tiny", pat_str=r" ?\S+|\s+", mergeable_ranks=ranks, special_tokens={})


@pytest.mark.parametrize("tok", ["openai-community/gpt2", "bytes", train_metaspace_tokenizer, make_tiktoken_encoding])
def test_a_string_is_found_whatever_is_around_it(paragraphs, tok):
    texts = [" ".join(text.split()) for text in paragraphs] + ["(café au lait)", "un café.", "我们的中文书", "中文"]
    corpus = build_corpus(texts, tok=tok(texts) if callable(tok) else tok)
    for phrase in "the object", "object.", "__init__()", "None", "e.g.", "is not", "café", "中文", '"self"', "x":
        docs, starts = find_phrase(corpus, phrase)
        before, after = (r"(?<![^\W_])" * end.isascii() * end.isalnum() for end in (phrase[0], phrase[-1]))
        as_words = before + re.escape(phrase) + after.replace("<", "")
        assert len(docs)
        for doc, text in enumerate(texts):
            assert len(re.findall(as_words, text)) <= (docs == doc).sum() <= text.count(phrase), (phrase, text)
        for doc, start in zip(docs, starts, strict=True):
            text = corpus[doc][start:].text
            assert 0 <= text.find(phrase) <= len(corpus[doc][start : start + 1].text), (phrase, text)


def test_a_word_is_not_found_inside_a_token_nor_a_letter_inside_a_symbol():
    corpus = build_corpus(["two cats", "a cat", "the other", "<|endoftext|>"], tok="openai-community/gpt2")
    assert (locate_phrase(corpus, "cat"), locate_phrase(corpus, " cat"), locate_phrase(corpus, "the")) == (
        [(1, 1)],
        [(1, 1)],
        [(2, 0)],
    )
    assert (locate_phrase(corpus, "<|endoftext|>"), locate_phrase(corpus, "|"), locate_phrase(corpus, " the")) == (
        [(3, 0)],
        [],
        [],
    )
    assert locate_phrase(build_corpus(["é<"], tok="bytes"), "<") == [(0, 2)]


def test_a_phrase_is_normalized_and_not_framed():
    corpus = build_corpus(["I love New York.", "(new york)", "new, york"], tok="google-bert/bert-base-uncased")
    assert locate_phrase(corpus, "NEW York") == [(0, 3), (1, 2)]
    with pytest.raises(CorpusError, match=r"stored as \[UNK\], and document 0 may or may not"):
        find_phrase(build_corpus(["a 🙂"], vocab=corpus.vocab), "a 🙃")


def test_words_follow_fastais_rules_and_unknown_ones_are_absent_or_refused():
    corpus = build_corpus(["It's in New York, so new.", "a rare word"] + ["it's in new york, so a word."] * 3)
    assert locate_phrase(corpus, "New York,") == [(0, 5)]
    assert locate_phrase(corpus[:3], "it's in") == [(0, 2), (2, 1)]
    with pytest.warns(UserWarning, match="'common' isn't in the corpus's vocab"):
        assert locate_phrase(corpus, "so common") == []
    with pytest.raises(CorpusError, match="'rare' isn't in the corpus's vocab.* document 1 may or may not"):
        find_phrase(corpus, "a rare word")
    assert locate_phrase(corpus, "a xxunk word") == [(1, 1)]


def test_without_a_stored_tokenizer_a_phrase_is_its_tokens():
    assert locate_phrase(write_corpus([[1, 2, 1, 2]], None, ["xxunk", "A", "b."]), "A b.") == [(0, 0), (0, 2)]
    corpus = build_corpus(["to-be or"] * 3, tok=lambda text: re.split("[- ]", text))
    assert locate_phrase(corpus[:1], "be or") == [(0, 1)]
    with pytest.raises(CorpusError, match="your own code"):
        find_phrase(corpus, "to-be")


def test_bad_phrases_are_refused():
    corpus = write_corpus([[1]], None, list("ab"))
    bad = {"empty": ["", " ", []], "outside the vocab": [[2], [-1]], "integers": [None, 1, ["a"], [[1]]]}
    for cause, phrases in (bad | {"another vocab": [write_corpus([[1]], None, list("ba"))[0]]}).items():
        for phrase in phrases:
            with pytest.raises(CorpusError, match=cause):
                find_phrase(corpus, phrase)


@pytest.mark.parametrize(
    "phrase, matching, others",
    [
        (
            "The Matrix",
            ["The Matrix", 'saw "The Matrix"', "(The Matrix)", "pre-The Matrix", "The Matrix-Reloaded"],
            ["saw the Matrix", '"the matrix" is', "THE MATRIX", "The matrix, it"],
        ),
        ("NASA", ["at NASA", "(NASA)", "at NASA's"], ["at nasa", "at Nasa"]),
        ("and I", ["and I do", "and I, too", "and I'm"], ["and it"]),
        ("wow!", ["wow!", "wow!!", "wow!!!!!"], ["wow"]),
        ("wow!!!", ["wow!!!", "wow!!!!"], ["wow!!"]),
        ("is very", ["is very very very good"], ["is so very"]),
        ("a very very good", ["a very very good"], ["a very good", "a very very very good"]),
        ("3", ["3 days"], ["no!!!"]),
    ],
)
def test_words_are_found_as_the_text_had_them(phrase, matching, others):
    corpus = build_corpus(matching + others, min_freq=1)
    assert sorted(set(find_phrase(corpus, phrase)[0])) == list(range(len(matching)))


def test_sentencepiece_finds_a_capital_after_a_quote(paragraphs, tmp_path):
    texts = ['saw "The Object"', "saw The Object", "saw the Object", "breathe Object"]
    corpus = build_corpus(texts + paragraphs[:300], tok=SentencePieceTokenizer(vocab_sz=300, cache_dir=tmp_path))
    assert find_phrase(corpus[:4], "The Object")[0].tolist() == [0, 1]
