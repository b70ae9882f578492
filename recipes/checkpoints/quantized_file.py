"""A dynamically quantized model's file: plain tensors and plain data. docs/checkpoints.md has the format."""

from __future__ import annotations

import itertools
import os
import zipfile
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from recipes import files
from recipes.checkpoints.quantizing import float_copy
from recipes.checkpoints.training_run import FORMAT_KEY, short_name
from recipes.errors import InputError, first_line
from recipes.storage.state_dict import find_mismatches
from recipes.tensor import dynamic
from recipes.tensor.attached_codes import attached_quantizers

FORMAT = 1
_KEYS = {"backend": str, "layers": dict, "tensors": dict, "scales": dict, "zero_points": dict}
Place: TypeAlias = str | os.PathLike[str] | None


def save_quantized_model(
    model: nn.Module,
    logdir: Place = None,
    checkpoint_name: str | None = None,
    out_dir: Place = None,
    out_model: Place = None,
) -> Path:
    """Write to ``out_model``, else out_dir/NAME_quantized.pth, else logdir/quantized/NAME_quantized.pth; return which.

    The file appears whole or not at all. It replaces an earlier one of its kind, and never any other file.
    """
    path = destination(logdir, checkpoint_name, out_dir, out_model)
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass what quantize_model_from_checkpoint returned.")
    with files.staging(path.parent) as staged:
        with (staged / path.name).open("wb") as file:  # given a path, torch would report a full disk as RuntimeError
            torch.save(_unpack(model), file)
        if _peek(staged / path.name) is None:
            raise InputError("The model's state_dict holds objects other than tensors and plain data. Remove them.")
    return path


def load_quantized_model(path: str | os.PathLike[str], into: nn.Module, *, backend: str | None = None) -> Any:
    """A copy of ``into``, a model of the saved one's class, with the file's weights and quantized layers.

    ``into`` is not changed. The engine is ``backend``, else the saved model's if this CPU has it, else the default.
    """
    dynamic.require_engine(backend)
    saved, model = _read(Path(path).expanduser()), float_copy(into, "into")
    for quantizer in attached_quantizers(model):
        quantizer.detach()
    faults = _mismatches(saved, _unpack(model))
    try:
        if faults:
            raise InputError(faults)
        with dynamic.using_engine(backend or (saved["backend"] if saved["backend"] in dynamic.engines() else None)):
            return _restore(model, saved)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Can't load {path} into the {type(model).__name__}: {faults or first_line(error)}. "
            "Pass a float model like the saved one as into=, and a backend that has its dtype."
        ) from error


def destination(logdir: Place, checkpoint_name: str | None, out_dir: Place, out_model: Place) -> Path:
    """Where ``save_quantized_model`` will write, once it is known that it may."""
    name = f"{short_name(str(checkpoint_name or 'model'))}_quantized.pth"
    if out_model is not None:
        path = Path(out_model).expanduser()
    elif out_dir is not None:
        path = Path(out_dir, name).expanduser()
    elif logdir is not None:
        run = Path(logdir).expanduser()
        path = (run.parent if run.is_file() else run) / "quantized" / name
    else:
        raise InputError("There is nowhere to write. Pass one of logdir, out_dir and out_model.")
    files.require_writable(path.parent)
    real = path.resolve()  # so that no spelling of a path, such as new/../best.pth, hides what is there
    if real.is_dir():
        raise InputError(f"{path} is a folder. Pass a file's path as out_model, or the folder as out_dir.")
    if real.exists() and (not real.is_file() or (real.stat().st_size and _peek(real) is None)):
        raise InputError(f"{path} exists and is not a quantized model of ours, so it is kept. Choose another path.")
    return real if ".." in path.parts else path


