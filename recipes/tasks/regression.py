"""One number for a text or a pair of texts, such as STS-B's similarity."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
from scipy.special import expit

from recipes.errors import InputError
from recipes.models.heads import cross_encoder
from recipes.tasks.base import Change, Task
from recipes.tasks.metrics import REGRESSION, checked_metrics, metric_value
from recipes.tasks.names import RETRAIN

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"Identity": np.asarray, "Sigmoid": expit, "Tanh": np.tanh}


@dataclass(frozen=True)
class CrossEncoding:
    """What sentence-transformers' ``CrossEncoder.predict`` does before and after its model."""

    activation: str = "Identity"
    prompt: str = ""

    @classmethod
    def of(cls, config: Any) -> CrossEncoding:
        found = cls(**cross_encoder(config) or {})
        if found.activation not in ACTIVATIONS:
            raise InputError(
                f"The cross-encoder's activation is {found.activation}, which is not among {list(ACTIVATIONS)}. Save "
                "it with activation_fn=torch.nn.Identity(), and apply yours to the logits."
            )
        return found

    def prompted(self, texts: list[str]) -> list[str]:
        return [self.prompt + text for text in texts]

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """In 64 bits an activation keeps large logits apart."""
        return logits if self.activation == "Identity" else ACTIVATIONS[self.activation](logits.astype(np.float64))


@dataclass(frozen=True)
class Regression(Task):
    name = "regression"
    kind = "a regressor"
    known_metrics = tuple(REGRESSION)
    # The correlation with the original falls with the square of an error, and that with labels may fall faster.
    margin = 1 / 3

    cross: CrossEncoding = field(default_factory=CrossEncoding)

    @classmethod
    def of(cls, rows: datasets.Dataset, metrics: tuple[str, ...], config: Any = None) -> Regression:
        dtype = getattr(label := rows.features.get("label"), "dtype", "list")
        if isinstance(label, datasets.ClassLabel) or (label is not None and not dtype.startswith(("int", "float"))):
            raise InputError(
                f"The model has 1 output, for a regression, but the data's labels are classes. {RETRAIN} If it ranks "
                "passages, pass task='reranking'; if it says yes or no to one class, task='multi-label'."
            )
        return cls(checked_metrics(metrics or REGRESSION, REGRESSION), (), CrossEncoding.of(config))

    def encode(self, rows: Mapping[str, list[Any]], tokenizer: Any, max_length: int, **options: Any) -> Any:
        return super().encode({**rows, "text": self.cross.prompted(rows["text"])}, tokenizer, max_length, **options)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return self.cross.scores(outputs[:, 0])

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        return np.array(rows["label"][:], dtype=np.float32) if "label" in rows.features else None

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """Rank correlation, since two models never give quite the same number."""
        return metric_value("spearmanr", self.decode(original), self.decode(outputs))

    def changes(self, rows: datasets.Dataset, outputs: np.ndarray, original: np.ndarray) -> list[Change]:
        shifts = np.abs(self.decode(outputs) - self.decode(original))
        return sorted(super().changes(rows, outputs, original), key=lambda change: -shifts[change[0]])

    def _prediction_texts(self, rows: datasets.Dataset, outputs: np.ndarray) -> list[str]:
        return [f"{score:.4g}" for score in self.decode(outputs)]
