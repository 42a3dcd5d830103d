"JSON files, archives, Arrow files, workbooks and separated text: each gives what the same rows give as a list."

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import re
import tarfile
import threading
import tracemalloc
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import datasets
import fsspec
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from compression import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.sources import file_source
from fastai_compactlm.sources.factory import open_source
from fastai_compactlm.sources.formats.text import DocumentSplitter

TEXTS = [f'{n}: say "hi\\", [then] {{go}}\n\nΚαλημέρα 🙂' + " and on" * (n % 7) for n in range(300)]
FRAME = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS, "label": [["neg", "pos"][n % 2] for n in range(300)]})
ORIENTS = ["records", "columns", "index", "split", "table"]


@pytest.fixture(autouse=True)
def use_small_partitions(monkeypatch):
    monkeypatch.setattr(file_source, "iter_partition_sizes", lambda: repeat(3000))


def read_column(source, text_col="text", keep=None, **options):
    "The texts of `source`, or its column `keep`, from parts that have been through a pickle."
    opened = open_source(source, text_col, keep, **options)
    partitions = [pickle.loads(pickle.dumps(partition)) for partition in opened.iter_partitions()]
    assert sum(partition.n_bytes for partition in partitions) <= (opened.n_bytes or 2**60)
    batches = [batch for partition in partitions for batch in partition.iter_batches()]
    return [cell for batch in batches for cell in (batch.columns[0] if keep else batch.fields[0]).to_pylist()]


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def make_zip(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def make_tar(members, links=()):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
        for name, kind, target in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            archive.addfile(info)
    return data.getvalue()


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def make_arrow(frame, writer=pa.ipc.new_stream, rows=70, **options):
    table = pa.table(frame)
    with writer(sink := pa.BufferOutputStream(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, rows)
    return sink.getvalue().to_pybytes()


JSONL = FRAME.to_json(orient="records", lines=True)
FILES = {f"{orient}.json": FRAME.to_json(orient=orient).encode() for orient in ORIENTS} | {
    "lines.json": JSONL.encode(),
    "forgot_lines.jsonl": FRAME.to_json().encode(),
    "lists.json": json.dumps(FRAME.to_dict("list")).encode(),
    "wrapped.JSON": json.dumps({"version": 2, "tags": ["a"], "rows": FRAME.to_dict("records")}).encode(),
    "columns.json.gz": gzip.compress(FRAME.to_json().encode()),
    "array.json.xz": lzma.compress(FRAME.to_json(orient="records").encode()),
    "two_frames.jsonl.zst": zstd.compress(JSONL[:999].encode()) + zstd.compress(JSONL[999:].encode()),
    "hinted.csv": b"\xef\xbb\xbfsep=;\r\n" + FRAME.to_csv(sep=";").encode(),
    "stream.arrow": make_arrow(FRAME),
    "file.Feather": make_arrow(FRAME, pa.ipc.new_file, compression="zstd"),
    "stream.arrow.gz": gzip.compress(make_arrow(FRAME)),
    "book.XLSX": make_workbook(Notes=[["About"], ["none"]], Data=[list(FRAME), *FRAME.values.tolist()]),
    "tables.ZIP": make_zip(
        {"d/2.csv": FRAME[99:].to_csv(), "d/1.parquet": FRAME[:99].to_parquet(), "d/LICENSE": "MIT"}
    ),
    "tables.tgz": gzip.compress(make_tar({"./b.json": FRAME[99:].to_json(), "./a.json": FRAME[:99].to_json()})),
    "nested.tar.bz2": bz2.compress(make_tar({"inner.zip": make_zip({"a.jsonl.gz": gzip.compress(JSONL.encode())})})),
    "not_zipped.tar.gz": make_tar({"a.arrow": make_arrow(FRAME)}),
}


@pytest.fixture(scope="module")
def http_directory(tmp_path_factory):
    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    directory = tmp_path_factory.mktemp("served")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", FILES)
def test_every_format_from_paths_and_urls(name, tmp_path, http_directory):
    path = write_file(http_directory[0] / name, FILES[name])
    fsspec.filesystem("memory").pipe(f"/formats/{name}", FILES[name])
    urls = [] if name == "forgot_lines.jsonl" else [f"{http_directory[1]}/{name}", f"memory://formats/{name}"]
    for source in path, *urls:
        assert read_column(source) == TEXTS
    assert read_column(path, keep="label") == FRAME.label.tolist()
    assert {"id", "text", "label"} <= set(open_source(path).columns)
    for copy in "ab":
        write_file(tmp_path / f"{copy}{name}", FILES[name])
    assert read_column(tmp_path) == read_column(tmp_path / "*") == TEXTS * 2
    with pytest.raises(CorpusError, match="no column 'body'.*'text'"):
        read_column(path, "body")


@pytest.mark.parametrize("name", FILES)
def test_truncated_file_is_refused(name, tmp_path):
    with pytest.raises(CorpusError, match=re.escape(name)):
        read_column(write_file(tmp_path / name, FILES[name][: len(FILES[name]) // 2 + 11]))


@pytest.mark.parametrize("name", ["records.json", "columns.json", "stream.arrow", "book.XLSX", "tables.tgz"])
def test_reuse_and_resume(name, tmp_path, monkeypatch):
    path, build = write_file(tmp_path / name, FILES[name]), partial(build_corpus, dest=tmp_path / "corpus", tok="bytes")
    keys = [partition.key for partition in open_source(path).iter_partitions()]
    assert keys == [partition.key for partition in open_source(path).iter_partitions()] and len(set(keys)) == len(keys)
    assert [text.text for text in build(path, n_workers=2)] == TEXTS
    with monkeypatch.context() as patch:
        patch.delattr(file_source.FileSource, "iter_partitions")
        assert len(build(path)) == len(TEXTS)
    assert build(path, text_col="label")[1].text == "pos"


# JSON


@pytest.mark.parametrize("orient", ORIENTS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_bom_and_crlf(orient, encoding, tmp_path):
    text = "\n" + FRAME.rename(columns=str.upper).to_json(orient=orient, indent=2, force_ascii=False) + "\n\n"
    assert (
        read_column(write_file(tmp_path / "a.json", text.replace("\n", "\r\n").encode(encoding)), encoding=encoding)
        == TEXTS
    )


@pytest.mark.parametrize("orient", ORIENTS)
@pytest.mark.parametrize("index", [list("abc"), [7, 3, 5]])
def test_json_with_any_index_and_nulls(orient, index, tmp_path):
    frame = pd.DataFrame({"text": [None, "b", "c"], "n": [1, 2, 3]}, index)
    assert read_column(path := write_file(tmp_path / "a.json", frame.to_json(orient=orient)), keep="n") == [2, 3]
    assert read_column(write_file(path, frame[1:2].to_json(orient=orient))) == ["b"]


@pytest.mark.parametrize("orient", ["records", "index", "split", "table"])
def test_json_of_a_series(orient, tmp_path):
    assert read_column(write_file(tmp_path / "a.json", FRAME.text.to_json(orient=orient))) == TEXTS


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "values"])
def test_json_columns_by_index(orient, tmp_path):
    assert read_column(write_file(tmp_path / "a.json", FRAME.to_json(orient=orient)), 1) == TEXTS


@pytest.mark.parametrize("orient", ORIENTS)
@pytest.mark.parametrize("cell", [[{"role": "user", "content": "Hi"}], [1, 2]])
def test_json_with_structures(orient, cell, tmp_path):
    def read_cells(path):
        return [
            json.loads(it) if isinstance(it, str) else it for it in read_column(path, "messages", structured="messages")
        ]

    assert (
        read_cells(write_file(tmp_path / "a.json", pd.DataFrame({"messages": [cell] * 3}).to_json(orient=orient)))
        == [cell] * 3
    )
    assert read_cells(write_file(tmp_path / "one.json", json.dumps({"messages": cell}, indent=1))) == [cell]
    assert read_cells(write_file(tmp_path / "bare.json", json.dumps([cell, cell]))) == [cell] * 2
    assert read_cells(write_file(tmp_path / "bare.jsonl", f"{json.dumps(cell)}\n" * 2)) == [cell] * 2


@pytest.mark.parametrize("orient", ORIENTS)
def test_json_of_conversations_names_chat_col(orient, tmp_path):
    frame = pd.DataFrame({"conversations": [[{"from": "human", "value": "Hi"}]] * 2})
    with pytest.raises(CorpusError, match="chat_col='conversations'"):
        read_column(write_file(tmp_path / "a.json", frame.to_json(orient=orient)))


@pytest.mark.parametrize("indent", [None, 2])
def test_json_files_of_one_record_each(indent, tmp_path):
    for number, text in enumerate(TEXTS[:3]):
        record = {"text": text, "doc": {"body": text}, "links": [{"text": "not this"}]}
        write_file(tmp_path / f"{number}.json", json.dumps(record, indent=indent))
    assert read_column(tmp_path) == read_column(tmp_path, "doc.body") == TEXTS[:3]


def test_json_lines_with_a_long_first_line(tmp_path):
    assert read_column(write_file(tmp_path / "a.json", json.dumps({"text": "x" * 2**17}) + "\n" + JSONL)) == [
        "x" * 2**17,
        *TEXTS,
    ]


def test_json_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[FILES["columns.json"]], daemon=True).start()
    assert read_column(pipe, format="json") == TEXTS


VALUES = st.recursive(
    st.text('a"\\,:[]{}é\n') | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('",}'), inner),
    max_leaves=4,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.text('a"\\,:[]{}é'), VALUES), max_size=6), st.integers(1, 40), st.sampled_from([None, 1]))
