"""The candidates that the goal ``size`` proposes: prune, distil, quantize with GPTQ, and fine-tune the scales.

Each stage reads the search's history to see what is left to try, so any of them can be resumed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from recipes import progress
from recipes.goals.bisection import next_point, slope
from recipes.goals.int8 import smoothquant_scales
from recipes.goals.search import Search, Trial
from recipes.goals.students import TEACHER_SHARE
from recipes.models.shapes import head_size, require_encoder, shape_of
from recipes.prune.latency import weight_count
from recipes.quantize.post_training import GPTQQuantizer, fine_tune_scales, round_to_nearest
from recipes.runtime.stored_codes import store_scales
from recipes.training.packed import Batch

STAGES = PRUNED, DISTILLED, QUANTIZED, TUNED = "pruned", "distilled", "quantized", "scales fine-tuned"
_IN_REPORT = dict(zip(STAGES, ("pruned", "taught", "rounded", "mended"), strict=True))  # report.json's names

MOST_PRUNINGS, MOST_QUANTIZATIONS, MOST_CALIBRATION_BATCHES = 3, 7, 48
FIRST_SHARE, SHARES = 0.5, (0.08, 0.85)  # of the weights in the original's layers
FIRST_STEP_SIZE, FIRST_NEAREST_STEP_SIZE, STEP_SIZES = 1.5, 0.25, (1 / 32, 64.0)  # in standard deviations
DROP_SHARES = {PRUNED: 0.3, DISTILLED: 0.35}  # what a float student may use; the rest is for quantization
BITS_A_KEPT_WEIGHT = 2.0  # of the whole file: under max_mb, fewer weights do better than fewer bits than this
_STEEPEST = 4  # the drop grows with about the square of the step size, and faster than this power only by luck
# Shares of all the time: for pruning, calibration and fine-tuning the scales, and the least that distillation leaves.
_PRUNING, _CALIBRATION, _TUNING, _AFTER_DISTILLING = 0.2, 0.04, 0.1, 0.42
_QUANTIZING_PASSES = 25  # what quantizing and saving a whole model cost, in forward passes of a batch


def report_row(trial: Trial) -> dict[str, Any]:
    size = {"coarseness": trial.step_size or None, "bytes": trial.bytes if trial.step_size else None}
    return {"stage": _IN_REPORT[trial.stage], "share": trial.share, **size}


def believed_drop_share(trial: Trial, trials: Sequence[Trial]) -> float:
    """A file's own, unless one with a slightly larger step did so much worse that this one must have been lucky."""
    coarser = [other for other in trials if other.stage == QUANTIZED and other.step_size > trial.step_size]
    return max([trial.drop_share, *(t.drop_share * (trial.step_size / t.step_size) ** _STEEPEST for t in coarser)])


def best_file(trials: Sequence[Trial], limited: bool = False) -> Trial | None:
    """The file with the largest step that passed; or under a size limit, the one with the smallest step that fits."""
    files = [trial for trial in trials if trial.step_size and trial.evaluated]
    if limited:
        return min(files, key=lambda trial: (trial.step_size, trial.drop_share), default=None)
    passed = [trial for trial in files if believed_drop_share(trial, trials) <= 1]
    return max(passed, key=lambda trial: (trial.step_size, -believed_drop_share(trial, trials)), default=None)


