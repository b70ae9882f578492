"""Tasks that give the model several inputs for one row: windows of a long text, or a query with each passage."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.tasks.base import Task
from recipes.tasks.offsets import locate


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


def encode_whole(tokenizer: Any, *columns: list[Any], **options: Any) -> tuple[Any, list[Any], list[list[int | None]]]:
    """The model's inputs for uncut texts or pairs; each token's characters; and which text of its row each is from."""
    if tokenizer.is_fast:
        texts = [[text if isinstance(text, str) else " ".join(text) for text in column] for column in columns]
        whole = tokenizer(*texts, truncation=False, return_offsets_mapping=True, verbose=False, **options)
        return whole, whole.pop("offset_mapping"), [whole.sequence_ids(row) for row in range(len(texts[0]))]
    rows = [locate(tokenizer, *row) for row in zip(*columns, strict=True)]
    whole = {"input_ids": [row.ids for row in rows], "attention_mask": [[1] * len(row.ids) for row in rows]}
    if options.get("return_token_type_ids", "token_type_ids" in tokenizer.model_input_names):
        whole["token_type_ids"] = [row.type_ids for row in rows]
    return whole, [row.offsets for row in rows], [row.sequence_ids for row in rows]


def overlapping(tokens: range, room: int, stride: int) -> Iterator[range]:
    """Windows of ``room`` tokens that cover all of them. Neighbours share ``stride``, or half a window if less."""
    shared = min(stride, room // 2)
    for start in range(0, max(1, len(tokens) - shared), room - shared):
        yield tokens[start : start + room]
