"""Tasks that read all of a long text, in overlapping windows, where others would cut it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.tasks.base import Task


@dataclass(frozen=True)
class WindowedTask(Task):
    """``encode`` gives an entry for each window, with the number of its ``row``. ``read`` gives each one's logits."""

    @abstractmethod
    def join(
        self, rows: Mapping[str, list[Any]], windows: Mapping[str, list[Any]], logits: Sequence[np.ndarray]
    ) -> np.ndarray:
        """One output for each row, from the logits of all the windows. Those may be padded at the end."""


def overlapping(tokens: range, room: int, stride: int) -> Iterator[range]:
    """Windows of ``room`` tokens that cover all of them. Neighbours share ``stride``, or half a window if less."""
    shared = min(stride, room // 2)
    for start in range(0, max(1, len(tokens) - shared), room - shared):
        yield tokens[start : start + room]
