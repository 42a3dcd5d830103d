"""The share of a default `compactlm train --log-dir` that goes to logging and validation.

The calls are timed inside one run, since two runs differ by more than that share. The whole is the fit alone, without
the imports and the export. `STEPS=40` makes a shorter run."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from fastai.learner import Learner

from benchmarks.common import CORPORA, Result
from fastai_compactlm import cli
from fastai_compactlm.all import TrainBPE, build_corpus
from fastai_compactlm.integrations.fastai import monitor
from fastai_compactlm.integrations.fastai.progress import StepProgress


def run(data: Path, scratch: Path) -> Iterator[Result]:
    step_count, seconds = int(os.environ.get("STEPS", 200)), Counter()

    def time_calls(owner: object, name: str, key: str):
        function: Callable = getattr(owner, name)

        def call(*args, **kwargs):
            start_time, is_nested = time.perf_counter(), key in active_keys
            active_keys.add(key)
            try:
                return function(*args, **kwargs)
            finally:
                if not is_nested:
                    active_keys.remove(key)
                    seconds[key] += time.perf_counter() - start_time

        return patch.object(owner, name, call)

    active_keys = set()
    build_corpus(data / CORPORA["imdb"], scratch / "imdb", text_col="text", tok=TrainBPE(2048), progress=False)
    command = ["train", scratch / "imdb", scratch / "model.pkl", "--steps", step_count, "--log-dir", scratch / "log"]
    with (
        time_calls(Learner, "fit", "fit"),
        time_calls(Learner, "_do_epoch_validate", "epoch"),
        time_calls(monitor, "validate_sample", "sample"),
        time_calls(monitor.MonitorCallback, "__call__", "callbacks"),
        time_calls(StepProgress, "__call__", "callbacks"),
        patch.object(sys, "argv", ["compactlm", *map(str, command)]),
        redirect_stdout(sys.stderr),
        suppress(SystemExit),
    ):
        cli.main()
    assert (scratch / "model.pkl").exists(), "the command failed"
    shares = {key: 100 * value / seconds["fit"] for key, value in seconds.items()}
    what = f"logging and validation, in a default run of {step_count:,} steps"
    yield Result(what, "% of the fit", shares["callbacks"] + shares["epoch"], "the limit", 5, lower_is_better=True)
    yield Result("of which validation during the epoch", "% of the fit", shares["sample"])
    yield Result("of which validation after the epoch", "% of the fit", shares["epoch"])
    yield Result("of which the log and the best checkpoint", "% of the fit", shares["callbacks"] - shares["sample"])
