"""Turn the cells of a column of labels into numbers, names, lists or answers, whichever they all are."""

from __future__ import annotations

import ast
import re
import reprlib
import unicodedata
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recipes.data import limits
from recipes.data.columns import ANSWERS, SCORES, normalized
from recipes.data.table import Table, filled_cells, is_text
from recipes.errors import InputError

_MISSING = r"(?i)#?n/?a|nan|null|none|-?inf(inity)?|#.+[!?]|"  # among numbers only; else they are class names
_NUMBER = r"[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?"  # 007 is a code, not a number
_THOUSANDS = r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
_SPANS = r"""\s*\[\s*([\[(]\s*\d+,\s*\d+,\s*['"]|\{.*['"](start|start_offset|startOffset|begin)['"]:)"""


def read_labels(table: Table, column: int, decimal: str | None) -> pa.ChunkedArray:
    """The labels, with a null for each missing one."""
    cells = table.cells(column)
    if is_text(cells.type):
        cells = pc.utf8_trim_whitespace(cells)
        if table.features is None:
            cells = _parse_labels(cells, table, column, decimal)
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.float64())
    if pa.types.is_floating(cells.type) and table.features is None:
        cells = pc.if_else(pc.is_finite(cells), cells, None)
        whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 1e15))
        return cells.cast(pa.int64()) if pc.all(whole).as_py() else cells
    return cells.cast(pa.int64()) if pa.types.is_boolean(cells.type) or pa.types.is_integer(cells.type) else cells


def read_answers(table: Table, column: int, contexts: pa.ChunkedArray | None) -> pa.ChunkedArray | None:
    """Labels that are texts found in the contexts, as in a spreadsheet of questions, in the form of SQuAD's answers."""
    if contexts is None or normalized(table.names[column]) not in ANSWERS:
        return None
    answers: list[dict[str, Any] | None] = []
    for cell, context in zip(table.cells(column).to_pylist(), contexts.to_pylist(), strict=True):
        if isinstance(cell, str) and cell.startswith(("[", "{")):  # as pandas writes a list or a record
            with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                written = ast.literal_eval(cell)
                cell = written["text"] if isinstance(written, dict) else written
        texts = cell if isinstance(cell, list) else [cell]
        if any(isinstance(text, dict) for text in texts):
            return None
        texts = [str(text).strip() for text in texts if text is not None and str(text).strip()]
        starts = [(context or "").find(text) for text in texts]
        answers.append({"text": texts, "answer_start": starts} if texts else None)
    found = [max(answer["answer_start"]) >= 0 for answer in answers if answer]
    if sum(found) < 0.8 * max(1, len(found)):
        return None  # classes, such as yes and no
    return pa.chunked_array([pa.array(answers)])


def read_binary_columns(table: Table, binary: list[int], decimal: str | None) -> pa.ChunkedArray:
    """For each row, which of these 0/1 columns hold a 1. A row with an empty cell in any has no label."""
    if len({table.names[i] for i in binary}) < len(binary):
        raise InputError("label= lists a column twice. Give one column for each class.")
    marks = [read_labels(table, i, decimal).to_pylist() for i in binary]
    for i, values in zip(binary, marks, strict=True):
        if odd := [row for row, value in enumerate(values) if value not in (0, 1, "0", "1", None)]:
            raise InputError(
                f"{table.where(odd[0])} has {values[odd[0]]!r} in {table.names[i]!r}. "
                "Columns that label= lists must hold 0 or 1."
            )
    rows = [None if None in row else [i for i, on in enumerate(row) if int(on)] for row in zip(*marks, strict=True)]
    return pa.chunked_array([pa.array(rows, pa.list_(pa.int64()))])


def refuse_spans(table: Table, column: int) -> None:
    """Entities given by their offsets, as Doccano, Prodigy and Label Studio export them, are a form we don't read."""
    for row, cell in filled_cells(table.columns[column]):
        cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell
        if cell is None or (isinstance(cell, str | list) and cell in ("", "[]", [])):
            continue
        if not limits.is_deep(cell) and re.match(_SPANS, str(cell)):
            raise InputError(
                f"{table.where(row)} gives its labels as spans of characters, {reprlib.repr(cell)}, which are not "
                "read. Export the rows as CoNLL, or as lists of words in 'tokens' with one tag for each in 'ner_tags'. "
                "Or pass label=False to use the texts alone."
            )
        return  # the first label shows the format


