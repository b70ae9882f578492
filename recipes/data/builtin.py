"""The data that is loaded by name: GLUE (Wang et al., 2019), SQuAD v1.1 (Rajpurkar et al., 2016) and our sample.

GLUE and SQuAD come from their authors' own files under ``RECIPES_DATA``, or else from the Hugging Face hub.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets

from recipes.errors import InputError, first_line
from recipes.progress import waiting

GLUE_REPOSITORY, SQUAD_REPOSITORY = "nyu-mll/glue", "rajpurkar/squad"
SQUAD_COLUMNS = {"text": "question", "text_pair": "context", "label": "answers"}  # our names, and SQuAD's
_ANSWERS = {"text": datasets.List(datasets.Value("string")), "answer_start": datasets.List(datasets.Value("int32"))}


class DataUnavailable(InputError):
    """The name is right, but neither ``RECIPES_DATA`` nor the hub has the rows."""


@dataclass(frozen=True)
class GlueTask:
    """Where one task's rows are, and how its authors score it."""

    folder: str
    texts: tuple[str, ...]  # column names in the TSV files
    label: str
    classes: tuple[str, ...]  # in the hub's order; empty for a regression
    metrics: tuple[str, ...] = ("accuracy",)  # the first is the one that max_drop guards
    hub_texts: tuple[str, ...] = ()  # where the hub names them differently
    dev_suffix: str = ""
    header: tuple[str, ...] = ()  # for files that have none


_PAIR = ("sentence1", "sentence2")
_ENTAILS = ("entailment", "not_entailment")
_NLI = ("entailment", "neutral", "contradiction")
_ACCEPTABLE = ("unacceptable", "acceptable")
_WITH_F1 = ("accuracy", "f1")
_COLA_COLUMNS = ("source", "label", "mark", "sentence")
_MNLI = GlueTask("MNLI", _PAIR, "gold_label", _NLI, hub_texts=("premise", "hypothesis"), dev_suffix="_matched")

GLUE = {
    "cola": GlueTask("CoLA", ("sentence",), "label", _ACCEPTABLE, ("matthews_correlation",), header=_COLA_COLUMNS),
    "mnli": _MNLI,
    "mnli-mm": replace(_MNLI, dev_suffix="_mismatched"),
    "mrpc": GlueTask("MRPC", ("#1 String", "#2 String"), "Quality", ("not_equivalent", "equivalent"), _WITH_F1, _PAIR),
    "qnli": GlueTask("QNLI", ("question", "sentence"), "label", _ENTAILS),
    "qqp": GlueTask("QQP", ("question1", "question2"), "is_duplicate", ("not_duplicate", "duplicate"), _WITH_F1),
    "rte": GlueTask("RTE", _PAIR, "label", _ENTAILS),
    "sst2": GlueTask("SST-2", ("sentence",), "label", ("negative", "positive")),
    "stsb": GlueTask("STS-B", _PAIR, "score", (), ("spearmanr", "pearson")),
    "wnli": GlueTask("WNLI", _PAIR, "label", ("not_entailment", "entailment")),
}
NAMES = (*GLUE, "squad", "sample")


def load(name: str) -> datasets.DatasetDict:
    if name == "sample":
        return read_glue(Path(__file__).parent / "sample", GLUE["sst2"], name)
    task = GLUE.get(name)  # None for SQuAD
    folder, repository = (f"glue/{task.folder}", GLUE_REPOSITORY) if task else ("squad", SQUAD_REPOSITORY)
    root = os.path.expanduser(os.environ.get("RECIPES_DATA", ""))
    if root and Path(root, folder).is_dir():
        with waiting(f"Reading {name}"):
            return read_glue(Path(root, folder), task, name) if task else read_squad(Path(root, folder))
    try:
        with waiting(f"Fetching {name}"):
            return _from_hub(task, name)
    except Exception as error:  # datasets lets through whatever its HTTP client of the day raises
        local = f"RECIPES_DATA ({root}) has no {folder}" if root else "RECIPES_DATA is not set"
        site = "https://gluebenchmark.com/tasks" if task else "https://rajpurkar.github.io/SQuAD-explorer"
        other = ", or try the built-in data 'sample'" if task else ""
        raise DataUnavailable(
            f"Can't get {name}: {local}, and the hub did not serve {repository} ({first_line(error)}). "
            f"Download it from {site} into DIR/{folder} and set RECIPES_DATA=DIR{other}."
        ) from error


def _from_hub(task: GlueTask | None, name: str) -> datasets.DatasetDict:
    if task:
        found = datasets.load_dataset(GLUE_REPOSITORY, name.removesuffix("-mm"))
        columns, dev = [*(task.hub_texts or task.texts), "label"], "validation" + task.dev_suffix
    else:
        found = datasets.load_dataset(SQUAD_REPOSITORY)
        columns, dev = list(SQUAD_COLUMNS.values()), "validation"
    train, validation = ([found[split][column][:] for column in columns] for split in ("train", dev))
    return datasets.DatasetDict(train=_dataset(train, task, name), validation=_dataset(validation, task, name))


