"""Copies lose nothing, and writes destroy nothing. Only the public names are used."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import fastai_compactlm
from fastai_compactlm.all import (
    Corpus,
    CorpusError,
    PackedDataLoader,
    StreamLMDataLoader,
    Vocab,
    build_corpus,
    concat_corpora,
    export_corpus,
    import_corpus,
    mix_corpora,
    write_corpus,
)

FROZEN = Path(__file__).parents[1] / "frozen"
VOCAB = Vocab(["xxeos", *map(str, range(1, 500))])


def to_lists(corpus):
    return [list(text) for text in corpus]


def write_numbered(dest=None, **options):
    return write_corpus([[number] for number in range(1, 301)], dest, VOCAB, **options)


def test_a_copy_of_a_view_keeps_its_columns_and_its_eos(tmp_path):
    (tmp_path / "rows.csv").write_text("text,code,stars\na b,007,1\nb,8,2\na,9,3\n", encoding="utf-8")
    corpus = build_corpus(tmp_path / "rows.csv", keep_cols=["code", "stars"], tok="bytes", n_workers=0)
    copy = write_corpus(corpus[[2, 1]], tmp_path / "copy", corpus.vocab)
    assert (copy.column("code").tolist(), copy.column("stars").tolist()) == (["9", "8"], [3, 2])
    assert write_corpus(corpus, None, compress=True).fingerprint == corpus.fingerprint
    closed = write_corpus([[1, 0], [2, 0]], None, VOCAB, ends_in_eos=True)
    for docs in (closed[1:], list(closed)[1:], [[2, 0]]):
        copy = write_corpus(docs, None, VOCAB)
        assert copy.ends_in_eos and PackedDataLoader(copy, 1, 3).one_batch()[2].tolist() == [[0, -100, -100]]


def test_a_whole_copy_keeps_the_skipped_rows():
    corpus = build_corpus(["a", None, "b"], tok="bytes", n_workers=0)
    assert write_corpus(corpus, None, corpus.vocab).skipped.tolist() == [1]


def test_a_large_id_beside_a_missing_one_is_exact():
    rows = [{"text": "a", "id": 1234567890123456789}, {"text": "b"}]
    corpus = build_corpus(rows, keep_cols="id", tok="bytes", n_workers=0)
    assert corpus.column("id").tolist() == [1234567890123456789, None]
    assert write_corpus(corpus[::-1], None).column("id").tolist() == [None, 1234567890123456789]


@pytest.mark.parametrize("variant", ["view", "mix of mixes", "reopened", "moved", "compressed", "written", "texts"])
def test_split_keeps_copies_of_a_document_together(tmp_path, variant):
    first = write_numbered(tmp_path / "first")
    mix = mix_corpora([first, first[:60]], [1, 1])
    corpus = {
        "view": lambda: mix,
        "mix of mixes": lambda: mix_corpora([mix, mix[:100], first], [1, 1, 1]),
        "reopened": lambda: concat_corpora([first, Corpus(first.path), pickle.loads(pickle.dumps(first[::2]))]),
        "moved": lambda: concat_corpora([first, Corpus(shutil.copytree(first.path, tmp_path / "moved"))]),
        "compressed": lambda: concat_corpora([first, write_corpus(first, None, VOCAB, compress=True, shard_size=999)]),
        "written": lambda: concat_corpora([write_corpus(mix, tmp_path / "mix", VOCAB), first[::3]]),
        "texts": lambda: write_corpus([text[:1] for text in mix], None, VOCAB),
    }[variant]()
    train, valid = corpus.split(0.2)
    assert len(set(valid)) == 60 and not set(train) & set(valid)


def test_an_append_keeps_identities(tmp_path):
    before = write_numbered(tmp_path)
    after = write_corpus([[400], [401]], tmp_path, VOCAB, append=True)
    train, valid = concat_corpora([before, after]).split(0.5)
    assert not set(train) & set(valid)


def test_equal_texts_that_were_never_copied_are_split_like_any_others():
    assert len(write_corpus([[1]] * 40, None, VOCAB, shard_size=1).split(0.25)[1]) == 10


def test_appended_documents_need_overwrite(tmp_path):
    dest, [file] = tmp_path / "corpus", export_corpus(write_numbered()[:1], tmp_path / "ids.bin", "nanogpt")
    write_corpus([[1]], dest, VOCAB)
    write_corpus([[2]], dest, VOCAB, append=True)
    with pytest.raises(CorpusError, match="overwrite=True"):
        write_corpus([[1]], dest, VOCAB)
    assert to_lists(write_corpus(Corpus(dest), dest, compress=True)) == [[1], [2]]
    with pytest.raises(CorpusError, match="overwrite=True"):
        import_corpus(file, dest, "nanogpt", VOCAB)
    assert to_lists(import_corpus(file, dest, "nanogpt", VOCAB, overwrite=True)) == [[1]]


def test_a_failed_write_deletes_only_its_own_files(tmp_path):
    def docs():
        yield [1]
        yield np.ones(2**20, np.uint8)
        for path in user_files:
            path.write_text("mine", encoding="utf-8")
        raise OSError("The source is gone")

    user_files = [tmp_path / "out" / "notes.txt", tmp_path / "out" / ".partial" / "notes.txt"]
    with pytest.raises(OSError, match="gone"):
        write_corpus(docs(), tmp_path / "out", VOCAB)
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(user_files)


def test_a_file_named_like_ours_is_kept(tmp_path):
    write_numbered(tmp_path)
    (user_file := tmp_path / "results-0123456789abcdef.json").touch()
    write_corpus([[1]], tmp_path, VOCAB, overwrite=True)
    assert user_file.exists()


def test_a_failed_write_keeps_the_work_of_an_interrupted_build(tmp_path):
    (run := tmp_path / ".partial" / f"run-{'0' * 32}.arrow").parent.mkdir()
    run.touch()
    with pytest.raises(CorpusError, match="outside the vocab"):
        write_corpus([[1], [999]], tmp_path, VOCAB)
    assert run.exists()


def test_an_identical_file_is_left_alone_and_a_damaged_one_replaced(tmp_path):
    write_numbered(tmp_path)
    [vocab], [tokens] = tmp_path.glob("vocab-*"), tmp_path.glob("tokens-*")
    descriptor = os.open(vocab, os.O_RDONLY)  # so that its inode can't be used again
    with open(tokens, "r+b") as file:
        file.seek(200)
        file.write(b"\xff")
    write_numbered(tmp_path).verify()
    write_corpus([[1]], tmp_path, VOCAB, append=True)
    assert os.path.samestat(os.fstat(descriptor), vocab.stat())
    os.close(descriptor)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows can't sync a directory")
def test_files_and_directories_are_synced(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    corpus = write_numbered(tmp_path / "corpus")
    paths = [*export_corpus(corpus, tmp_path / "out" / "ids", "megatron"), *corpus.path.iterdir()]
    assert {path.stat().st_ino for path in (*paths, corpus.path, tmp_path, tmp_path / "out")} <= synced


@pytest.mark.parametrize("url", ["memory://bucket/c", Path("memory://bucket/c"), "simplecache::memory://c"])
def test_a_url_is_not_treated_as_a_local_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CorpusError, match="is a URL"):
        export_corpus(write_numbered(), url, "llmc")
    if isinstance(url, Path):  # which has lost a slash
        with pytest.raises(CorpusError, match="is a URL"):
            write_numbered(url)
    else:
        assert list(write_numbered(url)) == list(write_numbered())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("named", [False, True])
def test_llama_3_files_are_separated_by_bos(tmp_path, named):
    tokens = list(map(str, range(128_256)))
    tokens[128_000] = "<|begin_of_text|>" if named else tokens[128_000]
    vocab, docs = Vocab(tokens, eos="128001"), [[128_000, 5, 6], [128_000, 7], [128_000, 8, 9]]
    np.array([20240801, 7, 8, *[0] * 253, *sum(docs, [])], "<u4").tofile(tmp_path / "theirs.bin")
    corpus = import_corpus(tmp_path / "theirs.bin", None, "llmc", vocab)
    assert to_lists(corpus) == docs
    export_corpus(corpus, tmp_path / "ours.bin", "llmc")
    assert to_lists(import_corpus(tmp_path / "ours.bin", None, "llmc", vocab)) == docs


def test_many_corpora_share_one_vocab(tmp_path):
    vocab = Vocab(map(str, range(50_000)))
    write_corpus([[1]], tmp_path / "0", vocab)
    paths = [shutil.copytree(tmp_path / "0", tmp_path / str(number)) for number in range(1, 11)]
    tracemalloc.start()
    corpora = [Corpus(path) for path in paths]
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated < 5_000_000 and corpora[0].vocab is corpora[-1].vocab
    [file] = paths[0].glob("vocab-*")
    file.write_bytes(file.read_bytes().replace(b'"7"', b'"8"'))
    with pytest.raises(CorpusError, match="checksum"):
        Corpus(paths[0])


def test_a_stream_reaches_documents_past_two_to_the_32():
    many = write_corpus([[1]] * (2**17 - 1) + [[2]], None, VOCAB)
    last_docs = concat_corpora([many] * 2**15 + [write_corpus([[3, 4], [5]], None, VOCAB)])[2**32 :]
    assert StreamLMDataLoader(last_docs, bs=1).one_batch()[0].tolist() == [[3, 4, 0, 5]]


def test_kernels_load_where_no_cache_can_be_written(tmp_path):
    """A file at the path of each cache directory stops even root from creating it."""
    package = Path(fastai_compactlm.__file__).parent
    copy = shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [copy, *filter(Path.is_dir, copy.rglob("*"))]:
        (directory / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    kernels = [path for path in copy.rglob("*.py") if "numba" in (code := path.read_text("utf-8")) or "@kernel" in code]
    modules = [".".join(path.relative_to(tmp_path).with_suffix("").parts) for path in kernels]
    code = f"import {', '.join(modules)}; "
    code += "print(fastai_compactlm.plan.sampling.random_below(1, 2, 1), fastai_compactlm.__file__)"
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home), "PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed.startswith(f"0 {copy}")


def get_completions(corpus):
    return [bytes(text.ids[text.learned].tolist()).decode() for text in corpus]


def test_format_1_pairs_open_and_accept_an_append(tmp_path):
    """Never regenerate the frozen directories: they stand for corpora that users have stored."""
    dest = shutil.copytree(FROZEN / "v1-pairs", tmp_path / "pairs")
    assert get_completions(Corpus(dest)) == [f" A{number}" for number in range(24)] and Corpus(dest).columns == ["id"]
    with pytest.raises(CorpusError, match="appended"):
        write_corpus(Corpus(dest)[:3], dest)
    columns = {"prompt_col": "p", "completion_col": "c", "keep_cols": "id"}
    corpus = build_corpus([{"p": "Q24?", "c": " A24", "id": 24}], dest, append=True, n_workers=0, **columns)
    corpus.verify()
    assert get_completions(corpus) == [f" A{number}" for number in range(25)]
    assert corpus.column("id").tolist() == list(range(25)) and corpus.manifest["version"] == 2


@pytest.mark.parametrize("kind", ["packed", "stream"])
def test_format_1_loader_states_resume(kind):
    saved = json.loads((FROZEN / "v1-states.json").read_bytes())[kind]
    if kind == "packed":
        loader = PackedDataLoader(Corpus(FROZEN / "v1-pairs").split(0.25, seed=1)[0], 2, 32, shuffle=True)
    else:
        loader = StreamLMDataLoader(Corpus(FROZEN / "v1-ranked").split(0.25, seed=1)[0], 2, 8, shuffle=True)
    loader.load_state_dict(saved["state"])
    assert [[part.tolist() for part in batch] for batch in islice(loader, 1)] == [saved["next"]]


def test_format_2_opens_whole():
    corpus, expected = Corpus(FROZEN / "v2"), json.loads((FROZEN / "v2.json").read_bytes())
    corpus.verify()
    assert corpus.fingerprint == expected["fingerprint"]
    for texts in (list(corpus), [corpus[number] for number in range(len(corpus))]):
        for text, doc in zip(texts, expected["docs"], strict=True):
            learned = None if text.learned is None else text.learned.tolist()
            assert {"ids": list(text), "learned": learned, "closed": text.closed, "identity": text.identity} == doc
