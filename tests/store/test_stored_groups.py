"""Groups and truncation, against a model in which a corpus is a list of `Document`s."""

import json
import pickle
import shutil
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import find_common_prefix
from fastai_compactlm.core.vocab import IGNORE_INDEX, Vocab
from fastai_compactlm.load.gather import gather_packed, gather_padded, gather_stream, seek_cursors
from fastai_compactlm.load.mix import mix_corpora
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.store.corpus import Corpus, concat_corpora
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.summary import format_summary
from fastai_compactlm.store.write import make_memory_corpus, write_blocks, write_corpus

FROZEN = Path(__file__).parents[1] / "frozen"
VOCAB = Vocab(["xxeos", *"abc"])


@dataclass(frozen=True)
class Document:
    ids: list
    learned: list
    closed: bool
    row: tuple
    member: int
    side: int

    @property
    def inputs(self):
        return self.ids + [0] * (not self.closed)

    @property
    def labels(self):
        mask = self.learned + self.learned[-1:]
        return [token if is_target else IGNORE_INDEX for token, is_target in zip(self.inputs, mask, strict=False)][1:]

    @property
    def target_count(self):
        return sum(label != IGNORE_INDEX for label in self.labels)


def make_groups(seed, group_count, has_pairs, max_length=12):
    rng, groups = np.random.default_rng(seed), []
    for row in range(group_count):
        prompt, group = rng.integers(1, 4, rng.integers(max_length)).tolist(), []
        for member in range(2 if has_pairs else rng.integers(1, 5)):
            ids = prompt + rng.integers(1, 4, rng.integers(1, max_length)).tolist()
            learned = [np.arange(len(ids)) >= len(prompt), rng.random(len(ids)) < 0.8, np.ones(len(ids), bool)][row % 3]
            side = member + 1 if has_pairs else 0
            group.append(Document(ids, learned.tolist(), bool(rng.integers(2)), (seed, row), member, side))
        groups.append(group)
    return groups


def flatten_groups(groups):
    return [doc for group in groups for doc in group]


def write_groups(groups, dest=None, **options):
    docs = flatten_groups(groups)
    block = Block(
        np.concatenate([doc.ids for doc in docs]),
        np.array([len(doc.ids) for doc in docs]),
        pa.table({"row": [doc.row[1] for doc in docs]}),
        np.concatenate([doc.learned for doc in docs]),
        np.array([doc.closed for doc in docs]),
        group_sizes=np.array(list(map(len, groups))),
        has_pairs=docs[0].side > 0,
    )
    return write_blocks([block], dest, VOCAB, **options)


def find_groups(docs):
    groups = []
    for doc in docs:
        if not groups or groups[-1][-1].row != doc.row or groups[-1][-1].member >= doc.member:
            groups.append([])
        groups[-1].append(doc)
    return groups


def truncate_documents(docs, max_length):
    kept = []
    for group in find_groups(docs):
        is_cut = [len(doc.inputs) > max_length for doc in group]
        group = [
            replace(doc, ids=doc.ids[:max_length], learned=doc.learned[:max_length], closed=True) if cut else doc
            for doc, cut in zip(group, is_cut, strict=True)
        ]
        remaining = [doc for doc, cut in zip(group, is_cut, strict=True) if doc.target_count or not cut]
        is_pair = [doc.side for doc in group] == [1, 2]
        if not (is_pair and any(is_cut) and (len(remaining) < 2 or group[0].inputs == group[1].inputs)):
            kept += remaining
    return kept


def assert_matches(view, docs):
    groups = find_groups(docs)
    expected = [(doc.ids, None if all(doc.learned) else doc.learned, doc.closed) for doc in docs]
    for texts in (view, [view[index] for index in range(len(view))]):
        masks = [None if text.learned is None else text.learned.tolist() for text in texts]
        assert [(text.ids.tolist(), mask, text.closed) for text, mask in zip(texts, masks, strict=True)] == expected
    assert view.lens.tolist() == [len(doc.ids) for doc in docs] and view.n_tokens == view.lens.sum()
    assert view.count_positions(True).tolist() == [len(doc.inputs) for doc in docs]
    assert view.n_learned.tolist() == [sum(doc.learned) for doc in docs]
    assert view.is_masked.tolist() == [not all(doc.learned) for doc in docs]
    assert view.group_sizes.tolist() == list(map(len, groups)) and view.has_groups == (len(groups) < len(docs))
    assert [size for block in view.blocks(40) for size in get_group_sizes(block)] == list(map(len, groups))
    shared = [[0, *(len(find_common_prefix([a.ids, b.ids])) for a, b in pairwise(group))] for group in groups]
    assert view.prefix_lengths.tolist() == flatten_groups(shared)
    assert view.has_pairs == ({1, 2} <= set(view.pair_sides.tolist()))
    assert (view.pair_sides == 2).tolist() == [doc.side == 2 for doc in docs]
    if docs:
        assert_gathers_match(view.materialize(), docs)


