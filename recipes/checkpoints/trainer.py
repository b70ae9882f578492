"""Rebuild the model of a folder that transformers wrote, with whichever head it has."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from recipes.checkpoints.finding import weight_files
from recipes.checkpoints.fitting import describe_faults, refuse_learned
from recipes.checkpoints.reading import read_file, read_json
from recipes.errors import InputError, first_line
from recipes.models.checkpoint import TRANSFORMERS_5, quiet_transformers


def load_pretrained(folder: Path, trust_code: bool, like: Any = None) -> nn.Module:
    """The class and config are those of ``like``, or else those that config.json names."""
    kind = _model_class(folder, trust_code) if like is None else type(like)
    for file in weight_files(folder):
        read_file(file, trust_code)  # for our message on a damaged file or a pickled object
    options = {"dtype" if TRANSFORMERS_5 else "torch_dtype": torch.float32, "ignore_mismatched_sizes": True}
    options |= {"trust_remote_code": trust_code} if like is None else {"config": like.config}
    options |= {"weights_only": not trust_code} if TRANSFORMERS_5 else {}
    try:
        with quiet_transformers():
            model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    except Exception as error:
        raise InputError(f"Can't load {folder} ({first_line(error)}). Build the model and pass model=.") from error
    refuse_learned(info["unexpected_keys"], folder)
    shapes = [key if isinstance(key, str) else key[0] for key in info["mismatched_keys"]]
    if faults := describe_faults(sorted(info["missing_keys"]), sorted(info["unexpected_keys"]), sorted(shapes)):
        raise InputError(f"{folder} doesn't fit the {type(model).__name__}: {faults}. Pass the right one as model=.")
    return model


def _model_class(folder: Path, trust_code: bool) -> Any:
    config = read_json(folder / "config.json")
    name = str(next(iter(config.get("architectures") or ()), ""))
    autos = [auto for auto, target in (config.get("auto_map") or {}).items() if str(target).endswith(f".{name}")]
    if trust_code and autos and autos[0].startswith("AutoModel") and hasattr(transformers, autos[0]):
        return getattr(transformers, autos[0])
    kind = getattr(transformers, name, None)
    if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
        return kind
    if autos:
        raise InputError(f"{folder} needs its own Python code. If you trust it, pass trust_code=True (--trust-code).")
    raise InputError(f"{folder}/config.json names no class of transformers ({name!r}). Build it and pass model=.")
