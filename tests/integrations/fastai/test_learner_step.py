"""The learner's fast step among fastai's callbacks, and the arguments that shape a fit."""

import copy
from functools import partial

import peft
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.learner import Recorder, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy, error_rate
from fastai.optimizer import SGD, Adam
from tiny_models import N_VOCAB, random_docs, tiny_lm
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from fastai_compactlm.all import PackedDataLoader, SmallGPT, StreamLMDataLoader, Vocab, causal_lm_learner, write_corpus
from fastai_compactlm.integrations.fastai.optimizer import FusedAdam

PREFIX, *SUFFIXES = random_docs([12, *range(1, 19)])


def make_learner(model, kind=PackedDataLoader, **options):
    corpus = write_corpus([PREFIX + ids for ids in SUFFIXES], None, Vocab(map(str, range(N_VOCAB)), eos="0"))
    learn = causal_lm_learner(DataLoaders(kind(corpus, 2, 48), kind(corpus, 2, 48), device="cpu"), model, **options)
    learn.logger = [].append
    return learn.remove_cb(learn.progress) if hasattr(learn, "progress") else learn


def fit_and_get_results(learn, lr=1e-2, **options):
    learn.fit(1, lr, **options)
    return torch.nn.utils.parameters_to_vector(learn.model.parameters()).detach(), list(learn.final_record)


def assert_same_fit(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=2e-5, rtol=1e-4)
    assert actual[1] == pytest.approx(expected[1], rel=1e-4)


def count_logits(model):
    widths = []
    model.register_forward_hook(lambda _, given, output: widths.append(output.logits.shape[-1]))
    return widths


@pytest.mark.parametrize("kind", [PackedDataLoader, StreamLMDataLoader])
@pytest.mark.parametrize("cbs", [list, lambda: [GradientAccumulation(4), GradientClip(0.5)]])
def test_a_fit_ends_where_the_plain_step_and_fastais_adam_end(kind, cbs):
    learn = make_learner(tiny_lm("llama"), kind, cbs=cbs(), wd=0.1)
    expected = fit_and_get_results(
        make_learner(tiny_lm("llama"), kind, cbs=cbs(), wd=0.1, fast=False, opt_func=Adam), 1e-3
    )
    widths = count_logits(learn.model)
    assert_same_fit(fit_and_get_results(learn, 1e-3), expected)
    assert widths[-8:] == [1] * 8


class Penalty(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.pred[self.y >= 0].square().mean()


class Sharpen(Callback):
    def after_pred(self):
        self.learn.pred = 2 * self.pred


def penalize(learn):
    learn.loss_grad = learn.loss_grad + learn.pred[learn.y >= 0].square().mean()


class Indirect(Callback):
    def after_loss(self):
        penalize(self.learn)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"loss_func": CrossEntropyLossFlat(label_smoothing=0.2)},
        lambda: {"metrics": [error_rate, accuracy]},
        lambda: {"cbs": Penalty()},
        lambda: {"cbs": Sharpen()},
        lambda: {"cbs": Indirect()},
    ],
)
def test_whoever_needs_full_logits_gets_them(options):
    actual, expected = (
        fit_and_get_results(make_learner(tiny_lm("llama"), opt_func=SGD, fast=fast, **options()))
        for fast in (True, False)
    )
    assert_same_fit(actual, expected)


def test_logits_read_after_the_step_are_those_of_the_loss():
    errors = []
    look = Callback(
        after_batch=lambda cb: errors.append(cross_entropy(cb.pred.flatten(0, 1), cb.y.flatten()) - cb.loss)
    )
    fit_and_get_results(make_learner(tiny_lm("llama"), cbs=look), 0.1)
    assert len(errors) > 8 and max(map(abs, errors)) < 1e-5


def test_a_callback_that_does_not_read_pred_costs_no_logits_and_a_late_reader_must_declare_itself():
    class ReadLate(Callback):
        def after_batch(self):
            if self.training and self.iter == 2:
                self.error = cross_entropy(self.pred.flatten(0, 1), self.y.flatten()) - self.loss

    learn = make_learner(tiny_lm("llama"), cbs=Callback(after_batch=lambda cb: cb.iter > 99 and cb.pred))
    widths = count_logits(learn.model)
    fit_and_get_results(learn)
    assert widths[-8:] == [1] * 8
    with pytest.raises(RuntimeError, match="needs_logits = True"):
        fit_and_get_results(make_learner(tiny_lm("llama"), cbs=ReadLate()))
    ReadLate.needs_logits = True
    fit_and_get_results(make_learner(tiny_lm("llama"), cbs=(callback := ReadLate())), 0.1)
    assert abs(callback.error) < 1e-5


