"""Make a classifier's tuning rows as hard for the original as new rows are, by stratified sampling on its margin.

A student changes answers where the original's margin is small. The original has memorised the tuning rows, so few of
those have a small margin, and a student may change a tenth as many answers there as it will on new rows. At any one
margin, though, it changes about as many of either kind. So the rows are drawn again, until each range of margins has
the share that it has among the held-out rows. Where there are too few, spliced rows make up the number: a span of one
row's words is replaced by a span of another's, which gives text that no model has seen.

If most of the hard rows are missing, those that are left are the ones that the original had trouble memorising, and are
not like new rows of the same margin. Then spliced rows are drawn first, and real ones make up the number.
"""

from __future__ import annotations

import datasets
import numpy as np

from recipes.goals.curve import rule_for
from recipes.goals.job import Job

FEWEST_TO_MATCH = 200  # tuning rows. A cascade needs as many, to calibrate its stages and place its thresholds.
_QUANTILES = 0.05, 0.1, 0.2, 0.35, 0.6  # the ends of the ranges, which are narrow where most answers change
_HARD, _FEWEST_HARD = 0.2, 0.4  # the share of new rows that count as hard; and how much of that real rows must have


def matched(job: Job, name: str, rows: datasets.Dataset, outputs: np.ndarray) -> tuple[datasets.Dataset, np.ndarray]:
    """The new rows, which have no labels, and the original's outputs for them. ``name`` is for the resume cache."""
    rng, margin = np.random.default_rng(job.seed), rule_for(job).confidence
    real = rows.select_columns([column for column in ("text", "text_pair") if column in rows.features])[:]
    new = {column: spliced(texts, rng) for column, texts in real.items()}
    more = job.workspace.remember(name, lambda: job.original.predict(datasets.Dataset.from_dict(new), what="Tuning"))
    outputs = np.concatenate([outputs, more])
    chosen = drawn(margin(outputs), margin(job.reference))
    pool = datasets.Dataset.from_dict({column: [*real[column], *new[column]] for column in real})
    return pool.select(chosen, keep_in_memory=True), outputs[chosen]


def drawn(margins: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Which rows to use. The first half of the margins are those of real rows, and the second those of spliced ones."""
    count = len(margins) // 2
    memorised = np.mean(margins[:count] <= np.quantile(like, _HARD)) < _FEWEST_HARD * _HARD
    order = np.roll(np.arange(len(margins)), count if memorised else 0)
    return order[stratified(margins[order], like, count)]


def spliced(texts: list[str], rng: np.random.Generator) -> list[str]:
    """A text without spaces, as in Chinese, is cut between its characters."""
    found = []
    for text, other in zip(texts, rng.integers(len(texts), size=len(texts)), strict=True):
        space = " " * (" " in text + texts[other])
        own, donor = (each.split(" ") if space else list(each) for each in (text, texts[other]))
        (start, end), (first, last) = (np.sort(rng.integers(len(each) + 1, size=2)) for each in (own, donor))
        found.append(space.join([*own[:start], *donor[first:last], *own[end:]]) or text)
    return found


def stratified(margins: np.ndarray, like: np.ndarray, count: int) -> np.ndarray:
    """Up to ``count`` positions, the first in each range. If a range is short, all shrink with it, by half at most."""
    ends = np.quantile(like, _QUANTILES)
    wanted = np.bincount(np.digitize(like, ends), minlength=len(ends) + 1) * count / len(like)
    ranges = [np.flatnonzero(np.digitize(margins, ends) == i) for i in range(len(wanted))]
    scale = np.clip(min(len(each) / share for each, share in zip(ranges, wanted, strict=True) if share), 0.5, 1)
    chosen = np.concatenate([each[: round(scale * share)] for each, share in zip(ranges, wanted, strict=True)])
    # Rows of another kind may have none of the held-out rows' margins. Then the hardest that are left fill the gap.
    rest = np.setdiff1d(np.arange(len(margins)), chosen)
    return np.sort([*chosen, *rest[np.argsort(margins[rest])][: max(0, count // 2 - len(chosen))]])
