"""The GLUE tasks (Wang et al., 2019), from the benchmark's own TSV files or from the Hugging Face hub."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import datasets

from recipes.errors import InputError

HUB_REPOSITORY = "nyu-mll/glue"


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


def read_folder(folder: Path, task: GlueTask, name: str) -> datasets.DatasetDict:
    """Read ``train.tsv`` and the task's dev file."""
    files = {"train": folder / "train.tsv", "validation": folder / f"dev{task.dev_suffix}.tsv"}
    return datasets.DatasetDict({split: _dataset(_read_tsv(path, task), task, name) for split, path in files.items()})


def read_hub(task: GlueTask, name: str) -> datasets.DatasetDict:
    """Download the task through ``datasets``, and give it our column and split names."""
    found = datasets.load_dataset(HUB_REPOSITORY, name.removesuffix("-mm"))
    splits = {"train": found["train"][:], "validation": found["validation" + task.dev_suffix][:]}
    columns = [*(task.hub_texts or task.texts), "label"]
    return datasets.DatasetDict(
        {split: _dataset([rows[column] for column in columns], task, name) for split, rows in splits.items()}
    )


def _dataset(columns: list[list], task: GlueTask, name: str) -> datasets.Dataset:
    features = {column: datasets.Value("string") for column in ("text", "text_pair")[: len(task.texts)]}
    features["label"] = datasets.ClassLabel(names=list(task.classes)) if task.classes else datasets.Value("float32")
    info = datasets.DatasetInfo(dataset_name=name, features=datasets.Features(features))
    return datasets.Dataset.from_dict(dict(zip(features, columns, strict=True)), info=info)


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
        labels.append(_label(cells[header.index(task.label)].strip(), task, where))
    return [*([cells[i] for _, cells in rows] for i in map(header.index, task.texts)), labels]


def _label(cell: str, task: GlueTask, where: str) -> float:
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
