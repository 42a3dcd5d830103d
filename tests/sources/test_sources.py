import csv
import gzip
import hashlib
import io
import json
import os
import pickle
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.sources import file_source, limits
from fastai_compactlm.sources.factory import open_source
from fastai_compactlm.sources.formats.delimited import find_open_quote
from fastai_compactlm.sources.options import ReadOptions
from fastai_compactlm.sources.selection import Selection
from fastai_compactlm.sources.streams import SourceFile

EDGE_CASES = [
    "None",
    "NA",
    "007",
    "nan",
    'say "hi", then; go',
    "two\nlines\n\nmore",
    "tab\there",
    "Καλημέρα 你好",
    " pad ",
]
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])


def read_batches(source, *args, **options):
    partitions = [
        pickle.loads(pickle.dumps(partition)) for partition in open_source(source, *args, **options).iter_partitions()
    ]
    return [batch for partition in partitions for batch in partition.iter_batches()]


def read_texts(source, *args, **options):
    return [text for batch in read_batches(source, *args, **options) for text in batch.fields[0].to_pylist()]


def read_kept(source, name, **options):
    return [
        cell for batch in read_batches(source, keep_cols=[name], **options) for cell in batch.columns[0].to_pylist()
    ]


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def serialize_frame(frame, format):
    if format == "parquet":
        return frame.to_parquet(row_group_size=100)
    if format == "jsonl":
        return frame.to_json(orient="records", lines=True).encode()
    return frame.to_csv(index=False, sep="\t" if format == "tsv" else ",", lineterminator="\n").encode()


def compress_data(data, suffix):
    return pa.compress(data, {".gz": "gzip", ".zst": "zstd"}[suffix], asbytes=True) if suffix else data


@pytest.fixture(scope="module")
def frame(paragraphs):
    texts = EDGE_CASES + paragraphs * 3
    return pd.DataFrame({"id": [f"doc {number}" for number in range(len(texts))], "text": texts})


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl", "parquet"])
def test_every_table_format_gives_the_rows(tmp_path, frame, format, suffix):
    path = write_file(tmp_path / f"docs.{format}{suffix}", compress_data(serialize_frame(frame, format), suffix))
    assert read_texts(path) == list(frame.text)
    assert read_kept(path, "id") == list(frame.id)
    source = open_source(path)
    partitions = list(source.iter_partitions())
    assert len({partition.key for partition in partitions}) == len(partitions) > 2
    assert sum(partition.n_bytes for partition in partitions) == source.n_bytes == path.stat().st_size
    assert source.columns == ["id", "text"]


@pytest.mark.parametrize("name", ["docs.csv", "docs.jsonl", "docs.parquet"])
def test_workers_read_plain_files_themselves(tmp_path, frame, name):
    path = write_file(tmp_path / name, serialize_frame(frame, name.split(".")[1]))
    assert max(len(pickle.dumps(partition)) for partition in open_source(path).iter_partitions()) < 5000


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_plain_text_by_line_paragraph_and_file(tmp_path, paragraphs, suffix, newline):
    docs = [text.strip("\n") for text in paragraphs * 3]
    content = "\n \n\n".join(docs) + "\n"
    path = write_file(
        tmp_path / f"a.txt{suffix}", compress_data(("\ufeff" + content.replace("\n", newline)).encode(), suffix)
    )
    assert read_texts(path) == [line for line in content.split("\n") if line.strip()]
    assert read_texts(path, unit="paragraph") == docs
    assert read_texts(path, unit="file") == read_texts(tmp_path) == read_texts([path]) == [content]


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.text('a"\n,;é ', max_size=6)] * 2), max_size=8), st.integers(9, 30), st.booleans())
def test_csv_is_split_between_rows_at_any_block_size(tmp_path_factory, rows, size, crlf):
    content = io.StringIO()
    csv.writer(content, lineterminator="\n").writerows([("id", "text"), *rows])
    path = write_file(
        tmp_path_factory.getbasetemp() / "cut.csv", content.getvalue().replace("\n", "\r\n" if crlf else "\n")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_source, "iter_partition_sizes", lambda: repeat(size))
        assert list(zip(read_kept(path, "id"), read_texts(path), strict=True)) == [
            row for row in rows if row[1].strip()
        ]