def _dataset(columns: list[list], task: GlueTask | None, name: str) -> datasets.Dataset:
    """``columns`` holds the texts, their pairs if there are any, and the labels."""
    features = {column: datasets.Value("string") for column in ("text", "text_pair")[: len(columns) - 1]}
    if task:
        features["label"] = datasets.ClassLabel(names=list(task.classes)) if task.classes else datasets.Value("float32")
    else:
        features["label"] = _ANSWERS
    info = datasets.DatasetInfo(dataset_name=name, features=datasets.Features(features))
    return datasets.Dataset.from_dict(dict(zip(features, columns, strict=True)), info=info)


def read_glue(folder: Path, task: GlueTask, name: str) -> datasets.DatasetDict:
    """Read ``train.tsv`` and the task's dev file."""
    files = {"train": folder / "train.tsv", "validation": folder / f"dev{task.dev_suffix}.tsv"}
    return datasets.DatasetDict({split: _dataset(_read_tsv(path, task), task, name) for split, path in files.items()})


def _read_tsv(path: Path, task: GlueTask) -> list[list]:
    """The text columns and then the labels. GLUE has no quoting: a quote mark is text, and so is ``n/a``."""
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Can't read {path} ({error}). Put GLUE's UTF-8 file there, or unset RECIPES_DATA.") from error
    rows = [(number, line.removesuffix("\r").split("\t")) for number, line in enumerate(lines, 1) if line.strip()]
    if len(rows) <= (0 if task.header else 1):
        raise InputError(f"{path} has no rows. Download it again.")
    header = list(task.header) or rows.pop(0)[1]
    if absent := [column for column in (*task.texts, task.label) if column not in header]:
        raise InputError(f"{path} has no column {absent[0]!r}; its header is {header}. Use GLUE's own file.")
    labels = []
    for number, cells in rows:
        where = f"{path}, line {number}"
        if len(cells) != len(header):
            raise InputError(f"{where} has {len(cells)} cells, not {len(header)}. Fix that line or download it again.")
        labels.append(_glue_label(cells[header.index(task.label)].strip(), task, where))
    return [*([cells[i] for _, cells in rows] for i in map(header.index, task.texts)), labels]


def _glue_label(cell: str, task: GlueTask, where: str) -> float:
    if cell in task.classes:
        return task.classes.index(cell)
    try:
        value = int(cell) if task.classes else float(cell)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (task.classes and not 0 <= value < len(task.classes)):
        expected = f"one of {list(task.classes)} or its position" if task.classes else "a number"
        raise InputError(f"{where} has the label {cell!r}. It must be {expected}.")
    return value


def read_squad(folder: Path) -> datasets.DatasetDict:
    """Read ``dev-v1.1.json``, and ``train-v1.1.json`` or else ``train-subset.json``."""
    whole, subset = folder / "train-v1.1.json", folder / "train-subset.json"
    train = subset if subset.exists() and not whole.exists() else whole
    return datasets.DatasetDict(train=_read_json(train), validation=_read_json(folder / "dev-v1.1.json"))


def _read_json(path: Path) -> datasets.Dataset:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Can't read {path} ({first_line(error)}). Put SQuAD's JSON file there, or unset RECIPES_DATA."
        ) from error
    if not (rows := squad_rows(content, str(path), strict=True)):
        raise InputError(f"{path} has no questions. Download it again.")
    try:
        return _dataset([[row[column] for row in rows] for column in SQUAD_COLUMNS], None, "squad")
    except (ValueError, OverflowError) as error:  # a text or an offset that Arrow can't hold
        raise InputError(f"{path} is not laid out like SQuAD ({first_line(error)}). Download it again.") from error


def squad_rows(content: Any, name: str, strict: bool = False) -> list[dict[str, Any]]:
    """One row for each question in the JSON ``content`` of the file ``name``.

    A user's file may lack a text or the answers, and may write an offset as ``"17"`` or ``17.0``. With ``strict``,
    which is for SQuAD's own files, every field must be there and have the right type.
    """

    def field(record: Any, key: str, kind: type) -> Any:
        if strict and not (isinstance(record, dict) and isinstance(record.get(key), kind)):
            raise ValueError(f"an entry has no {key!r} of type {kind.__name__}")
        return record.get(key) if key in ("question", "context") else record[key]

    rows: list[dict[str, Any]] = []
    try:
        for article in field(content, "data", list):
            for paragraph in field(article, "paragraphs", list):
                context = field(paragraph, "context", str)
                for entry in field(paragraph, "qas", list):
                    row = {"text": field(entry, "question", str), "text_pair": context}
                    if strict or "answers" in entry:
                        answers = field(entry, "answers", list)
                        row["label"] = {
                            "text": [field(answer, "text", str) for answer in answers],
                            "answer_start": [int(field(answer, "answer_start", int)) for answer in answers],
                        }
                    rows.append(row)
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        fix = "A paragraph needs 'qas', and an answer needs a 'text' and a number as its 'answer_start'."
        raise InputError(
            f"Question {len(rows) + 1} of {name} is not laid out like SQuAD ({first_line(error)}). "
            + ("Download it again." if strict else fix)
        ) from error
    return rows
