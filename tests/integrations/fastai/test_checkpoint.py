"""A checkpoint resumes its own fit, whatever ran before it, and no other."""

from functools import partial

import numpy as np
import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    SGD,
    Adam,
    Callback,
    CrossEntropyLossFlat,
    EarlyStoppingCallback,
    GradientAccumulation,
    GradientClip,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    params,
    set_seed,
    text_classifier_learner,
)
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

from fastai_compactlm.all import (
    CheckpointCallback,
    CompactTextDataLoaders,
    CorpusError,
    SmallGPT,
    build_corpus,
    causal_lm_learner,
    write_corpus,
)

CORPUS = write_corpus(np.random.default_rng(0).integers(1, 30, (50, 15)), None, ["xxeos", *map(str, range(29))])
N_STEPS = 10
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


class StepCounter(Callback):
    count = 0

    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def after_step(self):
        self.count += 1

    def after_batch(self):
        if self.training and self.count == self.fail_at:
            raise InterruptedError("simulated crash")


def make_learner(directory, seed=0, split=0, change=None, dropout=0.1, width=16, config=None, **options):
    torch.seed() if seed is None else set_seed(seed)
    sizes = {"vocab_size": 30, "n_positions": 16, "n_embd": width, "n_layer": 2, "n_head": 2} | (config or {})
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, resid_pdrop=dropout))
    with torch.no_grad():
        model = (change(model) if change else None) or model
    dls = CompactTextDataLoaders.from_corpus(CORPUS, 0.2, split, bs=8, seq_len=16, packed=True, path=directory)
    return causal_lm_learner(dls, model, **options)


def run_fit(learn, fail_at=None, lr=1e-2, cbs=(), any_start=False, **options):
    """Return the number of steps that were run."""
    checkpoint = CheckpointCallback(every=2, any_start=any_start)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, lr, cbs=[checkpoint, steps := StepCounter(fail_at), *cbs], **options)
    return steps.count


def interrupt_fit(learn, **options):
    with pytest.raises(InterruptedError):
        run_fit(learn, fail_at=7, **options)
    return learn


def get_weights(learn):
    return torch.nn.utils.parameters_to_vector(learn.model.parameters()).tolist()


def rescale_embedding(model):
    model.transformer.wte.weight.mul_(3)


def perturb_embedding(model):
    model.transformer.wte.weight.add_(torch.randn(30, 16) / 1e4)


