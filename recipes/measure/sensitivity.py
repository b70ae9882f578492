"""What one held-out row is worth to the main metric, which limits how small a drop the rows can rule out."""

from __future__ import annotations

from itertools import permutations
from typing import Any

import numpy as np

from recipes.errors import InputError
from recipes.tasks import ClassTask, Regression, Task, TokenClassification
from recipes.tasks.entities import OUTSIDE
from recipes.tasks.metrics import metric_value

_RAREST = 4  # classes that are tried beside the commonest, since a macro average gives their rows the most weight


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


def _costliest_mistake(task: ClassTask, references: np.ndarray, predictions: np.ndarray) -> float:
    answers, counts = np.unique(references, axis=0, return_counts=True)
    order = np.argsort(counts, kind="stable")
    tried = list(answers[np.union1d(order[:_RAREST], order[-1:])])
    if len(tried) == 1:
        tried.append(~answers[0] if answers.dtype == bool else (answers[0] + 1) % len(task.classes))
    before, costs = _metric(task, references, predictions), [0.0]
    for right, wrong in permutations(tried, 2):
        rows = np.flatnonzero(((references == right) & (predictions == right)).reshape(len(references), -1).all(axis=1))
        if len(rows):
            changed = predictions.copy()
            changed[rows[0]] = wrong
            costs.append(before - _metric(task, references, changed))
    return float(np.nanmax(costs))


def _metric(task: Task, references: np.ndarray, predictions: np.ndarray) -> float:
    if task.own_metric is None:
        return metric_value(task.metrics[0], predictions, references)
    try:
        return task._own_score(references, predictions)
    except InputError:  # it may need a class that is no longer predicted
        return np.nan
