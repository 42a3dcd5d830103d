import gc
import os
import pickle
import weakref
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import (
    BaseTokenizer,
    CategoryBlock,
    ColReader,
    DataBlock,
    Datasets,
    EndSplitter,
    LMDataLoader,
    MultiCategoryBlock,
    Numericalize,
    Pad_Chunk,
    Pipeline,
    RandomSplitter,
    RegressionBlock,
    SentencePieceTokenizer,
    SortedDL,
    TextBlock,
    TextDataLoaders,
    TfmdDL,
    Tokenizer,
    ToTensor,
    get_text_files,
    lowercase,
    pad_input,
    parent_label,
    set_seed,
    tensor,
)

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.block import CompactTextBlock
from fastai_compactlm.integrations.fastai.factories import CompactTextDataLoaders
from fastai_compactlm.integrations.fastai.transforms import CompactNumericalize
from fastai_compactlm.load.packed import PackedDataLoader
from fastai_compactlm.load.stream import StreamLMDataLoader
from fastai_compactlm.store.write import write_corpus

SMALL = {"bs": 4, "seq_len": 16, "num_workers": 0}


@pytest.fixture
def frame(paragraphs):
    rows = np.arange(60)
    columns = {
        "review": [text[:300] for text in paragraphs[:60]],
        "label": np.array(["neg", "pos", "meh"])[rows % 3],
        "title": [text[:20] for text in paragraphs[60:120]],
        "tags": np.array(["a", "a;b", "c;b", "c"])[rows % 4],
        "stars": rows % 5,
        "score": rows / 7,
        "is_valid": rows % 4 == 1,
    }
    return pd.DataFrame(columns, index=rows[::-1] * 3)


@pytest.fixture
def directory(frame, tmp_path):
    for number, row in enumerate(frame.itertuples()):
        split = "unsup" if number % 10 == 0 else "valid" if row.is_valid else "train"
        file = tmp_path / "texts" / split / row.label / f"{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(row.review, encoding="utf-8")
    return tmp_path / "texts"


def describe_batches(batches):
    return [[(type(values), values.dtype, values.tolist()) for values in batch] for batch in batches]


def assert_loaders_equal(compact, stock):
    assert list(compact.vocab) == list(stock.vocab)
    for actual, reference in zip(compact.loaders, stock.loaders, strict=True):
        assert len(actual) == len(reference)
        assert describe_batches(actual.new(shuffle=False)) == describe_batches(reference.new(shuffle=False))
    assert describe_batches([compact.train_ds[1]]) == describe_batches([stock.train_ds[1]])
    batch = stock.valid.one_batch()
    assert compact.decode_batch(batch) == stock.decode_batch(batch)


def decode_splits(dls):
    return [
        sorted(tuple(map(str, item)) for batch in loader for item in loader.decode_batch(batch, max_n=999))
        for loader in (dls.train.new(drop_last=False), dls.valid)
    ]


FRAME_OPTIONS = {
    "lm": {"is_lm": True},
    "backwards lm": {"is_lm": True, "backwards": True, "val_bs": 3},
    "classifier": {},
    "backwards classifier": {"backwards": True, "valid_col": "is_valid", "label_col": "stars"},
    "two columns": {"text_col": ["title", "review"], "label_col": "label", "valid_col": 6},
    "delimited labels": {"label_col": "tags", "label_delim": ";", "y_block": MultiCategoryBlock},
    "label columns": {"label_col": ["label", "tags"]},
    "regression": {"label_col": "score", "y_block": RegressionBlock},
    "given vocab": {"text_vocab": ["xxunk", "xxpad", "xxbos", "the", "of"], "tok_tfm": BaseTokenizer()},
}


@pytest.mark.parametrize("options", FRAME_OPTIONS.values(), ids=FRAME_OPTIONS)
def test_from_df_matches_stock(frame, options):
    before = frame.copy()
    compact = CompactTextDataLoaders.from_df(frame, seed=1, **SMALL, **options)
    pd.testing.assert_frame_equal(frame, before)
    stock = TextDataLoaders.from_df(frame, seed=1, **SMALL, **options)
    assert_loaders_equal(compact, stock)
    assert list(compact.valid.dataset.items.index) == list(stock.valid.dataset.items.index)


