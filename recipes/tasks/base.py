"""What every task provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import datasets
import numpy as np

from recipes.errors import InputError, unknown
from recipes.models.checkpoint import token_limit
from recipes.tasks.metrics import TaskMetric, metric_value


@dataclass(frozen=True)
class Task(ABC):
    """``outputs`` below has one row for each row of data: the model's logits, unless the task says otherwise."""

    kind: ClassVar[str] = "a model"  # what messages call a model of this task
    logits: ClassVar[tuple[str, ...]] = ("logits",)  # the outputs of the model that the task reads
    usual_length: ClassVar[int | None] = None  # tokens in one input, for a task that doesn't take all it can get

    metrics: tuple[str, ...]  # the first is the main one
    notes: tuple[str, ...]  # what the report should say about how the model and the data were matched

    def token_limit(self, config: Any, tokenizer: Any, asked: int | None = None) -> int:
        """The most tokens in one input: ``asked``, or else the usual length if the model allows it."""
        limit = token_limit(config, tokenizer, asked)
        return min(limit, asked or self.usual_length or limit)

    def encode(self, rows: Mapping[str, list[Any]], tokenizer: Any, max_length: int, **options: Any) -> Any:
        """Token ids for a mapping of columns, cut at ``max_length``. ``options`` go to the tokenizer."""
        return tokenizer(rows["text"], rows.get("text_pair"), truncation=True, max_length=max_length, **options)

    def read(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        """This task's outputs among a back end's. Other exporters may not call them logits, but put them first."""
        logits = named.get("logits", next(iter(named.values())))
        if logits.ndim != 2:
            raise InputError(f"The model gives a tensor of shape {logits.shape}. Pass a classifier of whole texts.")
        return logits

    @abstractmethod
    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Predictions that compare with ``labels``."""

    @abstractmethod
    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        """The right answers, or None for unlabelled rows."""

    @abstractmethod
    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """How alike two models' predictions are; 1 is the same."""

    def aligned(self, outputs: np.ndarray, source: Task) -> np.ndarray:
        """The outputs of a model whose task is ``source``, laid out like those of this task's model."""
        if type(source) is not type(self):
            raise InputError(f"One model is {self.kind} and the other {source.kind}. Compare models of the same task.")
        return outputs

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return dict(TaskMetric(self.metrics).compute(predictions=self.decode(outputs), references=labels))

    def scorer(self, outputs: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], float]:
        """A function from row numbers to the main metric on those rows, quick enough for a bootstrap."""
        predictions = self.decode(outputs)
        return lambda rows: metric_value(self.metrics[0], predictions[rows], labels[rows])

    def distance(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """The loss in the main metric if the original were always right. Searches steer by it; it needs no labels."""
        if not np.isfinite(outputs).all():
            return 1.0
        reference = self.decode(original)
        best = metric_value(self.metrics[0], reference, reference)
        return best - metric_value(self.metrics[0], self.decode(outputs), reference)


def checked_metrics(names: Sequence[str], choices: Collection[str]) -> tuple[str, ...]:
    for name in names:
        if name not in choices:
            raise unknown("metric", name, choices)
    return tuple(names)
