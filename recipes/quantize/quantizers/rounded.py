"""The quantized values of a model's weights: kept until the floats change, and swapped with them on request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes.quantize.quantizers.weights import Weight
from recipes.tensor import QuantizedTensor
from recipes.tensor.remembered import CODES, remember


class Rounded(NamedTuple):
    values: Tensor
    codes: QuantizedTensor | None  # None for a weight that stays in float


class RoundedWeights:
    """``round_one`` does the work, and its result for a weight depends on the tensors that ``sources`` gives."""

    def __init__(
        self,
        weights: Sequence[Weight],
        round_one: Callable[[Weight], Rounded],
        sources: Callable[[Weight], list[Tensor]],
    ) -> None:
        self.weights, self._round_one, self._sources = weights, round_one, sources
        self.floats: dict[Weight, Tensor] | None = None  # set aside while the parameters hold the quantized values
        self._kept: dict[Weight, tuple[Any, Rounded]] = {}
        self._notes: dict[nn.Module, dict[str, Any]] = {}  # the codes that the modules remembered before that

    def __getitem__(self, weight: Weight) -> Rounded:
        if self.floats is not None:
            self.refresh([weight])
        elif weight not in self._kept or self._kept[weight][0] != self._mark(weight):
            with torch.inference_mode(False), torch.no_grad():  # so that a later call may take gradients through it
                self.keep(weight, self._round_one(weight))
        return self._kept[weight][1]

    def keep(self, weight: Weight, rounded: Rounded) -> None:
        self._kept[weight] = self._mark(weight), rounded

    def forget(self) -> None:
        self.swap_out()
        self._kept.clear()

    def swap_in(self) -> None:
        found = {weight: self[weight] for weight in self.weights}  # before any change, since this may fail
        self._notes = {module: dict(vars(module).get(CODES, {})) for weight in found for module, _ in weight.places}
        self.floats = {weight: weight.parameter.detach().clone() for weight in found}
        for weight, (values, codes) in found.items():
            weight.parameter.data.copy_(values)
            if codes is not None:
                for module, attribute in weight.places:
                    remember(module, attribute, codes)

    def swap_out(self) -> None:
        """A value that was written since ``swap_in`` stays."""
        for weight, floats in (self.floats or {}).items():
            data = weight.parameter.data
            data.copy_(floats.to(data).where(data == self._kept[weight][1].values.to(data), data))
        for module, notes in self._notes.items():
            vars(module).pop(CODES, None)
            vars(module).update({CODES: notes} if notes else {})
        self.floats, self._notes = None, {}

    def refresh(self, weights: Sequence[Weight]) -> None:
        """Round again if any of these was written to since ``swap_in``."""
        if not all(torch.equal(w.parameter, self._kept[w][1].values.to(w.parameter)) for w in weights):
            self.swap_out()
            self.swap_in()

    def _mark(self, weight: Weight) -> list[tuple[Any, ...]]:
        """With a checksum, since PyTorch's own count of changes misses those made through ``.data``."""
        return [(t.device, t.dtype, t.shape, t._version, _checksum(t.detach())) for t in self._sources(weight)]


def _checksum(tensor: Tensor) -> int:
    integers = {8: torch.int64, 4: torch.int32, 2: torch.int16}[tensor.itemsize]
    return int(tensor.view(integers).sum(dtype=integers))
