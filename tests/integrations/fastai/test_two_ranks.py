"""The fast step on two real gloo ranks ends at the weights of the plain step in one process."""

import os
import subprocess
import sys
from pathlib import Path

import fastai.distributed  # noqa: F401  (gives Learner its distrib_ctx)
import numpy as np
import peft
import torch
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from programs.leave import leave
from tiny_models import N_VOCAB, random_docs, tiny_lm

from fastai_compactlm.all import PackedDataLoader, Text, Vocab, causal_lm_learner, write_corpus
from fastai_compactlm.store.groups import FIRST_MEMBER

KINDS = ["plain", "accumulated", "lora", "checkpointed", "own loss", "groups"]


def train_model(kind, bs, fast):
    """Five rows, so that the last step leaves one of two ranks nothing but padding."""
    vocab, (prefix, *suffixes) = Vocab(map(str, range(N_VOCAB)), eos="0"), random_docs([10, *[9, 11, 13] * 3])
    docs = [Text(prefix + ids, vocab, np.arange(10 + len(ids)) > 12) for ids in suffixes]
    if kind == "groups":  # of 6, 1 and 2 documents, so that the ranks' numbers of rows differ
        members = [*range(6), 0, *range(2)]
        docs = [
            Text(doc.ids[: 16 + i % 2], vocab, doc.learned[: 16 + i % 2], membership=FIRST_MEMBER + member)
            for i, (doc, member) in enumerate(zip(docs, members, strict=True))
        ]
    loader = PackedDataLoader(write_corpus(docs, None), bs, 48, shuffle=True, seed=0)
    model, options = tiny_lm("llama"), {}
    if fast:  # one rank takes one micro-batch, and the other several
        options["micro_batch_tokens"] = 400 if os.environ["RANK"] == "0" else 5
    if kind == "checkpointed":
        model.gradient_checkpointing_enable()
    elif kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    elif kind == "accumulated":
        options["cbs"] = GradientAccumulation(2 * bs)
    elif kind == "own loss":
        mean = CrossEntropyLossFlat(reduction="sum")
        options["loss_func"] = lambda logits, y: mean(logits, y) / (y >= 0).sum().clamp(min=1)
    learn = causal_lm_learner(DataLoaders(loader, loader.new()), model, opt_func=SGD, fast=fast, **options)
    assert learn.dls.train.corpus.has_spans
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx(sync_bn=False, cpu=True):
        learn.fit(2, 0.1)
        record = list(learn.final_record)
        if kind == "groups":
            assert loader.corpus.group_sizes.tolist() == [6, 1, 2]
            assert (learn.get_preds()[1] >= 0).sum() == loader.corpus.n_learned.sum() + len(docs)
    return torch.nn.utils.parameters_to_vector(learn.model.parameters()).detach(), record


def test_two_ranks_equal_one_process(tmp_path):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch,
        "--module",
        "integrations.fastai.test_two_ranks",
        tmp_path,
    ]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-3000:]
    expected = {kind: train_model(kind, 2, fast=False) for kind in KINDS}
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    torch.save({kind: train_model(kind, 1, fast=True) for kind in KINDS}, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    leave()
