"""Builds in real processes that are killed, interrupted, out of disk space, concurrent, or on a Dask cluster."""

import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
from distributed import Client, LocalCluster
from faults import is_corruption_detected, read_files, write_source

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.staging import StagingDirectory

OPTIONS = {"keep_cols": ["id"], "shard_size": 300_000}
PROGRAM = f"""
import resource, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
from fastai_compactlm.store.staging import StagingDirectory
from fastai_compactlm.ingest.build import build_corpus
if sys.argv[4] == "True":
    StagingDirectory.publish = lambda *_: time.sleep(60)  # so that even a late signal finds the build unfinished
if limit := int(sys.argv[3]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
print(build_corpus(sys.argv[1], sys.argv[2], n_workers=2, **{OPTIONS}).fingerprint)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source") / "docs.jsonl", 40_000)


@pytest.fixture(scope="module")
def expected(source, tmp_path_factory):
    return read_files(build_corpus(source, tmp_path_factory.mktemp("expected"), **OPTIONS).path)


def start_build(source, dest, size_limit=0, blocks_publish=False):
    command = [sys.executable, "-c", PROGRAM, source, dest, str(size_limit), str(blocks_publish)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)


def wait_for_file(dest, pattern, process):
    while not list(dest.glob(f".partial/{pattern}")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)


def assert_resumes(source, dest, expected):
    """Check that nothing opens, and that the same call finishes without recreating finished files."""
    with pytest.raises(CorpusError, match="no build has finished"):
        Corpus(dest)
    finished = {path.name for pattern in ("run-*", "shard-*") for path in dest.glob(f".partial/{pattern}")}
    with mock.patch.object(
        StagingDirectory, "create_file", autospec=True, side_effect=StagingDirectory.create_file
    ) as create:
        build_corpus(source, dest, n_workers=0, **OPTIONS)
    assert read_files(dest) == expected
    created = {call.args[1] for call in create.call_args_list}
    assert finished and "manifest.json" in created and not finished & created


@pytest.mark.parametrize(
    "fault, pattern", [("kill", "run-*"), ("kill", "shard-*"), ("ctrl-c", "run-*"), ("worker", "run-*")]
)
def test_an_interrupted_build_resumes(source, expected, tmp_path, fault, pattern):
    process = start_build(source, dest := tmp_path / "corpus", blocks_publish=True)
    wait_for_file(dest, pattern, process)
    process.send_signal(signal.SIGSTOP)
    workers = [
        child for child in psutil.Process(process.pid).children() if "resource_tracker" not in str(child.cmdline())
    ]
    if fault == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        (workers[0] if fault == "worker" else process).kill()
    process.send_signal(signal.SIGCONT)
    _, errors = process.communicate(timeout=60)  # returns once the workers too have closed the pipes
    assert (
        process.returncode
        and {"kill": b"", "ctrl-c": b"KeyboardInterrupt", "worker": b"A worker died"}[fault] in errors
    )
    assert_resumes(source, dest, expected)


def test_a_build_resumes_after_a_full_disk(source, expected, tmp_path):
    process = start_build(source, dest := tmp_path / "corpus", size_limit=1_000_000)
    assert b"File too large" in process.communicate()[1]
    assert_resumes(source, dest, expected)


def test_concurrent_builds_give_one_corpus(source, expected, tmp_path):
    processes = [start_build(source, tmp_path / "corpus") for _ in range(2)]
    printed = {process.communicate()[0].decode().strip() for process in processes}
    assert printed == {Corpus(tmp_path / "corpus").fingerprint} and read_files(tmp_path / "corpus") == expected


def test_a_dask_cluster_that_loses_a_worker(source, expected, tmp_path):
    dest, lost = tmp_path / "corpus", tmp_path / "lost"

    def kill_after_first_spill():
        def wait_and_kill():
            while not list(dest.glob(".partial/run-*")):
                time.sleep(0.001)
            lost.write_bytes(b"" if (dest / "manifest.json").exists() else b"midway")
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=wait_and_kill, daemon=True).start()

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.run(kill_after_first_spill, workers=list(client.nthreads())[:1])
        build_corpus(source, dest, executor=client, **OPTIONS)
    assert lost.read_bytes() == b"midway" and read_files(dest) == expected


@pytest.mark.parametrize("compress", [False, True])
def test_corruption_is_reported_without_a_crash(tmp_path, compress):
    source = write_source(tmp_path / "docs.jsonl", 400)
    corpus = build_corpus(source, tmp_path / "corpus", keep_cols=["id"], shard_size=30_000, compress=compress)
    assert [seed for seed in range(40) if not is_corruption_detected(corpus.path, tmp_path, seed)] == []


def test_a_build_killed_after_publishing_is_cleaned_up(source, expected, tmp_path):
    build_corpus(["an older corpus"], tmp_path)
    with mock.patch.object(StagingDirectory, "clean_up"):
        build_corpus(source, tmp_path, **OPTIONS)
    assert (tmp_path / ".partial").exists() and len(list(tmp_path.glob("vocab-*"))) == 2
    build_corpus(source, tmp_path, **OPTIONS)
    assert read_files(tmp_path) == expected
