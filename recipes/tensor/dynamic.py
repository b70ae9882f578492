"""Dynamic quantization in PyTorch: weights are rounded once, and each layer rounds its input as it arrives.

A dynamic layer keeps its weights packed in the layout of one engine (a kernel library, such as fbgemm or qnnpack).
This module builds such layers, reads their weights back, and puts them into models. PyTorch has deprecated them, so
no other module touches them.
"""

from __future__ import annotations

import copy
import platform
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.ao.nn.quantized import dynamic
from torch.nn.utils.parametrize import type_before_parametrizations

from recipes.errors import InputError, first_line, unknown
from recipes.tensor.attached_codes import as_evaluated, get_codes
from recipes.tensor.quantized import QuantizedTensor

# From each float class to its quantized class. As in PyTorch, embeddings are quantized only on request.
_DEFAULT = {getattr(nn, n): getattr(dynamic, n) for n in ("Linear", "LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell")}
_EMBEDDINGS = {nn.Embedding: quantized.Embedding, nn.EmbeddingBag: quantized.EmbeddingBag}
QUANTIZED_CLASS: dict[type, Any] = _DEFAULT | _EMBEDDINGS
ENGINE = "_recipes_engine"  # an attribute of a layer: the engine that its weights are packed for


@contextmanager
def _no_deprecation_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*deprecated")
        yield


# Engines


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


def require_engine(backend: str | None) -> None:
    if backend is not None and backend not in engines():
        raise unknown("backend", backend, engines())


@contextmanager
def using_engine(backend: str | None) -> Iterator[None]:
    """Select an engine for this block only. A layer keeps the one that it was packed for."""
    before = choose_engine()
    torch.backends.quantized.engine = backend or before
    try:
        with _no_deprecation_warnings():
            yield
    finally:
        torch.backends.quantized.engine = before


# From codes to a layer


def join_codes(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """PyTorch's quantized tensor: per-tensor if the scale and zero point are scalars, and otherwise per-channel."""
    if scale.ndim:
        return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, 0)
    return torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero_point))


