"""Read one file of any supported format as a table."""

from __future__ import annotations

import json
import re
from itertools import groupby, islice
from numbers import Integral
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from recipes.data import checks, decoding, delimited, limits
from recipes.data.builtin import squad_rows
from recipes.data.table import Table, counted, from_items
from recipes.errors import InputError, first_line, unknown

_JSON, _CONLL = (".json", ".jsonl", ".ndjson"), (".conll", ".bio", ".iob", ".iob2")
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet", *_JSON, *_CONLL)

# For each option, a pattern of the values that it takes, and those values in words.
_OPTIONS = {
    "encoding": ("(?s).*", "a string"),
    "delimiter": (r'[^"\r\n]|\\t|tab', "one character, such as ';', or 'tab'"),
    "decimal": ("[.,]", "'.' or ','"),
    "header": ("[0-9]+", "the header's line, counted from 1, or 0 if there is none"),
    "quoting": ("standard|none", "'standard' or 'none'"),
    "sheet": ("(?s).*", "a string or a number from 1"),
}
FILE_OPTIONS = tuple(_OPTIONS)


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """A value for every option. One that is None is detected from the file."""
    checked: dict[str, Any] = dict.fromkeys(FILE_OPTIONS)
    for name, value in options.items():
        if name not in _OPTIONS:
            raise unknown("argument", name, ("text", "text_pair", "label", *FILE_OPTIONS))
        if value is not None:
            pattern, accepted = _OPTIONS[name]
            number = name in ("header", "sheet") and isinstance(value, Integral) and not isinstance(value, bool)
            if not (number or isinstance(value, str)) or not re.fullmatch(pattern, str(value)):
                raise InputError(f"{name}={value!r} doesn't fit; pass {accepted}.")
            checked[name] = int(value) if name == "header" else str(value)
    return checked | {"delimiter": "\t"} if checked["delimiter"] in ("\\t", "tab") else checked


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, options: dict[str, Any], wanted: set[str]) -> Table:
    if suffix(path) not in (*SUFFIXES, "") and not options["delimiter"]:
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


def _read(path: Path, options: dict[str, Any], wanted: set[str]) -> Table:
    raw, name, kind = decoding.read_bytes(path), path.name, suffix(path)
    delimiter, header = options["delimiter"], options["header"]
    if kind in (".xlsx", ".xlsm") or raw.startswith(b"PK\3\4"):
        return delimited.read_workbook(raw, name, wanted, header, options["sheet"])
    if kind == ".parquet":
        return _parquet(raw, name)
    notes: list[str] = []
    raw = decoding.decode(raw, name, options["encoding"], notes)
    detect = not delimiter and header is None  # a .txt file may be CoNLL, a table or one text a line
    if kind in _JSON:
        table = _json(raw, name)
    elif kind in _CONLL or (kind != ".csv" and detect and _is_conll(raw)):
        table = _conll(raw, name)
    else:
        is_table = delimited.has_header(raw, wanted) if detect else delimiter or header
        if kind in (".csv", ".tsv") or is_table:
            table = delimited.read_delimited(raw, name, wanted, delimiter, header, options["quoting"])
        else:
            table = _text_lines(raw, name)
        notes += checks.mixed_line_ends(table, raw)
    table.notes[:0] = notes
    return table


def _text_lines(utf8: bytes, name: str) -> Table:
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
    file, batches, size = pq.ParquetFile(pa.BufferReader(raw)), [], 0
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    limits.check_rows(file.metadata.num_rows, name)
    limits.check_size(sum(group.total_byte_size for group in groups), name)
    limits.check_cells(sum(group.column(i).num_values for group in groups for i in range(group.num_columns)), name)
    for batch in file.iter_batches(1024):  # the recorded size counts a repeated value once
        limits.check_size(size := size + batch.nbytes, name)
        batches.append(batch)
    rows = pa.Table.from_batches(batches, file.schema_arrow)
    return Table(name, rows.column_names, rows.columns, range(1, len(rows) + 1), schema=rows.schema)


def _json(utf8: bytes, name: str) -> Table:
    limits.check_cells(sum(map(utf8.count, (b",", b"[", b"{"))), name)
    line = 0
    try:
        try:
            content = json.loads(utf8, strict=False) if utf8.strip() else []
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # which means JSON Lines, whatever the file's name
                raise
            items = {}
            for line, text in enumerate(decoding.lines(utf8), 1):
                if text.strip():
                    items[line] = json.loads(text, strict=False)
            return from_items(name, list(items.values()), list(items), "line")
    except json.JSONDecodeError as error:
        raise InputError(f"Line {line or error.lineno} of {name} is not JSON ({error.msg}). Fix it.") from error
    except RecursionError as error:
        whole = utf8.decode()
        line = line or decoding.line_after(whole[: limits.deep_bracket(whole)])
        raise limits.too_deep(f"Line {line} of {name}") from error
    if isinstance(content, dict):
        content = _json_records(content, name)
    if not isinstance(content, list):
        raise InputError(f"{name} holds one value, not rows. Save a list of records or of strings.")
    limits.check_rows(len(content), name)
    return from_items(name, content, range(1, len(content) + 1), "record")


def _json_records(content: dict[str, Any], name: str) -> list[Any]:
    """The records in a JSON object: SQuAD's, a wrapped list, columns, or the object itself."""
    values, data = list(content.values()), content.get("data")
    lists = [key for key, value in content.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if "data" in lists and "paragraphs" in content["data"][0]:
        return squad_rows(content, name)
    if isinstance(data, list) and "columns" in content and "data" not in lists:
        return [dict(zip(content["columns"], row, strict=True)) for row in data]
    if suffix(Path(name)) != ".json":
        return [content]
    if isinstance(data, dict) and all(isinstance(value, list) for value in data.values()):
        return _json_records(data, name)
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


def _is_conll(utf8: bytes) -> bool:
    """Whether a text file is CoNLL under another name: its lines all end in a BIO tag."""
    head = [line for line in islice(decoding.lines(utf8), 500) if line.strip() and not line.startswith("#")]
    tags = [found[1] for line in head if (found := re.search(r"\s(O|[BIES]-\S+)$", line.rstrip()[-100:]))]
    return "O" in tags and len(tags) == len(head)


def _conll(utf8: bytes, name: str) -> Table:
    """A word and its tag are a line's first and last columns, and an empty line ends a sentence."""
    sentences, tags, numbers = [], [], []
    comments, width, has_tabs = 0, 0, b"\t" in utf8
    for blank, group in groupby(enumerate(decoding.lines(utf8), 1), lambda item: not item[1].strip(" \t\r\n")):
        tokens = {}  # the cells of each line of this sentence, by the line's number
        for number, line in () if blank else group:
            cells = re.split(r" *\t[ \t]*" if "\t" in line.strip() else " +", line.strip(" \t\r\n"))
            if line.startswith("#") and (("\t" not in line and len(cells) != width) if has_tabs else " = " in line):
                comments += 1
            elif cells[0] != "-DOCSTART-":
                if len(cells) != (width := width or len(cells)):
                    raise InputError(f"Line {number} of {name} has {len(cells)} columns, not {width}. Fix that line.")
                tokens[number] = cells
        if tokens:
            numbers.append(min(tokens))
            sentences.append([cells[0] for cells in tokens.values()])
            tags.append([cells[-1] for cells in tokens.values()])
    columns = {"text": sentences} if width == 1 else {"text": sentences, "label": tags}
    notes = [f"Skipped {counted(comments, 'comment line')} in {name}."] if comments else []
    return Table(name, list(columns), list(columns.values()), numbers, "line", notes)