def as_lists(cells: pa.ChunkedArray, table: Table) -> pa.ChunkedArray:
    """Cells such as ``['a', 'b']``, which is how pandas writes lists, as lists. Other cells stay as they are."""
    nested = pc.match_substring_regex(cells, r"(?s)^\[.*[\[{(]")
    for row in pc.indices_nonzero(nested).to_pylist():
        if limits.deep_bracket(cells[row].as_py()) is not None:
            raise limits.too_deep(table.where(row))
    if not pc.all(pc.match_substring_regex(cells, r"^(\[.*\])?$")).as_py():
        return cells
    try:
        # NumPy leaves out the commas, and Python would join its strings into one.
        texts = [cell and re.sub(r"(?<=[^\s,\[]')\s+(?=')", ", ", cell) for cell in cells.to_pylist()]
        return pa.chunked_array([pa.array([ast.literal_eval(text) if text else None for text in texts])])
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return cells


def _parse_labels(cells: pa.ChunkedArray, table: Table, column: int, decimal: str | None) -> pa.ChunkedArray:
    """Strings as numbers if all of them are, or else as lists, or else as class names."""
    distinct = pc.unique(cells)
    values = [value or "" for value in distinct.to_pylist()]
    filled = [value for value in values if not re.fullmatch(_MISSING, value)]
    commas = [value for value in filled if "," in value]
    if not decimal and commas and all(re.fullmatch(r"[+-]?\d+(,\d+)?", value) for value in filled):
        name = normalized(table.names[column])
        no_list = any(re.fullmatch(r"-.*|.*,0\d+|(\d+),\1", value) for value in commas)
        likely = no_list or name in SCORES or (table.delimiter == ";" and name not in ("labels", "categories"))
        if not likely or all(re.fullmatch(_THOUSANDS, value) for value in commas):
            raise InputError(
                f"{table.where(pc.index(cells, commas[0]).as_py())} has the label {commas[0]!r}. Pass decimal=',' if "
                "that is a decimal comma, or decimal='.' if it divides classes or thousands."
            )
        table.notes.append(f"Commas in the labels of {table.source} were read as decimal marks.")
        decimal = ","
    numbers = {value: _number(value, decimal) for value in filled}
    if filled and None not in numbers.values():
        return pa.array([numbers.get(value) for value in values], pa.float64()).take(pc.index_in(cells, distinct))
    odd = pc.is_in(cells, pa.array([value for value in filled if numbers[value] is None], cells.type))
    if any(number is not None for number in numbers.values()) and pc.mean(odd).as_py() < 0.5:
        row = pc.index(odd, True).as_py()
        stray = f"{table.where(row)} has the label {cells[row].as_py()[:60]!r} among numbers"
        if decimal == "," or normalized(table.names[column]) in SCORES:
            raise InputError(f"{stray}. Fix or empty that cell, or pass the right decimal=.")
        if not any(re.search("[|,; ]", value) for value in filled if value[0].isdigit()):
            table.notes.append(f"{stray}, so all of the labels were read as names.")
    if not is_text((lists := as_lists(cells, table)).type):
        return lists
    several = any(re.search("[|,;]", value) for value in filled)  # then an empty cell means no class
    names = [unicodedata.normalize("NFC", value).replace("\xa0", " ") or ("" if several else None) for value in values]
    return pa.array(names, pa.string()).take(pc.index_in(cells, distinct))


def _number(cell: str, decimal: str | None) -> float | None:
    if cell.casefold() in ("true", "false"):
        return float(cell.casefold() == "true")
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if decimal == ",":
        cell = cell.translate({ord(","): ".", ord("."): ","})
    if decimal and re.fullmatch(_THOUSANDS, cell):
        cell = cell.replace(",", "")
    return float(cell) if re.fullmatch(_NUMBER, cell) else None
