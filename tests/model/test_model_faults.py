"""Ids that mean something else, leaks, and probes that change a model: all through the public names."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from fastai.data.core import DataLoaders
from tiny_models import N_VOCAB, random_docs, tiny_lm
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fastai_compactlm.all import (
    CorpusError,
    PackCollator,
    PackedDataLoader,
    SmallGPT,
    StreamLMDataLoader,
    Vocab,
    build_corpus,
    causal_lm_learner,
    embed_corpus,
    generate_batch,
    score_continuations,
    write_corpus,
)

GPT2, BERT, MINILM = "distilbert/distilgpt2", "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The cat sat on the mat.", "A dog ran to the house, and barked."] * 4


def make_loaders(corpus, seq_len=32, kind=PackedDataLoader):
    return DataLoaders(kind(corpus, 2, seq_len), kind(corpus, 2, seq_len), device="cpu")


def make_id_corpus(lens=(5, 9, 3, 12, 7, 6)):
    return write_corpus(random_docs(lens), None, Vocab(map(str, range(N_VOCAB)), eos="0"))


@pytest.fixture(scope="module")
def saved_gpt2(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpt2")
    tiny_lm("gpt2", vocab_size=50257).save_pretrained(directory)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def corpora():
    tokenizers = {"gpt2": dict(tok=GPT2), "bert": dict(tok=BERT, eos="[SEP]"), "words": {}, "bytes": dict(tok="bytes")}
    return {name: build_corpus(TEXTS, progress=False, **options) for name, options in tokenizers.items()}


CALLS = {
    "learner": lambda model, corpus, path: causal_lm_learner(make_loaders(corpus), model),
    "collator": lambda model, corpus, path: PackCollator(corpus.vocab.eos_id, hf=model)(list(corpus)),
    "embed": lambda model, corpus, path: embed_corpus(model, corpus, path / "vectors.npy", progress=False),
    "embed texts": lambda model, corpus, path: embed_corpus(model, list(corpus), path / "list.npy", progress=False),
    "generate": lambda model, corpus, path: generate_batch(model, None, [corpus[0]], 2),
    "score": lambda model, corpus, path: score_continuations(model, None, corpus[0], [corpus[1]]),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_call_refuses_another_tokenizers_ids_with_the_remedy(call, saved_gpt2, corpora, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved_gpt2)
    for name in ("bert", "words", "bytes"):
        with pytest.raises(CorpusError, match=f"another vocab.*tok='{saved_gpt2}'"):
            CALLS[call](model, corpora[name], tmp_path)
    assert CALLS[call](model, corpora["gpt2"], tmp_path) is not None


def test_a_model_by_name_and_a_wrong_tok_are_checked_too(corpora, saved_gpt2, tmp_path):
    with pytest.raises(CorpusError, match=f"tok='{GPT2}'"):
        causal_lm_learner(make_loaders(corpora["bert"]), GPT2)
    with pytest.raises(CorpusError, match=f"tok='{MINILM}'"):
        embed_corpus(AutoModel.from_pretrained(MINILM), corpora["words"], tmp_path / "vectors.npy")
    with pytest.raises(CorpusError, match="tok has another vocab"):
        generate_batch(AutoModelForCausalLM.from_pretrained(saved_gpt2), BERT, ["The cat"])


def test_added_tokens_an_untrained_model_and_tiktokens_spelling_fit(saved_gpt2, corpora):
    model, tok = AutoModelForCausalLM.from_pretrained(saved_gpt2), AutoTokenizer.from_pretrained(saved_gpt2)
    tiktoken, letters = pytest.importorskip("tiktoken"), bytes_to_unicode()
    byte_of = {letter: byte for byte, letter in letters.items()}
    ranks = {bytes(map(byte_of.get, token)): number for token, number in tok.get_vocab().items() if number < 50256}
    same = tiktoken.Encoding("same", pat_str=r" ?\w+|.", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256})
    assert causal_lm_learner(make_loaders(build_corpus(TEXTS, tok=same)), model).model is model
    tok.add_tokens(["<tool>"])
    dls = make_loaders(build_corpus(TEXTS, tok=tok))
    with pytest.raises(CorpusError, match=r"resize_token_embeddings\(50258\)"):
        causal_lm_learner(dls, model)
    model.resize_token_embeddings(len(tok), mean_resizing=False)
    assert causal_lm_learner(dls, model).model is model
    untrained = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(saved_gpt2))
    assert causal_lm_learner(make_loaders(corpora["words"]), untrained).model is untrained


def test_a_trained_model_remembers_its_vocab(corpora, tmp_path):
    learn = causal_lm_learner(make_loaders(corpora["bytes"]), tiny_lm("gpt2", vocab_size=256))
    for call in (learn.validate, learn.get_preds, learn.show_results):
        with pytest.raises(CorpusError, match="another vocab"):
            call(dl=make_loaders(corpora["words"]).valid)
    learn.fit(1)
    learn.save_pretrained(tmp_path)
    for model in (learn.model, tmp_path):
        assert causal_lm_learner(make_loaders(corpora["bytes"]), model)
        with pytest.raises(CorpusError, match="another vocab"):
            causal_lm_learner(make_loaders(corpora["words"]), model)


def test_packed_rows_after_streams_are_isolated():
    corpus = make_id_corpus()
    learn = causal_lm_learner(make_loaders(corpus, kind=StreamLMDataLoader), model := tiny_lm("llama"))
    expected = causal_lm_learner(make_loaders(corpus), model).validate()[0]
    assert learn.validate(dl=make_loaders(corpus).valid)[0] == pytest.approx(expected)
    expected = causal_lm_learner(make_loaders(corpus), model := tiny_lm("bloom")).validate()[0]
    assert causal_lm_learner(learn.dls, model).validate(dl=make_loaders(corpus).valid)[0] == pytest.approx(expected)


def test_embedding_follows_a_sentence_transformers_files(tmp_path):
    model, tok = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    actual = embed_corpus(model, TEXTS[:2], tmp_path / "hub.npy", progress=False)
    np.testing.assert_allclose(np.linalg.norm(actual, axis=1), 1, atol=1e-5)
    (directory := tmp_path / "model" / "1_Pooling").mkdir(parents=True)
    model.save_pretrained(directory.parent), tok.save_pretrained(directory.parent)
    steps = [{"path": path, "type": f"models.{kind}"} for path, kind in [("", "Transformer"), ("1_Pooling", "Pooling")]]
    (directory.parent / "modules.json").write_text(json.dumps(steps))
    (directory.parent / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    (directory / "config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    with pytest.warns(UserWarning, match="max_len=6"):
        actual = embed_corpus(
            AutoModel.from_pretrained(directory.parent), TEXTS[:2], tmp_path / "own.npy", progress=False
        )
    expected = model(**tok(TEXTS[:2], truncation=True, max_length=6, return_tensors="pt")).last_hidden_state[:, 0]
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    (directory.parent / "modules.json").write_text(json.dumps([*steps, {"path": "2_Dense", "type": "models.Dense"}]))
    with pytest.raises(ValueError, match="Dense"):
        embed_corpus(AutoModel.from_pretrained(directory.parent), TEXTS, tmp_path / "dense.npy")


def test_embedding_with_weights_offloaded_to_disk(tmp_path):
    device_map = {"embeddings": "disk", "encoder": "disk", "pooler": "cpu"}
    model = AutoModel.from_pretrained(MINILM, device_map=device_map, offload_folder=tmp_path / "offload")
    expected = embed_corpus(AutoModel.from_pretrained(MINILM), TEXTS[:2], tmp_path / "plain.npy", progress=False)
    np.testing.assert_allclose(embed_corpus(model, TEXTS[:2], tmp_path / "v.npy", progress=False), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_the_collator_refuses_a_model_that_would_leak(kind):
    with pytest.raises(ValueError, match="would leak"):
        PackCollator(0, hf=tiny_lm(kind))


def test_a_model_that_ignores_positions_gets_a_mask():
    model, docs = tiny_lm("mpt"), random_docs([9, 20, 5])
    alone = torch.cat([model(torch.tensor([[*ids, 0]])).logits[0] for ids in docs])
    torch.testing.assert_close(model(**PackCollator(0, hf=model)(docs)).logits[0], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind, limit", [("doge", 16), ("phi3", 30)])
def test_a_model_that_changes_with_the_rows_length_is_kept_below_it(kind, limit):
    with pytest.raises(ValueError, match=f"seq_len={limit} or less"):
        causal_lm_learner(make_loaders(make_id_corpus(), 32), tiny_lm(kind))
    with pytest.raises(ValueError, match=f"seq_len={limit} or less"):
        PackCollator(0, hf=tiny_lm(kind))(list(make_id_corpus()))
    assert causal_lm_learner(make_loaders(make_id_corpus(), limit), tiny_lm(kind))


@pytest.fixture
def flash(monkeypatch):
    """transformers' own FlashAttention path, over kernels that are as strict as the real ones."""

    def kernel(query, key, value, softmax_scale=None, causal=True):
        assert query.dtype == torch.bfloat16, "FlashAttention only supports fp16 and bf16"
        parts = (part.transpose(1, 2) for part in (query, key, value))
        options = dict(is_causal=causal, scale=softmax_scale, enable_gqa=True)
        return torch.nn.functional.scaled_dot_product_attention(*parts, **options).transpose(1, 2)

    def flash_forward(query, key, value, attention_mask, position_ids=None, cu_seq_lens_q=None, **options):
        assert attention_mask is None or attention_mask.ndim == 2, "an index is out of bounds"
        starts = []
        if cu_seq_lens_q is not None:
            assert len(query) == 1
            starts = cu_seq_lens_q[1:-1].tolist()
        elif position_ids is not None and len(query) == 1:
            starts = (position_ids[0] == 0).nonzero().flatten()[1:].tolist()
        segments = zip(*(part.tensor_split(starts, 1) for part in (query, key, value)), strict=True)
        return torch.cat([kernel(*segment, options["softmax_scale"]) for segment in segments], 1)

    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", flash_forward)
    model = tiny_lm("llama", scale=0.05)
    model.config._attn_implementation = "flash_attention_2"
    return model


