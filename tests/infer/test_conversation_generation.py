"""Generating from conversations: the rendered prompt, where the answer stops, and what is saved with it."""

import json
from functools import cache

import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.learner import load_learner
from peft import LoraConfig, PeftModel, get_peft_model
from tiny_models import tiny_lm
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from fastai_compactlm.all import (
    CorpusError,
    PackedDataLoader,
    SmallGPT,
    TrainBPE,
    build_corpus,
    causal_lm_learner,
    generate_batch,
    score_continuations,
)

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
ANSWERS = {"sky?": "blue", "grass?": "green, mostly.", "snow?": "white"}


def make_question(question):
    return [{"role": "user", "content": question}]


@cache
def get_tokenizer(has_markers):
    """It has no template, and its EOS never appears in a conversation."""
    text = " ".join([*ANSWERS, *ANSWERS.values(), "user assistant\n"])
    tok = build_corpus([text] * 9, tok=TrainBPE(280), progress=False).vocab.tokenizer.to_transformers()
    tok.add_tokens(["<turn>", "<done>"] * has_markers, special_tokens=True)
    return tok


def fine_tune(model, tok, n_epochs=60, lr=1e-2):
    chats = [
        [*make_question(question), {"role": "assistant", "content": answer}] for question, answer in ANSWERS.items()
    ]
    corpus = build_corpus(chats, tok=tok, chat_col="messages", chat_template=TEMPLATE, progress=False)
    learn = causal_lm_learner(DataLoaders(*(PackedDataLoader(corpus, 1, 192) for _ in range(2))), model)
    with learn.no_bar(), learn.no_logging():
        learn.fit(n_epochs, lr)
    return learn


def make_model(tok):
    model = tiny_lm("llama", scale=0.05, vocab_size=len(tok))
    model.generation_config.eos_token_id = tok.eos_token_id
    return model


@pytest.fixture(scope="module", params=[True, False], ids=["one token", "several tokens"])
def learn(request):
    tok = get_tokenizer(request.param)
    return fine_tune(make_model(tok), tok)


def answer_with_transformers(directory, question, model=None):
    tok = AutoTokenizer.from_pretrained(directory)
    model = model or AutoModelForCausalLM.from_pretrained(directory)
    inputs = tok.apply_chat_template(make_question(question), add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=40)
    return tok.decode(ids[0, inputs["input_ids"].shape[1] :]).removesuffix(tok.eos_token)


def test_an_answer_stops_at_the_end_of_its_turn(learn):
    assert {question: learn.predict(make_question(question)) for question in ANSWERS} == ANSWERS
    sharegpt = [{"from": "human", "value": "snow?"}]
    prompts = [make_question("sky?"), "<turn>user\ngrass?<done>\n<turn>assistant\n", sharegpt]
    assert generate_batch(learn, None, prompts, 40) == list(ANSWERS.values())
    [ids] = generate_batch(learn, None, [make_question("sky?")], 40, return_ids=True)
    assert learn.dls.vocab.textify(ids) == "blue"


def test_the_unwrapped_model_keeps_its_template(learn):
    tok = get_tokenizer("<done>" in learn.dls.vocab)
    assert generate_batch(learn.model, tok, [make_question("sky?")], 40) == ["blue"]
    assert tok.chat_template is None
    right, wrong = score_continuations(learn.model, tok, make_question("sky?"), ["blue", "white"])
    assert right.sum() > -1 > wrong.sum()


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_saved_or_exported_model_stops_there_too(learn, tmp_path):
    learn.save_pretrained(tmp_path)
    assert answer_with_transformers(tmp_path, "grass?") == "green, mostly.<done>"
    [output] = pipeline("text-generation", str(tmp_path))(make_question("sky?"), do_sample=False)
    assert output["generated_text"][-1]["content"].removesuffix("<done>") == "blue"
    assert generate_batch(str(tmp_path), None, [make_question("grass?")], 40) == ["green, mostly."]
    assert learn.model.generation_config.eos_token_id == learn.dls.vocab.eos_id
    learn.export(tmp_path / "export.pkl")
    assert load_learner(tmp_path / "export.pkl").predict(make_question("snow?")) == "white"


def test_a_small_gpt_answers_and_is_saved(tmp_path):
    torch.manual_seed(0)
    learn = fine_tune(SmallGPT(len(tok := get_tokenizer(True)), 192, width=32), tok)
    assert learn.predict(make_question("grass?")) == "green, mostly."
    learn.save_pretrained(tmp_path)
    assert answer_with_transformers(tmp_path, "sky?") == "blue<done>"


def add_adapter(model, config):
    model.add_adapter(config)
    return model


