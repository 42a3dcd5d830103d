"""Word tokens are exactly stock fastai's, whatever the text, the language, the rules and the tokenizer."""

import base64
import json
import pickle
import random
import re
import sys
from collections import Counter
from functools import cache, partial

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import spacy
from fastai.text import core as stock
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.encode import pretokens
from fastai_compactlm.encode.encoder import DocumentError, to_string_array
from fastai_compactlm.encode.factory import make_encoder, restore_encoder
from fastai_compactlm.encode.pretokens import WHITESPACE, load_bytes, split_words
from fastai_compactlm.encode.words import affixes, splitter
from fastai_compactlm.encode.words.rules import RulePipeline

RULES = stock.defaults.text_proc_rules
FRAGMENTS = [
    *"a a a b an no No NO I OK Ok oK x xxrep xxmaj xxbos 3 33 333 aaa aaaa www ééé 中中中 🙂🙂🙂 _ 1.5".split(),
    *"10km 5$ °C US$ and/or w/o http://a-b.com/c me@a-b.org".split(),
    *"don't DON'T e.g. U.S. a. 's ’s '' ' \" . .. ... … , ! ? ( ) :) :-) (: ;) <3 :o o.o - -- — / \\ # @".split(),
    *'&amp; amp; #39; quot; nbsp; &lt; &#10; &#32; &#xd800; &nbsp; \\n \\" <unk> @.@ @-@'.split(),
    *"ΟΔΟΣ Σ ΑΣ. İ ß ǅ Слово т.е. 中文。 العربية हिन्दी e\u0301 ▁ \u200b \x00 \ufeff".split(),
    *["<br />", " ", " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\xa0", "\u2003", "\u3000", "\x1c", "\x85"],
]


def create_text_strategy(fragments):
    fragment = (
        st.sampled_from(fragments) | st.sampled_from(fragments).map(lambda word: f" {word}") | st.text(max_size=3)
    )
    repeated = st.builds(
        lambda word, gap, n: (word + gap) * n, fragment, st.sampled_from(["", " ", "\n"]), st.integers(1, 4)
    )
    return st.lists(st.lists(fragment | repeated, max_size=12).map("".join), max_size=4)


def create_random_texts(fragments, text_count, seed=0):
    """Return more texts than hypothesis has time for. Each uses a few fragments, so that they repeat and collide."""
    rng = random.Random(seed)
    subsets = ([*rng.sample(fragments, rng.randint(1, 5)), " "] for _ in range(text_count))
    return [
        "".join(rng.choice(subset) + rng.choice(["", " "]) for _ in range(rng.randint(0, 14))) for subset in subsets
    ]


def tokenize_with_stock(texts, tok, rules=None):
    return [list(doc) for doc in stock.TokenizeWithRules(tok, rules)(texts)]


def assert_same_tokens(encoder, texts, tok, rules=None):
    batch, expected = encoder.encode(to_string_array(texts)), tokenize_with_stock(texts, tok, rules)
    for text, actual, reference in zip(texts, batch.to_lists(), expected, strict=True):
        assert actual == reference, text
    assert batch.words.to_pylist() == list(Counter(token for doc in expected for token in doc))


@cache
def create_tokenizers(lang):
    return make_encoder(lang=lang), stock.SpacyTokenizer(lang)


@settings(max_examples=400)
@given(create_text_strategy(FRAGMENTS))
@example(["'' ''", "a a a b b b", "aaa a a.", "x\nno no no\n", "333 3", "xxrep xxrepaaa", "A<br /> b", "", " \n"])
def test_english_equals_stock(texts):
    assert_same_tokens(create_tokenizers("en")[0], texts, create_tokenizers("en")[1])


def test_many_random_texts_equal_stock():
    assert_same_tokens(create_tokenizers("en")[0], create_random_texts(FRAGMENTS, 10_000), create_tokenizers("en")[1])


def test_real_prose_equals_stock(paragraphs):
    assert_same_tokens(make_encoder(), paragraphs, create_tokenizers("en")[1])


HTML = [*"<br /> < br / > @.@ @-@ @ . .. & amp amp; nbsp; #39; # 1 x lt ; \\ n a A".split(), " @.@ ", " @-@ ", "\n"]


@pytest.mark.parametrize("fragments", [FRAGMENTS, HTML], ids=["any", "html"])
def test_rules_give_the_same_text(fragments):
    texts = create_random_texts(fragments, 30_000, seed=1)
    assert RulePipeline(RULES)(to_string_array(texts)).to_pylist() == list(stock.maps(*RULES, texts))


