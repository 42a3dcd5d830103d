"""A whole epoch through `fit`, beside TRL's `SFTTrainer` and a plain loop over length-sorted batches.

Every side trains the same float32 model on the same examples, at the same number of tokens a step, in a process of its
own. `JOBS=gsm8k,system_lora` chooses jobs, `PEERS=fastest` only the fastest peer, and `RUNS` how many
runs each side's best is taken from."""

import gzip
import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import Result, measure_seconds, read_frame, run_in_new_process

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"


@dataclass(frozen=True)
class Job:
    """`n_docs` documents of `text` through `model`, at `bs` rows of `seq_len` a step."""

    model: str
    text: str
    n_docs: int
    bs: int
    seq_len: int
    lora: bool = False
    n_system: int = 0
    peer_docs: int | None = None  # the peers train on this many, and their time is scaled up by tokens


JOBS = {
    "gsm8k": Job(SMOL, "gsm8k", 30, 1, 2048),
    "gsm8k_long": Job(SMOL, "gsm8k", 720, 1, 2048, peer_docs=150),
    "system": Job(SMOL, "gsm8k", 12, 2, 2048, n_system=400),
    "gsm8k_lora": Job(SMOL, "gsm8k", 30, 1, 2048, lora=True),
    "system_lora": Job(SMOL, "gsm8k", 12, 2, 2048, lora=True, n_system=400),
    "sentences_256": Job(GPT2, "rotten_tomatoes", 220, 8, 256),
    "sentences_1024": Job(GPT2, "rotten_tomatoes", 220, 2, 1024),
    "reviews_256": Job(GPT2, "imdb", 20, 8, 256),
    "reviews_1024": Job(GPT2, "imdb", 20, 2, 1024),
    "full_rows": Job(GPT2, "kernel_docs", 6, 2, 1024),
    "large_vocab": Job("large_vocab", "imdb", 52, 8, 1024),
}


def load_examples(job: Job, data: Path) -> list[tuple[list[int], int]]:
    """Each document's ids with its EOS, and how many of them are its prompt."""
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained(SMOL if job.model == SMOL else GPT2)
    if job.text != "gsm8k":
        docs = tok(read_frame(data, job.text).text.sample(200 + job.n_docs, random_state=0).tolist(), verbose=False)
        docs = [ids for ids in docs.input_ids if job.text != "kernel_docs" or len(ids) >= job.seq_len]
        return [(ids[: job.seq_len - 1] + [tok.eos_token_id], 0) for ids in docs[: job.n_docs]]
    with gzip.open(data / "gsm8k.jsonl.gz", "rt", encoding="utf-8") as lines:
        rows = list(map(json.loads, islice(lines, 10 + job.n_docs)))
    system = tok("\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows[:10])).input_ids[: job.n_system]
    pairs = [tok([row["question"] + "\n", row["answer"]]).input_ids for row in rows[10:]]
    return [([*system, *question, *answer, tok.eos_token_id], len(system + question)) for question, answer in pairs]


def make_model(job: Job) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    if job.model == "large_vocab":
        sizes = dict(hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4)
        return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=152_000, tie_word_embeddings=True, **sizes))
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    if job.lora:
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model


def make_labels(ids: list[int], n_prompt: int) -> list[int]:
    return [-100] * n_prompt + ids[n_prompt:]


def to_corpus(docs: list) -> Any:
    from fastai_compactlm.all import Text, Vocab, write_corpus

    eos = docs[0][0][-1]
    vocab = Vocab(map(str, range(max(max(ids) for ids, _ in docs) + 1)), eos=str(eos))
    texts = [Text(ids[:-1], vocab, learned=np.arange(len(ids) - 1) >= n_prompt) for ids, n_prompt in docs]
    return write_corpus(texts, None, vocab)


def prepare_learner(job: Job, docs: list, scratch: Path, **options: object) -> Callable[[], object]:
    from fastai.data.core import DataLoaders

    from fastai_compactlm.all import PackedDataLoader, causal_lm_learner

    loader = PackedDataLoader(to_corpus(docs), job.bs, job.seq_len, shuffle=True, seed=0)
    learn = causal_lm_learner(DataLoaders(loader, []), make_model(job), **options)
    learn.remove_cbs([cb for cb in learn.cbs if cb.name == "progress"]).logger = [].append
    return partial(learn.fit, 1, 2e-5)


def prepare_plain_step(job: Job, docs: list, scratch: Path) -> Callable[[], object]:
    from fastai.optimizer import Adam

    return prepare_learner(job, docs, scratch, fast=False, opt_func=Adam)


