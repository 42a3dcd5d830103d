"""`preference_learner`'s losses and gradients equal their formulas and TRL's, on every path through the step."""

import copy

import numpy as np
import peft
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.metrics import Perplexity, accuracy
from hypothesis import given, settings
from hypothesis import strategies as st
from preference_pairs import compute_expected, make_loaders, make_pairs, write_pairs
from tiny_models import PlainLM, tiny_lm
from transformers import AutoModelForCausalLM

from fastai_compactlm.all import (
    CompactTextDataLoaders,
    CorpusError,
    PackedDataLoader,
    build_corpus,
    causal_lm_learner,
    concat_corpora,
    preference_learner,
)
from fastai_compactlm.model import head
from fastai_compactlm.model.packed_model import PackedModel
from fastai_compactlm.model.probe import probe_model
from fastai_compactlm.model.state import compute_relative_error
from fastai_compactlm.train.preference_losses import find_pairs

PAIRS, MODEL = make_pairs(7), tiny_lm("llama")


class FirstStep(Callback):
    """Record the loss and the gradient of the first optimizer step, and stop before it."""

    order, needs_logits = 20, False

    def before_step(self):
        self.value = self.learn.loss.item()
        self.gradient = flatten_gradients(self.learn.model)
        raise CancelFitException()


def flatten_gradients(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in weights])


def perturb_model(model):
    torch.manual_seed(1)
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model


def run_first_step(model, reference, name="sigmoid", dls=None, **options):
    reference = None if name in ("simpo", "orpo") else reference
    learn = preference_learner(dls or make_loaders(PAIRS), model, 0.3, name, reference, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=(step := FirstStep()))
    return learn, step


def check_step(model, name="sigmoid", tolerance=1e-4, **options):
    reference, plain = perturb_model(model).eval(), copy.deepcopy(model).eval()
    loss, reward_accuracy, margin = compute_expected(plain, reference, PAIRS, name, 0.3, options.get("gamma", 0.5))
    loss.backward()
    learn, step = run_first_step(model, reference, name, **options)
    assert compute_relative_error(step.gradient, flatten_gradients(plain)) < tolerance
    with learn.no_bar():
        values = list(learn.validate())
    assert values[:3] == pytest.approx([loss.item(), reward_accuracy, margin], rel=tolerance, abs=tolerance)
    return learn


@pytest.mark.parametrize("name", ["sigmoid", "ipo", "hinge", "simpo", "orpo"])
@pytest.mark.parametrize("options", [{}, {"micro_batch_tokens": 50}, {"fast": False}], ids=str)
def test_each_loss_equals_its_formula(name, options):
    check_step(tiny_lm("llama"), name, **options, **({"gamma": 0.2} if name == "simpo" else {}))


@pytest.mark.parametrize("kind", ["gemma2", "granite", "gptj", "mixtral", "phi3", "bloom", "lfm2", "plain"])
def test_other_heads_and_models_without_the_fast_path(kind):
    options = {"original_max_position_embeddings": 64} if kind == "phi3" else {}  # its rows are never padded
    check_step(PlainLM() if kind == "plain" else tiny_lm(kind, **options), micro_batch_tokens=100)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_output_layer_runs_again_only_for_chunks_that_were_not_kept(monkeypatch, is_frozen):
    layer, calls = torch.nn.Linear(4, 10).requires_grad_(not is_frozen), []
    states, targets = torch.randn(12, 4, requires_grad=True), torch.arange(12) % 10
    monkeypatch.setattr(head, "_count_chunks", lambda *args: head.KEPT_CHUNK_COUNT + 2)
    losses = head.OutputHead(layer).compute_row_losses(
        states, targets, lambda *args: calls.append(1) or head.compute_cross_entropy(*args)
    )
    expected = torch.nn.functional.cross_entropy(layer(states), targets, reduction="none")
    inputs = [states] if is_frozen else [states, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (losses, expected)))
    assert len(calls) == head.KEPT_CHUNK_COUNT + (2 if is_frozen else 4)


