"""Preference pairs from a file to a corpus, against the dataset preparation of TRL's `DPOTrainer`."""

import json
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

from benchmarks.common import Result, measure_seconds
from fastai_compactlm.core.executors import get_core_count
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import Corpus

TOK, PAIR_COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 100_000


def write_pairs(data: Path, path: Path, count: int) -> None:
    """Write `count` numbered GSM8K problems, each with its own solution and another problem's. No prompt repeats."""
    rng, problems = random.Random(0), pd.read_json(data / "gsm8k.jsonl.gz", lines=True).to_dict("records")
    with path.open("w", encoding="utf-8") as file:
        for index in range(count):
            problem, other = rng.sample(problems, 2)
            texts = f"Problem {index}. {problem['question']}", problem["answer"], other["answer"]
            roles = ("user", "assistant", "assistant")
            messages = [[{"role": role, "content": text}] for role, text in zip(roles, texts, strict=True)]
            file.write(json.dumps(dict(zip(("prompt", "chosen", "rejected"), messages, strict=True))) + "\n")


def _prepare_with_trl(source: Path, tok: PreTrainedTokenizerBase, cache: Path, prepared: list) -> None:
    from trl import DPOConfig, DPOTrainer

    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    models = [LlamaForCausalLM(LlamaConfig(vocab_size=len(tok), **size)) for _ in range(2)]
    options = {"max_length": None, "dataset_num_proc": get_core_count()}
    args = DPOConfig(str(cache / "run"), use_cpu=True, bf16=False, report_to="none", **options)
    rows = datasets.Dataset.from_json(str(source), cache_dir=str(cache))
    prepared.append(DPOTrainer(*models, args=args, train_dataset=rows, processing_class=tok).train_dataset)


def _assert_same_documents(corpus: Corpus, prepared: datasets.Dataset) -> None:
    assert len(corpus) == 2 * len(prepared), "A pair was skipped"
    for index in range(0, len(corpus), 97):
        text, row = corpus[index], prepared[index // 2]
        ids = text.ids.tolist()
        assert ids == row["prompt_ids"] + row[["chosen_ids", "rejected_ids"][index % 2]], f"Document {index} differs"
        assert text.learned.argmax() == len(row["prompt_ids"]), f"Document {index} has other targets"


def run(data: Path, scratch: Path) -> Iterator[Result]:
    from trl import DPOTrainer  # noqa: F401, so that its import isn't timed

    datasets.disable_progress_bars()
    tok, columns = AutoTokenizer.from_pretrained(TOK), {"chosen_col": "chosen", "rejected_col": "rejected"}
    write_pairs(data, source := scratch / "pairs.jsonl", PAIR_COUNT)
    dest, prepared = scratch / "corpus", []
    ours = measure_seconds(partial(build_corpus, source, dest, tok=tok, prompt_col="prompt", progress=False, **columns))
    peer = measure_seconds(partial(_prepare_with_trl, source, tok, scratch / "cache", prepared))
    _assert_same_documents(Corpus(dest), prepared[0])
    what = f"{PAIR_COUNT:,} conversational preference pairs, JSON Lines to corpus"
    yield Result(what, "s", ours, "TRL's preparation, on every core", peer, 8, lower_is_better=True)
