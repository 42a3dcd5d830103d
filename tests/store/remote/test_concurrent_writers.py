"""Writers that overlap at one URL, and writers that are killed, at each request of an upload."""

import itertools
import os
import threading
import time

import fsspec
import pytest
from stores import VOCAB

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.remote.object_store import ObjectStore
from fastai_compactlm.store.remote.transfer import LEASE_SECONDS
from fastai_compactlm.store.write import write_corpus


class Killed(BaseException):
    pass


class Store:
    """A corpus URL. `before_request(verb, name)` runs before each request that is not made from within it."""

    def __init__(self, fs, protocol, options):
        self.fs, self.protocol, self.options, self.before_request = fs, protocol, options, None
        self.prefix_numbers, self.mutex = itertools.count(), threading.Lock()

    def reset_prefix(self, corpus=None):
        self.before_request, self.url = None, f"{self.protocol}://corpora/{next(self.prefix_numbers)}"
        if corpus:
            self.upload_corpus(corpus)

    def upload_corpus(self, corpus, **options):
        """Return whether the upload succeeded. It may fail only because of another writer."""
        try:
            write_corpus(corpus, self.url, storage_options=self.options, **options or {"overwrite": True})
        except CorpusError as error:
            assert "Another writer" in str(error)
            return False
        return True

    def schedule_action(self, is_due, action):
        """Run `action` once, before the first request for which `is_due(verb, name)`."""

        def before_request(verb, name):
            with self.mutex:
                if self.before_request is None or not is_due(verb, name):
                    return
                self.before_request = None
            action()

        self.before_request = before_request

    def kill_writer(self):
        def raise_killed(verb, name):
            raise Killed

        self.before_request = raise_killed
        raise Killed

    def read_verified(self):
        self.before_request = None
        (corpus := Corpus(self.url, storage_options=self.options)).verify()
        return [text.ids.tolist() for text in corpus]

    def list_names(self):
        return sorted(path.rpartition("/")[2] for path in self.fs.find(self.url))


@pytest.fixture(params=["memory", "s3"])
def store(request, monkeypatch):
    if request.param == "s3":
        store = Store(request.getfixturevalue("s3"), "s3", request.getfixturevalue("moto"))
    else:
        store = Store(fsspec.filesystem("memory"), "memory", None)
        request.addfinalizer(lambda: store.fs.rm("/corpora", recursive=True))

    def intercept(object_store, name, call, verb="read", *args):
        if before_request := store.before_request:
            before_request(verb, name)
        return send_request(object_store, name, call, verb, *args)

    send_request = ObjectStore.send_request
    monkeypatch.setattr(ObjectStore, "send_request", intercept)
    return store


only_in_memory = pytest.mark.parametrize("store", ["memory"], indirect=True)
only_on_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)


@pytest.fixture
def corpora(tmp_path):
    """Three corpora of one document, by its length."""
    return {length: write_corpus([[length] * length], tmp_path / str(length), VOCAB) for length in (1, 2, 3)}


def match_request_index(index):
    counter = itertools.count()
    return lambda verb, name: next(counter) == index


def is_manifest_write(verb, name):
    return (verb, name) == ("write", "manifest.json")


def is_deletion(verb, name):
    return verb == "delete"


@only_in_memory
@pytest.mark.parametrize("base, second", [(None, 3), (1, 3), (1, 1)], ids=["empty", "replace", "restore"])
def test_a_second_writer_at_any_request_leaves_the_corpus_of_a_successful_writer(store, corpora, base, second):
    outcomes = set()
    for index in itertools.count(1):
        store.reset_prefix(corpora.get(base))
        results, had_committed = {}, []

        def upload_second(results=results, had_committed=had_committed):
            had_committed.append("manifest.json" in store.list_names() and store.read_verified() == [[2, 2]])
            results[second] = store.upload_corpus(corpora[second])

        store.schedule_action(match_request_index(index), upload_second)
        results[2] = store.upload_corpus(corpora[2])
        if second not in results:
            break
        winners = [length for length, succeeded in results.items() if succeeded]
        if len(winners) == 2:  # in sequence: the second began after the commit, or found its corpus there before it
            assert had_committed[0] or second == base
            winners = [second if had_committed[0] else 2]
        assert store.read_verified() == [[winners[0]] * winners[0]]
        outcomes.add((results[2], results[second]))
    assert outcomes >= ({(True, False)} if second == base else {(False, True), (True, True)})


@only_on_s3
@pytest.mark.parametrize("base, append", [(None, False), (1, False), (1, True)])
def test_the_manifest_write_is_conditional(store, corpora, base, append):
    store.reset_prefix(corpora.get(base))
    options, results = {"append": append, "overwrite": not append}, []
    other_client = Store(store.fs, "s3", store.options | {"anon": False})  # with a work directory of its own
    other_client.url = store.url
    store.schedule_action(is_manifest_write, lambda: results.append(other_client.upload_corpus(corpora[3], **options)))
    assert not store.upload_corpus(corpora[2], **options) and results == [True]
    assert store.read_verified() == [[1]] * append + [[3, 3, 3]]
    assert store.upload_corpus(corpora[2], **options)
    assert store.read_verified() == [[1], [3, 3, 3]] * append + [[2, 2]]


@only_on_s3
def test_files_that_await_deletion_are_not_reused(store, corpora):
    store.reset_prefix(corpora[1])
    results = []
    store.schedule_action(is_deletion, lambda: results.append(store.upload_corpus(corpora[1])))
    assert store.upload_corpus(corpora[2]) and results == [False] and store.read_verified() == [[2, 2]]


@only_in_memory
def test_the_same_call_resumes_after_a_kill_at_any_request(store, corpora):
    for index in itertools.count():
        store.reset_prefix(corpora[1])
        store.schedule_action(match_request_index(index), store.kill_writer)
        try:
            store.upload_corpus(corpora[2])
            break
        except Killed:
            assert store.read_verified() in ([[1]], [[2, 2]])
        assert store.upload_corpus(corpora[2]) and store.list_names() == sorted(os.listdir(corpora[2].path))
    assert index > 12


def test_a_killed_writer_blocks_another_only_without_conditional_replacement(store, corpora, monkeypatch):
    store.reset_prefix(corpora[1])
    store.schedule_action(is_manifest_write, store.kill_writer)
    with pytest.raises(Killed):
        store.upload_corpus(corpora[2])
    assert store.read_verified() == [[1]]
    if store.protocol == "memory":
        assert not store.upload_corpus(corpora[3])
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + LEASE_SECONDS)
    assert store.upload_corpus(corpora[3]) and store.list_names() == sorted(os.listdir(corpora[3].path))


@only_on_s3
def test_a_commit_whose_response_is_lost_succeeds(store, corpora, monkeypatch):
    written = []

    async def lose_first_response(fs, path, *args, **options):
        await pipe_file(fs, path, *args, **options)
        written.append(path)
        raise ConnectionResetError

    store.reset_prefix(corpora[1])
    pipe_file = type(store.fs)._pipe_file
    monkeypatch.setattr(type(store.fs), "_pipe_file", lose_first_response)
    store.options = store.options | {"skip_instance_cache": True}
    assert store.upload_corpus(corpora[2]) and store.read_verified() == [[2, 2]]
    assert len(written) == 2 and store.list_names() == sorted(os.listdir(corpora[2].path))
