"""The reference scores each document once, and is never confused with another model."""

import copy
import gc
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import fastai.distributed  # noqa: F401  (gives Learner its distrib_ctx)
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.learner import load_learner
from fastai.optimizer import SGD
from preference_pairs import compute_expected, make_loaders, make_pairs
from programs.leave import leave
from tiny_models import tiny_lm
from torch.nn.utils import parameters_to_vector

from fastai_compactlm.all import CheckpointCallback, CorpusError, preference_learner
from fastai_compactlm.model.introspection import get_full_tensor
from fastai_compactlm.model.sharding import shard_model
from fastai_compactlm.train import preference_reference

PAIRS, OTHER_PAIRS = make_pairs(6), make_pairs(3, seed=1)


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """An empty cache, and a list of the number of documents in each batch that a reference scores."""
    monkeypatch.setenv("COMPACTLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    counts, score_pairs = [], preference_reference._score_pairs
    monkeypatch.setattr(
        preference_reference, "_score_pairs", lambda *args: counts.append(len(args[-1].starts)) or score_pairs(*args)
    )
    return counts


def fit_learner(model, pairs=PAIRS, epoch_count=1, cbs=None, **options):
    learn = preference_learner(make_loaders(pairs, 2, pairs[:2]), model, lr=1e-2, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epoch_count, cbs=cbs)
    return learn


def check_validation(learn, reference, pairs=PAIRS):
    with learn.no_bar():
        values = list(learn.validate(dl=make_loaders(pairs).valid))
    loss, reward_accuracy, margin = compute_expected(learn.model, reference, pairs)
    assert values == pytest.approx([loss.item(), reward_accuracy, margin], abs=1e-4) and abs(margin) > 1e-3


def count_scored(scored, model, pairs=PAIRS, **options):
    scored.clear()
    fit_learner(model, pairs, **options)
    return sum(scored)


def test_later_epochs_fits_and_runs_score_nothing_again(scored):
    learn = fit_learner(tiny_lm("llama"), epoch_count=2)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    check_validation(learn, tiny_lm("llama"))
    assert sum(scored) == 2 * len(PAIRS) + 4  # the validation set repeats two pairs
    assert count_scored(scored, tiny_lm("llama"), PAIRS[::-1]) == 0
    assert count_scored(scored, tiny_lm("llama"), lora=2) == 0
    assert count_scored(scored, tiny_lm("llama"), PAIRS + OTHER_PAIRS) == 2 * len(OTHER_PAIRS)


def test_other_weights_configurations_precisions_and_masks_are_scored(scored):
    trained = fit_learner(tiny_lm("llama"), lora=2).model
    changed = tiny_lm("llama")
    changed.model.norm.weight.data[0] += 1e-3
    for model in (changed, trained, tiny_lm("llama", rms_norm_eps=0.1)):
        assert count_scored(scored, model) >= 2 * len(PAIRS)
    assert count_scored(scored, tiny_lm("llama"), precision="bf16") >= 2 * len(PAIRS)
    shifted = [(prompt[:-1], prompt[-1:] + one, prompt[-1:] + other) for prompt, one, other in PAIRS]
    assert count_scored(scored, tiny_lm("llama"), shifted) >= 2 * len(PAIRS)


def test_damaged_cache_file_is_replaced(scored):
    fit_learner(tiny_lm("llama"))
    [path] = Path("cache").rglob("*.bin")
    path.write_bytes(path.read_bytes()[:8] + bytes(8) + path.read_bytes()[16:])
    check_validation(fit_learner(tiny_lm("llama")), tiny_lm("llama"))
    assert count_scored(scored, tiny_lm("llama")) == 0


def test_cache_that_cannot_be_written_names_its_variable(scored):
    Path("cache").touch()
    with pytest.raises(CorpusError, match="COMPACTLM_CACHE_DIR"):
        fit_learner(tiny_lm("llama"))


def test_given_reference_is_released(scored):
    reference = tiny_lm("llama", scale=0.1)
    pointer, learn = weakref.ref(reference), fit_learner(tiny_lm("llama"), reference=reference)
    del reference
    gc.collect()
    assert pointer() is None
    check_validation(learn, tiny_lm("llama", scale=0.1))


@pytest.mark.parametrize("source", ["adapter", "directory", "given directory"])
def test_new_pairs_after_training_use_the_original_reference(scored, source):
    (original := tiny_lm("llama", scale=0.1)).save_pretrained("original")
    if source == "given directory":
        learn = fit_learner(tiny_lm("llama"), reference=Path("original"))
    else:
        learn = fit_learner(copy.deepcopy(original), lora=2) if source == "adapter" else fit_learner("original")
    check_validation(learn, original, OTHER_PAIRS)
    learn.export("learner.pkl")
    shutil.rmtree("cache")
    check_validation(load_learner("learner.pkl"), original)


def test_lost_reference_is_an_error(scored):
    tiny_lm("llama").save_pretrained("original")
    learners = [fit_learner(tiny_lm("llama")), fit_learner("original")]
    learners[1].model.save_pretrained("original")
    for learn in learners:
        with pytest.raises(CorpusError, match="original model as reference="):
            learn.validate(dl=make_loaders(OTHER_PAIRS).valid)


def test_load_keeps_the_starting_model_as_the_reference(scored):
    fit_learner(tiny_lm("llama")).save("trained")
    shutil.rmtree("cache")
    check_validation(preference_learner(make_loaders(PAIRS), tiny_lm("llama")).load("trained"), tiny_lm("llama"))


class Interrupt(Callback):
    order = 200

    def after_batch(self):
        if self.train_iter == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("any_start", [False, True])
def test_resume_needs_neither_the_cache_nor_the_reference(scored, any_start):
    expected = fit_learner(tiny_lm("llama"), epoch_count=2)
    with pytest.raises(KeyboardInterrupt):
        fit_learner(tiny_lm("llama"), epoch_count=2, cbs=[CheckpointCallback(1), Interrupt()])
    shutil.rmtree("cache")
    scored.clear()
    model = tiny_lm("llama")
    model.model.norm.weight.data += any_start
    actual = fit_learner(model, epoch_count=2, cbs=CheckpointCallback(1, any_start=any_start))
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    assert not scored


@pytest.mark.parametrize("options", [{"beta": 0.2}, {"loss": "hinge"}, {"reference": tiny_lm("llama", scale=0.1)}])
def test_checkpoint_of_another_objective_is_not_resumed(scored, options, capsys):
    fit_learner(tiny_lm("llama"), cbs=CheckpointCallback())
    fit_learner(tiny_lm("llama"), cbs=CheckpointCallback(), **options)
    assert "Starting a new fit" in capsys.readouterr().out


KINDS = ["plain", "accumulated", "logits", "sharded"]


def train_on_ranks(kind, world_size):
    """Return the weights and the last record. The first epoch ends with one pair, so one of two ranks gets none."""
    dls = make_loaders(make_pairs(9, seed=2), 2 // world_size, OTHER_PAIRS, shuffle=True, seed=0)
    model = tiny_lm("llama")
    options = (
        {"fast": False} if kind == "logits" else {"micro_batch_tokens": 5 if os.environ.get("RANK") == "0" else 400}
    )
    if is_sharded := kind == "sharded" and world_size > 1:
        shutil.rmtree(os.environ["COMPACTLM_CACHE_DIR"])
        model = shard_model(model, torch.float32, torch.device("cpu"), 64)
    if kind == "accumulated":
        options["cbs"] = GradientAccumulation(2 * dls.train.bs)
    learn = preference_learner(dls, model, opt_func=SGD, **options)
    context = learn.distrib_ctx(sync_bn=False, cpu=True) if not is_sharded else learn.no_bar()
    with learn.no_bar(), learn.no_logging(), context:
        learn.fit(2, 0.1)
    shares = [int((y >= 0).any()) for _, _, y in dls.train.new()]  # of the first epoch
    weights = parameters_to_vector(get_full_tensor(weight.detach()) for weight in learn.model.parameters())
    return (weights, list(learn.final_record)), shares


def test_two_ranks_equal_one_process(tmp_path, scored):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "--module", "train.test_preference_reference"]
    result = subprocess.run([*command, tmp_path], capture_output=True, encoding="utf-8", cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr[-3000:]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for kind in KINDS:
        expected, _ = train_on_ranks(kind, 1)
        torch.testing.assert_close([rank[kind][0] for rank in ranks], [expected] * 2, atol=1e-5, rtol=1e-4)
    assert not all(share for rank in ranks for share in rank["plain"][1])
    sizes = [sum(path.stat().st_size for path in (tmp_path / name).rglob("*.bin")) for name in ("cache", "0", "1")]
    assert sizes[0] == sizes[1] + sizes[2] and min(sizes) > 0


if __name__ == "__main__":
    os.environ["COMPACTLM_CACHE_DIR"] = f"{sys.argv[1]}/{os.environ['RANK']}"  # as on two machines
    torch.save({kind: train_on_ranks(kind, 2) for kind in KINDS}, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    leave()
