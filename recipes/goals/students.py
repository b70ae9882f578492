"""Make a student of a model by structured pruning, and distil the model into it."""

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
from recipes.prune.encoder import Latency, allocate, collect_statistics, rank_sublayers, refit
from recipes.training import packed
from recipes.training.augmentation import DataAugmentation
from recipes.training.cached_teacher import Forward, Teacher
from recipes.training.calibration import CalibrationStatistics

TEACHER_SHARE = 1 / 3  # of the time for distillation, in which the teacher reads new text
MOST_MEMORY = 4.5e8  # bytes of cached teacher outputs
MOST_CALIBRATION_BATCHES = 12
_CALIBRATION_SHARE = 0.02  # of all the time, for the original's calibration statistics
_CALIBRATION_PASSES, _RANKING_PASSES = 7, 30  # in forward passes: a batch's statistics and refit, and the ranking
_HIDDEN_SIZE_POWER = 0.6  # a model with a share s of the time does best at about s to this power of the hidden size
_NARROWER_ALLOWANCE = 1.25  # distillation repairs a smaller hidden size sooner than the loss of heads and neurons


class Students:
    def __init__(
        self, model: Any, texts: Sequence[np.ndarray], special: Collection[int], seconds: float, seed: int = 0
    ) -> None:
        """``texts`` and ``special`` are for data augmentation, and ``seconds`` is the time for the whole search."""
        encoder = require_encoder(model)
        self.model, self.augmentation = model, DataAugmentation(texts, encoder, special, seed)
        self.batches = self.augmentation.batches()
        self._forward: Forward | None = None
        self._pretrained = False
        with torch.no_grad(), packed.bfloat16_autocast():
            packed.forward(encoder, batch := next(self.batches))
            before = time.perf_counter()
            packed.forward(encoder, batch)
        self.pass_seconds = time.perf_counter() - before
        affordable = _CALIBRATION_SHARE * seconds / (_CALIBRATION_PASSES * self.pass_seconds)
        self.calibration_batches = int(np.clip(affordable, 2, MOST_CALIBRATION_BATCHES))
        passes = _CALIBRATION_PASSES * self.calibration_batches + _RANKING_PASSES
        self.pruning_seconds = self.pass_seconds * passes + 4  # a guess

    def learn_from(self, forward: Forward, pretrained: bool) -> None:
        """A faster teacher than the model. If the model is only ``pretrained``, the teacher is another network."""
        self._forward, self._pretrained = forward, pretrained

    @cached_property
    def teacher(self) -> Teacher:
        memory = min(MOST_MEMORY, machine.free_memory() / 4)
        statistics = None if self._pretrained else self._statistics
        teacher = Teacher(self.model, self.batches, statistics, memory, self._forward)
        for _ in range(self.calibration_batches):
            teacher.prepare(0)
        return teacher

    def prune(self, parent: Any, latency: Latency, share: float, left: float = 0.25) -> Any | None:
        """A new model that takes this share of the original's time, or a little more if no shape is that quick.

        None if there is nothing to remove. It keeps at least the share ``left`` of the time that could be removed.
        """
        machine.release_memory()
        statistics = self._statistics if parent is self.model else self._calibrate(parent)
        rankings = rank_sublayers(parent, statistics)
        whole, now, step = shape_of(self.model), shape_of(parent), head_size(self.model.config)
        ideal = step * max(1, round(whole.width * share**_HIDDEN_SIZE_POWER / step))
        hidden_sizes = sorted({now.width, min(now.width, ideal)}) if require_encoder(parent).can_narrow else [now.width]
        # In a small model most of the time is fixed, so a trial leaves part of the rest.
        bare = Shape(hidden_sizes[0], (1, *[0] * (len(now.heads) - 1)), (0,) * len(now.units))
        share = max(share, ((1 - left) * latency(bare) + left * latency(now)) / latency(whole))
        best, least = None, np.inf
        for hidden_size in hidden_sizes:
            chosen = allocate(rankings, latency, hidden_size, share * latency(whole))
            if chosen is not None and chosen[1] != now:
                machine.release_memory()
                student = refit(parent, statistics, rankings, chosen[1])
                error = self.teacher.error(student) if len(hidden_sizes) > 1 else 0
                if best is None or error * _NARROWER_ALLOWANCE < least:
                    best, least = student, error
        return best

    def distil(self, student: Any, seconds: float, again: bool = False) -> None:
        """``student`` is changed. ``again`` halves the learning rate, for one that has just been distilled into."""
        end = time.monotonic() + seconds
        self.augmentation.start_over()
        self.teacher.prepare(TEACHER_SHARE * seconds)
        vars(self).pop("_statistics", None)  # they are large, and are seldom needed again
        if (left := end - time.monotonic()) > 0:
            self.teacher.distil(student, left, 0.5 if again else 1)
        machine.release_memory()

    def stop_training(self) -> None:
        """Free the teacher's cache and its int8 session."""
        self._forward = None
        vars(self).pop("teacher", None)
        machine.release_memory()

    def share(self, latency: Latency, student: Any) -> float:
        return latency(shape_of(student)) / latency(shape_of(self.model))

    @cached_property
    def _statistics(self) -> CalibrationStatistics:
        return self._calibrate(self.model)

    def _calibrate(self, model: Any) -> CalibrationStatistics:
        """A much smaller model can read twice the text in less time."""
        small = 2 * sum(map(torch.numel, model.parameters())) < sum(map(torch.numel, self.model.parameters()))
        return collect_statistics(model, list(islice(self.batches, self.calibration_batches * (1 + small))))
