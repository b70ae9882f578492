"""A masked layer that computes ``x @ W.T`` and its gradients from the nonzero weights alone, to train faster.

A row of ``W @ x.T`` is a weighted sum of a few rows of ``x.T``, which is what ``embedding_bag`` computes. On a CPU its
kernel is faster than ``torch.sparse.mm``. All of this needs hundreds of tokens a call: it is no help to one sentence.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.prune.movement import MaskedLinear

_SPARSE_BELOW = 0.25  # above this density the ordinary product is faster
_BLOCK = 64  # tokens at a time: their features then stay in the core's own cache


class SparseMaskedLinear(MaskedLinear):
    why_unsavable = "it is still being pruned. Call the GradualPruning's finish(), or put it among Trainer's callbacks."

    def __init__(self, layer: nn.Linear, saliency: Tensor | None = None) -> None:
        super().__init__(layer, saliency)
        sparse = 0 < len(self.values) < _SPARSE_BELOW * self.shape.numel()
        self.pattern = Pattern(layer.weight != 0) if sparse else None

    def forward(self, x: Tensor) -> Tensor:
        if self.pattern is None or not x.is_cpu or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        y = SparseProduct.apply(x.flatten(0, -2), self.masked_values(), self.pattern).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


class Pattern:
    """Where a matrix has entries, in CSR format, and the same for its transpose."""

    def __init__(self, mask: Tensor) -> None:
        rows, self.columns = mask.nonzero().int().T.contiguous()
        self.by_column = self.columns.argsort(stable=True)  # puts the entries in the transpose's order
        self.shape, self.rows = mask.shape, rows[self.by_column]
        self.row_starts, self.column_starts = (functional.pad(mask.sum(a).cumsum(0), (1, 0)).int() for a in (1, 0))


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
                torch.sparse.sampled_addmm(total, g.T.contiguous(), block.T.contiguous().T, out=total)
        return for_x, total.values(), None


def _product(x: Tensor, values: Tensor, indices: Tensor, starts: Tensor) -> Tensor:
    result = x.new_empty(len(x), len(starts) - 1)
    for block, out in zip(x.detach().split(_BLOCK), result.split(_BLOCK), strict=True):
        sums = functional.embedding_bag(
            indices, block.T.contiguous(), starts, mode="sum", per_sample_weights=values, include_last_offset=True
        )
        out.copy_(sums.T)
    return result
