"""Read CSV files and workbooks: find the delimiter, the header row and the meaning of quote marks.

The ``csv`` module and openpyxl do the parsing. pandas' readers are not used, because they don't say which line a row
came from, pad short rows silently, and fill every row out to a stray cell far to the right.
``wanted`` holds the column names that the caller asked for, which mark the header as the usual names do.
"""

from __future__ import annotations

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, count, dropwhile, islice, repeat
from operator import is_not
from statistics import multimode
from typing import Any, TypeAlias

from recipes.data import decoding, limits
from recipes.data.columns import USUAL_NAMES, normalized
from recipes.data.table import Table, counted, filled_cells
from recipes.errors import InputError, unknown

Record: TypeAlias = tuple[int, list[str]]  # the line that a row starts on, and its cells

HEAD_ROWS = 50  # rows that are searched for the header
DENSE_COLUMNS = 64  # columns after this many are stored as sparse ones


class _ParseError(InputError):
    """The rows don't parse this way, though they may with other quoting."""


def read_delimited(
    utf8: bytes, name: str, wanted: set[str], delimiter: str | None, header: int | None, quoting: str | None
) -> Table:
    limit = csv.field_size_limit(limits.MAX_CELL)
    try:
        limits.check_cells(max(utf8.count(mark.encode()) for mark in delimiter or ",\t;|"), name)
        delimiter = delimiter or _find_delimiter(utf8, name, wanted, header)
        head = _head(utf8, name, delimiter, header)
        first, names, notes = _header(head, name, wanted, header)
        spaced = len(names) > 1 and all(cell.startswith(" ") for cell in names[1:])
        if spaced:
            notes.append(f"Spaces after each delimiter in {name} were skipped, since its header has them too.")

        def read(how: int, exact: bool) -> Table:
            records = _records(utf8, name, first, delimiter=delimiter, quoting=how, skipinitialspace=spaced)
            table = _table(records, name, "line", bool(names), _width(head), len(names) or _width(head), exact)
            table.delimiter, table.notes = delimiter, notes + table.notes
            return table

        if quoting or b'"' not in utf8:
            return read(csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL, False)
        return _choose_quoting(read)
    finally:
        csv.field_size_limit(limit)


def _choose_quoting(read: Callable[[int, bool], Table]) -> Table:
    """Quote marks may enclose cells, as in CSV, or be plain text, as in many TSV files. Try both readings."""

    def without_quoting() -> Table | None:
        try:
            return read(csv.QUOTE_NONE, True)
        except _ParseError:
            return None

    try:
        table = read(csv.QUOTE_MINIMAL, False)
    except _ParseError:
        if not (unquoted := without_quoting()) or any('"' in cell for cell in unquoted.names):
            raise
        unquoted.notes.append(f"Quote marks in {unquoted.source} don't pair up as in CSV, so they were read as text.")
        return unquoted
    multiline = {row for column in table.columns for row, cell in filled_cells(column) if "\n" in cell or "\r" in cell}
    if multiline:
        if (unquoted := without_quoting()) and len(unquoted.names) > 1:
            raise InputError(
                f"{table.where(min(multiline))} opens a quote that closes on a later line, but each line is also a "
                "whole row. Pass quoting='none' if quote marks are plain text, or quoting='standard' if the cell spans "
                "lines."
            )
        rows = counted(len(multiline), "row")
        table.notes.append(f"Quote marks join several lines into one cell in {rows} of {table.source}.")
    elif table.delimiter == "\t" and (unquoted := without_quoting()):
        # A program that quotes cells would have quoted every cell that has a quote mark in it.
        stray = any('"' in cell and cell[0] != '"' for column in unquoted.columns for _, cell in filled_cells(column))
        if stray and unquoted.names == table.names:
            return unquoted
    return table


def _find_delimiter(utf8: bytes, name: str, wanted: set[str], header: int | None) -> str:
    """The delimiter that shows the most known names in one row, or else that divides the rows most evenly.

    ``csv.Sniffer`` knows no column names, and is misled by title lines and by commas in the texts.
    """

    def score(delimiter: str) -> tuple[float, ...]:
        head = [record for record in _head(utf8, name, delimiter, header) if record[0] >= (header or 0)]
        width = _width(head)
        even = sum(len(cells) == width for _, cells in head) / max(1, len(head))
        known = [(_known(cells, head, wanted), len(cells) > 1) for _, cells in head if header != 0]
        most, several = max(known, default=(0, False))
        return most, bool(most) and several, even * (width > 1 and even > 0.6), width == 1 and even == 1

    return max("\t,;|" if ".tsv" in name.lower() else ",\t;|", key=score)


