"""Subword ids are the tokenizer's own, on every fast path, and the spec alone restores the tokenizer."""

import json
import random
import string
import subprocess
import sys
from configparser import ConfigParser
from functools import cache
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from tokenizers import (
    AddedToken,
    ByteLevelBPETokenizer,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, ByT5Tokenizer

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.tokenizer import TokenizerSpec
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.encode import subwords
from fastai_compactlm.encode.encoder import DocumentError, to_string_array
from fastai_compactlm.encode.factory import make_encoder, parse_tok, restore_encoder
from fastai_compactlm.encode.subwords import SPACE_SPLITTING_PATTERNS, Gigatoken, TrainBPE
from fastai_compactlm.ingest.build import build_corpus

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
NAMES = [GPT2, BERT, T5, "FacebookAI/xlm-roberta-base", "HuggingFaceTB/SmolLM2-135M"]
FRAGMENTS = [
    *"the The THE it's 'S 'll 1 12345 3.14 , . ! ?! / - _ ## é e\u0301 \u0301 ¨ ﬁ ½".split(),
    *"\x00 \u0600 \ufeff \ua7ce \u180e ΟΔΟΣ 中文 한국어 🙂 \u200d ▁ Ġ new york".split(),
    *"<|endoftext|> <|im_start|> [MASK] [SEP] <mask> </s> <s> <extra_id_0> <x>".split(),
    *[" ", " ", "  ", "   ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\x1c", "\x85"],
]


def create_edge_case_texts(text_count=1_500):
    rng = random.Random(0)
    return [
        "".join(rng.choice(FRAGMENTS) + rng.choice(["", " "]) for _ in range(rng.randint(0, 10)))
        for _ in range(text_count)
    ]


def assert_same_ids(encoder, texts, reference):
    for text, ids in zip(texts, encoder.encode(to_string_array(texts)).to_lists(), strict=True):
        assert ids == reference(text), text


@cache
def load_tokenizer(name):
    tok = AutoTokenizer.from_pretrained(name)
    return tok, make_encoder(tok)


@pytest.fixture(params=["with gigatoken", "without"])
def gigatoken_mode(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "gigatoken", None)


@pytest.mark.parametrize("name", NAMES)
def test_hub_tokenizers(name, paragraphs):
    tok, encoder = load_tokenizer(name)
    assert_same_ids(
        encoder, paragraphs[:500] + create_edge_case_texts() + ["ab" * 50_000], lambda text: tok(text)["input_ids"]
    )
    assert encoder.backend != encoder.encode_reference
    assert isinstance(encoder.backend, Gigatoken) or name != GPT2
    assert (len(encoder.vocab), encoder.vocab.eos_id) == (len(tok), tok.eos_token_id)
    assert encoder.ends_in_eos == (tok("a")["input_ids"][-1] == tok.eos_token_id)
    for text in encoder.to_texts(["Hello , it 's café 🙂", *paragraphs[:5]], encoder.vocab):
        assert text.text == tok.decode(text.ids.tolist())


@settings(max_examples=200)
@given(
    st.sampled_from(NAMES),
    st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4)).map("".join), max_size=3),
)
def test_any_text(name, texts):
    tok, encoder = load_tokenizer(name)
    assert_same_ids(encoder, texts, lambda text: tok(text)["input_ids"])


@pytest.mark.parametrize("name", [GPT2, BERT])
@pytest.mark.parametrize(
    "options",
    [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"content": "new york"}, {"content": "  "}],
    ids=str,
)
def test_added_tokens(name, options, gigatoken_mode):
    tok = Tokenizer.from_str(load_tokenizer(name)[0].backend_tokenizer.to_str())
    tok.add_tokens([AddedToken(**{"content": "<x>"} | options)])
    encoder = make_encoder(tok)
    assert_same_ids(encoder, create_edge_case_texts(500), lambda text: tok.encode(text).ids)
    assert len(encoder.vocab) == len(load_tokenizer(name)[0]) + 1


def create_byte_level(*steps, use_regex=True, prefix=False):
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=use_regex)])


