"A small file that would exhaust memory or disk is refused at a stated limit, before it is parsed."

import io
import json
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from compression import zstd
from hypothesis import given, settings
from isal import igzip
from test_formats import VALUES, make_arrow, make_tar, make_workbook, make_zip, read_column, write_file

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.sources import limits
from fastai_compactlm.sources.formats.json_scanner import check_record


def make_raw_workbook(strings, rows):
    "Return a workbook with the shared `strings`, and the XML `rows` in its sheet."
    with zipfile.ZipFile(io.BytesIO(make_workbook(Data=[]))) as book:
        members = {name: book.read(name) for name in book.namelist()}
    members["xl/sharedStrings.xml"] = "<sst>" + "".join(f"<si><t>{text}</t></si>" for text in strings) + "</sst>"
    members["xl/worksheets/sheet1.xml"] = f'<worksheet xmlns:x="x"><sheetData>{rows}</sheetData></worksheet>'
    return make_zip(members)


HEADER = '<row><c t="s"><v>0</v></c></row>'


@pytest.mark.parametrize("row", ['<row><c t="s"><v>1</v></c></row>', "<x:row><x:c t='s'><x:v>1</x:v></x:c></x:row>"])
def test_shared_string_counts_once_for_each_cell(tmp_path, row):
    path, strings = tmp_path / "a.xlsx", ["text", "word " * 6000 + "end"]
    assert read_column(write_file(path, make_raw_workbook(strings, HEADER + row * 3))) == strings[1:] * 3
    with pytest.raises(CorpusError, match="a.xlsx: the workbook's size in memory exceeds the limit of 512 MB"):
        read_column(write_file(path, make_raw_workbook(strings, HEADER + row * 300_000)))


@pytest.mark.parametrize(
    "row",
    ['<row><c r="XFD1048576"><v>1</v></c></row>', '<row r="1048576">' + "<c/>" * 16383 + "<c><v>1</v></c></row>"],
    ids=["by reference", "by position"],
)
def test_sparse_sheet_with_huge_range_is_refused(tmp_path, row):
    with pytest.raises(CorpusError, match="limit of 512 MB.*1,048,576 rows and 16,384 columns"):
        read_column(write_file(tmp_path / "a.xlsx", make_raw_workbook(["text"], HEADER + row)))


def test_style_only_cell_does_not_extend_range(tmp_path):
    rows = HEADER * 2 + '<row r="1048576"><c r="XFD1048576" s="0"/></row>'
    assert read_column(write_file(tmp_path / "a.xlsx", make_raw_workbook(["text"], rows))) == ["text"]


