"""An append moves no document across a split and adds nothing twice; a write replaces nothing unasked."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.mix import mix_corpora
from fastai_compactlm.store.corpus import Corpus, concat_corpora
from fastai_compactlm.store.exchange.token_files import export_corpus, import_corpus
from fastai_compactlm.store.write import write_corpus

VOCAB = Vocab(["xxeos", *map(str, range(1, 2000))])


def write_range(start, stop, dest=None, **options):
    return write_corpus([[number] for number in range(start, stop)], dest, VOCAB, **options)


def get_ids(corpus):
    return [int(text.ids[0]) for text in corpus]


def get_sides(corpus, valid_pct=0.25, seed=3):
    train, valid = (set(get_ids(view)) for view in corpus.split(valid_pct, seed))
    assert not train & valid
    return dict.fromkeys(train, "train") | dict.fromkeys(valid, "valid")


@pytest.fixture(params=["disk", "url"])
def dest(request, tmp_path):
    return tmp_path / "corpus" if request.param == "disk" else f"memory://{tmp_path.name}/corpus"


def test_corpus_without_appends_keeps_the_released_split():
    expected = np.arange(200) < 50
    np.random.default_rng(3).shuffle(expected)
    assert get_ids(write_range(1, 201, shard_size=999).split(0.25, 3)[1]) == (1 + np.flatnonzero(expected)).tolist()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.floats(0, 1), st.integers(0, 99))
def test_appends_move_no_document_and_keep_the_share(sizes, valid_pct, seed):
    with tempfile.TemporaryDirectory() as directory:
        sides = {}
        for size in sizes:
            corpus = write_range(len(sides) + 1, len(sides) + 1 + size, directory, append=True)
            previous, sides = sides, get_sides(corpus, valid_pct, seed)
            assert previous.items() <= sides.items()
            assert list(sides.values()).count("valid") == int(valid_pct * len(corpus))


VIEWS = {
    "stride": lambda corpus: corpus[5::3],
    "reversed": lambda corpus: corpus[::-1],
    "mask": lambda corpus: corpus[np.array(get_ids(corpus)) % 7 != 0],
    "written mask": lambda corpus: write_corpus(corpus[np.array(get_ids(corpus)) % 7 != 0], None),
    "joined": lambda corpus: concat_corpora([corpus, write_range(1000, 1100)]),
    "written join": lambda corpus: write_corpus(concat_corpora([corpus, write_range(1000, 1100)]), None),
    "mix": lambda corpus: mix_corpora([corpus, write_range(1000, 1020)], [1, 1]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_append_moves_no_document_of_a_view(tmp_path, name):
    sides = {}
    for start in (1, 101, 201):
        previous, sides = sides, get_sides(VIEWS[name](write_range(start, start + 100, tmp_path, append=True)))
        assert previous.items() < sides.items()


def test_appended_copies_follow_their_originals(tmp_path):
    write_range(1, 101, tmp_path)
    corpus = write_range(101, 201, tmp_path, append=True)
    before, other = get_sides(corpus), write_range(500, 540)
    write_corpus(concat_corpora([corpus[50:150], other]), tmp_path, append=True)
    middle = get_sides(Corpus(tmp_path))
    corpus = write_corpus(other[::-2], tmp_path, append=True)
    assert len(corpus) == 360 and before.items() < middle.items() and get_sides(corpus) == middle


COPIES = {
    "compressed in place": lambda corpus, dest: write_corpus(corpus, dest, compress=True),
    "resharded in place": lambda corpus, dest: write_corpus(corpus, dest, shard_size=500),
    "copied": lambda corpus, dest: write_corpus(corpus, f"{dest}-copy"),
    "copied through memory": lambda corpus, dest: write_corpus(write_corpus(corpus, None), f"{dest}-copy"),
    "pickled": lambda corpus, dest: pickle.loads(pickle.dumps(corpus)),
}


@pytest.mark.parametrize("name", COPIES)
def test_script_repeats_harmlessly_on_a_copy(dest, name):
    def run_script(dest):
        parts = [[{"text": f"{part} {row}", "label": row % 2} for row in range(20)] for part in "abc"]
        build_corpus(parts[0], dest, tok="bytes", keep_cols="label", n_workers=0)
        build_corpus(parts[1], dest, append=True, n_workers=0)
        return build_corpus(parts[2], dest, append=True, n_workers=0)

    original = run_script(dest)
    expected = [[text.text for text in view] for view in original.split(0.3)]
    copy = COPIES[name](original, dest)
    repeated = run_script(copy.url or copy.path)
    assert repeated.fingerprint == copy.fingerprint
    assert [[text.text for text in view] for view in repeated.split(0.3)] == expected


def test_repeated_append_adds_nothing(dest):
    for shard_size in (2**28, 2**28, 100):
        write_range(1, 11, dest, append=True, shard_size=shard_size)
        assert get_ids(write_range(11, 21, dest, append=True, shard_size=shard_size)) == list(range(1, 21))
    write_corpus(Corpus(dest), dest, compress=True)
    assert len(write_range(11, 21, dest, append=True)) == len(write_corpus(Corpus(dest), dest, append=True)) == 20
    assert len(write_range(21, 31, dest, append=True)) == 30


def test_other_masks_columns_or_subsets_are_no_repeat(tmp_path):
    for count, learned in enumerate(([True, True], [False, True], [True, False]), 1):
        write_corpus([Text([1, 2], VOCAB, learned)], tmp_path / "masks", append=True)
        assert len(write_corpus(Corpus(tmp_path / "masks"), tmp_path / "masks", compress=True)) == count
    counts = []
    for label in (1.5, float("nan"), 2.5, 1.5, float("nan")):
        rows = [{"text": "a", "label": label}, {"text": "b", "label": 0.5}]
        counts.append(len(build_corpus(rows, tmp_path / "labels", tok="bytes", keep_cols="label", append=True)))
        write_corpus(Corpus(tmp_path / "labels"), tmp_path / "labels")
    assert counts == [2, 4, 6, 6, 6]
    write_range(1, 11, tmp_path / "subset", append=True)
    assert len(write_range(3, 6, tmp_path / "subset", append=True)) == 13


def test_append_of_the_same_rows_from_another_format_adds_nothing(tmp_path):
    rows = [{"text": f"{row} {'word ' * 100}end", "id": row} for row in range(1500)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "rows.csv").write_text("text,id\n" + "".join(f"{row['text']},{row['id']}\n" for row in rows))
    options = {"tok": str.split, "n_workers": 0, "append": True}
    build_corpus([{"text": "word word word", "id": -1}], tmp_path / "corpus", keep_cols="id", **options)
    for source in (tmp_path / "rows.jsonl", tmp_path / "rows.csv", iter(rows)):
        assert len(build_corpus(source, tmp_path / "corpus", **options)) == 1501


def test_write_replaces_only_the_same_documents(dest, tmp_path):
    original = write_range(1, 11, dest)
    assert write_range(1, 11, dest).manifest == original.manifest
    assert write_range(1, 11, dest, compress=True, shard_size=100).manifest["encoding"] == "ranked"
    [file] = export_corpus(write_range(2, 12), tmp_path / "ids.bin", "nanogpt")
    for write in (
        lambda: write_range(2, 12, dest),
        lambda: write_range(1, 12, dest),
        lambda: write_corpus(Corpus(dest)[:5], dest),
        lambda: write_corpus(write_range(2, 12, tmp_path / "other"), dest),
        lambda: write_corpus([[number] for number in range(1, 11)], dest, VOCAB[::-1]),
        lambda: import_corpus(file, dest, "nanogpt", VOCAB),
    ):
        with pytest.raises(CorpusError, match="holds another corpus.*overwrite=True"):
            write()
        assert get_ids(Corpus(dest)) == list(range(1, 11))
    for overwrite in (True, False):
        assert get_ids(import_corpus(file, dest, "nanogpt", VOCAB, overwrite=overwrite)) == list(range(2, 12))


def test_bare_ids_drop_no_tokenizer_or_column(tmp_path):
    corpus = build_corpus(["a", None, "b"], tmp_path / "plain", tok="bytes")
    rewritten = write_corpus([text.ids for text in corpus], corpus.path, Vocab(list(corpus.vocab), corpus.vocab.eos))
    assert rewritten.vocab.tokenizer.kind == "bytes" and rewritten.skipped.tolist() == [1]
    corpus = build_corpus([{"text": "a", "id": 1}], tmp_path / "columns", tok="bytes", keep_cols="id")
    with pytest.raises(CorpusError, match="overwrite=True"):
        write_corpus(list(corpus), corpus.path)


def test_released_corpus_with_appends_keeps_its_split(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "frozen" / "v1-pairs", tmp_path / "pairs")
    expected = list(Corpus(directory).split(0.25, 1)[1])
    rows = [{"p": f"Q{number}?", "c": " A", "id": number} for number in range(24, 40)]
    corpus = build_corpus(rows, directory, append=True, prompt_col="p", completion_col="c")
    assert list(corpus.split(0.25, 1)[1])[:-4] == expected


def test_arguments_without_effect_are_refused(tmp_path):
    with pytest.raises(CorpusError, match="overwrite=True acts on a stored corpus"):
        write_range(1, 2, overwrite=True)
    with pytest.raises(CorpusError, match="overwrite=True acts on a stored corpus"):
        build_corpus(["a"], tok="bytes", overwrite=True)
    with pytest.raises(CorpusError, match="split_at_eos=True would have no effect"):
        export_corpus(write_range(1, 2), tmp_path / "ids", "megatron", split_at_eos=True)


def test_import_does_not_print_url_secrets():
    with pytest.raises(CorpusError, match=r"^memory://bucket/ids.bin is a URL"):
        import_corpus("memory://user:secret@bucket/ids.bin?signature=secret", None, "nanogpt", VOCAB)
