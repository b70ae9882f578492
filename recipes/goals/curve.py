"""The curve of quality against time: every student and cascade that a search can deliver, and the choice among them.

The first half of the tuning rows calibrates the cascades and finds the Pareto front. The second half tests it.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from scipy.special import logit

from recipes.cascade.graph import write_cascade
from recipes.cascade.learn_then_test import fixed_sequence, pareto_front
from recipes.cascade.routing import Calibration, Rule, calibrate, calibrated, route
from recipes.goals.drop import DropBound
from recipes.goals.job import Job
from recipes.measure import time_predictors
from recipes.runtime.graph import EXTERNAL_DATA_BYTES
from recipes.runtime.session import external_files, file_size
from recipes.tasks import ClassTask, MultiLabel, Reranking

NGRAMS, STUDENT, ORIGINAL = "n-grams", "student", "original"  # the first and the last also name their files
CASCADE_GAIN = 1.1  # a cascade must be this much faster than a student alone, for its larger file and slower worst case
# The shares of all the rows that a stage may be unsure of. The original is slow, so few rows can go on to it.
_UNSURE = {NGRAMS: np.geomspace(0.02, 0.85, 36), STUDENT: np.geomspace(0.01, 0.4, 9)}
_STEPS, _GROWTH = 8, 1.5  # the curve has this many points up to max_drop, and then one each time the drop grows so


@dataclass(frozen=True)
class Point:
    files: Sequence[str]  # the stages' ONNX files, without the suffix
    ms: float  # predicted, the mean for one call
    drop: float  # estimated
    calibrations: Sequence[Calibration] = ()
    thresholds: Sequence[float] = ()
    agreement: float = 1
    bound: float | None = None  # on the drop, if the point passed the test

    @property
    def cost(self) -> float:
        """What the choice minimises."""
        return self.ms * (CASCADE_GAIN if self.thresholds else 1)

    @property
    def stages(self) -> list[str]:
        return [name if name in (NGRAMS, ORIGINAL) else STUDENT for name in self.files]

    @property
    def student(self) -> str | None:
        return self.files[self.stages.index(STUDENT)] if STUDENT in self.stages else None

    def write(self, job: Job, folder: Path, path: Path) -> Path:
        files = [folder / f"{name}.onnx" for name in self.files]
        if len(files) == 1:
            return copy_graph(files[0], path)
        return write_cascade(dict(zip(self.stages, files, strict=True)), rule_for(job), *self.routing, path)

    @property
    def routing(self) -> tuple[list[Calibration], Sequence[float]]:
        return [Calibration(*each) for each in self.calibrations], self.thresholds

    def outputs(self, rule: Rule, of: Mapping[str, np.ndarray]) -> np.ndarray:
        """What its graph would give, from what each stage gives alone."""
        if len(self.files) == 1:
            return of[self.files[0]]
        z = calibrated([_logits(rule, of[name]) for name in self.files], self.calibrations)
        return _answers(rule, z, route([rule.confidence(each) for each in z], self.thresholds), of[self.files[0]])


class Outputs(dict[str, np.ndarray]):
    """Each file's outputs for some rows, computed when they are first needed."""

    def __init__(self, job: Job, rows: datasets.Dataset) -> None:
        self.job, self.rows = job, rows

    def __missing__(self, name: str) -> np.ndarray:
        predictor = self.job.original.using(self.job.workspace.folder / f"{name}.onnx")
        return self.setdefault(name, predictor.predict(self.rows, self.job.batch_size, "Evaluating"))


def copy_graph(source: Path, path: Path) -> Path:
    """With the weights that a very large graph keeps beside itself, under their own name."""
    for name in external_files(source):
        if source.parent != path.parent:
            shutil.copyfile(source.with_name(name), path.with_name(name))
    return shutil.copyfile(source, path)


def can_cascade(job: Job) -> bool:
    return job.cascade and job.target != "standard" and isinstance(job.original.task, ClassTask | Reranking)


def rule_for(job: Job) -> Rule:
    task = job.original.task
    return Rule(task.name, float(logit(task.threshold or 0.5)) if isinstance(task, MultiLabel) else 0)


def mean_ms(job: Job, files: Mapping[str, Path]) -> dict[str, float]:
    """Of a call, from text to outputs. The held-out rows are timed, since the tuning rows are longer than most."""
    predictors = {name: job.original.using(file) for name, file in files.items()}
    times, _ = time_predictors(predictors, timed_rows(job), job.batch_size, seconds=1 + len(files) / 2)
    return {name: 1000 * float(each.mean()) for name, each in times.items()}


