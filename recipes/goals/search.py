"""The search that the goals ``speed`` and ``size`` share.

A goal proposes candidates. The search saves each one, estimates its drop on the tuning rows, times it if it is for
speed, and adds the trial to a history in the resume cache, from which an interrupted run goes on.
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

import datasets
import numpy as np

from recipes import files, progress, storage
from recipes.goals import output, training_rows
from recipes.goals.drop import DropBound
from recipes.goals.estimate import estimated_drop
from recipes.goals.job import Job
from recipes.goals.matching import FEWEST_TO_MATCH, matched
from recipes.goals.students import Students
from recipes.measure import Predictor, time_predictors
from recipes.models.shapes import shape_of
from recipes.tasks import ClassTask

FEWEST_ROWS = 16  # to tune on; a student needs three times as many to learn from
_HISTORY = "history"
_TIMED_ROWS = 64
_WORST = 1000.0  # the drop share of a candidate whose outputs are not finite, since JSON has no infinity


@dataclass(frozen=True)
class Trial:
    number: int
    stage: str  # the last thing that was done to the candidate
    share: float  # of the original's layers that it keeps: of their time for speed, and of their weights for size
    drop_share: float = math.inf  # its estimated drop over the drop allowed, so it passes at 1 or less
    error: float = 1  # against the tuning rows' labels
    seconds: float = 0  # since the trial before
    bytes: int = 0  # of its HDF5 file
    step_size: float = 0  # if it is quantized
    speed: float = 0  # over that of the unpruned int8 file, if it was timed
    shape: dict[str, Any] | None = None  # likewise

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
    def __init__(self, job: Job, seconds: float, tuning_rows: int, allowed: float, batch_size: int = 1) -> None:
        """Set aside at most ``tuning_rows``. ``allowed`` is the estimated drop up to which a candidate passes."""
        self.job, self.seconds, self.allowed, self.batch_size = job, seconds, allowed, batch_size
        self._started = self._last_trial = time.monotonic()
        most = len(job.original.task.sample(job.train, 32 * job.original.task.tuning_rows, job.seed)) // 4
        wanted = min(most, max(4 * FEWEST_ROWS, tuning_rows))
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
        """Read the tuning rows with the original, and start the first trial. ``evaluating`` is a first guess."""
        self.reference = self.job.workspace.remember(
            "search-reference", lambda: self.job.original.predict(self.rows, what="Tuning")
        )
        self.evaluating, self._last_trial = evaluating, time.monotonic()
        self.seconds = self.left + self.spent

    def begin_with_test(self, evaluating: float) -> tuple[DropBound, datasets.Dataset, DropBound]:
        """``begin``, with half of the tuning rows kept back to test the result.

        Returns the bound on the drop for the search's half, and the test's rows with theirs.
        """
        job, task = self.job, self.job.original.task
        match = len(self.rows) >= FEWEST_TO_MATCH and isinstance(task, ClassTask)
        self.rows, rows = training_rows.halves(task, self.rows)
        original = job.workspace.remember("test-reference", lambda: job.original.predict(rows, what="Tuning"))
        self.begin(evaluating)
        self._hand_over_labels()
        if match:
            self.rows, self.reference = matched(job, "search-spliced", self.rows, self.reference)
            rows, original = matched(job, "test-spliced", rows, original)
        return DropBound.of(job, self.rows, self.reference, match), rows, DropBound.of(job, rows, original, match)

    def _hand_over_labels(self) -> None:
        """Let the students learn from the labels, unless the tuning rows show that the original doesn't share them."""
        task = self.job.original.task
        labels = training_rows.label_matrix(task, self.training, len(self.texts)) if self.job.labelled else None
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
    ) -> Trial:
        """Evaluate a candidate. With ``export``, which writes its ONNX file, that file is evaluated and timed.

        ``drop`` judges it by its outputs, in place of ``estimated_drop``.
        """
        job, number, started = self.job, len(self.trials) + 1, time.monotonic()
        size = storage.save(model, self.file(number)).stat().st_size
        trial = Trial(number, stage, share, bytes=size, step_size=step_size)
        what = f"{size / 1e6:.2f} MB" if step_size else f"{share:.0%} of the layers' weights"
        found = "too large"
        if not (step_size and job.max_mb and size > 1e6 * job.max_mb):
            candidate = job.original.using(export(model, self.file(number, ".onnx")) if export else model)
            if export:
                shape = json.loads(json.dumps(asdict(shape_of(model))))  # with lists, as the history gives it back
                trial = replace(trial, speed=self._speed(candidate), shape=shape)
                what = f"{trial.speed:.1f}x the speed of int8"
            trial = self._estimated(trial, candidate, drop)
            found = f"estimated drop {trial.drop_share:.0%} of the {100 * self.allowed:.2g} points allowed"
            self.evaluating = time.monotonic() - started
        self._last_trial, seconds = time.monotonic(), time.monotonic() - self._last_trial
        self.trials.append(replace(trial, seconds=seconds))
        with files.staging(job.workspace.folder) as staged:
            (staged / self._history.name).write_text(json.dumps(list(map(asdict, self.trials))), encoding="utf-8")
        progress.notice(f"Trial {number}, {stage}: {what}, {found}.")
        return self.trials[-1]

    def file(self, number: int, suffix: str = ".h5") -> Path:
        return self._history.with_name(f"{self._history.stem}-{number}{suffix}")

    def load(self, trial: Trial | None) -> Any:
        """A trial's model. None is the original."""
        return storage.load(self.file(trial.number)) if trial else self.start

    def discard(self, trial: Trial) -> None:
        for suffix in (".h5", ".onnx"):
            self.file(trial.number, suffix).unlink(missing_ok=True)

    def _estimated(self, trial: Trial, candidate: Predictor, judge: Callable[..., float] | None) -> Trial:
        outputs = candidate.predict(self.rows, self.batch_size, "Evaluating")
        if judge:
            return replace(trial, drop_share=min(_WORST, judge(trial, outputs) / self.allowed))
        least_error = min((each.error for each in self.trials), default=1)
        task, labelled = self.job.original.task, self.job.labelled
        drop, error = estimated_drop(task, self.rows, outputs, self.reference, labelled, least_error)
        return replace(trial, drop_share=min(_WORST, drop / self.allowed), error=error)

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