def has_header(utf8: bytes, wanted: set[str]) -> bool:
    """Whether a text file starts like a table, as a spreadsheet's "Unicode text" does."""
    first = next((line for line in decoding.lines(utf8[:10_000].decode(errors="ignore").encode()) if line.strip()), "")
    cells = [normalized(cell) for cell in re.split("[\t,;|]", first)]
    return sum(cell in USUAL_NAMES | wanted for cell in cells) > (len(cells) > 1 and "\t" not in first)


def read_workbook(raw: bytes, name: str, wanted: set[str], header: int | None, sheet: str | int | None) -> Table:
    import openpyxl

    limits.check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(raw)).infolist()), name)
    sheets = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True).worksheets
    titles = [one.title for one in sheets]
    heads = [_first_rows(_cells(one, name), header) for one in sheets]
    filled = [i for i, one in enumerate(sheets) if heads[i] and one.sheet_state == "visible"]
    if sheet is None:
        found = [i for i in filled if any(_known(cells, heads[i], wanted) for _, cells in heads[i])] or filled or [0]
        if len(found) > 1:
            raise InputError(f"{name} has rows in the sheets {[titles[i] for i in found]}. Choose one with sheet=.")
    else:
        found = [i for i, title in enumerate(titles) if title.strip().casefold() == str(sheet).strip().casefold()]
        if not (found := found or [i for i in range(len(titles)) if str(i + 1) == str(sheet)]):
            raise unknown("sheet", sheet, titles)
    first, names, notes = _header(heads[found[0]], name, wanted, header)
    if sheet is None and len(filled) > 1:
        notes.append(f"Only the sheet {titles[found[0]]!r} of {name} was read; sheet= chooses another.")
    records = dropwhile(lambda record: record[0] < first, _cells(sheets[found[0]], name))
    table = _table(records, name, "row", bool(names), _width(heads[found[0]]))
    table.notes[:0] = notes
    return table


def _cells(sheet: Any, name: str) -> Iterator[Record]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the rows short
    size = 0
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        filled = list(compress(count(), map(is_not, row, repeat(None))))
        cells = [""] * (filled[-1] + 1 if filled else 0)
        for column in filled:
            cells[column] = text = str(row[column])
            if "_x" in text:  # an escaped emoji is two surrogates
                cells[column] = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            size += len(text)  # the file holds a repeated text once
        limits.check_size(size, name)
        limits.check_rows(number, name)
        yield number, cells


def _records(utf8: bytes, name: str, first: int, strict: bool = True, **dialect: Any) -> Iterator[Record]:
    reader, line = csv.reader(islice(decoding.lines(utf8), first - 1, None), strict=strict, **dialect), first
    try:
        for cells in reader:
            if len(cells) > limits.MAX_COLUMNS:
                raise limits.too_wide(f"Line {line} of {name}")
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if not strict:
            return
        if "limit" in str(error) and first + reader.line_num == line + 1:
            raise limits.too_long(f"Line {line} of {name}") from error
        raise _ParseError(
            f"Line {line} of {name} opens a quote that doesn't close at the end of a cell. Fix that line, or pass "
            "quoting='none' if quote marks are plain text."
        ) from error


def _head(utf8: bytes, name: str, delimiter: str, header: int | None) -> list[Record]:
    quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    return _first_rows(_records(utf8, name, 1, strict=False, delimiter=delimiter, quoting=quoting), header)


def _first_rows(records: Iterator[Record], header: int | None) -> list[Record]:
    return list(islice((record for record in records if "".join(record[1]).strip()), HEAD_ROWS + (header or 0)))


def _width(head: list[Record]) -> int:
    """The number of cells that most rows have."""
    return max(multimode(len(cells) for _, cells in head), default=1)


def _recurs(cells: list[str], column: int, head: list[Record]) -> bool:
    return any(other[column : column + 1] == [cells[column]] and other != cells for _, other in head)


def _known(cells: list[str], head: list[Record], wanted: set[str]) -> int:
    """How many of a row's cells are names of columns. A class called "question" is not: it recurs below."""
    names = USUAL_NAMES | wanted
    return sum(
        0 < len(cell) < 200 and normalized(cell) in names and not _recurs(cells, i, head)
        for i, cell in enumerate(cells)
    )


