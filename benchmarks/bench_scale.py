"""Memory of a word build and a shuffled epoch, on generated text whose vocabulary never stops growing."""

import multiprocessing
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from numba import njit

from benchmarks.common import Result

SIZES_GB = [float(size) for size in os.environ.get("SCALE_GB", "0.5 5").split()]


@njit
def _write_words(ranks: np.ndarray, out: np.ndarray) -> int:
    """Write a distinct word for each rank, 17 to a sentence and 204 to a line. Return the byte count."""
    size = 0
    for index, rank in enumerate(ranks):
        rank, start = rank + 700, size
        while rank:
            out[size], rank, size = 97 + rank % 26, rank // 26, size + 1
        out[start] -= 32 * (index % 17 == 0)
        if index % 17 == 16:
            out[size], size = 46, size + 1
        out[size], size = 10 if index % 204 == 203 else 32, size + 1
    return size


def generate_text(path: Path, n_bytes: float) -> None:
    """Words follow Zipf's law over the first 10,000 ranks, with an endless tail: about 1 in 100 is new at 5 GB."""
    rng, out = np.random.default_rng(0), np.empty(2**25, np.uint8)
    with open(path, "wb") as file:
        while file.tell() < n_bytes:
            samples = rng.random(204 * 5000)
            tail = 10_000 * (samples / 0.1 + 1e-9) ** -1.6
            ranks = np.where(samples < 0.1, np.minimum(tail, 1e17), 10_000 ** ((samples - 0.1) / 0.9)).astype(np.int64)
            file.write(out[: _write_words(ranks, out)])


def _build_and_iterate(source: Path, dest: Path, pipe: Connection) -> None:
    from fastai_compactlm.all import StreamLMDataLoader, build_corpus

    multiprocessing.set_start_method(None, force=True)
    pipe.send("imported")
    pipe.recv()
    start = time.perf_counter()
    corpus = build_corpus(source, dest, progress=False)
    built = time.perf_counter()
    n_tokens = sum(x.numel() for x, _ in StreamLMDataLoader(corpus, bs=64, seq_len=1024, shuffle=True))
    pipe.send((built - start, n_tokens / (time.perf_counter() - built), corpus.nbytes))


def get_private_mb(root: psutil.Process) -> float:
    """Return the anonymous memory of a process and its children, with pages that they share counted once."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text(encoding="ascii").splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total * 1024 / 1e6


def measure_build(source: Path, dest: Path) -> tuple[float, ...]:
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    process = context.Process(target=_build_and_iterate, args=(source, dest, child_pipe))
    process.start()
    child_pipe.close()
    pipe.recv()
    root, free = psutil.Process(process.pid), shutil.disk_usage(source).free
    base = peak = get_private_mb(root)
    min_free = free
    pipe.send("go")
    while not pipe.poll(0.2):
        peak, min_free = max(peak, get_private_mb(root)), min(min_free, shutil.disk_usage(source).free)
    metrics = pipe.recv()
    process.join()
    return peak - base, free - min_free, *metrics


def run(data: Path, scratch: Path) -> Iterator[Result]:
    peaks = []
    for size in SIZES_GB:
        generate_text(source := scratch / "text.txt", size * 1e9)
        peak, disk, seconds, rate, n_bytes = measure_build(source, scratch / f"corpus-{size}")
        peaks.append(peak)
        yield Result(f"{size:g} GB: peak private memory above the imports", "MB", peak, "limit", 1000, 1, True)
        yield Result(f"{size:g} GB: build", "MB/s", size * 1e3 / seconds)
        yield Result(f"{size:g} GB: shuffled epoch", "M tokens/s", rate / 1e6)
        yield Result(f"{size:g} GB: corpus on disk", "GB", n_bytes / 1e9)
        yield Result(f"{size:g} GB: most disk in use during the build", "GB", disk / 1e9)
    yield Result("memory at the larger size over the smaller", "times", peaks[-1] / peaks[0], "limit", 1.25, 1, True)
