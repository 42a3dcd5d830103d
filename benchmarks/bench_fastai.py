"""The factory methods, the DataBlock API and the resulting loaders, compared with stock fastai."""

import contextlib
import gc
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import ColReader
from fastai.text.data import TextBlock, TextDataLoaders
from fastai.text.learner import language_model_learner, text_classifier_learner
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_clas_config, awd_lstm_lm_config

from benchmarks.common import Result, measure_seconds, read_frame, run_in_new_process
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.integrations.fastai.block import CompactTextBlock
from fastai_compactlm.integrations.fastai.factories import CompactTextDataLoaders
from fastai_compactlm.store.shard import Block
from fastai_compactlm.store.write import write_blocks

FACTORIES = {"ours": CompactTextDataLoaders, "stock": TextDataLoaders}
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 1}


def compare_with_stock(description: str, unit: str, measurements: list[float], target: float = 1) -> Result:
    return Result(description, unit, measurements[0], "stock fastai", measurements[1], target, lower_is_better=True)


def measure_retained_memory(name: str, data: Path) -> float:
    """Return the growth of this process's private memory in MB, once its libraries are loaded."""
    frame = read_frame(data, "imdb")
    FACTORIES[name].from_df(frame[:200], is_lm=True).one_batch()
    gc.collect()
    before = psutil.Process().memory_full_info().uss
    dls = FACTORIES[name].from_df(frame, is_lm=True)
    dls.one_batch()
    gc.collect()
    return (psutil.Process().memory_full_info().uss - before) / 1e6


def benchmark_memory(data: Path) -> Iterator[Result]:
    retained = [run_in_new_process(measure_retained_memory, name, data) for name in FACTORIES]
    yield compare_with_stock("memory kept after from_df on IMDB", "MB", retained, 10)


def benchmark_from_folder(frame: pd.DataFrame, scratch: Path) -> Iterator[Result]:
    for number, row in enumerate(frame.itertuples()):
        file = scratch / "imdb" / ("train" if number % 5 else "valid") / str(row.label) / f"{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(row.text, encoding="utf-8")
    for description, target in (
        ("from_folder, IMDB as 25,000 files", 10),
        ("from_folder again, reusing its tokens", 1),
    ):
        yield compare_with_stock(
            description,
            "s",
            [measure_seconds(lambda f=factory: f.from_folder(scratch / "imdb")) for factory in FACTORIES.values()],
            target,
        )


def measure_classifier_operations(dls: object, frame: pd.DataFrame, scratch: Path) -> dict[tuple[str, str], float]:
    """Return the cost of each common operation on a classifier's loaders."""
    learn = text_classifier_learner(dls, AWD_LSTM, config=awd_lstm_clas_config | TINY, pretrained=False)
    with contextlib.redirect_stdout(io.StringIO()):
        return {
            ("50 classifier batches", "s"): measure_seconds(lambda: list(islice(dls.train, 50)), 2),
            ("classifier show_batch", "s"): measure_seconds(dls.show_batch, 3),
            ("classifier predict", "s"): measure_seconds(lambda: learn.predict(frame.text[0]), 3),
            ("an epoch of test_dl, 1,000 new reviews", "s"): measure_seconds(lambda: list(dls.test_dl(frame[-1_000:]))),
            ("classifier export", "s"): measure_seconds(lambda: learn.export(scratch / "export.pkl"), 2),
            ("classifier export's size", "MB"): (scratch / "export.pkl").stat().st_size / 1e6,
        }


def benchmark_data_block(frame: pd.DataFrame, scratch: Path) -> Iterator[Result]:
    """On a fifth of IMDB, to keep stock's share of the time down."""
    measurements = []
    for block_class in (CompactTextBlock, TextBlock):
        block = DataBlock(
            (block_class.from_df("text"), CategoryBlock), get_x=ColReader("text"), get_y=ColReader("label")
        )
        loaders = []
        time = measure_seconds(lambda block=block, loaders=loaders: loaders.append(block.dataloaders(frame[::5])))
        measurements.append(
            {("DataBlock classifier, 5,000 reviews", "s"): time}
            | measure_classifier_operations(loaders[0], frame, scratch)
        )
    for description, unit in measurements[0]:
        yield compare_with_stock(description, unit, [each[description, unit] for each in measurements])


def touch_source(directory: Path) -> Path:
    """Touch the CSV file, so that no corpus is reused, and return `directory`."""
    (directory / "labels.csv").touch()
    return directory


def benchmark_small_inputs(frame: pd.DataFrame, scratch: Path) -> Iterator[Result]:
    rows = frame[::250]
    rows.to_csv(scratch / "labels.csv", index=False)
    jobs = {
        "from_df, 100 rows, language model": lambda factory: factory.from_df(rows, is_lm=True).one_batch(),
        "from_df, 100 rows, classifier": lambda factory: factory.from_df(rows).one_batch(),
        "from_csv, 100 rows": lambda factory: factory.from_csv(touch_source(scratch)).one_batch(),
    }
    for description, job in jobs.items():
        yield compare_with_stock(
            description, "s", [measure_seconds(lambda job=job, f=factory: job(f), 3) for factory in FACTORIES.values()]
        )
    config = awd_lstm_lm_config | TINY
    learners = [
        language_model_learner(factory.from_df(rows, is_lm=True), AWD_LSTM, config, pretrained=False)
        for factory in FACTORIES.values()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        times = [measure_seconds(learn.dls.show_batch, 3) for learn in learners]
    yield compare_with_stock("language model show_batch", "s", times)


def benchmark_many_documents(frame: pd.DataFrame, scratch: Path) -> Iterator[Result]:
    words = build_corpus(frame[:1_000], progress=False)
    ids = next(words.blocks()).ids[:80_000]
    corpus = write_blocks([Block(ids, np.full(10_000, 8))] * 1_000, scratch / "many", words.vocab)
    time = measure_seconds(lambda: CompactTextDataLoaders.from_corpus(corpus).one_batch())
    yield Result("from_corpus and a first batch, 10 M documents", "s", time, "limit", 2, lower_is_better=True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    frame = read_frame(data, "imdb")
    yield from benchmark_small_inputs(frame, scratch)
    yield from benchmark_memory(data)
    yield from benchmark_from_folder(frame, scratch)
    yield from benchmark_data_block(frame, scratch)
    yield from benchmark_many_documents(frame, scratch)