@pytest.mark.parametrize("kind", ["llama", "opt"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_is_off_and_then_restored(kind, is_checkpointed):
    model = tiny_lm(kind, attention_dropout=0.5)  # OPT's blocks also apply dropout themselves
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    model, calls = peft.get_peft_model(model, config), []
    learn = check_step(model, micro_batch_tokens=100)
    layer = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
    layer.register_forward_hook(lambda *args: calls.append(torch.is_grad_enabled()))
    modes = Callback(after_batch=lambda cb: calls.append({each.training for each in model.modules()}))
    learn.micro_batch_tokens = None
    with learn.no_bar(), learn.no_logging():
        learn.validate()  # probes the model, which has a new hook
        calls.clear()
        learn.fit(1, cbs=modes)
    assert calls.count(True) == 1 + is_checkpointed
    assert calls[1 + is_checkpointed] == {True}


def test_accumulated_gradient_is_the_mean_over_pairs():
    dls = make_loaders(PAIRS, bs=1)
    assert len({len(find_pairs(*(part.numpy() for part in batch)).starts) for batch in dls.train}) > 1
    check_step(tiny_lm("llama"), dls=dls, cbs=GradientAccumulation(len(dls.train)))


def test_router_loss_is_added():
    model = tiny_lm("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    _, step = run_first_step(model, None)
    assert step.value > np.log(2) + 1 and step.gradient.isfinite().all()


def test_float16_with_gradient_scaling():
    learn = preference_learner(make_loaders(PAIRS), model := tiny_lm("llama"), precision="fp16")
    compute_expected(plain := copy.deepcopy(model), plain, PAIRS)[0].backward()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=(step := FirstStep()))
    assert 0 < compute_relative_error(step.gradient, flatten_gradients(plain)) < 0.02


def test_compiled_step(monkeypatch, capsys):
    compile_function = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile_function(f, backend="eager", **rest))
    model = tiny_lm("llama", num_hidden_layers=1, attention_dropout=0.5)
    model.gradient_checkpointing_enable()
    check_step(model, compile=True)
    assert "Compiling" in (messages := capsys.readouterr().err) and "without" not in messages


def test_token_accuracy_is_a_further_metric():
    learn = check_step(tiny_lm("llama"), metrics=accuracy)
    with learn.no_bar():
        probabilities, y = learn.get_preds()
        assert learn.validate()[3] == pytest.approx((probabilities.argmax(-1) == y).sum() / (y >= 0).sum())
    assert len(learn.show_results(max_n=1, show=False))


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(0, 1000), st.integers(1, 300))
def test_micro_batches_hold_whole_pairs_within_the_budget(pair_count, seed, max_tokens):
    pairs, packed = make_pairs(pair_count, seed), PackedModel(MODEL, probe_model(MODEL))
    x, pos, y = (part.numpy() for part in make_loaders(pairs).train.one_batch())
    batches = packed.plan_pairs(x.ravel(), y.ravel(), np.flatnonzero(pos == 0), max_tokens)
    assert sorted(np.concatenate([batch.pair_indices for batch in batches])) == list(range(pair_count))
    assert sum(batch.parts[0].counts.sum() for batch in batches) == (y >= 0).sum()
    assert all(batch.input_ids.size <= max_tokens or len(batch.pair_indices) == 1 for batch in batches)
    unshared = sum(len(prompt) * (1 + (len(prompt) < 8)) + len(one + other) - 2 for prompt, one, other in pairs)
    assert sum(batch.input_ids.size for batch in batches) <= unshared


