"""Quantize one matrix: a linear layer's weight, or an embedding table.

Both quantizers take a ``distortion``: rounding one weight may add about a twelfth of it to the loss. Giving every
matrix the same one spends the bits where they matter most.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from recipes.errors import InputError, require_counts
from recipes.quantize import gptq as method
from recipes.quantize.gptq import DEAD_ZONE, LARGEST_CODE, step_sizes, two_sided_gptq
from recipes.tensor import LowRank, QuantizedTensor
from recipes.training.calibration import Moments, damped

HESSIAN_DAMPING, FISHER_DAMPING = 0.03, 0.1
FEW_TOKENS_DAMPING = 0.25  # more of both, times a matrix's dimensions over the tokens that it was measured on
PSEUDOCOUNT = 0.25  # of the mean count, added to each: a token that the calibration set lacks will come in other text
COUNT_POWER = 0.75  # a frequent token matters less each time
_BASIS_BITS, _BIT = 6, 0.115  # of an entry of the basis; and what a bit is worth, over the distortion: 2 ln 2 / 12
_INT8 = 127


def gptq(
    weight: Tensor, covariance: Tensor, step: float | Tensor, dead_zone: float = 0, *, largest_code: int | None = None
) -> Tensor:
    """The int8 codes for an (outputs, inputs) matrix, which stand for ``codes * step``.

    ``covariance`` is that of the inputs, and ``step`` is one number or one for each row. Codes are clipped to
    ``±largest_code`` if that is given. Otherwise they have int8's range, and a step too small for it is refused.
    This checks the arguments, and ``recipes.quantize.gptq`` has the method.
    """
    require_counts(largest_code=largest_code)
    if largest_code is not None and largest_code > _INT8:
        raise InputError(f"largest_code={largest_code} doesn't fit in int8. Pass at most {_INT8}.")
    if weight.ndim != 2 or covariance.shape != (weight.shape[1],) * 2:
        raise InputError(f"A weight of {tuple(weight.shape)} doesn't fit a covariance of {tuple(covariance.shape)}.")
    weight, steps = weight.detach().float(), torch.as_tensor(step, dtype=torch.float32).reshape(-1, 1)
    if len(steps) not in (1, len(weight)) or not (steps > 0).all():
        raise InputError("Pass one positive step, or one for each row of the weight.")
    if not (values := weight / steps).isfinite().all():
        raise InputError("The weight has values that are not finite. Use a checkpoint from before it diverged.")
    if largest_code is None and (values.round().abs() > _INT8).any():
        raise InputError(
            f"This step needs codes up to {float(values.abs().max()):.0f}, and int8 ends at {_INT8}. "
            "Pass a larger step, or largest_code to clip them."
        )
    try:
        return method.gptq(weight, covariance.float(), steps, dead_zone, int(largest_code or _INT8))
    except ValueError as error:
        raise InputError(str(error)) from None


class LinearQuantizer:
    """Two-sided GPTQ for one linear layer."""

    def __init__(self, layer: nn.Linear, moments: Moments) -> None:
        extra = FEW_TOKENS_DAMPING / moments.tokens
        self.weight, self.mean = layer.weight.detach(), moments.mean()
        # Both factors are scaled to a determinant of 1, and their sizes go into the sensitivity.
        self.hessian, h_size = _normalised(damped(moments.covariance(), HESSIAN_DAMPING + extra * layer.in_features))
        self.fisher, g_size = _normalised(damped(moments.curvature(), FISHER_DAMPING + extra * layer.out_features))
        self.variance = max(float(self.weight.square().mean()), 1e-20)
        self.sensitivity = self.variance * h_size * g_size  # the distortion at which a step is as large as a weight

    def at(self, distortion: float) -> QuantizedTensor:
        relative = min(distortion / self.sensitivity, 1e12)
        # Errors that are passed on make the later codes larger, and large codes cost bits. A ridge passes on less.
        ridge = math.sqrt(1 + relative / 12) - 1
        hessian, fisher = (each + ridge * torch.eye(len(each)) for each in (self.hessian, self.fisher))
        return by_rows(*two_sided_gptq(self.weight, hessian, fisher, relative * self.variance))


class EmbeddingQuantizer:
    """Keeps a table's leading principal components, with a larger step size for a rarer token.

    An error ``e`` in the row of a token costs ``frequency * e @ G @ e``. In coordinates where ``G`` is the identity and
    the table's columns are uncorrelated, errors don't interact, so rounding to nearest is enough. Most of those columns
    are smaller than a step, round to zero, and need not be stored at all.
    """

    def __init__(self, weight: Tensor, fisher: Tensor, counts: Tensor) -> None:
        """``fisher`` is ``G`` at the embeddings, and ``counts`` says how often each row is read."""
        counts = (counts + PSEUDOCOUNT * counts.mean()) ** COUNT_POWER
        self.frequencies = (counts / counts.sum())[:, None]
        self.centre = (weight.detach() * self.frequencies).sum(0).half().float()
        self.root = torch.linalg.cholesky(damped(fisher, FISHER_DAMPING))
        self.rows = (weight.detach() - self.centre) @ self.root
        self.components = torch.linalg.eigh(self.rows.T @ (self.rows * self.frequencies)).eigenvectors.flip(1)

    def at(self, distortion: float) -> LowRank:
        # A component is kept if the loss that it saves pays for the bits of its row in the basis.
        saved = (self.rows @ self.components).square_().mul_(self.frequencies).sub_(distortion / 2).clamp_(min=0).sum(0)
        rank = max(1, int((saved > _BIT * distortion * _BASIS_BITS * len(self.root)).sum()))
        basis = torch.linalg.solve_triangular(self.root.T, self.components[:, :rank], upper=True).T
        basis_step = basis.abs().max() / (LARGEST_CODE - 3)
        basis = gptq(basis, self.root @ self.root.T, basis_step, largest_code=LARGEST_CODE)
        # The rows are fitted to the basis as it is stored, so that its own rounding costs next to nothing.
        mix = self.rows @ torch.linalg.pinv(basis.float() @ self.root)
        steps = step_sizes(distortion * basis_step**2 / self.frequencies[:, 0], mix)
        codes = torch.hardshrink(mix / steps[:, None], 0.5 + DEAD_ZONE).round().clamp(-LARGEST_CODE, LARGEST_CODE)
        return LowRank(by_rows(codes.to(torch.int8), steps), basis, self.centre)


def by_rows(codes: Tensor, steps: Tensor) -> QuantizedTensor:
    """A per-channel quantized tensor, with each different step size listed once. There may be 256."""
    scale, index = steps.unique(return_inverse=True)
    bits = int(codes.abs().max()).bit_length() + 1
    return QuantizedTensor(codes, scale, torch.zeros_like(scale).int(), codes.shape[1], bits, index.to(torch.uint8))


def _normalised(matrix: Tensor) -> tuple[Tensor, float]:
    """The matrix over the geometric mean of its eigenvalues, and that mean."""
    root, failed = torch.linalg.cholesky_ex(matrix)
    if failed:  # the inputs hardly vary, and what was measured is float32's noise
        matrix = torch.diag(matrix.diagonal().abs() + 1e-20)
        root = matrix.sqrt()
    size = math.exp(2 * float(root.diagonal().log().mean()))
    return matrix / size, size
