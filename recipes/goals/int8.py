"""The goal ``int8``: SmoothQuant, dynamic quantization, and mixed precision for the layers that would lose too much."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from torch import Tensor

from recipes import progress
from recipes.errors import InputError
from recipes.goals import output
from recipes.goals.bisection import fewest
from recipes.goals.job import Job, Outcome
from recipes.quantize import layer_sensitivity, smoothing_scales
from recipes.runtime import Exporter
from recipes.tasks import Reranking, Task
from recipes.tensor import Int8Plan, round_weights

CALIBRATION_ROWS = 64  # outlier channels are the same in nearly every text, so a few rows find them
SENSITIVITY_ROWS = 32


def run(job: Job) -> Outcome:
    """Write the file with the fewest float layers that is close enough to the original on the tuning rows."""
    original, tuning, budget, remember = job.original, job.tuning, job.budget, job.workspace.remember
    exporter, plan = Exporter(job.model, original.tokenizer), calibrated_plan(job, job.model, tuning)
    reference = remember(f"tuning-{len(tuning)}", lambda: original.predict(tuning, what="Tuning"))
    # Distance counts every changed prediction as a loss. Against labels some are gains: that is the margin.
    margin, leeway = (original.task.margin, original.task.leeway) if job.labelled else (0.5, 1)
    worst_first: list[str] = []

    @lru_cache(1)
    def write(count: int) -> Path:
        return exporter.write(job.draft / output.MODEL, plan.without(worst_first[:count])).path

    def passes(count: int) -> bool:
        what = f"Trying int8 with {count} layers in float"
        outputs = remember(
            f"tuning-{len(tuning)}-float-{count}",
            lambda: original.using(write(count)).predict(tuning, job.batch_size, what),
        )
        return close_enough(original.task, tuning, outputs, reference, job.max_drop * margin, leeway)

    started = time.monotonic()
    count, notes = 0, []
    if not passes(0):
        trial_seconds = max(time.monotonic() - started, len(tuning) * budget.row_seconds / 2)
        finished = False
        if budget.left_to_search() > trial_seconds + 4 * SENSITIVITY_ROWS * budget.row_seconds:
            worst_first += remember(
                f"ranking-{len(tuning)}",
                lambda: list(layer_sensitivity(job.model, plan, _calibration_set(job, tuning, SENSITIVITY_ROWS))),
            ).tolist()
            count, finished = fewest(passes, len(worst_first), lambda: budget.left_to_search() > 2 * trial_seconds)
        if not finished:
            notes.append("Time ran out while choosing which layers stay in float. Raise minutes for a better choice.")
        elif count == len(worst_first):
            notes.append("No layer could be int8 within max_drop, so this file is in float. Try a larger max_drop.")
    write(count)
    float_layers = tuple(name.removesuffix(".weight") for name in worst_first[:count])
    return Outcome(tuple(notes), exporter.writer, float_layers, tuning_rows=len(tuning))


def kernel_options(job: Job) -> Int8Plan:
    """A plan with no weights yet."""
    single_texts = job.batch_size == 1 and not isinstance(job.original.task, Reranking)
    return Int8Plan(batch_invariant=job.batch_invariant, single_texts=single_texts)


def calibrated_plan(job: Job, model: Any, rows: datasets.Dataset) -> Int8Plan:
    """Every layer of ``model`` in int8, with SmoothQuant scales."""
    plan = round_weights(model, input_scales=smoothquant_scales(job, model, rows))
    return replace(kernel_options(job), weights=plan.weights, input_scales=plan.input_scales)


def smoothquant_scales(job: Job, model: Any, rows: datasets.Dataset) -> dict[str, Tensor]:
    return smoothing_scales(model, _calibration_set(job, rows, min(CALIBRATION_ROWS, len(rows) // 2 + 1)))


def close_enough(
    task: Task, tuning: datasets.Dataset, outputs: np.ndarray, original: np.ndarray, allowed: float, leeway: float
) -> bool:
    """Within the ``allowed`` distance; or within ``leeway`` times it, while losing half of it or less against labels.

    On rows that the original has memorised every change is a loss, so those earn no leeway.
    """
    distance = task.distance(outputs, original) - 1e-5  # float graphs differ by about this
    if not allowed < distance <= leeway * allowed or "label" not in tuning.features:
        return distance <= allowed
    try:
        reference = task.reference(task.labels(tuning), original)
        before, after = (task.score(each, reference)[task.metrics[0]] for each in (original, outputs))
    except InputError:  # only the held-out rows' labels have to fit the model and the metric
        return False
    return before - after <= allowed / 2


def _calibration_set(job: Job, rows: datasets.Dataset, count: int) -> Iterator[dict[str, np.ndarray]]:
    """Model inputs with no padding, whose activations would otherwise be counted."""
    with progress.bar("Calibrating", min(count, len(rows))) as bar:
        for inputs in job.original.unpadded(rows, count):
            yield inputs
            bar.update()