def test_json_is_split_between_items_at_any_read_size(tmp_path_factory, rows, size, indent):
    records = [{"other": other, "text": f"x{text}"} for text, other in rows]
    path = write_file(tmp_path_factory.getbasetemp() / "cut.json", json.dumps([*records, {"text": "z"}], indent=indent))
    file_source.iter_partition_sizes = lambda: repeat(size)
    assert read_column(path) == [record["text"] for record in records] + ["z"]


@pytest.mark.parametrize(
    "text, message",
    [
        ('[{"text": "a"},\n{"text": "b"},\n]', "line 2: not JSON.*trailing comma"),
        ("[" + '{"text": "a"},\n' * 999 + "{'text': 'b'}]", "line 1000: not JSON"),
        ("[" + '{"text": "a"},\n' * 999 + '{"text": [1]}]', "row 999: expected text"),
        ('[{"text": "a"}][{"text": "b"}]', "the file goes on"),
        ('{"0": {"text": "a"}, "0": {"text": "b"}}', "the same key"),
        ('{"text": {"0": "a", "1": "b"}, "n": {"1": 1, "0": 0}}', "don't have the same rows"),
        ('{"text": ["a", "b"], "n": [1]}', "don't have the same rows"),
        ('{\n"text": "a"\n}\n{\n"text": "b"\n}', "one whole object on each line"),
        ('{"body": "a", "title": "b"}', "no column 'text'"),
        ("[]", "holds no text"),
        ("{}", "holds no text|no column"),
    ],
    ids=lambda value: value[-20:],
)
@pytest.mark.parametrize("suffix", [".json", ".json.gz"])
def test_invalid_json(text, message, suffix, tmp_path):
    path = write_file(tmp_path / f"a{suffix}", gzip.compress(text.encode()) if "gz" in suffix else text)
    with pytest.raises(CorpusError, match=message):
        build_corpus(path, tok="bytes", keep_cols="n" if '"n"' in text else None)


