from itertools import accumulate

import pytest
import torch
from fastai.text.all import AWD_LSTM, LMTensorText, awd_lstm_lm_config, get_language_model
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import PlainLM, logits_alone, random_docs, tiny_lm
from torch import nn
from torch.nn.attention.flex_attention import create_mask
from transformers import AttentionInterface, BertConfig, BertForMaskedLM, RobertaConfig, RobertaModel

from fastai_compactlm.model.introspection import get_context_length
from fastai_compactlm.model.masks import PackingFormat, causal_mask, cu_seqlens, flex_mask
from fastai_compactlm.model.packed_model import ModelCapabilities, PackedModel
from fastai_compactlm.model.probe import get_declared_row_length, get_max_row_length, probe_model, wrap_model


def make_positions(lens):
    return torch.cat([torch.arange(n) for n in lens])[None]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.none() | st.integers(1, 4))
def test_masks_show_each_token_its_own_past(lens, window):
    pos = torch.cat([make_positions(lens), make_positions(lens[::-1])])
    blocks = [torch.ones(n, n).tril().triu(1 - (window or n)) for n in lens]
    expected = torch.stack([torch.block_diag(*blocks), torch.block_diag(*blocks[::-1])]).bool()
    assert torch.equal(causal_mask(pos, torch.bfloat16, window=window)[:, 0] == 0, expected)
    assert cu_seqlens(pos).tolist() == [0, *accumulate(lens + lens[::-1])]
    assert cu_seqlens(pos).dtype == torch.int32


@pytest.mark.parametrize("window", [None, 7])
def test_flex_mask_equals_the_additive_mask_and_skips_blocks(window):
    pos = torch.cat([make_positions([128, 100, 72]), make_positions([1, 299])])
    mask = flex_mask(pos.as_subclass(LMTensorText), window=window)
    assert torch.equal(create_mask(mask.mask_mod, 2, 1, 300, 300, "cpu"), causal_mask(pos, window=window) == 0)
    assert mask.to_dense()[0, 0].tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]


def compute_packed_error(packed, isolate=True):
    docs = random_docs([30, 1, 27])
    with torch.no_grad():
        logits, _ = packed.compute_logits(
            torch.tensor([sum(docs, [])]), make_positions(map(len, docs)) if isolate else None
        )
    return (logits[0] - torch.cat([logits_alone(packed.model, doc) for doc in docs])).abs().max()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "mixtral", "qwen2", "gemma3_text", "opt"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_probed_models_give_each_document_its_own_logits(kind, attention):
    packed = wrap_model(model := tiny_lm(kind, attention))
    assert packed.capabilities.isolates_documents and compute_packed_error(packed) < 1e-4
    assert compute_packed_error(PackedModel(model, ModelCapabilities(packed.capabilities.packing_format, True))) < 1e-4
    assert compute_packed_error(packed, isolate=False) > 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["bloom", "mamba", "lfm2"])
def test_a_leak_is_found_even_in_a_new_model_and_padded_rows_avoid_it(kind, dtype):
    packed = wrap_model(tiny_lm(kind, scale=0.02).to(dtype))
    assert not packed.capabilities.isolates_documents
    assert compute_packed_error(packed) < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_half_precision_is_not_taken_for_a_leak(kind, dtype):
    capabilities = probe_model(tiny_lm(kind, scale=0.02).to(dtype))
    assert capabilities.isolates_documents and capabilities.packing_format == PackingFormat.POSITION_IDS


def test_a_mask_is_never_used_beyond_the_window_that_it_overrides():
    packed = PackedModel(tiny_lm("mistral"), ModelCapabilities(PackingFormat.ATTENTION_MASK, True))
    assert get_declared_row_length(packed, isolate=True) == 20 and compute_packed_error(packed) > 0.01


def test_attention_that_unpacks_only_a_single_row_gets_one():
    def attention(module, query, key, value, mask, position_ids, **options):
        if mask is not None:
            raise TypeError("takes no mask")
        pos = position_ids if len(query) == 1 else torch.arange(query.shape[2])
        return nn.functional.scaled_dot_product_attention(query, key, value, causal_mask(pos)).transpose(1, 2), None

    AttentionInterface.register("one_row", attention)
    assert probe_model(tiny_lm("gpt2", "one_row")).packing_format == PackingFormat.CU_SEQLENS


def test_plain_modules():
    assert compute_packed_error(wrap_model(PlainLM().eval())) < 1e-5
    assert probe_model(nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))).packing_format == PackingFormat.IDS_ARGUMENT
    assert probe_model(PlainLM(n_positions=4), seq_len=4).packing_format == PackingFormat.POS_KEYWORD
    packed = wrap_model(PlainLM(restarts=False).eval())
    assert not packed.capabilities.isolates_documents and compute_packed_error(packed) < 1e-5
    with pytest.raises(ValueError, match="must map ids to logits"):
        probe_model(nn.Linear(3, 3))


def test_a_leak_behind_weights_that_start_at_zero_is_found():
    model = PlainLM(masks=False)
    for weight in [*model.mix.parameters(), *model.head.parameters()]:
        nn.init.zeros_(weight)
    assert not probe_model(model).isolates_documents
    assert not model.mix.weight.any() and not model.head.weight.any()


def test_a_model_that_sees_the_future_is_refused_and_a_stateful_one_is_not():
    bert = BertForMaskedLM(BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
    with pytest.raises(ValueError, match="BertForMaskedLM is not causal"):
        probe_model(bert)
    lstm = get_language_model(AWD_LSTM, 9, config=awd_lstm_lm_config | dict(emb_sz=8, n_hid=8, n_layers=1))
    assert probe_model(lstm).packing_format == PackingFormat.IDS_ARGUMENT and not probe_model(lstm).isolates_documents


def test_the_probe_leaves_no_trace():
    model = tiny_lm("gpt2", scale=0.02).train()
    model.lm_head.eval()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    modes, state = [part.training for part in model.modules()], torch.get_rng_state()
    assert probe_model(model).isolates_documents
    assert modes == [part.training for part in model.modules()] and torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())
    assert not any(part._forward_pre_hooks for part in model.modules())


def test_context_lengths():
    roberta = RobertaModel(RobertaConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, max_position_embeddings=34))
    assert [get_context_length(model) for model in (roberta, tiny_lm("gpt2"), tiny_lm("mamba"))] == [32, 400, None]
    assert [get_max_row_length(PlainLM(n_positions=50), seq_len) for seq_len in (49, 50, 128)] == [49, 50, 50]
