"""The verdict on a variant, and whether its drop is shown to be within ``max_drop``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.measure.quality import UNSEEN_ROWS, rows_to_settle, verdict, within
from recipes.measure.report import Row
from recipes.measure.sensitivity import cost_of_a_row
from recipes.tasks import Task

USUAL_DROP = 0.01  # no number of rows rules out every drop, so max_drop=0 asks for as many rows as this does


@dataclass(frozen=True)
class Decision:
    verdict: str | None = None
    shown: bool | None = None
    rows_needed: int | None = None
    notes: tuple[str, ...] = ()


def decide(
    task: Task, first: Row, last: Row, original: np.ndarray, labels: Any, max_drop: float, copies: float = 1
) -> Decision:
    """``original`` are the outputs behind the first row, and ``labels`` what they were scored against."""
    assert last.change is not None and last.interval is not None
    metric, cost = task.metrics[0], copies * cost_of_a_row(task, original, labels)
    score = first.metrics[metric]
    if not cost or (task.own_metric is None and score <= max_drop):
        note = (
            f"These rows could not have shown a drop of {max_drop:g} in {metric}, which is {score:.3g} for "
            f"{first.variant}. Pass rows that have what the metric counts and that the model gets right, or a smaller "
            "max_drop."
        )
        return Decision(verdict(last.change, last.interval, max_drop, can_tell=False), False, None, (note,))
    if within(last.interval[0], max_drop) and within(last.change, max_drop):
        return Decision("met", True)
    enough = within(-UNSEEN_ROWS * cost, max_drop or USUAL_DROP)
    found = verdict(last.change, last.interval, max_drop, can_tell=enough)
    if found == "missed":
        return Decision(found, False)
    needed = rows_to_settle(len(original), last.change, last.interval, max_drop, cost)
    weighty = not enough and cost * len(original) > 1.5 * copies
    note = f"One row can move {metric} by {100 * cost:.2g} points, since few rows have what it counts. Add such rows."
    return Decision(found, False, needed, (note,) if weighty else ())
