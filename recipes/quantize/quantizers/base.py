"""What every quantizer shares: which weights, what the model computes with, the optimizer, the state and its size."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError, require_counts, require_positive
from recipes.quantize.lsq import straight_through
from recipes.quantize.quantizers import state as states
from recipes.quantize.quantizers.forward import ForwardWrapper
from recipes.quantize.quantizers.state import Quantized
from recipes.quantize.quantizers.weights import MB, Weight, find_weights, fingerprint
from recipes.storage.state_dict import state_entries, tied_names
from recipes.tensor import QuantizedTensor
from recipes.tensor.attached_codes import CODES, QUANTIZER, attach_codes, attached_quantizers

# The attributes that change as a quantizer is used, and are not settings of its method.
_STATUS = ("_cache", "_cache_settings", "_floats", "_held", "_in_optimizer", "_was_in_optimizer", "_no_optimizer")


class BaseQuantizer:
    """Attach to ``model``. In eval mode it then computes with quantized weights, and in train mode with ``stand_in``.

    Its parameters keep their float values. Those of at most ``min_size`` MB, and those whose full or last name matches
    a glob in ``exclude``, are not quantized; ``float16`` stores them in 16 bits. A shared parameter is counted and
    stored once, or without ``detect_bound`` once for each use. A quantizer that is attached already is replaced.

    A new method overrides ``encode``, and ``decode`` if its levels are not evenly spaced.
    """

    noisy: bool = False  # whether stand_in draws random numbers

    def __init__(
        self,
        model: nn.Module,
        min_size: float = 0.01,
        float16: bool = False,
        exclude: Iterable[str] | None = (),
        detect_bound: bool = True,
    ) -> None:
        earlier = attached_quantizers(model) if isinstance(model, nn.Module) else []
        theirs = {id(parameter) for quantizer in earlier for parameter in quantizer.parameters()}
        weights = [w for w in find_weights(model, min_size, exclude) if id(w.parameter) not in theirs]
        if any(quantizer.model not in model.modules() for quantizer in earlier):
            raise InputError(
                "This module is, or was copied from, part of a model that has a quantizer. Call that one's detach() "
                "before you take or copy the part, or copy it inside `with quantizer.plain_model():`."
            )
        for quantizer in earlier:
            quantizer.unquantize()
            quantizer.detach()
        self.model, self.float16, self.detect_bound = model, float16, detect_bound
        self._weights = [weight for weight in weights if weight.quantized or float16]
        self._by_name = {weight.name: weight for weight in weights if weight.quantized}
        starts = {name: self.start_learning(w.parameter.detach()) for name, w in self._by_name.items()}
        self._learned = {name: nn.Parameter(start) for name, start in starts.items() if start is not None}
        self._in_optimizer = self._was_in_optimizer = self._no_optimizer = False
        self._held = False  # inside enter_quantize
        self._cache: dict[Weight, tuple[Any, Quantized]] = {}  # each with the fingerprint that it was made from
        self._cache_settings = ""
        # After quantize: each parameter (pruning may rename it), its floats, and the codes that its modules had before.
        self._floats: dict[Weight, tuple[nn.Parameter, Tensor, dict[nn.Module, Any]]] | None = None
        self._wrapper = ForwardWrapper(model, self._weights, self._stand_ins, self.noisy)
        self._attach()

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and _is_plain(value)]
        return f"{type(self).__name__}({', '.join([type(self.model).__name__, *shown])})"

    # What a method defines. ``name`` is the parameter's, and ``weight`` is not to be changed.

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        """A tensor's integer codes."""
        raise NotImplementedError("Use UniformQuantizer, LSQ or DiffQuantizer, or a subclass that overrides encode.")

    def decode(self, quantized: QuantizedTensor) -> Tensor:
        """The values that the codes stand for."""
        return quantized.dequantize()

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        """What train mode computes with. By default the fake-quantized weight, with a straight-through gradient."""
        with torch.no_grad():
            values = self.decode(self.encode(weight.detach(), name))
        return straight_through(weight, values.to(weight.dtype))

    def start_learning(self, weight: Tensor) -> Tensor | None:
        """The first value of ``self.learned(name)``, for a method that has parameters of its own."""
        return None

    def resume_learning(self, weight: Tensor, codes: QuantizedTensor) -> Tensor | None:
        """The value of ``self.learned(name)`` for a weight that was restored from these codes. None leaves it."""
        return None

    # The weights

    def quantize(self) -> bool:
        """Put the quantized values into the parameters. False if they were there already."""
        self._require_in_place(self._weights)
        if self._floats is not None:
            return False
        found = {weight: self._quantized(weight) for weight in self._weights}  # before any change, since this may fail
        self._floats = {}
        for weight, (values, codes) in found.items():
            earlier = {module: dict(vars(module).get(CODES, {})) for module, _ in weight.places}
            self._floats[weight] = weight.parameter, weight.parameter.detach().clone(), earlier
            weight.parameter.data.copy_(values)
            if codes is not None:
                for module, attribute in weight.places:
                    attach_codes(module, attribute, codes)
        return True

    def unquantize(self) -> None:
        """Put the floats back, as a training call also does. A value written since ``quantize`` stays."""
        for weight, (parameter, floats, earlier) in reversed((self._floats or {}).items()):
            data, values = parameter.data, self._cache[weight][1].values
            data.copy_(floats.to(data).where(data == values.to(data), data))
            for module, codes in earlier.items():
                vars(module).pop(CODES, None)
                vars(module).update({CODES: codes} if codes else {})
        self._floats = None

    @contextmanager
    def enter_quantize(self) -> Iterator[None]:
        """``quantize``, and afterwards leave the parameters as they were."""
        ours, held = self.quantize(), self._held
        try:
            self._held = True
            yield
        finally:
            self._held = held
            if ours:
                self.unquantize()

    def detach(self) -> None:
        """Leave a plain model, with the values that its parameters hold: call ``quantize`` first to keep those."""
        if self._attached():
            for module in {self.model, *self._wrapper.weights_under}:
                del vars(module)[QUANTIZER]
            self._wrapper.stop()
            for name, module, attribute in self._learned_places():
                self._learned[name] = module._parameters.pop(attribute)  # type: ignore[assignment]

    @contextmanager
    def plain_model(self) -> Iterator[nn.Module]:
        """Inside, the model is quantized and detached. This is how ``save`` and ``export_onnx`` see it."""
        was_attached = self._attached()
        with self.enter_quantize():
            self.detach()
            try:
                yield self.model
            finally:
                if was_attached:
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
        own = {f"{name}_learned": self.learned(name) for name in self._learned}
        scheduled = hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")
        # A group that is cleared and added again, as around a checkpoint, is one that the scheduler knows.
        if own and scheduled and not self._was_in_optimizer:
            raise InputError(
                "This optimizer has a scheduler, which would not know the quantizer's group. "
                "Call setup_optimizer on a new optimizer, and make the scheduler after that."
            )
        self.clear_optimizer(optimizer)
        if own:
            named = "param_names" in optimizer.param_groups[0]  # then every group must have names
            params = list(own.items() if named else own.values())
            optimizer.add_param_group({"params": params, "lr": lr, "weight_decay": 0.0, **options})
        self._in_optimizer = self._was_in_optimizer = True

    def clear_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the quantizer's parameters, and their state, out of the optimizer. To train on, set one up again."""
        if not hasattr(optimizer, "param_groups"):
            raise InputError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim optimizer, such as Adam.")
        own = set(self.parameters())
        for group in [group for group in optimizer.param_groups if own.intersection(group["params"])]:
            kept, self._in_optimizer = [parameter not in own for parameter in group["params"]], False
            for key in {"params", "param_names"} & set(group):
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
            if not any(kept):
                optimizer.param_groups[:] = [other for other in optimizer.param_groups if other is not group]
        for parameter in own:
            optimizer.state.pop(parameter, None)

    def no_optimizer(self) -> None:
        """Say that you see to the quantizer's parameters, as an optimizer made from ``model.parameters()`` does."""
        self._no_optimizer = True

    # The state, and sizes in MB of 2^20 bytes

    def get_quantized_state(self, packed: bool = True, torch_pack: bool = False) -> dict[str, Any]:
        """The quantized model and its buffers, as plain data for ``torch.save``. ``torch_pack`` changes nothing."""
        if odd := [m for m in self.model.modules() if type(m).get_extra_state is not nn.Module.get_extra_state]:
            raise InputError(f"A {type(odd[0]).__name__} has state that is not a tensor. Keep that in a buffer.")
        tensors, entries = self._tensors(), dict[str, Any]()
        for weight in self._weights:
            values, codes = self._quantized(weight)
            item = states.build_entry(codes, values, packed) if codes else _half(values) if self.float16 else values
            entries[weight.name] = item
        return states.build_state(tensors, entries, self.detect_bound)

    def restore_quantized_state(self, state: Mapping[str, Any]) -> None:
        """Replace the model's weights by the state's. It computes with just those until they are trained again."""
        found = states.read_state(state, self._tensors(), self.decode)
        self.unquantize()
        states.copy_into_model(found, self._tensors())
        for weight in self._weights:
            values, name = weight.parameter.detach().clone(), weight.name
            codes = found[name].codes
            if codes and name in self._learned and (resumed := self.resume_learning(values, codes)) is not None:
                self.learned(name).data.copy_(resumed)
            self._store(weight, Quantized(values, codes))
        self.quantize()

    def model_size(self) -> Tensor:
        """An estimate to add to the loss. It has a gradient where the bits are learned."""
        return torch.tensor(self.true_model_size(), device=next(self.model.parameters(), torch.empty(0)).device)

    def true_model_size(self) -> float:
        """Every bit that the state needs: codes, scales, zero points, float parameters and buffers."""
        self._require_in_place(self._weights)
        codes = {name: self._quantized(weight).codes for name, weight in self._by_name.items()}
        return self._size({name: states.needed_bits(found) for name, found in codes.items() if found})

    def packed_model_size(self) -> float:
        """The file that ``torch.save`` writes for the packed state."""
        return len(self._state_file()) / MB

    def compressed_model_size(self, compress_level: int = -1, num_workers: int = 8) -> float:
        """That file after zlib, which takes it in blocks of 1 MB on ``num_workers`` threads."""
        require_counts(num_workers=num_workers)
        if compress_level not in range(-1, 10):
            raise InputError(f"compress_level={compress_level!r} is out of range; pass 0 to 9, or -1 for zlib's own.")
        file = self._state_file()
        blocks = (file[start : start + MB] for start in range(0, len(file), MB))
        with ThreadPoolExecutor(num_workers) as pool:
            return sum(map(len, pool.map(partial(zlib.compress, level=compress_level), blocks))) / MB

    def _state_file(self) -> memoryview:
        torch.save(self.get_quantized_state(), file := io.BytesIO())
        return file.getbuffer()

    def _size(self, bits: Mapping[str, Any]) -> Any:
        """The MB of the whole model, given the bits of its quantized weights."""
        tensors, total = self._tensors(), 0
        bits = {w.name: 8 * _half(w.parameter).nbytes for w in self._weights if not w.quantized} | dict(bits)
        for first, *others in tied_names(tensors):
            total += bits.get(first, 8 * tensors[first].nbytes) * (1 if self.detect_bound else 1 + len(others))
        return total / 8 / MB

    # Attaching, and what the model computes with

    def _tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers that a state holds."""
        self._require_in_place(self._weights)
        own = set(self.parameters())
        places = state_entries(self.model).items()
        return {name: place.tensor for name, place in places if not place.derived and place.tensor not in own}

    def _require_in_place(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            weight.require_in(self.model)

    def _attached(self) -> bool:
        return vars(self.model).get(QUANTIZER) is self

    def _attach(self) -> None:
        # As the model's parameters, ours are moved, zeroed, synchronised and checkpointed with it.
        for name, module, attribute in self._learned_places():
            module.register_parameter(attribute, self._learned[name])
        for module in {self.model, *self._wrapper.weights_under}:
            vars(module)[QUANTIZER] = self
        self._wrapper.start()

    def _learned_places(self) -> Iterator[tuple[str, nn.Module, str]]:
        """For each weight's name, the module and the attribute that hold what is learned for it."""
        for name in self._learned:
            module, attribute = self._by_name[name].places[0]
            yield name, module, f"{attribute}_learned"

    def _stand_ins(self, weights: Sequence[Weight], training: bool) -> dict[Weight, Tensor]:
        self._require_in_place(weights)
        if self._floats is not None and (self._held or not training or not torch.is_grad_enabled()):
            return {}
        if not training:
            return {weight: straight_through(weight.parameter, self._quantized(weight).values) for weight in weights}
        if self._learned and not (self._in_optimizer or self._no_optimizer):
            raise InputError(
                f"This {type(self).__name__} has parameters of its own to train. Call its setup_optimizer(optimizer), "
                "or no_optimizer() if you see to them. To evaluate, call model.eval() first."
            )
        learning = [weight for weight in weights if weight.name in self._learned and weight.parameter.requires_grad]
        if sparse := [weight.name for weight in learning if weight.has("sparse")]:
            raise InputError(f"This method needs dense gradients. Set sparse=False, or pass exclude={sparse}.")
        self.unquantize()
        for weight in weights:  # it is about to change
            self._cache.pop(weight, None)
        return {weight: self.stand_in(weight.parameter, weight.name) for weight in weights if weight.quantized}

    # The cache, so that a weight is quantized again only after it, what is learned for it or a setting has changed

    def _quantized(self, weight: Weight) -> Quantized:
        if self._floats is not None:
            if not torch.equal(weight.parameter, self._cache[weight][1].values.to(weight.parameter)):
                self.unquantize()  # it was written to since quantize
                self.quantize()
            return self._cache[weight][1]
        if self._cache_settings != self._settings():
            self._cache.clear()
        if weight not in self._cache or self._cache[weight][0] != self._fingerprint(weight):
            with torch.inference_mode(False), torch.no_grad():  # so that a later call may take gradients through it
                self._store(weight, self._quantize_anew(weight))
        return self._cache[weight][1]

    def _store(self, weight: Weight, quantized: Quantized) -> None:
        self._cache[weight] = self._fingerprint(weight), quantized
        self._cache_settings = self._settings()  # read last, since quantizing may itself change an attribute

    def _quantize_anew(self, weight: Weight) -> Quantized:
        floats, name = weight.parameter.detach(), weight.name
        if not weight.quantized:
            return Quantized(_half(floats).to(floats, copy=True), None)
        try:
            states.require_storable(codes := self.encode(floats, name), floats)
        except InputError as error:
            raise InputError(f"{name} can't be quantized. {error}") from error
        return Quantized(self.decode(codes).to(floats), codes)

    def _fingerprint(self, weight: Weight) -> list[Any]:
        learned = [self.learned(weight.name)] if weight.name in self._learned else []
        return [fingerprint(tensor) for tensor in (weight.parameter, *learned)]

    def _settings(self) -> str:
        return repr({name: value for name, value in vars(self).items() if name not in _STATUS and _is_plain(value)})


def _is_plain(value: Any) -> bool:
    """Whether it is a number, a string or None, or a container of only those."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Number | str | None)


def _half(tensor: Tensor) -> Tensor:
    """The tensor in float16, unless it is that narrow already or would overflow."""
    half = tensor.detach().half()
    return half if tensor.itemsize > 2 and torch.equal(half.isfinite(), tensor.isfinite()) else tensor.detach()
