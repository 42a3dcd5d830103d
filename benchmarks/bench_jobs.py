"""Whole jobs, from a file to a trained epoch: ULMFiT beside stock fastai, and chat fine-tuning beside TRL.

Each side is a user's program in a new process, and its time includes the imports. Memory is the peak of the process and
its workers together. `JOBS=ulmfit` or `JOBS=chat` runs one."""

import gzip
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

from benchmarks.common import Result

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_REVIEWS, N_CHATS, ROW = 2000, 32, 2048


def train_ulmfit(file: Path, *, compact: bool) -> None:
    """The model is small, so that an epoch takes a minute on a CPU."""
    from fastai.text.all import AWD_LSTM, TextDataLoaders, awd_lstm_lm_config, language_model_learner, set_seed

    if compact:
        from fastai_compactlm.all import CompactTextDataLoaders as TextDataLoaders
    set_seed(0)
    dls = TextDataLoaders.from_csv(file.parent, file.name, text_col="text", is_lm=True, seed=0, max_vocab=8000)
    config = awd_lstm_lm_config | {"emb_sz": 64, "n_hid": 128, "n_layers": 2}
    learn = language_model_learner(dls, AWD_LSTM, config=config, pretrained=False)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1, 1e-2)


def _make_lora_model():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype="float32")
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))


def train_chat(file: Path) -> None:
    from fastai_compactlm.all import CompactTextDataLoaders, build_corpus, causal_lm_learner

    corpus = build_corpus(file, file.with_name("corpus"), tok=CHAT_MODEL, chat_col="messages", progress=False)
    dls = CompactTextDataLoaders.from_corpus(corpus, valid_pct=0, bs=1, seq_len=ROW)
    learn = causal_lm_learner(dls, _make_lora_model())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 2e-4)


def train_chat_in_trl(file: Path, **batching: object) -> None:
    """TRL has no marked template for this model, so each answer is a completion, which gives it the same targets."""
    from datasets import disable_progress_bars, load_dataset
    from transformers import PrinterCallback
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    rows = load_dataset("json", data_files=str(file), split="train", cache_dir=str(file.with_name(f"{os.getpid()}")))
    rows = rows.map(lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]})
    quiet = dict(save_strategy="no", logging_strategy="no", report_to=[], disable_tqdm=True)
    fastest = dict(use_cpu=True, bf16=False, activation_checkpointing=False, max_grad_norm=0, optim="adamw_torch_fused")
    config = SFTConfig(file.with_name("trl"), num_train_epochs=1, max_length=ROW, **batching, **quiet, **fastest)
    trainer = SFTTrainer(_make_lora_model(), config, train_dataset=rows.remove_columns("messages"))
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def _run_as_program(job: Callable[[Path], None], file: Path) -> None:
    multiprocessing.set_start_method(None, force=True)
    job(file)


def measure_process(job: Callable[[Path], None], file: Path) -> tuple[float, float]:
    """The job's seconds, and its peak private memory in GB."""
    from benchmarks.bench_scale import get_private_mb

    process = multiprocessing.get_context("spawn").Process(target=_run_as_program, args=(job, file))
    start, peak = time.perf_counter(), 0.0
    process.start()
    root = psutil.Process(process.pid)
    while process.is_alive():
        peak = max(peak, get_private_mb(root))
        process.join(0.5)
    if process.exitcode:
        raise RuntimeError(f"{job} failed")
    return time.perf_counter() - start, peak / 1e3


def compare_jobs(what: str, file: Path, ours: Callable, peers: dict[str, Callable], target: float) -> Iterator[Result]:
    our_time, our_peak = measure_process(ours, file)
    for name, peer in peers.items():
        peer_time, peer_peak = measure_process(peer, file)
        yield Result(f"{what}: time", "s", our_time, name, peer_time, target, lower_is_better=True)
        yield Result(f"{what}: peak memory", "GB", our_peak, name, peer_peak, lower_is_better=True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    from benchmarks.common import read_frame

    jobs = os.environ.get("JOBS", "ulmfit,chat").split(",")
    if "ulmfit" in jobs:
        read_frame(data, "imdb").sample(N_REVIEWS, random_state=0).to_csv(file := scratch / "reviews.csv", index=False)
        stock = {"stock fastai": partial(train_ulmfit, compact=False)}
        yield from compare_jobs("ULMFiT", file, partial(train_ulmfit, compact=True), stock, 1)
    if "chat" in jobs:
        with gzip.open(data / "gsm8k.jsonl.gz", "rt", encoding="utf-8") as lines:
            problems = list(map(json.loads, islice(lines, 100, 100 + N_CHATS)))
        with open(file := scratch / "chats.jsonl", "w", encoding="utf-8") as lines:
            for problem in problems:
                turns = zip(("user", "assistant"), (problem["question"], problem["answer"]), strict=True)
                print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=lines)
        padded = dict(per_device_train_batch_size=2, gradient_accumulation_steps=5)
        peer = partial(train_chat_in_trl, train_sampling_strategy="group_by_length", **padded)
        yield from compare_jobs("chat fine-tuning", file, train_chat, {"TRL, small padded batches": peer}, 2)
