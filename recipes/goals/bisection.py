"""Find where a quantity that rises with ``x`` crosses its limit, in few trials."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

_LARGEST_STEP = 2.5


def fewest(passes: Callable[[int], bool], most: int, time_left: Callable[[], bool]) -> tuple[int, bool]:
    """The least count from 1 to ``most`` that passes, by doubling and then halving, and whether the search ended.

    ``most`` itself is taken to pass. Out of time, the answer is the least count known to pass, or else the next that
    would have been tried.
    """
    failing, passing = 0, most
    while passing - failing > 1:
        doubling = passing == most and 2 * failing < most
        count = max(1, 2 * failing) if doubling else (failing + passing) // 2
        if not time_left():
            return (count if doubling else passing), False
        if passes(count):
            passing = count
        else:
            failing = count
    return passing, True


def next_point(
    points: Sequence[tuple[float, float]], power: float, ends: tuple[float, float], near: float, aim: float = 0.95
) -> float | None:
    """Where to look next for the largest ``x`` whose ``y`` is at most 1, or None if that is known within ``near``.

    Each point is ``(x, y)``, ``y`` grows about as ``x ** power``, and ``aim`` is the ``y`` to try for. The values are
    noisy, so a failure below the best pass is ignored.
    """
    low = max((point for point in points if point[1] <= 1), default=None)
    high = min((point for point in points if point[1] > 1 and (low is None or point[0] > low[0])), default=None)
    if low and high:
        least = max(low[1], 1e-3)
        part = min(max(math.log(aim / least) / math.log(high[1] / least), 0.25), 0.75)
        return None if high[0] < near * low[0] else float(low[0] * (high[0] / low[0]) ** part)
    x, y = low or high or points[0]
    step = min(max((aim / max(y, 1e-3)) ** (1 / power), _LARGEST_STEP**-2), _LARGEST_STEP)
    if low:
        return None if min(step, ends[1] / x) < near**0.5 else float(min(x * step, ends[1]))
    return None if x / ends[0] < near**0.5 else float(max(x * min(step, 1 / near), ends[0]))


def slope(points: Sequence[tuple[float, float]], guess: float) -> float:
    """The ``power`` that the last two points show, for values that have no noise."""
    if len(points) < 2 or points[-1][0] == points[-2][0]:
        return guess
    across, up = (math.log(new / old) for new, old in zip(points[-1], points[-2], strict=True))
    return min(max(up / across, guess / 10), 2 * guess)
