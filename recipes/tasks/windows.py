"""Tasks that give the model several inputs for one row: windows of a long text, or a query with each passage."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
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


def encode_windows(
    tokenizer: Any, columns: list[list[Any]], max_length: int, stride: int, question_tokens: int = 0, **options: Any
) -> Any:
    """Cut the texts in the last column into windows. If there is a column of questions too, each window has its own.

    Gives lists with an entry for each window: the model's inputs, padded at the end if at all, and these.

    - ``row``: the window's row.
    - ``text_start``: the position of its first token of the text, in the window and in the whole text.
    - ``offsets``: the characters of that token and of the text's later ones.
    - ``question_cut``: whether the question was cut, at ``question_tokens`` or at half of the window.
    """
    padding, last = options.pop("padding", False), len(columns) - 1
    # The tokenizer's own windows can't cut the question too, and fail if it leaves less room than the stride.
    whole, offsets, sequences = _encode_whole(tokenizer, columns, **options)
    windows: dict[str, list[Any]] = defaultdict(list)
    for row, parts in enumerate(sequences):
        first = parts.index(last) if last in parts else len(parts)
        text, room = range(first, first + parts.count(last)), max_length - parts.count(None)
        question = [i for i in range(first) if parts[i] is not None]
        cut = set(question[min(question_tokens, room // 2) :])
        before = [i for i in range(first) if i not in cut]
        for window in overlapping(text, room - len(question) + len(cut), stride):
            for name, values in whole.items():
                windows[name].append([values[row][i] for i in (*before, *window, *range(text.stop, len(parts)))])
            windows["row"].append(row)
            windows["text_start"].append((len(before), window.start - first))
            windows["offsets"].append(offsets[row][window.start : window.stop])
            windows["question_cut"].append(bool(cut))
    found = dict(windows)
    return tokenizer.pad(found, padding, max_length, padding_side="right", verbose=False) if padding else found


def window_notes(task: Task, rows: datasets.Dataset, tokenizer: Any, max_length: int, noun: str) -> list[str]:
    """What the report should say about rows that don't fit one window. ``noun`` is what the task calls its texts."""
    split = cut = 0
    for chunk in rows.iter(1024):
        windows = task.encode(chunk, tokenizer, max_length)
        split += int((np.bincount(windows["row"]) > 1).sum())
        cut += len(np.unique(np.compress(windows["question_cut"], windows["row"])))
    counts = {
        f"{noun} don't fit in {max_length} tokens, and are read in overlapping windows": split,
        "questions are too long to leave room for the context, and are cut": cut,
    }
    return [f"{count:,} of {len(rows):,} {what}." for what, count in counts.items() if count]


def _encode_whole(tokenizer: Any, columns: list[list[Any]], **options: Any) -> tuple[Any, list[Any], list[list[Any]]]:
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
