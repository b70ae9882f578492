"""PyTorch's dynamic int8 layers. They are deprecated, so this is the only module that touches them."""

from __future__ import annotations

import copy
import platform
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.ao.nn.quantized import dynamic

from recipes.errors import InputError, first_line
from recipes.tensor.attached_codes import CODES, as_evaluated, recall
from recipes.tensor.quantized import QuantizedTensor


def engines() -> list[str]:
    """The quantized engines that this build of PyTorch can run on this CPU."""
    unusable = ("none",) if platform.machine().lower() in ("x86_64", "amd64") else ("none", "x86", "fbgemm")
    return sorted(set(torch.backends.quantized.supported_engines).difference(unusable))


def choose_engine() -> str:
    """Select a quantized engine that this CPU can run, unless one is selected already. The setting is process-wide."""
    usable = [engine for engine in ("x86", "fbgemm", "qnnpack", "onednn") if engine in engines()]
    if not usable:
        raise InputError("This build of PyTorch has no int8 engine for this CPU. Use recipes.export_onnx instead.")
    if torch.backends.quantized.engine not in usable:
        torch.backends.quantized.engine = usable[0]
    return str(torch.backends.quantized.engine)


def int8_linear(weight: QuantizedTensor, bias: torch.Tensor | None) -> nn.Module:
    """A linear layer that holds these int8 codes (one scale, or one a row) and rounds its input on each call."""
    choose_engine()
    outputs, inputs = weight.codes.shape
    with _no_deprecation_warnings():
        if len(weight.scale) == 1:
            packed = torch._make_per_tensor_quantized_tensor(weight.codes, float(weight.scale), int(weight.zero_point))
        else:
            scale, zero_point = weight.scale.double(), weight.zero_point.long()
            packed = torch._make_per_channel_quantized_tensor(weight.codes, scale, zero_point, 0)
        layer = dynamic.Linear(1, 1)  # at its real size it would first pack a matrix of zeros, which takes as long
        layer.in_features, layer.out_features = inputs, outputs
        layer.set_weight_bias(packed, None if bias is None else bias.detach().clone())
    return layer.eval()


def quantized_weights(model: nn.Module) -> dict[str, QuantizedTensor]:
    """The integers that a model computes with, or that its float weights were loaded from, by parameter name."""
    with _no_deprecation_warnings():
        weights = {f"{name}.weight".removeprefix("."): layer.weight() for name, layer in _dynamic_layers(model)}
        found = {name: _record(weight) for name, weight in weights.items() if weight.is_quantized}
    with as_evaluated(model):
        for name, _ in model.named_parameters():
            path, _, attribute = name.rpartition(".")
            if codes := recall(model.get_submodule(path), attribute):
                found[name] = codes
    return found


def int8_state(model: nn.Module, only: Collection[str] | None = None) -> dict[str, QuantizedTensor | torch.Tensor]:
    """The weights and biases of the int8 layers, under each name that they would have in a float model."""
    state: dict[str, QuantizedTensor | torch.Tensor] = {}
    unpacked: dict[nn.Module, Any] = {}
    with _no_deprecation_warnings():
        for path, layer in model.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            if isinstance(layer, dynamic.Linear) and (only is None or f"{prefix}weight" in only):
                if layer not in unpacked:
                    weight, bias = layer._weight_bias()
                    unpacked[layer] = {"weight": _record(weight)} | ({} if bias is None else {"bias": bias})
                state |= {prefix + name: value for name, value in unpacked[layer].items()}
    return state


def require_plain_int8(model: nn.Module) -> None:
    """Refuse all of PyTorch's quantized layers but the one that ``int8_linear`` makes."""
    for name, module in model.named_modules():
        kind = type(module)
        if kind is dynamic.Linear:
            if module._packed_params.dtype != torch.qint8:  # type: ignore[union-attr]
                raise InputError(f"{name} is a dynamic float16 layer. Use the float model, or model.half().")
            if module.version != 4:
                raise InputError(
                    f"{name} rounds its input as torch 1.5 did, which can overflow. Set its .version to 4."
                )
        elif re.match(r"torch\.ao\..*quantized", kind.__module__) and kind.__name__ != "LinearPackedParams":
            raise InputError(
                f"{name} is a quantized {kind.__name__}, and only dynamic int8 Linear layers are stored. "
                "Leave it in float; recipes.save rounds embeddings itself with embeddings='int8'."
            )


def empty_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device, with float layers for the dynamic ones. Buffers are kept."""
    replacements: dict[int, Any] = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()
    }
    for module in model.modules():
        # Hooks such as torch.nn.utils.prune's leave a computed weight here, which deepcopy refuses.
        computed = [value for value in vars(module).values() if torch.is_tensor(value) and not value.is_leaf]
        replacements |= {id(value): value.detach() for value in computed}
        if CODES in vars(module):
            replacements[id(vars(module)[CODES])] = {}
    with _no_deprecation_warnings():
        for _, layer in _dynamic_layers(model):
            replacements[id(layer)] = nn.Linear(
                layer.in_features, layer.out_features, layer.bias() is not None, device="meta"
            )
    try:
        return copy.deepcopy(model, replacements)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the model can't be copied ({first_line(error)}). Remove that attribute.") from error


def computes_in_int8(model: nn.Module) -> bool:
    return any(_dynamic_layers(model))


def with_float_layers(model: nn.Module) -> nn.Module:
    """The model itself if it has no dynamic layers; otherwise a copy with float layers of the same values."""
    replacements: dict[int, Any] = {}
    with _no_deprecation_warnings():
        for _, layer in _dynamic_layers(model):
            linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            linear.weight = nn.Parameter(layer.weight().dequantize())
            if layer.bias() is not None:
                linear.bias = nn.Parameter(layer.bias().detach().clone())
            replacements[id(layer)] = linear.eval()
    return copy.deepcopy(model, replacements) if replacements else model


def saved_size(model: nn.Module) -> int:
    """The bytes that ``torch.save`` writes for the model's state."""

    class Counter:
        size = 0

        def write(self, chunk: memoryview) -> None:
            self.size += len(chunk)

        def flush(self) -> None:
            pass

    counter: Any = Counter()
    with _no_deprecation_warnings():
        torch.save(model.state_dict(), counter)
    return int(counter.size)


def _dynamic_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, dynamic.Linear))


def _record(weight: torch.Tensor) -> QuantizedTensor:
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scale, zero_point = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
    else:
        scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    return QuantizedTensor(weight.int_repr(), scale.float(), zero_point.int(), weight.numel() // len(scale), 8)


@contextmanager
def _no_deprecation_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*deprecated")
        yield
