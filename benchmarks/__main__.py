"""`python -m benchmarks DATA [NAME ...]` runs each `bench_NAME.py` in a process of its own, and prints its table."""

import compileall
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path


def run(name: str, data: Path) -> None:
    print(f"\n### {name}\n\n| What | Ours | Peer | Peer's figure | Gain | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for result in importlib.import_module(f"benchmarks.bench_{name}").run(data, Path(scratch)):
            print(result.row(), flush=True)


if __name__ == "__main__":
    directory, *names = sys.argv[1:]
    compileall.compile_dir(Path(__file__).parents[1] / "fastai_compactlm", quiet=1)  # as pip does when it installs
    if len(names) == 1:
        run(names[0], Path(directory))
    else:
        names = names or sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
        sys.exit(max(abs(subprocess.call([sys.executable, "-m", "benchmarks", directory, name])) for name in names))
