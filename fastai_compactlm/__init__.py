__version__ = "0.3.0"

from fastai_compactlm import import_hook  # noqa: F401
