"""One self-contained HDF5 file for a model, and its codecs. docs/format.md specifies it."""

from recipes.storage.loading import TensorInfo, describe, entropy_bytes, load
from recipes.storage.saving import save

__all__ = ["TensorInfo", "describe", "entropy_bytes", "load", "save"]
