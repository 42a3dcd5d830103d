"The disk usage of a word build, and resuming one that has deleted some of its spill files."

import numpy as np
import pytest

from fastai_compactlm.ingest import assembly
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.staging import StagingDirectory


@pytest.fixture(scope="module")
def lines():
    "12 MB of short words, with blank lines among them."
    numbers = np.random.default_rng(0).zipf(1.3, (6000, 640)) % 20_000
    words = np.array(
        ["".join(chr(97 + number // 26**digit % 26) for digit in range(2 + (number > 675))) for number in range(20_000)]
    )
    return ["" if row % 50 == 7 else " ".join(words[line]) for row, line in enumerate(numbers)]


def test_a_word_build_takes_no_more_disk_than_its_text(lines, tmp_path, monkeypatch):
    disk_usages, expected = [], build_corpus(lines, n_workers=0, shard_size=2**21, progress=False)

    def record_usage(function):
        def record_and_call(*args):
            disk_usages.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))
            return function(*args)

        return record_and_call

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(assembly, "_delete_spill_file", record_usage(assembly._delete_spill_file))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StagingDirectory, "publish", record_usage(raise_interrupt))
        build_corpus(lines, tmp_path, n_workers=0, shard_size=2**21, progress=False)
    assert len(disk_usages) > 1 and max(disk_usages) < sum(map(len, lines))

    corpus = build_corpus(lines, tmp_path, n_workers=0, shard_size=2**21, progress=False)
    assert corpus.fingerprint == expected.fingerprint
    assert corpus.skipped.tolist() == expected.skipped.tolist() == list(range(7, 6000, 50))
