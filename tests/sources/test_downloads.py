"""Builds from a server on loopback that drops connections, stalls, changes its file or compresses it."""

import gzip
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import fsspec
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from fastai_compactlm.all import CorpusError, build_corpus

LINES = [f"line number {number} " * 20 for number in range(6000)]
BODY = "\n".join(LINES).encode()


class Handler(BaseHTTPRequestHandler):
    "Sends `server.body`. Each GET takes the next of `server.faults`: a status, or a word for what goes wrong."

    def do_HEAD(self):
        self.send_head(0)

    def send_head(self, start):
        body = self.server.body
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        for name, value in (self.server.extra | {"Content-Length": len(body) - start}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.has_ranges else 0
        server.requests.append((self.path, start, self.headers))
        fault, body = server.faults.pop(0) if server.faults else None, server.body[start:]
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "redirect":
            self.send_response(302)
            self.send_header("Location", "/b.txt?sig=c%2Fd")
            return self.end_headers()
        self.send_head(start)
        if fault == "slow":
            for index in range(0, len(body), len(body) // 8):
                self.wfile.write(body[index : index + len(body) // 8])
                threading.Event().wait(0.1)
            return
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "change":
            server.body, server.extra = server.changed
        if fault:
            server.done.wait(30 if fault == "stall" else 0.2)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    sleep = time.sleep
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.extra, server.has_ranges, server.faults, server.requests = BODY, {}, True, [], []
        server.url, server.done, server.backoffs = f"http://127.0.0.1:{server.server_port}", threading.Event(), []
        monkeypatch.setattr(
            time, "sleep", lambda seconds: server.backoffs.append(seconds) if seconds > 0.2 else sleep(seconds)
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def build_texts(source, dest=None, **options):
    return [text.text for text in build_corpus(source, dest, tok="bytes", n_workers=0, progress=False, **options)]


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet"])
def test_download_resumes_after_dropped_connections(server, name, has_ranges):
    parquet = pd.DataFrame({"text": LINES}).to_parquet(compression=None)
    server.body = {"a.txt": BODY, "a.txt.gz": gzip.compress(BODY, 0), "a.parquet": parquet}[name]
    server.has_ranges, server.faults = has_ranges, [503, "drop", 429, "drop"]
    assert build_texts(f"{server.url}/{name}", storage_options={"headers": {"X-Key": "1"}}) == LINES
    assert (server.requests[-1][1] > len(server.body) // 4) == has_ranges
    assert all(headers["X-Key"] == "1" for *_, headers in server.requests)


@pytest.mark.parametrize(
    "has_ranges, body, extra",
    [(True, BODY, {"ETag": '"new"'}), (True, BODY + b"!", {}), (True, BODY.upper(), {}), (False, b"L" + BODY[1:], {})],
    ids=["version", "size", "content", "first byte"],
)
def test_file_modified_between_retries_is_refused(server, has_ranges, body, extra):
    server.has_ranges, server.faults, server.changed = has_ranges, ["change"], (body, extra)
    with pytest.raises(CorpusError, match="a.txt changed while"):
        build_texts(f"{server.url}/a.txt")


@pytest.mark.parametrize("status, attempt_count", [(403, 1), (503, 6)])
def test_failure_gives_its_reason_and_no_secret(server, status, attempt_count):
    server.faults, url = [status] * 9, server.url.replace("//", "//me:hidden@") + "/a.txt?sig=hidden"
    with pytest.raises(CorpusError, match=f"a.txt: HTTP {status}") as caught:
        build_texts(url)
    assert "hidden" not in "".join(traceback.format_exception(caught.value))
    assert len(server.requests) == attempt_count and server.backoffs == [0.25, 0.5, 1, 2, 4][: attempt_count - 1]


def test_only_a_stalled_read_times_out(server, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.3))
    server.faults = ["slow"]
    assert build_texts(f"{server.url}/a.txt", storage_options={"skip_instance_cache": True}) == LINES
    assert len(server.requests) == 1
    monkeypatch.setattr("fastai_compactlm.core.network.READ_TIMEOUT_SECONDS", 0.2)
    server.has_ranges, server.faults = False, ["stall"] * 20
    with pytest.raises(CorpusError, match="a.txt: timed out: the server stopped sending"):
        build_texts(f"{server.url}/a.txt")


@pytest.mark.parametrize("name, layer_count", [("a.txt.gz", 1), ("a.txt.gz", 2), ("a.txt", 1), ("a.txt.gz", 0)])
def test_server_may_compress_or_decompress(server, name, layer_count):
    server.body, server.extra = b"one\ntwo", {"Content-Encoding": "gzip"} if layer_count else {}
    for _ in range(layer_count):
        server.body = gzip.compress(server.body)
    assert build_texts(f"{server.url}/{name}") == ["one", "two"]


def test_signed_url_is_sent_as_given_and_not_recorded(server, tmp_path):
    server.body, server.faults = b"one", ["redirect"]
    assert build_texts(f"{server.url}/é a%7E.txt?sig=a%2Fb%3D", tmp_path) == ["one"]
    assert [path for path, *_ in server.requests] == ["/%C3%A9%20a%7E.txt?sig=a%2Fb%3D", "/b.txt?sig=c%2Fd"]
    assert not any(b"sig=" in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())


def test_url_may_go_through_a_cache(server, tmp_path):
    caching = {"simplecache": {"cache_storage": str(tmp_path)}}
    assert build_texts(f"simplecache::{server.url}/a.txt", storage_options=caching) == LINES


class FlakyFile(MemoryFile):
    def read(self, size=-1):
        if self.tell() and not self.fs.has_failed:
            self.fs.has_failed = True
            self.fs.on_failure()
            raise ConnectionResetError("reset by peer")
        return super().read(size)


class FlakyFileSystem(MemoryFileSystem):
    protocol = "flaky"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        return FlakyFile(self, path, file.getvalue()) if mode == "rb" else file


def test_object_store_is_retried_too():
    fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
    (fs := fsspec.filesystem("flaky")).pipe("/flaky.txt", BODY)
    fs.has_failed, fs.on_failure = False, lambda: None
    assert build_texts("flaky://flaky.txt") == LINES and fs.has_failed
    fs.has_failed, fs.on_failure = False, lambda: fs.rm("/flaky.txt") or fs.pipe("/flaky.txt", BODY.upper())
    with pytest.raises(CorpusError, match="changed while"):
        build_texts("flaky://flaky.txt")
