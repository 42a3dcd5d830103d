"""The step, the learners and inference on a CUDA device. No test here needs a network or spaCy."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from functools import wraps

import peft
import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    Callback,
    DataLoaders,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
    set_seed,
    text_classifier_learner,
)
from tiny_models import N_VOCAB, generate_alone, random_docs, scores_alone, tiny_lm
from torch.nn.attention import varlen
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, TrainingArguments

from fastai_compactlm.all import (
    CheckpointCallback,
    CompactTextDataLoaders,
    MonitorCallback,
    MuonAdamW,
    PackedDataLoader,
    Text,
    Vocab,
    build_corpus,
    causal_lm_learner,
    causal_lm_trainer,
    embed_corpus,
    evaluate_corpus,
    generate_batch,
    preference_learner,
    score_continuations,
    write_corpus,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore"),
]
DEVICE = "cuda"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
VOCAB = Vocab(map(str, range(N_VOCAB)), eos="0")
LSTM_SIZES = {"emb_sz": 16, "n_hid": 32, "n_layers": 2}


@pytest.fixture
def varlen_calls(monkeypatch):
    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(
        varlen, "varlen_attn", wraps(kernel)(lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs))
    )
    return calls


def make_masked_corpus():
    """Return documents with loss masks, half of which share a prefix that is longer than the sliding windows."""
    prefix, *suffixes = random_docs([25, 4, 9, 7, 30, 2, 13])
    pairs = [(prefix if index % 2 else [], suffix) for index, suffix in enumerate(suffixes)]
    texts = [Text(a + b, VOCAB, learned=[False] * len(a) + [True] * len(b)) for a, b in pairs]
    return write_corpus(texts, None, VOCAB, ends_in_eos=False)


def compute_loss_alone(model, corpus):
    losses = []
    for text in corpus:
        ids = torch.tensor([*text.ids.tolist(), 0], device=DEVICE)
        is_target = [True] * len(text) if text.learned is None else [*text.learned[1:].tolist(), True]
        losses.append(cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[is_target])
    return torch.cat(losses).mean()


def flatten_gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


class RecordGradients(Callback):
    order = 20  # after MixedPrecision has unscaled them

    def after_step(self):
        self.gradients = flatten_gradients(self.model).clone()


def add_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def assert_step_is_exact(model, dtype, prepare=lambda model: model, **options):
    corpus, reference = make_masked_corpus(), copy.deepcopy(model).to(DEVICE)
    expected_loss = compute_loss_alone(reference, corpus)
    expected_loss.backward()
    dls = DataLoaders(*(PackedDataLoader(corpus, 4, 64) for _ in range(2)), device=DEVICE)
    precision, recorder = "auto" if dtype == torch.bfloat16 else "fp32", RecordGradients()
    learn = causal_lm_learner(dls, prepare(model.to(DEVICE)), precision=precision, cbs=[recorder], **options)
    if dtype == torch.float16:
        learn.to_fp16(init_scale=256)
    learn.fit(1, 0.0)
    expected = flatten_gradients(reference)
    assert learn.final_record[1] == pytest.approx(expected_loss.item(), rel=TOLERANCES[dtype] / 5)
    assert (recorder.gradients - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gemma3_text"])
def test_gradients_equal_those_of_each_document_alone(kind, dtype, varlen_calls):
    assert_step_is_exact(tiny_lm(kind, scale=0.1), dtype)
    assert bool(varlen_calls) == (dtype != torch.float32 and kind != "gemma2")  # the kernel has no soft cap


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("has_lora", [False, True])
def test_lora_with_activation_checkpointing(has_lora, dtype):
    model = tiny_lm("llama", scale=0.1)
    model.activation_checkpointing_enable()
    assert_step_is_exact(add_lora(model) if has_lora else model, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_compiled_model(dtype):
    assert_step_is_exact(tiny_lm("llama", scale=0.1), dtype, torch.compile)


@pytest.mark.parametrize("size", [None, 40])
@pytest.mark.parametrize("variant", ["float32", "bfloat16", "lora", "checkpointing"])
def test_compiled_blocks(variant, size, capsys):
    torch.compiler.reset()
    model = tiny_lm("llama", scale=0.1)
    if variant == "checkpointing":
        model.activation_checkpointing_enable()
    dtype = torch.float32 if variant == "float32" else torch.bfloat16
    assert_step_is_exact(add_lora(model) if variant == "lora" else model, dtype, compile=True, micro_batch_tokens=size)
    assert "Training without" not in (messages := capsys.readouterr().err) and "Compiling" in messages


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["bloom", "mamba", "qwen3_5_text"])
def test_padded_rows(kind, dtype):
    assert_step_is_exact(tiny_lm(kind, scale=0.1), dtype)


def test_a_step_never_waits_for_the_device(tmp_path):
    def set_debug_mode(callback):
        torch.cuda.set_sync_debug_mode("error" if 1 < callback.iter < 8 and callback.training else "default")

    learn = make_learner("llama", tmp_path)
    try:
        with learn.no_bar():
            learn.fit(1, cbs=Callback(before_batch=set_debug_mode))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(learn.recorder.losses) > 8 and all(loss.is_cpu for loss in learn.recorder.losses)


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_lora_by_name_keeps_the_base_in_16_or_4_bits(quantize, tmp_path):
    if quantize:
        pytest.importorskip("bitsandbytes")
    tiny_lm("llama", scale=0.1, vocab_size=256, hidden_size=64, intermediate_size=64).bfloat16().save_pretrained(
        tmp_path / "base"
    )
    learn = causal_lm_learner(make_learner("llama", tmp_path).dls, tmp_path / "base", lora=4, quantize=quantize)
    initial_loss = learn.validate()[0]
    learn.fit(2, 1e-2)
    assert learn.final_record[1] < initial_loss - 0.3
    assert all(weight.requires_grad == (weight.dtype == torch.float32) for weight in learn.model.parameters())


def test_pinned_batches_equal_those_on_the_host():
    corpus = write_corpus(random_docs(range(1, 200)), None, VOCAB)
    pinned = list(PackedDataLoader(corpus, 4, 64, pin_memory=True, device=DEVICE))
    assert all(part.is_cuda for part in pinned[0])
    assert [x.tolist() for x, _, _ in pinned] == [x.tolist() for x, _, _ in PackedDataLoader(corpus, 4, 64)]


def build_sums():
    rows = [{"text": f"{n} and {n} make {2 * n}." + "!" * (n % 2), "parity": n % 2} for n in range(200)]
    return build_corpus(rows, tok="bytes", keep_cols=["parity"], n_workers=0)


def make_learner(kind, directory):
    set_seed(0)
    dls = CompactTextDataLoaders.from_corpus(build_sums(), 0.1, 0, 8, 32, kind != "lstm", path=directory)
    if kind == "lstm":
        return language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | LSTM_SIZES, pretrained=False)
    return causal_lm_learner(dls, tiny_lm(kind, scale=0.02, vocab_size=256))


def test_ulmfit(tmp_path):
    language_model = make_learner("lstm", tmp_path).to_fp16()
    initial_loss = language_model.validate()[0]
    language_model.fit_one_cycle(3, 2e-2)
    assert language_model.final_record[1] < initial_loss - 1 and next(language_model.model.parameters()).is_cuda
    language_model.save_encoder("encoder")
    dls = CompactTextDataLoaders.from_corpus(build_sums(), 0.1, 0, 8, label_col="parity", path=tmp_path)
    classifier = text_classifier_learner(dls, AWD_LSTM, config=awd_lstm_clas_config | LSTM_SIZES, pretrained=False)
    classifier.load_encoder("encoder").unfreeze()
    classifier.fit_one_cycle(4, 1e-2)
    assert classifier.predict("7 and 7 make 14.!")[1] == 1 and classifier.predict("8 and 8 make 16.")[1] == 0


class Interrupt(Callback):
    def after_batch(self):
        if self.train_iter == 9:
            raise InterruptedError("simulated crash")


@pytest.mark.parametrize("precision", ["to_fp32", "to_bf16", "to_fp16"])
@pytest.mark.parametrize("kind", ["gpt2", "lstm"])
def test_an_interrupted_fit_resumes(kind, precision, tmp_path, capsys):
    def fit(directory, *cbs):
        learn = getattr(make_learner(kind, tmp_path / directory), precision)()
        with pytest.raises(InterruptedError) if cbs else nullcontext():
            learn.fit_one_cycle(2, 1e-3, cbs=[CheckpointCallback(every=4), *cbs])
        return parameters_to_vector(learn.model.parameters()).detach()

    expected = fit("uninterrupted")
    fit("interrupted", Interrupt())
    torch.testing.assert_close(fit("interrupted"), expected, atol=2e-4, rtol=0)
    assert "Resumed" in capsys.readouterr().out


@pytest.mark.parametrize("has_lora", [False, True])
def test_an_export_and_a_saved_model_load_on_the_cpu(has_lora, tmp_path):
    learn = make_learner("llama", tmp_path)
    learn = causal_lm_learner(learn.dls, add_lora(learn.model)) if has_lora else learn
    learn.to_bf16().fit(1, 1e-2)
    learn.to_fp32().export()
    learn.save_pretrained(tmp_path / "saved", merge=True if has_lora else None)
    ids = torch.tensor([list(b"3 and 3 make")])
    expected = learn.model.eval()(ids.to(DEVICE)).logits.cpu()
    for model in (
        load_learner(tmp_path / "export.pkl").model,
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved"),
    ):
        torch.testing.assert_close(model.eval()(ids).logits, expected, atol=1e-3, rtol=0)


def test_the_trainer(tmp_path):
    train, valid = build_sums().split()
    args = TrainingArguments(tmp_path, per_device_train_batch_size=4, max_steps=30, learning_rate=1e-2, bf16=True)
    trainer = causal_lm_trainer(tiny_lm("llama", scale=0.02, vocab_size=256), train, args, valid=valid, seq_len=32)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    assert loss < 3 and loss == pytest.approx(evaluate_corpus(trainer.model, valid).loss, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"compile": True}, {"loss": "orpo"}], ids=str)
def test_preference_tuning_prefers_the_chosen_side(options, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPACTLM_CACHE_DIR", str(tmp_path))
    rows = [{"prompt": f"Is {n} a whole number?", "chosen": "Yes.", "rejected": "No."} for n in range(80)]
    pairs = build_corpus(rows, tok="bytes", prompt_col="prompt", chosen_col="chosen", rejected_col="rejected")
    dls = CompactTextDataLoaders.from_corpus(pairs, bs=4, seq_len=48)
    learn = preference_learner(dls, tiny_lm("llama", scale=0.05, vocab_size=256), **options)
    learn.fit(2, 3e-3)
    assert learn.final_record[2] == 1 and learn.final_record[3] > 0.02


def test_muon_lowers_the_monitored_validation_loss():
    dls, monitor = CompactTextDataLoaders.from_corpus(build_sums(), bs=4, seq_len=32, packed=True), MonitorCallback()
    learn = causal_lm_learner(dls, tiny_lm("qwen3", scale=0.02, vocab_size=256), opt_func=MuonAdamW)
    learn.fit(3, 1e-2, cbs=monitor)
    assert monitor.rows[-1]["valid_loss"] < 3 < monitor.rows[0]["train_loss"]


NCCL_FIT = """
import sys
import torch.distributed as dist
from fastai.distributed import DistributedTrainer
sys.path[:0] = sys.argv[1:]
from test_gpu import CheckpointCallback, make_learner, parameters_to_vector, torch

