"""A monitored fit trains exactly as an unmonitored one, and its log is complete, correct and its own."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.text.all import AWD_LSTM, accuracy, awd_lstm_clas_config, text_classifier_learner
from preference_pairs import make_loaders, make_pairs
from programs.fit import Kill, make_learner
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tiny_models import tiny_lm
from torch.utils.flop_counter import FlopCounterMode

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.checkpoint import CheckpointCallback, load_weights
from fastai_compactlm.integrations.fastai.factories import CompactTextDataLoaders
from fastai_compactlm.integrations.fastai.learner import causal_lm_learner
from fastai_compactlm.integrations.fastai.monitor import MonitorCallback, plan_validation
from fastai_compactlm.integrations.fastai.preference import preference_learner
from fastai_compactlm.integrations.fastai.step_fit import fit_steps
from fastai_compactlm.integrations.fastai.validation import sample_loader, validate_sample
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.model.small_gpt import SmallGPT
from fastai_compactlm.store.write import write_corpus
from fastai_compactlm.train.flops import count_flops_per_token, get_peak_tokens_per_second

VOCAB = Vocab(["xxeos", *map(str, range(29))])
CORPUS = write_corpus([np.arange(n, n + 3 + n % 9) % 29 + 1 for n in range(120)], None, VOCAB)


def make_gpt_learner(directory, train=CORPUS[:80], valid=CORPUS[80:], **options):
    torch.manual_seed(0)
    dls = DataLoaders(PackedDataLoader(train, 2, 16, shuffle=True, seed=0), PackedDataLoader(valid, 2, 16))
    return causal_lm_learner(dls, SmallGPT(len(VOCAB), 16, width=8, n_layers=1), path=directory, **options)


def run_fit(learn, *cbs, epochs=2, lr=0.02):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, lr, cbs=list(cbs))
    return learn


def get_weights(learn):
    return torch.nn.utils.parameters_to_vector(learn.model.parameters()).tolist()


def read_log(directory):
    """Return the CSV without its timings, after checking that the events hold exactly its values."""
    table = pd.read_csv(Path(directory, "metrics.csv"), index_col="step")
    events = [event for path in Path(directory).glob("*tfevents*") for event in LegacyEventFileLoader(str(path)).Load()]
    scalars = [(event.step, value.tag, value.simple_value) for event in events for value in event.summary.value]
    pivoted = pd.DataFrame(scalars, columns=["step", "tag", "value"]).pivot(index="step", columns="tag", values="value")
    np.testing.assert_allclose(pivoted.reindex(columns=table.columns), table, rtol=1e-6)
    assert list(pivoted.index) == list(table.index)
    return table.drop(columns="tokens_per_second")


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


class Fault(Callback):
    """Calls `action(learn)` at `event` of training batch `index`. It is no setting, so the fit resumes without it."""

    order, needs_logits, run_valid = 5, False, False

    def __init__(self, event, index, action):
        self.trigger, self.action = (event, index), action

    def __call__(self, event):
        if self.learn.training and (event, vars(self.learn).get("train_iter")) == self.trigger:
            self.action(self.learn)


def interrupt(learn):
    raise InterruptedError("simulated crash")


@pytest.mark.parametrize("model", ["gpt", "lstm"])
def test_validation_leaves_training_identical(tmp_path, model):
    """Both models have dropout. The GPT accumulates three batches, and its steps cross the ends of epochs."""
    results = []
    for cbs in [], [monitor := MonitorCallback(tmp_path, eval_every=2, eval_batches=2)]:
        learn = run_fit(make_learner(model, tmp_path), *cbs)
        record = torch.stack(learn.recorder.losses).tolist(), list(map(list, learn.recorder.values))
        results.append((get_weights(learn), record, torch.get_rng_state().tolist(), learn.dls.valid.state_dict()))
    assert results[0] == results[1]
    assert sum("valid_loss" in row for row in monitor.rows) >= 5


def test_a_preference_fit_logs_its_own_metrics(tmp_path):
    def train(*cbs):
        dls = make_loaders(make_pairs(30), 2, make_pairs(9, seed=1))
        return run_fit(preference_learner(dls, tiny_lm("llama")), GradientAccumulation(4), *cbs, epochs=1, lr=1e-3)

    learn = train(MonitorCallback(tmp_path, eval_every=2, eval_batches=99))
    assert get_weights(learn) == get_weights(train())
    table = read_log(tmp_path)
    assert table.train_loss.iloc[0] == pytest.approx(math.log(2), rel=1e-4)
    values = table[["valid_loss", "valid_reward_accuracy", "valid_reward_margin"]].iloc[-1]
    assert list(values) == pytest.approx(list(learn.final_record[1:]))


def test_a_classifier_on_token_budget_batches_is_monitored():
    rows = [{"text": "ab"[n % 2] * (n % 9 + 1), "label": n % 2} for n in range(60)]
    corpus, config = build_corpus(rows, tok="bytes", keep_cols=["label"]), {"emb_sz": 8, "n_hid": 8, "n_layers": 2}

    def train(*cbs):
        torch.manual_seed(0)
        dls = CompactTextDataLoaders.from_corpus(corpus, 0.4, 0, label_col="label", max_tokens=40)
        learn = text_classifier_learner(dls, AWD_LSTM, config=awd_lstm_clas_config | config, pretrained=False)
        learn.metrics = [accuracy]
        return run_fit(learn, *cbs, epochs=1)

    assert get_weights(train(monitor := MonitorCallback(eval_every=2, eval_batches=2))) == get_weights(train())
    assert 0 <= monitor.rows[-1]["valid_accuracy"] <= 1


def test_a_hidden_state_that_is_reset_in_place_is_restored():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.hidden = torch.nn.Embedding(30, 30), [torch.zeros(2, 1, 30)]

        def reset(self):
            self.hidden[0].zero_()

        def forward(self, x):
            logits = self.table(x) + self.hidden[0]
            self.hidden = [logits[:, -1:].detach().clone()]
            return logits

    def train(*cbs):
        torch.manual_seed(0)
        dls = DataLoaders(StreamLMDataLoader(CORPUS[:20], 2, 8), StreamLMDataLoader(CORPUS[20:], 2, 8))
        return get_weights(run_fit(Learner(dls, Recurrent(), CrossEntropyLossFlat()), *cbs))

    assert train(MonitorCallback(eval_every=1)) == train()


@pytest.mark.parametrize("model", ["gpt", "lstm"])
def test_the_sample_is_fixed_and_agrees_with_fastai(tmp_path, model):
    learn, monitor = make_learner(model, tmp_path), MonitorCallback(eval_every=3, eval_batches=1000)
    run_fit(learn, monitor, epochs=1)
    assert monitor.rows[-1]["valid_loss"] == pytest.approx(learn.final_record[1], rel=5e-3 if model == "lstm" else 1e-6)
    learn.dls.valid = learn.dls.valid.new(shuffle=True)
    run_fit(learn, monitor := MonitorCallback(eval_every=2, eval_batches=2), epochs=2, lr=1e-30)
    assert len({row["valid_loss"] for row in monitor.rows[1:]}) == 1


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"shuffle": True, "shuffle_window": 200}], ids=str)
def test_a_sample_is_evenly_spaced(options):
    loader = PackedDataLoader(CORPUS, 1, 16, **options)
    batches = [x.tolist() for x, _, _ in loader]
    for count in 1, 7, 1000:
        sample = sample_loader(loader, count)
        assert [x.tolist() for x, _, _ in sample] == [batches[step] for step in sample.sample_steps]
        assert len(sample) == min(count, len(batches)) and sample.sample_steps[-1] >= len(batches) // 2 - 1


def test_default_validation_stays_within_its_budget():
    for step_count, step_batches in np.random.default_rng(0).integers(1, [5000, 5], (500, 2)).tolist():
        every, batch_count = plan_validation(step_count, step_batches)
        count = math.ceil(step_count / every)
        assert count * batch_count <= max(0.05 * step_count * step_batches, 1)
        assert count == 10 or step_count < 200


def test_rows_hold_the_values_of_their_steps(tmp_path):
    class Reference(Callback):
        order, run_valid, needs_logits, batches, norms = 8, False, False, [], []

        def after_loss(self):
            self.batches.append((float(self.loss.detach()), int((self.yb[0] >= 0).sum())))

        def before_step(self):
            self.norms.append(float(torch.cat([weight.grad.flatten() for weight in self.parameters()]).norm()))

    learn = make_gpt_learner(tmp_path)
    run_fit(learn, MonitorCallback(tmp_path, log_every=3), GradientAccumulation(4), GradientClip(1e-3), Reference())
    assert (tmp_path / "metrics.csv").read_text().splitlines()[0] == (
        "step,tokens,train_loss,valid_loss,lr,grad_norm,tokens_per_second,valid_perplexity,valid_accuracy"
    )
    table, (losses, counts) = read_log(tmp_path), np.array(Reference.batches).T
    steps = table.index.to_numpy()
    assert steps[-1] == len(Reference.norms) and {1, 3, 6} <= set(steps) and table.valid_loss.iloc[-1] > 0
    starts = np.r_[0, 2 * steps[:-1]]
    means = np.add.reduceat(losses * counts, starts) / np.add.reduceat(counts, starts)
    np.testing.assert_allclose(table.train_loss, means, rtol=1e-6)
    np.testing.assert_allclose(table.grad_norm, np.array(Reference.norms)[steps - 1], rtol=1e-5)
    np.testing.assert_allclose(table.lr, np.array(learn.recorder.lrs)[2 * steps - 1])
    assert table.tokens.iloc[-1] == 2 * CORPUS[:80].n_tokens
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_tokens_include_prompts_and_exclude_padding(tmp_path):
    corpus = write_corpus([Text([1, 2, 0, 3, 4, 5], VOCAB, np.arange(6) > 3)] * 9, None)
    run_fit(make_gpt_learner(tmp_path, corpus), monitor := MonitorCallback(), epochs=1)
    assert monitor.rows[-1]["tokens"] == 54


def test_tensors_are_read_only_for_a_row(tmp_path, monkeypatch):
    def count_reads(*cbs):
        reads = []
        with monkeypatch.context() as patch:
            for name in "item", "tolist", "cpu", "__float__", "__int__", "__bool__":
                method = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda self, method=method: reads.append(0) or method(self))
            counts = []
            run_fit(make_gpt_learner(tmp_path), Callback(before_batch=lambda _: counts.append(len(reads))), *cbs)
        return np.diff(counts)[2:8].tolist()

    assert count_reads(MonitorCallback()) == count_reads()
    assert count_reads(MonitorCallback(log_every=1)) != count_reads()


def test_the_plot_exists_during_the_fit_and_a_cancelled_fit_logs_its_last_step(tmp_path):
    def cancel(learn):
        assert (tmp_path / "loss.png").exists() and list(read_log(tmp_path).index) == [1, 10]
        raise CancelFitException()

    run_fit(make_gpt_learner(tmp_path), MonitorCallback(tmp_path), Fault("before_batch", 13, cancel))
    assert list(read_log(tmp_path).index) == [1, 10, 13]


def test_the_best_checkpoint_survives_a_resume(tmp_path):
    """The validation set counts backwards, so its loss rises."""

    def train(*cbs):
        learn = make_gpt_learner(tmp_path, valid=write_corpus([range(29, 0, -1)] * 3, None, VOCAB))
        return run_fit(
            learn, MonitorCallback(tmp_path, eval_every=2, eval_batches=9), CheckpointCallback(5), *cbs, lr=0.1
        )

    with pytest.raises(InterruptedError):
        train(Fault("after_batch", 33, interrupt))
    learn, losses = train(), read_log(tmp_path).valid_loss
    best = torch.load(tmp_path / "best.checkpoint", weights_only=False)
    assert best["n_steps"] == losses.idxmin() < 30 and "optimizer" not in best
    load_weights(learn, tmp_path / "best.checkpoint")
    assert validate_sample(learn, learn.dls.valid)["loss"] == pytest.approx(losses.min())
    with pytest.raises(CorpusError, match="from another model"):
        load_weights(causal_lm_learner(learn.dls, SmallGPT(30, 16, width=8, n_layers=2)), tmp_path / "best.checkpoint")


@pytest.mark.parametrize("crash_index", [2, 21, 27])
def test_the_log_continues_from_any_step(tmp_path, crash_index):
    def train(directory, *cbs):
        monitor = MonitorCallback(directory / "log", eval_every=7, log_every=3)
        run_fit(make_gpt_learner(directory), monitor, CheckpointCallback(4), *cbs)
        return read_log(directory / "log")

    with pytest.raises(InterruptedError):
        train(tmp_path / "a", Fault("after_batch", crash_index, interrupt))
    pd.testing.assert_frame_equal(train(tmp_path / "a"), expected := train(tmp_path / "b"), check_exact=True)
    if crash_index == 2:  # a finished fit only loads its result
        pd.testing.assert_frame_equal(train(tmp_path / "a"), expected, check_exact=True)


def test_a_checkpoint_without_a_log_resumes_with_one(tmp_path):
    with pytest.raises(InterruptedError):
        run_fit(make_gpt_learner(tmp_path), CheckpointCallback(4), Fault("after_batch", 14, interrupt))
    run_fit(make_gpt_learner(tmp_path), CheckpointCallback(4), MonitorCallback(tmp_path, eval_every=0))
    table = read_log(tmp_path)
    assert table.index[0] == 20 and 0.8 * 20 * 32 < table.tokens.iloc[0] <= 20 * 32


def test_another_runs_log_is_replaced_only_on_request(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InterruptedError):
        monitor = MonitorCallback(tmp_path, eval_every=2, files={"run.toml": "lr = 0.02"})
        run_fit(make_gpt_learner(tmp_path), monitor, Fault("after_batch", 5, interrupt))
    files = read_files(tmp_path)
    with pytest.raises(CorpusError, match="log of another run"):
        run_fit(make_gpt_learner(tmp_path), MonitorCallback(tmp_path), lr=0.01)
    assert read_files(tmp_path) == files and {"run.toml", "best.checkpoint"} < set(files)
    run_fit(make_gpt_learner(tmp_path), MonitorCallback(tmp_path, eval_every=0, overwrite=True), lr=0.01)
    assert read_log(tmp_path).valid_loss.isna().all()
    assert {"notes.txt", "run.toml", "best.checkpoint"} & set(os.listdir(tmp_path)) == {"notes.txt"}
    with pytest.raises(CorpusError, match="log of another run"):  # the same program, after it has finished
        run_fit(make_gpt_learner(tmp_path), MonitorCallback(tmp_path, eval_every=0), lr=0.01)


@pytest.mark.parametrize(
    "name", ["metrics.csv", "loss.png", "best.checkpoint", "run.toml", "a.tfevents.1", ".run.json"]
)
def test_a_users_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CorpusError, match=name):
        run_fit(make_gpt_learner(tmp_path), MonitorCallback(tmp_path, overwrite=True, files={"run.toml": ""}))
    assert read_files(tmp_path) == {name: b"mine"}


def test_invalid_arguments_are_refused(tmp_path):
    def make_learner_without_validation():
        dls = CompactTextDataLoaders.from_corpus(CORPUS, 0, bs=8, seq_len=16, packed=True)
        return causal_lm_learner(dls, SmallGPT(len(VOCAB), 16, width=8, n_layers=1))

    for options in {"eval_every": -1}, {"log_every": 0}, {"eval_batches": 0.5}, {"eval_every": 0, "eval_batches": 2}:
        with pytest.raises(ValueError, match="|".join(options)):
            MonitorCallback(**options)
    with pytest.raises(CorpusError, match="validation set is empty"):
        run_fit(make_learner_without_validation(), MonitorCallback(eval_every=5))
    run_fit(make_learner_without_validation(), MonitorCallback(tmp_path), epochs=1)
    assert read_log(tmp_path).valid_loss.isna().all()


def test_a_learners_own_callback_logs_only_fits(tmp_path):
    learn = make_gpt_learner(tmp_path, cbs=MonitorCallback(tmp_path / "log"))
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    learn.validate()
    assert not (tmp_path / "log").exists()
    learn.fit(1)
    files = read_files(tmp_path / "log")
    learn.get_preds()
    assert read_files(tmp_path / "log") == files and len(learn.monitor.rows) == len(read_log(tmp_path / "log"))


def corrupt_loss(learn):
    learn.loss = learn.loss * math.nan


def corrupt_weight(learn):
    learn.model.norm.bias.data[0] = math.inf


def corrupt_optimizer(learn):
    learn.opt.state[learn.model.norm.bias]["sqr_avg"][0] = math.inf


@pytest.mark.parametrize("is_monitored", [False, True])
@pytest.mark.parametrize("corrupt", [corrupt_loss, corrupt_weight, corrupt_optimizer])
def test_a_diverged_fit_keeps_its_last_good_checkpoint(tmp_path, corrupt, is_monitored):
    cbs = [CheckpointCallback(4), Fault("after_step", 7, corrupt), *[MonitorCallback()] * is_monitored]
    with pytest.raises(CorpusError, match=r"(loss is nan|not finite) at step 8"):
        run_fit(make_gpt_learner(tmp_path), *cbs)
    [path] = (tmp_path / "models").iterdir()
    assert torch.load(path, weights_only=False)["n_steps"] == 4
    resumed = run_fit(make_gpt_learner(tmp_path), CheckpointCallback(4))
    assert get_weights(resumed) == get_weights(run_fit(make_gpt_learner(tmp_path)))


def test_a_step_that_the_scaler_skips_is_no_failure(tmp_path):
    def overflow(learn):
        learn.model.norm.bias.grad[0] = math.inf

    cbs = MonitorCallback(tmp_path, log_every=1), CheckpointCallback(1), Fault("after_backward", 9, overflow)
    run_fit(make_gpt_learner(tmp_path, precision="fp16"), *cbs, epochs=1)
    norms = read_log(tmp_path).grad_norm
    assert math.isnan(norms[10]) and 0 < norms[11] < 100


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("device_name", ["NVIDIA L4", "an unknown GPU"])
def test_progress_shows_the_validation_loss_and_the_share_of_a_known_peak(
    tmp_path, monkeypatch, capsys, is_terminal, device_name
):
    def get_peak_on_gpu(model):
        return get_peak_tokens_per_second(model, torch.device("cuda"))

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: device_name)
    monkeypatch.setattr("fastai_compactlm.integrations.fastai.monitor.get_peak_tokens_per_second", get_peak_on_gpu)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    redraw = Callback(after_train=lambda self: self.step_progress.bar.refresh())
    fit_steps(make_gpt_learner(tmp_path), 9, 1, 1.0, "fp32", cbs=[MonitorCallback(eval_every=4), redraw])
    out, err = capsys.readouterr()
    assert (err if is_terminal else out).count("valid loss") >= (1 if is_terminal else 3)
    assert ("\r" in out + err) == is_terminal and ("% of peak" in out + err) == (device_name == "NVIDIA L4")


def test_the_commands_fit_reports_divergence_without_fastais_prefix(tmp_path):
    with pytest.raises(CorpusError, match="^The loss is nan at step 5"):
        fit_steps(make_gpt_learner(tmp_path), 5, 1, 1.0, "fp32", cbs=[Fault("after_step", 2, corrupt_loss)])


def test_fastais_bar_shows_the_validation_loss(tmp_path):
    comments = []
    update = Callback(after_batch=lambda self: comments.append(self.progress.pbar.comment))
    update.order, update.run_valid = 59, False  # just before the bar is drawn
    make_gpt_learner(tmp_path).fit(1, cbs=[MonitorCallback(eval_every=4), update])
    assert ["valid loss" in comment for comment in comments[2:5]] == [False, True, True]


@pytest.mark.parametrize("rank", [None, 4])
def test_the_flops_of_a_token_equal_torchs_count(rank):
    """torch counts no gradient for the first block's input under LoRA, since the embedding is frozen."""
    model = tiny_lm("llama", num_hidden_layers=8)
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")) if rank else model
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 1, dtype=torch.int64)).logits.sum().backward()
    expected = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert count_flops_per_token(model) == pytest.approx(expected, rel=0.05 if rank else 0)