def timed_rows(job: Job) -> datasets.Dataset:
    """Whole batches, since a short last one would lower the mean time of a call."""
    batches = max(1, min(len(job.tuning), len(job.held_out)) // job.batch_size)
    return job.original.task.sample(job.held_out, batches * job.batch_size, job.seed)


def front(job: Job, files: Sequence[str], bound: DropBound, outputs: Outputs) -> list[Point]:
    """The original in int8, the students that are faster, and the cascades that nothing else beats."""
    ms = mean_ms(job, {name: job.workspace.folder / f"{name}.onnx" for name in files})
    students = [name for name in files if name not in (NGRAMS, ORIGINAL) and ms[name] < ms[ORIGINAL]]
    students = [name for name in students if not bound.task._broken(outputs[name])]
    alone = [Point((name,), ms[name], bound.estimate(outputs[name])) for name in students]
    cascades: list[Point] = []
    timed = Outputs(job, timed_rows(job))
    for student in students if can_cascade(job) else ():
        for chain in (NGRAMS, student), (student, ORIGINAL), (NGRAMS, student, ORIGINAL):
            paths = [job.workspace.folder / f"{name}.onnx" for name in chain if name in files]
            if len(paths) == len(chain) and sum(map(file_size, paths)) < EXTERNAL_DATA_BYTES:
                cascades += _cascades(rule_for(job), chain, ms, bound, outputs, timed)
    points = [*alone, *(point for point in cascades if point.cost < ms[ORIGINAL])]
    best = [points[i] for i in unbeaten(points) if points[i].thresholds]
    return [Point((ORIGINAL,), ms[ORIGINAL], 0), *alone, *best]


def unbeaten(points: Sequence[Point]) -> list[int]:
    """The Pareto front, from the safest point to the fastest."""
    return pareto_front([point.cost for point in points], [point.drop for point in points])


def _cascades(
    rule: Rule, chain: Sequence[str], ms: Mapping[str, float], bound: DropBound, outputs: Outputs, timed: Outputs
) -> Iterator[Point]:
    logits, original = [_logits(rule, outputs[name]) for name in chain], _logits(rule, bound.original)
    calibrations: list[Calibration] = []
    z = [np.zeros_like(original)]
    for name, each in zip(chain, logits, strict=True):
        calibrations.append(Calibration() if name == ORIGINAL else calibrate(rule, each, z[-1], original))
        z = calibrated(logits[: len(calibrations)], calibrations)
    confidences = [rule.confidence(each) for each in z]
    on_timed = calibrated([_logits(rule, timed[name]) for name in chain[:-1]], calibrations[:-1])
    timed_confidences = [rule.confidence(each) for each in on_timed]
    # Nearly all of the n-grams' time goes into tokenizing and calling, which a cascade does once.
    costs = np.cumsum([ms[name] - ms.get(NGRAMS, 0) for name in chain]) + ms.get(NGRAMS, 0)
    shares = [_UNSURE[NGRAMS if name == NGRAMS else STUDENT] for name in chain[:-1]]
    for thresholds in product(*map(np.quantile, confidences, shares)):
        answers = _answers(rule, z, route(confidences, thresholds), bound.original)
        time = costs[route([*timed_confidences, timed_confidences[0]], thresholds)].mean()
        yield Point(chain, float(time), bound.estimate(answers), calibrations, list(map(float, thresholds)))


def thinned(points: Sequence[Point], allowed: float, also: Point | None = None) -> list[Point]:
    """The fastest point for each step of the estimated drop, and every single model, from the slowest down."""

    def step(drop: float) -> int:
        return math.ceil(_STEPS * drop / allowed if drop <= allowed else _STEPS + math.log(drop / allowed, _GROWTH))

    slowest_first = sorted(points, key=lambda point: -point.ms)
    fastest = {step(point.drop): point for point in slowest_first}
    return [point for point in slowest_first if len(point.files) == 1 or point in (fastest[step(point.drop)], also)]


def tested(job: Job, points: Sequence[Point], bound: DropBound, outputs: Outputs) -> list[Point]:
    """With their figures on the test's rows, and a bound on those that pass. The first, the original, needs no test."""
    rule, order = rule_for(job), [1 + i for i in unbeaten(points[1:])]
    passed = fixed_sequence(order, lambda i: bound(points[i].outputs(rule, outputs)), job.allowed)
    bounds, found = dict(zip(order, passed, strict=False)), []
    for index, point in enumerate(points):
        answers = point.outputs(rule, outputs)
        agreement = bound.task.agreement(answers, bound.original)
        found.append(replace(point, drop=bound.estimate(answers), agreement=agreement, bound=bounds.get(index)))
    return found


def table(points: Sequence[Point], chosen: Point) -> tuple[dict[str, Any], ...]:
    """``Report.curve``."""
    return tuple(
        {"point": number, "stages": point.stages}
        | {name: getattr(point, name) for name in ("ms", "agreement", "drop", "bound")}
        | {"chosen": point is chosen}
        for number, point in enumerate(points, 1)
    )


def _logits(rule: Rule, outputs: np.ndarray) -> np.ndarray:
    """One row for each text that the graph reads. A reranker's outputs have a row of scores for each query."""
    return outputs[outputs != -np.inf][:, None] if rule.kind == "reranking" else outputs


def _answers(rule: Rule, z: Sequence[np.ndarray], stage: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Each row's ``z`` from its own stage, laid out like these outputs of the task."""
    answers = like.copy()
    answers[like != -np.inf] = np.choose(stage[:, None], z).ravel()
    return answers