@pytest.mark.parametrize("precision, dtype", [("auto", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_precision_chooses_the_dtype_of_products_over_float32_weights(precision, dtype):
    learn, dtypes = make_learner(tiny_lm("llama", scale=0.05), opt_func=SGD, precision=precision), []
    learn.model.model.layers[0].mlp.register_forward_hook(lambda _, given, output: dtypes.append(output.dtype))
    start = fit_and_get_results(make_learner(tiny_lm("llama", scale=0.05)), 0.0)[0]
    actual, expected = (
        fit_and_get_results(learn)[0],
        fit_and_get_results(make_learner(tiny_lm("llama", scale=0.05), opt_func=SGD))[0],
    )
    assert set(dtypes[-8:]) == {getattr(torch, dtype)} and actual.dtype == torch.float32
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()
    assert sum(isinstance(cb, MixedPrecision) for cb in learn.to_bf16().cbs) == 1
    learn.to_fp32().validate()
    assert dtypes[-1] == torch.float32


def test_micro_batches_bound_each_forward_pass_and_change_no_result():
    learn, sizes = make_learner(tiny_lm("llama"), micro_batch_tokens=31, opt_func=SGD), []
    learn.model.model.embed_tokens.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel()))
    assert_same_fit(
        fit_and_get_results(learn), fit_and_get_results(make_learner(tiny_lm("llama"), fast=False, opt_func=SGD))
    )
    assert max(sizes) <= 31


@pytest.mark.filterwarnings("ignore:load_learner")
def test_frozen_16_bit_weights_stay_so_and_the_model_still_runs_exports_and_saves(tmp_path):
    model = tiny_lm("llama", scale=0.05).bfloat16().requires_grad_(False)
    model.model.layers[1].self_attn.q_proj.requires_grad_(True), model.model.norm.requires_grad_(True)
    learn, x = make_learner(model, path=tmp_path), torch.tensor([[1, 2, 3]])
    assert len(find_changed_weights(learn, lambda: learn.fit(1, 1e-4))) == 2
    assert all(
        weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16) for weight in model.parameters()
    )
    learn.export(), learn.save_pretrained(tmp_path / "saved")
    assert torch.equal(load_learner(tmp_path / "export.pkl").model(x).logits, model(x).logits)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved(x).logits.float(), model(x).logits.float(), atol=0.02, rtol=0)


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_lora_by_keyword_trains_only_the_adapter_and_saves_it(quantize, tmp_path):
    tiny_lm("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    learn = make_learner(tmp_path / "base", lora=4, quantize=quantize)
    initial_loss, names = learn.validate()[0], find_changed_weights(learn, lambda: learn.fit(2, 1e-2))
    assert learn.final_record[1] < initial_loss and len(names) == 28 and all("lora" in name for name in names)
    assert ("Params4bit" in {type(weight).__name__ for weight in learn.model.parameters()}) == bool(quantize)
    learn.save_pretrained(tmp_path / "adapter", merge=False)
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").r == 4
    assert learn.predict(learn.dls.train.corpus[0], 2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"precision": "half"}, "precision must be"),
        ({"compile": "yes"}, "compile must be"),
        ({"micro_batch_tokens": 0}, "micro_batch_tokens must be"),
        ({"fast": False, "compile": True}, "fast=False"),
        ({"lora": 0}, "lora must be"),
        ({"lora": True}, "lora must be"),
        ({"quantize": "4bit"}, "needs lora="),
        ({"quantize": "8bit", "lora": 4}, "quantize must be"),
    ],
)
def test_an_invalid_step_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_learner(tiny_lm("llama"), **options)


