"""The same small AWD-LSTM, from the same seeds, trained on stock fastai's loaders and on ours."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from fastai.text.all import AWD_LSTM, TextDataLoaders, awd_lstm_lm_config, language_model_learner, set_seed

from benchmarks.common import Result, read_frame
from fastai_compactlm.all import CompactTextDataLoaders


def measure_validation_loss(factory: type, frame: pd.DataFrame, seed: int) -> float:
    set_seed(seed)
    dls = factory.from_df(frame, text_col="text", is_lm=True, valid_pct=0.1, seed=0, bs=32, seq_len=36, num_workers=0)
    set_seed(seed)
    config = awd_lstm_lm_config | {"emb_sz": 64, "n_hid": 128, "n_layers": 2}
    learn = language_model_learner(dls, AWD_LSTM, config=config, drop_mult=0.3, pretrained=False)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 1e-2)
    return learn.recorder.values[-1][1]


def run(data: Path, scratch: Path) -> Iterator[Result]:
    frame = read_frame(data, "rotten_tomatoes")
    ours, stock = (
        [measure_validation_loss(factory, frame, seed) for seed in range(3)]
        for factory in (CompactTextDataLoaders, TextDataLoaders)
    )
    what = f"gap between mean validation losses (ours {np.mean(ours):.3f}, stock {np.mean(stock):.3f})"
    gap = abs(np.mean(ours) - np.mean(stock))
    yield Result(what, "nats", gap, "stock's spread over 3 seeds", np.ptp(stock), 1, True)
