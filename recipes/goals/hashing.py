"""Tell one function of the user's from another of the same name, so that a search resumes only its own trials."""

from __future__ import annotations

import inspect
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from datasets.fingerprint import Hasher


def function_hash(function: Callable[..., Any]) -> str:
    """A hash of its code, its module's source and the values that it reads. One that has no hash equals no other."""
    inner = getattr(function, "func", function)  # of a functools.partial
    parts: list[Any] = [function]  # pickled by name alone if it can be imported, which is why the rest is added
    with suppress(OSError, TypeError):  # a notebook has no source file
        parts.append(inspect.getsource(inspect.getmodule(inner) or inner))
    with suppress(TypeError, AttributeError):  # an object that can be called has no code of its own
        parts += [inner.__code__, sorted(inspect.getclosurevars(inner).globals.items())]
    try:
        with warnings.catch_warnings(action="ignore"):
            return Hasher.hash(parts)
    except Exception:  # pickling the user's objects may raise anything
        return uuid.uuid4().hex