@settings(max_examples=150)
@given(st.text("ab \n", max_size=40), st.integers(1, 9), st.sampled_from(["line", "paragraph"]), NEWLINES)
def test_text_does_not_depend_on_block_size(tmp_path_factory, content, size, unit, newline):
    path = write_file(tmp_path_factory.getbasetemp() / "cut.txt", content)
    complete = read_texts(path, unit=unit)
    assert "".join("".join(complete).split()) == "".join(content.split())
    write_file(path, content.replace("\n", newline))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_source, "iter_partition_sizes", lambda: repeat(size))
        assert read_texts(path, unit=unit) == complete


@settings(max_examples=500)
@given(st.text('a",\n', max_size=12))
def test_open_quote_agrees_with_csv_module(content):
    *_, last_row = csv.reader(io.StringIO(content + "\nend"))
    assert (find_open_quote(content.encode(), ",") < len(content)) == (last_row != ["end"])


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", '\ufeff"id","text"\n1,"a, b\nc"\n2,None\n'),
        ("a.csv", 'id,text\r\n1,"a, b\r\nc"\r\n2,None'),
        ("a.csv", 'id;text\n1;"a, b\nc"\n2;None\n'),
        ("a.csv", 'id\ttext\n1\t"a, b\nc"\n2\tNone\n'),
        ("a.csv", '"id, or key";"text"\n1;"a, b\nc"\n2;None\n'),
        ("A.CSV ", ' ID , Text \n1,"a, b\nc"\n2,None\n'),
        ("a.csv", '\n,\nid,text\n\n1,"a, b\nc"\n  \n,\n,,,\n2,None\n\n'),
        ("a.csv", 'id,text,,\n1,"a, b\nc",,\n2,None,,\n'),
        ("a.csv", '"the\nid",text\n1,"a, b\nc"\n2,None\n'),
        ("a.csv", 'text\n"a, b\nc"\nNone\n'),
        ("a.jsonl", '\ufeff{"Text ": "a, b\\nc"}\r\n\r\n{"Text ": null}\r\n{}\r\n{"Text ": "None"}'),
        ("a.csv", 'id,text\r1,"a, b\nc"\r2,None\r'),
        ("a.jsonl", '"a, b\\nc"\n"None"\n'),
    ],
)
def test_csv_and_jsonl_dialects(tmp_path, name, content):
    assert read_texts(write_file(tmp_path / name, content)) == ["a, b\nc", "None"]


@pytest.mark.parametrize("title", ["My reviews", "My reviews,", "My reviews, March, 2024"])
@pytest.mark.parametrize("text_col", ["text", 0])
def test_title_row_error_suggests_header(tmp_path, title, text_col):
    path = write_file(tmp_path / "a.csv", f"{title}\n\ntext,label\ngood,1\n")
    with pytest.raises(CorpusError, match="My reviews.*header=1"):
        read_texts(path, text_col)
    assert read_texts(path, text_col, header=1) == ["good"]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_single_column_needs_no_delimiter(tmp_path, frame, delimiter):
    frame[["text"]].to_csv(tmp_path / "a.csv", sep=delimiter, index=False, encoding="utf-8")
    assert read_texts(tmp_path / "a.csv") == list(frame.text)


