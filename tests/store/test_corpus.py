import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.load.mix import mix_corpora
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.corpus import Corpus, concat_corpora
from fastai_compactlm.store.write import write_corpus

FROZEN = Path(__file__).parents[1] / "frozen"


def make_vocab(size):
    return Vocab(["xxeos", *(f"w{number}" for number in range(1, size))])


VOCABS = {size: make_vocab(size) for size in (2, 256, 257, 65536, 70000)}


def make_zipf_docs(n_docs, n_vocab, seed=0, max_length=400):
    rng = np.random.default_rng(seed)
    return [((rng.zipf(1.1, size) - 1) % n_vocab).tolist() for size in rng.integers(0, max_length, n_docs)]


def to_lists(corpus):
    return [text.ids.tolist() for text in corpus]


@settings(max_examples=40)
@given(st.sampled_from(list(VOCABS)), st.integers(1, 30), st.booleans(), st.sampled_from([100, 2000, 2**28]), st.data())
def test_views_return_what_was_written(n_vocab, n_docs, compress, shard_size, data):
    docs = make_zipf_docs(n_docs, n_vocab, seed=n_docs)
    view = write_corpus(docs, None, VOCABS[n_vocab], compress=compress, shard_size=shard_size)
    for _ in range(3):
        assert to_lists(view) == [view[number].ids.tolist() for number in range(len(view))] == docs
        assert (view.lens.tolist(), view.n_tokens) == (list(map(len, docs)), sum(map(len, docs)))
        assert all(text.ids.dtype == view.dtype for text in view)
        assert to_lists(pickle.loads(pickle.dumps(view))) == docs
        indices = st.lists(st.integers(-len(docs), len(docs) - 1), max_size=40) if docs else st.just([])
        key = data.draw(st.slices(len(docs)) | indices)
        view, docs = view[key], docs[key] if isinstance(key, slice) else [docs[number] for number in key]


def test_every_width_of_the_ranked_code_reaches_the_loaders():
    docs = [*make_zipf_docs(200, 70000), list(range(70000))]
    raw, ranked = (write_corpus(docs, None, VOCABS[70000], compress=compress) for compress in (False, True))
    assert to_lists(ranked) == docs and ranked.fingerprint == raw.fingerprint
    assert ranked.manifest["shards"][0]["splits"][1] < 256
    for loader in (StreamLMDataLoader, PackedDataLoader):
        batches = [loader(corpus, bs=7, seq_len=333, shuffle=True, seed=1) for corpus in (raw, ranked)]
        for plain, packed in zip(*batches, strict=True):
            assert all(np.array_equal(one, other) for one, other in zip(plain, packed, strict=True))


def test_size_on_disk(tmp_path):
    docs = make_zipf_docs(2000, 60000)
    corpus = write_corpus(docs, tmp_path, VOCABS[65536])
    vocab_bytes = next(tmp_path.glob("vocab-*")).stat().st_size
    overhead = sum(path.stat().st_size for path in tmp_path.iterdir()) - 2 * corpus.n_tokens - 8 * 2000 - vocab_bytes
    assert 0 < overhead < 2000 + corpus.n_tokens // 50


