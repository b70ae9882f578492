"""Find a checkpoint, rebuild its model, load the weights, and quantize."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from recipes.checkpoints import catalyst
from recipes.checkpoints.finding import find_checkpoint, weight_files
from recipes.checkpoints.fitting import fill, float_copy
from recipes.checkpoints.reading import read_weights
from recipes.checkpoints.trainer import load_pretrained
from recipes.errors import InputError
from recipes.tensor.attached_codes import attached
from recipes.tensor.dynamic_state import check_settings, quantize_layers


def quantize_model_from_checkpoint(
    logdir: str | os.PathLike[str],
    checkpoint_name: str = "best",
    stage: str | None = None,
    qconfig_spec: Collection[Any] | None = None,
    dtype: torch.dtype | str = torch.qint8,
    backend: str | None = None,
    *,
    model: nn.Module | None = None,
    trust_code: bool = False,
) -> Any:
    """A training checkpoint's model, dynamically quantized, on the CPU and in eval mode. No file is changed.

    ``logdir`` is a Catalyst log folder or a Trainer output folder. With ``model``, an instance of the trained class
    (which is not changed), it may also be any folder of checkpoints, or a Lightning .ckpt or state dict file.

    ``stage`` chooses whose ``model_params`` a Catalyst model is built with; the default is the first.
    ``qconfig_spec`` is a set of layer classes and names, or a dict from those to QConfigs; the default is all Linear
    and recurrent layers. ``dtype`` is qint8 or float16. ``backend`` is the quantized engine that this model will
    run on; the process's own setting stays. Code and pickled objects in the folder run only with ``trust_code``.
    """
    check_settings(qconfig_spec, dtype, backend)
    if not isinstance(trust_code, bool | np.bool_):
        raise InputError(f"trust_code={trust_code!r} is not True or False. Pass one of those.")
    trust_code = bool(trust_code)
    checkpoint = find_checkpoint(logdir, checkpoint_name, trust_code=trust_code)
    run = Path(logdir).expanduser()
    if run.is_file() and run.absolute().parent.name == "checkpoints":
        run = run.absolute().parent.parent
    is_catalyst = checkpoint.is_file() and (run / catalyst.CONFIG).is_file()
    if stage is not None and not is_catalyst:
        raise InputError(f"stage={stage!r} is for Catalyst, and {run} has no {catalyst.CONFIG}. Leave it out.")
    params = catalyst.model_params(run, stage) if is_catalyst else {}

    if model is not None:
        trained = _load_into(float_copy(model, "model"), checkpoint, trust_code)
    elif is_catalyst:
        trained = catalyst.load_catalyst(run, params, checkpoint, trust_code)
    elif (checkpoint / "config.json").is_file():
        trained = load_pretrained(checkpoint, trust_code)
    else:
        raise InputError(
            f"{checkpoint} has no config to rebuild its model from. Build the model in Python, and call "
            "recipes.quantize_model_from_checkpoint with model=."
        )
    for quantizer in attached(trained):
        quantizer.quantize()
        quantizer.detach()
    return quantize_layers(trained, qconfig_spec, dtype, backend)


def _load_into(model: nn.Module, checkpoint: Path, trust_code: bool) -> nn.Module:
    weights = {name: w for file in weight_files(checkpoint) for name, w in read_weights(file, trust_code).items()}
    try:
        return fill(model, weights, checkpoint)
    except InputError:
        pretrained = checkpoint.is_dir() and hasattr(model, "from_pretrained") and hasattr(model, "config")
        if not pretrained or attached(model):
            raise
    # transformers saves some weights under other names than they have in memory, and only it knows which.
    return fill(model, load_pretrained(checkpoint, trust_code, like=model).state_dict(), checkpoint)
