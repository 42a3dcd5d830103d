"""accelerate's usual scripts resume exactly, with loaders that have no seed."""

import copy
import os
import subprocess
import sys
from itertools import islice

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from integrations.test_lightning import make_corpus, make_loader

from fastai_compactlm.all import CorpusError, PackedDataLoader, StreamLMDataLoader, TokenBudgetDataLoader

N_EPOCHS = 3


@pytest.fixture(autouse=True)
def reset_process_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def run_script(directory, loader=make_loader, resume=None, skips=False, sets_epoch=False):
    """Save after every step and every epoch, under the name of the epoch and the number of its batches."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(resume is None)
    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader())
    if resume:
        accelerator.load_state(directory / resume[0])
    first, completed_count = resume[1:] if resume else (0, 0)
    for epoch in range(first, N_EPOCHS):
        batches = skip_first_batches(loader, completed_count) if skips and epoch == first else loader
        if sets_epoch:
            batches.set_epoch(epoch)
        for number, batch in enumerate(batches, 1):
            with accelerator.accumulate(model):
                seen.append(batch[0].tolist())
                accelerator.backward(model(torch.tensor(seen[-1]).float().mean()[None]).square().sum())
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(directory / f"{epoch}-{number}")
        if not resume:
            accelerator.save_state(directory / f"{epoch + 1}-0")
    accelerator.wait_for_everyone()
    return seen, accelerator.unwrap_model(model).weight.item()


def assert_all_resume(directory, loader=make_loader):
    seen, weight = run_script(directory, loader)
    n = len(seen) // N_EPOCHS
    last, plain, skips, sets_epoch = f"0-{n}", {}, {"skips": True}, {"sets_epoch": True}
    cases = [(resume, options) for resume in [("1-2", 1, 2), ("1-0", 1, 0), (last, 1, 0)] for options in (plain, skips)]
    cases += [(("1-2", 1, 2), skips | sets_epoch), ((last, 0, n), skips), ((last, 0, n), sets_epoch)]
    for resume, options in cases:
        assert run_script(directory, loader, resume, **options) == (seen[resume[1] * n + resume[2] :], weight), (
            resume,
            options,
        )
    return seen


@pytest.mark.parametrize("kind", [PackedDataLoader, StreamLMDataLoader, TokenBudgetDataLoader])
def test_load_state_continues_with_or_without_a_skip(tmp_path, kind):
    assert_all_resume(tmp_path, lambda: make_loader(kind))


def test_a_loader_that_was_never_prepared_skips_without_making_batches():
    created = []
    loader, reference = make_loader(seed=0, after_batch=lambda part: created.append(1) or part), make_loader(seed=0)
    skipped = Accelerator(cpu=True).skip_first_batches(loader, 3)
    expected = [x.tolist() for x, *_ in [*reference, *reference]]
    created.clear()
    assert (len(skipped), [x.tolist() for x, *_ in skipped], len(created)) == (2, expected[3:5], 2 * 3)
    assert [x.tolist() for x, *_ in loader] == expected[5:]
    assert list(skip_first_batches(loader, 9)) == [] and len(copy.copy(skipped)) == 2


def test_a_skip_continues_an_abandoned_iteration():
    loader, expected = make_loader(seed=0), [x.tolist() for x, *_ in make_loader(seed=0)]
    assert [x.tolist() for x, *_ in [*islice(loader, 2), *skip_first_batches(loader, 2)]] == expected


def test_a_checkpoint_that_cannot_continue_is_rejected(tmp_path):
    run_script(tmp_path)
    with pytest.raises(CorpusError, match="2 batches into epoch 1"):
        run_script(tmp_path, resume=("1-2", 1, 1), skips=True)
    with pytest.raises(CorpusError, match="another corpus"):
        run_script(tmp_path, lambda: make_loader(corpus=make_corpus(1)), ("1-2", 1, 2))
    Accelerator(cpu=True).save_state(tmp_path / "no loader")
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(make_loader())
    with pytest.raises(RuntimeError, match="registered objects"):
        accelerator.load_state(tmp_path / "no loader")


def test_other_loaders_are_left_to_accelerate():
    loader = Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))
    assert [int(batch) for batch in islice(skip_first_batches(dataloader=loader, num_batches=1), 2)] == [1, 2]


def test_patching_rebinds_an_imported_name_and_loads_no_fastai():
    imports = "from accelerate import skip_first_batches; import sys, fastai_compactlm"
    code = f"{imports}; print(skip_first_batches.__wrapped__, *sys.modules)"
    assert "fastai" not in subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ).split()