def test_positions_past_two_to_the_32():
    doc = (np.arange(2**24 - 2) % 251 + 1).astype(np.uint8)
    corpus = write_corpus([doc], None, VOCABS[256])[[0] * 300]
    assert corpus.n_tokens > 2**32
    x, _ = StreamLMDataLoader(corpus, bs=64, seq_len=8, eos=True).one_batch()
    start = 63 * ((300 * (len(doc) + 1) - 1) // 64)
    assert start > 2**32 and x[63].tolist() == doc[start % (len(doc) + 1) :][:8].tolist()


@pytest.mark.parametrize(
    "docs, message",
    [
        ([], "no documents"),
        ([[1], [300]], "Document 1: Id 300"),
        ([[1], [], [-1]], "Document 2: Id -1"),
        ([[1], [2**70]], "Document 1"),
        ([[1.5]], "integers"),
        (["some text"], "integers"),
        ([1, 2, 3], "flat sequence"),
        ([Text([1], VOCABS[2])], "another vocab"),
    ],
)
def test_bad_ids_leave_nothing(tmp_path, docs, message):
    with pytest.raises(CorpusError, match=message):
        write_corpus(docs, tmp_path / "corpus", VOCABS[256])
    assert not list(tmp_path.iterdir())


def test_a_generator_may_reuse_its_buffer():
    def docs():
        buffer = np.zeros(2, np.uint8)
        for number in range(3):
            buffer[:] = number
            yield buffer

    assert to_lists(write_corpus(docs(), None, VOCABS[256])) == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("name, content", [("notes.txt", "mine"), ("manifest.json", '{"name": "an app"}')])
def test_a_foreign_dest_is_untouched(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    for dest in (tmp_path, tmp_path / name):
        with pytest.raises(CorpusError, match="left as it is"):
            write_corpus([[1]], dest, VOCABS[2])
    assert {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()} == {name: content}


def test_replacing_keeps_open_readers_and_the_users_files(tmp_path):
    old = write_corpus([[1, 2]], tmp_path, VOCABS[256])
    pickled = pickle.dumps(old)
    (tmp_path / "notes.txt").touch()
    write_corpus([[3]], tmp_path, VOCABS[256], overwrite=True)
    assert (to_lists(old), to_lists(Corpus(tmp_path))) == ([[1, 2]], [[3]])
    assert (tmp_path / "notes.txt").exists() and len(list(tmp_path.glob("tokens-*"))) == 1
    with pytest.raises(CorpusError, match="has changed"):
        pickle.loads(pickled)


def test_a_newer_format_is_refused_and_kept(tmp_path):
    write_corpus([[1]], tmp_path, VOCABS[2])
    manifest = tmp_path / "manifest.json"
    manifest.write_bytes(json.dumps(json.loads(manifest.read_bytes()) | {"version": 99}).encode())
    for call in (lambda: Corpus(tmp_path), lambda: write_corpus([[1]], tmp_path, VOCABS[2])):
        with pytest.raises(CorpusError, match="format version 99"):
            call()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")
def test_shards_hold_no_file_open(tmp_path):
    write_corpus([[1]] * 40, tmp_path, VOCABS[2], shard_size=1)
    before = len(os.listdir("/proc/self/fd"))
    corpus = Corpus(tmp_path)
    assert len(corpus.shards) == 40 and len(os.listdir("/proc/self/fd")) <= before


def test_a_read_only_corpus_is_never_written_to(tmp_path):
    write_corpus(make_zipf_docs(50, 256), tmp_path, VOCABS[256])
    before = {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.iterdir())}
    corpus = Corpus(tmp_path)
    corpus.verify()
    for seed, loader in enumerate((StreamLMDataLoader, PackedDataLoader)):
        assert list(loader(corpus, bs=2, seq_len=30 + seed, shuffle=True, seed=seed))
    assert {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.iterdir())} == before
    assert not corpus[0].ids.flags.writeable


