"""One class for a text or a pair of texts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import datasets
import numpy as np
from scipy.special import softmax

from recipes.errors import InputError
from recipes.tasks.base import checked_metrics
from recipes.tasks.classes import ClassTask
from recipes.tasks.metrics import CLASSIFICATION
from recipes.tasks.names import RETRAIN, match, model_classes, numbered, numbers_in, plain, positions


@dataclass(frozen=True)
class Classification(ClassTask):
    name: ClassVar[str] = "classification"
    kind: ClassVar[str] = "a classifier"

    numbers: tuple[int, ...] = ()  # each class's whole-number label, if that is in its name and is not its place
    merged: tuple[int, ...] = ()  # if labels are names and the model repeats one, the first class with each one's name

    @classmethod
    def of(
        cls, config: Any, rows: datasets.Dataset, metrics: tuple[str, ...], label_names: Sequence[str] | None = None
    ) -> Classification:
        own = model_classes(config, label_names)
        label = rows.features.get("label")
        if "float" in getattr(label, "dtype", ""):
            raise InputError(f"The model has {len(own)} classes, but the data's labels are scores. {RETRAIN}")
        if hasattr(label, "feature") or isinstance(label, dict | list):
            raise InputError(
                "The model picks one class, but the data's labels are lists. If it was trained to pick several, pass "
                "task='multi-label'."
            )
        classes = _data_classes(label, own)
        columns, notes = match(classes, own)
        metrics = metrics or ("accuracy", "f1" if len(own) == 2 else "f1_macro")
        task = cls(metrics, tuple(notes), tuple(classes), tuple(columns), _named_numbers(rows, classes))
        if len(set(classes)) < len(classes) and "string" in getattr(label, "dtype", "string"):
            task = replace(task, merged=tuple(positions(classes, classes)))
        checked_metrics(metrics, task.metric_choices())
        task.labels(rows)  # so that a stray label is refused now
        return task

    def metric_choices(self) -> Collection[str]:
        return [name for name in CLASSIFICATION if name != "f1" or len(self.classes) == 2]

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        best = outputs[:, self.columns].argmax(axis=1)
        return np.take(self.merged, best) if self.merged else best

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs[:, self.columns], axis=1)

    def marks(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None] == np.arange(len(self.classes))

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        if "label" not in rows.features:
            return None
        values = rows.select_columns("label")[:]["label"]
        if isinstance(values[0], str):
            names = list(dict.fromkeys(values))
            places = dict(zip(names, positions(names, self.classes), strict=True))
            return np.array([places[value] for value in values])
        numbers = {number: i for i, number in enumerate(self.numbers or range(len(self.classes)))}
        if stray := [row for row, value in enumerate(values) if value not in numbers]:
            raise InputError(
                f"Row {stray[0]} has the label {values[stray[0]]}, but the model's classes are {min(numbers)} to "
                f"{max(numbers)}. Renumber the labels, or pass label_names with the data's number for each class; "
                "remove the column if the rows are unlabelled."
            )
        return np.array([numbers[value] for value in values], dtype=np.int64)

    def distance(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """At least the mean probability that moved between classes, which shows harm before any prediction changes."""
        moved = np.abs(softmax(outputs, axis=1) - softmax(original, axis=1)).sum(axis=1).mean() / 2
        return max(super().distance(outputs, original), float(np.nan_to_num(moved)))

    def _near_chance(self, right: np.ndarray, found: np.ndarray, name: str) -> str | None:
        if (right & found).sum() / len(right) <= (commonest := right.mean(axis=0).max()) < 1:
            return f"{name} is near chance: no better than always guessing the commonest class ({commonest:.1%})."
        return super()._near_chance(right, found, name)

    def _name_in_data(self, rows: datasets.Dataset, index: int) -> str:
        label = rows.features["label"]
        named = isinstance(label, datasets.ClassLabel) or "string" in label.dtype
        return self.classes[index] if named else str(self.numbers[index] if self.numbers else index)


def _data_classes(label: Any, own: list[str]) -> list[str]:
    """The classes in the data's order. Names that have none are sorted, so that "f1" doesn't depend on the model."""
    if isinstance(label, datasets.ClassLabel):
        return list(label.names)
    if numbered(own):
        return [str(i) for i in range(len(own))]
    return sorted(own, key=plain) if "string" in getattr(label, "dtype", "string") else own


def _named_numbers(rows: datasets.Dataset, classes: list[str]) -> tuple[int, ...]:
    """The numbers in the classes' names, if every label is one of them."""
    numbers, label = numbers_in(classes), rows.features.get("label")
    if not numbers or label is None or isinstance(label, datasets.ClassLabel):
        return ()
    return tuple(numbers) if set(rows.select_columns("label")[:]["label"]) <= set(numbers) else ()
