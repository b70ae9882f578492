"""The goal ``int8``: smooth, round, and keep in float only the layers that would break the promise."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from torch import Tensor

from recipes import progress
from recipes.errors import InputError
from recipes.goals.budget import Budget
from recipes.goals.workspace import Workspace
from recipes.measure import Predictor
from recipes.quantize import layer_sensitivity, smoothing_scales
from recipes.runtime import Exporter
from recipes.tasks import Reranking, Task
from recipes.tensor import Int8Plan, round_weights

CALIBRATION_ROWS = 64  # outlier channels are the same in nearly every text, so a few rows find them
SENSITIVITY_ROWS = 32


@dataclass(frozen=True)
class Outcome:
    float_layers: tuple[str, ...]
    notes: tuple[str, ...]
    candidates: tuple[dict[str, Any], ...] = ()
    judged: int = 0  # tuning rows, where the goal chose its own
    outputs: np.ndarray | None = None  # the file's, for the held-out rows, if the goal has them already


def write_int8(
    path: Path,
    exporter: Exporter,
    original: Predictor,
    tuning: datasets.Dataset,
    workspace: Workspace,
    budget: Budget,
    *,
    allowed: float,
    batch_size: int,
    batch_invariant: bool,
    leeway: float = 1,
) -> Outcome:
    """Write the file with the fewest float layers whose distance from the original on ``tuning`` is ``allowed``."""
    model = exporter.model
    plan = calibrated(model, original, tuning, kernel_options(original.task, batch_size, batch_invariant))
    reference = workspace.remember(f"tuning-{len(tuning)}", lambda: original.predict(tuning, what="Tuning"))
    worst_first: list[str] = []
    on_disk: int | None = None

    def write(count: int) -> Path:
        nonlocal on_disk
        if on_disk != count:
            exporter.write(path, plan.without(worst_first[:count]))
            on_disk = count
        return path

    def passes(count: int) -> bool:
        outputs = workspace.remember(
            f"tuning-{len(tuning)}-float-{count}",
            lambda: original.using(write(count)).predict(
                tuning, batch_size, f"Trying int8 with {count} layers in float"
            ),
        )
        return close_enough(original.task, tuning, outputs, reference, allowed, leeway)

    started = time.monotonic()
    count, notes = 0, []
    if not passes(0):
        trial_seconds = max(time.monotonic() - started, len(tuning) * budget.row_seconds / 2)
        finished = False
        if budget.left_to_search() > trial_seconds + 4 * SENSITIVITY_ROWS * budget.row_seconds:
            worst_first += workspace.remember(
                f"ranking-{len(tuning)}",
                lambda: list(layer_sensitivity(model, plan, _one_by_one(original, tuning, SENSITIVITY_ROWS))),
            ).tolist()
            count, finished = fewest(passes, len(worst_first), lambda: budget.left_to_search() > 2 * trial_seconds)
        if not finished:
            notes.append("Time ran out while choosing which layers stay in float. Raise minutes for a better choice.")
        elif count == len(worst_first):
            notes.append("No layer could be int8 within max_drop, so this file is in float. Try a larger max_drop.")
    write(count)
    return Outcome(tuple(name.removesuffix(".weight") for name in worst_first[:count]), tuple(notes))


def kernel_options(task: Task, batch_size: int, batch_invariant: bool) -> Int8Plan:
    """A plan with no weights yet."""
    return Int8Plan(batch_invariant=batch_invariant, single_texts=batch_size == 1 and not isinstance(task, Reranking))


def calibrated(model: Any, original: Predictor, tuning: datasets.Dataset, options: Int8Plan) -> Int8Plan:
    """Every layer of ``model`` smoothed and rounded."""
    plan = round_weights(model, input_scales=calibrated_scales(model, original, tuning))
    return replace(options, weights=plan.weights, input_scales=plan.input_scales)


def calibrated_scales(model: Any, original: Predictor, tuning: datasets.Dataset) -> dict[str, Tensor]:
    return smoothing_scales(model, _one_by_one(original, tuning, min(CALIBRATION_ROWS, len(tuning) // 2 + 1)))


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


def fewest(passes: Callable[[int], bool], most: int, time_left: Callable[[], bool]) -> tuple[int, bool]:
    """The least count from 1 to ``most`` that passes, by doubling and then halving, and whether the search ended.

    ``most`` itself is taken to pass. Out of time, the answer is the least count known to pass, or else the next that
    would have been tried.
    """
    failing, passing = 0, most
    while passing - failing > 1:
        doubling = passing == most and 2 * failing < most
        count = max(1, 2 * failing) if doubling else (failing + passing) // 2
        if not time_left():
            return (count if doubling else passing), False
        if passes(count):
            passing = count
        else:
            failing = count
    return passing, True


def _one_by_one(predictor: Predictor, rows: datasets.Dataset, count: int) -> Iterator[dict[str, np.ndarray]]:
    """Model inputs with no padding, whose activations would otherwise be counted."""
    with progress.bar("Calibrating", min(count, len(rows))) as bar:
        for inputs in predictor.unpadded(rows, count):
            yield inputs
            bar.update()
