"""Shuffled batches from the stream and packed loaders, beside litdata, a nanoGPT-style memmap and stock fastai."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from fastai.text.data import LMDataLoader
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from benchmarks.common import Result, measure_seconds, read_frame
from fastai_compactlm.all import Corpus, PackedDataLoader, StreamLMDataLoader, build_corpus
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks

SHAPES = [(64, 72), (16, 1024), (64, 2048)]
COPIES = 40  # of IMDB: 300 M tokens, far more than a CPU's caches hold
LoaderFactory = Callable[[int, int], Iterable]


def make_our_factory(path: Path, loader_class: type = StreamLMDataLoader) -> LoaderFactory:
    return lambda bs, seq_len: loader_class(Corpus(path), bs, seq_len, shuffle=True, seed=0)


class LitdataBlocks:
    """litdata's loader in this process, with the target shift and the cast to int64 that a training loop would do."""

    def __init__(self, path: Path, bs: int, seq_len: int) -> None:
        dataset = StreamingDataset(str(path), item_loader=TokensLoader(block_size=seq_len + 1), shuffle=True)
        self.loader = StreamingDataLoader(dataset, batch_size=bs, drop_last=True)

    def __iter__(self) -> Iterator:
        return ((rows[:, :-1].long(), rows[:, 1:].long()) for rows in self.loader)


def make_litdata_factory(path: Path) -> LoaderFactory:
    return partial(LitdataBlocks, path)


def make_memmap_factory(path: Path) -> LoaderFactory:
    """nanoGPT's `get_batch`: random windows of one flat file."""

    def iter_batches(bs: int, seq_len: int) -> Iterator:
        while True:
            tokens = np.memmap(path, np.uint16, mode="r")
            starts = torch.randint(len(tokens) - seq_len, (bs,)).tolist()
            yield tuple(
                torch.stack(
                    [torch.from_numpy(tokens[i + shift : i + shift + seq_len].astype(np.int64)) for i in starts]
                )
                for shift in (0, 1)
            )

    return iter_batches


def write_all_formats(corpus: Corpus, scratch: Path, copies: int) -> None:
    blocks = list(corpus.blocks()) * copies
    write_blocks(blocks, scratch / "raw", corpus.vocab)
    write_blocks(blocks, scratch / "compressed", corpus.vocab, compress=True)
    (scratch / "litdata").mkdir()
    cache = Cache(str(scratch / "litdata"), chunk_bytes="64MB", item_loader=TokensLoader())
    with open(scratch / "flat.bin", "wb") as flat:
        for index, block in enumerate(blocks):
            cache[index] = torch.from_numpy(block.ids.copy())
            flat.write(block.ids.tobytes())
    cache.done()
    cache.merge()
    os.sync()


def measure_rate(batches: Iterable, timeout: float) -> float:
    """Return millions of tokens a second, until the batches or `timeout` seconds run out."""
    n_tokens, start = 0, time.perf_counter()
    for batch in batches:
        n_tokens += batch[0].numel()
        if time.perf_counter() - start > timeout:
            break
    return n_tokens / (time.perf_counter() - start) / 1e6


def measure_warm_rate(make_loader: LoaderFactory, shape: tuple[int, int]) -> float:
    """Return the steady rate, from epoch to epoch."""
    batches = chain.from_iterable(repeat(make_loader(*shape)))
    measure_rate(batches, 0.5)
    return measure_rate(batches, 1.0)


def measure_cold_rate(make_loader: LoaderFactory, shape: tuple[int, int], scratch: Path) -> float:
    """Return the rate from opening the files, with none of them in the page cache, over an epoch or 3 seconds."""
    gc.collect()  # mapped pages can't be dropped
    for file in filter(Path.is_file, scratch.rglob("*")):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return measure_rate(chain.from_iterable(make_loader(*shape) for _ in range(1)), 3.0)


