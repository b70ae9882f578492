"""``x @ W.T`` and its gradients for a matrix with few entries, so that training doesn't pay for the zeros.

A row of ``W @ x.T`` is a weighted sum of a few rows of ``x.T``, which is what ``embedding_bag`` computes. On a CPU its
kernel is faster than ``torch.sparse.mm``. All of this needs hundreds of tokens a call: it is no help to one sentence.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 64  # tokens at a time: their features then stay in the core's own cache


@dataclass(frozen=True)
class Pattern:
    """Where a matrix has entries, in CSR form, and the same for its transpose."""

    shape: tuple[int, int]
    columns: Tensor
    row_starts: Tensor
    rows: Tensor
    column_starts: Tensor
    by_column: Tensor  # puts the entries in the transpose's order

    @classmethod
    def of(cls, mask: Tensor) -> Pattern:
        rows, columns = mask.nonzero().int().T.contiguous()
        by_column = columns.argsort(stable=True)
        row_starts, column_starts = (functional.pad(mask.sum(axis).cumsum(0), (1, 0)).int() for axis in (1, 0))
        return cls((len(mask), mask.shape[1]), columns, row_starts, rows[by_column], column_starts, by_column)


class SparseProduct(torch.autograd.Function):
    """``apply(x, values, pattern)``, for float32 ``x`` of shape (tokens, inputs) and ``values`` in row order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.pattern = pattern
        return _product(x, values.detach(), pattern.columns, pattern.row_starts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, values), pattern = ctx.saved_tensors, ctx.pattern
        for_x = _product(gradient, values.detach()[pattern.by_column], pattern.rows, pattern.column_starts)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Sparse CSR tensor support is in beta")
            total = torch.sparse_csr_tensor(
                pattern.row_starts, pattern.columns, torch.zeros_like(values), pattern.shape, check_invariants=False
            )
            for g, block in zip(gradient.split(4 * _BLOCK), x.split(4 * _BLOCK), strict=True):
                torch.sparse.sampled_addmm(total, _transposed(g), _transposed(block).T, out=total)
        return for_x, total.values(), None


def _product(x: Tensor, values: Tensor, indices: Tensor, starts: Tensor) -> Tensor:
    result = x.new_empty(len(x), len(starts) - 1)
    for block, out in zip(x.detach().split(_BLOCK), result.split(_BLOCK), strict=True):
        sums = functional.embedding_bag(
            indices, _transposed(block), starts, mode="sum", per_sample_weights=values, include_last_offset=True
        )
        out.copy_(sums.T)
    return result


def _transposed(x: Tensor) -> Tensor:
    return x.T.contiguous()
