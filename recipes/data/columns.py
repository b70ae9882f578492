"""Decide which of a table's columns hold the text, its pair and the label."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from recipes.data import limits
from recipes.data.builtin import SQUAD_COLUMNS
from recipes.data.table import Table, is_list, is_text
from recipes.errors import InputError

Column: TypeAlias = str | int  # a name, or a number from 1

# Names are compared as `normalized` writes them.
TEXTS = (
    *("text", "texts", "sentence", "sentences", "review", "reviewtext", "comment", "commenttext", "content", "body"),
    *("message", "utterance", "tweet", "tweettext", "document", "passage", "question", "query", "input", "feedback"),
)
PAIRS = (
    *((stem + one, stem + two) for stem in ("text", "sentence", "question") for one, two in ("12", "ab")),
    *(("query", other) for other in ("passage", "document", "positive", "text")),
    *(("question", other) for other in ("context", "passage", "sentence")),
    *(("premise", "hypothesis"), ("anchor", "positive"), ("1string", "2string")),
)
WORDS, TAGS = ("tokens", "words"), ("nertags", "tags", "ner")
ANSWERS = ("answers", "answer")
SCORES = ("score", "relevance", "similarity", "rating")
LABELS = (
    *("label", "labels", "goldlabel", "category", "categories", "class", "intent", "sentiment", "target", "topic"),
    *("emotion", "isduplicate", "quality", *SCORES),
)
USUAL_NAMES = {*TEXTS, *WORDS, *TAGS, *LABELS, "textpair", *(name for pair in PAIRS for name in pair)} - {"positive"}


def normalized(name: object) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def checked(**asked: Any) -> dict[str, Any]:
    """The arguments that name columns, as built-in Python values. Only ``label`` may be False, or name several."""

    def one(argument: str, column: Any) -> Column:
        if isinstance(column, bool) or not isinstance(column, str | Integral):
            other = ", a list of 0/1 columns, or False for no labels" * (argument == "label")
            raise InputError(f"{argument}={reprlib.repr(column)} is no column. Pass a name or a number from 1{other}.")
        return str(column) if isinstance(column, str) else int(column)

    for argument, value in asked.items():
        if argument == "label" and (value is False or value is np.False_):
            asked[argument] = False
        elif argument == "label" and isinstance(value, list | tuple | range | np.ndarray | pd.Index | pd.Series):
            asked[argument] = [one(argument, column) for column in value]
        elif value is not None:
            asked[argument] = one(argument, value)
    return asked


def find(table: Table, argument: str, column: Column) -> int:
    """The position of the column that the caller named."""
    if isinstance(column, str):
        exact = [i for i, name in enumerate(table.names) if name == column]
        alike = [i for i, name in enumerate(table.names) if normalized(name) == normalized(column) != ""]
        if (found := _only(table, argument, exact or alike)) is not None:
            return found
    if str(column).isdecimal() and 1 <= int(column) <= len(table.names):
        return int(column) - 1
    raise _no_such_column(table, column)


def choose(
    table: Table, asked: dict[str, Column], *, in_memory: bool, taken: Iterable[int] = (), unlabelled: bool = False
) -> dict[str, int]:
    """The position of each of our columns, with a note of every guess. ``taken`` holds 0/1 columns of labels.

    ``in_memory`` is for a Dataset or a list: if its text is under our name or SQuAD's, no other column is guessed.
    """
    chosen, taken = {ours: find(table, ours, column) for ours, column in asked.items()}, list(taken)
    normalized_names = [normalized(name) for name in table.names]

    def free(*names: str) -> list[int]:  # the columns with one of these names that are not yet in use
        wanted, used = set(names), {*chosen.values(), *taken}
        return [i for i, name in enumerate(normalized_names) if name in wanted and i not in used]

    def take(ours: str, *choices: list[int]) -> None:  # use the first of the choices that is not empty
        if ours not in chosen and not (ours == "label" and (taken or unlabelled)) and any(choices):
            chosen[ours] = _only(table, ours, next(filter(None, choices))) or 0

    def exactly(name: str) -> list[int]:
        return [i for i in free(normalized(name)) if table.names[i] == name]

    if in_memory:
        if "text" not in chosen and not exactly("text") and exactly("question") and "context" in table.names:
            for ours, name in SQUAD_COLUMNS.items():
                take(ours, exactly(name))
        take("text", exactly("text"))
    if in_memory and "text" in chosen:
        take("text_pair", exactly("text_pair"))
        take("label", exactly("label"), exactly("labels"))
    else:
        take("text_pair", free("textpair"))
        pairs = [pair for pair in PAIRS if all(map(free, pair)) and (not free("text") or "text" in pair)]
        if "text" not in chosen and pairs:
            take("text", free(*(first for first, _ in pairs)))
            take("text_pair", free(*(second for _, second in pairs)))
        take("text", free(*WORDS) if free(*TAGS) else [], free("text"), free(*TEXTS), free(*WORDS))
        if "text" not in chosen:
            others = set(range(len(table.names))) - {*chosen.values(), *taken, *free(*LABELS, *TAGS, "id")}
            if not (texts := [i for i in sorted(others) if _holds_text(table, i)]):
                raise _no_such_column(table, "text")
            take("text", texts)
        answers = (free("answers") or free("answer") * (not free("label", "labels"))) if "text_pair" in chosen else []
        tags = free(*TAGS) if normalized(table.names[chosen["text"]]) in WORDS else []
        take("label", answers, tags, free("label"), free("labels"), free(*LABELS))

    guesses = [f"{ours}={table.names[i]!r}" for ours, i in chosen.items() if ours not in asked]
    if any(normalized(table.names[i]) != normalized(ours) for ours, i in chosen.items() if ours not in asked):
        table.notes.append(f"The columns of {table.source} were taken to be {', '.join(guesses)}.")
    unused = free(*LABELS, *TAGS, *ANSWERS, *(() if "label" in chosen else ("entities", "spans")))
    if "label" not in chosen and not taken:
        unused = unused or [i for i in free(*normalized_names) if _repeats(table, i)]
    if unused and "label" not in asked and not taken and not unlabelled:
        table.notes.append(f"No labels were read from {_listed(table, unused)} in {table.source}; label= chooses them.")
    return {ours: chosen[ours] for ours in ("text", "text_pair", "label") if ours in chosen}


def _only(table: Table, argument: str, found: list[int]) -> int | None:
    if len(found) > 1:
        raise InputError(
            f"In {table.source}, the {argument} could be {_listed(table, found)}. "
            f"Choose with {argument}=, by name or by number."
        )
    return found[0] if found else None


def _listed(table: Table, found: list[int]) -> str:
    return " or ".join(f"{table.names[i][:60]!r} (column {i + 1})" for i in found[:10])


def _no_such_column(table: Table, column: Column) -> InputError:
    hint = " If those are not its columns, pass header= or delimiter=." if table.unit == "line" else ""
    return InputError(
        f"There is no column {column!r}, only {[name[:60] for name in table.names[:40]]}, in {table.source}. Name "
        f"yours with text= and label=, and text_pair= if the texts come in pairs.{hint}"
    )


def _sample_values(table: Table, column: int) -> list[object]:
    """About a thousand of a column's values, from all through it."""
    values = table.columns[column]
    values = list(values.values()) if isinstance(values, dict) else values
    values = values[:: max(1, len(values) // 1000)]
    return [value for value in (values.to_pylist() if hasattr(values, "to_pylist") else values) if value is not None]


def _holds_text(table: Table, column: int) -> bool:
    """Whether a column has words, and not just numbers or dates."""
    kind = getattr(table.columns[column], "type", None)
    if kind is not None and not is_text(kind) and not is_list(kind):
        return False
    cells = [cell[0] if isinstance(cell, list) and cell else cell for cell in _sample_values(table, column)]
    return any(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in cells)


def _repeats(table: Table, column: int) -> bool:
    """Whether a column has a few values that recur, as labels do."""
    values = [str(value) for value in _sample_values(table, column) if not limits.is_deep(value) and str(value).strip()]
    return 1 < len(set(values)) < 0.7 * len(values)
