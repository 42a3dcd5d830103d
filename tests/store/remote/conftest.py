import logging

import pytest
import s3fs
from moto.server import ThreadedMotoServer
from stores import make_s3_options, run_web_server


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("COMPACTLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("fastai_compactlm.core.network.BACKOFF_SECONDS", (0.01, 0.02))
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def web(tmp_path):
    with run_web_server(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def moto():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield make_s3_options(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    server.stop()


@pytest.fixture
def s3(moto, isolated_environment):
    """An empty bucket named `corpora`."""
    fs = s3fs.S3FileSystem(**moto, use_listings_cache=False)
    if fs.exists("corpora"):
        fs.rm("corpora", recursive=True)
    fs.mkdir("corpora")
    return fs
