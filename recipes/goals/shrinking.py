"""The four stages of the goal ``size``: prune, teach, round and mend. Each ends in trials, and may be resumed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from recipes import progress, storage
from recipes.goals.int8 import calibrated_scales
from recipes.goals.judge import Judge
from recipes.goals.school import LESSON_SHARE, School
from recipes.goals.trials import Trial, Trials, next_point, slope
from recipes.models.shapes import head_size, shape_of
from recipes.prune.encoder.latency import weight_count
from recipes.quantize.post_training import GPTQQuantizer, fine_tune_scales, round_to_nearest
from recipes.runtime.smoothquant_scales import store_scales
from recipes.training.packed import Batch

MOST_CUTS, MOST_ROUNDINGS, MOST_MEASURED = 3, 7, 48  # the last is in batches
FIRST_SHARE, SHARES = 0.5, (0.08, 0.85)  # of the weights in the original's layers
FIRST_COARSENESS, FIRST_PLAIN, COARSENESS = 1.5, 0.25, (1 / 32, 64.0)
PRUNING_STRAIN, TAUGHT_STRAIN = 0.3, 0.35  # what pruning may use of the loss allowed; the rest is for rounding
BITS_A_KEPT_WEIGHT = 2.0  # of the whole file: under max_mb, fewer weights do better than fewer bits than this
# Shares of all the time: for pruning, for measuring, for mending, and the least that teaching leaves.
_PRUNING, _MEASURING, _MENDING, _AFTER_TEACHING = 0.2, 0.04, 0.1, 0.42
_ROUNDING_PASSES = 25  # what rounding and saving a whole model cost, in forward passes of a batch


@dataclass
class Shrinking:
    model: Any
    school: School | None  # with none, the weights are only rounded to the nearest step
    judge: Judge
    trials: Trials
    limit: int | None  # in bytes
    end: float  # on the time.monotonic clock
    judging: float  # seconds, for one trial: a guess at first

    def __post_init__(self) -> None:
        self._mark = time.monotonic()
        self.whole = self.end - self._mark + self.trials.seconds

    def run(self) -> Trial | None:
        """The best file; or if time ran out on doubting those that passed, the least doubtful."""
        if self.school and not self.trials.past("taught"):
            self._teach(self.school, self._prune(self.school))
        if not self.trials.past("rounded"):
            self._round()
        if self.school and not self.trials.of("mended"):
            self._mend(self.school)
        doubted = [trial for trial in self.trials.of("rounded") if trial.strain is not None and trial.strain <= 1]
        return self.best or min(doubted, key=self._load, default=None)

    @property
    def best(self) -> Trial | None:
        """The coarsest that passed; or with a limit, the finest that fits. Mended, if that helped."""
        files = [trial for trial in self.trials.of("rounded", "mended") if trial.strain is not None]
        if self.limit:
            return min(files, key=lambda trial: (trial.coarseness, trial.strain), default=None)
        passed = [trial for trial in files if self._load(trial) <= 1]
        return max(passed, key=lambda trial: (trial.coarseness, -self._load(trial)), default=None)

    @property
    def student(self) -> Trial | None:
        """The float model to round: the smallest that passed, taught if that helped. None is the original."""
        found = [
            (trial.share, trial.strain or 0, trial.number)
            for trial in self.trials.of("pruned", "taught")
            if self.limit or (trial.strain or 0) <= (TAUGHT_STRAIN if trial.stage == "taught" else PRUNING_STRAIN)
        ]
        return self.trials.done[min(found)[2] - 1] if found else None

    def _prune(self, school: School) -> Trial | None:
        """Find how much can go with no training. Returns the cut to teach."""
        counter = weight_count(head_size(self.model.config))
        whole, cost = counter(shape_of(self.model)), school.overhead + self.judging
        while len(cuts := self.trials.of("pruned")) < MOST_CUTS and not self.trials.past("pruned"):
            if self.limit:
                share = 8 * self.limit / BITS_A_KEPT_WEIGHT / whole
                x = None if cuts or share > SHARES[1] else 1 / max(share, SHARES[0])
            else:
                points = [(1 / cut.share, (cut.strain or 0) / PRUNING_STRAIN) for cut in cuts]
                x = next_point(points, 4, (1 / SHARES[1], 1 / SHARES[0]), 1.2) if cuts else 1 / FIRST_SHARE
            enough = self.student and self.trials.seconds + cost > _PRUNING * self.whole
            if x is None or enough or self._left() < cost + self._rounding(school, 2):
                break
            with progress.waiting("Pruning"):
                student = school.prune(self.model, counter, 1 / x, narrowing=False)
            if student is None:
                break
            trial = self._record("pruned", student, school.share(counter, shape_of(student)))
            cost = trial.seconds if cuts else cost
        # Teaching may bring the next cut down within reach, and then it is worth more than on one that passed.
        best = self.student
        near = [c for c in cuts if (c.strain or 0) <= 1.5 * PRUNING_STRAIN and (not best or c.share < best.share)]
        return min(near, key=lambda cut: cut.share, default=best)

    def _teach(self, school: School, cut: Trial | None) -> None:
        seconds = self._left() - self.judging - max(_AFTER_TEACHING * self.whole, self._rounding(school, 4))
        if cut and not self.trials.of("taught") and seconds > self.judging:
            student = storage.load(self.trials.file(cut.number))
            with progress.waiting("Teaching"):
                school.teach(student, seconds)
            self._record("taught", student, cut.share)

    def _round(self) -> None:
        school, student = self.school, self.student
        model = storage.load(self.trials.file(student.number)) if student else self.model
        scales = calibrated_scales(model, self.judge.original, self.judge.rows)
        rounded: Callable[[float], Any] | None = None
        cost, mending = self.judging, _MENDING * self.whole if school else 0
        while (coarseness := self._next_coarseness(model, cost)) is not None:
            tried = len(self.trials.of("rounded"))
            needed = 1.2 * cost + mending * (tried > 2 and self.best is not None)
            owed = not tried or (self.limit and not self.best)  # nothing else can stand in for a file that fits
            if not owed and (tried >= self._most_roundings or self._left() < needed):
                break
            if rounded is None:
                with progress.waiting("Measuring what each error costs"):
                    rounded = (
                        GPTQQuantizer(model, self._batches(school), school.texts).at
                        if school
                        else partial(round_to_nearest, model)
                    )
            started = time.monotonic()
            with progress.waiting("Rounding"):
                store_scales(small := rounded(coarseness), scales)
            trial = self._record("rounded", small, student.share if student else 1.0, coarseness)
            cost = time.monotonic() - started + (self.judging if trial.strain is None else 0)
        for other in self.trials.of("pruned", "taught"):  # not sooner: a resumed run may yet teach one
            if other is not student:
                self.trials.file(other.number).unlink(missing_ok=True)

    def _next_coarseness(self, model: Any, cost: float) -> float | None:
        """``cost`` is the seconds that a trial takes. With nothing to deliver, a last one must not be a bet."""
        tried = [(trial.coarseness or 0, self._load(trial)) for trial in self.trials.of("rounded")]
        careful = not self.best and (self._left() < 2.5 * cost or len(tried) >= self._most_roundings - 2)
        if self.limit and tried:
            points, ends = [(1 / x, load) for x, load in tried], (1 / COARSENESS[1], 1 / COARSENESS[0])
            fineness = next_point(points, slope(points, 0.6), ends, 1.05, 0.9 ** len(tried) if careful else 0.985)
            return fineness and 1 / fineness
        if self.limit:  # a step of 4 standard deviations over 2 ** bits gives about that many bits
            bits = 8 * self.limit / sum(parameter.numel() for parameter in model.parameters())
            return max(4 / 2 ** min(bits, 8), COARSENESS[0])
        if tried:
            return next_point(tried, 2, COARSENESS, 1.1, 0.4 if careful else 0.95)
        if self.school is None:
            return FIRST_PLAIN
        return FIRST_COARSENESS / (2 if self._left() < self._rounding(self.school, 2) else 1)

    def _mend(self, school: School) -> None:
        """Train the file that only just failed, or else the best one."""
        best = self.best
        near = [
            trial
            for trial in self.trials.of("rounded")
            if not self.limit and self._load(trial) <= 1.3 and (not best or (trial.bytes or 0) < (best.bytes or 0))
        ]
        parent = min(near, key=self._load, default=best)
        seconds = min(self._left() - 1.5 * self.judging - school.overhead, _MENDING * self.whole)
        if parent and seconds > self.judging:
            model = storage.load(self.trials.file(parent.number))
            with progress.waiting("Mending"):
                end = time.monotonic() + seconds
                school.teacher.prepare(LESSON_SHARE * seconds)
                roomy = not self.limit or self._load(parent) < 0.99  # finer steps take a few more bytes
                fine_tune_scales(model, school.teacher, max(end - time.monotonic(), 1e-3), 16 if roomy else 8)
            self._record("mended", model, parent.share, parent.coarseness)

    def _record(self, stage: str, model: Any, share: float, coarseness: float | None = None) -> Trial:
        number = len(self.trials.done) + 1
        size = storage.save(model, self.trials.file(number)).stat().st_size
        strain, error, started = None, 1.0, time.monotonic()
        if coarseness is None or size <= (self.limit or math.inf):
            outputs = self.judge.original.using(model).predict(self.judge.rows, what="Judging")
            strain, error = self.judge.strain(outputs, min((trial.error for trial in self.trials.done), default=1))
            self.judging = time.monotonic() - started
        self._mark, seconds = time.monotonic(), time.monotonic() - self._mark
        counted = None if coarseness is None else size
        self.trials.add(trial := Trial(number, stage, share, coarseness, counted, strain, error, seconds))
        what = f"{share:.0%} of the layers' weights" if coarseness is None else f"{size / 1e6:.2f} MB"
        progress.notice(
            f"Trial {number}, {stage}: {what}, {'too large' if strain is None else f'strain {strain:.2f}'}."
        )
        return trial

    @property
    def _most_roundings(self) -> int:
        """A size is exact. A strain is not, and more trials would only give a file more chances to pass by luck."""
        return MOST_ROUNDINGS * (2 if self.limit else 1)

    def _load(self, trial: Trial) -> float:
        """A file passes at 1 or less."""
        return (trial.bytes or 0) / self.limit if self.limit else self.trials.believed(trial)

    def _batches(self, school: School) -> Iterator[Batch]:
        end = time.monotonic() + _MEASURING * self.whole
        for count, batch in enumerate(islice(school.batches, MOST_MEASURED), 1):
            yield batch
            if count >= 2 * school.surveyed and time.monotonic() > end:
                return

    def _rounding(self, school: School, trials: int) -> float:
        """A guess at the seconds that it takes to measure, and then to round and judge this many times."""
        return school.overhead + _MEASURING * self.whole + trials * (_ROUNDING_PASSES * school.one_pass + self.judging)

    def _left(self) -> float:
        return self.end - time.monotonic()
