"""A document keeps its loss mask and its one EOS through every conversion, and no loader ignores an argument."""

import copy
import pickle
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders, Datasets

from fastai_compactlm.all import (
    CorpusError,
    PackCollator,
    PackedDataLoader,
    StreamLMDataLoader,
    Text,
    TokenBudgetDataLoader,
    Vocab,
    build_corpus,
    concat_corpora,
    export_corpus,
    mix_corpora,
    write_corpus,
)

VOCAB = Vocab(["xxeos", *map(str, range(1, 2_000))])
LOADERS = [StreamLMDataLoader, PackedDataLoader, TokenBudgetDataLoader]


@pytest.fixture(scope="module")
def pairs():
    rows = [{"p": "PROMPT", "c": " answer"}] * 50
    return build_corpus(rows, tok="bytes", prompt_col="p", completion_col="c", n_workers=0)


@pytest.fixture(scope="module")
def corpus():
    return write_corpus([[number] * 9 for number in range(1, 51)], None, VOCAB)


def get_targets(batches):
    return [target for *_, y in batches for target in y[y >= 0].tolist()]


@pytest.mark.parametrize("conversion", ["collator", "list", "pickled", "slices", "view", "copy", "dataset"])
def test_only_answers_are_learned(pairs, conversion):
    eos_id = pairs.vocab.eos_id
    batches = {
        "collator": lambda: [PackCollator(eos_id)(list(pairs[:9]))],
        "list": lambda: PackedDataLoader(list(pairs)[:9], 2, 32),
        "pickled": lambda: [PackCollator(eos_id, 32)(pickle.loads(pickle.dumps(list(pairs[:9]))))],
        "slices": lambda: [PackCollator(eos_id)([text[2:] for text in pairs[:9]])],
        "view": lambda: torch.utils.data.DataLoader(pairs[:9], 4, collate_fn=PackCollator(eos_id)),
        "dataset": lambda: [PackCollator(eos_id)(list(PackedDataLoader(pairs[:9]).dataset))],
        "copy": lambda: PackedDataLoader(write_corpus(pairs[:9], None, pairs.vocab), 2, 32),
    }[conversion]()
    assert get_targets(batches) == [*b" answer", eos_id] * 9


def test_consumers_without_a_loss_mask_reject_prompts(pairs, tmp_path):
    for docs in (pairs, list(pairs)):
        with pytest.raises(CorpusError, match="PackedDataLoader"):
            StreamLMDataLoader(docs, bs=2)
    with pytest.raises(CorpusError, match="learn_all=True"):
        export_corpus(pairs, tmp_path / "ids", "megatron")
    assert export_corpus(pairs, tmp_path / "ids", "megatron", learn_all=True)


def make_random_texts(rng):
    """Return documents in which no id repeats, and the (input, target) pairs expected of each."""
    texts, expected_pairs = [], {}
    for start, stop in pairwise(np.cumsum([1, *rng.integers(1, 30, rng.integers(4, 25))]).tolist()):
        ending = rng.choice(["open", "eos", "closed"])
        ids = [*range(start, stop), *[0] * (ending == "eos")]
        learned = np.repeat(rng.random(len(ids)) < rng.choice([0.5, 1]), rng.integers(1, 6))[: len(ids)]
        texts.append(Text(ids, VOCAB, learned, closed=ending != "open"))
        tokens, is_target = ([*ids, 0], [*learned, learned[-1]]) if ending == "open" else (ids, learned)
        expected_pairs[start] = [
            pair for pair, is_learned in zip(pairwise(tokens), is_target[1:], strict=True) if is_learned
        ]
    return texts, expected_pairs


def apply_random_operation(corpus, rng, dest):
    """Return another corpus of these documents, and the indices in `corpus` that it holds, if those are known."""
    step, all_indices = rng.integers(8), list(range(len(corpus)))
    if step == 0:
        docs = rng.integers(len(corpus), size=len(corpus)).tolist()
        return corpus[docs], docs
    if step == 1:
        train, valid = corpus.split(0.4, seed=int(rng.integers(9)))
        assert not {text[0] for text in train} & {text[0] for text in valid}
        assert len(train) + len(valid) == len(corpus)
        return train, None
    if step == 2:
        return mix_corpora([corpus, corpus[:2]], [3, 1]), None
    if step == 3:
        return concat_corpora([corpus[::-2], copy.deepcopy(corpus)]), all_indices[::-2] + all_indices
    if step == 4:
        return pickle.loads(pickle.dumps(corpus)), all_indices
    docs = [corpus, list(corpus), pickle.loads(pickle.dumps([corpus[doc] for doc in all_indices]))][step - 5]
    options = {"compress": bool(rng.integers(2)), "shard_size": int(rng.choice([600, 2**28]))}
    return write_corpus(docs, dest if rng.integers(2) else None, **options), all_indices


