"""`chosen_col` and `rejected_col`: layouts, skipped rows, errors, and groups through a build."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import tiktoken
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.encode.factory import make_encoder
from fastai_compactlm.encode.subwords import TrainBPE
from fastai_compactlm.ingest.build import build_corpus

SIDES = {"chosen_col": "chosen", "rejected_col": "rejected"}
PROMPT = {"prompt_col": "prompt"}
TEMPLATE = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | trim }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = {"chat_template": TEMPLATE}


def make_messages(*texts):
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]


def to_sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def make_row(chosen, rejected, **columns):
    return columns | {"chosen": chosen, "rejected": rejected}


CONTEXT = make_messages("1 + 1?", "Two.", "2 + 2?")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("It is 4.", "It is 5."))
TRANSCRIPT = "\n\nHuman: 1 + 1?\n\nAssistant: Two.\n\nHuman: 2 + 2?\n\nAssistant:"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def encoder(tokenizer):
    return make_encoder(tokenizer)


def build_pairs(source, dest=None, tok="bytes", **options):
    return build_corpus(source, dest, tok=tok, progress=False, **SIDES | options)


def get_documents(corpus):
    return [(text.ids.tolist(), text.learned.tolist()) for text in corpus]


def get_targets(corpus):
    return [corpus.vocab.textify(text.ids[text.learned]) for text in corpus]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (make_row([GOOD], [BAD], prompt=CONTEXT), PROMPT),
        (make_row([*CONTEXT, GOOD], [*CONTEXT, BAD]), {}),
        (make_row([*CONTEXT, GOOD], [*CONTEXT, BAD], prompt=CONTEXT), PROMPT),
        (make_row([*CONTEXT, GOOD], [*CONTEXT, BAD], prompt="1 + 1?", messages=[*CONTEXT, GOOD]), PROMPT),
        (make_row([*CONTEXT, GOOD], [*CONTEXT, BAD], prompt="2 + 2?", score_chosen=8.5), PROMPT),
        (make_row([*CONTEXT, GOOD], [*CONTEXT, BAD], prompt="2 + 2?"), {}),
        (make_row("It is 4.", "It is 5.", prompt=CONTEXT), PROMPT),
        (make_row(to_sharegpt(GOOD), to_sharegpt(BAD), prompt=list(map(to_sharegpt, CONTEXT))), PROMPT),
        (make_row(to_sharegpt(GOOD), to_sharegpt(BAD), prompt=list(map(to_sharegpt, CONTEXT))), {"chat_col": "prompt"}),
        (make_row(f"{TRANSCRIPT} It is 4.", f"{TRANSCRIPT} It is 5."), {}),
        (make_row(" It is 4.", " It is 5.", prompt=TRANSCRIPT), PROMPT),
        (
            make_row("It is 4.", "It is 5.", instruction="2 + 2?", input="", history=[["1 + 1?", "Two."]]),
            {"prompt_col": "instruction"},
        ),
    ],
)
def test_every_conversational_layout_gives_the_same_pair(row, options, tokenizer, encoder):
    corpus = build_pairs([row], tok=encoder, **options, **CHAT)
    expected = [tokenizer.apply_chat_template([*CONTEXT, side], **CHAT)["input_ids"] for side in (GOOD, BAD)]
    assert [text.ids.tolist() for text in corpus] == expected
    assert get_targets(corpus) == ["It is 4.<|im_end|>", "It is 5.<|im_end|>"]
    assert (corpus.group_sizes.tolist(), corpus.pair_sides.tolist()) == ([2], [1, 2])


@pytest.mark.parametrize(
    ("row", "options", "prompt", "answers"),
    [
        (make_row(" blue", " green", prompt="It is"), PROMPT, "It is", [" blue", " green"]),
        (make_row("It is blue", "It is green", prompt="It is"), PROMPT, "It is", [" blue", " green"]),
        (make_row("It is blue", "It is green", prompt="It is"), {}, "It is", [" blue", " green"]),
        (make_row("Sum: 4", "Sum: 42"), {}, "Sum:", [" 4", " 42"]),
        (make_row(f"{TRANSCRIPT} It is 4.", f"{TRANSCRIPT} It is 5."), {}, TRANSCRIPT, [" It is 4.", " It is 5."]),
        (make_row(4, 5, sum="2+2"), {"template": "{sum}="}, "2+2=", ["4", "5"]),
        (make_row("4", "5", instruction="Add", input="2 2"), {"prompt_col": "instruction"}, "Add\n\n2 2", ["4", "5"]),
    ],
)
def test_text_layouts_learn_only_the_answers(row, options, prompt, answers):
    corpus = build_pairs([row], **options)
    assert ([text.text for text in corpus], get_targets(corpus)) == ([prompt + it for it in answers], answers)


@pytest.mark.parametrize("kind", ["iterator", "jsonl", "parquet", "stream"])
@pytest.mark.parametrize(
    ("row", "column"),
    [
        (make_row([GOOD], [BAD], prompt=CONTEXT), "prompt"),
        (make_row("It is 4.", "It is 5.", prompt="2 + 2?"), "prompt"),
        (make_row(to_sharegpt(GOOD), to_sharegpt(BAD), conversations=list(map(to_sharegpt, CONTEXT))), "conversations"),
        (make_row("It is 4.", "It is 5.", instruction="Add.", input="2, 2"), "instruction"),
    ],
)
def test_a_standard_prompt_column_needs_no_argument(row, column, kind, encoder, tmp_path):
    rows, source = [row | {"rejected": None}, row], tmp_path / f"a.{kind}"
    if kind in ("jsonl", "parquet"):
        getattr(Dataset.from_list(rows), "to_json" if kind == "jsonl" else "to_parquet")(source)
    else:
        source = iter(rows) if kind == "iterator" else Dataset.from_list(rows).to_iterable_dataset()
    actual = build_pairs(source, tok=encoder)
    assert get_documents(actual) == get_documents(build_pairs(rows, tok=encoder, prompt_col=column))
    assert actual.skipped.tolist() == [0]


def test_a_prompt_column_inside_both_sides_is_not_prepended():
    corpus = build_pairs([make_row("Q: Why?\nA: So.", "Q: Why?\nA: No.", prompt="Why?")])
    assert [text.text for text in corpus] == ["Q: Why?\nA: So.", "Q: Why?\nA: No."]


def test_a_repeated_text_prompt_becomes_one_user_message(encoder):
    rows = [make_row("Why?\nSo.", "Why?\nNo.", prompt="Why?"), make_row("Why? So.", "Why? No.", prompt=None)]
    options = {"tok": encoder, "chat_template": TEMPLATE.replace(" | trim", ""), **PROMPT}
    expected = build_pairs([make_row("So.", "No.", prompt="Why?")] * 2, **options)
    assert get_documents(build_pairs(rows, **options)) == get_documents(expected)


def test_an_answer_that_happens_to_start_with_its_prompt_is_whole():
    rows = [make_row("Hi there", "Hi.", prompt="Hi"), *[make_row("Yes", "No", prompt="Well?")] * 2]
    assert get_targets(build_pairs(rows, **PROMPT))[:2] == ["Hi there", "Hi."]


@pytest.mark.parametrize("is_implicit", [False, True])
@pytest.mark.parametrize("is_chat", [False, True])
def test_ids_are_those_that_trl_prepares(is_chat, is_implicit, tokenizer, encoder, tmp_path):
    from trl import DPOConfig, DPOTrainer

    rng, words = random.Random(0), "the sky is blue, 12 or 125 naïve 中文 unbelievable unbelieving".split()
    rows = []
    for index in range(30):
        prompt, *sides = (" ".join(rng.choices(words, k=3)) + end for end in ("?", ".", "!"))
        prompt = make_messages(*["Hi", "Hello"] * (index % 2), prompt) if is_chat else prompt
        sides = [[{"role": "assistant", "content": side}] if is_chat else f" {side}" for side in sides]
        rows.append(make_row(*(prompt + side for side in sides)) if is_implicit else make_row(*sides, prompt=prompt))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    models = [LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes)) for _ in range(2)]
    args = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", max_length=None)
    prepared = DPOTrainer(
        *models, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    ).train_dataset
    corpus = build_pairs(Dataset.from_list(rows), tok=encoder, **({} if is_implicit else PROMPT))
    expected = [(row["prompt_ids"], row[f"{side}_ids"]) for row in prepared for side in ("chosen", "rejected")]
    for (ids, learned), (prompt, answer) in zip(get_documents(corpus), expected, strict=True):
        assert ids + [tokenizer.eos_token_id] * (not is_chat) == prompt + answer  # a loader adds the EOS of text
        assert learned == [False] * len(prompt) + [True] * (len(answer) - 1) + [False] * is_chat  # a last newline


def make_tiktoken():
    ranks = {bytes([byte]): byte for byte in range(256)}
    return tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256})


@pytest.mark.parametrize("tok", [None, str.split, TrainBPE(300), make_tiktoken(), "answerdotai/ModernBERT-base"])
def test_each_side_equals_a_supervised_example_with_any_tokenizer(tok):
    rows = [make_row(" it is me", " nobody", prompt="who is it"), make_row(" so", " no idea", prompt="why")]
    corpus = build_pairs([*rows, make_row(" so", " so", prompt="why")], tok=tok, min_freq=1, **PROMPT)
    same = {"tok": tok, "vocab": corpus.vocab} if tok is str.split else {"tok": corpus}
    for index, side in enumerate(["chosen", "rejected"]):
        assert get_documents(corpus[index::2]) == get_documents(
            build_corpus(rows, completion_col=side, **same, **PROMPT)
        )
    whole = [make_row(row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]) for row in rows]
    assert get_targets(build_pairs(whole, **same))[0].strip().startswith("it is me")


def test_tools_and_a_system_prompt_are_on_both_sides(encoder):
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'}
    columns = {"conversations": [to_sharegpt(CONTEXT[0])], "system": "Be brief.", "tools": '[{"name": "add"}]'}
    corpus = build_pairs([make_row(call, to_sharegpt(BAD), **columns)], tok=encoder, chat_col="conversations", **CHAT)
    assert all(text.text.startswith('[{"name": "add"}]<|im_start|>system\nBe brief.') for text in corpus)
    assert get_targets(corpus) == [call["value"] + "<|im_end|>", "It is 5.<|im_end|>"]


def test_rows_with_a_missing_or_identical_side_are_skipped(encoder):
    good, bad, padded = [*CONTEXT, GOOD], [*CONTEXT, BAD], [*CONTEXT, GOOD | {"content": "It is 4. "}]
    unusable = [[], None, CONTEXT, [*CONTEXT, GOOD | {"content": " "}], good, padded]
    rows = [make_row(side, good) for side in unusable] + [make_row(good, bad)] + [make_row(good, it) for it in unusable]
    corpus = build_pairs(rows, tok=encoder, **CHAT)
    assert (len(corpus), corpus.skipped.tolist()) == (2, [*range(6), *range(7, 13)])
    rows = [make_row(f"{TRANSCRIPT} Four", side) for side in (f"{TRANSCRIPT} ", TRANSCRIPT[:-12], f"{TRANSCRIPT} Five")]
    assert build_pairs(rows).skipped.tolist() == [0, 1]
    with pytest.raises(CorpusError, match="holds no pairs: each of its 2 rows"):
        build_pairs(rows[:2])


@pytest.mark.parametrize(
    ("sides", "prompt"),
    [
        ([[*CONTEXT, GOOD], [*CONTEXT, BAD], make_messages("1 + 1?", "Two.", "3 + 3?", "6")], None),
        ([[*CONTEXT, GOOD], [*CONTEXT, BAD], make_messages("1 + 1?", "Three.", "2 + 2?", "5")], "1 + 1?"),
        ([[*CONTEXT, GOOD], [*CONTEXT, BAD], [{"role": "system", "content": "Lie."}, *CONTEXT, BAD]], None),
        ([[*CONTEXT, GOOD], [*CONTEXT, BAD], make_messages("3 + 3?", "6")], CONTEXT),
        ([f"{TRANSCRIPT} 4", f"{TRANSCRIPT} 5", TRANSCRIPT.replace("2 + 2", "2 + 3") + " 5"], None),
        (["2 + 2? 4", "2 + 2? 5", "2 + 3? 5"], "2 + 2?"),
        (["2 + 2? 4", "2 + 2? 5", "Why? So."], None),
    ],
)
def test_different_prompts_are_an_error_that_names_the_row(sides, prompt, encoder):
    rows = [make_row(sides[0], side, prompt=prompt) for side in (sides[1], None, sides[1], sides[2])]
    with pytest.raises(CorpusError, match=r"row 3 \(counting from 0\): .*prompt"):
        build_pairs(rows, tok=encoder, **(PROMPT if prompt else {}))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (make_row([GOOD], [BAD], question=CONTEXT), {}, "pass prompt_col="),
        (make_row("It is 4.", "It is 5.", question="2 + 2?"), {}, "column 'question'"),
        (make_row("It is 4.", "It is 5.", messages=CONTEXT), {}, "column 'messages'"),
        (make_row("4", "5", prompt="2 + 2?", instruction="Add."), {}, "may hold the prompt"),
        (make_row("It is 4.", "It is 5."), CHAT, "Pass prompt_col="),
        (make_row("4", "5", prompt="2 + 2?", system="Be brief."), PROMPT, "column 'system'"),
        (make_row("4", "5", prompt="Add.", context="2, 2"), PROMPT, "column 'context'"),
        (make_row([GOOD], [BAD], prompt=CONTEXT, weight=0.5), PROMPT, "column 'weight'"),
        ({}, {"rejected_col": None}, "go together"),
        ({}, {"rejected_col": "chosen"}, "must be distinct"),
        ({}, {"completion_col": "answer"}, "give only one"),
        ({}, {"text_col": "text"}, "give only one"),
        ({}, {"chat_col": "messages", **PROMPT}, "chat_col= is the prompt"),
        ({}, {"split_turns": True}, "split_turns= goes with"),
        ({}, {"template": "{prompt}{chosen}"}, "leave {chosen} out"),
        (make_row("4", "5", text="2 + 2?"), dict.fromkeys(SIDES), "holds preference pairs"),
        (make_row(GOOD, BAD, conversations=CONTEXT), dict.fromkeys(SIDES), "holds preference pairs"),
    ],
)
def test_no_column_or_argument_is_ignored(row, options, message, encoder):
    with pytest.raises(CorpusError, match=message):
        build_pairs([row], tok=encoder, **options)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_messages_are_read_from_tables(suffix, encoder, tmp_path):
    rows, path = [make_row(GOOD, None, prompt=CONTEXT), make_row(GOOD, BAD, prompt=CONTEXT)], tmp_path / f"a.{suffix}"
    frame = pd.DataFrame(rows)
    frame.to_json(path, orient="records", lines=True) if suffix == "jsonl" else getattr(frame, f"to_{suffix}")(path)
    actual, expected = (build_pairs(source, tok=encoder, **PROMPT) for source in (path, iter(rows)))
    assert get_documents(actual) == get_documents(expected) and actual.skipped.tolist() == [0]


@pytest.mark.parametrize("tok", ["bytes", str.split])
def test_rows_stay_aligned_through_partitions_shards_and_appends(tok, tmp_path):
    rng, path, dest = random.Random(1), tmp_path / "pairs.jsonl", tmp_path / "corpus"
    rejected = [rng.choice([" no", " no", " yes", None]) for _ in range(3000)]
    rows = [make_row(" yes", side, prompt=f"{index} " * 60, id=index) for index, side in enumerate(rejected)]
    path.write_text("\n".join(map(json.dumps, rows[:2900])))
    build_pairs(path, dest, tok, keep_cols="id", shard_size=50_000, n_workers=2, **PROMPT)
    for _ in range(2):
        corpus = build_corpus(rows[2900:], dest, tok=tok, append=True)
    is_kept = np.array([side == " no" for side in rejected])
    assert corpus.skipped.tolist() == np.flatnonzero(~is_kept).tolist() and len(corpus.shards) > 3
    assert list(corpus.column("id")) == np.flatnonzero(is_kept).repeat(2).tolist()
    assert corpus.group_sizes.tolist() == [2] * is_kept.sum()
    assert [text.strip() for text in get_targets(corpus)] == ["yes", "no"] * is_kept.sum()
    with pytest.raises(CorpusError, match=r"row 3000 \(counting"):
        build_pairs([*rows, make_row(" a", " b", prompt="c", system="d")], tok=tok, **PROMPT)


@pytest.mark.parametrize("options", [{}, PROMPT, {"chat_col": "prompt"}])
def test_an_append_inherits_the_columns_and_the_template(options, encoder, tmp_path):
    rows = [
        make_row([*CONTEXT, first], [*CONTEXT, second], prompt=CONTEXT) for first, second in [(GOOD, BAD), (BAD, GOOD)]
    ]
    build_pairs(rows[:1], tmp_path, encoder, **options, **CHAT)
    corpus = build_corpus(rows[1:], tmp_path, append=True)
    assert get_documents(corpus) == get_documents(build_pairs(rows, tok=encoder, **options, **CHAT))


def test_swapped_sides_do_not_reuse_the_corpus(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,chosen,rejected\nQ,a,b\n")
    build_pairs(path, tmp_path / "corpus", **PROMPT)
    swapped = build_pairs(path, tmp_path / "corpus", chosen_col="rejected", rejected_col="chosen", **PROMPT)
    assert get_targets(swapped) == ["b", "a"]


@pytest.mark.filterwarnings("ignore:.*reasoning")
@pytest.mark.parametrize(("split_turns", "size"), [(None, 2), (False, 1)])
def test_split_turns_is_part_of_the_key_and_is_inherited(split_turns, size, encoder, tmp_path):
    reasoning = [it | {"reasoning_content": "Add."} if it["role"] == "assistant" else it for it in [*CONTEXT, GOOD]]
    rows = [{"messages": messages, "id": index} for index, messages in enumerate([reasoning, [], [*CONTEXT, BAD]])]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    for value in (False if split_turns is None else None), split_turns:
        build_corpus(
            path, tmp_path / "corpus", tok=encoder, chat_col="messages", keep_cols="id", split_turns=value, **CHAT
        )
    corpus = build_corpus(rows[::-1], tmp_path / "corpus", append=True)
    assert (corpus.group_sizes.tolist(), corpus.skipped.tolist()) == ([size, 1, 1, size], [1, 4])
    assert list(corpus.column("id")) == [0] * size + [2, 2] + [0] * size
