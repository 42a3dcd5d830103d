"""Packing: the quality and speed of plans, the loader at scale, and what a model gains from packed rows."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import lightbinpack
import numpy as np
import torch
from fastai.data.core import DataLoaders
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening, GPT2Config, GPT2LMHeadModel

from benchmarks.common import Result, measure_seconds, read_frame
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.learner import causal_lm_learner
from fastai_compactlm.integrations.fastai.metrics import NextTokenLoss
from fastai_compactlm.load.collate import PackCollator
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.model.small_gpt import SmallGPT
from fastai_compactlm.plan.packing import STRATEGIES, plan_packing
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks

GPT2 = "distilbert/distilgpt2"


def read_lengths(path: Path) -> np.ndarray:
    counts = np.loadtxt(path, dtype=np.int64)
    return np.random.default_rng(0).permutation(np.repeat(np.arange(1, len(counts) + 1), counts))


def count_cuts(name: str, lens: np.ndarray, seq_len: int, target: float) -> Iterator[Result]:
    fill, concat = plan_packing(lens, seq_len), plan_packing(lens, seq_len, "concat")
    what = f"`fill`, {name} at {seq_len}"
    yield Result(f"{what}: documents cut", "cuts", fill.n_cuts, "`concat`", concat.n_cuts, target, True)
    yield Result(f"{what}: rows", "rows", fill.n_rows, "no padding", -(-int(lens.sum()) // seq_len), 1, True)


def compare_with_best_fit(name: str, lens: np.ndarray, seq_len: int) -> Result:
    ours, peer = plan_packing(lens, seq_len, "whole").n_rows, len(lightbinpack.obfd(lens.tolist(), seq_len))
    return Result(f"`whole`, {name}: rows", "rows", ours, "best-fit decreasing", peer, 1, True)


def measure_planning(lens: np.ndarray, seq_len: int) -> Iterator[Result]:
    """LightBinPack is the fastest packer that we know of. It is given a list, as it likes, before the clock starts."""
    for part in (lens[:1_000_000], lens):
        millions = len(part) / 1e6
        peer = millions / measure_seconds(partial(lightbinpack.obfd, part.tolist(), seq_len), 2)
        for strategy in STRATEGIES:
            ours = millions / measure_seconds(partial(plan_packing, part, seq_len, strategy), 2)
            what = f"planning {millions:.0f} M documents, `{strategy}`"
            yield Result(what, "M documents/s", ours, "LightBinPack", peer, 2)


def write_random_corpus(lens: np.ndarray, dest: Path) -> Corpus:
    rng = np.random.default_rng(0)
    parts = np.array_split(lens, min(len(lens), 50))
    blocks = (Block(rng.integers(0, 50_000, part.sum(), np.uint16), part) for part in parts)
    return write_blocks(blocks, dest, Vocab(map(str, range(50_000)), eos="0"))


def measure_batch_time(corpus: Corpus) -> float:
    """Microseconds a batch, once the epoch has been planned."""
    dl, times = PackedDataLoader(corpus, 64, 72, shuffle=True), []
    for _ in range(3):
        n_batches, batches = min(len(dl), 3000), iter(dl)
        times.append(measure_seconds(lambda: sum(1 for _ in islice(batches, n_batches))) / n_batches)  # noqa: B023
    return min(times) * 1e6


def measure_at_scale(scratch: Path) -> Iterator[Result]:
    lens = np.random.default_rng(0).integers(5, 36, 10_000_000)
    few, many = write_random_corpus(lens[:10_000], scratch / "few"), write_random_corpus(lens, scratch / "many")
    baseline = measure_batch_time(few)
    what = "packed 64x72, 10 M one-line documents"
    for strategy in STRATEGIES:
        first_batch = lambda: PackedDataLoader(many, 64, 72, strategy, shuffle=True).one_batch()  # noqa: B023, E731
        yield Result(f"{what}, `{strategy}`: first batch", "s", measure_seconds(first_batch), "limit", 2, 1, True)
        tracemalloc.start()
        first_batch()
        peak = tracemalloc.get_traced_memory()[1] / len(many)
        tracemalloc.stop()
        yield Result(f"{what}, `{strategy}`: peak memory", "bytes a document", peak, "limit", 16, 1, True)
    huge = write_random_corpus(np.full(4, 10_000_001), scratch / "huge")
    yield Result(
        "packed 64x72, four huge documents: a batch",
        "µs",
        measure_batch_time(huge),
        "10,000 documents",
        baseline,
        0.5,
        True,
    )


def measure_loss_masks(scratch: Path) -> Result:
    """What masking costs, on conversations of four turns."""
    lens = np.full(20_000, 256)
    plain = write_random_corpus(lens, scratch / "plain")
    block = Block(np.concatenate([text.ids for text in plain]), lens, learned=np.arange(lens.sum()) // 64 % 2 == 1)
    masked = write_blocks([block], scratch / "masked", plain.vocab)

    def epoch_time(corpus: Corpus) -> float:
        dl = PackedDataLoader(corpus, 16, 1024, "whole", shuffle=True)
        return 1e3 * measure_seconds(lambda: sum(1 for _ in dl), 5)

    what = "packed 16x1024, four spans a document: an epoch"
    return Result(what, "ms", epoch_time(masked), "no spans", epoch_time(plain), 0.7, True)


def measure_collator(corpus: Corpus) -> Result:
    docs = [{"input_ids": list(text)} for text in corpus[:4000]]

    def rate(collate) -> float:
        elapsed = measure_seconds(lambda: [collate(docs[start : start + 32]) for start in range(0, len(docs), 32)], 3)
        return sum(len(doc["input_ids"]) for doc in docs) / elapsed / 1e6

    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(corpus.vocab), n_positions=2**16, n_embd=8, n_layer=1, n_head=1))
    ours, peer = rate(PackCollator(corpus.vocab.eos_id, hf=model)), rate(DataCollatorWithFlattening())
    return Result("`PackCollator`, 32 reviews as lists", "M tokens/s", ours, "`DataCollatorWithFlattening`", peer, 2)


def make_padded_batches(corpus: Corpus, order: np.ndarray, bs: int) -> list[tuple[torch.Tensor, ...]]:
    """Batches padded to their own longest document, on the right, so that they need no mask."""
    batches = []
    for start in np.random.default_rng(0).permutation(np.arange(0, len(order), bs)):
        docs = [torch.tensor([*text, corpus.vocab.eos_id]) for text in corpus[order[start : start + bs]]]
        inputs, targets = [doc[:-1] for doc in docs], [doc[1:] for doc in docs]
        batches.append((pad_sequence(inputs, True), pad_sequence(targets, True, -100)))
    return batches


def measure_training_rate(batches: list[tuple[torch.Tensor, ...]], n_vocab: int) -> float:
    model = SmallGPT(n_vocab, 256)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(batches: list[tuple[torch.Tensor, ...]]) -> None:
        for *inputs, y in batches:
            NextTokenLoss()(model(*inputs), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    train(batches[:2])
    return sum(int((batch[-1] >= 0).sum()) for batch in batches) / measure_seconds(partial(train, batches))


def compare_token_rates(data: Path, n_docs: int = 1600, bs: int = 32) -> Iterator[Result]:
    """Both train on the same documents, in as many steps. The peer pads least: its batches are sorted by length."""
    texts = [part for text in read_frame(data, "kernel_docs").text[::8] for part in text.split("\n\n")]
    corpus = build_corpus(texts, max_vocab=8000, progress=False)
    corpus = corpus[np.random.default_rng(0).permutation(np.flatnonzero(corpus.lens < 256))[:n_docs]]
    n_rows = round((corpus.lens.mean() + 1) * bs / 256)
    packed = [
        tuple(part.as_subclass(torch.Tensor) for part in batch)
        for batch in PackedDataLoader(corpus, n_rows, 256, shuffle=True, seed=0)
    ]
    sides = packed, make_padded_batches(corpus, np.argsort(corpus.lens), bs)
    ours, peer = np.max([[measure_training_rate(batches, len(corpus.vocab)) for batches in sides] for _ in range(2)], 0)
    yield Result(
        "a small GPT on paragraphs of up to 256 tokens", "useful tokens/s", ours, "length-sorted batches", peer
    )


def compare_fine_tuning(data: Path, n_train: int = 400) -> Result:
    torch.manual_seed(0)
    corpus = build_corpus(read_frame(data, "rotten_tomatoes"), tok=GPT2, progress=False)
    train, valid = corpus.split(valid_pct=0.015)
    train = train[:: len(train) // n_train]
    dls = DataLoaders(PackedDataLoader(train, 4, 128, shuffle=True, seed=0), PackedDataLoader(valid, 4, 128))
    learn = causal_lm_learner(dls, GPT2)
    with learn.no_bar(), learn.no_logging():
        before = learn.validate()[0]
        learn.fit_one_cycle(1)
    what = f"distilgpt2 after {len(train)} Rotten Tomatoes sentences: validation loss"
    return Result(what, "nats", learn.final_record[1], "before", before, 1, True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    imdb = build_corpus(read_frame(data, "imdb"), tok=GPT2, progress=False)
    wikipedia, squad = read_lengths(data / "hist_wikipedia_bert_512.txt"), read_lengths(data / "hist_squad11_384.txt")
    for seq_len in (512, 1024, 2048):
        yield from count_cuts("IMDB", imdb.count_positions(True), seq_len, 10)
    yield from count_cuts("Wikipedia", wikipedia, 512, 10)
    yield from count_cuts("SQuAD", squad, 384, 4)
    yield compare_with_best_fit("Wikipedia", wikipedia, 512)
    yield compare_with_best_fit("SQuAD", squad, 384)
    yield from measure_planning(wikipedia, 512)
    yield from measure_at_scale(scratch)
    yield measure_loss_masks(scratch)
    yield measure_collator(imdb)
    yield from compare_token_rates(data)
    yield compare_fine_tuning(data)
