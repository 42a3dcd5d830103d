"""Building and searching an index of clustered vectors of 384 dimensions, at 200 thousand and at 2 million.

Our index is FAISS's `IVFFlat` in a mapped file. The peer is that index as FAISS builds it, in memory: with as many
lists, a training sample as large, and as many lists probed. So speed and recall should be level."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from benchmarks.common import Result, measure_seconds
from benchmarks.peak import measure_peak_mb
from fastai_compactlm.infer.search import build_index, open_index

WIDTH, BLOCK, N_QUERIES = 384, 50_000, 1000


def make_clusters(n: int, seed: int) -> np.ndarray:
    """Unit vectors around 5,000 centers, more than the index has lists, with noise as large as the centers."""
    rng, centers = np.random.default_rng(seed), np.random.default_rng(0).standard_normal((5000, WIDTH), np.float32)
    vectors = centers[rng.integers(len(centers), size=n)] + rng.standard_normal((n, WIDTH), np.float32)
    faiss.normalize_L2(vectors)
    return vectors


def build_with_faiss(path: Path, dest: Path, n_lists: int) -> None:
    vectors = np.load(path, mmap_mode="r")
    index = faiss.index_factory(WIDTH, f"IVF{n_lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[: 64 * n_lists])
    for start in range(0, len(vectors), BLOCK):
        index.add(vectors[start : start + BLOCK])
    faiss.write_index(index, str(dest))


def prepare_build(build: Callable, path: Path, dest: Path, *args: int) -> Callable:
    """The build, which leaves its seconds beside `dest`."""
    job = partial(build, path, dest, *args)
    return lambda: dest.with_suffix(".seconds").write_text(str(measure_seconds(job)), encoding="utf-8")


def read_with_faiss(path: Path, n_probe: int, flags: int = 0) -> faiss.Index:
    index = faiss.read_index(str(path), flags)
    index.nprobe = n_probe
    return index


def prepare_search(opener: Callable, queries: np.ndarray) -> Callable:
    return lambda: opener().search(queries, 10)


def measure_size(n: int, work_directory: Path) -> Iterator[Result]:
    path, ours, theirs = (work_directory / f"{name}{n}" for name in ("vectors", "ours", "theirs"))
    vectors, queries = np.lib.format.open_memmap(path, "w+", np.float32, (n, WIDTH)), make_clusters(N_QUERIES, 1)
    for start in range(0, n, BLOCK):
        vectors[start : start + BLOCK] = make_clusters(BLOCK, 2 + start)
    vectors.flush()
    truth = faiss.knn(queries[:200], vectors, 10, faiss.METRIC_INNER_PRODUCT)[1]

    def make_result(what: str, unit: str, figures: list[float], target: float, peer: str = "FAISS's IVF") -> Result:
        return Result(f"{n:,} vectors: {what}", unit, figures[0], peer, figures[1], target, unit in ("s", "MB"))

    build_mb, built = [measure_peak_mb(prepare_build, build_index, path, ours)], open_index(ours).faiss
    build_mb.append(measure_peak_mb(prepare_build, build_with_faiss, path, theirs, built.nlist))
    yield make_result("build", "s", [float(dest.with_suffix(".seconds").read_bytes()) for dest in (ours, theirs)], 0)
    yield make_result("private memory to build", "MB", build_mb, 10 if n >= 2_000_000 else 1)
    openers = partial(open_index, ours), partial(read_with_faiss, theirs, built.nprobe)
    indexes = [opener() for opener in openers]
    neighbors = [index.search(queries[:200], 10)[1] for index in indexes]
    yield make_result("recall@10", "", [np.mean(list(map(np.isin, rows, truth))) for rows in neighbors], 0.97)
    rates = [N_QUERIES / measure_seconds(partial(index.search, queries, 10), 3) for index in indexes]
    yield make_result("search", "queries/s", rates, 0.9)
    del indexes
    openers = openers[0], partial(openers[1], faiss.IO_FLAG_MMAP)
    search_mb = [measure_peak_mb(prepare_search, opener, queries) for opener in openers]
    yield make_result("private memory to open and search", "MB", search_mb, 0, "FAISS's IVF, mapped")


def run(data: Path, work_directory: Path) -> Iterator[Result]:
    for n in (200_000, 2_000_000):
        yield from measure_size(n, work_directory)
