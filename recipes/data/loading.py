"""Resolve what the caller gave as ``data`` to rows."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from recipes.data import glue, squad
from recipes.errors import InputError, first_line, unknown
from recipes.progress import waiting

Data: TypeAlias = str | list[str] | list[dict[str, Any]] | datasets.Dataset | datasets.DatasetDict

NAMES = (*glue.GLUE, "squad", "sample")
_HELD_OUT = ("validation", "valid", "val", "dev", "test")  # the first of these that a DatasetDict has
_OWN_ROWS = "For your own rows, pass a datasets.Dataset from Python: see its from_csv, from_pandas and from_dict."


class DataUnavailable(InputError):
    """The name is right, but neither ``RECIPES_DATA`` nor the hub has the rows."""


def load_data(
    data: Data, *, text: str | None = None, text_pair: str | None = None, label: str | None = None
) -> datasets.DatasetDict:
    """Rows with the columns ``text``, ``text_pair`` (pair tasks) and ``label`` (absent for unlabelled text).

    A GLUE name, ``"squad"`` or ``"sample"`` gives the splits ``train`` and ``validation``. The first two are looked up
    in the folder that ``RECIPES_DATA`` names, then on the Hugging Face hub. A ``Dataset``, a list of dicts or a list of
    strings gives one ``train`` split, and ``text``, ``text_pair`` and ``label`` say which of its columns to use. For
    question answering, those are the question, the context and the answers, and SQuAD's names for them are known.
    """
    if isinstance(data, str | os.PathLike):
        if text or text_pair or label:
            raise InputError(f"text=, text_pair= and label= name the columns of a Dataset; drop them for {data!r}.")
        return _named(os.fspath(data))
    if isinstance(data, list | tuple) and all(isinstance(item, str) for item in data):
        data = datasets.Dataset.from_dict({"text": list(data)})
    if isinstance(data, list | tuple) and all(isinstance(item, dict) for item in data):
        data = _from_dicts(data)
    if isinstance(data, datasets.Dataset):
        data = {"train": data}
    if not isinstance(data, dict) or not all(isinstance(rows, datasets.Dataset) for rows in data.values()):
        raise InputError(
            f"data is a {type(data).__name__}. Pass a name such as 'sst2', or a list of single strings or of dicts. "
            f"{_OWN_ROWS}"
        )
    held_out = next((split for split in _HELD_OUT if split in data), "validation")
    splits = {ours: theirs for ours, theirs in (("train", "train"), ("validation", held_out)) if theirs in data}
    if len(splits) < min(2, max(1, len(data))):
        raise InputError(f"data has the splits {list(data)}. Name them 'train' and 'validation', or pass one of them.")
    columns = {"text": text, "text_pair": text_pair, "label": label}
    return datasets.DatasetDict({ours: _standard(data[theirs], theirs, columns) for ours, theirs in splits.items()})


def load_data_or_sample(name: str) -> datasets.DatasetDict:
    """``load_data(name)``, except that SST-2 gives way to the built-in sample, with a notice, if it can't be had.

    The sample is review sentences, so it can stand in for no other task.
    """
    try:
        return load_data(name)
    except DataUnavailable:
        if name != "sst2":
            raise
    print(
        "NOTICE: SST-2 is not in RECIPES_DATA and the hub did not serve it. Using the built-in sample instead:\n"
        "a few hundred model-written, model-labelled sentences, whose scores are no benchmark."
    )
    return load_data("sample")


def data_name(rows: datasets.Dataset) -> str:
    """The name that these rows were loaded under. It survives ``select`` and ``shuffle``."""
    return rows.info.dataset_name if rows.info.dataset_name in NAMES else "your data"


def _named(name: str) -> datasets.DatasetDict:
    if name == "sample":
        return glue.read_folder(Path(__file__).parent / "sample", glue.GLUE["sst2"], name)
    if name == "squad":
        site = "https://rajpurkar.github.io/SQuAD-explorer"
        return _public(name, "squad", squad.read_folder, squad.HUB_REPOSITORY, squad.read_hub, site)
    if name not in glue.GLUE:
        raise InputError(f"{unknown('data', name, NAMES)} {_OWN_ROWS}")
    task, site = glue.GLUE[name], "https://gluebenchmark.com/tasks"
    read_folder, read_hub = partial(glue.read_folder, task=task, name=name), partial(glue.read_hub, task, name)
    return _public(name, f"glue/{task.folder}", read_folder, glue.HUB_REPOSITORY, read_hub, site)


def _public(
    name: str,
    folder: str,
    read_folder: Callable[[Path], datasets.DatasetDict],
    repository: str,
    read_hub: Callable[[], datasets.DatasetDict],
    site: str,
) -> datasets.DatasetDict:
    """A public data set: from its folder under ``RECIPES_DATA``, or else from its repository on the hub."""
    root = os.environ.get("RECIPES_DATA")
    if root and Path(root, folder).is_dir():
        with waiting(f"Reading {name}"):
            return read_folder(Path(root, folder))
    try:
        with waiting(f"Fetching {name}"):
            return read_hub()
    except Exception as error:  # datasets lets through whatever its HTTP client of the day raises
        local = f"RECIPES_DATA ({root}) has no {folder}" if root else "RECIPES_DATA is not set"
        other = ", or try the built-in data 'sample'" if name in glue.GLUE else ""
        raise DataUnavailable(
            f"Can't get {name}: {local}, and the hub did not serve {repository} ({first_line(error)}). "
            f"Download it from {site} into DIR/{folder} and set RECIPES_DATA=DIR{other}."
        ) from error


def _from_dicts(rows: Sequence[Any]) -> datasets.Dataset:
    """``Dataset.from_list`` would drop a column that the first row lacks."""
    names = dict.fromkeys(name for row in rows for name in row)
    try:
        return datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"The dicts don't make a table ({first_line(error)}). Give each key the same kind of value in every row."
        ) from error


def _standard(rows: datasets.Dataset, split: str, asked: dict[str, str | None]) -> datasets.Dataset:
    """Keep and rename the columns in use, and refuse rows that can't be scored."""
    if len(rows) == 0:
        raise InputError(f"The {split!r} split has no rows. Pass data with at least one row in each split.")
    if asked["text"] is None and "text" not in rows.features and {"question", "context"} <= set(rows.features):
        usual = {ours: name for ours, name in squad.COLUMNS.items() if name in rows.features}
        asked = {ours: name or usual.get(ours) for ours, name in asked.items()}
    if asked["label"] is None and "label" not in rows.features and "labels" in rows.features:
        asked = asked | {"label": "labels"}  # what transformers calls it
    theirs = {ours: name or ours for ours, name in asked.items() if name or ours == "text" or ours in rows.features}
    for ours, name in theirs.items():
        if name not in rows.features:
            raise InputError(
                f"The {split!r} split has no column {name!r}, only {rows.column_names}. "
                "Name yours with load_data(rows, text=..., label=...), and text_pair=... if the texts come in pairs."
            )
        cells = rows.with_format("arrow")[name]
        if (gap := pc.index(pc.is_null(cells, nan_is_null=True), True).as_py()) >= 0:
            raise InputError(f"Row {gap} of the {split!r} split has no {name!r}. Fill it in or filter such rows out.")
        if ours != "label" and "string" not in getattr(rows.features[name], "dtype", ""):
            raise InputError(f"The column {name!r} holds {cells.type}, not text. Name another with {ours}=.")
    renames = {name: ours for ours, name in theirs.items() if name != ours}
    return rows.with_format(None).select_columns(list(theirs.values())).rename_columns(renames)
