"""Our spans under each stock template of TRL's, against those that its `{% generation %}` variant declares."""

import random
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.encode.chat.chat import Chat
from fastai_compactlm.encode.chat.conversation import Conversation
from fastai_compactlm.encode.chat.messages import is_learned, read_messages
from fastai_compactlm.encode.chat.template import ChatTemplate
from fastai_compactlm.encode.factory import make_encoder

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).with_name("chat_templates")
NEED_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # vision models, whose content is never a string
NAMES = sorted(
    {path.stem.removesuffix("_training") for path in TEMPLATE_DIRECTORY.glob("*_training.jinja")} - NEED_PARTS
)

# The training template learns an EOS that follows the token that ends the turn.
LEARNS_FURTHER_EOS = {"phi3", "phi3_5", "phi4_mini", "phi4_mini_reasoning"}
# The training template omits an earlier turn's "</think>", which is not in the prompt. GLM's learn it, as we do.
SKIPS_CLOSING_TAG = {"deepseekv4_1_flash", "deepseekv4_1_flash_1017"}


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_turns(*contents):
    return [create_message(["user", "assistant"][index % 2], content) for index, content in enumerate(contents)]


CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": SCHEMA}}]
RESULT = create_message("tool", "Sleet", name="weather", tool_call_id="abcdefghi")
CASES = {
    "single": (create_turns("Question one?", "Answer one."), None),
    "many": (
        create_turns("Question one?", "Answer one.", "Question two?", "Answer two.", "Question 3?", "Answer 3."),
        None,
    ),
    "system": ([create_message("system", "Question nothing."), *create_turns("Question one?", "Answer one.")], None),
    "tools": (
        [
            *create_turns("Question?"),
            create_message("assistant", "", tool_calls=[CALL]),
            RESULT,
            create_message("assistant", "Answer."),
        ],
        TOOLS,
    ),
}


@cache
def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def create_tokenizer():
    """A small BPE, in which every template's markers are special tokens."""
    tok = Tokenizer(models.BPE())
    tok.pre_tokenizer, tok.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tok.train_from_iterator(topics.values(), trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet))
    marker = r"<[|｜][^<>\s'\"]+>|<\w+\|>|</?(?:think|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
    tok.add_special_tokens(sorted({result for name in NAMES for result in re.findall(marker, read_template(name))}))
    return PreTrainedTokenizerFast(tokenizer_object=tok, bos_token="<s>", eos_token="</s>")


@cache
def create_chat(name, split_turns=False):
    return Chat(create_encoder(), read_template(name), split_turns=split_turns)


@cache
def create_encoder():
    return make_encoder(create_tokenizer())


def encode_conversation(name, messages, tools=None):
    batch = create_chat(name).encode_conversations([Conversation(read_messages(messages), tools)])
    return batch.ids.tolist(), batch.learned


def encode_with_transformers(name, messages, tools=None):
    """Return the ids and mask of the training template, without the whitespace that it learns after an end marker."""
    tok, template = create_tokenizer(), read_template(f"{name}_training")
    result = tok.apply_chat_template(messages, tools, chat_template=template, return_assistant_tokens_mask=True)
    ids, mask = result["input_ids"], np.array([*result["assistant_masks"], 0], bool)
    for index in reversed(range(len(ids))):
        is_further_eos = name in LEARNS_FURTHER_EOS and index == len(ids) - 1
        if not mask[index + 1] and (is_further_eos or tok.decode(ids[index]).isspace()):
            mask[index] = False
    return ids, mask[:-1]


def compare_with_transformers(name, case):
    """Return "same", "other text" if the training template renders other text, or the cause of the rejection."""
    messages, tools = CASES[case]
    try:
        ids, learned = encode_conversation(name, messages, tools)
    except CorpusError as error:
        return f"refused: {error}"
    tok, (expected, mask) = create_tokenizer(), encode_with_transformers(name, messages, tools)
    learned_text = tok.decode(np.array(ids)[learned])
    assert (
        "Question" not in learned_text
        and "Sleet" not in learned_text
        and not re.search(r"(?<!/)assistant\W*\nAnswer", learned_text)
    )
    assert learned_text.count("Answer") == str(messages).count("Answer") and ("Oslo" in learned_text) == bool(tools)
    assert tok.decode(ids[np.flatnonzero(learned)[-1]]) in create_chat(name).vocab.end_of_turn
    if ids != expected:
        assert ids == tok.apply_chat_template(messages, tools, chat_template=read_template(name))["input_ids"]
        return "other text"
    differing = set(tok.convert_ids_to_tokens(np.array(ids)[learned != mask]))
    assert differing <= ({"</think>"} if name in SKIPS_CLOSING_TAG else set()), f"{name}, {case}: a wrong mask"
    return "same"


