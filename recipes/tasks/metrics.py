"""The metrics of classification and regression, by name, from scikit-learn and SciPy."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics as sk

# Each takes (references, predictions). "f1" is that of the data's second class, as in GLUE.
# A class that neither occurs nor is predicted has no mistakes, and scores 1.
CLASSIFICATION: dict[str, Callable[..., Any]] = {
    # accuracy_score gives the same, but its checks of the input would take most of a bootstrap's time.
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
    """The metric of this name. A correlation with a constant counts as 0."""
    if name.startswith("f1_") and np.shape(references)[1:] == (1,):  # scikit-learn would count "no" as a class
        name, references, predictions = "f1", references[:, 0], predictions[:, 0]
    with warnings.catch_warnings(action="ignore"):
        return float(np.nan_to_num((CLASSIFICATION | REGRESSION)[name](references, predictions)))
