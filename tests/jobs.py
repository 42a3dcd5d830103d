"""What the tests of `compactlm train` share."""

import json
import os
import sys
from contextlib import contextmanager

import pytest
import torch
from fastai.learner import Learner

from fastai_compactlm.job.learner_file import load_learner_file

MAIN = "from fastai_compactlm.cli import main; main()"
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *RENDEZVOUS, "--no-python"]
TORCHRUN += [sys.executable, "-c", MAIN]


def load_weights(path):
    return torch.nn.utils.parameters_to_vector(load_learner_file(path).model.parameters()).detach()


def list_files(directory="."):
    return sorted(os.listdir(directory))


def run_eval(run, *args):
    return json.loads(run("eval", *args, "--json"))


@contextmanager
def fail_after_call(owner, name, call):
    """Make call number `call` of a method raise after it has run."""
    calls, original = iter(range(1, 10**6)), getattr(owner, name)

    def method(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) == call:
            raise OSError("simulated crash")
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, method)
        yield


def interrupt_job(run, *args, batch=5):
    """Run a command that crashes after `batch` batches, and leaves its checkpoint."""
    with fail_after_call(Learner, "one_batch", batch):
        assert "simulated crash" in run(*args, fails=True)
    run("--version")  # discards what the command printed
