"""Make a table into a ``Dataset`` with our columns, which carries its name and notes on what was left out."""

from __future__ import annotations

import ast
import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recipes.data import checks, columns, limits
from recipes.data.labels import as_lists, read_labels, refuse_spans
from recipes.data.table import Table, counted, is_list, is_text
from recipes.errors import InputError

_MARK = "recipes: "  # starts our lines in a Dataset's description, which select, shuffle and concatenation keep


def recorded(info: datasets.DatasetInfo, kind: str) -> list[str]:
    """The "name" or each "note" that ``standard`` recorded."""
    start = f"{_MARK}{kind} "
    lines = dict.fromkeys((info.description or "").split("\n"))
    return [json.loads(line.removeprefix(start)) for line in lines if line.startswith(start)]


def standard(
    table: Table,
    asked: dict[str, Any],
    decimal: str | None,
    name: str | None,
    given: datasets.Dataset | None = None,
    multi_label: bool = False,
) -> datasets.Dataset:
    """Keep the columns in use. Rows with a gap are dropped, unless they are those of a Dataset that was ``given``."""
    if not table.numbers:
        raise InputError(f"Nothing to load: {table.source} has no rows. Pass data with at least one in each split.")
    unlabelled = asked.get("label") is False
    asked = {ours: column for ours, column in asked.items() if column not in (None, "") and column is not False}
    several = isinstance(asked.get("label"), list | tuple)
    flags = [columns.find(table, "label", column) for column in asked.pop("label")] if several else []
    chosen = columns.choose(table, asked, released=given is not None, taken=flags, unlabelled=unlabelled)
    cells = {ours: _texts(table, i, ours) for ours, i in chosen.items() if ours != "label"}
    checks.refuse_fasttext(table, cells["text"])
    if "label" in chosen and "text_pair" not in chosen and not table.features:
        refuse_spans(table, chosen["label"])
    known = table.features or (datasets.Features.from_arrow_schema(table.schema) if table.schema else {})
    features = {}
    if flags:
        cells["label"] = _active(table, flags, decimal)
        features["label"] = datasets.List(datasets.ClassLabel(names=[table.names[i] for i in flags]))
    elif (answers := _answers(table, chosen, cells)) is not None:
        cells["label"] = answers
    elif "label" in chosen:
        labels, feature = read_labels(table, chosen["label"], decimal), known.get(table.names[chosen["label"]])
        if isinstance(feature, datasets.ClassLabel) and given is None:
            labels = pc.if_else(pc.less(labels, 0), None, labels)  # the hub's mark for a hidden label
        if given is None and labels.null_count == len(labels):
            table.notes.append(f"The label column of {table.source} is empty, so its rows are unlabelled.")
        else:
            blanks = multi_label and labels.null_count and not is_list(labels.type) and not feature
            cells["label"] = labels.cast(pa.string()).fill_null("") if blanks else labels
            features = {"label": feature} if feature and not isinstance(feature, datasets.Value) else {}

    keep = np.ones(len(table.numbers), bool)
    for ours, values in cells.items():
        gaps = pc.is_null(values, nan_is_null=True).to_numpy()
        if given is None and ours != "label":
            sizes = (
                pc.list_value_length if is_list(values.type) else lambda v: pc.utf8_length(pc.utf8_trim_whitespace(v))
            )
            gaps = sizes(values).fill_null(0).to_numpy() == 0
        if given is not None and gaps.any():
            theirs = table.names[chosen[ours]] if ours in chosen else ours
            raise InputError(
                f"{table.where(int(gaps.argmax()))} has no {theirs!r}. Fill it in or filter such rows out."
            )
        if (gaps := gaps & keep).any():
            table.notes.append(
                f"Dropped {counted(int(gaps.sum()), 'row')} with no {ours} from {table.source}, "
                f"starting at {table.unit} {table.numbers[gaps.argmax()]}."
            )
            keep &= ~gaps
        if given is None and is_text(values.type):
            long = pc.index(pc.greater(pc.utf8_length(values), limits.MAX_CELL), True).as_py()
            if long >= 0:
                raise limits.too_long(table.where(long))
    if not keep.any():
        raise InputError(f"No row of {table.source} is whole. {table.notes[-1]} Choose columns with text= or label=.")
    _check_tags(table, cells, keep)
    if given is None:
        table.notes += checks.about_rows(table, [*chosen.values(), *flags], cells["text"], keep)

    rows = pa.table(cells) if keep.all() else pa.table(cells).filter(keep)
    info = datasets.DatasetInfo() if given is None else given.info.copy()
    info.features = datasets.Features(datasets.Features.from_arrow_schema(rows.schema) | features)
    info.description = "\n".join(
        filter(None, [info.description, *_lines("name", [name]), *_lines("note", table.notes)])
    )
    # Left to itself, a Dataset makes its fingerprint from a copy of every row.
    return datasets.Dataset(rows, info, getattr(given, "split", None), fingerprint=uuid.uuid4().hex[:16])


