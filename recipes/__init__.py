"""Make a transformer encoder small and fast, and measure what that cost.

Importing this package is quick: torch and the other heavy libraries load when a function is first used.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recipes import aliases
from recipes.errors import AccuracyWarning, InputError

if TYPE_CHECKING:
    from recipes.checkpoints import load_quantized_model, quantize_model_from_checkpoint, save_quantized_model
    from recipes.data import load_data
    from recipes.goals import compress, train_quantized
    from recipes.measure import Report, evaluate
    from recipes.runtime import export_onnx
    from recipes.storage import load, save
    from recipes.training import fine_tune

__version__ = "0.1.0"
__all__ = [
    "AccuracyWarning",
    "InputError",
    "Report",
    "compress",
    "evaluate",
    "export_onnx",
    "fine_tune",
    "load",
    "load_data",
    "load_quantized_model",
    "quantize_model_from_checkpoint",
    "save",
    "save_quantized_model",
    "train_quantized",
]

_HOMES = {
    "Report": "measure",
    "compress": "goals",
    "evaluate": "measure",
    "export_onnx": "runtime",
    "fine_tune": "training",
    "load": "storage",
    "load_data": "data",
    "load_quantized_model": "checkpoints",
    "quantize_model_from_checkpoint": "checkpoints",
    "save": "storage",
    "save_quantized_model": "checkpoints",
    "train_quantized": "goals",
}

aliases.install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"recipes.{_HOMES[name]}"), name)
    if name in (*_HOMES.values(), "models", "prune", "quantize", "tasks", "tensor"):
        return import_module(f"recipes.{name}")
    raise AttributeError(f"module 'recipes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
