import bisect
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.plan.packing import STRATEGIES, plan_packing
from fastai_compactlm.plan.sampling import permute_index

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


@st.composite
def draw_lengths_and_seq_len(draw):
    row = draw(st.integers(1, 40))
    edge_cases = st.sampled_from([0, 1, row - 1, row, row + 1, 5 * row, 300 * row + 1])
    return draw(st.lists(edge_cases | st.integers(0, 2 * row), max_size=60)), row


def list_rows(plan):
    return [plan.row(number) for number in range(plan.n_rows)]


def sample_review_lengths(n):
    return np.random.default_rng(1).lognormal(5.4, 0.65, n).astype(np.int64) + 8


def count_best_fit_rows(lens, seq_len):
    gaps = []
    for size in sorted((size for size in lens if size), reverse=True):
        index = bisect.bisect_left(gaps, size)
        bisect.insort(gaps, (gaps.pop(index) if index < len(gaps) else seq_len) - size)
    return len(gaps)


@every_strategy
@settings(max_examples=150)
@given(case=draw_lengths_and_seq_len(), seed=st.none() | st.integers(-(2**70), 2**70))
def test_every_token_is_in_one_row(strategy, case, seed):
    lens, seq_len = case
    plan = plan_packing(lens, seq_len, strategy, seed)
    rows = list_rows(plan)
    segments = sorted(segment for row in rows for segment in row)
    covered = [0] * len(lens)
    for doc, start, length in segments:
        assert start == covered[doc] and length > 0
        covered[doc] += length
    assert covered == lens
    assert plan.n_cuts == len(segments) - sum(-(-size // seq_len) for size in lens)
    used = [sum(length for _, _, length in row) for row in rows]
    assert all(0 < size <= seq_len for size in used)
    assert plan.fill == (sum(used) / (len(rows) * seq_len) if rows else 1)
    if strategy == "whole":
        assert plan.n_cuts == 0
    else:
        assert all(size == seq_len for size in used[:-1])
        assert seed is None or plan.n_cuts <= plan_packing(lens, seq_len, "concat", seed).n_cuts


@settings(max_examples=200)
@given(case=draw_lengths_and_seq_len())
def test_whole_needs_no_more_rows_than_best_fit_and_as_many_with_any_seed(case):
    lens, seq_len = case
    limit = count_best_fit_rows([size % seq_len for size in lens], seq_len) + sum(size // seq_len for size in lens)
    (n_rows,) = {plan_packing(lens, seq_len, "whole", seed).n_rows for seed in range(4)}
    assert n_rows <= limit


@pytest.mark.parametrize("seq_len", [512, 1024, 2048])
def test_fill_cuts_under_a_tenth_of_what_concat_does(seq_len):
    lens = sample_review_lengths(20_000)
    assert plan_packing(lens, seq_len).n_cuts * 10 < plan_packing(lens, seq_len, "concat").n_cuts


@every_strategy
@pytest.mark.parametrize("n_docs", [200, 5_000])
def test_a_new_seed_gives_new_adjacent_pairs(strategy, n_docs):
    def get_adjacent_pairs(seed):
        rows = list_rows(plan_packing(sample_review_lengths(n_docs), 1024, strategy, seed))
        return {frozenset((left[0], right[0])) for row in rows for left, right in pairwise(row)}

    assert get_adjacent_pairs(0) == get_adjacent_pairs(0)
    assert len(get_adjacent_pairs(0) & get_adjacent_pairs(1)) < len(get_adjacent_pairs(0)) / 4


@every_strategy
def test_rows_are_not_ordered_by_length(strategy):
    rows = list_rows(plan_packing(sample_review_lengths(10_000), 1024, strategy))
    longest = [max(length for _, _, length in row) for row in rows]
    assert abs(np.corrcoef(longest, range(len(rows)))[0, 1]) < 0.08
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.08


@every_strategy
def test_huge_documents_take_no_memory_for_their_rows(strategy):
    lens = [2**31 - 1, 2**31 - 5, 2**31 - 77, 2**30, 3]
    plan_packing([1, 2], 8, strategy)
    tracemalloc.start()
    plan = plan_packing(lens, 64, strategy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and 0 <= plan.n_rows - sum(lens) // 64 <= 3
    _, docs, starts, lengths = plan.get_segments(np.arange(0, plan.n_rows, 9973)).T
    assert (starts + lengths <= np.array(lens)[docs]).all() and starts.max() > 2**30 and set(docs) >= {0, 1, 2, 3}


@pytest.mark.parametrize("n", [1, 2, 15, 16, 17, 1000])
def test_permute_index_is_a_permutation(n):
    assert sorted(permute_index(number, n, 5) for number in range(n)) == list(range(n))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([3, -1], 8), "from 0 to"),
        (([2**32], 8), "from 0 to"),
        (([1.5], 8), "integers"),
        (([[1, 2]], 8), "flat"),
        (([3], 0), "seq_len"),
        (([3], 8.0), "seq_len"),
        (([3], 8, "bfd"), "strategy"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan_packing(*arguments)


def test_a_row_outside_the_plan_is_an_index_error():
    plan = plan_packing([5, 5, 5], 8)
    assert plan.row(-1) == plan.row(1)
    for number in (2, -3):
        with pytest.raises(IndexError):
            plan.row(number)