def test_a_shuffled_classifier_matches_stock_order_with_and_without_workers(frame):
    def read_epoch(factory, **options):
        dls = factory.from_df(frame, seed=1, **SMALL | options)
        set_seed(5)
        return describe_batches(dls.train)

    assert (
        read_epoch(CompactTextDataLoaders)
        == read_epoch(TextDataLoaders)
        == read_epoch(CompactTextDataLoaders, num_workers=1)
    )


@pytest.mark.parametrize("name", ["lm", "backwards classifier", "two columns", "delimited labels", "regression"])
def test_from_csv_is_from_df(frame, tmp_path, name):
    frame.iloc[[0, 7, 8], [0, 2]] = " "
    frame.to_csv(tmp_path / "labels.csv", index=False)
    options = {"seed": 1} | SMALL | FRAME_OPTIONS[name]
    dls = CompactTextDataLoaders.from_csv(tmp_path, **options)
    assert_loaders_equal(dls, CompactTextDataLoaders.from_df(frame, **options))
    assert dls.path == tmp_path and len(dls.test_dl(frame).dataset) == len(frame)


def test_from_csv_reads_a_spreadsheets_flags_and_numbers(frame, tmp_path):
    saved = frame.assign(is_valid=frame.is_valid.map({True: "TRUE", False: "FALSE"}))
    saved.to_csv(tmp_path / "labels.csv", index=False, float_format="%.2f")
    options = {"valid_col": "is_valid", "label_col": "score", "y_block": RegressionBlock} | SMALL
    assert_loaders_equal(
        *(factory.from_csv(tmp_path, **options) for factory in (CompactTextDataLoaders, TextDataLoaders))
    )


def test_from_csv_without_a_header(frame, tmp_path):
    frame[["label", "review"]].to_csv(tmp_path / "a.dat", index=False, header=False, sep="|")
    options = {"header": None, "delimiter": "|", "text_col": 1, "label_col": 0, "seed": 1} | SMALL
    assert_loaders_equal(
        *(factory.from_csv(tmp_path, "a.dat", **options) for factory in (CompactTextDataLoaders, TextDataLoaders))
    )


def test_cached_corpora_are_reused_rebuilt_and_separate_per_setting(frame, tmp_path):
    def make_loaders(**options):
        return CompactTextDataLoaders.from_csv(tmp_path, is_lm=True, seed=1, **SMALL, **options)

    frame.to_csv(tmp_path / "labels.csv", index=False)
    first = make_loaders()
    manifest = first.corpus.path / "manifest.json"
    written, expected = manifest.stat().st_mtime_ns, describe_batches(first.valid)
    assert make_loaders(min_freq=1).corpus.path != first.corpus.path == make_loaders().corpus.path
    assert manifest.stat().st_mtime_ns == written and manifest.is_relative_to(tmp_path / "labels.csv_compact")
    assert describe_batches(pickle.loads(pickle.dumps(first.valid))) == expected
    frame[:50].to_csv(tmp_path / "labels.csv", index=False)
    assert len(make_loaders().train_ds) == 40 and describe_batches(first.valid) == expected
    assert make_loaders(dest=tmp_path / "chosen").corpus.path == tmp_path / "chosen"


def test_a_read_only_source_keeps_its_corpus_in_the_cache(frame, tmp_path, monkeypatch):
    (source := tmp_path / "input").mkdir()
    frame.to_csv(source / "labels.csv", index=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda path, mode: path != source)  # permissions don't bind root
    assert CompactTextDataLoaders.from_csv(source, **SMALL).corpus.path.is_relative_to(tmp_path / "cache")


@pytest.mark.parametrize("options", [{}, {"is_lm": True, "valid_pct": 0.3, "seed": 1}], ids=["classifier", "lm"])
def test_from_folder_matches_stock(directory, options):
    TextBlock.from_folder(directory, n_workers=0)  # with workers, stock's order among equal counts is a race
    assert_loaders_equal(
        *(factory.from_folder(directory, **SMALL, **options) for factory in (CompactTextDataLoaders, TextDataLoaders))
    )


