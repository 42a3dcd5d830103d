"""Small random models of real architectures, and the plain ways of using them that our results must equal."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from fastai_compactlm.model.masks import causal_mask

N_VOCAB = 97
SIZES = dict(
    vocab_size=N_VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=400,
)
GPT_SIZES = dict(vocab_size=N_VOCAB, n_embd=32, n_layer=2, n_head=4, n_positions=400)
MIXED = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=20)
LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[4.0] * 4)
CONFIGS = {
    "gpt2": GPT_SIZES,
    "llama": SIZES,
    "mistral": SIZES | dict(sliding_window=20),
    "mixtral": SIZES | dict(num_local_experts=4),
    "qwen2": SIZES | MIXED | dict(use_sliding_window=True),
    "qwen3": SIZES,
    "granite": SIZES | dict(logits_scaling=4.0, attention_multiplier=0.5, embedding_multiplier=2.0),
    "cohere": SIZES | dict(logit_scale=0.25),
    "doge": SIZES | dict(keep_window_size=16),
    "mpt": dict(vocab_size=N_VOCAB, d_model=32, n_layers=2, n_heads=4, max_seq_len=400),
    "gemma": SIZES,
    "gemma2": SIZES | MIXED | dict(attn_logit_softcapping=0.5, final_logit_softcapping=3.0),
    "gemma3_text": SIZES | MIXED,
    "opt": dict(SIZES, ffn_dim=48, word_embed_proj_dim=32, init_std=0.2),
    "gptj": GPT_SIZES | dict(rotary_dim=4),
    "phi3": SIZES | dict(rope_parameters=LONG_ROPE, original_max_position_embeddings=30),
    "bloom": dict(vocab_size=N_VOCAB, hidden_size=32, n_layer=2, n_head=4),
    "mamba": dict(vocab_size=N_VOCAB, hidden_size=32, num_hidden_layers=2, state_size=4),
    "qwen3_5_text": SIZES
    | dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8)
    | dict(linear_num_key_heads=2, linear_num_value_heads=2),
    "lfm2": SIZES | dict(layer_types=["conv", "full_attention"]),
}


def tiny_lm(kind, attention=None, scale=0.2, **changes):
    """The weights are larger than usual, so that every token depends clearly on its context."""
    torch.manual_seed(0)
    tokens = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    config = AutoConfig.for_model(kind, **{**CONFIGS[kind], **tokens, "initializer_range": scale, **changes})
    attention = attention or ("eager" if kind == "gemma2" else None)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


class PlainLM(nn.Module):
    """One attention layer, which can be told to misuse `pos` in either way."""

    def __init__(self, n_positions=64, masks=True, restarts=True):
        super().__init__()
        self.masks, self.restarts = masks, restarts
        self.tokens, self.positions = nn.Embedding(N_VOCAB, 16), nn.Embedding(n_positions, 16)
        self.mix, self.drop, self.head = nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, N_VOCAB)

    def states(self, x, pos):
        plain = torch.arange(x.shape[1]).expand(x.shape)
        h = self.tokens(x) + self.positions(pos if self.restarts else plain)
        mask = causal_mask(pos if self.masks else plain, h.dtype)[:, 0]
        return h + self.drop(self.mix(nn.functional.scaled_dot_product_attention(h / 4, h, h, mask)))

    def forward(self, x, pos):
        return self.head(self.states(x, pos))


def random_docs(lens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(N_VOCAB, (n,), generator=generator).tolist() for n in lens]


@torch.no_grad()
def logits_alone(model, ids):
    x = torch.tensor([ids])
    return model(x, torch.arange(len(ids))[None])[0] if isinstance(model, PlainLM) else model(x).logits[0]


def scores_alone(model, prefix, ending):
    log_probs = logits_alone(model, prefix + ending[:-1])[-len(ending) :].float().log_softmax(-1)
    return log_probs[range(len(ending)), ending]


def generate_alone(model, prompt, n, eos=None):
    x = torch.tensor([prompt])
    options = dict(max_new_tokens=n, do_sample=False, eos_token_id=eos, pad_token_id=0)
    new = model.generate(x, attention_mask=torch.ones_like(x), **options)[0, len(prompt) :].tolist()
    return new[:-1] if eos and new[-1] in eos else new
