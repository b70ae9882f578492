"""Swap a model's layers for PyTorch's dynamically quantized ones, and turn those into plain tensors and back.

With ``dynamic``, this is all that touches ``torch.ao``.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.ao.nn.quantized import dynamic
from torch.nn.utils.parametrize import type_before_parametrizations

from recipes.errors import InputError, first_line, unknown
from recipes.tensor.dynamic import _no_deprecation_warnings, choose_engine, engines

_PRODUCTS = {getattr(nn, n): getattr(dynamic, n) for n in ("Linear", "LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell")}
_TABLES = {nn.Embedding: quantized.Embedding, nn.EmbeddingBag: quantized.EmbeddingBag}
_SWAPS: dict[type, Any] = _PRODUCTS | _TABLES
_ENGINE = "_recipes_engine"  # on a layer: the engine that its weights are packed for


@dataclass(frozen=True)
class PlainState:
    """A quantized model's numbers, under the names and in the shapes that the float model has."""

    backend: str
    layers: dict[str, str]  # the path of each quantized layer, and its kind, such as "LSTM"
    tensors: dict[str, Tensor]  # those layers' weights are int8, uint8 or float16
    scales: dict[str, Tensor]  # for each integer weight: one, or one a row
    zero_points: dict[str, Tensor]


def check_settings(spec: Any, dtype: Any, backend: str | None) -> None:
    if backend is not None and backend not in engines():
        raise unknown("backend", backend, engines())
    if _name(dtype) not in ("qint8", "float16"):
        raise unknown("dtype", _name(dtype), ("qint8", "float16"))
    collection = isinstance(spec, set | frozenset | list | tuple | Mapping)
    if spec is not None and not (collection and all(isinstance(key, str | type) for key in spec)):
        raise InputError(f"qconfig_spec={spec!r} is no set or dict of classes and names. Pass one like {{nn.Linear}}.")


def quantize_layers(model: nn.Module, spec: Any, dtype: Any, backend: str | None) -> nn.Module:
    """Do what ``quantize_dynamic(inplace=True)`` does, and use the result: the root itself may have been swapped."""
    half, paths = _name(dtype) == "float16", dict(model.named_modules(remove_duplicate=False))
    if absent := [key for key in spec or () if isinstance(key, str) and key not in paths]:
        raise unknown("layer in qconfig_spec", absent[0], [path for path in paths if path and path.count(".") < 2])
    default = quantization.float16_dynamic_qconfig if half else quantization.default_dynamic_qconfig
    configs = spec if isinstance(spec, Mapping) else dict.fromkeys(_PRODUCTS if spec is None else spec, default)
    if not all(config is None or hasattr(config, "weight") for config in configs.values()):
        raise InputError("The values of a qconfig_spec dict must be QConfigs or None. Pass a set to use dtype=.")
    made: dict[nn.Module, nn.Module] = {}
    with _packing_for(backend):
        quantization.propagate_qconfig_(model, dict(configs))
        for path, layer in model.named_modules():
            if (kind := type_before_parametrizations(layer)) in _SWAPS and layer.qconfig is not None:
                if kind in _TABLES and not half and not isinstance(spec, Mapping):  # PyTorch's default would raise
                    layer.qconfig = quantization.float_qparams_weight_only_qconfig  # type: ignore[assignment]
                made[layer] = _from_float(path, layer)
        for layer in paths.values():
            vars(layer).pop("qconfig", None)
        if not made:
            found = sorted({type(layer).__name__ for layer in paths.values() if type(layer) in _SWAPS})
            raise InputError(
                f"qconfig_spec selects no layer of this {type(model).__name__} that can be quantized. "
                + (f"Choose from: {', '.join(found)}." if found else "It needs float Linear or recurrent layers.")
            )
        return _swap(model, {path: made[layer] for path, layer in paths.items() if layer in made})


def plain_state(model: nn.Module) -> PlainState:
    """Unpack a model. Tensors that were never packed are the model's own, not copies."""
    layers = {path: m for path, m in model.named_modules(remove_duplicate=False) if type(m) in _SWAPS.values()}
    inside = tuple(f"{path}." if path else "" for path in layers)
    for path, module in model.named_modules():
        packed = type(module).__module__.startswith("torch.ao.") and "quantized" in type(module).__module__
        if packed and not f"{path}.".startswith(inside):
            raise InputError(f"{path} is a quantized {type(module).__name__}, which is not stored. Leave it in float.")
    backend = next((vars(layer)[_ENGINE] for layer in layers.values() if _ENGINE in vars(layer)), choose_engine())
    state = PlainState(backend, {path: type(layer).__name__ for path, layer in layers.items()}, {}, {}, {})
    with _packing_for(backend):
        state.tensors.update({name: value for name, value in model.state_dict().items() if not name.startswith(inside)})
        unpacked = {layer: _unpack(layer) for layer in dict.fromkeys(layers.values())}  # a shared layer is stored once
    for prefix, layer in zip(inside, layers.values(), strict=True):
        for name, parts in unpacked[layer].items():
            for table, part in zip((state.tensors, state.scales, state.zero_points), parts, strict=False):
                table[prefix + name] = part
    return state


