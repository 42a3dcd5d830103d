"""The retry policy and proxies, for corpora and for sources, over HTTP and S3."""

import time
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import pytest
from stores import SECRET, VOCAB, Handler, make_s3_options, run_web_server

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.core.network import open_file_system
from fastai_compactlm.sources.streams import ObjectDownload
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.write import write_corpus


@pytest.fixture(autouse=True)
def local(tmp_path):
    corpus = write_corpus([[1, 2], [3]], tmp_path / "corpus", VOCAB)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("one\ntwo")
    return corpus


@pytest.fixture
def sleeps(monkeypatch):
    """The seconds of each backoff, which is skipped."""
    sleeps = []
    monkeypatch.setattr("fastai_compactlm.core.network.time", SimpleNamespace(sleep=sleeps.append, time=time.time))
    return sleeps


def open_remote(web, protocol):
    if protocol == "s3":
        return Corpus("s3://corpus", storage_options=make_s3_options(web.url))
    return Corpus(f"{web.url}/corpus")


@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize("name", ["manifest", "tokens"])
@pytest.mark.parametrize("retry_after, expected", [("7", [7, 7]), ("date", [90, 90]), ("soon", [0.01, 0.02])])
def test_retry_after_sets_the_backoff(web, sleeps, protocol, name, retry_after, expected):
    web.retry_after = formatdate(time.time() + 90, usegmt=True) if retry_after == "date" else retry_after
    web.fault = lambda requested: 429 if requested.startswith(name) else None
    with pytest.raises(CorpusError, match=r"HTTP 429.*\(3 tries\)"):
        open_remote(web, protocol)[0]
    assert sleeps == pytest.approx(expected, rel=0.2)
    assert sum(requested.startswith(name) for requested in web.requests) == 3


def test_a_retry_after_above_the_limit_fails_at_once(web, sleeps):
    web.retry_after, web.fault = "86400", lambda name: 503
    with pytest.raises(CorpusError, match="Retry-After is 86,400 s, above the limit of 300 s"):
        open_remote(web, "http")
    assert (sleeps, web.requests) == ([], ["manifest.json"])


def test_an_s3_source_has_no_nested_retries(web):
    fs, _ = open_file_system("s3://notes/a.txt", make_s3_options(web.url))
    web.fault = lambda name: 503
    with pytest.raises(CorpusError, match=r"HTTP 503.*\(3 tries\)"):
        ObjectDownload(fs, "s3://notes/a.txt", 7).read(7)
    assert web.requests == ["a.txt"] * 3


def test_an_s3_upload_has_no_nested_retries(local, web):
    class ReadOnlyHandler(Handler):
        def do_GET(self):
            self.send_error(404)

        def do_PUT(self):
            self.server.requests.append(self.path)
            self.send_error(503)

    web.RequestHandlerClass = ReadOnlyHandler
    with pytest.raises(CorpusError, match=r"Can't write .*HTTP 503"):
        write_corpus(local, "s3://corpora/pets", storage_options=make_s3_options(web.url))
    assert max(map(web.requests.count, web.requests)) == 3


def test_a_chained_url_has_no_nested_retries(web):
    fs, _ = open_file_system(f"simplecache::{web.url}/notes/a.txt", {})
    assert fs.fs.retries == 0


def test_retry_after_delays_the_get_that_follows_a_failed_head(web):
    class BusyHandler(Handler):
        def do_HEAD(self):
            self.send_error(429)

    web.RequestHandlerClass, web.retry_after = BusyHandler, "0.3"
    fs, path = open_file_system(f"{web.url}/notes/a.txt", {})
    started = time.monotonic()
    assert fs.info(path)["size"] == 7 and time.monotonic() - started >= 0.3


@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize("is_exempt", [False, True])
def test_http_proxy_and_no_proxy_are_used(tmp_path, local, web, monkeypatch, protocol, is_exempt):
    with run_web_server(tmp_path) as proxy:  # it serves the same files, whatever the host
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1" * is_exempt)
        assert list(open_remote(web, protocol)) == list(local)
    assert (bool(web.targets), bool(proxy.targets)) == (is_exempt, not is_exempt)
    assert all(target.startswith(web.url) for target in proxy.targets)


def test_https_proxy_is_used_and_its_password_is_not_shown(tmp_path, web, monkeypatch):
    class RefusingProxyHandler(Handler):
        def do_CONNECT(self):
            self.server.requests.append(self.headers["Proxy-Authorization"])
            self.send_error(407)

    with run_web_server(tmp_path) as proxy:
        proxy.RequestHandlerClass = RefusingProxyHandler
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", f"//me:{SECRET}@"))
        with pytest.raises(CorpusError, match="HTTP 407") as error:
            Corpus(web.url.replace("http", "https"))
    assert proxy.targets == [web.url.removeprefix("http://")] and proxy.requests[0].startswith("Basic ")
    assert SECRET not in str(error.value)


def test_fsspec_configuration_takes_precedence_over_the_defaults(web, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"max_pool_connections": 3}})
    fs, _ = open_file_system("s3://notes", make_s3_options(web.url) | {"config_kwargs": {"read_timeout": 2}})
    expected = {"max_pool_connections": 3, "read_timeout": 2, "retries": {"total_max_attempts": 1}}
    assert fs.config_kwargs.items() >= expected.items()
