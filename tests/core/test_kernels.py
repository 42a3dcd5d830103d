"""A kernel's disk cache is never stale."""

import os
import subprocess
import sys


def test_the_cache_is_invalidated_by_a_change_in_another_module(tmp_path):
    header = "from fastai_compactlm.core.compiled import kernel\n"
    (tmp_path / "outer.py").write_text(f"{header}from inner import *\n@kernel\ndef f(n): return g(n) + STEP")
    command = [sys.executable, "-c", "from outer import f; print(f(10), len(f.stats.cache_hits))"]
    environment, results = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}, []
    for factor, step in [(2, 1), (3, 1), (3, 2), (3, 2)]:
        (tmp_path / "steps.py").write_text(f"STEP = {step}")
        (tmp_path / "inner.py").write_text(f"{header}from steps import STEP\n@kernel\ndef g(n): return n * {factor}")
        results.append(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split())
    assert results == [["21", "0"], ["31", "0"], ["32", "0"], ["32", "1"]]
