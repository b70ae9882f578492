"""Any number of classes for a text: each logit is a yes or a no of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from scipy.special import expit

from recipes.errors import InputError
from recipes.tasks.classification import ClassTask
from recipes.tasks.metrics import checked_metrics
from recipes.tasks.names import match, model_classes, numbered, plain, positions


@dataclass(frozen=True)
class MultiLabel(ClassTask):
    """Labels and predictions are (rows, classes) of true and false."""

    name = "multi-label"
    kind = "a multi-label classifier"
    known_metrics = ("f1_micro", "f1_macro", "f1_weighted", "accuracy")  # a row is right if all of its classes are

    @classmethod
    def of(
        cls, config: Any, rows: datasets.Dataset, metrics: tuple[str, ...], label_names: Sequence[str] | None = None
    ) -> MultiLabel:
        own = model_classes(config, label_names)
        classes = listed_classes(rows) or ([str(i) for i in range(len(own))] if numbered(own) else own)
        columns, notes = match(classes, own)
        metrics = checked_metrics(metrics or ("f1_micro", "f1_macro"), cls.known_metrics)
        task = cls(metrics, tuple(notes), tuple(classes), tuple(columns))
        task.labels(rows)  # so that a stray label is refused now
        return task

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return self.probabilities(outputs) >= (0.5 if self.threshold is None else self.threshold)

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return expit(outputs[:, self.columns])

    def marks(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        if "label" not in rows.features:
            return None
        cells, count = label_lists(rows, self.classes), len(self.classes)
        if not listed_classes(rows) and are_flags(cells) and len(cells[0]) == count:
            return np.array(cells, bool)
        values = dict.fromkeys(value for cell in cells for value in cell)
        names = [value for value in values if isinstance(value, str)]
        places: dict[Any, int] = {number: number for number in range(count)}
        places.update(zip(names, positions(names, self.classes), strict=True))
        if stray := [value for value in values if value not in places]:
            raise InputError(
                f"The data has the label {stray[0]!r}, but the model's classes are 0 to {count - 1}. Give each row "
                f"its classes' names or numbers, or a list of {count} zeros and ones."
            )
        marks = np.zeros((len(cells), count), bool)
        for row, cell in enumerate(cells):
            marks[row, [places[value] for value in cell]] = True
        return marks

    def distance(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """At least the share of the probability that moved, which shows harm before any prediction changes."""
        after, before = expit(outputs), expit(original)
        moved = np.abs(after - before).sum() / max(float((after + before).sum()), 1e-9)
        return max(super().distance(outputs, original), float(np.nan_to_num(moved)))


def listed_classes(rows: datasets.Dataset) -> list[str]:
    """The classes that the label column's type lists, if it does."""
    label = rows.features.get("label")
    return list(getattr(getattr(label, "feature", label), "names", []))


def label_lists(rows: datasets.Dataset, classes: Sequence[str] = ()) -> list[list[Any]]:
    """Each row's labels. A text is cut at bars, commas and semicolons, unless it is the name of one of ``classes``."""
    known = set(map(plain, classes))

    def listed(cell: Any) -> list[Any]:
        if isinstance(cell, str) and plain(cell) not in known:
            mark = next((mark for mark in "|;" if mark in cell), ",")
            parts = [part.strip() for part in cell.split(mark) if part.strip()]
            return [int(part) if classes and part.isdecimal() and part not in known else part for part in parts]
        return cell if isinstance(cell, list) else [cell]

    return list(map(listed, rows["label"][:]))


def are_flags(cells: list[list[Any]]) -> bool:
    """Whether each row has a 0 or a 1 for every class, and not a list of classes."""
    return len(set(map(len, cells))) == 1 and len(cells[0]) > 1 and all(v in (0, 1) for cell in cells for v in cell)
