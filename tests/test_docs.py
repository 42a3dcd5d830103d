"""The examples of the README and the manual run, the models in them learn, and the links lead somewhere."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from fastai.learner import Learner
from fastai.torch_core import set_seed

from fastai_compactlm.cli.demo import write_sample_data
from fastai_compactlm.store.write import write_corpus

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def extract_examples(page):
    return re.findall(r"(?<!<!-- not run -->\n)```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page):
    namespace = {}
    for example in extract_examples(page):
        exec(example, namespace)
    return namespace


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """The two files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    parts, words = ["plot", "cast", "ending", "music", "script"], ["dull", "awful", "fine", "superb"]
    rows = [(f"The {a} was {b}, and so was the {c}.", words.index(b) // 2) for a in parts for b in words for c in parts]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("reviews.csv", index=False)
    with open("chats.jsonl", "w", encoding="utf-8") as lines:
        for number in range(12):
            turns = [("user", f"What follows {number}?"), ("assistant", f"{number + 1}, matey!")]
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=lines)


@pytest.fixture
def losses(monkeypatch):
    """The validation loss before and after each fit."""
    fit, found = Learner.fit, []

    def fit_between_validations(learn, *args, **kwargs):
        before = learn.validate()[0]
        fit(learn, *args, **kwargs)
        found.append((before, learn.final_record[1]))

    monkeypatch.setattr(Learner, "fit", fit_between_validations)
    set_seed(0)
    return found


def test_each_model_learns(example_directory, losses):
    run_examples(ROOT / "docs/training.md")
    assert len(losses) == 3 and all(after < before - 1e-4 for before, after in losses), losses


README_CHECKS = [
    "import math; assert learn.final_record[1] < 0.99 * math.log(len(dls.vocab))",
    "assert learn.final_record[1] < 0.5",  # SmolLM2 starts above 2 on these answers
]


@pytest.mark.parametrize("index", range(len(extract_examples(ROOT / "README.md"))))
def test_a_readme_example_runs_as_a_script_on_the_demos_data(index, tmp_path):
    write_sample_data(tmp_path)
    (tmp_path / "example.py").write_text(extract_examples(ROOT / "README.md")[index] + README_CHECKS[index])
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_formats_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus([[2, 1], [1]], "my_corpus", ["xxeos", "a", "b"])
    assert run_examples(ROOT / "docs/format.md")["first_document"].tolist() == [2, 1]


TESTED_ELSEWHERE = ("README", "training", "format", "recipes")
OTHERS = [page for page in PAGES if extract_examples(page) and page.stem not in TESTED_ELSEWHERE]


@pytest.mark.parametrize("page", OTHERS, ids=lambda page: page.name)
def test_the_examples_run(page, example_directory):
    assert "build_corpus" in run_examples(page), "a page's first example has the import, so that it can be pasted"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def list_anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / path if path else page
        assert file.exists() and (not anchor or anchor in list_anchors(file)), f"{path}#{anchor}"
