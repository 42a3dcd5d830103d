"""Subword tokenization from a file to a finished corpus, against `datasets.map` with the same tokenizer."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from benchmarks.common import Result, measure_seconds, run_in_new_process
from benchmarks.new_text import SOURCES, load_documents
from fastai_compactlm.ingest.build import build_corpus

GPT2, RUNS = "openai-community/gpt2", 2
TARGETS = {
    GPT2: 15,
    "HuggingFaceTB/SmolLM2-135M": 6,
    "google-bert/bert-base-uncased": 6,
    "FacebookAI/xlm-roberta-base": 6,
}


def _build_corpus(source: Path, tok: PreTrainedTokenizerBase, built: list) -> None:
    shutil.rmtree(source.parent / "corpus", ignore_errors=True)
    built.append(build_corpus(source, source.parent / "corpus", tok=tok, progress=False))


def _map_dataset(source: Path, tok: PreTrainedTokenizerBase, built: list, num_proc: int | None = None) -> None:
    """Without `num_proc`, the tokenizer's own threads use every core."""
    datasets.disable_progress_bars()
    shutil.rmtree(source.parent / "cache", ignore_errors=True)
    rows = datasets.Dataset.from_json(str(source), cache_dir=str(source.parent / "cache"))
    ids = partial(tok, return_attention_mask=False, return_token_type_ids=False, verbose=False)
    built.append(rows.map(ids, batched=True, input_columns="text", remove_columns="text", num_proc=num_proc))


def _time_first_call(job: Callable, source: Path) -> float:
    return measure_seconds(partial(job, source, AutoTokenizer.from_pretrained(GPT2), []))


def compare_with_map(source: Path, name: str) -> Result:
    """This needs a process of its own, since `num_proc` disables the tokenizers' threads permanently."""
    tok, size, ours, theirs = AutoTokenizer.from_pretrained(name), source.stat().st_size / 1e6, [], []
    rate = size / measure_seconds(partial(_build_corpus, source, tok, ours), RUNS)
    peer = size / min(
        measure_seconds(partial(_map_dataset, source, tok, theirs, count), RUNS) for count in (None, os.cpu_count())
    )
    for text, expected in zip(ours[-1], theirs[0].data["input_ids"], strict=True):
        ids, expected = text.ids.tolist(), expected.as_py()
        assert expected in (ids, [*ids, tok.eos_token_id]), f"{name}: the ids differ"  # `a</s>` gets no second EOS
    what = f"{name.split('/')[1]} on the {source.stem}, JSON Lines to corpus, the same ids"
    return Result(what, "MB/s", rate, "`datasets.map`, threads or `num_proc`", peer, TARGETS[name])


def write_source(name: str, scratch: Path) -> Path:
    frame = pd.DataFrame({"text": load_documents(name, scratch)})
    frame.to_json(scratch / f"{name}.jsonl", orient="records", lines=True, force_ascii=False)
    return scratch / f"{name}.jsonl"


def compare_first_call(source: Path) -> Result:
    ours, peer = (run_in_new_process(_time_first_call, job, source) for job in (_build_corpus, _map_dataset))
    what = f"gpt2 on the {source.stem}, as a process's first call"
    return Result(what, "s", ours, "`datasets.map`", peer, 0, lower_is_better=True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    sources = [write_source(name, scratch) for name in SOURCES]
    yield from (run_in_new_process(compare_with_map, source, name) for source in sources for name in TARGETS)
    yield compare_first_call(sources[0])
