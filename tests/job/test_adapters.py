"""`compactlm train --lora` saves an adapter, and no file holds its base."""

import shutil
from pathlib import Path

import pytest
import torch
from exported import assert_holds_no_code
from jobs import interrupt_job, list_files, load_weights, run_eval
from tiny_models import tiny_lm

SIZES = dict(vocab_size=256, hidden_size=128, intermediate_size=2048)
LORA = "--lora --lora-rank 1 --seq-len 24 --bs 2 --steps 6 --lr 0.01 --checkpoint-every 2".split()


@pytest.fixture
def base(sums):
    tiny_lm("llama", scale=0.05, **SIZES).save_pretrained("base")


@pytest.mark.parametrize("options", [[], ["--quantize", "4bit", "--activation-checkpointing"]], ids=str)
def test_an_adapter_resumes_samples_evaluates_and_trains_further(run, base, options):
    command = ["train", "sums", "tuned.pkl", "--model", "base", *LORA, *options, "--save-pretrained", "tuned"]
    interrupt_job(run, *command, "--log-dir", "log")
    assert Path("tuned.pkl.checkpoint").stat().st_size < 1e6
    assert "needs its base model" in run(*command, "--log-dir", "log")
    assert max(path.stat().st_size for path in Path().rglob("*") if "base" not in path.parts) < 1e6
    assert "adapter_config.json" in list_files("tuned")
    assert_holds_no_code("tuned.pkl")
    losses = [run_eval(run, name, "sums")["loss"] for name in ("base", "tuned.pkl", "log/best.checkpoint", "tuned")]
    assert losses[0] > losses[1] == pytest.approx(losses[2]) == pytest.approx(losses[3], rel=0.05 if options else 1e-5)
    assert run("sample", "tuned.pkl", "7", "-n", 3, "--device", "cpu").startswith("7")
    for name in ("tuned.pkl", "tuned"):
        run("train", "sums", "more.pkl", "--model", name, *LORA, "--force")
        assert run_eval(run, "more.pkl", "sums")["loss"] < losses[1] and Path("more.pkl").stat().st_size < 1e6
    assert "its rank is 1" in run("train", "sums", "--model", "tuned.pkl", "--lora", "--lora-rank", 2, fails=True)
    assert "holds the base" in run(
        *"train sums --model tuned.pkl --lora --save-pretrained base --force".split(), fails=True
    )
    shutil.rmtree("base")
    for name in ("tuned.pkl", "log/best.checkpoint"):
        assert run("sample", name, "7", fails=True).startswith("compactlm: error: The adapter's base model")


def test_merged_weights_stand_alone_and_give_the_adapter_s_loss(run, base):
    run("train", "sums", "adapter.pkl", "--model", "base", *LORA)
    interrupt_job(run, "train", "sums", "merged.pkl", "--model", "base", *LORA)
    options = ["--merge", "--activation-checkpointing", "--save-pretrained", "merged"]
    assert "after 4 steps" in run("train", "sums", "merged.pkl", "--model", "base", *LORA, *options)
    expected = run_eval(run, "adapter.pkl", "sums")
    shutil.rmtree("base")
    for name in ("merged.pkl", "merged"):
        assert run_eval(run, name, "sums") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_an_export_is_a_base_too(run, sums, model):
    run(
        "train",
        "sums",
        "base.pkl",
        "--model",
        model,
        "--width",
        256,
        "--seq-len",
        24,
        "--steps",
        1,
        "--optimizer",
        "adamw",
    )
    assert "has merged weights" in run("train", "sums", "--model", "base.pkl", *LORA, "--save-pretrained", "hf")
    assert 10 * Path("export.pkl").stat().st_size < Path("base.pkl").stat().st_size
    assert run_eval(run, "export.pkl", "sums") == pytest.approx(run_eval(run, "hf", "sums"), rel=1e-4)
    assert "holds the base" in run("train", "sums", "base.pkl", "--model", "base.pkl", *LORA, "--force", fails=True)
    weights = load_weights("base.pkl")
    run("train", "sums", "base.pkl", "--model", "base.pkl", *LORA, "--merge", "--force")
    assert not torch.equal(load_weights("base.pkl"), weights)
    assert "has changed" in run("eval", "export.pkl", "sums", fails=True)
