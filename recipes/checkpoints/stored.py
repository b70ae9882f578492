"""A dynamically quantized model's file: plain tensors and plain data. docs/checkpoints.md has the format."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from recipes import files
from recipes.checkpoints.finding import short_name
from recipes.checkpoints.fitting import float_copy, misfits
from recipes.checkpoints.reading import FORMAT_KEY
from recipes.errors import InputError, first_line
from recipes.tensor.attached_codes import attached
from recipes.tensor.dynamic_state import PlainState, check_settings, engines, plain_state, restore_state

FORMAT = 1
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
            torch.save({FORMAT_KEY: FORMAT, **vars(plain_state(model))}, file)
        if _peek(staged / path.name) is None:
            raise InputError("The model's state_dict holds objects other than tensors and plain data. Remove them.")
    return path


def load_quantized_model(path: str | os.PathLike[str], into: nn.Module, *, backend: str | None = None) -> Any:
    """A copy of ``into``, a model of the saved one's class, with the file's weights and quantized layers.

    ``into`` is not changed. The engine is ``backend``, else the saved model's if this CPU has it, else the default.
    """
    check_settings(None, "qint8", backend)
    state, model = _read(Path(path).expanduser()), float_copy(into, "into")
    for quantizer in attached(model):
        quantizer.detach()
    own = plain_state(model)
    for name in (f"{layer}.bias".lstrip(".") for layer in state.layers):  # qnnpack turns no bias into one of zeros
        for one, other in ((state, own), (own, state)):
            if name in one.tensors and name not in other.tensors and not one.tensors[name].any():
                del one.tensors[name]
    faults = misfits(state.tensors, own.tensors)
    faults = faults or "".join([f"{n} is quantized only in the model" for n in own.layers if n not in state.layers][:1])
    try:
        if faults:
            raise InputError(faults)
        return restore_state(model, state, backend or (state.backend if state.backend in engines() else None))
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


def _peek(path: Path) -> Mapping[str, Any] | None:
    """The contents, if the file is of our kind."""
    try:
        with path.open("rb") as file:  # given a path, torch would choose a reader by its suffix
            found = torch.load(file, "cpu", weights_only=True) if zipfile.is_zipfile(path) else None
    except Exception:  # a damaged pickle can raise anything
        return None
    return found if isinstance(found, dict) and FORMAT_KEY in found else None


def _read(path: Path) -> PlainState:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass the path that save_quantized_model returned.")
    if (found := _peek(path)) is None:
        raise InputError(
            f"{path} is damaged, or save_quantized_model didn't write it. "
            "For a training checkpoint, use quantize_model_from_checkpoint."
        )
    if not isinstance(number := found[FORMAT_KEY], int) or number != FORMAT:
        raise InputError(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade compression-recipes.")
    parts: Any = {field.name: found.get(field.name) for field in fields(PlainState)}
    with zipfile.ZipFile(path) as archive:  # torch writes checksums, and doesn't check them
        intact = archive.testzip() is None
    if not intact or not all(isinstance(part, str if name == "backend" else dict) for name, part in parts.items()):
        raise InputError(f"{path} is damaged. Copy it again, or quantize the checkpoint again.")
    return PlainState(**parts)
