"""The peer of `bench_pretraining`: GPT-2 in a plain PyTorch loop, with nanoGPT's recipe. It prints its validation loss.

That recipe is random windows of one token array, no biases, a tied output layer, scaled residual projections, fused
AdamW with betas (0.9, 0.95) and a decay of 0.1 on matrices, clipping at 1, and a warmup followed by a cosine to a tenth
of the peak."""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

SEQ_LEN = 256


class Block(nn.Module):
    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        self.head_count = max(4, width // 64)
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*shape, bias=False) for shape in shapes)
        for layer in (self.qkv, self.up):
            nn.init.normal_(layer.weight, std=0.02)
        for layer in (self.out, self.down):
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * layer_count))

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(self.norms[0](hidden)).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.norms[1](hidden))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.tokens, self.positions = (nn.Parameter(0.02 * torch.randn(size, width)) for size in (vocab_size, SEQ_LEN))
        blocks = [Block(width, layer_count) for _ in range(layer_count)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of `windows`, which have the shape `(rows, SEQ_LEN + 1)`."""
        logits = self.body(functional.embedding(windows[:, :-1], self.tokens) + self.positions) @ self.tokens.T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train_model(model: GPT, tokens: Tensor, peak_lr: float, row_count: int, token_count: int) -> None:
    weights, windows = list(model.parameters()), tokens.unfold(0, SEQ_LEN + 1, 1)
    groups = [
        {"params": [each for each in weights if each.ndim == ndim], "weight_decay": 0.1 * (ndim - 1)} for ndim in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    step_count = math.ceil(token_count / (row_count * SEQ_LEN))
    warmup = math.ceil(step_count / 10)
    for step in range(step_count):
        cosine = 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (step_count - warmup))
        for group in optimizer.param_groups:
            group["lr"] = peak_lr * ((step + 1) / warmup if step < warmup else cosine)
        model(windows[torch.randint(len(windows), (row_count,))]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def main(directory: str, vocab_size: str, width: str, layer_count: str, lr: str, *counts: str) -> None:
    torch.manual_seed(0)
    train, valid = (
        torch.from_numpy(np.load(Path(directory, f"{name}.npy")).astype(np.int64)) for name in ("train", "valid")
    )
    model = GPT(int(vocab_size), int(width), int(layer_count))
    train_model(model, train, float(lr), *map(int, counts))
    windows = valid.unfold(0, SEQ_LEN + 1, SEQ_LEN)
    with torch.no_grad():
        print(sum(model(batch).item() * len(batch) for batch in windows.split(16)) / len(windows))
    torch.save(model.state_dict(), Path(directory, "plain.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
