"""GLUE's metrics as a Hugging Face ``evaluate.Metric``, defined here so that nothing is fetched from the hub."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import datasets
import evaluate
import numpy as np
from scipy import stats
from sklearn import metrics as sk

# Each takes (references, predictions). "f1" is that of the data's second class, as in GLUE.
# A class that neither occurs nor is predicted has no mistakes, and scores 1.
CLASSIFICATION: dict[str, Callable[..., Any]] = {
    "accuracy": lambda references, predictions: np.mean(
        np.reshape(references == predictions, (len(references), -1)).all(axis=1)
    ),
    "f1": partial(sk.f1_score, zero_division=1),
    "f1_macro": partial(sk.f1_score, average="macro", zero_division=1),
    "f1_micro": partial(sk.f1_score, average="micro", zero_division=1),
    "f1_weighted": partial(sk.f1_score, average="weighted", zero_division=1),
    "balanced_accuracy": sk.balanced_accuracy_score,
    "matthews_correlation": sk.matthews_corrcoef,
}
MULTI_LABEL = ("f1_micro", "f1_macro", "f1_weighted", "accuracy")  # a row is right if all of its classes are
REGRESSION: dict[str, Callable[..., Any]] = {
    "spearmanr": lambda references, predictions: stats.spearmanr(references, predictions).statistic,
    "pearson": lambda references, predictions: np.corrcoef(references, predictions)[0, 1],
}


def metric_value(name: str, predictions: np.ndarray, references: np.ndarray) -> float:
    """One metric, without ``evaluate``'s round trip through Arrow. A correlation with a constant counts as 0."""
    if name.startswith("f1_") and np.shape(references)[1:] == (1,):  # scikit-learn would count "no" as a class
        name, references, predictions = "f1", references[:, 0], predictions[:, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return float(np.nan_to_num((CLASSIFICATION | REGRESSION)[name](references, predictions)))


class TaskMetric(evaluate.Metric):
    """``TaskMetric(["accuracy", "f1"]).compute(predictions=..., references=...)``, offline."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        value = datasets.Value("float64" if self.names[0] in REGRESSION else "int64")
        return evaluate.MetricInfo(
            description=", ".join(self.names),
            citation="Wang et al., 2019. GLUE: A Multi-Task Benchmark and Analysis Platform.",
            features=datasets.Features({"predictions": value, "references": value}),
        )

    def _compute(self, predictions: Sequence[float], references: Sequence[float]) -> dict[str, float]:
        predicted, expected = np.array(list(predictions)), np.array(list(references))
        return {name: metric_value(name, predicted, expected) for name in self.names}
