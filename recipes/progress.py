"""Progress bars and early notices, on standard error. ``RECIPES_PROGRESS=0`` turns them off."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

DELAY = 1  # seconds before a bar appears


def enabled() -> bool:
    return os.environ.get("RECIPES_PROGRESS", "1") != "0"


def notice(text: str) -> None:
    """Say now what the user may not want to wait for. A report says it again."""
    if enabled():
        tqdm.write(f"recipes: {_one_line(text)}", file=sys.stderr)


def bar(what: str, total: int | None, unit: str = "row", **options: Any) -> tqdm:
    """A bar that shows only once the work has taken a second, and clears itself at the end."""
    what = _one_line(what)
    return tqdm(desc=what, total=total, unit=unit, delay=DELAY, leave=False, disable=not enabled(), **options)


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """A running clock, for one long call that has no steps to count."""
    done = threading.Event()
    with bar(what, None, bar_format="{desc}: {elapsed}") as clock:

        def tick() -> None:
            while not done.wait(1):
                clock.update()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()


def _one_line(text: str) -> str:
    """With whatever a terminal would obey, such as ESC or a line break in a name, written as an escape."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