class DoubleLoss(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad * 2


OTHER_FITS = {
    "wd": ({}, {"wd": 0.5}),
    "lr": ({}, {"lr": 0.5}),
    "momentum": ({}, {"moms": (0.9, 0.5, 0.9)}),
    "seed": ({"seed": 1}, {}),
    "weights": ({"change": perturb_embedding}, {}),
    "optimizer": ({"opt_func": SGD}, {}),
    "eps": ({"opt_func": partial(Adam, eps=1e-3)}, {}),
    "dropout": ({"dropout": 0.5}, {}),
    "heads": ({"config": {"n_head": 4}}, {}),
    "activation": ({"config": {"activation_function": "relu"}}, {}),
    "attention scale": ({"config": {"scale_attn_weights": False}}, {}),
    "isolate": ({"isolate": False}, {}),
    "split": ({"split": 1}, {}),
    "clipping": ({}, {"cbs": [GradientClip(0.1)]}),
    "accumulation": ({}, {"cbs": [GradientAccumulation(16)]}),
    "own callback": ({}, {"cbs": [DoubleLoss()]}),
}


@pytest.mark.parametrize("learner_options, fit_options", OTHER_FITS.values(), ids=OTHER_FITS)
def test_a_checkpoint_is_never_resumed_by_another_fit(tmp_path, learner_options, fit_options, capsys):
    run_fit(make_learner(tmp_path))
    run_fit(reference := make_learner(tmp_path / "reference", **learner_options), **fit_options)
    assert run_fit(other := make_learner(tmp_path, **learner_options), **fit_options) and get_weights(
        other
    ) == get_weights(reference)
    assert "Starting a new fit, since" in capsys.readouterr().out
    assert run_fit(make_learner(tmp_path)) == run_fit(make_learner(tmp_path, **learner_options), **fit_options) == 0


def make_small_gpt_learner(directory, n_heads=2, kind=SmallGPT, **options):
    set_seed(0)
    return causal_lm_learner(make_learner(directory).dls, kind(30, 16, width=16, n_heads=n_heads), **options)


def define_model():
    class Scaled(SmallGPT):
        def forward(self, x, pos):
            return super().forward(x, pos) * 2

    yield Scaled

    class Scaled(SmallGPT):
        def forward(self, x, pos):
            return super().forward(x, pos) * 3

    yield Scaled


EQUAL_SHAPES = {
    "n_heads": [2, 4],
    "kind": list(define_model()),
    "loss_func": [CrossEntropyLossFlat(weight=weight) for weight in (torch.ones(30), torch.arange(1.0, 31))],
}


@pytest.mark.parametrize("name", EQUAL_SHAPES)
def test_options_code_and_loss_weights_identify_a_fit(tmp_path, name):
    step_counts = [run_fit(make_small_gpt_learner(tmp_path, **{name: value})) for value in EQUAL_SHAPES[name] * 2]
    assert step_counts == [N_STEPS, N_STEPS, 0, 0]


def test_a_fit_resumes_with_activation_checkpointing_turned_on(tmp_path):
    interrupt_fit(make_learner(tmp_path))
    assert run_fit(make_learner(tmp_path, change=lambda model: model.gradient_checkpointing_enable())) == N_STEPS - 6


@pytest.mark.filterwarnings("error:Could not load the optimizer")
def test_load_restores_the_state_of_a_torch_optimizer(tmp_path):
    run_fit(trained := make_learner(tmp_path, opt_func=torch.optim.AdamW))
    trained.save("stage")
    loaded = make_learner(tmp_path, opt_func=torch.optim.AdamW).load("stage")
    assert len(loaded.opt.state) == len(list(loaded.model.parameters()))
    torch.testing.assert_close(loaded.opt.state_dict()["state"], trained.opt.state_dict()["state"])


def test_the_mps_generator_is_restored(tmp_path, monkeypatch):
    first, second, generator = make_learner(tmp_path), make_learner(tmp_path), torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    monkeypatch.setattr("fastai.torch_core.defaults.use_cuda", False)
    interrupt_fit(first)
    generator.manual_seed(2)
    assert run_fit(second) == N_STEPS - 6 and generator.initial_seed() == 1


def test_a_fit_resumes_without_the_lr_find_before_it(tmp_path):
    def run_lr_find(learn):
        with learn.no_bar():
            learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        return learn

    interrupt_fit(run_lr_find(make_learner(tmp_path)))
    run_fit(uninterrupted := run_lr_find(make_learner(tmp_path / "uninterrupted")))
    assert run_fit(resumed := make_learner(tmp_path)) == N_STEPS - 6 and get_weights(resumed) == get_weights(
        uninterrupted
    )


def test_a_fit_resumes_after_a_load_instead_of_the_fit_before_it(tmp_path):
    run_fit(first := make_learner(tmp_path))
    first.save("stage")
    interrupt_fit(first)
    assert run_fit(make_learner(tmp_path, seed=5).load("stage", weights_only=False)) == N_STEPS - 6


def test_an_unseeded_program_resumes_only_with_any_start(tmp_path):
    run_fit(first := make_learner(tmp_path, seed=None))
    interrupt_fit(first)
    resumed = make_learner(tmp_path, seed=None)
    assert [run_fit(resumed, any_start=True) for _ in range(3)] == [0, N_STEPS - 6, N_STEPS]
    assert run_fit(make_learner(tmp_path, seed=None)) == N_STEPS


def test_an_unfinished_unseeded_fit_is_not_silently_restarted(tmp_path):
    interrupt_fit(make_learner(tmp_path, seed=None))
    with pytest.raises(CorpusError, match="other starting weights.*any_start=True.*must seed"):
        run_fit(make_learner(tmp_path, seed=None))
    assert run_fit(make_learner(tmp_path, seed=None), lr=0.5) == run_fit(make_learner(tmp_path)) == N_STEPS


def test_an_unseeded_program_resumes_from_loaded_weights(tmp_path):
    first = make_learner(tmp_path, seed=None)
    first.save("initial", with_opt=False)
    interrupt_fit(first)
    assert run_fit(make_learner(tmp_path, seed=None).load("initial", with_opt=False)) == N_STEPS - 6


def test_the_callback_arguments_of_release_0_2_are_compared(tmp_path):
    def make_callbacks(max_norm=0.1, monitor="valid_loss"):
        return [GradientClip(max_norm), EarlyStoppingCallback(monitor, patience=9), GradientAccumulation(8)]

    run_fit(make_learner(tmp_path), cbs=make_callbacks())
    (path,) = (tmp_path / "models").iterdir()
    saved = torch.load(path, weights_only=False)
    tracker = {"monitor": "valid_loss", "min_delta": -0.0, "patience": 9, "reset_on_fit": True}
    callbacks = {
        "EarlyStoppingCallback": tracker,
        "GradientAccumulation": {"n_acc": 8},
        "GradientClip": {"max_norm": 0.1},
    }
    saved["settings"] = {
        "number of epochs": 2,
        "optimizer": saved["settings"]["optimizer"].split(", "),
        "loss function": ["NextTokenLoss", {"reduction": "mean"}, None],
        "set of callbacks": [repr([name, arguments, None]) for name, arguments in callbacks.items()],
    }
    torch.save(saved, path)
    changes = [{}, {"max_norm": 0.2}, {"monitor": "train_loss"}]
    step_counts = [run_fit(make_learner(tmp_path), cbs=make_callbacks(**change)) for change in changes]
    assert step_counts == [0, N_STEPS, N_STEPS]


def test_any_start_resumes_from_other_weights(tmp_path):
    interrupt_fit(make_learner(tmp_path))
    assert run_fit(make_learner(tmp_path, change=rescale_embedding), any_start=True) == N_STEPS - 6


def test_an_interrupted_learner_resumes_unless_its_weights_were_replaced(tmp_path):
    run_fit(uninterrupted := make_learner(tmp_path / "uninterrupted"))
    assert run_fit(learn := interrupt_fit(make_learner(tmp_path))) == N_STEPS - 6 and get_weights(learn) == get_weights(
        uninterrupted
    )
    learn = interrupt_fit(make_learner(tmp_path / "replaced"))
    learn.model.load_state_dict(uninterrupted.model.state_dict())
    assert run_fit(learn) == N_STEPS


def test_an_unfinished_fit_rejects_another_split(tmp_path):
    interrupt_fit(make_learner(tmp_path))
    with pytest.raises(CorpusError, match="another split"):
        run_fit(make_learner(tmp_path, split=1))


def test_a_fit_from_start_epoch_is_checkpointed(tmp_path):
    assert [run_fit(make_learner(tmp_path), start_epoch=1) for _ in range(2)] == [N_STEPS // 2, 0]


def test_a_fit_resumes_with_fewer_visible_gpus(tmp_path, monkeypatch):
    def set_visible_gpus(count):
        generators = [torch.Generator() for _ in range(count)]
        monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [one.get_state() for one in generators])
        monkeypatch.setattr(torch.cuda.random, "set_rng_state", lambda state, gpu: generators[gpu].set_state(state))

    set_visible_gpus(4), interrupt_fit(make_learner(tmp_path))
    set_visible_gpus(1)
    assert run_fit(make_learner(tmp_path)) == N_STEPS - 6


@pytest.mark.parametrize("opt_func", [Adam, torch.optim.AdamW], ids=["fastai", "torch"])
def test_the_state_of_one_group_loads_into_several(tmp_path, opt_func):
    def split_groups(model):
        return [params(model)[5:], params(model)[:5]]

    run_fit(uninterrupted := make_learner(tmp_path / "uninterrupted", splitter=params, opt_func=opt_func))
    interrupt_fit(make_learner(tmp_path, splitter=params, opt_func=opt_func))
    (file,) = (tmp_path / "models").glob("*.pth")
    saved = torch.load(file, weights_only=False)
    saved["settings"].pop("split into layer groups", None)
    torch.save(saved, file)
    assert run_fit(resumed := make_learner(tmp_path, splitter=split_groups, opt_func=opt_func)) == N_STEPS - 6
    assert get_weights(resumed) == get_weights(uninterrupted)


def test_a_lora_checkpoint_holds_only_the_adapter(tmp_path):
    def make_lora_learner(directory):
        config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return make_learner(directory, width=128, change=lambda model: get_peft_model(model, config))

    run_fit(uninterrupted := make_lora_learner(tmp_path / "uninterrupted"))
    interrupt_fit(make_lora_learner(tmp_path))
    (file,) = (tmp_path / "models").iterdir()
    assert file.stat().st_size < 4 * len(get_weights(uninterrupted)) / 10
    assert run_fit(resumed := make_lora_learner(tmp_path)) == N_STEPS - 6 and get_weights(resumed) == get_weights(
        uninterrupted
    )


def test_frozen_weights_that_no_seed_recreates_are_saved(tmp_path):
    def freeze_blocks(model):
        model.transformer.h.requires_grad_(False)

    run_fit(first := make_learner(tmp_path, seed=None, change=freeze_blocks))
    assert run_fit(resumed := make_learner(tmp_path, seed=None, change=freeze_blocks), any_start=True) == 0
    assert get_weights(resumed) == get_weights(first)


def test_an_lstm_resumes_exactly_from_the_end_of_an_epoch(tmp_path):
    def make_lstm_learner(directory):
        set_seed(0)
        dls = CompactTextDataLoaders.from_corpus(CORPUS, 0.2, 0, bs=8, seq_len=16, path=directory)
        return language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | TINY, pretrained=False)

    run_fit(uninterrupted := make_lstm_learner(tmp_path / "uninterrupted"))
    with pytest.raises(InterruptedError):
        run_fit(make_lstm_learner(tmp_path), fail_at=N_STEPS // 2 + 1)
    assert run_fit(resumed := make_lstm_learner(tmp_path)) == N_STEPS // 2 and get_weights(resumed) == get_weights(
        uninterrupted
    )


def test_a_classifier_resumes_but_not_with_other_labels(tmp_path):
    rows = [{"text": f"text {n}", "parity": n % 2, "half": n // 25} for n in range(50)]
    corpus = build_corpus(rows, tok="bytes", keep_cols=["parity", "half"])

    def make_classifier(directory, label):
        set_seed(0)
        dls = CompactTextDataLoaders.from_corpus(corpus, 0.2, 0, label_col=label, max_tokens=56, path=directory)
        return text_classifier_learner(dls, AWD_LSTM, config=awd_lstm_clas_config | TINY, pretrained=False)

    n_steps = run_fit(uninterrupted := make_classifier(tmp_path / "uninterrupted", "parity"))
    interrupt_fit(make_classifier(tmp_path, "parity"))
    assert run_fit(make_classifier(tmp_path, "half")) == n_steps
    assert 0 < run_fit(resumed := make_classifier(tmp_path, "parity")) < n_steps and get_weights(
        resumed
    ) == get_weights(uninterrupted)
