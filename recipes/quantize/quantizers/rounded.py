"""The quantized values of a model's weights: kept until the floats change, and swapped with them on request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes.quantize.quantizers.weights import Weight
from recipes.tensor import QuantizedTensor
from recipes.tensor.attached_codes import CODES, remember

_ROW = 1021  # words; a prime, so that the rows line up with no tensor's own


class Rounded(NamedTuple):
    values: Tensor
    codes: QuantizedTensor | None  # None for a weight that stays in float


class RoundedWeights:
    """``round_one`` does the work. Its result depends on the weight's ``sources`` and on the ``settings``."""

    def __init__(
        self,
        weights: Sequence[Weight],
        round_one: Callable[[Weight], Rounded],
        sources: Callable[[Weight], list[Tensor]],
        settings: Callable[[], str],
    ) -> None:
        self.weights, self._round_one, self._sources, self._settings = weights, round_one, sources, settings
        self._kept_for = ""  # the settings
        self.floats: dict[Weight, Tensor] | None = None  # set aside while the parameters hold the quantized values
        self._holders: dict[Weight, nn.Parameter] = {}  # those parameters, which pruning moves to another name
        self._kept: dict[Weight, tuple[Any, Rounded]] = {}
        self._notes: dict[nn.Module, dict[str, Any]] = {}  # the codes that the modules remembered before that

    def __getitem__(self, weight: Weight) -> Rounded:
        if self.floats is not None:
            self.refresh([weight])
            return self._kept[weight][1]
        if self._kept_for != self._settings():
            self._kept.clear()
        if weight not in self._kept or self._kept[weight][0] != self._mark(weight):
            with torch.inference_mode(False), torch.no_grad():  # so that a later call may take gradients through it
                self.keep(weight, self._round_one(weight))
        return self._kept[weight][1]

    def keep(self, weight: Weight, rounded: Rounded) -> None:
        self._kept[weight] = self._mark(weight), rounded
        self._kept_for = self._settings()  # read after the rounding, which may itself count or note something

    def forget(self, weights: Sequence[Weight]) -> None:
        self.swap_out()
        for weight in weights:
            self._kept.pop(weight, None)

    def swap_in(self) -> None:
        found = {weight: self[weight] for weight in self.weights}  # before any change, since this may fail
        self._notes = {module: dict(vars(module).get(CODES, {})) for weight in found for module, _ in weight.places}
        self.floats = {weight: weight.parameter.detach().clone() for weight in found}
        self._holders = {weight: weight.parameter for weight in found}
        for weight, (values, codes) in found.items():
            weight.parameter.data.copy_(values)
            if codes is not None:
                for module, attribute in weight.places:
                    remember(module, attribute, codes)

    def swap_out(self) -> None:
        """A value that was written since ``swap_in`` stays."""
        for weight, floats in (self.floats or {}).items():
            data = self._holders[weight].data
            data.copy_(floats.to(data).where(data == self._kept[weight][1].values.to(data), data))
        for module, notes in self._notes.items():
            vars(module).pop(CODES, None)
            vars(module).update({CODES: notes} if notes else {})
        self.floats, self._holders, self._notes = None, {}, {}

    def refresh(self, weights: Sequence[Weight]) -> None:
        """Round again if any of these was written to since ``swap_in``."""
        if not all(torch.equal(w.parameter, self._kept[w][1].values.to(w.parameter)) for w in weights):
            self.swap_out()
            self.swap_in()

    def _mark(self, weight: Weight) -> list[tuple[Any, ...]]:
        """With a checksum, since PyTorch's own count of changes misses those made through ``.data``."""
        return [(t.device, t.dtype, t.shape, t._version, _checksum(t.detach())) for t in self._sources(weight)]


def _checksum(tensor: Tensor) -> int:
    """Lay the bits out in rows, and weigh the sum of each row and column by its position.

    The sums wrap, which is fast. A row's length is odd, so the same change to all of its words doesn't cancel.
    """
    integers = torch.int16 if tensor.itemsize == 2 else torch.int32
    words = tensor.contiguous().view(-1).view(integers)
    rows = words[: len(words) // _ROW * _ROW].view(-1, _ROW)
    sums = torch.cat([rows.sum(0, dtype=integers), rows.sum(1, dtype=integers), words[rows.numel() :]])
    return int((sums * torch.arange(1, len(sums) + 1, device=sums.device) ** 3).sum())
