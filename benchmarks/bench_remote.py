"""Training from an S3 server 30 ms away, beside litdata on the same server; and the block shuffle on a cold disk.

It needs SeaweedFS's `weed` on the PATH, and 25 GB of disk."""

import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import s3fs
import torch
from fastai.torch_core import set_seed
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache, downloader

from benchmarks.bench_loaders import make_litdata_factory, measure_cold_rate, measure_rate
from benchmarks.common import Result, read_frame
from benchmarks.object_store import (
    BUCKET,
    BYTES,
    TOKEN_REQUESTS,
    Server,
    make_boto_options,
    make_s3fs_options,
    run_seaweed,
)
from fastai_compactlm.all import (
    CompactTextDataLoaders,
    Corpus,
    PackedDataLoader,
    SmallGPT,
    StreamLMDataLoader,
    build_corpus,
    causal_lm_learner,
    write_corpus,
)
from fastai_compactlm.store.write import write_blocks

BS, SEQ_LEN, REPEATS = 64, 2048, 3
COPIES = {"0.5GB": 33, "5GB": 330}  # of IMDB
CHUNKS = ("64MB", "8MB")  # litdata's usual size, and one that suits a first batch and a small cache
LOADER_CLASSES = {"packed": PackedDataLoader, "stream": StreamLMDataLoader}
LoaderFactory = Callable[[Path], Iterable]  # a loader, given a directory for its cache


def upload_corpus(corpus: Corpus, size: str, scratch: Path, server: Server, compress: bool = False) -> None:
    name = f"ours-{size}{'-compressed' * compress}"
    local = write_blocks(list(corpus.blocks()) * COPIES[size], scratch / name, corpus.vocab, compress=compress)
    options = make_s3fs_options(server.direct)
    write_corpus(local, f"s3://{BUCKET}/{name}", compress=compress, storage_options=options, progress=False)
    if size == "5GB":
        shutil.rmtree(scratch / name)


def upload_litdata(corpus: Corpus, size: str, chunk: str, scratch: Path, server: Server) -> None:
    (directory := scratch / f"litdata-{size}-{chunk}").mkdir()
    cache = Cache(str(directory), chunk_bytes=chunk, item_loader=TokensLoader())
    for number, block in enumerate(list(corpus.blocks(2**18)) * COPIES[size]):
        cache[number] = torch.from_numpy(block.ids.copy())
    cache.done()
    cache.merge()
    fs = s3fs.S3FileSystem(**make_s3fs_options(server.direct))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda path: fs.put_file(path, f"{BUCKET}/{directory.name}/{path.name}"), directory.iterdir()))
    if size == "5GB":
        shutil.rmtree(directory)


def make_our_loader(
    endpoint: str, name: str, loader_class: type, limit: int | None, cache: Path, bs: int = BS, **options: Any
) -> Any:
    corpus = Corpus(f"s3://{BUCKET}/ours-{name}", cache, limit, make_s3fs_options(endpoint))
    return loader_class(corpus, bs, SEQ_LEN, shuffle=True, seed=0, **options)


def iter_litdata_batches(endpoint: str, name: str, limit: int | None, n_workers: int, cache: Path) -> Iterator:
    """With the shift and the widening that a training loop would do."""
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # its quickest client expects TLS, and has no option
    dataset = StreamingDataset(
        f"s3://{BUCKET}/litdata-{name}",
        cache_dir=str(cache),
        item_loader=TokensLoader(block_size=SEQ_LEN + 1),
        shuffle=True,
        max_cache_size=limit or "100GB",
        storage_options=make_boto_options(endpoint),
    )
    options = {"num_workers": n_workers, "multiprocessing_context": "fork"} if n_workers else {}
    for rows in StreamingDataLoader(dataset, batch_size=BS, drop_last=True, **options):
        yield rows[:, :-1].long(), rows[:, 1:].long()


def run_in_forkserver(job: Callable, *args: Any) -> Any:
    """`job(*args)` in a process that has imported everything and run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(job, *args).result()


def time_first_batches(make_loader: LoaderFactory) -> list[float]:
    """The seconds to the first batch with an empty cache: in a new process, and once more."""
    times = []
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for name in ("first", "second"):
            start = time.perf_counter()
            next(batches := iter(make_loader(Path(cache, name))))
            times.append(time.perf_counter() - start)
            batches.close()
            time.sleep(0.5)  # for what was being fetched ahead
    return times


def measure_epoch_rate(make_loader: LoaderFactory) -> float:
    """Millions of tokens a second over an epoch, from opening, with an empty cache."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        return measure_rate((batch for _ in range(1) for batch in make_loader(Path(cache))), 10)


