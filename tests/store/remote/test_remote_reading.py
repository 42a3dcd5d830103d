"""A corpus at a URL reads as a local one does, and its errors name the object and the cause."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path

import botocore.session
import numpy as np
import pytest
from botocore.config import Config
from stores import SECRET, VOCAB, describe_texts, make_documents, make_s3_options

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.load.gather import gather_padded
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.remote.cache import DiskCache
from fastai_compactlm.store.write import write_corpus

FROZEN = Path(__file__).parents[2] / "frozen"


@pytest.fixture
def local(tmp_path):
    return write_corpus(make_documents(400), tmp_path / "corpus")


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("limit", [None, "20kB"])
def test_every_access_method_matches_the_local_corpus(tmp_path, compress, limit):
    docs = write_corpus(make_documents(600, spans=True), None)[np.random.default_rng(0).permutation(600)]
    local = write_corpus(docs, tmp_path / "corpus", compress=compress, shard_size=40_000)
    remote = Corpus(f"file://{local.path}", cache_limit=limit)
    scattered = np.random.default_rng(1).integers(0, 600, 80)
    for key in (slice(None), slice(500, 20, -7), scattered, slice(0)):
        actual, expected = pickle.loads(pickle.dumps(remote[key])), local[key]
        assert (
            describe_texts(actual)
            == describe_texts(expected)
            == describe_texts(actual[number] for number in range(len(actual)))
        )
        for name in ("lens", "is_closed", "is_masked", "identities", "n_learned"):
            assert np.array_equal(getattr(actual, name), getattr(expected, name))
    assert remote.n_learned.tolist() == [len(t) if t.learned is None else t.learned.sum() for t in local]
    assert (remote.fingerprint, remote.summary()) == (local.fingerprint, local.summary())
    assert np.array_equal(gather_padded(remote, scattered)[0], gather_padded(local, scattered)[0])
    remote.verify()


@pytest.mark.parametrize("name", ["v1-raw", "v1-ranked", "v1-pairs", "v2"])
def test_corpora_without_pages_open_whole(tmp_path, web, name):
    local = Corpus(shutil.copytree(FROZEN / name, tmp_path / name))
    for remote in (
        Corpus(f"{web.url}/{name}"),
        write_corpus(local, f"file://{tmp_path}/up", compress="ranked" in name or name == "v2"),
    ):
        assert describe_texts(remote) == describe_texts(local) and remote.fingerprint == local.fingerprint
        assert all(np.array_equal(remote.column(column), local.column(column)) for column in local.columns)
        assert np.array_equal(remote.skipped, local.skipped) and np.array_equal(remote.is_masked, local.is_masked)
    assert all("pages" in entry["files"] for entry in remote.manifest["shards"])
    damaged = next(path for path in local.path.iterdir() if path.name.startswith(("tokens", "heads")))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xfe")
    with pytest.raises(CorpusError, match=f"{damaged.name}.* checksum is wrong"):
        list(Corpus(f"{web.url}/{name}", tmp_path / "other"))


def test_a_summary_reads_no_tokens_and_a_document_reads_one_block(tmp_path, web):
    local = write_corpus([np.full(1000, 7)] * 3000, tmp_path / "corpus", VOCAB)
    remote = Corpus(f"{web.url}/corpus")
    assert remote.summary() == local.summary() and not any(name.startswith("tokens") for name in web.requests)
    assert remote[1500] == local[1500] and sum(web.sent) < local.nbytes / 8


@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "stall", "short", "flip"])
@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_faults_are_retried_and_then_name_the_object(tmp_path, local, web, monkeypatch, protocol, fault):
    monkeypatch.setattr("fastai_compactlm.store.remote.object_store.HTTP_TIMEOUT_SECONDS", 0.3)
    options = make_s3_options(web.url) | {"config_kwargs": {"read_timeout": 0.3}} if protocol == "s3" else None
    url, request_counts = f"{web.url}/corpus" if protocol == "http" else "s3://corpus", Counter()

    def fail_first_request(name):
        request_counts[name] += 1
        return fault if request_counts[name] == 1 and (fault != "stall" or name.startswith("tokens")) else None

    web.fault = fail_first_request
    assert describe_texts(Corpus(url, storage_options=options)) == describe_texts(local)
    web.fault, name = lambda name: fault if name.startswith("tokens") else None, next(local.path.glob("tokens*")).name
    web.requests.clear()
    with pytest.raises(CorpusError, match=rf"Can't read {url}/{name}: .* \(3 tries\)") as error:
        Corpus(url, tmp_path / "other", storage_options=options)[1]
    assert "Signature" not in "".join(traceback.format_exception(error.value))
    assert web.requests.count(name) == 3


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_denial_is_not_retried_and_shows_no_secret(local, web, protocol):
    web.query = "sig=right"
    url = f"{web.url}/corpus?sig={SECRET}".replace("//", f"//me:{SECRET}@") if protocol == "http" else "s3://corpus"
    with pytest.raises(CorpusError, match="manifest.json: HTTP 403, access denied") as error:
        Corpus(url, storage_options=make_s3_options(web.url) if protocol == "s3" else None)
    assert web.requests == ["manifest.json"] and SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("region", ["us-east-1", "eu-central-1"])
def test_s3_ranges_use_the_url_that_botocore_would_presign(local, web, monkeypatch, region):
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2027, 1, 1))
    options = make_s3_options(web.url) | {"client_kwargs": {"region_name": region}}
    assert describe_texts(Corpus("s3://corpus", cache_limit="20kB", storage_options=options)) == describe_texts(local)
    keys, config = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}, Config(signature_version="s3v4")
    client = botocore.session.Session().create_client("s3", region, endpoint_url=web.url, config=config, **keys)
    name = next(local.path.glob("tokens*")).name
    url = client.generate_presigned_url("get_object", {"Bucket": "corpus", "Key": name}, 600)
    assert web.presigned_urls.count(url.removeprefix(web.url)) == web.requests.count(name) > 10


def test_rejected_presigned_urls_fall_back_until_renewal(local, web, monkeypatch):
    web.accepts_presigned = False
    remote = Corpus("s3://corpus", cache_limit="20kB", storage_options=make_s3_options(web.url))
    assert describe_texts(remote[:200]) == describe_texts(local[:200]) and len(web.presigned_urls) == 1
    web.accepts_presigned, now = True, time.monotonic
    monkeypatch.setattr("time.monotonic", lambda: now() + 61)
    assert describe_texts(remote[200:]) == describe_texts(local[200:]) and len(web.presigned_urls) > 5


def test_a_signature_goes_with_every_request_and_into_no_pickle(local, web):
    web.query = f"sig={SECRET}%2F"
    remote = Corpus(f"{web.url}/corpus/?{web.query}")
    assert SECRET.encode() not in (data := pickle.dumps(remote[3:])) and remote.url == f"{web.url}/corpus"
    assert describe_texts(pickle.loads(data)) == describe_texts(local[3:])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(list, remote[:3]).result() == list(local[:3])


def test_a_pickle_with_the_class_names_of_release_0_2_0_loads(local, web):
    data = pickle.dumps(Corpus(f"{web.url}/corpus")[3:], protocol=0)
    for current, released in {
        b"remote.directory\nRemoteDirectory": b"remote.folder\nRemoteFolder",
        b"remote.object_store\nrestore_location": b"remote.bucket\n_find_address",
        b"remote.cache\nDiskCache": b"remote.cache\nCache",
    }.items():
        assert current in data
        data = data.replace(current, released)
    assert describe_texts(pickle.loads(data)) == describe_texts(local[3:])


def test_a_replaced_corpus_is_an_error_and_never_a_mixture(local, web):
    remote = Corpus(f"{web.url}/corpus", cache_limit="20kB")
    first, data = remote[1], pickle.dumps(remote)
    write_corpus(make_documents(400, seed=1), local.path, overwrite=True)
    assert remote[1] == first
    for read in (lambda: remote[399], remote.verify, lambda: pickle.loads(data)):
        with pytest.raises(CorpusError, match="has changed since it was opened"):
            read()
    assert Corpus(f"{web.url}/corpus")[1] != first


def test_verify_bypasses_the_cache(local, web):
    remote, path = Corpus(f"{web.url}/corpus"), next(local.path.glob("tokens*"))
    list(remote)
    path.write_bytes(path.read_bytes()[:-1] + b"\xfe")
    with pytest.raises(CorpusError, match=f"{path.name}.* damaged"):
        remote.verify()
    path.unlink()
    with pytest.raises(CorpusError, match=f"{path.name} is missing"):
        remote.verify()


def test_a_server_without_ranges_serves_a_small_corpus(local, web, monkeypatch):
    web.fault = lambda name: "whole"
    assert describe_texts(Corpus(f"{web.url}/corpus")) == describe_texts(local)
    monkeypatch.setattr("fastai_compactlm.store.remote.object_store.CHUNK_BYTES", 100_000)
    with pytest.raises(CorpusError, match="ignores ranged requests"):
        Corpus(f"{web.url}/corpus", cache_limit="20kB")[1]


def test_invalid_arguments_raise_clear_errors(tmp_path, local, web, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "manifest.json").write_text(json.dumps({"name": "a web app"}))
    url = f"{web.url}/corpus"
    invalid_calls = {
        "no upload has finished": lambda: Corpus(f"{web.url}/nothing"),
        "belongs to something else": lambda: Corpus(f"{web.url}/other"),
        "Protocol not known: nope": lambda: Corpus("nope://corpus"),
        "such as '50GB'": lambda: Corpus(url, cache_limit=-1),
        "Choose another cache_dir": lambda: Corpus(url, tmp_path / "other" / "manifest.json"),
        "cache_limit would have no effect": lambda: Corpus(local.path, cache_limit="1GB"),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(CorpusError, match=message):
            call()
    for protocol, module, extra in [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ImportError, match=rf"fastai_compactlm\[{extra}\]"):
            Corpus(f"{protocol}://corpora/corpus")


def test_damaged_entries_are_fetched_again_and_other_files_are_left_alone(tmp_path, local, web):
    cache = DiskCache(tmp_path / "mine").path
    others = [tmp_path / "mine" / f"{'a' * 32}.block", cache / "notes.block", cache / "tokens.npy"]
    for path in others:
        path.write_bytes(bytes(50_000))
    for damage in (lambda data: data[:-9], lambda data: b"", lambda data: data[::-1]):
        assert describe_texts(Corpus(f"{web.url}/corpus", tmp_path / "mine", "60kB")) == describe_texts(local)
        entries = set(cache.glob("*.block")) - set(others)
        assert 0 < sum(path.stat().st_size for path in entries) <= 60_000
        for path in entries:
            path.write_bytes(damage(path.read_bytes()))
    assert all(path.stat().st_size == 50_000 for path in others)


def read_cache_forever(directory, seed):
    cache, rng = DiskCache(directory, 100_000), np.random.default_rng(seed)
    while True:
        number = int(rng.integers(50))
        if set(cache.get_or_fetch(f"{number:032x}", lambda number=number: bytes([number]) * 9000).tolist()) != {number}:
            os._exit(1)


def test_a_shared_cache_survives_kills(tmp_path):
    for round_index in range(4):
        processes = [
            multiprocessing.Process(target=read_cache_forever, args=(tmp_path, 3 * round_index + n)) for n in range(3)
        ]
        for process in processes:
            process.start()
        time.sleep(0.2)
        for process in processes:
            process.kill()
            process.join()
        assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 3
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.block")) <= 100_000
    cache = DiskCache(tmp_path, 100_000)
    assert all(cache.get_or_fetch(f"{n:032x}", lambda n=n: bytes([n]) * 9000).tolist() == [n] * 9000 for n in range(50))
