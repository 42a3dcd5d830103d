"""The same answers from every kind of corpus and of worker."""

import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.curate import scanner
from fastai_compactlm.curate.dedup import dedup_corpus, find_duplicates
from fastai_compactlm.curate.overlap import find_overlap
from fastai_compactlm.curate.phrase import find_phrase
from fastai_compactlm.load.mix import mix_corpora
from fastai_compactlm.store import storage
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.write import write_corpus

VOCAB = Vocab(["xxeos", *(f"w{number}" for number in range(1, 5000))])


@pytest.fixture(scope="module")
def texts():
    "Prompts with answers, closed texts and open ones, each kind with exact and near copies."
    rng = np.random.default_rng(0)
    distinct, texts = rng.integers(1, 500, (150, 100)).tolist(), []
    for number, cut in zip(rng.integers(0, 150, 400), rng.integers(0, 2, 400), strict=True):
        ids = distinct[number][: 100 - cut]
        kinds = Text(ids, VOCAB, np.arange(len(ids)) > 9), Text([*ids, 0], VOCAB, closed=True), Text(ids, VOCAB)
        texts.append(kinds[rng.integers(3)])
    return texts


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(scanner, "BATCH_TOKENS", 8000)
    monkeypatch.setattr(storage, "SMALL_CORPUS_BYTES", 0)


def run_all_scans(corpus, **options):
    duplicates = [find_duplicates(corpus, near, **options) for near in (None, 0.8)]
    arrays = [array for actual in duplicates for array in (actual.docs, actual.originals, actual.similarity)]
    arrays += [find_overlap(corpus, corpus[:9], **options), *find_phrase(corpus, "w7", **options)]
    assert all(array.any() for array in arrays)
    return [array.tolist() for array in arrays]


def write_variants(texts, directory):
    in_memory = write_corpus(texts, None)
    local = write_corpus(in_memory, directory / "corpus", compress=True, shard_size=20_000)
    return in_memory, local, Corpus(f"file://{local.path}", cache_dir=directory / "cache")


def test_compressed_remote_shuffled_and_mixed_corpora(texts, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    in_memory, local, remote = write_variants(texts, tmp_path)
    assert run_all_scans(local, n_workers=3) == run_all_scans(remote) == run_all_scans(in_memory, n_workers=0)
    mix = mix_corpora([remote[:300], local[300:]], [1, 1])
    assert run_all_scans(mix) == run_all_scans(write_corpus(list(mix), None))
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_other_workers(texts, tmp_path, kind):
    corpora = write_variants(texts, tmp_path)
    if kind == "dask":
        executor = Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    else:
        executor = ProcessPoolExecutor(1)
    with executor:
        assert [run_all_scans(corpus, executor=executor) for corpus in corpora] == [run_all_scans(corpora[0])] * 3


def test_a_task_holds_no_tokens_that_its_worker_can_read_and_only_its_own_of_the_rest(tmp_path):
    class SizeRecordingExecutor(ThreadPoolExecutor):
        def submit(self, function, task):
            sizes.append(len(pickle.dumps(task)))
            return super().submit(function, task)

    for dest, max_bytes in (tmp_path, 2_000), (None, 30_000):
        sizes, corpus = [], write_corpus(np.arange(100_000).reshape(-1, 1000) % 4999, dest, VOCAB)
        with SizeRecordingExecutor(1) as executor:
            dedup_corpus(corpus, executor=executor, n_workers=20)
        assert len(sizes) > 10 and max(sizes) < max_bytes
    with pytest.raises(CorpusError, match="pass only one"):
        dedup_corpus(corpus, executor=executor, n_workers=0)


def test_the_result_is_a_view_and_is_written_whole(texts, tmp_path):
    corpus = write_corpus(texts, tmp_path / "corpus")
    kept = dedup_corpus(corpus, 0.8)
    copy = write_corpus(kept, tmp_path / "copy")
    assert np.shares_memory(kept[0].ids, corpus[0].ids) and list(copy) == list(kept)
    assert copy.is_closed.tolist() == kept.is_closed.tolist() and not len(find_duplicates(copy, 0.8))
