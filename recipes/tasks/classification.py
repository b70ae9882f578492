"""One class for a text or a pair of texts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import numpy as np
from scipy.sparse import csr_array, eye, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.special import softmax

from recipes.errors import InputError
from recipes.tasks.base import Task
from recipes.tasks.metrics import CLASSIFICATION, checked_metrics
from recipes.tasks.names import RETRAIN, match, model_classes, numbered, numbers_in, pairing, plain, positions


@dataclass(frozen=True)
class ClassTask(Task):
    """What the tasks with one logit for each class share."""

    discrete = True

    classes: tuple[str, ...]  # in the data's order, in which predictions and labels are numbered
    columns: tuple[int, ...]  # for each of those, its column in the model's logits
    threshold: float | None = field(default=None, kw_only=True)  # the probability from which the user acts on a class

    @abstractmethod
    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """(rows, classes), in the data's order."""

    @abstractmethod
    def marks(self, labels: np.ndarray) -> np.ndarray:
        """Labels or predictions as an indicator matrix: (rows, classes) of true and false."""

    def aligned(self, outputs: np.ndarray, source: Task) -> np.ndarray:
        outputs = super().aligned(outputs, source)
        assert isinstance(source, ClassTask)
        if outputs.shape[1] != len(self.classes):
            raise InputError(f"The model gives {outputs.shape[1]} logits for {len(self.classes)} classes. {RETRAIN}")
        if numbered(self.classes) != numbered(source.classes):
            return outputs  # with names on one side only, positions are all that there is to go by
        order = pairing(self.classes, source.classes)
        return outputs[:, np.take(source.columns, order)][:, np.argsort(self.columns)]

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        return float((self.marks(self.decode(outputs)) == self.marks(self.decode(original))).all(axis=1).mean())

    def by_class(self, outputs: np.ndarray, reference: Any) -> dict[str, tuple[float, int]]:
        right, found = self.marks(reference), self.marks(self.decode(outputs))
        f1 = 2 * (right & found).sum(axis=0) / np.maximum(1, right.sum(axis=0) + found.sum(axis=0))
        scores: dict[str, tuple[float, int]] = {}
        for name, column, score, count in zip(self.classes, self.columns, f1, right.sum(axis=0), strict=True):
            scores[f"{name} ({column})" if name in scores else name] = float(score), int(count)  # names may repeat
        return scores

    def at_threshold(self, outputs: np.ndarray, reference: np.ndarray) -> dict[str, float | None]:
        """The share of rows with a prediction that reaches the threshold, and the share of those that are right."""
        sure = self.marks(self.decode(outputs)) & (self.probabilities(outputs) >= self.threshold)
        precision = float(self.marks(reference)[sure].mean()) if sure.any() else None
        return {"coverage": float(sure.any(axis=1).mean()), "precision": precision}

    def doubt(self, rows: datasets.Dataset, outputs: np.ndarray, name: str) -> str | None:
        """A warning if the model scores near chance, or far better with its classes in another order.

        The best order is a maximum-weight matching on the confusion matrix, which is sparse since it may be huge.
        """
        right, found = self.marks(self.labels(rows)), self.marks(self.decode(outputs))
        count = len(self.classes)
        confusion = csr_array(found[:, np.argsort(self.columns)].T, dtype=float) @ csr_array(right, dtype=float)
        given = csr_array((np.full(count, 1 / (2 * count)), (self.columns, range(count))))  # ties keep their order
        columns, best = _best_matching(confusion + given)  # (the model's columns, classes)
        total = max(1, right.sum() + found.sum()) / 2
        now, then = (right & found).sum() / total, confusion[columns, best].sum() / total
        note = self._near_chance(right, found, name)
        if then < max(0.5, now + 0.15) or right.sum() < 3 * right.any(axis=0).sum():  # a few rows fit any order
            return note and f"{note} Check that it is trained for this data, and the order of its classes: label_names."
        names = [self._name_in_data(rows, i) for i in best]
        return (
            f"{note or f'{name} is often wrong.'} Its classes seem to be in another order: with label_names={names} "
            f"it would get {then:.0%} right, and not {now:.0%}."
        )

    def _near_chance(self, right: np.ndarray, found: np.ndarray, name: str) -> str | None:
        hits, by_chance = (right & found).sum(), right.mean(axis=0) @ found.sum(axis=0)
        most = (right.sum() + found.sum()) / 2
        near = by_chance < most and hits - by_chance < 0.1 * (most - by_chance)
        return f"{name} scores near chance." if near else None

    def _name_in_data(self, rows: datasets.Dataset, index: int) -> str:
        """What the data calls a class."""
        return self.classes[index]

    def _prediction_texts(self, rows: datasets.Dataset, outputs: np.ndarray) -> list[str]:
        return [", ".join(np.compress(row, self.classes)) or "none" for row in self.marks(self.decode(outputs))]


@dataclass(frozen=True)
class Classification(ClassTask):
    name = "classification"
    kind = "a classifier"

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
        values = rows["label"][:]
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
    return tuple(numbers) if set(rows["label"][:]) <= set(numbers) else ()


def _best_matching(gains: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a sparse square matrix, and a column for each, with the largest sum."""
    count = gains.shape[0]
    gains.data += 1
    graph = csr_array(hstack([gains, eye(count)]))  # each row may take a spare column, which gains nothing
    graph.indices, graph.indptr = graph.indices.astype(np.int32), graph.indptr.astype(np.int32)
    rows, best = min_weight_full_bipartite_matching(graph, maximize=True)
    best[best >= count] = np.setdiff1d(np.arange(count), best)
    return rows, best
