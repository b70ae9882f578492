"""Fit a run into ``minutes``: time a few rows, then decide how many can be afforded."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import datasets
import numpy as np

from recipes.data import sample_rows
from recipes.errors import InputError
from recipes.measure import Predictor
from recipes.measure.predictor import BULK_BATCH

MOST_TUNING_ROWS = 512
FEWEST_ROWS = 32
# Costs that can't be timed before they are paid, in seconds. They are generous for 2 cores.
_EXPORT_PER_MILLION_WEIGHTS, _TRACE, _FIXED = 0.15, 20.0, 2.0


@dataclass(frozen=True)
class Budget:
    deadline: float  # on the time.monotonic clock
    row_seconds: float  # to score one row with both the original and a candidate
    final_seconds: float  # to score the held-out rows and time both models
    tuning_rows: int
    held_out_rows: int

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def left_to_search(self) -> float:
        """What remains once the final measure is set aside."""
        return self.left() - self.final_seconds


def plan_budget(
    deadline: float,
    minutes: float,
    original: Predictor,
    tuning: datasets.Dataset,
    held_out: datasets.Dataset,
    *,
    weights: int,
    traced: bool,
    batch_size: int = 1,
    held_out_share: float = 0.5,
) -> Budget:
    """Size both sets of rows to the time left. Held-out rows come first, since they decide the verdict."""
    probe = sample_rows(held_out, 16)
    original(probe[:1])  # the first call pays for one-off set-up
    before = time.perf_counter()  # on Windows, monotonic() may not tick in this time
    original.predict(probe)
    row_seconds = (time.perf_counter() - before) / len(probe) * _passes(original, held_out, probe, batch_size)
    # The shortest timing runs one batch twice, for latency and again for throughput.
    timing = (
        _FIXED
        + (2 * min(batch_size, len(held_out)) + 3 * min(max(BULK_BATCH, batch_size), len(held_out))) * row_seconds
    )
    overhead = _EXPORT_PER_MILLION_WEIGHTS * weights / 1e6 + _TRACE * traced + timing
    affordable = (deadline - time.monotonic() - overhead) / row_seconds
    if affordable < 4 * FEWEST_ROWS:
        least = minutes + (4 * FEWEST_ROWS - affordable) * row_seconds / 60
        raise InputError(
            f"minutes={minutes:g} is too short to export and measure this model on this machine. "
            f"Pass at least {math.ceil(least * 12) / 10:g}."
        )
    held_out_rows = min(len(held_out), int(affordable * held_out_share))
    tuning_rows = min(len(tuning), MOST_TUNING_ROWS, max(FEWEST_ROWS, int((affordable - held_out_rows) / 4)))
    return Budget(deadline, row_seconds, timing + held_out_rows * row_seconds, tuning_rows, held_out_rows)


def _passes(original: Predictor, rows: datasets.Dataset, probe: datasets.Dataset, batch_size: int) -> float:
    """What a row costs the original and a candidate, in rows of the probe. That may lack the few long ones."""
    if original.task.by_query:
        return 2
    lengths = original.lengths(sample_rows(rows, MOST_TUNING_ROWS)) + 1
    padded = np.mean([lengths[start : start + batch_size].max() for start in range(0, len(lengths), batch_size)])
    candidate = max(1, padded / lengths.mean() / 4)  # only attention sees padding
    return float((1 + candidate) * max(1, lengths.mean() / (original.lengths(probe) + 1).mean()))
