"""Write files so that a failure or a Ctrl-C leaves either all of the old ones or all of the new."""

from __future__ import annotations

import shutil
import signal
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from recipes.errors import InputError

_SCRATCH = ".recipes-staging-"


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work, if files can't be made in this folder. Nothing is left behind."""
    try:
        nearest = _nearest_existing(folder)
        if not nearest.is_dir():
            raise InputError(f"Can't write to {folder}: {nearest} is a file, not a folder. Choose another place.")
        with _scratch(nearest):
            pass
    except OSError as error:
        raise InputError(
            f"Can't write to {folder} ({error.strerror}). Choose a place that you may write to."
        ) from error


@contextmanager
def staging(folder: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """An empty folder to write in. If the block succeeds its files move to ``folder``, and the ``stale`` ones go."""
    with _scratch(_nearest_existing(folder)) as scratch:
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        with _uninterrupted():
            if folder.exists():
                _swap(staged, folder, set(stale), scratch)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(folder)


def remove_leftovers(folder: Path) -> None:
    """Remove what a killed process was staging here. Only for a caller that knows no other is writing."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """Not ``tempfile``'s: on Windows, what is made in those stays private, and a refusal is retried without end."""
    scratch = parent / f"{_SCRATCH}{uuid.uuid4().hex[:8]}"
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _swap(staged: Path, folder: Path, stale: set[str], scratch: Path) -> None:
    """Old files step aside before new ones move in, and every move is undone if one fails."""
    new = sorted(path.name for path in staged.iterdir())
    old = sorted(name for name in {*new, *stale} if (folder / name).exists())
    if len(new) == 1 and old == new:
        old = []  # one file replaces another in a single step
    moves = [(folder / name, scratch / f"old-{name}") for name in old] + [
        (staged / name, folder / name) for name in new
    ]
    with ExitStack() as undo:
        for source, target in moves:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


def _nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(place for place in (path, *path.parents) if place.exists() or place.is_symlink())


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block has ended. Only the main thread receives them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(kind, lambda number, _: held.append(number)) for kind in kinds]
    try:
        yield
    finally:
        for kind, handler in zip(kinds, handlers, strict=True):
            signal.signal(kind, handler)
        if held:
            signal.raise_signal(held[0])
