"""The candidates of the goal ``speed``, and which to try next. It is a small JSON file, so that a search can resume."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipes.goals import journal

MOST_RUNGS = 16
FIRST_SHARE = 0.4  # of the original's time
LARGEST_STEP, SMALLEST_STEP = 0.55, 0.87  # what a rung keeps of its parent's time
WITHIN_REACH = 1.35  # more teaching may bring a strain like this under 1


@dataclass(frozen=True)
class Rung:
    number: int
    share: float  # of the time of the original's layers, by the latency model
    width: int
    heads: list[int]
    units: list[int]
    strain: float  # the expected loss over that allowed; the rung passes at 1 or less
    error: float  # against the tuning rows' labels, or 1
    speed: float  # measured, over that of the unpruned int8 file
    seconds: float  # that the rung took to make and judge

    @property
    def passed(self) -> bool:
        return self.strain <= 1


@dataclass(frozen=True)
class Step:
    parent: Rung | None  # None is the original
    share: float | None  # None is to teach the parent further, in the shape that it has


@dataclass
class Ladder:
    path: Path
    rungs: list[Rung] = field(default_factory=list)

    @classmethod
    def open(cls, path: Path) -> Ladder:
        return cls(path, journal.read(path, Rung))

    def add(self, rung: Rung) -> None:
        self.rungs.append(rung)
        journal.write(self.path, self.rungs)

    @property
    def seconds(self) -> float:
        return sum(rung.seconds for rung in self.rungs)

    def table(self, chosen: Rung | None = None) -> tuple[dict[str, Any], ...]:
        return journal.table(self.rungs, ("width", "heads", "units", "speed", "strain", "seconds"), chosen)

    @property
    def best(self) -> Rung | None:
        """The smallest that passed."""
        return min((r for r in self.rungs if r.passed), key=lambda rung: (rung.share, rung.strain), default=None)

    def next_step(self, last_chance: bool = False) -> Step | None:
        """Down while the rungs pass, and by more if there is room to spare. After a failure, back half way or more."""
        if not self.rungs:
            return Step(None, FIRST_SHARE)
        if len(self.rungs) >= MOST_RUNGS:
            return None
        last, best = self.rungs[-1], self.best
        if last.passed:  # the strain grows about as the inverse square of the share
            share = last.share * min(max(last.strain**0.5, LARGEST_STEP), SMALLEST_STEP)
            hopeless = [rung.share for rung in self.rungs if rung.share < last.share and rung.strain > WITHIN_REACH]
            return Step(last, max(share, (last.share * max(hopeless, default=0)) ** 0.5))
        tries = [rung.strain for rung in self.rungs if rung.share == last.share]
        gain = tries[-2] / tries[-1] if len(tries) > 1 else WITHIN_REACH
        reach = max(gain, 1.1) if not last_chance else min(gain, 1.15) if best else 1  # a last round must not be a bet
        if last.strain <= reach and len(tries) < 4:
            return Step(last, None)
        above = best.share if best else 1.0
        if last.share > 0.93 * above:  # there is no shape between them that is worth a rung
            return self.teaching_step()
        hopeful = min(last.share * (last.strain / WITHIN_REACH) ** 0.5, SMALLEST_STEP * above)
        return Step(best, max((above * last.share) ** 0.5, hopeful))

    def teaching_step(self) -> Step | None:
        """What is left to try without pruning."""
        last = self.rungs[-1]
        return Step(last, None) if 1 < last.strain <= 2 * WITHIN_REACH - 1 and len(self.rungs) < MOST_RUNGS else None
