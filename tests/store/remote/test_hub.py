"""The hub's own client, against a mock of its API. It reads through buffered files, and caches listings."""

import json
import re

import numpy as np
import pytest
from stores import VOCAB, Handler, describe_texts, make_documents

from fastai_compactlm.core.errors import CorpusError
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.write import write_corpus

URL = "hf://datasets/user/name/corpus"


class HubHandler(Handler):
    def do_GET(self):
        if not self.path.startswith("/api/"):
            self.path = re.sub(".*/resolve/main", "", self.path)
            return super().do_GET()
        files = [
            {"type": "file", "path": f"corpus/{path.name}", "size": path.stat().st_size, "oid": "0"}
            for path in (self.server.root / "corpus").iterdir()
        ]
        body = json.dumps(files if "/tree/" in self.path else {"id": "user/name"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(web, monkeypatch):
    # The client reads this variable on import, and a huge value overflows a socket timeout.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 30)
    web.RequestHandlerClass = HubHandler
    return {"endpoint": web.url, "token": "dummy"}


def test_a_document_costs_one_block(tmp_path, web, hub):
    local = write_corpus([np.full(1000, 7)] * 3000, tmp_path / "corpus", VOCAB)
    assert Corpus(URL, cache_limit="1MB", storage_options=hub)[5] == local[5] and sum(web.sent) < local.nbytes / 20


def test_a_replaced_corpus_reopens_and_stops_its_old_reader(tmp_path, hub):
    write_corpus(make_documents(400), tmp_path / "corpus")
    old = Corpus(URL, cache_limit="20kB", storage_options=hub)
    assert len(old[1])
    local = write_corpus(make_documents(300, seed=1), tmp_path / "corpus", overwrite=True)
    with pytest.raises(CorpusError, match="has changed since it was opened"):
        old[350]
    assert describe_texts(Corpus(URL, storage_options=hub)) == describe_texts(local)
