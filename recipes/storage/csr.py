"""Compressed sparse rows, as SciPy has them. "Zero" means that every bit is, so -0.0 is stored like any other value."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np


def as_matrix(array: np.ndarray) -> np.ndarray:
    """A view of the bit patterns as unsigned integers, with the last axis for columns and all others for rows."""
    return array.reshape(math.prod(array.shape[:-1]), math.prod(array.shape[-1:])).view(f"u{array.itemsize}")


def encode(array: np.ndarray) -> dict[str, np.ndarray]:
    matrix = as_matrix(array)
    rows, columns = matrix.shape
    places = np.flatnonzero(matrix != 0)
    return {
        "data": matrix.ravel()[places].view(array.dtype),
        "indices": (places % columns).astype(np.uint16 if columns <= 2**16 else _wide(columns)),
        "indptr": np.searchsorted(places, np.arange(rows + 1) * columns).astype(_wide(len(places))),
    }


def decode(parts: Mapping[str, np.ndarray], out: np.ndarray) -> None:
    """Fill ``out``, which is all zeros and has the array's shape and type."""
    matrix = as_matrix(out)
    rows, columns = matrix.shape
    data, indices, indptr = parts["data"], *(parts[p].astype(np.int64, casting="safe") for p in ("indices", "indptr"))
    if data.dtype != out.dtype or data.ndim != 1 or indices.shape != data.shape or indptr.shape != (rows + 1,):
        raise ValueError("the types or lengths of data, indices and indptr disagree")
    if indptr[0] != 0 or indptr[-1] != len(data) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError("indptr does not rise from 0 to the number of values")
    places = np.repeat(np.arange(rows) * columns, np.diff(indptr)) + indices
    if ((indices < 0) | (indices >= columns)).any() or (np.diff(places) <= 0).any():
        raise ValueError("the column indices are out of range or out of order")
    matrix.ravel()[places] = data.view(matrix.dtype)


def _wide(largest: int) -> type:
    return np.int32 if largest < 2**31 else np.int64
