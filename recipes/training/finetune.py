"""Fine-tune an encoder for classification, with one class a text or several, or regression (Devlin et al., 2019)."""

from __future__ import annotations

import copy
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers

from recipes import progress
from recipes.data import Data, load_data, sample_rows
from recipes.errors import InputError, python_number, require_counts, require_positive, require_seed
from recipes.models import Checkpoint, Model, load_checkpoint
from recipes.models.heads import SEQUENCE, task_name
from recipes.models.tokenization import token_limit
from recipes.tasks import Classification, MultiLabel, Task, find_task
from recipes.tasks.multi_label import are_flags, label_lists, listed_classes
from recipes.tasks.question_answering import has_answers
from recipes.training.trainer import require_empty, save_checkpoint, train


def fine_tune(
    model: Model,
    data: Data,
    *,
    task: str | None = None,
    tokenizer: Any = None,
    out: str | os.PathLike[str] | None = None,
    epochs: float = 3,
    learning_rate: float = 3e-5,
    batch_size: int = 32,
    train_rows: int | None = None,
    max_length: int | None = None,
    seed: int = 0,
) -> Checkpoint:
    """Train on the ``train`` split, and return the result on the CPU. A model that is already loaded is not changed.

    The result has ``.model`` and ``.tokenizer``, and ``compress``, ``evaluate`` and ``export_onnx`` take it whole.
    A hub name or a folder gets a head with the data's classes. ``out``, a new or empty folder, receives the model
    and its tokenizer once training has ended. The labels decide the task, unless ``task`` says that whole numbers are
    a "regression", or that texts such as "a|b" are "multi-label".
    """
    require_seed(seed)
    require_counts(batch_size=batch_size, train_rows=train_rows, max_length=max_length)
    require_positive(epochs=epochs, learning_rate=learning_rate)
    seed, max_length = map(python_number, (seed, max_length))
    if out is not None:
        require_empty(Path(out).expanduser())
    splits = load_data(data)
    if "train" not in splits or "label" not in splits["train"].features:
        raise InputError("Fine-tuning needs a 'train' split with labels. Name their column with load_data(label=...).")
    if has_answers(splits["train"]):
        raise InputError(
            "The labels are answers to questions, and fine_tune trains only classifiers and regressors. Start from a "
            "checkpoint that answers questions already, such as distilbert/distilbert-base-cased-distilled-squad."
        )
    task, classes = _head_for(splits["train"], task_name(task))
    start = _starting_point(model, tokenizer, task, classes, seed)
    rows = sample_rows(splits["train"], train_rows, seed)
    limit = token_limit(start.model.config, start.tokenizer, max_length)
    encoded = encode_labelled(
        rows, find_task(start.model.config, rows, head=SEQUENCE, task=task), start.tokenizer, limit
    )
    settings = {"num_train_epochs": epochs, "learning_rate": learning_rate, "seed": seed}
    with ExitStack() as saved:
        padding = transformers.DataCollatorWithPadding(start.tokenizer)
        trained = train(start.model, encoded, batch_size, settings, until=saved, data_collator=padding)
        tuned = Checkpoint(f"{start.name}, fine-tuned", trained, start.tokenizer)
        if out is not None:
            save_checkpoint(tuned, Path(out).expanduser())
    return tuned


def _starting_point(model: Model, tokenizer: Any, task: str | None, classes: list[str], seed: int) -> Checkpoint:
    transformers.set_seed(seed)  # a new head is random
    start = load_checkpoint(model, tokenizer, new_head=classes, task=task)
    return start if isinstance(model, str | os.PathLike) else replace(start, model=copy.deepcopy(start.model))


def _head_for(rows: datasets.Dataset, task: str | None) -> tuple[str | None, list[str]]:
    """The task, or None if it is for the model's head to say; and the classes of a new head."""
    label = rows.features["label"]
    if task not in (None, "classification", "multi-label", "regression") or hasattr(rows.features["text"], "feature"):
        raise InputError("fine_tune trains only classifiers and regressors of whole texts. Use transformers.Trainer.")
    if task == "multi-label" or (task is None and hasattr(label, "feature")):
        return "multi-label", listed_classes(rows) or _several_classes(label_lists(rows))
    if task == "regression" or (task is None and "float" in label.dtype):
        return "regression", ["score"]
    return task, list(label.names) if isinstance(label, datasets.ClassLabel) else _classes(rows)


def _several_classes(cells: list[list[Any]]) -> list[str]:
    values = sorted({value for cell in cells for value in cell})
    if not values:
        raise InputError("No row has a class. Check the column of labels.")
    if isinstance(values[0], str):
        return values
    return [f"LABEL_{i}" for i in range(len(cells[0]) if are_flags(cells) else int(values[-1]) + 1)]


def _classes(rows: datasets.Dataset) -> list[str]:
    values = sorted(set(rows[:]["label"]))
    if len(values) < 2:
        raise InputError(f"Every row has the label {values[0]!r}. Fine-tuning needs at least two classes.")
    if isinstance(values[0], str):
        return values
    if values != list(range(len(values))):
        raise InputError(
            f"The labels are {values[:10]}, but classes are numbered from 0 with no gaps. Use "
            "rows.class_encode_column('label') to make each value a class, or pass task='regression'."
        )
    return [f"LABEL_{i}" for i in range(len(values))]


@progress.waiting("Tokenizing")
def encode_labelled(rows: datasets.Dataset, task: Task, tokenizer: Any, max_length: int) -> datasets.Dataset:
    """Unpadded token ids, and the rows' labels in the model's order of classes."""
    labels = task.labels(rows)
    if labels is None:
        raise InputError("The rows have no labels. Name their column with load_data(rows, label=...).")
    if isinstance(task, Classification):
        labels = np.take(task.columns, np.asarray(labels))
    elif isinstance(task, MultiLabel):
        labels = labels[:, np.argsort(task.columns)].astype(np.float32)
    return datasets.Dataset.from_dict({**task.encode(rows[:], tokenizer, max_length), "labels": labels})
