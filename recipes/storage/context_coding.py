"""Entropy coding of a matrix of small integers, with a model that knows each one's row and column.

In a quantized matrix, some rows and some columns have far larger codes than others. One table of frequencies for all
would be a poor guess for each. So every row and every column gets a level, the logarithm of its total magnitude. A
code's expected size is about the product of those two totals, so the sum of its two levels is its *context*, and each
context has a table of its own. The coder is that of ``entropy_coding``.
"""

from __future__ import annotations

from collections.abc import Mapping

import constriction
import numpy as np

from recipes.storage.entropy_coding import value_model

LEVELS_PER_OCTAVE = 3  # finer levels would save less than their tables cost


def encode(codes: np.ndarray) -> dict[str, np.ndarray]:
    """For an int8 matrix: "levels", of the rows and then the columns; "counts", a table for each context; "words"."""
    magnitudes = np.abs(codes).view(np.uint8)
    octaves = [np.log2(magnitudes.sum(axis, np.int64) + 1) for axis in (1, 0)]
    levels = np.concatenate([LEVELS_PER_OCTAVE * (each - each.min()) for each in octaves]).round().astype(np.uint8)
    contexts, coder = _contexts(levels, len(codes)), constriction.stream.stack.AnsCoder()
    counts = np.zeros((int(contexts.max()) + 1, 256), np.int64)
    for context in reversed(range(len(counts))):  # ANS is a stack
        if len(symbols := codes.view(np.uint8)[contexts == context]):
            counts[context] = np.bincount(symbols, minlength=256)
            coder.encode_reverse(symbols.astype(np.int32), value_model(counts[context]))
    return {"levels": levels, "counts": counts, "words": coder.get_compressed()}


def decode(parts: Mapping[str, np.ndarray], out: np.ndarray) -> None:
    """Write the matrix into ``out``, which has its shape and type."""
    levels, counts = parts["levels"], parts["counts"]
    if out.ndim != 2 or out.dtype != np.int8 or levels.shape != (sum(out.shape),) or levels.dtype != np.uint8:
        raise ValueError("it is not an int8 matrix with one level for each row and column")
    contexts, coder = _contexts(levels, len(out)), constriction.stream.stack.AnsCoder(parts["words"])
    sizes = np.bincount(contexts.ravel())
    if counts.ndim != 2 or not np.array_equal(counts.sum(1), sizes):
        raise ValueError("its counts are not those of its contexts")
    symbols = [coder.decode(value_model(table), int(size)) for table, size in zip(counts, sizes, strict=True) if size]
    out.ravel()[contexts.argsort(axis=None, kind="stable")] = np.concatenate(symbols, dtype=np.int8, casting="unsafe")
    if not coder.is_empty():
        raise ValueError("the coded stream is longer than the values it declares")


def _contexts(levels: np.ndarray, rows: int) -> np.ndarray:
    return levels[:rows, None] + levels[rows:]
