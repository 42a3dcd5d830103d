"""Groups arrive whole, and every target once, through views, loaders, ranks and resumes."""

import pickle
import re
from collections import Counter
from itertools import chain, islice, pairwise

import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import RandomSplitter
from fastai.learner import load_learner
from fastai.text.all import AWD_LSTM, LMDataLoader, language_model_learner
from stores import run_web_server

from fastai_compactlm.all import (
    CompactTextBlock,
    CompactTextDataLoaders,
    Corpus,
    CorpusError,
    PackCollator,
    PackedDataLoader,
    SmallGPT,
    StreamLMDataLoader,
    Text,
    TokenBudgetDataLoader,
    Vocab,
    build_corpus,
    causal_lm_learner,
    concat_corpora,
    dedup_corpus,
    embed_corpus,
    evaluate_corpus,
    mix_corpora,
    write_corpus,
)
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks

VOCAB, SEQ_LEN = Vocab(["xxeos", *map(str, range(1, 200))]), 48


def make_corpus(kind, group_count, seed=0, dest=None):
    "Return `pairs`, `turns` (groups of 1 to 4) or `plain` documents, which are up to 4 rows long."
    rng, docs, masks, sizes = np.random.default_rng(seed), [], [], []
    for _ in range(group_count):
        sizes.append({"pairs": 2, "turns": rng.integers(1, 5), "plain": 1}[kind])
        prompt = rng.integers(10, 200, rng.integers(4, 4 * SEQ_LEN if kind == "plain" else 16))
        for member in range(sizes[-1]):
            docs.append(np.r_[prompt, 1 + member, rng.integers(10, 200, rng.integers(0, 12))])
            masks.append(np.arange(len(docs[-1])) >= len(prompt) * (kind != "plain"))
            prompt = np.r_[prompt, rng.integers(10, 200, 5 * (kind == "turns"))]
    lengths, closed = np.array([len(doc) for doc in docs]), rng.random(len(docs)) < 0.3
    groups = {"group_sizes": np.array(sizes), "has_pairs": kind == "pairs"}
    return write_blocks(
        [Block(np.concatenate(docs), lengths, None, np.concatenate(masks), closed, **groups)], dest, VOCAB
    )


def describe_text(text):
    "Return the inputs and the targets of a document, computed without a loader."
    ids, mask = text.ids.tolist(), [True] * len(text) if text.learned is None else text.learned.tolist()
    if not text.closed:
        ids, mask = [*ids, 0], [*mask, mask[-1]]
    return tuple(ids), (*(token if is_target else -100 for token, is_target in zip(ids[1:], mask[1:])), -100)  # noqa: B905


def read_groups(corpus):
    docs = map(describe_text, corpus)
    return [tuple(islice(docs, size)) for size in corpus.group_sizes]


def has_target(doc):
    return max(doc[1]) >= 0


def count_expected_items(corpus, seq_len=SEQ_LEN):
    "Count the groups, with each row's worth of a document that is longer than a row as a group of its own."
    items = Counter()
    for group in read_groups(corpus):
        x, y = group[0]
        parts = [((x[start : start + seq_len], y[start : start + seq_len]),) for start in range(0, len(x), seq_len)]
        items.update([group] if len(group) > 1 else [part for part in parts if has_target(part[0])])
    return items


def split_items(batch, expected_items):
    "Return the groups of one rank's batch. Fail unless its documents, in row-major order, are whole groups."
    x, pos, y = (part.flatten().tolist() for part in batch)
    bounds = pairwise([*np.flatnonzero(np.equal(pos, 0)), len(x)])
    docs, items = [doc for a, b in bounds if has_target(doc := (tuple(x[a:b]), tuple(y[a:b])))], []
    while docs:
        size = max(size for size in range(1, 5) if tuple(docs[:size]) in expected_items)
        items.append(tuple(docs[:size]))
        del docs[:size]
    return items


def count_distinct_tokens(items):
    return sum(len({x[:stop] for x, _ in item for stop in range(1, len(x) + 1)}) for item in items)


