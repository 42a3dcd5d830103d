"""Real gloo runs under torchrun, and fits that are killed and run again."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs import fit as fit_program

from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.corpus import Corpus

PROGRAMS = Path(__file__).parents[2] / "programs"


def run_program(program, directory, *args, ranks=0):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), PROGRAMS / program, *map(str, args)]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, encoding="utf-8", errors="replace"
    )


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_build_once_and_share_the_batches(tmp_path, paragraphs, ranks):
    (tmp_path / "texts.jsonl").write_bytes("\n".join(json.dumps({"text": text}) for text in paragraphs[:80]).encode())
    result = run_program("read.py", tmp_path, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("tokenized-by-*"))) == 1
    rank_outputs = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(ranks)]
    for loader_class in (StreamLMDataLoader, PackedDataLoader):
        states, shares = zip(*(output[loader_class.__name__] for output in rank_outputs), strict=True)
        assert all(state == states[0] for state in states)
        single_process = loader_class(Corpus(tmp_path / "corpus"), bs=2 * ranks, seq_len=50, shuffle=True)
        single_process.load_state_dict(states[0])
        for expected, *parts in zip([*single_process, *single_process], *shares, strict=True):
            assert [tensor.tolist() for tensor in expected] == [sum(rows, []) for rows in zip(*parts, strict=True)]


def load_results(directory):
    return torch.load(directory / "result.pt")


@pytest.mark.parametrize("model, ranks", [("lstm", 0), ("gpt", 0), ("lstm", 2)])
def test_a_killed_fit_resumes_to_the_same_weights(tmp_path, model, ranks):
    expected, killed = tmp_path / "expected", tmp_path / "killed"
    expected.mkdir(), killed.mkdir()
    assert run_program("fit.py", killed, model, 31, ranks=ranks).returncode in (-signal.SIGKILL, 1)
    assert not (killed / "result.pt").exists()
    for directory in (expected, killed):
        result = run_program("fit.py", directory, model, 0, ranks=ranks)
        assert result.returncode == 0, result.stderr
    assert "Resumed" in result.stdout and load_results(killed)["n_batches"] < load_results(expected)["n_batches"] - 20
    assert torch.equal(load_results(killed)["weights"], load_results(expected)["weights"])
    assert load_results(killed)["losses"] == load_results(expected)["losses"]


@pytest.mark.parametrize("model", ["plain-lstm", "plain-gpt"])
def test_three_ranks_train_and_validate_as_one_process_does(tmp_path, model):
    """Also a resume under another world size: three ranks are killed, and one process finishes their fit."""
    single_process = fit_program.fit(model, tmp_path / "alone")
    result = run_program("fit.py", tmp_path, model, 31, ranks=3)
    assert "SIGKILL" in result.stderr, result.stderr
    resumed = fit_program.fit(model, tmp_path)
    assert resumed["n_batches"] < single_process["n_batches"] - 20
    torch.testing.assert_close(resumed["weights"], single_process["weights"], atol=1e-4, rtol=0)
    assert resumed["losses"] == pytest.approx(single_process["losses"], abs=1e-4)


def test_a_finished_fit_only_loads(tmp_path):
    first, again = fit_program.fit("lstm", tmp_path), fit_program.fit("lstm", tmp_path)
    assert again["n_batches"] == 0 and torch.equal(first["weights"], again["weights"])


CHECK_NOT_WRAPPED = """
import sys
assert "fastai.distributed" in sys.modules if sys.argv[1] == "before" else "fastai.distributed" not in sys.modules
from fastai.distributed import DistributedDL, DistributedTrainer
loader = StreamLMDataLoader([[0] * 99], bs=2)
assert DistributedTrainer(cpu=True)._wrap_dl(loader) is loader and not isinstance(loader, DistributedDL)
"""


@pytest.mark.parametrize("imported", ["before", "after"])
def test_the_trainer_does_not_wrap_our_loaders_whichever_is_imported_first(imported):
    imports = "import fastai.distributed\n" * (imported == "before") + "from fastai_compactlm.load.stream import *"
    subprocess.run([sys.executable, "-c", imports + CHECK_NOT_WRAPPED, imported], check=True)
