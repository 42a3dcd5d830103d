"""Conversations, templates and ids, through `build_corpus` and the command."""

import json
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import datasets
import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fastai_compactlm.cli.corpora import run_build as build
from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.encode.chat.chat import Chat
from fastai_compactlm.ingest import settings
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.collate import PackCollator
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.store.corpus import Corpus, concat_corpora
from fastai_compactlm.store.write import write_corpus

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATE = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}" + PROMPT
)
NO_TOOLS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}" + PROMPT


@pytest.fixture(scope="module")
def tok():
    """A small base model's tokenizer: it puts BOS before a text, and its EOS doesn't end a turn."""
    bare = Tokenizer(models.BPE())
    bare.pre_tokenizer, bare.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    start = {
        "special_tokens": ["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
    }
    bare.train_from_iterator(["Bot: Hello there\n\n"] * 9, trainers.BpeTrainer(vocab_size=300, **start))
    bare.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=bare, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def create_turns(*contents):
    return [{"role": ["user", "assistant"][n % 2], "content": content} for n, content in enumerate(contents)]


def build_chats(tok, *conversations, dest=None, **options):
    return build_corpus(
        [{"messages": messages} for messages in conversations], dest, tok=tok, chat_col="messages", **options
    )


def get_learned_texts(corpus):
    return [text.vocab.textify(text.ids if text.learned is None else text.ids[text.learned]) for text in corpus]


TOOL = {"name": "add", "parameters": {"type": "object"}}
CALLS = [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {"b": [2]}}]


def create_tool_conversation(call):
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
    return [*create_turns("Add"), calling, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "Three"}]


def test_every_form_gives_the_templates_ids(tok, tmp_path):
    rows = [{"messages": create_tool_conversation(call), "tools": [TOOL]} for call in CALLS] + [
        {"messages": create_turns("Hi", "Hello")}
    ]
    expected = [tok.apply_chat_template(row["messages"], row.get("tools"))["input_ids"] for row in rows]
    as_text = [create_tool_conversation(call | {"arguments": json.dumps(call["arguments"])}) for call in CALLS]
    parts = create_turns([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}], "Hello")
    openai = [{"messages": messages, "tools": json.dumps([TOOL])} for messages in as_text] + [
        {"messages": parts, "tools": "[]"}
    ]
    roles = ["human", "function_call", "observation", "gpt"]
    turn_lists = [zip(roles, ["Add", json.dumps(call), "3", "Three"], strict=True) for call in CALLS]
    sharegpt = [
        {"messages": [{"from": a, "value": b} for a, b in messages], "tools": [TOOL]} for messages in turn_lists
    ] + rows[2:]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, openai)), encoding="utf-8")
    (tmp_path / "a.json").write_text(json.dumps(sharegpt, indent=2), encoding="utf-8")
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    for source in rows, iter(sharegpt), pd.DataFrame(rows), datasets.Dataset.from_list(rows), *tmp_path.iterdir():
        corpus = build_corpus(source, tok=tok, chat_col="messages")
        assert [list(text) for text in corpus] == expected, source
        assert get_learned_texts(corpus)[1:] == [f"{json.dumps(CALLS[1])}<|im_end|>Three<|im_end|>", "Hello<|im_end|>"]


def test_tools_and_system_columns(tok, tmp_path):
    row = {
        "chat": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
        "system": "Be brief",
        "tools": "none",
    }
    build_corpus([row | {"fns": []}], tmp_path, tok=tok, chat_col="chat", tools_col="fns")
    text = build_corpus([row | {"fns": [TOOL]}], tmp_path, chat_col="chat", append=True)[-1]
    assert text.text.startswith(f"{json.dumps([TOOL])}<|im_start|>system\nBe brief<|im_end|>")
    assert build_corpus([row], tok=tok, chat_col="chat", tools_col="")[0].text.startswith("<|im_start|>system")


