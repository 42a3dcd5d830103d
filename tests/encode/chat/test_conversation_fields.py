"""Each field of a part, a message and a row is used, known to be metadata, or rejected by name."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.encode.chat.chat import Chat
from fastai_compactlm.ingest import settings as rows_module
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.ingest.pipeline import open_rows
from fastai_compactlm.ingest.settings import Settings


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


Q, A = create_message("user", "Q"), create_message("assistant", "A")
R, B = create_message("user", "R"), create_message("assistant", "B")
SYSTEM = create_message("system", "S")
CALL = {"name": "add", "arguments": {"a": 1}}
TOOL = {"name": "add", "parameters": {"type": "object"}}
WRAPPED_TOOL = {"type": "function", "function": TOOL}
CALLING = [
    Q,
    create_message("assistant", "Wait", reasoning_content="Hmm", tool_calls=[{"function": CALL}] * 2),
    create_message("tool", '{"sum": 3}'),
    A,
]


@pytest.fixture
def build(chat_encoder):
    """Return a function that builds one row, and gives its text with the learned spans in brackets."""

    def build_row(row, **options):
        options = options if "completion_col" in options else {"chat_col": "messages"} | options
        [text] = build_corpus([row if isinstance(row, dict) else {"messages": row}], tok=chat_encoder, **options)
        spans = np.split(text.ids, np.flatnonzero(np.diff(text.learned)) + 1)
        decoded = (text.vocab.textify(ids) for ids in spans)
        return "".join(f"[{span}]" if index % 2 else span for index, span in enumerate(decoded))

    return build_row


def test_the_reference_form(build):
    assert build(CALLING) == (
        f"<user>Q<end><assistant>[<think>Hmm</think>Wait{json.dumps(CALL) * 2}<end>]"
        '<tool>{"sum": 3}<end><assistant>[A<end>]'
    )


ANTHROPIC_CALL = {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}}
GEMINI_CALL = {"functionCall": {"name": "add", "args": {"a": 1}}, "thoughtSignature": "x"}
FORMATS = {
    "anthropic": [
        create_message("user", [{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}]),
        create_message(
            "assistant",
            [{"type": "thinking", "thinking": "Hmm", "signature": "x"}, {"type": "text", "text": "Wait"}]
            + [ANTHROPIC_CALL] * 2,
        ),
        create_message("user", [{"type": "tool_result", "tool_use_id": "t1", "content": '{"sum": 3}'}]),
        A,
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Q"}]},
        {"role": "model", "parts": [{"text": "Hmm", "thought": True}, {"text": "Wait"}, GEMINI_CALL, GEMINI_CALL]},
        {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 3}}}]},
        {"role": "model", "parts": ["A"]},
    ],
    "llamafactory": [
        create_message("user", [{"type": "text", "value": "Q"}], loss_weight=0.0),
        create_message(
            "assistant",
            [{"type": "reasoning", "value": "Hmm"}, {"type": "text", "value": "Wait"}]
            + [{"type": "tool_call", "value": json.dumps(CALL)}] * 2,
            loss_weight=1.0,
        ),
        create_message("tool", [{"type": "text", "value": '{"sum": 3}'}]),
        A,
    ],
    "ms-swift": [
        Q,
        create_message("assistant", "Wait", thinking="Hmm", reasoning_content=""),
        *[create_message("tool_call", json.dumps(CALL))] * 2,
        create_message("tool_response", '{"sum": 3}'),
        A,
    ],
    "openai responses": [
        create_message("user", [{"type": "input_text", "text": "Q"}], type="message"),
        create_message("assistant", [{"type": "output_text", "text": "Wait", "annotations": []}], reasoning="Hmm"),
        *[{"type": "function_call", "id": "fc", "call_id": "c", "name": "add", "arguments": '{"a": 1}'}] * 2,
        {"type": "function_call_output", "call_id": "c", "output": '{"sum": 3}'},
        create_message("assistant", None, refusal="A"),
    ],
    "oasst, langchain and llama": [
        {"role": "prompter", "text": "Q", "message_id": "m", "lang": "en", "created_date": "2023", "rank": 0},
        {"role": "ai", "content": "Wait", "reasoning": "Hmm", "tool_calls": [{"name": "add", "args": {"a": 1}}] * 2},
        create_message("ipython", {"sum": 3}),
        json.dumps(A),
    ],
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_document_and_prompt(build, chat_encoder, name):
    assert build(FORMATS[name]) == build(CALLING)
    chat = Chat(chat_encoder)
    assert chat.encode_prompt(np.array([*FORMATS[name], R], object)) == chat.encode_prompt([*CALLING, R])


def test_text_beside_a_tool_result_stays_in_order(build):
    result, text = {"type": "tool_result", "content": [{"type": "text", "text": "3"}]}, {"type": "text", "text": "R"}
    assert "<tool>3<end><user>R<end>" in build([*CALLING[:2], create_message("user", [result, text]), A])
    assert "<user>R<end><tool>3<end>" in build([*CALLING[:2], create_message("user", [text, result]), A])


@pytest.mark.parametrize(
    "flag",
    ["weight", "loss", "train", "training", "trainable", "loss_mask", "loss_weight", "step_loss_mask", "lossScale"],
)
def test_loss_flags(build, flag):
    for off, on in (0, 1), (False, True), ("false", float("nan")), ("0E+00", "1.0"):
        messages = [Q | {flag: off}, A | {flag: off}, R, B | {flag: on}]
        assert build(messages) == "<user>Q<end><assistant>A<end><user>R<end><assistant>[B<end>]"


def test_masked_is_the_opposite_of_a_loss_flag(build):
    assert build([Q, A | {"masked": True}, R, B | {"masked": False}]) == build([Q, A | {"weight": 0}, R, B])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (A | {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, "field 'train_detail'"),
        (A | {"mask": True}, "field 'mask'"),
        (A | {"ignore": True}, "field 'ignore'"),
        (A | {"label": False}, "field 'label'"),
        (A | {"loss_score": 0}, "field 'loss_score'"),
        (A | {"channel": "analysis"}, "field 'channel'"),
        (A | {"loss_mask": [0, 1]}, r"loss_mask is \[0, 1\]"),
        (A | {"loss_scale": 2}, "loss_scale is 2"),
        (A | {"weight": 1, "loss": False}, "field 'loss' .* contradicts"),
        (A | {"weight": 1, "masked": True}, "'masked' contradicts"),
        (A | {"value": "other"}, "field 'value' .* contradicts"),
        (A | {"thinking": "a", "reasoning": "b"}, "field 'reasoning' .* contradicts"),
        (R | {"train": True}, "marks a user message as learned"),
        (R | {"thinking": "Hmm"}, "only the assistant has reasoning"),
        (R | {"images": ["cat.png"]}, "field 'images'"),
        (A | {"content": [{"type": "text", "text": "A", "loss": False}]}, "field 'loss'"),
        (A | {"content": [{"type": "redacted_thinking", "data": "x"}]}, "type 'redacted_thinking'"),
        (A | {"content": [{"inlineData": {"data": "x"}}]}, "object of .'inlineData'"),
        (A | {"content": {"score": 5}}, "object of .'score'"),
        (A | {"type": "reasoning"}, "field 'type'"),
        (R | {"tools": [TOOL]}, "field 'tools'"),
        (A | {"content": [{"type": "tool_result", "content": "3"}]}, "tool result inside the assistant's"),
        (A | {"tool_calls": [{"name": "add", "kwargs": {"a": 1}}]}, "field 'kwargs'"),
    ],
)
def test_a_field_that_cannot_be_used_is_named(build, message, cause):
    with pytest.raises(CorpusError, match=f"row 0 .*message 1: .*{cause}"):
        build([Q, message, B])


def test_a_field_that_the_template_reads_is_passed_to_it(build, chat_encoder):
    template = chat_encoder.spec.options["chat_template"].replace("{{ m.content }}", "{{ m.content }}{{ m.mood }}")
    assert build([Q | {"mood": "!"}, A], chat_template=template).startswith("<user>Q!<end>")


@pytest.mark.parametrize("missing", [float("nan"), np.float32("nan"), pd.NA])
def test_nan_is_missing(build, chat_encoder, missing):
    assert build([create_message("user", missing), A | {"tool_calls": missing}]) == "<user><end><assistant>[A<end>]"
    rows = [{"messages": [Q, create_message("assistant", missing)]}, {"messages": [Q, A]}]
    assert list(build_corpus(rows, tok=chat_encoder, chat_col="messages").skipped) == [0]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"id": 7, "source": "web", "label": 0, "score": 0.5, "train_split": "a", "weight": 1, "images": []}, [Q, A]),
        ({"system": "S"}, [SYSTEM, Q, A]),
        ({"System_Prompt": "S"}, [SYSTEM, Q, A]),
        ({"system": [{"type": "text", "text": "S"}]}, [SYSTEM, Q, A]),
        ({"systemInstruction": {"role": "user", "parts": [{"text": "S"}]}}, [SYSTEM, Q, A]),
        ({"history": [["R", "B"]], "system": "S"}, [SYSTEM, R, B, Q, A]),
        ({"history": "[['R', 'B']]"}, [R, B, Q, A]),
    ],
)
def test_columns_beside_messages(build, columns, expected):
    assert build({"messages": [Q, A]} | columns) == build(expected)


def test_a_system_column_beside_a_system_message(build):
    assert build({"messages": [SYSTEM, Q, A], "system": "S"}) == build([SYSTEM, Q, A])
    sharegpt = [{"from": message["role"], "value": message["content"]} for message in (SYSTEM, Q, A)]
    assert build({"messages": sharegpt, "system": "Default"}) == build([SYSTEM, Q, A])
    with pytest.raises(CorpusError, match="column 'system' differs from its system message"):
        build({"messages": [SYSTEM, Q, A], "system": "Other"})


@pytest.mark.parametrize(
    "columns",
    [
        {"functions": [WRAPPED_TOOL]},
        {"chat_template_kwargs": {"tools": [WRAPPED_TOOL]}},
        {"tools": [{"name": "add", "input_schema": {"type": "object"}}]},
        {"tools": [{"functionDeclarations": [TOOL]}]},
    ],
)
def test_each_format_of_tools(build, columns):
    assert build({"messages": [Q, A]} | columns) == json.dumps([WRAPPED_TOOL]) + build([Q, A])


def test_template_variables_apply_to_their_own_row(chat_encoder):
    variables = [{"style": "terse"}, None, '{"budget": 3, "unused": 1}', {"style": "terse", "budget": None}]
    rows = [{"messages": [Q, A], "chat_template_kwargs": cell} for cell in variables]
    corpus = build_corpus(rows, tok=chat_encoder, chat_col="messages")
    assert [text.text.partition("<user>")[0] for text in corpus] == ["terse", "", "3", "terse"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("weight", 0.5), ("loss_mask", [0, 1]), ("label", False), ("kto_tag", False), ("images", ["a.png"])]
    + [("train_on_inputs", True), ("chat_template", "{{ x }}"), ("documents", [{"text": "x"}])],
)
def test_a_column_that_cannot_be_used_is_named_unless_it_is_kept(build, name, value):
    row = {"messages": [Q, A], name: value}
    with pytest.raises(CorpusError, match=f"column '{name}' .* keep_cols='{name}'"):
        build(row)
    assert build(row, keep_cols=name) == build([Q, A])


def test_an_answer_in_another_column_is_named(build):
    assert build({"messages": [Q, A], "chosen": [Q, A]}) == build([Q, A])
    with pytest.raises(CorpusError, match="column 'chosen' .* completion_col="):
        build({"messages": [Q, A, R], "chosen": B})


def test_padding_in_exported_parts_is_dropped(build):
    calls = [ANTHROPIC_CALL, ANTHROPIC_CALL | {"input": {"b": 2}}]
    messages = [create_message("user", [{"type": "text", "text": "Q"}]), create_message("assistant", calls)]
    assert build(pa.array(messages).to_pylist()) == build(messages)


def test_a_reserved_template_variable_is_named(build):
    with pytest.raises(CorpusError, match="sets 'continue_final_message'"):
        build({"messages": [Q, A], "chat_template_kwargs": {"continue_final_message": True}})


def test_a_column_that_first_appears_late_is_used(chat_encoder, tmp_path):
    rows = [{"messages": [Q, A]}] * 1100 + [{"messages": [Q, A], "train": False}, {"messages": [Q, A], "System": "S"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = build_corpus(tmp_path / "rows.jsonl", tok=chat_encoder, chat_col="messages")
    assert list(corpus.skipped) == [1100] and corpus[-1].text.startswith("<system>S")


def test_alpaca(build, chat_encoder):
    row = {"instruction": "Q", "input": "1", "output": "A", "system": "S", "history": [["R", "B"]]}
    options = {"completion_col": "output", "chat_template": chat_encoder.spec.options["chat_template"]}
    expected = "<system>S<end><user>R<end><assistant>B<end><user>Q\n\n1<end><assistant>[A<end>]"
    assert build(row, prompt_col=["instruction", "input"], **options) == expected
    assert build(row, prompt_col="instruction", **options) == expected
    assert build({key.upper(): cell for key, cell in row.items()}, prompt_col="instruction", **options) == expected
    assert build(row | {"prompt": "Q\n\n1"}, prompt_col="prompt", **options) == expected
    with pytest.raises(CorpusError, match="column 'instruction' .* Add it to prompt_col"):
        build(row, prompt_col="input", **options)
    with pytest.raises(CorpusError, match="column 'reasoning'"):
        build(row | {"reasoning": "Hmm"}, prompt_col="instruction", **options)
    with pytest.raises(CorpusError, match="column 'system' .* chat_template="):
        build(row, prompt_col="instruction", completion_col="output")


@pytest.mark.parametrize(
    ("prompt", "chosen", "expected"),
    [
        ([Q], [Q, A], [Q, A]),
        ("Q", [Q, A], [Q, A]),
        ("Q\n", [SYSTEM, Q, A], [SYSTEM, Q, A]),
        ([SYSTEM, Q], [Q, A], [SYSTEM, Q, A]),
        ([Q, A, R], [Q, A, R, B], [Q, A | {"weight": 0}, R, B]),
        ("R", [Q, A, R, B], [Q, A | {"weight": 0}, R, B]),
        ([Q, A], [R, B], [Q, A | {"weight": 0}, R, B]),
        (None, [Q, A], [Q, A]),
        (Q, {"from": "gpt", "value": "A"}, [Q, A]),
    ],
)
def test_a_prompt_is_in_the_conversation_once(build, prompt, chosen, expected):
    assert build({"prompt": prompt, "chosen": chosen}, prompt_col="prompt", completion_col="chosen") == build(expected)


def test_a_completion_with_another_prompt_is_refused(build):
    with pytest.raises(CorpusError, match="differs from the prompt column's"):
        build({"prompt": [R], "chosen": [Q, A]}, prompt_col="prompt", completion_col="chosen")


def test_json_that_only_resembles_a_message_is_text():
    row = {"prompt": "Q", "completion": '{"from": "EUR", "value": 3}'}
    [text] = build_corpus([row], tok="bytes", prompt_col="prompt", completion_col="completion")
    assert text.text == "Q" + row["completion"]


def test_an_unknown_mask_beside_ids_is_refused():
    with pytest.raises(CorpusError, match="column 'loss_mask' .* completion_mask"):
        build_corpus([{"ids": [5, 6], "loss_mask": [0, 1]}], tok="bytes", ids_col="ids")


def test_a_corpus_of_an_earlier_reader_is_built_again(chat_encoder, tmp_path, monkeypatch):
    rows = [{"messages": [Q, A | {"loss": False}, R, B]}]
    with monkeypatch.context() as earlier:
        earlier.setattr(rows_module, "READER_VERSION", 1)
        earlier.setattr("fastai_compactlm.encode.chat.spans.is_learned", lambda message: message["role"] == "assistant")
        wrong_count = build_corpus(rows, tmp_path, tok=chat_encoder, chat_col="messages")[0].learned.sum()
    assert 2 * build_corpus(rows, tmp_path, tok=chat_encoder, chat_col="messages")[0].learned.sum() == wrong_count


def test_plain_rows_keep_the_fields_that_identify_an_append():
    source = open_rows([{"messages": [Q, A], "id": 1}], Settings(chat_col="messages"), {})
    [batch] = next(source.iter_partitions()).iter_batches()
    assert [field.to_pylist() for field in batch.fields] == [[json.dumps([Q, A])], [""], [""]]
