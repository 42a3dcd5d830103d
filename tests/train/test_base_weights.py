"""An export holds an adapter, and refers to its frozen base."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from exported import assert_holds_no_code
from fastai.learner import load_learner
from tiny_models import tiny_lm
from transformers import AutoModelForCausalLM

from fastai_compactlm.all import CompactTextDataLoaders, CorpusError, build_corpus, causal_lm_learner

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
SIZES = dict(vocab_size=256, hidden_size=128, intermediate_size=2048, tie_word_embeddings=True)
IDS = torch.tensor([list(b"3 and 3")])


@pytest.fixture
def dls(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    tiny_lm("llama", **SIZES).save_pretrained("base")
    corpus = build_corpus([f"{n} and {n}" for n in range(10)], tok="bytes")
    return CompactTextDataLoaders.from_corpus(corpus, bs=4, seq_len=16, packed=True)


def export_and_compare(learn, name="export.pkl", **options):
    """Return the size of the export, which must give the learner's logits."""
    learn.export(name, **options)
    with torch.no_grad():
        assert torch.equal(load_learner(name).model.eval()(IDS).logits, learn.model.eval()(IDS).logits)
    return Path(name).stat().st_size


@pytest.mark.parametrize("options", [{}, {"quantize": "4bit"}], ids=str)
def test_an_export_omits_its_base_and_trains_further(dls, options):
    learn = causal_lm_learner(dls, "base", lora=1, **options)
    learn.fit(1)
    assert 3 * export_and_compare(learn) < export_and_compare(learn, "whole.pkl", include_base=True)
    assert_holds_no_code("export.pkl")
    loaded = causal_lm_learner(dls, load_learner("export.pkl").model)
    loaded.fit(1)
    assert 3 * export_and_compare(loaded, "again.pkl") < Path("whole.pkl").stat().st_size


def test_a_missing_or_changed_base_is_an_error_and_a_moved_project_loads(dls, tmp_path, monkeypatch):
    size = export_and_compare(causal_lm_learner(dls, "base", lora=1))
    shutil.move(tmp_path / "project", tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    learn = load_learner("export.pkl")
    monkeypatch.chdir(tmp_path)
    assert export_and_compare(learn, "again.pkl") < 1.1 * size
    with pytest.raises(CorpusError, match="base model, .*project.base, can't be loaded"):
        load_learner("moved/export.pkl")
    tiny_lm("llama", scale=0.1, **SIZES).save_pretrained("moved/base")
    with pytest.raises(CorpusError, match="has changed since the adapter was trained"):
        load_learner("again.pkl")
    assert export_and_compare(learn, "whole.pkl") > 5 * size


def test_weights_that_differ_from_the_base_are_stored(dls):
    base = AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(300, mean_resizing=False)
    base.model.norm.weight.data *= 2
    base.add_adapter(peft.LoraConfig(r=1, init_lora_weights=False))
    learn = causal_lm_learner(dls, base)
    assert export_and_compare(learn) < 1e6
    shutil.rmtree("base")
    assert export_and_compare(learn) > 5e6


def test_an_export_refers_to_a_hub_model(dls):
    corpus = build_corpus(["The cat sat."] * 10, tok="distilbert/distilgpt2")
    dls = CompactTextDataLoaders.from_corpus(corpus, bs=1, seq_len=16, packed=True)
    assert export_and_compare(causal_lm_learner(dls, "distilbert/distilgpt2", lora=1)) < 1e7


def test_the_base_follows_map_location(dls):
    causal_lm_learner(dls, "base", lora=1).export()
    model = torch.load("export.pkl", map_location="meta", weights_only=False).model
    assert {weight.device.type for weight in model.parameters()} == {"meta"}
