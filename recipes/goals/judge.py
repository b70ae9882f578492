"""Guess, from tuning rows, how much a student will lose on rows to come.

The original has usually memorised the tuning rows, so against their labels every change looks like a loss. On new rows
many changes are gains, since they fall where the original is unsure. If both models draw their answer from one noisy
score, a student that changes a share ``d`` of the answers of an original that gets ``e`` wrong has
``sqrt(d**2 + e**2)`` wrong: independent errors add as squares. Labels can lower that guess, but only so far.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np

from recipes.errors import InputError
from recipes.measure import Predictor, Row
from recipes.measure.quality import bootstrap, verdict
from recipes.measure.timing import time_predictors

MEMORISED_ERROR = 0.04  # assumed where the tuning rows show none; low, since fewer answers change on those, too
MOST_ERROR = 0.2
LABELS_LEEWAY = 4
UNLABELLED_MARGIN = 0.75
_TIMED_ROWS, _FED_TOKENS, _MOST_STRAIN = 64, 1024, 1000.0


@dataclass(frozen=True)
class Judge:
    original: Predictor
    rows: datasets.Dataset
    reference: np.ndarray  # the original's outputs
    max_drop: float
    batch_size: int
    labelled: bool  # whether the promise is against labels, and not against the original's predictions

    def strain(self, outputs: np.ndarray, hardness: float = 1) -> tuple[float, float]:
        """The expected loss over that allowed, and the error against labels.

        ``hardness`` is the least such error of any earlier student. It shows a task on which the original is rightly
        sure of everything, and where every change is a loss.
        """
        task = self.original.task
        distance = max(0.0, task.distance(outputs, self.reference))
        answers = task.discrete and task.own_metric is None
        if answers:
            distance += math.sqrt(distance / len(self.rows)) / 2
        expected, error = distance / (task.margin if self.labelled else UNLABELLED_MARGIN), 1.0
        if self.labelled and "label" in self.rows.features and np.isfinite(distance):
            with suppress(InputError):  # only the held-out rows' labels have to fit the model and the metric
                labels = task.reference(task.labels(self.rows), self.reference)
                before, after = (task.score(each, labels)[task.metrics[0]] for each in (self.reference, outputs))
                error = 1 - after
                if answers:
                    wrong = min(MOST_ERROR, max(1 - before, min(MEMORISED_ERROR, 2 * error, 2 * hardness)))
                    expected = math.hypot(distance, wrong) - wrong
                low, high = np.percentile(bootstrap(task, outputs, self.reference, labels), [2.5, 97.5])
                shown = before - after + float(high - low) / 3  # with nine chances in ten, the loss is no more
                expected = min(expected, max(shown, expected / LABELS_LEEWAY))
        strain = expected / self.max_drop
        return (strain if strain < _MOST_STRAIN else _MOST_STRAIN), float(np.nan_to_num(error, nan=1))

    def outputs(self, path: Path) -> np.ndarray:
        return self.original.using(path).predict(self.rows, self.batch_size, "Judging")

    def speed(self, path: Path, beside: Path) -> float:
        """How many times faster the first file is, from text to outputs."""
        files = {"new": self.original.using(path), "old": self.original.using(beside)}
        rows = self.original.task.sample(self.rows, max(_TIMED_ROWS, 4 * self.batch_size))
        times, _ = time_predictors(files, rows, self.batch_size, seconds=1)
        return float(np.median(times["old"] / times["new"]))

    def feeds(self) -> list[dict[str, np.ndarray]]:
        """Typical calls of the graph. Large batches are cut down, since two dozen graphs will hold their buffers."""
        original, count = self.original, 48
        if self.batch_size == 1:
            return list(original.unpadded(self.rows, count))
        texts = original.task.texts(self.rows)
        feeds = [original.encode(texts[batch]) for batch in original.batches(texts, self.batch_size)[:count]]
        return [{name: ids[: max(1, _FED_TOKENS // ids.shape[1])] for name, ids in feed.items()} for feed in feeds]


def plain_loss(row: Row, max_drop: float) -> float | None:
    """What a scored model lost, if its verdict is ``missed``."""
    assert row.change is not None and row.interval is not None
    return -row.change if verdict(row.change, row.interval, max_drop) == "missed" else None
