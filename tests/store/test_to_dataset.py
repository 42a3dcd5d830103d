"""A corpus's rows as a dataset have the packed loader's targets, in TRL and under `PackCollator`."""

import tracemalloc
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import transformers
import trl
from tiny_models import N_VOCAB, tiny_lm
from tokenizers import Tokenizer, models

from fastai_compactlm.all import (
    Corpus,
    CorpusError,
    PackCollator,
    PackedDataLoader,
    Text,
    Vocab,
    build_corpus,
    mix_corpora,
    to_dataset,
    write_corpus,
)

VOCAB = Vocab(map(str, range(N_VOCAB)), eos="0")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def make_random_corpus(seed, spans=True, closes=True, dest=None, **options):
    """Some documents are empty, end unlearned, hold an EOS, or are closed by another token."""
    rng = np.random.default_rng(seed)
    ids = [rng.integers(0, 9, size) for size in rng.integers(0, 12, 40)]
    learned = [rng.random(len(doc)) < 0.7 if spans and rng.random() < 0.7 else None for doc in ids]
    texts = [Text(doc, VOCAB, mask, closes and rng.random() < 0.5) for doc, mask in zip(ids, learned, strict=True)]
    return write_corpus(texts, dest, **options)


def add_columns(corpus):
    """`corpus` with kept columns whose names TRL and `Trainer` know."""
    for name in "label", "text", "prompt", "completion", "messages":
        corpus = mix_corpora({"a string": corpus}, [1], source_col=name)
    return corpus


def count_pairs(x, y):
    """Return the count of each (input, target) pair."""
    x, y = np.asarray(x), np.asarray(y)
    return Counter(zip(x[y >= 0].tolist(), y[y >= 0].tolist(), strict=True))


def count_packed_pairs(corpus):
    return sum((count_pairs(x, y) for x, _, y in PackedDataLoader(corpus, 4, 16)), Counter())


def count_batch_pairs(batches):
    return sum((count_pairs(batch["input_ids"][:, :-1], batch["labels"][:, 1:]) for batch in batches), Counter())


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("spans", [False, True])
def test_rows_have_the_loaders_targets(tmp_path, spans, closes):
    plain = make_random_corpus(0, spans, closes, tmp_path / "plain", shard_size=50)
    compressed = make_random_corpus(1, spans, closes, compress=True)
    remote = Corpus(f"file://{tmp_path}/plain", tmp_path / "blocks")
    for corpus in (plain, compressed, plain[::-3], remote[1::2], mix_corpora([plain, compressed[:9]], [1, 1])):
        rows = to_dataset(corpus).to_list()
        assert [row["input_ids"] for row in rows] == [[*text, *[0] * (not text.closed)] for text in corpus]
        x, _, y = PackCollator(0)(rows)
        assert count_pairs(x, y) == count_packed_pairs(corpus) and x.numel() == corpus.count_positions(True).sum()
        for row in rows if spans else ():
            assert row["labels"] == np.where(row["assistant_masks"], row["input_ids"], -100).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [{}, {"packing": True, "max_length": 32}, {"dataset_kwargs": {"skip_prepare_dataset": True}}, {"collates": True}],
    ids=str,
)
def test_trl_trains_the_same_targets(tmp_path, options):
    corpus, model, options = add_columns(make_random_corpus(2)), tiny_lm("llama"), dict(options)
    words = Tokenizer(models.WordLevel({token: number for number, token in enumerate(VOCAB)}, "1"))
    tok = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    collator = PackCollator(0, hf=model) if options.pop("collates", False) else None
    quiet = dict(use_cpu=True, bf16=False, report_to=[], save_strategy="no", max_steps=1)
    trainer = trl.SFTTrainer(
        model, trl.SFTConfig(tmp_path, **quiet, **options), collator, to_dataset(corpus), None, tok
    )
    assert count_batch_pairs(trainer.get_train_dataloader()) == count_packed_pairs(corpus)
    assert trainer.train().training_loss > 0


def test_trainer_with_the_collator_adds_no_eos(tmp_path):
    corpus, model = add_columns(make_random_corpus(3, spans=False)), tiny_lm("llama")
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], dataloader_pin_memory=False)
    trainer = transformers.Trainer(model, args, PackCollator(0, hf=model), to_dataset(corpus))
    assert count_batch_pairs(trainer.get_train_dataloader()) == count_packed_pairs(corpus)


def test_a_conversation_that_ends_in_a_turn_token_gets_no_eos():
    row = {"input_ids": [5, 6, 7], "assistant_masks": [0, 1, 1]}
    for doc in (row, Text([5, 6, 7], VOCAB, [0, 1, 1], closed=True)):
        assert [part.tolist() for part in PackCollator(0)([doc])[::2]] == [[[5, 6, 7]], [[6, 7, -100]]]


def test_ids_stay_on_the_disk_and_are_written_once(tmp_path, cache):
    corpus = write_corpus(np.ones((2_000, 10_000), np.uint8), tmp_path / "large", VOCAB)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    dataset = to_dataset(corpus)
    allocated, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated + pa.total_allocated_bytes() - before < 2**21 and peak < corpus.n_tokens
    assert len(dataset[-1]["input_ids"]) == 10_001
    [file] = (cache / "compactlm").iterdir()
    written = file.stat()
    assert len(to_dataset(corpus)) == 2_000 and file.stat().st_mtime_ns == written.st_mtime_ns


def test_no_documents_and_no_eos():
    assert len(to_dataset(make_random_corpus(0)[:0])) == 0
    with pytest.raises(CorpusError, match="has none"):
        to_dataset(write_corpus([[0, 1]], None, Vocab("ab")))


def test_kept_columns_follow_their_documents(tmp_path):
    frame = pd.DataFrame({"text": list("abcdef"), "label": pd.Categorical(list("xyxyxy")), "stars": range(6)})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for source in frame, tmp_path / "rows.csv":
        corpus = build_corpus(source, tok="bytes", keep_cols=["label", "stars"], shard_size=40)
        mixes = [mix_corpora({name: corpus, "rest": corpus[:2]}, [1, 1]) for name in ("first", "renamed")]
        for view in corpus, corpus[[4, 1, 1]], corpus[:0], *mixes:
            expected = {name: view.column(name).tolist() for name in view.columns}
            assert to_dataset(view).to_dict() == {"input_ids": [[*text, 255] for text in view], **expected}
    assert to_dataset(corpus, columns="stars").column_names == ["input_ids", "stars"]


def test_a_column_that_trainers_would_take_for_targets_is_refused():
    corpus = build_corpus([{"text": "a", "labels": 1, "id": 7}], tok="bytes", keep_cols=["labels", "id"])
    with pytest.raises(CorpusError, match=r"'labels' as a model input. Pass columns=\['id'\]"):
        to_dataset(corpus)
    with pytest.raises(CorpusError, match="no column 'ID'"):
        to_dataset(corpus, columns=["ID"])
