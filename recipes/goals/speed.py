"""The goal ``speed``: prune, teach and judge in rounds, and keep the smallest student that stays close enough."""

from __future__ import annotations

import math
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from recipes import progress, storage
from recipes.goals import output, training_rows
from recipes.goals.budget import Budget
from recipes.goals.int8 import Outcome, calibrated
from recipes.goals.judge import Judge, plain_loss
from recipes.goals.ladder import Ladder, Rung
from recipes.goals.school import School
from recipes.goals.workspace import Workspace
from recipes.measure import Predictor, score, time_predictors
from recipes.models import find_encoder
from recipes.models.shapes import require_encoder, shape_of
from recipes.prune.encoder import Latency, measure_latency
from recipes.runtime import Exporter
from recipes.tensor import Int8Plan

ROUNDS = 8  # that the time is cut into, if each is then long enough to be worth its pruning and judging
FEWEST_ROWS = 16  # to judge by, and three times as many to learn from
_TUNING_SHARE = 0.05  # of the time, for the original to read the tuning rows
UNPRUNED = "so this is the result of the goal int8"


@dataclass(frozen=True)
class Search:
    model: Any
    original: Predictor
    workspace: Workspace
    options: Int8Plan
    int8: Outcome  # whose file is in the workspace's draft
    held_out: datasets.Dataset
    reference: np.ndarray  # the original's outputs for those
    max_drop: float
    batch_size: int
    seed: int

    def improve(self, pool: datasets.Dataset, budget: Budget) -> Outcome:
        """Put a pruned model in the place of the ``int8`` one, if any is close enough and faster, or else say why."""
        if find_encoder(self.model) is None:
            families = "the BERT, DistilBERT and RoBERTa families"
            return self._unpruned(f"Only {families} can be pruned, with no hook or forward of your own, {UNPRUNED}.")
        if not self.max_drop:
            return self._unpruned(f"No pruned model can promise max_drop=0, {UNPRUNED}.")
        ladder, task = Ladder.open(self.workspace.folder / "ladder.json"), self.original.task
        # The original has read the held-out rows by now. What is left is two passes that are no slower than int8.
        int8_seconds = self._int8_seconds()
        whole = budget.left_to_search() + len(self.held_out) * (budget.row_seconds - 2 * int8_seconds)
        end = time.monotonic() + whole - ladder.seconds
        affordable = max(4 * FEWEST_ROWS, int(2 * _TUNING_SHARE * whole / budget.row_seconds))
        count, tuning, texts = training_rows.for_judging(self.original, pool, self.workspace, affordable, self.seed)
        if count < FEWEST_ROWS or not texts:
            needs = f"Pruning needs {4 * FEWEST_ROWS} different {'queries' if task.by_query else 'rows'}"
            return self._unpruned(f"{needs} besides the held-out ones, {UNPRUNED}. Pass more; they need no labels.")
        special = self.original.tokenizer.all_special_ids
        school = School(self.model, texts, special, whole, self.seed + len(ladder.rungs))
        needed = 2.5 * school.overhead + len(tuning) * budget.row_seconds
        if not ladder.rungs and (lacking := needed - (end - time.monotonic())) > 0:
            return self._unpruned(f"There was no time to prune, {UNPRUNED}. Add {math.ceil(lacking / 45)} to minutes.")
        reference = self.workspace.remember(f"judged-{count}", lambda: self.original.predict(tuning, what="Tuning"))
        judge = Judge(
            self.original, tuning, reference, self.max_drop, self.batch_size, "label" in self.held_out.features
        )
        if ladder.rungs:
            progress.notice(f"Resuming the search after round {len(ladder.rungs)}.")
        self._climb(ladder, school, judge, end, len(tuning) * int8_seconds + 0.15 * school.overhead)
        if not ladder.rungs:
            note = f"This model has too little left to remove, {UNPRUNED}."
        elif (best := ladder.best) is None or best.speed <= 1:
            note = f"No pruned model was both close enough and faster, {UNPRUNED}. Raise minutes or max_drop."
        elif (lost := self._missed_by(best)) is not None:
            note = (
                f"The pruned model passed on the tuning rows but lost {100 * lost:.2f} points on the held-out ones, "
                f"{UNPRUNED}. Pass training rows that are more like those, or more of them."
            )
        else:
            return Outcome(self._float_layers(self._install(best)), (), ladder.table(best), len(tuning))
        return replace(self._unpruned(note), candidates=ladder.table())

    def _int8_seconds(self) -> float:
        """For one row."""
        file = {"int8": self.original.using(self.workspace.draft / output.MODEL)}
        times, rows = time_predictors(file, self.held_out, self.batch_size, seconds=0.5)
        return float(times["int8"].sum() / rows)

    def _missed_by(self, rung: Rung) -> float | None:
        """The one use of the held-out rows: a model that plainly breaks the promise is not delivered."""
        variants = {"original": self.original, "speed": self.original.using(self._file(rung, ".onnx"))}
        row = score(variants, self.held_out, batch_size=self.batch_size, outputs={"original": self.reference})[-1]
        return plain_loss(row, self.max_drop)

    def _install(self, rung: Rung) -> Any:
        student: Any = storage.load(self._file(rung, ".h5"))
        draft = self.workspace.draft
        for stale in draft.glob(f"{output.MODEL}*"):
            stale.unlink()
        for suffix, name in ((".onnx", output.MODEL), (".h5", output.PRUNED)):
            shutil.copyfile(self._file(rung, suffix), draft / name)
        student.config.to_json_file(draft / "config.json")
        return student

    def _climb(self, ladder: Ladder, school: School, judge: Judge, end: float, judging: float) -> None:
        """``judging`` is a guess at the seconds that it takes to write and judge a student."""
        latency, pruning = self._latency(judge), school.overhead
        whole = end - time.monotonic() + ladder.seconds
        while True:
            started, length = time.monotonic(), max(whole / ROUNDS, 2.5 * (pruning + judging))
            left = end - started
            length = left if left < 1.5 * length else length
            step = ladder.next_step(last_chance=length == left)
            if step and ladder.rungs and left < 1.3 * pruning + 2 * judging:
                step = ladder.teaching_step() if left > 3 * judging else None
            if step is None:
                return
            number = len(ladder.rungs) + 1
            with progress.waiting(f"Round {number}: pruning"):
                student = storage.load(self._file(step.parent, ".h5")) if step.parent else self.model
                if step.share is not None and (student := school.prune(student, latency, step.share)) is None:
                    return
            pruned = time.monotonic()
            with progress.waiting(f"Round {number}: teaching"):
                seconds = min(max(length - (pruned - started), length / 2), end - pruned) - judging
                school.teach(student, seconds, again=step.share is None)
            taught, shape = time.monotonic(), shape_of(student)
            path = self._write(student, number, judge.rows)
            strain, error = judge.strain(judge.outputs(path), min((rung.error for rung in ladder.rungs), default=1))
            speed = judge.speed(path, self.workspace.draft / output.MODEL)
            judging, spent = time.monotonic() - taught, time.monotonic() - started
            pruning = pruning if step.share is None else pruned - started
            sizes = shape.width, list(shape.heads), list(shape.units)
            ladder.add(Rung(number, school.share(latency, shape), *sizes, strain, error, speed, spent))
            self._tidy(ladder)
            found = "close enough" if strain <= 1 else "too far from the original"
            progress.notice(f"Round {number}: {speed:.1f}x the speed of int8, and {found} (strain {strain:.2f}).")

    def _latency(self, judge: Judge) -> Latency:
        def prices() -> Any:
            with progress.waiting("Timing shapes"):
                return measure_latency(self.model, judge.feeds(), self.options, self.original.backend.threads).prices

        return Latency(self.workspace.remember("latency", prices), require_encoder(self.model).reads_first)

    def _write(self, student: Any, number: int, tuning: datasets.Dataset) -> Path:
        storage.save(student, self._file(number, ".h5"))
        plan = calibrated(student, self.original, tuning, self.options)
        plan = plan.without([f"{name}.weight" for name in self._float_layers(student)])
        return Exporter(student, self.original.tokenizer).write(self._file(number, ".onnx"), plan).path

    def _float_layers(self, student: Any) -> tuple[str, ...]:
        """Those of the int8 result. Narrowing spreads the outlier channels that they were kept for over all."""
        if shape_of(student).width < shape_of(self.model).width:
            return ()
        return tuple(name for name in self.int8.float_layers if student.get_submodule(name).weight.numel())

    def _tidy(self, ladder: Ladder) -> None:
        for rung in ladder.rungs[:-1]:
            for suffix in (".h5", ".onnx") if rung is not ladder.best else ():
                self._file(rung, suffix).unlink(missing_ok=True)

    def _file(self, rung: Rung | int, suffix: str) -> Path:
        return self.workspace.folder / f"round-{rung if isinstance(rung, int) else rung.number}{suffix}"

    def _unpruned(self, note: str) -> Outcome:
        progress.notice(note)
        return replace(self.int8, notes=(*self.int8.notes, note))
