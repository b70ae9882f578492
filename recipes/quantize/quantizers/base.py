"""What every quantizer shares: which weights, what the model computes with, the optimizer, the state and its size."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError, require_counts, require_positive
from recipes.quantize.quantizers import state as states
from recipes.quantize.quantizers.attachment import Attachment, straight_through
from recipes.quantize.quantizers.checking import checked
from recipes.quantize.quantizers.entries import entry, needed_bits
from recipes.quantize.quantizers.rounded import Rounded, RoundedWeights
from recipes.quantize.quantizers.weights import MB, Weight, find_weights
from recipes.storage.slots import find_slots
from recipes.tensor import QuantizedTensor
from recipes.tensor.remembered import QUANTIZER


class BaseQuantizer:
    """Attach to ``model``. In eval mode it then computes with quantized weights, and in train mode with stand-ins.

    Its parameters keep their float values. Those of at most ``min_size`` MB, and those whose full or last name matches
    a glob in ``exclude``, are not quantized; ``float16`` stores them in 16 bits. A shared parameter is counted and
    stored once, or without ``detect_bound`` once for each use. A quantizer that is attached already is replaced.

    A new method overrides ``encode``, and ``decode`` if its grid is not even.
    """

    _SETTINGS: tuple[str, ...] = ()  # the numbers that encode reads, so that a change to one is noticed

    def __init__(
        self,
        model: nn.Module,
        min_size: float = 0.01,
        float16: bool = False,
        exclude: Iterable[str] = (),
        detect_bound: bool = True,
    ) -> None:
        parts = model.modules() if isinstance(model, nn.Module) else ()
        earlier = [vars(part)[QUANTIZER] for part in parts if QUANTIZER in vars(part)]
        theirs = {id(parameter) for quantizer in earlier for parameter in quantizer.parameters()}
        self._weights = [w for w in find_weights(model, min_size, exclude) if id(w.parameter) not in theirs]
        if any("_call_impl" in vars(part) for part in model.modules()) and not earlier:
            raise InputError("This module is part of a model that has a quantizer. Call that one's detach() first.")
        for quantizer in earlier:
            quantizer.unquantize()
            quantizer.detach()
        self.model, self.float16, self.detect_bound = model, float16, detect_bound
        self._by_name = {weight.names[0]: weight for weight in self._weights if weight.rounded}
        starts = {name: self.start_learning(w.parameter.detach()) for name, w in self._by_name.items()}
        self._learned = {name: nn.Parameter(start) for name, start in starts.items() if start is not None}
        self._optimized = not self._learned
        changed = [weight for weight in self._weights if weight.rounded or float16]
        self._rounded = RoundedWeights(changed, self._round, self._sources)
        self._attachment = Attachment(model, changed, self._stand_ins)
        self._attach()

    # What a method defines. ``name`` is the parameter's, and ``weight`` is not to be changed.

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        """A tensor's integer codes."""
        raise NotImplementedError("Use UniformQuantizer, LSQ or DiffQuantizer, or a subclass that overrides encode.")

    def decode(self, quantized: QuantizedTensor) -> Tensor:
        """The values that the codes stand for."""
        return quantized.dequantize()

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        """What train mode computes with. By default the quantized values, with a straight-through gradient."""
        with torch.no_grad():
            values = self.decode(self.encode(weight.detach(), name))
        return straight_through(weight, values.to(weight.dtype))

    def start_learning(self, weight: Tensor) -> Tensor | None:
        """The first value of ``self.learned(name)``, for a method that has parameters of its own."""
        return None

    # The weights

    def quantize(self) -> bool:
        """Put the quantized values into the parameters. False if they were there already."""
        if self._rounded.floats is not None:
            return False
        self._rounded.swap_in()
        return True

    def unquantize(self) -> None:
        """Put the floats back, as a call in train mode also does. A value written since ``quantize`` stays."""
        self._rounded.swap_out()

    @contextmanager
    def enter_quantize(self) -> Iterator[None]:
        """``quantize``, and afterwards leave the parameters as they were."""
        ours = self.quantize()
        try:
            yield
        finally:
            if ours:
                self.unquantize()

    def detach(self) -> None:
        """Leave a plain model, with the values that its parameters hold: call ``quantize`` first to keep those."""
        if self._attached():
            del vars(self.model)[QUANTIZER]
            self._attachment.stop()
            for name, module, attribute in self._homes():
                self._learned[name] = module._parameters.pop(attribute)  # type: ignore[assignment]

    @contextmanager
    def plain_model(self) -> Iterator[nn.Module]:
        """Inside, the model is quantized and detached. This is how ``save`` and ``export_onnx`` see it."""
        attached = self._attached()
        with self.enter_quantize():
            self.detach()
            try:
                yield self.model
            finally:
                if attached:
                    self._attach()

    # The optimizer

    def learned(self, name: str) -> nn.Parameter:
        """What the quantizer learns for the parameter of this name."""
        module, attribute = self._by_name[name].places[0]
        if self._attached():  # loading with assign=True replaces parameters
            self._learned[name] = getattr(module, f"{attribute}_learned")
        return self._learned[name]

    def parameters(self) -> list[nn.Parameter]:
        """The quantizer's own. While it is attached they are among the model's too, as ``NAME_learned``."""
        return [self.learned(name) for name in self._learned]

    def setup_optimizer(self, optimizer: torch.optim.Optimizer, lr: float = 1e-3, **options: Any) -> None:
        """Give the quantizer's parameters a group of their own, with no weight decay. Do it before a scheduler."""
        if lr != 0:
            require_positive(lr=lr)
        self.clear_optimizer(optimizer)
        if self._learned:
            own: list[Any] = self.parameters()
            if "param_names" in optimizer.param_groups[0]:  # then every group must have names
                own = [(f"{name}_learned", self.learned(name)) for name in self._learned]
            optimizer.add_param_group({"params": own, "lr": lr, "weight_decay": 0.0, **options})
        self._optimized = True

    def clear_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the quantizer's parameters, and their state, out of the optimizer."""
        own = set(self.parameters())
        for group in [group for group in optimizer.param_groups if own.intersection(group["params"])]:
            kept = [parameter not in own for parameter in group["params"]]
            for key in {"params", "param_names"} & set(group):
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
            if not any(kept):
                optimizer.param_groups[:] = [other for other in optimizer.param_groups if other is not group]
        for parameter in own:
            optimizer.state.pop(parameter, None)

    def no_optimizer(self) -> None:
        """Say that you see to the quantizer's parameters, as an optimizer made from ``model.parameters()`` does."""
        self._optimized = True

    # The state, and sizes in MB of 2^20 bytes

    def get_quantized_state(self, packed: bool = True, torch_pack: bool = False) -> dict[str, Any]:
        """The quantized model and its buffers, as plain data for ``torch.save``. ``torch_pack`` changes nothing."""
        if odd := [m for m in self.model.modules() if type(m).get_extra_state is not nn.Module.get_extra_state]:
            raise InputError(f"A {type(odd[0]).__name__} has state that is not a tensor. Keep that in a buffer.")
        entries: dict[str, Any] = {}
        for weight in self._rounded.weights:
            values, codes = self._rounded[weight]
            item = entry(codes, values, packed) if codes else _half(values) if self.float16 else values
            entries |= dict.fromkeys(weight.names, item)
        return states.build(self._tensors(), entries, self.detect_bound)

    def restore_quantized_state(self, state: Mapping[str, Any]) -> None:
        """Replace the model's weights by the state's. It computes with just those until they are trained again."""
        found = states.read(state, self._tensors(), self.decode)
        self.unquantize()
        states.write(found, self._tensors())
        for weight in self._rounded.weights:
            self._rounded.keep(weight, Rounded(weight.parameter.detach().clone(), found[weight.names[0]][1]))
        self.quantize()

    def model_size(self) -> Tensor:
        """An estimate to add to the loss. It has a gradient where the bits are learned."""
        device = self._weights[0].parameter.device if self._weights else None
        return torch.tensor(self.true_model_size(), device=device)

    def true_model_size(self) -> float:
        """Every bit that the state needs: codes, grids, float parameters and buffers."""
        codes = {name: self._rounded[weight].codes for name, weight in self._by_name.items()}
        return self._size({name: needed_bits(found) for name, found in codes.items() if found})

    def packed_model_size(self) -> float:
        """The file that ``torch.save`` writes for the packed state."""
        return len(states.saved(self.get_quantized_state())) / MB

    def compressed_model_size(self, compress_level: int = -1, num_workers: int = 8) -> float:
        """That file after zlib, which takes it in blocks of 1 MB on ``num_workers`` threads."""
        require_counts(num_workers=num_workers)
        if compress_level not in range(-1, 10):
            raise InputError(f"compress_level={compress_level!r} is out of range; pass 0 to 9, or -1 for zlib's own.")
        file = states.saved(self.get_quantized_state())
        blocks = (file[start : start + MB] for start in range(0, len(file), MB))
        with ThreadPoolExecutor(num_workers) as pool:
            return sum(map(len, pool.map(partial(zlib.compress, level=compress_level), blocks))) / MB

    def _size(self, bits: Mapping[str, Any]) -> Any:
        """The MB of the whole model, given the bits of its quantized weights."""
        known = dict(bits)
        if self.float16:
            known |= {w.names[0]: 8 * _half(w.parameter).nbytes for w in self._weights if not w.rounded}
        firsts: dict[int, str] = {}
        uses = [(firsts.setdefault(id(tensor), name), tensor) for name, tensor in self._tensors().items()]
        counted = dict(uses).items() if self.detect_bound else uses
        return sum(known.get(name, 8 * tensor.nbytes) for name, tensor in counted) / 8 / MB

    # The workings

    def _tensors(self) -> dict[str, Tensor]:
        own = set(self.parameters())
        slots = find_slots(self.model).items()
        return {name: slot.tensor for name, slot in slots if not slot.derived and slot.tensor not in own}

    def _attached(self) -> bool:
        return vars(self.model).get(QUANTIZER) is self

    def _attach(self) -> None:
        # As the model's parameters, ours are moved, zeroed, synchronised and checkpointed with it.
        for name, module, attribute in self._homes():
            module.register_parameter(attribute, self._learned[name])
        vars(self.model)[QUANTIZER] = self
        self._attachment.start()

    def _homes(self) -> Iterator[tuple[str, nn.Module, str]]:
        for name in self._learned:
            module, attribute = self._by_name[name].places[0]
            yield name, module, f"{attribute}_learned"

    def _stand_ins(self, weights: Sequence[Weight]) -> dict[Weight, Tensor]:
        if not self.model.training:
            if self._rounded.floats is not None:
                return {}
            return {weight: straight_through(weight.parameter, self._rounded[weight].values) for weight in weights}
        if not self._optimized:
            raise InputError(
                f"This {type(self).__name__} has parameters of its own to train. Call its setup_optimizer(optimizer), "
                "or no_optimizer() if you see to them. To evaluate, call model.eval() first."
            )
        self._rounded.forget()
        return {weight: self.stand_in(weight.parameter, weight.names[0]) for weight in weights if weight.rounded}

    def _round(self, weight: Weight) -> Rounded:
        floats, name = weight.parameter.detach(), weight.names[0]
        if not weight.rounded:
            return Rounded(_half(floats).to(floats, copy=True), None)
        try:
            codes = checked(self.encode(floats, name), floats)
        except InputError as error:
            raise InputError(f"{name} can't be quantized. {error}") from error
        return Rounded(self.decode(codes).to(floats), codes)

    def _sources(self, weight: Weight) -> list[Tensor]:
        settings = torch.tensor([getattr(self, name) for name in self._SETTINGS], dtype=torch.float32)
        return [weight.parameter, settings, *(self.learned(name) for name in weight.names if name in self._learned)]


def _half(tensor: Tensor) -> Tensor:
    """The tensor in float16, unless it is that narrow already or would overflow."""
    half = tensor.detach().half()
    return half if tensor.itemsize > 2 and torch.equal(half.isfinite(), tensor.isfinite()) else tensor.detach()
