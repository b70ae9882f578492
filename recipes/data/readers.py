"""Read one file of any supported format as a table."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, fields
from itertools import groupby, islice
from numbers import Integral
from pathlib import Path
from typing import Any

import pyarrow as pa

from recipes.data import checks, decoding, delimited, limits, squad
from recipes.data.table import Table, counted, from_items
from recipes.errors import InputError, first_line, unknown

_JSON, _CONLL = (".json", ".jsonl", ".ndjson"), (".conll", ".bio", ".iob", ".iob2")
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet", *_JSON, *_CONLL)


@dataclass(frozen=True)
class FileOptions:
    """What settles a file that can be read in more than one way. None is found from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    quoting: str | None = None
    sheet: str | int | None = None

    @classmethod
    def checked(cls, options: dict[str, Any]) -> FileOptions:
        for name in options.keys() - FILE_OPTIONS:
            raise unknown("argument", name, ("text", "text_pair", "label", *FILE_OPTIONS))
        for name, value in options.items():
            numbered = name in ("header", "sheet")
            if isinstance(value, bool) or not isinstance(value, (str | Integral | None) if numbered else (str | None)):
                fix = {"header": "the header's line, counted from 1, or 0 if there is none"}.get(name, "a string")
                raise InputError(
                    f"{name}={value!r} doesn't fit; pass {fix}{' or a number from 1' * (name == 'sheet')}."
                )
        given = {name: str(value) for name, value in options.items() if value is not None}
        if given.get("delimiter") in ("\\t", "tab"):
            given["delimiter"] = "\t"
        for name, pattern, fix in (
            ("delimiter", r'[^"\r\n]', "one character, such as ';', or 'tab'"),
            ("decimal", "[.,]", "'.' or ','"),
            ("header", "[0-9]+", "the header's line, counted from 1, or 0 if there is none"),
            ("quoting", "standard|none", "'standard' or 'none'"),
        ):
            if name in given and not re.fullmatch(pattern, given[name]):
                raise InputError(f"{name}={options[name]!r} doesn't fit; pass {fix}.")
        header = given.pop("header", None)
        return cls(header=None if header is None else int(header), **given)


FILE_OPTIONS = tuple(field.name for field in fields(FileOptions))


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, options: FileOptions, wanted: set[str]) -> Table:
    if suffix(path) not in (*SUFFIXES, "") and not options.delimiter:
        raise InputError(
            f"Can't tell the format of {path.name}. Save it as one of {', '.join(SUFFIXES)}, or pass delimiter= if it "
            "is delimited text."
        )
    try:
        return _read(path, options, wanted)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # the libraries for gzip, zip, XML and Parquet each have errors of their own
        raise InputError(
            f"Can't read {path.name} ({first_line(error)}). Check that it is whole, readable, has no password and is "
            "of the format that its name says."
        ) from error


def _read(path: Path, options: FileOptions, wanted: set[str]) -> Table:
    raw, name, kind = decoding.read_bytes(path), path.name, suffix(path)
    if kind in (".xlsx", ".xlsm") or raw.startswith(b"PK\3\4"):
        return delimited.read_workbook(raw, name, wanted, options.header, options.sheet)
    if kind == ".parquet":
        return _parquet(raw, name)
    notes: list[str] = []
    raw = decoding.decode(raw, name, options.encoding, notes)
    told = options.delimiter or options.header is not None
    if kind in _JSON:
        table = _json(raw, name)
    elif kind in _CONLL or (kind != ".csv" and not told and _is_tagged(raw)):
        table = _conll(raw, name)
    elif (
        kind in (".csv", ".tsv")
        or options.delimiter
        or options.header
        or (not told and delimited.has_header(raw, wanted))
    ):
        table = delimited.read_delimited(raw, name, wanted, options.delimiter, options.header, options.quoting)
        notes += checks.mixed_line_ends(table, raw)
    else:
        table = _plain(raw, name)
        notes += checks.mixed_line_ends(table, raw)
    table.notes[:0] = notes
    return table


def _plain(utf8: bytes, name: str) -> Table:
    texts, stripped = [], []
    for number, line in enumerate(decoding.lines(utf8), 1):
        texts.append(text := line.strip())
        if text and text != line.rstrip("\r\n"):
            stripped.append(number)
    table = Table(name, ["text"], [texts], range(1, len(texts) + 1), "line")
    if stripped:
        table.notes.append(
            f"Stripped the spaces round {counted(len(stripped), 'text')} in {name}, starting at line {stripped[0]}; "
            "a CSV or JSON Lines file keeps them."
        )
    return table