def build_layer(like: Any, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A quantized layer with the settings and hooks of ``like``, and the tensors that ``layer_tensors`` gives."""

    def settings(*names: str) -> dict[str, Any]:
        return {name: getattr(like, name) for name in names if hasattr(like, name)}

    kind: Any = QUANTIZED_CLASS.get(type(like), type(like))
    if kind is dynamic.Linear:
        layer = _linear(tensors["weight"], tensors.get("bias"))
    elif kind in _EMBEDDINGS.values():
        layer = kind(*tensors["weight"].shape, _weight=tensors["weight"], **settings("mode", "include_last_offset"))
    else:
        dtype = torch.qint8 if any(tensor.is_quantized for tensor in tensors.values()) else torch.float16
        options = settings("num_layers", "batch_first", "dropout", "bidirectional", "nonlinearity")
        layer = kind(like.input_size, like.hidden_size, dtype=dtype, **options)
        layer.set_weight_bias(tensors if "num_layers" in options else {"weight": tensors, "bias": tensors})
    return _callable_like(layer, like)


def int8_linear(weight: QuantizedTensor, bias: Tensor | None) -> nn.Module:
    """A dynamic linear layer that holds these int8 codes, which are per-tensor or per-channel."""
    with using_engine(None):
        codes = join_codes(weight.codes, weight.scale.double().squeeze(), weight.zero_point.long().squeeze())
        return _linear(codes, None if bias is None else bias.detach().clone()).eval()


def _linear(weight: Tensor, bias: Tensor | None) -> Any:
    # At its real size, the constructor would first pack a matrix of zeros, which takes as long as packing the weight.
    layer = dynamic.Linear(1, 1, dtype=torch.qint8 if weight.is_quantized else torch.float16)
    layer.out_features, layer.in_features = weight.shape
    layer.set_weight_bias(weight, bias)
    return layer


def _callable_like(layer: nn.Module, old: nn.Module) -> nn.Module:
    """Give a new layer the forward hooks of the one that it replaces, and let it take the calls that that one took."""
    vars(layer).update({name: hooks for name, hooks in vars(old).items() if name.startswith("_forward_")})
    vars(layer)[ENGINE] = torch.backends.quantized.engine
    if isinstance(layer, dynamic.LSTM | dynamic.GRU):
        vars(layer)["flatten_parameters"] = _nothing
    if type(layer) in _EMBEDDINGS.values() and _contiguous not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_contiguous)
    return layer


def _nothing() -> None:
    """Many a forward calls ``flatten_parameters``, which only cuDNN needs and the quantized layers lack."""


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The embedding kernels refuse a sliced or expanded tensor of indices, which the float layers take."""
    return tuple(value.contiguous() if torch.is_tensor(value) else value for value in inputs)


# From a layer to its codes


@_no_deprecation_warnings()
def layer_tensors(layer: Any) -> dict[str, Tensor]:
    """A quantized layer's weights and biases, unpacked, under the names that they have in the float layer."""
    if isinstance(layer, dynamic.Linear):
        found = dict(zip(("weight", "bias"), layer._weight_bias(), strict=True))
    elif type(layer) in _EMBEDDINGS.values():
        found = {"weight": layer.weight()}
    else:
        found = layer.get_weight() | layer.get_bias()
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def split_codes(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scale and zero point of PyTorch's quantized tensor. It is the inverse of ``join_codes``."""
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scale, zero_point = torch.tensor(weight.q_scale(), dtype=torch.float64), torch.tensor(weight.q_zero_point())
        return weight.int_repr(), scale, zero_point
    return weight.int_repr(), weight.q_per_channel_scales().clone(), weight.q_per_channel_zero_points().clone()


def as_quantized_tensor(weight: Tensor) -> QuantizedTensor:
    codes, scale, zero_point = split_codes(weight)
    return QuantizedTensor(codes, scale.float().view(-1), zero_point.int().view(-1), codes.numel() // scale.numel(), 8)


def quantized_weights(model: nn.Module) -> dict[str, QuantizedTensor]:
    """The integers that a model computes with, or that its float weights were loaded from, by parameter name."""
    weights = {f"{path}.weight".lstrip("."): layer_tensors(x)["weight"] for path, x in dynamic_linears(model).items()}
    found = {name: as_quantized_tensor(weight) for name, weight in weights.items() if weight.is_quantized}
    with as_evaluated(model):
        for name, _ in model.named_parameters():
            path, _, attribute = name.rpartition(".")
            if codes := get_codes(model.get_submodule(path), attribute):
                found[name] = codes
    return found


# Whole models


def quantize_layers(model: nn.Module, spec: Any, float16: bool, backend: str | None) -> nn.Module:
    """Do what ``quantize_dynamic(model, spec, inplace=True)`` does, with PyTorch's own rounding. Use the result."""
    layers = dict(model.named_modules(remove_duplicate=False))
    if absent := [key for key in spec or () if isinstance(key, str) and key not in layers]:
        raise unknown("layer in qconfig_spec", absent[0], [path for path in layers if path and path.count(".") < 2])
    default = quantization.float16_dynamic_qconfig if float16 else quantization.default_dynamic_qconfig
    configs = spec if isinstance(spec, Mapping) else dict.fromkeys(_DEFAULT if spec is None else spec, default)
    if not all(config is None or hasattr(config, "weight") for config in configs.values()):
        raise InputError("The values of a qconfig_spec dict must be QConfigs or None. Pass a set to use dtype=.")
    converted: dict[nn.Module, nn.Module] = {}
    with using_engine(backend):
        quantization.propagate_qconfig_(model, dict(configs))
        for path, layer in model.named_modules():
            if (kind := type_before_parametrizations(layer)) in QUANTIZED_CLASS and layer.qconfig is not None:
                if kind in _EMBEDDINGS and not float16 and not isinstance(spec, Mapping):  # the default would raise
                    layer.qconfig = quantization.float_qparams_weight_only_qconfig  # type: ignore[assignment]
                converted[layer] = _from_float(path, layer)
    for layer in layers.values():
        vars(layer).pop("qconfig", None)
    if not converted:
        found = sorted({type(layer).__name__ for layer in layers.values() if type(layer) in QUANTIZED_CLASS})
        raise InputError(
            f"qconfig_spec selects no layer of this {type(model).__name__} that can be quantized. "
            + (f"Choose from: {', '.join(found)}." if found else "It needs float Linear or recurrent layers.")
        )
    return replace_layers(model, {path: converted[layer] for path, layer in layers.items() if layer in converted})


def _from_float(path: str, layer: Any) -> nn.Module:
    """PyTorch's conversion, after refusing the layers that it would silently turn into something else."""
    kind, weights = type_before_parametrizations(layer), dict(layer.named_parameters())
    obstacles = {
        "it has a projection": getattr(layer, "proj_size", 0),
        "it has max_norm": getattr(layer, "max_norm", None),
        "only mode='sum' has a kernel": kind is nn.EmbeddingBag and layer.mode != "sum",
        "its weight is computed, as by pruning or weight_norm": any(
            name.endswith(("_orig", "_g")) or "." in name for name in weights
        ),
        "its weights are not all finite": not all(weight.isfinite().all() for weight in weights.values()),
    }
    try:
        if reason := next((reason for reason, found in obstacles.items() if found), None):
            raise ValueError(reason)
        return _callable_like(QUANTIZED_CLASS[kind].from_float(layer), layer)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Can't quantize {path or 'the model'} ({kind.__name__}) for {torch.backends.quantized.engine}: "
            f"{first_line(error)}. Leave it out of qconfig_spec, or choose another dtype or backend."
        ) from error


def replace_layers(model: nn.Module, layers: Mapping[str, nn.Module]) -> nn.Module:
    """Put quantized layers at these paths, in place, and set eval mode. Use the result, since "" is the root."""
    if "" in layers:
        return layers[""].eval()
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    new = set(layers.values())
    for module in model.modules():  # the fused paths of these two read .weight, which is now a method
        if isinstance(module, nn.TransformerEncoderLayer) and not new.isdisjoint(module.modules()):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and not new.isdisjoint(module.modules()):
            module.use_nested_tensor = False
    return model.eval()


def copy_model(model: nn.Module, replacements: Mapping[int, Any], what: str = "The model") -> nn.Module:
    """A deep copy. A layer or tensor whose ``id`` is in ``replacements`` is not copied, but replaced."""
    # Hooks such as torch.nn.utils.prune's leave a computed weight on their layer, which deepcopy refuses.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = {id(value): value.detach() for value in attributes if torch.is_tensor(value) and not value.is_leaf}
    try:
        return copy.deepcopy(model, computed | dict(replacements))
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{what} can't be copied ({first_line(error)}). Remove that attribute, or pass a newly built model."
        ) from error


def with_float_layers(model: nn.Module) -> nn.Module:
    """The model itself if it has no dynamic linear layers; otherwise a copy with float layers of the same values."""
    replacements = {}
    for layer in dynamic_linears(model).values():
        linear = replacements[id(layer)] = nn.Linear(layer.in_features, layer.out_features, False, "meta").eval()
        for name, tensor in layer_tensors(layer).items():
            setattr(linear, name, nn.Parameter(tensor.detach().dequantize().clone()))
    return copy_model(model, replacements) if replacements else model


def dynamic_linears(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if isinstance(module, dynamic.Linear)}


def computes_in_int8(model: nn.Module) -> bool:
    return bool(dynamic_linears(model))


def is_quantized_module(module: nn.Module) -> bool:
    """Whether it is any of PyTorch's quantized modules, static or dynamic."""
    return bool(re.match(r"torch\.ao\..*quantized", type(module).__module__))


def require_only_int8_linears(model: nn.Module) -> None:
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
        elif is_quantized_module(module) and kind.__name__ != "LinearPackedParams":
            raise InputError(
                f"{name} is a quantized {kind.__name__}, and only dynamic int8 Linear layers are stored. "
                "Leave it in float; recipes.save rounds embeddings itself with embeddings='int8'."
            )


@_no_deprecation_warnings()
def saved_size(model: nn.Module) -> int:
    """The bytes that ``torch.save`` writes for the model's state dict. They are counted, and not kept."""
    sizes: list[int] = []
    file: Any = SimpleNamespace(write=lambda chunk: sizes.append(len(chunk)), flush=lambda: None)
    torch.save(model.state_dict(), file)
    return sum(sizes)
