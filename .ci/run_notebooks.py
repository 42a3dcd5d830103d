"""Execute the notebooks given as arguments, or all of them, each in a process of its own.

`nbdev-test` would do this, but no release of it runs with the current fastcore and execnb.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from execnb.shell import CaptureShell

# These are imported once, before the forks.
PRELOADED_MODULES = ["fastai.text.all", "numba", "spacy", "peft", "datasets", "transformers.trainer"]


def run_notebook(file: Path) -> str | None:
    """Return the traceback of the first cell that fails, or None."""
    os.chdir(file.parent)
    with CaptureShell().install() as shell:
        try:
            shell.execute(file, exc_stop=True, cell_timeout=600)
        except Exception as error:
            return shell.prettytb(fname=file) or f"{file}: {error!r}"
    return None


if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    files = [Path(name).resolve() for name in sys.argv[1:]] or sorted(root.glob("nbs/**/[!.]*.ipynb"), reverse=True)
    files = [file for file in files if ".ipynb_checkpoints" not in file.parts]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # numba's locator for notebook cells needs a part of IPython that execnb's stand-in lacks.
    os.environ["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator,InTreeCacheLocator,UserWideCacheLocator"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        failures = list(filter(None, pool.map(run_notebook, files)))
    print(*failures, f"notebooks: {len(files) - len(failures)} passed, {len(failures)} failed", sep="\n")
    sys.exit(bool(failures))
