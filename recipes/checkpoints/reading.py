"""Read the files of a training run. Nothing in them is run unless the caller trusts it."""

from __future__ import annotations

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from recipes.errors import InputError, first_line

FORMAT_KEY = "recipes_quantized_format"
_WEIGHT_KEYS = ("model_state_dict", "state_dict", "model", "model_state", "module", "net")


class _Skipped:
    """Takes the place of an object that we don't need, so that its own class is never called."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


# What training loops leave beside the weights, in metrics and settings, and ``weights_only=True`` would refuse.
_SKIPPED_CLASSES: list[Any] = [
    (lambda *_: {}, "collections.defaultdict"),
    *((_Skipped, f"builtins.{name}") for name in ("dict", "float", "int", "list")),  # a defaultdict's factory
    *((_Skipped, f"numpy.{core}.multiarray.{f}") for core in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *((_Skipped, f"pathlib{part}.{system}Path") for part in ("", "._local") for system in ("Posix", "Windows")),
    *((_Skipped, name) for name in ("numpy.dtype", "numpy.ndarray", "argparse.Namespace")),
]


def read_file(path: Path, trust_code: bool = False) -> Any:
    """What ``torch.save`` or safetensors wrote, on the CPU. Tensors may be mapped from the file: copy what you keep."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"):  # of old storage classes and pickle protocols
            if trust_code:
                return torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path))
            with torch.serialization.safe_globals(_SKIPPED_CLASSES):
                return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and not trust_code:
            named = re.search(r"GLOBAL (\S+)", str(error))
            what = f"a pickled object ({named[1]})" if named else "more than tensors and plain data, or is damaged"
            raise InputError(
                f"{path} holds {what}, and opening it could run code. "
                "If you trust whoever made it, pass trust_code=True (--trust-code)."
            ) from error
        fix = "Install the module that it needs" if isinstance(error, ImportError) else "Check that it is whole"
        cause = f"{type(error).__name__}: {first_line(error)}" if str(error) else "it ends early"
        raise InputError(f"Can't read {path} as a checkpoint ({cause}). {fix}.") from error


def read_weights(path: Path, trust_code: bool) -> dict[str, Any]:
    """The model's state dict, out of whatever the training loop wrapped it in."""
    found = read_file(path, trust_code)
    if isinstance(found, Mapping):
        if FORMAT_KEY in found:
            raise InputError(f"{path} is quantized already. Open it with recipes.load_quantized_model.")
        found = next((found[k] for k in _WEIGHT_KEYS if isinstance(found.get(k), Mapping | torch.nn.Module)), found)
    if isinstance(found, torch.nn.Module):
        found = found.state_dict()
    if not isinstance(found, Mapping) or not any(map(torch.is_tensor, found.values())):
        held = f"the keys {', '.join(map(str, list(found)[:8]))}" if isinstance(found, Mapping) else "no dict"
        raise InputError(f"{path} has {held}. Save the weights as a state dict, alone or under 'model_state_dict'.")
    return {str(name): value for name, value in found.items()}


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path} ({first_line(error)}). Restore it from the training run.") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} holds no JSON object. Restore it from the training run.")
    return found
