"""Each kind of Lightning checkpoint resumes to the batches and the weights of an uninterrupted fit."""

from importlib import import_module

import lightning
import numpy as np
import pytest
import torch

from fastai_compactlm.all import (
    CorpusError,
    PackedDataLoader,
    StreamLMDataLoader,
    TokenBudgetDataLoader,
    Vocab,
    write_corpus,
)

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
N_EPOCHS = 3


def make_corpus(seed=0):
    rng = np.random.default_rng(seed)
    return write_corpus([rng.integers(1, 50, 7) for _ in range(20)], None, Vocab(map(str, range(50)), eos="0"))


def make_loader(kind=PackedDataLoader, bs=2, corpus=None, **options):
    """Return a loader of five batches for one rank. It has no seed, so only a state can restore its order."""
    size = {"max_tokens": 14 * bs} if kind is TokenBudgetDataLoader else {"bs": bs, "seq_len": 16}
    return kind(make_corpus() if corpus is None else corpus, **{"shuffle": True} | size | options)


def make_module(library=lightning, fails_at=None):
    class RecordingModule(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            if len(self.seen) == fails_at:
                raise InterruptedError
            self.seen.append(batch[0].tolist())
            return (self.weight - batch[0].as_subclass(torch.Tensor).float().mean()) ** 2

        def validation_step(self, batch):
            return None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    return RecordingModule()


def run_fit(loader, torch_seed, *, library=lightning, fails_at=None, ckpt_path=None, validates=False, **options):
    torch.manual_seed(torch_seed)
    model, options = make_module(library, fails_at), {"enable_checkpointing": "callbacks" in options} | options
    trainer = library.Trainer(**QUIET, **options)
    trainer.fit(model, loader(), make_loader(shuffle=False) if validates else None, ckpt_path=ckpt_path)
    return model, trainer


def make_checkpoint_callbacks(directory, library=lightning.pytorch, **when):
    return [library.callbacks.ModelCheckpoint(directory, save_top_k=-1, **when)]


def assert_resumes(file, uninterrupted, loader=make_loader, **options):
    resumed, _ = run_fit(loader, 1, ckpt_path=file, **options)
    completed_count = torch.load(file)["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"]
    assert resumed.seen == uninterrupted.seen[completed_count:], file
    assert resumed.weight == uninterrupted.weight


@pytest.mark.parametrize("limit", [{"max_epochs": N_EPOCHS}, {"max_steps": 13}])
@pytest.mark.parametrize(
    "when, options",
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"validates": True}),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 3}),
        ({}, {}),
        ({}, {"validates": True}),
        ({}, {"limit_train_batches": 3}),
        ({"save_on_train_epoch_end": False}, {"validates": True}),
        ({}, {"validates": True, "val_check_interval": 2}),
    ],
)
def test_every_checkpoint_continues_exactly(tmp_path, when, options, limit):
    uninterrupted, _ = run_fit(
        make_loader, 0, callbacks=make_checkpoint_callbacks(tmp_path, **when), **options, **limit
    )
    files = sorted(tmp_path.glob("*.ckpt"), key=lambda file: torch.load(file)["global_step"])
    assert len(files) >= 2
    for file in files[:6]:
        assert_resumes(file, uninterrupted, **options, **limit)


@pytest.mark.parametrize("limit", [{"max_epochs": N_EPOCHS}, {"max_steps": 13}])
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("n_steps", [3, 5, 7])
def test_a_stopped_fit_resumes_in_its_epoch(tmp_path, n_steps, validates, limit):
    _, stopped = run_fit(
        make_loader, 0, max_steps=n_steps, validates=validates, callbacks=make_checkpoint_callbacks(tmp_path)
    )
    stopped.save_checkpoint(tmp_path / "manual.ckpt")
    uninterrupted, _ = run_fit(make_loader, 0, **limit)
    for file in tmp_path.glob("*.ckpt"):
        assert_resumes(file, uninterrupted, validates=validates, **limit)


@pytest.mark.parametrize("fails_at", [0, 2, 4, 5])
def test_the_batch_that_failed_is_repeated(tmp_path, fails_at):
    callbacks = [lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(InterruptedError):
        run_fit(make_loader, 0, fails_at=fails_at, max_epochs=N_EPOCHS, callbacks=callbacks, default_root_dir=tmp_path)
    assert_resumes(tmp_path / "on_exception.ckpt", run_fit(make_loader, 0, max_epochs=N_EPOCHS)[0], max_epochs=N_EPOCHS)


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("kind", [StreamLMDataLoader, TokenBudgetDataLoader])
def test_the_other_loaders_under_both_names(tmp_path, kind, name):
    options = {"library": import_module(name), "max_epochs": 2}
    for when in ({}, {"every_n_train_steps": 3}):
        uninterrupted, _ = run_fit(
            lambda: make_loader(kind),
            0,
            callbacks=make_checkpoint_callbacks(tmp_path, options["library"], **when),
            **options,
        )
    for file in tmp_path.glob("*.ckpt"):
        assert_resumes(file, uninterrupted, lambda: make_loader(kind), **options)


def test_what_may_change_between_epochs(tmp_path):
    run_fit(make_loader, 0, max_epochs=1, callbacks=make_checkpoint_callbacks(tmp_path))
    [file], other = tmp_path.glob("*.ckpt"), lambda: make_loader(corpus=make_corpus(1))
    with pytest.raises(CorpusError, match="another corpus"):
        run_fit(other, 0, max_epochs=2, ckpt_path=file)
    assert len(run_fit(other, 0, max_epochs=2, ckpt_path=file, reload_dataloaders_every_n_epochs=1)[0].seen) == 5
    singles, _ = run_fit(lambda: make_loader(bs=1), 1, max_epochs=2, ckpt_path=file)
    assert sum(singles.seen, []) == sum(run_fit(make_loader, 0, max_epochs=2)[0].seen[5:], [])


def test_another_batch_size_is_rejected_within_an_epoch(tmp_path):
    run_fit(make_loader, 0, max_steps=2, callbacks=make_checkpoint_callbacks(tmp_path))
    with pytest.raises(CorpusError, match="global batch"):
        run_fit(lambda: make_loader(bs=1), 0, max_epochs=2, ckpt_path=next(tmp_path.glob("*.ckpt")))


def test_the_middle_of_another_loaders_epoch_is_rejected(tmp_path):
    run_fit(
        lambda: torch.utils.data.DataLoader(list(make_loader()), batch_size=None),
        0,
        max_steps=2,
        callbacks=make_checkpoint_callbacks(tmp_path),
    )
    with pytest.raises(CorpusError, match="another loader"):
        run_fit(make_loader, 0, max_epochs=2, ckpt_path=next(tmp_path.glob("*.ckpt")))
