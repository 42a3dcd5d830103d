"""Blocks and factories apply every argument and loss mask, keep splits disjoint, and remove stale caches."""

import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    CategoryBlock,
    ColReader,
    DataBlock,
    Datasets,
    EndSplitter,
    LMDataLoader,
    RandomSplitter,
    SortedDL,
    ToTensor,
    awd_lstm_clas_config,
    language_model_learner,
    pad_input,
    text_classifier_learner,
)

from fastai_compactlm.all import (
    CompactTextBlock,
    CompactTextDataLoaders,
    Corpus,
    CorpusError,
    TrainBPE,
    build_corpus,
    mix_corpora,
)

FRAME = pd.DataFrame({"text": [f"text number {n}" for n in range(100)], "label": ["even", "odd"] * 50})
BYTES = {"tok_tfm": "bytes", "n_workers": 0, "bs": 2}


@pytest.fixture(scope="module")
def corpus():
    return build_corpus(FRAME.assign(is_valid=FRAME.index % 5 == 0), tok="bytes", keep_cols=["label", "is_valid"])


@pytest.fixture(scope="module")
def pairs():
    rows = [{"p": "PROMPT" * (1 + n % 20), "c": " answer", "label": str(n % 2)} for n in range(50)]
    return build_corpus(rows, tok="bytes", prompt_col="p", completion_col="c", keep_cols=["label"])


