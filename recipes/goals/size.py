"""The goal ``size``: write the smallest ``model.h5`` that stays close enough, or the closest one under a size."""

from __future__ import annotations

import shutil
import time
from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np

from recipes import progress, storage
from recipes.errors import InputError, first_line
from recipes.goals import output, training_rows
from recipes.goals.budget import Budget
from recipes.goals.int8 import Outcome, calibrated_scales
from recipes.goals.judge import Judge, plain_loss
from recipes.goals.school import School
from recipes.goals.shrinking import COARSENESS, Shrinking
from recipes.goals.speed import FEWEST_ROWS
from recipes.goals.trials import Trial, Trials
from recipes.goals.workspace import Workspace
from recipes.measure import Predictor, score
from recipes.models import find_encoder
from recipes.quantize.post_training import round_to_nearest
from recipes.runtime.smoothquant_scales import store_scales
from recipes.storage.saving import checked_record

MARGIN = 0.4  # of max_drop, that the search aims at: the estimate runs low, and a closer file is little larger
MOST_RATIO = 500  # that max_mb may ask for
ENOUGH_ROWS = 1000  # to judge a point by
_TUNING_SHARES = 0.04, 0.15  # of the time, for the original to read the tuning rows; and the most, to get enough
_SECONDS_PER_MILLION_WEIGHTS = 0.1  # to round plainly, save and load
SEVEN_BITS = "so the weights were only rounded to 7 bits"
PLAINLY = "so the weights were only rounded to the nearest step"
_MORE_TIME = "Raise minutes, or pass threads=1 if other work shares the CPU."


def require_storable(model: Any, max_mb: float | None) -> None:
    """Refuse, before any work, what no ``model.h5`` can be."""
    try:
        checked_record(model)
    except (InputError, TypeError) as error:
        raise InputError(
            "The goal size needs a model that transformers can rebuild from its config, since the file must load "
            f"alone, and for this one {first_line(error).partition('. ')[0]}. Use the goal int8."
        ) from error
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError("Some of the model's weights are NaN or infinite. Use a checkpoint from before it diverged.")
    least = 4 * _weights(model) / MOST_RATIO / 1e6
    if max_mb is not None and max_mb < least:
        raise InputError(
            f"max_mb={max_mb:g} is over {MOST_RATIO} times smaller than the model, which no search reaches. "
            f"Try {10 * least:.2g}, which is {MOST_RATIO // 10} times."
        )