PIPELINES = {
    "prefix space": (None, create_byte_level(prefix=True)),
    "digits": (normalizers.NFKC(), create_byte_level(pre_tokenizers.Digits(True))),
    "no regex": (None, create_byte_level(use_regex=False)),
    "accents stripped": (normalizers.StripAccents(), create_byte_level()),
    "stripped": (normalizers.Strip(), pre_tokenizers.Metaspace()),
    "metaspace": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")),
    "metaspace without split": (None, pre_tokenizers.Metaspace(split=False)),
    "replaced": (normalizers.Replace("new york", "the"), pre_tokenizers.Whitespace()),
    "lower case": (normalizers.Lowercase(), pre_tokenizers.Whitespace()),
} | {
    f"pattern {index}": (
        normalizers.NFC(),
        create_byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), use_regex=False),
    )
    for index, pattern in enumerate(SPACE_SPLITTING_PATTERNS)
}


def train_bpe(pipeline):
    """A BPE that merges across anything that its pipeline does not split."""
    tok = Tokenizer(models.BPE(unk_token="<unk>"))
    tok.normalizer, tok.pre_tokenizer = PIPELINES[pipeline]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1_200, special_tokens=["<unk>", "<s>"], initial_alphabet=alphabet)
    tok.train_from_iterator(create_edge_case_texts(), trainer)
    tok.post_processor = processors.TemplateProcessing("<s> <s> $A <unk>", special_tokens=[("<unk>", 0), ("<s>", 1)])
    return tok


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_pipelines(pipeline, gigatoken_mode):
    tok = train_bpe(pipeline)
    assert_same_ids(make_encoder(tok), create_edge_case_texts(), lambda text: tok.encode(text).ids)


