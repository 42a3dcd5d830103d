import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, language_model_learner, load_learner
from tiny_models import tiny_lm
from transformers import AutoTokenizer

from fastai_compactlm.all import (
    CompactTextDataLoaders,
    CorpusError,
    build_corpus,
    causal_lm_learner,
    embed_corpus,
    generate_batch,
    score_continuations,
)
from fastai_compactlm.model.small_gpt import SmallGPT

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def make_learner(texts, make_model, tok=None):
    corpus = build_corpus(texts, tok=tok, progress=False)
    dls = CompactTextDataLoaders.from_corpus(corpus, bs=4, seq_len=32, packed=True, seed=0)
    return corpus, causal_lm_learner(dls, make_model(len(corpus.vocab)))


def test_a_learner_answers_as_its_model_and_tokenizer_do_even_after_export(paragraphs, tmp_path):
    tok = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    corpus, learn = make_learner(paragraphs[:40], lambda n: tiny_lm("llama", vocab_size=n), tok)
    learn.export(tmp_path / "model.pkl")
    prompts, model = ["The statement", "A class is defined by"], learn.model
    expected = embed_corpus(model, paragraphs[:5], tmp_path / "model.npy", tok=tok, progress=False)
    for index, each in enumerate([learn, load_learner(tmp_path / "model.pkl")]):
        assert generate_batch(each, None, prompts, 4) == generate_batch(model, tok, prompts, 4)
        actual = score_continuations(each, None, "If the", prompts)
        torch.testing.assert_close(actual, score_continuations(model, tok, "If the", prompts))
        assert np.array_equal(embed_corpus(each, corpus[:5], tmp_path / f"{index}.npy", progress=False), expected)
    learn.export(tmp_path / "again.pkl")


@pytest.mark.parametrize("kind", ["transformers", "plain", "lstm"])
def test_word_learners_tokenize_as_they_were_trained(paragraphs, tmp_path, kind):
    make = {"plain": lambda n: SmallGPT(n, 32)}.get(kind, lambda n: tiny_lm("gpt2", vocab_size=n + 9))
    corpus, learn = make_learner(paragraphs[:80], make)
    if kind == "lstm":
        dls = CompactTextDataLoaders.from_df(pd.DataFrame({"text": paragraphs[:80]}), text_col="text", is_lm=True, bs=4)
        config = awd_lstm_lm_config | dict(emb_sz=8, n_hid=8, n_layers=1)
        learn = language_model_learner(dls, AWD_LSTM, config=config, pretrained=False)
    vocab = learn.dls.vocab
    ids = [vocab.index(token) for token in "xxbos xxmaj the statement is not".split()]
    [actual] = score_continuations(learn, None, "The statement", [" is not"])
    with torch.no_grad():
        getattr(learn.model.eval(), "reset", lambda: None)()
        x = torch.tensor([ids[:-1]])
        logits = learn.model(x) if kind == "plain" else learn.model(x)[0]
    torch.testing.assert_close(actual, logits[0, -2:].log_softmax(1)[[0, 1], ids[-2:]])
    [new] = generate_batch(learn, None, [ids[:4]], 3, return_ids=True)
    assert generate_batch(learn, None, ["The statement"], 3) == [" ".join(vocab[index] for index in new)]
    together = embed_corpus(learn, ["The statement is not", "The"], tmp_path / "two.npy", progress=False)
    np.testing.assert_allclose(together[1:], embed_corpus(learn, [ids[:3]], tmp_path / "one.npy"), atol=1e-5)
    with pytest.raises(CorpusError, match="another vocab"):
        embed_corpus(learn, build_corpus(paragraphs[100:120], progress=False), tmp_path / "other.npy")
