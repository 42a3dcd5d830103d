"""What `save_pretrained` writes is the trained model, with the corpus's special ids and nothing stale."""

import os
from copy import deepcopy
from functools import cache

import accelerate
import peft
import pytest
import torch
import transformers
from fastai.data.core import DataLoaders
from tiny_models import tiny_lm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastai_compactlm.all import (
    CorpusError,
    PackedDataLoader,
    SmallGPT,
    TrainBPE,
    build_corpus,
    causal_lm_learner,
    generate_batch,
)
from fastai_compactlm.model.packed_model import get_logits
from fastai_compactlm.train.saving import save_pretrained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TEXT = 'She said "it\'s 1234" and left.'
IDS = torch.arange(250, 0, -10)[None]


@cache
def get_corpus():
    return build_corpus([TEXT] * 8, tok=TrainBPE(260), progress=False)


def make_model(kind="llama", **changes):
    return tiny_lm(kind, **{"vocab_size": len(get_corpus().vocab), "num_hidden_layers": 1} | changes)


def make_pretrained(directory, **changes):
    make_model(**{"eos_token_id": get_corpus().vocab.eos_id} | changes).save_pretrained(directory)
    return AutoModelForCausalLM.from_pretrained(directory)


def make_learner(model, corpus=None):
    return causal_lm_learner(DataLoaders(*(PackedDataLoader(corpus or get_corpus(), 2, 32) for _ in range(2))), model)


