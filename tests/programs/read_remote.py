"""Under torchrun: each rank saves an epoch of a corpus at a URL. Only rank 0's cache is too small to hold it."""

import sys

import torch
import torch.distributed as dist

from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.corpus import Corpus

if __name__ == "__main__":
    from leave import leave

    dist.init_process_group("gloo")
    torch.manual_seed(rank := dist.get_rank())
    corpus, results = Corpus(sys.argv[1], f"cache-{rank}", "1GB" if rank else "100kB"), []
    for loader_class in (StreamLMDataLoader, PackedDataLoader):
        loader = loader_class(corpus, bs=4, seq_len=256, shuffle=True)
        results.append((loader.state_dict(), [[tensor.tolist() for tensor in batch] for batch in loader]))
    torch.save(results, f"rank-{rank}.pt")
    leave()