@pytest.mark.parametrize("seed", range(60))
def test_each_target_occurs_once_after_any_chain_of_operations(seed, tmp_path):
    rng = np.random.default_rng(seed)
    texts, expected_pairs = make_random_texts(rng)
    corpus, first_ids = write_corpus(texts, None), [text[0] for text in texts]
    for step in range(rng.integers(1, 6)):
        corpus, docs = apply_random_operation(corpus, rng, tmp_path / str(step))
        assert docs is None or [text[0] for text in corpus] == [first_ids[doc] for doc in docs]
        first_ids = [text[0] for text in corpus]
    strategy = rng.choice(["fill", "whole", "concat"]).item()
    seq_len = int(rng.integers(2, 12) if strategy == "concat" else rng.integers(31, 80))
    options = {"bs": 2, "seq_len": seq_len, "strategy": strategy, "shuffle": True, "seed": seed}
    for batches in (
        PackedDataLoader(corpus, **options),
        PackedDataLoader(list(corpus), **options),
        [batch for rank in range(3) for batch in PackedDataLoader(corpus, rank=rank, world_size=3, **options)],
        torch.utils.data.DataLoader(corpus, 5, collate_fn=PackCollator(0, seq_len, strategy=strategy)),
        [PackCollator(0)(corpus)],
    ):
        actual = [pair for x, _, y in batches for pair in zip(x[y >= 0].tolist(), y[y >= 0].tolist(), strict=True)]
        assert Counter(actual) == Counter(pair for first in first_ids for pair in expected_pairs[first])