def _parquet(raw: bytes, name: str) -> Table:
    import pyarrow.parquet as pq

    file, batches, size = pq.ParquetFile(pa.BufferReader(raw)), [], 0
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    limits.check_rows(file.metadata.num_rows, name)
    limits.check_size(sum(group.total_byte_size for group in groups), name)
    limits.check_cells(sum(group.column(i).num_values for group in groups for i in range(group.num_columns)), name)
    for batch in file.iter_batches(1024):  # the recorded size counts a repeated value once
        limits.check_size(size := size + batch.nbytes, name)
        batches.append(batch)
    rows = pa.Table.from_batches(batches, file.schema_arrow)
    table = Table(name, rows.column_names, rows.columns, range(1, len(rows) + 1))
    table.schema = rows.schema
    return table


def _json(utf8: bytes, name: str) -> Table:
    limits.check_cells(sum(map(utf8.count, (b",", b"[", b"{"))), name)
    line = 0
    try:
        try:
            content = json.loads(utf8, strict=False) if utf8.strip() else []
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            items = {}
            for line, text in enumerate(decoding.lines(utf8), 1):
                if text.strip():
                    items[line] = json.loads(text, strict=False)
            return from_items(name, list(items.values()), list(items), "line")
    except json.JSONDecodeError as error:
        raise InputError(f"Line {line or error.lineno} of {name} is not JSON ({error.msg}). Mend it.") from error
    except RecursionError as error:
        whole = utf8.decode()
        line = line or decoding.line_after(whole[: limits.deep_bracket(whole)])
        raise limits.too_deep(f"Line {line} of {name}") from error
    if isinstance(content, dict):
        content = _unwrapped(content, name)
    if not isinstance(content, list):
        raise InputError(f"{name} holds one value, not rows. Save a list of records or of strings.")
    limits.check_rows(len(content), name)
    return from_items(name, content, range(1, len(content) + 1), "record")


def _unwrapped(content: dict[str, Any], name: str) -> list[Any]:
    """The records in a JSON object: SQuAD's, a wrapped list, columns, or the object itself."""
    values, data = list(content.values()), content.get("data")
    lists = [key for key, value in content.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if "data" in lists and "paragraphs" in content["data"][0]:
        return squad.records(content, name)
    if isinstance(data, list) and "columns" in content and "data" not in lists:
        return [dict(zip(content["columns"], row, strict=True)) for row in data]
    if suffix(Path(name)) != ".json":
        return [content]
    if isinstance(data, dict) and all(isinstance(value, list) for value in data.values()):
        return _unwrapped(data, name)
    if lists and "answers" not in lists and (data is None or "data" not in lists):
        if len(lists) > 1:
            raise InputError(f"{name} has rows under each of {lists}. Save each as a file of its own.")
        return content[lists[0]]
    if isinstance(data, list):
        return data
    if all(isinstance(value, list) for value in values):
        if len(lengths := set(map(len, values))) > 1:
            raise InputError(f"The columns of {name} have the lengths {sorted(lengths)}. Make them equally long.")
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(value, dict) for value in values):  # pandas' default, by column and then by row number
        rows = dict.fromkeys(row for value in values for row in value)
        return [{key: content[key].get(row) for key in content} for row in rows] if "".join(rows).isdigit() else values
    return [content]


def _is_tagged(utf8: bytes) -> bool:
    """Whether a text file is CoNLL under another name: its lines all end in a BIO tag."""
    head = [line for line in islice(decoding.lines(utf8), 500) if line.strip() and not line.startswith("#")]
    tags = [found[1] for line in head if (found := re.search(r"\s(O|[BIES]-\S+)$", line.rstrip()[-100:]))]
    return "O" in tags and len(tags) == len(head)


def _conll(utf8: bytes, name: str) -> Table:
    """A word and its tag are a line's first and last columns, and an empty line ends a sentence."""
    table, numbers, comments, tabs, width = (
        Table(name, ["text", "label"], [[], []], [], "line"),
        [],
        0,
        b"\t" in utf8,
        0,
    )
    for blank, group in groupby(enumerate(decoding.lines(utf8), 1), lambda item: not item[1].strip(" \t\r\n")):
        words: list[str] = []
        tags = []
        for number, line in () if blank else group:
            cells = re.split(r" *\t[ \t]*" if "\t" in line.strip() else " +", line.strip(" \t\r\n"))
            if line.startswith("#") and (("\t" not in line and len(cells) != width) if tabs else " = " in line):
                comments += 1
            elif cells[0] != "-DOCSTART-":
                if len(cells) != (width := width or len(cells)):
                    raise InputError(f"Line {number} of {name} has {len(cells)} columns, not {width}. Mend that line.")
                numbers += [number] * (not words)
                words.append(cells[0])
                tags.append(cells[-1])
        if words:
            table.columns[0].append(words)
            table.columns[1].append(tags)
    table.numbers = numbers
    table.notes += [f"Skipped {counted(comments, 'comment line')} in {name}."] * bool(comments)
    if width == 1:
        del table.names[1], table.columns[1]
    return table