@pytest.mark.parametrize("rules", [None, []], ids=["default rules", "no rules"])
@pytest.mark.parametrize("lang", ["en", "de", "es", "fr", "ru", "el", "pl", "tr", "fa", "ms"])
def test_languages_and_their_special_cases(lang, rules):
    tok = create_tokenizers(lang)[1]
    cases = sorted(getattr(tok.pipe.__self__.tokenizer, "rules", {}))
    cases = random.Random(0).sample(cases, min(len(cases), 200)) + [case for case in cases if " " in case][:50]
    parts = [part for case in cases for part in re.findall(r"\w+|\S", case)]
    assert_same_tokens(
        make_encoder(lang=lang, rules=rules), create_random_texts(FRAGMENTS + cases + parts, 600), tok, rules
    )


@settings(max_examples=50)
@given(
    st.sampled_from(["de", "es", "ru"]), create_text_strategy([*FRAGMENTS, "z.B.", "EE. UU.", "и т. д.", "geht's", "¿"])
)
def test_other_languages_equal_stock(lang, texts):
    assert_same_tokens(create_tokenizers(lang)[0], texts, create_tokenizers(lang)[1])


@pytest.mark.parametrize(
    "rules",
    [
        [stock.lowercase],
        [lambda text: text[::-1], *RULES],
        [*RULES, lambda text: text.replace("a b", "B  A")],
        [*RULES[:-1], partial(stock.lowercase, add_bos=False, add_eos=True)],
        RULES[1:],
        RULES[::-1],
    ],
)
@pytest.mark.parametrize("kind", [stock.SpacyTokenizer, stock.BaseTokenizer])
def test_custom_rules(kind, rules):
    assert_same_tokens(make_encoder(kind(), rules=rules), create_random_texts(FRAGMENTS, 500), kind(), rules)


class BigramTokenizer:
    """A fastai tokenizer whose every token depends on its neighbour."""

    def __call__(self, items):
        return ([text[index : index + 2] for index in range(len(text))] for text in items)


def create_modified_spacy():
    tok = stock.SpacyTokenizer(special_toks=["a-b"])
    tokenizer = tok.pipe.__self__.tokenizer
    tokenizer.add_special_case("no no", [{"ORTH": "no no"}])
    tokenizer.suffix_search = re.compile(r"\d+$|(?i:k)$").search
    return tok


def create_merging_spacy():
    tok = stock.SpacyTokenizer()
    tok.pipe.__self__.add_pipe("entity_ruler").add_patterns([{"label": "X", "pattern": "a b"}])
    tok.pipe.__self__.add_pipe("merge_entities")
    return tok


@pytest.mark.parametrize("create_tokenizer", [BigramTokenizer, create_modified_spacy, create_merging_spacy])
def test_custom_tokenizers_stay_exact_and_are_not_mistaken_for_stock(create_tokenizer):
    encoder = make_encoder(create_tokenizer())
    assert_same_tokens(
        cloudpickle.loads(cloudpickle.dumps(encoder)),
        ["a b no no a-b 12k", *create_random_texts(FRAGMENTS, 300)],
        create_tokenizer(),
    )
    with pytest.raises(CorpusError, match="stores no code"):
        restore_encoder(Vocab(["xxbos"], tokenizer=encoder.spec))


def test_transform_and_class_are_unwrapped():
    transform = stock.Tokenizer(stock.BaseTokenizer("-"), rules=[str.upper], sep="-")
    assert (make_encoder(transform).encode(to_string_array(["a-b c"])).to_lists(), make_encoder(transform).sep) == (
        [["A", "B▁C"]],
        "-",
    )
    assert_same_tokens(make_encoder(stock.BaseTokenizer), ["Hi, you"], stock.BaseTokenizer())


def test_spec_makes_the_same_encoder():
    tok, rules = stock.SpacyTokenizer("de", special_toks=["(x)"]), [stock.replace_maj]
    spec = make_encoder(tok, rules=rules, mark_fields=True).spec
    assert json.loads(json.dumps(spec.options)) == spec.options
    restored = restore_encoder(Vocab(["a"], tokenizer=spec))
    assert_same_tokens(restored, ["Das ist z.B. (x) SO"], tok, rules)
    assert restored.mark_fields


def test_sentencepiece_equals_stock_and_is_stored(paragraphs, tmp_path):
    texts = [text for text in paragraphs if text.isascii() and "..." not in text][:400]  # stock writes ASCII
    tok = stock.SentencePieceTokenizer(vocab_sz=300, cache_dir=tmp_path)
    encoder = make_encoder(tok)
    assert encoder.sample_bytes
    encoder.fit(texts)
    second = make_encoder(tok)
    second.fit(texts)
    assert second.spec == encoder.spec
    tok.setup(texts, RULES)
    assert_same_tokens(encoder, texts, tok)
    assert_same_tokens(restore_encoder(Vocab(["a"], tokenizer=encoder.spec)), texts, tok)
    assert make_encoder(tok).sample_bytes == 0


