"""From a run's folder and a name to the checkpoint that they mean."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from recipes.errors import InputError, unknown
from recipes.quantize.checkpoints.reading import read_file, read_json

SUFFIXES = (".pth", ".ckpt", ".pt", ".bin", ".safetensors")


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
    for spelling in (name, short_name(name), f"{name}_full"):
        if spelling in found:
            return found[spelling]
    if name == "best":
        if (recorded := _recorded_best(folder, found, trust_code)) in found:
            return found[recorded]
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
    path = PureWindowsPath(name)  # it splits at both kinds of slash
    return path.stem if path.suffix in SUFFIXES else path.name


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
    return {path.stem: path for path in paths if path.suffix in SUFFIXES and path.is_file()}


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
    return next((short_name(path) for path in noted if path and isinstance(path, str)), "")
