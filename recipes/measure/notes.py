"""What qualifies a report's figures. What can be known before the long work is also said then."""

from __future__ import annotations

import math
from collections.abc import Sequence

import datasets
import numpy as np

from recipes import progress
from recipes.data import data_notes, sample_rows
from recipes.data.splits import distinct_rows
from recipes.errors import InputError
from recipes.measure.predictor import Predictor
from recipes.measure.quality import UNSEEN_ROWS
from recipes.measure.report import Row
from recipes.tasks import ClassTask, Task

NAME_LABELS = "If a column holds labels, name it with label=."
NOT_FASTER = "is not faster than"
NOT_FINITE = "outputs that are not finite (NaN or infinity)"
_ROWS_A_CLASS = 8  # that show the order of a model's classes


def say_early(original: Predictor, rows: datasets.Dataset, max_drop: float | None, name: str) -> None:
    """Give notice of doubts that the user may want to settle first, and try their own metric."""
    task = original.task
    for note in (*data_notes(rows), *too_few(task, rows, max_drop)):
        progress.notice(note)
    doubts = progress.enabled() and "label" in rows.features
    if not doubts and task.own_metric is None:
        return
    glance = sample_rows(rows, task.tuning_rows // 10)
    require_finite(task, outputs := original.predict(glance, what="Checking"), name)
    if task.own_metric is not None:
        try:
            task.score(outputs, task.reference(task.labels(glance), outputs))
        except InputError:  # it may only need a class that so few rows lack
            everything = original.predict(rows, what="Checking")
            task.score(everything, task.reference(task.labels(rows), everything))
    if doubts and task.doubt(glance, outputs, name):  # so few rows can mislead, and name no order of many classes
        classes = len(task.classes) if isinstance(task, ClassTask) else 0
        more = sample_rows(rows, max(4 * len(glance), _ROWS_A_CLASS * classes))
        if doubt := task.doubt(more, original.predict(more, what="Checking"), name):
            progress.notice(doubt)


def require_finite(task: Task, outputs: np.ndarray, name: str) -> None:
    """Refuse a model that others are to be compared with, or that is measured alone, if it is broken."""
    if task._broken(outputs):
        raise InputError(
            f"{name} gives {NOT_FINITE}, so it can't be scored. Its training may have diverged, or its weights "
            "overflowed in float16. Pass an earlier checkpoint, or one saved in float32."
        )


def too_few(task: Task, rows: datasets.Dataset, max_drop: float | None) -> list[str]:
    """The rule of three: no change in n rows only shows a rate under 3 / n."""
    count = distinct_rows(rows, task.by_query)
    unit = "queries" if task.by_query else "rows" if count == len(rows) else "different rows"
    if not max_drop or count >= (needed := math.ceil(UNSEEN_ROWS / max_drop - 1e-9)):
        return []
    return [
        f"{count:,} {unit} are too few to rule out a drop of {max_drop:g}, even if "
        f"no prediction changes. Use at least {needed:,}."
    ]


def notes_on(
    table: Sequence[Row],
    original: Predictor,
    rows: datasets.Dataset,
    outputs: np.ndarray,
    max_drop: float | None,
    shown: bool = False,
) -> list[str]:
    """``outputs`` are the original's, and ``max_drop`` is None unless there is a verdict."""
    task, first = original.task, table[0]
    notes = [*data_notes(rows), *task.notes]
    if "label" not in rows.features:
        notes.append(
            f"The rows have no labels, so scores are against the predictions of {first.variant}. {NAME_LABELS}"
        )
    elif doubt := task.doubt(rows, outputs, first.variant):
        notes.append(doubt)
    notes += task.length_notes(rows, original.tokenizer, original.max_length)
    notes += [] if shown else too_few(task, rows, max_drop)
    return notes
