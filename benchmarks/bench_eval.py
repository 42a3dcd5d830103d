"""`compactlm eval` beside a transformers loop over length-sorted batches, on the same text in float32.

Each is timed twice over: as a whole program, from its file to its printed loss, and as the loop alone.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
CASES = [(GPT2, "imdb", 60), (GPT2, "rotten_tomatoes", 500), (SMOL, "imdb", 25)]


@torch.inference_mode()
def evaluate_sorted(model, docs, max_tokens):
    """Return the mean loss. Sorted batches with a token budget pad less, and run faster, than a fixed batch size."""
    context, nats, n_targets = model.config.max_position_embeddings, 0.0, 0
    windows = [doc[start : start + context + 1] for doc in docs for start in range(0, len(doc) - 1, context)]
    windows = sorted(map(torch.tensor, windows), key=len, reverse=True)
    while windows:
        n_rows = max(1, max_tokens // len(windows[0]))
        rows, windows = torch.nn.utils.rnn.pad_sequence(windows[:n_rows], True, -100), windows[n_rows:]
        logits = model(rows[:, :-1].clamp(min=0), use_cache=False).logits  # padding on the right needs no mask
        nats += torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum").item()
        n_targets += int((rows[:, 1:] >= 0).sum())
    return nats / n_targets


def load_inputs(name, file):
    model, tok = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    texts = [json.loads(line)["text"] for line in Path(file).read_text(encoding="utf-8").splitlines()]
    return model, [[*ids, tok.eos_token_id] for ids in tok(texts, verbose=False).input_ids]


def compare_loops(name, what, file) -> Iterator:
    from benchmarks.common import Result, measure_seconds
    from fastai_compactlm.infer.evaluation import evaluate_corpus
    from fastai_compactlm.ingest.build import build_corpus

    (model, docs), corpus, losses = load_inputs(name, file), build_corpus(file, tok=name, progress=False), []
    evaluate_corpus(model, corpus[:2])
    budget = min(
        (256, 1024), key=lambda budget: measure_seconds(lambda: evaluate_sorted(model, docs[: len(docs) // 6], budget))
    )

    def run_program(*command):
        output = subprocess.run([sys.executable, *map(str, command)], capture_output=True, check=True).stdout
        return json.loads(output)["loss"]

    ours = "-c", "from fastai_compactlm.cli import main; main()", "eval", name, file, "--json"
    pairs = {
        "evaluate_corpus": (lambda: evaluate_corpus(model, corpus).loss, lambda: evaluate_sorted(model, docs, budget)),
        "compactlm eval": (lambda: run_program(*ours), lambda: run_program(__file__, name, file, budget)),
    }
    for way, jobs in pairs.items():
        mine, theirs = (measure_seconds(lambda job=job: losses.append(job())) for job in jobs)
        label = f"{way}, {name.split('/')[1]} on {corpus.n_tokens:,} tokens of {what}"
        yield Result(label, "s", mine, "a length-sorted transformers loop", theirs, 1.5, lower_is_better=True)
    assert max(losses) - min(losses) < 1e-4, losses


def run(data: Path, work_directory: Path) -> Iterator:
    from benchmarks.common import read_frame

    for name, what, n_docs in CASES:
        file = work_directory / f"{what}{n_docs}.jsonl"
        read_frame(data, what)[["text"]][:n_docs].to_json(file, orient="records", lines=True)
        yield from compare_loops(name, what, file)


if __name__ == "__main__":  # the peer as a program, which imports nothing of ours
    print(json.dumps({"loss": evaluate_sorted(*load_inputs(*sys.argv[1:3]), int(sys.argv[3]))}))
