"Every part of a source is read, or skipped by a documented rule, or named in an error. Every option acts."

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from compression import zstd
from hypothesis import given, settings
from hypothesis import strategies as st
from test_formats import make_arrow, make_tar, make_workbook, make_zip, read_column, write_file

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.sources.selection import make_unique_names

ONE, TWO = '{"text": "one"}\n', '{"text": "two"}\n'


@pytest.fixture(params=["directory", "zip", "tar", "url"])
def make_tree(request, tmp_path):
    "A function that stores files as one kind of tree, and returns its location."

    def store_files(files):
        files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        if request.param == "url":
            root = f"memory://{tmp_path.name}"
            fsspec.filesystem("memory").pipe({f"{root}/{name}": data for name, data in files.items()})
            return root
        if request.param == "directory":
            for name, data in files.items():
                write_file(tmp_path / name, data)
            return str(tmp_path)
        return str(
            write_file(tmp_path / f"data.{request.param}", (make_zip if request.param == "zip" else make_tar)(files))
        )

    return store_files


# Directories, archives and globs


@pytest.mark.parametrize(
    "name",
    ["part2.json", "part1.json", "part2.md", "part2.zip", "part2.dat", "part2", "more/part2.xls", "part1.jsonl.1"]
    + ["part2.jsonl.lz4", "part2.pdf", "citation_test.json", "authors.json"],
)
def test_file_that_would_not_be_read_is_reported(make_tree, name):
    with pytest.raises(CorpusError, match=rf"take 'part1.jsonl', and leave out '{name}'.*extensions=\['jsonl'\]"):
        read_column(make_tree({"part1.jsonl": ONE * 60, name: TWO}))


def test_extensions_reads_both_json_formats(make_tree):
    source = make_tree({"part1.jsonl": ONE * 60, "part2.json": json.dumps([{"text": "two"}] * 40)})
    assert (
        read_column(source, extensions=["json", "jsonl"])
        == read_column(source, format="json")
        == ["one"] * 60 + ["two"] * 40
    )
    assert read_column(source, extensions="jsonl") == ["one"] * 60


def test_format_does_not_filter_files(make_tree):
    with pytest.raises(CorpusError, match="leave out 'b.tsv'"):
        read_column(make_tree({"a.csv": "text\none", "b.tsv": "text\ntwo"}), format="csv")


def test_scripts_that_outnumber_the_text_files_are_reported(make_tree):
    with pytest.raises(CorpusError, match="leave out 'a.py', 'b.py'"):
        read_column(make_tree({"notes.txt": "one", "a.py": "two", "b.py": "two"}))


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx", "a.arrow", "a.jsonl.gz"])
def test_files_with_one_stem_are_neither_dropped_nor_duplicated(make_tree, name):
    source = make_tree({"a.jsonl": ONE, name: gzip.compress(TWO.encode())})
    with pytest.raises(CorpusError, match=f"copies of each other.*'{name}'"):
        read_column(source)
    if name.endswith(".gz"):
        assert read_column(source, extensions="jsonl.gz") == read_column(source, extensions="gz") == ["two"]


def test_shards_of_several_splits_are_not_joined(make_tree):
    source = make_tree({"data/train-00000-of-00001.jsonl": ONE, "data/test-00000-of-00001.jsonl": TWO})
    with pytest.raises(CorpusError, match="several splits.*test-00000"):
        read_column(source)
    assert read_column(f"{source}/**/*train*") == ["one"]


def test_saved_dataset_does_not_hide_other_files(make_tree):
    pd.DataFrame({"text": ["one"]}).to_feather(shard := io.BytesIO())
    state = json.dumps({"_data_files": [{"filename": "data.arrow"}]})
    files = {"state.json": state, "data.arrow": shard.getvalue(), "cache-1.arrow": "stale", "more/a.jsonl": TWO}
    assert read_column(make_tree(files | {"dataset_info.json": "{}"})) == ["one", "two"]


def test_only_a_real_corpus_is_skipped(make_tree, tmp_path_factory):
    build_corpus(["old"], directory := tmp_path_factory.mktemp("corpus"), tok="bytes", n_workers=0)
    files = {f"corpus/{path.name}": path.read_bytes() for path in directory.iterdir() if path.is_file()}
    files |= {"a/manifest.json": '{"for": "compactlm"}', "a/a.jsonl": ONE, "b.partial/b.jsonl": TWO}
    source = make_tree(files)
    assert read_column(source) == ["one", "two"]
    with pytest.raises(CorpusError, match="is a corpus already"):
        read_column(f"{source}/corpus")


