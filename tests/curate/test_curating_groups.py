"""Deduplication and overlap keep or remove a group whole, and see only the tokens of a truncated view."""

import numpy as np
import pytest

from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.curate.dedup import dedup_corpus, find_duplicates
from fastai_compactlm.curate.overlap import find_overlap, find_passages
from fastai_compactlm.curate.phrase import find_phrase
from fastai_compactlm.store.corpus import Corpus, concat_corpora
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.storage import Storage
from fastai_compactlm.store.write import write_blocks, write_corpus

VOCAB = Vocab(["xxeos", *(f"w{number}" for number in range(1, 5000))])
PROMPT, OTHER_PROMPT, A, B, C = np.random.default_rng(0).integers(2, len(VOCAB), (5, 100)).tolist()


def make_groups(groups, has_pairs=False, dest=None):
    """Return a corpus of `groups`, each a prompt and its answers."""
    docs = [(prompt, answer) for prompt, *answers in groups for answer in answers]
    ids = np.concatenate([prompt + answer for prompt, answer in docs])
    learned = np.concatenate([[False] * len(prompt) + [True] * len(answer) for prompt, answer in docs])
    lengths, sizes = np.array([len(a) + len(b) for a, b in docs]), np.array([len(it) - 1 for it in groups])
    return write_blocks([Block(ids, lengths, learned=learned, group_sizes=sizes, has_pairs=has_pairs)], dest, VOCAB)


def edit_last(ids):
    return [*ids[:-1], 1]


@pytest.mark.parametrize("is_remote", [False, True])
def test_pairs_match_only_if_both_sides_do(is_remote, tmp_path, monkeypatch):
    groups = [
        (PROMPT, A, B),
        (PROMPT, A, C),
        (PROMPT, C, B),
        (PROMPT, B, A),
        (OTHER_PROMPT, A, B),
        (OTHER_PROMPT, C, edit_last(C)),
        (PROMPT, edit_last(C), B),
        (PROMPT, A, C),
    ]
    corpus = make_groups(groups, True, tmp_path / "pairs")
    if is_remote:
        monkeypatch.setattr(Storage, "is_small", False, raising=False)
        corpus = Corpus(f"file://{corpus.path}")
    exact, near = find_duplicates(corpus), find_duplicates(corpus, 0.8)
    assert (exact.docs.tolist(), exact.originals.tolist()) == ([14, 15], [2, 3])
    assert (near.docs.tolist(), near.originals.tolist()) == ([12, 13, 14, 15], [4, 5, 2, 3])
    assert near.similarity.tolist() == pytest.approx([95 / 97] * 2 + [1] * 2)
    assert near.kept.has_pairs and near.kept.group_sizes.tolist() == [2] * 6


@pytest.mark.parametrize("near", [None, 0.8])
def test_random_groups_against_brute_force(near):
    rng, answers = np.random.default_rng(1), [A, B, edit_last(A)]
    keys = [
        (is_pair, *rng.integers(0, 3, 2 if is_pair else rng.integers(1, 3 if near else 5)))
        for is_pair in (0, 1)
        for _ in range(30)
    ]
    groups = [(PROMPT, *(answers[it] for it in key[1:])) for key in keys]
    order = rng.integers(0, 60, 90)
    corpus = concat_corpora([make_groups(groups[:30]), make_groups(groups[30:], True)]).select_groups(order)
    classes = [tuple(np.array(keys[index]) % (2 if near else 3)) for index in order]
    expected = corpus.select_groups([index for index, it in enumerate(classes) if classes.index(it) == index])
    actual = dedup_corpus(corpus, near)
    assert (actual.identities.tolist(), actual.group_sizes.tolist()) == (
        expected.identities.tolist(),
        expected.group_sizes.tolist(),
    )


def test_every_member_of_a_group_is_compared():
    corpus = make_groups([(PROMPT, A, B, C), (PROMPT, A, edit_last(B), C), (PROMPT, A, A, C)])
    assert find_duplicates(corpus, 0.8).docs.tolist() == [3, 4, 5]


def test_overlap_marks_whole_groups():
    corpus, other = make_groups([(PROMPT, A, B), (PROMPT, A, C), (PROMPT, A)]), write_corpus([C[40:70]], None, VOCAB)
    assert find_passages(corpus, other).docs.tolist() == [3]
    assert find_overlap(corpus, other).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("compress", [False, True])
def test_a_truncated_view_hides_the_tokens_that_it_cut(compress):
    corpus = write_corpus([A + B, A + C, C[:50], B + A, edit_last(B) + C], None, VOCAB, compress=compress)
    view, other = corpus.truncate(100), write_corpus([C[20:60]], None, VOCAB)
    assert [find_duplicates(view, near).docs.tolist() for near in (None, 0.8)] == [[1], [1, 4]]
    assert dedup_corpus(view).lens.tolist() == [100, 50, 100, 100]
    assert np.flatnonzero(find_overlap(view, other)).tolist() == find_phrase(view, C[:9])[0].tolist() == [2]
    pairs = make_groups([(PROMPT, A + B, C), (PROMPT, A + C, C)], True)
    assert (len(dedup_corpus(pairs)), len(dedup_corpus(pairs.truncate(200)))) == (4, 2)
