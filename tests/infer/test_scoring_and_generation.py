import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import CONFIGS, N_VOCAB, PlainLM, generate_alone, logits_alone, random_docs, scores_alone, tiny_lm
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForMaskedLM, PreTrainedTokenizerFast

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.tokenizer import TokenizerSpec
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.infer.evaluation import score_continuations
from fastai_compactlm.infer.generation import generate_batch
from fastai_compactlm.model.probe import probe_model

UNBATCHED_ARCHITECTURES = {"doge", "mpt", "phi3", "bloom", "mamba", "lfm2", "qwen3_5_text"}


@pytest.fixture(scope="module")
def gpt2():
    name = "distilbert/distilgpt2"
    return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def mistral():
    return tiny_lm("mistral")


def generate_ids(model, prompts, n, **options):
    return generate_batch(model, None, prompts, n, return_ids=True, **options)


def assert_scores(model, prefix, continuations, actual, atol=1e-4):
    for continuation, scores in zip(continuations, actual, strict=True):
        torch.testing.assert_close(scores, scores_alone(model, prefix, continuation), atol=atol, rtol=0)


@contextmanager
def record_forward_sizes(model):
    """The number of tokens in each forward pass, after the model has been probed."""
    score_continuations(model, None, [1], [[1]])
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        yield sizes


@pytest.mark.parametrize("kind", CONFIGS)
def test_every_architecture_scores_and_generates_as_it_does_alone(kind):
    model, [prefix, *continuations] = tiny_lm(kind), random_docs([25, 1, 4, 30, 2, 1])
    assert (probe_model(model).max_varlen_length >= 60) == (kind not in UNBATCHED_ARCHITECTURES)
    assert_scores(model, prefix, continuations, score_continuations(model, None, prefix, continuations, max_tokens=16))
    for prompts in (continuations, [prefix + continuation for continuation in continuations[:3]]):
        assert generate_ids(model, prompts, 6) == [generate_alone(model, prompt, 6) for prompt in prompts]


@settings(max_examples=25)
@given(st.integers(1, 150), st.lists(st.integers(1, 5) | st.integers(120, 140), max_size=5), st.integers(7, 300))
def test_scores_do_not_depend_on_max_tokens(mistral, n_prefix, lens, max_tokens):
    prefix, *continuations = random_docs([n_prefix, *lens])
    assert_scores(
        mistral, prefix, continuations, score_continuations(mistral, None, prefix, continuations, max_tokens=max_tokens)
    )


@settings(max_examples=15)
@given(st.integers(0, 30), st.lists(st.integers(1, 9) | st.integers(120, 300), max_size=7), st.integers(1, 2000))
def test_sequences_that_end_early_leave_the_others_unchanged(mistral, shared_length, lens, max_tokens):
    shared, *suffixes = random_docs([shared_length, *lens])
    prompts, eos = [shared + suffix for suffix in suffixes], list(range(0, N_VOCAB, 7))
    expected = [generate_alone(mistral, prompt, 8, eos) for prompt in prompts]
    assert generate_ids(mistral, prompts, 8, eos_id=eos, max_tokens=max_tokens) == expected


def test_real_gpt2_with_strings_ids_and_texts(gpt2, paragraphs):
    model, tok = gpt2
    prompts = [" ".join(text.split()[:n]) for text, n in zip(paragraphs, [1, 9, 40], strict=False)]
    ids = tok(prompts).input_ids
    vocab = Vocab(tok.convert_ids_to_tokens(range(len(tok))))
    mixed = [prompts[0], torch.tensor([ids[1]]), Text(ids[2], vocab)]
    assert generate_batch(model, tok, mixed, 5) == [tok.decode(generate_alone(model, doc, 5)) for doc in ids]
    assert_scores(model, ids[2], ids, score_continuations(model, tok, prompts[2], mixed), atol=1e-3)
    assert tok.pad_token is None
    with pytest.raises(CorpusError, match="Prompt 0 has another vocab"):
        generate_batch(model, tok, [Text([1], Vocab(["xxunk", "the"], tokenizer=TokenizerSpec("words")))])


def test_only_the_prefix_gets_bos_and_nothing_gets_eos(mistral):
    words = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tok = PreTrainedTokenizerFast(tokenizer_object=words)
    assert_scores(mistral, [1, 3, 4], [[4, 3]], score_continuations(mistral, tok, "a b", ["b a"]))


def test_the_prefix_runs_once(mistral):
    prefix, *continuations = random_docs([100] + [5] * 300)
    with record_forward_sizes(mistral) as sizes:
        score_continuations(mistral, None, prefix, continuations)
    assert 100 < sum(sizes) <= 100 + 300 * 4


def test_prompts_are_batched_within_max_tokens_and_stop_when_all_have_finished(mistral):
    prompts = random_docs([3, 20, 5, 18])
    with record_forward_sizes(mistral) as sizes:
        generate_ids(mistral, prompts, 10, eos_id=range(N_VOCAB), max_tokens=60)
    assert sizes == [2 * 20, 2 * 5]


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.parametrize("setting", [{"repetition_penalty": 5.0}, {"suppress_tokens": list(range(60))}])
def test_the_models_generation_config_is_followed(kind, setting):
    model, prompts = tiny_lm(kind), random_docs([3, 60])
    plain = generate_ids(model, prompts, 8)
    model.generation_config.update(**setting)
    assert plain != generate_ids(model, prompts, 8) == [generate_alone(model, prompt, 8) for prompt in prompts]
    model.generation_config.eos_token_id = eos = generate_ids(model, prompts, 8)[0][3]
    assert generate_ids(model, prompts, 8) == [generate_alone(model, prompt, 8, [eos]) for prompt in prompts]


