"""Rebuild a checkpoint's model, load its weights (all of them, or it is an error), and quantize it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from recipes.checkpoints import catalyst
from recipes.checkpoints.training_run import find_checkpoint, read_file, read_json, read_weights, weight_files
from recipes.errors import InputError, first_line, unknown
from recipes.models.sources import TRANSFORMERS_5, quiet_transformers
from recipes.storage.state_dict import describe_mismatches, find_broken_tie, find_mismatches, listed, state_entries
from recipes.tensor.attached_codes import attached_quantizers
from recipes.tensor.dynamic import copy_model, quantize_layers, require_engine

_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a name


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
    if (dtype := str(dtype).removeprefix("torch.")) not in ("qint8", "float16"):
        raise unknown("dtype", dtype, ("qint8", "float16"))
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
        trained = _load_into(float_copy(model, "model"), checkpoint, trust_code)
    elif is_catalyst:
        trained = _load_weights(*catalyst.rebuild(run, params, checkpoint, trust_code), checkpoint)
    elif (checkpoint / "config.json").is_file():
        trained = _load_pretrained(checkpoint, trust_code)
    else:
        raise InputError(
            f"{checkpoint} has no config to rebuild its model from. Build the model in Python, and call "
            "recipes.quantize_model_from_checkpoint with model=."
        )
    for quantizer in attached_quantizers(trained):
        quantizer.quantize()
        quantizer.detach()
    return quantize_layers(trained, spec, dtype == "float16", backend)


def float_copy(model: nn.Module, argument: str) -> nn.Module:
    """Our own copy of the caller's model: unwrapped, in float32, on the CPU and in eval mode."""
    if not isinstance(model, nn.Module):
        raise InputError(f"{argument}= is a {type(model).__name__}. Pass an instance of your nn.Module, like Net().")
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        (model,) = model.children()
    model = copy_model(model, {}, f"{argument}=")
    for quantizer in attached_quantizers(model):
        quantizer.unquantize()
    return model.cpu().float().eval()


def _load_into(model: nn.Module, checkpoint: Path, trust_code: bool) -> nn.Module:
    """Load a checkpoint file, or a folder that transformers wrote, into this model, which is changed."""
    weights = {name: w for file in weight_files(checkpoint) for name, w in read_weights(file, trust_code).items()}
    try:
        return _load_weights(model, weights, checkpoint)
    except InputError:
        pretrained = checkpoint.is_dir() and hasattr(model, "from_pretrained") and hasattr(model, "config")
        if not pretrained or attached_quantizers(model):
            raise
    # transformers saves some weights under other names than they have in memory, and only it knows which.
    return _load_weights(model, _load_pretrained(checkpoint, trust_code, like=model).state_dict(), checkpoint)


def _load_weights(model: nn.Module, weights: Mapping[str, Any], source: Path) -> nn.Module:
    """Load a state dict into this model, which is changed."""
    wanted, entries = model.state_dict(), state_entries(model)
    weights = _without_prefixes(weights, {*wanted, *entries})
    # Older libraries saved buffers that are now computed.
    weights = {name: value for name, value in weights.items() if name not in entries or not entries[name].derived}
    # safetensors keeps one name of each tied tensor.
    tensors = {name: entry.tensor for name, entry in entries.items() if not entry.derived}
    given = {id(tensors[name]): value for name, value in weights.items() if name in tensors}
    tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) in given}
    weights = {name: given[id(tensor)] for name, tensor in tensors.items()} | weights
    _refuse_quantizer_parameters([name for name in weights if name not in wanted], source)
    if faults := find_mismatches(weights, wanted) or find_broken_tie(weights, tensors):
        raise InputError(f"{source} doesn't fit the {type(model).__name__}: {faults}. Use the model that was trained.")
    wanted.update(weights)  # this dict also carries the layers' version numbers
    try:
        model.load_state_dict(wanted)
    except RuntimeError as error:
        raise InputError(f"Can't load {source}: {' '.join(str(error).split())[:300]} Pass float weights.") from error
    return model


def _load_pretrained(folder: Path, trust_code: bool, like: Any = None) -> nn.Module:
    """The model of a folder that transformers wrote. Its class and config are those of ``like``, or config.json's."""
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
    _refuse_quantizer_parameters(info["unexpected_keys"], folder)
    names = sorted(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"])
    reshaped = [f"{name} has another shape" for name in names]
    if faults := describe_mismatches(sorted(info["missing_keys"]), sorted(info["unexpected_keys"]), reshaped):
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


def _refuse_quantizer_parameters(unexpected: Collection[str], source: Path) -> None:
    if learned := sorted(name for name in unexpected if name.endswith("_learned")):
        raise InputError(
            f"{source} was saved with a quantizer attached, whose parameters the model lacks: {listed(learned)}. "
            "Build the model, attach a DiffQuantizer or LSQ with the run's settings, and pass it as model=."
        )


def _without_prefixes(weights: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """Drop wrappers from the names, and then the prefix (such as Lightning's ``model.``) that makes most fit."""

    def bare(name: str) -> str:
        *path, last = name.split(".")
        return ".".join([*(part for part in path if part not in _WRAPPERS), last])

    if all(name in names for name in weights):
        return weights
    real, prefixes = {bare(name): name for name in names}, Counter({"": 0})
    for name in map(bare, weights):
        cuts = [0, *(i + 1 for i, letter in enumerate(name) if letter == ".")]
        prefixes.update(name[:cut] for cut in cuts if name[cut:] in real)
    ((prefix, _),) = prefixes.most_common(1)
    renamed = {real.get(bare(name).removeprefix(prefix), name): value for name, value in weights.items()}
    return renamed if len(renamed) == len(weights) else weights