def measure_download_rate(endpoint: str) -> float:
    """Megabytes a second of the corpus's files, in large ranges, into memory and with no check."""
    fs = s3fs.S3FileSystem(**make_s3fs_options(endpoint))
    start = time.perf_counter()
    files = fs.ls(f"{BUCKET}/ours-0.5GB", detail=True)
    ranges = [(file["name"], at) for file in files for at in range(0, file["size"], 2**23)]
    with ThreadPoolExecutor(10) as threads:
        total = sum(threads.map(lambda job: len(fs.cat_file(job[0], start=job[1], end=job[1] + 2**23)), ranges))
    return total / (time.perf_counter() - start) / 1e6


def measure_first_batch(server: Server) -> Iterator[Result]:
    def measure_best(make_loader: LoaderFactory) -> np.ndarray:
        return np.min([run_in_forkserver(time_first_batches, make_loader) for _ in range(REPEATS)], axis=0)

    our_times = {}
    for size in COPIES:
        peers = {
            chunk: measure_best(partial(iter_litdata_batches, server.endpoint, f"{size}-{chunk}", None, 0))
            for chunk in CHUNKS
        }
        for name, loader_class in LOADER_CLASSES.items():
            our_times[name, size] = times = measure_best(
                partial(make_our_loader, server.endpoint, size, loader_class, None)
            )
            for number, when in enumerate(["new process", "opened again"]):
                label = f"{name}, first batch at {size}, {when}"
                for chunk, peer in peers.items():
                    yield Result(label, "s", times[number], f"litdata, {chunk} chunks", peer[number], 4, True)
    for name in LOADER_CLASSES:
        label = f"{name}, first batch at 5GB"
        yield Result(label, "s", our_times[name, "5GB"][0], "at 0.5GB", our_times[name, "0.5GB"][0], 0.8, True)


def measure_small_cache(server: Server, scratch: Path) -> Iterator[Result]:
    def measure_best(make_loader: LoaderFactory) -> float:
        return max(run_in_forkserver(measure_epoch_rate, make_loader) for _ in range(REPEATS))

    def measure_litdata(chunk: str, n_workers: int) -> float:
        """litdata at times loses a chunk to its own eviction. Such a run counts as 0."""
        rates = [0.0]
        for _ in range(REPEATS):
            with suppress(KeyError, FileNotFoundError, RuntimeError):
                rates.append(
                    run_in_forkserver(
                        measure_epoch_rate,
                        partial(iter_litdata_batches, server.endpoint, f"0.5GB-{chunk}", limit, n_workers),
                    )
                )
        return max(rates)

    local = Corpus(scratch / "ours-0.5GB")
    limit, plain = (
        local.nbytes // 10,
        max(run_in_forkserver(measure_download_rate, server.endpoint) for _ in range(REPEATS)),
    )
    peers = {(chunk, n_workers): measure_litdata(chunk, n_workers) for chunk in CHUNKS for n_workers in (0, 2)}
    fastest = max(peers, key=peers.__getitem__)
    for name, loader_class in LOADER_CLASSES.items():
        label, speed = (
            f"{name}, an epoch through a cache of a tenth",
            measure_best(partial(make_our_loader, server.endpoint, "0.5GB", loader_class, limit)),
        )
        yield Result(label, "M tokens/s", speed, "litdata, {} chunks, {} workers".format(*fastest), peers[fastest], 2)
        yield Result(label, "MB/s", speed * local.nbytes / local.n_tokens, "plain download", plain, 0.8)


