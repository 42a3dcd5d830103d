"""Open exports as a user would: with fastai alone, in a new process."""

import json
import pickletools
import subprocess
import sys
import zipfile

import pytest
from programs import samples

LOAD_AND_PREDICT = """
import json, sys
from pathlib import Path
from fastai.text.all import load_learner, set_seed

assert "fastai_compactlm" not in sys.modules
results = {}
for file in sorted(Path().glob("*.pkl"), key=lambda file: "plain" not in file.stem):
    learn = load_learner(file)
    set_seed(0)
    with learn.no_bar():
        is_classifier = "classifier" in file.stem
        results[file.stem] = learn.predict(sys.argv[1])[2].tolist() if is_classifier else learn.predict(sys.argv[1], 4)
    learn.export(file.with_suffix(".again"))
assert "fastai_compactlm.all" not in sys.modules
Path("loaded.json").write_text(json.dumps(results))
"""


def read_pickle(file):
    """Return the globals that an export names, and its strings."""
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        codes = [(code.name, value) for code, value, _ in pickletools.genops(archive.read(name))]
    return [{value for name, value in codes if name == opcode} for opcode in ("GLOBAL", "BINUNICODE")]


def assert_holds_no_code(file):
    names, strings = read_pickle(file)
    assert {name for name in names if "compactlm" in name} == {"fastai_compactlm.exports find"}, file
    assert not [name for name in names if name.startswith("cloudpickle.cloudpickle _make")], file
    assert not [text for text in strings if text == "CodeType" or "fastai_compactlm" in text], file


def assert_exports_predict(directory):
    """Each export gives the prediction that was recorded with it, and can be exported again."""
    result = subprocess.run(
        [sys.executable, "-c", LOAD_AND_PREDICT, samples.PROMPT], cwd=directory, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    expected, actual = (json.loads((directory / f"{name}.json").read_bytes()) for name in ("predictions", "loaded"))
    assert len(actual) == 27
    assert actual == {name: pytest.approx(value) if "classifier" in name else value for name, value in expected.items()}
    for file in directory.glob("*.again"):
        if "plain" not in file.name:
            assert_holds_no_code(file)
