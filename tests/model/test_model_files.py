"""A directory holds the earlier model or the new one, wherever a save fails or is killed."""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.model.model_files import STAGING_DIRECTORY, replace_model_files

OTHER = dict.fromkeys(["README.md", "vocab.json", "model_best.safetensors", "checkpoint-1/config.json"], "other")
OLD = dict.fromkeys(["config.json", "model.safetensors", "chat_template.jinja", "adapter/adapter_config.json"], "old")
NEW = dict.fromkeys(["config.json", "model-00001-of-00001.safetensors", "compactlm_tokens/manifest.json"], "new")


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def read_files(directory):
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in paths.items() if not name.startswith(STAGING_DIRECTORY)}


def save_files(directory, contents):
    with replace_model_files(directory) as staging:
        write_files(staging, contents)


def assert_clean(directory):
    assert not [path for path in directory.rglob("*") if path.is_symlink() or path.name.startswith(".")]


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def has_links(request, monkeypatch):
    def reject_link(*args, **kwargs):
        raise PermissionError("this file system has no links")

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if not request.param:
        monkeypatch.setattr(os, "symlink", reject_link)
    return request.param


def test_a_kill_after_any_system_call_leaves_one_whole_model(tmp_path, monkeypatch, has_links):
    write_files(dest := tmp_path / "model", OTHER | OLD)
    snapshots = []

    def snapshot_after(function):
        def call(*args, **kwargs):
            function(*args, **kwargs)
            snapshots.append(shutil.copytree(dest, tmp_path / str(len(snapshots)), symlinks=True))

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir", "link"):
            patch.setattr(os, name, snapshot_after(getattr(os, name)))
        save_files(dest, NEW)
    assert read_files(dest) == OTHER | NEW and not (dest / "adapter").exists()
    assert read_files(snapshots[0]) == OTHER | OLD and len(snapshots) > 12
    for snapshot in snapshots:
        actual = read_files(snapshot)
        assert actual in (OTHER | OLD, OTHER | NEW) or (not has_links and "config.json" not in actual)
        with pytest.raises(KeyboardInterrupt), replace_model_files(snapshot):
            raise KeyboardInterrupt
        assert read_files(snapshot) in (OTHER | OLD, OTHER | NEW)
        assert_clean(snapshot)


def test_an_error_in_any_rename_leaves_one_whole_model(tmp_path, monkeypatch, has_links):
    original, results = os.replace, []
    for failing_call in count():
        write_files(dest := tmp_path / str(failing_call), OTHER | OLD)

        def replace(*args, calls=count(-failing_call)):  # noqa: B008
            if next(calls) == 0:
                raise OSError("No space left on device")
            original(*args)

        monkeypatch.setattr(os, "replace", replace)
        try:
            save_files(dest, NEW)
            break
        except OSError:
            results.append([OTHER | OLD, OTHER | NEW].index(read_files(dest)))
            assert_clean(dest)
    assert results == sorted(results) and set(results) == {0, 1}


def test_linked_files_are_replaced_and_their_targets_stay(tmp_path, monkeypatch):
    write_files(tmp_path, {"blobs/weights": "old", "real/notes.txt": "other"})
    (tmp_path / "real/model.safetensors").symlink_to("../blobs/weights")
    (tmp_path / "alias").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    save_files(tmp_path / "alias", {"model.safetensors": "new"})
    assert read_files(Path()) == {"notes.txt": "other", "model.safetensors": "new"}
    assert (tmp_path / "blobs/weights").read_text() == "old"


def test_another_programs_configuration_is_rejected(tmp_path):
    write_files(tmp_path, files := {"config.json": '{"port": 80}'})
    with pytest.raises(CorpusError, match="not a model's configuration"):
        save_files(tmp_path, NEW)
    assert read_files(tmp_path) == files
