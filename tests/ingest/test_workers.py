"""The start method and the size of a local pool."""

import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import pytest

from fastai_compactlm.ingest import workers
from fastai_compactlm.store.staging import open_staging_directory

SCRIPT = """
import multiprocessing
from fastai_compactlm.ingest.build import build_corpus
texts = [f"{row}" * 50_000 for row in range(40)]
"""


def run_script(directory, code):
    (directory / "script.py").write_text(SCRIPT + code)
    return subprocess.run([sys.executable, "script.py"], cwd=directory, capture_output=True, text=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems spawn")
def test_script_without_main_guard_builds_repeatedly(tmp_path):
    code = """
print(len(build_corpus(texts, "first", tok="bytes", n_workers=2)), multiprocessing.get_start_method(allow_none=True))
multiprocessing.Lock()
print(len(build_corpus(texts, "second", tok="bytes", n_workers=2)), multiprocessing.get_start_method())
"""
    result = run_script(tmp_path, code)
    assert result.stdout.splitlines() == ["40 None", "40 forkserver"], result.stderr


@pytest.mark.parametrize("dest", ["corpus", None])
def test_missing_main_guard_is_reported_under_spawn(tmp_path, dest):
    code = f"""
multiprocessing.set_start_method("spawn", force=True)
build_corpus(texts, {dest!r}, tok="bytes", n_workers=2)
"""
    errors = run_script(tmp_path, code).stderr
    assert "A worker failed at start-up" in errors and '__name__ == "__main__"' in errors and "memory" not in errors


@pytest.mark.skipif("START_METHOD" not in os.environ, reason="the tests run with the default start method")
def test_requested_start_method_survives_importing_fastai():
    import fastai.text.all  # noqa: F401

    assert multiprocessing.get_start_method() == os.environ["START_METHOD"]


def test_windows_pool_has_at_most_61_workers():
    with open_staging_directory(None) as staging, mock.patch.object(workers, "sys", platform="win32"):
        with mock.patch.object(workers, "ProcessPoolExecutor") as pool, workers.start_workers(staging.path, {}, 128):
            assert pool.call_args.args[0] == 61