def prepare_sorted_loop(job: Job, docs: list, scratch: Path) -> Callable[[], object]:
    """Padding on the right needs no mask under causal attention, which is this loop's fastest form."""
    from fastai_compactlm.all import plan_budget

    model = make_model(job).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-5, fused=True)
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)

    def epoch() -> None:
        for batch in plan_budget([len(ids) for ids, _ in docs], job.bs * job.seq_len):
            x = pad([torch.tensor(docs[doc][0]) for doc in batch])
            labels = pad([torch.tensor(make_labels(*docs[doc])) for doc in batch], padding_value=-100)
            model(input_ids=x, labels=labels, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def prepare_trl(job: Job, docs: list, scratch: Path, *, rows: int | None = None) -> Callable[[], object]:
    """Packed into our rows; or, given `rows`, in padded batches of that many, accumulated to our tokens a step."""
    from datasets import Dataset, disable_progress_bars
    from transformers import AutoTokenizer, PrinterCallback
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    batching = {"packing": True, "per_device_train_batch_size": job.bs}
    if rows:
        n_batches = round(job.bs * job.seq_len / np.mean([len(ids) for ids, _ in docs]) / rows)
        batching = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": max(n_batches, 1)}
        batching["train_sampling_strategy"] = "group_by_length"
    quiet = dict(save_strategy="no", logging_strategy="no", report_to=[], disable_tqdm=True)
    fastest = dict(use_cpu=True, bf16=False, activation_checkpointing=False, max_grad_norm=0, optim="adamw_torch_fused")
    config = SFTConfig(scratch, num_train_epochs=1, max_length=job.seq_len, **batching, **quiet, **fastest)
    dataset = Dataset.from_list([{"input_ids": ids, "labels": make_labels(ids, n_prompt)} for ids, n_prompt in docs])
    trainer = SFTTrainer(
        make_model(job), config, train_dataset=dataset, processing_class=AutoTokenizer.from_pretrained(job.model)
    )
    trainer.remove_callback(PrinterCallback)
    return trainer.train


def measure_epoch(prepare: Callable, job: Job, docs: list, scratch: Path) -> tuple[float, float]:
    """The seconds that the epoch takes, and the process's peak memory in GB."""
    epoch, start = prepare(job, docs, scratch), time.perf_counter()
    epoch()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_side(prepare: Callable, job: Job, docs: list, scratch: Path) -> tuple[float, float]:
    subset = docs if prepare is prepare_learner else docs[: job.peer_docs]
    duration, peak = run_in_new_process(measure_epoch, prepare, job, subset, scratch)
    return duration * sum(len(ids) for ids, _ in docs) / sum(len(ids) for ids, _ in subset), peak


def count_flops(job: Job, docs: list) -> float:
    """The linear layers' arithmetic for each token that counts, a shared prefix once a step. Attention is left out."""
    model = make_model(replace(job, lora=False))
    head = model.get_output_embeddings().weight.numel()
    tables = {part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)}
    body = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2 and weight not in tables)
    n_positions = sum(len(ids) for ids, _ in docs)
    n_tokens = n_positions - len(docs) * (1 + job.n_system) + job.n_system * np.ceil(n_positions / job.bs / job.seq_len)
    n_targets = sum(len(ids) - max(n_prompt, 1) for ids, n_prompt in docs)
    return (4 if job.lora else 6) * (body * n_tokens + head * n_targets)


def measure_matmul_rate() -> float:
    left, right = torch.randn(2, 2048, 2048)
    return 2 * 2048**3 / measure_seconds(lambda: left @ right, 10)


def get_peers(job: Job) -> dict[str, Callable]:
    if job.model == SMOL:
        padded = partial(prepare_trl, rows=1 if job.n_system else 2)
        if job.peer_docs or os.environ.get("PEERS") == "fastest":
            return {"TRL, small padded batches": padded}
        return {
            "TRL, small padded batches": padded,
            "TRL, packed": prepare_trl,
            "length-sorted batches": prepare_sorted_loop,
        }
    if job.model == "large_vocab" or job.text == "kernel_docs":
        return {"`fast=False`": prepare_plain_step}
    return {"length-sorted batches": prepare_sorted_loop}


def run(data: Path, scratch: Path) -> Iterator[Result]:
    rate = measure_matmul_rate()
    yield Result("matrix products", "GFLOPS", rate / 1e9)
    for name in os.environ.get("JOBS", ",".join(JOBS)).split(","):
        job = JOBS[name]
        docs, sides = load_examples(job, data), {"ours": prepare_learner, **get_peers(job)}
        runs = [
            [measure_side(side, job, docs, scratch) for side in sides.values()]
            for _ in range(int(os.environ.get("RUNS", 1)))
        ]
        (our_time, our_peak), *figures = np.min(runs, axis=0).tolist()
        for peer, (peer_time, peer_peak) in zip(list(sides)[1:], figures, strict=True):
            is_trl = peer.startswith("TRL")
            trl_target = 4 if job.n_system else 1.8 if job.peer_docs else 2
            speed, memory = (trl_target, 1.25) if is_trl else (1, 4 * (name == "large_vocab"))
            yield Result(f"{name}: epoch", "s", our_time, peer, peer_time, speed, lower_is_better=True)
            yield Result(f"{name}: peak memory", "GB", our_peak, peer, peer_peak, memory, lower_is_better=True)
        yield Result(f"{name}: share of the matrix-product rate", "%", 100 * count_flops(job, docs) / our_time / rate)
