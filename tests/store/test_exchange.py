import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.store.corpus import concat_corpora
from fastai_compactlm.store.exchange.token_files import export_corpus, import_corpus, split_documents
from fastai_compactlm.store.write import write_corpus

FORMATS = ["megatron", "nanogpt", "llmc"]
DOCS = [[1, 2, 3], [], [4], [5, 5, 1, 2], []]


def make_vocab(size):
    return Vocab(["xxeos", *map(str, range(1, size))])


def to_lists(corpus):
    return [list(text) for text in corpus]


@pytest.fixture(scope="module")
def megatron():
    with pytest.MonkeyPatch.context() as patch:  # importing megatron breaks the unpickling of tensors
        patch.setattr("torch.storage._load_from_bytes", torch.storage._load_from_bytes)
        return pytest.importorskip(
            "megatron.core.datasets.indexed_dataset", reason="pip install --no-deps megatron-core"
        )


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("format, n_vocab", [(f, n) for f in FORMATS for n in (6, 2**16)] + [("llmc", 70_000)])
def test_round_trip(tmp_path, format, n_vocab, compress):
    docs, vocab = [[], *DOCS, [n_vocab - 1]], make_vocab(n_vocab)
    corpus = write_corpus(docs, None, vocab, compress=compress)
    export_corpus(corpus, tmp_path / "all.v1", format)
    assert to_lists(import_corpus(tmp_path / "all.v1", tmp_path / "back", format, vocab, compress=compress)) == docs
    export_corpus(corpus[[4, 1]], tmp_path / "view", format)
    assert to_lists(import_corpus(tmp_path / "view", None, format, vocab)) == [docs[4], docs[1]]


@pytest.mark.parametrize("format", FORMATS)
def test_documents_longer_than_a_read(tmp_path, format):
    rng = np.random.default_rng(0)
    corpus = write_corpus([rng.integers(1, 6, n) for n in (3, 9_000_000, 0, 2**22, 5)], None, make_vocab(6))
    export_corpus(corpus, tmp_path / "out", format)
    assert list(import_corpus(tmp_path / "out", None, format, corpus.vocab)) == list(corpus)


@given(st.lists(st.lists(st.integers(1, 3), max_size=3), max_size=6), st.integers(1, 5), st.booleans())
def test_documents_span_files(docs, size, is_prefix):
    ids = np.array([token for doc in docs for token in ([0, *doc] if is_prefix else [*doc, 0])], np.uint16)
    blocks = split_documents([ids[start : start + size] for start in range(0, len(ids), size)], 0, is_prefix=is_prefix)
    assert [doc.tolist() for block in blocks for doc in np.split(block.ids, block.offsets[1:-1])] == docs


def test_llmc_bytes_and_shards(tmp_path):
    corpus = write_corpus(DOCS, None, make_vocab(6))
    paths = export_corpus(corpus, tmp_path / "train.bin", "llmc", shard_tokens=8)
    assert [path.name for path in paths] == ["train_000000.bin", "train_000001.bin"]
    assert np.fromfile(paths[0], "<i4", 256).tolist() == [20240520, 1, 8] + [0] * 253
    assert np.fromfile(paths[0], "<u2", offset=1024).tolist() == [0, 1, 2, 3, 0, 0, 4, 0]
    for source in (paths, tmp_path, tmp_path / "train_*.bin"):
        assert to_lists(import_corpus(source, None, "llmc", corpus.vocab)) == DOCS
    assert to_lists(import_corpus(paths[1], None, "llmc", corpus.vocab)) == DOCS[3:]
    [wide] = export_corpus(write_corpus([[69_999]], None, make_vocab(70_000)), tmp_path / "wide", "llmc")
    assert np.fromfile(wide, "<i4")[[0, 1, 2, 256, 257]].tolist() == [20240801, 7, 2, 0, 69_999]


def test_a_stored_eos_is_not_doubled(tmp_path):
    vocab = make_vocab(6)
    both = concat_corpora([write_corpus([[1, 0]], None, vocab, ends_in_eos=True), write_corpus([[2]], None, vocab)])
    [path] = export_corpus(both, tmp_path / "out", "nanogpt")
    assert np.fromfile(path, "<u2").tolist() == [1, 0, 2, 0]