@pytest.mark.parametrize(
    "row, x, y",
    [
        ([5, 6, 0], [5, 6, 0], [6, 0, -100]),
        ({"input_ids": [5, 6, 0], "completion_mask": [0, 0, 1]}, [5, 6, 0], [-100, 0, -100]),
        ({"input_ids": [5, 6, 0, 9], "assistant_masks": [0, 1, 1, 0]}, [5, 6, 0, 9], [6, 0, -100, -100]),
        ({"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}, [5, 6, 7, 0], [6, -100, -100, -100]),
        ({"input_ids": [5, 0, 6, 7], "seq_lengths": [2, 2]}, [5, 0, 6, 7, 0], [0, -100, 7, 0, -100]),
    ],
)
def test_prepared_rows_get_one_eos(row, x, y):
    batch = PackCollator(0)([row])
    assert (batch[0].tolist(), batch[2].tolist()) == ([x], [y])


def test_labels_need_not_be_the_ids():
    assert PackCollator(0)([{"input_ids": [5, 6, 7], "labels": [-100, -100, 9]}])[2].tolist() == [[-100, 9, 0, -100]]


def test_the_collator_needs_the_model_and_checks_its_vocab():
    from transformers import GPT2Config, GPT2LMHeadModel

    with pytest.raises(ValueError, match="hf=model"):
        PackCollator(0, hf=True)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
    collate = pickle.loads(pickle.dumps(PackCollator(0, hf=model)))
    batch = collate([Text([5, 6, 7], Vocab(VOCAB[:20]), [False, False, True]), [8, 9]])
    assert batch["labels"].tolist() == [[-100, -100, 7, 0, -100, 9, 0]] and model(**batch).loss.isfinite()
    with pytest.raises(CorpusError):
        PackCollator(0, hf=model)([Text([5, 6], VOCAB)])


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "keyword, nearest", [("shufle", "shuffle"), ("worldsize", "world_size"), ("val_shuffle", "shuffle")]
)
def test_an_unknown_keyword_names_the_nearest(corpus, loader, keyword, nearest):
    with pytest.raises(TypeError, match=f"Did you mean '{nearest}'"):
        loader(corpus, **{keyword: 1})
    with pytest.raises(TypeError, match=keyword):
        loader(corpus).new(**{keyword: 1})


@pytest.mark.parametrize(
    "loader, options",
    [
        (TokenBudgetDataLoader, {"max_len": 128}),
        (TokenBudgetDataLoader, {"drop_last": True}),
        (TokenBudgetDataLoader, {"after_item": abs}),
        (StreamLMDataLoader, {"get_idxs": list}),
        (StreamLMDataLoader, {"strategy": "whole"}),
        (PackedDataLoader, {"vocab": ["another"]}),
    ],
)
def test_what_a_loader_would_ignore_is_rejected(corpus, loader, options):
    with pytest.raises((TypeError, CorpusError)):
        loader(corpus, **options)


def test_fastais_own_keywords_take_effect(corpus):
    assert {len(x) for x, _, _ in TokenBudgetDataLoader(corpus, bs=5)} == {5}
    for loader in (StreamLMDataLoader, PackedDataLoader):
        whole = loader(corpus, bs=4, seq_len=20)
        assert len(list(loader(corpus, bs=4, seq_len=20, drop_last=True))) == len(whole) - 1
        assert set(get_targets(loader(corpus, batch_size=1, n=3))) == {0, 1, 2, 3}


@pytest.mark.parametrize("loader", [StreamLMDataLoader, PackedDataLoader])
def test_fastais_default_arguments_work_and_drop_nothing(corpus, loader):
    datasets = Datasets(list(corpus), splits=[list(range(41)), list(range(41, 50))])
    dls = datasets.dataloaders(bs=4, dl_type=loader, seq_len=20, val_seq_len=10, val_bs=2, verbose=False)
    assert len(dls.train) == len(loader(corpus[:41], 4, 20)) and dls.valid.one_batch()[0].shape == (2, 10)
    assert len(dls.train.new(shuffled=False, drop_last=False)) == len(dls.train)
    assert DataLoaders.from_dsets(corpus, corpus, bs=2, dl_type=loader, seq_len=10).one_batch()[0].shape == (2, 10)


@pytest.mark.parametrize("loader", LOADERS)
def test_from_dsets_drops_a_batch_only_when_asked(corpus, loader):
    size = {} if loader is TokenBudgetDataLoader else {"seq_len": 20}
    n_batches = len(loader(corpus, bs=4, **size))
    assert len(DataLoaders.from_dsets(corpus, corpus, bs=4, dl_type=loader, **size).train) == n_batches
    if size:
        assert len(DataLoaders.from_dsets(corpus, bs=4, dl_type=loader, drop_last=True, **size).train) == n_batches - 1
    assert len(DataLoaders.from_dsets(range(50), bs=4).train) == 12


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loader", LOADERS)
def test_lightning_resumes_at_the_next_epoch(corpus, loader, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch, number):
            self.seen.append(batch[0].tolist())
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def run_fit(n_epochs, name, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=n_epochs, default_root_dir=tmp_path / name, **quiet)
        size = {"max_tokens": 90} if loader is TokenBudgetDataLoader else {"bs": 4, "seq_len": 30}
        trainer.fit(model := Recorder(), loader(corpus, shuffle=True, seed=0, **size), **options)
        return model.seen

    first = run_fit(1, "stopped")
    [checkpoint] = (tmp_path / "stopped").rglob("*.ckpt")
    assert first + run_fit(3, "resumed", ckpt_path=checkpoint) == run_fit(3, "whole")


@pytest.mark.parametrize("loader", [StreamLMDataLoader, PackedDataLoader])
def test_an_explicit_drop_last_acts_through_every_constructor(corpus, loader):
    options = {"bs": 4, "seq_len": 20, "drop_last": True}
    expected = len(loader(corpus, 4, 20)) - 1
    assert len(loader(corpus, shuffle=True, n=len(corpus), device="cpu", **options)) == expected
    datasets = Datasets(list(corpus), splits=[list(range(len(corpus))), []])
    assert len(datasets.dataloaders(dl_type=loader, **options).train) == expected
    assert Datasets(range(50), splits=[list(range(50)), []]).dataloaders(bs=4).train.drop_last


@pytest.mark.parametrize("options", [{"timeout": 5}, {"multiprocessing_context": "spawn"}, {"n": -1}])
def test_a_loader_option_without_effect_is_rejected(corpus, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PackedDataLoader(corpus, **options)


def test_show_batch_repeats_one_row_if_unique(corpus):
    x, _, _ = StreamLMDataLoader(corpus, 4, 20).show_batch(show=False, unique=True)
    assert len(x) == 4 and (x == x[0]).all()
    lines = PackedDataLoader(corpus, 4, 20).show_batch(show=False, unique=True)
    assert lines[lines.row == 0].text.tolist() == lines[lines.row == 3].text.tolist()


def test_the_collator_splits_at_position_ids_and_rejects_what_it_would_ignore():
    _, positions, targets = PackCollator(0)([{"input_ids": [5, 6, 0, 7, 8, 0], "position_ids": [0, 1, 2, 0, 1, 2]}])
    assert (positions.tolist(), targets.tolist()) == ([[0, 1, 2, 0, 1, 2]], [[6, 0, -100, 8, 0, -100]])
    with pytest.raises(CorpusError, match="loss_mask"):
        PackCollator(0)([{"input_ids": [5, 6], "loss_mask": [0, 1]}])
    with pytest.raises(ValueError, match="seq_len"):
        PackCollator(0, strategy="whole")
