"""Rebuild the model of a Catalyst log folder, from its config and its copy of the experiment's code."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import nn

from recipes.checkpoints.fitting import fill
from recipes.checkpoints.reading import read_json, read_weights
from recipes.checkpoints.stand_in import FakeCatalyst, StandIn, experiment
from recipes.errors import InputError, first_line, unknown

CONFIG = Path("configs", "_config.json")
_WAY_ROUND = "build the model yourself and pass model="


def model_params(logdir: Path, stage: str | None) -> dict[str, Any]:
    """The config's ``model_params``, with the stage's own laid over them."""
    config = read_json(logdir / CONFIG)
    section = _section(config, "stages")
    stages = [name for name in section if not name.endswith("_params")]  # those are settings that all stages share
    if stage is not None and stage not in stages:
        raise unknown("stage", stage, stages or ["(this config has none)"])
    params: dict[str, Any] = {}
    for level in (config, section, _section(section, stage or next(iter(stages), ""))):
        params = _merged(params, _section(level, "model_params"))
    return params


def load_catalyst(logdir: Path, params: Mapping[str, Any], checkpoint: Path, trust_code: bool) -> nn.Module:
    code = _code_folder(logdir)
    if not trust_code:
        raise InputError(
            f"Rebuilding this model runs the Python code in {code}. If you trust it, pass trust_code=True "
            f"(--trust-code); otherwise {_WAY_ROUND}."
        )
    try:
        with experiment(code.resolve()) as catalyst:
            model = _build(params, catalyst)
            weights = read_weights(checkpoint, trust_code)  # here, since its pickles may name the experiment's classes
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The code in {code} failed ({type(error).__name__}: {first_line(error)}). Mend that, or {_WAY_ROUND}."
        ) from error
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, StandIn):
            raise InputError(f"The model is made with {value.__name__}. Install Catalyst, {_WAY_ROUND}.")
    return fill(model.cpu().float().eval(), weights, checkpoint)


def _code_folder(logdir: Path) -> Path:
    name = PureWindowsPath(str(_section(read_json(logdir / CONFIG), "args").get("expdir") or "")).name
    packages = [path.parent for path in logdir.glob("code/*/__init__.py") if path.parent.name != "catalyst"]
    found = [package for package in packages if name in (package.name, "", "..")]  # "." was copied under its real name
    if len(found) != 1:
        raise InputError(
            f"{logdir} has no code/{name or '<expdir>'}/__init__.py. Copy the code there, or {_WAY_ROUND}."
        )
    return found[0]


def _build(params: Mapping[str, Any], catalyst: FakeCatalyst) -> nn.Module:
    arguments = dict(params)
    if arguments.pop("_key_value", False):
        return nn.ModuleDict({key: _build(each, catalyst) for key, each in arguments.items()})
    if not isinstance(name := arguments.pop("model", None), str):
        raise InputError(f"{CONFIG} names no class under model_params.model. Add it, or {_WAY_ROUND}.")
    defined = {key: value for module in reversed(catalyst.modules) for key, value in vars(module).items()}
    factories = defined | catalyst.registered
    if name not in factories and "." not in name and not hasattr(nn, name):
        models = [key for key, value in factories.items() if isinstance(value, type) and issubclass(value, nn.Module)]
        raise unknown("model class", name, models or ["(the experiment's code has none)"])
    model = (factories.get(name) or getattr(nn, name, None) or pkgutil.resolve_name(name))(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} is no nn.Module, or comes from Catalyst itself. Install Catalyst, {_WAY_ROUND}.")
    return model


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise InputError(f"{key!r} in {CONFIG} is not a JSON object. Restore the file from the training run.")
    return section


def _merged(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merged(base.get(key), value) for key, value in over.items()}
    return over
