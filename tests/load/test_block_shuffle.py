"""The block shuffle has every guarantee of the full shuffle, on a local disk and at a URL."""

import gc
import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import VOCAB, make_documents, run_web_server

from fastai_compactlm.all import (
    Corpus,
    CorpusError,
    PackedDataLoader,
    StreamLMDataLoader,
    TokenBudgetDataLoader,
    concat_corpora,
    mix_corpora,
    write_corpus,
)
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks

LOADER_CLASSES = [StreamLMDataLoader, PackedDataLoader]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpora")
    write_corpus(make_documents(3000), root / "plain", shard_size=200_000)
    write_corpus(make_documents(3000), root / "compressed", shard_size=200_000, compress=True)
    write_corpus(make_documents(1200, seed=1, spans=True, longest=120), root / "spans", shard_size=50_000)
    return root


@pytest.fixture
def treat_as_large(monkeypatch):
    """Treat every corpus at a URL as too large to hold in memory."""
    for module in ("store.storage", "load.block_shuffle"):
        monkeypatch.setattr(f"fastai_compactlm.{module}.SMALL_CORPUS_BYTES", 0)


def open_remote(root, name, cache, limit="100kB"):
    return Corpus(f"file://{root / name}", cache, limit)


def to_arrays(loader):
    return [[part.numpy() for part in batch] for batch in loader]


def assert_same(actual, expected):
    assert len(actual) == len(expected) > 0
    assert all(np.array_equal(a, b) for one, other in zip(actual, expected) for a, b in zip(one, other, strict=True))  # noqa: B905


def get_sorted_pairs(batches):
    """Return each (input, target) pair as one integer, sorted."""
    return np.sort(np.concatenate([(x * 3000 + y)[y != -100] for x, *_, y in batches]))


VIEWS = {
    "whole": lambda corpus: corpus,
    "slice": lambda corpus: corpus[700:90:-3],
    "split": lambda corpus: corpus.split(0.1)[1],
    "one": lambda corpus: corpus[[5]],
    "mix": lambda corpus: mix_corpora([corpus[:500], corpus[600:640]], [1, 1]),
}


@settings(max_examples=30)
@given(
    st.sampled_from(["plain", "compressed", "spans"]),
    st.sampled_from(list(VIEWS)),
    st.sampled_from(["fill", "concat", "whole"]),
    st.sampled_from([1, 3, 8, 34, 64]),
    st.sampled_from([128, 250, 5000]),
    st.sampled_from([True, 1, 200_000]),
)
def test_packed_epochs_have_each_target_once(root, name, view, strategy, bs, seq_len, window):
    corpus = VIEWS[view](Corpus(root / name))
    full = PackedDataLoader(corpus, bs, seq_len, strategy, shuffle=True, seed=0)
    loader = PackedDataLoader(corpus, bs, seq_len, strategy, shuffle=True, seed=0, shuffle_window=window)
    expected, n_batches = get_sorted_pairs(to_arrays(full)), len(loader)
    for _ in range(2):
        batches = to_arrays(loader)
        assert len(batches) == n_batches and np.array_equal(get_sorted_pairs(batches), expected)
    if strategy == "concat" or (strategy == "fill" and not corpus.has_spans):
        assert n_batches == len(full)
    for x, pos, y in batches:  # a segment's positions count up from 0, and each of its targets is its next input
        continues = pos[:, 1:] > 0
        assert not pos[:, 0].any() and np.array_equal(pos[:, 1:][continues], pos[:, :-1][continues] + 1)
        assert ((y[:, :-1] == x[:, 1:]) | (y[:, :-1] == -100))[continues].all()


