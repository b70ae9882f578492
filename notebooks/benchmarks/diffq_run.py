"""The long run of the DiffQ benchmark. It is kept in the cache folder once it has ended."""

from __future__ import annotations

import copy
import time
from typing import Any

import datasets
import resumable
import torch

from recipes import files
from recipes.models import Checkpoint
from recipes.quantize import DiffQuantizer, distil_quantized
from recipes.training import Examples

SETTINGS: dict[str, Any] = {"group_size": 0, "init_bits": 6.5, "max_bits": 8, "noise": "uniform", "float16": True}


def sentences(train: datasets.Dataset) -> tuple[datasets.Dataset, datasets.Dataset]:
    """Rows to train on, and 500 to choose settings on. Most of SST-2's training rows are phrases, and are left out."""
    long = [row for row, text in enumerate(train[:]["text"]) if len(text.split()) > 14]
    return train.select(long[500:]), train.select(long[:500])


def trained(dense: Checkpoint, rows: datasets.Dataset, steps: int, penalty: float) -> tuple[DiffQuantizer, float]:
    """The quantizer on its trained model, and the CPU minutes that took."""
    path = resumable.folder("diffq") / f"{steps}-{penalty}.pth"
    quantizer = DiffQuantizer(copy.deepcopy(dense.model), **SETTINGS)
    if not path.exists():
        begun = time.process_time()
        distil_quantized(quantizer, dense.model, Examples.of(dense, rows), steps, penalty=penalty, learning_rate=3e-5)
        result = {"weights": quantizer.model.state_dict(), "minutes": (time.process_time() - begun) / 60}
        with files.staging(path.parent) as staged:
            torch.save(result, staged / path.name)
    saved = torch.load(path, weights_only=True)
    quantizer.model.load_state_dict(saved["weights"])  # the learned bits are among them
    return quantizer, saved["minutes"]
