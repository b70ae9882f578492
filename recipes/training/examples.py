"""Rows of data as a model's inputs, for training or calibration that needs no labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
from torch import Tensor

from recipes import progress
from recipes.models import Checkpoint, head_of, input_names
from recipes.tasks import find_task, trainable_task

_TOKENS_A_BATCH = 1024


@dataclass(frozen=True)
class Examples:
    """Unpadded token ids, one entry for each row, or for each window of a long one."""

    inputs: datasets.Dataset
    outputs: Sequence[str]  # the names of the logits that the task reads
    tokenizer: Any = field(repr=False)

    @classmethod
    @progress.waiting("Tokenizing")
    def of(cls, checkpoint: Checkpoint, rows: datasets.Dataset, max_length: int | None = None) -> Examples:
        model, tokenizer = checkpoint.model, checkpoint.tokenizer
        rows = rows.select_columns([name for name in rows.column_names if name != "label"])
        task = find_task(model.config, rows, head=head_of(model), task=trainable_task(checkpoint))
        names, limit = input_names(model, tokenizer), task.token_limit(model.config, tokenizer, max_length)
        wanted = {"return_attention_mask": True, "return_token_type_ids": "token_type_ids" in names}
        chunks = (task.encode(chunk, tokenizer, limit, **wanted) for chunk in rows.iter(4096))
        parts = [datasets.Dataset.from_dict({name: chunk[name] for name in names}) for chunk in chunks]
        return cls(datasets.concatenate_datasets(parts), task.logits, tokenizer)

    def lengths(self) -> np.ndarray:
        return self.inputs.data["input_ids"].combine_chunks().value_lengths().to_numpy()

    def sample(self, tokens: int, seed: int = 0) -> Iterator[dict[str, Tensor]]:
        """Padded batches of like length, with about this many tokens in all. Long rows are likelier to be drawn."""
        lengths = self.lengths()
        order = np.argsort(np.random.default_rng(seed).exponential(1 / lengths))
        chosen = order[: np.searchsorted(lengths[order].cumsum(), tokens) + 1]
        chosen = chosen[np.argsort(-lengths[chosen], kind="stable")]
        while len(chosen):
            batch, chosen = np.split(chosen, [max(1, _TOKENS_A_BATCH // lengths[chosen[0]])])
            yield dict(self.tokenizer.pad(self.inputs[batch.tolist()], return_tensors="pt"))
