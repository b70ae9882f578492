"""Latency benchmarks that interleave the models, so that they are fair on a machine whose speed drifts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import datasets
import numpy as np

from recipes import progress
from recipes.measure.predictor import Predictor

Item = TypeVar("Item")


def interleave(
    contestants: Mapping[str, Callable[[Item], object]],
    items: Sequence[Item],
    *,
    turn: int = 4,
    seconds: float = math.inf,
) -> dict[str, np.ndarray]:
    """The seconds that each contestant took on each item.

    They take turns of ``turn`` items, in a new order each round, so that a slow spell hits all alike. A turn of
    several items starts with an untimed call that brings the contestant's weights back into the CPU's cache. No
    round starts that would end after ``seconds``, except the first; all contestants get the same items.
    """
    names, rng, start = list(contestants), np.random.default_rng(0), time.perf_counter()
    taken: dict[str, list[float]] = {name: [] for name in names}
    with progress.bar("Timing", len(items), "call") as bar:
        for done, first in enumerate(range(0, len(items), turn), 1):
            block = items[first : first + turn]
            for position in rng.permutation(len(names)):
                call = contestants[names[position]]
                if turn > 1 or first == 0:
                    call(block[0])
                for item in block:
                    before = time.perf_counter()
                    call(item)
                    taken[names[position]].append(time.perf_counter() - before)
            bar.update(len(block))
            if (time.perf_counter() - start) * (done + 1) / done > seconds:
                break
    return {name: np.array(times) for name, times in taken.items()}


def time_predictors(
    predictors: Mapping[str, Predictor],
    rows: datasets.Dataset,
    batch_size: int = 1,
    *,
    by_length: bool = False,
    seconds: float = math.inf,
) -> tuple[dict[str, np.ndarray], int]:
    """Seconds from text to outputs for each batch, and how many rows those batches held.

    Batches come in a seeded random order, so that running out of ``seconds`` leaves a fair sample of them.
    """
    batches = next(iter(predictors.values())).batches(rows, batch_size, by_length=by_length)
    batches = [batches[i] for i in np.random.default_rng(0).permutation(len(batches))]
    times = interleave(predictors, [rows[batch] for batch in batches], turn=max(1, 4 // batch_size), seconds=seconds)
    timed = len(next(iter(times.values())))
    return times, sum(map(len, batches[:timed]))
