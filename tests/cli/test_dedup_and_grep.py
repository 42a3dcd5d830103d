import json

import pandas as pd
import pytest

from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import Corpus


@pytest.fixture
def reviews(tmp_path, paragraphs):
    long = max(paragraphs[:50], key=len)
    texts = [long, "A \x1b[31mdull\nfilm.", long + " Yes.", "A \x1b[31mdull\nfilm.", "Seen in the test set.", "Fine."]
    frame = pd.DataFrame({"text": texts, "label": range(6)})
    build_corpus(["It was in the test set too."], tmp_path / "test", tok="bytes")
    return build_corpus(frame, tmp_path / "reviews", tok="bytes", keep_cols=["label"], compress=True)


def test_dedup_keeps_columns_and_reports_removed_documents(run, reviews, tmp_path):
    files = {path: path.read_bytes() for path in reviews.path.iterdir()}
    output = run("dedup", "reviews", "clean")
    assert "[3] repeats [1], similarity 1.00: A \\x1b[31mdull\\nfilm." in output and "Removed 1 of 6 " in output
    output = run("dedup", "reviews", "clean", "--near", 0.8, "--against", "test", "--overlap-n", 13, "--overwrite")
    assert "[4] shares with its [0]:  in the test set" in output and "Removed 3 of 6 " in output
    assert Corpus("clean").column("label").tolist() == [0, 1, 5] and Corpus("clean").manifest["encoding"] == "ranked"
    assert files == {path: path.read_bytes() for path in reviews.path.iterdir()}

    remote = [f"file://{reviews.path}", f"file://{tmp_path}/up", "--cache-dir", "cache"]
    report = json.loads(run("dedup", *remote, "--near", 0.8, "--against", "test", "--overlap-n", 20, "--json"))
    assert (report["n_kept"], report["duplicates"]["docs"], report["duplicates"]["originals"]) == (4, [2, 3], [0, 1])
    assert report["overlaps"][str(tmp_path / "test")]["docs"] == [] and len(Corpus("up")) == 4


def test_dedup_refuses_before_it_writes(run, reviews, tmp_path):
    (tmp_path / "link").symlink_to(reviews.path)
    build_corpus(["a b"] * 3, tmp_path / "words", tok=str.split)
    for args, cause in [
        (["link", "--overwrite"], "never changed"),
        (["test/", "--against", "test"], "never changed"),
        (["clean", "--near", 1.5], "similarity"),
        (["clean", "--n", 3], "--n would do nothing"),
        (["clean", "--overlap-n", 3], "no effect"),
        (["clean", "--overlap-ignore", "the"], "no effect"),
        (["clean", "--against", "words"], "different vocabs"),
        (["clean", "--against", "reviews"], "Every document overlaps"),
    ]:
        assert cause in run("dedup", "reviews", *args, fails=True)
    assert not (tmp_path / "clean").exists() and len(Corpus("reviews")) == 6


def test_grep_prints_a_line_for_each_match(run, reviews):
    assert run("grep", "reviews", "dull") == "[1:7] A \\x1b[31mdull\\nfilm.\n[3:7] A \\x1b[31mdull\\nfilm.\n"
    assert run("grep", "reviews", "--ids", "100 117 108", "-m", 1, "-C", 1) == "[1:7] ...mdull...\n"
    assert (run("grep", "reviews", "dull", "-c"), run("grep", "reviews", "d.ll")) == ("2\n", "")
    assert "empty" in run("grep", "reviews", "", fails=True)
    assert "whole numbers" in run("grep", "reviews", "--ids", "dull", fails=True)


def test_dedup_exempts_overlap_ignore(run, reviews):
    options = ["--against", "test", "--overlap-n", 13, "--overlap-ignore", "the test", "--json"]
    assert json.loads(run("dedup", "reviews", "clean", *options))["n_removed"] == 1
