"""Uploads, downloads and builds at a URL, against moto's S3, and what is trained from there."""

import json
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
from stores import SECRET, describe_texts, make_documents

from fastai_compactlm.all import (
    CheckpointCallback,
    CompactTextDataLoaders,
    Corpus,
    CorpusError,
    SmallGPT,
    build_corpus,
    causal_lm_learner,
    export_corpus,
    write_corpus,
)
from fastai_compactlm.store.remote.object_store import ObjectStore

URL = "s3://corpora/pets"


def list_names(s3):
    return sorted(path.rpartition("/")[2] for path in s3.find("corpora/pets"))


@pytest.fixture
def puts(monkeypatch):
    """The names that are uploaded. The upload numbered `puts.fails_at` fails."""

    class Puts(list):
        fails_at = None

    def put(store, name, *args, **options):
        log.append(name)
        if len(log) == log.fails_at:
            raise CorpusError("The network is down")
        put_object(store, name, *args, **options)

    log, put_object = Puts(), ObjectStore.put_object
    monkeypatch.setattr(ObjectStore, "put_object", put)
    return log


def test_an_upload_resumes_and_ends_with_the_manifest(tmp_path, s3, moto, puts):
    local = write_corpus(make_documents(500, spans=True), tmp_path / "corpus", shard_size=40_000)
    puts.fails_at = 4
    with pytest.raises(CorpusError, match="network is down"):
        write_corpus(local, URL, storage_options=moto)
    with pytest.raises(CorpusError, match="no upload has finished"):
        Corpus(URL, storage_options=moto)
    remote = write_corpus(local, URL, storage_options=moto)
    assert puts[-1] == "manifest.json" and len(puts) == len(set(puts)) + 1
    assert list_names(s3) == sorted(os.listdir(local.path)) and describe_texts(remote) == describe_texts(local)
    copy = write_corpus(remote, "s3://corpora/again", storage_options=moto)
    assert write_corpus(copy, tmp_path / "down").manifest == local.manifest


def test_a_download_resumes_within_a_file(tmp_path, web, monkeypatch):
    def replace_as_on_windows(source, dest):
        assert os.path.realpath(source) not in [file.path for file in psutil.Process().open_files()]
        replace(source, dest)

    replace = os.replace
    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    monkeypatch.setattr("fastai_compactlm.store.remote.object_store.CHUNK_BYTES", 20_000)
    local = write_corpus(make_documents(3000), tmp_path / "corpus")
    remote = Corpus(f"{web.url}/corpus")
    for is_corrupted in (False, True):
        dest = tmp_path / f"down-{is_corrupted}"
        web.fault = lambda name: 500 if sum(web.sent) > local.nbytes * 0.7 else None
        web.sent.clear()
        with pytest.raises(CorpusError, match="HTTP 500"):
            write_corpus(remote, dest)
        with pytest.raises(CorpusError, match="is not a corpus"):
            Corpus(dest)
        if is_corrupted:
            (part := next(dest.glob(".partial/tokens*"))).write_bytes(part.read_bytes()[::-1])
        web.fault = lambda name: None
        web.sent.clear()
        write_corpus(remote, dest).verify()
        assert is_corrupted or sum(web.sent) < local.nbytes * 0.6
        assert sorted(os.listdir(dest)) == sorted(os.listdir(local.path))


def test_views_appends_and_replacements(tmp_path, s3, moto, puts):
    local = write_corpus(make_documents(300, spans=True), None)
    write_corpus(local[:100], URL, storage_options=moto, compress=True)
    puts.fails_at = len(puts) + 2
    with pytest.raises(CorpusError, match="network is down"):
        write_corpus(local[100:], URL, storage_options=moto, append=True)
    assert len(Corpus(URL, storage_options=moto)) == 100
    remote = write_corpus(local[100:], URL, storage_options=moto, append=True)
    assert describe_texts(remote) == describe_texts(local) and remote.summary()["compressed"]
    for other in (local[:5], write_corpus(local[:5], tmp_path / "other")):
        with pytest.raises(CorpusError, match=f"^{URL} holds .*appended"):
            write_corpus(other, URL, storage_options=moto)
    assert describe_texts(write_corpus(remote, URL, storage_options=moto)) == describe_texts(
        local
    )  # decompressed where it is
    assert len(write_corpus(other, URL, storage_options=moto, overwrite=True)) == 5
    assert list_names(s3) == sorted(os.listdir(other.path))


