import copy
import itertools
import json
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.text.data import LMDataLoader, LMTensorText, TensorText
from fastai.torch_core import set_seed
from fasttransform import Transform
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.load import base, gather
from fastai_compactlm.load.ranks import agree_on_seed
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.corpus import concat_corpora
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks, write_corpus

VOCAB = Vocab(["xxeos", "xxbos", *map(str, range(2, 5_000))])


def make_distinct_docs(lens):
    """Return documents in which every token is different, so that each token of a batch identifies its source."""
    return np.split(np.arange(2, 2 + sum(lens)), np.cumsum(lens)[:-1])


def to_lists(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def read_stream(loader):
    """Return every token that an epoch reads, in stream order."""
    xs, ys = (torch.cat(parts, dim=1) for parts in zip(*loader, strict=True))
    assert xs.flatten()[1:].tolist() == ys.flatten()[:-1].tolist()
    return [*xs.flatten().tolist(), int(ys[-1, -1])]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    lens = np.random.default_rng(0).integers(1, 30, 120)
    return write_corpus(make_distinct_docs(lens), tmp_path_factory.mktemp("stream") / "corpus", VOCAB, shard_size=400)


def make_loader(corpus, **options):
    return StreamLMDataLoader(corpus, **{"bs": 6, "seq_len": 7, "shuffle": True, "seed": 3} | options)


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_unshuffled_batches_are_fastais(lens, bs, seq_len, eos, backwards, compress):
    assume(sum(lens) > bs)
    docs = make_distinct_docs(lens)
    corpus = write_corpus(docs, None, VOCAB, compress=compress, shard_size=30)
    actual = StreamLMDataLoader(corpus, bs, seq_len, eos=eos, backwards=backwards)
    expected = [[*doc[:: -1 if backwards else 1], *[0] * eos] for doc in docs]
    stock = LMDataLoader([torch.tensor(doc) for doc in expected if doc], bs=bs, seq_len=seq_len)
    assert to_lists(actual) == to_lists(stock)
    assert len(actual) == len(stock)


def test_batches_are_separate_contiguous_int64_of_fastais_types(corpus):
    batches = list(make_loader(corpus))
    expected = to_lists(batches)
    for x, y in batches:
        assert (type(x), type(y), x.dtype, y.dtype) == (LMTensorText, TensorText, torch.int64, torch.int64)
        assert x.is_contiguous() and y.is_contiguous()
        x.zero_()
    assert [y.tolist() for _, y in batches] == [y for _, y in expected]
    assert to_lists(make_loader(corpus)) == expected


@pytest.mark.parametrize("size", [256, 65_536, 65_537])
def test_the_highest_id_of_each_dtype_survives(size):
    corpus = write_corpus([[size - 1, 0, size - 1]], None, list(map(str, range(size))))
    assert to_lists(StreamLMDataLoader(corpus, bs=1)) == [[[[size - 1, 0]], [[0, size - 1]]]]


def test_eos_is_added_unless_documents_start_with_xxbos_or_have_it():
    def make_stream(docs, ends_in_eos=False, vocab=VOCAB, **options):
        return read_stream(StreamLMDataLoader(write_corpus(docs, None, vocab, ends_in_eos=ends_in_eos), 1, **options))

    assert make_stream([[5, 6], [7]]) == [5, 6, 0, 7, 0]
    assert make_stream([[1, 6], [1, 7]]) == [1, 6, 1, 7]
    assert make_stream([[1, 6], [1, 7]], eos=True) == [1, 6, 0, 1, 7, 0]
    assert make_stream([[5, 0], [7, 0]], ends_in_eos=True, eos=True) == [5, 0, 7, 0]
    assert make_stream([[5, 6, 0], [7, 0]], ends_in_eos=True, backwards=True) == [6, 5, 0, 7, 0]
    assert make_stream([[0, 1], [1]], vocab=Vocab("ab")) == [0, 1, 1]
    with pytest.raises(CorpusError, match="no EOS"):
        make_stream([[0, 1], [1]], vocab=Vocab("ab"), eos=True)


def test_a_shuffled_epoch_is_the_whole_documents_in_a_new_order(corpus):
    view = concat_corpora([corpus[::2], corpus[[5, 1]]])
    loader, orders = make_loader(view, bs=1), []
    for _ in range(3):
        stream = np.array(read_stream(loader))
        orders.append([doc[:-1].tolist() for doc in np.split(stream, np.flatnonzero(stream == 0) + 1)[:-1]])
        assert sorted(orders[-1]) == sorted(list(text) for text in view)
    assert orders[0] != orders[1] != orders[2]


def test_only_loops_advance_the_epoch(corpus):
    reference = make_loader(corpus)
    epochs = [to_lists(reference) for _ in range(3)]
    loader = make_loader(corpus)
    loader.show_batch()
    assert to_lists([loader.one_batch()]) == epochs[0][:1] and len(loader) == len(epochs[0])
    for _ in loader:
        break
    assert to_lists(loader) == epochs[1]
    loader.set_epoch(0)
    assert to_lists(loader) == epochs[0]
    assert to_lists(make_loader(corpus, seed=4)) not in epochs


def test_no_seed_follows_set_seed_and_a_seed_keeps_torchs_rng_state(corpus):
    def run_epoch(seed):
        set_seed(seed)
        return to_lists(make_loader(corpus, seed=None))

    assert run_epoch(1) == run_epoch(1) != run_epoch(2)
    before = torch.get_rng_state()
    to_lists(make_loader(corpus))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_stack_to_one_process(corpus, world_size):
    for seed in (3, None):
        ranks = [make_loader(corpus, bs=2, seed=seed, rank=rank, world_size=world_size) for rank in range(world_size)]
        whole = make_loader(corpus, bs=2 * world_size, seed=seed or 0)
        for _ in range(2):
            stacked = [map(torch.cat, zip(*step, strict=True)) for step in zip(*ranks, strict=True)]
            assert to_lists(stacked) == to_lists(whole)
        assert {len(rank) for rank in ranks} == {len(whole)}


def test_distributed_trainer_does_not_split_again(corpus):
    from fastai.distributed import DistributedDL, DistributedTrainer

    loader = make_loader(corpus)
    assert DistributedTrainer._wrap_dl(None, loader) is loader
    with pytest.raises(ValueError, match="own share"):
        list(DistributedDL(loader, 0, 2))
    for clone in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), loader.new()):
        assert type(clone) is StreamLMDataLoader and to_lists(clone) == to_lists(make_loader(corpus))