def measure_traffic(server: Server, scratch: Path) -> Iterator[Result]:
    for corpus_name in ("0.5GB", "0.5GB-compressed"):
        size = Corpus(scratch / f"ours-{corpus_name}").nbytes
        for name, loader_class in LOADER_CLASSES.items():
            server.take_counts()
            for rank in range(2):
                rank_options = {"bs": BS // 2, "rank": rank, "world_size": 2}
                run_in_forkserver(
                    measure_epoch_rate,
                    partial(make_our_loader, server.endpoint, corpus_name, loader_class, size // 10, **rank_options),
                )
            label = f"{name}, fetched by two ranks with separate caches, {corpus_name}"
            yield Result(label, "of the corpus", server.take_counts()[BYTES] / size, "limit", 1.15, 1, True)


def measure_cached_epoch(server: Server, scratch: Path) -> Iterator[Result]:
    for name, loader_class in LOADER_CLASSES.items():
        with TemporaryDirectory() as cache:
            local = partial(loader_class, Corpus(scratch / "ours-0.5GB"), BS, SEQ_LEN, shuffle=True, seed=0)
            loaders = (
                make_our_loader(server.endpoint, "0.5GB", loader_class, None, Path(cache)),
                local(),
                local(shuffle_window=True),
            )
            for loader in loaders:
                measure_rate(loader, 60)
            os.sync()
            server.take_counts()
            remote_rate, local_rate, block_shuffle_rate = np.max(
                [[measure_rate(loader, 60) for loader in loaders] for _ in range(REPEATS)], axis=0
            )
        for peer, speed in {
            "the local corpus": local_rate,
            "the local corpus, shuffled by blocks": block_shuffle_rate,
        }.items():
            yield Result(f"{name}, a later epoch, all in the cache", "M tokens/s", remote_rate, peer, speed, 0.9)
        yield Result(f"{name}, its requests for tokens", "", server.take_counts()[TOKEN_REQUESTS], "limit", 0, 1, True)


def measure_cold_disk(scratch: Path) -> Iterator[Result]:
    def measure_best(make_loader: Callable, directory: Path) -> float:
        return max(measure_cold_rate(make_loader, (BS, SEQ_LEN), directory) for _ in range(REPEATS))

    def make_local_loader(loader_class: type, window: bool, bs: int, seq_len: int) -> Any:
        return loader_class(Corpus(scratch / "ours-0.5GB"), bs, seq_len, shuffle=True, seed=0, shuffle_window=window)

    peer = max(
        measure_best(make_litdata_factory(directory), directory) for directory in scratch.glob("litdata-0.5GB-*")
    )
    for name, loader_class in LOADER_CLASSES.items():
        by_blocks, full = (
            measure_best(partial(make_local_loader, loader_class, window), scratch / "ours-0.5GB")
            for window in (True, False)
        )
        label = f"{name}, local, page cache dropped, by blocks"
        yield Result(label, "M tokens/s", by_blocks, "litdata", peer, 2)
        yield Result(label, "M tokens/s", by_blocks, "our full shuffle", full, 0)


def compute_validation_loss(train: Corpus, valid: Corpus, seed: int, window: bool) -> float:
    set_seed(seed)
    dls = CompactTextDataLoaders.from_corpus(train, valid=valid, bs=16, seq_len=128, packed=True, shuffle_window=window)
    learn = causal_lm_learner(dls, SmallGPT(len(train.vocab), 128, width=64))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1, 1e-2)
    return learn.recorder.values[-1][1]


def measure_shuffle_quality(data: Path) -> Iterator[Result]:
    """Four topics, one after another, in documents of 400 characters."""
    names = ["imdb", "kernel_docs", "europarl", "rotten_tomatoes"]
    topics = [" ".join(read_frame(data, name)["text"])[:400_000] for name in names]
    documents = [text[at : at + 400] for text in topics for at in range(0, len(text), 400)]
    train, valid = build_corpus(documents, tok="bytes", progress=False).split(0.05, seed=0)
    by_blocks, full = (
        [compute_validation_loss(train, valid, seed, window) for seed in range(3)] for window in (True, False)
    )
    label = f"sorted by topic: gap between mean losses (by blocks {np.mean(by_blocks):.3f}, full {np.mean(full):.3f})"
    yield Result(label, "nats", abs(np.mean(by_blocks) - np.mean(full)), "spread over 3 seeds", np.ptp(full), 1, True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    corpus = build_corpus(read_frame(data, "imdb"), progress=False)
    with run_seaweed(scratch / "server") as server:
        upload_corpus(corpus, "0.5GB", scratch, server, compress=True)
        for size in COPIES:
            upload_corpus(corpus, size, scratch, server)
            for chunk in CHUNKS:
                upload_litdata(corpus, size, chunk, scratch, server)
        os.sync()
        yield from measure_first_batch(server)
        for section in (measure_small_cache, measure_traffic, measure_cached_epoch):
            yield from section(server, scratch)
    yield from measure_cold_disk(scratch)
    yield from measure_shuffle_quality(data)