def _header(head: list[Record], name: str, wanted: set[str], header: int | None) -> tuple[int, list[str], list[str]]:
    """The line that the table starts on, the names there (none if it is a row of data), and notes."""
    if header == 0 or not head:
        return 1, [], []
    notes = []
    if header:
        if header not in dict(head):
            raise InputError(f"header={header}, but {name} has no names on that line. Count from 1; 0 means none.")
        first, names = header, dict(head)[header]
    else:
        filled = {line: sum(bool(cell.strip()) for cell in cells) for line, cells in head}
        usual = sorted(filled.values())[len(head) // 2]
        # A lone first cell above wider rows is a title, even if it reads "Feedback".
        rows = [(line, cells) for line, cells in head if filled[line] >= min(usual, 2) or not cells[0].strip()]
        first, names = max(rows, key=lambda record: (_known(record[1], head, wanted), filled[record[0]] >= usual))
        # One known name, under rows as full as its own, is more likely a short text.
        above = sum(cells >= filled[first] for line, cells in filled.items() if line < first)
        if _known(names, head, wanted) < 1 + (above > 2):
            first, names = next(record for record in head if filled[record[0]] >= min(usual, 2))
            if any(re.fullmatch(r"[-\d.,]+|.* .*[.!?]", cell.strip()) for cell in names) or any(
                cell and _recurs(names, i, head) for i, cell in enumerate(names)
            ):
                return 1, [], [f"{name} seems to have no header; if it has one, pass its line as header=."]
            notes.append(f"Line {first} of {name} was taken as its header; if it is a row, pass header=0.")
    if titles := sum(line < first for line, _ in head):
        notes.append(f"Skipped {counted(titles, 'title line')} above the header of {name}.")
    return first, names, notes


def _table(
    records: Iterator[Record], name: str, unit: str, headed: bool, usual: int, width: int = 0, exact: bool = False
) -> Table:
    """Gather the records into columns. ``usual`` is how many cells most rows have.

    No row may have more than ``width`` cells, nor with ``exact`` fewer. A workbook, whose rows vary, has no ``width``.
    """
    names = next(records, (0, []))[1] if headed else []
    named = max((i for i, cell in enumerate(names, 1) if cell.strip()), default=width)
    n_dense = min(usual, width or usual, DENSE_COLUMNS)
    dense: list[str] = []  # the first n_dense cells of each row, end to end
    sparse: dict[int, dict[int, str]] = defaultdict(dict)
    numbers: list[int] = []
    notes: list[str] = []
    short = []
    for line, cells in _data_rows(records, names, usual, name, unit, notes):
        if width and len(cells) != width:
            if any(map(str.strip, cells[width:])) or (exact and len(cells) < width):
                raise _ParseError(
                    f"Line {line} of {name} has {len(cells)} cells, not {width}. Put quote marks round any text "
                    "that holds the delimiter, or pass the right delimiter=, header= or quoting=."
                )
            if len(cells) < named:
                short.append(len(numbers))
            del cells[width:]
        if len(cells) != n_dense:
            for column in compress(count(n_dense), cells[n_dense:]):
                sparse[column][len(numbers)] = cells[column]
            cells = cells[:n_dense] + [""] * (n_dense - len(cells))
        dense += cells
        numbers.append(line)
    width = max(width, len(names), n_dense, max(sparse, default=-1) + 1)
    names = [cell.strip() or str(i) for i, cell in enumerate(names + [""] * (width - len(names)), 1)]
    columns = [dense[i::n_dense] if i < n_dense else sparse[i] for i in range(width)]
    return Table(name, names, columns, numbers, unit, notes, short=short, missing="")


def _data_rows(
    records: Iterator[Record], names: list[str], usual: int, name: str, unit: str, notes: list[str]
) -> Iterator[Record]:
    """The records, without empty rows and the copies of the header that joined files have. Adds to ``notes``."""
    header = [cell.strip().lower() for cell in names if cell.strip()]
    header_cells = {*header, *USUAL_NAMES, ""} if header else set()
    skipped = {"empty row": 0, "repeated header": 0}
    for line, cells in records:
        if not any(map(str.strip, cells)):
            skipped["empty row"] += 1
            continue
        if cells[0].strip().lower() in header_cells:
            found = [cell.strip().lower() for cell in cells if cell.strip()]
            if found == header and max(len(names), usual) > 1:
                skipped["repeated header"] += 1
                continue
            if not notes and (found == header or (len(set(found)) > 1 and header_cells.issuperset(found))):
                notes.append(
                    f"{unit.capitalize()} {line} of {name} looks like a header and was read as a row. If files were "
                    "joined there, give them the same columns in the same order, and delete it."
                )
        yield line, cells
    notes += [f"Skipped {counted(rows, what)} in {name}." for what, rows in skipped.items() if rows]