def test_eos_inside_a_document(tmp_path):
    corpus = write_corpus([[1], [2, 0, 3, 0]], None, make_vocab(6))
    with pytest.raises(CorpusError, match="Document 1 has EOS inside"):
        export_corpus(corpus, tmp_path / "flat", "llmc")
    assert not list(tmp_path.iterdir())
    export_corpus(corpus, tmp_path / "flat", "llmc", split_at_eos=True)
    assert to_lists(import_corpus(tmp_path / "flat", None, "llmc", corpus.vocab)) == [[1], [2], [3], []]
    export_corpus(corpus, tmp_path / "indexed", "megatron")
    assert to_lists(import_corpus(tmp_path / "indexed", None, "megatron", corpus.vocab)) == to_lists(corpus)


@pytest.mark.parametrize("n_vocab", [6, 70_000])
def test_megatron_reads_exported_files(tmp_path, megatron, n_vocab):
    docs = [*DOCS, [n_vocab - 1]]
    export_corpus(write_corpus(docs, None, make_vocab(n_vocab)), tmp_path / "ours", "megatron")
    dataset = megatron.IndexedDataset(str(tmp_path / "ours"))
    assert [dataset[number].tolist() for number in range(len(dataset))] == [[*doc, 0] for doc in docs]
    assert dataset.document_indices.tolist() == list(range(len(docs) + 1))


@pytest.mark.parametrize("closing", [[], [0]])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_files_written_by_megatron_are_imported(tmp_path, megatron, dtype, closing):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    builder.add_document([1, 2, 3, *closing], [2, 1 + len(closing)])
    builder.end_document()
    builder.add_document([4, 0, *closing], [2 + len(closing)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for name in ("theirs", "theirs.idx", "*.bin", "."):
        assert to_lists(import_corpus(tmp_path / name, None, "megatron", make_vocab(6))) == [[1, 2, 3], [], [4, 0]]


@pytest.mark.parametrize(
    "format, vocab, message",
    [
        ("nanogpt", make_vocab(2**16 + 1), "uint16"),
        ("llmc", list("abcdef"), "has none"),
        ("npy", make_vocab(6), "must be"),
    ],
)
def test_unrepresentable_exports_are_refused(tmp_path, format, vocab, message):
    with pytest.raises(CorpusError, match=message):
        export_corpus(write_corpus(DOCS, None, vocab), tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "out.idx").write_bytes(b"mine")
    with pytest.raises(CorpusError, match="out.idx exists"):
        export_corpus(write_corpus(DOCS, None, make_vocab(6)), tmp_path / "out", "megatron")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("out.idx", b"mine")]


@pytest.mark.parametrize("format", FORMATS)
def test_bad_imports_leave_nothing(tmp_path, format):
    def assert_refused(message, vocab):
        with pytest.raises(CorpusError, match=message):
            import_corpus(tmp_path / "out", tmp_path / "back", format, vocab)
        assert not (tmp_path / "back").exists()

    vocab = make_vocab(6)
    paths = export_corpus(write_corpus(DOCS, None, vocab), tmp_path / "out", format)
    assert_refused("Document 3: Id 5 .* outside the vocab", vocab[:5])
    assert_refused("list of tokens", "gpt2")
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1])
        assert_refused(path.name, vocab)
    for path in reversed(paths):
        path.unlink()
        assert_refused("No such file|There are no", vocab)


@pytest.mark.parametrize("format", FORMATS)
def test_an_eos_after_a_truncated_document_needs_learn_all(tmp_path, format):
    corpus, path = write_corpus(DOCS, None, make_vocab(6)), tmp_path / "tokens.bin"
    truncated = corpus.truncate(3, quiet=True)
    with pytest.raises(CorpusError, match="2 of 5 documents are truncated"):
        export_corpus(truncated, path, format)
    assert not list(tmp_path.iterdir())
    export_corpus(truncated[1:3], tmp_path / "uncut.bin", format)
    export_corpus(truncated, path, format, learn_all=True)
    assert to_lists(import_corpus(path, None, format, corpus.vocab)) == [doc[:3] for doc in DOCS]
