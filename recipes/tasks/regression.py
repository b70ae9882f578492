"""One number for a text or a pair of texts, such as STS-B's similarity."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import datasets
import numpy as np

from recipes.errors import InputError
from recipes.tasks.base import Change, Task, checked_metrics
from recipes.tasks.cross_encoder import CrossEncoding
from recipes.tasks.metrics import REGRESSION, metric_value
from recipes.tasks.names import RETRAIN


@dataclass(frozen=True)
class Regression(Task):
    name: ClassVar[str] = "regression"
    kind: ClassVar[str] = "a regressor"
    # The correlation with the original falls with the square of an error, and that with labels may fall faster.
    margin: ClassVar[float] = 1 / 3

    cross: CrossEncoding = field(default_factory=CrossEncoding)

    @classmethod
    def of(cls, rows: datasets.Dataset, metrics: tuple[str, ...], config: Any = None) -> Regression:
        dtype = getattr(label := rows.features.get("label"), "dtype", "list")
        if isinstance(label, datasets.ClassLabel) or (label is not None and not dtype.startswith(("int", "float"))):
            raise InputError(
                f"The model has 1 output, for a regression, but the data's labels are classes. {RETRAIN} If it ranks "
                "passages, pass task='reranking'; if it says yes or no to one class, task='multi-label'."
            )
        return cls(checked_metrics(metrics or tuple(REGRESSION), REGRESSION), (), CrossEncoding.of(config))

    def metric_choices(self) -> Collection[str]:
        return REGRESSION

    def encode(self, rows: Mapping[str, list[Any]], tokenizer: Any, max_length: int, **options: Any) -> Any:
        return super().encode({**rows, "text": self.cross.prompted(rows["text"])}, tokenizer, max_length, **options)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return self.cross.scores(outputs[:, 0])

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        return np.array(rows[:]["label"], dtype=np.float32) if "label" in rows.features else None

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """Rank correlation, since two models never give quite the same number."""
        return metric_value("spearmanr", self.decode(outputs), self.decode(original))

    def changes(self, rows: datasets.Dataset, outputs: np.ndarray, original: np.ndarray) -> list[Change]:
        shifts = np.abs(self.decode(outputs) - self.decode(original))
        return sorted(super().changes(rows, outputs, original), key=lambda change: -shifts[change[0]])

    def _prediction_texts(self, rows: datasets.Dataset, outputs: np.ndarray) -> list[str]:
        return [f"{score:.4g}" for score in self.decode(outputs)]