def test_flash_attention_gets_isolated_batches_though_it_could_not_run_when_probed(flash):
    docs, collate = random_docs([9, 20, 5, 14, 11]), PackCollator(0, 32, hf=flash, strategy="whole")
    batch, plain = collate(docs), tiny_lm("llama", scale=0.05)
    actual = flash.bfloat16()(**batch).logits.flatten(0, 1).float()
    segments = batch["input_ids"].flatten().tensor_split((batch["position_ids"].flatten() == 0).nonzero().flatten()[1:])
    torch.testing.assert_close(actual, torch.cat([plain(ids[None]).logits[0] for ids in segments]), atol=0.02, rtol=0)
    assert flash.config._attn_implementation == "flash_attention_2"


def test_a_flash_attention_model_trains_while_still_in_float32(flash):
    expected = causal_lm_learner(make_loaders(make_id_corpus()), tiny_lm("llama", scale=0.05))
    for learn in (actual := causal_lm_learner(make_loaders(make_id_corpus()), flash), expected):
        learn.fit(1)
    assert list(actual.final_record) == pytest.approx(list(expected.final_record), rel=1e-4)


@pytest.mark.parametrize("make_data", [list, Dataset.from_list])
def test_trainer_does_not_drop_the_masks(make_data, tmp_path):
    rows = [{"input_ids": ids, "completion_mask": [0] * 4 + [1] * 3, "source": "a"} for ids in random_docs([7] * 4)]
    model, arguments = tiny_lm("llama"), transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    [batch] = transformers.Trainer(model, arguments, PackCollator(0, hf=model), make_data(rows)).get_train_dataloader()
    assert (batch["labels"] != -100).sum() == 4 * (3 + 1)


PROBES = [
    lambda model: causal_lm_learner(make_loaders(make_id_corpus()), model).validate(),
    lambda model: PackCollator(0, hf=model),
    lambda model: score_continuations(model, None, [1, 2, 3], [[4, 5]]),
]


@pytest.mark.parametrize("first_call", PROBES)
def test_a_first_call_inside_autocast_leaves_the_model_as_it_was(first_call):
    model, x = tiny_lm("llama", scale=0.02), torch.tensor([[1, 2, 3, 4]])
    with torch.autocast("cpu"):
        expected = copy.deepcopy(model)(x).logits
        first_call(model)
        assert torch.equal(model(x).logits, expected)


@pytest.mark.parametrize("first_call", PROBES)
def test_tf32_set_the_new_way(first_call, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_mps", False)
    assert first_call(tiny_lm("llama")) is not None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_probed_without_compiling(in_place):
    graphs, model = [], SmallGPT(N_VOCAB, 32, width=16) if in_place else tiny_lm("llama")
    options = dict(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    model = model.compile(**options) or model if in_place else torch.compile(model, **options)
    assert causal_lm_learner(make_loaders(make_id_corpus()), model).model is model and not graphs
