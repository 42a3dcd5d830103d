"""New models of transformers' architectures, from a model type or a file."""

import json

import pytest
import torch
from transformers import AutoConfig

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.model.architectures import create_config, create_model, get_width, is_architecture
from fastai_compactlm.model.introspection import get_blocks

VOCAB = Vocab(["xxunk", "xxpad", "xxbos", "xxeos", *"abcdefgh"])


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "nanochat", "gpt2", "gemma3_text", "smollm3", "phi3", "mixtral", "opt", "gptj"]
)
def test_model_type_gets_sizes_and_special_ids(name):
    model = create_model(create_config(name, VOCAB, 40, width=48, layers=3, heads=3), VOCAB)
    config = model.config
    assert (get_width(model), len(get_blocks(model)), config.num_attention_heads) == (48, 3, 3)
    assert (config.vocab_size, config.max_position_embeddings, getattr(config, "head_dim", None) or 16) == (12, 40, 16)
    for each in (config, model.generation_config):
        assert (each.pad_token_id, each.bos_token_id, each.eos_token_id) == (1, 2, 3)
    assert max(size for weight in model.parameters() for size in weight.shape) <= 8 * 48
    assert model(torch.arange(12)[None]).logits.shape == (1, 12, 12)


def test_every_embedding_row_trains_whatever_the_pad_id_was():
    config = AutoConfig.for_model("llama", vocab_size=12, hidden_size=32, num_hidden_layers=1, pad_token_id=5)
    before = config.to_dict()
    model = create_model(config, VOCAB)
    model(torch.arange(12)[None]).logits.square().sum().backward()
    table = model.get_input_embeddings().weight
    assert table.abs().sum(1).all() and table.grad.abs().sum(1).all()
    assert config.to_dict() == before


def test_file_keeps_its_values_unless_resized(tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=8, num_key_value_heads=2, head_dim=4)
    layers = dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"], sliding_window=9)
    AutoConfig.for_model("gemma2", **sizes, **layers, max_position_embeddings=100).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    same = create_config(str(path), VOCAB, 50)
    assert {name: getattr(same, name) for name in sizes | layers} == sizes | layers
    assert (same.vocab_size, same.max_position_embeddings) == (12, 100)
    resized = create_config(str(path), VOCAB, 200, width=128, layers=3, heads=4)
    assert [getattr(resized, name) for name in sizes] == [128, 192, 4, 1, 32]
    assert resized.layer_types == [*layers["layer_types"], "sliding_attention"]
    assert (resized.sliding_window, resized.max_position_embeddings) == (9, 200)


@pytest.mark.parametrize(
    "name, sizes, message",
    [
        ("qwn3", {}, "nearest are qwen3"),
        ("gemma3", {}, "can't be built at this size"),
        ("mamba", {"heads": 2}, "no attention heads"),
        ("llama", {"width": 50, "heads": 4}, "multiple of --heads"),
        ("llama", {"width": 12, "heads": 4}, "can't be built at this size"),
        ("missing.json", {}, "can't be read"),
    ],
)
def test_bad_name_or_size_is_refused(name, sizes, message):
    with pytest.raises(CorpusError, match=message):
        create_config(name, VOCAB, **sizes)


@pytest.mark.parametrize(
    "values, message",
    [
        ([], "model_type"),
        ({"hidden_size": 8}, "model_type"),
        ({"model_type": "llama", "hiden_size": 8}, "hidden_size"),
        (
            {"model_type": "llama", "hidden_size": 64, "num_layers": 3},
            "'num_layers'. The nearest are num_hidden_layers",
        ),
    ],
)
def test_bad_file_is_refused(tmp_path, values, message):
    (path := tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(CorpusError, match=message):
        create_config(str(path), VOCAB)


def test_trained_models_are_not_architectures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    assert is_architecture("llama")
    (tmp_path / "llama/config.json").write_text("{}")
    assert not any(map(is_architecture, ["llama", "gpt2", "distilgpt2", "gpt2-xl", "owner/name", "model.pkl"]))
    assert not is_architecture("llama", is_sized=True)
    assert is_architecture("gpt2", is_sized=True) and is_architecture("qwn3")
