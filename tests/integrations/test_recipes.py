"""The encoder recipes of the manual learn, and their rows are those of the tokenizer."""

import math

import datasets
import pytest
from test_docs import ROOT, example_directory, run_examples  # noqa: F401
from transformers import AutoTokenizer, pipeline, set_seed

from fastai_compactlm.all import CorpusError, build_corpus, to_dataset


@pytest.fixture(autouse=True)
def _own_dataset_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.usefixtures("example_directory")
def test_both_recipes_learn():
    set_seed(0)
    names = run_examples(ROOT / "docs/recipes.md")
    assert names["pretrainer"].state.log_history[-1]["eval_loss"] < 0.8 * math.log(len(names["tok"]))
    metrics = names["classifier"].state.log_history[-1]
    assert metrics["eval_loss"] < 0.5 * math.log(2) and metrics["eval_accuracy"] >= 0.9
    texts = [f"The plot was {word}, and so was the cast." for word in ("awful", "superb")]
    assert [it["label"] for it in pipeline("text-classification", "classifier")(texts)] == ["0", "1"]


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"])
def test_rows_equal_the_tokenizers_windows(name, paragraphs):
    tok, texts = AutoTokenizer.from_pretrained(name), [*paragraphs[:30], *("a " * count for count in range(1, 40))]
    corpus = build_corpus([{"text": it, "row": row} for row, it in enumerate(texts)], tok=tok, keep_cols="row")
    assert to_dataset(corpus)[:]["input_ids"] == tok(texts).input_ids
    assert to_dataset(corpus, max_length=16)[:]["input_ids"] == tok(texts, max_length=16, truncation=True).input_ids
    bodies = tok(texts, add_special_tokens=False).input_ids
    expected = [
        (row, [tok.cls_token_id, *body[start : start + 14], tok.sep_token_id])
        for row, body in enumerate(bodies)
        for start in range(0, len(body), 14)
    ]
    assert [(it["row"], it["input_ids"]) for it in to_dataset(corpus, max_length=16, split_long=True)] == expected


def test_invalid_length_options():
    corpus = build_corpus([{"q": "Why?", "a": "So."}], tok="bytes", prompt_col="q", completion_col="a")
    for options, cause in [
        ({"split_long": True}, "no effect"),
        ({"max_length": 2}, "at least 3"),
        ({"max_length": 4}, r"corpus.truncate\(4\)"),
    ]:
        with pytest.raises(CorpusError, match=cause):
            to_dataset(corpus, **options)
