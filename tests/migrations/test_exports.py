"""What is exported today depends on no module's name, and holds no bytecode."""

import pickle
from contextlib import chdir

import pytest
from exported import assert_exports_predict, assert_holds_no_code
from fastai.learner import load_learner
from programs import samples

from fastai_compactlm import exports

# Exports find these by name, in every later release. Add each new key of `exports.IMPORT_PATHS` here.
STORED_NAMES = """
BPETrainer BytesEncoder CallableEncoder CausalLMLearner CheckpointCallback CompactBudgetDL CompactNumericalize
CompactSortedDL CompactTextDataLoaders Corpus Documents FrameTokenizer GPTBlock NextTokenLoss PackedDataLoader Recipe
RunningLoss SmallGPT StoredTokenizer StreamLMDataLoader TargetMean TargetPerplexity TargetWeights Text TokenizerSpec
TrainBPE Vocab WordEncoder HFEncoder PythonEncoder TiktokenEncoder TokenBudgetDataLoader _reopen
FusedAdam LayerGroups TiedHead Folder OptimWrapper CompactTokenizer TextArray
load_base restore_weight MuonAdamW MonitorCallback PreferenceLearner RewardAccuracy RewardMargin PreferenceLoss
Reference
""".split()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("exports")):
        samples.store_exports()
    return directory


def test_exports_predict_the_same_in_a_process_that_has_not_imported_the_package(directory):
    assert_exports_predict(directory)


def test_an_export_names_one_entry_point_and_holds_no_code_or_path(directory):
    for file in directory.glob("*.pkl"):
        assert_holds_no_code(file)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_every_name_that_an_export_has_held_is_still_found(directory, monkeypatch):
    find, requested = exports.find, set()
    monkeypatch.setattr(exports, "find", lambda name: requested.add(name) or find(name))
    for file in directory.glob("*.pkl"):
        load_learner(file)
    assert "Vocab" in requested and requested <= set(STORED_NAMES), (
        f"add {requested - set(STORED_NAMES)} to STORED_NAMES"
    )
    assert all(map(find, STORED_NAMES))


# The module path of each class that a release could pickle: those of 0.1.0, then those that 0.2.0 changed.
RELEASED_PATHS = """
core.text:Text core.tokenizer:TokenizerSpec core.vocab:Vocab ingest.encoders:CallableEncoder ingest.subwords:BPETrainer
ingest.subwords:BytesEncoder ingest.subwords:HFEncoder ingest.subwords:TiktokenEncoder ingest.subwords:TrainBPE
ingest.words:WordEncoder load.budget:TokenBudgetDataLoader load.documents:Documents load.packed:PackedDataLoader
load.stream:StreamLMDataLoader store.corpus:Corpus store.corpus:_reopen store.folder:Folder train.causal:CausalLMLearner
train.checkpoint:CheckpointCallback train.classify:CompactSortedDL train.factories:CompactTextDataLoaders
train.numericalize:CompactNumericalize train.recipe:Recipe train.small_gpt:SmallGPT train.targets:NextTokenLoss
train.tokenizer:FrameTokenizer
encode.choose:CallableEncoder encode.subwords:HFEncoder encode.words.encoder:WordEncoder model.small_gpt:SmallGPT
train.data.classify:CompactSortedDL train.data.factories:CompactTextDataLoaders train.data.recipe:Recipe
train.data.numericalize:CompactNumericalize train.data.tokenizer:FrameTokenizer train.optimizer:FusedAdam
train.text_array:TextArray train.data.text_array:TextArray train.data.tokenizer:CompactTokenizer
""".split()


def test_the_module_paths_of_earlier_releases_resolve_through_the_table():
    for module, name in (path.split(":") for path in RELEASED_PATHS):
        assert pickle.loads(f"cfastai_compactlm.{module}\n{name}\n.".encode()) is exports.find(name), (module, name)


def test_an_unknown_stored_name_suggests_an_upgrade():
    with pytest.raises(AttributeError, match=r"no 'LargeGPT'.*upgrade"):
        exports.find("LargeGPT")