@pytest.mark.parametrize("pattern", ["*", "*.jsonl"])
def test_directory_that_a_glob_matches_is_reported(make_tree, pattern):
    source = make_tree({"a.jsonl": ONE, "b.jsonl/part-0.jsonl": TWO})
    with pytest.raises(CorpusError, match="matches directories.*b.jsonl"):
        read_column(f"{source}/{pattern}")
    assert (
        read_column(f"{source}/**")
        == read_column(f"{source}/**/*")
        == read_column(f"{source}/**/*.jsonl")
        == ["one", "two"]
    )


def test_broken_link_that_a_glob_matches_is_reported(tmp_path):
    write_file(tmp_path / "a.jsonl", ONE)
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "absent")
    with pytest.raises(CorpusError, match="Can't read .*b.jsonl"):
        read_column(tmp_path / "*.jsonl")


def test_unreadable_directory_under_a_glob_is_reported(tmp_path, monkeypatch):
    for name in "ab":
        write_file(tmp_path / name / "a.jsonl", ONE)
    monkeypatch.setattr(os, "access", lambda path, mode: not path.endswith(f"b{os.sep}"))  # root can read anything
    with pytest.raises(CorpusError, match="Can't read .*b.: Permission denied"):
        read_column(tmp_path / "*" / "*.jsonl")


@pytest.mark.parametrize("name, make_archive", [("a.zip", make_zip), ("a.tar", make_tar)])
def test_members_with_one_name_are_refused(tmp_path, name, make_archive):
    with pytest.raises(CorpusError, match="several members named 'a.txt'"):
        read_column(write_file(tmp_path / name, make_archive({"a.txt": "one", "./a.txt": "two"})))


def test_concatenated_archives_are_refused(tmp_path):
    with pytest.raises(CorpusError, match="concatenated"):
        read_column(write_file(tmp_path / "a.zip", make_zip({"a.txt": "one"}) + make_zip({"b.txt": "two"})))
    with pytest.raises(CorpusError, match="damaged"):
        read_column(
            write_file(tmp_path / "a.tar", make_tar({"a.txt": "one"}) + bytes(2**21) + make_tar({"b.txt": "two"}))
        )


@pytest.mark.parametrize("texts", [("one", "two"), ("one", "two" * 999), ("one" * 999, "two")], ids=["equal", "<", ">"])
@pytest.mark.parametrize("options", [{}, {"write_page_index": True}, None], ids=["parquet", "page index", "arrow"])
def test_concatenated_columnar_files_are_refused(tmp_path, texts, options):
    def serialize_text(text):
        frame = pd.DataFrame({"text": [text]})
        return make_arrow(frame, pa.ipc.new_file) if options is None else frame.to_parquet(compression=None, **options)

    path = tmp_path / ("a.arrow" if options is None else "a.parquet")
    assert read_column(write_file(path, serialize_text(texts[0]))) == [texts[0]]
    with pytest.raises(CorpusError, match="concatenated"):
        read_column(write_file(path, b"".join(map(serialize_text, texts))))


# Compressed streams


@pytest.mark.parametrize("suffix, codec", [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_every_compressed_stream_is_read_or_refused(tmp_path, suffix, codec):
    path, first, second = tmp_path / f"a.txt.{suffix}", codec.compress(b"one\n"), codec.compress(b"two\n" * 50_000)
    assert read_column(write_file(path, first + second)) == ["one"] + ["two"] * 50_000
    for data in b"", first + b"appended text\n", first + b"X" + second[1:], first + second[:1], first + second[:-3]:
        with pytest.raises(CorpusError, match=f"Can't read .*{path.name}"):
            read_column(write_file(path, data))
    if codec is not zstd:
        assert read_column(write_file(path, first + bytes(2**17) + first + bytes(4))) == ["one", "one"]


# JSON


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.jsonl", ONE + '{"text": "two", "text": "three"}'),
        ("a.json", '[{"doc": {"text": "one", "text": "two"}, "text": "three"}]'),
        ("a.json", '{"data": [{"text": "one"}], "data": [{"text": "two"}]}'),
        ("a.json", '{"text": ["one"], "text": ["two"]}'),
    ],
)
def test_duplicate_key_is_refused(tmp_path, name, text):
    with pytest.raises(CorpusError, match=f"{name}.*the same key '(text|data)' twice"):
        read_column(write_file(tmp_path / name, text))


@pytest.mark.parametrize(
    "value",
    [
        {"data": ["one"], "more": ["two"]},
        {"data": [{"text": "one"}], "more": [None, {"text": "two"}]},
        {"data": [{"text": "one"}], "more": {"rows": [{"text": "two"}]}},
        {"data": [{"text": "one"}], "more": {"Text": ["two"]}},
        {"columns": ["text"], "data": [["one"]], "more": [["two"]]},
        {"text": "one", "more": [{"text": "two"}]},
    ],
    ids=json.dumps,
)
def test_rows_under_a_second_key_are_reported(tmp_path, value):
    with pytest.raises(CorpusError, match="'more'"):
        read_column(write_file(tmp_path / "a.json", json.dumps(value)))


