"""`mix` and `split`, and the corpus commands on groups."""

import json
import os
from pathlib import Path

import pytest

from fastai_compactlm.cli import curation
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.store.corpus import Corpus
from fastai_compactlm.store.write import write_corpus


@pytest.fixture
def sources(tmp_path):
    for name, count in ("prose", 60), ("code", 6):
        build_corpus(
            [f"{name[:4]} {number:05}" for number in range(count)], tmp_path / name, tok="bytes", progress=False
        )


def read_files(*directories):
    return {path: path.read_bytes() for name in directories for path in Path(name).rglob("*") if path.is_file()}


def write_rows(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")


def test_a_mix_is_split_without_a_leak(run, sources):
    assert "Wrote 120 documents" in run("mix", "prose", "code", "mixed", "--weights", "0.5,0.5")
    assert [text.text[:4] for text in Corpus("mixed")] == [name[:4] for name in Corpus("mixed").column("source")]
    run("split", "mixed", "train", "valid", "--valid-pct", 0.3, "--compress")
    for name, expected in zip(["train", "valid"], Corpus("mixed").split(0.3), strict=True):
        Corpus(name).verify()
        assert list(Corpus(name)) == list(expected) and Corpus(name).columns == ["source"]
    assert not set(Corpus("train")) & set(Corpus("valid")) and Corpus("valid").manifest["encoding"] == "ranked"

    smaller = "mix", "prose", "code", "mixed", "--weights", "4,1", "--n-tokens", 100
    assert "--overwrite" in run(*smaller, fails=True) and len(Corpus("mixed")) == 120
    run(*smaller, "--force")
    assert sorted(Corpus("mixed").column("source")) == ["code"] * 2 + ["prose"] * 8


def test_invalid_arguments_write_nothing(run, sources):
    files = read_files(".")
    for command, cause in [
        ("mix prose code --weights 0.5,0.5", "2 values, but 1 corpora precede DEST (code)"),
        ("mix prose code out --weights 70%,30%", "takes numbers"),
        ("mix prose code out --weights=-1,2", "eight"),
        ("mix prose ./prose out --weights 1,1", "given twice"),
        ("mix prose code code/ --weights 1,1 --force", "never changed"),
        ("split prose prose out --force", "never changed"),
        ("split prose out ./out", "two local directories"),
        ("split prose out file:///out", "two local directories"),
        ("split prose out code", "holds a corpus"),
        ("split code out other", "VALID would get none of the 6"),
        ("split prose out other --valid-pct 10", "between 0 and 1"),
    ]:
        assert cause in run(*command.split(), fails=True), command
    assert read_files(".") == files and sorted(os.listdir()) == ["code", "prose"]


def test_a_failed_split_changes_neither_output(run, sources, monkeypatch):
    def write_only_train(view, *args, **options):
        if len(view) < 30:
            raise OSError("No space left on device")
        return write_corpus(view, *args, **options)

    run("split", "prose", "train", "valid")
    files = read_files("train", "valid")
    with monkeypatch.context() as patch:
        patch.setattr(curation, "write_corpus", write_only_train)
        for outputs in ("train", "valid"), ("new_train", "new_valid"):
            assert "No space" in run("split", "prose", *outputs, "--seed", 1, "--force", fails=True)
    assert read_files("train", "valid") == files and not list(Path().glob("new_*"))
    run("split", "prose", "train", "valid", "--seed", 1, "--force")
    assert list(Corpus("valid")) == list(Corpus("prose").split(seed=1)[1]) and len(read_files("train", "valid")) == len(
        files
    )


def test_the_commands_keep_pairs_whole(run):
    rows = [{"prompt": f"{number}?", "good": "Yes.", "bad": f"Never {number}, not at all."} for number in range(10)]
    write_rows([*rows, rows[0]])
    run(*"build rows.jsonl pairs --tok bytes --prompt-col prompt --chosen-col good --rejected-col bad".split())
    assert "Pairs           11" in run("info", "pairs")
    assert "learned, chosen\n0?⟦Yes.⟧" in (shown := run("show", "pairs")) and "learned, rejected\n0?⟦Never" in shown
    build_corpus(["Never 3, not"], "test", tok="bytes", progress=False)
    assert "Removed 4 of 22 documents" in run("dedup", "pairs", "clean", "--against", "test", "--overlap-n", 12)
    run("mix", "pairs", "clean", "mixed", "--weights", "1,2")
    run("split", "mixed", "train", "valid", "--valid-pct", 0.4)
    assert all(Corpus(it).has_pairs and set(Corpus(it).group_sizes) == {2} for it in ("clean", "train", "valid"))
    assert "rejected answers" in run("export", "pairs", "tokens.bin", "-f", "nanogpt", "--learn-all", fails=True)


@pytest.mark.parametrize(("flags", "count"), [([], 2), (["--split-turns"], 3), (["--no-split-turns"], 1)])
def test_split_turns(run, flags, count):
    Path("chat.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content if loop.last else m.content | trim }}<end>"
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
        encoding="utf-8",
    )
    roles = ["user", "assistant"] * 3
    write_rows(
        [{"messages": [{"role": role, "content": it} for role, it in zip(roles, ["Q", "A ", *"RBSC"], strict=True)]}]
    )
    options = "--tok openai-community/gpt2 --chat-col messages --chat-template chat.jinja".split()
    run("build", "rows.jsonl", "chats", *options, *flags)
    assert Corpus("chats").group_sizes.tolist() == [count]
