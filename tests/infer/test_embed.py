import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import N_VOCAB, PlainLM, random_docs, tiny_lm
from transformers import AutoConfig, AutoModel, AutoTokenizer

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.infer.embedding import embed_corpus
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.load.block_shuffle import partition_by_blocks
from fastai_compactlm.store.write import write_corpus

VOCAB = [str(number) for number in range(N_VOCAB)]
ENCODER = dict(vocab_size=N_VOCAB, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
DOCS = random_docs([1 + n * 7 % 40 for n in range(60)])


def make_encoder(kind="bert"):
    torch.manual_seed(0)
    sizes = dict(vocab_size=N_VOCAB, d_model=16, d_kv=8, d_ff=16, num_layers=1) if kind == "t5" else ENCODER
    return AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).eval()


@torch.no_grad()
def compute_states(model, ids):
    x = torch.tensor([ids])
    if isinstance(model, PlainLM):
        return model.states(x, torch.arange(len(ids))[None])[0].numpy()
    return getattr(model, "encoder" if model.config.is_encoder_decoder else "base_model")(x)[0][0].numpy()


def embed_quietly(model, docs, dest, *args, **options):
    return embed_corpus(model, docs, dest, *args, progress=False, **options)


def count_rows(model):
    rows = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


@pytest.mark.parametrize("kind", ["bert", "roberta", "fnet", "t5", "gpt2", "mistral", "bloom", "mamba", "plain"])
def test_vectors_equal_one_at_a_time(kind, tmp_path):
    make = make_encoder if kind in ("bert", "roberta", "fnet", "t5") else tiny_lm
    model = PlainLM().eval() if kind == "plain" else make(kind)
    states = [compute_states(model, doc) for doc in DOCS[:12]]
    for pooling, pool in {"mean": lambda s: s.mean(0), "cls": lambda s: s[0], "last": lambda s: s[-1]}.items():
        vectors = embed_quietly(model, DOCS[:12], tmp_path / "v.npy", pooling=pooling, max_tokens=100)
        np.testing.assert_allclose(vectors, list(map(pool, states)), atol=2e-5)


def test_minilm_keeps_its_final_special_token_when_truncated(paragraphs, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tok, texts = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name), paragraphs[:12]
    expected = [compute_states(model, ids).mean(0) for ids in tok(texts, truncation=True, max_length=24).input_ids]
    corpus = build_corpus(texts, tok=tok, progress=False)
    assert corpus.lens.min() < 24 < corpus.lens.max()
    for number, docs in enumerate([corpus, texts, list(corpus), tok(texts).input_ids]):
        np.testing.assert_allclose(
            embed_quietly(model, docs, tmp_path / f"{number}.npy", 24, normalize=False), expected, atol=1e-5
        )
    with pytest.raises(CorpusError, match="The corpus has another vocab"):
        embed_quietly(
            model, build_corpus(texts, tok="distilbert/distilgpt2", progress=False), tmp_path / "gpt2.npy", tok=tok
        )


def test_storage(tmp_path):
    model, corpus = make_encoder(), write_corpus(DOCS, None, VOCAB, compress=True)
    full = embed_quietly(model, corpus, tmp_path)
    assert isinstance(full, np.memmap) and not full.flags.writeable
    assert np.array_equal(np.load(tmp_path / "vectors.npy"), full)
    half = embed_quietly(model, corpus[[9, 2, 9]], tmp_path / "new" / "half.npy", dtype=np.float16, normalize=True)
    assert half.dtype == np.float16
    np.testing.assert_allclose(half, (full / np.linalg.norm(full, axis=1, keepdims=True))[[9, 2, 9]], atol=1e-3)


def test_a_result_is_reused_only_for_the_same_corpus_model_and_settings(tmp_path):
    model, dest = make_encoder(), tmp_path / "v.npy"
    first = embed_quietly(model, DOCS, dest)
    kept, rows = np.array(first), count_rows(model := make_encoder())
    assert np.array_equal(embed_quietly(model, DOCS, dest, max_tokens=50), kept) and not rows
    for docs, options in [
        (DOCS[::-1], {}),
        (DOCS, {"max_len": 9}),
        (DOCS, {"pooling": "cls"}),
        (DOCS, {"dtype": "f2"}),
    ]:
        assert not np.array_equal(embed_quietly(model, docs, dest, **options), kept)
        assert np.array_equal(embed_quietly(model, DOCS, dest), kept)
    model.embeddings.word_embeddings.weight.data[DOCS[0][0], 0] += 1
    assert not np.array_equal(embed_quietly(model, DOCS, dest), kept)
    assert np.array_equal(first, kept)


