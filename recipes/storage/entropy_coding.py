"""A sparse matrix as the gaps between its nonzeros and their values, coded with ANS (Duda, 2013).

Pruning leaves some rows and columns far fuller than others. So each gets a level, the bit length of its count of
nonzeros, and the rows of one level crossed with the columns of one level make a block of fairly even density. A block's
gaps are coded as geometric at that density. Empty rows and columns have level 0 and belong to no block.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import constriction
import numpy as np
from torch import Tensor

from recipes.errors import InputError
from recipes.storage.csr import as_matrix

SKIP = 255  # the gap symbol for "255 zeros, and no value yet"
SHARED = 2**24 - 256  # each of the 256 symbols has a frequency of 1 in 2**24, and a share of this


def entropy_bytes(codes: Tensor | np.ndarray) -> float:
    """The order-0 entropy of integer codes, zeros included: the least bytes for a coder that knows their counts."""
    array = np.asarray(codes.detach().cpu() if isinstance(codes, Tensor) else codes)
    if array.dtype.kind not in "iub":
        raise InputError(f"The codes are {array.dtype}. Pass integers, such as a QuantizedTensor's .codes.")
    counts = (
        np.bincount(array.ravel().view(np.uint8)) if array.itemsize == 1 else np.unique(array, return_counts=True)[1]
    )
    counts = counts[counts > 0]
    return float(counts @ np.log2(array.size / counts)) / 8


def encode(array: np.ndarray) -> dict[str, np.ndarray]:
    matrix = as_matrix(array)
    kept = matrix != 0
    levels = np.frexp(np.concatenate([kept.sum(1, np.uint32), kept.sum(0, np.uint32)]))[1].astype(np.uint8)
    row_sets, column_sets = _by_level(levels, len(matrix))
    blocks, values = [], [matrix.ravel()[:0]]
    for rows in row_sets:
        band = matrix[rows]
        for columns in column_sets:
            block = band.take(columns, axis=1).ravel()
            places = np.flatnonzero(block != 0)
            values.append(block[places])
            blocks.append((len(places), _gap_symbols(places), block.size))
    data = np.concatenate(values)
    parts = {"levels": levels, "blocks": np.array([(n, len(gaps)) for n, gaps, _ in blocks], np.int64).reshape(-1, 2)}
    coder = constriction.stream.stack.AnsCoder()  # a stack: what goes in last comes out first
    for count, gaps, size in reversed(blocks):
        if count:
            coder.encode_reverse(gaps.astype(np.int32), _gap_model(_mean_gap(count, size)))
    if array.itemsize > 1:
        parts["data"] = data.view(array.dtype)
    elif len(data):
        parts["counts"] = np.bincount(data, minlength=256).astype(np.int64)
        coder.encode_reverse(data.astype(np.int32), _value_model(parts["counts"]))
    return parts | {"words": coder.get_compressed()}


def decode(parts: Mapping[str, np.ndarray], out: np.ndarray) -> None:
    """Fill ``out``, which is all zeros and has the array's shape and type."""
    matrix = as_matrix(out)
    if parts["levels"].shape != (sum(matrix.shape),) or parts["levels"].dtype != np.uint8:
        raise ValueError("there is not one level for each row and column")
    blocks = list(zip(product(*_by_level(parts["levels"], len(matrix))), parts["blocks"].tolist(), strict=True))
    for (rows, columns), (count, symbols) in blocks:
        if not 0 <= count <= symbols <= count + (len(rows) * len(columns) - count) // SKIP:
            raise ValueError(f"a block of {len(rows)} x {len(columns)} declares {count} values in {symbols} symbols")
    total = sum(count for _, (count, _) in blocks)
    coder = constriction.stream.stack.AnsCoder(parts["words"])
    if out.itemsize > 1:
        data = parts["data"].view(matrix.dtype)
    else:
        data = coder.decode(_value_model(parts["counts"]), total).astype(np.uint8) if total else matrix.ravel()[:0]
    for (rows, columns), (count, symbols) in blocks:
        if count:
            gaps = coder.decode(_gap_model(_mean_gap(count, len(rows) * len(columns))), symbols)
            ends = gaps != SKIP
            places = np.cumsum(gaps + ends, dtype=np.int64)[ends] - 1
            row = places // len(columns)
            matrix.ravel()[rows[row] * matrix.shape[1] + columns[places - row * len(columns)]] = data[:count]
            data = data[count:]
    if len(data) or not coder.is_empty():
        raise ValueError("the coded stream is longer than the values it declares")


def _by_level(levels: np.ndarray, rows: int) -> list[list[np.ndarray]]:
    """For the rows and then the columns, the indices at each level above 0 that occurs."""
    return [[np.flatnonzero(axis == n) for n in np.unique(axis) if n] for axis in (levels[:rows], levels[rows:])]


def _gap_symbols(places: np.ndarray) -> np.ndarray:
    gaps = np.diff(places, prepend=-1) - 1
    skips = gaps // SKIP
    symbols = np.full(len(gaps) + skips.sum(), SKIP, np.uint8)
    symbols[np.cumsum(skips + 1) - 1] = gaps - skips * SKIP
    return symbols


def _mean_gap(count: int, size: int) -> int:
    """In 256ths, cut to four significant bits so that blocks share their models."""
    mean = 256 * (size - count) // count
    spare = max(mean.bit_length() - 4, 0)
    return mean >> spare << spare


@lru_cache(maxsize=256)
def _gap_model(mean_gap: int) -> Any:
    shares, left = [], SHARED
    for _ in range(SKIP):
        shares.append(left * 256 // (256 + mean_gap))
        left -= shares[-1]
    return _model([*shares, left])


def _value_model(counts: np.ndarray) -> Any:
    if counts.shape != (256,) or counts.dtype != np.int64 or counts.min() < 0:
        raise ValueError("there is not one count for each of the 256 values")
    total = sum(counts.tolist())
    shares = [count * SHARED // total for count in counts[1:].tolist()]
    return _model([SHARED - sum(shares), *shares])


def _model(shares: list[int]) -> Any:
    """constriction scales its input to sum to ``SHARED`` and adds 1 to each. Ours has that sum, so nothing rounds."""
    return constriction.stream.model.Categorical(np.array(shares, np.float64), perfect=False)
