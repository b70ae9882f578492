"""An upper confidence bound, from tuning rows, on how much of the main metric a candidate will lose on new rows.

The original has usually memorised the tuning rows, so against their labels every change looks like a loss. On new rows
many changes are gains, since they fall where the original is unsure. So what is bounded is the distance ``d`` from the
original's answers, which needs no labels. If both models draw their answer from one noisy score, a candidate that
changes a share ``d`` of the answers of an original that gets ``e`` wrong has ``sqrt(d**2 + e**2)`` wrong: independent
errors add as squares. ``e`` is measured on the held-out rows, where no candidate is looked at.

Where the tuning rows have labels, the drop against those is bounded too, and each bound gets half of the error rate.

A trimmed vocabulary has every token of the tuning rows, so its loss shows only on the held-out rows, and is added.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import datasets
import numpy as np
from scipy import stats

from recipes.errors import InputError
from recipes.goals.job import Job
from recipes.measure.quality import paired_interval
from recipes.tasks import Classification, ClassTask, Task

ERROR_RATE = 0.1  # the chance that the true value is above its bound


class DropBound:
    def __init__(self, task: Task, original: np.ndarray, labels: Any, error: float | None, max_drop: float) -> None:
        """``original`` is its outputs for the rows. ``error`` is ``e``, and None if no labels will judge the result."""
        self.task, self.original, self.error = task, original, error
        self.labels = None if labels is None or error is None else task.reference(labels, original)
        self.tail = ERROR_RATE if self.labels is None else ERROR_RATE / 2
        self.trimming = 0.0  # the drop that a trimmed vocabulary has already used
        # With fewer rows than this asks for, hardly a candidate that changes anything could pass.
        self.enough_rows = self.drop(2 * self._allowance(original)) <= max_drop

    @classmethod
    def of(cls, job: Job, rows: datasets.Dataset, original: np.ndarray, matched: bool) -> DropBound:
        """Unless the rows were ``matched`` to the held-out ones, ``e`` must be as low as it is on these, like ``d``."""
        task, labels = job.original.task, None
        with suppress(InputError):  # only the held-out rows' labels have to fit the model and the metric
            task.score(original, task.reference(found := task.labels(rows), original))
            labels = found
        error = None
        if job.labelled:
            error = _least_error(task, job.reference, task.labels(job.held_out))
            error = error if matched else min(error, _least_error(task, original, labels))
        bound = cls(task, original, labels, error, job.allowed)
        if job.untrimmed is not None:  # however much it lost, the search keeps half of the drop allowed
            drop = cls(task, job.untrimmed, None, error, job.allowed).estimate(job.reference)
            bound.trimming = min(drop, job.allowed / 2)
        return bound

    def distance(self, outputs: np.ndarray) -> float:
        """For classes, only changed answers count: a calibrated stage is rightly less sure than the original."""
        measure = Task.distance if isinstance(self.task, ClassTask) else type(self.task).distance
        return max(0.0, float(np.nan_to_num(measure(self.task, outputs, self.original), nan=1)))

    def drop(self, distance: float) -> float:
        if self.error is None:
            return distance
        return math.hypot(distance, self.error) - self.error if self.error else distance / min(1, self.task.margin)

    def estimate(self, outputs: np.ndarray) -> float:
        return self.drop(self.distance(outputs))

    def __call__(self, outputs: np.ndarray) -> float:
        """The bound. Without ``enough_rows`` there is none, and this is the distance, with no credit for gains."""
        return 1.0 if self.task._broken(outputs) else self.trimming + self._own(outputs)

    def _own(self, outputs: np.ndarray) -> float:
        if not self.enough_rows:
            return max(self.task.distance(outputs, self.original), self.estimate(outputs))
        bound = self.drop(self.distance(outputs) + self._allowance(outputs))
        if self.labels is None:
            return bound
        return min(bound, -paired_interval(self.task, outputs, self.original, self.labels, tail=self.tail)[0])

    def _allowance(self, outputs: np.ndarray) -> float:
        """How far the true distance may be above the one on these rows."""
        task = self.task.unlabelled()
        answers = task.reference(None, self.original)
        low, _ = paired_interval(task, outputs, self.original, answers, tail=self.tail)
        return max(0.0, -low - Task.distance(task, outputs, self.original))


def _least_error(task: Task, original: np.ndarray, labels: Any) -> float:
    """A lower confidence bound on the original's error rate; 0 for a task whose answers are not right or wrong.

    Among many classes a changed answer is the original's second choice, so only the errors that this would mend count.
    """
    if labels is None or not task.discrete or task.own_metric is not None:
        return 0.0
    score, count = task.score(original, task.reference(labels, original))[task.metrics[0]], task.count(original)
    wrong = count * min(1, 1 - score)
    if isinstance(task, Classification) and (missed := task.decode(original) != labels).any():
        others = np.where(original == original.max(axis=1, keepdims=True), -np.inf, original)
        wrong *= np.mean(task.decode(others)[missed] == labels[missed])
    return float(stats.beta.ppf(ERROR_RATE, wrong, count - wrong + 1)) if wrong > 0 else 0.0
