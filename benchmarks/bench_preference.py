"""DPO beside TRL's `DPOTrainer`, and split conversations beside its `SFTTrainer` on the same documents.

Each side trains SmolLM2-135M-Instruct in float32 with the same LoRA, in a process of its own, from an empty cache.
TRL has its fastest setting on a CPU: the reference's log-probabilities computed once, and one pair or document in a
batch, with gradient accumulation. `JOBS=preferences` or `JOBS=reasoning` runs one job."""

import importlib.util
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bench_training
from benchmarks.common import Result, run_in_new_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = range(8, 16)  # of 200. Sharing the prompts saves 27% of their tokens, and 30% of the whole file's
CONVERSATION_COUNT, MAX_CONVERSATION_TOKENS = 4, 2500  # the first of 35 that are split, and are at most this long
SEQ_LEN = 4096  # the distinct tokens of one step, if the longest group has no more
JOB = bench_training.Job(bench_training.SMOL, "gsm8k", 30, 1, 2048, lora=True)  # it measures our lead without groups
TRL_OPTIONS = dict(save_strategy="no", logging_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True, bf16=False)
TRL_OPTIONS |= dict(activation_checkpointing=False, max_grad_norm=0, optim="adamw_torch_fused", max_length=None)

Figures = list[tuple[float, float]]  # at the end of each epoch: the seconds so far, and the peak memory in GB


def make_model() -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))


def start_recording(figures: Figures) -> Callable[..., None]:
    """Start the clock, and return a function that adds a row to `figures`."""
    start = time.perf_counter()
    return lambda *args, **kwargs: figures.append(
        (time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
    )


def count_group_tokens(corpus: Any) -> np.ndarray:
    """The distinct tokens of each group."""
    return np.add.reduceat(corpus.count_positions(True) - corpus.prefix_lengths, corpus.group_offsets[:-1])


def make_loader(corpus: Any) -> Any:
    from fastai_compactlm.all import PackedDataLoader

    return PackedDataLoader(corpus, 1, max(SEQ_LEN, int(count_group_tokens(corpus).max())), shuffle=True, seed=0)


def train_ours(corpus: Any, epoch_count: int, scratch: Path) -> Figures:
    from fastai.callback.core import Callback
    from fastai.data.core import DataLoaders

    from fastai_compactlm.all import causal_lm_learner, preference_learner

    os.environ["COMPACTLM_CACHE_DIR"] = str(scratch / "cache")
    loader, model, figures = make_loader(corpus), make_model(), []
    record_epoch = start_recording(figures)
    create_learner = preference_learner if corpus.has_pairs else causal_lm_learner
    learn = create_learner(DataLoaders(loader, loader.new(corpus[:0])), model)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epoch_count, 1e-5, cbs=Callback(after_epoch=record_epoch))
    return figures


def train_trl(corpus: Any, epoch_count: int, scratch: Path) -> Figures:
    import trl
    from datasets import disable_progress_bars
    from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

    from fastai_compactlm.all import to_dataset

    disable_progress_bars()
    os.environ["TQDM_DISABLE"] = "1"
    dataset, model, tok, figures = to_dataset(corpus), make_model(), AutoTokenizer.from_pretrained(MODEL), []
    options = TRL_OPTIONS | dict(num_train_epochs=epoch_count, per_device_train_batch_size=1, learning_rate=1e-5)
    options["gradient_accumulation_steps"] = -(-len(dataset) // len(make_loader(corpus)))
    if corpus.has_pairs:
        trainer_class, config = trl.DPOTrainer, trl.DPOConfig(scratch, precompute_ref_log_probs=True, **options)
    else:
        trainer_class, config = trl.SFTTrainer, trl.SFTConfig(scratch, **options)
    recorder = TrainerCallback()
    recorder.on_epoch_end = start_recording(figures)
    trainer = trainer_class(model, args=config, train_dataset=dataset, processing_class=tok, callbacks=[recorder])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return figures


def measure_sides(corpus: Any, epoch_count: int, scratch: Path) -> list[Figures]:
    return [run_in_new_process(train, corpus, epoch_count, scratch) for train in (train_ours, train_trl)]


def get_token_ratio(corpus: Any) -> float:
    """The tokens of the documents, over those that remain when each group's shared prefixes count once."""
    return corpus.n_tokens / (corpus.n_tokens - int(corpus.prefix_lengths.sum()))


def run_preferences(data: Path, scratch: Path) -> Iterator[Result]:
    from fastai_compactlm.all import build_corpus

    columns = dict(prompt_col="conversations", chosen_col="chosen", rejected_col="rejected")
    corpus = build_corpus(data / "preferences.jsonl.gz", scratch / "pairs", tok=MODEL, **columns).select_groups(
        np.array(PAIRS)
    )
    ours, peer = measure_sides(corpus, 3, scratch)
    yield Result(f"preferences: {len(PAIRS)} pairs", "tokens", corpus.n_tokens)
    yield Result("preferences: tokens over distinct tokens", "x", get_token_ratio(corpus))
    yield Result("preferences: one epoch, with the reference", "s", ours[0][0], "TRL", peer[0][0], 2, True)
    yield Result("preferences: peak memory", "GB", ours[0][1], "TRL", peer[0][1], round(1 / 0.7, 2), True)
    yield Result("preferences: three epochs", "s", ours[2][0], "TRL", peer[2][0], 2.5, True)


def run_reasoning(data: Path, scratch: Path) -> Iterator[Result]:
    from fastai_compactlm.all import build_corpus

    template = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"
    options = dict(tok=MODEL, chat_col="messages", chat_template=template)
    corpus = build_corpus(data / "reasoning.jsonl.gz", scratch / "turns", **options)
    corpus = corpus.select_groups(
        np.flatnonzero((corpus.group_sizes > 1) & (count_group_tokens(corpus) <= MAX_CONVERSATION_TOKENS))[
            :CONVERSATION_COUNT
        ]
    )
    sides = bench_training.prepare_learner, bench_training.get_peers(JOB)["TRL, small padded batches"]
    docs = bench_training.load_examples(JOB, data)
    our_seconds, peer_seconds = (bench_training.measure_side(side, JOB, docs, scratch)[0] for side in sides)
    [ours], [peer] = measure_sides(corpus, 1, scratch)
    target = round(0.8 * get_token_ratio(corpus) * peer_seconds / our_seconds, 2)
    yield Result(f"reasoning: {CONVERSATION_COUNT} conversations", "tokens", corpus.n_tokens)
    yield Result("reasoning: tokens over distinct tokens", "x", get_token_ratio(corpus))
    yield Result("reasoning: our lead on GSM8K, without groups", "x", peer_seconds / our_seconds)
    yield Result("reasoning: one epoch", "s", ours[0], "TRL, documents apart", peer[0], target, True)
    yield Result("reasoning: peak memory", "GB", ours[1], "TRL, documents apart", peer[1], 0, True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    for name in os.environ.get("JOBS", "preferences,reasoning").split(","):
        yield from {"preferences": run_preferences, "reasoning": run_reasoning}[name](data, scratch)
