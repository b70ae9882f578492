"""How much a variant lost, and how sure that is: a non-inferiority test with ``max_drop`` as its margin."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy import stats

from recipes.errors import InputError
from recipes.measure.sensitivity import cost_of_a_row
from recipes.progress import waiting
from recipes.tasks import Task

RESAMPLES = 1000
UNSEEN_ROWS = 3  # the rule of three: if no row of n goes wrong, the rate may still be 3 / n
_ROUNDING = 1e-9  # 2 rows of 200 is a drop of exactly 0.01, whatever the floats say


@waiting("Resampling")
def bootstrap(task: Task, outputs: np.ndarray, original: np.ndarray, labels: Any) -> np.ndarray:
    """The change in the main metric on each resample of the rows (Efron, 1979).

    Both models are scored on the same resampled rows. Rows that both get right or both get wrong then cancel, which
    makes the change far steadier than either score.
    """
    predictions = task.compared(outputs, labels)[1]
    if np.array_equal(predictions, task.compared(original, labels)[1]):
        return np.zeros(RESAMPLES)
    after, before = task.scorer(outputs, labels), task.scorer(original, labels)
    rng, changes = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        rows = rng.integers(len(predictions), size=len(predictions))
        changes.append(after(rows) - before(rows))
    return np.array([change for change in changes if not np.isnan(change)] or [-1.0, 1.0])


def paired_interval(
    task: Task, outputs: np.ndarray, original: np.ndarray, labels: Any, copies: float = 1
) -> tuple[float, float]:
    """A 95% confidence interval for the change in the main metric.

    A bootstrap draws only rows that it was given, so it is too sure when few of them differ, and certain when none
    does. As in the Clopper-Pearson interval, the lower end therefore allows for one more row that is lost, and the
    upper end for one more that is gained. Like any row, that one is drawn a Poisson number of times, with mean 1.

    If each row occurs ``copies`` times, the interval is as wide as it would be without the copies.
    """
    changes = bootstrap(task, outputs, original, labels)
    changes += (changes - changes.mean()) * (math.sqrt(copies) - 1)
    cost = cost_of_a_row(task, original, labels) or 1 / max(1, len(task.compared(original, labels)[1]))
    unseen = copies * cost * stats.poisson.ppf((np.arange(len(changes)) + 0.5) / len(changes), 1)
    low, high = np.percentile(changes - unseen, 2.5), np.percentile(changes + unseen, 97.5)
    return float(max(low, min(-1, changes.min()))), float(min(high, max(1, changes.max())))


def within(change: float, max_drop: float) -> bool:
    return change >= -max_drop - _ROUNDING


def verdict(change: float, interval: tuple[float, float], max_drop: float, can_tell: bool = True) -> str:
    """``met`` if the drop is within ``max_drop`` on rows that ``can_tell``, ``missed`` if its whole interval is not."""
    if within(change, max_drop):
        return "met" if can_tell else "unclear"
    return "unclear" if within(interval[1], max_drop) else "missed"


def rows_to_settle(rows: int, change: float, interval: tuple[float, float], max_drop: float, cost: float) -> int | None:
    """About how many rows would put the whole interval on one side of ``max_drop``, if the change stayed as it is.

    The square of the interval's reach has two parts. That of the rows which differ falls with the number of rows,
    and that of the rule of three with the square of it.
    """
    margin = abs(change + max_drop)
    if margin <= _ROUNDING:
        return None
    reach = change - interval[0] if within(change, max_drop) else interval[1] - change
    unseen = UNSEEN_ROWS * cost
    seen = max(0.0, reach**2 - unseen**2)
    times = (seen + math.hypot(seen, 2 * margin * unseen)) / (2 * margin**2)
    needed = max(rows + 1, math.ceil(rows * times - 1e-6))
    step = 10 ** max(0, len(str(needed)) - 2)  # it is an estimate, so two digits are enough
    return -(-needed // step) * step


def check_max_drop(max_drop: float) -> None:
    if isinstance(max_drop, bool) or not isinstance(max_drop, Real):
        raise InputError(f"max_drop={max_drop!r} is a {type(max_drop).__name__}. Pass a number: one point is 0.01.")
    if not 0 <= max_drop < 1:
        raise InputError(f"max_drop={max_drop!r} is outside [0, 1). It is on the metric's scale: one point is 0.01.")
