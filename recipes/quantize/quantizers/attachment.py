"""Make a model compute with other tensors than its parameters, for the length of each call.

``module.weight`` is found in the instance's ``__dict__`` before ``nn.Module`` looks among its parameters. So a tensor
put there stands in for the parameter, which is itself never touched: ``parameters()``, ``state_dict()`` and the
optimizer see the floats throughout. LSTMs and GRUs notice the change by themselves.

Forward hooks would be the usual way in, but none runs after Ctrl-C, and the stand-ins would stay. Wrapping the call
allows a ``finally``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from recipes.quantize.quantizers.weights import Weight


class Attachment:
    """``stand_ins`` is asked once in each outermost call, so a shared weight has one stand-in for all its uses."""

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Weight],
        stand_ins: Callable[[Sequence[Weight]], Mapping[Weight, Tensor]],
    ) -> None:
        owned: dict[nn.Module, list[Weight]] = {}
        for weight in weights:
            for module, _ in weight.places:
                owned.setdefault(module, []).append(weight)
        # Submodules are wrapped too, for those who call model.encoder(x), or model.forward(x).
        below = {
            module: list(dict.fromkeys(weight for part in module.modules() for weight in owned.get(part, ())))
            for module in model.modules()
        }
        self._below = {module: found for module, found in below.items() if found}
        self._stand_ins, self._inside = stand_ins, False
        self._latest: dict[Weight, Tensor] = {}

    def start(self) -> None:
        for module in self._below:
            vars(module)["_call_impl"] = partial(self._call, module)

    def stop(self) -> None:
        self._latest = {}
        for module in self._below:
            vars(module).pop("_call_impl", None)
            if isinstance(module, nn.RNNBase):
                module._update_flat_weights()

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return type(module)._call_impl(module, *args, **kwargs)
        weights = self._below[module]
        if not ModuleTracker().is_bw:  # gradient checkpointing repeats a call there, and needs the same noise again
            for weight in weights:
                self._latest.pop(weight, None)
            self._latest |= self._stand_ins(weights)
        tensors = {place: self._latest[w] for w in weights if w in self._latest for place in w.places}
        try:
            self._inside = True
            for (owner, attribute), tensor in tensors.items():
                vars(owner)[attribute] = tensor
            return type(module)._call_impl(module, *args, **kwargs)
        finally:
            self._inside = False
            for owner, attribute in tensors:
                vars(owner).pop(attribute, None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}  # tensors that are part of a graph can't be copied


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(tensor: Tensor, value: Tensor) -> Tensor:
    """Exactly ``value``, whose gradient goes to ``tensor`` as if they were the same (Bengio et al., 2013)."""
    return _StraightThrough.apply(tensor, value.detach())