@dataclass(frozen=True)
class Search:
    model: Any
    original: Predictor
    workspace: Workspace
    held_out: datasets.Dataset
    reference: np.ndarray  # the original's outputs for those
    max_drop: float
    max_mb: float | None
    seed: int

    def write(self, pool: datasets.Dataset, budget: Budget) -> Outcome:
        """Put ``model.h5`` in the workspace's draft."""
        limit, task = None if self.max_mb is None else int(1e6 * self.max_mb), self.original.task
        if limit is None and not self.max_drop:
            return self._lossless("No rounded model can promise max_drop=0")
        if limit and limit > 4 * _weights(self.model):
            outcome = self._lossless("The whole model fits in max_mb")
            if (self.workspace.draft / output.SMALL).stat().st_size <= limit:
                return outcome
        # The original has read the held-out rows by now. Half of that time is kept, in case of a second file.
        row_seconds = budget.row_seconds / 2
        whole = budget.left_to_search() + len(self.held_out) * row_seconds / 2
        whole -= _SECONDS_PER_MILLION_WEIGHTS * _weights(self.model) / 1e6
        end, (usual, most) = time.monotonic() + whole, (int(share * whole / row_seconds) for share in _TUNING_SHARES)
        affordable = max(4 * FEWEST_ROWS, usual, min(most, ENOUGH_ROWS))
        count, tuning, texts = training_rows.for_judging(self.original, pool, self.workspace, affordable, self.seed)
        trials, school = Trials.open(self.workspace.folder / "trials.json"), None
        note = f"Only the BERT, DistilBERT and RoBERTa families can be pruned and compensated, {PLAINLY}."
        if count < FEWEST_ROWS or not texts:
            needs = f"The search needs {4 * FEWEST_ROWS} different {'queries' if task.by_query else 'rows'}"
            note = f"{needs} besides the held-out ones, {PLAINLY if limit else SEVEN_BITS}. Pass more, labelled or not."
            if not limit:
                return self._seven_bits(pool, note)
        elif find_encoder(self.model) is not None:
            special = self.original.tokenizer.all_special_ids
            school, note = School(self.model, texts, special, whole, self.seed + len(trials.done)), ""
            if not trials.done and end - time.monotonic() < 2.5 * school.overhead + 3 * len(tuning) * row_seconds:
                school, note = None, f"There was no time to prune or compensate, {PLAINLY}. {_MORE_TIME}"
        if school is None:  # its coarseness means something else, so the two kinds of trial never mix
            trials = Trials.open(self.workspace.folder / "plain.json")
            progress.notice(note)
        if trials.done:
            progress.notice(f"Resuming the search after trial {len(trials.done)}.")
        reference = self.workspace.remember(f"judged-{count}", lambda: self.original.predict(tuning, what="Tuning"))
        labelled = "label" in self.held_out.features
        judge = Judge(self.original, tuning, reference, MARGIN * (self.max_drop or 0.01), 1, labelled)
        search = Shrinking(self.model, school, judge, trials, limit, end - trials.seconds, len(tuning) * row_seconds)
        outcome = self._deliver(search.run(), trials, tuning)
        return replace(outcome, notes=(note,) * bool(note) + outcome.notes, judged=len(tuning))

    def _deliver(self, best: Trial | None, trials: Trials, tuning: datasets.Dataset) -> Outcome:
        """The one use of the held-out rows: a file that plainly breaks the promise gives way to a safer one."""
        rounded = trials.of("rounded")
        notes: list[str] = []
        if best is None and self.max_mb:
            least = min(trial.bytes or 0 for trial in rounded) / 1e6
            shutil.rmtree(self.workspace.folder, ignore_errors=True)  # no rerun could use it
            raise InputError(
                f"max_mb={self.max_mb:g} can't be reached: the smallest file had {least:.3g} MB. Raise it."
            )
        finest = max(rounded, key=lambda trial: trial.bytes or 0)
        for trial in [best, *[finest] * (finest.coarseness != best.coarseness)] if best else ():
            shutil.copyfile(trials.file(trial.number), self.workspace.draft / output.SMALL)
            outputs, lost = self._measure()
            if lost is None or self.max_mb:
                return Outcome((), tuple(notes), trials.table(trial), outputs=outputs)
            notes.append(
                f"A file of {(trial.bytes or 0) / 1e6:.2f} MB was rejected, since it lost {100 * lost:.2f} points on "
                "the held-out rows. Pass more training rows, or ones more like those."
            )
        outcome = self._seven_bits(
            tuning, f"No smaller file was close enough, {SEVEN_BITS}. Raise minutes or max_drop."
        )
        return replace(outcome, notes=(*notes, *outcome.notes), candidates=trials.table())

    def _seven_bits(self, rows: datasets.Dataset, note: str) -> Outcome:
        progress.notice(note)
        small = round_to_nearest(self.model, COARSENESS[0])
        store_scales(small, calibrated_scales(self.model, self.original, rows))
        storage.save(small, self.workspace.draft / output.SMALL)
        outputs, lost = self._measure()
        if lost is not None:
            return self._lossless(f"Even at 7 bits the model lost {100 * lost:.2f} points on the held-out rows")
        return Outcome((), (note,), outputs=outputs)

    def _lossless(self, reason: str) -> Outcome:
        storage.save(self.model, self.workspace.draft / output.SMALL)
        return Outcome((), (f"{reason}, so nothing was rounded.",), outputs=self._measure()[0])

    def _measure(self) -> tuple[np.ndarray, float | None]:
        """The draft's outputs for the held-out rows, and its loss if that plainly breaks the promise."""
        model: Any = storage.load(self.workspace.draft / output.SMALL)
        model.config.to_json_file(self.workspace.draft / "config.json")
        variants = {"original": self.original, "size": self.original.using(model)}
        outputs = {"original": self.reference, "size": variants["size"].predict(self.held_out)}
        row = score(variants, self.held_out, outputs=outputs)[-1]
        return outputs["size"], plain_loss(row, self.max_drop)


def _weights(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
