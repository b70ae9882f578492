"""The search that the goals ``speed`` and ``size`` share.

A goal proposes candidates. The search saves each one, bounds its drop on half of the tuning rows, times it if it is for
speed, and adds the trial to a history in the resume cache, from which an interrupted run goes on. The other half is
kept back to test the result.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recipes import files, progress, storage
from recipes.goals import int8, output, training_rows
from recipes.goals.drop import ERROR_RATE, DropBound
from recipes.goals.job import Job, Outcome
from recipes.goals.matching import FEWEST_TO_MATCH, matched
from recipes.goals.students import Students
from recipes.measure import Predictor, time_predictors
from recipes.models import find_encoder
from recipes.models.shapes import shape_of
from recipes.runtime import Exporter
from recipes.tasks import ClassTask
from recipes.training.int8_teacher import Int8Teacher

FEWEST_ROWS = 16  # to tune on; a student needs three times as many to learn from
_ENOUGH_ROWS = 1000  # to test a drop of one point on
_MORE_TUNING_SHARE = 0.065  # of the time, on top of a goal's usual share, to get enough
_WORTH_INT8 = 15  # times the seconds of one pruning: a shorter search doesn't repay the export of an int8 teacher
_HISTORY = "history"
_TIMED_ROWS = 64
_WORST = 1000.0  # the drop share of a candidate whose outputs are not finite, since JSON has no infinity


@dataclass(frozen=True)
class Trial:
    number: int
    stage: str  # the last thing that was done to the candidate
    share: float  # of the original's layers that it keeps: of their time for speed, and of their weights for size
    drop_share: float = math.inf  # the bound on its drop, over the drop allowed, so it passes at 1 or less
    seconds: float = 0  # since the trial before
    bytes: int = 0  # of its HDF5 file
    step_size: float = 0  # if it is quantized
    speed: float = 0  # over that of the unpruned int8 file, if it was timed
    shape: dict[str, Any] | None = None  # likewise
    tested: bool = False  # whether `drop_share` is from the test's rows, and not from the search's

    @property
    def name(self) -> str:
        """Of its files, without the suffix, if it is in the search's first history."""
        return f"{_HISTORY}-{self.number}"

    @property
    def passed(self) -> bool:
        return self.drop_share <= 1

    @property
    def evaluated(self) -> bool:
        """A file over the size limit is not worth evaluating."""
        return self.drop_share < math.inf


