"""Divide the training rows between those that a student learns from and those that judge it."""

from __future__ import annotations

from collections.abc import Iterator

import datasets
import numpy as np

from recipes import progress
from recipes.data import sample_queries, sample_rows
from recipes.goals.workspace import Workspace
from recipes.measure import Predictor
from recipes.tasks import WindowedTask

MOST_TOKENS = 2_000_000  # more than two cores can teach in an hour
MOST_QUERIES = 10_000
_RUN, _SHARED = 4, 0.3  # a row repeats the tuning rows if more than this share of its runs of four words is in them


def usable(original: Predictor, rows: datasets.Dataset, seed: int) -> datasets.Dataset:
    """A sample with about as much text as can be used."""
    task = original.task
    most = np.inf if isinstance(task, WindowedTask) else original.max_length
    words = np.mean([min(len(each), most) for each in _words(sample_rows(rows, 256, seed))])
    return (sample_queries if task.by_query else sample_rows)(rows, int(MOST_TOKENS / (words + 2)) + 1, seed)


def for_judging(
    original: Predictor, pool: datasets.Dataset, workspace: Workspace, affordable: int, seed: int
) -> tuple[int, datasets.Dataset, list[np.ndarray]]:
    """How many tuning rows to ask for, which a resumed run keeps, and what ``divide`` then gives."""
    most = len(original.task.sample(pool, 32 * original.task.tuning_rows, seed)) // 4
    count = int(workspace.remember("judged-rows", lambda: min(most, affordable)))
    with progress.waiting("Reading the training text"):
        return (count, *divide(original, pool, count, seed)) if count else (0, pool, [])


def divide(
    original: Predictor, pool: datasets.Dataset, count: int, seed: int
) -> tuple[datasets.Dataset, list[np.ndarray]]:
    """At most ``count`` tuning rows, and the tokens of the other texts, as ``DataAugmentation`` takes them."""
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
    others = _without_repeats(*(pool.select(np.flatnonzero(side), keep_in_memory=True) for side in (~taken, taken)))
    if not len(others):
        return tuning, []
    return tuning, _tokens(original, task.texts(task.sample(others, MOST_QUERIES if task.by_query else None)), seed)


def _without_repeats(rows: datasets.Dataset, tuning: datasets.Dataset) -> datasets.Dataset:
    """A student that had read most of a tuning row would look better than it is. But if most rows are so alike, the
    rows to come will be too, and only copies go."""
    seen = set().union(*map(_runs, _words(tuning)))
    fresh = [i for i, runs in enumerate(map(_runs, _words(rows))) if len(runs & seen) <= _SHARED * len(runs)]
    if 2 * len(fresh) < len(rows):
        copies = set(map(tuple, _words(tuning)))
        fresh = [i for i, words in enumerate(_words(rows)) if tuple(words) not in copies]
    return rows.select(fresh, keep_in_memory=True)


def _words(rows: datasets.Dataset) -> Iterator[list[str]]:
    names = [name for name in ("text", "text_pair") if name in rows.features]
    for chunk in rows.select_columns(names).iter(4096):
        for texts in zip(*chunk.values(), strict=True):
            yield [word for text in texts for word in (text.split() if isinstance(text, str) else text or ())]


def _runs(words: list[str]) -> set[int]:
    return {hash(tuple(words[i : i + _RUN])) for i in range(max(1, len(words) - _RUN + 1))}


def _tokens(original: Predictor, texts: datasets.Dataset, seed: int) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    total = 0
    for chunk in texts.shuffle(seed=seed, keep_in_memory=True).iter(512):
        new = original.token_arrays(chunk)
        found += new
        if (total := total + sum(text.shape[1] for text in new)) >= MOST_TOKENS:
            break
    return found
