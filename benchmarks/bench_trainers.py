"""`causal_lm_trainer` beside the learner, how long a resumed run waits for its first step, and `to_dataset`.

The epochs are those of the training benchmark, each in a process of its own; `RUNS` says how many the best is taken
from. The trainer has `TrainingArguments`' defaults, so unlike the learner it also clips its gradients."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench_training import JOBS, Job, load_examples, make_model, measure_epoch, prepare_learner, to_corpus
from benchmarks.common import Result, measure_seconds, run_in_new_process


def make_quiet_trainer(model: Any, corpus: Any, directory: Path, seq_len: int, **options: Any) -> Any:
    from transformers import PrinterCallback, TrainingArguments

    from fastai_compactlm.all import causal_lm_trainer

    args = TrainingArguments(str(directory), use_cpu=True, report_to=[], disable_tqdm=True, **options)
    trainer = causal_lm_trainer(model, corpus, args, seq_len=seq_len)
    trainer.remove_callback(PrinterCallback)
    return trainer


def prepare_trainer(job: Job, docs: list, scratch: Path) -> Callable[[], object]:
    options = dict(per_device_train_batch_size=job.bs, num_train_epochs=1, seed=0, save_strategy="no")
    return make_quiet_trainer(make_model(job), to_corpus(docs), scratch, job.seq_len, **options).train


def measure_epochs(data: Path, scratch: Path) -> Iterator[Result]:
    for name in os.environ.get("JOBS", "gsm8k,system").split(","):
        job, n_runs = JOBS[name], int(os.environ.get("RUNS", 1))
        docs, sides = load_examples(job, data), (prepare_learner, prepare_trainer)
        runs = [[run_in_new_process(measure_epoch, side, job, docs, scratch) for side in sides] for _ in range(n_runs)]
        (learner_time, learner_peak), (time, peak) = np.min(runs, axis=0).tolist()
        yield Result(f"{name}: epoch", "s", time, "the learner", learner_time, 0.9, lower_is_better=True)
        yield Result(f"{name}: peak memory", "GB", peak, "the learner", learner_peak, 0, lower_is_better=True)


def write_many_documents(scratch: Path, n_docs: int = 500_000) -> Any:
    from fastai_compactlm.all import Vocab
    from fastai_compactlm.store.shard import Block
    from fastai_compactlm.store.write import write_blocks

    rng = np.random.default_rng(0)
    lens = rng.integers(20, 200, n_docs)
    block = Block(rng.integers(1, 1000, lens.sum(), np.uint16), lens)
    return write_blocks([block], scratch / "corpus", Vocab(map(str, range(1000)), eos="0"))


def measure_resume(corpus: Any, scratch: Path) -> Iterator[Result]:
    """From `train` to the end of one step. A checkpoint is dated forward, which spares the steps before it."""
    from fastai_compactlm.all import SmallGPT

    def trainer(**options: Any) -> Any:
        model = SmallGPT(1000, 128, width=32)
        return make_quiet_trainer(model, corpus, scratch / "run", 128, per_device_train_batch_size=2, **options)

    def resume_at(step: int) -> float:
        state.write_text(json.dumps(json.loads(state.read_text()) | {"global_step": step}))
        resumed = trainer(max_steps=step + 1, save_strategy="no")
        return measure_seconds(lambda: resumed.train(str(state.parent))) * 1000

    trainer(max_steps=10).train()
    state = scratch / "run/checkpoint-10/trainer_state.json"
    early, late = np.min([[resume_at(10), resume_at(100_000)] for _ in range(5)], axis=0).tolist()
    yield Result("resuming at step 100,000", "ms", late, "at step 10", early, 0.9, lower_is_better=True)


def measure_display(corpus: Any, scratch: Path) -> Iterator[Result]:
    from datasets import Dataset, disable_progress_bars

    from fastai_compactlm.all import to_dataset

    def rows() -> Iterator[dict]:
        return ({"input_ids": np.append(text.ids, 0).astype(np.int32)} for text in corpus)

    disable_progress_bars()
    first, again = (measure_seconds(lambda: to_dataset(corpus, cache_dir=scratch / "ours")) for _ in range(2))
    theirs = measure_seconds(lambda: Dataset.from_generator(rows, cache_dir=str(scratch / "theirs")))
    name = f"`to_dataset`, {corpus.n_tokens / 1e6:.0f} M tokens"
    yield Result(name, "s", first, "`Dataset.from_generator`", theirs, 2, lower_is_better=True)
    yield Result(f"{name}, again", "s", again)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    yield from measure_epochs(data, scratch)
    corpus = write_many_documents(scratch)
    yield from measure_resume(corpus, scratch)
    yield from measure_display(corpus, scratch)
