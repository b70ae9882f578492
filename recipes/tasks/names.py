"""Match the data's classes to the model's, by name where both have names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from recipes.errors import InputError

RETRAIN = "Use a checkpoint that is fine-tuned on this data, or make one with recipes.fine_tune."


def model_classes(config: Any, label_names: Sequence[str] | None = None) -> list[str]:
    """The name of each column of the model's logits."""
    if label_names is None:
        return [str(config.id2label[i]) for i in range(config.num_labels)]
    if isinstance(label_names, str) or not len(label_names) == len(set(map(plain, label_names))) == config.num_labels:
        raise InputError(
            f"label_names={label_names!r} doesn't fit; list {config.num_labels} different, separate names."
        )
    return list(map(str, label_names))


def plain(name: str) -> str:
    """A name without its case and separators. LABEL_3 is 3."""
    folded = unicodedata.normalize("NFKC", str(name)).strip().casefold()
    return re.sub(r"^label_(?=\d+$)", "", re.sub(r"[\s_-]+", "_", folded))


def numbered(names: Sequence[str]) -> bool:
    """Whether these are just the numbers from 0 up, in any order."""
    return set(map(plain, names)) == set(map(str, range(len(names))))


def numbers_in(names: Sequence[str]) -> list[int] | None:
    """The number that each name starts with, as in "1 star" and "2 stars", if they all have one of their own."""
    numbers = [int(found[1]) for name in names if (found := re.match(r"(-?\d+)(\s|$)", name.strip()))]
    return numbers if len(set(numbers)) == len(names) else None


def position(name: str, classes: Sequence[str]) -> int:
    known = [plain(other) for other in classes]
    for spelling in (plain(name), plain(name).removesuffix(".")):
        if spelling in known:
            return known.index(spelling)
    listed = list(classes) if len(classes) <= 12 else f"{list(classes[:12])} and {len(classes) - 12} more"
    raise InputError(
        f"The data has the class {name!r}, but the model's are {listed}. If it was trained on this task, "
        "pass label_names with the data's name for each of its classes, in its order; if not, use one that was."
    )


def match(classes: Sequence[str], own: Sequence[str]) -> tuple[list[int], list[str]]:
    """For each of the data's classes, its column among the model's ``own``; and a note if that is a guess."""
    if len(classes) != len(own):
        raise InputError(f"The model has {len(own)} classes, but the data has {len(classes)}. {RETRAIN}")
    if numbered(own) == numbered(classes):
        return [position(name, own) for name in classes], []
    note = (
        f"The model's classes have no names, so they were taken to be {', '.join(classes)}, in that order. If it was "
        "trained with another order, pass label_names."
    )
    return list(range(len(own))), [note] if numbered(own) else []
