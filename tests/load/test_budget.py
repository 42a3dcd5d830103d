from functools import partial
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.core import Datasets
from fastai.text.all import (
    AWD_LSTM,
    CategoryBlock,
    ColReader,
    DataBlock,
    TextBlock,
    awd_lstm_clas_config,
    load_learner,
    pad_chunk,
    text_classifier_learner,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.budget import TokenBudgetDataLoader
from fastai_compactlm.load.gather import gather_padded
from fastai_compactlm.plan.sampling import plan_budget, split_batches
from fastai_compactlm.store.write import write_corpus

VOCAB = [str(number) for number in range(300)]


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 40), max_size=60).map(lambda lens: np.array(lens, np.uint8)),
    st.integers(1, 400),
    st.none() | st.integers(2, 9),
    st.integers(1, 2),
    st.none() | st.integers(0, 9),
)
def test_a_plan_has_every_document_once_within_the_budget(lens, max_tokens, max_docs, min_docs, seed):
    limits = dict(max_docs=max_docs, min_docs=min_docs)
    batches = plan_budget(lens, max_tokens, seed=seed, **limits)
    order = np.array([doc for batch in batches for doc in batch], int)
    assert sorted(order) == list(range(len(lens)))
    assert len(batches) == len(plan_budget(lens, max_tokens, **limits))
    for batch, recovered in zip(batches, split_batches(order, lens, max_tokens, **limits), strict=True):
        assert batch.tolist() == recovered.tolist() and lens[batch[0]] == lens[batch].max()
        assert len(batch) >= min(min_docs, len(lens))
        if len(batch) >= 2 * min_docs:
            assert len(batch) * int(lens[batch].max()) <= max_tokens and len(batch) <= (max_docs or 60)


@pytest.mark.parametrize("lens, max_tokens", [([1, -1], 5), ([1.5], 5), ([[1]], 5), ([1], 0), ([1], 2.5), ([1], None)])
def test_invalid_plan_arguments_raise(lens, max_tokens):
    with pytest.raises(ValueError, match="lens|max_tokens"):
        plan_budget(lens, max_tokens)


@pytest.fixture(scope="module")
def docs():
    rng = np.random.default_rng(0)
    return [rng.integers(2, 300, n).tolist() for n in rng.integers(0, 50, 200)]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
def test_padding_equals_fastais(docs, compress, backwards):
    view = write_corpus(docs, None, VOCAB, compress=compress)[::-1]
    x, mask = map(torch.from_numpy, gather_padded(view, range(40), 1, side=8, backwards=backwards))
    rows = [torch.tensor(doc[::-1] if backwards else doc).long() for doc in docs[::-1][:40]]
    assert torch.equal(x, torch.stack([pad_chunk(row, seq_len=8, pad_len=max(map(len, rows))) for row in rows]))
    assert torch.equal(mask, x != 1)


def test_epochs_over_a_corpus(docs):
    corpus = write_corpus(docs, None, VOCAB)
    dl = TokenBudgetDataLoader(corpus, 200, shuffle=True, seed=3, side="left")
    first_batch, epochs = dl.one_batch(), []
    for _ in range(2):
        batches = list(dl)
        assert len(batches) == len(dl) and all(x.numel() <= 200 for x, _, _ in batches)
        actual = {int(n): ids[mask].tolist() for batch in batches for ids, mask, n in zip(*batch, strict=True)}
        assert actual == dict(enumerate(docs))
        epochs.append(list(actual))
    assert epochs[0] != epochs[1] and epochs[0][: len(first_batch[2])] == first_batch[2].tolist()
    with_workers = dl.new(num_workers=2)
    with_workers.set_epoch(1)
    assert [n for _, _, indices in with_workers for n in indices.tolist()] == epochs[1]


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_every_document_and_resume(docs, world_size, shuffle):
    def make_loader(rank, **options):
        return TokenBudgetDataLoader(corpus, 200, shuffle=shuffle, rank=rank, world_size=world_size, **options)

    corpus = write_corpus(docs, None, VOCAB)
    epochs = [list(make_loader(rank, seed=1)) for rank in range(world_size)]
    assert {len(batches) for batches in epochs} == {len(make_loader(0))}
    assert sorted(n for batches in epochs for *_, indices in batches for n in indices.tolist()) == list(range(200))
    assert all(0 < len(x) and x.numel() <= 200 for batches in epochs for x, _, _ in batches)
    stopped, resumed = make_loader(0, seed=1), make_loader(world_size - 1)
    list(islice(stopped, 3))
    resumed.load_state_dict(stopped.state_dict())
    assert [batch[2].tolist() for batch in resumed] == [batch[2].tolist() for batch in epochs[-1][3:]]
    with pytest.raises(CorpusError, match="settings"):
        make_loader(0, max_docs=2).load_state_dict(stopped.state_dict())


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_stock_classifier_trains_predicts_and_exports(paragraphs, tmp_path):
    texts = [" ".join(text.split()[: 3 + n % 30]) for n, text in enumerate(paragraphs[:60])]
    frame = pd.DataFrame({"text": texts, "label": [f"class {n % 7}" for n in range(60)]})
    blocks = TextBlock.from_df("text", n_workers=0), CategoryBlock
    block = DataBlock(blocks, dl_type=TokenBudgetDataLoader, get_x=ColReader("text"), get_y=ColReader("label"))
    dls = block.dataloaders(frame, max_tokens=70, num_workers=0, path=tmp_path)
    assert dls.train.res.max() > 35 and min(len(x) for x, _ in dls.train) == 2
    config = awd_lstm_clas_config | dict(emb_sz=8, n_hid=8, n_layers=1)
    learn = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        for split in (0, 1):
            assert learn.get_preds(split)[1].tolist() == [int(y) for _, y in dls[split].dataset]
        assert learn.get_preds(dl=dls.train.new(drop_last=False))[1].tolist() == [int(y) for _, y in dls.train_ds]
        dls.show_batch(max_n=2)
        learn.export("model.pkl")
        loaded = load_learner(tmp_path / "model.pkl")
        assert torch.equal(loaded.predict(texts[5])[2], learn.predict(texts[5])[2])
        together = loaded.get_preds(dl=loaded.dls.test_dl(texts[:9], max_tokens=1))[0]
        assert torch.allclose(together, torch.stack([learn.predict(text)[2] for text in texts[:9]]), atol=1e-6)


@pytest.mark.parametrize("tok, pad_id", [("openai-community/gpt2", 50256), ("google-bert/bert-base-uncased", 0)])
def test_subwords_are_padded_with_the_pad_token_or_else_with_eos(tok, pad_id):
    loader = TokenBudgetDataLoader(build_corpus(["a b c", "a"], tok=tok))
    for each, expected in (loader, pad_id), (loader.new(), pad_id), (loader.new(pad_id=7), 7):
        x, mask, _ = each.one_batch()
        assert x[~mask].tolist() == [expected] * 2


def test_res_and_val_res_reach_their_loaders():
    datasets = Datasets([torch.ones(2)] * 6, splits=[[0, 1, 2], [3, 4, 5]])
    make_loaders = partial(datasets.dataloaders, dl_type=TokenBudgetDataLoader, res=[3, 4, 5], num_workers=0)
    assert [loader.res.tolist() for loader in make_loaders(val_res=[7, 8, 9])] == [[3, 4, 5], [7, 8, 9]]
    assert make_loaders().valid.res.tolist() == [2, 2, 2]