class Search:
    def __init__(self, job: Job, seconds: float, tuning_share: float, batch_size: int = 1) -> None:
        """Set aside as many tuning rows as the original can read in that share of the ``seconds``."""
        self.job, self.seconds, self.allowed, self.batch_size = job, seconds, job.allowed, batch_size
        self._started = self._last_trial = time.monotonic()
        most = len(job.original.task.sample(job.train, 32 * job.original.task.tuning_rows, job.seed)) // 4
        rate = 2 * seconds / job.budget.row_seconds
        usual, affordable = int(tuning_share * rate), int((tuning_share + _MORE_TUNING_SHARE) * rate)
        wanted = min(most, max(4 * FEWEST_ROWS, usual, min(affordable, _ENOUGH_ROWS)))
        count = int(job.workspace.remember("search-rows", lambda: wanted))  # a resumed run keeps its rows
        self.rows, self.training, self.texts = training_rows.split(job.original, job.train, count, job.seed)
        self.has_rows = count >= FEWEST_ROWS and bool(self.texts)
        self.evaluating = 0.0  # the seconds that `record` takes
        self.start = job.model if job.student is None else job.student  # what the first student is made from
        self.resume(_HISTORY)

    def resume(self, history: str) -> None:
        """Go on from the trials under this name, in the time that they have left. A damaged history has none."""
        self._history = self.job.workspace.folder / f"{history}.json"
        self.trials: list[Trial] = []
        with suppress(OSError, ValueError, TypeError):
            self.trials = [Trial(**fields) for fields in json.loads(self._history.read_bytes())]
            progress.notice(f"Resuming the search after trial {len(self.trials)}.")
        self._end = self._started + self.seconds - self.spent

    def begin(self, evaluating: float) -> None:
        """Read the tuning rows with the original, and start the first trial. ``evaluating`` is a first guess.

        ``rows`` become the search's half, which ``bound`` judges, and ``test`` judges ``test_rows``. A size limit
        needs no test.
        """
        job, task, remember = self.job, self.job.original.task, self.job.workspace.remember
        match = len(self.rows) >= FEWEST_TO_MATCH and isinstance(task, ClassTask)
        self.rows, self.test_rows = training_rows.halves(task, self.rows)
        self.reference = remember("search-reference", lambda: job.original.predict(self.rows, what="Tuning"))
        self._hand_over_labels()
        if match:
            self.rows, self.reference = matched(job, "search-spliced", self.rows, self.reference)
        self.bound = DropBound.of(job, self.rows, self.reference, match)
        if not job.max_mb:
            original = remember("test-reference", lambda: job.original.predict(self.test_rows, what="Tuning"))
            if match:
                self.test_rows, original = matched(job, "test-spliced", self.test_rows, original)
            self.test = DropBound.of(job, self.test_rows, original, match)
        self.evaluating, self._last_trial = evaluating, time.monotonic()
        self.seconds = self.left + self.spent

    def _hand_over_labels(self) -> None:
        """Let the students learn from the labels, unless the tuning rows show that the original doesn't share them."""
        task = self.job.original.task
        wanted = self.job.labelled and self.has_rows and find_encoder(self.start) is not None  # or there is no student
        labels = training_rows.label_matrix(task, self.training, len(self.texts)) if wanted else None
        if labels is not None and training_rows.label_matrix(task, self.rows, 0) is not None:
            self.students.augmentation.labels = None if task.doubt(self.rows, self.reference, "") else labels

    @property
    def spent(self) -> float:
        return sum(trial.seconds for trial in self.trials)

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def reserve(self, seconds: float) -> None:
        """Set time aside for what follows the last trial."""
        self._end -= seconds
        self.seconds -= seconds

    @cached_property
    def students(self) -> Students:
        special = self.job.original.tokenizer.all_special_ids
        return Students(self.start, self.texts, special, self.seconds, self.job.seed + len(self.trials))

    def use_int8_teacher(self, baseline: Outcome) -> None:
        """If that saves time, or the students start from another model. It has the float layers of ``baseline``."""
        job, given = self.job, self.job.student is not None
        if given or self.seconds > _WORTH_INT8 * self.students.pruning_seconds:
            batched = replace(job, batch_size=32, batch_invariant=True, target="onnxruntime")
            plan = int8.plan_like(replace(baseline, refined=False), batched, job.model, job.tuning)
            path, exporter = job.workspace.folder / "teacher.onnx", Exporter(job.model, job.original.tokenizer)
            exporter.write(path, replace(plan, hidden_states=not given))
            self.students.learn_from(Int8Teacher(job.model, path, job.original.backend.threads), given)

    @property
    def rows_needed(self) -> str:
        unit = "queries" if self.job.original.task.by_query else "rows"
        return f"{4 * FEWEST_ROWS} different {unit} besides the held-out ones"

    def record(
        self,
        stage: str,
        model: Any,
        share: float,
        step_size: float = 0,
        export: Callable[[Any, Path], Path] | None = None,
        drop: Callable[[Trial, np.ndarray], float] | None = None,
        test: bool = False,
    ) -> Trial:
        """Evaluate a candidate. With ``export``, which writes its ONNX file, that file is evaluated and timed.

        ``drop`` judges it by its outputs, in place of ``bound``. With ``test`` it reads only the test's rows.
        """
        job, number, started = self.job, len(self.trials) + 1, time.monotonic()
        size = storage.save(model, self.file(number)).stat().st_size
        trial = Trial(number, stage, share, bytes=size, step_size=step_size, tested=test)
        rows, bound_of = (self.test_rows, self.test) if test else (self.rows, self.bound)
        what = f"{size / 1e6:.2f} MB" if step_size else f"{share:.0%} of the layers' weights"
        found = "too large"
        if not (step_size and job.max_mb and size > 1e6 * job.max_mb):
            candidate = job.original.using(export(model, self.file(number, ".onnx")) if export else model)
            if export:
                shape = json.loads(json.dumps(asdict(shape_of(model))))  # with lists, as the history gives it back
                trial = replace(trial, speed=self._speed(candidate), shape=shape)
                what = f"{trial.speed:.1f}x the speed of int8"
            outputs = candidate.predict(rows, self.batch_size, "Testing" if test else "Evaluating")
            bound = drop(trial, outputs) if drop else bound_of(outputs)
            trial = replace(trial, drop_share=max(0.0, min(_WORST, bound / self.allowed)))
            found = f"{trial.drop_share:.0%} of the {100 * self.allowed:.2g} points allowed"
            found = f"in the test it uses {found}" if test else f"estimated drop {found}"
            self.evaluating = time.monotonic() - started
        self._last_trial, seconds = time.monotonic(), time.monotonic() - self._last_trial
        self.trials.append(replace(trial, seconds=seconds))
        with files.staging(job.workspace.folder) as staged:
            (staged / self._history.name).write_text(json.dumps(list(map(asdict, self.trials))), encoding="utf-8")
        progress.notice(f"Trial {number}, {stage}: {what}, {found}.")
        return self.trials[-1]

    def tested(self, trial: Trial) -> float:
        """The bound on the drop of a trial's HDF5 file, from the test's rows."""
        if trial.tested:
            return trial.drop_share * self.allowed
        candidate = self.job.original.using(self.load(trial))
        bound = self.test(candidate.predict(self.test_rows, self.batch_size, "Testing"))
        progress.notice(f"In the test, trial {trial.number} uses {bound / self.allowed:.0%} of the drop allowed.")
        return bound

    def test_note(self, best: str) -> str:
        """What the report says of the test. ``best`` is "fastest" or "smallest"."""
        rows = len(self.test_rows)
        if self.test.enough_rows:
            return (
                f"The result is the {best} that passed a fixed-sequence test of its drop, at an error rate of "
                f"{ERROR_RATE:.0%}, on {rows:,} tuning rows that no student had seen."
            )
        return (
            f"{rows:,} tuning rows are too few to test a drop of {self.allowed:g}, so the result was held to that "
            "distance from the original, with no stated error rate. More training rows and minutes may give a better "
            "model."
        )

    def file(self, number: int, suffix: str = ".h5") -> Path:
        return self._history.with_name(f"{self._history.stem}-{number}{suffix}")

    def load(self, trial: Trial | None) -> Any:
        """A trial's model. None is the original."""
        return storage.load(self.file(trial.number)) if trial else self.start

    def discard(self, trial: Trial) -> None:
        for suffix in (".h5", ".onnx"):
            self.file(trial.number, suffix).unlink(missing_ok=True)

    def _speed(self, candidate: Predictor) -> float:
        """How many times faster it is than the int8 file in the draft, from text to outputs."""
        variants = {"new": candidate, "old": candidate.using(self.job.draft / output.MODEL)}
        rows = candidate.task.sample(self.rows, max(_TIMED_ROWS, 4 * self.batch_size))
        times, _ = time_predictors(variants, rows, self.batch_size, seconds=1)
        return float(np.median(times["old"] / times["new"]))


def trial_table(
    trials: Sequence[Trial], row: Callable[[Trial], dict[str, Any]], chosen: Trial | None = None
) -> tuple[dict[str, Any], ...]:
    """``Report.candidates``. "strain" is the key that report.json has for the drop share."""
    return tuple(
        row(trial)
        | {"strain": trial.drop_share if trial.evaluated else None, "seconds": trial.seconds}
        | {"chosen": trial is chosen}
        for trial in trials
    )
