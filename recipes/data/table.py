"""What every reader gives: named columns that remember where each row came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recipes.errors import InputError, first_line


@dataclass
class Table:
    source: str  # for messages: a file's name, or "the 'train' split"
    names: list[str]
    columns: list[Any]  # Python sequences or Arrow arrays; only those in use are ever converted
    numbers: Sequence[int]  # of each row, as the user would count it
    unit: str = "row"
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None
    features: dict[str, Any] | None = None  # of a Dataset, whose types are kept
    schema: pa.Schema | None = None  # of a Parquet file, which may name the classes

    def where(self, row: int) -> str:
        return f"{self.unit.capitalize()} {self.numbers[row]} of {self.source}"

    def cells(self, column: int) -> pa.ChunkedArray:
        """One column in Arrow. Numbers among strings become strings."""
        values = self.columns[column]
        try:
            if not isinstance(values, pa.ChunkedArray):
                try:
                    values = pa.array(values, from_pandas=True)
                except (pa.ArrowException, OverflowError):
                    values = pa.array([_as_text(value) for value in values], from_pandas=True)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise InputError(
                f"Can't read the column {self.names[column]!r} of {self.source} ({first_line(error)}). "
                "Give it the same kind of value in every row."
            ) from error
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def from_items(source: str, items: Sequence[Any], numbers: Sequence[int], unit: str = "row") -> Table:
    """A table of strings, of dicts, of (text, text) pairs, which may end in a label, or of lists of words."""
    kinds = [dict if isinstance(item, dict) else list if isinstance(item, list | tuple) else str for item in items]
    table = Table(source, ["text"], [items], numbers, unit)
    if odd := next((row for row, kind in enumerate(kinds) if kind is not kinds[0]), 0):
        raise InputError(f"{table.where(odd)} is not laid out like the first. Give every row the same form.")
    if dict in kinds:
        keys = dict.fromkeys(key for item in items for key in item)
        table.names, table.columns = list(map(str, keys)), [[item.get(key) for item in items] for key in keys]
    elif list in kinds and set(map(len, items)) in ({2}, {3}):
        texts = sum(isinstance(cell, str) for cell in items[0][:2])
        if len(items[0]) == 2 or isinstance(items[0], tuple) or not isinstance(items[0][2], str):
            table.columns = list(zip(*items, strict=True))
            table.names = [*["text", "text_pair"][:texts], "label", "2", "3"][: len(table.columns)]
    return table


def from_frame(frame: pd.DataFrame) -> Table:
    names = [name if isinstance(name, str) else str(number) for number, name in enumerate(frame.columns, 1)]
    return Table("the DataFrame", names, [column.tolist() for _, column in frame.items()], range(len(frame)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return value
    return None if pd.isna(value) else str(value)