class Stages:
    def __init__(self, search: Search, nearest_only: bool) -> None:
        """``nearest_only`` leaves one stage, which rounds the original's weights to the nearest step."""
        self.search, self.nearest_only = search, nearest_only
        self.limit = 1e6 * (search.job.max_mb or 0)  # in bytes

    def run(self) -> Trial | None:
        """The best file; or if each that passed may have been lucky, the one that is least in doubt."""
        if not self.nearest_only and not self._of(QUANTIZED):
            self._distil(self._prune())
        if not self._of(TUNED):
            self._quantize()
            if not self.nearest_only:
                self._tune_scales()
        passed = [trial for trial in self._of(QUANTIZED) if trial.passed]
        return self._best() or min(passed, key=self._used, default=None)

    def _prune(self) -> Trial | None:
        """Find how much can go with no training. Returns the student to distil into."""
        search, students, model = self.search, self.search.students, self.search.job.model
        count = weight_count(head_size(model.config), require_encoder(model).blocks[0].gated)
        cost = students.pruning_seconds + search.evaluating
        while len(pruned := self._of(PRUNED)) < MOST_PRUNINGS and not self._of(DISTILLED):
            if self.limit:
                share = 8 * self.limit / BITS_A_KEPT_WEIGHT / count(shape_of(model))
                ratio = None if pruned or share > SHARES[1] else 1 / max(share, SHARES[0])
            else:
                points = [(1 / trial.share, trial.drop_share / DROP_SHARES[PRUNED]) for trial in pruned]
                ratio = next_point(points, 4, (1 / SHARES[1], 1 / SHARES[0]), 1.2) if pruned else 1 / FIRST_SHARE
            enough = self._student() and search.spent + cost > _PRUNING * search.seconds
            if ratio is None or enough or search.left < cost + self._quantizing_seconds(2):
                break
            with progress.waiting("Structured pruning"):
                student = students.prune(model, count, 1 / ratio, narrower=False)
            if student is None:
                break
            trial = search.record(PRUNED, student, students.share(count, student))
            cost = trial.seconds if pruned else cost
        # Distillation may bring the next student down within reach, and then it is worth more than on one that passed.
        best = self._student()
        near = [t for t in pruned if t.drop_share <= 1.5 * DROP_SHARES[PRUNED] and (not best or t.share < best.share)]
        return min(near, key=lambda trial: trial.share, default=best)

    def _distil(self, parent: Trial | None) -> None:
        search = self.search
        seconds = search.left - search.evaluating - max(_AFTER_DISTILLING * search.seconds, self._quantizing_seconds(4))
        if parent and not self._of(DISTILLED) and seconds > search.evaluating:
            student = search.load(parent)
            with progress.waiting("Knowledge distillation"):
                search.students.distil(student, seconds)
            search.record(DISTILLED, student, parent.share)

    def _quantize(self) -> None:
        search, student = self.search, self._student()
        model = search.load(student)
        scales = smoothquant_scales(search.job, model, search.rows)
        quantized: Callable[[float], Any] | None = partial(round_to_nearest, model) if self.nearest_only else None
        cost, tuning = search.evaluating, 0 if self.nearest_only else _TUNING * search.seconds
        while (step_size := self._next_step_size(model, cost)) is not None:
            tried = len(self._of(QUANTIZED))
            needed = 1.2 * cost + tuning * (tried > 2 and self._best() is not None)
            owed = not tried or (self.limit and not self._best())  # nothing else can stand in for a file that fits
            if not owed and (tried >= self._most_quantizations() or search.left < needed):
                break
            if quantized is None:
                with progress.waiting("Collecting calibration statistics"):
                    quantized = GPTQQuantizer(model, self._calibration_set(), search.texts).at
            started = time.monotonic()
            with progress.waiting("Quantizing"):
                store_scales(small := quantized(step_size), scales)
            trial = search.record(QUANTIZED, small, student.share if student else 1.0, step_size)
            cost = time.monotonic() - started + (0 if trial.evaluated else search.evaluating)
        for other in self._of(PRUNED, DISTILLED):  # not sooner: a resumed run may yet distil into one
            if other is not student:
                search.discard(other)

    def _next_step_size(self, model: Any, cost: float) -> float | None:
        """``cost`` is the seconds that a trial takes. With nothing to deliver, a last one must not be a bet."""
        tried = [(trial.step_size, self._used(trial)) for trial in self._of(QUANTIZED)]
        careful = not self._best() and (self.search.left < 2.5 * cost or len(tried) >= self._most_quantizations() - 2)
        if self.limit and tried:  # the bytes grow with the inverse of the step size
            points, ends = [(1 / x, used) for x, used in tried], (1 / STEP_SIZES[1], 1 / STEP_SIZES[0])
            inverse = next_point(points, slope(points, 0.6), ends, 1.05, 0.9 ** len(tried) if careful else 0.985)
            return inverse and 1 / inverse
        if self.limit:  # a step of 4 standard deviations over 2 ** bits gives about that many bits
            bits = 8 * self.limit / sum(parameter.numel() for parameter in model.parameters())
            return max(4 / 2 ** min(bits, 8), STEP_SIZES[0])
        if tried:
            return next_point(tried, 2, STEP_SIZES, 1.1, 0.4 if careful else 0.95)
        if self.nearest_only:
            return FIRST_NEAREST_STEP_SIZE
        return FIRST_STEP_SIZE / (2 if self.search.left < self._quantizing_seconds(2) else 1)

    def _tune_scales(self) -> None:
        """Train the file that only just failed, or else the best one."""
        search, students, best = self.search, self.search.students, self._best()
        near = [t for t in self._of(QUANTIZED) if self._used(t) <= 1.3 and (not best or t.bytes < best.bytes)]
        parent = best if self.limit else min(near, key=self._used, default=best)
        seconds = min(search.left - 1.5 * search.evaluating - students.pruning_seconds, _TUNING * search.seconds)
        if parent and seconds > search.evaluating:
            model = search.load(parent)
            with progress.waiting("Fine-tuning the scales"):
                end = time.monotonic() + seconds
                students.teacher.prepare(TEACHER_SHARE * seconds)
                roomy = not self.limit or self._used(parent) < 0.99  # finer scales take a few more bytes
                fine_tune_scales(model, students.teacher, max(end - time.monotonic(), 1e-3), 16 if roomy else 8)
            search.record(TUNED, model, parent.share, parent.step_size)

    def _of(self, *stages: str) -> list[Trial]:
        return [trial for trial in self.search.trials if trial.stage in stages]

    def _best(self) -> Trial | None:
        return best_file(self.search.trials, bool(self.limit))

    def _student(self) -> Trial | None:
        """The float model to quantize: the smallest that passed, distilled if that helped. None is the original."""
        passed = [t for t in self._of(PRUNED, DISTILLED) if self.limit or t.drop_share <= DROP_SHARES[t.stage]]
        return min(passed, key=lambda trial: (trial.share, trial.drop_share), default=None)

    def _used(self, trial: Trial) -> float:
        """The share of the size limit, or else of the drop allowed, that a file uses."""
        return trial.bytes / self.limit if self.limit else believed_drop_share(trial, self.search.trials)

    def _most_quantizations(self) -> int:
        """A size is exact. An estimated drop is not, and more trials would give a file more chances to pass by luck."""
        return MOST_QUANTIZATIONS * (2 if self.limit else 1)

    def _calibration_set(self) -> Iterator[Batch]:
        students, end = self.search.students, time.monotonic() + _CALIBRATION * self.search.seconds
        for count, batch in enumerate(islice(students.batches, MOST_CALIBRATION_BATCHES), 1):
            yield batch
            if count >= 2 * students.calibration_batches and time.monotonic() > end:
                return

    def _quantizing_seconds(self, trials: int) -> float:
        """A guess at the time that it takes to calibrate, and then to quantize and evaluate this many times."""
        search, students = self.search, self.search.students
        each = _QUANTIZING_PASSES * students.pass_seconds + search.evaluating
        return students.pruning_seconds + _CALIBRATION * search.seconds + trials * each
