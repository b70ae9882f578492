"""What this computer offers: cores, instruction sets, a cache folder."""

from __future__ import annotations

import ctypes
import math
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
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def allowed_cpus() -> set[int]:
    """The logical cores in this process's affinity mask."""
    with suppress(AttributeError, OSError, psutil.Error):  # macOS has no mask
        return set(psutil.Process().cpu_affinity())
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Physical cores that this process may use, after its affinity mask and any container quota."""
    limits = [joblib.cpu_count(), psutil.cpu_count(logical=False)]
    with suppress(OSError):  # the hyperthreads of a core have one list of siblings
        limits.append(len({(_CPUS / f"cpu{n}/topology/thread_siblings_list").read_bytes() for n in allowed_cpus()}))
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    limits += [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    return int(min(limit for limit in limits if limit))


def total_memory() -> int:
    """Bytes of memory in this machine, or a container's limit if that is lower."""
    limits = [*_cgroup_limits("", _MEMORY_LIMIT.name), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([int(psutil.virtual_memory().total), *(limit for (limit,) in limits)])


def free_memory() -> int:
    """Bytes that this process may still take, within a container's limit."""
    return max(min(int(psutil.virtual_memory().available), total_memory() - psutil.Process().memory_info().rss), 0)


def release_memory() -> None:
    """Give freed memory back to the system. glibc keeps it, and tensors of ever new sizes can't reuse the gaps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it. cgroup v2 has the controller ""."""
    own, found = Path(), []
    with suppress(OSError, ValueError):  # not Linux
        for line in _OWN_CGROUPS.read_text(encoding="utf-8").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    for group in (own, *own.parents):
        folder = _MEMORY_LIMIT.parent / controller / group
        with suppress(OSError, ValueError):  # no such group, or "max" for no limit
            if numbers := [int(word) for name in names for word in (folder / name).read_bytes().split()]:
                found.append(numbers)
    return found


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
