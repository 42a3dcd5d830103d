"""A corpus of preference pairs in TRL's trainers, and in the formats that can't hold pairs."""

import math

import datasets
import pytest
from tiny_models import tiny_lm
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from fastai_compactlm.all import CorpusError, build_corpus, concat_corpora, export_corpus, to_dataset

TEXT_ROWS = [
    {"prompt": f"What follows {n}?", "chosen": f" It is {n + 1}.", "rejected": " It is" + " not" * n, "row": n}
    for n in range(1, 5)
]
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
CHAT_ROWS = [
    row | {key: [{"role": role, "content": row[key].strip()}] for key, role in ROLES.items()} for row in TEXT_ROWS
]
ID_COLUMNS = ["prompt_ids", "chosen_ids", "rejected_ids"]
OPTIONS = {"bf16": False, "use_cpu": True, "max_steps": 1, "save_strategy": "no", "gradient_checkpointing": False}


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tok():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def build_pairs(rows, tok):
    return build_corpus(
        rows, tok=tok, prompt_col="prompt", chosen_col="chosen", rejected_col="rejected", keep_cols="row"
    )


def create_dpo_trainer(dataset, tok, **options):
    model, reference = (tiny_lm("llama", vocab_size=len(tok)) for _ in range(2))
    reference.load_state_dict(model.state_dict())
    config = DPOConfig("dpo", learning_rate=1e-2, **OPTIONS, **options)
    return DPOTrainer(model, reference, config, train_dataset=dataset, processing_class=tok)


@pytest.mark.parametrize("rows", [TEXT_ROWS, CHAT_ROWS], ids=["text", "messages"])
def test_dpo_trainer_trains_on_the_ids_that_it_would_make(rows, tok):
    trainer = create_dpo_trainer(dataset := to_dataset(build_pairs(rows, tok)), tok)
    expected = create_dpo_trainer(datasets.Dataset.from_list(rows), tok).train_dataset
    assert trainer.train_dataset[:] == expected.select_columns([*ID_COLUMNS, "row"])[:]
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)
    assert trainer.evaluate(dataset)["eval_loss"] < math.log(2) - 0.01


def test_only_a_chosen_max_length_truncates_pairs(tok):
    dataset = to_dataset(build_pairs([*TEXT_ROWS, TEXT_ROWS[0] | {"prompt": "Why? " * 600}], tok))
    with pytest.raises(CorpusError, match="would truncate 1 of 5 pairs"):
        create_dpo_trainer(dataset, tok)
    assert [len(create_dpo_trainer(dataset, tok, max_length=it).train_dataset) for it in (None, 64)] == [5, 4]


def test_reward_trainer_gets_whole_documents(tok):
    corpus = build_pairs(CHAT_ROWS, tok)
    model = AutoModelForSequenceClassification.from_config(tiny_lm("llama", vocab_size=len(tok), num_labels=1).config)
    config = RewardConfig("reward", **OPTIONS)
    for dataset in to_dataset(corpus), to_dataset(corpus).to_iterable_dataset():
        rows = RewardTrainer(model, config, train_dataset=dataset, processing_class=tok).train_dataset
        assert [row[name] for row in rows for name in ID_COLUMNS[1:]] == list(map(list, corpus))


def test_views_of_pairs(tok):
    corpus = build_pairs(CHAT_ROWS, tok)
    rows = to_dataset(corpus).to_list()
    assert to_dataset(corpus.select_groups([3, 0, 0])).to_list() == [rows[3], rows[0], rows[0]]
    assert to_dataset(corpus.chosen)[:]["input_ids"] == [row["prompt_ids"] + row["chosen_ids"] for row in rows]
    truncated = to_dataset(corpus.truncate(len(rows[0]["prompt_ids"]) + 3)).to_list()
    assert truncated == [row | {name: row[name][:3] for name in ID_COLUMNS[1:]} for row in rows]
    for view in corpus[1:], corpus[::-1], concat_corpora([corpus, corpus.chosen]):
        with pytest.raises(CorpusError, match="in no whole pair"):
            to_dataset(view)


def test_token_files_refuse_groups(tok, tmp_path):
    pairs, messages = build_pairs(CHAT_ROWS, tok), (CHAT_ROWS[0]["prompt"] + CHAT_ROWS[0]["chosen"]) * 2
    turns = build_corpus([{"messages": messages}], tok=tok, chat_col="messages", split_turns=True)
    for corpus, cause in (pairs, "rejected answers would be learned"), (turns, "split_turns=False"):
        with pytest.raises(CorpusError, match=cause):
            export_corpus(corpus, tmp_path / "tokens", "megatron", learn_all=True)
    assert all(path.exists() for path in export_corpus(pairs.chosen, tmp_path / "tokens", "megatron", learn_all=True))
