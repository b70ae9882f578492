"""One class for a text or a pair of texts. The data's classes are matched to the model's by name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import datasets
import numpy as np
from scipy.special import softmax

from recipes.errors import InputError
from recipes.tasks.base import Task, checked_metrics
from recipes.tasks.metrics import CLASSIFICATION

_RETRAIN = "Use a checkpoint that is fine-tuned on this data, or make one with recipes.fine_tune."


@dataclass(frozen=True)
class Classification(Task):
    kind: ClassVar[str] = "a classifier"

    classes: tuple[str, ...]  # in the data's order, in which predictions and labels are numbered
    columns: tuple[int, ...]  # for each of those, its column in the model's logits

    @classmethod
    def of(
        cls, config: Any, rows: datasets.Dataset, metrics: tuple[str, ...], label_names: Sequence[str] | None = None
    ) -> Classification:
        own = model_classes(config, label_names)
        label = rows.features.get("label")
        if "float" in getattr(label, "dtype", ""):
            raise InputError(f"The model has {len(own)} classes, but the data's labels are scores. {_RETRAIN}")
        classes = _data_classes(label, own)
        if len(classes) != len(own):
            raise InputError(f"The model has {len(own)} classes, but the data has {len(classes)}. {_RETRAIN}")
        columns, notes = list(range(len(own))), []
        if _numbered(own) == _numbered(classes):
            columns = [_position(name, own) for name in classes]
        elif _numbered(own):
            notes.append(
                f"The model's classes have no names, so they were taken to be {', '.join(classes)}, in that "
                "order. If it was trained with another order, pass label_names."
            )
        choices = [name for name in CLASSIFICATION if name != "f1" or len(own) == 2]
        metrics = checked_metrics(metrics or ("accuracy", "f1" if len(own) == 2 else "f1_macro"), choices)
        task = cls(metrics, tuple(notes), tuple(classes), tuple(columns))
        task.labels(rows)  # so that a stray label is refused now
        return task

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, self.columns].argmax(axis=1)

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        if "label" not in rows.features:
            return None
        values = rows[:]["label"]
        if isinstance(values[0], str):
            positions = {value: _position(value, self.classes) for value in dict.fromkeys(values)}
            return np.array([positions[value] for value in values])
        labels = np.array(values, dtype=np.int64)
        if (stray := np.flatnonzero((labels < 0) | (labels >= len(self.classes)))).size:
            raise InputError(
                f"Row {stray[0]} has the label {labels[stray[0]]}, but the model's classes are 0 to "
                f"{len(self.classes) - 1}. Renumber the labels, or remove the column if the rows are unlabelled."
            )
        return labels

    def aligned(self, outputs: np.ndarray, source: Task) -> np.ndarray:
        outputs = super().aligned(outputs, source)
        assert isinstance(source, Classification)
        if outputs.shape[1] != len(self.classes):
            raise InputError(f"The model gives {outputs.shape[1]} logits for {len(self.classes)} classes. {_RETRAIN}")
        if _numbered(self.classes) != _numbered(source.classes):
            return outputs  # with names on one side only, positions are all that there is to go by
        order = [_position(name, source.classes) for name in self.classes]
        return outputs[:, np.take(source.columns, order)][:, np.argsort(self.columns)]

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        return float(np.mean(self.decode(outputs) == self.decode(original)))

    def distance(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """At least the mean probability that moved between classes, which shows harm before any prediction changes."""
        moved = np.abs(softmax(outputs, axis=1) - softmax(original, axis=1)).sum(axis=1).mean() / 2
        return max(super().distance(outputs, original), float(np.nan_to_num(moved)))


def model_classes(config: Any, label_names: Sequence[str] | None = None) -> list[str]:
    """The name of each column of the model's logits."""
    if label_names is None:
        return [str(config.id2label[i]) for i in range(config.num_labels)]
    if isinstance(label_names, str) or not len(label_names) == len(set(map(_plain, label_names))) == config.num_labels:
        raise InputError(
            f"label_names={label_names!r} doesn't fit; list {config.num_labels} different, separate names."
        )
    return list(label_names)


def _data_classes(label: Any, own: list[str]) -> list[str]:
    """The classes in the data's order. Names that have none are sorted, so that "f1" doesn't depend on the model."""
    if isinstance(label, datasets.ClassLabel):
        return list(label.names)
    if _numbered(own):
        return [str(i) for i in range(len(own))]
    return sorted(own, key=_plain) if "string" in getattr(label, "dtype", "string") else own


def _plain(name: str) -> str:
    """A name without its case and separators. LABEL_3 is 3."""
    return re.sub(r"^label_(?=\d+$)", "", re.sub(r"[\s_-]+", "_", str(name).strip().casefold()))


def _numbered(names: Sequence[str]) -> bool:
    """Whether these are just the numbers from 0 up, in any order."""
    return set(map(_plain, names)) == set(map(str, range(len(names))))


def _position(name: str, classes: Sequence[str]) -> int:
    plain = [_plain(known) for known in classes]
    if _plain(name) not in plain:
        raise InputError(
            f"The data has the class {name!r}, but the model's are {list(classes)}. If it was trained on this task, "
            "pass label_names with the data's name for each of its classes, in its order; if not, use one that was."
        )
    return plain.index(_plain(name))
