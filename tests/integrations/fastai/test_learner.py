import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fastai.distributed  # noqa: F401  (gives Learner its distrib_ctx)
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.metrics import Perplexity, accuracy, error_rate
from fastai.optimizer import SGD
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_lm_config
from fastai.text.models.core import get_language_model
from programs.leave import leave
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.learner import causal_lm_learner
from fastai_compactlm.load.collate import PackCollator
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.model.packed_model import get_logits
from fastai_compactlm.model.small_gpt import SmallGPT
from fastai_compactlm.store.write import write_corpus

N_VOCAB, GPT2 = 40, "distilbert/distilgpt2"


def make_tiny_model(architecture="gpt2", attention="sdpa", n_vocab=N_VOCAB):
    torch.manual_seed(0)
    sizes = dict(vocab_size=n_vocab, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2)
    extra = {
        "gpt2": dict(n_positions=64, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
        "llama": dict(intermediate_size=32, max_position_embeddings=64),
        "bloom": {},
    }[architecture]
    config = transformers.AutoConfig.for_model(
        architecture, bos_token_id=0, eos_token_id=0, pad_token_id=0, **sizes, **extra
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def make_random_corpus(n_docs=30):
    rng = np.random.default_rng(0)
    docs = [rng.integers(0, N_VOCAB, size) for size in rng.integers(1, 15, n_docs)]
    return write_corpus(docs, None, Vocab(map(str, range(N_VOCAB)), eos="0"))


def make_loaders(corpus, bs=4, seq_len=16, kind=PackedDataLoader, **options):
    return DataLoaders(kind(corpus, bs, seq_len, **options), kind(corpus, bs, seq_len, **options), device="cpu")


def make_learner(dls, model, **options):
    learn = causal_lm_learner(dls, model, **options)
    learn.logger = [].append
    return learn.remove_cb(learn.progress) if hasattr(learn, "progress") else learn


def run_each_document(model, corpus):
    """The logits and the targets of every document, from running them one at a time."""
    docs = [torch.tensor([*text, corpus.vocab.eos_id]) for text in corpus]
    return torch.cat([model(doc[None]).logits[0, :-1] for doc in docs]), torch.cat([doc[1:] for doc in docs])


def split_segments(values, pos):
    return values.flatten(0, 1).tensor_split(torch.nonzero(pos.flatten() == 0).flatten()[1:].tolist())


def flatten_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("isolate", [None, False])
def test_packed_logits_equal_each_document_alone_unless_isolation_is_off(architecture, attention, isolate):
    model = make_tiny_model(architecture, attention)
    learn = make_learner(make_loaders(make_random_corpus(), strategy="whole"), model, isolate=isolate)
    (x, pos), logits, _ = learn.get_preds(with_input=True, act=lambda logits: logits)
    segments = zip(split_segments(x, pos), split_segments(logits, pos), strict=True)
    error = max((model(ids[None]).logits[0] - actual).abs().max() for ids, actual in segments)
    assert error < 1e-4 if isolate is None else error > 0.1


@pytest.mark.parametrize("bs", [1, 7, 64])
def test_loss_and_metrics_weigh_every_target_alike(bs):
    corpus, model = make_random_corpus(), make_tiny_model()
    learn = make_learner(
        make_loaders(corpus, bs, strategy="whole"), model, metrics=[Perplexity(), accuracy, error_rate]
    )
    logits, targets = run_each_document(model, corpus)
    loss, right = cross_entropy(logits, targets).item(), accuracy(logits, targets).item()
    assert right > 0
    assert list(learn.validate()) == pytest.approx([loss, math.exp(loss), right, 1 - right], rel=1e-5)


@pytest.mark.parametrize("clip", [[], [GradientClip]])
def test_accumulated_gradients_equal_those_of_one_large_batch(clip):
    corpus, results = make_random_corpus(), []
    n_rows = len(PackedDataLoader(corpus, 1, 16, "whole"))
    for bs, cbs in ((n_rows, []), (1, [GradientAccumulation(n_rows)])):
        learn = make_learner(
            make_loaders(corpus, bs, strategy="whole"), make_tiny_model(), opt_func=SGD, cbs=cbs + clip
        )
        learn.fit(2, 0.5)
        results.append(flatten_weights(learn.model))
    assert torch.allclose(*results, atol=1e-5) and not torch.allclose(
        results[0], flatten_weights(make_tiny_model()), atol=1e-2
    )


@pytest.mark.parametrize("cbs", [[], [GradientAccumulation(2)]])
def test_a_batch_with_no_targets_makes_no_nan(cbs):
    full, empty = PackCollator(0, 8)([[1, 2, 3]]), PackCollator(0, 8)([[]])
    batches = [empty, empty, empty, full, full, empty]
    learn = make_learner(DataLoaders(batches, batches), make_tiny_model(), cbs=cbs)
    assert learn.validate()[0] == pytest.approx(
        make_learner(DataLoaders([full], [full]), make_tiny_model()).validate()[0]
    )
    learn.fit(1)
    assert not torch.equal(flatten_weights(learn.model), flatten_weights(make_tiny_model()))
    assert np.isfinite(learn.recorder.values[0]).all() and flatten_weights(learn.model).isfinite().all()
    assert torch.stack(learn.recorder.losses).isfinite().all()


def test_rows_of_any_length_from_a_collator_are_weighted_too():
    corpus, results = make_random_corpus(12), []
    for bs, cbs in ((12, []), (4, [GradientAccumulation(3)])):
        dl = DataLoader(list(corpus), bs=bs, create_batch=PackCollator(0))
        learn = make_learner(DataLoaders(dl, dl), make_tiny_model("llama"), opt_func=SGD, cbs=cbs)
        learn.fit(1, 0.5)
        results.append(flatten_weights(learn.model))
    assert torch.allclose(*results, atol=1e-5)


@pytest.mark.parametrize("seq_len", [None, 8])
def test_the_collator_in_transformers_trainer(tmp_path, seq_len):
    corpus, model, expected = make_random_corpus(8), make_tiny_model("llama"), make_tiny_model("llama")
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=8,
        max_steps=1,
        optim="sgd",
        learning_rate=0.5,
        max_grad_norm=0,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data, collate, seen = [{"input_ids": list(text)} for text in corpus], PackCollator(0, seq_len, hf=model), []
    trainer = transformers.Trainer(model, arguments, lambda docs: seen.append(docs) or collate(docs), data, data)
    trainer.train()
    x, pos, y = PackCollator(0, seq_len)(seen[0])
    logits = torch.cat([expected(ids[None]).logits[0] for ids in split_segments(x, pos)])
    loss = cross_entropy(logits, y.flatten())
    loss.backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    assert torch.allclose(flatten_weights(model), flatten_weights(expected), atol=1e-5)
    assert trainer.evaluate()["eval_loss"] < loss.item()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = (
            nn.Embedding(N_VOCAB, 8),
            nn.GRU(8, 8, batch_first=True),
            nn.Linear(8, N_VOCAB),
        )

    def forward(self, x):
        return self.head(self.gru(self.embed(x))[0])


def make_awd_lstm():
    return get_language_model(AWD_LSTM, N_VOCAB, awd_lstm_lm_config | dict(emb_sz=8, n_hid=8, n_layers=1))


@pytest.mark.parametrize("make", [Recurrent, make_awd_lstm, lambda: make_tiny_model("bloom", "eager")])
def test_a_leaking_model_trains_on_packed_rows_and_on_a_stream(make):
    corpus = make_random_corpus()
    learn = make_learner(make_loaders(corpus, strategy="whole"), model := make())
    before, losses = learn.validate()[0], []
    for ids in (torch.tensor([*text, 0]) for text in corpus):
        getattr(model, "reset", lambda: None)()
        losses.append(cross_entropy(get_logits(model(ids[None]))[0, :-1], ids[1:], reduction="none"))
    assert before == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    learn.fit(4, 1e-2)
    assert learn.validate()[0] < before
    learn = make_learner(make_loaders(corpus, kind=StreamLMDataLoader), make())
    before = learn.validate()[0]
    learn.fit(4, 1e-2)
    assert learn.validate()[0] < before
    preds, targets = learn.get_preds()
    assert preds.shape == (*targets.shape, N_VOCAB) and len(targets) == 4
    assert learn.predict(corpus[0], 3).startswith(corpus[0].text)
    learn.show_results(max_n=2)


@pytest.mark.parametrize(
    "make, seq_len, message",
    [
        (make_tiny_model, 65, "seq_len=64"),
        (lambda: SmallGPT(N_VOCAB, 20, width=8), 32, "seq_len=20"),
        (lambda: make_tiny_model(n_vocab=39), 16, r"resize_token_embeddings\(40\)"),
        (lambda: SmallGPT(39, 20, width=8), 16, "40"),
    ],
)
def test_a_model_too_small_is_refused_up_front(make, seq_len, message):
    with pytest.raises(ValueError, match=message):
        causal_lm_learner(make_loaders(make_random_corpus(), seq_len=seq_len), make())


@pytest.mark.parametrize("precision, dtype", [("to_fp16", torch.float16), ("to_bf16", torch.bfloat16)])
def test_fastai_tools(tmp_path, precision, dtype, autocast_on_cpu):
    learn, dtypes = (
        getattr(
            make_learner(make_loaders(make_random_corpus()), make_tiny_model(n_vocab=64), path=tmp_path), precision
        )(),
        [],
    )
    before = flatten_weights(learn.model).clone()
    assert 1e-5 < learn.lr_find(num_it=30, show_plot=False).valley < 1
    assert torch.equal(flatten_weights(learn.model), before)
    with learn.model.transformer.h[0].mlp.register_forward_hook(lambda _, given, output: dtypes.append(output.dtype)):
        learn.fit_one_cycle(2, 1e-2)
    assert set(dtypes[-8:]) == {dtype} and flatten_weights(learn.model).dtype == torch.float32
    assert learn.recorder.values[1][1] < learn.recorder.values[0][1]
    preds, targets, losses = learn.get_preds(with_loss=True)
    counted = targets != -100
    assert cross_entropy(preds[0].log(), targets[0]) == pytest.approx(losses[0].item(), rel=1e-4)
    assert int(counted.sum()) == learn.dls.valid.corpus.n_tokens
    assert {"text", "target", "pred"} <= set(learn.show_results(show=False))
    prompt = learn.dls.valid.corpus[0]
    samples = [learn.predict(prompt, 70, temperature=2.0, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]


def test_instruction_tuning_learns_the_completions():
    pairs = pd.DataFrame(
        {"q": ["the sky is", "grass is", "two and two make"], "a": [" blue", " mostly green", " four"]}
    )
    corpus = build_corpus(pd.concat([pairs] * 16), prompt_col="q", completion_col="a", progress=False)
    torch.manual_seed(0)
    learn = make_learner(make_loaders(corpus, 4, 16, shuffle=True), SmallGPT(len(corpus.vocab), 48, width=32))
    assert int((learn.get_preds()[1] != -100).sum()) == 16 * sum(len(answer.split()) + 1 for answer in pairs.a)
    learn.fit_one_cycle(15, 1e-2)
    assert [learn.predict(question) for question in pairs.q] == list(pairs.q + pairs.a)
    with pytest.raises(CorpusError, match="packed=True"):
        causal_lm_learner(make_loaders(corpus, kind=StreamLMDataLoader), learn.model)


def test_a_tokenizer_with_no_eos_is_refused():
    with pytest.raises(CorpusError, match="eos="):
        PackedDataLoader(build_corpus(["Some text."], tok="google-bert/bert-base-uncased", progress=False))


def test_distilgpt2_by_name_fine_tunes_and_saves(tmp_path, paragraphs):
    corpus = build_corpus([text[:120] for text in paragraphs[:14]], tok=GPT2, progress=False)
    learn = make_learner(make_loaders(corpus, 2, 64), GPT2)
    before = learn.validate()[0]
    learn.fit(1)
    assert learn.validate()[0] < before - 0.2
    learn.save_pretrained(tmp_path)
    model, tok = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = model.generate(**tok("The statement", return_tensors="pt"), max_new_tokens=5, do_sample=False)
    assert learn.predict("The statement", 5) == tok.decode(ids[0], skip_special_tokens=True)


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, encoding="utf-8", cwd=Path(__file__).parents[2]
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_an_export_predicts_in_a_new_process_without_its_corpus(tmp_path, paragraphs):
    corpus = build_corpus(paragraphs[:20], tmp_path / "corpus", tok=GPT2, progress=False)
    learn = make_learner(
        make_loaders(corpus[:4], 2, 32, shuffle=True), make_tiny_model(n_vocab=len(corpus.vocab)), path=tmp_path
    )
    learn.fit(1)
    learn.export()
    expected = learn.predict("The loop", 8)
    shutil.rmtree(tmp_path / "corpus")
    script = "import sys, fastai.learner as f; print(ascii(f.load_learner(sys.argv[1]).predict('The loop', 8)))"
    assert run_python("-c", script, tmp_path / "export.pkl").strip() == ascii(expected)


def train_model(bs, n_acc, kind):
    torch.manual_seed(0)
    options = {"strategy": "whole"} if kind is PackedDataLoader else {}
    dls = make_loaders(make_random_corpus(33), bs, kind=kind, shuffle=True, seed=0, **options)
    cbs = [GradientAccumulation(n_acc * bs)] if n_acc > 1 else []
    learn = make_learner(dls, SmallGPT(N_VOCAB, 16, width=8), opt_func=SGD, cbs=cbs)
    with learn.distrib_ctx(sync_bn=False, cpu=True):
        learn.fit(2, 0.5)
    return flatten_weights(learn.model), list(learn.recorder.values[-1])


RUNS = [(1, PackedDataLoader), (2, PackedDataLoader), (1, StreamLMDataLoader)]


def test_two_ranks_train_and_validate_as_one_process_does(tmp_path):
    run_python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--module",
        "integrations.fastai.test_learner",
        tmp_path,
    )
    expected = [train_model(6, *run) for run in RUNS]
    for rank in range(2):
        for (actual, record), (single, single_record) in zip(
            torch.load(tmp_path / f"{rank}.pt", weights_only=False), expected, strict=True
        ):
            assert torch.allclose(actual, single, atol=1e-4) and record == pytest.approx(single_record, rel=1e-4)


if __name__ == "__main__":
    torch.save([train_model(3, *run) for run in RUNS], f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    leave()
