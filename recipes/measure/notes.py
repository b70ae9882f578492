"""The notes that qualify a report's figures, and the checks that warn of the same things before a long run."""

from __future__ import annotations

import math

import datasets
import numpy as np

from recipes import progress
from recipes.data import data_notes, sample_rows
from recipes.data.splits import distinct_rows
from recipes.errors import InputError
from recipes.measure.predictor import Predictor
from recipes.measure.quality import RULE_OF_THREE
from recipes.tasks import ClassTask, Task

NAME_LABELS = "If a column holds labels, name it with label=."
NOT_FASTER = "is not faster than"
NOT_FINITE = "outputs that are not finite (NaN or infinity)"
_ROWS_PER_CLASS = 8  # enough to tell whether a model's classes are in another order


def say_early(original: Predictor, rows: datasets.Dataset, max_drop: float | None, name: str) -> None:
    """Before the long work, warn of too few rows and of a model that scores near chance, and try the user's metric."""
    task = original.task
    for note in (*data_notes(rows), *too_few_rows(task, rows, max_drop)):
        progress.notice(note)
    check_score = progress.enabled() and "label" in rows.features
    if not check_score and task.own_metric is None:
        return
    few = sample_rows(rows, task.tuning_rows // 10)
    require_finite(task, outputs := original.predict(few, what="Checking"), name)
    if task.own_metric is not None:
        try:
            task.score(outputs, task.reference(task.labels(few), outputs))
        except InputError:  # it may only need a class that so few rows lack
            everything = original.predict(rows, what="Checking")
            task.score(everything, task.reference(task.labels(rows), everything))
    if check_score and task.doubt(few, outputs, name):  # so few rows can mislead, so confirm it on more
        classes = len(task.classes) if isinstance(task, ClassTask) else 0
        more = sample_rows(rows, max(4 * len(few), _ROWS_PER_CLASS * classes))
        if warning := task.doubt(more, original.predict(more, what="Checking"), name):
            progress.notice(warning)


def require_finite(task: Task, outputs: np.ndarray, name: str) -> None:
    """Refuse a model that others are to be compared with, or that is measured alone, if it is broken."""
    if task._broken(outputs):
        raise InputError(
            f"{name} gives {NOT_FINITE}, so it can't be scored. Its training may have diverged, or its weights "
            "overflowed in float16. Pass an earlier checkpoint, or one saved in float32."
        )


def too_few_rows(task: Task, rows: datasets.Dataset, max_drop: float | None) -> list[str]:
    """A note if the rows are too few by the rule of three: no change in n rows only shows a rate under 3 / n."""
    count = distinct_rows(rows, task.by_query)
    unit = "queries" if task.by_query else "rows" if count == len(rows) else "different rows"
    if not max_drop or count >= (needed := math.ceil(RULE_OF_THREE / max_drop - 1e-9)):
        return []
    return [
        f"{count:,} {unit} are too few to rule out a drop of {max_drop:g}, even if "
        f"no prediction changes. Use at least {needed:,}."
    ]


def notes_on_scores(original: Predictor, name: str, rows: datasets.Dataset, outputs: np.ndarray) -> list[str]:
    """How the data was read and matched to the original, whose ``name`` and ``outputs`` these are."""
    task = original.task
    notes = [*data_notes(rows), *task.notes]
    if "label" not in rows.features:
        notes.append(f"The rows have no labels, so scores are against the predictions of {name}. {NAME_LABELS}")
    elif warning := task.doubt(rows, outputs, name):
        notes.append(warning)
    return notes + task.length_notes(rows, original.tokenizer, original.max_length)