@pytest.mark.parametrize("mark_fields", [None, True, False])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_columns_join_as_in_stock(columns, mark_fields):
    frame = pd.DataFrame({"a": ["One", "no no"], "b": ["Two 2", "no"]})
    encoder = make_encoder(mark_fields=mark_fields)
    expected, _ = stock.tokenize_df(
        frame, columns, n_workers=0, mark_fields=mark_fields, tok=create_tokenizers("en")[1]
    )
    assert encoder.encode(encoder.join_fields([to_string_array(frame[name]) for name in columns])).to_lists() == list(
        map(list, expected.text)
    )


def test_pairs_share_one_bos_and_eos():
    encoder = make_encoder(rules=[*RULES[:-1], partial(stock.lowercase, add_eos=True)])
    batch = encoder.encode_pairs(to_string_array(["Why?", "c"]), to_string_array(["so", "a b"]))
    assert batch.to_lists() == [["xxbos", "xxmaj", "why", "?", "so", "xxeos"], ["xxbos", "c", "a", "b", "xxeos"]]
    assert batch.learned.tolist() == [False] * 4 + [True] * 2 + [False] * 2 + [True] * 3
    assert encoder.ends_in_eos and not make_encoder().ends_in_eos


def test_caches_are_bounded_and_clearing_them_changes_nothing():
    encoder = make_encoder()
    rules, split = encoder._stages
    rules.cache.max_entries = split.cache.max_entries = 300
    for batch in range(8):
        assert_same_tokens(encoder, [f"The Word{batch}n{n}, and more" for n in range(200)], create_tokenizers("en")[1])
        assert max(rules.cache.keys.count, split.cache.keys.count, split.words.count) < 600


@pytest.mark.parametrize("lang", ["en", "de", "es", "fr", "ru", "el"])
def test_the_fast_path_is_taken(lang):
    assert isinstance(create_tokenizers(lang)[0]._stages[1], splitter.SpacySplitter)


def test_a_fast_path_that_disagrees_with_spacy_is_not_taken(monkeypatch):
    monkeypatch.setattr(affixes, "optimize_prefix_search", lambda search: None)
    assert_same_tokens(make_encoder(), ["(so) it goes"], create_tokenizers("en")[1])


@pytest.mark.parametrize("rules", [None, [lambda text: text[::-1], *RULES]], ids=["fastai's rules", "a user's"])
def test_windows_give_the_tokens_of_the_whole_text(rules, paragraphs, monkeypatch):
    monkeypatch.setattr("fastai_compactlm.encode.words.encoder.WINDOW_BYTES", 10_000)
    rng = random.Random(0)
    repeats = " ".join(f"{rng.choice(['no', 'No,', 'a'])} " * rng.choice([1, 2, 3, 3_000]) for _ in range(60))
    texts = [
        "Short",
        "\n".join(paragraphs[:300]),
        " ".join(create_random_texts(FRAGMENTS, 2_000)),
        repeats,
        "",
        "A end",
    ]
    assert_same_tokens(make_encoder(rules=rules), texts, create_tokenizers("en")[1], rules)


def test_a_pickle_omits_the_caches(paragraphs):
    encoder = make_encoder()
    encoder.encode(to_string_array(paragraphs))
    assert len(pickle.dumps(encoder)) < 2_000


def test_strings_with_equal_hashes_get_different_indices():
    def get_hash_state(start):
        return pretokens._mix_bits(load_bytes(np.frombuffer(start + bytes(8), np.uint8), 0, 7) | 14 << 56)

    first = b"aaaaaaa"
    others = (b"%07d" % number for number in range(10**6))
    second = next(other for other in others if (get_hash_state(first) ^ get_hash_state(other)) >> 56 & 127 == 0)
    difference = ((get_hash_state(first) ^ get_hash_state(second)) & (2**56 - 1)).to_bytes(7, "little")
    data = np.frombuffer(first + bytes(7) + second + difference + bytes(8), np.uint8)
    assert pretokens._compute_key(data, 0, 14) == pretokens._compute_key(data, 14, 14)
    assert pretokens.StringInterner().add_spans(data, np.array([[0, 14], [14, 28], [0, 14]])).tolist() == [0, 1, 0]


