"""The files of a training run: find the checkpoint that a name means, and read it. Nothing is run unless trusted."""

from __future__ import annotations

import json
import os
import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors.torch
import torch

from recipes.errors import InputError, first_line, unknown

SUFFIXES = (".pth", ".ckpt", ".pt", ".bin", ".safetensors", ".pth.tar")
FORMAT_KEY = "recipes_quantized_format"
_WEIGHT_KEYS = ("model_state_dict", "state_dict", "model", "model_state", "module", "net")


# Finding a checkpoint


def find_checkpoint(logdir: str | os.PathLike[str], name: str = "best", *, trust_code: bool = False) -> Path:
    """A checkpoint file, or a folder that transformers wrote. If ``logdir`` is a file, it is the answer."""
    if not isinstance(logdir, str | os.PathLike):
        raise InputError(f"logdir is a {type(logdir).__name__}. Pass a path, and any loaded model as model=.")
    folder, name = Path(logdir).expanduser(), str(name)
    if folder.is_file():
        return folder
    if not folder.is_dir():
        raise InputError(f"{folder} doesn't exist. Pass the folder of a training run, or a checkpoint file.")
    found = _trainer_checkpoints(folder) or _checkpoint_files(folder)
    if not found:
        raise InputError(
            f"{folder} has no checkpoints: no checkpoint-N folder with a whole model, and no {', '.join(SUFFIXES)} "
            "file in it or in checkpoints/. Pass the folder of one training run, or a checkpoint file."
        )
    if path := _named(name, found) or _named(f"{name}_full", found):
        return path
    if name == "best":
        if (recorded := _recorded_best(folder, found, trust_code)) and (path := _named(recorded, found)):
            return path
        why = f"its best checkpoint, {recorded}, is gone" if recorded else "it recorded no best checkpoint"
        raise InputError(f"There is no 'best' in {folder}: {why}. Choose from: {', '.join(found)}.")
    raise unknown("checkpoint", name, found)


def weight_files(checkpoint: Path) -> list[Path]:
    """The files that hold a checkpoint's weights: itself, or a transformers folder's one file or shards."""
    if checkpoint.is_file():
        return [checkpoint]
    for whole in (checkpoint / "model.safetensors", checkpoint / "pytorch_model.bin"):
        if whole.is_file():
            return [whole]
        if (index := whole.with_name(f"{whole.name}.index.json")).is_file():
            return [checkpoint / shard for shard in sorted(set(read_json(index).get("weight_map", {}).values()))]
    return []


def short_name(name: str) -> str:
    """A checkpoint's name without folders or a file suffix. Other dots stay, as in Catalyst's ``train.3``."""
    last = PureWindowsPath(name).name  # it splits at both kinds of slash
    return next((last.removesuffix(suffix) for suffix in SUFFIXES if last.endswith(suffix)), last)


def _named(name: str, found: Mapping[str, Path]) -> Path | None:
    """The one of this full name, or else the only one of this short name."""
    if (last := PureWindowsPath(name).name) in found:
        return found[last]
    alike = [key for key in found if short_name(name) in (key, short_name(found[key].name))]
    if len({found[key] for key in alike}) > 1:
        raise InputError(f"Checkpoint {name!r} could be {' or '.join(alike)}. Pass one of those names in full.")
    return found[alike[0]] if alike else None


def _trainer_checkpoints(folder: Path) -> dict[str, Path]:
    steps = [path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name) and weight_files(path)]
    found = {path.name: path for path in sorted(steps, key=lambda path: int(path.name.partition("-")[2]))}
    if found:
        return found | {"last": [*found.values()][-1]} | ({"final": folder} if weight_files(folder) else {})
    if (folder / "config.json").is_file() and weight_files(folder) and not (folder / "checkpoints").is_dir():
        return dict.fromkeys(["best", "last", "final", folder.resolve().name], folder)  # the only one there is
    return {}


def _checkpoint_files(folder: Path) -> dict[str, Path]:
    paths = [*sorted(folder.glob("*")), *sorted(folder.glob("checkpoints/*"))]
    files = {path.name: path for path in paths if path.name.endswith(SUFFIXES) and path.is_file()}
    uses = Counter(map(short_name, files))
    return {short_name(name) if uses[short_name(name)] == 1 else name: path for name, path in files.items()}


def _recorded_best(folder: Path, found: Mapping[str, Path], trust_code: bool) -> str:
    """Trainer and Lightning note the best one's path in each later one. Only its last part survives a move."""
    if "last" in found and found["last"].is_dir():
        states = [place / "trainer_state.json" for place in (found["last"], folder)]
        noted = [read_json(state).get("best_model_checkpoint") for state in states if state.is_file()]
    else:
        saved = [read_file(path, trust_code) for path in found.values() if path.suffix == ".ckpt"]
        saved = [each for each in saved if isinstance(each, Mapping) and isinstance(each.get("callbacks"), Mapping)]
        latest: Any = max(saved, key=lambda each: each.get("global_step", 0), default={"callbacks": {}})
        noted = [state.get("best_model_path") for state in latest["callbacks"].values() if isinstance(state, Mapping)]
    return next((PureWindowsPath(path).name for path in noted if path and isinstance(path, str)), "")


# Reading one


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
