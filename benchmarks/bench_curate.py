"""Duplicates, overlap and phrases, beside rensa, datatrove and grep. Every side may use every core."""

import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd
from xxhash import xxh64_intdigest

from benchmarks.common import Result, measure_seconds, read_frame
from benchmarks.peak import measure_peak_mb
from fastai_compactlm.core.executors import get_core_count
from fastai_compactlm.curate.dedup import dedup_corpus, find_duplicates
from fastai_compactlm.curate.overlap import find_overlap
from fastai_compactlm.curate.phrase import find_phrase
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks, write_corpus

TOK, RUNS = "openai-community/gpt2", 3


@cache
def load_dataset(data: Path, work_directory: Path, name: str) -> tuple[list[str], Corpus]:
    texts = read_frame(data, name)["text"].tolist()
    return texts, build_corpus(texts, work_directory / name, tok=TOK, progress=False)


def write_billion_tokens(data: Path, work_directory: Path) -> tuple[Path, Corpus]:
    """A billion tokens, as text and as a corpus: IMDB again and again, which gains a scan nothing on either side."""
    (texts, imdb), path = load_dataset(data, work_directory, "imdb"), work_directory / "billion.txt"
    if not path.exists():
        n_times, content = -(-(10**9) // imdb.n_tokens), "\n".join([*texts, ""]).encode()
        write_corpus(imdb[np.tile(np.arange(len(imdb)), n_times)], work_directory / "billion")
        with path.open("wb") as file:
            file.writelines([content] * n_times)
    return path, Corpus(work_directory / "billion")


def generate_corpus(data: Path, work_directory: Path, n_docs: int, size: int, kind: str = "distinct") -> Path:
    """Documents of `size` of IMDB's tokens, drawn at random. One in a hundred is a copy, or all are, or nearly."""
    imdb, dest, rng = (
        load_dataset(data, work_directory, "imdb")[1],
        work_directory / f"{kind}-{n_docs}-{size}",
        np.random.default_rng(0),
    )
    tokens = np.concatenate([block.ids for block in imdb[:2000].blocks()])

    def make_block() -> Block:
        ids = rng.choice(tokens, (10_000, size)) if kind == "distinct" else np.tile(tokens[:size], (10_000, 1))
        ids[-100:] = ids[:9900:99]
        if kind == "near copies":
            ids[:, -2:] = rng.integers(len(imdb.vocab), size=(10_000, 2))
        return Block(ids.ravel(), np.full(10_000, size))

    return (
        dest if dest.exists() else write_blocks((make_block() for _ in range(n_docs // 10_000)), dest, imdb.vocab).path
    )


def run_on_all_cores(function: Callable, texts: list[str]) -> list:
    """`function(share of the texts, rank)` in a forked process for each core."""
    with ProcessPoolExecutor(get_core_count(), multiprocessing.get_context("fork")) as pool:
        return list(
            pool.map(
                function, [texts[rank :: get_core_count()] for rank in range(get_core_count())], range(get_core_count())
            )
        )


def make_shingles(text: str) -> list[str]:
    words = text.split()
    return list(map(" ".join, zip(*(words[start:] for start in range(5)), strict=False))) or [text]


def hash_with_rensa(texts: list[str], rank: int) -> tuple[np.ndarray, list[int]]:
    from rensa import RMinHash

    hashes = [np.array(RMinHash.hash_token_sets([make_shingles(text)])[0], np.uint64) for text in texts]
    return np.concatenate(hashes), list(map(len, hashes))


def run_rensa(texts: list[str], sharded: bool) -> None:
    """Its batch pipeline, which neither verifies a match nor names it. Shingling is most of its time."""
    from rensa import RMinHash, RMinHashLSH

    if sharded:
        hashes, lens = map(np.concatenate, zip(*run_on_all_cores(hash_with_rensa, texts), strict=True))
        offsets = np.r_[0, lens.cumsum()].astype(np.uint64)
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(hashes, offsets, 128, 42)
    else:
        matrix = RMinHash.digest_matrix_from_token_sets(map(make_shingles, texts), 128, 42)
    assert any(RMinHashLSH(0.8, 128, 16).query_duplicate_flags_matrix_one_shot(matrix))


def make_whitespace_tokenizer():
    """For datatrove, instead of its default of spaCy, which would take most of its time."""
    from datatrove.utils.logging import logger
    from datatrove.utils.word_tokenizers import WordTokenizer

    class WhitespaceTokenizer(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    logger.remove()
    return WhitespaceTokenizer()


def hash_string(text: str) -> int:
    """datatrove's own hash, which passes xxhash a string. From version 4, xxhash takes only bytes."""
    return xxh64_intdigest(text.encode())


def make_documents(texts: list[str]) -> Iterator:
    from datatrove.data import Document

    return (Document(text, str(number)) for number, text in enumerate(texts))


def run_datatrove_signatures(directory: str, texts: list[str], rank: int) -> None:
    """The first of its four stages."""
    from datatrove.pipeline.dedup import MinhashDedupSignature

    step = MinhashDedupSignature(directory, language=make_whitespace_tokenizer())
    step._hash_func = hash_string
    step.run(make_documents(texts), rank, get_core_count())


def measure_near_speed(data: Path, work_directory: Path) -> Iterator[Result]:
    import datatrove.pipeline.dedup  # noqa: F401  (so that the forked processes have it)

    for name in "imdb", "kernel_docs":
        texts, corpus = load_dataset(data, work_directory, name)
        dedup_corpus(corpus, 0.8, progress=False)
        ours = measure_seconds(partial(dedup_corpus, corpus, 0.8, progress=False), RUNS)
        peer = min(measure_seconds(partial(run_rensa, texts, sharded), RUNS) for sharded in (False, True))
        yield Result(f"near duplicates, {name}", "s", ours, "rensa", peer, 3, True)
        build = partial(build_corpus, texts, tok=TOK, progress=False)
        whole = measure_seconds(lambda build=build: dedup_corpus(build(), 0.8, progress=False), RUNS)
        yield Result("the same, with our tokenizing", "s", whole, "rensa", peer, 0, True)
        peer = measure_seconds(
            partial(run_on_all_cores, partial(run_datatrove_signatures, mkdtemp(dir=work_directory)), texts), RUNS
        )
        yield Result(f"near duplicates, {name}", "s", ours, "datatrove, its first stage", peer, 20, True)


def measure_near_quality(data: Path, work_directory: Path) -> Iterator[Result]:
    """Each document gets a copy with up to 4% of its tokens replaced, dropped or doubled."""

    def compute_jaccard(*pair: np.ndarray) -> float:
        left, right = (set(zip(*(ids[at:].tolist() for at in range(5)), strict=False)) or {bytes(ids)} for ids in pair)
        return len(left & right) / len(left | right)

    def edit_ids(ids: np.ndarray) -> np.ndarray:
        edits = np.where(rng.random(len(ids)) < 0.04 * rng.random(), rng.integers(1, 4, len(ids)), 0)
        return np.where(edits == 1, rng.choice(ids, len(ids)), ids).repeat(np.array([1, 1, 0, 2])[edits])

    rng = np.random.default_rng(0)
    for name in "imdb", "kernel_docs":
        corpus = load_dataset(data, work_directory, name)[1]
        docs = [text.ids for text in corpus[:10_000]]
        n_real, docs = len(docs), docs + list(map(edit_ids, docs))
        duplicates = find_duplicates(write_corpus(docs, None, corpus.vocab), 0.8, progress=False)
        close = [doc for doc in range(n_real, len(docs)) if compute_jaccard(docs[doc], docs[doc - n_real]) >= 0.9]
        share = 100 * np.isin(close, duplicates.docs).mean()
        yield Result(f"{len(close):,} planted pairs at 0.9 or more, {name}", "% found", share, "the target", 99)
        lowest = min(
            compute_jaccard(docs[doc], docs[first])
            for doc, first in zip(duplicates.docs, duplicates.originals, strict=True)
        )
        yield Result(f"the least similar of {len(duplicates):,} removed, {name}", "Jaccard", lowest, "the target", 0.7)


def measure_exact_speed(data: Path, work_directory: Path) -> Iterator[Result]:
    for n_docs, size in (10**6, 300), (10**7, 30):
        corpus = Corpus(generate_corpus(data, work_directory, n_docs, size))
        assert len(dedup_corpus(corpus, progress=False)) == n_docs * 0.99
        rate = corpus.n_tokens / 1e6 / measure_seconds(partial(dedup_corpus, corpus, progress=False), RUNS)
        yield Result(f"exact duplicates, {n_docs:,} documents of {size}", "M tokens/s", rate, "the target", 300)


def run_datatrove_filter(directory: str, texts: list[str], rank: int) -> float:
    """The seconds that filtering takes, once the index is loaded."""
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter

    step = NGramsDecontFilter(directory, NGramsDecontConfig(n_grams=13), language=make_whitespace_tokenizer())
    step.hash_func = hash_string
    step.load_index_hashes()
    return measure_seconds(lambda: list(map(step.filter, make_documents(texts))))


def measure_overlap_speed(data: Path, work_directory: Path) -> Iterator[Result]:
    """datatrove gets one copy of IMDB. Its indexer needs lighteval, so it gets random hashes, which cost the same."""
    (texts, imdb), corpus = load_dataset(data, work_directory, "imdb"), write_billion_tokens(data, work_directory)[1]
    problems = pd.read_json(data / "gsm8k.jsonl.gz", lines=True)
    benchmark = build_corpus([*texts[:10], *(problems.question + "\n" + problems.answer)], tok=TOK, progress=False)
    benchmark = benchmark[benchmark.lens.cumsum() <= 10**6]
    assert find_overlap(corpus, benchmark, progress=False)[:10].all()
    ours = corpus.n_tokens / 1e6 / measure_seconds(partial(find_overlap, corpus, benchmark, progress=False), RUNS)
    yield Result("overlap of 1 B tokens with 1 M", "M tokens/s", ours, "the target", 100)
    directory = mkdtemp(dir=work_directory)
    np.random.default_rng(0).integers(2**63, size=500_000).tofile(f"{directory}/gsm8k.index.hashes")
    peer = min(max(run_on_all_cores(partial(run_datatrove_filter, directory), texts)) for _ in range(RUNS))
    yield Result("overlap of 1 B tokens with 1 M", "M tokens/s", ours, "datatrove", imdb.n_tokens / 1e6 / peer, 10)


def measure_phrase_speed(data: Path, work_directory: Path) -> Iterator[Result]:
    text, corpus = write_billion_tokens(data, work_directory)
    run = partial(subprocess.run, stdout=subprocess.PIPE, check=True)  # grep stops early if it writes to /dev/null
    command = [sys.executable, "-c", "from fastai_compactlm.cli import main; main()", "grep", "-c", corpus.path]
    for phrase in "the best film", "Quentin Tarantino":
        assert len(find_phrase(corpus, phrase, progress=False)[0])
        peer = measure_seconds(partial(run, ["env", "LC_ALL=C", "grep", "-cF", phrase, text]), RUNS)
        ours = measure_seconds(partial(find_phrase, corpus, phrase, progress=False), RUNS)
        yield Result(f"{phrase!r} in 1 B tokens", "s", ours, "grep -cF", peer, 1, True)
        ours = measure_seconds(partial(run, [*command, phrase], stderr=subprocess.DEVNULL), RUNS)
        yield Result("the same by `compactlm grep -c`, with its start", "s", ours, "grep -cF", peer, 1, True)


def prepare_dedup(path: Path, near: float | None) -> Callable[[], object]:
    corpus = Corpus(path)
    dedup_corpus(corpus[np.r_[:20, :20]], near, progress=False)
    dedup_corpus(write_corpus([[1] * 9, [1] * 10], None, corpus.vocab), near, progress=False)
    return partial(dedup_corpus, corpus, near, progress=False)


def measure_scaling(data: Path, work_directory: Path) -> Iterator[Result]:
    for near, limit in (None, 32), (0.8, 200):
        what, times = "near" if near else "exact", []
        for n_docs, kind in (10**6, "distinct"), (10**7, "distinct"), (10**6, "near copies" if near else "copies"):
            path = generate_corpus(data, work_directory, n_docs, 30, kind)
            size = measure_peak_mb(prepare_dedup, path, near) * 1e6 / n_docs
            yield Result(f"{what}, {n_docs:,} {kind}", "bytes a document", size, "the target", limit, 1, True)
            times.append(measure_seconds(prepare_dedup(path, near)) * 1e6 / n_docs)
        yield Result(f"{what}, 10 M documents", "µs each", times[1], "1 M documents", times[0], 0.5, True)
        yield Result(f"{what}, 1 M {kind} of one", "µs each", times[2], "1 M distinct", times[0], 0, True)


def run(data: Path, work_directory: Path) -> Iterator[Result]:
    for section in (
        measure_near_speed,
        measure_near_quality,
        measure_exact_speed,
        measure_overlap_speed,
        measure_phrase_speed,
        measure_scaling,
    ):
        yield from section(data, work_directory)