def _unpack(model: nn.Module) -> dict[str, Any]:
    """What the file holds: the model's numbers, under the names and in the shapes that the float model has."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {path: module for path, module in modules if type(module) in dynamic.QUANTIZED_CLASS.values()}
    prefixes = tuple(f"{path}." if path else "" for path in layers)
    for path, module in model.named_modules():
        if dynamic.is_quantized_module(module) and not f"{path}.".startswith(prefixes):
            raise InputError(f"{path} is a quantized {type(module).__name__}, which is not stored. Leave it in float.")
    recorded = (vars(layer)[dynamic.ENGINE] for layer in layers.values() if dynamic.ENGINE in vars(layer))
    with dynamic.using_engine(backend := next(recorded, dynamic.choose_engine())):
        floats = {name: value for name, value in model.state_dict().items() if not name.startswith(prefixes)}
        unpacked = {  # a shared layer is stored once
            layer: {name: _split(name, tensor) for name, tensor in dynamic.layer_tensors(layer).items()}
            for layer in set(layers.values())
        }
    kinds = {path: type(layer).__name__ for path, layer in layers.items()}
    saved = {FORMAT_KEY: FORMAT, "backend": backend, "layers": kinds}
    tables: dict[str, dict[str, Tensor]] = {"tensors": floats, "scales": {}, "zero_points": {}}
    for prefix, layer in zip(prefixes, layers.values(), strict=True):
        for name, parts in unpacked[layer].items():
            for table, part in zip(tables.values(), parts, strict=False):
                table[prefix + name] = part
    return saved | tables


def _split(name: str, tensor: Tensor) -> tuple[Tensor, ...]:
    """A float tensor alone, or a quantized one as its codes, scales and zero points."""
    if not tensor.is_quantized:
        return (tensor.detach().half() if name.startswith("weight") else tensor.detach(),)
    if tensor.dtype not in (torch.qint8, torch.quint8):
        raise InputError(f"A layer has {tensor.dtype} weights, which are not stored. Quantize it to 8 bits.")
    return dynamic.split_codes(tensor)


def _mismatches(saved: dict[str, Any], own: dict[str, Any]) -> str:
    """In words, where a file doesn't fit a model. qnnpack turns no bias into zeros, so such a bias is dropped."""
    for name in (f"{layer}.bias".lstrip(".") for layer in saved["layers"]):
        for one, other in itertools.permutations([saved["tensors"], own["tensors"]]):
            if name in one and name not in other and not one[name].any():
                del one[name]
    only_own = (f"{path} is quantized only in the model" for path in own["layers"] if path not in saved["layers"])
    return find_mismatches(saved["tensors"], own["tensors"]) or next(only_own, "")


def _restore(model: nn.Module, saved: dict[str, Any]) -> nn.Module:
    """Give a model a file's tensors, whose names and shapes are checked already. It is changed; use the result."""
    layers = {}
    for path, kind in saved["layers"].items():
        like, prefix = model.get_submodule(path), f"{path}." if path else ""
        if not any(type(like) in pair and pair[1].__name__ == kind for pair in dynamic.QUANTIZED_CLASS.items()):
            raise InputError(f"{path or 'the root'} is a {kind} in the file, a {type(like).__name__} in the model")
        names = [name for name in saved["tensors"] if name.startswith(prefix)]
        layers[path] = dynamic.build_layer(like, {name.removeprefix(prefix): _take(saved, name) for name in names})
    whole = model.state_dict()  # packed layers can't load a partial one
    whole.update(saved["tensors"])
    model.load_state_dict(whole)
    return dynamic.replace_layers(model, layers)


def _take(saved: dict[str, Any], name: str) -> Tensor:
    """Remove one of a quantized layer's tensors from ``saved``, and undo ``_split``."""
    codes = saved["tensors"].pop(name)
    if codes.is_floating_point():
        return codes.float()
    scale, zero_point = saved["scales"][name], saved["zero_points"][name]
    if scale.shape != zero_point.shape or scale.shape not in ((), codes.shape[:1]):
        raise InputError(f"{name} has {len(codes)} rows, {scale.numel()} scales and {zero_point.numel()} zero points")
    return dynamic.join_codes(codes, scale, zero_point)


def _peek(path: Path) -> dict[str, Any] | None:
    """The contents, if the file is of our kind."""
    try:
        with path.open("rb") as file:  # given a path, torch would choose a reader by its suffix
            found = torch.load(file, "cpu", weights_only=True) if zipfile.is_zipfile(path) else None
    except Exception:  # a damaged pickle can raise anything
        return None
    return found if isinstance(found, dict) and FORMAT_KEY in found else None


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass the path that save_quantized_model returned.")
    if (found := _peek(path)) is None:
        raise InputError(
            f"{path} is damaged, or save_quantized_model didn't write it. "
            "For a training checkpoint, use quantize_model_from_checkpoint."
        )
    if not isinstance(number := found[FORMAT_KEY], int) or number != FORMAT:
        raise InputError(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade compression-recipes.")
    with zipfile.ZipFile(path) as archive:  # torch writes checksums, and doesn't check them
        intact = archive.testzip() is None
    if not intact or not all(isinstance(found.get(key), kind) for key, kind in _KEYS.items()):
        raise InputError(f"{path} is damaged. Copy it again, or quantize the checkpoint again.")
    return found
