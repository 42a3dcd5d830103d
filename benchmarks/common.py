"""What every benchmark shares: the row it reports, a timer and the corpora."""

import gzip
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

CORPORA = {
    "imdb": "imdb.csv.gz",
    "rotten_tomatoes": "rotten_tomatoes.csv.gz",
    "kernel_docs": "kernel_docs.jsonl.gz",
    "europarl": "europarl_de_el.jsonl.gz",
}


@dataclass
class Result:
    """Our figure beside a peer's or a limit, if it has either. `target` is how many times better ours should be."""

    what: str
    unit: str
    ours: float
    peer_name: str = ""
    peer: float = 0.0
    target: float = 1.0
    lower_is_better: bool = False

    @property
    def gain(self) -> float:
        top, bottom = (self.peer, self.ours) if self.lower_is_better else (self.ours, self.peer)
        return top / bottom if bottom else (float("inf") if top else 1.0)

    def row(self) -> str:
        if not self.peer_name:
            return f"| {self.what} | {_format_figure(self.ours)} {self.unit} | | | | |"
        verdict = "met" if self.gain >= self.target else "**missed**"
        gain = f"{_format_figure(self.gain)}x" if self.ours and self.peer else ""
        figures = f"{_format_figure(self.ours)} {self.unit} | {self.peer_name} | {_format_figure(self.peer)} | {gain}"
        return f"| {self.what} | {figures} | {f'{self.target:g}x, {verdict}' if self.target else ''} |"


def _format_figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def measure_seconds(job: Callable[[], object], repeats: int = 1) -> float:
    """The best wall time of `repeats` runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def run_in_new_process(job: Callable[..., Any], *args: Any) -> Any:
    """`job(*args)` in a new interpreter that, like a user's program, has chosen no start method."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _forget_start_method) as pool:
        return pool.submit(job, *args).result()


def _forget_start_method() -> None:
    multiprocessing.set_start_method(None, force=True)


def read_frame(data: Path, name: str) -> pd.DataFrame:
    path = data / CORPORA[name]
    if ".csv" in path.suffixes:
        return pd.read_csv(path, keep_default_na=False)
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return pd.DataFrame(map(json.loads, lines))
