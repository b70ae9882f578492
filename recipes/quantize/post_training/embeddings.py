"""An embedding table, ready to be rounded at any level: a few directions, and coarser steps for rare tokens.

An error ``e`` in the row of a token costs ``share * e @ G @ e``. In coordinates where ``G`` is the identity and the
table's columns are uncorrelated, errors don't interact, so plain rounding is enough. Most of those columns are smaller
than a step, round to zero, and need not be stored at all.
"""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.quantize.gptq import DEAD_ZONE, LARGEST_CODE, gptq, usable_steps
from recipes.quantize.post_training.linear import by_rows
from recipes.tensor import LowRank
from recipes.training.calibration import damped

UNSEEN = 0.25  # of the mean count, added to each: a token that the text lacks will come in other text
FLATTENING = 0.75  # the power of the count: a frequent token matters less each time
DAMPING = 0.1
_BASIS_BITS, _BIT = 6, 0.115  # of an entry of the basis; and what a bit is worth, over the level: 2 ln 2 / 12


class Table:
    def __init__(self, weight: Tensor, curvature: Tensor, counts: Tensor) -> None:
        """``curvature`` is ``G`` at the embeddings, and ``counts`` says how often each row is read."""
        shares = (counts + UNSEEN * counts.mean()) ** FLATTENING
        self.shares = (shares / shares.sum())[:, None]
        self.centre = (weight.detach() * self.shares).sum(0).half().float()
        self.root = torch.linalg.cholesky(damped(curvature, DAMPING))
        self.rows = (weight.detach() - self.centre) @ self.root
        self.directions = torch.linalg.eigh(self.rows.T @ (self.rows * self.shares)).eigenvectors.flip(1)

    def at(self, level: float) -> LowRank:
        gains = (self.rows @ self.directions).square_().mul_(self.shares).sub_(level / 2).clamp_(min=0).sum(0)
        rank = max(1, int((gains > _BIT * level * _BASIS_BITS * len(self.root)).sum()))
        basis = torch.linalg.solve_triangular(self.root.T, self.directions[:, :rank], upper=True).T
        unit = basis.abs().max() / (LARGEST_CODE - 3)
        basis = gptq(basis, self.root @ self.root.T, unit, largest_code=LARGEST_CODE).float()
        # The rows are fitted to the basis as it is stored, so that its own rounding costs next to nothing.
        mix = self.rows @ torch.linalg.pinv(basis @ self.root)
        steps = usable_steps(level * unit**2 / self.shares[:, 0], mix)
        codes = torch.hardshrink(mix / steps[:, None], 0.5 + DEAD_ZONE).round().clamp(-LARGEST_CODE, LARGEST_CODE)
        return LowRank(by_rows(codes.to(torch.int8), steps), basis.to(torch.int8), self.centre)