@pytest.mark.parametrize(
    "pattern", [*SPACE_SPLITTING_PATTERNS, r"[\s\S]{1,5}"], ids=range(len(SPACE_SPLITTING_PATTERNS) + 1)
)
def test_tiktoken(pattern):
    byte_ranks = {char: byte for byte, char in enumerate(load_tokenizer(GPT2)[1].vocab[:256])}
    order = sorted(range(256), key=lambda byte: not (chr(byte).isprintable() and byte != 32))
    tokens = sorted(train_bpe("no regex").get_vocab().items(), key=lambda item: item[1])
    merged = [bytes(order[byte_ranks[char]] for char in token) for token, _ in tokens[2:]]
    ranks = {token: rank for rank, token in enumerate(merged)}
    encoding = tiktoken.Encoding("t", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|end|>": 70_000})
    encoder = restore_encoder(cloudpickle.loads(cloudpickle.dumps(make_encoder(encoding, eos="<|end|>").vocab)))
    assert_same_ids(encoder, create_edge_case_texts(), encoding.encode_ordinary)
    assert (encoder.vocab.eos_id, encoder.vocab.dtype) == (70_000, np.uint32)
    assert encoder.to_texts(["café 🙂"], encoder.vocab)[0].text == "café 🙂"
    assert encoder.encode(to_string_array(["ab" * 2**19])).lens[0] > 0


def test_gigatoken_is_restarted_to_bound_its_cache():
    tok, encoder = load_tokenizer(GPT2)
    before, encoder.backend.byte_count = encoder.backend.tok, 2**30
    assert_same_ids(encoder, ["Still right"], lambda text: tok(text)["input_ids"])
    assert encoder.backend.tok is not before


def test_gigatoken_encodes_a_vocab_that_lacks_some_bytes():
    tok, encoder = load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    texts = [f"th{char}e end{char}" for char in [*map(chr, range(256)), "\U00040000"]]
    assert isinstance(encoder.backend, Gigatoken)
    assert_same_ids(encoder, texts, lambda text: tok(text)["input_ids"])


def test_truncation_and_padding_are_dropped_and_the_users_tokenizer_is_untouched(tmp_path):
    tok = Tokenizer.from_str(load_tokenizer(BERT)[0].backend_tokenizer.to_str())
    tok.enable_truncation(5)
    tok.enable_padding(length=5)
    tok.save(str(tmp_path / "tokenizer.json"))
    for form in [tok, tmp_path / "tokenizer.json"]:
        assert_same_ids(
            make_encoder(form), ["a", "a b c d e f g"], lambda text: load_tokenizer(BERT)[0](text)["input_ids"]
        )
    assert tok.truncation and tok.padding


def test_a_wrapper_from_the_tokenizers_library(paragraphs):
    tok = ByteLevelBPETokenizer()
    tok.train_from_iterator(paragraphs[:20], vocab_size=300, show_progress=False)
    assert_same_ids(make_encoder(tok), paragraphs[:20], lambda text: tok.encode(text).ids)


def test_gaps_in_ids_and_a_vocab_with_no_unknown():
    tok = Tokenizer(models.WordLevel({"a": 0, "b": 300}, unk_token="absent"))
    tok.pre_tokenizer = pre_tokenizers.Whitespace()
    encoder = make_encoder(tok, eos="b")
    assert (encoder.vocab.dtype, encoder.vocab.eos_id, len(set(encoder.vocab))) == (np.uint16, 300, 301)
    assert encoder.encode(to_string_array(["b a"])).to_lists() == [[300, 0]]
    with pytest.raises(DocumentError, match="Text 1"):
        encoder.encode(to_string_array(["a", "c"]))


def test_tokens_added_in_transformers_survive_a_pickle():
    tok = AutoTokenizer.from_pretrained(T5)
    tok.add_tokens(["<x>", "york"])
    tok.add_special_tokens({"eos_token": "<end>"})
    encoder = cloudpickle.loads(cloudpickle.dumps(make_encoder(tok)))
    assert_same_ids(
        encoder, ["<end>", "+" + "-" * 36, *create_edge_case_texts(200)], lambda text: tok(text)["input_ids"]
    )
    assert (len(encoder.vocab), encoder.vocab.eos_id) == (len(tok), tok.eos_token_id)


def test_split_special_tokens(gigatoken_mode):
    tok = AutoTokenizer.from_pretrained(GPT2, split_special_tokens=True)
    assert_same_ids(
        restore_encoder(make_encoder(tok).vocab), ["a <|endoftext|> b"], lambda text: tok(text)["input_ids"]
    )


def test_a_tokenizer_written_in_python():
    tok = ByT5Tokenizer()
    encoder = restore_encoder(make_encoder(tok).vocab)
    assert_same_ids(encoder, ["café </s> au lait"], lambda text: tok(text)["input_ids"])
    assert encoder.ends_in_eos and encoder.to_texts(["café"], encoder.vocab)[0].text == "café</s>"


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_saved_spec_loads_in_transformers(name, tmp_path):
    tok, encoder = load_tokenizer(name)
    stored = TokenizerSpec("hf", json.loads(json.dumps(encoder.spec.options)), encoder.spec.files)
    stored.to_transformers().save_pretrained(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert again(create_edge_case_texts(50))["input_ids"] == tok(create_edge_case_texts(50))["input_ids"]
    assert again.special_tokens_map == tok.special_tokens_map
    assert_same_ids(make_encoder(tmp_path), ["From a directory"], lambda text: tok(text)["input_ids"])


def test_a_pair_has_boundary_tokens_once():
    tok, encoder = load_tokenizer(BERT)
    batch = encoder.encode_pairs(to_string_array(["who is it", "why"]), to_string_array(["it is me", ""]))
    assert batch.to_lists() == tok(["who is it it is me", "why"])["input_ids"]
    assert batch.learned.tolist() == [False] * 4 + [True] * 4 + [False] * 2 + [True]
    assert encoder.to_texts([], encoder.vocab) == []


@pytest.mark.parametrize("name", NAMES)
def test_windows_give_the_ids_of_the_whole_text(name, paragraphs, monkeypatch):
    monkeypatch.setattr(subwords, "WINDOW_BYTES", 10_000)
    rng, (tok, encoder) = random.Random(0), load_tokenizer(name)
    texts = [
        "\n\n".join(paragraphs[:300]),
        "short",
        "".join(create_edge_case_texts(2_000)),
        "".join(rng.choices("我们今天去公园天气很好哈哈", k=15_000)),
        "".join(rng.choices(string.digits, k=40_000)),
        "".join(rng.choice("a=- \n中") * rng.choice([1, 30, 1_001, 7_000]) for _ in range(40)),
        *(unit * (30_001 // len(unit.encode())) for unit in ["a", "ab", "-", " ", "哈", "no ", "<|endoftext|>"]),
    ]
    assert_same_ids(encoder, texts, lambda text: tok(text)["input_ids"])


def test_trained_bpe_is_repeatable_and_lossless(paragraphs):
    first, second = make_encoder(TrainBPE(1_000)), make_encoder(TrainBPE(1_000))
    assert (
        first.get_fingerprint_inputs()
        == second.get_fingerprint_inputs()
        != make_encoder(TrainBPE(999)).get_fingerprint_inputs()
    )
    for encoder in (first, second):
        encoder.fit(paragraphs)
    assert first.spec == second.spec and len(first.vocab) == 1_000 and first.vocab.eos_id == 0
    texts = create_edge_case_texts(200)
    assert [text.text for text in first.to_texts(texts, first.vocab)] == texts


@given(st.text())
def test_bytes(text):
    encoder = restore_encoder(make_encoder("bytes").vocab)
    [stored] = encoder.to_texts([text], encoder.vocab)
    assert (stored.ids.tobytes(), stored.text) == (text.encode(), text)


def test_callables():
    letters = Vocab([*string.ascii_uppercase, "$"], "$", sep="")
    closed = make_encoder(lambda text: np.array([*(letters.ids[char] for char in text), 26]), vocab=letters)
    assert closed.to_texts(["CAB"], closed.vocab)[0].text == "CAB$"
    assert closed.ends_in_eos and letters.tokenizer is None
    assert make_encoder(list, rules=[str.lower]).encode(to_string_array(["A b"])).to_lists() == [["a", " ", "b"]]
    assert make_encoder(str.split, vocab=["xxunk", "b"]).encode(to_string_array(["a b"])).to_lists() == [[0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: make_encoder(str.encode).encode(to_string_array(["a"])), "vocab="),
        (lambda _: make_encoder(str.upper).encode(to_string_array(["a"])), "one string"),
        (lambda _: make_encoder(3), "not a int"),
        (lambda directory: make_encoder(directory), "Can't load"),
        (lambda _: make_encoder("bytes", rules=[str.lower]), "rules="),
        (lambda _: make_encoder("bytes", vocab=["a"]), "vocab of its own"),
        (lambda _: make_encoder("bytes", eos="<nope>"), "not in the vocab"),
        (lambda _: TrainBPE(100), "at least 257"),
        (lambda _: parse_tok("bpe"), "bpe:8000"),
        (lambda _: parse_tok("tiktoken:nope"), "encoding 'nope'"),
        (lambda _: restore_encoder(Vocab(["a"])), "no tokenizer"),
    ],
)
def test_bad_arguments(call, message, tmp_path):
    with pytest.raises(CorpusError, match=message):
        call(tmp_path)


def test_subwords_import_neither_torch_nor_transformers(tmp_path):
    load_tokenizer(GPT2)[0].backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    program = """
import sys
from fastai_compactlm.encode.factory import make_encoder
encoder = make_encoder(sys.argv[1])
assert encoder.to_texts(["Hello"], encoder.vocab)[0].text == "Hello"
assert not {"torch", "transformers", "fastai", "spacy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "tokenizer.json"], check=True)


def test_a_trained_or_stored_bpe_needs_only_tokenizers(tmp_path, monkeypatch):
    for name in "transformers", "gigatoken":
        monkeypatch.setitem(sys.modules, name, None)
    trained = build_corpus(["Hello there"] * 9, tok=TrainBPE(270), n_workers=0)
    (tmp_path / "tokenizer.json").write_bytes(trained.vocab.tokenizer.files["tokenizer.json"])
    [text] = build_corpus(["Hello there"], tok=tmp_path / "tokenizer.json", n_workers=0)
    assert list(text) == list(trained[0]) and text.text == "Hello there"


def test_a_missing_tokenizers_library_names_an_extra_that_installs_it(tmp_path, monkeypatch):
    settings = ConfigParser()
    settings.read(Path(__file__).parents[2] / "settings.ini", encoding="utf-8")
    (tmp_path / "tokenizer.json").touch()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    for tok in TrainBPE(270), tmp_path / "tokenizer.json":
        with pytest.raises(ImportError, match="pip install") as error:
            build_corpus(["Hello there"], tok=tok, n_workers=0)
        extra = str(error.value).rpartition("[")[2].partition("]")[0]
        [requirement] = [
            item for item in map(Requirement, settings["extras"][extra].split()) if item.name == "tokenizers"
        ]
        assert "1.0" not in requirement.specifier
