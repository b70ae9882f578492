"""Match the data's classes to the model's, by name where both have names."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from recipes.errors import InputError
from recipes.models.heads import class_names

RETRAIN = "Use a checkpoint that is fine-tuned on this data, or make one with recipes.fine_tune."


def model_classes(config: Any, label_names: Sequence[str] | None = None) -> list[str]:
    """The name of each column of the model's logits."""
    if label_names is None:
        return class_names(config)
    if isinstance(label_names, Mapping):  # as id2label is
        by_number = {int(key): name for key, name in label_names.items() if re.fullmatch(r"-?\d+", str(key))}
        label_names = [by_number[number] for number in sorted(by_number)]
    if isinstance(label_names, str) or not len(label_names) == len(set(map(str, label_names))) == config.num_labels:
        raise InputError(
            f"label_names={label_names!r} doesn't fit; list {config.num_labels} different, separate names."
        )
    return list(map(str, label_names))


def renaming(config: Any, label_names: Sequence[str]) -> dict[str, Any]:
    """The settings that give a config these names. The old ones are kept, to know the original by."""
    names = model_classes(config, label_names)
    numbers = {name: i for i, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": numbers, "renamed_from": model_classes(config)}


def borrowed_names(config: Any, other: Any) -> list[str] | None:
    """The other model's classes, if it is this one renamed, or if this one has as many and no names for them."""
    own, theirs = model_classes(config), model_classes(other)
    unnamed = all(name.startswith("LABEL_") for name in own) and len(own) == len(theirs) > 1 and not numbered(theirs)
    return theirs if unnamed or getattr(other, "renamed_from", None) == own else None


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


def positions(names: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Each name's first place among the classes: as it is spelt, or else without its case and separators."""
    exact = {other: i for i, other in reversed(list(enumerate(classes)))}
    loose = {plain(other): i for i, other in reversed(list(enumerate(classes)))}

    def place(name: str) -> int:
        found = exact.get(name, loose.get(plain(name), loose.get(plain(name).removesuffix("."))))
        if found is None:
            raise _unknown_class(name, classes)
        return found

    return list(map(place, names))


def pairing(classes: Sequence[str], own: Sequence[str]) -> list[int]:
    """Each class's place among as many others. Those that share a name are paired in their order."""
    alike: dict[str, deque[int]] = defaultdict(deque)
    for i, name in enumerate(own):
        alike[name].append(i)
    firsts = positions(classes, own)
    if crowded := [first for first, count in Counter(firsts).items() if count > len(alike[own[first]])]:
        raise InputError(
            f"Several of the data's classes match the model's {own[crowded[0]]!r}. Pass label_names with the data's "
            "name for each of the model's classes, in its order."
        )
    return [alike[own[first]].popleft() for first in firsts]


def _unknown_class(name: str, classes: Sequence[str]) -> InputError:
    if numbered(classes):
        return InputError(
            f"The data has the class {name!r}, but the model's {len(classes)} classes have only numbers. Pass "
            "label_names with the data's name for each, in the model's order. The report checks that order."
        )
    listed = list(classes) if len(classes) <= 12 else f"{list(classes[:12])} and {len(classes) - 12} more"
    return InputError(
        f"The data has the class {name!r}, but the model's are {listed}. If it was trained on this task, "
        "pass label_names with the data's name for each of its classes, in its order; if not, use one that was."
    )


def match(classes: Sequence[str], own: Sequence[str]) -> tuple[list[int], list[str]]:
    """For each of the data's classes, its column among the model's ``own``; and a note if that is a guess."""
    if len(classes) != len(own):
        raise InputError(f"The model has {len(own)} classes, but the data has {len(classes)}. {RETRAIN}")
    if numbered(own) == numbered(classes):
        return pairing(classes, own), []
    note = (
        f"The model's classes have no names, so they were taken to be {', '.join(classes)}, in that order. If it was "
        "trained with another order, pass label_names."
    )
    return list(range(len(own))), [note] if numbered(own) else []