def restore_state(model: nn.Module, state: PlainState, backend: str | None) -> nn.Module:
    """Give a model this state, whose names and shapes must be its own. It is changed; use the result, as above."""
    made, floats = {}, dict(state.tensors)
    with _packing_for(backend):
        for path, kind in state.layers.items():
            like, prefix = model.get_submodule(path), f"{path}." if path else ""
            new = _SWAPS.get(type(like), type(like))
            if new not in _SWAPS.values() or new.__name__ != kind:
                raise InputError(f"{path or 'the root'} is a {kind} in the file, a {type(like).__name__} in the model")
            names = [name for name in state.tensors if name.startswith(prefix)]
            made[path] = _pack(new, like, {name.removeprefix(prefix): _tensor(state, name) for name in names})
            for name in names:
                del floats[name]
        whole = model.state_dict()  # packed layers can't load a partial one
        whole.update(floats)
        model.load_state_dict(whole)
        return _swap(model, made)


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
        return _SWAPS[kind].from_float(layer)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Can't quantize {path or 'the model'} ({kind.__name__}) for {torch.backends.quantized.engine}: "
            f"{first_line(error)}. Leave it out of qconfig_spec, or choose another dtype or backend."
        ) from error


def _swap(model: nn.Module, made: Mapping[str, nn.Module]) -> nn.Module:
    for new, old in {new: model.get_submodule(path) for path, new in made.items()}.items():
        vars(new).update({name: hooks for name, hooks in vars(old).items() if name.startswith("_forward_")})
        vars(new)[_ENGINE] = torch.backends.quantized.engine
        if isinstance(new, dynamic.LSTM | dynamic.GRU):
            vars(new)["flatten_parameters"] = _nothing
        if type(new) in _TABLES.values() and _contiguous not in new._forward_pre_hooks.values():
            new.register_forward_pre_hook(_contiguous)
    if "" in made:
        return made[""].eval()
    for path, new in made.items():
        model.set_submodule(path, new)
    for module in model.modules():  # the fused paths of these two read .weight, which is now a method
        if not set(made.values()).isdisjoint(module.modules()):
            if isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
            elif isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
    return model.eval()


def _nothing() -> None:
    """Many a forward calls ``flatten_parameters``, which only cuDNN needs and the quantized layers lack."""


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The embedding kernels refuse a sliced or expanded tensor of indices, which the float layers take."""
    return tuple(value.contiguous() if torch.is_tensor(value) else value for value in inputs)


def _unpack(layer: Any) -> dict[str, tuple[Tensor, ...]]:
    """Each of a layer's tensors alone, or as its codes, scales and zero points."""
    if type(layer) is dynamic.Linear:
        found = {"weight": layer.weight(), "bias": layer.bias()}
    elif type(layer) in _TABLES.values():
        found = {"weight": layer.weight()}
    else:
        found = layer.get_weight() | layer.get_bias()
    return {name: _parts(name, tensor) for name, tensor in found.items() if tensor is not None}


def _parts(name: str, tensor: Tensor) -> tuple[Tensor, ...]:
    if not tensor.is_quantized:
        return (tensor.detach().half() if name.startswith("weight") else tensor.detach(),)
    if _name(tensor.dtype) not in ("qint8", "quint8"):
        raise InputError(f"A layer has {tensor.dtype} weights, which are not stored. Quantize it to 8 bits.")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero_point = torch.tensor(tensor.q_scale(), dtype=torch.float64), torch.tensor(tensor.q_zero_point())
        return tensor.int_repr(), scale, zero_point
    return tensor.int_repr(), tensor.q_per_channel_scales().clone(), tensor.q_per_channel_zero_points().clone()


def _tensor(state: PlainState, name: str) -> Tensor:
    codes = state.tensors[name]
    if codes.is_floating_point():
        return codes.float()
    scale, zero_point = state.scales[name], state.zero_points[name]
    if scale.shape != zero_point.shape or scale.shape not in ((), codes.shape[:1]):
        raise InputError(f"{name} has {len(codes)} rows, {scale.numel()} scales and {zero_point.numel()} zero points")
    if scale.ndim:
        return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, 0)
    return torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero_point))


def _pack(kind: Any, like: Any, tensors: dict[str, Tensor]) -> nn.Module:
    def settings(*names: str) -> dict[str, Any]:
        return {name: getattr(like, name) for name in names if hasattr(like, name)}

    if kind in _TABLES.values():
        return kind(*tensors["weight"].shape, _weight=tensors["weight"], **settings("mode", "include_last_offset"))
    dtype = torch.qint8 if any(tensor.is_quantized for tensor in tensors.values()) else torch.float16
    if kind is dynamic.Linear:
        layer = kind(1, 1, dtype=dtype)  # at its real size it would first pack a matrix of zeros
        layer.out_features, layer.in_features = tensors["weight"].shape
        layer.set_weight_bias(tensors["weight"], tensors.get("bias"))
        return layer
    shape = settings("num_layers", "batch_first", "dropout", "bidirectional", "nonlinearity")
    layer = kind(like.input_size, like.hidden_size, dtype=dtype, **shape)
    layer.set_weight_bias(tensors if "num_layers" in shape else {"weight": tensors, "bias": tensors})
    return layer


@contextmanager
def _packing_for(backend: str | None) -> Iterator[None]:
    """Select an engine for this block only. A layer keeps the one that it was packed for."""
    before = choose_engine()
    torch.backends.quantized.engine = backend or before
    try:
        with _no_deprecation_warnings():
            yield
    finally:
        torch.backends.quantized.engine = before


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
