"""What this computer offers: cores, instruction sets, a cache folder."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import joblib
import platformdirs
import psutil
import torch

_INT8_AND_BF16 = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16", "dot", "i8mm", "bf16")
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores() -> int:
    """Physical cores that this process may use, after its affinity mask and any container quota."""
    return int(joblib.cpu_count(only_physical_cores=True))


def free_memory() -> int:
    """Bytes that this process may still take, within a container's limit."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # not Linux, or no limit
        free = min(free, int(_MEMORY_LIMIT.read_bytes()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def cpu_features() -> list[str]:
    """The instruction sets present that decide how fast int8 and bfloat16 run."""
    found = torch.cpu.get_capabilities()
    return [name for name in _INT8_AND_BF16 if found.get(name)]


def describe(threads: int) -> dict[str, str]:
    """The facts that a timing is meaningless without."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    features = ", ".join(cpu_features())
    return {
        "cpu": f"{name} ({features})" if features else str(name),
        "threads": str(threads),
        "python": platform.python_version(),
        **{library: _version(library) for library in ("torch", "transformers", "onnxruntime")},
    }


@cache
def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # builds such as onnxruntime-gpu install the module under another name
        return metadata.version(metadata.packages_distributions()[library][0])


def cache_folder() -> Path:
    """Where work in progress is kept: ``RECIPES_CACHE``, or the user's cache folder."""
    return Path(os.environ.get("RECIPES_CACHE") or platformdirs.user_cache_dir("compression-recipes")).expanduser()


@contextmanager
def torch_threads(threads: int) -> Iterator[None]:
    """Run PyTorch on this many threads, and put the caller's setting back afterwards."""
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)
