"""The extra private memory that a job takes, measured in a fresh process."""

import threading
from collections.abc import Callable

import psutil

from benchmarks.common import run_in_new_process


def _measure(prepare: Callable[..., Callable[[], object]], *args: object) -> float:
    def private() -> int:
        info = process.memory_info()
        return info.rss - getattr(info, "shared", 0)

    def watch() -> None:
        while not done.wait(0.001):
            seen.append(private())

    job, process, done = prepare(*args), psutil.Process(), threading.Event()
    seen = [private()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        job()
    finally:
        done.set()
        watcher.join()
    return (max(*seen, private()) - seen[0]) / 1e6


def measure_peak_mb(prepare: Callable[..., Callable[[], object]], *args: object) -> float:
    """How far private memory rises, in MB, while the job that `prepare(*args)` returns is running."""
    return run_in_new_process(_measure, prepare, *args)