def add_lora(model, adapter_name="default", **options):
    """Every trainable weight is perturbed, as by training."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | options), adapter_name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def save_model(model, dest, **options):
    save_pretrained(model, get_corpus().vocab, dest, **options)


def assert_loads_as(dest, model, loader=AutoModelForCausalLM):
    actual = loader.from_pretrained(dest)(IDS).logits
    torch.testing.assert_close(actual, get_logits(model.eval()(IDS)), atol=1e-4, rtol=1e-4)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_model_from_a_config_stops_at_the_corpus_eos(tmp_path):
    vocab, learn = get_corpus().vocab, make_learner(make_model(scale=0.05, bos_token_id=1, eos_token_id=2))
    with learn.no_bar(), learn.no_logging():
        learn.fit(15, 1e-2)
    learn.save_pretrained(tmp_path)
    generate = transformers.pipeline("text-generation", str(tmp_path))
    assert vocab[2] == '"' and generate("She", do_sample=False)[0]["generated_text"] == TEXT
    for config in (generate.model.config, generate.model.generation_config):
        assert (config.eos_token_id, config.bos_token_id) == (vocab.eos_id, None)
    assert learn.model.config.eos_token_id == 2
    assert generate_batch(learn.model, get_corpus(), ["She"], 40) == [TEXT.removeprefix("She")]


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "mixtral", "opt", "phi3", "cohere", "mamba", "gpt2", "lfm2"])
def test_each_architecture_loads_with_the_corpus_tokenizer(tmp_path, kind):
    model = tiny_lm(kind, vocab_size=260, pad_token_id=5, bos_token_id=1, eos_token_id=[2, 7])
    save_model(model, tmp_path)
    tokenizer, config = AutoTokenizer.from_pretrained(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    assert tokenizer(TEXT).input_ids == list(get_corpus()[0])
    assert (config.eos_token_id, config.bos_token_id, config.pad_token_id) == (tokenizer.eos_token_id, None, None)


def test_a_pretrained_model_keeps_only_special_stop_ids_and_words_have_their_own(tmp_path):
    tokenizer = deepcopy(get_corpus().vocab.tokenizer.to_transformers())
    tokenizer.add_special_tokens({"pad_token": "<pad>", "bos_token": "<s>", "extra_special_tokens": ["<tool>"]})
    tool_id, words = tokenizer.convert_tokens_to_ids("<tool>"), build_corpus([TEXT] * 3).vocab
    model = make_pretrained(tmp_path, vocab_size=263, eos_token_id=[2, tool_id])
    cases = [
        (build_corpus([TEXT], tok=tokenizer).vocab, [tool_id, 0], tokenizer.bos_token_id, tokenizer.pad_token_id),
        (words, words.ids["xxeos"], words.ids["xxbos"], words.ids["xxpad"]),
    ]
    for vocab, *expected in cases:
        save_pretrained(model, vocab, tmp_path)
        config = transformers.GenerationConfig.from_pretrained(tmp_path)
        assert [config.eos_token_id, config.bos_token_id, config.pad_token_id] == expected
    assert not list(tmp_path.glob("tokenizer*"))


def test_a_pad_token_that_the_model_lacks_is_not_its_pad_id(tmp_path):
    tokenizer = deepcopy(get_corpus().vocab.tokenizer.to_transformers())
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    save_model(make_model(), tmp_path, tokenizer=tokenizer)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.pad_token_id is None


ADAPTERS = {
    "plain": {},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head", "norm"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [250, 3]},
    "dora": {"use_dora": True, "adapter_name": "named"},
    "pissa": {"init_lora_weights": "pissa"},
}


@pytest.mark.parametrize("merge", [None, True, False])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_on_a_tied_base_gives_the_same_logits(tmp_path, name, merge):
    model = add_lora(make_pretrained(tmp_path / "base", tie_word_embeddings=True), **ADAPTERS[name])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_model(model, dest := tmp_path / "tuned", merge=merge)
    assert_loads_as(dest, model, peft.AutoPeftModelForCausalLM if merge is False else AutoModelForCausalLM)
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    assert not (dest / "compactlm_base").exists() and model.config.tie_word_embeddings
    if merge is not None or name == "plain":
        assert (dest / "config.json").exists() == bool(merge) != (dest / "adapter_config.json").exists()


@pytest.mark.parametrize("merge", [None, False])
@pytest.mark.parametrize("base_state", ["from a config", "resized", "modified", "one row modified", "deleted", "dest"])
def test_an_adapter_whose_base_is_not_the_stored_one(tmp_path, base_state, merge):
    base = make_model() if base_state == "from a config" else make_pretrained(tmp_path / "base")
    dest = tmp_path / ("base" if base_state == "dest" else "tuned")
    if base_state == "resized":
        base.resize_token_embeddings(264, mean_resizing=False)
    if base_state == "modified":
        base.model.norm.weight.data *= 1.1
    if base_state == "one row modified":
        base.model.embed_tokens.weight.data[250] += 1
    if base_state == "deleted":
        (tmp_path / "base/model.safetensors").unlink()
    model = add_lora(base)
    for _ in range(2):
        save_model(model, dest, merge=merge)
    assert (dest / "adapter_config.json").exists() == (merge is False)
    if (base_state, merge) == ("resized", False):
        stored = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        stored.resize_token_embeddings(264, mean_resizing=False)
        torch.testing.assert_close(peft.PeftModel.from_pretrained(stored, dest)(IDS).logits, model(IDS).logits)
    else:
        assert_loads_as(dest, model)


def test_an_adapter_finds_its_base_from_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(model := add_lora(make_pretrained("base")), "tuned")
    monkeypatch.chdir("tuned")
    assert_loads_as(tmp_path / "tuned", model)


def test_a_saved_adapter_trains_further_by_name(tmp_path):
    save_model(model := add_lora(make_pretrained(tmp_path / "base")), dest := tmp_path / "tuned")
    learn = make_learner(dest)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 1e-2)
    learn.save_pretrained(dest)
    assert_loads_as(dest, learn.model)
    assert (dest / "adapter_config.json").exists() and not torch.allclose(learn.model(IDS).logits, model(IDS).logits)


def test_a_small_update_to_a_bfloat16_base_survives_the_merge(tmp_path):
    model = add_lora(make_model().bfloat16())
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    layer.lora_B.default.weight.data *= 1e-3
    save_model(model, tmp_path, merge=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].self_attn.q_proj.weight
    torch.testing.assert_close(merged - layer.weight, layer.get_delta_weight("default").float(), atol=1e-7, rtol=0)
    assert layer.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("wrap", ["bfloat16", "untied", "compiled", "compiled blocks", "distributed", "small gpt"])
def test_saving_does_not_modify_the_model_or_the_random_state(tmp_path, wrap, request):
    model = wrapped = SmallGPT(260, 32, width=8) if wrap == "small gpt" else make_model(tie_word_embeddings=True)
    if wrap == "bfloat16":
        model.bfloat16()
    if wrap == "untied":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    if wrap == "compiled":
        wrapped = torch.compile(model, backend="eager")
    if wrap == "compiled blocks":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    if wrap == "distributed":
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    vocab, state = get_corpus().vocab, torch.get_rng_state()
    with torch.autocast("cpu"):
        save_pretrained(wrapped.train(), vocab, tmp_path)
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())
    if wrap == "bfloat16":
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
    else:
        with torch.compiler.set_stance("force_eager"):
            assert_loads_as(tmp_path, model)


def test_a_model_with_accelerate_wrappers_is_saved_and_keeps_them(tmp_path, request):
    accelerate.state.AcceleratorState._reset_state(True)
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    model = add_lora(make_model())
    accelerate.hooks.attach_execution_device_hook(model, "cpu")
    forward = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model).forward
    save_model(model, tmp_path, merge=True)
    assert model.forward == forward
    assert_loads_as(tmp_path, accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False))


def test_each_form_replaces_the_one_before_and_other_files_stay(tmp_path):
    (dest := tmp_path / "dest").mkdir()
    (dest / "README.md").write_text("mine")
    (dest / "chat_template.jinja").write_text("stale")
    adapted, unstopped = (
        add_lora(make_pretrained(tmp_path / "a")),
        add_lora(make_pretrained(tmp_path / "b", eos_token_id=2)),
    )
    saves = [(make_model(), {}), (adapted, {}), (unstopped, {}), (make_model(scale=0.1), {"max_shard_size": "40kB"})]
    for index, (model, options) in enumerate([*saves, (make_model(scale=0.3), {})]):
        for directory in (dest, fresh := tmp_path / str(index)):
            save_model(model, directory, **options)
        assert read_files(dest) == read_files(fresh) | {type(dest)("README.md"): b"mine"}
        assert_loads_as(dest, model)
        assert (dest / "adapter").exists() == (model is unstopped)
        assert (dest / "model.safetensors.index.json").exists() == bool(options)


def test_a_failed_write_or_check_changes_nothing(tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    save_model(make_model(), tmp_path)
    before, model = read_files(tmp_path), make_model(hidden_size=16)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("transformers.modeling_utils.safe_save_file", raise_disk_full)
        save_model(model, tmp_path)
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: logits * 1.01)
    for dest in (tmp_path, tmp_path / "new"):
        with pytest.raises(CorpusError, match="is unchanged.*logits differ"):
            save_model(model, dest)
    assert read_files(tmp_path) == before and len(os.listdir(tmp_path)) == len(before)


def test_an_end_of_turn_that_also_ends_the_prompt_does_not_end_the_answer(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    chat = [{"role": "user", "content": "She"}, {"role": "assistant", "content": "left"}]
    corpus = build_corpus([chat], tok=get_corpus(), chat_col="messages", chat_template=template, progress=False)
    save_pretrained(make_model(), corpus.vocab, tmp_path)
    [output] = transformers.pipeline("text-generation", str(tmp_path))(chat[:1], do_sample=False, max_new_tokens=3)
    assert corpus.vocab.end_of_turn == ["<end>"] and output["generated_text"][-1]["content"]


def test_a_quantized_model_is_saved_as_its_adapter_and_never_merged(tmp_path):
    model = add_lora(make_pretrained(tmp_path / "base"))
    model.get_base_model().is_quantized = True  # bitsandbytes is not a dependency
    save_model(model, tmp_path / "tuned")
    assert_loads_as(tmp_path / "tuned", model)
    with pytest.raises(ValueError, match="can't be merged"):
        save_model(model, tmp_path / "tuned", merge=True)


def test_arguments_that_have_no_effect_are_rejected(tmp_path):
    plain, adapted = make_learner(make_model()), make_learner(add_lora(make_model()))
    for learn, options, message in [
        (adapted, {"merge": True, "nonsense": 3}, "unexpected keyword argument 'nonsense'"),
        (adapted, {"merge": "no"}, "merge must be True, False or None"),
        (adapted, {"merge": False, "max_shard_size": "1MB"}, "max_shard_size splits full weights"),
        (plain, {"merge": True}, "needs a peft adapter"),
        (plain, {"merge": False}, "needs a peft adapter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            learn.save_pretrained(tmp_path, **options)
    with pytest.raises(CorpusError, match="is a URL"):
        plain.save_pretrained("s3://bucket/model")
    assert not os.listdir(tmp_path)
