"""Work in progress, in the user's cache folder: an interrupted run resumes from it, and a finished one removes it."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import filelock
import numpy as np

from recipes import files, machine, progress
from recipes.errors import InputError
from recipes.goals.busy import watch_cores
from recipes.models import Checkpoint
from recipes.models.checkpoint import tokenizer_state
from recipes.training.resuming import digest


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def draft(self) -> Path:
        """Where the files for ``out`` are put together."""
        return self.folder / "draft"

    def remember(self, name: str, compute: Callable[[], Any]) -> np.ndarray:
        """The array that an earlier attempt stored under this name; failing that, compute and store it."""
        path = self.folder / f"{name}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(path, allow_pickle=False)
        value = np.asarray(compute())
        with files.staging(self.folder) as staged:
            np.save(staged / path.name, value, allow_pickle=False)
        return value


@contextmanager
def open_workspace(key: str, out: Path, threads: int | None = None) -> Iterator[Workspace]:
    """Hold the lock on ``out`` and a folder for this key. The folder outlives an exception, without its draft.

    Meanwhile there is a notice if other programs take the cores that ``threads`` need.
    """
    root = machine.cache_folder() / "work"
    place = hashlib.sha256(bytes(out.resolve())).hexdigest()[:16]
    workspace = Workspace(root / f"{place}-{key}")
    files.expire(root.parent)
    with ExitStack() as stack:
        stack.enter_context(files.sole_writer(out))
        try:
            root.mkdir(parents=True, exist_ok=True)
            stack.enter_context(files.locked(root / f"{place}.lock"))
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {out}. Wait for it to end, or pass another out.") from None
        except OSError as error:
            raise InputError(
                f"Can't write to {root} ({error.strerror}). Set RECIPES_CACHE to another folder."
            ) from error
        for draft in root.glob(f"{place}-*/draft"):  # left by a run that was killed
            shutil.rmtree(draft, ignore_errors=True)
        stack.callback(shutil.rmtree, workspace.draft, ignore_errors=True)
        workspace.draft.mkdir(parents=True, exist_ok=True)
        with watch_cores(threads or machine.usable_cores()):
            yield workspace
        shutil.rmtree(workspace.folder, ignore_errors=True)


@progress.waiting("Looking for earlier work")
def fingerprint(checkpoint: Checkpoint, splits: list[datasets.Dataset], arguments: dict[str, Any]) -> str:
    """A key that changes with the weights, the tokenizer, the rows, the arguments, or the software and CPU."""
    settings = [
        machine.describe(0),
        arguments,
        checkpoint.model.config.to_dict(),
        tokenizer_state(checkpoint.tokenizer),
    ]
    return digest(settings, checkpoint.model.parameters(), splits)
