"""From a run's folder and a name to the checkpoint that they mean."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from recipes.checkpoints.reading import read_file, read_json
from recipes.errors import InputError, unknown

SUFFIXES = (".pth", ".ckpt", ".pt", ".bin", ".safetensors", ".pth.tar")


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
