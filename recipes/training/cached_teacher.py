"""Knowledge distillation within a time limit, from a teacher's cached outputs and hidden states.

The teacher costs more than the student, so it reads each batch once and the student many times. Of each layer's state
only a projection is kept, in 8 bits. The student predicts that through a linear probe, so the two need not
have the same hidden size (Jiao et al., 2020).

The student's word embeddings are not trained row by row, which would leave behind every word that the text lacks. It
learns one linear map from the teacher's table, which is added to its own at the end.

The loss is ``DistillationTrainer``'s, but the steps are taken here. Making a Trainer reseeds every random generator,
resets the caller's Accelerator and joins a launcher's processes, and a search inside ``compress`` must do none of that.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes import machine
from recipes.models.heads import is_multi_label
from recipes.models.shapes import require_encoder
from recipes.training import packed
from recipes.training.calibration import CalibrationStatistics, Moments, principal_components
from recipes.training.distillation import distillation_loss

HIDDEN_WEIGHT = 150.0  # states hold far more to learn from than outputs do, and their gradients are less noisy
LABEL_WEIGHT = 1.0  # of the cross-entropy of a row that has a label
COMPONENTS = 128  # of each layer's state, which are cached
RATE = 0.03  # divided by the hidden size, the peak learning rate: a longer sum adds up more of Adam's noise
MOST_STEPS = 6000  # in one call, so that a tiny model doesn't fill the time that a large one needs
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max  # anything larger would become NaN
_RELEASE_SECONDS = 5  # batches of ever new shapes leave gaps in the heap, which would grow to a gigabyte
_WARM_UP = 0.05  # the share of the time in which the learning rate rises

Forward = Callable[[packed.Batch], tuple[Tensor, list[Tensor]]]


class CachedOutputs(NamedTuple):
    batch: packed.Batch
    outputs: Tensor
    states: list[Tensor]  # each layer's, projected

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (self.outputs, *self.states)) + 64 * len(self.batch.ids)

    def paired(self, states: Sequence[Tensor], layer: int) -> tuple[Tensor, Tensor]:
        """A student's state and its target. The student may drop all but the first tokens sooner than its teacher."""
        found, wanted = states[layer], self.states[layer].float()
        return found, wanted if len(wanted) == len(found) else self.batch.firsts(wanted)


