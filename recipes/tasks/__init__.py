"""One file a task: how to encode rows, decode outputs and score them. A task knows nothing of back ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import datasets

from recipes.data import data_name
from recipes.data.glue import GLUE
from recipes.data.squad import has_answers
from recipes.errors import InputError, unknown
from recipes.models.checkpoint import saved_to_answer
from recipes.tasks.base import Task
from recipes.tasks.classification import Classification
from recipes.tasks.question_answering import QuestionAnswering
from recipes.tasks.regression import Regression
from recipes.tasks.windows import WindowedTask

__all__ = ["Classification", "QuestionAnswering", "Regression", "Task", "WindowedTask", "check_task_name", "find_task"]

TASKS = ("classification", "regression", "question-answering")


def find_task(
    config: Any,
    rows: datasets.Dataset,
    *,
    label_names: Sequence[str] | None = None,
    metrics: Sequence[str] = (),
    answers: bool | None = None,
) -> Task:
    """The task of a model with this config on these rows, or an error if the two don't belong together.

    ``metrics`` defaults to the official ones for GLUE data. The first is the main metric. ``answers`` says whether
    the model answers questions. By default its config does, but that names the head that it was last saved with.
    """
    if saved_to_answer(config) if answers is None else answers:
        return QuestionAnswering.of(rows, tuple(metrics), label_names)
    if has_answers(rows):
        raise InputError(
            "The data's labels are answers to questions, but the model has no question-answering head. "
            "Use a ForQuestionAnswering checkpoint, such as distilbert/distilbert-base-cased-distilled-squad."
        )
    name = data_name(rows)
    chosen = tuple(metrics) or (GLUE[name].metrics if name in GLUE else ())
    if config.num_labels == 1:
        return Regression.of(rows, chosen)
    return Classification.of(config, rows, chosen, label_names)


def check_task_name(task: str | None, config: Any, *, answers: bool = False) -> None:
    if task is None:
        return
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    if task == "question-answering" and not answers:
        raise InputError(f"task={task!r} doesn't fit a model with no question-answering head. Leave task out.")
    if (task == "regression") != (config.num_labels == 1):
        raise InputError(f"task={task!r} doesn't fit a model with {config.num_labels} outputs. Leave task out.")