def test_opening_loads_no_heavy_library():
    code = f"""
import sys
from fastai_compactlm.store.corpus import Corpus
assert Corpus({str(FROZEN / "v1-raw")!r})[0].text
print([name for name in ("torch", "fastai", "numba", "pandas") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_split_is_seeded_and_keeps_copies_together():
    corpus = write_corpus([[number] for number in range(100)], None, VOCABS[256])
    train, valid = corpus.split(0.2, seed=3)
    assert len(valid) == 20 and sorted(to_lists(train) + to_lists(valid)) == to_lists(corpus)
    assert to_lists(valid) == to_lists(corpus.split(0.2, seed=3)[1]) != to_lists(corpus.split(0.2, seed=4)[1])
    train, valid = mix_corpora([corpus[:90], corpus[90:]], [1, 1]).split(0.3)
    assert len(valid) and not set(train) & set(valid)


def test_joined_corpora_get_one_eos_each():
    closed = write_corpus([[1, 2, 0]], None, VOCABS[256], ends_in_eos=True)
    joined = concat_corpora([closed, write_corpus([[3, 4], [5]], None, VOCABS[256], compress=True)])
    x, y = StreamLMDataLoader(joined, bs=1, seq_len=20).one_batch()
    assert x[0].tolist() + [y[0, -1].item()] == [1, 2, 0, 3, 4, 0, 5, 0]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any), st.integers(0, 9))
def test_a_mix_has_its_shares_and_every_document(weights, seed):
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(1, 20, n_docs) for n_docs in (300, 40, 3)]
    corpora = [write_corpus([[word] * n for n in lens], None, VOCABS[256]) for word, lens in enumerate(sizes)]
    mixed = mix_corpora(corpora, weights, seed)
    counts = np.bincount(np.concatenate([text.ids for text in mixed]), minlength=3)
    assert np.abs(counts - counts.sum() * np.array(weights) / sum(weights)).max() <= 30
    assert len(set(mixed.index.tolist())) == sum(
        len(lens) for lens, weight in zip(sizes, weights, strict=True) if weight
    )
    assert mixed.fingerprint == mix_corpora(corpora, weights, seed).fingerprint


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, 1e-12]])
def test_invalid_mix_weights_are_refused(weights):
    corpus = write_corpus([[1]], None, VOCABS[2])
    with pytest.raises(CorpusError, match="weight|limit"):
        mix_corpora([corpus, corpus], weights)


def read_as_specified(directory):
    """A reader written from docs/format.md, with numpy alone."""
    docs = []
    for shard in json.loads((directory / "manifest.json").read_bytes())["shards"]:
        arrays = {role: np.load(directory / file["name"]) for role, file in shard["files"].items() if role != "columns"}
        ids = arrays["tokens"].tolist() if "tokens" in arrays else []
        tails, offset = arrays.get("tails", np.zeros(0)).tolist(), 0
        for number, head in enumerate(arrays.get("heads", np.zeros(0)).tolist()):
            one, two = shard["splits"]
            assert number % 128 or arrays["marks"][number // 128] == offset
            if head < one:
                rank = head
            elif head < two:
                rank, offset = one + (head - one) * 256 + tails[offset], offset + 1
            else:
                rank = one + (two - one) * 256 + (head - two) * 65536 + tails[offset] + 256 * tails[offset + 1]
                offset += 2
            ids.append(int(arrays["ranks"][rank]))
        docs += [ids[start:stop] for start, stop in zip(arrays["offsets"][:-1], arrays["offsets"][1:], strict=True)]
    return docs


@pytest.mark.parametrize("compress", [False, True])
def test_the_format_is_as_specified(tmp_path, compress):
    docs = [*make_zipf_docs(30, 70000), list(range(70000))]
    write_corpus(docs, tmp_path, VOCABS[70000], compress=compress, shard_size=3000)
    assert read_as_specified(tmp_path) == docs


@pytest.mark.parametrize("name", ["v1-raw", "v1-ranked"])
def test_frozen_corpora_open_whole(tmp_path, name):
    """Never regenerate these directories: they stand for corpora that users have stored."""
    expected = json.loads((FROZEN / "v1.json").read_bytes())
    corpus = Corpus(shutil.copytree(FROZEN / name, tmp_path / name))
    corpus.verify()
    assert [text.text for text in corpus] == expected["texts"] and to_lists(corpus) == read_as_specified(corpus.path)
    assert (corpus.column("label").tolist(), corpus.skipped.tolist()) == (expected["labels"], expected["skipped"])
    assert len(corpus.shards) > 1 and corpus.manifest["encoding"] == name[3:]


def test_targets_are_stored_as_specified():
    directory, expected = FROZEN / "v2", json.loads((FROZEN / "v2.json").read_bytes())["docs"]
    actual = []
    for shard in json.loads((directory / "manifest.json").read_bytes())["shards"]:
        spans, edges, offsets = (
            np.load(directory / shard["files"][role]["name"]) for role in ("spans", "edges", "offsets")
        )
        for doc, size in enumerate(np.diff(offsets)):
            own = edges[spans[doc] : spans[doc + 1]]
            actual.append(
                [int(np.count_nonzero(own <= offset) % 2 == 0) for offset in range(size)] if len(own) else None
            )
    assert actual == [doc["learned"] for doc in expected]


@pytest.mark.parametrize("role", ["spans", "edges", "closed"])
def test_damaged_spans_never_crash_a_reader(tmp_path, role):
    rng = np.random.default_rng(0)
    for attempt in range(20):
        copy = shutil.copytree(FROZEN / "v2", tmp_path / str(attempt))
        damaged_path = min(copy.glob(f"{role}-*"))
        data = np.fromfile(damaged_path, np.uint8)
        data[rng.integers(128, len(data), 3)] += rng.integers(1, 256, dtype=np.uint8)
        data.tofile(damaged_path)
        corpus = Corpus(copy)
        for read in (list, lambda docs: [docs[n] for n in range(len(docs))], lambda docs: list(PackedDataLoader(docs))):
            with suppress(CorpusError):
                read(corpus)
        with pytest.raises(CorpusError, match=damaged_path.name):
            corpus.verify()
