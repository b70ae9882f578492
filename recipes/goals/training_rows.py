"""Split the rows into training rows, which a student learns from, and tuning rows, which estimate its drop."""

from __future__ import annotations

from collections.abc import Iterator

import datasets
import numpy as np

from recipes import progress
from recipes.data import sample_queries, sample_rows
from recipes.measure import Predictor
from recipes.tasks import WindowedTask

MOST_TOKENS = 2_000_000  # more than two cores can train on in an hour
MOST_QUERIES = 10_000
_NGRAM, _SHARED = 4, 0.3  # a row is a near duplicate if more than this share of its word 4-grams is in the tuning rows


def usable(original: Predictor, rows: datasets.Dataset, seed: int) -> datasets.Dataset:
    """A sample with about as much text as can be used."""
    task = original.task
    most = np.inf if isinstance(task, WindowedTask) else original.max_length
    words = np.mean([min(len(each), most) for each in _words(sample_rows(rows, 256, seed))])
    return (sample_queries if task.by_query else sample_rows)(rows, int(MOST_TOKENS / (words + 2)) + 1, seed)


@progress.waiting("Reading the training text")
def split(
    original: Predictor, pool: datasets.Dataset, count: int, seed: int
) -> tuple[datasets.Dataset, list[np.ndarray]]:
    """At most ``count`` tuning rows, and the tokens of the other texts, as ``DataAugmentation`` takes them."""
    if not count:
        return pool, []
    task, texts = original.task, pool.select_columns("text")[:]["text"]
    if task.by_query:
        tuning = task.sample(pool, count, seed)
        queries = set(tuning[:]["text"])
        taken = np.array([text in queries for text in texts])
    else:
        # Long rows are likelier: they are the harder ones, and many short ones are fragments of them.
        lengths = np.array([len(words) + 1 for words in _words(pool)], float)
        weights = lengths.clip(max=np.quantile(lengths, 0.9)) ** 2
        chosen = np.random.default_rng(seed).choice(len(pool), count, replace=False, p=weights / weights.sum())
        tuning, taken = task.sample(pool.select(chosen, keep_in_memory=True)), np.isin(range(len(pool)), chosen)
    if taken.all():
        return tuning, []
    others = _without_duplicates(*(pool.select(np.flatnonzero(side), keep_in_memory=True) for side in (~taken, taken)))
    if not len(others):
        return tuning, []
    return tuning, _tokens(original, task.texts(task.sample(others, MOST_QUERIES if task.by_query else None)), seed)


def _without_duplicates(rows: datasets.Dataset, tuning: datasets.Dataset) -> datasets.Dataset:
    """A student that had read most of a tuning row would look better than it is. But if most rows are so alike, the
    rows to come will be too, and only copies go."""
    seen = set().union(*map(_ngrams, _words(tuning)))
    fresh = [i for i, found in enumerate(map(_ngrams, _words(rows))) if len(found & seen) <= _SHARED * len(found)]
    if 2 * len(fresh) < len(rows):
        copies = set(map(tuple, _words(tuning)))
        fresh = [i for i, words in enumerate(_words(rows)) if tuple(words) not in copies]
    return rows.select(fresh, keep_in_memory=True)


def _words(rows: datasets.Dataset) -> Iterator[list[str]]:
    names = [name for name in ("text", "text_pair") if name in rows.features]
    for chunk in rows.select_columns(names).iter(4096):
        for texts in zip(*chunk.values(), strict=True):
            yield [word for text in texts for word in (text.split() if isinstance(text, str) else text or ())]


def _ngrams(words: list[str]) -> set[int]:
    return {hash(tuple(words[i : i + _NGRAM])) for i in range(max(1, len(words) - _NGRAM + 1))}


def _tokens(original: Predictor, texts: datasets.Dataset, seed: int) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    total = 0
    for chunk in texts.shuffle(seed=seed, keep_in_memory=True).iter(512):
        new = original.token_arrays(chunk)
        found += new
        if (total := total + sum(text.shape[1] for text in new)) >= MOST_TOKENS:
            break
    return found
