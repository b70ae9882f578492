"""Import an experiment's code with a stand-in for Catalyst, and leave no trace of either in the process."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from recipes.errors import InputError


class FakeCatalyst:
    """An importer that answers for ``catalyst`` and all below it, and notes what is registered there."""

    def __init__(self) -> None:
        self.registered: dict[str, Any] = {}
        self.modules: list[ModuleType] = []
        self.active = True

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] == "catalyst" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(spec.name, self)

    def exec_module(self, module: ModuleType) -> None:
        pass


class StandIn(ModuleType):
    """Any part of Catalyst: a module, a base class, a decorator, a constant or a type hint."""

    __iter__ = None

    def __init__(self, name: str, catalyst: FakeCatalyst) -> None:
        super().__init__(name)
        self._catalyst = catalyst

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("_"):
            raise AttributeError(name)
        return StandIn(f"{self.__name__}.{name}", self._catalyst)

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

    def _itself(self, _: Any) -> StandIn:
        return self

    __getitem__ = __or__ = __ror__ = __add__ = __sub__ = __deepcopy__ = _itself


@contextmanager
def experiment(folder: Path) -> Iterator[FakeCatalyst]:
    """Run this package. In the block, it and the stand-in hide any modules of the same names."""
    name, catalyst = folder.name.replace(".", "_"), FakeCatalyst()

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