def measure_warm_speeds(corpus: Corpus, scratch: Path) -> Iterator[Result]:
    tensors = [torch.tensor(text.ids.astype(np.int64)) for text in corpus]
    for shape in SHAPES:
        name, unit = "IMDB {} times, {}x{}".format(COPIES, *shape), "M tokens/s"
        stream, litdata = (
            measure_warm_rate(make_our_factory(scratch / "raw"), shape),
            measure_warm_rate(make_litdata_factory(scratch / "litdata"), shape),
        )
        yield Result(f"stream, {name}", unit, stream, "litdata", litdata, 3)
        yield Result(
            f"stream, {name}",
            unit,
            stream,
            "memmap",
            measure_warm_rate(make_memmap_factory(scratch / "flat.bin"), shape),
            2,
        )
        stock = measure_warm_rate(
            lambda bs, seq_len: LMDataLoader(tensors, bs=bs, seq_len=seq_len, shuffle=True), shape
        )
        yield Result(f"stream, {name}", unit, stream, "stock fastai", stock, 2)
        yield Result(
            f"packed, {name}",
            unit,
            measure_warm_rate(make_our_factory(scratch / "raw", PackedDataLoader), shape),
            "litdata",
            litdata,
            2,
        )
        yield Result(
            f"stream, compressed, {name}",
            unit,
            measure_warm_rate(make_our_factory(scratch / "compressed"), shape),
            "litdata, raw",
            litdata,
        )


def measure_single_copy(corpus: Corpus, scratch: Path) -> Iterator[Result]:
    scratch.mkdir()
    write_all_formats(corpus, scratch, 1)
    for shape in SHAPES:
        stream, litdata = (
            measure_warm_rate(make_loader, shape)
            for make_loader in (make_our_factory(scratch / "raw"), make_litdata_factory(scratch / "litdata"))
        )
        yield Result("stream, IMDB once, {}x{}".format(*shape), "M tokens/s", stream, "litdata", litdata, 3)


def measure_cold_speeds(scratch: Path) -> Iterator[Result]:
    peers = {"litdata": make_litdata_factory(scratch / "litdata"), "memmap": make_memmap_factory(scratch / "flat.bin")}
    for shape in SHAPES:
        best, peer = max((measure_cold_rate(make_loader, shape, scratch), name) for name, make_loader in peers.items())
        for name, loader_class in (("stream", StreamLMDataLoader), ("packed", PackedDataLoader)):
            what = "{}, page cache dropped, {}x{}".format(name, *shape)
            yield Result(
                what,
                "M tokens/s",
                measure_cold_rate(make_our_factory(scratch / "raw", loader_class), shape, scratch),
                peer,
                best,
                2,
            )


def measure_scaling(corpus: Corpus, scratch: Path) -> Iterator[Result]:
    ids = np.concatenate([block.ids for block in corpus.blocks()])
    lens = np.random.default_rng(0).integers(1, 64, 10_000)
    for copies in (1, 1_000):
        write_blocks([Block(ids[: lens.sum()], lens)] * copies, scratch / f"documents{copies}", corpus.vocab)
    for name, loader_class in (("stream", StreamLMDataLoader), ("packed", PackedDataLoader)):
        few, many = (make_our_factory(scratch / f"documents{copies}", loader_class) for copies in (1, 1_000))
        first = measure_seconds(lambda many=many: next(iter(many(64, 72))))
        yield Result(f"{name}, first batch of 10 M documents", "s", first, "limit", 2, lower_is_better=True)
        small, large = (
            min(measure_batch_microseconds(make_loader(64, 72)) for _ in range(3)) for make_loader in (few, many)
        )
        yield Result(f"{name}, a batch at 10 M documents", "µs", large, "at 10 thousand", small, 0.5, True)


def measure_batch_microseconds(loader: StreamLMDataLoader) -> float:
    batches, count = iter(loader), min(len(loader), 20_000) - 1
    next(batches)
    return measure_seconds(lambda: sum(1 for _ in islice(batches, count))) / count * 1e6


def run(data: Path, scratch: Path) -> Iterator[Result]:
    corpus = build_corpus(read_frame(data, "imdb"), progress=False)
    yield from measure_single_copy(corpus, scratch / "once")
    write_all_formats(corpus, scratch, COPIES)
    yield from measure_warm_speeds(corpus, scratch)
    yield from measure_cold_speeds(scratch)
    yield from measure_scaling(corpus, scratch)
