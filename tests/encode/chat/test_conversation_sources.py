"""A row gives the same ids and loss mask by path, through pandas and through `datasets`."""

import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus

TEXTS = ["Hi", "a/b é🙂", 'Say "no"', "4", "4.50", "007", "null", "true", '{"a": 1.50}', '["a", "b"]', "[1]"]
ARGUMENTS = {"seats": 2, "port": "Oslo", "price": 2.5, "stops": [1, 2], "is_direct": False, "cabin": {"deck": 3}}


def create_tool(rng):
    properties = {name: {"type": "string"} for name in ARGUMENTS if rng.random() < 0.5 or name == "seats"}
    return {"type": "function", "function": {"name": "book", "parameters": {"properties": properties}}}


def create_row(rng, features):
    """Return a random row. Its keys are in one order, which is all that an Arrow struct can store."""

    def create_message(role):
        text = rng.choice(TEXTS)
        has_parts = "parts" in features and rng.random() < 0.4
        return {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}

    messages = []
    for _ in range(rng.randint(1, 2)):
        messages.append(create_message("user"))
        if "calls" in features and rng.random() < 0.7:
            arguments = {name: value for name, value in ARGUMENTS.items() if rng.random() < 0.5} or {"seats": 1}
            call = {"type": "function", "function": {"name": "book", "arguments": arguments}}
            messages += {"role": "assistant", "content": "", "tool_calls": [call]}, create_message("tool")
        messages.append(create_message("assistant"))
        if "flags" in features and rng.random() < 0.4:
            messages[-1] |= rng.choice([{"weight": 0}, {"loss": False}, {"reasoning_content": "Hmm"}])
    row = {"id": rng.randrange(99), "messages": messages}
    if "columns" in features:
        row |= {"system": rng.choice(["Be brief", None]), "tools": rng.choice([[create_tool(rng)], None])}
        row["chat_template_kwargs"] = rng.choice([{"budget": 3}, {"style": "terse"}, None])
    return row


def create_complete_row():
    """Return a first row, which gives Arrow the order of the keys."""
    call = {"type": "function", "function": {"name": "book", "arguments": ARGUMENTS}}
    tool = create_tool(random.Random(0))
    tool["function"]["parameters"]["properties"] = {name: {"type": "string"} for name in ARGUMENTS}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"id": 0, "messages": messages, "system": None, "tools": [tool], "chat_template_kwargs": None}


def write_jsonl(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def load_dataset(path, **options):
    loader = "parquet" if path.suffix == ".parquet" else "json"
    return datasets.load_dataset(loader, data_files=str(path), split="train", cache_dir=str(path.parent), **options)


def create_sources(dataset, directory):
    """Return the sources that hold the rows of `dataset`, by name."""
    parquet, table = directory / "rows.parquet", dataset.data.table
    pq.write_table(table, parquet, row_group_size=7)
    with pa.ipc.new_file(directory / "rows.arrow", table.schema) as writer:
        writer.write(table)
    dataset.save_to_disk(directory / "saved")
    return {
        "dataset": dataset,
        "table": table,
        "parquet": parquet,
        "arrow": directory / "rows.arrow",
        "saved": directory / "saved",
        "read_parquet": pd.read_parquet(parquet),
        "read_parquet with Arrow dtypes": pd.read_parquet(parquet, dtype_backend="pyarrow"),
        "streamed parquet": load_dataset(parquet, streaming=True),
        "to_iterable_dataset": dataset.to_iterable_dataset(),
    }


def assert_same_documents(sources, expected, **options):
    for name, source in sources.items():
        actual = build_corpus(source, n_workers=0, **options)
        assert [text.text for text in actual] == [text.text for text in expected], name
        assert [text.learned.tolist() for text in actual] == [text.learned.tolist() for text in expected], name
        assert list(actual.skipped) == list(expected.skipped), name


@pytest.mark.parametrize(
    "features", [["parts"], ["calls", "columns"], ["flags", "columns"], ["parts", "calls", "flags", "columns"]], ids=str
)
def test_random_rows_are_the_same_from_every_source(chat_encoder, tmp_path, features):
    rng = random.Random(str(features))
    rows = [create_row(rng, features) for _ in range(30)]
    path = write_jsonl(rows, tmp_path / "rows.jsonl")
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1), encoding="utf-8")
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    sources = create_sources(load_dataset(path), tmp_path) | {
        "list": rows,
        "frame": pd.DataFrame(rows),
        "read_json": pd.read_json(path, lines=True),
        "json": tmp_path / "rows.json",
        "csv": tmp_path / "rows.csv",
        "streamed json": load_dataset(path, streaming=True),
    }
    options = {"tok": chat_encoder, "chat_col": "messages"}
    assert_same_documents(sources, build_corpus(path, **options), **options)


