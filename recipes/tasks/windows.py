"""Tasks that give the model several inputs for one row: windows of a long text, or a query with each passage."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.errors import InputError
from recipes.tasks.base import Task


@dataclass(frozen=True)
class WindowedTask(Task):
    """``encode`` gives an entry for each window, with the number of its ``row``. ``read`` gives each one's logits."""

    @abstractmethod
    def join(
        self, rows: Mapping[str, list[Any]], windows: Mapping[str, list[Any]], logits: Sequence[np.ndarray]
    ) -> np.ndarray:
        """One output for each row, from the logits of all the windows. Those may be padded at the end."""

    def _padded(self, windows: dict[str, list[Any]], tokenizer: Any, padding: Any, max_length: int) -> Any:
        return tokenizer.pad(windows, padding, max_length, padding_side="right", verbose=False) if padding else windows


def require_offsets(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        raise InputError(
            f"A {type(tokenizer).__name__} gives no character offsets, so its tokens can't be found in the text. "
            "Pass a tokenizer that has a tokenizer.json."
        )


def overlapping(tokens: range, room: int, stride: int) -> Iterator[range]:
    """Windows of ``room`` tokens that cover all of them. Neighbours share ``stride``, or half a window if less."""
    shared = min(stride, room // 2)
    for start in range(0, max(1, len(tokens) - shared), room - shared):
        yield tokens[start : start + room]
