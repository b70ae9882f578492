"""The candidates of the goal ``size``, and what to try next. It is a small JSON file, so that a search can resume."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipes.goals import journal

STAGES = ("pruned", "taught", "rounded", "mended")
_LARGEST_STEP = 2.5
_STEEPEST = 4  # strain grows with about the square of coarseness, and faster than this power only by luck


@dataclass(frozen=True)
class Trial:
    number: int
    stage: str
    share: float  # of the weights in the original's layers
    coarseness: float | None  # this and the bytes are None before rounding
    bytes: int | None
    strain: float | None  # the expected loss over that aimed at; None for a file that is too large to be worth judging
    error: float  # against the tuning rows' labels, or 1
    seconds: float  # since the trial before


@dataclass
class Trials:
    path: Path
    done: list[Trial] = field(default_factory=list)

    @classmethod
    def open(cls, path: Path) -> Trials:
        return cls(path, journal.read(path, Trial))

    def add(self, trial: Trial) -> None:
        self.done.append(trial)
        journal.write(self.path, self.done)

    @property
    def seconds(self) -> float:
        return sum(trial.seconds for trial in self.done)

    def of(self, *stages: str) -> list[Trial]:
        return [trial for trial in self.done if trial.stage in stages]

    def past(self, stage: str) -> bool:
        """Whether a later stage has begun."""
        return bool(self.of(*STAGES[STAGES.index(stage) + 1 :]))

    def believed(self, trial: Trial) -> float:
        """A file's strain, unless a slightly coarser one did so much worse that this one must have been lucky."""
        own = trial.coarseness or math.inf
        coarser = [(other.coarseness or 0, other.strain or 0) for other in self.of("rounded")]
        return max([trial.strain or 0, *(strain * (own / x) ** _STEEPEST for x, strain in coarser if x > own)])

    def file(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.stem}-{number}.h5")

    def table(self, chosen: Trial | None = None) -> tuple[dict[str, Any], ...]:
        return journal.table(self.done, ("stage", "share", "coarseness", "bytes", "strain", "seconds"), chosen)


def next_point(
    points: Sequence[tuple[float, float]], power: float, ends: tuple[float, float], near: float, aim: float = 0.95
) -> float | None:
    """Where to look next for the largest ``x`` whose load is at most 1, or None if that is known within ``near``.

    Each point is ``(x, load)``, a load grows about as ``x ** power``, and ``aim`` is the load to try for. Loads are
    noisy, so a failure below the best pass is ignored.
    """
    low = max((point for point in points if point[1] <= 1), default=None)
    high = min((point for point in points if point[1] > 1 and (low is None or point[0] > low[0])), default=None)
    if low and high:
        least = max(low[1], 1e-3)
        part = min(max(math.log(aim / least) / math.log(high[1] / least), 0.25), 0.75)
        return None if high[0] < near * low[0] else float(low[0] * (high[0] / low[0]) ** part)
    x, load = low or high or points[0]
    step = min(max((aim / max(load, 1e-3)) ** (1 / power), _LARGEST_STEP**-2), _LARGEST_STEP)
    if low:
        return None if min(step, ends[1] / x) < near**0.5 else float(min(x * step, ends[1]))
    return None if x / ends[0] < near**0.5 else float(max(x * min(step, 1 / near), ends[0]))


def slope(points: Sequence[tuple[float, float]], guess: float) -> float:
    """The ``power`` that the last two points show, for loads that have no noise."""
    if len(points) < 2 or points[-1][0] == points[-2][0]:
        return guess
    across, up = (math.log(new / old) for new, old in zip(points[-1], points[-2], strict=True))
    return min(max(up / across, guess / 10), 2 * guess)
