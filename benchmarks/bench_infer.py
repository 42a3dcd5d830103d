"""Scoring, generating, embedding and token-budget batches, beside the usual ways of doing them. All in float32."""

import copy
from collections.abc import Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from fastai.text.all import Pad_Chunk, SortedDL, TensorText
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import Result, measure_seconds, read_frame
from benchmarks.peak import measure_peak_mb
from fastai_compactlm.infer.embedding import embed_corpus
from fastai_compactlm.infer.evaluation import score_continuations
from fastai_compactlm.infer.generation import generate_batch
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.budget import TokenBudgetDataLoader

LMS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
N_NEW = 20


@cache
def load_model(name):
    model = AutoModelForCausalLM.from_pretrained(LMS[name], dtype=torch.float32)
    tok = AutoTokenizer.from_pretrained(LMS[name])
    score_continuations(model, tok, "Page the weights in", [" and probe the model."])
    return model, tok


def take_excerpts(tok, texts, lens):
    """The start of a different text for each length."""
    docs = (tok(text[:6000], verbose=False).input_ids for text in texts)
    return [next(doc for doc in docs if len(doc) >= n)[:n] for n in lens]


def time_call(function):
    """The seconds that one run takes, and its result."""
    results = []
    return measure_seconds(lambda: results.append(function())), results[0]


def compare_with_fastest(what, ours, peers, target=1.0) -> Iterator[Result]:
    """Yield the time of `ours` beside that of the fastest of `peers`. All run once, and must give the same result."""
    (elapsed, actual), times = time_call(ours), {}
    for name, peer in peers.items():
        times[name], expected = time_call(peer)
        if not (actual == expected if isinstance(actual, list) else np.allclose(actual, expected, atol=1e-3, rtol=0)):
            raise AssertionError(f"{what}: {name} gave another result")
    fastest = min(times, key=times.get)
    yield Result(what, "s", elapsed, fastest, times[fastest], target, lower_is_better=True)


def _score_with_cache(model, start, cache, continuations):
    logits = model(continuations[:, :-1], cache=cache).logits
    logits = torch.cat([start.logits.expand(len(continuations), -1, -1), logits], 1)
    return logits.log_softmax(-1).gather(2, continuations[..., None])[..., 0]


@torch.inference_mode()
def score_duplicated(model, prefix, continuations):
    start = model(torch.tensor([prefix]), logits_to_keep=1)
    start.cache.batch_repeat_interleave(len(continuations))
    return _score_with_cache(model, start, start.cache, torch.tensor(continuations))


@torch.inference_mode()
def score_one_at_a_time(model, prefix, continuations):
    """The prefix still runs only once."""
    start = model(torch.tensor([prefix]), logits_to_keep=1)
    return torch.cat(
        [_score_with_cache(model, start, copy.deepcopy(start.cache), torch.tensor([e])) for e in continuations]
    )


def score_ours(model, prefix, continuations):
    return torch.stack(score_continuations(model, None, prefix, continuations))


def make_scoring_job(score, name, prefix, continuations):
    return partial(score, load_model(name)[0], prefix, continuations)


def measure_scoring(name, texts) -> Iterator[Result]:
    prefix, *continuations = take_excerpts(load_model(name)[1], texts, [512] + [8] * 64)
    what, inputs = f"{name}: score 64 continuations of 8 tokens after 512", (name, prefix, continuations)
    scores = {"duplicated cache": score_duplicated, "one at a time": score_one_at_a_time}
    peers = {peer_name: make_scoring_job(score, *inputs) for peer_name, score in scores.items()}
    yield from compare_with_fastest(what, make_scoring_job(score_ours, *inputs), peers, 2)


def measure_scoring_memory(name, texts) -> Iterator[Result]:
    prefix, *continuations = take_excerpts(load_model(name)[1], texts, [512] + [8] * 64)
    ours, peer = (
        measure_peak_mb(make_scoring_job, score, name, prefix, continuations)
        for score in (score_ours, score_duplicated)
    )
    yield Result(f"{name}: scoring's extra memory", "MB", ours, "duplicated cache", peer, 20, True)


