"""The host's share of a training step, on the code path that a GPU takes, measured on one CPU core.

The model is a 30-layer Llama with almost no arithmetic, in bfloat16 autocast. Only aten's two FlashAttention kernels
are replaced: by exact ones while the step verifies itself, and then by ones that compute nothing."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import Result, measure_seconds, run_in_new_process

SIZES = dict(vocab_size=64, hidden_size=16, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_model(lora: int | None) -> torch.nn.Module:
    from transformers import LlamaConfig

    from fastai_compactlm.train.precision import prepare_model

    config = LlamaConfig(**SIZES, num_hidden_layers=30)
    return prepare_model(config, torch.bfloat16, torch.device("cpu"), lora).train()


def make_real_batches(data: Path) -> list[list[np.ndarray]]:
    """Return 200 batches of GSM8K as conversations, with their ids folded into a vocab of 64."""
    import pandas as pd

    from fastai_compactlm.all import PackedDataLoader, build_corpus

    problems = pd.read_json(data / "gsm8k.jsonl.gz", lines=True)[:2000].itertuples()
    chats = [[{"role": "user", "content": p.question}, {"role": "assistant", "content": p.answer}] for p in problems]
    corpus = build_corpus([{"messages": chat} for chat in chats], tok=TOKENIZER, chat_col="messages", progress=False)
    batches = [
        [tensor.numpy() for tensor in batch] for batch in PackedDataLoader(corpus, 1, 1024, shuffle=True, seed=0)
    ]
    return [[x % 64, pos, np.where(y < 0, y, y % 64)] for x, pos, y in batches[-200:]]


def measure_host(lora: int | None, data: Path) -> dict[str, float]:
    from fastai_compactlm.train.step import StepOptions, TrainingStep
    from tests.flash_kernels import use_flash_kernels

    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its setup for each bfloat16 product would hide both sides' own costs
    model, batches = make_model(lora), make_real_batches(data)
    step = TrainingStep(model, StepOptions(compile=True, micro_batch_tokens=16384))
    step.dtype = torch.bfloat16
    ids = np.r_[1:9, 20:24, 1:9, 30:34][None]
    small_batch = ids, np.r_[0:12, 0:12][None], ids + 1

    def run_ours(batch: list[np.ndarray]) -> None:
        model.zero_grad()
        loss = step.compute_loss(*batch).loss
        with step.backward_context():
            loss.backward()

    def run_plain(x: torch.Tensor = torch.from_numpy(ids[:, :16])) -> None:  # noqa: B008
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = model(input_ids=x, labels=x, use_cache=False).loss
        loss.backward()

    with use_flash_kernels() as calls:
        compile_seconds = measure_seconds(partial(run_ours, batches[0]))
        calls.skips_arithmetic = True
        with torch.compiler.set_stance("fail_on_recompile"):  # a recompilation makes the step fall back to eager
            for batch in batches:
                calls.clear()
                run_ours(batch)
        figures = {"calls": len(calls), "recompilations": float(not step.compiled_blocks), "compile": compile_seconds}
        clock = time.perf_counter
        times: dict[str, list[float]] = {"ours": [], "plain": [], "zero_grad": []}
        for _ in range(30):
            for name, run in {
                "ours": partial(run_ours, small_batch),
                "plain": run_plain,
                "zero_grad": model.zero_grad,
            }.items():
                start = clock()
                run()
                times[name].append(clock() - start)
    overhead = np.median(times.pop("zero_grad"))
    return figures | {name: 1e3 * (np.median(values) - overhead) for name, values in times.items()}


def run(data: Path, scratch: Path) -> Iterator[Result]:
    for name, lora in {"full": None, "LoRA": 2}.items():
        figures = run_in_new_process(measure_host, lora, data)
        ours, plain = figures["ours"], figures["plain"]
        yield Result(f"{name}: forward and backward", "ms", ours, "eager transformers", plain, 2, lower_is_better=True)
        yield Result(f"{name}: attention calls", "", figures["calls"], "layers", 30, lower_is_better=True)
        yield Result(f"{name}: graph breaks and recompilations in 200 batches", "", figures["recompilations"])
        yield Result(f"{name}: first step, with compilation", "s", figures["compile"])