def test_huge_unused_field_is_refused_in_bounded_memory(tmp_path):
    megabyte = igzip.compress(b"[]," * (2**20 // 3))
    path = write_file(
        tmp_path / "a.jsonl.gz", igzip.compress(b'{"text": "a", "x": [') + megabyte * 250 + igzip.compress(b"0]}")
    )
    read_column(write_file(tmp_path / "small.json", '["compiles the scanner"]'))
    tracemalloc.start()
    try:
        with pytest.raises(CorpusError, match="a.jsonl.gz.*limit of 128 MB"):
            read_column(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * 2**20


LAYOUTS = {
    "lines.jsonl": '{"text": "a"}\n{"text": "b", "x": VALUE}\n',
    "array.json": '[{"text": "a"}, {"text": "b", "x": VALUE}]',
    "wrapped.json": '{"data": [{"text": "a"}, {"text": "b", "x": VALUE}]}',
    "record.json": '{"text": "a", "x": VALUE}',
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    "accepted, refused, message",
    [
        ("[" * 499 + "]" * 499, "[" * 30_000 + "]" * 30_000, "500 levels"),
        ("[" + "[]," * 4000 + "0]", "[" + "[]," * 6000 + "0]", "10,000 keys and values"),
        (json.dumps("[,{" * 300_000), json.dumps("[,{" * 400_000), "1 MB"),
    ],
    ids=["depth", "values", "bytes"],
)
def test_limits_on_a_json_record(tmp_path, monkeypatch, name, accepted, refused, message):
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 10_000)
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2**20)
    expected = ["a"] if name == "record.json" else ["a", "b"]
    assert read_column(write_file(tmp_path / name, LAYOUTS[name].replace("VALUE", accepted))) == expected
    with pytest.raises(CorpusError, match=f"{name}.*limit of {message}"):
        read_column(write_file(tmp_path / name, LAYOUTS[name].replace("VALUE", refused)))


def measure_depth(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(measure_depth, items), default=0)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(VALUES)
def test_depth_is_measured_outside_strings(value):
    data, depth = json.dumps([value]).encode(), measure_depth([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_DEPTH", depth)
        check_record(data, str)
        patch.setattr(limits, "MAX_JSON_DEPTH", depth - 1)
        with pytest.raises(CorpusError, match="nesting"):
            check_record(data, str)


@pytest.mark.parametrize(
    "name, text, options, message",
    [
        ("a.csv", "text,x\na," + "x" * 2**21, {}, "line 2.*1 MB"),
        ("a.csv", "text" + ",x" * 2**16, {}, "65,536 columns"),
        ("a.json", json.dumps({"columns": ["text"] + [0] * 2**16, "data": [["a"]]}), {}, "65,536 columns"),
        ("a.csv", 'text\n"' + "a\n" * 2**18, {}, "line 2: a row.*1,000 lines"),
        ("a.txt", "a\n" * 2**18, {"unit": "paragraph"}, "a paragraph.*1,000 lines"),
    ],
    ids=["row", "columns", "JSON columns", "lines of a row", "lines of a paragraph"],
)
def test_limits_on_a_row(tmp_path, monkeypatch, name, text, options, message):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_LINE_COUNT", 1000)
    with pytest.raises(CorpusError, match=f"{name}.*{message}"):
        read_column(write_file(tmp_path / name, text), **options)


def test_delimiters_inside_a_quoted_cell_are_not_columns(tmp_path):
    assert read_column(write_file(tmp_path / "a.csv", '1,"' + "a," * 2**17 + '"\n'), 1, header=None) == ["a," * 2**17]


def test_temporary_copy_is_limited_by_the_outermost_file(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MIN_EXPANSION_BYTES", 2**20)
    archive = make_tar({"a.txt": "a" * 2**22})
    for name, data in {"a.tar.zst": zstd.compress(archive), "a.zip": make_zip({"a.tar": archive})}.items():
        with pytest.raises(CorpusError, match=f"{name}.*decompressed size exceeds the limit of 1 MB"):
            read_column(write_file(tmp_path / name, data))
    assert read_column(write_file(tmp_path / "a.tar", archive)) == ["a" * 2**22]


def serialize_table(table, suffix):
    if suffix == "arrow":
        return make_arrow(table)
    pq.write_table(table, data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_repeated_kept_value_counts_once_for_each_row(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "MIN_EXPANSION_BYTES", 2**20)
    table = pa.table({"text": ["a"] * 1000, "x": pa.DictionaryArray.from_arrays([0] * 1000, ["word " * 6000])})
    path = write_file(tmp_path / f"a.{suffix}", serialize_table(table, suffix))
    assert read_column(path) == ["a"] * 1000
    with pytest.raises(CorpusError, match="size of keep_cols exceeds the limit"):
        read_column(path, keep="x")


def test_parquet_row_group_is_measured_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MIN_EXPANSION_BYTES", 2**20)
    pq.write_table(pa.table({"text": ["a"], "x": [[0] * 2**20]}), path := tmp_path / "a.parquet")
    with pytest.raises(CorpusError, match="a row group's decoded size exceeds the limit"):
        read_column(path, keep="x")


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_index_does_not_select_another_column_of_the_same_name(tmp_path, suffix):
    with pytest.raises(CorpusError, match="more than one column 'text'"):
        read_column(
            write_file(tmp_path / f"a.{suffix}", serialize_table(pa.table([["a"], ["b"]], ["text", "text"]), suffix)), 1
        )


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_compressed_arrow_batch_is_measured_before_it_is_read(tmp_path, monkeypatch, writer, is_dictionary):
    texts = pa.array(["a" * 2**22, "b"])
    table = pa.table({"text": texts.dictionary_encode() if is_dictionary else texts})
    path = write_file(tmp_path / "a.arrow", make_arrow(table, writer, compression="zstd"))
    monkeypatch.setattr(limits, "MIN_EXPANSION_BYTES", 2**22 + 2**10)
    assert read_column(path) == texts.to_pylist()
    monkeypatch.setattr(limits, "MIN_EXPANSION_BYTES", 2**22)
    with pytest.raises(CorpusError, match="a.arrow: a record batch's decompressed size exceeds the limit of 4 MB"):
        read_column(path)


def test_arrow_stream_must_end_at_its_marker(tmp_path):
    data = make_arrow({"text": ["a", "b"]})
    for damaged in data + data, data[:-8]:
        with pytest.raises(CorpusError, match="truncated, or goes on"):
            read_column(write_file(tmp_path / "a.arrow", damaged))
