"""Rebuild the model of a Catalyst log folder, from its config and its copy of the experiment's code.

That code imports Catalyst, which need not be installed: a mock takes its place while the code is imported.
"""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from torch import nn

from recipes.checkpoints.training_run import read_json, read_weights
from recipes.errors import InputError, first_line, unknown

CONFIG = Path("configs", "_config.json")
_WORKAROUND = "build the model yourself and pass model="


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


def rebuild(logdir: Path, params: Mapping[str, Any], checkpoint: Path, trust_code: bool) -> tuple[nn.Module, Any]:
    """A new model from the experiment's code, and the checkpoint's state dict, which is not loaded into it yet."""
    code = _code_folder(logdir)
    if not trust_code:
        raise InputError(
            f"Rebuilding this model runs the Python code in {code}. If you trust it, pass trust_code=True "
            f"(--trust-code); otherwise {_WORKAROUND}."
        )
    try:
        with _imported(code.resolve()) as catalyst:
            model = _build(params, catalyst)
            weights = read_weights(checkpoint, trust_code)  # here, since its pickles may name the experiment's classes
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The code in {code} failed ({type(error).__name__}: {first_line(error)}). Fix that, or {_WORKAROUND}."
        ) from error
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, MockModule):
            raise InputError(f"The model is made with {value.__name__}. Install Catalyst, {_WORKAROUND}.")
    return model.cpu().float().eval(), weights


def _code_folder(logdir: Path) -> Path:
    name = PureWindowsPath(str(_section(read_json(logdir / CONFIG), "args").get("expdir") or "")).name
    packages = [path.parent for path in logdir.glob("code/*/__init__.py") if path.parent.name != "catalyst"]
    found = [package for package in packages if name in (package.name, "", "..")]  # "." was copied under its real name
    if len(found) != 1:
        raise InputError(
            f"{logdir} has no code/{name or '<expdir>'}/__init__.py. Copy the code there, or {_WORKAROUND}."
        )
    return found[0]


def _build(params: Mapping[str, Any], catalyst: MockImporter) -> nn.Module:
    arguments = dict(params)
    if arguments.pop("_key_value", False):
        return nn.ModuleDict({key: _build(each, catalyst) for key, each in arguments.items()})
    if not isinstance(name := arguments.pop("model", None), str):
        raise InputError(f"{CONFIG} names no class under model_params.model. Add it, or {_WORKAROUND}.")
    defined = {key: value for module in reversed(catalyst.modules) for key, value in vars(module).items()}
    factories = defined | catalyst.registered
    if name not in factories and "." not in name and not hasattr(nn, name):
        models = [key for key, value in factories.items() if isinstance(value, type) and issubclass(value, nn.Module)]
        raise unknown("model class", name, models or ["(the experiment's code has none)"])
    model = (factories.get(name) or getattr(nn, name, None) or pkgutil.resolve_name(name))(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} is no nn.Module, or comes from Catalyst itself. Install Catalyst, {_WORKAROUND}.")
    return model


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise InputError(f"{key!r} in {CONFIG} is not a JSON object. Restore the file from the training run.")
    return section


def _merged(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merged(base.get(key), value) for key, value in over.items()}
    return over


class MockImporter:
    """An importer that answers for ``catalyst`` and all below it, and notes what is registered there."""

    def __init__(self) -> None:
        self.registered: dict[str, Any] = {}
        self.modules: list[ModuleType] = []
        self.active = True

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] == "catalyst" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MockModule(spec.name, self)

    def exec_module(self, module: ModuleType) -> None:
        pass


class MockModule(ModuleType):
    """Any part of Catalyst: a module, a base class, a decorator, a constant or a type hint."""

    __iter__ = None

    def __init__(self, name: str, catalyst: MockImporter) -> None:
        super().__init__(name)
        self._catalyst = catalyst

    def __getattr__(self, name: str) -> MockModule:
        if name.startswith("_"):
            raise AttributeError(name)
        return MockModule(f"{self.__name__}.{name}", self._catalyst)

    def __call__(self, *given: Any, **named: Any) -> Any:
        if not self._catalyst.active:
            raise InputError(f"The model computes with {self.__name__}. Install Catalyst, build it, and pass model=.")
        if "registry" in self.__name__.lower():
            alias = named.pop("name", None)
            self._catalyst.modules += [module for module in given if isinstance(module, ModuleType)]
            self._catalyst.registered |= {alias or f.__name__: f for f in given if hasattr(f, "__name__")} | named
            if alias and not given:
                return lambda factory: self(factory, name=alias)
        return given[0] if len(given) == 1 and hasattr(given[0], "__qualname__") else self  # a decorator's result

    def __mro_entries__(self, _: Any) -> tuple[()]:
        return ()

    def _itself(self, _: Any) -> MockModule:
        return self

    __getitem__ = __or__ = __ror__ = __add__ = __sub__ = __deepcopy__ = _itself


@contextmanager
def _imported(folder: Path) -> Iterator[MockImporter]:
    """Import this package. In the block, it and the mock hide modules of the same names. Neither stays loaded."""
    name, catalyst = folder.name.replace(".", "_"), MockImporter()

    def clashing() -> list[str]:
        return [module for module in sys.modules if module.partition(".")[0] in (name, "catalyst")]

    def from_the_folder() -> list[str]:
        specs = {key: getattr(sys.modules[key], "__spec__", None) for key in [*sys.modules] if key not in known}
        places = {
            key: spec.origin or next(iter(spec.submodule_search_locations or ()), "")
            for key, spec in specs.items()
            if spec
        }
        return [key for key, place in places.items() if Path(place).is_relative_to(folder.parent)]

    hidden = {module: sys.modules.pop(module) for module in clashing()}
    known, path, bytecode = set(sys.modules), sys.path[:], sys.dont_write_bytecode
    sys.path[:0], sys.dont_write_bytecode = [str(folder.parent), str(folder)], True  # the paths that Catalyst adds
    sys.meta_path.insert(0, catalyst)
    try:
        importlib.invalidate_caches()
        spec: Any = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        package = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        catalyst.modules += [package, *(sys.modules[key] for key in from_the_folder())]
        yield catalyst
    finally:
        catalyst.active = False
        for module in {*clashing(), *from_the_folder()}:
            del sys.modules[module]
        sys.modules.update(hidden)
        sys.meta_path.remove(catalyst)
        sys.path[:], sys.dont_write_bytecode = path, bytecode
