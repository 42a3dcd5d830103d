"""Container limits, on a directory that mocks the cgroup file system, and macOS's way to sync a file."""

import errno
import os
from unittest import mock

import psutil
import pytest

from fastai_compactlm.core import executors, files
from fastai_compactlm.core.executors import get_core_count

HOST_MEMORY = psutil.virtual_memory().total
VERSION_1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n"
CFS_PERIOD = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    "membership, contents, core_count, memory_limit",
    [
        (None, {}, 64, HOST_MEMORY),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, HOST_MEMORY),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 2**20}, 3, 2**20),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "800000 100000", "a/memory.max": 2**21}, 1, 2**21),
        (VERSION_1, CFS_PERIOD | {"cpu/cpu.cfs_quota_us": 400000, "memory/memory.limit_in_bytes": 2**22}, 4, 2**22),
        (VERSION_1, CFS_PERIOD | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**62}, 64, HOST_MEMORY),
    ],
)
def test_cgroup_limits_apply(tmp_path, monkeypatch, membership, contents, core_count, memory_limit):
    for name, value in (contents | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(executors, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(executors, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert (get_core_count(), executors.get_memory_limit()) == (core_count, memory_limit)


@pytest.mark.parametrize("error", [None, OSError(errno.ENOTSUP, "Not supported")])
def test_macos_flushes_the_drive_cache(tmp_path, error):
    (path := tmp_path / "file").touch()
    with (
        mock.patch.object(files, "sys", platform="darwin"),
        mock.patch("fcntl.F_FULLFSYNC", 51, create=True),
        mock.patch("fcntl.fcntl", side_effect=error) as fcntl,
        mock.patch("os.fsync") as fsync,
    ):
        files.sync_path(path)
    assert fcntl.call_args.args[1] == 51 and fsync.called == bool(error)
