import pickle

import pytest

from fastai_compactlm.all import Corpus, CorpusError, build_corpus, concat_corpora, mix_corpora, write_corpus


def build_letter_corpus(letter, n_docs, dest=None, **columns):
    rows = [{"text": f"{letter}{number}"} | columns for number in range(n_docs)]
    return build_corpus(rows, dest, tok="bytes", keep_cols=list(columns))


def test_the_source_column_follows_documents_through_views_and_copies(tmp_path):
    both = concat_corpora([build_letter_corpus("a", 9, tmp_path / "a", stars=1), build_letter_corpus("b", 9, stars=2)])
    build_letter_corpus("c", 4, tmp_path / "c")
    remote = Corpus((tmp_path / "c").as_uri(), cache_dir=tmp_path / "cache")
    mix = mix_corpora({"a": both[:9], "b": both[9:], "c": remote}, {"c": 2, "a": 1, "b": 1})
    stored = write_corpus(mix, tmp_path / "mix", shard_size=20)
    views = [
        mix,
        mix[::-2],
        *mix.split(0.4),
        pickle.loads(pickle.dumps(mix[3:])),
        stored,
        concat_corpora([stored, mix]),
    ]
    for view in views:
        assert len(view) and view.column("source").tolist() == [text.text[0] for text in view]
    assert (mix.column("source") == "c").sum() == 18 and both.columns == ["stars"] and mix.columns == ["source"]


def test_the_source_column_shadows_no_column_and_changes_no_fingerprint():
    parts = [build_letter_corpus("a", 3, source="web"), build_letter_corpus("b", 3, source="books")]
    mix, plain = mix_corpora(parts, [1, 1]), mix_corpora(parts, [1, 1], source_col=None)
    assert set(zip(mix.column("source"), mix.column("source_2"), strict=True)) == {("web", 0), ("books", 1)}
    assert plain.columns == ["source"] and plain.fingerprint == mix.fingerprint
    outer = mix_corpora({"x": mix, "y": mix[:2]}, [1, 1], source_col="stage")
    assert outer.columns == ["source", "source_2", "stage"] and set(outer.column("stage")) == {"x", "y"}
    with pytest.raises(CorpusError, match=r"weights are for \['x'\]"):
        mix_corpora({"x": mix, "y": mix}, {"x": 1})


def test_a_mix_opens_paths_and_urls_and_reports_shares_on_rank_0(tmp_path, capsys, monkeypatch):
    large = write_corpus([[1] * 10] * 70, tmp_path / "large", ["xxeos", "a"])
    small = write_corpus([[1] * 10] * 3, tmp_path / "small", large.vocab)
    capsys.readouterr()
    mix = mix_corpora([large.path, small.path.as_uri()], [0.7, 0.3])
    assert capsys.readouterr().err.splitlines() == [
        "Mixed 1,000 tokens:",
        f"  {large.path}: 70.0% of the mix, its 700 tokens repeated 1.00 times",
        f"  {small.path.as_uri()}: 30.0% of the mix, its 30 tokens repeated 10.00 times",
    ]
    assert mix.fingerprint == mix_corpora([large, small], [0.7, 0.3], verbose=False).fingerprint
    monkeypatch.setenv("RANK", "1")
    mix_corpora({"large": str(large.path)}, [1])
    assert capsys.readouterr().err == ""
    with pytest.raises(CorpusError, match="not a single str"):
        mix_corpora(str(large.path), [1])
