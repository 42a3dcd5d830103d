import multiprocessing
import os
import sys
from pydoc_data.topics import topics

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes run side by side
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # S3 clients get a loopback endpoint, and ask nobody else

if method := os.environ.get("START_METHOD"):
    import fastai.torch_basics  # noqa: F401  # its first import forces fork, so that must come before

    multiprocessing.set_start_method(method, force=True)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Remote corpora are cached apart from the user's."""
    os.environ["COMPACTLM_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def paragraphs():
    """Real English prose that ships with Python."""
    return [text for topic in topics.values() for text in topic.split("\n\n") if len(text.split()) > 8]


@pytest.fixture
def autocast_on_cpu(monkeypatch):
    """fastai's mixed precision acts only on a GPU. This moves it to the CPU."""
    import torch

    monkeypatch.setattr("fastai.callback.fp16.autocast", lambda _, dtype: torch.autocast("cpu", dtype))
    monkeypatch.setattr("fastai.callback.fp16.GradScaler", lambda _, **options: torch.GradScaler("cpu", 256, **options))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    "Run the command in this process, and give what it printed, or its error if it is meant to fail."
    from fastai_compactlm import cli

    monkeypatch.chdir(tmp_path)

    def run(*args, fails=False):
        monkeypatch.setattr(sys, "argv", ["compactlm", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert bool(stop.value.code) == fails, stop.value.code
        if stop.value.code == 2:  # a usage error, which typer prints
            return capsys.readouterr().err
        return stop.value.code if fails else capsys.readouterr().out

    return run
