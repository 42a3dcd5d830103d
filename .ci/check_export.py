"""Fail unless the package is exactly what the notebooks export: nothing stale, edited by hand or left behind."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT, PACKAGE = Path(__file__).parents[1], "fastai_compactlm"


def modules(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in (root / PACKAGE).rglob("*.py")}


with tempfile.TemporaryDirectory() as folder:
    fresh = Path(folder)
    shutil.copytree(ROOT / "nbs", fresh / "nbs")
    (fresh / PACKAGE / "cli").mkdir(parents=True)
    for name in ("pyproject.toml", f"{PACKAGE}/__init__.py", f"{PACKAGE}/cli/__init__.py"):
        shutil.copy(ROOT / name, fresh / name)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=fresh, check=True)
    want, have = modules(fresh), modules(ROOT)

if stale := sorted(str(path) for path in want.keys() | have.keys() if want.get(path) != have.get(path)):
    sys.exit(f"Out of step with the notebooks: {', '.join(stale)}. Run `make export`, and delete what has no notebook.")
print("The export is in step.")
