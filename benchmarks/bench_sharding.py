"""FSDP on two gloo ranks against one process with the same global batch, through `causal_lm_trainer`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoConfig, TrainingArguments, set_seed

from benchmarks.common import CORPORA, Result
from fastai_compactlm.all import Corpus, TrainBPE, build_corpus, causal_lm_trainer
from fastai_compactlm.model.introspection import get_local_tensor

GLOBAL_ROWS, STEP_COUNT = 4, 40
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}


def train_model(scratch: Path, rank: int, world_size: int) -> None:
    """Write this rank's losses, and the bytes of its weights and its optimizer state."""
    corpus = Corpus(scratch / "corpus")
    options = {"per_device_train_batch_size": GLOBAL_ROWS // world_size, "max_steps": STEP_COUNT, "logging_steps": 1}
    args = TrainingArguments(scratch, use_cpu=True, save_strategy="no", learning_rate=2e-3, **options)
    config = AutoConfig.for_model("llama", vocab_size=len(corpus.vocab), **SIZES)
    set_seed(0)
    trainer = causal_lm_trainer(config, corpus, args, seq_len=256, fsdp=world_size > 1)
    trainer.train()
    states = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    figures = {
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
        "bytes": sum(get_local_tensor(tensor).nbytes for tensor in (*trainer.model.parameters(), *states)),
    }
    (scratch / f"{rank}-of-{world_size}.json").write_text(json.dumps(figures))
    trainer.accelerator.wait_for_everyone()


def run(data: Path, scratch: Path) -> Iterator[Result]:
    build_corpus(data / CORPORA["rotten_tomatoes"], scratch / "corpus", text_col="text", tok=TrainBPE(2048))
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0".split()
    for launcher in ([], [*torchrun, "--local-addr=127.0.0.1"]):
        subprocess.run([sys.executable, *launcher, "-m", __name__, scratch], check=True, capture_output=True)
    single, *ranks = (json.loads((scratch / f"{name}.json").read_text()) for name in ("0-of-1", "0-of-2", "1-of-2"))
    difference = max(abs(a - b) for a, b in zip(single["losses"], ranks[0]["losses"], strict=True))
    what = f"largest difference from one process's loss, in {STEP_COUNT} steps"
    yield Result(what, "", difference, "the limit", 1e-3, lower_is_better=True)
    sizes = max(rank["bytes"] for rank in ranks) / 1e6, single["bytes"] / 1e6
    yield Result("weights and optimizer state of a rank", "MB", sizes[0], "one process", sizes[1], 1.99, True)


if __name__ == "__main__":
    train_model(Path(sys.argv[1]), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    os._exit(0)  # gloo's threads can abort the interpreter's shutdown