@pytest.mark.parametrize("orient", ["records", "columns", "index"])
def test_json_is_read_in_bounded_memory(orient, tmp_path):
    path = write_file(tmp_path / "a.json", pd.DataFrame({"text": ["word " * 400] * 20_000}).to_json(orient=orient))
    read_column(write_file(tmp_path / "small.json", FILES["records.json"]))
    file_source.iter_partition_sizes = lambda: repeat(2**18)
    tracemalloc.start()
    try:
        row_count = sum(
            len(batch.fields[0])
            for partition in open_source(path).iter_partitions()
            for batch in partition.iter_batches()
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row_count == 20_000 and peak < path.stat().st_size / 3


def test_zstd_long_window(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = compressor.compress(JSONL.encode()) + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(data)
    assert read_column(write_file(tmp_path / "a.jsonl.zst", data)) == TEXTS


# Archives

REVIEWS = {
    "imdb/pos/10.txt": "Fine.\r\n",
    "imdb/README.txt": "About",
    "imdb/pos/2.TXT": "\ufeffA joy.",
    "imdb/neg/é.txt": "Dull. " * 2**15,
    "imdb/.git/a.txt": "no",
    "__MACOSX/imdb/a.txt": "no",
}


@pytest.mark.parametrize("name, make_archive", [("a.zip", make_zip), ("a.tar", make_tar)])
def test_archive_matches_extracted_directory(name, make_archive, tmp_path):
    for member, text in REVIEWS.items():
        write_file(tmp_path / "folder" / member, text)
    path, directory = write_file(tmp_path / name, make_archive(REVIEWS)), tmp_path / "folder"
    for options in {}, {"keep": "label"}, {"unit": "line"}, {"extensions": "txt"}:
        assert read_column(path, **options) == read_column(directory / "imdb", **options)
    for inside in "imdb/pos", "**/*0.txt", "imdb/pos/10.txt":
        assert read_column(path / inside) == read_column(directory / inside)
    assert read_column(path, keep="path") == ["imdb/neg/é.txt", "imdb/pos/10.txt", "imdb/pos/2.TXT"]
    assert read_column(write_file(tmp_path / "download", make_archive(REVIEWS)), format=name[2:]) == read_column(path)
    for source in path, [path, path]:
        with pytest.raises(CorpusError, match="delimiter=';' is for csv"):
            read_column(source, delimiter=";")
    with pytest.raises(CorpusError, match="has no 'test'"):
        read_column(path / "test")


@pytest.mark.parametrize("name, make_archive", [("a.zip", make_zip), ("a.tar", make_tar)])
def test_member_is_never_written_by_its_name(name, make_archive, tmp_path):
    path = write_file(tmp_path / "in" / name, make_archive({"../up.txt": "one", f"{tmp_path}/zero.txt": "two"}))
    assert sorted(text.text for text in build_corpus(path, tmp_path / "in" / "corpus", tok="bytes")) == ["one", "two"]
    assert not list(tmp_path.rglob("*.txt"))


def test_links_in_an_archive(tmp_path):
    links = [("d/b.txt", tarfile.LNKTYPE, "d/a.txt"), ("d/c.txt", tarfile.SYMTYPE, "b.txt")]
    assert read_column(write_file(tmp_path / "a.tar", make_tar({"d/a.txt": "one"}, links))) == ["one"] * 3
    outside = [("b.txt", tarfile.SYMTYPE, str(write_file(tmp_path / "other.txt", "two")))]
    with pytest.raises(CorpusError, match="a link to a file that isn't in the archive"):
        read_column(write_file(tmp_path / "a.tar", make_tar({"a.txt": "one"}, outside)))


def test_tar_that_ends_between_members_is_refused(tmp_path):
    complete = make_tar({"a.txt": "one", "b.txt": "two"})
    zero_ended = make_tar({"a.txt": "one", "b.bin": bytes(1024), "c.txt": "two"})[:2560]
    for data in (
        zero_ended,
        complete[:1024],
        complete[:1100],
        complete[:1024] + b"?" + complete[1025:],
        complete + complete,
    ):
        with pytest.raises(CorpusError, match="truncated or damaged"):
            read_column(write_file(tmp_path / "a.tar", data))


def test_error_names_the_member_and_the_line(tmp_path):
    with pytest.raises(CorpusError, match="a.zip/d/b.jsonl, line 3001: not JSON"):
        read_column(write_file(tmp_path / "a.zip", make_zip({"d/b.jsonl": JSONL * 10 + "oops"})))


def test_encrypted_zip_is_refused(tmp_path):
    data = bytearray(make_zip({"a.txt": "one"}))
    data[data.find(b"PK\x01\x02") + 8] |= 1
    with pytest.raises(CorpusError, match="a.zip: it is encrypted"):
        read_column(write_file(tmp_path / "a.zip", bytes(data)))


def test_archives_written_by_pandas(tmp_path):
    for name, options in {"a.csv.zip": {}, "a.zip": {"format": "csv"}, "a.csv.tar.gz": {}}.items():
        FRAME.to_csv(tmp_path / name)
        assert read_column(tmp_path / name, **options) == TEXTS


# Saved datasets and workbooks


def test_saved_dataset_is_its_listed_files(tmp_path):
    dataset = datasets.Dataset.from_pandas(FRAME)
    dataset.save_to_disk(tmp_path / "saved", num_shards=3)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    assert len(list(tmp_path.glob("saved/*.arrow"))) > 2
    members = {f"saved/{path.name}": path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    fsspec.filesystem("memory").pipe({f"/{name}": data for name, data in members.items()})
    for source in tmp_path / "saved", "memory://saved", write_file(tmp_path / "saved.zip", make_zip(members)):
        assert read_column(source) == TEXTS
    (tmp_path / "saved" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(CorpusError, match="incomplete dataset"):
        read_column(tmp_path / "saved")


def test_splits_are_not_read_as_one(tmp_path):
    dataset = datasets.Dataset.from_pandas(FRAME)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "two")
    assert read_column(tmp_path / "one") == read_column(tmp_path / "two" / "train") == TEXTS
    with pytest.raises(CorpusError, match="several splits.*two/train"):
        read_column(tmp_path / "two")


def test_workbook_with_title_and_blank_rows(tmp_path):
    rows = [[], [None, "Reviews of May"], [], [None, " Text", "n"], [None, "007", 1], [], [None, 2.5], [None, 3, 3]]
    path = write_file(tmp_path / "a.xlsx", make_workbook(Data=rows, Empty=[]))
    with pytest.raises(CorpusError, match="'Reviews of May'.*header=1"):
        read_column(path)
    assert read_column(path, header=1) == ["007", "2.5", "3"] and read_column(path, keep="n", header=1) == [1, None, 3]
    assert read_column(write_file(path, make_workbook(A=[["one"], ["two"]], B=[["x"]])), 0, header=None, sheet=0) == [
        "one",
        "two",
    ]
    with pytest.raises(CorpusError, match=r"no sheet 'C'.*\['A', 'B'\]"):
        read_column(path, sheet="C")


def test_copy_in_another_format_is_not_read_twice(tmp_path):
    for name, data in {
        "a.jsonl": JSONL,
        "a.xlsx": FILES["book.XLSX"],
        "~$a.xlsx": "lock",
        "b.arrow": make_arrow(FRAME),
    }.items():
        write_file(tmp_path / name, data)
    with pytest.raises(CorpusError, match="copies of each other: 'a.jsonl', 'a.xlsx'"):
        read_column(tmp_path)
    assert read_column(tmp_path, extensions=["jsonl", "arrow"]) == TEXTS * 2


# Separators


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("separator", ["<|endoftext|>", "\n<|endoftext|>\n", re.compile(r"<\|endoftext\|>")])
def test_marker_separators(separator, newline, tmp_path):
    text = "\ufeff<|endoftext|>\n" + "\n\n<|endoftext|> \n".join(TEXTS)
    write_file(tmp_path / "b.txt", "alone")
    assert read_column(write_file(tmp_path / "a.txt", text.replace("\n", newline)), separator=separator) == TEXTS
    assert read_column(tmp_path, separator=separator) == [*TEXTS, "alone"]


@pytest.mark.parametrize(
    "pattern", [r"^ = [^=].* = $", r" = [^=].* = ", r"(?m)^(?= = [^=])", r"\n(?= = [^=])", r"\n = [^=\n]+ = \n"]
)
def test_title_patterns_start_documents(pattern, tmp_path):
    articles = [f" = Title {n} = \n \n = = Part = = \n So x = 1 and y = 2 . " for n in range(400)]
    assert (
        read_column(write_file(tmp_path / "wiki.raw", "\n \n".join(articles)), separator=re.compile(pattern))
        == articles
    )


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(["", " ", "---", "# a", "b --- c", "d<s>e"]), max_size=30),
    st.sampled_from(["---", "\n\n", *map(re.compile, ["^# ", "-+", r"\n\n\n", "<s>", "^(?=#)", "$"])]),
    st.integers(1, 5),
)
def test_separator_is_found_at_any_read_size(lines, separator, step):
    lines = [line + "\n" for line in lines]
    complete, splitter = (
        DocumentSplitter(separator).add_lines("".join(lines), is_last=True),
        DocumentSplitter(separator),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastai_compactlm.sources.formats.text._CONTEXT_LENGTH", 12)
        docs = [
            doc
            for index in range(0, len(lines), step)
            for doc in splitter.add_lines("".join(lines[index : index + step]))
        ]
        assert docs + splitter.add_lines("", is_last=True) == complete
    assert re.findall("[a-e#]", b"".join(complete).decode()) == re.findall("[a-e#]", "".join(lines))


def test_invalid_separators(tmp_path):
    path = write_file(tmp_path / "a.txt", "one<|endoftext|>two\n")
    for options, message in [
        ({"separator": "<|endoftext|>"}, "only inside lines"),
        ({"separator": ""}, "must be a line"),
        ({"separator": "x", "unit": "line"}, "only one"),
        ({"separator": "x", "format": "csv"}, "is for text files"),
    ]:
        with pytest.raises(CorpusError, match=message):
            read_column(path, **options)
    patterns = [re.compile("x" * 300 + end) for end in "ab"]
    assert len({open_source(path, separator=pattern).compute_fingerprint() for pattern in patterns}) == 2