def test_csv_options(tmp_path):
    path = write_file(tmp_path / "a.csv", '1|"open\n2|5" disk\n')
    assert read_texts(path, 1, header=None, delimiter="|", quoting=csv.QUOTE_NONE) == ['"open', '5" disk']
    [batch] = read_batches(write_file(path, "n,text\n007,\n8,b\n"), None, ["n"])
    assert batch.columns.to_pydict() == {"n": ["007", "8"]} and batch.columns.field(0).metadata == {b"untyped": b"1"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("name, content", [("a.csv", "text\r\nGrüße\r\n"), ("a.txt", "Grüße"), ("a.jsonl", '"Grüße"')])
def test_encodings(tmp_path, encoding, name, content):
    path = write_file(tmp_path / name, content.encode(encoding))
    assert read_texts(path, encoding=encoding) == read_texts(tmp_path, encoding=encoding) == ["Grüße"]
    if encoding != "utf-8-sig":
        with pytest.raises(CorpusError, match=rf"{name}, line \d, byte \d.*encoding="):
            read_texts(path)


ROW_COUNT = 30_000


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"a line of text\n" * ROW_COUNT + b"caf\xe9\n", "a.txt, line 30001, byte 450003.*encoding="),
        ("a.txt.gz", gzip.compress(b"a line of text\n" * ROW_COUNT + b"caf\xe9\n"), "a.txt.gz, line 30001"),
        ("a.txt.gz", gzip.compress(b"a line of text\n" * ROW_COUNT)[:-20], "Can't read .*a.txt.gz"),
        ("a.txt.zst", b"not compressed", "Can't read .*a.txt.zst"),
        ("a.csv", b"id,text\n" + b"1,some words\n" * ROW_COUNT + b"2,a,b\n", "line 30002: '2,a,b' has 3 cells, not 2"),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quote is never closed"),
        ("a.csv", b'id,"text\n1,a\n', "line 1: a quote is never closed"),
        ("a.jsonl", b'"a" "b"\n', "line 1: not JSON .Extra data"),
        ("a.csv", b"id,body\n1,a\n", "no column 'text'. Its columns are: 'id', 'body'"),
        ("a.csv", b"Text,TEXT\na,b\n", "more than one column 'text'"),
        ("a.jsonl", b'{"text": "ab"}\n' * ROW_COUNT + b'{"text": "a\n', "line 30001: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ["b"]}\n', "line 3: expected text"),
        ("a.jsonl", b'{"body": "a"}\n', "Its columns are: 'body'"),
        ("a.jsonl", b"[" * 100_000, "line 1.*limit of 500 levels"),
        ("a.parquet", b"text\nnot parquet\n", "Can't read .*a.parquet"),
        ("a.csv", b"", "no text"),
        ("a.csv", b"\n \n", "no text"),
        ("a.csv", b"id,text\n", "no text"),
        ("a.txt", b"\n \n", "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_report_location_and_leave_no_corpus(tmp_path, name, content, message):
    with pytest.raises(CorpusError, match=message):
        build_corpus(write_file(tmp_path / name, content), tmp_path / "corpus", tok="bytes", n_workers=1)
    assert not (tmp_path / "corpus" / "manifest.json").exists()


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("no/such.csv", {}, "such.csv: No such file"),
        ("no/such/*.csv", {}, "No file matches"),
        ("", {}, "Expected a path"),
        (["no_such_1.txt", "no_such_2.txt"], {}, "no_such_1.txt: No such file"),
        (7, {}, "not int"),
        ({"train": ["a"]}, {}, "dict of .'train'"),
        (["a", 7], {}, "row 1: expected a string"),
        ([[1, 2]], {}, "row 0: expected text"),
        (["a"], {"keep_cols": ["label"]}, "no column 'label'"),
        (pd.DataFrame({"text": [b"\xff"]}), {}, "row 0: the bytes are not UTF-8"),
        (__file__, {"encoding": "nope"}, "Unknown encoding"),
        (__file__, {"format": "xml"}, "format must be"),
        (__file__, {"delimiter": ", "}, "one ASCII character"),
    ],
)
def test_invalid_sources(source, options, message):
    with pytest.raises(CorpusError, match=message):
        read_texts(source, **options)


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "txt", "list"])
def test_document_size_limit(tmp_path, monkeypatch, format):
    def make_source(size):
        frame = pd.DataFrame({"text": ["a", "x" * size, "b"]})
        if format == "list":
            return list(frame.text)
        return write_file(
            tmp_path / f"a.{format}", "\n".join(frame.text) if format == "txt" else serialize_frame(frame, format)
        )

    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", 6 * 2**20)
    assert list(map(len, read_texts(make_source(6 * 2**20)))) == [1, 6 * 2**20, 1]
    for size in (6 * 2**20 + 1, 8 * 2**20):
        with pytest.raises(CorpusError, match=r"(line|row) \d.*limit of 6 MB"):
            read_texts(make_source(size))