def get_group_sizes(block):
    return [1] * len(block.lens) if block.group_sizes is None else block.group_sizes


def assert_gathers_match(view, docs):
    stored, lengths = view.get_stored_indices(np.arange(len(docs))), np.array([len(doc.inputs) for doc in docs])
    segments = np.stack([lengths.cumsum() - lengths, stored, 0 * lengths, lengths], axis=1)
    x, _, y = gather_packed(view.table, segments, (1, int(lengths.sum())), 0, True)
    assert x[0].tolist() == (stream := flatten_groups(doc.inputs for doc in docs))
    assert y[0].tolist() == flatten_groups([*doc.labels, IGNORE_INDEX] for doc in docs)
    x, y, starts = np.empty(len(stream), np.int64), np.empty((1, len(stream) - 1), np.int64), np.zeros(1, np.int64)
    gather_stream(view.table, stored, 0, False, seek_cursors(view.table, stored, 0, starts), starts, 0, x, y)
    assert x.tolist() == stream
    x, mask = gather_padded(view, np.arange(len(docs)))
    assert x[mask].tolist() == flatten_groups(doc.ids for doc in docs)


@pytest.mark.parametrize("seed", range(16))
def test_random_chains_of_views_and_copies_match_the_model(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def store_randomly(write, source):
        options = {"compress": bool(rng.integers(2)), "shard_size": int(rng.choice([900, 2**28]))}
        corpus = write(source, tmp_path / str(rng.integers(2**62)), **options)
        return Corpus(corpus.path.as_uri(), tmp_path / "cache") if rng.random() < 0.3 else corpus

    groups = make_groups(seed, 30, has_pairs=seed % 2)
    view, docs = store_randomly(write_groups, groups), flatten_groups(groups)
    other_groups = make_groups(seed + 100, 5, has_pairs=seed % 3 == 0)
    other = write_groups(other_groups), flatten_groups(other_groups)
    for operation in rng.choice("index slice groups truncate truncate copy texts pickle concat split".split(), 6):
        if not docs:
            break
        if operation == "index":
            indices = np.sort(rng.integers(len(docs), size=len(docs)))
            view, docs = view[indices], [docs[index] for index in indices]
        elif operation == "slice":
            key = [slice(1, None), slice(None, None, 2), slice(None, None, -1)][rng.integers(3)]
            view, docs = view[key], docs[key]
        elif operation == "groups":
            indices = rng.integers(len(groups := find_groups(docs)), size=len(groups))
            view, docs = view.select_groups(indices), flatten_groups(groups[index] for index in indices)
        elif operation == "truncate":
            max_length, other = int(rng.integers(3, 20)), (view, docs)
            view, docs = view.truncate(max_length), truncate_documents(docs, max_length)
            assert (view.count_positions(True) <= max_length).all()
        elif operation in ("copy", "texts"):
            view = store_randomly(write_corpus, view if operation == "copy" else list(view))
        elif operation == "pickle":
            fingerprint, view = view.fingerprint, pickle.loads(pickle.dumps(view))
            assert view.fingerprint == fingerprint
        elif operation == "concat":
            view, docs = concat_corpora([view, other[0]]), docs + other[1]
        else:
            rows = dict(zip(view.identities.tolist(), (doc.row for doc in docs), strict=True))
            view, valid = view.split(0.3, seed)
            valid_rows = {rows[identity] for identity in valid.identities.tolist()}
            assert len(valid_rows) == int(0.3 * len(set(rows.values())))
            docs = [doc for doc in docs if doc.row not in valid_rows]
        assert_matches(view, docs)
        assert "row" not in view.columns or view.column("row").tolist() == [doc.row[1] for doc in docs]


@pytest.mark.parametrize("compress", [False, True])
def test_no_group_spans_a_shard_or_a_page(tmp_path, compress):
    groups = make_groups(0, 150, has_pairs=False, max_length=300)
    corpus = write_groups(groups, tmp_path / "corpus", compress=compress, shard_size=30_000)
    block_starts = corpus.storage.get_block_bounds(0, len(corpus) - 1)[0]
    assert len(block_starts) > 10 * len(corpus.shards) > 10 and np.isin(block_starts, corpus.group_offsets).all()
    remote = Corpus(corpus.path.as_uri(), tmp_path / "cache")
    docs = flatten_groups(groups[index] for index in (140, 3, 3, 77))
    assert_matches(remote.select_groups([140, 3, 3, 77]).materialize(), docs)  # copied out of their blocks
    assert_matches(remote.select_groups([140, 3, 3, 77]).materialize().truncate(200), truncate_documents(docs, 200))
    with pytest.raises(CorpusError, match="materialize"):
        concat_corpora([remote[:2].materialize(), corpus])


def test_a_long_list_of_texts_keeps_its_groups_and_prefixes():
    corpus = write_groups(make_groups(0, 60, has_pairs=False, max_length=20_000))
    assert corpus.n_tokens > 2 * 2**20
    assert write_corpus(list(corpus), None).prefix_lengths.tolist() == corpus.prefix_lengths.tolist()
    assert make_memory_corpus([text[:5] for text in corpus], VOCAB).group_sizes.tolist() == corpus.group_sizes.tolist()


def test_chunk_boundaries_divide_no_group():
    sizes = np.full(50_000, 3)
    corpus = write_blocks([Block(np.ones(150_000, np.uint8), np.ones(150_000, int), group_sizes=sizes)], None, VOCAB)
    assert np.array_equal(corpus.group_sizes, sizes)
    assert np.array_equal(np.concatenate([block.group_sizes for block in corpus.blocks(1000)]), sizes)


def test_a_split_of_pairs_is_stable_under_appends_copies_and_scattering(tmp_path):
    def get_valid_identities(view):
        return set(view.split(0.25, seed=1)[1].identities.tolist())

    corpus = write_groups(make_groups(0, 40, has_pairs=True), tmp_path / "corpus")
    expected = get_valid_identities(corpus)
    assert len(expected) == 20 and corpus.split(0.25, seed=1)[1].group_sizes.tolist() == [2] * 10
    scattered = corpus[np.random.default_rng(0).permutation(80)]
    assert get_valid_identities(scattered) == get_valid_identities(write_corpus(corpus, None)) == expected
    assert get_valid_identities(write_corpus(corpus.chosen, None)) == expected & set(corpus.chosen.identities.tolist())
    train, valid = write_corpus(scattered, None).split(0.25)
    assert len(valid) == 20 and not set(train.column("row")) & set(valid.column("row"))
    longer = write_groups(make_groups(1, 8, has_pairs=True), corpus.path, append=True)
    assert expected < get_valid_identities(longer) == get_valid_identities(write_corpus(longer, None, compress=True))
    assert len(get_valid_identities(longer)) == 24


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_repeated_append_is_recognized_by_its_groups_too(tmp_path, is_remote):
    dest = (tmp_path / "corpus").as_uri() if is_remote else tmp_path / "corpus"
    first, second = make_groups(0, 10, has_pairs=False), make_groups(1, 10, has_pairs=False)
    write_groups(first, dest)
    count = len(write_groups(second, dest, append=True))
    write_corpus(Corpus(dest), dest, compress=True, shard_size=900)
    assert len(write_groups(second, dest, append=True)) == count
    singles = [[doc] for doc in flatten_groups(second)]
    longer = write_groups(singles, dest, append=True)
    assert longer.group_sizes.tolist() == list(map(len, first + second + singles))


@pytest.mark.parametrize("has_pairs", [False, True])
def test_an_append_never_mixes_pairs_with_other_documents(tmp_path, has_pairs):
    corpus = write_groups(make_groups(0, 5, has_pairs), tmp_path)
    with pytest.raises(CorpusError, match="preference pairs"):
        write_groups(make_groups(1, 5, not has_pairs), tmp_path, append=True)
    assert Corpus(tmp_path).fingerprint == corpus.fingerprint


def test_only_a_corpus_with_groups_is_format_3(tmp_path):
    pairs = write_groups(make_groups(0, 5, has_pairs=True))
    assert pairs.manifest["version"] == 3 and format_summary(pairs.summary())["Pairs"] == "5"
    assert (
        pairs.chosen.fingerprint == pairs[::2].fingerprint
        and not pairs.chosen.has_pairs
        and not pairs.chosen.has_groups
    )
    assert list(concat_corpora([pairs[:1], pairs]).chosen) == [pairs[0], *pairs[::2]]
    chosen = write_corpus(pairs.chosen, tmp_path)
    assert chosen.manifest["version"] == 2 and not list(tmp_path.glob("groups-*"))
    assert write_groups(make_groups(1, 5, has_pairs=False), tmp_path, append=True).manifest["version"] == 3
    ids, lengths = np.array([1, 2, 3]), np.array([2, 1])
    manifests = [
        write_blocks([Block(ids, lengths, group_sizes=sizes)], None, VOCAB).manifest for sizes in (None, [1, 1])
    ]
    assert manifests[0] == manifests[1]


@pytest.mark.parametrize("sizes, has_pairs", [([1], False), ([2, 0], False), ([1, 1], True), (None, True)])
def test_inconsistent_group_sizes_are_refused(sizes, has_pairs):
    with pytest.raises(CorpusError, match="group_sizes"):
        Block(np.array([1, 2]), np.array([1, 1]), group_sizes=sizes, has_pairs=has_pairs)


def test_truncate_reports_its_counts_and_copies_no_tokens(capsys):
    groups = make_groups(0, 60, has_pairs=True)
    corpus, docs = write_groups(groups), flatten_groups(groups)
    view, kept = corpus.truncate(8), truncate_documents(docs, 8)
    before, after = (sum(doc.target_count for doc in each) for each in (docs, kept))
    message, cut_count = capsys.readouterr().err, sum(len(doc.inputs) > 8 for doc in docs)
    assert f"cut {cut_count} of 120 documents, and {before - after} of {before:,} targets" in message
    assert f"dropped {120 - len(kept)} documents" in message and 0 < len(kept) < 120
    assert np.shares_memory(view[0].ids, corpus.shards[0].tokens) and set(view.identities) < set(corpus.identities)
    assert corpus.truncate(10**30, quiet=True).fingerprint == corpus.fingerprint and not capsys.readouterr().err


def test_a_truncated_view_is_not_mistaken_for_its_corpus(tmp_path):
    corpus = write_corpus([[1, 2, 3, 1, 0], [1, 0]], tmp_path / "corpus", VOCAB)
    views = [corpus, corpus.truncate(4), corpus.truncate(3)]
    assert len({view.fingerprint for view in views}) == 3 and not views[1].ends_in_eos
    assert views[2].truncate(4).fingerprint == views[1].truncate(3).fingerprint == views[2].fingerprint
    uploaded = write_corpus(views[2], (tmp_path / "copy").as_uri(), progress=False)
    assert uploaded.lens.tolist() == [3, 2] and uploaded.is_closed.all() and views[2].summary()["n_tokens"] == 5
    with pytest.raises(CorpusError, match="overwrite=True"):
        write_corpus(views[2], corpus.path)


@pytest.mark.parametrize("shuffle_window", [False, 8000])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_loader_gives_each_target_of_a_truncated_mix_once(tmp_path, shuffle_window, is_remote):
    docs = flatten_groups(make_groups(0, 60, has_pairs=False, max_length=200))
    corpus = write_groups([[doc] for doc in docs], tmp_path / "corpus", compress=True)
    corpus = Corpus(corpus.path.as_uri(), tmp_path / "cache") if is_remote else corpus
    view = mix_corpora([corpus.truncate(128)], [1])
    loader = PackedDataLoader(view, 4, 128, shuffle=True, drop_last=False, shuffle_window=shuffle_window)
    actual = np.concatenate([np.asarray(y).ravel() for _, _, y in loader])
    expected = flatten_groups(doc.labels for doc in truncate_documents(docs, 128))
    assert sorted(actual[actual >= 0]) == sorted(label for label in expected if label >= 0)


@pytest.mark.parametrize("max_length", [0, -3, 2.5, "8", None, True])
def test_an_invalid_max_length_is_refused(max_length):
    with pytest.raises(CorpusError, match="max_length"):
        write_corpus([[1, 2]], None, VOCAB).truncate(max_length)


@pytest.mark.parametrize("name", ["v3-pairs", "v3-groups"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_frozen_corpora_with_groups_open_whole(tmp_path, name, is_remote):
    """Never regenerate these directories: they stand for corpora that users have stored."""
    path, expected = (
        shutil.copytree(FROZEN / name, tmp_path / name),
        json.loads((FROZEN / "v3.json").read_bytes())[name],
    )
    corpus = Corpus(path.as_uri(), tmp_path / "cache") if is_remote else Corpus(path)
    corpus.verify()
    docs = [Document(**fields) for fields in expected["docs"]]
    assert_matches(corpus, docs)
    assert corpus.pair_sides.tolist() == [doc.side for doc in docs] and corpus.fingerprint == expected["fingerprint"]
    assert corpus.split(0.3)[1].index.tolist() == expected["valid"]


@pytest.mark.parametrize("has_pairs", [False, True])
def test_groups_are_stored_as_specified(tmp_path, has_pairs):
    groups = make_groups(0, 20, has_pairs)
    corpus = write_groups(groups, tmp_path)
    [shard] = json.loads((tmp_path / "manifest.json").read_bytes())["shards"]
    memberships, prefixes = (np.load(tmp_path / shard["files"][role]["name"]) for role in ("groups", "prefixes"))
    expected = [doc.side or (3 + doc.member) * (len(group) > 1) for group in groups for doc in group]
    assert memberships.tolist() == expected and prefixes.tolist() == corpus.prefix_lengths.tolist()
    assert (shard["n_groups"], shard["pairs"], memberships.dtype, prefixes.dtype) == (20, has_pairs, "<u4", "<u4")
