"""SQuAD v1.1 (Rajpurkar et al., 2016), from its own JSON files or from the Hugging Face hub."""

from __future__ import annotations

import json
from collections.abc import Iterator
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
    files = {"train": subset if subset.exists() and not whole.exists() else whole}
    files["validation"] = folder / "dev-v1.1.json"
    return datasets.DatasetDict({split: _read_json(path) for split, path in files.items()})


def read_hub() -> datasets.DatasetDict:
    """Download the data through ``datasets``, and give it our column names."""
    found = datasets.load_dataset(HUB_REPOSITORY)
    splits = {split: found[split][:] for split in ("train", "validation")}
    return datasets.DatasetDict(
        {split: _dataset(*(rows[column] for column in COLUMNS.values())) for split, rows in splits.items()}
    )


def records(content: Any, name: str) -> list[dict[str, Any]]:
    """The rows of a user's file in SQuAD's layout. A missing text is None, and offsets may be ``"17"`` or ``17.0``."""

    def answers(found: list[dict[str, Any]]) -> dict[str, list]:
        return {"text": [one["text"] for one in found], "answer_start": [int(one["answer_start"]) for one in found]}

    rows: list[dict[str, Any]] = []
    try:
        for paragraph in (paragraph for article in content["data"] for paragraph in article["paragraphs"]):
            for entry in paragraph["qas"]:
                label = {"label": answers(entry["answers"])} if "answers" in entry else {}
                rows.append({"text": entry.get("question"), "text_pair": paragraph.get("context"), **label})
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise InputError(
            f"Question {len(rows) + 1} of {name} is not laid out like SQuAD ({first_line(error)}). A paragraph needs "
            "'qas', and an answer needs a 'text' and a number as its 'answer_start'."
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


def _dataset(questions: list[str], contexts: list[str], answers: list[dict[str, list]]) -> datasets.Dataset:
    features = datasets.Features(text=datasets.Value("string"), text_pair=datasets.Value("string"), label=_ANSWERS)
    info = datasets.DatasetInfo(dataset_name="squad", features=features)
    return datasets.Dataset.from_dict({"text": questions, "text_pair": contexts, "label": answers}, info=info)


def _read_json(path: Path) -> datasets.Dataset:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Can't read {path} ({first_line(error)}). Put SQuAD's JSON file there, or unset RECIPES_DATA."
        ) from error
    try:
        if rows := list(_questions(content)):
            return _dataset(*map(list, zip(*rows, strict=True)))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is not laid out like SQuAD ({first_line(error)}). Download it again.") from error
    raise InputError(f"{path} has no questions. Download it again.")


def _questions(content: Any) -> Iterator[tuple[str, str, dict[str, list]]]:
    for article in _field(content, "data", list):
        for paragraph in _field(article, "paragraphs", list):
            context = _field(paragraph, "context", str)
            for entry in _field(paragraph, "qas", list):
                answers = _field(entry, "answers", list)
                texts = [_field(answer, "text", str) for answer in answers]
                starts = [_field(answer, "answer_start", int) for answer in answers]
                yield _field(entry, "question", str), context, {"text": texts, "answer_start": starts}


def _field(record: Any, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(name), kind):
        raise ValueError(f"an entry has no {name!r} of type {kind.__name__}")
    return record[name]
