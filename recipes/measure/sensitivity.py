"""What one held-out row is worth to the main metric, which limits how small a drop the rows can rule out."""

from __future__ import annotations

from typing import Any

import datasets
import numpy as np

from recipes.data.splits import distinct_rows
from recipes.errors import InputError
from recipes.tasks import ClassTask, Regression, Task, TokenClassification
from recipes.tasks.entities import OUTSIDE
from recipes.tasks.metrics import metric_value

_RAREST = 4  # classes whose rows are spoilt in turn


def cost_of_a_row(task: Task, original: np.ndarray, labels: Any) -> float:
    """What the main metric loses if one row that the original gets right goes wrong; 0 if it would lose nothing."""
    references, predictions = task.compared(original, labels)
    if isinstance(task, ClassTask) and task.metrics[0] != "accuracy":
        return _costliest_mistake(task, references, predictions)
    if isinstance(task, Regression) and task.own_metric is not None:  # on a scale of its own, such as a squared error
        guesses = np.random.default_rng(0).permutation(predictions)
        loss = _metric(task, references, predictions) - _metric(task, references, guesses)
        return float(loss / len(predictions)) if loss > 0 else 0.0
    count = len(predictions)
    if isinstance(task, TokenClassification):  # a row with no entity has none to lose
        count = sum(set(tags) != {OUTSIDE} for tags in references)
    return 1 / count if count else 0.0


def copies_of_a_row(task: Task, rows: datasets.Dataset) -> float:
    """How often a row occurs, on average. Its copies add no evidence. A ranking is scored once for each query."""
    return 1.0 if task.by_query else len(rows) / distinct_rows(rows)


def _costliest_mistake(task: ClassTask, references: np.ndarray, predictions: np.ndarray) -> float:
    """Spoil one right answer for each class, once by missing the class and once by giving it wrongly."""
    right, found = task.marks(references), task.marks(predictions)
    order = np.argsort(right.sum(axis=0), kind="stable")
    classes = [each for each in order if (right[:, each] & found[:, each]).any()]
    # The user's metric may be about any class. The others give most weight to the rows of the rarest.
    classes = classes if task.own_metric else classes[:_RAREST]
    before, costs = _metric(task, references, predictions), [0.0]
    correct = (right == found).all(axis=1)
    for each in classes:
        other = order[-2] if each == order[-1] and len(order) > 1 else order[-1]
        for rows, wrong in ((right[:, each] & found[:, each], other), (correct & ~right[:, each], each)):
            for row in np.flatnonzero(rows)[:1]:
                changed = predictions.copy()
                changed[row] = wrong if changed.ndim == 1 else changed[row] ^ (np.arange(len(order)) == each)
                costs.append(before - _metric(task, references, changed))
    cost = float(np.nanmax(costs))
    return cost if task.own_metric or not cost else max(cost, 1 / len(references))


def _metric(task: Task, references: np.ndarray, predictions: np.ndarray) -> float:
    if task.own_metric is None:
        return metric_value(task.metrics[0], predictions, references)
    try:
        return task._own_score(references, predictions)
    except InputError:  # it may need a class that is no longer predicted
        return np.nan
