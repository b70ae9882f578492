"""The metrics of classification, regression and ranking, by name.

The first two kinds come from scikit-learn and SciPy. Rankings are scored by nDCG (Järvelin and Kekäläinen, 2002) with
linear gains, as trec_eval has it, and by MRR.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics as sk

from recipes.errors import unknown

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
REGRESSION: dict[str, Callable[..., Any]] = {
    "spearmanr": lambda references, predictions: stats.spearmanr(references, predictions).statistic,
    "pearson": lambda references, predictions: np.corrcoef(references, predictions)[0, 1],
}

TOP = 10
_DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)
# Each takes the best gains that a query could have, and those of its ranking, both (queries, TOP), and scores each.
RANKING: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ndcg@10": lambda best, found: (found @ _DISCOUNTS) / (best @ _DISCOUNTS),
    "mrr@10": lambda best, found: ((found >= best[:, :1]) / np.arange(1, TOP + 1)).max(axis=1),
}

_SPELLINGS = {
    "macro_f1": "f1_macro",
    "micro_f1": "f1_micro",
    "weighted_f1": "f1_weighted",
    "entity_f1": "f1",
    "spearman": "spearmanr",
    "pearsonr": "pearson",
    "mcc": "matthews_correlation",
    "em": "exact_match",
    "ndcg": "ndcg@10",
    "mrr": "mrr@10",
}


def standard_name(metric: str) -> str:
    name = re.sub(r"[\s-]+", "_", str(metric).strip().lower())
    return _SPELLINGS.get(name, name)


def checked_metrics(names: Collection[str], choices: Collection[str]) -> tuple[str, ...]:
    for name in names:
        if name not in choices:
            raise unknown("metric", name, choices)
    return tuple(names)


def metric_value(name: str, references: np.ndarray, predictions: np.ndarray) -> float:
    """The metric of this name. A correlation with a constant counts as 0."""
    if name.startswith("f1_") and np.shape(references)[1:] == (1,):  # scikit-learn would count "no" as a class
        name, references, predictions = "f1", references[:, 0], predictions[:, 0]
    with warnings.catch_warnings(action="ignore"):
        return float(np.nan_to_num((CLASSIFICATION | REGRESSION)[name](references, predictions)))


def metric_scorer(name: str, references: np.ndarray, predictions: np.ndarray) -> Callable[[np.ndarray], float]:
    """A function from row numbers to the metric on those rows."""
    if name not in RANKING:
        return lambda rows: metric_value(name, np.asarray(references)[rows], predictions[rows])
    scores = RANKING[name](references, predictions)
    return lambda rows: mean(scores[rows])


def mean(scores: np.ndarray) -> float:
    """With nothing to rank, nothing is ranked wrongly."""
    return float(scores.mean()) if len(scores) else 1.0


def top(scores: np.ndarray) -> np.ndarray:
    """The columns of each row's highest scores, best first: ``TOP`` of them, or all."""
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    columns = np.sort(np.argpartition(-scores, min(TOP, scores.shape[1]) - 1, axis=1)[:, :TOP], axis=1)
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(scores, columns, 1), 1, kind="stable"), 1)


def ranked_gains(gains: np.ndarray, ranking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A ranking metric's arguments for each query that has any gain, from (queries, candidates) gains and ``top``."""
    best, found = (np.take_along_axis(gains, order, 1) for order in (top(gains), ranking))
    judged, padding = best[:, 0] > 0, ((0, 0), (0, TOP - best.shape[1]))
    return np.pad(best[judged], padding).astype(float), np.pad(found[judged], padding).astype(float)


def as_gains(scores: np.ndarray) -> np.ndarray:
    """A model's own scores as gains: shifted, so that each query's worst candidate has none. -inf is no candidate."""
    there = np.isfinite(scores)
    return np.where(there, scores - scores.min(axis=1, keepdims=True, where=there, initial=np.inf), 0)
