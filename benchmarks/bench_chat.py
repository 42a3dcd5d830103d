"""Conversations from a file to a corpus, against TRL's dataset preparation; and batches with loss masks."""

import json
import random
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

from benchmarks.common import Result, measure_seconds, read_frame
from fastai_compactlm.core.executors import get_core_count
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.write import write_corpus

TOK, CONVERSATION_COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 100_000


def write_conversations(data: Path, path: Path, count: int) -> None:
    """Write `count` conversations of 1 to 3 exchanges, from GSM8K, reviews and documentation. No text repeats."""
    rng, problems = random.Random(0), pd.read_json(data / "gsm8k.jsonl.gz", lines=True)
    words = " ".join([*read_frame(data, "imdb").text, *read_frame(data, "kernel_docs").text]).split(" ")
    turns = (" ".join(words[start : start + 44]).strip() for start in range(0, len(words), 44))
    prose = [(turn[: len(turn) // 3].strip(), turn[len(turn) // 3 :].strip()) for turn in turns if len(turn) > 50]
    exchanges = [*zip(problems.question, problems.answer, strict=True), *prose]
    rng.shuffle(exchanges)
    pool = cycle(exchanges)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            texts = [text for exchange in islice(pool, rng.choice([1, 1, 2, 3])) for text in exchange]
            messages = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]
            file.write(json.dumps({"messages": messages}) + "\n")


def _prepare_corpus(source: Path, tok: PreTrainedTokenizerBase, dest: Path) -> None:
    shutil.rmtree(dest, ignore_errors=True)
    build_corpus(source, dest, tok=tok, chat_col="messages", progress=False)


def _prepare_with_trl(source: Path, tok: PreTrainedTokenizerBase, cache: Path, prepared: list) -> None:
    from trl import SFTConfig, SFTTrainer

    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tok), **size))
    options = {"assistant_only_loss": True, "max_length": None, "dataset_num_proc": get_core_count()}
    args = SFTConfig(str(cache / "run"), use_cpu=True, bf16=False, report_to="none", **options)
    rows = datasets.Dataset.from_json(str(source), cache_dir=str(cache))
    prepared.append(SFTTrainer(model, args, train_dataset=rows, processing_class=tok).train_dataset)


def _assert_same_documents(corpus: Corpus, prepared: datasets.Dataset, newline: int) -> None:
    """TRL also learns the newline after the token that ends a turn."""
    for index in range(0, len(corpus), 97):
        text, row = corpus[index], prepared[index]
        assert text.ids.tolist() == row["input_ids"], f"Conversation {index} has other ids"
        differing = text.ids[text.learned != (np.array(row["labels"]) != -100)]
        assert set(differing.tolist()) <= {newline}, f"Conversation {index} has other targets"


def _measure_batch_rate(corpus: Corpus) -> float:
    loader = PackedDataLoader(corpus, bs=16, seq_len=2048, shuffle=True, seed=0, strategy="whole")
    return corpus.n_tokens / 1e6 / measure_seconds(lambda: deque(loader, 0), 7)


def _time_repeated_command(source: Path, dest: Path, *options: str) -> float:
    command = [str(Path(sys.executable).with_name("compactlm")), "build", str(source), str(dest), *options]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    run()
    return measure_seconds(run, 5)


def benchmark_build(source: Path, scratch: Path) -> Iterator[Result]:
    import trl  # noqa: F401, so that its import isn't timed

    tok, dest, cache, prepared = AutoTokenizer.from_pretrained(TOK), scratch / "corpus", scratch / "cache", []
    ours, peer = (
        measure_seconds(partial(_prepare_corpus, source, tok, dest)),
        measure_seconds(partial(_prepare_with_trl, source, tok, cache, prepared)),
    )
    corpus = Corpus(dest)
    _assert_same_documents(corpus, prepared[0], tok.encode("\n")[0])
    what = f"{len(corpus):,} conversations, JSON Lines to corpus"
    yield Result(what, "s", ours, "TRL's preparation, on every core", peer, 5, lower_is_better=True)
    size = partial(Result, "on disk, with the loss masks", "MB", corpus.nbytes / 1e6, lower_is_better=True)
    yield size("TRL's cache", sum(file.stat().st_size for file in cache.rglob("*.arrow")) / 1e6, 8)
    last = sum(Path(file["filename"]).stat().st_size for file in prepared[0].cache_files) / 1e6
    yield size("only the files of TRL's last step", last, 0)


def benchmark_batches(scratch: Path) -> Iterator[Result]:
    corpus = Corpus(scratch / "corpus")
    corpus = corpus[corpus.lens < 2048]
    masked = write_corpus(corpus, scratch / "masked")
    plain = write_corpus((text.ids for text in corpus), scratch / "plain", corpus.vocab)
    yield Result(
        "packed batches with loss masks",
        "M tokens/s",
        _measure_batch_rate(masked),
        "without",
        _measure_batch_rate(plain),
        0.8,
    )


def benchmark_commands(data: Path, scratch: Path) -> Iterator[Result]:
    for index, tok in enumerate(["words", "bpe:8000", TOK]):
        elapsed = _time_repeated_command(data / "rotten_tomatoes.csv.gz", scratch / f"built{index}", "--tok", tok)
        what = f"`compactlm build --tok {tok.split('/')[-1]}`, already built"
        yield Result(what, "s", elapsed, "the limit", 0.5, lower_is_better=True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    datasets.disable_progress_bars()
    write_conversations(data, source := scratch / "chats.jsonl", CONVERSATION_COUNT)
    yield from benchmark_build(source, scratch)
    yield from benchmark_batches(scratch)
    yield from benchmark_commands(data, scratch)