def test_sampling_follows_the_filtered_distribution(mistral):
    probs = (logits_alone(mistral, [5, 6])[-1] / 0.7).softmax(0)
    top = probs.topk(4)
    counts = np.bincount(np.ravel(generate_ids(mistral, [[5, 6]] * 3000, 1, temperature=0.7, top_k=4, seed=0)))
    assert counts[top.indices].sum() == 3000
    np.testing.assert_allclose(counts[top.indices] / 3000, top.values / top.values.sum(), atol=0.03)


def test_a_seed_fixes_samples_whatever_the_batches(mistral):
    prompts, state = random_docs([3, 20, 9]), torch.get_rng_state()
    first = generate_ids(mistral, prompts, 8, top_p=0.9, seed=1)
    assert first == generate_ids(mistral, prompts, 8, top_p=0.9, seed=1, max_tokens=1)
    assert first != generate_ids(mistral, prompts, 8, top_p=0.9, seed=2)
    assert torch.equal(state, torch.get_rng_state())
    assert generate_ids(mistral, prompts, 8, do_sample=True) != generate_ids(mistral, prompts, 8, do_sample=True)
    for greedy in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0}, {"do_sample": False}):
        assert generate_ids(mistral, prompts, 8, **greedy) == generate_ids(mistral, prompts, 8)


def test_a_plain_module():
    model, [prefix, *continuations] = PlainLM(n_positions=20).eval(), random_docs([9, 1, 4])
    assert_scores(model, prefix, continuations, score_continuations(model, None, prefix, continuations))
    [new] = generate_ids(model, [prefix], 5)
    assert logits_alone(model, prefix + new)[8:-1].argmax(1).tolist() == new
    with pytest.raises(CorpusError, match="Prompt 1 has 21 tokens.*context of 20"):
        generate_ids(model, random_docs([3, 21]), 1)


def test_bad_input_names_the_item(mistral):
    for prompts, message in [
        ([[1], []], "Prompt 1 is empty"),
        ([[1], [2], None], "Prompt 2 is empty"),
        ([[1], [N_VOCAB]], "Prompt 1: Id 97"),
        ([[1], [1.5]], "Prompt 1: Ids must be"),
        ([[1], [1] * 401], "Prompt 1 has 401 tokens, "),
        ([[1] * 397], "Prompt 0 has 397 tokens and max_new_tokens is 5"),
        (["text"], "Strings need a tokenizer"),
    ]:
        with pytest.raises(CorpusError, match=message):
            generate_ids(mistral, prompts, 5)
    with pytest.raises(TypeError, match="not a single str"):
        generate_ids(mistral, "text", 5)
    with pytest.raises(CorpusError, match="The prefix is empty"):
        score_continuations(mistral, None, "", [[1]])
    with pytest.raises(CorpusError, match="Continuation 1 is empty"):
        score_continuations(mistral, None, [1], [[1], ""])
    assert len(generate_ids(mistral, [[1] * 396], 5)[0]) == 5 and generate_ids(mistral, [[1]], 0) == [[]]


def test_an_encoder_is_refused_by_name():
    bert = BertForMaskedLM(BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
    with pytest.raises(ValueError, match="BertForMaskedLM is not causal"):
        score_continuations(bert, None, [1, 2], [[3, 4]])


def test_half_precision_takes_the_fast_path():
    model, [prefix, *continuations] = tiny_lm("llama").bfloat16(), random_docs([25, 3, 4])
    with record_forward_sizes(model) as sizes:
        actual = score_continuations(model, None, prefix, continuations)
    assert sizes == [25 + 2 + 3]
    assert_scores(model, prefix, continuations, actual, atol=0.15)
    assert list(map(len, generate_ids(model, [prefix + continuation for continuation in continuations], 4))) == [4, 4]


def test_the_model_is_unchanged_after_threads_and_errors():
    model, prompts = tiny_lm("gpt2"), random_docs([5, 9])
    expected = generate_ids(model, prompts, 5)
    model.train()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: generate_ids(model, prompts, 5), range(6))) == [expected] * 6
    with model.lm_head.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generate_ids(model, prompts, 5)
    assert model.config._attn_implementation == "sdpa"
    assert all(part.training and "forward" not in vars(part) for part in model.modules())


def test_rules_of_the_generation_config_do_not_count_padding():
    model, prompts = tiny_lm("llama"), random_docs([2, 30])
    eos = generate_ids(model, prompts, 1)[0]
    model.generation_config.update(min_length=6, eos_token_id=eos)
    expected = [generate_alone(model, prompt, 8, eos) for prompt in prompts]
    assert expected[0] and generate_ids(model, prompts, 8) == expected


def test_a_plain_module_samples_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert len(generate_ids(PlainLM(), [[1, 2]], 5, temperature=0.8, seed=0)[0]) == 5
