"""Training throughput on a GPU, beside TRL's `SFTTrainer`, on GSM8K as conversations at 16,384 tokens a step.

Models are made from configurations, so only the tokenizer is downloaded; `TOKENIZER` may name a local copy. `JOBS` and
`SIDES` choose rows. Each measurement has a process of its own. All start together, to overlap their imports, and take
turns on the GPU. The first steps, which compile, are timed apart."""

import gc
import inspect
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn

from benchmarks.common import Result, run_in_new_process

TOKENIZER = os.environ.get("TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
BATCH_SIZE, SEQ_LEN, WARMUP_STEPS, TIMED_STEPS = 8, 2048, 6, 14
SIZE_NAMES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
)
MODELS = {
    "SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3, 64),
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64),
    "Llama-3-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128),
}
TARGETS = {"SmolLM2-135M": 2, "SmolLM2-135M+LoRA": 2, "SmolLM2-135M+system": 4, "Qwen3-0.6B": 2, "Qwen3-0.6B+LoRA": 2}
TARGETS |= {"Llama-3.2-1B": 1.5, "Llama-3-8B+LoRA": 1}


GQA_FLAG = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class StepTimer:
    """Call `count_step` after each optimizer step. It returns whether the measurement is complete."""

    step_count, start, seconds_per_step, first_step_time = 0, 0.0, 0.0, 0.0

    def count_step(self) -> bool:
        self.step_count, self.first_step_time = self.step_count + 1, self.first_step_time or time.time()
        if self.step_count in (WARMUP_STEPS, WARMUP_STEPS + TIMED_STEPS):
            torch.cuda.synchronize()
            self.seconds_per_step, self.start = (time.perf_counter() - self.start) / TIMED_STEPS, time.perf_counter()
        return self.step_count >= WARMUP_STEPS + TIMED_STEPS


def make_model(job: str, **options: Any) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    name, lora = job.partition("+")[0], "LoRA" in job
    model_type, *sizes = MODELS[name]
    config = AutoConfig.for_model(model_type, **dict(zip(SIZE_NAMES.split(), sizes, strict=True)))
    config.tie_word_embeddings, config.max_position_embeddings = True, 8192
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, **options)
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, adapter) if lora else model