def test_a_folder_block_skips_empty_files_but_not_in_a_test_set(directory):
    (empty := directory / "train" / "pos" / "empty.txt").touch()
    block = DataBlock(
        (CompactTextBlock.from_folder(directory), CategoryBlock), get_items=get_text_files, get_y=parent_label
    )
    dls = block.dataloaders(directory, bs=4)
    assert len(dls.train_ds) + len(dls.valid_ds) == 60
    files = [*dls.valid.items, empty]
    test = dls.test_dl(files, with_labels=True)
    strings = dls.test_dl([file.read_text(encoding="utf-8") for file in files])
    assert [item[0].tolist() for item in test.dataset] == [item[0].tolist() for item in strings.dataset]
    assert sum(len(y) for _, y in test) == len(files)


@pytest.mark.parametrize(
    "factory, options",
    [
        (
            lambda block: block.from_df("review", rules=[lowercase], min_freq=1, max_vocab=50),
            {"get_x": attrgetter("text")},
        ),
        (lambda block: block.from_df(["title", 0], mark_fields=False, tok_text_col="ids"), {"get_x": ColReader("ids")}),
        (lambda block: block.from_df("review", is_lm=True), {"get_x": lambda row: row.text[:20]}),
        (lambda block: block(Tokenizer.from_df("review"), min_freq=2), {"get_x": ColReader("text")}),
        (lambda block: block(Tokenizer(BaseTokenizer())), {"get_x": ColReader("review")}),
    ],
    ids=["rules", "fields", "getter", "df tokenizer", "plain tokenizer"],
)
def test_data_blocks_match_stock(frame, factory, options):
    def make_loaders(block_class):
        block = factory(block_class)
        labels = {} if "seq_len" in block.dls_kwargs else {"get_y": lambda row: len(row.review) % 2}
        blocks = [block, CategoryBlock] if labels else [block]
        return DataBlock(blocks, splitter=EndSplitter(), **options, **labels).dataloaders(frame, bs=4, num_workers=0)

    compact, stock = make_loaders(CompactTextBlock), make_loaders(TextBlock)
    if isinstance(stock.train, LMDataLoader):  # stock takes the lengths from before the getter, and misreads its stream
        stock.loaders = [
            LMDataLoader(dataset, [len(x) for (x,) in dataset], bs=4) for dataset in (stock.train_ds, stock.valid_ds)
        ]
    assert_loaders_equal(compact, stock)


def test_two_text_blocks_match_stock_and_take_new_rows(frame):
    def make_loaders(block):
        blocks = (block.from_df("review"), block.from_df("title"), CategoryBlock)
        getters = {"get_x": [ColReader("text")] * 2, "get_y": ColReader("label")}
        return DataBlock(blocks, splitter=EndSplitter(), **getters).dataloaders(frame, bs=4, num_workers=0)

    compact = make_loaders(CompactTextBlock)
    assert describe_batches(compact.valid) == describe_batches(make_loaders(TextBlock).valid)
    assert describe_batches(compact.test_dl(frame[48:], with_labels=True)) == describe_batches(compact.valid)


def test_sentencepiece_matches_stock_and_is_restored_on_reuse(frame, tmp_path):
    def make_loaders(factory):
        tokenizer = SentencePieceTokenizer(vocab_sz=200, cache_dir=tmp_path / "model")
        return factory.from_csv(tmp_path, is_lm=True, seed=1, tok_tfm=tokenizer, **SMALL)

    frame = frame[frame.review.map(str.isascii)]  # stock writes its training file in the locale's encoding
    frame.to_csv(tmp_path / "labels.csv", index=False)
    built, reused = make_loaders(CompactTextDataLoaders), make_loaders(CompactTextDataLoaders)
    assert_loaders_equal(built, make_loaders(TextDataLoaders))
    assert (
        reused.test_dl([frame.review.iloc[reused.valid_ds.items.index[0]]]).items[0].tolist()
        == reused.valid_ds[0][0].tolist()
    )


