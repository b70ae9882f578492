"""One number for a text or a pair of texts, such as STS-B's similarity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import datasets
import numpy as np

from recipes.errors import InputError
from recipes.tasks.base import Task, checked_metrics
from recipes.tasks.metrics import REGRESSION, metric_value


@dataclass(frozen=True)
class Regression(Task):
    kind: ClassVar[str] = "a regressor"

    @classmethod
    def of(cls, rows: datasets.Dataset, metrics: tuple[str, ...]) -> Regression:
        label = rows.features.get("label")
        if isinstance(label, datasets.ClassLabel) or "string" in getattr(label, "dtype", ""):
            raise InputError(
                "The model has 1 output, for a regression, but the data's labels are classes. "
                "Use a checkpoint that is fine-tuned on this data, or make one with recipes.fine_tune."
            )
        return cls(checked_metrics(metrics or tuple(REGRESSION), REGRESSION), ())

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0]

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        return np.array(rows[:]["label"], dtype=np.float32) if "label" in rows.features else None

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """Rank correlation, since two models never give quite the same number."""
        return metric_value("spearmanr", self.decode(outputs), self.decode(original))
