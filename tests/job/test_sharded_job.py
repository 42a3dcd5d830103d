"""`compactlm train --fsdp` on two gloo ranks, killed and then resumed by one process."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from job.test_options import build_pairs
from jobs import TORCHRUN, list_files, load_weights
from tiny_models import tiny_lm

KILL_AFTER_CHECKPOINT = """
import os
from fastai_compactlm import cli
from fastai_compactlm.job.checkpoint import JobCheckpoint

write = JobCheckpoint.write
JobCheckpoint.write = lambda self: (write(self), self.n_steps == 4 and os._exit(0))
cli.main()
"""


@pytest.mark.parametrize("options", ["sums --width 16 --layers 2", "pairs --model base --lora --lr 3e-3"])
def test_a_sharded_checkpoint_resumes_in_one_process(run, sums, options):
    build_pairs(41)
    tiny_lm("llama", vocab_size=256, scale=0.05).save_pretrained("base")
    corpus, *options = options.split()
    options += (
        "--seq-len 24 --steps 6 --accumulate 2 --micro-batch-tokens 16 --checkpoint-every 2 --eval-every 2".split()
    )
    run("train", corpus, "single.pkl", *options, "--bs", 4, "--log-dir", "single")

    launcher = [*TORCHRUN[: TORCHRUN.index(sys.executable, 1) + 1], "-c", KILL_AFTER_CHECKPOINT]
    command = ["train", corpus, "sharded.pkl", *options, "--log-dir", "sharded"]
    result = subprocess.run([*launcher, *command, "--fsdp", "--bs", "2"], capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(list(Path().glob("sharded.pkl.checkpoint.shards-*/*.distcp"))) == 2
    assert run("sample", "sharded.pkl.checkpoint", "7 and", "-n", 3).startswith("7 and")

    assert "after 4 steps" in run(*command, "--bs", 4)
    torch.testing.assert_close(load_weights("sharded.pkl"), load_weights("single.pkl"), atol=1e-3, rtol=0)
    logs = [pd.read_csv(f"{name}/metrics.csv").drop(columns="tokens_per_second") for name in ("sharded", "single")]
    pd.testing.assert_frame_equal(*logs, atol=1e-3)
    assert not [name for name in list_files() if ".checkpoint" in name]
