"""Look for signs that a file was misread, such as a cut text or a label inside the text. No row is changed."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recipes.data import decoding
from recipes.data.table import Table, counted, filled_cells, is_text
from recipes.errors import InputError

_SUMMARY = (
    r"(?i)\W*((grand|sub)\W?)?(totals?|sum|summe|gesamt|average|mean|count)(\W+(rows|records|count|\w+:))?[\W\d]*"
)
_CLASS = r"-?\d{1,3}(?:\.\d+)?|(?i:pos(?:itive)?|neg(?:ative)?|neutral|spam|ham)"
_LABEL_AT = {  # what looks like a label at each end of a line
    "start": rf"^([\w.+\"'-]+ ?[,;|@:]|\[[\w -]+\]|(?:{_CLASS}) )",
    "end": rf"([,;|@:#] ?[\w+\"'-]+(?:\.\d+)?|\[[\w -]+\]| (?:{_CLASS}))$",
}


def refuse_fasttext(table: Table, texts: pa.ChunkedArray) -> None:
    if is_text(texts.type) and (pc.mean(marked := pc.match_substring(texts, "__label__")).as_py() or 0) > 0.5:
        raise InputError(
            f"{table.where(pc.index(marked, True).as_py())} has its label inside the text, after fastText's "
            "__label__, and that format is not read. Put the texts and the labels in columns named text and label."
        )


def mixed_line_ends(table: Table, utf8: bytes) -> Iterator[str]:
    """Where other rows end in a line feed, a bare carriage return may belong to a text."""
    if re.search(rb"\r(?!\r?\n)", utf8):
        starts = set(table.numbers)
        ends = {line: text[-1] for line, text in enumerate(decoding.lines(utf8), 1) if line + 1 in starts}
        bare = [line for line, end in ends.items() if end == "\r"]
        if bare and (len(bare) < len(ends) or utf8.endswith(b"\n")):
            yield (
                f"Line {bare[0]} of {table.source} ends in a bare carriage return, which was taken for the end of a "
                "row. If it is inside a text, remove it, or save that text in quote marks in a CSV file."
            )


def about_rows(table: Table, used: list[int], texts: pa.ChunkedArray, keep: np.ndarray) -> Iterator[str]:
    """Notes on the rows that are kept. ``used`` holds the positions of the columns that were read."""
    yield from _summary_rows(table, used, keep)
    yield from _unnamed_cells(table, used)
    if short := [row for row in table.short if keep[row]]:
        yield (
            f"{table.where(short[0])} has fewer cells than there are columns ({counted(len(short), 'such row')}). "
            "If a line break or a delimiter cuts a text, put quote marks round that text."
        )
    if is_text(texts.type):
        if (row := pc.index(pc.match_substring(texts, "__label__"), True).as_py()) >= 0:
            yield f"{table.where(row)} has __label__ in its text. If that is a label, move it to a column of labels."
        if len(table.names) == 1 and table.unit == "line":
            yield from _unsplit_lines(table, texts, np.flatnonzero(keep))


def _summary_rows(table: Table, used: list[int], keep: np.ndarray) -> Iterator[str]:
    """A spreadsheet's last rows may add up the others. A class called "average" is no such sign: it recurs."""
    for column in dict.fromkeys([0, *used]):
        cells = table.columns[column]
        if isinstance(cells, list):
            for row in range(len(cells))[-3:]:
                cell = cells[row]
                named = keep[row] and isinstance(cell, str) and len(cell) < 60 and re.fullmatch(_SUMMARY, cell)
                if named and sum(isinstance(other, str) and other == cell for other in cells) == 1:
                    yield (
                        f"{table.where(row)} says {cell!r} and was read as an example. "
                        "If it sums up the other rows, delete it."
                    )
                    return


def _unnamed_cells(table: Table, used: list[int]) -> Iterator[str]:
    """A delimiter in a text that has no quote marks pushes the rest of the row into a column with no name."""
    unnamed = [name == str(number) for number, name in enumerate(table.names, 1)]
    if all(unnamed):
        return
    for column in range(min(used) + 1, len(unnamed)):
        if unnamed[column] and column not in used:
            for row, cell in filled_cells(table.columns[column]):
                if isinstance(cell, str) and cell.strip():
                    yield (
                        f"{table.where(row)} has {cell[:40]!r} in column {column + 1}, which has no name and was not "
                        "read. If that is a part of a text, join the cells, or in a CSV file put quote marks round it."
                    )
                    return


def _unsplit_lines(table: Table, texts: pa.ChunkedArray, kept: np.ndarray) -> Iterator[str]:
    """Lines that were each read as one text, though they look like several cells."""
    rows = kept[:: max(1, len(kept) // 1000)]
    lines = [text.strip() for text in texts.take(rows).to_pylist()]

    def note(signs: list[bool], sign: str, fix: str) -> str:
        return f"{table.where(rows[signs.index(True)])} {sign}, and each line was read as one text. {fix}"

    if np.mean(tabs := ["\t" in line for line in lines]) >= 0.5:
        yield note(tabs, "has a tab", "If tabs divide columns, pass delimiter='tab'.")
    elif np.mean(records := [line.startswith('{"') for line in lines]) >= 0.5:
        yield note(records, "looks like JSON", "If it is, end the file's name in .jsonl.")
    else:
        for edge, pattern in _LABEL_AT.items():
            found = [re.search(pattern, line[:80] if edge == "start" else line[-80:]) for line in lines]
            labels = [one[1] for one in found if one]
            if len(labels) >= 0.8 * len(lines) and len(set(labels)) < 0.7 * len(labels):
                sign = f"has {labels[0]!r} at its {edge}, much as the others do"
                fix = "If that is a label, pass delimiter= and label=, or save it in a column of its own."
                yield note(list(map(bool, found)), sign, fix)
                return
