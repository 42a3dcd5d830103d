"""`fit.py MODEL KILL_AT`: two checkpointed fits in this directory, killed after that many batches unless it is 0."""

import os
import signal
import sys

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.distributed import DistributedTrainer  # noqa: F401 (adds Learner.distrib_ctx)
from fastai.optimizer import SGD
from fastai.text.learner import language_model_learner
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_lm_config
from fastai.torch_core import num_distrib, rank_distrib, set_seed
from transformers import GPT2Config, GPT2LMHeadModel

from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.integrations.fastai.checkpoint import CheckpointCallback
from fastai_compactlm.integrations.fastai.learner import causal_lm_learner
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.write import write_corpus


class Kill(Callback):
    run_valid, n_batches = False, 0

    def __init__(self, at):
        self.at = at

    def after_batch(self):
        self.n_batches += 1
        if self.n_batches == self.at:
            os.kill(os.getpid(), signal.SIGKILL)


def make_learner(model, directory):
    """A `plain-` model has no dropout and uses SGD, so that its result doesn't depend on the world size."""
    rng, is_plain = np.random.default_rng(0), model.startswith("plain")
    docs = [np.arange(start, start + size) % 29 + 1 for start, size in rng.integers(1, 30, (130, 2))]
    sets = write_corpus(docs, None, Vocab(["xxeos", *map(str, range(29))])).split(0.2)
    kind, bs = StreamLMDataLoader if "lstm" in model else PackedDataLoader, 6 // max(num_distrib(), 1)
    dls = DataLoaders(*(kind(one, bs=bs, seq_len=16, shuffle=one is sets[0], seed=1) for one in sets), device="cpu")
    options = {"path": directory} | ({"opt_func": SGD} if is_plain else {})
    set_seed(0)
    if "lstm" in model:
        config = awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 12, "n_layers": 2}
        drop_mult = 1e-12 if is_plain else 1.0  # fastai's weight dropout fails at exactly 0
        return language_model_learner(dls, AWD_LSTM, config, drop_mult=drop_mult, pretrained=False, **options)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0 if is_plain else 0.1)
    config = GPT2Config(
        vocab_size=30, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **dropout
    )
    return causal_lm_learner(dls, GPT2LMHeadModel(config), cbs=GradientAccumulation(3 * bs), **options)


def fit(model, directory, kill_at=0, lr=0.02):
    learn, kill, losses = make_learner(model, directory), Kill(kill_at), []
    with learn.no_bar(), learn.distrib_ctx(sync_bn=False):
        for n_epochs in (1, 2):
            learn.fit_one_cycle(n_epochs, lr, cbs=[CheckpointCallback(every=2), kill])
            losses += [row[1] for row in learn.recorder.values]
    weights = torch.nn.utils.parameters_to_vector(learn.model.parameters()).detach()
    return {"weights": weights, "losses": losses, "n_batches": kill.n_batches}


if __name__ == "__main__":
    from leave import leave

    result = fit(sys.argv[1], ".", int(sys.argv[2]))
    if not rank_distrib():
        torch.save(result, "result.pt")
    leave()