def test_rows_with_nothing_to_learn_are_skipped_beside_their_columns(tok):
    unweighted = [turn | {"weight": 0} for turn in create_turns("Q", "A")]
    cells = [
        create_turns("Q"),
        create_turns("Q", "B"),
        None,
        unweighted,
        [],
        create_turns("Q", " "),
        unweighted + create_turns("Q", "C", "Bye"),
    ]
    rows = [{"messages": cell, "row": index} for index, cell in enumerate(cells)]
    corpus = build_corpus(rows, tok=tok, chat_col="messages", keep_cols="row")
    assert (get_learned_texts(corpus), list(corpus.column("row"))) == (["B<|im_end|>", "C<|im_end|>"], [1, 6])
    assert list(corpus.skipped) == [0, 2, 3, 4, 5]
    with pytest.raises(CorpusError, match="nothing to learn: none of its 1 rows"):
        build_chats(tok, create_turns("Q"))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([{"role": "narrator", "content": "x"}], "message 0: it has the unknown role 'narrator'"),
        (create_turns([{"type": "image_url", "image_url": {"url": "x"}}], "A"), "part of type 'image_url'"),
        (create_turns("forbidden", "A"), "rejects this conversation: not that"),
        (create_tool_conversation({"name": "add", "arguments": "{oops"}), "arguments must be JSON"),
        ([{"role": "user", "body": "x"}], "field 'body'"),
        ([{"role": "assistant", "content": "x", "weight": 0.5}], "weight is 0.5"),
        ("Just text", "must be JSON"),
        (["Hi", "Hello"], "a role and a content"),
    ],
)
def test_a_bad_row_is_named(tok, bad, cause):
    strict = "{% if messages[0].content == 'forbidden' %}{{ raise_exception('not that') }}{% endif %}" + TEMPLATE
    with pytest.raises(CorpusError, match=rf"row 3 .*{cause}"):
        build_chats(tok, create_turns("Q", "A"), None, create_turns("Q"), bad, chat_template=strict)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_col": "m", "text_col": "m"}, "give only one"),
        ({"chat_col": "m", "template": "{m}"}, "template= goes with"),
        ({"chat_template": TEMPLATE}, "chat_template= goes with"),
        ({"chat_col": "m", "tok": "bytes"}, "need a Hugging Face tokenizer"),
        ({"chat_col": "m", "tools_col": "fns"}, "no column 'fns'"),
        ({"chat_col": "m", "tools_col": "t", "chat_template": NO_TOOLS}, "no place for tools"),
        ({"chat_col": "m", "chat_template": "{% for %}"}, "isn't valid Jinja"),
        ({"chat_col": "m", "chat_template": TEMPLATE.removesuffix(PROMPT)}, "where the role's header ends"),
        ({"prompt_col": "q", "completion_col": "a", "tools_col": "m"}, "plain text"),
        ({"prompt_col": ["q", "m"], "completion_col": "a", "template": "{q}"}, "each column that it joins"),
        ({"completion_col": "a", "template": "{q} {a}"}, "leave {a} out"),
        ({"completion_col": "a"}, "give both"),
        ({"text_col": "m"}, "chat_col"),
    ],
)
def test_bad_arguments(tok, options, cause):
    with pytest.raises(CorpusError, match=cause):
        build_corpus([{"m": create_turns("Q", "A"), "q": "Q", "a": "A", "t": [TOOL]}], **{"tok": tok} | options)


@pytest.mark.parametrize(
    "escape", ["''.__class__.__mro__", "'{0.__class__.__mro__}'.format('')", "messages.pop()", "messages[0].clear()"]
)
def test_a_template_stays_in_transformers_sandbox(tok, escape):
    with pytest.raises(CorpusError, match="unsafe"):
        build_chats(tok, create_turns("Q", "A"), chat_template=f"{{{{ {escape} }}}}{TEMPLATE}")


def test_a_token_that_crosses_the_edge_of_a_span_is_learned(tok):
    plain = "{% for m in messages %}{{ 'Bot' if m.role == 'assistant' else 'Me' }}: {{ m.content }}</s>{% endfor %}"
    corpus = build_chats(
        tok,
        create_turns("Q", "Hello"),
        create_turns("Q", "A \ud83d"),
        chat_template=plain + "{{ 'Bot: ' * add_generation_prompt }}",
    )
    assert get_learned_texts(corpus) == [" Hello</s>", "A \ufffd</s>"] and corpus[0].text == "Me: Q</s>Bot: Hello</s>"


def test_trls_prompt_and_completion(tok):
    messages = create_turns("Q", "A", "R", "B")
    for prompt, completion in (messages[:3], messages[3:]), (messages[:3], "B"):
        rows = iter([{"prompt": prompt, "completion": completion}])
        corpus = build_corpus(rows, tok=tok, prompt_col="prompt", completion_col="completion")
        assert list(corpus[0]) == tok.apply_chat_template(messages)["input_ids"] and get_learned_texts(corpus) == [
            "B<|im_end|>"
        ]