def test_training_metrics():
    records = []
    for fast in (True, False):
        learn = make_learner(tiny_lm("llama"), opt_func=SGD, fast=fast)
        learn.remove_cb(Recorder).add_cb(Recorder(train_metrics=True))
        records.append(fit_and_get_results(learn, 0.3))
    assert_same_fit(*records)
    assert records[0][1][2] > 0


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize("mode, dtype", [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_mixed_precision_with_fastais_callback_moved_to_the_cpu(mode, dtype, monkeypatch):
    monkeypatch.setattr("fastai.callback.fp16.autocast", lambda _, dtype: torch.autocast("cpu", dtype))
    monkeypatch.setattr("fastai.callback.fp16.GradScaler", lambda _, **options: torch.GradScaler("cpu", 256, **options))
    learn, dtypes = make_learner(tiny_lm("llama", scale=0.05), opt_func=SGD, cbs=MixedPrecision(mode)), []
    learn.model.model.layers[0].mlp.register_forward_hook(lambda _, given, output: dtypes.append(output.dtype))
    widths, start = count_logits(learn.model), fit_and_get_results(make_learner(tiny_lm("llama", scale=0.05)), 0.0)[0]
    actual, expected = (
        fit_and_get_results(learn)[0],
        fit_and_get_results(make_learner(tiny_lm("llama", scale=0.05), opt_func=SGD))[0],
    )
    assert set(dtypes[-8:]) == {dtype} and widths[-8:] == [1] * 8
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()


def test_the_routers_loss_trains_and_stays_out_of_the_perplexity():
    plain = make_learner(tiny_lm("mixtral")).validate()
    loss, perplexity, _ = make_learner(
        tiny_lm("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    ).validate()
    assert loss > plain[0] + 0.5 and perplexity == pytest.approx(plain[1], rel=1e-4)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_the_model_is_ordinary_after_a_fit_an_error_and_an_export(tmp_path):
    def fail(*_):
        if torch.is_grad_enabled() and learn.model.training:
            raise KeyboardInterrupt

    learn, x = make_learner(tiny_lm("llama"), path=tmp_path), torch.tensor([[1, 2, 3]])
    fit_and_get_results(learn)
    with learn.model.model.norm.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    learn.export()
    for model in (learn.model, load_learner(tmp_path / "export.pkl").model):
        assert model.config._attn_implementation == "sdpa" and "_compactlm" not in vars(model.config)
        assert not any("forward" in vars(part) for part in model.modules())
        assert model.eval()(x).logits.shape == (1, 3, N_VOCAB)
    assert {id(weight) for weight, *_ in learn.opt.all_params()} == set(map(id, learn.model.parameters()))


def find_changed_weights(learn, fit):
    before = copy.deepcopy(learn.model.state_dict())
    fit()
    return {name for name, value in learn.model.state_dict().items() if not torch.equal(value, before[name])}


def get_layer_indices(names):
    return {int(part) for name in names for part in name.split(".")[:5] if part.isdigit()}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "opt"])
def test_freezing_goes_by_layer_groups(kind):
    learn = make_learner(tiny_lm(kind, num_hidden_layers=6))
    learn.freeze()
    names = find_changed_weights(learn, lambda: learn.fit(1))
    assert "lm_head.weight" in names and not get_layer_indices(names)
    learn.freeze_to(-2)
    assert get_layer_indices(find_changed_weights(learn, lambda: learn.fit(1))) == {4, 5}
    assert get_layer_indices(find_changed_weights(learn, lambda: learn.fine_tune(1))) == set(range(6))
    learn.freeze()
    assert find_changed_weights(learn, lambda: learn.fit(1)) == names


def test_a_slice_gives_each_group_its_rate():
    learn = make_learner(SmallGPT(N_VOCAB, 48, width=16, n_layers=3))
    before = [block.out.weight.clone() for block in learn.model.blocks]
    learn.fit(1, slice(1e-6, 1e-3))
    steps = [(block.out.weight - old).abs().max() for block, old in zip(learn.model.blocks, before, strict=True)]
    assert steps[0] * 5 < steps[1] < steps[2] / 5


def test_with_lora_only_the_adapter_ever_trains():
    model = peft.get_peft_model(tiny_lm("llama", num_hidden_layers=3), peft.LoraConfig(target_modules=["q_proj"]))
    learn = make_learner(model)
    names = find_changed_weights(learn, lambda: learn.fine_tune(1))
    assert len(names) == 6 and all("lora" in name for name in names)


def test_a_model_in_bfloat16_trains_as_float32_would():
    actual, expected = tiny_lm("llama").bfloat16(), tiny_lm("llama").bfloat16().float()
    assert_same_fit(fit_and_get_results(make_learner(actual), 2e-5), fit_and_get_results(make_learner(expected), 2e-5))


def test_isolation_can_be_turned_off_for_a_plain_module_too():
    model = SmallGPT(N_VOCAB, 48, width=16)
    assert make_learner(model, isolate=False).validate()[0] != pytest.approx(
        make_learner(model).validate()[0], abs=1e-4
    )


def test_an_unknown_keyword_gets_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'isolate'"):
        make_learner(tiny_lm("llama"), isolated=False)


@pytest.mark.parametrize("opt_func", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9), Adam, FusedAdam])
@pytest.mark.parametrize("kind, wd_bn_bias", [("gpt2", False), ("qwen2", False), ("qwen2", True)])
def test_wd_bn_bias_decides_whether_norms_and_biases_decay(opt_func, kind, wd_bn_bias):
    model = tiny_lm(kind)
    zero_gradients = Callback(before_step=lambda cb: [parameter.grad.zero_() for parameter in cb.model.parameters()])
    learn = make_learner(model, opt_func=opt_func, wd=0.5, wd_bn_bias=wd_bn_bias, cbs=zero_gradients)
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    fit_and_get_results(learn, 0.1)
    for name, parameter in model.named_parameters():
        assert bool((parameter < 1).all()) == (wd_bn_bias or parameter.ndim > 1), name
    assert [list(map(id, group["params"])) for group in learn.opt.param_groups] == [
        list(map(id, group)) for group in learn.splitter(model)
    ]


@pytest.mark.parametrize("train_bn", [False, True])
def test_train_bn_acts_on_rms_norm(train_bn):
    learn = make_learner(tiny_lm("llama"), train_bn=train_bn)
    learn.freeze()
    block = learn.model.model.layers[0]
    assert (block.input_layernorm.weight.requires_grad, block.mlp.up_proj.weight.requires_grad) == (train_bn, False)


def test_an_optimizer_does_not_silently_override_other_arguments():
    model = tiny_lm("llama")
    optimizer = torch.optim.AdamW(model.parameters(), 0.25)
    assert make_learner(model, opt_func=optimizer).lr == 0.25
    with pytest.raises(TypeError, match="splitter can't regroup"):
        make_learner(model, opt_func=optimizer, splitter=list)
    with pytest.raises(TypeError, match="lr is given twice"):
        make_learner(model, opt_func=partial(torch.optim.AdamW, lr=0.1), lr=0.2)