@pytest.mark.parametrize("seed", range(2))
def test_arrow_padding_is_never_learned(chat_encoder, tmp_path, seed):
    rng = random.Random(seed)
    rows = [create_complete_row(), *(create_row(rng, ["calls", "flags", "columns"]) for _ in range(30))]
    dataset = datasets.Dataset(pa.Table.from_pylist(rows))
    sources = create_sources(dataset, tmp_path)
    sources |= {"mapped stream": dataset.to_iterable_dataset().map(dict), "to_pandas": dataset.to_pandas()}
    sources |= {"to_list": dataset.to_list(), "exported": write_jsonl(dataset.to_list(), tmp_path / "padded.jsonl")}
    options = {"tok": chat_encoder, "chat_col": "messages"}
    expected = build_corpus(rows, **options)
    assert json.dumps(ARGUMENTS) in expected[0].text
    assert_same_documents(sources, expected, **options)


def create_call_row(arguments):
    call = {"role": "assistant", "tool_calls": [{"name": "book", "arguments": arguments}]}
    return {"prompt": [{"role": "user", "content": "Hi"}], "completion": call}


PAIR = {"prompt_col": "prompt", "completion_col": "completion"}


@pytest.mark.parametrize(
    "arguments",
    [
        [{"seats": 2}, {"port": "Oslo"}],
        [{"price": 2.0}, {"price": 3.0}],
        [{"price": 2.0}, {"price": 2.5}, {"port": "Oslo"}],
        [{"stops": [1, None]}, {"stops": [2]}],
    ],
    ids=str,
)
def test_numbers_in_a_single_message_keep_their_types(chat_encoder, tmp_path, arguments):
    rows = list(map(create_call_row, arguments))
    dataset = datasets.Dataset(pa.Table.from_pylist(rows))
    expected = build_corpus(rows, tok=chat_encoder, **PAIR)
    assert all(json.dumps(value) in text.text for value, text in zip(arguments, expected, strict=True))
    sources = create_sources(dataset, tmp_path) | {"mapped stream": dataset.to_iterable_dataset().map(dict)}
    assert_same_documents(sources, expected, tok=chat_encoder, **PAIR)


def test_a_null_argument_is_kept_where_it_is_not_padding(chat_encoder, tmp_path):
    rows = [create_call_row({"port": None, "price": 2.0}), create_call_row({"seats": 2})]
    path = write_jsonl(rows, tmp_path / "rows.jsonl")
    expected = build_corpus(path, tok=chat_encoder, **PAIR)
    assert '{"port": null, "price": 2.0}' in expected[0].text
    sources = {"dataset": load_dataset(path), "stream": load_dataset(path, streaming=True), "frame": pd.DataFrame(rows)}
    assert_same_documents(sources | {"mapped": sources["stream"].map(dict)}, expected, tok=chat_encoder, **PAIR)


def test_an_append_restores_a_stream(chat_encoder, tmp_path):
    build_corpus([create_call_row({"seats": 1})], tmp_path, tok=chat_encoder, **PAIR)
    table = pa.Table.from_pylist([create_call_row({"seats": 2}), create_call_row({"port": "Oslo"})])
    assert '{"seats": 2}' in build_corpus(datasets.Dataset(table).to_iterable_dataset(), tmp_path, append=True)[1].text


def test_a_text_column_with_the_json_feature_is_decoded():
    features = datasets.Features({"text": datasets.Json()})
    dataset = datasets.Dataset.from_dict({"text": ["a/b é", "4.50"]}, features=features)
    assert [text.text for text in build_corpus(dataset, tok="bytes")] == ["a/b é", "4.50"]


def test_what_a_container_has_lost_is_refused(chat_encoder, tmp_path):
    dated = write_jsonl([create_call_row({"day": "2024-05-01"})], tmp_path / "dated.jsonl")
    assert '"2024-05-01"' in build_corpus(dated, tok=chat_encoder, **PAIR)[0].text
    with pytest.raises(CorpusError, match="row 0: the field 'day' is a timestamp"):
        build_corpus(load_dataset(dated), tok=chat_encoder, **PAIR)
    large = pa.Table.from_pylist([create_call_row({"account": 2**53 + 1}), create_call_row({"port": "Oslo"})])
    with pytest.raises(CorpusError, match=r"large integers in '.*\.account'"):
        build_corpus(large.to_pandas(), tok=chat_encoder, **PAIR)
    quoted = pa.table({"messages": [[{"role": "user", "content": '"Q"'}, {"role": "assistant", "content": '"A"'}]]})
    with pytest.raises(CorpusError, match="'messages.content' is in quotes"):
        build_corpus(quoted.to_pandas(), tok=chat_encoder, chat_col="messages")
