"""No credential or control character survives in a message, or in any exception of a traceback."""

import pickle
import time
import traceback
from pathlib import Path, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastai_compactlm.core.errors import CorpusError, check_keywords, redact_errors, redact_message, redact_path

SECRET = "dummy-secret-7f3a"
URL = f"https://me:{SECRET}@127.0.0.1:1/a.txt?sig={SECRET}&expires=1"


@pytest.mark.parametrize(
    "url, expected",
    [
        (URL, "https://127.0.0.1:1/a.txt"),
        ("s3://key:pass/wo+rd@bucket/a", "s3://bucket/a"),
        ("https://me:p?ss#w@rd@host/a", "https://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("https://host/a?signature", "https://host/a"),
        ("https://host/a#access_token=abc", "https://host/a"),
        ("https://host:8080/a?email=me@host", "https://host:8080/a"),
        ("http://me:pass@[::1]:80/a", "http://[::1]:80/a"),
        ("zip://a.txt::https://me:pass@host/a.zip?sig=1", "zip://a.txt::https://host/a.zip"),
        ("abfs://container:key@account/a", "abfs://account/a"),
    ],
)
def test_credentials_are_removed(url, expected):
    assert redact_path(url) == expected
    for template in ("Can't read {}: timed out", "No such file: '{}'.", "(from {}), and more"):
        assert redact_message(template.format(url)) == template.format(expected)


@pytest.mark.parametrize(
    "path",
    [
        "hf://gpt2@main/a",
        "hf://datasets/a/b@v1/c",
        "az://container@account/a",
        "http://host:80/@scope/a",
        "C:\\me@host",
    ],
)
def test_paths_without_credentials_are_unchanged(path):
    assert redact_path(path) == redact_message(path) == path


@given(
    st.text("aZ1+=:%!$&_-/?#", max_size=12) | st.text("aZ1+=:%!$&_-@", max_size=12),
    st.sampled_from([str, Path, PureWindowsPath]),
)
def test_any_password_is_removed_from_a_url_or_a_path(characters, path_type):
    url = path_type(f"https://me:Q{characters}Q@host/a.txt?sig=Q")
    assert "Q" not in redact_message(f"Can't open {url}, sorry")


@pytest.mark.parametrize("unit", ["ab:/", "ab://a:", "?a", "?a=.", "a"])
def test_redaction_takes_linear_time(unit):
    started = time.process_time()
    redact_message(unit * 20_000)
    assert time.process_time() - started < 2


class FormattedError(Exception):
    def __str__(self):
        return f"GET {URL} failed"


def raise_chained(url, storage_options=None):
    try:
        try:
            raise FormattedError
        except FormattedError:
            Path(url).read_text()
    except OSError as cause:
        error = KeyError(f"The server says that {SECRET} has expired", ExceptionGroup("both", [ValueError(url)]))
        error.add_note(f"while reading {url}")
        raise error from cause


def test_every_exception_of_a_chain_is_redacted_and_keeps_its_type():
    with pytest.raises(KeyError, match="has expired") as error:
        redact_errors(raise_chained)(URL)
    text = "".join(traceback.format_exception(error.value))
    assert SECRET not in text and "FormattedError: GET https://127.0.0.1:1/a.txt failed" in text
    assert isinstance(error.value.__cause__, FileNotFoundError)


def test_an_exception_that_formats_its_own_message_is_replaced():
    @redact_errors
    def connect(storage_options):
        raise FormattedError(storage_options)

    with pytest.raises(CorpusError, match="^FormattedError: GET") as error:
        connect(storage_options={"secret": SECRET})
    assert error.value.__context__ is None and SECRET.encode() not in pickle.dumps(error.value)


def test_a_corpus_error_escapes_control_characters():
    assert str(CorpusError("Can't read \x1b]0;a\x07\x9b\r.txt")) == r"Can't read \x1b]0;a\x07\x9b\r.txt"


@pytest.mark.parametrize(
    "keyword, expected",
    [("lora", None), ("mlm", None), ("max_len", None), ("LR", "lr"), ("tko", "tok"), ("num_workers", "n_workers")],
)
def test_a_keyword_is_suggested_only_for_a_likely_typo(keyword, expected):
    with pytest.raises(TypeError, match=f"Did you mean '{expected}'" if expected else "It takes is_lm, lr"):
        check_keywords([keyword], ["lr", "is_lm", "seq_len", "tok", "n_workers"], "caller")
