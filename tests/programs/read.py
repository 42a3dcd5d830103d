"""Under torchrun: every rank builds the corpus, and saves two epochs of its batches."""

from pathlib import Path

import torch
import torch.distributed as dist

from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader


def record_rank(text):
    Path(f"tokenized-by-{dist.get_rank()}").touch()
    return text


if __name__ == "__main__":
    from leave import leave

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    corpus, results = build_corpus("texts.jsonl", "corpus", rules=[record_rank], n_workers=0), {}
    for loader_class in (StreamLMDataLoader, PackedDataLoader):
        loader = loader_class(corpus, bs=2, seq_len=50, shuffle=True)
        state = loader.state_dict()
        results[loader_class.__name__] = (
            state,
            [[tensor.tolist() for tensor in batch] for _ in range(2) for batch in loader],
        )
    torch.save(results, f"rank-{dist.get_rank()}.pt")
    leave()
