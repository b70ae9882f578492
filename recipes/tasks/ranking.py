"""Score rankings: nDCG (Järvelin and Kekäläinen, 2002) with linear gains, as trec_eval has it, and MRR."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import datasets
import numpy as np

from recipes.data.squad import has_answers
from recipes.errors import InputError
from recipes.tasks.base import Task
from recipes.tasks.names import plain

TOP = 10
_DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)
_RELEVANT = ("1", "true", "yes", "positive", "relevant", "similar", "equivalent", "duplicate", "entailment", "match")
_OTHERS = ("0", "false", "no", "negative", "irrelevant", "dissimilar", "neutral", "contradiction")

# Each takes the best gains that a query could have, and those of its ranking, both (queries, TOP).
RANKING: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ndcg@10": lambda best, found: (found @ _DISCOUNTS) / (best @ _DISCOUNTS),
    "mrr@10": lambda best, found: ((found >= best[:, :1]) / np.arange(1, TOP + 1)).max(axis=1),
}


@dataclass(frozen=True)
class RankingTask(Task):
    """``compared`` gives the two arguments above, for each query that has any gain."""

    by_query: ClassVar[bool] = True

    def metric_choices(self) -> Collection[str]:
        return RANKING

    def _scorer(self, outputs: np.ndarray, labels: Any) -> Callable[[np.ndarray], float]:
        scores = RANKING[self.metrics[0]](*self.compared(outputs, labels))
        return lambda queries: mean(scores[queries])


def mean(scores: np.ndarray) -> float:
    """With nothing to rank, nothing is ranked wrongly."""
    return float(scores.mean()) if len(scores) else 1.0


def top(scores: np.ndarray) -> np.ndarray:
    """The columns of each row's highest scores, best first: ``TOP`` of them, or all."""
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    columns = np.sort(np.argpartition(-scores, min(TOP, scores.shape[1]) - 1, axis=1)[:, :TOP], axis=1)
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(scores, columns, 1), 1, kind="stable"), 1)


def ranked_gains(gains: np.ndarray, ranking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arguments of a metric, from (queries, candidates) gains and the result of ``top``."""
    best, found = (np.take_along_axis(gains, order, 1) for order in (top(gains), ranking))
    judged, padding = best[:, 0] > 0, ((0, 0), (0, TOP - best.shape[1]))
    return np.pad(best[judged], padding).astype(float), np.pad(found[judged], padding).astype(float)


def as_gains(scores: np.ndarray) -> np.ndarray:
    """A model's own scores as gains: shifted, so that each query's worst candidate has none. -inf is no candidate."""
    there = np.isfinite(scores)
    return np.where(there, scores - scores.min(axis=1, keepdims=True, where=there, initial=np.inf), 0)


def pair_gains(rows: datasets.Dataset) -> np.ndarray | None:
    """How relevant each row's second text is to its first, or None if the rows don't say."""
    label = rows.features.get("label")
    if label is None or has_answers(rows):
        return None if label is None else np.ones(len(rows))
    values = rows.select_columns("label")[:]["label"]
    if isinstance(label, datasets.ClassLabel):
        values = label.int2str(values)
    if not isinstance(values[0], str | int | float):
        raise InputError("The labels are lists. Give each row one pair of texts, and a number for its relevance.")
    if isinstance(values[0], str):
        gains = {value: _gain(value) for value in set(values)}
        values = [gains[value] for value in values]
    return np.maximum(np.array(values, float), 0)


def require_relevant(gains: np.ndarray | None) -> None:
    if gains is not None and not gains.any():
        raise InputError("No text is relevant to another by these labels. Correct them, or pass label=False.")


def _gain(label: str) -> float:
    if (name := plain(label)).isdecimal():
        return float(name)
    if name not in (*_RELEVANT, *_OTHERS) and not name.startswith(("not_", "non_")):
        raise InputError(f"Can't tell how relevant the label {label!r} is. Use numbers, with 0 for not at all.")
    return float(name in _RELEVANT)