def test_oversized_cell_error_reports_its_first_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2**20)
    with pytest.raises(CorpusError, match="a.csv, line 3: .*limit"):
        read_texts(write_file(tmp_path / "a.csv", 'id,text\n1,a\n2,"' + "a line\n" * 2**18 + '"\n'))


def test_oversized_file_is_refused_unread(tmp_path):
    os.truncate(write_file(tmp_path / "huge.txt", "a"), 2**36)
    with pytest.raises(CorpusError, match="huge.txt.*256 MB.*unit='line'"):
        read_texts(tmp_path)


def test_directories(tmp_path):
    for name in ("pos/b.txt", "pos/a.txt", "neg/deep/c.TXT", ".git/x.txt", "pos/.d.txt", "README.md", "photo.jpg"):
        write_file(tmp_path / name, f"in {name}")
    expected = ["neg/deep/c.TXT", "pos/a.txt", "pos/b.txt"]
    fingerprint = open_source(tmp_path).compute_fingerprint()
    build_corpus(tmp_path, tmp_path / "corpus", tok="bytes")
    write_file(tmp_path / "corpus" / "notes.txt", "no")
    write_file(tmp_path / "unfinished" / ".partial" / "x.txt", "no")
    (tmp_path / "pos" / "loop").symlink_to(tmp_path)
    assert open_source(tmp_path).compute_fingerprint() == fingerprint
    assert read_kept(tmp_path, "path") == expected and read_kept(tmp_path, "label") == ["deep", "pos", "pos"]
    assert read_texts(tmp_path, extensions="md") == ["in README.md"]
    assert read_texts(str(tmp_path / "pos" / "*.txt")) == ["in pos/a.txt", "in pos/b.txt"]
    with pytest.raises(CorpusError, match="is a corpus already"):
        read_texts(tmp_path / "corpus")
    with pytest.raises(CorpusError, match="no text files.*'.jpg'"):
        read_texts(tmp_path, format="csv")


def test_many_small_files_are_grouped_in_order(tmp_path):
    for number in range(1200):
        write_file(tmp_path / f"{number:04d}.jsonl", json.dumps({"text": f"doc {number}"}))
    assert 1 < len(list(open_source(tmp_path).iter_partitions())) < 5
    assert read_texts(tmp_path) == [f"doc {number}" for number in range(1200)]


def test_path_lists_are_distinguished_from_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [write_file(tmp_path / name, name.upper()) for name in ("my b.txt", "a[1].txt", "notes")]
    for source in (paths, list(map(str, paths)), iter(paths), [path.name for path in paths], pd.Series(paths)):
        assert read_texts(source) == ["MY B.TXT", "A[1].TXT", "NOTES"]
    for texts in (["notes", "are words too"], ["."], ["see a.txt", "or not"], ["https://example.com is down"], ["a\0"]):
        assert read_texts(texts) == texts
    assert read_texts(iter(["my b.txt"])) == ["my b.txt"]
    for ambiguous in (["my b.txt", "some words"], ["my c.txt"]):
        with pytest.raises(CorpusError, match="paths or of texts"):
            read_texts(ambiguous)


def test_python_objects(frame):
    import datasets

    texts, dataset = list(frame.text), datasets.Dataset.from_pandas(frame)
    arrays = [frame.text, frame.text.to_numpy(object), pa.array(texts), pa.table(frame), tuple(texts), iter(texts)]
    frames = [frame, frame.astype(object), frame.astype("category"), frame.set_index(frame.index[::-1])]
    records = [frame.to_dict("records"), frame.itertuples(), dataset, dataset.to_iterable_dataset()]
    for source in arrays + frames + records:
        assert read_texts(source) == texts
    assert read_texts(np.array(["a", "b"])) == ["a", "b"]
    assert read_texts(dataset.select([5, 2])) == [texts[5], texts[2]]
    uppercase = dataset.select([0]).with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert read_texts(uppercase) == ["NONE"]


