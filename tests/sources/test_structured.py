"Columns that hold structures, optional columns, fields inside a column, and kept columns of several types."

import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.sources.factory import open_source, peek_first_cell

KINDS = ["list", "generator", "frame", "arrays", "table", "dataset", "jsonl", "parquet", "csv", "csv of reprs"]
CHATS = [
    [{"role": "user", "content": 'It\'s "late"?'}, {"role": "tool", "content": "9", "name": "clock"}],
    [{"role": "user", "content": "Grüße"}],
]


def make_source(kind, rows, directory):
    frame = pd.DataFrame(rows)
    table, path = pa.Table.from_pandas(frame), directory / f"rows.{kind.split()[0]}"
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "parquet":
        frame.to_parquet(path)
    elif kind == "csv":
        frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell).to_csv(path)
    elif kind == "csv of reprs":
        frame.to_csv(path)
    elif kind == "arrays":
        return frame.map(lambda cell: np.array(cell) if isinstance(cell, list) else cell)
    objects = {"list": rows, "generator": iter(rows), "frame": frame, "table": table}
    return datasets.Dataset(table) if kind == "dataset" else objects.get(kind, path)


def read_fields(source, columns, **options):
    batches = [
        batch
        for partition in open_source(source, columns, **options).iter_partitions()
        for batch in partition.iter_batches()
    ]
    return [[cell for batch in batches for cell in batch.fields[index].to_pylist()] for index in range(len(columns))]


def parse_cells(cells):
    return [json.loads(cell) if cell and isinstance(cell, str) else cell or None for cell in cells]


@pytest.mark.parametrize("kind", KINDS)
def test_structured_columns_from_every_source(kind, tmp_path):
    rows = [{"messages": CHATS[0], "ids": [1, 2]}, {"messages": None, "ids": None}, {"messages": CHATS[1], "ids": [3]}]
    columns = ["messages", "ids", "tools"]
    fields = read_fields(make_source(kind, rows, tmp_path), columns, structured=columns, optional="tools")
    assert list(map(parse_cells, fields)) == [CHATS, [[1, 2], [3]], [None, None]]

    cell, unread = peek_first_cell(make_source(kind, rows, tmp_path), "messages")
    assert cell == CHATS[0] and parse_cells(read_fields(unread, ["messages"], structured="messages")[0]) == CHATS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", ["text", "messages"])
def test_conversations_read_as_text_name_chat_col(kind, column, tmp_path):
    with pytest.raises(CorpusError, match="chat_col='messages'"):
        read_fields(make_source(kind, [{"messages": chat} for chat in CHATS], tmp_path), [column])


@pytest.mark.parametrize("kind", ["list", "jsonl"])
def test_optional_column_may_appear_late_and_does_not_keep_a_row(kind, tmp_path):
    rows = [{"messages": CHATS[1]}] * 1500 + [{"messages": None, "tools": [{}]}, {"messages": CHATS[0], "tools": [{}]}]
    columns = ["messages", "tools"]
    _, tools = read_fields(make_source(kind, rows, tmp_path), columns, structured=columns, optional="tools")
    assert parse_cells(tools) == [None] * 1500 + [[{}]]


def test_records_may_be_conversations_themselves():
    assert parse_cells(read_fields(CHATS, ["messages"], structured="messages")[0]) == CHATS
    with pytest.raises(CorpusError, match="chat_col="):
        read_fields(CHATS, ["text"])


@pytest.mark.parametrize("kind", KINDS)
def test_field_inside_a_column(kind, tmp_path):
    rows = [{"doc": {"body": body, "meta": {"tags": [tag]}}} for body, tag in [("one", "a"), (None, "b"), ("two", "c")]]
    corpus = build_corpus(
        make_source(kind, rows, tmp_path), text_col="doc.body", keep_cols="doc.meta.tags.0", tok="bytes"
    )
    assert [text.text for text in corpus] == ["one", "two"] and corpus.skipped.tolist() == [1]
    assert corpus.column("doc.meta.tags.0").tolist() == ["a", "c"]
    for options in {"text_col": "doc.bdy"}, {"text_col": "doc.body", "keep_cols": "doc.bdy"}:
        with pytest.raises(CorpusError, match=r"no column 'doc.bdy'.*'body', 'meta'"):
            build_corpus(make_source(kind, rows, tmp_path), tok="bytes", **options)


@pytest.mark.parametrize("shard_size", [2**28, 2**17])
@pytest.mark.parametrize("prefix_count", [3, 6000], ids=["in a batch", "between batches"])
def test_kept_column_that_changes_type_is_text(prefix_count, shard_size, tmp_path):
    ids = [*range(prefix_count), 2.5, None, "a7", True, ["x"]]
    source = tmp_path / "rows.jsonl"
    source.write_text("".join(json.dumps({"text": "some words " * 9, "id": value}) + "\n" for value in ids))
    corpus = build_corpus(source, tmp_path / "corpus", keep_cols="id", tok="bytes", shard_size=shard_size, n_workers=0)
    assert corpus.column("id").tolist() == [*map(str, range(prefix_count)), "2.5", None, "a7", "True", '["x"]']


def test_append_reads_the_same_field(tmp_path):
    build_corpus([{"doc": {"body": "one"}}], tmp_path, text_col="doc.body", tok="bytes")
    assert [text.text for text in build_corpus([{"doc": {"body": "two"}}], tmp_path, append=True)] == ["one", "two"]
