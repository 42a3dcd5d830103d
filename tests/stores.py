"""Object stores on loopback: moto's S3, and a web server that injects faults."""

import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np

from fastai_compactlm.core.text import Text
from fastai_compactlm.core.vocab import Vocab

VOCAB = Vocab(["xxeos", *map(str, range(1, 3000))])
SECRET = "dummy-secret-7f3a"


def make_documents(n_docs, seed=0, spans=False, longest=300):
    """Random texts, some empty and some closed. Each starts with its own index, in two tokens."""
    rng, texts = np.random.default_rng(seed), []
    for number, size in enumerate(rng.integers(2, longest, n_docs)):
        ids = np.r_[1 + number // 2000, 1 + number % 2000, np.minimum(rng.zipf(1.2, size), 2999)]
        learned = np.arange(len(ids)) % 40 >= 20 if spans and number % 3 else None
        texts.append(Text(ids, VOCAB, learned, closed=number % 5 == 0) if number % 97 else Text([], VOCAB))
    return texts


def describe_texts(texts):
    return [(t.ids.tolist(), None if t.learned is None else t.learned.tolist(), t.closed, t.identity) for t in texts]


class Handler(BaseHTTPRequestHandler):
    """Serves ranges of the files under `server.root`. `server.fault(name)` returns a status or a fault name."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = server.root / url.path.lstrip("/")
        server.requests.append(path.name)
        is_presigned = "X-Amz-Signature=" in url.query
        server.presigned_urls += [self.path] * is_presigned
        is_allowed = server.accepts_presigned if is_presigned else url.query == server.query
        fault = server.fault(path.name) or (403 if not is_allowed else None if path.is_file() else 404)
        if isinstance(fault, int):
            return self.send_error(fault)
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        with open(path, "rb") as file:
            file.seek(0 if fault == "whole" else int(first))
            body = file.read(int(last) + 1 - int(first) if last and fault != "whole" else -1)
        body = {"short": body[: len(body) // 2], "flip": body[:-1] + bytes([body[-1] ^ 1])}.get(fault, body)
        self.send_response(206 if last and fault != "whole" else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        server.sent.append(len(body))
        if fault not in ("reset", "stall"):
            return self.wfile.write(body)
        self.wfile.write(body[: len(body) // 2])
        server.done.wait(30 if fault == "stall" else 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def do_HEAD(self):
        path = self.server.root / urlsplit(self.path).path.lstrip("/")
        if not path.is_file():
            return self.send_error(403)  # as S3 answers a client that has no right to list
        self.send_response(200)
        self.send_header("Content-Length", path.stat().st_size)
        self.end_headers()

    def send_response(self, code, message=None):
        self.server.targets.append(self.path)
        super().send_response(code, message)
        if code >= 400 and self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 256, False

    def handle_error(self, *args):
        pass


@contextmanager
def run_web_server(root):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root, server.query, server.fault, server.requests, server.sent = root, "", lambda name: None, [], []
        server.accepts_presigned, server.presigned_urls, server.targets, server.retry_after = True, [], [], None
        server.url, server.done = f"http://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def make_s3_options(endpoint):
    return {"endpoint_url": endpoint, "key": "dummy", "secret": SECRET, "client_kwargs": {"region_name": "eu-west-1"}}
