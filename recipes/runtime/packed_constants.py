"""Store a graph's constants in few bytes, with standard operators that unpack them. Nothing is lost.

Those operators read no input, so a runtime computes them once, on loading, which is called constant folding. From then
on the graph is an ordinary int8 one.

Most codes of a small model are -1, 0 or 1, but a few reach 63, so no one width suits them all. They are stored in
streams of 1, 2 or 4 bits. A stream of ``w`` bits has a value for each of the ``2**w - 1`` smallest codes that are left,
and one *escape*, which says that the code is in the next stream:

    codes        0   1  -3   0  -1   9   0   0
    2 bits       0   1  esc  0  -1  esc  0   0
    next stream         -3           9

A byte then holds whole codes of one kind, so the Huffman codes of gzip or brotli come close to the entropy. Both fit
their tables to each stretch of a file, so the rows are stored in the order of their magnitude.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto, helper

if TYPE_CHECKING:
    from recipes.runtime.graph import Graph

FEWEST_VALUES = 256  # a smaller constant takes fewer bytes than the nodes that would unpack it
_STREAM_BYTES = 600  # about what the nodes of one more stream take
_SORTED_FROM = 128  # columns; a shorter row gains less from its place than its index costs
_ESCAPE_BITS = 1  # what an escape is charged, since its position takes eight bytes of memory while the file loads
_BY_MAGNITUDE = np.array(sorted(range(-128, 128), key=lambda code: (abs(code), -code)), np.int8)  # 0, 1, -1, 2, ...
_RANKS = _BY_MAGNITUDE.view(np.uint8).argsort().astype(np.uint8)  # the place in that order of each byte


def packed(g: Graph, array: np.ndarray) -> str | None:
    """Add nodes that give this array, and return the name of their result. None if it is best stored as it is."""
    if array.size < FEWEST_VALUES:
        return None
    if array.dtype == np.int8 and array.ndim == 2:
        return _matrix(g, array)
    if array.dtype != np.float32:
        return None
    values, places = np.unique(array.view(np.int32), return_inverse=True)
    if len(values) <= min(256, array.size // 8):  # as the scales of the goal size are
        return _looked_up(g, g.plain(values.view(np.float32)), places.reshape(array.shape).astype(np.uint8))
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    return g.op("Cast", g.plain(half), to=TensorProto.FLOAT) if np.array_equal(half, array) else None


def _matrix(g: Graph, codes: np.ndarray) -> str:
    """SmoothQuant has multiplied some rows by a power of two, which would make their codes rare ones."""
    ored = np.bitwise_or.reduce(codes, axis=1, keepdims=True)
    factors = (ored & -ored).clip(min=1)
    if len(rows := np.flatnonzero(factors > 1)) < len(codes) / 50:
        return _sorted(g, codes)
    divided, places = _sorted(g, codes // factors), g.plain(rows[:, None].astype(np.int64))
    product = g.op("Cast", g.op("GatherND", divided, places), to=TensorProto.FLOAT)
    product = g.op("Mul", product, g.constant(factors[rows].astype(np.float32)))
    return g.op("ScatterND", divided, places, g.op("Cast", product, to=TensorProto.INT8))


def _sorted(g: Graph, codes: np.ndarray) -> str:
    """Along the axis whose lines differ most in magnitude."""
    magnitudes = np.abs(codes).view(np.uint8)
    totals = [magnitudes.sum(1 - axis, np.int64) for axis in (0, 1)]
    axis = max((0, 1), key=lambda axis: totals[axis].std() / (totals[axis].mean() + 1e-9))
    lines = codes.T if axis else codes
    order = (4 * np.log2(totals[axis] + 1)).round().argsort(kind="stable")
    if is_sorted := lines.shape[1] >= _SORTED_FROM and len(lines) <= 2**16:
        lines = lines[order]
    found = g.op("Reshape", _streams(g, _RANKS[lines.view(np.uint8)].ravel()), g.ints(list(lines.shape)))
    found = _looked_up(g, found, order.argsort().astype(np.uint16)) if is_sorted else found
    return g.op("Transpose", found) if axis else found


def _streams(g: Graph, ranks: np.ndarray, first: int = 0) -> str:
    """The codes as one row. ``ranks`` are their places in the order of magnitude, and none is under ``first``."""
    bits = _best_width(np.bincount(ranks, minlength=256), first)
    if bits == 8:
        return g.plain(_BY_MAGNITUDE[ranks][None])
    escape, shifts = 2**bits - 1, np.arange(0, 8, bits, dtype=np.uint8)
    digits = np.pad(np.minimum(ranks - first, escape), (0, -len(ranks) % len(shifts)))
    stream = np.bitwise_or.reduce(digits.reshape(-1, len(shifts)) << shifts, axis=1)
    # One Gather unpacks the stream, from a table of what each of the 256 bytes holds.
    stream, held = g.op("Cast", g.plain(stream), to=TensorProto.INT32), np.arange(256)[:, None] >> shifts & escape
    table = g.plain(_BY_MAGNITUDE[first + held], f"codes.{bits}.{first}")
    codes = g.op("Reshape", g.op("Gather", table, stream), g.ints([1, -1]))
    if len(digits) > len(ranks):
        codes = g.op("Slice", codes, g.ints([0]), g.ints([len(ranks)]), g.ints([1]))
    if not len(rest := ranks[ranks >= first + escape]):
        return codes
    escaped = g.op("Gather", g.plain(held == escape, f"escapes.{bits}"), stream)
    places = g.op("NonZero", g.op("Reshape", escaped, g.ints([-1])))
    # ONNX Runtime folds a node only if it knows how large the result will be.
    g.proto.graph.value_info.append(helper.make_tensor_value_info(places, TensorProto.INT64, [1, len(rest)]))
    return g.op("ScatterElements", codes, places, _streams(g, rest, first + escape), axis=1)


def _best_width(counts: np.ndarray, first: int) -> int:
    """The width of the next stream that makes all of them together shortest."""
    left = counts[::-1].cumsum()[::-1].tolist()

    @cache
    def shortest(first: int) -> tuple[float, int]:
        if not left[first]:
            return 0, 8
        options = [(float(left[first]), 8)]
        for bits in (bits for bits in (1, 2, 4) if first + 2**bits < len(left)):
            own = _STREAM_BYTES + (left[first] * bits + left[first + 2**bits - 1] * _ESCAPE_BITS) / 8
            options.append((own + shortest(first + 2**bits - 1)[0], bits))
        return min(options)

    return shortest(first)[1]


def _looked_up(g: Graph, table: str, places: np.ndarray) -> str:
    return g.op("Gather", table, g.op("Cast", g.plain(places), to=TensorProto.INT32))
