"""Word tokenization against stock fastai: identical tokens, the time, and the peak disk usage."""

import base64
import hashlib
import json
import os
import random
import subprocess
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd
from fastai.text.all import TextDataLoaders

from benchmarks.common import Result, measure_seconds, read_frame, run_in_new_process
from benchmarks.new_text import SOURCES, load_documents
from fastai_compactlm.all import CompactTextDataLoaders, Text, build_corpus

TARGETS = {"manuals": 25, "dictionary": 25, "imdb": 25, "europarl": 8}


def _time_from_df(factory: type, texts: list[str]) -> tuple[list[float], str]:
    """Return the times of this process's first and second `from_df`, and a hash of the vocab and all ids."""
    frame, results = pd.DataFrame({"text": texts}), {}
    times = [
        measure_seconds(lambda: results.update(dls=factory.from_df(frame, is_lm=True, valid_pct=0.25, seed=0, bs=4)))
        for _ in range(2)
    ]
    dls = results["dls"]
    sha256 = hashlib.sha256(json.dumps(dls.vocab).encode())
    token_ids = defaultdict(int, {token: index for index, token in enumerate(dls.vocab) if token != "xxfake"})
    for doc in (doc for loader in dls.loaders for doc in loader.dataset.items["text"]):
        sha256.update(str(list(doc) if isinstance(doc, Text) else [token_ids[token] for token in doc]).encode())
    return times, sha256.hexdigest()


def _compare_with_stock(name: str, texts: list[str], target: float = 1) -> Iterator[Result]:
    """Both calls tokenize from scratch. The first also imports spaCy, and ours loads its kernels."""
    peers, expected = run_in_new_process(_time_from_df, TextDataLoaders, texts)
    times, actual = run_in_new_process(_time_from_df, CompactTextDataLoaders, texts)
    assert actual == expected, f"{name}: the vocab or the ids differ from stock's"
    for call, ours, peer in zip(("first", "second"), times, peers, strict=True):
        yield Result(f"`from_df`, {name}, {call} call", "s", ours, "stock fastai", peer, target, lower_is_better=True)


def _count_megabytes(texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def _create_atypical_corpora(reviews: list[str]) -> dict[str, list[str]]:
    rng, library = random.Random(0), sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    hanzi = [chr(code) for code in range(0x4E00, 0x5A00)] + ["，", "。"] * 100
    return {
        "100 rows": reviews[:100],
        "four documents of 0.9 MB": [" ".join(reviews[start::4])[:900_000] for start in range(4)],
        "Python's standard library": [path.read_text(encoding="utf-8") for path in library],
        "Chinese without spaces": ["".join(rng.choices(hanzi, k=300)) for _ in range(3_000)],
        "base64": [base64.b64encode(rng.randbytes(750)).decode() for _ in range(2_000)],
    }


def _time_compilation(scratch: Path) -> Result:
    program = (
        "import time, fastai.text.core, spacy; from fastai_compactlm.encode.factory import make_encoder\n"
        "start = time.perf_counter(); make_encoder().warm_up(); print(time.perf_counter() - start)"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(scratch / "numba")}
    elapsed = float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", program], env=env))
    return Result("compiling the word kernels, once per install", "s", elapsed, "limit", 10, lower_is_better=True)


def _measure_peak_disk(name: str, texts: list[str], scratch: Path) -> Result:
    def poll_disk_usage() -> None:
        while not done.wait(0.002):
            with suppress(OSError):  # a file was deleted during the scan
                sizes.append(sum(path.stat().st_size for path in (scratch / name).rglob("*")))

    sizes, done = [0], threading.Event()
    (watcher := threading.Thread(target=poll_disk_usage)).start()
    try:
        build_corpus(texts, scratch / name, progress=False)
    finally:
        done.set()
        watcher.join()
    what = f"peak disk usage during a word build, {name}"
    return Result(what, "MB", max(sizes) / 1e6, "the text", _count_megabytes(texts), 1, lower_is_better=True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    corpora = {name: load_documents(name, scratch) for name in SOURCES}
    corpora |= {name: [text for text in read_frame(data, name).text if text.strip()] for name in ("imdb", "europarl")}
    for name, texts in corpora.items():
        yield _measure_peak_disk(name, texts, scratch)
    for name, texts in (corpora | _create_atypical_corpora(corpora["imdb"])).items():
        yield from _compare_with_stock(name, texts, TARGETS.get(name, 1))
    yield _time_compilation(scratch)
