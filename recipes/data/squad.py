"""SQuAD v1.1 (Rajpurkar et al., 2016), from its own JSON files or from the Hugging Face hub."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import datasets

from recipes.errors import InputError, first_line

HUB_REPOSITORY = "rajpurkar/squad"
COLUMNS = {"text": "question", "text_pair": "context", "label": "answers"}  # our names, and SQuAD's

_ANSWERS = {"text": datasets.List(datasets.Value("string")), "answer_start": datasets.List(datasets.Value("int32"))}


def read_folder(folder: Path) -> datasets.DatasetDict:
    """Read ``dev-v1.1.json``, and ``train-v1.1.json`` or else ``train-subset.json``."""
    whole, subset = folder / "train-v1.1.json", folder / "train-subset.json"
    train = subset if subset.exists() and not whole.exists() else whole
    return datasets.DatasetDict(train=_read_json(train), validation=_read_json(folder / "dev-v1.1.json"))


def read_hub() -> datasets.DatasetDict:
    """Download the data through ``datasets``, and give it our column names."""
    found = datasets.load_dataset(HUB_REPOSITORY).rename_columns({theirs: ours for ours, theirs in COLUMNS.items()})
    return datasets.DatasetDict({split: _dataset(found[split].to_list()) for split in ("train", "validation")})


def parse(content: Any, name: str, strict: bool = False) -> list[dict[str, Any]]:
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


def has_answers(rows: datasets.Dataset) -> bool:
    """Whether the labels are answers, as on the hub (lists in a record) or in the files (a list of records)."""
    label = rows.features.get("label")
    record = getattr(label, "feature", label)
    return isinstance(record, dict) and "text" in record


def answer_texts(answers: Any) -> list[Any]:
    """The texts in one row's label, in either of those forms."""
    texts = answers["text"] if isinstance(answers, dict) else [answer and answer["text"] for answer in answers]
    return texts if isinstance(texts, list) else [texts]


def _dataset(rows: list[dict[str, Any]]) -> datasets.Dataset:
    features = datasets.Features(text=datasets.Value("string"), text_pair=datasets.Value("string"), label=_ANSWERS)
    info = datasets.DatasetInfo(dataset_name="squad", features=features)
    return datasets.Dataset.from_dict({column: [row[column] for row in rows] for column in COLUMNS}, info=info)


def _read_json(path: Path) -> datasets.Dataset:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Can't read {path} ({first_line(error)}). Put SQuAD's JSON file there, or unset RECIPES_DATA."
        ) from error
    if not (rows := parse(content, str(path), strict=True)):
        raise InputError(f"{path} has no questions. Download it again.")
    try:
        return _dataset(rows)
    except (ValueError, OverflowError) as error:  # a text or an offset that Arrow can't hold
        raise InputError(f"{path} is not laid out like SQuAD ({first_line(error)}). Download it again.") from error