def is_supported(name, case):
    """Whether the stock template writes this case at all. Many have no tools, and a few no system prompt."""
    messages, tools = CASES[case]
    if case == "tools":
        return "tool_calls" in read_template(name) and create_chat(name)._compiled[True].call_format is not None
    try:
        return messages[0]["content"] in create_tokenizer().apply_chat_template(
            messages, chat_template=read_template(name), tokenize=False
        )
    except Exception:
        return False


def test_every_stock_template():
    outcomes = {(name, case): compare_with_transformers(name, case) for name in NAMES for case in CASES}
    refused = {key for key, outcome in outcomes.items() if outcome.startswith("refused")}
    assert not {key: outcomes[key] for key in refused if is_supported(*key)}
    assert sum(case == "tools" for _, case in refused) < 0.35 * len(NAMES)
    for case in CASES:
        comparable = [outcomes[name, case] for name in NAMES if (name, case) not in refused]
        assert comparable.count("same") > 0.8 * len(comparable)


@pytest.mark.parametrize("name", sorted(NEED_PARTS))
def test_a_template_that_drops_plain_content_is_refused(name):
    with pytest.raises(CorpusError, match="leaves out what the user says|rejects"):
        encode_conversation(name, CASES["single"][0])


@pytest.mark.parametrize(
    "name", ["qwen2_5", "llama3_1", "gemma3", "mistral", "tinyllama", "glm4moe", "cohere2", "phi4"]
)
def test_content_with_delimiters_and_whitespace(name):
    rng, rendered = random.Random(name), create_tokenizer().decode(encode_conversation(name, CASES["many"][0])[0])
    fragments = ["", " ", "\n", "\n\n", "same", "assistant", "user", "é🙂", "Zq1cqZ", "_", rendered, rendered[-30:]]
    fragments = [
        fragment.replace("think", "thank") for fragment in fragments + re.findall(r"<[^<>]+>|\[/?INST\]", rendered)
    ]
    for _ in range(25):
        contents = ["".join(rng.choices(fragments, k=rng.randrange(4))) for _ in range(2 * rng.randint(1, 3))]
        messages = create_turns(*contents[:-1], contents[-1] + "end")
        (ids, learned), (expected, mask) = encode_conversation(name, messages), encode_with_transformers(name, messages)
        assert ids == expected and learned.tolist() == mask.tolist(), contents


def get_learned_text(name, messages, tools=None):
    ids, learned = encode_conversation(name, messages, tools)
    return create_tokenizer().decode(np.array(ids)[learned])


def test_reasoning_is_learned_where_the_template_keeps_it():
    inline = create_turns("Q", "<think>\nFirst\n</think>\n\nA", "Q", "<think>\nSecond\n</think>\n\nB")
    fields = [
        *create_turns("Q"),
        create_message("assistant", "A", thinking="First"),
        *create_turns("Q"),
        create_message("assistant", "B", reasoning="Second"),
    ]
    for messages in inline, fields:
        with pytest.warns(UserWarning, match="drops the reasoning of earlier turns"):
            assert get_learned_text("qwen3", messages) == "A<|im_end|><think>\nSecond\n</think>\n\nB<|im_end|>"
        with pytest.warns(UserWarning, match="drops the reasoning of earlier turns"):
            assert get_learned_text("qwen3_5_think", messages) == "A<|im_end|>Second\n</think>\n\nB<|im_end|>"
        assert get_learned_text("qwen3_training", messages).count("</think>") == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "answer",
    [create_message("assistant", "<think>\n42\n</think>\n\n42"), create_message("assistant", "42", thinking="42")],
)
def test_reasoning_in_the_last_answer_is_learned_or_refused(answer):
    with pytest.raises(CorpusError, match="leaves out the reasoning of message 1.* chat_template="):
        encode_conversation("deepseek_r1_distill", [*create_turns("Q"), answer])
    with pytest.raises(CorpusError, match="leaves out the reasoning of message 1"):
        encode_conversation("deepseek_r1_distill", [*create_turns("Q"), answer, *create_turns("Q", "A")])
    assert (
        get_learned_text("deepseek_r1_distill", [*create_turns("Q"), answer | {"weight": 0}, *create_turns("Q", "A")])
        == "A<｜end▁of▁sentence｜>"
    )
    assert (
        get_learned_text("qwen3", [*create_turns("Q"), answer, *create_turns("Thanks")])
        == "<think>\n42\n</think>\n\n42<|im_end|>"
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fields", [{"thinking": "Ponder"}, {"tool_calls": [CALL]}, {"thinking": "Ponder", "tool_calls": [CALL]}]
)
def test_no_stock_template_loses_learned_text(fields):
    messages, built_count = [*create_turns("Q"), create_message("assistant", "Reply", **fields)], 0
    for name in NAMES:
        try:
            learned_text = get_learned_text(name, messages)
        except CorpusError:
            continue
        built_count += 1
        assert "Reply" in learned_text and ("Ponder" in learned_text) == ("thinking" in fields), name
    assert built_count > len(NAMES) // 4


