"""What every reader gives: named columns that remember where each row came from."""

from __future__ import annotations

import re
import reprlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from recipes.data import limits
from recipes.errors import InputError, first_line

_ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)  # for values that Arrow can't hold


@dataclass
class Table:
    """A column is a sequence, an Arrow array or, if most rows lack it, a sparse ``{row: value}`` dict."""

    source: str  # for messages: a file's name, or "the 'train' split"
    names: list[str]
    columns: list[Any]  # only those in use are ever converted to Arrow
    numbers: Sequence[int]  # of each row, as the user would count it
    unit: str = "row"  # what those numbers count: "row", "line" or "record"
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None
    features: dict[str, Any] | None = None  # of a Dataset, whose types are kept; empty for a list, whose types are too
    schema: pa.Schema | None = None  # of a Parquet file, which may name the classes
    short: list[int] = field(default_factory=list)  # the rows of delimited text that lack their last cells
    missing: str | None = None  # the value of a row that a sparse column lacks

    def where(self, row: int) -> str:
        return f"{self.unit.capitalize()} {self.numbers[row]} of {self.source}"

    def cells(self, column: int) -> pa.ChunkedArray:
        """One column in Arrow."""
        values = self.columns[column]
        if isinstance(values, dict):
            values = [values.get(row, self.missing) for row in range(len(self.numbers))]
        if not isinstance(values, pa.ChunkedArray):
            values = self._converted(values if isinstance(values, list) else list(values), self.names[column])
        elif _depth(values.type) > limits.MAX_DEPTH:
            raise limits.too_deep(f"The column {self.names[column]!r} of {self.source}")
        return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values

    def _converted(self, values: list[Any], name: str) -> pa.ChunkedArray:
        if any(issubclass(kind, list | tuple | dict) for kind in set(map(type, values))):
            for row in (row for row, value in enumerate(values) if limits.is_deep(value)):
                raise limits.too_deep(self.where(row))

        def fails(last: int) -> bool:
            try:
                self._arrow(values[: last + 1])
            except _ARROW_ERRORS:
                return True
            return False

        try:
            return self._arrow(values)
        except _ARROW_ERRORS as error:  # Arrow doesn't say which row is at fault, so a binary search finds it
            row = bisect_left(range(len(values) - 1), True, key=fails)
            if half := re.search(r"(?<!\\)\\ud[89a-f]\w\w", repr(values[row])):
                raise InputError(
                    f"{self.where(row)} has half of a character in {name!r}: the lone surrogate {half[0]}, as when a "
                    "text is cut inside an emoji. Delete that half, or the row."
                ) from error
            raise InputError(
                f"{self.where(row)} has {reprlib.repr(values[row])} in {name!r}, which doesn't fit in one column with "
                f"the rest ({first_line(error)}). Give every row, and every item of a list, the same kind of value."
            ) from error

    def _arrow(self, values: list[Any]) -> pa.ChunkedArray:
        """In a file or a DataFrame, numbers among strings become strings. A list is read as ``datasets`` reads it."""
        if self.features is not None:
            return datasets.Dataset.from_dict({"cells": values}).data.column(0)
        try:
            cells = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            cells = pa.array([_as_text(value) for value in values], from_pandas=True)
        return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def from_items(source: str, items: Sequence[Any], numbers: Sequence[int], unit: str = "row") -> Table:
    """A table of strings, of dicts, of (text, text) pairs, which may end in a label, or of lists of words."""
    kinds = [dict if isinstance(item, dict) else list if isinstance(item, list | tuple) else str for item in items]
    table = Table(source, ["text"], [items], numbers, unit)
    if odd := next((row for row, kind in enumerate(kinds) if kind is not kinds[0]), 0):
        raise InputError(f"{table.where(odd)} is not laid out like the first. Give every row the same form.")
    if dict in kinds:
        counts = Counter(chain.from_iterable(items))
        common = {key: [item.get(key) for item in items] for key, count in counts.items() if count > len(items) // 8}
        rare: dict[Any, dict[int, Any]] = defaultdict(dict)
        for row, item in enumerate(items if len(common) < len(counts) else ()):
            for key in item.keys() - common.keys():
                rare[key][row] = item[key]
        table.names, table.columns = list(map(str, counts)), [common.get(key) or rare[key] for key in counts]
    elif list in kinds and set(map(len, items)) in ({2}, {3}):
        texts = sum(isinstance(cell, str) for cell in items[0][:2])
        if len(items[0]) == 2 or isinstance(items[0], tuple) or not isinstance(items[0][2], str):
            table.columns = list(zip(*items, strict=True))
            table.names = [*["text", "text_pair"][:texts], "label", "2", "3"][: len(table.columns)]
    return table


def from_frame(frame: pd.DataFrame) -> Table:
    names = [name if isinstance(name, str) else str(number) for number, name in enumerate(frame.columns, 1)]
    return Table("the DataFrame", names, [column.tolist() for _, column in frame.items()], range(len(frame)))


def filled_cells(column: Any) -> Iterable[tuple[int, Any]]:
    """Each row and its cell, without the rows that a sparse column lacks."""
    return column.items() if isinstance(column, dict) else enumerate(column)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _depth(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [one.field(i).type for one in level for i in range(one.num_fields)]:
        depth += 1
    return depth


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return value
    return None if pd.isna(value) else str(value)
