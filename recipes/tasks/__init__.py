"""One file a task: how to encode rows, decode outputs and score them. A task knows nothing of back ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import datasets

from recipes.data import data_name
from recipes.data.glue import GLUE
from recipes.errors import InputError, unknown
from recipes.tasks.base import Task
from recipes.tasks.classification import Classification
from recipes.tasks.regression import Regression

__all__ = ["Classification", "Regression", "Task", "check_task_name", "find_task"]

TASKS = ("classification", "regression")


def find_task(
    config: Any, rows: datasets.Dataset, *, label_names: Sequence[str] | None = None, metrics: Sequence[str] = ()
) -> Task:
    """The task of a model with this config on these rows, or an error if the two don't belong together.

    ``metrics`` defaults to the official ones for GLUE data. The first is the main metric.
    """
    name = data_name(rows)
    chosen = tuple(metrics) or (GLUE[name].metrics if name in GLUE else ())
    if config.num_labels == 1:
        return Regression.of(rows, chosen)
    return Classification.of(config, rows, chosen, label_names)


def check_task_name(task: str | None, config: Any) -> None:
    if task is None:
        return
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    if (task == "regression") != (config.num_labels == 1):
        raise InputError(f"task={task!r} doesn't fit a model with {config.num_labels} outputs. Leave task out.")
