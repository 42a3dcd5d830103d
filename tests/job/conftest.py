import pytest

from fastai_compactlm.all import build_corpus


@pytest.fixture
def sums(run):
    return build_corpus([f"{n} and {n} make {2 * n}." for n in range(60)], "sums", tok="bytes")
