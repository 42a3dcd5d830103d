"""Overlap between corpora, against brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab
from fastai_compactlm.curate import overlap
from fastai_compactlm.curate.overlap import find_overlap, find_passages
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.write import write_corpus

VOCAB = Vocab(["xxeos", *(f"w{number}" for number in range(1, 5000))])
DOCS = st.lists(st.lists(st.integers(1, 3), max_size=12), min_size=1, max_size=12)


def make_corpus(docs, **options):
    return write_corpus(docs, None, VOCAB, **options)


def list_ngrams(ids, n):
    return {tuple(ids[offset : offset + n]) for offset in range(max(len(ids) - n, 0) + 1)} - {()}


@settings(max_examples=100)
@given(DOCS, DOCS, st.integers(1, 7), st.booleans(), st.sampled_from([4, 2**20]))
def test_overlap_is_that_of_ngram_sets(docs, others, n, compress, index_size):
    known = set().union(*(list_ngrams(doc, n) for doc in others))
    corpus, other = make_corpus(docs[::-1], compress=compress, shard_size=100)[::-1], make_corpus(others)
    with pytest.MonkeyPatch.context() as patch:  # a small index takes several partitions, and swaps the roles
        patch.setattr(overlap, "MIN_INDEXED_TOKENS", index_size)
        patch.setattr(overlap, "MAX_INDEXED_TOKENS", 2 * index_size)
        assert find_overlap(corpus, other, n).tolist() == [bool(list_ngrams(doc, n) & known) for doc in docs]
        actual = find_passages(corpus, other, n)
    for doc, passage, other_doc, start in zip(actual.docs, actual, actual.other_docs, actual.other_starts, strict=True):
        assert list(passage) == others[other_doc][start : start + len(passage)]
        assert len(passage) >= min(n, len(docs[doc]))


@pytest.mark.parametrize("n", [13, 1500])
def test_an_ngram_is_found_at_every_offset_and_a_shorter_one_is_not(n):
    rng = np.random.default_rng(0)
    text, offsets = rng.integers(1, 5000, 4000), [0, *range(1005, 1030), 2047, 2048, 4000 - n]
    for size in n, n - 1:
        docs = [
            np.r_[np.full(offset, 0), text[offset : offset + size], np.full(4000 - offset - size, 0)]
            for offset in offsets
        ]
        actual = find_passages(make_corpus(docs, ends_in_eos=False), make_corpus([text]), n)
        assert actual.starts.tolist() == actual.other_starts.tolist() == (offsets if size == n else [])


def test_a_short_document_matches_its_copy_with_or_without_eos_and_no_longer_one():
    corpus = make_corpus([[1, 2], [1, 2, 3], [], list(range(1, 30))])
    assert find_overlap(corpus, make_corpus([[1, 2, 0], [0]])).tolist() == [True, False, False, False]
    assert find_overlap(make_corpus([[1, 2, 0], [0]]), corpus).tolist() == [True, False]


def test_a_template_is_no_overlap_but_a_question_or_an_answer_is():
    rng = np.random.default_rng(0)
    system, instruction, *parts = [rng.integers(1, 5000, 20).tolist() for _ in range(100)]

    def make_example(question, answer):
        prompt = system + [9] + question + instruction
        return Text(prompt + answer, VOCAB, [False] * len(prompt) + [True] * len(answer))

    valid = make_corpus([make_example(parts[0], parts[1]), make_example([5], [6])])
    leaks = [make_example(parts[0], parts[2]), make_example(parts[3], parts[1]), make_example([5], [6])]
    clean = [make_example([5], [7]), *[make_example(parts[0][:1] + part, parts[1][:1] + part) for part in parts[4:]]]
    train = make_corpus(leaks + clean)
    assert np.flatnonzero(find_overlap(train, valid)).tolist() == [0, 1, 2]
    assert find_overlap(valid, train[3:]).tolist() == [False, False]
    assert find_overlap(train, valid, skip_template=False).all()


def test_turn_delimiters_do_not_extend_a_short_match():
    delimiters, answer = list(range(1, 8)), list(range(10, 20))
    texts = [Text([100 + doc, *delimiters, *answer, 200 + doc], VOCAB, [False] * 8 + [True] * 11) for doc in range(9)]
    assert not find_overlap(make_corpus(texts[2:]), make_corpus(texts[:2])).any()
    assert find_overlap(make_corpus(texts[2:]), make_corpus(texts[:2]), 10).all()


def generate_sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join("".join(rng.choice(list("abcdefgh"), 4)) for _ in range(20)) for _ in range(count)]


def build_examples(prompts, seed, **options):
    answers = generate_sentences(len(prompts), seed)
    rows = [{"question": prompt, "answer": answer} for prompt, answer in zip(prompts, answers, strict=True)]
    return build_corpus(rows, tok="bytes", prompt_col="question", completion_col="answer", **options)


@pytest.mark.parametrize("leak_count", [1, 4, 150, 204])
@pytest.mark.parametrize("test_count", [1, 3])
def test_a_test_question_is_found_however_many_prompts_have_it(leak_count, test_count):
    question, *sentences = generate_sentences(207)
    prompts = [f"{doc}. {question}" if doc < leak_count else sentences[doc] for doc in range(204)]
    corpus, questions = build_examples(prompts, 1), [question, *sentences[204:]][:test_count]
    for other in build_examples(questions, 2), build_corpus(questions, tok="bytes"):
        assert np.flatnonzero(find_overlap(corpus, other)).tolist() == list(range(leak_count))


def test_wording_is_template_if_all_prompts_have_it_or_if_it_is_declared():
    instruction, *questions = generate_sentences(8)
    prompts = [f"{doc} {instruction} {question}" for doc, question in enumerate([*questions, questions[0]])]
    corpus, other, expected = build_examples(prompts[:6], 1), build_examples(prompts[6:], 2), [True] + [False] * 5
    assert find_overlap(corpus, other).tolist() == expected
    assert find_overlap(corpus, other[1:]).all()
    assert find_overlap(corpus, other[1:], ignore=instruction).tolist() == expected
    template = f"{instruction} {{question}}"
    corpus, other = (build_examples(some, len(some), template=template) for some in (questions[:6], questions[:1]))
    assert find_overlap(corpus, write_corpus(other[:1], None)).tolist() == expected


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
SYSTEM_TEXT = "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
MERGED = CHATML.replace("messages", "messages if m.role != 'system'").replace("{{ m.con", SYSTEM_TEXT + "{{ m.con")


@pytest.mark.parametrize("chat_template", [None, CHATML, MERGED], ids=["default system", "optional system", "merged"])
def test_system_messages_are_template_and_user_messages_are_content(chat_template):
    def build_conversations(rows, seed):
        answers, roles = generate_sentences(len(rows), seed), ("system", "user", "assistant")
        turns = [zip(roles, (*row, answer), strict=True) for row, answer in zip(rows, answers, strict=True)]
        messages = [[{"role": role, "content": text} for role, text in row if text] for row in turns]
        options = {"tok": "HuggingFaceTB/SmolLM2-135M-Instruct", "chat_template": chat_template}
        return build_corpus([{"messages": row} for row in messages], chat_col="messages", **options)

    system, first, second, *rest = generate_sentences(9)
    rows = [(None, first), (second, rest[0]), (system, rest[1]), (system, rest[2]), (None, rest[3])]
    other = build_conversations([(system, second), (None, f"{first}\n\n{rest[4]}")], 1)
    is_merged = chat_template is MERGED
    assert find_overlap(build_conversations(rows, 2), other).tolist() == [True, True, is_merged, is_merged, False]


@pytest.mark.parametrize("tok", ["bytes", "openai-community/gpt2", None, list])
@pytest.mark.parametrize("alphabet", ["abcdefgh", "αβγδεζηθ"])
def test_the_default_n_is_about_13_words(tok, alphabet):
    words = " ".join(generate_sentences(10)).translate(str.maketrans("abcdefgh", alphabet)).split()
    texts = [" ".join([*words[100:130], *words[20 : 20 + count], *words[130:160]]) for count in (10, 16)]
    corpus = build_corpus([*texts, " ".join(words[:100])], tok=tok, min_freq=1)
    assert find_overlap(corpus[:2], corpus[2:]).tolist() == [False, True]


def test_unknown_tokens_are_no_evidence_of_overlap():
    vocab = Vocab(["xxunk", ",", *VOCAB[2:]])
    texts = [[0, 1] * 20, [0, 0], [*range(2, 10), 0, *range(10, 14)]]
    assert find_overlap(*[write_corpus(texts, None, vocab)] * 2).tolist() == [False, False, True]


def test_one_prompt_with_many_answers_is_no_template():
    texts = [Text([*range(1, 21), answer], VOCAB, [False] * 20 + [True]) for answer in range(30, 50)]
    assert find_overlap(make_corpus(texts[1:]), make_corpus(texts[:1])).all()


def test_no_documents():
    corpus = make_corpus([[1]])
    assert find_overlap(corpus, corpus[:0]).tolist() == [False] and find_overlap(corpus[:0], corpus).tolist() == []


def test_bad_input_is_refused():
    corpus = make_corpus([[1]])
    with pytest.raises(CorpusError, match="different vocabs"):
        find_overlap(corpus, write_corpus([[1]], None, VOCAB[::-1]))
    with pytest.raises(CorpusError, match="not a list"):
        find_overlap(corpus, ["some text"])
    for n in 0, 2.5, "13":
        with pytest.raises(CorpusError, match="whole number"):
            find_overlap(corpus, corpus, n)