def test_missing_and_non_string_cells():
    frame = pd.DataFrame(
        {"title": ["a", None, pd.NA, 1984, "\ud83d"], "body": [np.nan, "b", " \u3000", "", "c"], "n": range(5)}
    )
    [batch] = read_batches(frame, ["title", 1], ["n"])
    assert [field.to_pylist() for field in batch.fields] == [["a", "", "1984", "\ufffd"], ["", "b", "", "c"]]
    assert batch.columns["n"].to_pylist() == [0, 1, 3, 4] and batch.skipped.tolist() == [2]


def test_fingerprint_changes_with_content(tmp_path, frame):
    path = write_file(tmp_path / "a.csv", "text,n\nabc,1\n")
    source, stat = open_source(path), path.stat()
    before = source.compute_fingerprint()
    assert before == open_source(path).compute_fingerprint()
    assert before not in (
        open_source(path, keep_cols="n").compute_fingerprint(),
        open_source(path, header=None).compute_fingerprint(),
    )
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        os.utime(write_file(path, "text,n\nabd,1\n"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert open_source(path).compute_fingerprint() == source.compute_fingerprint() != before
    assert (
        open_source(frame).compute_fingerprint()
        == open_source(frame.copy()).compute_fingerprint()
        != open_source(frame[1:]).compute_fingerprint()
    )
    assert (
        len({open_source(texts).compute_fingerprint() for texts in (["ab", "c"], ["a", "bc"], ["ab", None, "c"])}) == 3
    )


def test_fingerprints_are_stable():
    "A corpus is reused only if its source's fingerprint is the one that it recorded."
    file = SourceFile("/data/a.csv", "a.csv", 9, "9 1 2 3")
    source = file_source.FileSource("a.csv", [file], ReadOptions(separator=re.compile("x")), Selection(keep=("n",)))
    assert source.compute_fingerprint()[:16] == "f8f821e88437f79f"
    assert open_source([{"text": "one", "n": 1}], keep_cols="n").compute_fingerprint()[:16] == "14a8914ca97247bf"


def test_file_modified_after_partitioning_is_refused(tmp_path):
    [partition] = open_source(path := write_file(tmp_path / "a.txt", "one\n")).iter_partitions()
    write_file(path, "another\n")
    with pytest.raises(CorpusError, match="changed while"):
        list(partition.iter_batches())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipe_is_read_once(tmp_path, frame):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[serialize_frame(frame, "csv")], daemon=True).start()
    assert open_source(pipe).compute_fingerprint() is None
    assert read_texts(pipe, format="csv") == list(frame.text)


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self):
        if "tagged" in self.path:
            with open(self.translate_path(self.path), "rb") as file:
                self.send_header("ETag", hashlib.sha256(file.read()).hexdigest())
        super().end_headers()

    def copyfile(self, source, outputfile):
        outputfile.write(source.read(20) if "broken" in self.path else source.read())

    def log_message(self, *args):
        pass


@pytest.fixture
def url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.parquet", "a.tsv.zst"])
def test_urls(tmp_path, url, frame, name):
    _, format, *suffix = name.split(".")
    write_file(tmp_path / name, compress_data(serialize_frame(frame, format), "".join(f".{end}" for end in suffix)))
    assert read_texts(f"{url}/{name}?token=secret") == list(frame.text)
    source = open_source(f"{url}/{name}?token=secret")
    assert source.name == f"{url}/{name}" and source.compute_fingerprint() is None


def test_urls_in_a_parallel_build(tmp_path, url, frame):
    for number in range(3):
        write_file(tmp_path / "texts" / f"{number}.txt", frame.text.str.cat())
    for source in (f"{url}/texts/", f"{url}/texts/*.txt", [f"{url}/texts/{number}.txt" for number in range(3)]):
        corpus = build_corpus(source, tok="bytes", n_workers=2)
        assert [text.text for text in corpus] == [frame.text.str.cat()] * 3


