"""Everything that a release stored opens today, whole. `programs/samples.py` wrote the samples with that release."""

import json
import pickle
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from exported import assert_exports_predict
from fastai.learner import load_learner
from fastai.torch_core import set_seed
from programs import samples
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fastai_compactlm.all import CheckpointCallback, CompactTextDataLoaders, Corpus, build_corpus, open_index
from fastai_compactlm.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "error:Could not load the optimizer")


def unpack_samples(version, directory):
    shutil.unpack_archive(Path(__file__).parents[1] / f"frozen/releases/{version}.tar.xz", directory)
    return directory


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0"])
def release(request, tmp_path_factory):
    return unpack_samples(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def second_release(tmp_path_factory):
    return unpack_samples("0.2.0", tmp_path_factory.mktemp("second"))


def read_json(file):
    return json.loads(file.read_bytes())


def test_corpora_keep_their_documents_and_their_splits(release):
    expected_corpora = read_json(release / "corpora/expected.json")
    assert len(expected_corpora) >= 8
    for name, expected in expected_corpora.items():
        (corpus := Corpus(release / "corpora" / name)).verify()
        actual = samples.describe_corpus(corpus)
        if name in ("appended", "pairs"):  # their splits moved with each append
            del actual["valid"], expected["valid"]
        assert actual == expected, name


def test_a_pickled_view_opens(release):
    view, text, vocab = pickle.loads((release / "corpora/view.pkl").read_bytes())
    assert [each.text for each in (*view, text)] == samples.make_sums([5, 6, 7, 8, 3]) and view.vocab == vocab


def test_a_script_that_built_and_appended_can_run_again(release, tmp_path):
    dest = shutil.copytree(release / "corpora/pairs", tmp_path / "pairs")
    samples.build_pairs(dest, range(3))
    assert [text.text for text in samples.build_pairs(dest, [3, 4], append=True)] == [f"Q{n}? A{n}" for n in range(5)]


def test_loader_states_continue_with_the_same_batches(release):
    loaders = samples.make_loaders()
    for name, expected in read_json(release / "states/expected.json").items():
        loaders[name].load_state_dict(expected["state"])
        assert samples.take_batches(loaders[name]) == expected["batches"], name


def test_exports_predict_the_same_in_a_process_that_has_not_imported_the_package(release):
    assert_exports_predict(release / "exports")


@pytest.mark.parametrize(
    "name", ["lm_corpus", "classifier_budget", "gpt2_corpus", "gpt2_wrapped_optimizer", "gpt2_lora"]
)
def test_exports_train_further(release, name, tmp_path):
    set_seed(0)
    learn = load_learner(release / f"exports/{name}.pkl")
    vocab = learn.dls.vocab[0] if "classifier" in name else learn.dls.vocab
    corpus = build_corpus(samples.make_reviews(), text_col="review", keep_cols="label", vocab=vocab, n_workers=0)
    options = {"label_col": "label"} if "classifier" in name else {"seq_len": 16, "packed": "gpt2" in name}
    learn.dls, learn.path = CompactTextDataLoaders.from_corpus(corpus, 0.2, 0, 4, **options), tmp_path
    initial_loss = learn.validate()[0]
    with learn.no_bar(), learn.no_logging():
        learn.fit(8 if "classifier" in name else 1, 1e-2)
    assert learn.final_record[1] < initial_loss


@pytest.mark.parametrize("name", samples.FITS)
def test_checkpoints_resume_and_saved_optimizers_load(release, name, capsys):
    # The keys' bias has a gradient of zero, whose rounding errors torch's AdamW amplifies with its small eps.
    tolerance = 4e-3 if name == "wrapped_optimizer" else 1e-3
    with chdir(release / "checkpoints"):
        expected = torch.load(f"{name}.pt")
        for directory, step_count in (("interrupted", 18), ("finished", 36)):
            weights = samples.run_fit(
                samples.make_fit_learner(name, f"{directory}-{name}"), CheckpointCallback(every=8)
            )
            assert f"after {step_count} steps" in capsys.readouterr().out
            torch.testing.assert_close(weights, expected["finished"], atol=tolerance, rtol=0)
        learn = samples.make_fit_learner(name, f"finished-{name}").load("saved", weights_only=False)
        torch.testing.assert_close(samples.run_fit(learn), expected["continued"], atol=tolerance, rtol=0)


def test_vectors_are_reused_and_indexes_find_the_same_rows(release, tmp_path):
    with chdir(release / "vectors"):
        stored = np.load("vectors.npy")
        np.testing.assert_allclose(samples.embed(tmp_path / "vectors.npy"), stored, atol=1e-5)
        np.testing.assert_allclose(samples.embed("vectors.npy"), stored, atol=1e-5)
        for name in ("exact", "lists"):
            assert open_index(name).search(np.eye(8), 5)[1].tolist() == np.load(f"{name}.npy").tolist()


@pytest.mark.parametrize("model", ["gpt", "lora"])
def test_an_interrupted_job_resumes(second_release, model):
    with chdir(second_release / "jobs"):
        result = CliRunner().invoke(app, samples.make_job_arguments("interrupted", model), catch_exceptions=False)
        assert "after 6 steps" in result.output
        models = [load_learner(f"{name}-{model}.pkl").model for name in ("interrupted", "finished")]
        torch.testing.assert_close(*map(samples.flatten_weights, models), atol=1e-4, rtol=0)


def test_a_saved_transformers_model_gives_the_logits_of_its_export(second_release):
    ids = torch.tensor([list(b"3 and 3")])
    expected = load_learner(second_release / "jobs/finished-gpt.pkl").model(ids, torch.arange(7)[None])
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(second_release / "jobs/base")(ids).logits, expected)


def test_the_states_of_other_trainers_resume(second_release):
    with chdir(second_release / "trainers"):
        weights = samples.run_trainer("trainer", resume_from_checkpoint="trainer/checkpoint-3")
        torch.testing.assert_close(weights, torch.load("trainer.pt"), atol=1e-3, rtol=0)
        accelerator, loader = samples.prepare_with_accelerate()
        accelerator.load_state("accelerate")
        actual = {
            "accelerate": samples.take_batches(loader),
            "lightning": samples.run_lightning(6, "lightning.ckpt")[1],
        }
        assert actual == read_json(Path("expected.json"))
