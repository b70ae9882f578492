"""How much a variant lost, and how sure that is."""

from __future__ import annotations

from typing import Any

import numpy as np

from recipes.errors import InputError
from recipes.progress import waiting
from recipes.tasks import Task

RESAMPLES = 1000


@waiting("Resampling")
def paired_interval(task: Task, outputs: np.ndarray, original: np.ndarray, labels: Any) -> tuple[float, float]:
    """A 95% interval for the change in the main metric, by the percentile bootstrap (Efron, 1979).

    Both models are scored on the same resampled rows. Rows that both get right or both get wrong then cancel, which
    makes the interval far narrower than that of either score.
    """
    predictions = task.compared(outputs, labels)[1]
    if np.array_equal(predictions, task.compared(original, labels)[1]):
        return 0.0, 0.0
    after, before = task.scorer(outputs, labels), task.scorer(original, labels)
    rng, changes = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        rows = rng.integers(len(predictions), size=len(predictions))
        changes.append(after(rows) - before(rows))
    low, high = np.percentile([change for change in changes if not np.isnan(change)] or [-1, 1], [2.5, 97.5])
    return float(low), float(high)


def verdict(change: float, interval: tuple[float, float], max_drop: float) -> str:
    """``met`` if the drop is within ``max_drop``, ``missed`` if its whole interval is beyond, else ``unclear``."""
    floor = -max_drop - 1e-9  # 2 rows of 200 is a drop of exactly 0.01, whatever the floats say
    if change >= floor:
        return "met"
    return "missed" if interval[1] < floor else "unclear"


def check_max_drop(max_drop: float) -> None:
    if isinstance(max_drop, bool) or not isinstance(max_drop, int | float) or not 0 <= max_drop < 1:
        raise InputError(f"max_drop={max_drop!r} is outside [0, 1). It is on the metric's scale: one point is 0.01.")
