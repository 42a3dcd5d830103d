"""`evaluate_corpus` against each document run alone through the plain model."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import N_VOCAB, PlainLM, logits_alone, random_docs, tiny_lm

from fastai_compactlm.all import (
    CompactTextDataLoaders,
    CorpusError,
    SmallGPT,
    Text,
    TrainBPE,
    Vocab,
    build_corpus,
    causal_lm_learner,
    evaluate_corpus,
    write_corpus,
)
from fastai_compactlm.core.vocab import TokenByteCounter
from fastai_compactlm.infer.evaluation import Evaluation, plan_windows
from fastai_compactlm.job.settings import Job
from fastai_compactlm.job.setup import prepare_job

VOCAB = Vocab(map(str, range(N_VOCAB)), eos="0")


def compute_losses(model, text, seq_len=10**6, stride=None, eos=True):
    """The loss of each target, given the tokens since the start of the first window that holds it."""
    ids, learned = list(text), [True] * len(text) if text.learned is None else text.learned.tolist()
    if eos and ids and not text.closed:
        ids, learned = [*ids, text.vocab.eos_id], [*learned, learned[-1]]
    losses = {}
    for start in range(0, len(ids) - 1, stride or seq_len):
        log_probs = logits_alone(model, ids[start:-1][:seq_len]).log_softmax(-1)
        for index, row in enumerate(log_probs, start + 1):
            losses.setdefault(index, -row[ids[index]].item())
    return [loss for index, loss in losses.items() if learned[index]]


def make_edge_case_corpus():
    prefix, *docs = random_docs([12, 30, 7, 1, 0, 20, 21, 9, 15])
    texts = [Text(ids, VOCAB) for ids in docs[:4]]
    texts += [Text(prefix + ids, VOCAB, np.arange(12 + len(ids)) > 14) for ids in docs[4:6]]
    texts += [Text(docs[6], VOCAB, closed=True), Text(docs[7], VOCAB, np.arange(15) // 4 % 2 == 0)]
    return write_corpus(texts, None, compress=True)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "phi3", "bloom", "mamba", "router", "plain"])
@pytest.mark.parametrize("windows", [{}, {"seq_len": 8, "stride": 8}, {"seq_len": 8, "stride": 3}], ids=str)
def test_the_loss_is_that_of_each_document_alone(kind, windows):
    special = {"plain": lambda: PlainLM().eval(), "router": lambda: tiny_lm("mixtral", output_router_logits=True)}
    model, corpus = special.get(kind, lambda: tiny_lm(kind))(), make_edge_case_corpus()
    expected = [loss for text in corpus for loss in compute_losses(model, text, **windows)]
    result = evaluate_corpus(model.train(), corpus, **windows)
    assert (result.n_targets, result.n_docs) == (len(expected), len(corpus)) and model.training
    assert result.loss == pytest.approx(np.mean(expected), abs=2e-5)
    assert result.perplexity == pytest.approx(math.exp(result.loss))


@given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 12), st.integers(1, 12))
def test_windows_count_every_target_once(lens, seq_len, stride):
    windows = plan_windows(np.array(lens, np.int64), seq_len, min(stride, seq_len)).tolist()
    counted = [(doc, start + index) for doc, start, size, n_context in windows for index in range(n_context, size)]
    assert counted == [(doc, index) for doc, size in enumerate(lens) for index in range(size - 1)]
    assert all(n_context < size <= seq_len for *_, size, n_context in windows)


@pytest.mark.parametrize("make", [lambda: tiny_lm("gpt2", n_positions=16), lambda: PlainLM(16).eval()])
def test_a_long_document_is_split_at_the_context_and_a_long_example_only_if_asked(make):
    model, corpus = make(), make_edge_case_corpus()
    assert evaluate_corpus(model, corpus[:1]).loss == pytest.approx(np.mean(compute_losses(model, corpus[0], 16)))
    with pytest.raises(CorpusError, match="2 of 8 examples don't fit a window of 16.*stride=8"):
        evaluate_corpus(model, corpus)
    with pytest.raises(ValueError, match="seq_len=16 or less"):
        evaluate_corpus(model, corpus, seq_len=17)
    with pytest.raises(CorpusError, match="would skip tokens"):
        evaluate_corpus(model, corpus, stride=17)


def test_groups_are_the_views_of_their_values(paragraphs):
    rows = [{"text": text[:40], "kind": ["b", "a", None][n % 3], "tags": [n]} for n, text in enumerate(paragraphs[:9])]
    corpus, model = build_corpus(rows, tok="bytes", keep_cols=["kind", "tags"]), SmallGPT(256, 64, width=16)
    result = evaluate_corpus(model, corpus[::-1], by="kind")
    assert list(result.groups) == ["a", "b", None] and list(result.table().index) == ["a", "b", None, "all"]
    for value, first in [("b", 0), ("a", 1), (None, 2)]:
        assert result.groups[value].to_dict() == pytest.approx(evaluate_corpus(model, corpus[first::3]).to_dict())
    assert result.to_dict() == pytest.approx(evaluate_corpus(model, corpus).to_dict())
    assert result.bits_per_byte == pytest.approx(result.loss / math.log(2))
    for by, message in [("tags", "can't name groups"), ("lang", "no column 'lang'")]:
        with pytest.raises(CorpusError, match=message):
            evaluate_corpus(model, corpus, by)


def test_a_learner_gives_its_validation_loss_and_refuses_other_ids(paragraphs):
    rows = [{"q": text[:20], "a": text[20:50]} for text in paragraphs[:40]]
    corpus = build_corpus(rows, tok="bytes", prompt_col="q", completion_col="a")
    dls = CompactTextDataLoaders.from_corpus(corpus, 0.5, seed=0, bs=2)
    learn = causal_lm_learner(dls, SmallGPT(256, 72, width=16))
    assert evaluate_corpus(learn, dls.valid.corpus).loss == pytest.approx(learn.validate()[0])
    with pytest.raises(CorpusError, match="another vocab"):
        evaluate_corpus(learn, build_corpus(paragraphs[:3], tok=TrainBPE(257)))
    with pytest.raises(CorpusError, match="no tokens"):
        evaluate_corpus(learn, corpus[:0])


def test_a_vocab_larger_than_the_model_is_refused():
    with pytest.raises(ValueError, match="must map ids below 256"):
        evaluate_corpus(SmallGPT(100, 8, width=8), build_corpus(["abc"], tok="bytes"))


def test_an_lstm_is_not_asked_for_an_eos_that_it_never_saw():
    corpus = build_corpus(["The cat sat on the mat.", "A dog ran."] * 10)
    learn = prepare_job(Job(bs=2, seq_len=4), corpus).create_learner()
    result, expected = evaluate_corpus(learn, corpus[:2]), []
    for text in corpus[:2]:
        learn.model.eval().reset()
        ids = torch.tensor([list(text)])
        expected += torch.nn.functional.cross_entropy(
            learn.model(ids)[0][0, :-1], ids[0, 1:], reduction="none"
        ).tolist()
    assert (result.n_targets, result.loss) == (len(expected), pytest.approx(np.mean(expected), abs=1e-5))


@pytest.mark.parametrize("tok", ["bytes", TrainBPE(300), "distilbert/distilgpt2", "google-t5/t5-small"], ids=str)
def test_the_bytes_of_tokens_add_up_to_those_of_their_text(tok, paragraphs):
    texts = [" ".join(filter(str.isalpha, text.split())) + " für Café" for text in paragraphs[:20]]
    is_t5 = "t5" in str(tok)  # which starts with a space, and ends with its EOS
    texts = texts if is_t5 else [*texts, "東京 🙂\n\n\tx  \ufffd"]
    corpus = build_corpus(texts, tok=tok)
    count = TokenByteCounter(corpus.vocab)
    assert [count(text.ids) for text in corpus] == [len(text.encode()) + 2 * is_t5 for text in texts]


def test_group_labels_stay_text_and_differ_from_the_total():
    groups = {label: Evaluation(1.0, 1, 1, 1) for label in ("\x1b[2J", "<script>", "all", 3, None)}
    table = Evaluation(5.0, 5, 5, 5, groups).table()
    assert list(table.index) == ["\\x1b[2J", "<script>", "'all'", 3, None, "all"] and table.n_docs["all"] == 5
    assert "\x1b" not in str(table) and "<script>" not in table._repr_html_()