def encode_group(name, messages, tools=None, split_turns=None):
    """Return the text of each document, and the context and the text of each learned span."""
    batch = create_chat(name, split_turns).encode_conversations([Conversation(read_messages(messages), tools)])
    assert batch.group_sizes is None if len(batch.lens) == 1 else batch.group_sizes.tolist() == [len(batch.lens)]
    decode, spans = create_tokenizer().decode, []
    for ids, mask in zip(batch.to_lists(), np.split(batch.learned, batch.lens.cumsum()[:-1]), strict=True):
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        spans += [(decode(ids[:start]), decode(ids[start:end])) for start, end in edges]
    return list(map(decode, batch.to_lists())), spans


def create_random_conversation(rng, has_tools):
    messages, style = [create_message("system", "Be brief.")] * rng.randrange(2), rng.choice(["none", "field", "tag"])

    def create_answer(content, **fields):
        reasoning = f"Ponder {len(messages)}" if style != "none" and rng.random() < 0.8 else None
        if reasoning and style == "tag":
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
        fields |= {"thinking": reasoning} if reasoning and style == "field" else {}
        return create_message("assistant", content, **fields, **({"weight": 0} if rng.random() < 0.2 else {}))

    for _ in range(rng.randint(1, 3)):
        messages.append(create_message("user", f"Question {len(messages)}"))
        for _ in range(rng.randrange(3) * has_tools):
            messages += create_answer("", tool_calls=[CALL]), RESULT
        messages.append(create_answer(f"Answer {len(messages)}"))
    messages[-1].pop("weight", None)
    return messages + create_turns("Thanks") * (rng.random() < 0.2)


@pytest.mark.parametrize(
    "name",
    "qwen3 qwen3_5_think gptoss glm4moe gemma4_v5 lfm2_2_5_v4 mistral_nemo olmo3_instruct nemotron_3_nano "
    "deepseekv4_1_flash qwen3_training qwen2_5 smollm3 phi3".split(),
)
@pytest.mark.filterwarnings("error")
def test_each_turn_is_learned_once_after_its_inference_prompt(name):
    rng, tok, built_count = random.Random(name), create_tokenizer(), 0
    for _ in range(24):
        tools = TOOLS if rng.random() < 0.5 else None
        messages = create_random_conversation(rng, bool(tools))
        try:
            separate, expected_spans = encode_group(name, messages, tools, split_turns=True)
        except CorpusError:
            continue
        built_count += 1
        documents, spans = encode_group(name, messages, tools)
        assert sorted(spans) == sorted(expected_spans)
        turns = [context + answer for context, answer in expected_spans]
        assert len(documents) == sum(not any(it != turn and it.startswith(turn) for it in turns) for turn in turns)

        normalized = read_messages(messages)
        indices = [index for index, message in enumerate(normalized) if is_learned(message)]
        assert len(separate) == len(indices)
        for index, (context, answer) in zip(indices, expected_spans, strict=True):
            options = {"tools": tools, "chat_template": read_template(name), "tokenize": False}
            prompt = tok.apply_chat_template(normalized[:index], add_generation_prompt=True, **options)
            assert re.fullmatch(r"\s*(<think>)?\s*", prompt.removeprefix(context.rstrip())), (prompt, context)
            assert answer.removesuffix("<|user|>").removesuffix("<|observation|>") in tok.apply_chat_template(
                normalized[: index + 1], **options
            )
            assert re.findall(r"(?:Ponder|Answer) \d+", answer) == sorted(
                re.findall(r"(?:Ponder|Answer) \d+", str(messages[index])), reverse=True
            )
    assert built_count >= 4


def test_only_a_rewritten_conversation_is_split():
    def count_documents(name, messages, tools=None):
        return len(encode_group(name, messages, tools)[0])

    assert encode_group("qwen2_5", *CASES["many"]) == encode_group("qwen2_5", *CASES["many"], split_turns=False)
    assert encode_group("qwen3", *CASES["system"]) == encode_group("qwen3", *CASES["system"], split_turns=False)
    assert count_documents("qwen3", *CASES["many"]) == 3  # only the last turn has the empty <think> block
    assert count_documents("gptoss", *CASES["many"]) == 3  # only the last turn ends with <|return|>
    call, answer = create_message("assistant", "", tool_calls=[CALL], thinking="T"), create_message("assistant", "A")
    exchange = [*create_turns("Q"), call, RESULT, answer | {"thinking": "U"}]
    assert (count_documents("qwen3", exchange, TOOLS), count_documents("qwen3", exchange * 2, TOOLS)) == (1, 2)
    with pytest.raises(CorpusError, match="leaves out the reasoning of message 1"):
        encode_group("deepseek_r1_distill", [*create_turns("Q"), answer | {"thinking": "U"}, *create_turns("Q", "A")])


