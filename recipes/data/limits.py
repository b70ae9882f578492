"""Limits on size, row count and nesting, which keep a damaged or hostile file from using up the memory."""

from __future__ import annotations

import re
from typing import Any

from recipes.errors import InputError

MAX_BYTES = 2**30  # of a file, and of what it unpacks to
MAX_ROWS = 10_000_000  # or lines, of a file
MAX_COLUMNS = 100_000  # of delimited text
MAX_CELLS = 100_000_000  # of a file
MAX_CELL = 1_000_000  # characters
MAX_DEPTH = 20  # lists or records inside one another, in a cell

_PART = "Pass a part of it: some thousands of rows are enough."
_BRACKET_OR_STRING = re.compile(r"""([\[{(])|([\]})])|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?""")


def check_size(size: int, name: str, verb: str = "unpacks to") -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} {verb} more than the limit of {MAX_BYTES:,} bytes. {_PART}")


def check_rows(count: int, name: str, unit: str = "row") -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_ROWS:,} {unit}s. {_PART}")


def check_cells(count: int, name: str) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{name} has more than the limit of {MAX_CELLS:,} cells. {_PART}")


def too_wide(where: str) -> InputError:
    return InputError(f"{where} has more than the limit of {MAX_COLUMNS:,} columns. Keep only the texts and labels.")


def too_long(where: str) -> InputError:
    return InputError(f"{where} has a cell over the limit of {MAX_CELL:,} characters. Shorten or remove it.")


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where} has lists or records nested more than the limit of {MAX_DEPTH} deep. Flatten or remove that value: "
        "a label is a name, a number or one list of them."
    )


def is_deep(value: Any) -> bool:
    """Whether a value is nested past the limit, as one that holds itself is."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := {id(one): one for one in level if isinstance(one, list | tuple | dict)}):
            return False
        level = [inner for one in nested.values() for inner in (one.values() if isinstance(one, dict) else one)]
    return True


def deep_bracket(text: str) -> int | None:
    """In JSON or a Python literal, the position of the first bracket that is nested past the limit."""
    depth = 0
    for found in _BRACKET_OR_STRING.finditer(text):
        depth += bool(found[1]) - bool(found[2])
        if depth > MAX_DEPTH:
            return found.start()
    return None
