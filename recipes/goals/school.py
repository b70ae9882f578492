"""Make a smaller student out of a model, and teach it. This is one round's work, apart from judging the result."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from recipes import machine
from recipes.models.shapes import Shape, head_size, require_encoder, shape_of
from recipes.prune.encoder import (
    CalibrationStatistics,
    Latency,
    Ranking,
    allocate,
    collect_statistics,
    rank_sublayers,
    refit,
)
from recipes.prune.encoder.principal_components import projections
from recipes.training import packed
from recipes.training.augmentation import DataAugmentation
from recipes.training.cached_teacher import Teacher
from recipes.training.objective import Objective

LESSON_SHARE = 1 / 3  # of a round's teaching time, for the teacher to read new text
MOST_MEMORY = 2e9  # bytes of cached lessons
MOST_SURVEYED = 12  # batches
_SURVEY_SHARE = 0.02  # of all the time, for the first survey
_SURVEY_PASSES, _RANKING_PASSES = 7, 30  # what a batch's survey and refit cost, and ranking, in forward passes
_NARROWING = 0.6  # a model with a share s of the time does best at about s to this power of the width
NARROWING_ALLOWANCE = 1.25  # teaching mends the damage of narrowing sooner than the loss of heads and units


class School:
    def __init__(
        self, model: Any, texts: Sequence[np.ndarray], special: Collection[int], seconds: float, seed: int = 0
    ) -> None:
        """``seconds`` is the time for all the rounds."""
        encoder = require_encoder(model)
        self.model, self.texts, self.batches = model, texts, DataAugmentation(texts, encoder, special, seed).batches()
        with torch.no_grad(), packed.quick_precision():
            packed.forward(encoder, batch := next(self.batches))
            before = time.perf_counter()
            packed.forward(encoder, batch)
        self.one_pass = one_pass = time.perf_counter() - before
        self.surveyed = int(np.clip(_SURVEY_SHARE * seconds / (_SURVEY_PASSES * one_pass), 2, MOST_SURVEYED))
        self.overhead = one_pass * (_SURVEY_PASSES * self.surveyed + _RANKING_PASSES) + 4  # a guess, in seconds

    @cached_property
    def teacher(self) -> Teacher:
        memory = min(MOST_MEMORY, machine.free_memory() / 4)
        objective = Objective.of(self.model, self._original.outputs)
        teacher = Teacher(self.model, self.batches, projections(self._original), objective, memory)
        for _ in range(self.surveyed):
            teacher.prepare(0)
        return teacher

    @cached_property
    def _original(self) -> CalibrationStatistics:
        return self._survey(self.model)

    @cached_property
    def _rankings(self) -> list[Ranking]:
        return rank_sublayers(self.model, self._original)

    def prune(self, student: Any, latency: Latency, share: float, narrowing: bool = True) -> Any | None:
        """A new model that takes this share of the original's time, or a little more if no shape is that quick.

        None if there is nothing left to remove. Without ``narrowing`` it keeps its width, and any share goes.
        """
        found = self._original if student is self.model else self._survey(student)
        whole, now, step = shape_of(self.model), shape_of(student), head_size(self.model.config)
        rankings = self._rankings if student is self.model else rank_sublayers(student, found)
        narrow = step * round(whole.width * share**_NARROWING / step) if narrowing else now.width
        widths, best, least = sorted({now.width, min(now.width, max(narrow, step))}), None, np.inf
        bare = Shape(widths[0], (1, *[0] * (len(now.heads) - 1)), (0,) * len(now.units))
        # In a small model most of the time is fixed, so a round takes at most three quarters of the rest.
        if narrowing:
            share = max(share, 0.75 * self.share(latency, bare) + 0.25 * self.share(latency, now))
        for width in widths:
            chosen = allocate(rankings, latency, width, share * latency(whole))
            if chosen is not None and chosen[1] != now:
                smaller = refit(student, found, rankings, chosen[1])
                error = self.teacher.error(smaller) if len(widths) > 1 else 0
                if best is None or error * NARROWING_ALLOWANCE < least:
                    best, least = smaller, error
        return best

    def teach(self, student: Any, seconds: float, again: bool = False) -> None:
        """``student`` is changed. ``again`` is for one that was just taught, and has less to unlearn."""
        end = time.monotonic() + seconds
        self.teacher.prepare(LESSON_SHARE * seconds)
        if (left := end - time.monotonic()) > 0:
            self.teacher.distil(student, left, 0.5 if again else 1)

    def share(self, latency: Latency, shape: Shape) -> float:
        return latency(shape) / latency(shape_of(self.model))

    def _survey(self, model: Any) -> CalibrationStatistics:
        return collect_statistics(model, list(islice(self.batches, self.surveyed)))
