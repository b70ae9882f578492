"""Exact match and F1 of answer texts, as SQuAD v1.1 defines them (Rajpurkar et al., 2016)."""

from __future__ import annotations

import re
import string
from collections import Counter

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _words(text: str) -> list[str]:
    """In lower case, without ASCII punctuation and English articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(found: list[str], right: list[str]) -> float:
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right)) if shared else 0.0


ANSWERS = {"f1": _f1, "exact_match": lambda found, right: found == right}


def answer_scores(name: str, predictions: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Each prediction's best score against its references, which are (rows,) or (rows, answers)."""
    metric, choices = ANSWERS[name], np.reshape(references, (len(references), -1)).tolist()
    pairs = zip(map(_words, predictions), choices, strict=True)
    return np.array([max(metric(found, _words(right)) for right in set(answers)) for found, answers in pairs], float)
