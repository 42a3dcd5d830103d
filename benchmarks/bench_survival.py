"""Builds killed at random moments, and random corruption of a corpus's files."""

import multiprocessing
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import Result, measure_seconds
from fastai_compactlm.all import Corpus, CorpusError, build_corpus
from tests.faults import is_corruption_detected, read_files, write_source

OPTIONS = {"keep_cols": ["id"], "shard_size": 200_000, "n_workers": 2, "progress": False}


def kill_and_resume(
    source: Path, dest: Path, delay: float, allowed: set[str | None], expected: dict
) -> tuple[bool, bool]:
    """Return whether the build was running when killed, and whether `dest` was valid then and after resuming."""
    process = multiprocessing.get_context("fork").Process(target=build_corpus, args=(source, dest), kwargs=OPTIONS)
    process.start()
    time.sleep(delay)
    process.kill()
    process.join()
    try:
        (corpus := Corpus(dest)).verify()
        actual = corpus.fingerprint
    except CorpusError:
        actual = None
    build_corpus(source, dest, **OPTIONS)
    return process.exitcode != 0, actual in allowed and read_files(dest) == expected


def run(data: Path, scratch: Path) -> Iterator[Result]:
    rng, source, dest = np.random.default_rng(0), write_source(scratch / "docs.jsonl", 10_000), scratch / "corpus"
    new = build_corpus(source, scratch / "expected", **OPTIONS)
    duration = measure_seconds(lambda: build_corpus(source, dest, **OPTIONS))
    n_killed = n_failed = 0
    while n_killed < 50:
        shutil.rmtree(dest)
        old = build_corpus(["an older corpus"], dest).fingerprint if n_killed % 2 else None
        killed, is_intact = kill_and_resume(
            source, dest, rng.uniform(0, duration * 1.2), {old, new.fingerprint}, read_files(new.path)
        )
        n_killed, n_failed = n_killed + killed, n_failed + (not is_intact)
    yield Result(
        "builds killed at random that lost data or exposed a partial corpus, of 50",
        "builds",
        n_failed,
        "limit",
        0,
        1,
        True,
    )

    small, n_missed = write_source(scratch / "small.jsonl", 400), 0
    for compress in (False, True):
        path = build_corpus(small, scratch / "whole", keep_cols=["id"], shard_size=30_000, compress=compress).path
        n_missed += sum(not is_corruption_detected(path, scratch, 100 * compress + seed) for seed in range(100))
    yield Result("random corruptions that `verify` missed, of 200", "corruptions", n_missed, "limit", 0, 1, True)