def apply_random_view(rng, corpus, kind, directory, url):
    "Return a random view or copy of `corpus`, after checking that it consists of the expected whole groups."
    groups, seed = read_groups(corpus), int(rng.integers(1, 2**30))
    names = "slice select split concat mix copy compress append dedup truncate pickle url".split()
    other = make_corpus(kind if kind == "pairs" else rng.choice(["turns", "plain"]), 12, seed)
    match name := rng.choice(names):
        case "slice":
            view, expected = corpus[corpus.group_offsets[len(groups) // 5] :], groups[len(groups) // 5 :]
        case "select":
            indices = rng.integers(0, len(groups), len(groups))
            view, expected = corpus.select_groups(indices), [groups[index] for index in indices]
        case "split":
            view, valid = corpus.split(0.2, seed)
            assert Counter(read_groups(view) + read_groups(valid)) == Counter(groups)
            assert not set(view.group_identities) & set(valid.group_identities)
            return view
        case "concat":
            view, expected = concat_corpora([other, corpus]), read_groups(other) + groups
        case "mix":
            view = mix_corpora([corpus, other], [corpus.n_tokens, 2.5 * other.n_tokens], seed, verbose=False)
            assert set(read_groups(view)) == {*groups, *read_groups(other)}
            return view
        case "copy" | "compress":
            view, expected = write_corpus(corpus, directory, compress=name == "compress", shard_size=1500), groups
        case "append":
            write_corpus(corpus, directory)
            view, expected = write_corpus(other, directory, append=True), groups + read_groups(other)
        case "dedup":
            view = dedup_corpus(concat_corpora([corpus, write_corpus(corpus, None)]), progress=False)
            assert set(read_groups(view)) == set(groups) and len(view.group_sizes) <= len(groups)
            return view
        case "truncate":
            view = corpus.truncate(length := int(rng.integers(20, 40)), quiet=True)
            cut = [[(x[:length], (*y[:length][:-1], -100)) for x, y in group] for group in groups]
            expected = [kept for group in cut if (kept := tuple(filter(has_target, group)))]
        case "pickle":
            view, expected = pickle.loads(pickle.dumps(corpus)), groups
        case "url":
            write_corpus(corpus, directory, shard_size=1500)
            view, expected = Corpus(url, cache_dir=directory.with_name("cache")), groups
    assert read_groups(view) == expected, name
    return view


@pytest.mark.parametrize("seed", range(24))
def test_every_group_arrives_whole_and_every_target_once(seed, tmp_path, monkeypatch):
    rng, kind = np.random.default_rng(seed), ["pairs", "turns"][seed % 2]
    if seed % 4 < 2:  # no corpus at a URL is then small enough to be fetched whole
        monkeypatch.setattr("fastai_compactlm.load.block_shuffle.SMALL_CORPUS_BYTES", 0)
    with run_web_server(tmp_path) as server:
        corpus = make_corpus(kind, 120, seed)
        for index in range(4):
            corpus = apply_random_view(rng, corpus, kind, tmp_path / str(index), f"{server.url}/{index}")
        expected, strategy = count_expected_items(corpus), str(rng.choice(["fill", "whole", "concat"]))
        options = {"seq_len": SEQ_LEN, "strategy": strategy, "shuffle": bool(rng.integers(3))}
        options["shuffle_window"] = [None, False, True, 4000][rng.integers(4)]

        def make_ranks(world_size, **more):
            bs = 6 // world_size
            return [
                PackedDataLoader(corpus, bs, rank=r, world_size=world_size, **options | more) for r in range(world_size)
            ]

        def read_steps(loaders, step_count=None):
            shares = zip(*(islice(loader, step_count) for loader in loaders), strict=True)
            return [Counter(chain(*(split_items(batch, expected) for batch in step))) for step in shares]

        [single], ranks = make_ranks(1, seed=seed), make_ranks(rng.choice([1, 2, 3, 6]), seed=seed)
        for _ in range(2):
            steps, step_count = read_steps([single]), rng.integers(1, len(single) + 1)
            assert sum(steps, Counter()) == expected and len(steps) == len(single) == len(ranks[-1])
            assert max(count_distinct_tokens(step.elements()) for step in steps) <= 6 * SEQ_LEN
            first_steps, state = read_steps(ranks, step_count), ranks[0].state_dict()
            ranks = make_ranks(rng.choice([1, 2, 3, 6]))
            for loader in ranks:
                loader.load_state_dict(state)
            assert first_steps + read_steps(ranks) == steps

        budget_options = {"shuffle": options["shuffle"], "seed": 0, "shuffle_window": options["shuffle_window"]}
        ranks = [TokenBudgetDataLoader(corpus, 300, rank=rank, world_size=2, **budget_options) for rank in range(2)]
        batches = [batch for step in zip(*ranks, strict=True) for batch in step]
        assert len(batches) == 2 * len(ranks[0])
        assert sorted(chain(*(docs.tolist() for *_, docs in batches))) == list(range(len(corpus)))
        group_indices, sizes = np.arange(len(corpus.group_sizes)).repeat(corpus.group_sizes), corpus.group_sizes
        for x, _, docs in batches:
            groups = np.unique(group_indices[docs.numpy()])
            assert sizes[groups].sum() == len(docs) > 0 and (x.numel() <= 300 or len(groups) <= 3)


@pytest.mark.parametrize("kind", ["pairs", "turns"])
def test_batches_are_full_and_balanced_with_little_padding(kind):
    corpus = make_corpus(kind, 1500)
    expected = count_expected_items(corpus, 64)
    ranks = [PackedDataLoader(corpus, 8, 64, shuffle=True, seed=0, rank=rank, world_size=2) for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    costs = np.array([[count_distinct_tokens(split_items(batch, expected)) for batch in step] for step in steps])
    assert len(steps) <= costs.sum() // 1024 + 2 and np.ptp(costs[:-1], axis=1).max() <= 40
    assert sum(x.numel() for step in steps for x, _, _ in step) < 1.2 * corpus.count_positions(True).sum()
    first_epoch, second_epoch = (
        {frozenset(split_items(batch, expected)) for batch in batches}
        for batches in ((step[0] for step in steps), ranks[0])
    )
    assert not first_epoch & second_epoch


def test_a_mix_of_long_text_and_a_few_groups_loses_no_token():
    corpus = concat_corpora([make_corpus("plain", 200), make_corpus("turns", 5)])
    expected, loader = count_expected_items(corpus), PackedDataLoader(corpus, 8, SEQ_LEN, shuffle=True)
    assert Counter(chain(*(split_items(batch, expected) for batch in loader))) == expected
    assert sum(len(x) for x, _, _ in loader) * SEQ_LEN < 1.15 * corpus.count_positions(True).sum()


def test_a_block_shuffle_reads_each_block_once_and_separates_copies(tmp_path):
    local = make_corpus("pairs", 3000, dest=tmp_path / "pairs")
    options = {"bs": 4, "seq_len": SEQ_LEN, "shuffle": True, "seed": 0, "shuffle_window": True}
    with run_web_server(tmp_path) as server:
        remote = Corpus(f"{server.url}/pairs", cache_dir=tmp_path / "cache", cache_limit=local.nbytes // 2)
        loader = PackedDataLoader(remote, **options)
        server.sent.clear()
        assert [y.tolist() for *_, y in loader] == [y.tolist() for *_, y in PackedDataLoader(local, **options)]
        assert 0 < sum(server.sent) < 1.2 * local.nbytes
    repeated = local.select_groups(np.arange(3000).repeat(2))
    expected = count_expected_items(local)
    batches = [split_items(batch, expected) for batch in PackedDataLoader(repeated, **options)]
    assert sum(len(items) - len(set(items)) for items in batches) < 30


def test_loader_keywords_keep_groups_whole():
    corpus = make_corpus("pairs", 60)
    expected, loader = count_expected_items(corpus), PackedDataLoader(corpus, 2, SEQ_LEN, shuffle=True, seed=0)
    targets = [y.tolist() for *_, y in loader]
    assert [y.tolist() for *_, y in loader.new(num_workers=2)] == targets
    assert [y.tolist() for *_, y in loader.new(drop_last=True)] == targets[:-1]
    in_order = PackedDataLoader(corpus, 2, SEQ_LEN, "concat", n=41)
    assert [item for batch in in_order for item in split_items(batch, expected)] == read_groups(corpus)[:20]
    budget = TokenBudgetDataLoader(corpus, bs=5, n=41)
    assert [len(docs) for *_, docs in budget] == [4] * 10 and sorted(budget.get_idxs()) == list(range(40))
    assert len(loader.show_batch(show=False, max_pieces=99)) == 2 * len(split_items(loader.one_batch(), expected))
    x, _, y = PackedDataLoader(corpus[:2], 1, SEQ_LEN, rank=1, world_size=2).one_batch()
    assert x.shape == (1, SEQ_LEN) and (y == -100).all()


@pytest.mark.parametrize("kind, bs, seq_len", [("pairs", 8, 24), ("pairs", 1, 30), ("turns", 1, 48), ("chosen", 4, 20)])
def test_the_truncate_call_in_the_error_fixes_it(kind, bs, seq_len):
    corpus = make_corpus("pairs", 90).chosen if kind == "chosen" else make_corpus(kind, 90)
    groups = read_groups(corpus)
    is_long = [max(len(x) for x, _ in g) > seq_len or count_distinct_tokens([g]) > bs * seq_len for g in groups]
    with pytest.raises(CorpusError, match=f"^{sum(is_long)} of 90 ") as error:
        PackedDataLoader(corpus, bs, seq_len)
    length = int(re.search(r"corpus\.truncate\((\d+)\)", str(error.value))[1])
    assert len(CompactTextDataLoaders.from_corpus(corpus.truncate(length), bs=bs, seq_len=seq_len).valid)
    with pytest.raises(CorpusError):
        PackedDataLoader(corpus.truncate(length + 1), bs, seq_len)
    assert len(PackedDataLoader(corpus, bs, int(re.search(r"Pass seq_len=(\d+)", str(error.value))[1])))
    if kind != "chosen":
        with pytest.raises(CorpusError, match=rf"^{sum(is_long)} of 90 .*truncate\({length}\)"):
            CompactTextDataLoaders.from_corpus(corpus, bs=bs, seq_len=seq_len)


def test_a_view_that_separates_pairs_is_refused_with_a_filter_that_works():
    corpus = make_corpus("pairs", 30)
    mask = corpus.lens < 18
    for view in (corpus[mask], corpus[::-1], corpus[1:], corpus[[0, 3]]):
        with pytest.raises(CorpusError, match="apart from the other side") as error:
            PackedDataLoader(view, 2, SEQ_LEN)
    filtered = eval(str(error.value).split()[-2] + str(error.value).split()[-1], {"corpus": corpus, "mask": mask})
    assert len(PackedDataLoader(filtered, 2, SEQ_LEN)) and filtered.lens.max() < 18


def test_splits_keep_groups_whole():
    corpus = make_corpus("turns", 80)
    block = DataBlock(CompactTextBlock.from_corpus(corpus, is_lm=True), splitter=RandomSplitter(0.3, seed=0))
    for dls in (
        CompactTextDataLoaders.from_corpus(corpus, valid_pct=0.3, seed=0, bs=1),
        *(block.dataloaders(items, bs=2) for items in (corpus, list(corpus), list(range(len(corpus))))),
    ):
        train, valid = (read_groups(loader.corpus) for loader in dls.loaders)
        assert sorted(train + valid) == sorted(read_groups(corpus)) and 12 < len(valid) < 36
    assert CompactTextDataLoaders.from_corpus(make_corpus("pairs", 30)).train.bs == 8
    group = corpus.group_sizes.argmax()
    last_turn = corpus[corpus.group_offsets[group + 1] - 1]
    for valid_match, text in (("content", Text(last_turn.ids, VOCAB)), ("id", last_turn)):
        dls = CompactTextDataLoaders.from_corpus(corpus, valid=write_corpus([text], None), valid_match=valid_match)
        assert read_groups(dls.train.corpus) == read_groups(corpus.select_groups(np.arange(80) != group))


def test_supervised_use_of_pairs_is_refused():
    import lightning
    from accelerate import Accelerator

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit_lightning(loader):
        lightning.Trainer(max_steps=1, barebones=True, accelerator="cpu").fit(Module(), loader)

    corpus = make_corpus("pairs", 30)
    loader = PackedDataLoader(corpus, 2, SEQ_LEN)
    for call in (
        lambda: StreamLMDataLoader(corpus, 2),
        lambda: LMDataLoader(corpus),
        lambda: PackCollator(0)(list(corpus[:4])),
        lambda: language_model_learner(DataLoaders(loader, loader), AWD_LSTM, pretrained=False),
        lambda: evaluate_corpus(SmallGPT(len(VOCAB), SEQ_LEN, width=16), corpus),
        lambda: Accelerator(cpu=True).prepare(loader),
        lambda: fit_lightning(loader),
    ):
        with pytest.raises(CorpusError, match=r"corpus\.chosen"):
            call()
    allowed = loader.new(allow_pairs=True).new()
    fit_lightning(allowed)
    assert len(list(Accelerator(cpu=True).prepare(allowed))) == len(loader)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_learner_and_inference_match_the_documents_run_alone(tmp_path):
    corpus, model = make_corpus("turns", 30).truncate(28, quiet=True), SmallGPT(len(VOCAB), SEQ_LEN, width=16).eval()
    docs = [tuple(torch.tensor([part]) for part in doc) for doc in chain(*read_groups(corpus))]
    with torch.no_grad():
        logits = torch.cat([model(x, torch.arange(x.shape[1])[None])[0] for x, _ in docs])
    loss = pytest.approx(torch.nn.functional.cross_entropy(logits, torch.cat([y[0] for _, y in docs])).item(), rel=1e-4)
    loader = PackedDataLoader(corpus, 3, SEQ_LEN)
    learn = causal_lm_learner(DataLoaders(loader.new(shuffle=True), loader), model)
    probabilities, y = learn.get_preds()
    from_preds = torch.nn.functional.nll_loss(probabilities.log().flatten(0, 1), y.flatten()).item()
    assert [learn.validate()[0], from_preds, evaluate_corpus(model, corpus, progress=False).loss] == [loss] * 3
    copies = write_corpus([text.ids for text in corpus], None, VOCAB)
    vectors = [
        embed_corpus(model, view, tmp_path / f"{i}.npy", progress=False) for i, view in enumerate([corpus, copies])
    ]
    np.testing.assert_allclose(*vectors, atol=1e-5)
    learn.export(tmp_path / "export.pkl")
    assert load_learner(tmp_path / "export.pkl").dls.valid.new(corpus).one_batch()[2].equal(loader.one_batch()[2])


def test_a_classifier_with_a_validation_column_keeps_groups_whole():
    rows = [
        {"prompt": f"{n}:", "chosen": "a" * (1 + n), "rejected": "b", "label": n % 2, "held": n < 5} for n in range(20)
    ]
    columns = {"prompt_col": "prompt", "chosen_col": "chosen", "rejected_col": "rejected"}
    corpus = build_corpus(rows, tok="bytes", keep_cols=["label", "held"], progress=False, **columns)
    dls = CompactTextDataLoaders.from_corpus(corpus, label_col="label", valid_col="held", max_tokens=100, pad_idx=0)
    assert [loader.corpus.group_sizes.tolist() for loader in dls.loaders] == [[2] * 15, [2] * 5]
    for x, labels in dls.train:
        numbers = [int(bytes(row.tolist()).strip(b"\0").split(b":")[0]) for row in x]
        assert numbers[::2] == numbers[1::2] and labels.tolist() == [number % 2 for number in numbers]
