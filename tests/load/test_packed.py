import pickle
import sys
from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import pytest
import torch
from fastai.data.core import Datasets, TfmdDL
from fastai.data.load import DataLoader
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.load import gather
from fastai_compactlm.load.collate import PackCollator
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.plan.packing import STRATEGIES
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks, write_corpus

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def make_vocab(n, eos=0):
    return Vocab(map(str, range(n)), eos=str(eos))


def make_distinct_docs(lens):
    """Return documents in which no id repeats, and none is 0."""
    return [list(range(start + 1, stop + 1)) for start, stop in pairwise(np.cumsum([0, *lens]).tolist())]


def make_corpus(lens, dest=None, **options):
    return write_corpus(make_distinct_docs(lens), dest, make_vocab(sum(lens) + 1), **options)


def make_random_corpus(dest=None, **options):
    return make_corpus(np.random.default_rng(0).integers(1, 40, 150).tolist(), dest, **options)


def iter_segments(batches):
    for batch in batches:
        for x, pos, y in zip(*(part.tolist() for part in batch), strict=True):
            assert pos[0] == 0
            for start, stop in pairwise([*(index for index, position in enumerate(pos) if position == 0), len(pos)]):
                assert pos[start:stop] == list(range(stop - start))
                yield x[start:stop], y[start:stop]


def count_transitions(batches):
    return Counter(pair for x, y in iter_segments(batches) for pair in zip(x, y, strict=True) if pair[1] != -100)


def to_lists(batches):
    return [[part.tolist() for part in batch] for batch in batches]


@st.composite
def draw_edge_case_docs(draw):
    seq_len = draw(st.integers(2, 12))
    size = st.sampled_from([0, 1, seq_len - 2, seq_len - 1, seq_len, seq_len + 1, 5 * seq_len]) | st.integers(
        1, seq_len
    )
    doc = size.flatmap(lambda n: st.lists(st.integers(0, 5), min_size=n, max_size=n))
    return draw(st.lists(doc, min_size=1, max_size=12).filter(any)), seq_len


@every_strategy
@settings(max_examples=60)
@given(
    case=draw_edge_case_docs(), eos=st.sampled_from([0, 3]), bs=st.integers(1, 4), flags=st.tuples(*[st.booleans()] * 3)
)
def test_each_stored_token_has_one_target(strategy, case, eos, bs, flags):
    """With six ids, EOS occurs inside many documents, and it is also the padding."""
    (docs, seq_len), (shuffle, stored_eos, compress) = case, flags
    stored = [[*doc, eos] for doc in docs] if stored_eos else docs
    corpus = write_corpus(stored, None, make_vocab(6, eos), ends_in_eos=stored_eos, compress=compress)
    dl = PackedDataLoader(corpus, bs, seq_len, strategy, shuffle=shuffle, seed=1)
    expected = Counter(pair for doc in docs for pair in pairwise([*doc, eos]))
    for _ in range(2):
        n_batches, batches = len(dl), list(dl)
        assert len(batches) == n_batches
        assert {(part.shape, part.dtype) for batch in batches for part in batch} == {((bs, seq_len), torch.int64)}
        assert count_transitions(batches) == expected
        assert all(x[1:] == y[:-1] for x, y in iter_segments(batches) if y[0] != -100)
    collate = PackCollator(eos, seq_len, strategy=strategy, ends_in_eos=stored_eos)
    assert count_transitions([collate(stored)]) == expected


@every_strategy
def test_a_segment_never_joins_two_documents(strategy):
    corpus = make_random_corpus(shard_size=500)[::-2]
    batches = list(PackedDataLoader(corpus, 3, 16, strategy, shuffle=True))
    assert count_transitions(batches) == Counter(pair for text in corpus for pair in pairwise([*text, 0]))
    assert all(0 not in x[:-1] or not any(x) for x, _ in iter_segments(batches))


@pytest.mark.parametrize("strategy", ["fill", "concat"])
def test_padding_comes_only_at_the_very_end(strategy):
    corpus = make_random_corpus()
    x, _, y = map(torch.cat, zip(*PackedDataLoader(corpus, 7, 32, strategy, shuffle=True), strict=True))
    n_positions = corpus.n_tokens + len(corpus)
    assert int((y.flatten()[:n_positions] != -100).sum()) == corpus.n_tokens
    assert 0 < x.numel() - n_positions < 7 * 32