def get_texts(loader):
    return [text.text for text in (loader.corpus if hasattr(loader, "seq_len") else loader.dataset.corpus)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pack": True}, "'packed'"),
        ({"max_length": 128}, "max_length"),
        ({"vocab": ["a"]}, "'vocab'"),
        ({"y_block": CategoryBlock}, "no labels"),
        ({"min_freq": 1}, "min_freq"),
        ({"val_bss": 2}, "'val_bs'"),
        ({"label_col": "label", "max_token": 99}, "'max_tokens'"),
        ({"label_col": "label", "max_tokens": 99, "max_doc": 2}, "'max_docs'"),
        ({"strategy": "whole"}, "packed=True"),
        ({"pad_idx": 0}, "classifiers"),
        ({"packed": True, "label_col": "label"}, "no labels"),
        ({"valid_match": "id"}, "valid_col"),
        ({"valid_col": "is_valid", "valid_match": "ids"}, "'content' or 'id'"),
        ({"label_col": "label", "pad_idx": 256}, "from 0 to 255"),
        ({"label_col": "label", "pad_idx": 0, "before_batch": pad_input}, "before_batch"),
        ({"label_col": "label", "tok": TrainBPE(270)}, "another tokenizer"),
        ({"packed": True, "is_lm": False}, "is_lm"),
        ({"valid_pct": 0.5, "valid_col": "is_valid"}, "only one of them"),
        ({"valid_pct": 0.1, "valid_col": "is_valid"}, "only one of them"),
    ],
)
def test_from_corpus_ignores_no_argument(corpus, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CompactTextDataLoaders.from_corpus(corpus, **{"bs": 2} | options)


def test_every_constructor_rejects_a_misspelled_keyword_before_building(corpus, tmp_path):
    FRAME.to_csv(tmp_path / "labels.csv", index=False)
    block = DataBlock(CompactTextBlock.from_corpus(corpus))
    calls = [
        lambda **options: CompactTextDataLoaders.from_df(FRAME, **options),
        lambda **options: CompactTextDataLoaders.from_csv(tmp_path, **options),
        lambda **options: CompactTextDataLoaders.from_folder(tmp_path, **options),
        lambda **options: CompactTextBlock("bytes", **options),
        lambda **options: CompactTextBlock.from_df("text", **options),
        lambda **options: CompactTextBlock.from_folder(tmp_path, **options),
        lambda **options: CompactTextBlock.from_corpus(corpus, **options),
        lambda **options: block.dataloaders(corpus, **options),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="Did you mean 'seq_len'"):
            call(seq_length=8)
    assert os.listdir(tmp_path) == ["labels.csv"]


def test_a_classifier_applies_bs_with_max_tokens_and_seq_len_from_dataloaders(corpus):
    dls = CompactTextDataLoaders.from_corpus(corpus, label_col="label", max_tokens=999, bs=4, val_bs=5)
    assert [max(len(y) for _, y in loader) for loader in dls.loaders] == [4, 5]
    late = DataBlock(CompactTextBlock.from_corpus(corpus), splitter=EndSplitter(0.95))
    early = DataBlock(CompactTextBlock.from_corpus(corpus, seq_len=1), splitter=EndSplitter(0.95))
    batches = late.dataloaders(corpus, bs=95, seq_len=1).valid, early.dataloaders(corpus, bs=95).valid
    assert batches[0].one_batch()[0].tolist() == batches[1].one_batch()[0].tolist()


def test_a_language_model_drops_its_short_batch_only_if_asked(corpus):
    kept, dropped = (CompactTextDataLoaders.from_corpus(corpus, seed=0, bs=4, drop_last=last) for last in (None, True))
    assert [len(loader) for loader in kept.loaders] == [len(dropped.train) + 1, len(dropped.valid)]


@pytest.mark.parametrize("options", [{}, {"packed": True}, {"label_col": "label"}])
def test_a_separate_validation_corpus(corpus, options):
    other = build_corpus(FRAME[:9].assign(text="held out"), tok="bytes", keep_cols=["label"])
    dls = CompactTextDataLoaders.from_corpus(corpus, bs=2, valid=other, **options)
    assert (get_texts(dls.train), get_texts(dls.valid)) == (list(FRAME.text), ["held out"] * 9)
    dls = CompactTextDataLoaders.from_corpus(corpus, bs=2, valid=corpus[:10], **options)
    assert (get_texts(dls.train), get_texts(dls.valid)) == (list(FRAME.text[10:]), list(FRAME.text[:10]))
    with pytest.raises(CorpusError, match="vocab=corpus.vocab"):
        CompactTextDataLoaders.from_corpus(corpus, valid=build_corpus(FRAME, tok=str.split), **options)


def test_a_corpus_with_prompts_is_packed_by_default(pairs):
    block = DataBlock(CompactTextBlock.from_corpus(pairs, is_lm=True))
    for dls in (CompactTextDataLoaders.from_corpus(pairs, bs=2), block.dataloaders(pairs, bs=2)):
        targets = np.concatenate([batch[-1][batch[-1] != -100] for loader in dls.loaders for batch in loader])
        assert pairs.vocab.textify(targets[targets != pairs.vocab.eos_id]) == " answer" * 50
    assert CompactTextDataLoaders.from_corpus(pairs, bs=2, label_col="label").vocab[1] == ["0", "1"]


def test_loaders_that_cannot_apply_a_loss_mask_reject_it(pairs):
    block = DataBlock(CompactTextBlock.from_corpus(pairs), dl_type=LMDataLoader)
    calls = [
        lambda: language_model_learner(CompactTextDataLoaders.from_corpus(pairs, bs=2), AWD_LSTM, pretrained=False),
        lambda: CompactTextDataLoaders.from_corpus(pairs, bs=2, packed=False),
        lambda: LMDataLoader(pairs, bs=2),
        lambda: LMDataLoader(list(pairs), bs=2).one_batch(),
        lambda: list(torch.utils.data.DataLoader(list(pairs))),
        lambda: ToTensor()(pairs[0]),
        lambda: SortedDL([(text,) for text in pairs], bs=2, before_batch=pad_input, num_workers=0).one_batch(),
        lambda: block.dataloaders(pairs, bs=2),
    ]
    for call in calls:
        with pytest.raises(CorpusError, match="[Pp]acked"):
            call()


def test_text_vocab_tokenizes_as_the_other_corpus_did(tmp_path):
    other = build_corpus(FRAME, tok=TrainBPE(270))
    FRAME.to_csv(tmp_path / "labels.csv", index=False)
    options = {"text_vocab": other.vocab, "splitter": EndSplitter(), "bs": 2, "pad_idx": other.vocab.eos_id}
    for dls in (CompactTextDataLoaders.from_df(FRAME, **options), CompactTextDataLoaders.from_csv(tmp_path, **options)):
        assert [ids.tolist() for ids, _ in dls.valid_ds] == [list(text) for text in other[80:]]
        assert dls.test_dl([FRAME.text[7]]).one_batch()[0].tolist() == [list(other[7])]


@pytest.mark.parametrize("splitter", [RandomSplitter(seed=0), EndSplitter()], ids=["random", "end"])
@pytest.mark.parametrize("source", ["corpus", "numbers", "frame", "texts"])
def test_no_splitter_puts_copies_on_both_sides(corpus, splitter, source):
    mix = mix_corpora([corpus, corpus[:20]], [1, 1])
    labels = mix.column("label")
    items, get_y = {
        "corpus": (mix, lambda text: FRAME.label[int(text.text.split()[-1])]),
        "texts": (list(mix), lambda text: FRAME.label[int(text.text.split()[-1])]),
        "numbers": (range(len(mix)), labels.__getitem__),
        "frame": (pd.DataFrame({"label": labels}), ColReader("label")),
    }[source]
    block = DataBlock((CompactTextBlock.from_corpus(mix), CategoryBlock), get_y=get_y, splitter=splitter)
    dls = block.dataloaders(items, bs=2)
    train, valid = map(get_texts, dls.loaders)
    assert valid and not set(train) & set(valid)
    assert sorted(train + valid) == sorted(text.text for text in mix)
    for loader in dls.loaders:
        assert [int(label) for _, label in loader.dataset] == [int(text.split()[-1]) % 2 for text in get_texts(loader)]


def test_from_corpus_keeps_copies_together(corpus):
    mix = mix_corpora([mix_corpora([corpus, corpus[:20]], [1, 1]), corpus[:30]], [1, 1])
    for options in ({}, {"valid_col": "is_valid"}):
        for kind in ({}, {"label_col": "label"}):
            train, valid = map(get_texts, CompactTextDataLoaders.from_corpus(mix, bs=2, **options, **kind).loaders)
            assert valid and not set(train) & set(valid) and len(train + valid) == len(mix)


@pytest.mark.parametrize("is_lm", [False, True])
def test_making_a_loader_deletes_no_row_of_its_dataset(is_lm):
    block = CompactTextBlock.from_df("text", is_lm=is_lm, tok="bytes")
    dataset = Datasets(FRAME.assign(text=["", *FRAME.text[1:]]), [[ColReader("text"), *block.type_tfms]])
    loader = block.dl_type(dataset, bs=2, **block.dls_kwargs)
    assert (len(dataset), len(get_texts(loader))) == (100, 99)


@pytest.mark.parametrize("kind", ["csv", "folder"])
def test_corpora_of_a_source_that_has_changed_are_removed(tmp_path, kind):
    def write_source(row_count):
        FRAME[:row_count].to_csv(tmp_path / "labels.csv", index=False)
        (tmp_path / "texts").mkdir(exist_ok=True)
        for row in range(row_count):
            (tmp_path / "texts" / f"{row}.txt").write_text(FRAME.text[row], encoding="utf-8")

    def build_cached_corpus(shard_size):
        options = BYTES | {"is_lm": True, "shard_size": shard_size}
        if kind == "csv":
            return CompactTextDataLoaders.from_csv(tmp_path, **options).corpus.path
        return CompactTextDataLoaders.from_folder(tmp_path / "texts", valid_pct=0.2, **options).corpus.path

    write_source(20)
    plain, annotated, appended, _ = directories = [build_cached_corpus(size) for size in (1000, 2000, 3000, 4000)]
    assert all(directory.exists() for directory in directories)
    (annotated / "notes.txt").write_text("mine")
    build_corpus(["one more"], appended, append=True)
    (foreign := plain.with_name("0123456789ab")).mkdir()
    write_source(30)
    new = build_cached_corpus(4000)
    assert set(plain.parent.iterdir()) == {new, annotated, appended, foreign}
    assert [len(Corpus(directory)) for directory in (new, annotated, appended)] == [30, 20, 21]


def test_blocks_reject_an_argument_together_with_its_alias(tmp_path):
    with pytest.raises(ValueError, match="output_dir"):
        CompactTextBlock.from_folder(tmp_path, output_dir=tmp_path / "a", dest=tmp_path / "b")
    with pytest.raises(ValueError, match="tok_tfm"):
        CompactTextBlock("bytes", tok=str.split)


def test_a_classifier_honours_n_and_an_explicit_default_bs(corpus):
    make_loaders = partial(CompactTextDataLoaders.from_corpus, corpus, label_col="label")
    assert [len(make_loaders(max_tokens=9999, **options).one_batch()[0]) for options in ({}, {"bs": 64})] == [90, 64]
    assert sum(len(y) for _, y in make_loaders(bs=4, n=20).train) == 20


def test_explicit_ranks_get_the_same_split_without_a_seed(corpus):
    factories = (
        partial(CompactTextDataLoaders.from_corpus, corpus, bs=2),
        partial(CompactTextDataLoaders.from_df, FRAME, is_lm=True, **BYTES),
    )
    for factory in factories:
        assert get_texts(factory(rank=0, world_size=2).valid) == get_texts(factory(rank=1, world_size=2).valid)


@pytest.mark.parametrize("options", [{}, {"max_tokens": 99}])
@pytest.mark.parametrize("tok, pad_id", [("bytes", 255), ("google-bert/bert-base-uncased", 0), (TrainBPE(270), None)])
def test_a_classifier_pads_with_the_tokenizers_pad_id_or_refuses(tok, pad_id, options):
    corpus = build_corpus(FRAME.assign(text=["a " * (1 + n % 9) for n in range(100)]), tok=tok, keep_cols=["label"])
    if pad_id is None:
        with pytest.raises(CorpusError, match="no padding token.*pad_idx=0"):
            CompactTextDataLoaders.from_corpus(corpus, label_col="label", **options)
        options, pad_id = options | {"pad_idx": 0}, 0
    dls = CompactTextDataLoaders.from_corpus(corpus, label_col="label", seed=0, **options)
    ids = torch.cat([x.flatten() for x, _ in dls.valid])
    assert len(ids) > (ids != pad_id).sum() == dls.valid_ds.corpus.n_tokens
    config = awd_lstm_clas_config | {"emb_sz": 8, "n_hid": 8, "n_layers": 1}
    encoder = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False).model[0]
    x = dls.valid.one_batch()[0]
    assert (encoder(x)[1] == (x == pad_id)).all() and encoder.module.encoder.padding_idx == pad_id


def test_a_blocks_padding_works_in_a_stock_loader(corpus):
    dls = DataBlock(CompactTextBlock.from_corpus(corpus), dl_type=SortedDL).dataloaders(corpus[8:13], num_workers=0)
    assert dls.train.new(shuffle=False, drop_last=False).one_batch()[0][-1, -1] == 255


def test_from_df_rejects_the_default_valid_pct_together_with_a_splitter():
    with pytest.raises(ValueError, match="valid_pct and splitter"):
        CompactTextDataLoaders.from_df(FRAME, valid_pct=0.2, splitter=EndSplitter())


def test_a_classifier_applies_a_transform_that_follows_the_tokenizer():
    block = CompactTextBlock.from_df("text", tok="bytes", pad_idx=0)
    dataset = Datasets(FRAME[:2], [[ColReader("text"), *block.type_tfms, lambda ids: ids[:4]]])
    assert block.dl_type(dataset, bs=2, **block.dls_kwargs).one_batch()[0].tolist() == [list(b"text")] * 2
