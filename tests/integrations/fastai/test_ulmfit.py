"""fastai's ULMFiT tutorial on compact loaders, with a tiny AWD-LSTM."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    CategoryBlock,
    ClassificationInterpretation,
    ColReader,
    DataBlock,
    DataLoaders,
    Perplexity,
    TextDataLoaders,
    accuracy,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
    save_pickle,
    set_seed,
    text_classifier_learner,
)
from torch.nn.utils import parameters_to_vector

from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.block import CompactTextBlock
from fastai_compactlm.integrations.fastai.factories import CompactTextDataLoaders
from fastai_compactlm.load.stream import StreamLMDataLoader

TINY = {"emb_sz": 16, "n_hid": 24, "n_layers": 2}
WORDS = {"neg": ["dull", "awful", "boring"], "pos": ["fine", "superb", "moving"]}
NEW_REVIEW = "The plot was superb , \n \n and the cast was moving."


def make_reviews(row_count):
    rng = np.random.default_rng(0)
    labels = rng.choice(list(WORDS), row_count)
    parts = ["The plot", "The cast", "The ending"]
    texts = [
        " ".join(f"{rng.choice(parts)} was {rng.choice(WORDS[label])}." for _ in range(rng.integers(1, 6)))
        for label in labels
    ]
    return pd.DataFrame({"review": texts, "label": labels})


def make_language_model(dls, **options):
    return language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | TINY, 0.1, pretrained=False, **options)


def make_classifier(dls, **options):
    return text_classifier_learner(
        dls, AWD_LSTM, config=awd_lstm_clas_config | TINY, pretrained=False, drop_mult=0.1, **options
    )


@pytest.fixture
def displayed_tables(monkeypatch):
    tables = []
    monkeypatch.setattr(pd.DataFrame, "to_html", lambda table: tables.append(table) or "")
    return tables


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    set_seed(0)
    path = tmp_path_factory.mktemp("ulmfit")
    make_reviews(300).to_csv(path / "labels.csv", index=False)
    learn = make_language_model(
        CompactTextDataLoaders.from_csv(path, is_lm=True, bs=16, seq_len=12), metrics=[accuracy, Perplexity()]
    )
    learn.fit_one_cycle(4, 3e-2)
    learn.save_encoder("encoder")
    return learn


def test_the_language_model(trained, displayed_tables, capsys):
    assert trained.recorder.values[-1][1] < 0.6 * np.log(len(trained.dls.vocab))
    before = trained.validate()[0]
    assert 1e-6 < trained.lr_find(num_it=30, show_plot=False).valley < 1
    assert trained.validate()[0] == pytest.approx(before, abs=0.05)
    trained.dls.show_batch(max_n=2)
    assert " was " in capsys.readouterr().out
    trained.show_results(max_n=3)
    assert [table.shape for table in displayed_tables] == [(3, 3)] and "was" in displayed_tables[0]["pred"][0]
    words = trained.predict("The cast was", 3).split()
    assert words[:3] == ["The", "cast", "was"] and 3 < len(words) <= 6

    preds, targets = trained.get_preds()
    assert len(trained.dls.valid) > 1 and preds.shape == (*targets.shape, len(trained.dls.vocab))
    assert targets.tolist() == torch.cat([y for _, y in trained.dls.valid], dim=1).tolist()


def test_load_pretrained_from_local_files(trained):
    trained.save("weights", with_opt=False)
    save_pickle(trained.path / "models" / "words.pkl", trained.dls.vocab)
    frame = make_reviews(100).assign(review=lambda rows: rows.review + " New new words.")
    learn = make_language_model(
        CompactTextDataLoaders.from_df(frame, trained.path, is_lm=True, bs=8), pretrained_fnames=["weights", "words"]
    )
    rows = [each.model[0].encoder.weight[each.dls.vocab.index("plot")] for each in (learn, trained)]
    assert torch.equal(*rows) and learn.dls.vocab.index("plot") != trained.dls.vocab.index("plot")


@pytest.mark.parametrize("batching", [{"bs": 16}, {"max_tokens": 300}], ids=["sorted", "budget"])
def test_the_classifier(trained, displayed_tables, batching):
    dls = CompactTextDataLoaders.from_csv(trained.path, text_vocab=trained.dls.vocab, seed=0, **batching)
    learn = make_classifier(dls, metrics=accuracy).load_encoder("encoder")
    learn.unfreeze()
    learn.fit_one_cycle(3, 2e-2)
    assert learn.recorder.values[-1][2] > 0.9
    assert learn.predict(NEW_REVIEW)[0] == "pos"

    _, targets = learn.get_preds()
    assert [dls.vocab[1][target] for target in targets] == list(dls.valid.items["label"])
    new = make_reviews(400)[300:]
    preds, _ = learn.get_preds(dl=dls.test_dl(new[["review"]]))
    assert np.mean(np.array(["neg", "pos"])[preds.argmax(1).numpy()] == new.label) > 0.9

    learn.show_results(max_n=3)
    assert list(displayed_tables[-1]) == ["text", "category", "category_"] and len(displayed_tables[-1]) == 3
    interpretation = ClassificationInterpretation.from_learner(learn)
    assert interpretation.confusion_matrix().sum() == 60
    interpretation.show_results([0, 1])
    interpretation.plot_top_losses(6)
    worst = interpretation.top_losses(6, items=True)[2]
    assert list(displayed_tables[-1]["input"]) == [text.text for text in worst["text"]]
    assert list(displayed_tables[-1]["target"]) == list(worst["label"])


def test_training_on_the_same_batches_gives_the_same_weights_as_stock():
    def get_weight_update(factory):
        dls = factory.from_df(make_reviews(60), is_lm=True, seed=1, bs=8, seq_len=12, shuffle=False)
        set_seed(2)
        learn = make_language_model(dls)
        learn.model.apply(
            lambda layer: vars(layer).update(
                {name: 1e-12 for name in ("p", "embed_p", "weight_p") if name in vars(layer)}
            )
        )
        before = parameters_to_vector(learn.model.parameters()).detach()
        learn.fit(2, 1e-2)
        return parameters_to_vector(learn.model.parameters()).detach() - before

    compact, stock = get_weight_update(CompactTextDataLoaders), get_weight_update(TextDataLoaders)
    assert stock.abs().mean() > 1e-2 and torch.allclose(compact, stock, atol=1e-5)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_plain_dataloaders_train_predict_and_export(tmp_path):
    dls = DataLoaders(
        *(StreamLMDataLoader(view, bs=4) for view in build_corpus(make_reviews(60).review).split()), path=tmp_path
    )
    set_seed(0)
    learn = make_language_model(dls)
    learn.fit(10, 3e-2)
    assert learn.final_record[1] < 0.8 * np.log(len(dls.vocab))
    learn.export()
    texts = []
    for each in (learn, load_learner(tmp_path / "export.pkl")):
        set_seed(0)
        texts.append(each.predict("The cast was", 8))
    assert texts[0] == texts[1] and texts[0].startswith("The cast was ")


def make_all_learners(frame, data):
    """Return a learner for each way to make loaders, all with one vocab."""
    vocab, small = build_corpus(make_reviews(100).review).vocab, {"bs": 4}
    for number, row in enumerate(frame.itertuples()):
        (data / "texts" / row.label).mkdir(parents=True, exist_ok=True)
        (data / "texts" / row.label / f"{number}.txt").write_text(row.review, encoding="utf-8")
    frame.to_csv(data / "labels.csv", index=False)
    corpus = build_corpus(frame, data / "corpus", text_col="review", keep_cols=["label"], vocab=vocab)
    blocks, options = (CompactTextBlock.from_df("review", vocab), CategoryBlock), {"text_vocab": vocab} | small
    getters = {"get_x": ColReader("text"), "get_y": ColReader("label")}
    return {
        "lm_df": make_language_model(CompactTextDataLoaders.from_df(frame, is_lm=True, **options)),
        "lm_folder": make_language_model(
            CompactTextDataLoaders.from_folder(data / "texts", is_lm=True, valid_pct=0.2, **options)
        ),
        "lm_corpus": make_language_model(CompactTextDataLoaders.from_corpus(corpus, **small)),
        "lm_block": make_language_model(
            DataBlock(CompactTextBlock.from_corpus(corpus, is_lm=True)).dataloaders(corpus, **small)
        ),
        "classifier_block": make_classifier(DataBlock(blocks, **getters).dataloaders(frame, **small)),
        "classifier_csv": make_classifier(CompactTextDataLoaders.from_csv(data, **options)),
        "classifier_folder": make_classifier(
            CompactTextDataLoaders.from_folder(data / "texts", valid_pct=0.2, **options)
        ),
        "classifier_corpus": make_classifier(
            CompactTextDataLoaders.from_corpus(corpus, label_col="label", max_tokens=200)
        ),
    }


LOAD_AND_PREDICT = """
import json, sys
from pathlib import Path
from fastai.text.all import load_learner, set_seed

results = {}
for file in Path(sys.argv[1]).glob("*.pkl"):
    learn = load_learner(file)
    set_seed(0)
    results[file.stem] = learn.predict(sys.argv[2], 3) if "lm" in file.stem else learn.predict(sys.argv[2])[2].tolist()
print(json.dumps(results))
"""


def test_exports_have_a_constant_size_and_load_without_the_corpus(tmp_path):
    sizes, expected = {}, {}
    for row_count in (60, 1_500):
        for name, learn in make_all_learners(make_reviews(row_count), tmp_path / "data").items():
            set_seed(0)
            expected[name] = learn.predict(NEW_REVIEW, 3) if "lm" in name else learn.predict(NEW_REVIEW)[2].tolist()
            learn.export(tmp_path / f"{name}.pkl")
            sizes.setdefault(name, []).append((tmp_path / f"{name}.pkl").stat().st_size)
        shutil.rmtree(tmp_path / "data")
    assert {name: large - small for name, (small, large) in sizes.items() if abs(large - small) > 500} == {}

    command = [sys.executable, "-c", LOAD_AND_PREDICT, tmp_path, NEW_REVIEW]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    assert results == {name: result if "lm" in name else pytest.approx(result) for name, result in expected.items()}
