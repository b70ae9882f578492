"""Released names that have moved. Each is still importable from its old place, through this one table.

Nothing in the package uses the old names, so a reader can skip this file. tests/test_released.py checks it.
"""

from __future__ import annotations

import functools
import inspect
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# From the old place to the new, both under `recipes`: either a whole module, or "module:name".
ALIASES = {
    # checkpoints, storage and tensor
    "quantize.checkpoints": "checkpoints",
    "storage.entropy": "storage.entropy_coding",
    "tensor.remembered": "tensor.attached_codes",
    "tensor.remembered:recall_any": "tensor.attached_codes:get_codes_or_factors",
    # prune and training
    "prune.structured": "prune.encoder",
    "prune.structured:Survey": "training.calibration:CalibrationStatistics",
    "prune.structured:survey": "training.calibration:collect_statistics",
    "prune.structured.moments": "training.calibration",
    "prune.structured.moments:Survey": "training.calibration:CalibrationStatistics",
    "prune.structured.moments:survey": "training.calibration:collect_statistics",
    "training.corpus:Corpus": "training.augmentation:DataAugmentation",
    "training.gradients": "training.calibration",
    # quantize
    "quantize.compensated:Rounder": "quantize.post_training:GPTQQuantizer",
    "quantize.compensated:gptq": "quantize.post_training:gptq",
    "quantize.compensated:mend": "quantize.post_training:fine_tune_scales",
    "quantize.compensated:round_plainly": "quantize.post_training:round_to_nearest",
    # data, measure, models, runtime and tasks
    "measure.opening": "measure.loading",
    "models.checkpoint:TRANSFORMERS_5": "models.sources:TRANSFORMERS_5",
    "models.checkpoint:answers_questions": "models.heads:answers_questions",
    "models.checkpoint:saved_to_answer": "models.heads:saved_to_answer",
    "models.checkpoint:token_limit": "models.tokenization:token_limit",
    "models.checkpoint:tokenizer_state": "models.tokenization:tokenizer_state",
}
# Parameters that are known by their released names where a function or a class is reached through the table.
PARAMETERS = {"step_size": "coarseness"}


def install() -> None:
    """Make ``import`` look in the table. Nothing is loaded until an old name is asked for."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Finds the modules that the table names and their packages, whether or not they still have a file."""

    def __init__(self) -> None:
        modules = {f"recipes.{old.partition(':')[0]}" for old in ALIASES}
        self.modules = modules | {name.rpartition(".")[0] for name in modules}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # the second is a folder in which only __pycache__ is left
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        place, names = module.__name__.removeprefix("recipes."), vars(module)
        names["__getattr__"] = functools.partial(_find, place)
        if any(old.startswith(f"{place}.") for old in ALIASES):
            names.setdefault("__path__", [])  # it was a package, and its modules are imported through it
        if "__all__" in names:
            names["__all__"] = [*names["__all__"], *_moved_names(place)]


def _moved_names(place: str) -> list[str]:
    moved = [old.partition(":")[2] for old in ALIASES if old.startswith(f"{place}:")]
    return moved + (_public_names(ALIASES[place]) if place in ALIASES else [])


def _public_names(place: str) -> list[str]:
    names = vars(import_module(f"recipes.{place}"))
    return list(names.get("__all__") or (name for name in names if not name.startswith("_")))


@functools.cache
def _find(place: str, name: str) -> Any:
    if name == "__all__":  # not made on import, when the new place may be what is importing the old one
        return [*_public_names(place), *_moved_names(place)]
    if new := ALIASES.get(f"{place}:{name}"):
        module, _, name = new.partition(":")
        return _with_released_parameters(getattr(import_module(f"recipes.{module}"), name))
    if any(old.partition(":")[0] == f"{place}.{name}" for old in ALIASES):
        return import_module(f"recipes.{place}.{name}")
    if place in ALIASES and not name.startswith("__"):
        return getattr(import_module(f"recipes.{ALIASES[place]}"), name)
    raise AttributeError(f"module 'recipes.{place}' has no attribute {name!r}")


def _with_released_parameters(value: Any) -> Any:
    """The value itself, unless it is a function with a renamed parameter or a class with such a method."""
    if inspect.isclass(value):
        methods = {name: _with_released_parameters(each) for name, each in vars(value).items()}
        changed = {name: method for name, method in methods.items() if method is not vars(value)[name]}
        return type(value.__name__, (value,), changed) if changed else value
    if not inspect.isfunction(value) or not PARAMETERS.keys() & (now := inspect.signature(value)).parameters:
        return value
    released = now.replace(parameters=[p.replace(name=PARAMETERS.get(p.name, p.name)) for p in now.parameters.values()])

    @functools.wraps(value)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = released.bind(*args, **kwargs)
        return value(*given.args, **given.kwargs)

    vars(call)["__signature__"] = released
    return call