def test_items_behave_as_a_frame(frame):
    dls = CompactTextDataLoaders.from_df(frame, text_col="REVIEW", **SMALL)
    items = pd.concat([dls.train_ds.items, dls.valid_ds.items]).sort_values("text_length")
    assert list(items.text.map(len)) == list(items.text_length) and list(items.review) == list(items.text)
    assert items.text.iloc[0].text[:12] in items.to_csv() and "xxbos" in repr(items.text.head())


def test_item_transforms_and_other_padding_are_applied(frame):
    def make_loaders(block):
        blocks = (block.from_df("review"), CategoryBlock)
        getters = {"get_x": ColReader("text"), "get_y": ColReader("label")}
        return DataBlock(
            blocks, splitter=EndSplitter(), item_tfms=lambda values: values + 1 if values.ndim else values, **getters
        )

    compact, stock = (
        make_loaders(block).dataloaders(frame, bs=4, num_workers=0) for block in (CompactTextBlock, TextBlock)
    )
    assert describe_batches(compact.valid) == describe_batches(stock.valid)


def test_empty_rows_are_dropped_after_the_split_with_their_labels(frame):
    frame = frame.assign(review=[f"text {n}" for n in range(60)], label=[f"class {n % 7}" for n in range(60)])
    whole = decode_splits(CompactTextDataLoaders.from_df(frame, seed=1, min_freq=1, **SMALL))
    frame.iloc[[3, 4, 20, 59], 0] = [None, np.nan, "", " \n"]
    expected = [[item for item in split if item[0].split()[-1] not in ("3", "4", "20", "59")] for split in whole]
    blocks = (CompactTextBlock.from_df("review", min_freq=1), CategoryBlock)
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("label"), splitter=RandomSplitter(seed=1))
    for dls in (CompactTextDataLoaders.from_df(frame, seed=1, min_freq=1, **SMALL), block.dataloaders(frame, bs=4)):
        assert decode_splits(dls) == expected and "nan" not in dls.vocab[0]
        assert sum(len(y) for _, y in dls.test_dl(frame, with_labels=True)) == 60
        assert [len(x) for (x,) in dls.test_dl([None, "", "text"]).dataset] == [1, 1, 2]


def test_test_dl_tokenizes_as_training_did(frame):
    frame.iloc[1, 2] = None
    frame.iloc[5, 0] = "odd \n \n spaces\t \t" * 3
    dls = CompactTextDataLoaders.from_df(frame, text_col=["title", "review"], valid_col="is_valid", **SMALL)
    new = frame[frame.is_valid]
    assert describe_batches(dls.test_dl(new, with_labels=True)) == describe_batches(dls.valid)
    assert [x.tolist() for (x,) in dls.test_dl(new[["review", "title"]])] == [x.tolist() for x, _ in dls.valid]
    with pytest.raises(CorpusError, match=r"should be in \['title', 'review'\]"):
        dls.test_dl(new[["review"]])


@pytest.mark.parametrize("is_lm", [False, True])
def test_the_source_strings_are_released(frame, is_lm):
    class WeakReferenceableString(str):
        pass

    def make_loaders():
        cells = [WeakReferenceableString(text) for text in frame.review]
        source = pd.DataFrame({"review": pd.Series(cells, dtype=object), "label": list(frame.label)})
        block = DataBlock(
            (CompactTextBlock.from_df("review"), CategoryBlock), get_x=ColReader("text"), get_y=ColReader("label")
        )
        dls = CompactTextDataLoaders.from_df(source, is_lm=True, **SMALL) if is_lm else block.dataloaders(source, bs=4)
        return dls, list(map(weakref.ref, cells))

    dls, cells = make_loaders()
    gc.collect()
    assert not any(cell() for cell in cells) and len(dls.one_batch()[0]) == 4