def generate_padded(model, prompts, bs):
    """Left-padded batches of `bs` prompts, sorted by length."""
    order, new = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
    for batch in (order[start : start + bs] for start in range(0, len(order), bs)):
        width = len(prompts[batch[-1]])
        x = torch.tensor([[-1] * (width - len(prompts[n])) + prompts[n] for n in batch])
        output = model.generate(x.relu(), attention_mask=(x >= 0).long(), max_new_tokens=N_NEW, pad_token_id=0)
        new |= zip(batch, output[:, width:].tolist(), strict=True)
    eos = model.generation_config.eos_token_id
    return [new[n][: [*new[n], eos].index(eos)] for n in range(len(prompts))]


def measure_generation(name, what, prompts, batch_sizes=(64,), target=1.0) -> Iterator[Result]:
    model, tok = load_model(name)
    ours = partial(generate_batch, model, tok, prompts, N_NEW, return_ids=True)
    peers = {f"generate, sorted batches of {bs}": partial(generate_padded, model, prompts, bs) for bs in batch_sizes}
    yield from compare_with_fastest(f"{name}: {N_NEW} new tokens for {what}", ours, peers, target)


def measure_batches(name, texts) -> Iterator[Result]:
    tok = load_model(name)[1]
    mixed = take_excerpts(tok, texts, np.random.default_rng(0).integers(3, 129, 64))
    yield from measure_generation(name, "64 prompts of 3 to 128", mixed, (16, 32, 64))
    yield from measure_generation(name, "64 prompts of 32", take_excerpts(tok, texts, [32] * 64))


def measure_special_cases(name, texts) -> Iterator[Result]:
    shared, *suffixes = take_excerpts(load_model(name)[1], texts, [300, *range(4, 20)])
    cases = {
        "one prompt": suffixes[:1],
        "16 prompts that share 300 tokens": [shared + suffix for suffix in suffixes],
        "2 prompts of 900": take_excerpts(load_model(name)[1], texts, [900, 900]),
    }
    for what, prompts in cases.items():
        yield from measure_generation(name, what, prompts)


def measure_embedding(cases, work_directory) -> Iterator[Result]:
    """Ours is timed from strings too, so it includes tokenizing, hashing the weights and writing the file."""
    from sentence_transformers import SentenceTransformer

    model, tok, names = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER), count()
    sentences = SentenceTransformer(ENCODER, device="cpu")

    def embed_texts(texts):
        return embed_corpus(model, texts, work_directory / f"{next(names)}.npy", 256, tok=tok, progress=False)

    embed_texts(["Warm up."]), sentences.encode(["Warm up."])
    for what, texts in cases.items():
        peers = {"sentence-transformers": partial(sentences.encode, texts)}
        yield from compare_with_fastest(f"embed {what}", partial(embed_texts, texts), peers)


def measure_budget_loader(what, texts) -> Iterator[Result]:
    corpus = build_corpus(texts, progress=False)
    items, lens = [(TensorText(text.ids.astype(np.int64)),) for text in corpus], corpus.lens.tolist()
    ours = TokenBudgetDataLoader(corpus, 64 * int(corpus.lens.mean()), shuffle=True, pad_id=1, side=72)
    peer = SortedDL(items, res=lens, bs=64, shuffle=True, before_batch=Pad_Chunk(), num_workers=0)
    rates = [corpus.n_tokens / 1e6 / measure_seconds(lambda dl=dl: sum(1 for _ in dl), 2) for dl in (ours, peer)]
    yield Result(f"token-budget batches of {what}", "M tokens/s", rates[0], "SortedDL", rates[1], 2)


def load_embedding_cases(data):
    passages = [
        part for text in read_frame(data, "imdb").text[:400] for part in text.split("<br /><br />") if part.strip()
    ]
    return {
        "500 paragraphs of IMDB": passages[:500],
        "2,000 sentences": read_frame(data, "rotten_tomatoes").text[:2000].tolist(),
        "100 long technical documents": read_frame(data, "kernel_docs").text[:100].tolist(),
        "10 sentences": read_frame(data, "rotten_tomatoes").text[:10].tolist(),
    }


def run(data: Path, work_directory: Path) -> Iterator[Result]:
    texts = read_frame(data, "imdb").text.tolist()
    for name in LMS:
        yield from measure_scoring(name, texts)
        yield from measure_scoring_memory(name, texts)
        yield from measure_batches(name, texts)
    yield from measure_special_cases("distilgpt2", read_frame(data, "kernel_docs").text.tolist())
    yield from measure_embedding(load_embedding_cases(data), work_directory)
    yield from measure_budget_loader("IMDB", texts)
    yield from measure_budget_loader("one-line documents", read_frame(data, "rotten_tomatoes").text.tolist() * 10)