def test_record_with_array_can_be_read_as_record_or_rows(tmp_path):
    path = write_file(tmp_path / "a.json", json.dumps({"text": "one", "more": [{"text": "two"}]}))
    assert (read_column([path]), read_column(path, "more.text")) == (["one"], ["two"])


def test_json_columns_of_different_sizes_stay_aligned(tmp_path):
    frame = pd.DataFrame({"text": [f"{index} " * 300 for index in range(3000)], "n": range(3000)})
    path = write_file(tmp_path / "a.json", frame.to_json())
    assert (read_column(path), read_column(path, keep="n")) == (frame.text.tolist(), frame.n.tolist())


# Tables


@pytest.mark.parametrize(
    "name, data",
    [
        ("a.csv", "text,text\none,two\n"),
        ("a.xlsx", make_workbook(Data=[["text", "text "], ["one", "two"]])),
        ("a.json", json.dumps({"columns": ["text", "text"], "data": [["one", "two"]]})),
    ],
    ids=["csv", "xlsx", "json"],
)
def test_duplicate_column_name_selects_neither(tmp_path, name, data):
    with pytest.raises(CorpusError, match="more than one column 'text'"):
        read_column(path := write_file(tmp_path / name, data))
    assert (read_column(path, 0), read_column(path, 1), read_column(path, "text.1")) == (["one"], ["two"], ["two"])


@settings(max_examples=100, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["a", "a.1", "a.2", "a.1.1", "", "Unnamed: 1"]), max_size=7))
def test_header_names_are_distinct(cells):
    assert len(set(make_unique_names(cells))) == len(cells)


def test_stray_quote_does_not_merge_rows(tmp_path):
    texts = ['"Hello, he said', "two", 'a 5" disk', '"Fine" by me']
    path = write_file(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    with pytest.raises(CorpusError, match="line 2: a quoted cell goes on after its closing quote.*QUOTE_NONE"):
        read_column(path)
    assert read_column(path, quoting=csv.QUOTE_NONE) == texts
    assert read_column(write_file(path, 'id\ttext\n"1" \ta 5" disk\n')) == ['a 5" disk']


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.text('a",\n', max_size=10))
def test_csv_quoting_is_refused_where_the_strict_csv_module_refuses_it(tmp_path_factory, body):
    try:
        list(csv.reader(io.StringIO(body), strict=True))
        is_valid = True
    except csv.Error:
        is_valid = False
    try:
        read_column(write_file(tmp_path_factory.getbasetemp() / "quotes.csv", f"id,text\n{body}"))
        message = ""
    except CorpusError as error:
        message = str(error)
    assert ("QUOTE_NONE" not in message) == is_valid


@pytest.mark.parametrize(
    "name, data, header",
    [
        ("a.csv", "text\none\n", 5),
        ("a.csv", "\n" * 2**19 + "text\none\n", 0),
        ("a.xlsx", make_workbook(A=[["text"]]), 5),
    ],
    ids=["past the end", "after blank lines", "xlsx"],
)
def test_file_whose_header_is_not_found_is_not_skipped(tmp_path, name, data, header):
    with pytest.raises(CorpusError, match=f"{name}.*header="):
        read_column(write_file(tmp_path / name, data), header=header)


@pytest.mark.parametrize("rows", [[["body"], ["two"]], [["Title"], ["text"], ["two"]], [["two"]], [["text"], ["two"]]])
@pytest.mark.parametrize("state", ["visible", "hidden"])
def test_second_sheet_is_reported(tmp_path, rows, state):
    book = openpyxl.load_workbook(
        io.BytesIO(make_workbook(May=[["text"], ["one"]], June=rows, Notes=[["About"]], Empty=[]))
    )
    book["June"].sheet_state = state
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(CorpusError, match=r"several sheets: \['May', 'June'\]"):
        read_column(path)
    assert read_column(path, sheet="May") == ["one"]


def test_cells_without_a_value_are_not_lost_silently(tmp_path):
    rows = [[None, "=TODAY()"], [None, "text", "total"], [None, "one", "=1+1"], [None, "#N/A"]]
    corpus = build_corpus(write_file(path := tmp_path / "a.xlsx", make_workbook(A=rows)), tok="bytes", n_workers=0)
    assert ([document.text for document in corpus], corpus.skipped.tolist()) == (["one"], [1])
    with pytest.raises(CorpusError, match="line 5: 'text' has a formula that was never calculated"):
        read_column(write_file(path, make_workbook(A=[*rows, [None, "= Title ="]])))


