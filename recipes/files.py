"""Write files so that a failure or a Ctrl-C leaves either all of the old ones or all of the new."""

from __future__ import annotations

import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from recipes.errors import InputError


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work, if files can't be made in this folder. Nothing is left behind."""
    try:
        nearest = _nearest_existing(folder)
        if not nearest.is_dir():
            raise InputError(f"Can't write to {folder}: {nearest} is a file, not a folder. Choose another place.")
        with tempfile.NamedTemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise InputError(
            f"Can't write to {folder} ({error.strerror}). Choose a place that you may write to."
        ) from error


@contextmanager
def staging(folder: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """An empty folder to write in. If the block succeeds its files move to ``folder``, and the ``stale`` ones go."""
    with tempfile.TemporaryDirectory(prefix=".recipes-", dir=_nearest_existing(folder)) as scratch:
        staged = Path(scratch, "new")  # made by mkdir, so that it has the user's usual permissions
        staged.mkdir()
        yield staged
        written = sorted(path.name for path in staged.iterdir())
        with _uninterrupted():
            if not folder.exists():
                folder.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(folder)
                return
            for name in written:
                (staged / name).replace(folder / name)
            for name in set(stale) - set(written):
                (folder / name).unlink(missing_ok=True)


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