@settings(max_examples=15)
@given(
    st.sampled_from(["plain", "compressed"]),
    st.sampled_from(["whole", "slice", "split", "mix"]),
    st.sampled_from([1, 5, 64]),
    st.sampled_from([True, 1, 200_000]),
    st.booleans(),
)
def test_a_stream_is_whole_documents_end_to_end(root, name, view, bs, window, eos):
    corpus = VIEWS[view](Corpus(root / name))
    loader = StreamLMDataLoader(corpus, bs, 300, shuffle=True, seed=0, eos=eos, shuffle_window=window)
    batches = to_arrays(loader)
    x, y = (np.concatenate(parts, axis=1).ravel() for parts in zip(*batches, strict=True))
    assert len(batches) == len(StreamLMDataLoader(corpus, bs, 300, eos=eos)) and np.array_equal(x[1:], y[:-1])
    docs = [[*text.ids.tolist(), *[0] * (eos and not text.closed)] for text in corpus]
    remaining, by_prefix = Counter(map(tuple, filter(None, docs))), {tuple(doc[:2]): doc for doc in docs}
    stream, offset = [*x.tolist(), y[-1]], 0
    while offset < len(stream) - 1:
        doc = by_prefix[tuple(stream[offset : offset + 2]) if stream[offset] else (0,)]
        assert stream[offset : offset + len(doc)] == doc[: len(stream) - offset]
        remaining[tuple(doc)], offset = remaining[tuple(doc)] - 1, offset + len(doc)
    assert min(remaining.values()) == 0 and sum(len(doc) * count for doc, count in remaining.items()) <= bs