def test_url_versions_and_failures(tmp_path, url, monkeypatch):
    for content in ("one", "two"):
        write_file(tmp_path / "tagged.txt", content)
        assert build_corpus(f"{url}/tagged.txt", tmp_path / "corpus", tok="bytes")[0].text == content
    assert (
        open_source(f"{url}/tagged.txt").compute_fingerprint()
        == open_source(f"{url}/tagged.txt").compute_fingerprint()
        is not None
    )
    with pytest.raises(CorpusError, match="Can't read .*gone.csv"):
        read_texts(f"{url}/gone.csv")
    write_file(tmp_path / "broken.txt", "a line of text\n" * 100)
    monkeypatch.setattr("fastai_compactlm.core.network.BACKOFF_SECONDS", (0, 0))
    with pytest.raises(CorpusError, match="Can't read .*broken.txt"):
        read_texts(f"{url}/broken.txt")


def test_other_file_systems(frame):
    import fsspec

    fsspec.filesystem("memory").pipe("/compactlm/docs/a.parquet", serialize_frame(frame, "parquet"))
    assert read_texts("memory://compactlm/docs") == read_texts("memory://compactlm/*/a.parquet") == list(frame.text)


def test_parquet_variants(tmp_path, frame):
    frame.to_parquet(tmp_path / "a.parquet.gz", compression="gzip")
    assert read_texts(tmp_path / "a.parquet.gz") == list(frame.text)
    table = pa.table({"text": pa.array(["a", None, "b"]).dictionary_encode(), "meta": [{"n": 1}, None, {"n": 3}]})
    pq.write_table(table, tmp_path / "b.parquet")
    assert read_kept(tmp_path / "b.parquet", "meta") == [{"n": 1}, {"n": 3}]


@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl"])
def test_cr_line_ends_are_split_points(tmp_path, suffix):
    path = write_file(tmp_path / f"a.{suffix}", '"text"\r' * 300_000)
    assert max(partition.n_bytes for partition in open_source(path).iter_partitions()) < 2**20
    write_file(path, b'"text"\r' * 50_000 + b'"caf\xe9"\r')
    with pytest.raises(CorpusError, match="line 50001"):
        read_texts(path)


@pytest.mark.parametrize("storage", ["dictionary", "delta", "category", "gzip"])
def test_repeated_long_texts_are_read_in_bounded_memory(tmp_path, storage):
    indices = [0] * 20 + [1] * 400
    source = table = pa.table({"text": pa.array(["short", "long " * 100_000]).take(indices)})
    if storage == "category":
        source = pd.DataFrame({"text": pd.Categorical.from_codes(indices, ["short", "long " * 100_000])})
    elif storage == "gzip":
        source = [write_file(tmp_path / "a.txt.gz", gzip.compress(b"long " * 100_000))] * 400
    else:
        delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if storage == "delta" else {}
        pq.write_table(table, source := tmp_path / "a.parquet", **delta)
    del table
    before, peak, size = pa.total_allocated_bytes(), 0, 0
    for partition in open_source(source).iter_partitions():
        for batch in partition.iter_batches():
            peak, size = max(peak, pa.total_allocated_bytes() - before), size + batch.fields[0].nbytes
    assert size > 200e6 and peak < 120e6


def test_labels_stay_aligned_through_a_build(tmp_path, frame):
    frame = frame.assign(n=range(len(frame)), text=frame.text.mask(frame.index % 7 == 3))
    for source in (
        frame,
        *(write_file(tmp_path / f"a.{kind}", serialize_frame(frame, kind)) for kind in ("csv", "jsonl")),
    ):
        corpus = build_corpus(source, tok="bytes", keep_cols=["n"], n_workers=2)
        assert [text.text for text in corpus] == list(frame.text[corpus.column("n")])
        assert corpus.skipped.tolist() == list(range(3, len(frame), 7))