def fit_on_ranks(directory, *cbs):
    """The model has no dropout, so that the log doesn't depend on the world size."""
    learn = make_learner("plain-gpt", directory)
    with learn.distrib_ctx(sync_bn=False, cpu=True):
        return run_fit(learn, MonitorCallback(directory, eval_every=3, log_every=2), CheckpointCallback(4), *cbs)


def test_two_ranks_stop_together_and_their_log_continues_after_sigkill(tmp_path):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "--module", "integrations.fastai.test_monitor"]
    result = subprocess.run([*command, tmp_path], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert signal.SIGKILL.name in result.stderr, result.stderr[-3000:]
    for rank in range(2):
        loss_error, weight_error, log_error = (tmp_path / f"{rank}.txt").read_text().split("\0")
        assert "loss is nan at step 2" in loss_error and "not finite" in weight_error and "another run" in log_error
    assert list(read_log(tmp_path / "killed").index) == [1, 2, 3, 4, 6]
    fit_on_ranks(tmp_path / "killed"), fit_on_ranks(tmp_path / "whole")
    pd.testing.assert_frame_equal(read_log(tmp_path / "killed"), read_log(tmp_path / "whole"), rtol=1e-4)


if __name__ == "__main__":
    root, rank, errors = Path(sys.argv[1]), int(os.environ["RANK"]), []
    for name, cbs in [
        ("loss", [Fault("after_loss", 4 if rank else -1, corrupt_loss)]),
        ("weight", [Fault("after_step", 11 if rank else -1, lambda learn: [*learn.parameters()][-1].data.div_(0))]),
        ("loss", [GradientClip()]),
    ]:
        with pytest.raises(CorpusError) as caught:
            fit_on_ranks(root / name, *cbs)
        errors.append(str(caught.value))
    (root / f"{rank}.txt").write_text("\0".join(errors))
    fit_on_ranks(root / "killed", Kill(20))
