"""Keep a benchmark's slow steps in the cache folder, so that a rerun takes up where the last one stopped."""

from __future__ import annotations

from pathlib import Path

import datasets
import numpy as np

from recipes import files, machine
from recipes.measure import Predictor

CHUNK = 250  # rows a file


def folder(name: str) -> Path:
    return machine.cache_folder() / "benchmarks" / name


def predictions(name: str, predictor: Predictor, rows: datasets.Dataset) -> np.ndarray:
    """``predictor.predict(rows)``. ``name`` must change when the model or the rows do."""
    paths = {start: folder(name) / f"{start}.npy" for start in range(0, len(rows), CHUNK)}
    for start, path in paths.items():
        if not path.exists():
            outputs = predictor.predict(rows.select(range(start, min(start + CHUNK, len(rows)))))
            with files.staging(path.parent) as staged:
                np.save(staged / path.name, outputs)
    return np.concatenate([np.load(path) for path in paths.values()])