KILLED = """
import os, signal, sys, time
from infer.test_embed import DOCS, count_rows, embed_quietly, make_encoder

def kill_after_40_rows(*_):
    time.sleep(0.05)
    if sum(rows) > 40:
        os.kill(os.getpid(), signal.SIGKILL)

rows = count_rows(model := make_encoder())
model.register_forward_hook(kill_after_40_rows)
embed_quietly(model, DOCS, sys.argv[1], max_tokens=60)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_job_resumes_to_the_same_bytes(tmp_path):
    dest, rows = tmp_path / "v.npy", count_rows(model := make_encoder())
    assert (
        subprocess.run([sys.executable, "-c", KILLED, dest], cwd=Path(__file__).parents[1]).returncode
        == -signal.SIGKILL
    )
    assert not dest.exists()
    (tmp_path / "other.npy.partial").write_bytes((tmp_path / "v.npy.partial").read_bytes())
    embed_quietly(model, DOCS, dest, max_tokens=60)
    n_resumed = sum(rows)
    embed_quietly(model, DOCS, tmp_path / "whole.npy", max_tokens=60)
    assert n_resumed < sum(rows) - n_resumed
    assert dest.read_bytes() == (tmp_path / "whole.npy").read_bytes() and not (tmp_path / "v.npy.partial").exists()
    other = embed_quietly(model, DOCS, tmp_path / "other.npy", pooling="cls")
    np.testing.assert_allclose(other, [compute_states(model, doc)[0] for doc in DOCS], atol=1e-5)


@pytest.mark.parametrize("name", ["v.npy", "v.npy.partial"])
@pytest.mark.parametrize("content", [b"notes", b"7" * 999, b"\xff" * 999])
def test_foreign_files_are_never_overwritten(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CorpusError, match="left as it is"):
        embed_quietly(make_encoder(), DOCS, tmp_path / "v.npy")
    assert (tmp_path / name).read_bytes() == content


def test_edited_vectors_are_neither_reused_nor_overwritten(tmp_path):
    embed_quietly(make_encoder(), DOCS, dest := tmp_path / "v.npy")
    np.load(dest, mmap_mode="r+")[3] = 5
    with pytest.raises(CorpusError, match="has changed since"):
        embed_quietly(make_encoder(), DOCS, dest)
    assert (np.load(dest)[3] == 5).all()


def test_bad_input(tmp_path):
    model, dest, long = make_encoder(), tmp_path / "v.npy", [[1], [2] * 600]
    for docs, options, message in [
        ([[1], []], {}, "Document 1 is empty"),
        ([], {}, "no documents"),
        ([[1], [N_VOCAB]], {}, "Document 1"),
        (write_corpus([[1], [2, 150]], None, [*VOCAB, *VOCAB]), {}, "has only 97"),
        (["text"], {}, "need a tokenizer"),
        (long, {"max_len": 513}, "pass max_len=512"),
        (long, {"max_len": 0}, "max_len must be"),
        (long, {"pooling": "median"}, "pooling must be"),
        (long, {"dtype": "int8"}, "dtype must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            embed_quietly(model, docs, dest, **options)
    model.encoder.layer[0].output.LayerNorm.bias.data[0] = 1e6
    with pytest.raises(CorpusError, match="no finite vector in float16"):
        embed_quietly(model, DOCS, dest, dtype="float16")
    assert not dest.exists()
    with pytest.warns(UserWarning, match="1 of 2 documents.*max_len=512"):
        assert embed_quietly(model, long, dest).shape == (2, 16)


def test_a_plain_module_with_a_large_head(tmp_path):
    model = PlainLM().eval()
    model.head = torch.nn.Linear(16, 5000)
    expected = [compute_states(model, doc).mean(0) for doc in DOCS[:12]]
    np.testing.assert_allclose(embed_quietly(model, DOCS[:12], tmp_path, max_tokens=100), expected, atol=2e-5)


def test_a_large_remote_corpus_is_embedded_by_blocks_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("fastai_compactlm.infer.embedding.SMALL_CORPUS_BYTES", 0)
    monkeypatch.setattr("fastai_compactlm.infer.embedding.MAX_CACHED_BLOCKS", 4)
    model, docs = make_encoder(), DOCS * 20
    remote = write_corpus(docs, f"memory://{tmp_path.name}", VOCAB, shard_size=6000)
    assert len(partition_by_blocks(remote, 2)) > 2

    def interrupt(*_):
        if sum(rows) > len(docs) // 2:
            raise KeyboardInterrupt

    rows = count_rows(model)
    with model.get_input_embeddings().register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        embed_quietly(model, remote, tmp_path / "remote.npy")
    vectors = embed_quietly(model, remote, tmp_path / "remote.npy")
    assert sum(rows) < 1.25 * len(docs)
    np.testing.assert_allclose(vectors, embed_quietly(model, docs, tmp_path / "local.npy"), atol=2e-5)


def test_a_truncated_view_that_lost_its_final_special_token_is_refused(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    corpus = build_corpus(["Cats chase mice in the garden."], tok=name, progress=False)
    with pytest.raises(CorpusError, match="max_len="):
        embed_quietly(name, corpus.truncate(4, quiet=True), tmp_path / "vectors.npy")
