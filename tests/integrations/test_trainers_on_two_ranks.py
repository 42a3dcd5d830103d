"""Trainer, accelerate and Lightning under torchrun: the data is split once, and a resumed run goes on exactly."""

import subprocess
import sys
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from integrations import test_accelerate, test_lightning
from integrations import test_trainer as one
from load import test_groups
from programs.leave import leave
from tiny_models import tiny_lm

from fastai_compactlm.all import CorpusError

TRAINER_OPTIONS = {
    "plain": {},
    "accumulated": one.ACCUMULATED,
    "checkpointed": {"activation_checkpointing": True},
    "smoothed": {"label_smoothing_factor": 0.2},
    "static": {"ddp_static_graph": True},
}


def run_trainer(directory):
    results, one_row = {}, {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "ddp_backend": "gloo"}
    for name, options in TRAINER_OPTIONS.items():
        trainer = one.make_trainer(directory / name, **one_row, **options)
        results["loss"] = results.get("loss") or trainer.evaluate()["eval_loss"]
        trainer.train()
        results[name] = one.flatten_weights(trainer.model)
    whole, resumed = (one.make_trainer(directory / "saved", tiny_lm("gpt2"), **one_row, **one.SAVING) for _ in range(2))
    whole.train()
    whole.save_model(str(directory / "model"))
    whole.accelerator.wait_for_everyone()
    saved = transformers.AutoModelForCausalLM.from_pretrained(directory / "model")
    assert torch.equal(one.flatten_weights(saved), one.flatten_weights(whole.model))
    resumed.args.save_strategy = "no"
    resumed.train(str(directory / "saved/checkpoint-7"))
    assert torch.equal(one.flatten_weights(whole.model), one.flatten_weights(resumed.model))
    return results | {"groups": train_on_groups(directory / "groups", 2)}


def train_on_groups(directory, rows):
    """Return the weights, and the targets that `predict` gives, for batches whose row counts differ."""
    corpus, sizes = test_groups.make_corpus("turns", 30), ("per_device_train_batch_size", "per_device_eval_batch_size")
    keywords, model = {"seq_len": test_groups.SEQ_LEN}, tiny_lm("llama", vocab_size=len(corpus.vocab))
    trainer = one.make_trainer(directory, model, corpus, keywords, **dict.fromkeys(sizes, rows))
    trainer.train()
    labels = torch.tensor(trainer.predict(corpus).label_ids)
    return one.flatten_weights(trainer.model), labels[labels >= 0].sort().values


def record_schedule(loader, *, prepares_loader_first):
    """Return the learning rate of each step of an epoch, under a linear decay."""
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer, step_count = torch.optim.SGD(model.parameters(), 1.0), len(loader)
    if prepares_loader_first:
        loader = accelerator.prepare(loader)
        step_count = len(loader) * accelerator.num_processes
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, step_count)
    optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
    rates = []
    for _ in loader:
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


def check_schedulers():
    make_loader = partial(test_lightning.make_loader, bs=1)
    expected = record_schedule(torch.utils.data.DataLoader(range(2 * len(make_loader()))), prepares_loader_first=False)
    assert record_schedule(make_loader(), prepares_loader_first=True) == expected and min(expected) > 0
    with pytest.raises(ValueError, match="Prepare the loader first"):
        record_schedule(make_loader(), prepares_loader_first=False)
    scheduler = torch.optim.lr_scheduler.LinearLR(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
    for first, second in permutations([scheduler, make_loader()]):
        (accelerator := Accelerator(cpu=True)).prepare(first)
        with pytest.raises(ValueError, match="Prepare the loader first"):
            accelerator.prepare(second)


def run_accelerate(directory):
    check_schedulers()
    seen = test_accelerate.assert_all_resume(directory, partial(test_lightning.make_loader, bs=1))
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    with pytest.raises(ValueError, match="a second time"):
        splitting.prepare(test_lightning.make_loader())
    return seen


def run_lightning(directory):
    loader, options = partial(test_lightning.make_loader, bs=1), {"strategy": "ddp", "devices": 2, "max_epochs": 3}
    for when in ({}, {"every_n_train_steps": 7}):
        saving = test_lightning.make_checkpoint_callbacks(directory, **when)
        whole, _ = test_lightning.run_fit(loader, 0, callbacks=saving, validates=True, **options)
    for name in ("epoch=0-step=5.ckpt", "epoch=1-step=7.ckpt"):
        test_lightning.assert_resumes(directory / name, whole, loader, **options)
    return whole.seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = ["--module", "integrations.test_trainers_on_two_ranks", directory]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *program]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr[-5000:]
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", TRAINER_OPTIONS)
def test_trainer_averages_gradients_over_all_targets(ranks, name):
    plain = {"accumulated": {"rows": 4}, "smoothed": {"smoothing": 0.2}}.get(name, {})
    expected, _ = one.run_plain_loop(tiny_lm("llama"), one.make_corpus(), **plain)
    for actual in ranks:
        torch.testing.assert_close(actual["trainer"][name], expected, atol=2e-5, rtol=1e-4)
        assert actual["trainer"]["loss"] == pytest.approx(one.whole_loss(one.make_corpus()), abs=1e-5)


def test_trainer_on_groups_equals_one_process(ranks, tmp_path):
    for actual in ranks:
        torch.testing.assert_close(actual["trainer"]["groups"], train_on_groups(tmp_path, 4), atol=2e-5, rtol=1e-4)


def test_trainer_refuses_pairs(tmp_path):
    with pytest.raises(CorpusError, match=r"corpus\.chosen"):
        one.make_trainer(tmp_path, corpus=test_groups.make_corpus("pairs", 4))


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_each_epoch_has_every_token_once(ranks, library):
    expected = sorted(token for text in test_lightning.make_corpus() for token in [*text, 0])
    epochs = torch.tensor([actual[library] for actual in ranks]).unflatten(1, (3, -1)).transpose(0, 1).flatten(1)
    assert epochs.sort().values.tolist() == [expected] * 3 and len(epochs.unique(dim=0)) == 3


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    jobs = {"trainer": run_trainer, "accelerate": run_accelerate, "lightning": run_lightning}
    actual = {name: job(directory / name) for name, job in jobs.items()}
    torch.save(actual, directory / f"{torch.distributed.get_rank()}.pt")
    leave()
