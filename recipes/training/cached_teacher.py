"""Distillation against the clock, from a teacher's cached outputs and hidden states.

The teacher costs more than the student, so it reads each batch once and the student many times. Of each layer's state
only a projection is kept, in 16 bits. The student predicts that through a linear probe, so the two need not
have the same width (Jiao et al., 2020).

The student's word embeddings are not trained row by row, which would leave behind every word that the text lacks. It
learns one linear map from the teacher's table, which is added to its own at the end.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recipes.models.shapes import require_encoder
from recipes.training import packed
from recipes.training.objective import Objective

HIDDEN_WEIGHT = 40.0  # states hold far more to learn from than outputs do
RATE_BY_WIDTH = 0.03  # over the student's width, the peak learning rate: a wider sum adds up more of Adam's noise
MOST_STEPS = 6000  # in one call, so that a tiny model doesn't fill the time that a large one needs
_WARM_UP = 0.05


class Projection(NamedTuple):
    mean: Tensor  # (width,)
    directions: Tensor  # (width, fewer)


@dataclass(frozen=True)
class Lesson:
    batch: packed.Batch
    outputs: Tensor
    states: list[Tensor]

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (self.outputs, *self.states)) + 64 * len(self.batch.ids)


class Teacher:
    """A model and its cached lessons. It is not changed."""

    def __init__(
        self,
        model: Any,
        batches: Iterator[packed.Batch],
        projections: Sequence[Projection],
        objective: Objective,
        memory: float,
    ) -> None:
        """``memory`` is the most bytes to cache. Beyond that, new lessons take the place of the oldest."""
        self.encoder, self.batches, self.projections = require_encoder(model), batches, projections
        self.objective, self.memory, self.rng = objective, memory, np.random.default_rng(0)
        self.lessons: list[Lesson] = []

    @torch.no_grad()
    def prepare(self, seconds: float) -> None:
        """Add lessons for this long, and at least one."""
        end, held = time.monotonic() + seconds, sum(lesson.bytes for lesson in self.lessons)
        with packed.quick_precision():  # around the loop, so that the weights are converted once
            for batch in islice(self.batches, MOST_STEPS // 2):
                outputs, states = packed.forward(self.encoder, batch)
                seen = [(x - lens.mean) @ lens.directions for x, lens in zip(states, self.projections, strict=True)]
                self.lessons.append(Lesson(batch, outputs, [x.bfloat16() for x in seen]))
                held += self.lessons[-1].bytes
                while held > self.memory and len(self.lessons) > 1:
                    held -= self.lessons.pop(0).bytes
                if time.monotonic() >= end:
                    return

    def distil(self, student: Any, seconds: float, rate: float = 1) -> int:
        """Train ``student``, which is changed, and return the tokens that it read. The learning rate falls to zero."""
        encoder, table = require_encoder(student), self.encoder.words.weight.detach()
        width = encoder.words.embedding_dim
        words = nn.Parameter(torch.zeros(table.shape[1], width))
        student.requires_grad_(True)
        encoder.words.requires_grad_(False)
        trained = [words, *(p for p in student.parameters() if p.requires_grad and p.numel())]
        tokens = self.train(student, trained, seconds, rate * RATE_BY_WIDTH / width, lambda ids: table[ids] @ words)
        with torch.no_grad():
            encoder.words.weight.addmm_(table, words)
        encoder.words.requires_grad_(True)
        return tokens

    def train(
        self,
        student: Any,
        parameters: Sequence[Tensor],
        seconds: float,
        peak_rate: float,
        extra: Callable[[Tensor], Tensor] | None = None,
    ) -> int:
        """``teach``, for just these parameters. ``extra`` gives, for token ids, what to add to their embeddings."""
        start, encoder, tokens = time.monotonic(), require_encoder(student), 0
        probes = self._probes(student)
        groups: list[dict[str, Any]] = [{"params": list(parameters)}, {"params": list(probes.parameters())}]
        rates = peak_rate, min(peak_rate, RATE_BY_WIDTH / encoder.words.embedding_dim)
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
        for step, lesson in enumerate(self._shuffled()):
            if (done := max((time.monotonic() - start) / seconds, step / MOST_STEPS)) >= 1:
                break
            with torch.enable_grad(), packed.quick_precision():
                outputs, states = packed.forward(encoder, lesson.batch, extra(lesson.batch.ids) if extra else 0.0)
                errors = []
                for layer, probe in probes.items():
                    found, wanted = _paired(states[int(layer)], lesson, int(layer))
                    errors.append((probe(found) - wanted)[: lesson.batch.count].square().mean())
                loss = self.objective(outputs, lesson.outputs, lesson.batch.mask)
                loss = loss + HIDDEN_WEIGHT * sum(errors) / max(1, len(errors))
            loss.backward()
            if nn.utils.clip_grad_norm_([*parameters, *probes.parameters()], 1.0, foreach=True).isfinite():
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * min(done / _WARM_UP, 1 - done)
                optimizer.step()
            optimizer.zero_grad()
            tokens += lesson.batch.count
        return tokens

    @torch.no_grad()
    def error(self, student: Any) -> float:
        """How far the student's outputs are from the teacher's, on the latest lessons."""
        encoder, lessons = require_encoder(student), self.lessons[-12:]
        with packed.quick_precision():
            found = [packed.forward(encoder, lesson.batch)[0] for lesson in lessons]
        pairs = zip(found, lessons, strict=True)
        return float(np.mean([self.objective(each, lesson.outputs, lesson.batch.mask) for each, lesson in pairs]))

    def _shuffled(self) -> Iterator[Lesson]:
        while True:
            yield from (self.lessons[i] for i in self.rng.permutation(len(self.lessons)))

    @torch.no_grad()
    def _probes(self, student: Any) -> nn.ModuleDict:
        """For each layer that is left, the least-squares map from its state to what the teacher's lens shows."""
        encoder, probes = require_encoder(student), nn.ModuleDict()
        lessons = self.lessons[-6:]
        with packed.quick_precision():
            states = [packed.forward(encoder, lesson.batch)[1] for lesson in lessons]
        for layer, block in enumerate(encoder.blocks):
            if block.heads or block.up.out_features:
                pairs = [_paired(each[layer], lesson, layer) for each, lesson in zip(states, lessons, strict=True)]
                x, y = map(torch.cat, zip(*pairs, strict=True))
                centred = x - x.mean(0)
                gram = centred.T @ centred
                gram.diagonal().add_((0.01 + len(gram) / len(x)) * gram.diagonal().mean() + 1e-6)
                probe = probes[str(layer)] = nn.utils.skip_init(nn.Linear, x.shape[1], y.shape[1])
                probe.weight.copy_(torch.linalg.solve(gram, centred.T @ y).T)
                probe.bias.copy_(y.mean(0) - probe.weight @ x.mean(0))
        return probes


def _paired(state: Tensor, lesson: Lesson, layer: int) -> tuple[Tensor, Tensor]:
    """A student's state and its target. The student may go on with the first tokens alone sooner than its teacher."""
    wanted = lesson.states[layer]
    return state, (wanted if len(wanted) == len(state) else lesson.batch.firsts(wanted)).float()