def test_loaders_add_no_eos_and_keep_conversations_whole(tok):
    corpus = build_chats(tok, *(create_turns("Q", "A" * size) for size in (1, 5, 9, 20)))
    row = int(corpus.lens[2])
    with pytest.raises(CorpusError, match="1 of 4") as error:
        PackedDataLoader(corpus, 1, row)
    fitting = eval(re.search(r"corpus\[.*\]", str(error.value))[0])
    assert len(fitting) == 3
    for batches in PackedDataLoader(fitting, 1, row), [PackCollator(tok.eos_token_id)(list(fitting))]:
        targets = np.concatenate([y[y != -100].numpy() for *_, y in batches])
        assert sorted(tok.decode(targets).split("<|im_end|>")) == ["", "A", "A" * 5, "A" * 9]


def test_views_copies_and_appends_keep_the_template(tok, tmp_path):
    own = "Intro " + TEMPLATE
    plain, chat = (
        build_corpus(["Text"], tmp_path / "plain", tok=tok),
        build_chats(tok, create_turns("Q", "A"), chat_template=own),
    )
    mixed = concat_corpora([plain, chat])
    copies = [chat[:1], mixed, pickle.loads(pickle.dumps(mixed)), write_corpus(mixed, tmp_path / "copy")]
    copies += [build_chats(None, create_turns("Q", "A"), dest=tmp_path / "plain", append=True, chat_template=own)]
    copies += [
        build_chats(tmp_path / "copy", create_turns("Q", "A")),
        build_chats(tok, create_turns("Q", "A"), vocab=chat.vocab),
    ]
    for copy in copies:
        assert copy[-1] == chat[0] and copy.vocab.tokenizer.to_transformers().chat_template == own
        assert Chat(copy).encode_prompt(create_turns("Q")) == list(chat[0])[: chat[0].learned.argmax()]
        assert Chat(copy).stops == ([3, 1], [])
    assert not plain.vocab.end_of_turn and tok.chat_template == TEMPLATE
    with pytest.raises(CorpusError, match="different chat templates"):
        concat_corpora([chat, build_chats(tok, create_turns("Q", "A"))])
    with pytest.raises(CorpusError, match="different chat templates"):
        build_chats(tok, create_turns("Q", "B"), dest=tmp_path / "copy", append=True, chat_template=TEMPLATE)


def test_reuse_and_appends_on_another_day(tok, tmp_path, monkeypatch):
    dated = "{{ strftime_now('%Y') }}" + TEMPLATE

    def build_and_append():
        build_corpus(iter([{"chat": create_turns("Q", "A")}]), tmp_path, tok=tok, chat_col="chat", chat_template=dated)
        build_corpus(iter([{"chat": create_turns("Q", "B")}]), tmp_path, tok=tok, append=True)
        return build_corpus(iter(["Text"]), tmp_path, append=True)

    with monkeypatch.context() as patch:
        patch.setattr(settings, "datetime", type("Past", (datetime,), {"now": lambda: datetime(1999, 1, 1)}))
        build_and_append()
    corpus = build_and_append()
    assert get_learned_texts(corpus) == ["A<|im_end|>", "B<|im_end|>", "<s>Text"] and corpus[1].text.startswith("1999")
    assert [text.closed for text in corpus] == [True, True, False]
    for template in dated, TEMPLATE:
        [text] = build_chats(tok, create_turns("Q", "A"), dest=tmp_path, chat_template=template, overwrite=True)
        assert list(text) == tok.apply_chat_template(create_turns("Q", "A"), chat_template=template)["input_ids"]


def test_workers_shards_and_compression_change_nothing(tok, paragraphs):
    rows = [create_turns(*paragraphs[start : start + 1 + start % 5]) for start in range(900)]
    expected = build_chats(tok, *rows, n_workers=0)
    with ThreadPoolExecutor(2) as threads:
        for options in {"n_workers": 2, "shard_size": 50_000, "compress": True}, {"executor": threads}:
            corpus = build_chats(tok, *rows, **options)
            assert list(corpus) == list(expected) and all(text.closed for text in corpus) and len(corpus.skipped) == 180


