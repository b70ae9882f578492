"""The one exception that bad input raises, and the one warning that a doubtful result gives."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterable, Set
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Something the caller can fix. The message names the cause and the fix."""


class AccuracyWarning(UserWarning):
    """A compressed model is, or may be, further from the original than was asked."""


def unknown(what: str, value: object, choices: Iterable[str]) -> InputError:
    """The error for a value outside a fixed list, with the nearest spelling if there is one."""
    choices = list(choices)
    near = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return InputError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def require_counts(**counts: int | None) -> None:
    """Refuse any argument that is given and is not a whole number from 1 up."""
    for name, value in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
            raise InputError(f"{name}={value!r} is not a count; pass a whole number, 1 or more.")


def require_flags(**flags: object) -> None:
    """Refuse what would only pass for True, such as the text "false"."""
    for name, value in flags.items():
        if getattr(value, "ndim", 0) or value not in (True, False, None):
            raise InputError(f"{name}={repr(value)[:40]} is not True or False. Pass one of those.")


def require_names(**lists: Any) -> None:
    """Refuse any argument that is given and is not names in an order. One string would be read letter by letter."""
    for name, value in lists.items():
        if value is not None and (isinstance(value, str | bytes | Set) or not isinstance(value, Collection)):
            raise InputError(f"{name} is a {type(value).__name__}. Pass a list of names, such as ['no', 'yes'].")


def require_seed(seed: int) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise InputError(f"seed={seed!r} is out of range; pass a whole number from 0 to {2**32 - 1}.")


def require_positive(**amounts: float) -> None:
    """Refuse any argument that is not a finite number above zero."""
    for name, value in amounts.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputError(f"{name}={value!r} is a {type(value).__name__}; pass a number above 0.")
        if not math.isfinite(value) or value <= 0:
            raise InputError(f"{name}={value!r} is out of range; pass a number above 0.")


def python_number(value: Any) -> Any:
    """A NumPy number as Python's own, for JSON and for libraries that take no other. Anything else is left as it is."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value if isinstance(value, float) else f"{float(value):.7g}")  # float32's 0.01 is 0.009999999776


def printable(text: str) -> str:
    """The text with its control characters, and any bytes of a file name that are not UTF-8, written as escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ")[:300] if lines else type(error).__name__