@pytest.mark.parametrize(
    "adapt, base_stops_at_turn_end", [(get_peft_model, True), (get_peft_model, False), (add_adapter, False)]
)
def test_an_adapter_reloads_and_stops(tmp_path, adapt, base_stops_at_turn_end):
    model = make_model(tok := get_tokenizer(True))
    if base_stops_at_turn_end:
        model.generation_config.eos_token_id = tok.convert_tokens_to_ids("<done>")
    model.save_pretrained(tmp_path / "base")
    config = LoraConfig(r=8, target_modules="all-linear", modules_to_save=["lm_head"])
    learn = fine_tune(adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config), tok, 80)
    before = {name: weight.clone() for name, weight in learn.model.state_dict().items()}
    learn.model.save_pretrained(dest := tmp_path / "tuned")  # an earlier adapter in the directory must not act twice
    learn.save_pretrained(dest)
    assert answer_with_transformers(dest, "grass?") == "green, mostly.<done>"
    assert generate_batch(str(dest), None, [make_question("grass?")], 40) == ["green, mostly."]
    assert all(torch.equal(weight, before[name]) for name, weight in learn.model.state_dict().items())

    assert (dest / "adapter_config.json").exists() == base_stops_at_turn_end != (dest / "config.json").exists()
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = PeftModel.from_pretrained(base, dest if base_stops_at_turn_end else dest / "adapter")
    assert answer_with_transformers(dest, "sky?", adapted).startswith("blue<done>")


def test_merged_weights_saved_over_their_adapter_do_not_get_it_again(tmp_path):
    model = make_model(tok := get_tokenizer(True))
    learn = fine_tune(get_peft_model(model, LoraConfig(target_modules="all-linear")), tok, 5)
    learn.model.save_pretrained(tmp_path)
    learn.model = learn.model.merge_and_unload().eval()
    learn.save_pretrained(tmp_path)
    x = torch.tensor([[5, 6, 7]])
    assert torch.allclose(AutoModelForCausalLM.from_pretrained(tmp_path)(x).logits, learn.model(x).logits, atol=1e-5)
    assert not list(tmp_path.rglob("adapter*"))


def test_the_prompt_is_the_templates_own_with_its_tools():
    tok = get_tokenizer(True)
    model, tools = make_model(tok), [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
    ids = tok.apply_chat_template(make_question("sky?"), tools, chat_template=template, add_generation_prompt=True)[
        "input_ids"
    ]
    actual = generate_batch(model, tok, [make_question("sky?")], 6, tools=json.dumps(tools), chat_template=template)
    assert actual == generate_batch(model, tok, [ids], 6) != generate_batch(model, tok, [ids[-12:]], 6)


def test_invalid_arguments_are_named():
    model = make_model(tok := get_tokenizer(True))
    with pytest.raises(CorpusError, match="no chat template"):
        generate_batch(model, tok, [make_question("sky?")])
    with pytest.raises(TypeError, match=r"pass \[messages\]"):
        generate_batch(model, tok, make_question("sky?"))
    with pytest.raises(CorpusError, match="chat_template= is for conversations"):
        generate_batch(model, tok, ["sky?"], chat_template=TEMPLATE)
    with pytest.raises(CorpusError, match="Prompt 1: .*unknown role 'narrator'"):
        generate_batch(model, tok, ["sky?", [{"role": "narrator", "content": "Once"}]], chat_template=TEMPLATE)
    with pytest.raises(TypeError, match="Did you mean 'top_k'"):
        generate_batch(model, tok, ["sky?"], topk=3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"do_sample": False, "top_k": 9}, "top_k has no effect, since do_sample=False"),
        ({"do_sample": False, "temperature": 0.7}, "temperature has no effect"),
        ({"do_sample": True, "temperature": 0}, "do_sample has no effect, since temperature=0"),
        ({"temperature": 0, "top_p": 0.9}, "top_p has no effect"),
        ({"temperature": float("nan")}, "must be finite"),
        ({"eos_id": 10**6}, "eos_id must be ids"),
        ({"eos_id": "<done>"}, "eos_id must be ids"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}]}, "tools"),
    ],
)
def test_an_option_without_effect_is_refused(options, message):
    model = make_model(tok := get_tokenizer(True))
    with pytest.raises(ValueError, match=message):
        generate_batch(model, tok, [make_question("sky?")], chat_template=TEMPLATE, **options)


def test_predict_samples_as_generate_batch_does(learn):
    options = dict(temperature=3.0, top_k=20, top_p=0.95, repetition_penalty=1.2)
    answers = [learn.predict(make_question("sky?"), 8, seed=seed, **options) for seed in range(4)]
    decoded = learn.dls.vocab.textify
    batched = [
        generate_batch(learn, None, [make_question("sky?")], 8, seed=n, return_ids=True, **options) for n in range(4)
    ]
    assert answers == [decoded(ids) for [ids] in batched] and len(set(answers)) > 1