def test_several_prompt_columns_and_templates(tmp_path):
    rows = [{"task": "Add", "input": "1, 2", "out": "3"}, {"task": "Greet", "out": "Hi"}, {"task": "None", "out": ""}]
    corpus = build_corpus(rows, tok="bytes", prompt_col=["task", "input"], completion_col="out")
    assert ([text.text for text in corpus], get_learned_texts(corpus)) == (["Add\n\n1, 23", "GreetHi"], ["3", "Hi"])
    build_corpus(rows[:1], tmp_path, tok="bytes", template="{{{task}}} {input}: ", completion_col="out")
    corpus = build_corpus([rows[1] | {"input": None}], tmp_path, append=True)
    assert [text.text for text in corpus] == ["{Add} 1, 2: 3", "{Greet} : Hi"]
    assert build_corpus(rows, tok="bytes", template="{out} = {task}")[0].text == "3 = Add"


def test_ids_with_labels_and_masks(tok, tmp_path):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 1, 1], "labels": [-100, 6, 1, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]},
        {"input_ids": [5, 6, 3], "completion_mask": [0, 1, 1], "assistant_masks": [1, 0, 1]},
        {"input_ids": []},
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    for source in rows, *tmp_path.iterdir():
        corpus = build_corpus(source, tok=tok, ids_col="input_ids")
        assert [list(text) for text in corpus] == [[5, 6, 7], [5, 6, 1], [5, 6, 7], [5, 6, 3]]
        assert [list(text.ids[text.learned]) for text in corpus[1:]] == [[6, 1], [6, 7], [3]]
        assert [text.closed for text in corpus] == [False, True, False, True] and list(corpus.skipped) == [2, 5]
    assert list(build_corpus([{"ids": [2, 1]}], vocab=["xxunk", "a", "b"], ids_col="ids")[0]) == [2, 1]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"ids": [5, 999]}, "outside the vocab"),
        ({"ids": [5, -1]}, "outside the vocab"),
        ({"ids": [5, 1.5]}, "integers"),
        ({"ids": "text"}, "must be JSON"),
        ({"ids": [5, 6], "labels": [6, -100]}, "unshifted"),
        ({"ids": [5, 6], "completion_mask": [1]}, "differ in length"),
        ({"ids": [5, 6], "seq_lengths": [1, 1]}, "packed"),
    ],
)
def test_a_bad_row_of_ids_is_named(tok, bad, cause):
    with pytest.raises(CorpusError, match=rf"row 1 .*{cause}"):
        build_corpus([{"ids": [5]}, bad], tok=tok, ids_col="ids")


@pytest.mark.parametrize("first", [None, "bytes"])
def test_a_corpus_can_be_passed_as_tok(tmp_path, first):
    corpus = build_corpus(["a b a b a b"], tmp_path, tok=first)
    for named in corpus, corpus[:0], tmp_path, str(tmp_path):
        other = build_corpus(["b c"], tok=named)
        assert (
            other.vocab.fingerprint == corpus.vocab.fingerprint
            and other[0] == build_corpus(["b c"], vocab=corpus.vocab)[0]
        )
    with pytest.raises(CorpusError, match="another vocab"):
        build_corpus(["a"], tok=corpus, vocab=["xxunk"])


def test_a_repeated_command_loads_no_tokenizer_and_misses_no_change(tok, tmp_path):
    source, dest, directory, template = (tmp_path / name for name in ("a.jsonl", "corpus", "tok", "chat.jinja"))
    tok.save_pretrained(directory)
    template.write_text(TEMPLATE, encoding="utf-8")
    source.write_text(json.dumps({"m": create_turns("Q", "A")}), encoding="utf-8")
    options = {"chat_col": "m", "tok": str(directory), "chat_template": str(template)}

    def run_build_command():
        build([str(source)], str(dest), quiet=True, **options)
        return Corpus(dest)

    run_build_command()
    slow_imports = "{'transformers', 'tokenizers', 'torch', 'numba'} & set(sys.modules)"
    call = f"build([{str(source)!r}], {str(dest)!r}, **{options})"
    code = f"import sys; from fastai_compactlm.cli.corpora import run_build as build; {call}"
    subprocess.run([sys.executable, "-c", f"{code}; assert not {slow_imports}"], check=True)
    source.write_text(json.dumps({"m": create_turns("Q", "B")}), encoding="utf-8")
    assert get_learned_texts(run_build_command()) == ["B<|im_end|>"]
    template.write_text("Intro " + TEMPLATE, encoding="utf-8")
    assert run_build_command()[0].text.startswith("Intro")
    extended = AutoTokenizer.from_pretrained(directory)
    extended.add_tokens(["Intro"])
    extended.save_pretrained(directory)
    assert run_build_command()[0].tokens[0] == "Intro"
    options["compress"] = True
    assert run_build_command().manifest["encoding"] == "ranked"