@pytest.mark.parametrize("name", ["sigmoid", "ipo", "hinge", "simpo", "orpo"])
@pytest.mark.filterwarnings("ignore")
def test_each_loss_equals_trl(name, tmp_path):
    import datasets
    import tokenizers
    import transformers
    import trl
    from trl.experimental import cpo, orpo

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{index}": index for index in range(97)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tok = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0", pad_token="t0")
    texts = [["".join(f" t{each}" for each in ids if each) + " " * (ids[-1] == 0) for ids in pair] for pair in PAIRS]
    dataset = datasets.Dataset.from_list(
        [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts]
    )
    model, reference = tiny_lm("llama"), perturb_model(tiny_lm("llama"))
    options = dict(output_dir=tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False, beta=0.3, max_length=64)
    common = dict(model=model, train_dataset=dataset, processing_class=tok)
    if name == "simpo":
        trainer = cpo.CPOTrainer(args=cpo.CPOConfig(loss_type=name, cpo_alpha=0, **options), **common)
    elif name == "orpo":
        trainer = orpo.ORPOTrainer(args=orpo.ORPOConfig(**options), **common)
    else:
        trainer = trl.DPOTrainer(ref_model=reference, args=trl.DPOConfig(loss_type=name, **options), **common)
    batch = trainer.data_collator(list(trainer.train_dataset))
    if name == "orpo":  # TRL's own supervised term would include the prompts
        chosen, rejected, *_ = trainer.concatenated_forward(model, batch)
        loss = (-chosen - trainer.odds_ratio_loss(chosen, rejected)[0]).mean()
    else:
        loss = trainer.compute_loss(model, batch)
    loss.backward()
    _, step = run_first_step(tiny_lm("llama"), reference, name)
    assert step.value == pytest.approx(loss.item(), rel=1e-4)
    assert compute_relative_error(step.gradient, flatten_gradients(model)) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "dpo"}, "one of 'sigmoid'"),
        ({"beta": 0}, "beta must be"),
        ({"gamma": 1.0}, "gamma would have no effect"),
        ({"loss": "simpo", "reference": MODEL}, "reference would have no effect"),
        ({"loss": "orpo", "reference": "name"}, "reference would have no effect"),
        ({"reference": tiny_lm("llama", vocab_size=50)}, "has only 50"),
        ({"reference": 3}, "reference must be"),
        ({"isolate": False}, "isolate=False"),
        ({"metrics": Perplexity()}, "Perplexity"),
        ({"loss_func": print}, "loss_func"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        preference_learner(make_loaders(PAIRS), MODEL, **options)


def test_each_learner_refuses_the_other_kind_of_corpus():
    pairs = write_pairs(PAIRS)
    with pytest.raises(CorpusError, match=r"\.chosen"):
        causal_lm_learner(make_loaders(PAIRS), MODEL)
    for corpus in (pairs.chosen, write_pairs(PAIRS, has_pairs=False), concat_corpora([pairs, pairs.chosen]), pairs[1:]):
        with pytest.raises(CorpusError, match="pair"):
            preference_learner(DataLoaders(PackedDataLoader(corpus, 4, 64)), MODEL)


def test_default_learning_rates():
    rates = [
        preference_learner(make_loaders(PAIRS), tiny_lm("llama"), **each).lr for each in ({}, {"lora": 2}, {"lr": 3})
    ]
    assert rates == [1e-6, 1e-5, 3]


def test_smollm2_with_lora_learns_a_preference_and_reloads_in_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [
        {"prompt": f"What follows {n}?", "chosen": f" {n + 1}, matey!", "rejected": f" It is {n + 1}."}
        for n in range(10, 22)
    ]
    corpus = build_corpus(rows, tok=name, prompt_col="prompt", chosen_col="chosen", rejected_col="rejected")
    dls = CompactTextDataLoaders.from_corpus(corpus, valid_pct=0.34, seed=0, bs=1, seq_len=96)
    learn = preference_learner(dls, name, lora=8)
    with learn.no_bar(), learn.no_logging():
        _, _, initial_margin = learn.validate()
        learn.fit(1, 1e-4)
    _, loss, reward_accuracy, margin = learn.final_record
    assert abs(initial_margin) < 1e-4 and margin > 0.02 and reward_accuracy == 1
    learn.save_pretrained(tmp_path, merge=True)
    held_out = [
        (text.ids[~text.learned].tolist(), [*text.ids[text.learned].tolist(), corpus.vocab.eos_id])
        for text in dls.valid.corpus
    ]
    pairs = [(*chosen, rejected[1]) for chosen, rejected in zip(held_out[::2], held_out[1::2], strict=True)]
    tuned, original = (AutoModelForCausalLM.from_pretrained(each, dtype="float32") for each in (tmp_path, name))
    with torch.no_grad():
        expected = compute_expected(tuned, original, pairs)
    assert (loss, reward_accuracy, margin) == pytest.approx((expected[0].item(), *expected[1:]), abs=1e-4)


@pytest.mark.parametrize("method", ["to_fp32", "to_bf16"])  # fastai's `to_bf16` computes in float32 on a CPU
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_reference_follows_a_later_change_of_precision(method):
    learn = getattr(preference_learner(make_loaders(PAIRS), tiny_lm("llama"), precision="bf16"), method)()
    assert learn.validate()[2] == pytest.approx(0, abs=1e-6)


def test_a_configuration_gets_a_from_scratch_learning_rate():
    config = copy.deepcopy(MODEL.config)
    assert preference_learner(make_loaders(PAIRS), config, loss="orpo").lr == 3e-3
