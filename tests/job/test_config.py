"""`compactlm train --config`, and the resolved settings in the log directory."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import interrupt_job, list_files, load_weights

from fastai_compactlm.job.config import format_config
from fastai_compactlm.job.settings import Job


@pytest.fixture
def parse_job(run, sums, monkeypatch):
    """Return the `Job` that a configuration and flags give."""
    jobs = []
    monkeypatch.setattr("fastai_compactlm.cli.training.run_job", lambda job, *args: jobs.append(job))

    def parse_job(config, flags):
        Path("run.toml").write_text(config, encoding="utf-8")
        run("train", "sums", *flags.split(), "--config", "run.toml")
        return jobs.pop()

    return parse_job


@pytest.mark.parametrize(
    "config, flags, expected",
    [
        ('\ufeffseq-len = 8\r\nvalid_pct = 0.5\r\ntokens = "2k"', "", Job(seq_len=8, valid_pct=0.5, tokens=2000)),
        ("tokens = 2.5e9\nclip = 2\ncompile = false", "", Job(tokens=2_500_000_000, clip=2, compile=False)),
        ('seed = 3\naccumulate = 2\nprecision = "bf16"', "--seed 0 --precision auto", Job(accumulate=2)),
        ("epochs = 3", "--steps 5", Job(steps=5)),
        ("valid-pct = 0.5", "--valid sums", Job()),
        ('valid = "gone"\nvalid-match = "id"', "--valid-pct 0.2", Job(valid_pct=0.2)),
        ("lora = true\nlora-rank = 4\nstream = true", "--no-lora --no-stream", Job()),
        ("width = 64", "--model llama", Job("llama", width=64)),
        ("width = 64", "--model some/name", Job("some/name")),
        ('reference = "base"', "--loss simpo", Job(loss="simpo")),
        ("truncate = true", "--skip-long", Job(skip_long=True)),
        ("skip-long = true", "--truncate", Job(truncate=True)),
        ("truncate = 9", "", Job(truncate=9)),
        ("truncate = 9", "--truncate 12", Job(truncate=12)),
    ],
)
def test_flags_override_the_file(parse_job, config, flags, expected):
    assert parse_job(config, flags) == expected


@pytest.mark.parametrize(
    "config, message",
    [
        (b"stpes = 5", "run.toml: 'stpes' is not an option. The nearest names are steps"),
        (b'config = "other.toml"', "is not an option"),
        (b"steps = 0", "run.toml: invalid value for steps"),
        (b"steps = 2.5", "invalid value for steps"),
        (b"steps = true", "steps takes a value"),
        (b'lora = "no"', "lora takes true or false"),
        (b'optimizer = "sgd"', "invalid value for optimizer.*muon"),
        (b"lr = 0", "above 0"),
        (b"steps = [1, 2]", "takes one string"),
        (b"steps = 1\nepochs = 1", "give one of them"),
        (b"seq-len = 8\nseq_len = 9", "another spelling"),
        (b"[train]\nsteps = 1", "is a table"),
        (b"model = llama", "not valid TOML.*line 1"),
        ("steps = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_one_line_and_writes_nothing(run, sums, config, message):
    Path("run.toml").write_bytes(config)
    assert re.fullmatch(f"compactlm: error: .*{message}.*", run("train", "sums", "--config", "run.toml", fails=True))
    assert list_files() == ["run.toml", "sums"]


@settings(max_examples=40)
@given(st.text().filter(lambda text: "://" not in text) | st.integers() | st.floats(allow_nan=False) | st.booleans())
def test_a_value_is_read_as_it_was_written(value):
    assert tomllib.loads(format_config({"some_key": value, "unset": None})) == {"some-key": value}


def test_the_resolved_settings_reproduce_and_resume_a_run(run, sums, monkeypatch):
    options = ["--width", 16, "--seq-len", 24, "--steps", 6, "--checkpoint-every", 2]
    interrupt_job(run, "train", "sums", *options, "--log-dir", "log")
    resolved = tomllib.loads(Path("log/run.toml").read_text(encoding="utf-8"))
    assert {"model", "layers", "heads", "bs", "lr", "wd"} <= resolved.keys()
    assert (resolved["optimizer"], resolved["schedule"], resolved["precision"]) == ("muon", "wsd", "fp32")
    monkeypatch.chdir("sums")
    assert "after 4 steps" in run("train", "--config", "../log/run.toml", "--device", "cpu")
    monkeypatch.chdir("..")
    run("train", "sums", "again.pkl", "--config", "log/run.toml", "--log-dir", "again")
    assert torch.equal(load_weights("again.pkl"), load_weights("export.pkl"))


def test_the_resolved_settings_hold_no_url_secret():
    text = format_config({"corpus": "https://me:password@localhost/corpus?signature=secret"})
    assert tomllib.loads(text) == {"corpus": "https://localhost/corpus"}
