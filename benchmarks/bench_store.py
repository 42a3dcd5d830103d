"""Size on disk in both encodings, and the speed of reading and writing documents one at a time."""

from collections.abc import Iterator
from pathlib import Path

import datasets
import numpy as np
from fastai.text.data import Numericalize, TensorText

from benchmarks.common import Result, measure_seconds, read_frame
from fastai_compactlm.all import Corpus, build_corpus, write_corpus

TOKENIZERS = {"words": None, "GPT-2": "openai-community/gpt2", "XLM-R": "FacebookAI/xlm-roberta-base"}


def get_size_without_vocab(corpus: Corpus) -> int:
    files = [path for path in corpus.path.iterdir() if not path.name.startswith(("vocab", "tokenizer"))]
    return sum(path.stat().st_size for path in files)


def measure_sizes(data: Path, scratch: Path) -> Iterator[Result]:
    frame = read_frame(data, "imdb")
    for name, tok in TOKENIZERS.items():
        corpus = build_corpus(frame, scratch / name, tok=tok, progress=False)
        if name == "words":
            overhead = get_size_without_vocab(corpus) - 2 * corpus.n_tokens - 8 * len(corpus)
            yield Result("IMDB in words: size beyond 2 bytes a token, 8 a document and the vocab", "bytes", overhead)
        compressed = write_corpus(corpus, scratch / f"{name} compressed", corpus.vocab, compress=True)
        size = get_size_without_vocab(compressed) / compressed.n_tokens
        yield Result(f"IMDB in {name}, `compress=True`, index included", "bytes a token", size, "limit", 1.6, 1, True)


def measure_document_access(corpus: Corpus, scratch: Path) -> Iterator[Result]:
    datasets.disable_progress_bars()
    arrays = [np.array(text.ids) for text in corpus]

    def write_peer() -> None:
        datasets.Dataset.from_dict({"ids": arrays}).save_to_disk(scratch / "peer")

    def compare_times(label: str, ours, peer_name: str, peer) -> Result:
        return Result(label, "ms", 1e3 * measure_seconds(ours, 3), peer_name, 1e3 * measure_seconds(peer, 3), 1, True)

    yield compare_times(
        "`write_corpus` of IMDB", lambda: write_corpus(arrays, scratch / "ours", corpus.vocab), "datasets", write_peer
    )
    peer = datasets.load_from_disk(scratch / "peer").with_format("numpy")
    indices = np.random.default_rng(0).integers(len(corpus), size=10_000).tolist()
    yield compare_times(
        "iterating it", lambda: [text.ids for text in corpus], "datasets", lambda: [row["ids"] for row in peer]
    )
    yield compare_times(
        "10,000 random documents",
        lambda: [corpus[i].ids for i in indices],
        "datasets",
        lambda: [peer[i]["ids"] for i in indices],
    )
    stock, tensors = Numericalize(list(corpus.vocab)), [TensorText(ids.astype(np.int64)) for ids in arrays[:100]]
    yield compare_times(
        "`Text.text` of 100 documents",
        lambda: [text.text for text in corpus[:100]],
        "stock fastai",
        lambda: [" ".join(stock.decode(ids)) for ids in tensors],
    )


def measure_tiny_shards() -> Result:
    def measure_ms_per_shard(n_shards: int) -> float:
        return 1e3 * measure_seconds(lambda: write_corpus([[1]] * n_shards, None, ["a", "b"], shard_size=1)) / n_shards

    return Result(
        "writing 3,000 tiny shards: each",
        "ms",
        measure_ms_per_shard(3_000),
        "of 300",
        measure_ms_per_shard(300),
        0.7,
        True,
    )


def run(data: Path, scratch: Path) -> Iterator[Result]:
    yield from measure_sizes(data, scratch)
    yield from measure_document_access(Corpus(scratch / "words"), scratch)
    yield measure_tiny_shards()