class Teacher:
    """A model, which is not changed, and its cached outputs."""

    def __init__(
        self,
        model: Any,
        batches: Iterator[packed.Batch],
        found: CalibrationStatistics | None,
        memory: float,
        forward: Forward | None = None,
    ) -> None:
        """``memory`` is the most bytes to cache. Beyond that, new outputs take the place of the oldest.

        ``forward`` stands in for the model. Without ``found`` it may be another network, whose outputs alone are
        learnt, and ``model`` is the one that the students start from.
        """
        self.encoder, self.batches, self.memory = require_encoder(model), batches, memory
        self.forward = forward or partial(packed.forward, self.encoder)
        self.projections = [_projection(state) for state in found.states[1:]] if found else []
        sample = found.outputs if found else [self.forward(batch)[0] for batch in islice(batches, 4)]
        self.loss, self.rng = packed.output_loss(model, sample), np.random.default_rng(0)
        multi_label = is_multi_label(model.config)
        self.label_loss = functional.binary_cross_entropy_with_logits if multi_label else functional.cross_entropy
        self.cache: list[CachedOutputs] = []

    @torch.no_grad()
    def prepare(self, seconds: float) -> None:
        """Cache the outputs of new batches for this long, and of at least one."""
        end, held = time.monotonic() + seconds, sum(cached.bytes for cached in self.cache)
        with packed.bfloat16_autocast():  # around the loop, so that the weights are converted once
            for batch in islice(self.batches, MOST_STEPS // 2):
                outputs, states = self.forward(batch)
                states = [(x - mean) @ matrix for x, (mean, matrix) in zip(states, self.projections, strict=True)]
                states = [x.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn) for x in states]
                self.cache.append(CachedOutputs(batch, outputs, states))
                held += self.cache[-1].bytes
                while held > self.memory and len(self.cache) > 1:
                    held -= self.cache.pop(0).bytes
                if time.monotonic() >= end:
                    return

    def distil(self, student: Any, seconds: float, rate: float = 1) -> int:
        """Train ``student``, which is changed, and return the tokens that it read. The learning rate falls to zero."""
        encoder, table = require_encoder(student), self.encoder.words.weight.detach()
        words = nn.Parameter(torch.zeros(table.shape[1], encoder.words.embedding_dim))
        student.requires_grad_(True)
        encoder.words.requires_grad_(False)
        trained = [words, *(p for p in student.parameters() if p.requires_grad and p.numel())]
        tokens = self.train(
            student, trained, seconds, rate * RATE / encoder.hidden_size, lambda ids: table[ids] @ words
        )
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
        """``distil``, for just these parameters. ``extra`` gives, for token ids, what to add to their embeddings."""
        start, encoder, tokens = time.monotonic(), require_encoder(student), 0
        probes, released = self._probes(student), start
        groups: list[dict[str, Any]] = [{"params": list(parameters)}, {"params": list(probes.parameters())}]
        rates = peak_rate, min(peak_rate, RATE / encoder.hidden_size)
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
        for step, cached in enumerate(self._shuffled()):
            if (done := max((time.monotonic() - start) / seconds, step / MOST_STEPS)) >= 1:
                break
            with torch.enable_grad(), packed.bfloat16_autocast():
                outputs, states = packed.forward(encoder, cached.batch, extra(cached.batch.ids) if extra else 0.0)
                real, pairs = slice(cached.batch.count), []
                for layer, probe in probes.items():
                    found, wanted = cached.paired(states, int(layer))
                    pairs.append((probe(found)[real].float(), wanted[real]))
                loss = distillation_loss(
                    outputs,
                    cached.outputs,
                    pairs,
                    output_loss=partial(self.loss, mask=cached.batch.mask),
                    hidden_weight=HIDDEN_WEIGHT,
                    variances=[1] * len(pairs),  # the projections are scaled so
                )
            if (labels := cached.batch.labels) is not None:
                known = labels[:, 0].isfinite()
                loss = loss + LABEL_WEIGHT * known.float().mean() * self.label_loss(outputs[known], labels[known])
            loss.backward()
            if nn.utils.clip_grad_norm_([*parameters, *probes.parameters()], 1.0, foreach=True).isfinite():
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * min(done / _WARM_UP, 1 - done)
                optimizer.step()
            optimizer.zero_grad()
            tokens += cached.batch.count
            if time.monotonic() > released + _RELEASE_SECONDS:
                machine.release_memory()
                released = time.monotonic()
        return tokens

    @torch.no_grad()
    def error(self, student: Any) -> float:
        """How far the student's outputs are from the teacher's, on the latest batches."""
        encoder, latest = require_encoder(student), self.cache[-12:]
        with packed.bfloat16_autocast():
            found = [packed.forward(encoder, cached.batch)[0] for cached in latest]
        pairs = zip(found, latest, strict=True)
        return float(np.mean([self.loss(each, cached.outputs, cached.batch.mask) for each, cached in pairs]))

    def _shuffled(self) -> Iterator[CachedOutputs]:
        while True:
            yield from (self.cache[i] for i in self.rng.permutation(len(self.cache)))

    @torch.no_grad()
    def _probes(self, student: Any) -> nn.ModuleDict:
        """For each layer that is left, the least-squares map from its state to the projection of the teacher's."""
        encoder, probes = require_encoder(student), nn.ModuleDict()
        if not self.projections:
            return probes
        latest = self.cache[-6:]
        with packed.bfloat16_autocast():
            states = [packed.forward(encoder, cached.batch)[1] for cached in latest]
        for layer, block in enumerate(encoder.blocks):
            if block.heads or block.neurons:
                pairs = [cached.paired(each, layer) for each, cached in zip(states, latest, strict=True)]
                x, y = map(torch.cat, zip(*pairs, strict=True))
                centred = x - x.mean(0)
                gram = centred.T @ centred
                gram.diagonal().add_((0.01 + len(gram) / len(x)) * gram.diagonal().mean() + 1e-6)
                probe = probes[str(layer)] = nn.utils.skip_init(nn.Linear, x.shape[1], y.shape[1])
                probe.weight.copy_(torch.linalg.solve(gram, centred.T @ y).T)
                probe.bias.copy_(y.mean(0) - probe.weight @ x.mean(0))
        return probes


def _projection(state: Moments) -> tuple[Tensor, Tensor]:
    """The state's mean, and the principal components of it that a student learns, scaled to a mean variance of 1.

    Each component's variance is the root of its share of the loss. At its full share, the last layers of a classifier
    with two classes would pass on one component alone.
    """
    values, components = principal_components(state.covariance(), state.curvature())
    values = (values[:COMPONENTS] + 1e-6 * values[0]).clamp(min=1e-30)
    spread = (values / values[0]) ** 0.25
    return state.mean(), components[:, :COMPONENTS] * (spread / spread.square().mean().sqrt() / values.sqrt())
