"""Keep the rows that choices are made on apart from the rows that results are reported on."""

from __future__ import annotations

import datasets
import numpy as np

from recipes.errors import InputError
from recipes.progress import waiting

HELD_OUT_SHARE = 0.5  # of data that comes as one split


def sample_rows(rows: datasets.Dataset, count: int | None, seed: int = 0) -> datasets.Dataset:
    """A seeded sample of at most ``count`` rows, in their original order."""
    if count is None or count >= len(rows):
        return rows
    chosen = np.random.default_rng(seed).permutation(len(rows))[:count]
    return rows.select(np.sort(chosen), keep_in_memory=True)


@waiting("Splitting the data")
def held_out_split(
    data: datasets.DatasetDict, eval_data: datasets.DatasetDict | None = None, seed: int = 0
) -> tuple[datasets.Dataset, datasets.Dataset, str]:
    """Tuning rows, held-out rows, and a phrase that says where the second came from. No text is on both sides."""
    tuning = data.get("train", data.get("validation"))
    if eval_data is not None:
        held_out, how = eval_data.get("validation", eval_data.get("train")), "eval_data"
    elif len(data) == 2:
        held_out, how = data["validation"], "the validation split"
    else:
        texts = _texts(tuning)
        distinct = list(dict.fromkeys(texts))
        order = np.random.default_rng(seed).permutation(len(distinct))
        chosen = {distinct[i] for i in order[: max(1, round(HELD_OUT_SHARE * len(distinct)))]}
        held_out = tuning.select([i for i, text in enumerate(texts) if text in chosen], keep_in_memory=True)
        how = "a seeded half of the data"
    seen = set(_texts(held_out))
    unseen = [i for i, text in enumerate(_texts(tuning)) if text not in seen]
    if not unseen:
        raise InputError(
            "No rows are left to tune on: every text in data is also held out. "
            "Pass data with more texts, and any eval_data with other ones."
        )
    return tuning.select(unseen, keep_in_memory=True), held_out, how


def _texts(rows: datasets.Dataset) -> list[tuple[str, ...]]:
    columns = rows[:]
    return list(zip(*(columns[name] for name in ("text", "text_pair") if name in columns), strict=True))
