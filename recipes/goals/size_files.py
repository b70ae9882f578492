"""The files of the goal ``size``: quantize one model at several step sizes, and test the files or fit a size limit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice, takewhile
from typing import Any

import numpy as np

from recipes import machine, progress
from recipes.goals.bisection import next_point, slope
from recipes.goals.int8 import smoothquant_scales
from recipes.goals.search import Search, Trial
from recipes.quantize.post_training import GPTQQuantizer, round_to_nearest
from recipes.runtime.stored_codes import store_scales
from recipes.training.packed import Batch

STAGE = "rounded"  # as report.json names it
MOST_FILES, MOST_CALIBRATION_BATCHES = 12, 192
FIRST_STEP_SIZE, FIRST_NEAREST_STEP_SIZE, STEP_SIZES = 0.7, 0.25, (1 / 32, 64.0)  # in standard deviations
SAFE = 2 / 3  # of the drop that the student leaves, which the first file of the test may use
_LEAST_USED = 0.02  # likewise: a file that changes no answer in a sample will change some elsewhere
_CALIBRATION = 0.08  # of all the time
_GROWTH = 1.15, 1.5  # the least and the most by which a step size exceeds the one before it in the test
_RETRY = 1.7  # by which the step size shrinks after the first file of the test has failed
_QUANTIZING_PASSES = 25  # what quantizing and saving a whole model cost, in forward passes of a batch


def seconds_for(search: Search, files: int, share: float = 1) -> float:
    """A guess at the time to calibrate a model with this share of the weights, and to make and test some files."""
    each = share * _QUANTIZING_PASSES * search.students.pass_seconds + search.evaluating
    return share * search.students.pruning_seconds + _CALIBRATION * search.seconds + search.evaluating + files * each


class Files:
    def __init__(self, search: Search, student: Trial | None, gptq: bool) -> None:
        """A ``student`` of None is the original. Without ``gptq`` its weights are rounded to the nearest step."""
        self.search, self.student, self.gptq = search, student, gptq
        self.share = student.share if student else 1.0
        # Few rows or a trimmed vocabulary give even the original a bound above zero.
        self.floor = student.drop_share if student else min(0.9, search.bound(search.reference) / search.allowed)
        self._cost = seconds_for(search, 1, self.share) if gptq else search.evaluating  # of the next file
        self._bounds: dict[int, float] = {}

    @property
    def made(self) -> list[Trial]:
        """From the smallest step size up. A resumed search finds those of its earlier run here."""
        return sorted(self._history(), key=lambda trial: trial.step_size)

    def passing(self) -> list[Trial]:
        """The files that pass the fixed-sequence test, from the largest to the smallest.

        A failure ends the test, so it starts with a file that has room to spare on the search's rows.
        """
        if not self.made:
            self._make(FIRST_STEP_SIZE if self.gptq else FIRST_NEAREST_STEP_SIZE)
        while (used := self._used(finest := self.made[0])) > SAFE and not finest.tested and self._has_time():
            if (step_size := next_point([(finest.step_size, used / SAFE)], 2, STEP_SIZES, 1.4, 0.55)) is None:
                break
            self._make(step_size)
        return self._test()

    def retry(self) -> list[Trial]:
        """If even the largest file has failed, start the test again from a larger one, until one passes."""
        while self._has_time() and (step_size := self.made[0].step_size / _RETRY) >= STEP_SIZES[0]:
            self._make(step_size, test=True)
            if passed := self._test():
                return passed
        return []

    def fitting(self, limit: float) -> list[Trial]:
        """The files of at most ``limit`` bytes, from the smallest up. A size is exact, and needs no test."""

        def fit() -> list[Trial]:
            return [trial for trial in reversed(self.made) if trial.bytes <= limit]

        if not self.made:  # a step of 4 standard deviations over 2 ** bits gives about that many bits
            bits = 8 * limit / sum(parameter.numel() for parameter in self._model.parameters())
            self._make(max(4 / 2 ** min(bits, 8), STEP_SIZES[0]))
        while not fit() or (len(self.made) < MOST_FILES and self.search.left > 1.2 * self._cost):
            points = [(1 / trial.step_size, trial.bytes / limit) for trial in self._history()]  # both rise together
            hurried = not fit() and (self.search.left < 2.5 * self._cost or len(points) > MOST_FILES / 2)
            ends, aim = (1 / STEP_SIZES[1], 1 / STEP_SIZES[0]), 0.9 ** len(points) if hurried else 0.985
            if (inverse := next_point(points, slope(points, 0.6), ends, 1.05, aim)) is None:
                break
            self._make(1 / inverse)
        return fit()

    def _history(self) -> list[Trial]:
        return [trial for trial in self.search.trials if trial.step_size and trial.share == self.share]

    def _make(self, step_size: float, test: bool = False) -> None:
        """A file that is made for the ``test`` needn't read the search's rows, unless those are too few."""
        quantized, started = self._quantizer, time.monotonic()
        machine.release_memory()
        with progress.waiting("Quantizing"):
            store_scales(small := quantized(step_size), self._scales)
        machine.release_memory()
        trial = self.search.record(STAGE, small, self.share, step_size, test=test and self.search.test.enough_rows)
        self._cost = time.monotonic() - started + (0 if trial.evaluated else self.search.evaluating)

    def _test(self) -> list[Trial]:
        return list(takewhile(lambda trial: self._bound(trial) <= self.search.allowed, self._sequence()))

    def _sequence(self) -> Iterator[Trial]:
        """Ever smaller files, each made when the test asks for it. Only the search's rows choose their step sizes."""
        rest = self.made
        while rest:
            yield (last := rest[0])
            step_size = last.step_size * float(np.clip(self._expected(last.step_size) ** -0.25, *_GROWTH))
            following = rest[1].step_size if rest[1:] else math.inf  # which leaves a gap that may need a file too
            step_size = min(step_size, following / _GROWTH[0], STEP_SIZES[1])
            if following > _GROWTH[1] * last.step_size and step_size > last.step_size and self._has_time():
                self._make(step_size, test=True)
            rest = [trial for trial in self.made if trial.step_size > last.step_size]

    def _bound(self, trial: Trial) -> float:
        if trial.number not in self._bounds:
            self._bounds[trial.number] = self.search.tested(trial)
        # Too few rows give no error rate, and one half of them would let a file pass by luck.
        searched = 0 if self.search.test.enough_rows else trial.drop_share * self.search.allowed
        return max(self._bounds[trial.number], searched)

    def _used(self, trial: Trial) -> float:
        """The share that a file uses of the drop that the student leaves."""
        return (trial.drop_share - self.floor) / (1 - self.floor)

    def _expected(self, step_size: float) -> float:
        """What a file would use, by the search's rows. The drop grows about as the square of the step size."""
        searched = [trial for trial in self.made if not trial.tested]
        used = max(_LEAST_USED, sum(map(self._used, searched)))
        return used * step_size**2 / sum(trial.step_size**2 for trial in searched)

    def _has_time(self) -> bool:
        """For one more file, and to test one that has been made."""
        untested = any(not trial.tested and trial.number not in self._bounds for trial in self.made)
        return len(self.made) < MOST_FILES and self.search.left > self._cost + untested * self.search.evaluating

    @cached_property
    def _model(self) -> Any:
        return self.search.load(self.student)

    @cached_property
    def _scales(self) -> Any:
        return smoothquant_scales(self.search.job, self._model, self.search.rows)

    @cached_property
    def _quantizer(self) -> Callable[[float], Any]:
        if not self.gptq:
            return partial(round_to_nearest, self._model)
        with progress.waiting("Collecting calibration statistics"):
            return GPTQQuantizer(self._model, self._calibration_set(), self.search.texts).at

    def _calibration_set(self) -> Iterator[Batch]:
        students, end = self.search.students, time.monotonic() + _CALIBRATION * self.search.seconds
        for count, batch in enumerate(islice(students.batches, MOST_CALIBRATION_BATCHES), 1):
            yield batch
            if count >= 2 * students.calibration_batches and time.monotonic() > end:
                return
