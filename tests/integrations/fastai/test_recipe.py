"""`MuonAdamW`, the schedules of `fit_steps`, and a learner that is made from a configuration."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from tiny_models import tiny_lm
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.factories import CompactTextDataLoaders
from fastai_compactlm.integrations.fastai.learner import causal_lm_learner
from fastai_compactlm.integrations.fastai.optimizer import MuonAdamW
from fastai_compactlm.integrations.fastai.step_fit import create_lm_learner, fit_steps
from fastai_compactlm.model.architectures import DEFAULT_MODEL_TYPE, create_config
from fastai_compactlm.model.loading import add_lora
from fastai_compactlm.model.small_gpt import SmallGPT
from fastai_compactlm.train.muon import apply_muon, get_hidden_matrices, get_new_embeddings
from fastai_compactlm.train.recipe import get_default_lr


@pytest.fixture(scope="module")
def corpus():
    return build_corpus([f"{n} and {n} make {2 * n}." for n in range(100)], tok="bytes", progress=False)


@pytest.fixture
def create_learner(corpus, tmp_path):
    def create(**options):
        torch.manual_seed(0)
        dls = CompactTextDataLoaders.from_corpus(corpus, seed=0, bs=8, seq_len=32, packed=True)
        config = create_config(DEFAULT_MODEL_TYPE, corpus.vocab, 32, width=32)
        return causal_lm_learner(dls, config, **{"opt_func": MuonAdamW, "path": tmp_path} | options)

    return create


def get_matrix_names(model):
    matrices = get_hidden_matrices(model)
    return {name for name, weight in model.named_parameters() if weight in matrices}


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "small"])
def test_muon_takes_exactly_the_matrices_of_the_blocks(name):
    model = SmallGPT(20, 8, width=16) if name == "small" else tiny_lm(name)
    in_blocks = {
        key for key, weight in model.named_parameters() if weight.ndim > 1 and any(map(str.isdigit, key.split(".")))
    }
    assert get_matrix_names(model) == in_blocks


def test_muon_takes_adapters_but_not_convolutions(corpus):
    assert sum("lora_" in name for name in get_matrix_names(add_lora(tiny_lm("llama"), 2))) == 2 * 7 * 2
    mamba = AutoModelForCausalLM.from_config(create_config("mamba", corpus.vocab, width=32, layers=1))
    assert {name.split(".")[-2] for name in get_matrix_names(mamba)} == {"in_proj", "x_proj", "dt_proj", "out_proj"}


def test_tied_or_pretrained_embedding_keeps_the_base_rate(tmp_path):
    (model := tiny_lm("llama")).save_pretrained(tmp_path)
    assert get_new_embeddings(model) == {model.get_input_embeddings().weight}
    assert (
        get_new_embeddings(AutoModelForCausalLM.from_pretrained(tmp_path))
        == get_new_embeddings(tiny_lm("gpt2"))
        == set()
    )


def test_steps_equal_those_of_torchs_two_optimizers():
    torch.manual_seed(0)
    expected_model = deepcopy(model := tiny_lm("llama"))
    start = deepcopy(model)
    matrices = get_hidden_matrices(expected_model)
    embedding, *others = [weight for weight in expected_model.parameters() if weight not in matrices]
    optimizers = [
        MuonAdamW(list(model.parameters()), 0.01, mom=0.8, sqr_mom=0.9, eps=1e-8, wd=0.5, model=model),
        torch.optim.Muon(list(matrices), 0.01, weight_decay=0.5, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, (0.8, 0.9), weight_decay=0.5),
        torch.optim.AdamW([embedding], 0.1, (0.8, 0.9), weight_decay=0.05),
    ]
    for _ in range(3):
        for actual, expected in zip(model.parameters(), expected_model.parameters(), strict=True):
            actual.grad = expected.grad = torch.randn_like(actual)
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(*(each.parameters() for each in (model, expected_model, start)), strict=True):
        assert (actual - expected).norm() < (0.05 if expected in matrices else 1e-4) * (expected - initial).norm()


def test_each_expert_is_orthogonalized_alone_and_in_float32():
    class ProductDtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dtypes.update([args[0].dtype] if "mm" in str(func) else [])
            return func(*args, **kwargs or {})

    stack, singles, dtypes = torch.zeros(3, 8, 4), [torch.zeros(8, 4) for _ in range(3)], set()
    stack.grad = torch.randn(3, 8, 4)
    for single, gradient in zip(singles, stack.grad, strict=True):
        single.grad = gradient
    with ProductDtypes():
        apply_muon([stack, *singles], [torch.zeros_like(each) for each in (stack, *singles)], lr=1.0)
    assert stack.all() and dtypes == {torch.float32}
    torch.testing.assert_close(stack, torch.stack(singles))


def test_new_model_trains_saves_and_reloads(create_learner, corpus, tmp_path):
    learn = create_learner()
    assert learn.model.config.eos_token_id == corpus.vocab.eos_id
    assert learn.lr == get_default_lr(32, "muon") == create_learner(opt_func=partial(MuonAdamW, wd=0)).lr
    assert create_learner(lr=0.5).lr == 0.5
    initial_loss = learn.validate()[0]
    learn.fit_one_cycle(4)
    assert learn.validate()[0] < initial_loss - 1
    learn.save_pretrained(tmp_path / "model")
    learn.export()
    x = learn.dls.one_batch()[0]
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        load_learner(tmp_path / "export.pkl").model,
    ):
        torch.testing.assert_close(model(x).logits, learn.model(x).logits)


def test_saved_optimizer_and_lr_find_change_no_later_step(create_learner):
    first, second = create_learner(), create_learner()
    first.fit(1)
    first.save("state")
    second.load("state")
    second.lr_find(num_it=10, show_plot=False, suggest_funcs=None)
    for learn in (first, second):
        learn.dls.loaders[0] = learn.dls.valid
        learn.fit(1)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_frozen_groups_stay_and_embeddings_get_adam(create_learner):
    learn = create_learner()
    learn.freeze_to(1)
    initial = {weight: weight.detach().clone() for weight in learn.model.parameters()}
    learn.fit(1, slice(1e-3, 1e-2))
    assert all(torch.equal(weight, values) != weight.requires_grad for weight, values in initial.items())
    assert "sqr_avg" in learn.opt.state[learn.model.lm_head.weight]
    assert "sqr_avg" not in learn.opt.state[learn.model.model.layers[1].self_attn.q_proj.weight]


def record_rates(learn, **options):
    learn = create_lm_learner(learn.dls, learn.model, 0.01, optimizer="muon")
    fit_steps(learn, 12, 1, 1.0, "fp32", **options)
    return np.array(learn.recorder.lrs) / 0.01


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["wsd", "cosine", "one-cycle"])
def test_schedule_peaks_after_warmup_and_decays(create_learner, schedule, warmup):
    rates = record_rates(create_learner(), schedule=schedule, warmup=warmup)
    assert len(rates) == 12 and rates[warmup] == pytest.approx(1) and 0 < rates[-1] < 0.15
    assert (np.diff(rates[: warmup + 1]) > 0).all() and (np.diff(rates[warmup:]) <= 0).all()
    assert (rates[warmup + 1] == 1) == (schedule == "wsd")


def test_warmup_must_be_shorter_than_the_run(create_learner):
    with pytest.raises(CorpusError, match="--warmup must be from 0 to 11"):
        record_rates(create_learner(), schedule="wsd", warmup=12)
