"""A source to build from, and corruption of stored files, for the tests and for `benchmarks/bench_survival.py`."""

import json
import os
import shutil

import numpy as np

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.corpus import Corpus


def write_source(path, n_docs, seed=0):
    rng = np.random.default_rng(seed)
    with open(path, "w", encoding="utf-8") as file:
        for index, size in enumerate(rng.integers(0, 200, n_docs)):
            text = " ".join(f"w{word}" for word in rng.zipf(1.3, size))
            file.write(json.dumps({"text": text, "id": index}) + "\n")
    return path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def corrupt_file(path, rng):
    data = bytearray(path.read_bytes())
    offset, kind = rng.integers(len(data)), rng.integers(6)
    if kind == 0:
        return path.unlink()
    if kind == 1:
        return os.truncate(path, offset)
    if kind == 2:
        data += b"more"
    elif kind == 3:
        data[offset] ^= 1 << rng.integers(8)
    else:
        size = len(data[offset : offset + 4096])
        data[offset : offset + size] = rng.bytes(size) if kind == 4 else b"\xff" * size
    path.write_bytes(data)


def read_all_ways(corpus):
    """Return the result, or the `CorpusError`, of each way to read `corpus`."""
    reads = [
        lambda: [text.text for text in corpus],
        lambda: [corpus[index].ids.tolist() for index in range(0, len(corpus), 7)],
        lambda: [corpus.column("id").tolist(), corpus.skipped.tolist()],
        lambda: [y.tolist() for _, y in StreamLMDataLoader(corpus, bs=8, seq_len=500, shuffle=True, seed=0)],
        lambda: [y.tolist() for *_, y in PackedDataLoader(corpus, bs=8, seq_len=500, shuffle=True, seed=0)],
    ]
    results = []
    for read in reads:
        try:
            results.append(read())
        except CorpusError as error:
            results.append(error)
    return results


def is_corruption_detected(original, scratch, seed):
    """Corrupt a copy and read it unverified. Return whether an error named the file, or all data was intact."""
    rng = np.random.default_rng(seed)
    copy = shutil.copytree(original, scratch / f"corrupt-{seed}")
    target = copy / rng.choice(sorted(read_files(copy)))
    corrupt_file(target, rng)
    try:
        actual = read_all_ways(corpus := Corpus(copy))
        corpus.verify()
    except CorpusError as error:
        return target.name in str(error)
    finally:
        shutil.rmtree(copy)
    return actual == read_all_ways(Corpus(original))
