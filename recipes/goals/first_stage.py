"""A cascade's n-grams: fit them to the labels and the teacher's answers, and leave the hard rows to the student."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recipes import progress
from recipes.cascade import ngrams
from recipes.cascade.graph import write_ngrams
from recipes.goals.curve import NGRAMS, rule_for
from recipes.goals.drop import DropBound
from recipes.goals.search import Search

TIME_SHARE = 0.015  # of the search, for one fit
EASY_KEPT = 0.25  # of the half of the augmented texts that the n-grams are surest of, what the student still sees
_LEAST_SECONDS, _CLASSES_A_SECOND = 4, 25  # a fit that is cut shorter than these allow is sure of the wrong rows
_PRODUCTS_A_SECOND = 3_000_000  # tokens times classes, of the teacher's answers, that a fit has time to converge on
_WORTH_A_STAGE = 0.25  # the share of the rows that they must answer


def fitting_seconds(search: Search) -> float:
    least = max(_LEAST_SECONDS, len(search.reference[0]) / _CLASSES_A_SECOND)
    return max(TIME_SHARE * search.seconds, min(least, search.seconds / 15))


@progress.waiting("Fitting the n-grams")
def fit(search: Search, bound: DropBound) -> float:
    """Write the file of the n-grams, and return the share of the rows that they can answer for a quarter of the drop.

    If that is enough, the student's new text is from now on mostly of the kind that they can't.
    """
    job, students, rule = search.job, search.students, rule_for(search.job)
    seconds = fitting_seconds(search)
    texts, targets, products = [], [], 0
    if (labels := students.augmentation.labels) is not None:
        tokens = np.cumsum([text.shape[1] for text in search.texts])  # labels are worth twice the time
        count = np.searchsorted(tokens, 2 * _PRODUCTS_A_SECOND * seconds / labels.shape[1]) + 1
        texts, targets = [text[0] for text in search.texts[:count]], [labels[:count]]
    for batch, wanted, _ in reversed(students.teacher.cache):
        texts += np.split(batch.ids[: batch.count].numpy(), batch.mask.sum(1).cumsum(0)[:-1].tolist())
        targets.append((wanted.sigmoid() if rule.kind == "multi-label" else wanted.softmax(1)).float().numpy())
        if (products := products + batch.count * wanted.shape[1]) > _PRODUCTS_A_SECOND * seconds:
            break
    model = ngrams.fit(texts, np.concatenate(targets), rule.kind == "multi-label", seconds)
    path = write_ngrams(model, job.workspace.folder / f"{NGRAMS}.onnx")

    def hard(drawn: Sequence[np.ndarray]) -> np.ndarray:
        confidence = rule.confidence(model.logits([text[0] for text in drawn]))
        return np.where(confidence <= np.median(confidence), 1, EASY_KEPT)

    logits = job.original.using(path).predict(search.rows, 32, "Evaluating")
    confidence, answered = rule.confidence(logits), 0.0
    for share in np.arange(0.05, 0.95, 0.05):
        sure = confidence > np.quantile(confidence, 1 - share)
        if bound.estimate(np.where(sure[:, None], logits, bound.original)) > job.allowed / 4:
            break
        answered = float(share)
    students.augmentation.chances = hard if answered >= _WORTH_A_STAGE else None
    return answered
