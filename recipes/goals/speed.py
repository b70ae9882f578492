"""The goal ``speed``: make students, put cascades together from them, and deliver the fastest that passes the test."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from recipes import machine, progress, storage
from recipes.errors import InputError
from recipes.goals import curve, int8, output, saved_curve, speed_trials
from recipes.goals.curve import NGRAMS, ORIGINAL, Outputs, Point
from recipes.goals.drop import DropBound
from recipes.goals.job import Job, Outcome
from recipes.goals.matching import FEWEST_TO_MATCH
from recipes.goals.search import Search, Trial, trial_table
from recipes.models import find_encoder
from recipes.models.blocks import DESCRIBED

_TUNING_SHARE = 0.035  # of the time, for the original to read the tuning rows


class _Unpruned(Exception):
    """Why the result is that of the goal int8, and what the user can do about it."""

    def __init__(self, reason: str, advice: str = "", **tables: Any) -> None:
        self.reason, self.advice, self.tables = reason, advice, tables


def run(job: Job) -> Outcome:
    """Write the int8 file, and put a faster one in its place if any is close enough. Otherwise say why."""
    if job.point:
        with saved_curve.opened(job.key, job.point) as (folder, points, trials, baseline):
            return _deliver(job, folder, points, points[job.point - 1], trials, baseline)
    baseline = int8.run(job)
    int8_ms = curve.mean_ms(job, {ORIGINAL: job.draft / output.MODEL})[ORIGINAL]
    try:
        return _choose(job, _search(job, baseline, int8_ms), baseline)
    except _Unpruned as why:
        if job.max_ms and int8_ms > job.max_ms:
            advice = why.advice or "Raise max_ms."
            raise InputError(f"{why.reason}, and int8 takes {int8_ms:.3g} ms. {advice}") from None
        progress.notice(note := f"{why.reason}, so this is the result of the goal int8. {why.advice}".strip())
        return replace(baseline, notes=(*baseline.notes, note), **why.tables)


class _Searched(NamedTuple):
    """What is left of a search, without the teacher's cache."""

    trials: list[Trial]
    front: list[Point]
    test_rows: datasets.Dataset
    test: DropBound
    tuning_rows: int
    note: str  # about the test


def _new_search(job: Job, int8_ms: float) -> Search:
    if job.max_ms and int8_ms <= job.max_ms:
        raise _Unpruned("The whole model is within max_ms")
    if job.student is None and find_encoder(job.model) is None:
        raise _Unpruned(f"Pruning takes only {DESCRIBED}", "Pass a pretrained model as student.")
    if not job.max_drop and not job.max_ms:
        raise _Unpruned("No pruned model can promise max_drop=0")
    # The original has read the held-out rows by now. What is left is two passes that are no slower than int8.
    row_seconds = job.budget.row_seconds
    seconds = job.budget.left_to_search() + len(job.held_out) * (row_seconds - 2 * int8_ms / 1000 / job.batch_size)
    search = Search(job, seconds, _TUNING_SHARE, job.batch_size)
    if not search.has_rows:
        raise _Unpruned(f"Pruning needs {search.rows_needed}", "Pass more; they need no labels.")
    lacking = 2.5 * search.students.pruning_seconds + len(search.rows) * row_seconds - search.left
    if not search.trials and lacking > 0:
        raise _Unpruned("There was no time to prune", f"Add {math.ceil(lacking / 45)} to minutes.")
    return search


def _search(job: Job, baseline: Outcome, int8_ms: float) -> _Searched:
    """Make the students, and find the Pareto front of all that can be put together from them."""
    search, folder = _new_search(job, int8_ms), job.workspace.folder
    curve.copy_graph(job.draft / output.MODEL, folder / f"{ORIGINAL}.onnx")
    count = len(search.rows)
    evaluating = count / 2 * int8_ms / 1000 / job.batch_size + 0.15 * search.students.pruning_seconds
    search.begin(evaluating)
    bound, test_rows, test, note = search.bound, search.test_rows, search.test, search.test_note("fastest")
    job = replace(job, cascade=job.cascade and count >= FEWEST_TO_MATCH and test.enough_rows)
    outputs, started = Outputs(job, search.rows), time.monotonic()
    bound(outputs[ORIGINAL])
    # The original and the students will read the test's rows and some held-out ones, and be timed.
    search.reserve(min(4 * (time.monotonic() - started) + 5, search.left / 4))
    speed_trials.run(job, search, baseline, outputs, int8_ms / job.max_ms if job.max_ms else None)
    if not (trials := search.trials):
        raise _Unpruned("This model has too little left to remove")
    del search
    machine.release_memory()
    names = [NGRAMS, *(trial.name for trial in trials), ORIGINAL]
    with progress.waiting("Finding the Pareto front"):
        front = curve.front(job, [name for name in names if (folder / f"{name}.onnx").exists()], bound, outputs)
    return _Searched(trials, front, test_rows, test, count, note)


