"""Make a model's forward pass compute with stand-ins, such as fake-quantized weights, in place of its parameters.

``module.weight`` is found in the instance's ``__dict__`` before ``nn.Module`` looks among its parameters. So a tensor
put there stands in for the parameter, which is itself never touched: ``parameters()``, ``state_dict()`` and the
optimizer see the floats throughout. LSTMs and GRUs notice the change by themselves.

Forward hooks would be the usual way in, but none runs after Ctrl-C, and the stand-ins would stay. Wrapping the call
allows a ``finally``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes.errors import InputError
from recipes.quantize.quantizers.weights import Weight


class _Call(NamedTuple):
    """An outermost call. Gradient checkpointing repeats parts of it during backward, and needs its stand-ins again."""

    module: nn.Module
    begun: int  # the number of the first node that it added to the graph
    repeatable: bool  # an earlier call would have had the same stand-ins


class ForwardWrapper:
    """``stand_ins`` is asked once in each outermost call, so a shared weight has one stand-in for all its uses.

    It is told whether the module that is called is in train mode, where the stand-ins may be ``noisy``.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Weight],
        stand_ins: Callable[[Sequence[Weight], bool], Mapping[Weight, Tensor]],
        noisy: bool,
    ) -> None:
        owned: dict[nn.Module, list[Weight]] = {}
        for weight in weights:
            for module, _ in weight.places:
                owned.setdefault(module, []).append(weight)
        # Submodules are wrapped too, for those who call model.encoder(x), or model.forward(x).
        under = {
            module: list(dict.fromkeys(weight for part in module.modules() for weight in owned.get(part, ())))
            for module in model.modules()
        }
        self.weights_under = {module: found for module, found in under.items() if found}
        # So is the forward of PyTorch's own layers. Libraries such as Trainer inspect that of other modules.
        self._layers = [module for module in owned if type(module).__module__.startswith("torch.nn.")]
        self._stand_ins, self._noisy, self._inside = stand_ins, noisy, False
        self._latest: dict[Weight, tuple[_Call, Tensor | None]] = {}

    def start(self) -> None:
        for module in self.weights_under:
            vars(module)["_call_impl"] = partial(self._call, module, "_call_impl")
        for module in self._layers:
            vars(module).setdefault("forward", partial(self._call, module, "forward"))

    def stop(self) -> None:
        self._latest = {}
        for module in self.weights_under:
            vars(module).pop("_call_impl", None)
            if getattr(module.forward, "func", None) == self._call:
                del module.forward
            if isinstance(module, nn.RNNBase):
                module._update_flat_weights()

    def _call(self, module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside or "_call_impl" not in vars(module):  # someone may have kept the forward after stop
            return getattr(type(module), method)(module, *args, **kwargs)
        tensors = {
            place: tensor for w, tensor in self._tensors(module).items() if tensor is not None for place in w.places
        }
        try:
            self._inside = True
            for (owner, attribute), tensor in tensors.items():
                vars(owner)[attribute] = tensor
            return getattr(type(module), method)(module, *args, **kwargs)
        finally:
            self._inside = False
            for owner, attribute in tensors:
                vars(owner).pop(attribute, None)

    def _tensors(self, module: nn.Module) -> Mapping[Weight, Tensor | None]:
        weights, node = self.weights_under[module], torch._C._current_autograd_node()  # None except during backward
        calls = {self._latest[weight][0] for weight in weights if weight in self._latest}
        # A call that was checkpointed whole is made anew, since checkpointing restores the random state for it.
        if node is None or all(call.module is module for call in calls):
            for weight in weights:
                self._latest.pop(weight, None)
            repeatable = torch.is_grad_enabled() and not (self._noisy and module.training)
            call = _Call(module, torch.autograd._get_sequence_nr(), repeatable)
            found = self._stand_ins(weights, module.training)
            self._latest |= {weight: (call, found.get(weight)) for weight in weights}
        elif any(node._sequence_nr() < call.begun and not call.repeatable for call in calls):
            raise InputError(
                "Gradient checkpointing needs the weights of an earlier call, which a later call has replaced. "
                "Call backward() after each call of the model, or turn gradient checkpointing off."
            )
        return {weight: self._latest[weight][1] for weight in weights if weight in self._latest}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}  # tensors that are part of a graph can't be copied