@pytest.mark.parametrize("value, expected", [("2", ["2"]), ("0", None)])
def test_formula_gives_its_saved_value(tmp_path, value, expected):
    with zipfile.ZipFile(io.BytesIO(make_workbook(A=[["text"], ["=1+1"]]))) as book:
        members = {
            name: re.sub(rb"<v ?/>|<v></v>", f"<v>{value}</v>".encode(), book.read(name)) for name in book.namelist()
        }
    path = write_file(tmp_path / "a.xlsx", make_zip(members))
    if expected:
        assert read_column(path) == expected
    else:  # XlsxWriter's placeholder
        with pytest.raises(CorpusError, match="never calculated"):
            read_column(path)


# Options


def test_empty_extension_selects_files_without_one(make_tree):
    assert read_column(make_tree({"wiki_00": "one", "a.txt": "two"}), extensions="") == ["one"]


def test_separator_that_no_file_has_is_refused(make_tree):
    source = make_tree({"a.txt": "one\n" * 10_000, "b.txt": "two\n" * 10_000 + "<|endoftext|>\nthree"})
    assert len(read_column(source, separator="<|endoftext|>")) == 3
    with pytest.raises(CorpusError, match="has no separator='<.end_of_text.>'"):
        read_column(source, separator="<|end_of_text|>")


def test_format_overrides_an_archive_extension(tmp_path):
    assert read_column(write_file(tmp_path / "a.zip", make_tar({"a.txt": "one"})), format="tar") == ["one"]


@pytest.mark.parametrize(
    "option, value",
    [("extensions", []), ("extensions", "txt,md"), ("extensions", [1]), ("sheet", ["A", "B"]), ("sheet", True)]
    + [("delimiter", 9), ("encoding", None)],
    ids=str,
)
def test_invalid_option_value_is_refused(tmp_path, option, value):
    with pytest.raises(CorpusError, match=option):
        read_column(write_file(tmp_path / "a.txt", "one").parent, **{option: value})


OPTIONS = {
    "unit": ("paragraph", ["txt"]),
    "separator": ("---", ["txt"]),
    "encoding": ("cp1252", ["txt", "csv", "json", "jsonl"]),
    "delimiter": ("|", ["csv"]),
    "quoting": (csv.QUOTE_NONE, ["csv"]),
    "header": (1, ["csv", "xlsx"]),
    "sheet": (0, ["xlsx"]),
    "extensions": ("md", []),
}


@pytest.mark.parametrize("suffix", ["txt", "csv", "json", "jsonl", "xlsx", "parquet", "arrow"])
def test_option_for_another_format_is_refused(make_tree, suffix):
    frame = pd.DataFrame({"text": ["one"]})
    frame.to_feather(feather := io.BytesIO())
    contents = {
        "xlsx": make_workbook(A=[["text"], ["one"]]),
        "parquet": frame.to_parquet(),
        "arrow": feather.getvalue(),
    }
    root = make_tree({f"a.{suffix}": (contents | {"txt": "one", "csv": "text\none"}).get(suffix, ONE)})
    for source in root, f"{root}/a.{suffix}", f"{root}/*.{suffix}", [f"{root}/a.{suffix}"]:
        assert read_column(source) == ["one"]
        for option, (value, suffixes) in OPTIONS.items():
            if suffix not in suffixes:
                with pytest.raises(CorpusError, match=option):
                    read_column(source, **{option: value})


# Object storage


def test_prefix_is_listed_without_permission_to_read_its_own_key(tmp_path, monkeypatch):
    filesystem, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    filesystem.pipe(f"{root}/a.jsonl", ONE.encode())
    get_info = filesystem.info

    def deny_root(path, **options):
        if path == root:
            raise PermissionError("Forbidden")
        return get_info(path, **options)

    monkeypatch.setattr(filesystem, "info", deny_root)
    monkeypatch.setattr(filesystem, "isdir", lambda path: get_info(path)["type"] == "directory")
    assert read_column(f"memory:/{root}") == ["one"]


def test_one_s3_object_is_read_without_permission_to_list():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_allowed = self.path == "/bucket/a.jsonl"
            body = ONE.encode() if is_allowed else b"<Error><Code>AccessDenied</Code></Error>"
            self.send_response(200 if is_allowed else 403)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", '"1"')
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"endpoint_url": f"http://127.0.0.1:{server.server_port}", "key": "dummy", "secret": "dummy"}
        try:
            assert read_column(
                "s3://bucket/a.jsonl", storage_options=options | {"client_kwargs": {"region_name": "us-east-1"}}
            ) == ["one"]
        finally:
            server.shutdown()
