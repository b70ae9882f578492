"""Error analysis: the classes, probabilities and rows in which a variant differs from the original."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import datasets
import numpy as np

from recipes.errors import InputError
from recipes.tasks import ClassTask, Embedding, Metric, Task

WORST_CLASSES = 5
_SHOWN_CHARACTERS = 200


def check_requests(threshold: float | None, show_changed: int) -> None:
    if threshold is not None and (not isinstance(threshold, Real) or not 0 < threshold < 1):
        raise InputError(f"threshold={threshold!r} is outside (0, 1). It is a probability, such as 0.9.")
    if not isinstance(show_changed, Integral) or show_changed < 0:
        raise InputError(f"show_changed={show_changed!r} is not a count; pass how many examples to show, such as 10.")


def as_requested(task: Task, metric: Metric | None, threshold: float | None) -> Task:
    """The task with the user's main metric and probability threshold."""
    if threshold is None:
        return task.guarding(metric)
    if not isinstance(task, ClassTask):
        raise InputError(f"threshold is for a classifier's probabilities, and this is {task.kind}. Leave it out.")
    return replace(task, threshold=threshold).guarding(metric)


def analyse_errors(
    task: Task,
    rows: datasets.Dataset,
    original: np.ndarray,
    outputs: np.ndarray | None,
    show_changed: int,
    max_drop: float,
) -> dict[str, Any]:
    """The fields of a ``Report`` from ``worst_classes`` to ``changed``. ``outputs`` is None if there is no variant."""
    reference = task.reference(task.labels(rows), original)
    found: dict[str, Any] = {}
    if isinstance(task, ClassTask) and task.threshold is not None:
        found["threshold"] = {
            "value": float(task.threshold),
            "before": task.at_threshold(original, reference),
            "after": task.at_threshold(original if outputs is None else outputs, reference),
        }
    if outputs is None:
        return found
    before, after = task.by_class(original, reference), task.by_class(outputs, reference)
    losses = {name: f1 - after[name][0] for name, (f1, count) in before.items() if count and after[name][0] < f1}
    found["worst_classes"] = tuple(
        {"class": name, "count": before[name][1], "f1_before": before[name][0], "f1_after": after[name][0]}
        for name in sorted(losses, key=lambda name: -losses[name])[:WORST_CLASSES]
    )
    if isinstance(task, ClassTask):
        shifts = np.nan_to_num(np.abs(task.probabilities(outputs) - task.probabilities(original)).max(axis=1), nan=1)
        found["probability_shift"] = {"mean": float(shifts.mean()), "largest": float(shifts.max())}
    if isinstance(task, Embedding):
        searches = {"original": (original, original), "old_index": (outputs, original), "new_index": (outputs, outputs)}
        scores = {name: task.searched(*pair, reference) for name, pair in searches.items()}
        found["retrieval"] = {"top10_overlap": task.agreement(outputs, original), **scores}
        found["reindex"] = scores["old_index"] < min(scores["original"] - max_drop - 1e-9, scores["new_index"])
    if show_changed:
        changes = task.changes(rows, outputs, original)[: 10 if show_changed is True else show_changed]
        found["changed"] = tuple(
            {"text": _text(rows[row]), "before": _short(was), "after": _short(now)} for row, was, now in changes
        )
    return found


def _text(row: dict[str, Any]) -> str:
    text = row["text"] if isinstance(row["text"], str) else " ".join(row["text"])
    return _short(f"{text} / {row['text_pair']}" if isinstance(row.get("text_pair"), str) else text)


def _short(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
