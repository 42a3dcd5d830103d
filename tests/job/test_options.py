"""The options of `compactlm train` that choose a recipe, cut the data, or tune on preferences."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from jobs import TORCHRUN, interrupt_job, list_files, load_weights, run_eval
from tiny_models import tiny_lm

from fastai_compactlm.all import build_corpus
from fastai_compactlm.job.settings import Job
from fastai_compactlm.job.setup import prepare_job

SHORT = "--width 16 --layers 1 --seq-len 24 --steps 6 --checkpoint-every 2".split()


def build_pairs(count, long_every=0):
    rows = [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(count)]
    for row in rows[::long_every] if long_every else ():
        row["rejected"] *= 20
    return build_corpus(rows, "pairs", tok="bytes", prompt_col="prompt", chosen_col="chosen", rejected_col="rejected")


def test_a_resume_compares_the_settings_that_bear_on_the_weights_and_no_other(run, sums):
    run("train", "sums", "uninterrupted.pkl", *SHORT, "--eval-every", 0)
    interrupt_job(run, "train", "sums", *SHORT)
    run("train", "sums", "tuned.pkl", "--model", "export.pkl.checkpoint", "--lora", "--steps", 1)
    changes = "--optimizer adamw, --schedule cosine, --warmup 3, --truncate 9, --valid-pct 0.3, --seed 1, --heads 2"
    for option, value in map(str.split, changes.split(", ")):
        assert re.search(
            f"another command, with (no )?{option}", run("train", "sums", *SHORT, option, value, fails=True)
        )
    assert "another model" in run("train", "sums", *SHORT, "--model", "gpt", fails=True)
    unchanged = "--optimizer muon --valid-pct 0.1 --truncate --device cpu --eval-every 1 --log-dir log --no-compile"
    assert "after 4 steps" in run("train", "sums", *SHORT, *unchanged.split(), "--activation-checkpointing")
    assert torch.equal(load_weights("export.pkl"), load_weights("uninterrupted.pkl"))
    assert run_eval(run, "tuned.pkl", "sums")["loss"] > 0  # although its base, the checkpoint, is deleted


def test_without_transformers_the_default_is_gpt_and_resumes_as_gpt(run, sums, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert "Using --model gpt" in run("train", "sums", "uninterrupted.pkl", *SHORT)
        interrupt_job(run, "train", "sums", *SHORT)
    assert "after 4 steps" in run("train", "sums", *SHORT)
    assert torch.equal(load_weights("export.pkl"), load_weights("uninterrupted.pkl"))


def test_a_config_json_is_a_new_model_and_its_export_keeps_its_recipe(run, sums):
    config = transformers.GPT2Config(n_embd=16, n_layer=3, n_head=2, n_positions=20)
    config.to_json_file("config.json")
    printed = run("train", "sums", "--model", "config.json", "--layers", 1, "--steps", 2, "--save-pretrained", "hf")
    saved = transformers.AutoConfig.from_pretrained("hf")
    assert (saved.n_embd, saved.n_layer, saved.eos_token_id) == (16, 1, 255) and "rows of 20, with muon" in printed
    assert "with muon and wsd" in run("train", "sums", "more.pkl", "--model", "export.pkl", "--steps", 2)


def test_an_export_passes_on_a_rate_that_suits_the_next_job(run, sums):
    def get_rate(name, **options):
        return prepare_job(Job(name, **options), sums).job.lr

    build_pairs(40)
    run("train", "sums", "base.pkl", *SHORT)
    run("train", "pairs", "tuned.pkl", "--model", "base.pkl", "--seq-len", 16, "--steps", 1)
    assert get_rate("tuned.pkl") == get_rate("base.pkl") > 3e-3
    assert get_rate("base.pkl", optimizer="adamw") == get_rate("base.pkl", lora=True) == 3e-3
    assert run_eval(run, "tuned.pkl", "pairs")["n_docs"] == 40


def test_long_examples_and_validation_keep_pairs_whole(run):
    pairs = build_pairs(3000, long_every=3)
    dls = prepare_job(Job("gpt", seq_len=16, skip_long=True, steps=1), pairs).dls
    assert (len(dls.train.corpus), len(dls.valid.corpus)) == (2 * 1800, 2 * 64)
    for options, length in [({"seq_len": 16, "truncate": True}, 16), ({"truncate": 12}, 12)]:
        train = prepare_job(Job("gpt", **options), pairs).dls.train.corpus
        assert (len(train), train.lens.max()) == (2 * 2700, length)
    assert all(set(corpus.group_sizes) == {2} for corpus in (train, dls.train.corpus, dls.valid.corpus))


@pytest.mark.parametrize("options", ["--lora --beta 0.5", "--loss simpo", "--loss ipo --reference other"])
def test_preference_tuning_resumes_exactly_and_prefers_the_chosen_side(run, options):
    build_pairs(40)
    for name, scale in {"base": 0.05, "other": 0.04}.items():
        tiny_lm("llama", vocab_size=256, scale=scale).save_pretrained(name)
    command = f"--model base {options} --seq-len 16 --bs 2 --steps 8 --lr 3e-3 --checkpoint-every 2".split()
    table = run("train", "pairs", "uninterrupted.pkl", *command).splitlines()
    header = next(line.split() for line in table if "reward_accuracy" in line)
    last_row = [line.split() for line in table if len(line.split()) == len(header) and line.split()[0].isdigit()][-1]
    assert float(last_row[header.index("reward_accuracy")]) == 1
    interrupt_job(run, "train", "pairs", *command)
    if "reference" in options:
        assert "another reference" in run(
            "train", "pairs", *[word.replace("other", "base") for word in command], fails=True
        )
    assert "after 4 steps" in run("train", "pairs", *command)
    assert torch.equal(load_weights("export.pkl"), load_weights("uninterrupted.pkl"))


def test_fsdp_resumes_a_single_process_and_gives_its_loss(run, sums):
    command = [*SHORT, "--model", "llama", "--activation-checkpointing"]
    run("train", "sums", "single.pkl", *command, "--bs", 4)
    interrupt_job(run, "train", "sums", *command, "--bs", 4, batch=3)
    options = "--fsdp --bs 2 --log-dir log --save-pretrained hf".split()
    result = subprocess.run([*TORCHRUN, "train", "sums", *command, *options], capture_output=True, encoding="utf-8")
    assert result.returncode == 0 and "after 2 steps" in result.stdout, result.stderr[-3000:]
    assert list_files() == ["export.pkl", "hf", "log", "single.pkl", "sums"]
    assert list(Path("log").glob("best.checkpoint.shards-*"))
    expected = run_eval(run, "single.pkl", "sums")["loss"]
    for name in ("export.pkl", "hf", "log/best.checkpoint"):
        assert run_eval(run, name, "sums")["loss"] == pytest.approx(expected, abs=1e-3)


def test_the_reference_is_scored_in_the_precision_of_the_job(run):
    build_pairs(20)
    tiny_lm("llama", vocab_size=256).save_pretrained("base")
    run("train", "pairs", "--model", "base", "--steps", 1, "--precision", "bf16", "--log-dir", "log")
    assert pd.read_csv("log/metrics.csv").train_loss[0] == pytest.approx(math.log(2), abs=1e-6)


def test_a_malformed_truncate_value_is_not_taken_for_dest(run, sums):
    assert "--truncate takes a number of tokens" in run("train", "sums", "--truncate", "1k", fails=True)


def test_a_new_model_is_saved_under_the_name_of_its_type(run, sums):
    run("train", "sums", *SHORT, "--model", "llama", "--save-pretrained", "llama")
    assert transformers.AutoConfig.from_pretrained("llama").model_type == "llama"
    command = "train sums --model llama --save-pretrained ./llama --force".split()
    assert "--save-pretrained is the directory of --model" in run(*command, fails=True)


def test_a_job_keeps_the_best_checkpoint_that_it_starts_from(run, sums):
    run("train", "sums", *SHORT, "--log-dir", "log")
    expected = Path("log/best.checkpoint").read_bytes()
    command = "train sums --model log/best.checkpoint --steps 1 --log-dir log --force".split()
    assert "--model is the best checkpoint of --log-dir" in run(*command, fails=True)
    assert Path("log/best.checkpoint").read_bytes() == expected
