"""Entropy coding of a sparse matrix: the gaps between its nonzeros and their values, coded without loss.

Pruned weights are stored as gaps and values, and then entropy-coded, in Han, Mao and Dally, 2016, "Deep Compression".
The coder is range ANS from Duda, 2013, "Asymmetric numeral systems", as the constriction library implements it.

A coder that gives the symbol s the probability p(s) spends -log2 p(s) bits on it, so the work is to model p:

    a value v:        p(v) = count(v) / the number of nonzeros
    a gap of g zeros: p(g) = d * (1 - d)**g, which is geometric, in a block where a share d of the elements is nonzero

``encode`` (1) groups the rows and columns into blocks of fairly even density, (2) lists each block's gaps and values,
and (3) codes them under these models. ``decode`` undoes that.

There are two departures from Deep Compression. Its Huffman codes spend a whole number of bits on a symbol, and ANS
does not. And it has one table of gaps for a layer, but pruning leaves some rows and columns far fuller than others, so
here each block has its own. Values wider than a byte are passed on as they are, and only their gaps are coded.

The models are computed in integers, so that every machine gets the same ones and can decode the stream.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import constriction
import numpy as np

# A gap symbol is one byte. The last one means "255 zeros, and no value yet", so that a gap can have any length.
SKIP = 255
# constriction's probabilities are multiples of 2**-24. Each of the 256 symbols gets one of those, so that it can
# always be coded, and the rest are shared out by the model.
SHARED = 2**24 - 256


def entropy_bits(codes: np.ndarray) -> float:
    """``-sum(count * log2(count / n))`` over the values of n integers: the bound for a coder with one model for all."""
    flat = codes.ravel()
    counts = np.bincount(flat.view(np.uint8)) if flat.itemsize == 1 else np.unique(flat, return_counts=True)[1]
    counts = counts[counts > 0]
    return float(counts @ np.log2(flat.size / counts))


def encode(array: np.ndarray) -> dict[str, np.ndarray]:
    """The arrays from which ``decode`` restores every bit. The last axis is the columns, and all others are the rows.

    They are "levels" (step 1), "blocks" (each block's numbers of nonzeros and of gap symbols), "words" (the coded
    stream), and either "counts" (the model of one-byte values) or "data" (wider values).
    """
    matrix = _bit_patterns(array)

    # 1. The level of a row or column is the bit length of its count of nonzeros, so the counts within a level differ
    # by less than a factor of 2. A block is the rows of one level crossed with the columns of one level.
    nonzero = matrix != 0
    levels = np.frexp(np.concatenate([nonzero.sum(1, np.uint32), nonzero.sum(0, np.uint32)]))[1].astype(np.uint8)
    row_sets, column_sets = _indices_by_level(levels, len(matrix))

    # 2. Each block's values and gaps, in row-major order.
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

    # 3. ANS is a stack, so what the decoder needs first goes in last.
    coder = constriction.stream.stack.AnsCoder()
    for count, gaps, size in reversed(blocks):
        if count:
            coder.encode_reverse(gaps.astype(np.int32), _gap_model(_mean_gap(count, size)))
    if array.itemsize > 1:
        parts["data"] = data.view(array.dtype)
    elif len(data):
        parts["counts"] = np.bincount(data, minlength=256).astype(np.int64)
        coder.encode_reverse(data.astype(np.int32), value_model(parts["counts"]))
    return parts | {"words": coder.get_compressed()}


def decode(parts: Mapping[str, np.ndarray], out: np.ndarray) -> None:
    """Write the array into ``out``, which is contiguous, is all zeros, and has the array's shape and type."""
    matrix = _bit_patterns(out)
    if parts["levels"].shape != (sum(matrix.shape),) or parts["levels"].dtype != np.uint8:
        raise ValueError("there is not one level for each row and column")
    blocks = list(zip(product(*_indices_by_level(parts["levels"], len(matrix))), parts["blocks"].tolist(), strict=True))
    for (rows, columns), (count, symbols) in blocks:
        if not 0 <= count <= symbols <= count + (len(rows) * len(columns) - count) // SKIP:
            raise ValueError(f"a block of {len(rows)} x {len(columns)} declares {count} values in {symbols} symbols")
    total = sum(count for _, (count, _) in blocks)
    coder = constriction.stream.stack.AnsCoder(parts["words"])
    if out.itemsize > 1:
        data = parts["data"].view(matrix.dtype)
    else:
        data = coder.decode(value_model(parts["counts"]), total).astype(np.uint8) if total else matrix.ravel()[:0]
    for (rows, columns), (count, symbols) in blocks:
        if count:
            gaps = coder.decode(_gap_model(_mean_gap(count, len(rows) * len(columns))), symbols)
            has_value = gaps != SKIP
            places = np.cumsum(gaps + has_value, dtype=np.int64)[has_value] - 1
            row = places // len(columns)
            matrix.ravel()[rows[row] * matrix.shape[1] + columns[places - row * len(columns)]] = data[:count]
            data = data[count:]
    if len(data) or not coder.is_empty():
        raise ValueError("the coded stream is longer than the values it declares")


def _bit_patterns(array: np.ndarray) -> np.ndarray:
    """A view as a matrix of unsigned integers, in which -0.0 is a value like any other."""
    return array.reshape(math.prod(array.shape[:-1]), math.prod(array.shape[-1:])).view(f"u{array.itemsize}")


def _indices_by_level(levels: np.ndarray, rows: int) -> list[list[np.ndarray]]:
    """For the rows and then the columns, the indices at each level. Level 0 is all zeros, and needs no block."""
    return [[np.flatnonzero(axis == n) for n in np.unique(axis) if n] for axis in (levels[:rows], levels[rows:])]


def _gap_symbols(places: np.ndarray) -> np.ndarray:
    """The number of zeros before each nonzero. A gap of 600 becomes SKIP, SKIP, 90."""
    gaps = np.diff(places, prepend=-1) - 1
    skips = gaps // SKIP
    symbols = np.full(len(gaps) + skips.sum(), SKIP, np.uint8)
    symbols[np.cumsum(skips + 1) - 1] = gaps - skips * SKIP
    return symbols


def _mean_gap(count: int, size: int) -> int:
    """``(1 - d) / d`` in 256ths, cut to four significant bits so that blocks of like density share a cached model."""
    mean = 256 * (size - count) // count
    spare = max(mean.bit_length() - 4, 0)
    return mean >> spare << spare


@lru_cache(maxsize=256)
def _gap_model(mean_gap: int) -> Any:
    """The geometric distribution: each gap takes the share ``d = 256 / (256 + mean_gap)`` of what shorter ones left."""
    shares, left = [], SHARED
    for _ in range(SKIP):
        shares.append(left * 256 // (256 + mean_gap))
        left -= shares[-1]
    return _categorical([*shares, left])


def value_model(counts: np.ndarray) -> Any:
    """Each byte's observed frequency. Zero takes what rounding down leaves over."""
    if counts.shape != (256,) or counts.dtype != np.int64 or counts.min() < 0:
        raise ValueError("there is not one count for each of the 256 values")
    total = sum(counts.tolist())
    shares = [count * SHARED // total for count in counts[1:].tolist()]
    return _categorical([SHARED - sum(shares), *shares])


def _categorical(shares: list[int]) -> Any:
    """constriction scales its input to sum to ``SHARED`` and adds 1 to each. Ours has that sum, so nothing rounds."""
    return constriction.stream.model.Categorical(np.array(shares, np.float64), perfect=False)