def train_ours(job: str, corpus: Any, timer: StepTimer, **options: Any) -> int:
    """Train until `timer` is complete, and return the number of steps in an epoch."""
    from fastai.callback.core import Callback, CancelFitException
    from fastai.data.core import DataLoaders

    from fastai_compactlm.all import PackedDataLoader, causal_lm_learner

    def stop_when_timed(callback: Callback) -> None:
        if timer.count_step():
            raise CancelFitException

    loader = PackedDataLoader(corpus, BATCH_SIZE, SEQ_LEN, shuffle=True, seed=0, device="cuda")
    model = make_model(job, dtype=torch.bfloat16 if "LoRA" in job else torch.float32)
    (stopper := Callback(after_batch=stop_when_timed)).needs_logits = False
    learn = causal_lm_learner(DataLoaders(loader, loader.new(corpus[:8]), device="cuda"), model, cbs=stopper, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(100, 2e-5)  # a run of this length compiles by default
    return len(loader)


def attend_varlen(module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> tuple[Any, None]:
    """FlashAttention for TRL's padding-free batches, through torch's own kernel."""
    parts = [part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value)]
    bounds, max_length = options["cu_seq_lens_q"], options["max_length_q"]
    output = varlen_attn(*parts, bounds, bounds, max_length, max_length, window_size=(-1, 0), **GQA_FLAG)
    return output[None], None


def train_trl(job: str, corpus: Any, timer: StepTimer, *, compile_blocks: bool = False, **options: Any) -> int:
    """As `train_ours`, with bfloat16 weights, and with no activation checkpointing or clipping."""
    import transformers
    from trl import SFTConfig, SFTTrainer

    from fastai_compactlm.all import to_dataset

    class StopWhenTimed(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_training_stop = timer.count_step()

    transformers.AttentionInterface.register("varlen", attend_varlen)
    transformers.AttentionMaskInterface.register("varlen", lambda *args, **kwargs: None)
    model = make_model(job, dtype=torch.bfloat16, attn_implementation="varlen")
    for block in model.get_decoder().layers if compile_blocks else ():
        block.compile(dynamic=True)
    options |= dict(save_strategy="no", logging_strategy="no", report_to=[], disable_tqdm=True)
    options |= dict(packing=True, padding_free=True, bf16=True, activation_checkpointing="8B" in job, max_grad_norm=0)
    config = SFTConfig(
        corpus.path.parent / "trl", per_device_train_batch_size=BATCH_SIZE, max_length=SEQ_LEN, **options
    )
    dataset = to_dataset(corpus, cache_dir=corpus.path.parent).select_columns(["input_ids", "labels"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, callbacks=[StopWhenTimed])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return len(trainer.get_train_dataloader())


SIDES = {
    "default": train_ours,
    "eager": partial(train_ours, compile=False),
    "TRL": train_trl,
    "TRL+Liger": partial(train_trl, use_liger_kernel=True),
    "TRL+compile": partial(train_trl, compile_blocks=True),
}


def measure_side(side: str, job: str, corpus: Any, lock_path: Path) -> tuple[float, float, float]:
    """Return tokens a second, the peak of allocated GPU memory in GB, and the seconds until the first step."""
    import peft  # noqa: F401
    import trl.trainer.sft_trainer  # noqa: F401
    from filelock import FileLock

    import fastai_compactlm.all  # noqa: F401

    with FileLock(lock_path):
        start, timer = time.time(), StepTimer()
        epoch_steps = SIDES[side](job, corpus, timer)
        peak = torch.cuda.max_memory_allocated() / 1e9
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return corpus.n_tokens / epoch_steps / timer.seconds_per_step, peak, timer.first_step_time - start


def build_chats(data: Path, dest: Path, system_words: int) -> Any:
    import pandas as pd

    from fastai_compactlm.all import build_corpus

    problems = pd.read_json(data / "gsm8k.jsonl.gz", lines=True)
    system = [{"role": "system", "content": " ".join(" ".join(problems.question[:50]).split()[:system_words])}]
    turns = [
        [{"role": "user", "content": p.question}, {"role": "assistant", "content": p.answer}]
        for p in problems.itertuples()
    ]
    rows = [{"messages": system * bool(system_words) + chat} for chat in turns]
    return build_corpus(rows, dest, tok=TOKENIZER, chat_col="messages", progress=False)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device")
        return
    corpora = build_chats(data, scratch / "chats", 0), build_chats(data, scratch / "system", 315)  # 400 tokens
    jobs = os.environ.get("JOBS", ",".join(list(TARGETS)[:3])).split(",")
    sides = os.environ.get("SIDES", "TRL,TRL+Liger,TRL+compile").split(",")
    for job in jobs:
        with ThreadPoolExecutor(len(sides) + 1) as pool:
            arguments = job, corpora["system" in job], scratch / "gpu.lock"
            ours, *peers = [
                pool.submit(run_in_new_process, measure_side, side, *arguments) for side in ["default", *sides]
            ]
        rate, memory, startup = ours.result()
        yield Result(f"{job}: to the first step, after imports", "s", startup)
        for side, peer in zip(sides, peers, strict=True):
            if error := peer.exception():
                print(f"{job}: {side} failed with {error!r:.300}", file=sys.stderr)
                continue
            peer_rate, peer_memory, _ = peer.result()
            yield Result(f"{job}: speed", "tokens/s", rate, side, peer_rate, TARGETS[job])
            yield Result(f"{job}: peak memory", "GB", memory, side, peer_memory, lower_is_better=True)
