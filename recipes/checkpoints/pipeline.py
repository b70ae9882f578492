"""Find a checkpoint, rebuild its model, load the weights, and quantize."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from recipes.checkpoints import catalyst
from recipes.checkpoints.finding import find_checkpoint
from recipes.checkpoints.weights import float_copy, load_into, load_pretrained
from recipes.errors import InputError, unknown
from recipes.storage.entries import dtype_name
from recipes.tensor.attached_codes import attached_quantizers
from recipes.tensor.dynamic import quantize_layers, require_engine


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
    require_engine(backend)
    if dtype_name(dtype) not in ("qint8", "float16"):
        raise unknown("dtype", dtype_name(dtype), ("qint8", "float16"))
    spec = qconfig_spec
    collection = isinstance(spec, set | frozenset | list | tuple | Mapping)
    if spec is not None and not (collection and all(isinstance(key, str | type) for key in spec)):
        raise InputError(f"qconfig_spec={spec!r} is no set or dict of classes and names. Pass one like {{nn.Linear}}.")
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
        trained = load_into(float_copy(model, "model"), checkpoint, trust_code)
    elif is_catalyst:
        trained = catalyst.load_catalyst(run, params, checkpoint, trust_code)
    elif (checkpoint / "config.json").is_file():
        trained = load_pretrained(checkpoint, trust_code)
    else:
        raise InputError(
            f"{checkpoint} has no config to rebuild its model from. Build the model in Python, and call "
            "recipes.quantize_model_from_checkpoint with model=."
        )
    for quantizer in attached_quantizers(trained):
        quantizer.quantize()
        quantizer.detach()
    return quantize_layers(trained, spec, dtype_name(dtype) == "float16", backend)
