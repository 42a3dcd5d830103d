import os
import pickle

import numpy as np
import pytest
import torch

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.infer.search import build_index, open_index


def make_clusters(n, spread=0.4, seed=0):
    rng = np.random.default_rng(seed)
    centers = np.random.default_rng(9).normal(size=(60, 24))
    return (centers[rng.integers(60, size=n)] + spread * rng.normal(size=(n, 24))).astype(np.float32)


def compute_scores(queries, vectors, metric):
    queries, vectors = queries.astype(float), vectors.astype(float)
    if metric == "cosine":
        queries, vectors = (array / np.linalg.norm(array, axis=1, keepdims=True) for array in (queries, vectors))
    products = queries @ vectors.T
    return (queries**2).sum(1)[:, None] + (vectors**2).sum(1) - 2 * products if metric == "l2" else products


def measure_recall(index, queries, vectors, metric="cosine", **options):
    scores, rows = index.search(queries, 10, **options)
    truth = compute_scores(queries, vectors, metric)
    np.testing.assert_allclose(scores, np.take_along_axis(truth, rows, 1), atol=1e-3)
    best = np.argsort(truth if metric == "l2" else -truth)[:, :10]
    return np.mean([np.isin(actual, expected) for actual, expected in zip(rows, best, strict=True)])


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_small_sets_are_exact_and_left_unchanged(tmp_path, metric):
    vectors, queries = make_clusters(500), make_clusters(30, seed=1)
    assert measure_recall(build_index(vectors, tmp_path, metric=metric), queries, vectors, metric) == 1
    assert np.array_equal(vectors, make_clusters(500)) and np.array_equal(queries, make_clusters(30, seed=1))


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
@pytest.mark.parametrize("spread", [0.4, 10])
def test_lists_reach_their_recall_on_clusters_and_on_noise(tmp_path, metric, spread):
    vectors, queries = make_clusters(8000, spread), make_clusters(100, spread, seed=1)
    index = build_index(vectors, tmp_path, metric=metric, exact=False)
    assert measure_recall(index, queries, vectors, metric) > 0.93 and index.faiss.nprobe < index.faiss.nlist
    assert measure_recall(index, queries, vectors, metric, n_probe=10**6) == 1


def test_a_large_float16_file_is_indexed_on_disk_quietly_and_can_be_moved(tmp_path, capfd):
    np.save(tmp_path / "v.npy", vectors := make_clusters(200_000).astype(np.float16))
    assert not build_index(tmp_path / "v.npy", tmp_path / "index").is_exact
    index = pickle.loads(pickle.dumps(open_index((tmp_path / "index").rename(tmp_path / "moved"))))
    assert len(index) == 200_000 and measure_recall(index, make_clusters(20, seed=1), vectors) > 0.9
    assert index.search(torch.tensor(vectors[-1]), 1)[1].tolist() == [[199_999]]
    assert sum(file.stat().st_size for file in index.path.iterdir()) < 1.1 * 2 * vectors.nbytes
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("n", [1, 3, 900])
def test_every_row_returned_is_a_real_one(tmp_path, exact, n):
    index = build_index(make_clusters(n), tmp_path, exact=exact)
    assert np.sort(index.search(make_clusters(2), 1000, n_probe=1)[1]).tolist() == [list(range(n))] * 2
    assert index.search(make_clusters(0), 1)[1].shape == (0, 1)


def test_a_rebuild_replaces_an_index_only_once_it_is_complete(tmp_path):
    old = build_index(vectors := make_clusters(900), tmp_path, exact=False)
    names = sorted(os.listdir(tmp_path))
    with pytest.raises(CorpusError, match="Vector 900 holds a NaN"):
        build_index(np.r_[vectors, np.full((1, 24), np.nan)], tmp_path, exact=False)
    assert sorted(os.listdir(tmp_path)) == names and len(open_index(tmp_path)) == 900
    assert len(build_index(vectors[:5], tmp_path)) == 5 and not list(tmp_path.glob("*.ivfdata"))
    assert old.search(vectors[800], 1)[1].item() == 800


@pytest.mark.parametrize("name", ["notes.txt", "index.json"])
def test_foreign_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_bytes(b"{}")
    for dest in (tmp_path, tmp_path / name):
        with pytest.raises(CorpusError, match="left as it is"):
            build_index(make_clusters(9), dest)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_bytes() == b"{}"


def test_options_for_lists_are_refused_by_an_exact_index(tmp_path):
    with pytest.raises(ValueError, match="recall"):
        build_index(make_clusters(9), tmp_path, exact=True, recall=0.5)


@pytest.mark.skipif(os.name == "nt", reason="a directory can't be synced")
def test_an_index_and_its_directory_reach_the_disk(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    build_index(make_clusters(900), tmp_path, exact=False)
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.iterdir()]} == synced


def test_bad_input(tmp_path):
    for vectors in ([], [1.0, 2.0], [["text"]]):
        with pytest.raises(CorpusError, match="Vectors must"):
            build_index(vectors, tmp_path)
    with pytest.raises(CorpusError, match="holds no index"):
        open_index(tmp_path)
    index = build_index(make_clusters(900), tmp_path, exact=False)
    for queries, k, message in [([1, 2], 1, r"\(n, 24\)"), ([np.inf] * 24, 1, "Query 0"), ([1] * 24, 0, "k and")]:
        with pytest.raises(ValueError, match=message):
            index.search(queries, k)
    del index
    os.truncate(lists := next(tmp_path.glob("*.ivfdata")), 1000)
    with pytest.raises(CorpusError, match=f"{lists.name} is missing or damaged"):
        open_index(tmp_path)