def test_whitespace_is_pythons():
    everything = "".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000)
    assert WHITESPACE == "".join(re.findall(r"\s", everything))
    words = split_words(to_string_array(["skipped", everything])[1:])
    assert [bytes(words.data[start:end]).decode() for start, end in words.bounds] == everything.split()


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=4).map("".join))
def test_optimized_searches_agree_with_spacys(text):
    tokenizer, (prefix, suffix, infix) = create_optimized_searches()
    for actual, reference in [(prefix, tokenizer.prefix_search), (suffix, tokenizer.suffix_search)]:
        assert (actual(text) or [None])[0] == (reference(text) or [None])[0]
    assert [match.span() for match in infix(text)] == [match.span() for match in tokenizer.infix_finditer(text)]


@cache
def create_optimized_searches():
    english = spacy.blank("en").tokenizer
    searches = (
        affixes.optimize_prefix_search(english.prefix_search),
        affixes.optimize_suffix_search(english.suffix_search),
        affixes.optimize_infix_search(english.infix_finditer, None)[0],
    )
    assert not any(hasattr(search, "__self__") for search in searches), "spaCy's English patterns should be analyzable"
    return english, searches


UNSPACED = {
    "one letter": lambda n: "a" * n,
    "two letters": lambda n: "ab" * (n // 2),
    "capitals": lambda n: "ACGT" * (n // 4) + "acgt",
    "chinese": lambda n: "“我们今天去公园，天气很好。”" * (n // 42),
    "base64": lambda n: base64.b64encode(random.Random(0).randbytes(n * 3 // 4)).decode(),
    "json": lambda n: json.dumps([{"id": i, "to": f"a{i}@b.c"} for i in range(n // 30)], separators=(",", ":")),
    "dotted": lambda n: "a-b." * (n // 4) + "c",
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("kind", UNSPACED)
def test_a_megabyte_without_spaces(kind):
    encoder, tok = create_tokenizers("en")
    assert_same_tokens(encoder, [UNSPACED[kind](3_000)], tok)
    assert encoder.encode(to_string_array([UNSPACED[kind](2**20)])).lens[0] > 1


@pytest.mark.timeout(60)
@pytest.mark.parametrize("punctuation", ["?!", "([", "'s", "🙂😀"])
def test_a_megabyte_of_punctuation_is_rejected_and_the_encoder_recovers(punctuation):
    encoder, tok = create_tokenizers("en")
    with pytest.raises(DocumentError, match="without a space") as caught:
        encoder.encode(to_string_array(["Fine here", punctuation * 2**19]))
    assert pickle.loads(pickle.dumps(caught.value)).index == 1
    assert_same_tokens(encoder, ["Fine here", punctuation * 700], tok)


def test_a_long_line_of_punctuation_is_within_the_limit():
    assert create_tokenizers("en")[0].encode(to_string_array(["?!" * 9_000])).lens[0] == 18_001


def test_a_rule_that_returns_nothing_raises():
    with pytest.raises(DocumentError, match="must return a string"):
        make_encoder(rules=[lambda text: None]).encode(to_string_array(["a"]))


def test_an_entity_that_stock_fails_on_names_its_text():
    with pytest.raises(DocumentError, match="Text 1"):
        make_encoder().encode(to_string_array(["a &amp; b", "&#" + "12" * 5_000 + ";"]))


def test_a_failing_rule_names_its_text():
    with pytest.raises(DocumentError, match="Text 2: .*ZeroDivisionError"):
        make_encoder(rules=[lambda text: text * (1 // len(text))]).encode(to_string_array(["a", "b", ""]))


@pytest.mark.parametrize("lang", ["klingon", "zh"])
def test_a_language_that_stock_lacks_is_named(lang):
    with pytest.raises(CorpusError, match=f"lang='{lang}'"):
        make_encoder(lang=lang).warm_up()


def test_a_spacy_tokenizer_that_is_not_rule_based():
    tok = stock.SpacyTokenizer("zh", special_toks=[])
    assert_same_tokens(make_encoder(tok), create_random_texts(FRAGMENTS, 100), tok)


@pytest.mark.parametrize("rules", [None, []], ids=["default rules", "no rules"])
def test_pretokens_with_the_same_canonical_form_equal_stock(rules):
    runs = "qz ab word km kms mph s ll nt dont vs com www http x Word WORD wORD".split() + ["ab" * 14, "ab" * 33]
    punctuation = [*"..,--'/:@#()\"°5", "://", "’", "é", "1.2", "\\"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(runs + punctuation, k=rng.randint(1, 7))) for _ in range(8000)]
    assert_same_tokens(make_encoder(rules=rules), texts, create_tokenizers("en")[1], rules)
