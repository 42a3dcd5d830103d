"""Features where they meet: conversations from an archive keep their targets through every route to a loss."""

import json
import pickle
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from stores import run_web_server
from tiny_models import tiny_lm
from transformers import TrainingArguments

from fastai_compactlm.all import (
    CompactTextDataLoaders,
    Corpus,
    PackCollator,
    PackedDataLoader,
    TrainBPE,
    build_corpus,
    causal_lm_learner,
    causal_lm_trainer,
    dedup_corpus,
    evaluate_corpus,
    find_overlap,
    find_phrase,
    mix_corpora,
    to_dataset,
    write_corpus,
)

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
N_CHATS, N_PLAIN, ROW = 60, 20, 256


def conversation(number, words):
    rng = np.random.default_rng(number)
    turns = [{"from": "system", "value": "Answer as the manual would, and in as few words as you can."}]
    for role in ["human", "gpt"] * (1 + number % 2):
        turns.append({"from": role, "value": " ".join(rng.choice(words, rng.integers(2, 7)))})
    return turns


@pytest.fixture(scope="module")
def made(tmp_path_factory, paragraphs):
    """Each conversation is saved twice, cleaned, mixed with plain text, compressed and served over HTTP."""
    directory, words = tmp_path_factory.mktemp("together"), " ".join(paragraphs[:50]).split()
    tok = build_corpus(paragraphs[:50], tok=TrainBPE(400), progress=False).vocab.tokenizer.to_transformers()
    tok.add_tokens(["<turn>", "<done>"], special_tokens=True)
    chats = [conversation(number, words) for number in range(N_CHATS)]
    with zipfile.ZipFile(directory / "chats.zip", "w") as archive:
        archive.writestr("a.json", json.dumps([{"conversations": chat} for chat in chats], indent=1))
        archive.writestr("b.jsonl", "".join(json.dumps({"conversations": chat}) + "\r\n" for chat in chats))
    built = build_corpus(
        directory / "chats.zip",
        directory / "raw",
        tok=tok,
        chat_col="conversations",
        chat_template=TEMPLATE,
        extensions=["json", "jsonl"],
    )
    texts = [" ".join(words[at : at + 12]) for at in range(0, 12 * N_PLAIN, 12)]
    plain, clean = build_corpus(texts, tok=tok, progress=False), dedup_corpus(built, near=0.8)
    mix = mix_corpora({"plain": plain, "chats": clean}, weights=[plain.n_tokens, clean.n_tokens])
    local = write_corpus(mix, directory / "mix", compress=True, shard_size=2000)
    with run_web_server(directory) as server:
        yield chats, clean, local, Corpus(f"{server.url}/mix", cache_dir=directory / "cache")


def targets_of(corpus):
    """Each pair of a token and the target that follows it, worked out a document at a time."""
    pairs = Counter()
    for text in corpus:
        ids = [*text, *[corpus.vocab.eos_id] * (not text.closed)]
        learned = np.ones(len(ids), bool) if text.learned is None else text.learned
        pairs.update((ids[at - 1], ids[at]) for at in range(1, len(ids)) if learned[at])
    return pairs


def targets_in(batches):
    return Counter(pair for x, _, y in batches for pair in zip(x[y >= 0].tolist(), y[y >= 0].tolist(), strict=True))


def test_what_is_learned_is_each_answer_once(made):
    chats, clean, local, remote = made
    answers = ["".join(f"{turn['value']}<done>" for turn in chat if turn["from"] == "gpt") for chat in chats]
    assert [clean.vocab.textify(text.ids[text.learned]) for text in clean] == answers
    assert list(remote) == list(local) == list(pickle.loads(pickle.dumps(remote)))
    assert remote.vocab.end_of_turn == ["<done>"]
    assert np.array_equal(find_overlap(remote, clean), remote.column("source") == "chats")
    assert set(find_phrase(remote, "as few words")[0]) == set(np.flatnonzero(remote.is_masked))


@pytest.mark.parametrize("shuffle_window", [None, True])
def test_two_ranks_that_resume_as_one_meet_each_target_once(made, shuffle_window):
    *_, local, remote = made
    options = dict(seq_len=ROW, shuffle=True, seed=1, shuffle_window=shuffle_window)
    ranks = [PackedDataLoader(remote, 2, rank=rank, world_size=2, **options) for rank in range(2)]
    batches = [next(iter(loader)) for loader in ranks]
    alone = PackedDataLoader(local, 4, **options)
    alone.load_state_dict(ranks[0].state_dict())
    assert targets_in([*batches, *alone]) == targets_of(local)


def test_rows_of_a_dataset_have_the_same_targets(made, tmp_path):
    *_, local, remote = made
    dataset = to_dataset(remote, cache_dir=tmp_path)
    assert targets_in([PackCollator(local.vocab.eos_id)(list(dataset))]) == targets_of(local)
    dataset.save_to_disk(tmp_path / "saved")
    assert targets_of(build_corpus(tmp_path / "saved", tok=remote, ids_col="input_ids")) == targets_of(local)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_every_trainer_has_one_loss(made, tmp_path):
    chats, _, local, remote = made
    model = tiny_lm("llama", vocab_size=len(local.vocab))
    train, valid = remote.split(0.3)
    with torch.no_grad():
        docs = [torch.tensor([*text, *[local.vocab.eos_id] * (not text.closed)]) for text in valid]
        losses = [
            torch.nn.functional.cross_entropy(model(d[None]).logits[0, :-1], d[1:], reduction="none") for d in docs
        ]
    masks = [slice(None) if text.learned is None else text.learned[1:] for text in valid]
    counted = torch.cat([loss[mask] for loss, mask in zip(losses, masks, strict=True)])
    expected = pytest.approx(counted.mean().item(), rel=1e-4)

    learn = causal_lm_learner(CompactTextDataLoaders.from_corpus(train, valid=valid, bs=2, seq_len=ROW), model)
    trainer = causal_lm_trainer(model, train, TrainingArguments(tmp_path, use_cpu=True, report_to=[]), valid, ROW)
    evaluation = evaluate_corpus(learn, valid, by="source")
    assert [learn.validate()[0], trainer.evaluate()["eval_loss"], evaluation.loss] == [expected] * 3
    assert set(evaluation.groups) == {"plain", "chats"}

    learn = causal_lm_learner(learn.dls, tiny_lm("llama", vocab_size=len(local.vocab)))
    learn.export(export := tmp_path / "export.pkl")
    assert load_learner(export).predict(chats[0][:2], 5) == learn.predict(chats[0][:2], 5)