def test_resuming_at_every_step(corpus):
    loader = make_loader(corpus[:20], seed=None)
    to_lists(loader)
    steps = [(batch, json.dumps(loader.state_dict())) for batch in loader]
    ended, following = loader.state_dict(), to_lists(loader)
    for n_done, (_, state) in enumerate(steps, 1):
        resumed = make_loader(corpus[:20], seed=None)
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(1)
        assert resumed.state_dict() == json.loads(state)
        assert to_lists(resumed) == to_lists(batch for batch, _ in steps[n_done:])
        assert to_lists(resumed) == following
    resumed.load_state_dict(ended)
    assert to_lists(resumed) == following


def test_resuming_after_a_break_with_another_world_size(corpus):
    loader, expected = make_loader(corpus, bs=3, rank=1, world_size=2), to_lists(make_loader(corpus))
    for step, _ in enumerate(loader):
        if step == 4:
            break
    ranks = [make_loader(corpus, bs=2, rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert to_lists(map(torch.cat, zip(*step, strict=True)) for step in zip(*ranks, strict=True)) == expected[5:]


@pytest.mark.parametrize("change", [{"bs": 5}, {"seq_len": 8}, {"shuffle": False}, {"backwards": True}, {"eos": False}])
def test_a_state_from_other_settings_is_rejected(corpus, change):
    with pytest.raises(CorpusError, match="This state"):
        make_loader(corpus, **change).load_state_dict(make_loader(corpus).state_dict())


def test_a_state_from_another_view_is_rejected(corpus):
    with pytest.raises(CorpusError, match="another corpus"):
        make_loader(corpus[1:]).load_state_dict(make_loader(corpus[:-1]).state_dict())


@pytest.mark.parametrize("method, num_workers", [("fork", 3), ("spawn", 1)])
def test_workers_give_the_same_batches(corpus, method, num_workers):
    plain = make_loader(corpus)
    next(iter(plain))
    loader = make_loader(
        corpus, num_workers=num_workers, multiprocessing_context=method, after_batch=lambda ids: ids + 0
    )
    loader.load_state_dict(plain.state_dict())
    batches = list(loader)
    assert to_lists(batches) == to_lists(make_loader(corpus))[1:] and type(batches[0][0]) is LMTensorText


def test_a_pickle_holds_the_path_and_not_the_tokens(tmp_path):
    loader = make_loader(write_corpus([[2, 3]] * 50_000, tmp_path / "corpus", Vocab("abcd")))
    first = loader.one_batch()
    assert len(pickle.dumps(loader)) < 10_000
    assert to_lists([pickle.loads(pickle.dumps(loader)).one_batch()]) == to_lists([first])


def test_fastais_hooks_run(corpus):
    class Negate(Transform):
        def encodes(self, ids: LMTensorText):
            return -ids

    expected = [[(-x).tolist(), y.tolist()] for x, y in make_loader(corpus)]
    for hook in ("after_batch", "after_item"):
        assert to_lists(make_loader(corpus, **{hook: Negate()}).new()) == expected
    calls = []
    to_lists(make_loader(corpus, before_iter=lambda: calls.append("before"), after_iter=lambda: calls.append("after")))
    assert calls == ["before", "after"]


def test_batches_go_to_the_device(corpus):
    loaders = DataLoaders(make_loader(corpus, pin_memory=True), device="meta")
    assert {part.device.type for batch in (loaders.one_batch(), next(iter(loaders.train))) for part in batch} == {
        "meta"
    }


def test_new_keeps_every_setting(corpus):
    options = {"eos": False, "backwards": True, "rank": 1, "world_size": 2}
    assert to_lists(make_loader(corpus, **options).new(corpus[:50], bs=2)) == to_lists(
        make_loader(corpus[:50], bs=2, **options)
    )


def test_lists_of_texts_or_tensors_are_accepted(corpus):
    expected = to_lists(make_loader(corpus, eos=False))
    assert to_lists(make_loader([Text(text.ids, VOCAB) for text in corpus], eos=False)) == expected
    assert to_lists(make_loader([(torch.tensor(list(text)), "label") for text in corpus])) == expected


def test_invalid_input_raises_a_specific_error(corpus):
    with pytest.raises(CorpusError, match=r"at least 65 tokens .* has 4\b"):
        StreamLMDataLoader(write_corpus([[2, 3, 4]], None, VOCAB))
    with pytest.raises(CorpusError, match="has 0"):
        StreamLMDataLoader(corpus[:0])
    with pytest.raises(CorpusError, match="Too few tokens"):
        list(make_loader(corpus).new(bs=100_000))
    for options in ({"bs": 0}, {"seq_len": 0}, {"rank": 2, "world_size": 2}):
        with pytest.raises(ValueError, match="at least 1|does not fit"):
            make_loader(corpus, **options)


def test_positions_past_32_bits():
    size, repeats = 2**20, 2**12 + 8
    long = write_corpus([np.arange(size) % 4_999], None, VOCAB)
    loader = StreamLMDataLoader(long[np.zeros(repeats, int)], bs=1_024, seq_len=8, eos=False)
    loader.load_state_dict(loader.state_dict() | {"step": 1_000})
    starts = np.arange(1_024) * ((size * repeats - 1) // 1_024) + 8_000
    assert starts[-1] > 2**32
    assert next(iter(loader))[0].tolist() == ((starts[:, None] + np.arange(8)) % size % 4_999).tolist()


def test_training_takes_under_16_bytes_a_document(corpus, tmp_path):
    n_docs = 1_000_000
    many = write_blocks([Block(np.full(n_docs, 2), np.ones(n_docs, np.int64))], tmp_path / "many", VOCAB)
    make_loader(corpus).one_batch()
    tracemalloc.start()
    loader = make_loader(many[np.arange(n_docs, dtype=np.uint32)[::-1]])
    tracemalloc.reset_peak()
    for _ in range(2):
        next(iter(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * n_docs


@pytest.mark.skipif(sys.platform != "linux", reason="read-ahead is implemented only for Linux")
@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_only_a_large_corpus_with_a_cold_page_cache_is_read_ahead(corpus, monkeypatch, fits_in_memory):
    requests, request_bytes = [], gather.request_bytes
    monkeypatch.setattr(gather, "request_bytes", lambda *call: requests.append((call, request_bytes(*call))))
    monkeypatch.setattr(gather, "get_memory_limit", lambda: 2**30 * fits_in_memory)
    monkeypatch.setattr(gather, "count_disk_reads", lambda: 0)
    expected = to_lists(make_loader(corpus))
    assert not requests
    monkeypatch.setattr(gather, "count_disk_reads", itertools.count().__next__)
    assert to_lists(make_loader(corpus)) == expected
    if fits_in_memory:
        assert not requests
    else:
        assert len({call for call, is_accepted in requests if is_accepted}) > 0.9 * len(corpus)


def test_ranks_with_different_splits_raise(corpus, monkeypatch):
    train, other = (make_loader(corpus.split(seed=seed)[0]).get_fingerprints() for seed in (0, 1))
    store = torch.distributed.HashStore()
    monkeypatch.setattr(
        torch.distributed, "group", SimpleNamespace(WORLD=SimpleNamespace(get_group_store=lambda: store))
    )
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    assert agree_on_seed(5, *train, timeout=0) == agree_on_seed(6, *train, timeout=0) == 5
    with pytest.raises(CorpusError, match="split the data differently"):
        agree_on_seed(6, *other, timeout=0)
    monkeypatch.setattr(base, "agree_on_seed", partial(agree_on_seed, timeout=0))
    with pytest.raises(CorpusError, match="split the data differently"):
        list(StreamLMDataLoader(corpus.split(seed=1)[0], shuffle=True, seed=3, rank=1, world_size=2))


GROUP_SCRIPT = """
import sys, torch, torch.distributed as dist
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.corpus import Corpus
rank = int(sys.argv[1])
torch.manual_seed(10 + rank)
loader = StreamLMDataLoader(Corpus(sys.argv[2]), bs=3, seq_len=7, shuffle=True)
dist.init_process_group("gloo", init_method=sys.argv[3], rank=rank, world_size=2)
if rank == 0:
    loader.one_batch()
print([x.tolist() for x, _ in loader])
dist.barrier()
dist.destroy_process_group()
"""


def test_a_group_started_later_shares_rank_zeros_seed(corpus, tmp_path):
    command = [sys.executable, "-c", GROUP_SCRIPT]
    jobs = [
        subprocess.Popen([*command, rank, corpus.path, (tmp_path / "store").as_uri()], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    first, second = (json.loads(job.communicate(timeout=300)[0].splitlines()[-1]) for job in jobs)
    torch.manual_seed(10)
    assert [top + bottom for top, bottom in zip(first, second, strict=True)] == [
        x.tolist() for x, _ in make_loader(corpus, seed=None)
    ]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("backwards", "expected"), [(False, [2, 3, 4, 6, 7, 0]), (True, [4, 3, 2, 7, 6, 0])])
def test_a_truncated_document_has_no_eos_in_either_direction(backwards, expected, compress):
    corpus = write_corpus([[2, 3, 4, 5], [6, 7]], None, VOCAB, compress=compress).truncate(3, quiet=True)
    assert read_stream(StreamLMDataLoader(corpus, 1, 2, eos=True, backwards=backwards)) == expected