def _choose(job: Job, found: _Searched, baseline: Outcome) -> Outcome:
    """Test the front, save it as the curve, and deliver the last point to pass, or the best within ``max_ms``."""
    folder, trials, test = job.workspace.folder, found.trials, found.test
    with progress.waiting("Testing the curve"):
        within = _best_within(job, found.front, job.max_ms) if job.max_ms else None
        untested = curve.thinned(found.front, job.allowed, within)
        points = curve.tested(job, untested, test, Outputs(job, found.test_rows))
    passed = [i for i, point in enumerate(points) if point.bound is not None]
    last_to_pass = min(passed, key=lambda i: points[i].cost, default=0)
    points = points if test.enough_rows else [replace(point, bound=None) for point in points]
    best = points[untested.index(within) if within else last_to_pass]
    baseline = replace(baseline, tuning_rows=found.tuning_rows)
    saved_curve.save(job, points, trials, baseline)
    if job.max_ms and not within and (ms := _timed(job, best := points[-1])) > job.max_ms:
        raise InputError(
            f"max_ms={job.max_ms:g} can't be reached: the fastest model takes about {ms:.3g} ms. Raise it or "
            f"minutes, or add point={len(points)} to this call to write that model."
        )
    tables = {
        "candidates": trial_table(trials, speed_trials.report_row),
        "curve": curve.table(points, points[0]),
        "tuning_rows": found.tuning_rows,
    }
    if best is points[0]:
        raise _Unpruned("No pruned model was both close enough and faster", "Raise minutes or max_drop.", **tables)
    outputs, lost = job.check(best.write(job, folder, folder / "best.onnx"), job.batch_size)
    if lost and not job.max_ms:
        raise _Unpruned(
            f"The pruned model passed on the tuning rows but lost {100 * lost:.2f} points on the held-out ones",
            "Pass training rows that are more like those, or more of them.",
            **tables,
        )
    notes = () if job.max_ms else (found.note,)
    return replace(_deliver(job, folder, points, best, trials, baseline, notes), outputs=outputs)


def _best_within(job: Job, points: Sequence[Point], max_ms: float) -> Point | None:
    """The point with the least estimated drop whose own graph, when it is timed, is fast enough."""
    slower = 1.0
    for point in sorted(points[1:], key=lambda point: (point.drop, point.ms)):
        if point.ms * slower <= max_ms:
            if (ms := _timed(job, point)) <= max_ms:
                return point
            slower = ms / point.ms
    return None


def _timed(job: Job, point: Point) -> float:
    folder = job.workspace.folder
    return curve.mean_ms(job, {"best": point.write(job, folder, folder / "best.onnx")})["best"]


def _deliver(
    job: Job,
    folder: Path,
    points: Sequence[Point],
    point: Point,
    trials: Sequence[Trial],
    baseline: Outcome,
    notes: tuple[str, ...] = (),
) -> Outcome:
    """Put a point's files in the draft. ``folder`` has those of its stages."""
    trial = next((trial for trial in trials if trial.name == point.student), None)
    candidates = trial_table(trials, speed_trials.report_row, trial)
    outcome = replace(baseline, candidates=candidates, curve=curve.table(points, point))
    for stale in job.draft.glob(f"{output.MODEL}*"):
        stale.unlink()
    point.write(job, folder, job.draft / output.MODEL)
    if trial is None:
        return outcome
    student: Any = storage.load(shutil.copyfile(folder / f"{point.student}.h5", job.draft / output.PRUNED))
    student.config.to_json_file(job.draft / "config.json")
    float_layers = speed_trials.float_layers(job, student, baseline)
    float_layers = baseline.float_layers if ORIGINAL in point.files else float_layers  # which include the student's
    return replace(outcome, notes=notes, writer="direct", float_layers=float_layers, student=student)
