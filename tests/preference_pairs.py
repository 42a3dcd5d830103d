"""Small corpora of pairs, and the preference losses as their papers write them, on documents run alone."""

import numpy as np
import torch
from fastai.data.core import DataLoaders
from tiny_models import N_VOCAB, PlainLM
from torch.nn.functional import logsigmoid

from fastai_compactlm.all import PackedDataLoader, Vocab
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks

VOCAB = Vocab(map(str, range(N_VOCAB)), eos="0")


def make_pairs(pair_count, seed=0):
    """Return `(prompt, chosen, rejected)` ids. Some prompts begin alike, as do some answers, and each ends in EOS."""
    rng = np.random.default_rng(seed)

    def draw_ids(low, high):
        return rng.integers(1, N_VOCAB, rng.integers(low, high)).tolist()

    system, pairs = draw_ids(9, 10), []
    for index in range(pair_count):
        prompt, start = system * (index % 2) + draw_ids(2, 14), draw_ids(0, 3)
        pairs.append((prompt, [*start, 1, *draw_ids(0, 12), 0], [*start, 2, *draw_ids(0, 12), 0]))
    return pairs


def write_pairs(pairs, has_pairs=True):
    sides = [(prompt, answer) for prompt, *answers in pairs for answer in answers]
    block = Block(
        np.concatenate([prompt + answer for prompt, answer in sides]),
        np.array([len(prompt + answer) for prompt, answer in sides]),
        learned=np.concatenate([np.arange(len(prompt + answer)) >= len(prompt) for prompt, answer in sides]),
        closed=np.ones(len(sides), bool),
        group_sizes=np.full(len(pairs), 2),
        has_pairs=has_pairs,
    )
    return write_blocks([block], None, VOCAB)


def make_loaders(pairs, bs=16, valid_pairs=None, **options):
    train = PackedDataLoader(write_pairs(pairs), bs, 64, **options)
    return DataLoaders(train, PackedDataLoader(write_pairs(valid_pairs or pairs), bs, 64))


def compute_log_prob(model, prompt, answer):
    x = torch.tensor([prompt + answer])
    logits = model(x, torch.arange(x.shape[1])[None]) if isinstance(model, PlainLM) else model(x).logits
    return logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)[range(len(answer)), answer].sum()


def compute_expected(model, reference, pairs, name="sigmoid", beta=0.1, gamma=0.5):
    """Return the mean loss, the reward accuracy and the mean margin."""
    losses, margins = [], []
    for prompt, *answers in pairs:
        totals = torch.stack([compute_log_prob(model, prompt, answer) for answer in answers])
        lengths = torch.tensor(list(map(len, answers)))
        if name in ("simpo", "orpo"):
            chosen, rejected = totals / lengths
            margins.append(beta * (chosen - rejected))
            odds = (totals / lengths).exp() / (1 - (totals / lengths).exp())
            orpo = -chosen - beta * logsigmoid((odds[0] / odds[1]).log())
            losses.append(orpo if name == "orpo" else -logsigmoid(margins[-1] - gamma))
            continue
        ratios = totals - torch.stack([compute_log_prob(reference, prompt, answer).detach() for answer in answers])
        margins.append(beta * (ratios[0] - ratios[1]))
        ipo = (ratios[0] / lengths[0] - ratios[1] / lengths[1] - 0.5 / beta) ** 2
        losses.append({"sigmoid": -logsigmoid(margins[-1]), "hinge": (1 - margins[-1]).clamp(min=0), "ipo": ipo}[name])
    margins = torch.stack(margins).detach()
    return torch.stack(losses).mean(), (margins > 0).float().mean().item(), margins.mean().item()
