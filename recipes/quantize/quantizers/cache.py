"""A cache of a model's quantized weights, so that a weight is quantized again only after it has changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes.quantize.quantizers.weights import Weight
from recipes.tensor import QuantizedTensor
from recipes.tensor.attached_codes import CODES, remember

_ROW = 1021  # words; a prime, so that the rows line up with no tensor's own


class Quantized(NamedTuple):
    values: Tensor
    codes: QuantizedTensor | None  # None for a weight that stays in float


class WeightCache:
    """Keeps ``quantize(weight)`` until one of the tensors in ``sources(weight)``, or ``settings()``, has changed.

    ``swap_in`` puts the quantized values into the parameters themselves, and ``swap_out`` puts the floats back.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        quantize: Callable[[Weight], Quantized],
        sources: Callable[[Weight], list[Tensor]],
        settings: Callable[[], str],
    ) -> None:
        self.weights, self._quantize, self._sources, self._settings = weights, quantize, sources, settings
        self._cached_settings = ""
        # While swapped in: each parameter, which pruning may move to another name, and its floats.
        self.floats: dict[Weight, tuple[nn.Parameter, Tensor]] | None = None
        self._cached: dict[Weight, tuple[Any, Quantized]] = {}
        self._earlier_codes: dict[nn.Module, dict[str, Any]] = {}  # those attached to modules before swap_in

    def __getitem__(self, weight: Weight) -> Quantized:
        if self.floats is not None:
            if not torch.equal(weight.parameter, self._cached[weight][1].values.to(weight.parameter)):
                self.swap_out()  # it was written to since swap_in
                self.swap_in()
            return self._cached[weight][1]
        if self._cached_settings != self._settings():
            self._cached.clear()
        if weight not in self._cached or self._cached[weight][0] != self._fingerprint(weight):
            with torch.inference_mode(False), torch.no_grad():  # so that a later call may take gradients through it
                self.put(weight, self._quantize(weight))
        return self._cached[weight][1]

    def put(self, weight: Weight, quantized: Quantized) -> None:
        self._cached[weight] = self._fingerprint(weight), quantized
        self._cached_settings = self._settings()  # read last, since quantizing may itself change an attribute

    def forget(self, weights: Sequence[Weight]) -> None:
        self.swap_out()
        for weight in weights:
            self._cached.pop(weight, None)

    def swap_in(self) -> None:
        found = {weight: self[weight] for weight in self.weights}  # before any change, since this may fail
        self._earlier_codes = {module: dict(vars(module).get(CODES, {})) for w in found for module, _ in w.places}
        self.floats = {weight: (weight.parameter, weight.parameter.detach().clone()) for weight in found}
        for weight, (values, codes) in found.items():
            weight.parameter.data.copy_(values)
            if codes is not None:
                for module, attribute in weight.places:
                    remember(module, attribute, codes)

    def swap_out(self) -> None:
        """A value that was written since ``swap_in`` stays."""
        for weight, (parameter, floats) in (self.floats or {}).items():
            data = parameter.data
            data.copy_(floats.to(data).where(data == self._cached[weight][1].values.to(data), data))
        for module, codes in self._earlier_codes.items():
            vars(module).pop(CODES, None)
            vars(module).update({CODES: codes} if codes else {})
        self.floats, self._earlier_codes = None, {}

    def _fingerprint(self, weight: Weight) -> list[tuple[Any, ...]]:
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
