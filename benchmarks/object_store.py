"""An S3 server on loopback, SeaweedFS, behind a TCP relay that adds latency and counts requests and bytes."""

import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import s3fs

HOST, KEY, SECRET, BUCKET, LATENCY = "127.0.0.1", "dummy", "dummy-secret", "corpora", 0.03
REQUESTS, TOKEN_REQUESTS, BYTES = range(3)


@dataclass
class Server:
    """`direct` is the server's own endpoint, and `endpoint` the relay's."""

    direct: str
    endpoint: str
    counts: Any

    def take_counts(self) -> list[int]:
        """The requests, the requests for tokens and the bytes sent, since the last call."""
        with self.counts.get_lock():
            counts, self.counts[:] = self.counts[:], [0, 0, 0]
        return counts


def make_s3fs_options(endpoint: str) -> dict[str, Any]:
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}


def make_boto_options(endpoint: str) -> dict[str, Any]:
    credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return {"endpoint_url": endpoint, "region_name": "us-east-1", **credentials}


def _increment_counter(counts: Any, index: int, amount: int) -> None:
    with counts.get_lock():
        counts[index] += amount


def _relay_requests(client: socket.socket, server: socket.socket, counts: Any) -> None:
    with suppress(OSError):
        while data := client.recv(2**20):
            if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                _increment_counter(counts, REQUESTS, 1)
                _increment_counter(counts, TOKEN_REQUESTS, b"/tokens-" in data.partition(b"\n")[0])
                time.sleep(LATENCY)
            server.sendall(data)
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def _relay_responses(server: socket.socket, client: socket.socket, counts: Any) -> None:
    """Through a pipe, so that the bytes stay in the kernel and the relay takes little from the cores that it shares."""
    import fcntl

    read_end, write_end = os.pipe()
    fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 2**19)
    with server, client, suppress(OSError):
        while remaining := os.splice(server.fileno(), write_end, 2**19):
            _increment_counter(counts, BYTES, remaining)
            while remaining:
                remaining -= os.splice(read_end, client.fileno(), remaining)
        client.shutdown(socket.SHUT_RDWR)
    os.close(read_end)
    os.close(write_end)


def _serve_proxy(listener: socket.socket, port: int, counts: Any) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection((HOST, port))
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_relay_requests, args=(client, server, counts), daemon=True).start()
        threading.Thread(target=_relay_responses, args=(server, client, counts), daemon=True).start()


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _wait_for_bucket(endpoint: str, port: int, process: subprocess.Popen) -> None:
    for _ in range(120):
        if process.poll() is not None:
            break
        with suppress(OSError), socket.create_connection((HOST, port)):
            fs = s3fs.S3FileSystem(**make_s3fs_options(endpoint))
            fs.makedirs(BUCKET, exist_ok=True)
            return fs.pipe_file(f"{BUCKET}/ready", b"ready" * 1000)
        time.sleep(0.5)
    raise RuntimeError("SeaweedFS did not start: see weed.log in its directory")


@contextmanager
def run_seaweed(directory: Path) -> Iterator[Server]:
    """A server with its data in `directory`. It takes `weed` on the PATH: conda-forge's package is seaweedfs."""
    if not shutil.which("weed"):
        raise RuntimeError("This benchmark needs SeaweedFS's `weed` on the PATH: conda-forge has it, as seaweedfs")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    directory.mkdir(parents=True, exist_ok=True)
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    flags = {
        "dir": directory,
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        **ports,
    }
    flags |= {"s3.config": directory / "s3.json", "s3.port.iceberg": 0, "volume.max": 30}
    flags |= {f"{part}.localSocket": directory / f"{part}.sock" for part in ("filer", "s3")}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    context, port = multiprocessing.get_context("spawn"), ports["s3.port"]
    with ExitStack() as stack:
        log = stack.enter_context(open(directory / "weed.log", "wb"))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=directory))
        stack.callback(process.kill)
        _wait_for_bucket(direct := f"http://{HOST}:{port}", port, process)
        listener, counts = stack.enter_context(socket.create_server((HOST, 0), backlog=256)), context.Array("q", 3)
        (relay := context.Process(target=_serve_proxy, args=(listener, port, counts), daemon=True)).start()
        stack.callback(relay.kill)
        yield Server(direct, f"http://{HOST}:{listener.getsockname()[1]}", counts)