@pytest.mark.parametrize(
    "loader_class, name",
    [(LOADER_CLASSES[0], "compressed"), (LOADER_CLASSES[1], "plain"), (LOADER_CLASSES[1], "spans")],
)
@pytest.mark.usefixtures("treat_as_large")
def test_a_run_resumes_under_another_world_size_and_cache(root, tmp_path, loader_class, name):
    def make_loader(limit, bs=48, **options):
        return loader_class(open_remote(root, name, tmp_path / limit, limit), bs, 128, shuffle=True, **options)

    first = make_loader("190kB" if name == "spans" else "250kB", seed=3)
    expected = to_arrays(first) + to_arrays(first)
    assert_same(
        expected[:4],
        to_arrays(islice(loader_class(Corpus(root / name), 48, 128, shuffle=True, seed=3, shuffle_window=True), 4)),
    )
    assert not np.array_equal(expected[0][0], expected[len(first)][0])
    first.set_epoch(0)
    list(islice(first, 5))
    ranks = [make_loader("1GB", 16, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    shares = [to_arrays(loader) + to_arrays(loader) for loader in ranks]
    assert_same([list(map(np.concatenate, zip(*step))) for step in zip(*shares)], expected[5:])  # noqa: B905


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_full_shuffle_is_the_same_at_a_url(root, tmp_path, request, loader_class, is_large):
    local = loader_class(Corpus(root / "plain")[::4], 8, 128, shuffle=True, seed=1)
    if is_large:
        request.getfixturevalue("treat_as_large")
    else:
        assert_same(
            to_arrays(loader_class(open_remote(root, "plain", tmp_path, None)[::4], 8, 128, shuffle=True, seed=1)),
            to_arrays(local),
        )
    list(islice(local, 60))
    remote = loader_class(open_remote(root, "plain", tmp_path, "900kB")[::4], 8, 128, shuffle=True)
    remote.load_state_dict(state := local.state_dict())
    local.load_state_dict(state)
    assert "window" not in state
    assert_same(to_arrays(remote), to_arrays(local))


@pytest.mark.parametrize("view", ["whole", "split", "slice"])
@pytest.mark.usefixtures("treat_as_large")
def test_unshuffled_order_is_kept(root, tmp_path, view):
    corpora = [VIEWS[view](corpus) for corpus in (open_remote(root, "compressed", tmp_path), Corpus(root / "plain"))]
    assert_same(*(to_arrays(StreamLMDataLoader(corpus, 4, 500, backwards=True)) for corpus in corpora))
    assert_same(*(to_arrays(PackedDataLoader(corpus, 4, 500, "concat")) for corpus in corpora))
    assert np.array_equal(*(get_sorted_pairs(to_arrays(PackedDataLoader(corpus, 4, 500))) for corpus in corpora))


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
@pytest.mark.usefixtures("treat_as_large")
def test_each_rank_fetches_its_share_through_a_small_cache(root, tmp_path, loader_class):
    size = Corpus(root / "plain").nbytes
    with run_web_server(root) as web:
        for rank in range(2):
            corpus = Corpus(f"{web.url}/plain", tmp_path / str(rank), size // 10)
            for _ in loader_class(corpus, 4, 256, shuffle=True, seed=0, rank=rank, world_size=2):
                pass
            assert sum(path.stat().st_size for path in tmp_path.glob(f"{rank}/*/*.block")) <= size // 10
    assert size < sum(web.sent) < 1.15 * size


def test_real_ranks_with_different_caches_share_one_order(root, tmp_path):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = Path(__file__).parents[1] / "programs" / "read_remote.py"
    with run_web_server(root) as web:
        command = [sys.executable, "-m", "torch.distributed.run", *launch, program, f"{web.url}/plain"]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    for loader_class, (state, first_rows), (other_state, second_rows) in zip(
        LOADER_CLASSES, first, second, strict=True
    ):
        (single := loader_class(Corpus(root / "plain"), 8, 256, shuffle=True)).load_state_dict(state)
        joined = [
            list(map(np.concatenate, zip(*halves, strict=True))) for halves in zip(first_rows, second_rows, strict=True)
        ]
        assert state == other_state
        assert_same(joined, to_arrays(single))


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
@pytest.mark.usefixtures("treat_as_large")
def test_an_epoch_that_overflows_the_cache_leaves_the_validation_set_in_it(root, tmp_path, loader_class):
    with run_web_server(root) as web:
        corpus = Corpus(f"{web.url}/plain", tmp_path, "200kB")
        train, valid = loader_class(corpus[:-100], 4, 256, shuffle=True), loader_class(corpus[-100:], 4, 256)
        for _ in range(2):
            assert len(list(train)) == len(train)
            web.requests.clear()
            assert len(list(valid)) == len(valid)
        assert not any(name.startswith("tokens") for name in web.requests)


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
@pytest.mark.usefixtures("treat_as_large")
def test_blocks_are_freed_as_the_window_advances_without_the_garbage_collector(tmp_path, loader_class):
    local = write_corpus([np.full(1000, 7)] * 20_000, tmp_path / "corpus", VOCAB)
    loader = loader_class(open_remote(tmp_path, "corpus", tmp_path / "cache", "10MB"), 4, 4096, shuffle=True)
    loader.one_batch()
    gc.disable()
    tracemalloc.start()
    try:
        assert sum(1 for _ in loader) == len(loader)
        assert tracemalloc.get_traced_memory()[1] < local.nbytes / 2
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
def test_workers_share_one_cache_and_a_second_epoch_sends_no_request(root, tmp_path, loader_class):
    expected = loader_class(Corpus(root / "plain"), 8, 512, shuffle=True, seed=0, shuffle_window=True)
    with run_web_server(root) as web:
        web.query = "sig=very-secret"
        corpus = Corpus(f"{web.url}/plain?{web.query}", tmp_path)
        loader = loader_class(corpus, 8, 512, shuffle=True, seed=0, shuffle_window=True, num_workers=2)
        assert_same(to_arrays(loader), to_arrays(expected))
        assert sum(web.sent) < 1.15 * corpus.nbytes
        web.requests.clear()
        assert_same(to_arrays(loader), to_arrays(expected))
        reopen_count = 0 if multiprocessing.get_start_method() == "fork" else 2  # a spawned worker starts the corpus
        assert web.requests == ["manifest.json"] * reopen_count and b"very-secret" not in pickle.dumps(loader)


@pytest.mark.usefixtures("treat_as_large")
def test_token_budgets_take_each_document_once_and_each_block_once(root, tmp_path):
    local = Corpus(root / "plain")[::2]
    with run_web_server(root) as web:
        corpus = Corpus(f"{web.url}/plain", tmp_path, "100kB")[::2]
        ranks = [TokenBudgetDataLoader(corpus, 2000, shuffle=True, seed=0, rank=rank, world_size=2) for rank in (0, 1)]
        shares = list(map(to_arrays, ranks))
    assert len(shares[0]) == len(shares[1]) == len(ranks[0]) and sum(web.sent) < 1.5 * local.nbytes
    rows = [row for share in shares for x, mask, docs in share for row in zip(docs, x, mask, strict=True)]
    assert sorted(doc for doc, _, _ in rows) == list(range(1500)) and max(x.size for x, _, _ in shares[0]) <= 2000
    assert all(np.array_equal(ids[mask], local[doc].ids) for doc, ids, mask in rows)


def test_local_and_remote_corpora_mix(root, tmp_path):
    local, in_memory = Corpus(root / "spans"), write_corpus(make_documents(50, seed=5), None)
    corpora = [
        concat_corpora([first[:900], local, in_memory])
        for first in (open_remote(root, "plain", tmp_path), Corpus(root / "plain"))
    ]
    loaders = [PackedDataLoader(corpus, 4, 256, shuffle=True, seed=0, shuffle_window=True) for corpus in corpora]
    assert_same(*map(to_arrays, loaders))


def test_the_window_mixes_blocks_and_spreads_a_mix_s_copies(root):
    corpus = Corpus(root / "plain")

    def get_document_order(view):
        batches = to_arrays(PackedDataLoader(view, 4, 512, "whole", shuffle=True, seed=0, shuffle_window=True))
        x, pos = (np.concatenate([batch[part].ravel() for batch in batches]) for part in (0, 1))
        starts = np.flatnonzero((pos == 0) & (x > 0))
        return (x[starts] - 1) * 2000 + x[starts + 1] - 1

    order = get_document_order(corpus)
    assert np.median(np.abs(np.diff(order))) > 300
    order = get_document_order(corpus[np.r_[np.arange(3000), [1500] * 19]])
    assert np.median(np.diff(np.flatnonzero(order == 1500))) > 40


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
@pytest.mark.usefixtures("treat_as_large")
def test_a_cache_too_small_for_a_window_reports_the_size_needed(root, tmp_path, loader_class):
    with pytest.raises(CorpusError, match=r"may hold 1,000 bytes, and one window of this loader needs") as error:
        loader_class(open_remote(root, "plain", tmp_path, 1000), 4, 128, shuffle=True)
    needed = int(str(error.value).split("needs ")[1].split(".")[0].replace(",", ""))
    loader_class(open_remote(root, "plain", tmp_path, needed), 4, 128, shuffle=True).one_batch()
    with pytest.raises(ValueError, match="shuffle_window is a number"):
        loader_class(Corpus(root / "plain"), shuffle_window="large")


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
def test_more_documents_than_a_full_shuffle_can_hold(tmp_path, loader_class):
    block = Block(np.ones(2**21, np.uint16), np.full(2**21, 1))
    corpus = concat_corpora([write_blocks([block], tmp_path, VOCAB)] * 1100)
    loader = loader_class(corpus, 4, 64, shuffle=True, seed=0)
    assert len(corpus) > 2**31 and abs(len(loader) - 2 * len(corpus) / 256) <= 1
    loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 2})
    assert [torch.unique(x).tolist() for x, *_ in loader] == [[0, 1]] * 2


@pytest.mark.parametrize("loader_class", [*LOADER_CLASSES, TokenBudgetDataLoader])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_large", [False, True])
def test_ranks_passed_explicitly_ignore_their_cache_limits(root, tmp_path, request, loader_class, shuffle, is_large):
    def load_share(rank, cache_limit):
        corpus = open_remote(root, "plain", tmp_path / cache_limit, cache_limit)[:600]
        size = {"max_tokens": 4096} if loader_class is TokenBudgetDataLoader else {"bs": 2, "seq_len": 2048}
        return to_arrays(loader_class(corpus, shuffle=shuffle, rank=rank, world_size=2, **size))

    if is_large:
        request.getfixturevalue("treat_as_large")
    assert_same(load_share(1, "150kB"), load_share(1, "1GB"))
