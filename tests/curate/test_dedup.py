"""Exact and near duplicates, against brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.curate import dedup, near_duplicates, scanner
from fastai_compactlm.curate.dedup import dedup_corpus, find_duplicates
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import concat_corpora
from fastai_compactlm.store.write import write_corpus

VOCAB = Vocab(["xxeos", *(f"w{number}" for number in range(1, 5000))])


@pytest.fixture
def draw_ids():
    rng = np.random.default_rng(0)
    return lambda count: rng.integers(1, len(VOCAB), count).tolist()


def make_corpus(docs, **options):
    return write_corpus(docs, None, VOCAB, **options)


def make_example(prompt, answer):
    return Text(prompt + answer, VOCAB, [False] * len(prompt) + [True] * len(answer))


def find_matches(corpus, near=None, **options):
    actual = find_duplicates(corpus, near, **options)
    return dict(zip(actual.docs.tolist(), actual.originals.tolist(), strict=True))


def compute_jaccard(left, right, n=5):
    left, right = (
        {tuple(ids[offset : offset + n]) for offset in range(max(len(ids) - n, 0) + 1)} for ids in (left, right)
    )
    return len(left & right) / len(left | right)


def edit_ids(ids, count, rng):
    ids = list(ids)
    for index in rng.integers(0, len(ids) - count, count):
        ids[index : index + rng.integers(0, 2)] = rng.integers(1, len(VOCAB), rng.integers(0, 3)).tolist()
    return ids


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.tuples(st.integers(1, 2), st.booleans()), max_size=3), min_size=1), st.booleans(), st.data()
)
def test_exact_duplicates_are_those_of_a_dict(docs, compress, data):
    texts = [Text([token for token, _ in doc], VOCAB, [learned for _, learned in doc]) for doc in docs]
    order = data.draw(st.lists(st.integers(0, len(docs) - 1)))
    firsts = {}
    originals = [firsts.setdefault(tuple(docs[doc]), index) for index, doc in enumerate(order)]
    view = make_corpus(texts, compress=compress, shard_size=200)[order]
    assert find_matches(view) == {index: first for index, first in enumerate(originals) if first != index}
    assert list(dedup_corpus(view)) == [texts[order[index]] for index in firsts.values()]


def test_equal_hashes_alone_remove_nothing(monkeypatch):
    monkeypatch.setattr(dedup, "_hash_documents", lambda batch: np.zeros(len(batch.body_ends), np.uint64))
    docs = [[1, 2], [2, 1], [1], [2, 1], make_example([1], [2]), [1], [1, 2], make_example([1], [2])]
    assert find_matches(make_corpus(docs)) == {3: 1, 5: 2, 6: 0, 7: 4}


def test_a_stored_eos_makes_no_difference_unless_it_is_learned_differently():
    closed, bare = make_corpus([[1, 2, 0], [0]]), make_corpus([[1, 2], [], [1, 2, 0], [3]])
    assert find_matches(concat_corpora([closed, bare])) == {2: 0, 3: 1}
    only_eos_learned = Text([1, 2, 0], VOCAB, [False, False, True], closed=True)
    assert not find_matches(make_corpus([only_eos_learned, Text([1, 2], VOCAB, [False, False])]))


def test_similarities_of_edited_copies_equal_brute_force(draw_ids):
    rng = np.random.default_rng(1)
    docs = [draw_ids(size) for size in rng.integers(30, 1500, 600)]
    copies = [edit_ids(doc, 1 + int(rng.random() * len(doc) / 20), rng) for doc in docs]
    truth = np.array(list(map(compute_jaccard, docs, copies)))
    for threshold in 0.5, 0.8:
        actual = find_duplicates(make_corpus(docs + copies), threshold)
        assert (actual.docs == actual.originals + 600).all()
        np.testing.assert_allclose(actual.similarity, truth[actual.originals], rtol=1e-6)
        assert actual.similarity.min() >= np.float32(threshold)
        assert set(np.flatnonzero(truth >= threshold + 0.1)) <= set(actual.originals)
    assert (truth >= 0.9).sum() > 50 and (truth < 0.7).sum() > 50


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_similarity_chain_removes_only_matches_of_kept_documents(draw_ids, shuffle):
    stream = draw_ids(3000)
    starts = np.random.default_rng(0).permutation(500) * 5 if shuffle else np.arange(500) * 5
    docs = [stream[start : start + 300] for start in starts]
    actual = find_matches(make_corpus(docs), 0.8)
    assert all(first < doc and first not in actual for doc, first in actual.items())
    assert min(compute_jaccard(docs[doc], docs[first]) for doc, first in actual.items()) >= 0.8
    kept_starts = np.sort(np.delete(starts, list(actual)))
    assert np.diff(kept_starts).min() > 15  # no two that are 0.9 similar


@pytest.mark.parametrize("kind", ["edits", "serial numbers"])
def test_a_large_group_leaves_one_and_is_measured_about_once(draw_ids, monkeypatch, kind):
    rng, text, measured, measure = np.random.default_rng(0), draw_ids(300), [], near_duplicates._compare_pairs
    docs = [text] + [edit_ids(text, 1, rng) if kind == "edits" else text + draw_ids(2) for _ in range(3000)]
    monkeypatch.setattr(
        near_duplicates, "_compare_pairs", lambda *args: measured.append(len(args[-1])) or measure(*args)
    )
    assert len(dedup_corpus(make_corpus(docs), 0.8)) == 1
    assert sum(measured) < 1.1 * len(docs)


def test_a_full_bucket_of_different_documents_takes_linear_work(draw_ids, monkeypatch):
    measured, measure, suffix = [], near_duplicates._compare_pairs, draw_ids(200)
    monkeypatch.setattr(
        near_duplicates, "_compare_pairs", lambda *args: measured.append(len(args[-1])) or measure(*args)
    )
    assert len(dedup_corpus(make_corpus([draw_ids(40) + suffix for _ in range(2000)]), 0.8)) == 2000
    assert 2000 < sum(measured) < 10 * 2000


def test_an_example_is_removed_only_if_prompt_and_answer_are_both_similar(draw_ids):
    system, question, answer, suffix = draw_ids(800), draw_ids(20), draw_ids(200), draw_ids(300)
    first = make_example(system + question, answer)
    for other in (
        make_example(system + draw_ids(20), answer),
        make_example(system + question, draw_ids(10)),
        system + question + answer,
    ):
        assert not find_matches(make_corpus([first, other]), 0.8)
    assert find_matches(make_corpus([first, make_example(system + question, answer[:-3] + draw_ids(3))]), 0.8) == {1: 0}
    assert find_matches(make_corpus([first, make_example(system + draw_ids(1) + question[1:], answer)]), 0.8) == {1: 0}
    assert not find_matches(make_corpus([make_example(draw_ids(20) + suffix, answer) for _ in range(2)]), 0.8)
    assert not find_matches(make_corpus([make_example([number] + question, [7]) for number in (1, 2)]), 0.8)


@pytest.mark.parametrize("with_spans", [False, True])
def test_near_copies_are_found_behind_shared_prefixes_and_nothing_else_is(draw_ids, with_spans):
    system, shots = draw_ids(2000), [draw_ids(300) for _ in range(3)]
    pairs = [(system + shots[number % 3] + draw_ids(10), draw_ids(20 + number)) for number in range(60)]
    pairs += [(prompt, answer[:-1]) for prompt, answer in pairs[:30]]
    corpus = make_corpus([make_example(*pair) if with_spans else pair[0] + pair[1] for pair in pairs])
    assert find_matches(corpus, 0.8) == {60 + number: number for number in range(30)}


def test_copies_with_other_suffixes_are_not_taken_for_a_shared_prefix(draw_ids):
    text = draw_ids(1000)
    docs = [text] + [text[:-size] + draw_ids(size) for size in range(10, 60, 10)]
    assert len(dedup_corpus(make_corpus(docs), 0.8)) == 1


def test_short_documents_are_matched_whole():
    docs = [[], [1], [1, 2], [1, 2, 3, 4], [1, 2, 3, 4, 5], [2, 1], [], [1, 2], [0, 1], [0, 0, 1]]
    assert find_matches(make_corpus(docs), 0.01) == {6: 0, 7: 2}


def test_an_exact_copy_of_a_near_copy_is_matched_to_the_kept_document(draw_ids):
    text = draw_ids(100)
    actual = find_duplicates(make_corpus([text, text[:-1], text[:-1], text]), 0.8)
    assert actual.originals.tolist() == [0, 0, 0]
    np.testing.assert_allclose(actual.similarity, [95 / 96, 95 / 96, 1])


def test_long_texts_in_a_small_alphabet_are_not_similar():
    rng = np.random.default_rng(0)
    genes = ["".join(rng.choice(list("ACGT"), 20_000)) for _ in range(3)]
    for corpus in (
        build_corpus(genes, tok="bytes"),
        write_corpus([["ACGT".index(base) for base in gene] for gene in genes], None, list("ACGT")),
    ):
        assert find_matches(corpus, 0.8) == {} and len(find_matches(corpus, 0.8, n=5)) == 2


def test_results_do_not_depend_on_the_scan_batch_size(draw_ids, monkeypatch):
    rng, texts = np.random.default_rng(0), [draw_ids(200) for _ in range(20)]
    corpus = make_corpus([edit_ids(texts[number % 20], number % 7, rng) for number in range(400)])[::-1]
    expected = find_matches(corpus, 0.8, n_workers=0)
    monkeypatch.setattr(scanner, "BATCH_TOKENS", 1000)
    monkeypatch.setattr(scanner, "BATCH_DOCUMENTS", 37)
    assert len(expected) > 100 and find_matches(corpus, 0.8, n_workers=3) == expected


def test_no_documents():
    assert len(dedup_corpus(make_corpus([[1]])[:0])) == len(dedup_corpus(make_corpus([[1]])[:0], 0.8)) == 0


@pytest.mark.parametrize("bad", [0, -0.5, 1.01, float("nan"), True, "0.8"])
def test_a_bad_threshold_is_refused(bad):
    with pytest.raises(CorpusError, match="near is a Jaccard similarity"):
        dedup_corpus(make_corpus([[1]]), bad)


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(CorpusError, match="n= would do nothing"):
        dedup_corpus(make_corpus([[1]]), n=3)
    with pytest.raises(CorpusError, match="whole number"):
        dedup_corpus(make_corpus([[1]]), 0.8, n=0)


@pytest.mark.parametrize("near", [None, 0.8])
def test_texts_that_differ_in_unknown_words_are_kept(near):
    review = "a slow start but the second half is as good as anything that we have seen this year"
    letters = [f"dear {name} {review}" for name in ("alice", "bob", "carol")]
    texts = ["thanks dave", "thanks erin", *letters, f"{review} says frank", f"{review} says frank", "thanks", "thanks"]
    corpus = build_corpus(texts)
    assert corpus[0] == corpus[1] and corpus[2] == corpus[3] == corpus[4]
    assert find_matches(corpus, near) == {6: 5, 8: 7}
    assert find_matches(concat_corpora([corpus[:5], corpus[1:4:2]]), near) == {5: 1, 6: 3}


@pytest.mark.parametrize("tok", [None, "google-bert/bert-base-uncased"])
def test_text_checksums_decide_between_equal_ids_in_views_and_copies(tok, tmp_path):
    review = "a slow start but the second half is as good as anything that we have seen this year"
    texts = [f"{review} \N{SLOTH}", f"{review} \N{OTTER}", *["so \N{SKUNK}"] * 2, "so \N{LLAMA}", review, review]
    corpus = build_corpus(texts, tmp_path / "built", tok=tok)
    assert corpus[0] == corpus[1] and corpus[2] == corpus[4]
    uploaded = write_corpus(corpus[:-1], f"memory://{tmp_path.name}/corpus", compress=True)
    assert find_matches(corpus) == find_matches(build_corpus(texts, tok=tok)) == {3: 2, 6: 5}
    assert find_matches(uploaded) == find_matches(write_corpus(uploaded[:], None)) == {3: 2}
    assert find_matches(write_corpus(list(corpus), None)) == {6: 5}  # a `Text` has no checksum, so nothing is proved


def test_long_texts_with_one_unknown_word_are_near_duplicates():
    corpus = write_corpus([[0, *range(1, 200)]] * 3, None, ["xxunk", *VOCAB[1:]])
    assert (find_matches(corpus), find_matches(corpus, 0.8), find_matches(corpus, 1)) == ({}, {1: 0, 2: 0}, {})