def _lines(kind: str, values: Iterable[str | None]) -> list[str]:
    return [f"{_MARK}{kind} {json.dumps(value)}" for value in values if value]


def _texts(table: Table, column: int, ours: str) -> pa.ChunkedArray:
    cells = table.cells(column)
    if cells.null_count == len(cells) or str(cells.type) == "string_view":
        return cells.cast(pa.string())
    if is_text(cells.type) and table.features is None and columns.plain(table.names[column]) in columns.WORDS:
        cells = as_lists(cells, table)
    if not is_text(cells.type) and not (ours == "text" and is_list(cells.type) and is_text(cells.type.value_type)):
        raise InputError(f"The column {table.names[column]!r} holds {cells.type}, not text. Name another with {ours}=.")
    return cells


def _answers(table: Table, chosen: dict[str, int], cells: dict[str, pa.ChunkedArray]) -> pa.ChunkedArray | None:
    """Labels that are texts found in the contexts, as in a spreadsheet of questions, in the form of SQuAD's answers."""
    if (
        not {"label", "text_pair"} <= chosen.keys()
        or columns.plain(table.names[chosen["label"]]) not in columns.ANSWERS
    ):
        return None
    found = []
    for cell in table.cells(chosen["label"]).to_pylist():
        if isinstance(cell, str) and cell.startswith(("[", "{")):  # as pandas writes a list or a record
            with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                written = ast.literal_eval(cell)
                cell = written["text"] if isinstance(written, dict) else written
        texts = cell if isinstance(cell, list) else [cell]
        if any(isinstance(text, dict) for text in texts):
            return None
        found.append([str(text).strip() for text in texts if text is not None and str(text).strip()])
    starts = [
        [(context or "").find(text) for text in texts]
        for texts, context in zip(found, cells["text_pair"].to_pylist(), strict=True)
    ]
    if sum(max(row, default=-1) >= 0 for row in starts) < 0.8 * max(1, sum(map(bool, found))):
        return None  # classes, such as yes and no
    records = [
        {"text": texts, "answer_start": row} if texts else None for texts, row in zip(found, starts, strict=True)
    ]
    return pa.chunked_array([pa.array(records)])


def _active(table: Table, flags: list[int], decimal: str | None) -> pa.ChunkedArray:
    """For each row, which of these 0/1 columns hold a 1. A row with a gap in any has no label."""
    if len({table.names[i] for i in flags}) < len(flags):
        raise InputError("label= lists a column twice. Give one column for each class.")
    marks = [read_labels(table, i, decimal).to_pylist() for i in flags]
    for i, values in zip(flags, marks, strict=True):
        if odd := [row for row, value in enumerate(values) if value not in (0, 1, "0", "1", None)]:
            raise InputError(
                f"{table.where(odd[0])} has {values[odd[0]]!r} in {table.names[i]!r}. "
                "Columns that label= lists must hold 0 or 1."
            )
    rows = [None if None in row else [i for i, on in enumerate(row) if int(on)] for row in zip(*marks, strict=True)]
    return pa.chunked_array([pa.array(rows, pa.list_(pa.int64()))])


def _check_tags(table: Table, cells: dict[str, pa.ChunkedArray], keep: np.ndarray) -> None:
    if is_list(cells["text"].type) and "label" in cells and is_list(cells["label"].type):
        words, tags = (pc.list_value_length(cells[ours]).fill_null(0).to_numpy() for ours in ("text", "label"))
        if (odd := np.flatnonzero((words != tags) & keep)).size:
            raise InputError(
                f"{table.where(odd[0])} has {counted(words[odd[0]], 'word')} but {counted(tags[odd[0]], 'tag')}. "
                "Give each word one tag."
            )