@every_strategy
@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_stack_to_one_large_batch(strategy, world_size):
    corpus, options = make_random_corpus(), dict(seq_len=16, strategy=strategy, shuffle=True, seed=5)
    ranks = [PackedDataLoader(corpus, 4, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    single = PackedDataLoader(corpus, 4 * world_size, **options)
    for _ in range(2):
        stacked = [map(torch.cat, zip(*step, strict=True)) for step in zip(*ranks, strict=True)]
        assert to_lists(stacked) == to_lists(single)


@every_strategy
def test_order_depends_on_seed_and_epoch_alone(strategy):
    def make_loader(**options):
        return PackedDataLoader(corpus, 4, 32, strategy, **options)

    corpus = make_random_corpus()
    dl, again = make_loader(shuffle=True, seed=3), make_loader(shuffle=True, seed=3)
    dl.show_batch(show=False)
    first, second = to_lists(dl), to_lists(dl)
    assert first != second and len(first) == len(second) and first == to_lists(again)
    again.set_epoch(0)
    assert first == to_lists(again)
    fixed = make_loader(seed=1)
    assert to_lists(fixed) == to_lists(fixed) == to_lists(make_loader(seed=2))


def test_batches_beyond_the_first_step_range():
    docs = np.random.default_rng(0).integers(1, 1000, (3000, 211))
    dl = PackedDataLoader(write_corpus(docs, None, make_vocab(1000)), 8, 1024, shuffle=True)
    targets = torch.cat([y[y >= 0] for _, _, y in dl]).numpy()
    assert np.array_equal(np.bincount(targets), np.bincount(np.c_[docs[:, 1:], np.zeros(3000, int)].ravel()))


def test_resume_pickle_and_workers(tmp_path):
    corpus = make_random_corpus(tmp_path / "corpus")
    dl = PackedDataLoader(corpus, 4, 16, "whole", shuffle=True, seed=0)
    expected = to_lists(pickle.loads(pickle.dumps(dl)))
    assert to_lists(dl.new(num_workers=2)) == expected
    assert to_lists(islice(dl, 5)) == expected[:5]
    resumed = PackedDataLoader(corpus, 4, 16, "whole", shuffle=True)
    resumed.load_state_dict(dl.state_dict())
    assert to_lists(resumed) == expected[5:]
    with pytest.raises(CorpusError, match="settings"):
        PackedDataLoader(corpus, 4, 16, "fill", shuffle=True).load_state_dict(dl.state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="read-ahead is implemented only for Linux")
def test_read_ahead_changes_no_batch_and_requests_every_token(tmp_path, monkeypatch):
    corpus, requested = make_random_corpus(tmp_path / "corpus"), set()
    expected = to_lists(PackedDataLoader(corpus, 4, 16))
    monkeypatch.setattr(gather, "get_memory_limit", lambda: 0)
    monkeypatch.setattr(gather, "count_disk_reads", count().__next__)
    monkeypatch.setattr(gather, "request_bytes", lambda address, size: requested.update(range(address, address + size)))
    assert to_lists(PackedDataLoader(corpus, 4, 16)) == expected
    tokens = corpus.shards[0].tokens
    assert requested >= set(range(tokens.ctypes.data, tokens.ctypes.data + tokens.nbytes))


def test_show_batch_marks_ends_and_cuts_and_escapes_text():
    vocab = Vocab(["xxeos", "<b>", "\x1b[2J", "word"])
    lines = PackedDataLoader(write_corpus([[1, 2], [3] * 4], None, vocab), 2, 6, "concat").show_batch(show=False)
    assert lines["text"].tolist() == ["<b> \\x1b[2J xxeos", "word word word", "word xxeos"]
    assert lines["end of"].tolist() == ["document", "cut", "document"]


def make_examples(lens, prompt_lens):
    ids = np.arange(1, sum(lens) + 1)
    learned = np.concatenate([np.arange(size) >= prompt for size, prompt in zip(lens, prompt_lens, strict=True)])
    block = Block(ids, np.array(lens), learned=learned)
    return write_blocks([block], None, make_vocab(len(ids) + 1))


@every_strategy
def test_only_completions_and_their_eos_are_targets(strategy):
    rng = np.random.default_rng(0)
    lens = rng.integers(6, 16, 60)
    prompt_lens = rng.integers(0, lens)
    corpus = make_examples(lens, prompt_lens)[10:]
    batches = list(PackedDataLoader(corpus, 2, 16, strategy, shuffle=True))
    tails = [[*text, 0][max(n - 1, 0) :] for text, n in zip(corpus, prompt_lens[10:], strict=True)]
    assert count_transitions(batches) == Counter(pair for tail in tails for pair in pairwise(tail))
    assert all(x[-1] == 0 for x, _ in iter_segments(batches)) == (strategy != "concat")


def test_an_example_longer_than_a_row_is_rejected_with_remedies_that_work():
    corpus = make_examples([7, 8, 20, 3], [2, 2, 2, 2])
    with pytest.raises(CorpusError, match=r"2 of 4 examples are longer.*seq_len=21.*corpus.lens < 8"):
        PackedDataLoader(corpus, 2, 8)
    assert len(PackedDataLoader(corpus, 2, 21)) == len(PackedDataLoader(corpus[corpus.lens < 8], 2, 8)) == 1


def test_invalid_loader_arguments_raise():
    with pytest.raises(CorpusError, match="eos="):
        PackedDataLoader(write_corpus([[0, 1]], None, Vocab("ab")))
    with pytest.raises(CorpusError, match="no tokens"):
        PackedDataLoader(write_corpus([[], []], None, make_vocab(2)))
    with pytest.raises(ValueError, match="strategy"):
        PackedDataLoader(make_random_corpus(), strategy="ffd")
    with pytest.raises(ValueError, match="forwards"):
        PackedDataLoader(make_random_corpus(), backwards=True)


DOCS = make_distinct_docs([3, 9, 1, 4, 6, 2])
DOCUMENT_TYPES = {
    "list": list,
    "tuple": tuple,
    "array": lambda doc: np.array(doc, np.uint16),
    "tensor": torch.tensor,
    "text": lambda doc: Text(doc, make_vocab(30)),
    "item": lambda doc: (Text(doc, make_vocab(30)),),
    "dict": lambda doc: {"input_ids": doc, "id": "anything"},
    "labelled": lambda doc: {"input_ids": doc, "labels": doc},
    "padded": lambda doc: {"input_ids": [0, 0, *doc], "attention_mask": [0, 0] + [1] * len(doc)},
}


@pytest.mark.parametrize("doc_type", DOCUMENT_TYPES)
@pytest.mark.parametrize("loader", [DataLoader, TfmdDL])
def test_the_collator_is_a_fastai_create_batch(doc_type, loader):
    dl = loader([DOCUMENT_TYPES[doc_type](doc) for doc in DOCS], bs=3, create_batch=PackCollator(0), num_workers=0)
    assert to_lists(dl) == to_lists(map(PackCollator(0), (DOCS[:3], DOCS[3:])))
    assert dl.one_batch()[0].tolist() == [[1, 2, 3, 0, *range(4, 13), 0, 13, 0]]


def test_the_collator_takes_the_items_of_a_datasets():
    dls = Datasets(DOCS, [[lambda doc: torch.tensor(doc)]]).dataloaders(
        3, shuffle=False, create_batch=PackCollator(0), num_workers=0
    )
    assert to_lists(dls.train) == to_lists(map(PackCollator(0), (DOCS[:3], DOCS[3:])))


def test_the_collator_is_a_torch_collate_fn_with_workers(tmp_path):
    corpus = make_random_corpus(tmp_path / "corpus")
    dl = torch.utils.data.DataLoader(corpus, batch_size=16, collate_fn=PackCollator(0, 32), num_workers=2)
    assert count_transitions(dl) == Counter(pair for text in corpus for pair in pairwise([*text, 0]))


@pytest.mark.parametrize("mask_field", [{"labels": [-100, -100, 7]}, {"completion_mask": [False, False, True]}])
def test_the_collator_keeps_prompts_out_of_the_loss(mask_field):
    docs = [{"input_ids": np.array([5, 6, 7], np.uint8), **mask_field}, {"input_ids": [8, 9]}]
    assert PackCollator(0)(docs)[2].tolist() == [[-100, 7, 0, -100, 9, 0, -100]]
    with pytest.raises(CorpusError, match="longer than a row"):
        PackCollator(0, 3)(docs)


@pytest.mark.parametrize(
    "docs, message",
    [
        ([], "no documents"),
        (["some text"], "token ids"),
        ([[1.5]], "token ids"),
        ([[[1, 2]]], "flat"),
        ([[1, -1]], "from 0 to"),
        ([{"text": "a"}], "input_ids"),
        ([{"input_ids": [1, 2], "labels": [1]}], "differ in length"),
    ],
)
def test_invalid_documents_raise(docs, message):
    with pytest.raises(CorpusError, match=message):
        PackCollator(0)(docs)


def test_a_collator_needs_an_eos():
    with pytest.raises(CorpusError, match="no EOS"):
        PackCollator(None)
