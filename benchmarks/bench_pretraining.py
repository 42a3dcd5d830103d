"""The tokens and the time that the default recipe needs to reach the validation loss of one epoch of `--model gpt`.

The other peer is a plain PyTorch loop in nanoGPT's style, with AdamW's rate and batch size tuned on this text. All
three have the same width and depth. Every run is a new process with a complete schedule of its own, and its time
includes the imports and one validation. Runs grow by a factor of 1.5 until one reaches the loss, and the figures are
interpolated between the last two. `CORPUS`, `VOCAB_SIZE`, `WIDTH`, `LAYERS` and `TOKENS` (of the `gpt` run) change the
setting."""

import itertools
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import CORPORA, Result

WIDTH, LAYERS = int(os.environ.get("WIDTH", 128)), int(os.environ.get("LAYERS", 2))
GROWTH = 1.5


class Run(NamedTuple):
    token_count: float
    seconds: float
    loss: float


def measure_run(token_count: int, loss_pattern: str, *arguments: object) -> Run:
    """Run Python with `arguments`. The validation loss is the last match of `loss_pattern` in its output."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    run = Run(token_count, time.perf_counter() - start, float(re.findall(loss_pattern, output, re.MULTILINE)[-1]))
    print(*(each for each in arguments if not isinstance(each, Path)), run, file=sys.stderr, flush=True)
    return run


def run_command(scratch: Path, token_count: int, *options: str) -> Run:
    paths = scratch / "train", scratch / "model.pkl", "--valid", scratch / "valid", "--force"
    sizes = "--tokens", token_count, "--width", WIDTH, "--layers", LAYERS
    command = Path(sys.executable).with_name("compactlm")
    return measure_run(token_count, r"^ +\d+ +\S+ +(\d+\.\d+) ", command, "train", *paths, *sizes, *options)


def run_plain_loop(scratch: Path, vocab_size: int, lr: float, row_count: int, token_count: int) -> Run:
    arguments = scratch, vocab_size, WIDTH, LAYERS, lr, row_count, token_count
    return measure_run(token_count, r"^(\S+)$", Path(__file__).with_name("plain_gpt.py"), *arguments)


def find_shortest_run(train: Callable[[int], Run], loss: float, first_token_count: float) -> Run:
    """The run that ends at `loss`, interpolated between one that reaches it and one that doesn't."""
    runs = [train(round(first_token_count))]
    is_reached = runs[0].loss <= loss
    while (runs[-1].loss <= loss) == is_reached:
        if len(runs) > 8:
            raise RuntimeError(f"No two of these runs are on either side of the loss {loss}: {runs}")
        runs.append(train(round(runs[-1].token_count * GROWTH ** (-1 if is_reached else 1))))
    before, after = runs[-2:]
    fraction = (loss - before.loss) / (after.loss - before.loss)
    return Run(*(old * (new / old) ** fraction for old, new in zip(before, after, strict=True)))


def run(data: Path, scratch: Path) -> Iterator[Result]:
    from fastai_compactlm.encode.subwords import TrainBPE
    from fastai_compactlm.ingest.build import build_corpus
    from fastai_compactlm.store.write import write_corpus

    source = data / CORPORA[os.environ.get("CORPUS", "europarl")]
    corpus = build_corpus(source, tok=TrainBPE(int(os.environ.get("VOCAB_SIZE", 4096))), progress=False)
    valid, train = (corpus[part] for part in np.split(np.random.default_rng(0).permutation(len(corpus)), [100]))
    for name, part in {"train": train, "valid": valid}.items():
        write_corpus(part, scratch / name)
        np.save(scratch / f"{name}.npy", np.concatenate([np.asarray(document) for document in part]))

    gpt = run_command(scratch, int(os.environ.get("TOKENS", train.n_tokens)), "--model", "gpt")
    ours = find_shortest_run(partial(run_command, scratch), gpt.loss, gpt.token_count / 6)
    what = f"a validation loss of {gpt.loss:.2f}"
    yield Result(f"tokens to {what}", "k", ours.token_count / 1e3, "--model gpt", gpt.token_count / 1e3, 4, True)
    yield Result(f"time to {what}", "s", ours.seconds, "--model gpt", gpt.seconds, 2.5, True)

    loop = partial(run_plain_loop, scratch, len(corpus.vocab))
    grid = itertools.product([rate * 128 / WIDTH for rate in (1.5e-3, 3e-3, 6e-3)], (4, 8))
    losses = {point: loop(*point, round(gpt.token_count / 6)).loss for point in grid}
    lr, row_count = min(filter(lambda point: math.isfinite(losses[point]), losses), key=losses.__getitem__)
    plain = find_shortest_run(partial(loop, lr, row_count), gpt.loss, gpt.token_count / 2)
    peer = f"a plain loop with AdamW at {lr:g}, {row_count} rows a step"
    yield Result(f"time to {what}", "s", ours.seconds, peer, plain.seconds, 2, True)