expected, learn = make_learner("llama", "alone"), make_learner("llama", "distributed")
expected.fit(1, 1e-3)
with learn.distrib_ctx(sync_bn=False):
    learn.fit(1, 1e-3, cbs=CheckpointCallback(every=4))
    assert dist.get_backend() == "nccl"
weights = [parameters_to_vector(each.model.parameters()) for each in (learn, expected)]
torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
"""


SHARDED_FIT = """
import sys
sys.path[:0] = sys.argv[1:]
from test_gpu import TrainingArguments, build_sums, causal_lm_trainer, tiny_lm

def compute_valid_loss(fsdp, resume=None):
    train, valid = build_sums().split()
    args = TrainingArguments(str(fsdp), per_device_train_batch_size=4, max_steps=30, learning_rate=3e-3, save_steps=20)
    args.activation_checkpointing = True
    model = tiny_lm("llama", scale=0.02, vocab_size=256)
    trainer = causal_lm_trainer(model, train, args, valid=valid, seq_len=32, compile=fsdp, fsdp=fsdp)
    trainer.train(resume)
    trainer.save_model("model")
    return trainer.evaluate()["eval_loss"]

losses = compute_valid_loss(False), compute_valid_loss(True), compute_valid_loss(True, "True/checkpoint-20")
assert max(losses) < 1.03 * min(losses), losses
"""


@pytest.mark.parametrize("program", [NCCL_FIT, SHARDED_FIT], ids=["ddp", "fsdp"])
def test_a_fit_in_an_nccl_group_of_one_rank(program, tmp_path, request):
    (tmp_path / "fit.py").write_text(program)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    paths = [request.path.parent, request.path.parents[1], request.path.parents[2]]
    result = subprocess.run([*launcher, "fit.py", *paths], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("kind", ["llama", "mistral", "mamba"])
def test_scoring_and_generation_equal_the_cpu(kind):
    model, (prefix, *continuations) = tiny_lm(kind), random_docs([25, 4, 9, 1])
    on_device = copy.deepcopy(model).to(DEVICE)
    for scores, ids in zip(score_continuations(on_device, None, prefix, continuations), continuations, strict=True):
        torch.testing.assert_close(torch.as_tensor(scores).cpu(), scores_alone(model, prefix, ids), atol=1e-3, rtol=0)
    prompts = [prefix + ids for ids in continuations]
    generated = generate_batch(on_device, None, prompts, max_new_tokens=6, return_ids=True)
    assert [list(ids) for ids in generated] == [generate_alone(model, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_evaluation_and_embedding_equal_the_cpu(dtype, tmp_path):
    model, corpus = tiny_lm("llama", scale=0.1), make_masked_corpus()
    on_device, tolerance = copy.deepcopy(model).to(DEVICE, dtype), TOLERANCES[dtype]
    assert evaluate_corpus(on_device, corpus).loss == pytest.approx(evaluate_corpus(model, corpus).loss, rel=tolerance)
    expected = embed_corpus(model.model, corpus, tmp_path / "cpu.npy")
    assert embed_corpus(on_device.model, corpus, tmp_path / "gpu.npy") == pytest.approx(expected, abs=tolerance)