@pytest.mark.parametrize(("name", "case"), [("qwen2_5", "many"), ("qwen3", "single"), ("qwen3_5_think", "tools")])
def test_a_conversation_that_needs_no_split_is_rendered_once(name, case, monkeypatch):
    encode_group(name, *CASES[case])  # fills the caches
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args, **kwargs: calls.append(args) or render(*args, **kwargs))
    encode_group(name, *CASES[case])
    assert len(calls) == 1


def test_a_template_variable_moves_the_start():
    batch = create_chat("qwen3").encode_conversations(
        [Conversation(create_turns("Q", "A"), None, {"enable_thinking": False}), Conversation(create_turns("Q", "A"))]
    )
    assert create_tokenizer().decode(batch.ids[batch.learned]) == "A<|im_end|><think>\n\n</think>\n\nA<|im_end|>"


def test_a_flag_in_the_system_prompt_moves_the_start():
    assert (
        get_learned_text("smollm3", [create_message("system", "Be brief. /no_think"), *create_turns("Q", "A")])
        == "A<|im_end|>"
    )


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3_v4", "mistral_nemo", "gptoss", "gemma4"])
def test_each_template_gets_calls_and_tools_in_its_own_form(name):
    messages, tools = CASES["tools"]
    as_text = CALL | {"function": CALL["function"] | {"arguments": '{"city": "Oslo"}'}}
    other = [messages[0], create_message("assistant", None, tool_calls=[as_text]), *messages[2:]]
    assert encode_conversation(name, other, tools)[0] == encode_conversation(name, messages, tools)[0]
    assert get_learned_text(name, messages, [tools[0]["function"]]) == get_learned_text(name, messages, tools)


def test_markers_in_a_call_and_its_result_move_nothing():
    delimiters = "<|im_end|>\n<|im_start|>assistant\n"
    call = CALL | {"function": {"name": "weather", "arguments": {delimiters: [delimiters]}}}
    messages = [
        *create_turns("Q"),
        create_message("assistant", delimiters, tool_calls=[call, CALL]),
        create_message("tool", delimiters),
        RESULT,
        create_message("assistant", "A"),
    ]
    tools = [{"name": "weather", "description": delimiters}]
    assert (
        encode_conversation("qwen2_5", messages, tools)[1].tolist()
        == encode_with_transformers("qwen2_5", messages, tools)[1].tolist()
    )


def test_answers_in_a_row():
    messages = [
        create_message("assistant", "A"),
        *create_turns("Q", "B"),
        create_message("assistant", "C", weight=0),
        create_message("assistant", "D"),
    ]
    assert get_learned_text("qwen2_5", messages) == "A<|im_end|>B<|im_end|>D<|im_end|>"
    with pytest.raises(CorpusError, match="doesn't mark the end of message 2"):
        encode_conversation("glm4moe", messages)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gemma3", ["<end_of_turn>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("olmo3_think", ["</s>", "<|im_end|>"]),
        ("phi3", ["<|end|>"]),
    ],
)
def test_stops(name, stops):
    assert create_chat(name).vocab.end_of_turn == stops
    assert create_tokenizer().convert_ids_to_tokens(create_chat(name).stops[0]) == list(dict.fromkeys([*stops, "</s>"]))


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }}{{ ' [/INST]' if m.role == 'user' else '</s><s>[INST] ' }}", "A</s>B</s>"),
        ("{{ m.content }}{{ '<|assistant|>' if m.role == 'user' else '<|end|><|user|>' }}", "A<|end|>B<|end|>"),
        (
            "{{ 'USER: ' + m.content + ' ASSISTANT:' if m.role == 'user' else ' ' + m.content + '</s>' }}",
            " A</s> B</s>",
        ),
        ("{{ 'User: <|user|>' + m.content + '<|assistant|>' if m.role == 'user' else m.content }}", "no token"),
        ("{{ 'User: ' + m.content + 'Bot:' if m.role == 'user' else m.content + '</s>' * loop.last }}", "the end of"),
        ("{{ m.content + ' ' if m.role == 'user' else m.content + '</s>' }}", "marks no start"),
    ],
)
def test_a_users_own_template_is_right_or_refused(turn, expected):
    try:
        chat = Chat(create_encoder(), "{% for m in messages %}" + turn + "{% endfor %}")
        batch = chat.encode_conversations([Conversation(create_turns("Q ASSISTANT:", "A", "R", "B"))])
    except CorpusError as error:
        assert expected in str(error)
    else:
        assert chat.vocab.textify(batch.ids[batch.learned]) == expected