def test_from_corpus(frame, tmp_path):
    frame.iloc[2, 0] = ""
    corpus = build_corpus(frame, tmp_path / "corpus", text_col="review", keep_cols=["label", "is_valid"])
    train, valid = corpus.split(0.1, seed=2)
    dls = CompactTextDataLoaders.from_corpus(tmp_path / "corpus", seed=2, bs=4, seq_len=16)
    assert describe_batches(dls.train) == describe_batches(StreamLMDataLoader(train, 4, 16, shuffle=True, seed=2))
    dls = CompactTextDataLoaders.from_corpus(corpus, seed=2, bs=4, seq_len=16, packed=True, strategy="whole", val_bs=2)
    assert describe_batches(dls.valid) == describe_batches(PackedDataLoader(valid, 2, 16, "whole", seed=2))

    expected = CompactTextDataLoaders.from_df(frame, valid_col="is_valid", **SMALL)
    assert_loaders_equal(
        CompactTextDataLoaders.from_corpus(corpus, label_col="label", valid_col="is_valid", **SMALL), expected
    )
    blocks, flags = (CompactTextBlock.from_corpus(corpus, seq_len=16), CategoryBlock), corpus.column("is_valid")
    by_row = DataBlock(blocks, get_y=ColReader("label"), splitter=lambda rows: (~rows.is_valid, rows.is_valid))
    assert_loaders_equal(by_row.dataloaders(frame, bs=4), expected)
    by_number = DataBlock(blocks, get_y=corpus.column("label").__getitem__, splitter=lambda _: (~flags, flags))
    assert_loaders_equal(by_number.dataloaders(range(len(corpus)), bs=4), expected)


def test_a_block_reads_a_corpus_in_place(frame, tmp_path):
    corpus = build_corpus(frame.review, tmp_path / "corpus")
    dls = DataBlock(CompactTextBlock.from_corpus(corpus, is_lm=True), splitter=EndSplitter()).dataloaders(corpus, bs=4)
    assert dls.valid.corpus.path == corpus.path
    assert describe_batches(dls.valid) == describe_batches(StreamLMDataLoader(corpus[48:], 4))


def test_ranks_get_the_same_split_without_a_seed(frame, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    corpus = build_corpus(frame.review)
    for factory in (
        lambda: CompactTextDataLoaders.from_df(frame, **SMALL),
        lambda: CompactTextDataLoaders.from_corpus(corpus, **SMALL),
    ):
        assert factory().corpus.fingerprint == factory().corpus.fingerprint


def test_packed_and_token_budgets(frame, directory):
    for dls in (
        CompactTextDataLoaders.from_df(frame, packed=True, **SMALL),
        CompactTextDataLoaders.from_folder(directory, packed=True, **SMALL),
    ):
        assert sum(int((y != -100).sum()) for _, _, y in dls.train) == dls.corpus.n_tokens and dls.n_inp == 2
    budget = CompactTextDataLoaders.from_df(frame, seed=1, max_tokens=400)
    assert max(x.numel() for x, _ in budget.train) <= 400
    assert decode_splits(budget) == decode_splits(CompactTextDataLoaders.from_df(frame, seed=1, **SMALL))


def test_a_subword_tokenizer_decodes_to_the_text(frame):
    dls = CompactTextDataLoaders.from_df(
        frame, is_lm=True, tok_tfm="openai-community/gpt2", valid_col="is_valid", bs=1, seq_len=999
    )
    assert dls.decode_batch(dls.valid.one_batch())[0][0].startswith(
        "<|endoftext|>".join(frame.review[frame.is_valid][:2])
    )


@pytest.mark.parametrize("is_lm", [False, True])
def test_displayed_text_is_escaped(is_lm, monkeypatch, capsys):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda html: shown.append(html.data))
    frame = pd.DataFrame({"text": ["<script>alert(1)</script> \x1b[2J"] * 20, "label": "<b>"})
    dls = CompactTextDataLoaders.from_df(frame, is_lm=is_lm, tok_tfm=BaseTokenizer(), rules=[], bs=2)
    dls.show_batch()
    dls.show_results(batch := dls.one_batch(), batch[1])
    assert shown and "\x1b" not in capsys.readouterr().out
    assert all(
        "&lt;script&gt;" in html and not any(bad in html for bad in ("<script", "<b>", "\x1b")) for html in shown
    )