def test_a_build_at_a_url_is_reused_and_resumed(tmp_path, s3, moto, puts):
    s3.pipe("corpora/notes.txt", b"one fish\ntwo fish\n")

    def build(source, **options):
        return [text.text for text in build_corpus(source, URL, storage_options=moto, n_workers=0, **options)]

    puts.fails_at = 2
    with pytest.raises(CorpusError, match="network is down"):
        build("s3://corpora/notes.txt", tok="bytes")
    for _ in range(2):
        count = len(puts)
        build("s3://corpora/notes.txt", tok="bytes")
        assert build(["red fish"], append=True) == ["one fish", "two fish", "red fish"]
    assert len(puts) == count and SECRET.encode() not in s3.cat("corpora/pets/manifest.json")
    assert not list((tmp_path / "cache").glob("*uploads/*"))


def test_foreign_objects_are_never_overwritten(tmp_path, s3, moto, web, monkeypatch):
    local = write_corpus(make_documents(20), tmp_path / "corpus")
    s3.pipe({"corpora/photos/cat.jpg": b"cat", "corpora/app/manifest.json": b"{}"})
    refusals = {"corpora/photos": "holds other files", "corpora/app": "something else", "gone/pets": "no such bucket"}
    for location, message in refusals.items():
        with pytest.raises(CorpusError, match=message):
            write_corpus(local, f"s3://{location}", storage_options=moto)
    with pytest.raises(CorpusError, match="HTTP is for reading"):
        write_corpus(local, f"{web.url}/pets")
    assert s3.find("corpora") == ["corpora/app/manifest.json", "corpora/photos/cat.jpg"]

    def write_concurrently():
        write_corpus(local[:3], "s3://corpora/pets/", storage_options=moto | {"anon": False})
        yield from local

    with pytest.raises(CorpusError, match="Another writer"):
        write_corpus((text for texts in (local[:1], write_concurrently()) for text in texts), URL, storage_options=moto)
    assert describe_texts(Corpus(URL, storage_options=moto)) == describe_texts(local[:3])

    path = next(local.path.glob("tokens*"))
    path.write_bytes(path.read_bytes()[:-1] + b"\xfe")
    with pytest.raises(CorpusError, match=f"{path.name} is damaged"):
        write_corpus(local, "s3://corpora/damaged", storage_options=moto)


def test_the_command_line(tmp_path, s3, moto):
    local, other = (write_corpus(make_documents(size), tmp_path / str(size)) for size in (200, 5))
    settings = {"AWS_ENDPOINT_URL": moto["endpoint_url"], "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": SECRET}
    commands = [["copy", local.path, URL], ["info", URL, "--json"], ["show", URL, "3"], ["verify", URL]]
    commands += [["copy", URL, tmp_path / "down"], ["copy", other.path, URL]]
    script = "import json, sys; from fastai_compactlm.cli.app import app\n"
    script += "for arguments in json.loads(sys.argv[1]): app(arguments, standalone_mode=False)"
    command = [sys.executable, "-c", script, json.dumps(commands, default=str)]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert all(
        message in result.stdout for message in ("Copied 200 documents", '"n_docs": 200', local[3][:9].text, "intact")
    )
    assert "holds another corpus" in result.stderr and Corpus(tmp_path / "down").manifest == local.manifest


def test_training_and_exporting_leave_no_secret_behind(tmp_path, s3, moto):
    local = write_corpus(make_documents(1200, longest=60), tmp_path / "corpus")
    write_corpus(local, URL, storage_options=moto)
    remote = Corpus(URL, cache_limit="70kB", storage_options=moto)
    dls = CompactTextDataLoaders.from_corpus(
        remote[:300], seed=0, bs=4, seq_len=64, packed=True, shuffle_window=True, path=tmp_path / "out"
    )
    learn = causal_lm_learner(dls, SmallGPT(len(remote.vocab), 64, width=16, n_layers=1))
    learn.fit(1, cbs=CheckpointCallback())
    learn.export()
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert dls.train.window and len(written) > 1 and not any(SECRET.encode() in data for data in written)
    for name, corpus in (("local", local), ("remote", remote)):
        export_corpus(corpus, tmp_path / f"{name}.bin", "nanogpt")
    assert np.array_equal(*(np.fromfile(tmp_path / f"{name}.bin", np.uint16) for name in ("local", "remote")))