def test_bad_input_raises_a_specific_error(frame, tmp_path):
    cases = [
        ({"text_col": "body"}, "review.*label"),
        ({"label_col": "body"}, "review.*label"),
        ({"valid_col": 9}, "review.*label"),
        ({"is_lm": True, "bs": 5_000}, "at least 5001 tokens"),
        ({"is_lm": True, "bs": 500, "valid_pct": 0.02}, "at least 501 tokens"),
        ({"splitter": lambda rows: ([], range(len(rows)))}, "left for training"),
    ]
    for options, message in cases:
        with pytest.raises(CorpusError, match=message):
            CompactTextDataLoaders.from_df(frame, **options)
    with pytest.raises(CorpusError, match="no text"):
        CompactTextDataLoaders.from_df(frame.assign(review=""))
    with pytest.raises(CorpusError, match="'label' .* no value in row 177"):
        CompactTextDataLoaders.from_df(frame.assign(label=[None, *frame.label[1:]]))
    with pytest.raises(CorpusError, match="labels.csv"):
        CompactTextDataLoaders.from_csv(tmp_path)
    with pytest.raises(CorpusError, match="no directory"):
        CompactTextDataLoaders.from_folder(tmp_path / "missing")
    with pytest.raises(CorpusError, match="keep_cols"):
        CompactTextDataLoaders.from_corpus(write_corpus([[0]] * 20, None, ["a"]), label_col="label")
    assert not list(tmp_path.iterdir())


def test_no_validation_set(frame):
    for is_lm in (False, True):
        assert list(CompactTextDataLoaders.from_df(frame, is_lm=is_lm, valid_pct=0, **SMALL).valid) == []


def test_numericalize_in_datasets_counts_the_training_split(frame):
    def make_datasets(*tfms):
        return Datasets(list(frame.review), [[Tokenizer(BaseTokenizer()), *tfms]], splits=EndSplitter()(frame))

    compact, stock = make_datasets(CompactNumericalize(min_freq=1)), make_datasets(Numericalize(min_freq=1))
    assert compact.vocab == stock.vocab and len(compact.vocab) > 256 and isinstance(compact[0][0], Text)
    assert compact.decode(compact[3]) == stock.decode(stock[3])
    expected = stock.dataloaders(dl_type=LMDataLoader, **SMALL)
    widened = make_datasets(CompactNumericalize(min_freq=1), ToTensor()).dataloaders(dl_type=LMDataLoader, **SMALL)
    for pad in (pad_input, Pad_Chunk(seq_len=16)):
        actual, reference = (SortedDL(items, bs=4, before_batch=pad, num_workers=0) for items in (compact, stock))
        assert [ids.tolist() for (ids,) in actual] == [ids.tolist() for (ids,) in reference]
    assert tensor(compact[0][0]).dtype == torch.int64
    for dls in (*(compact.dataloaders(dl_type=kind, **SMALL) for kind in (StreamLMDataLoader, LMDataLoader)), widened):
        assert describe_batches(dls.valid) == describe_batches(expected.valid)
        assert dls.decode_batch(batch := dls.valid.one_batch()) == expected.decode_batch(batch)
    (ids,) = TfmdDL(compact, bs=1, num_workers=0).one_batch()
    assert ids.dtype == torch.int64 and ids[0].tolist() == stock[0][0].tolist()


def test_numericalize_avoids_the_bugs_of_stock():
    numericalize = CompactNumericalize(min_freq=1, max_vocab=65_536)
    with pytest.raises(CorpusError, match="no vocab yet"):
        numericalize(["a"])
    with pytest.raises(AttributeError):
        numericalize.setup(text.split() for text in [None])
    pipeline = Pipeline([numericalize])
    pipeline.setup([map(str, range(70_000))])
    assert numericalize.vocab.dtype == np.uint16
    assert numericalize.o2i["unseen"] == 0 and "unseen" not in numericalize.o2i
    assert pipeline.decode(pipeline(["7", "unseen"])) == ["7", "xxunk"]
