"""Rounding that makes up for each error with the weights that are still to be rounded (Frantar et al., 2022, GPTQ).

An error ``E`` in the weights of ``y = x @ W.T`` costs about ``trace(G @ E @ H @ E.T)``, with ``H`` the covariance of
``x`` and ``G`` the second moment of the gradient at ``y``. GPTQ passes errors from column to column, by ``H``. Here
they also pass from row to row, by ``G`` (Tseng et al., 2025, YAQA), though only between a few waves of rows.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from recipes.errors import InputError, require_counts

LARGEST_CODE = 63  # so that no pair of codes can saturate an int8 kernel
WAVES = (0, 0.4, 0.7, 0.87, 0.96, 1)  # the rows are cut here; the last have no others to make up for them, so are few
DEAD_ZONE = 0.1  # of a step: what is added to the half step within which a weight becomes 0, the cheapest code
_INT8 = 127
_BLOCK = 128  # columns, between the updates of all the later ones


def gptq(
    weight: Tensor, covariance: Tensor, step: float | Tensor, dead_zone: float = 0, *, largest_code: int | None = None
) -> Tensor:
    """The int8 codes for an (outputs, inputs) matrix, which stand for ``codes * step``.

    ``covariance`` is that of the inputs, and ``step`` is one number or one for each row. Codes are clipped to
    ``±largest_code`` if that is given. Otherwise they have int8's range, and a step too small for it is refused.
    """
    require_counts(largest_code=largest_code)
    if largest_code is not None and largest_code > _INT8:
        raise InputError(f"largest_code={largest_code} doesn't fit in int8. Pass at most {_INT8}.")
    if weight.ndim != 2 or covariance.shape != (weight.shape[1],) * 2:
        raise InputError(f"A weight of {tuple(weight.shape)} doesn't fit a covariance of {tuple(covariance.shape)}.")
    steps = torch.as_tensor(step, dtype=torch.float32).reshape(-1, 1)
    if len(steps) not in (1, len(weight)) or not (steps > 0).all():
        raise InputError("Pass one positive step, or one for each row of the weight.")
    values = weight.detach().float() / steps
    if not values.isfinite().all():
        raise InputError("The weight has values that are not finite. Use a checkpoint from before it diverged.")
    if largest_code is None and (values.round().abs() > _INT8).any():
        raise InputError(
            f"This step needs codes up to {float(values.abs().max()):.0f}, and int8 ends at {_INT8}. "
            "Pass a larger step, or largest_code to clip them."
        )
    order, root = factor(covariance.float())
    codes = round_columns(values[:, order], root, dead_zone, int(largest_code or _INT8))
    return codes[:, order.argsort()].to(torch.int8)


def factor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """An order, from the most sensitive down, and the upper triangular ``R`` with ``R @ R.T`` the matrix in that order.

    ``R[j, j] ** 2`` is what an error in place ``j`` still costs once the later places have made up for it.
    """
    backwards = matrix.diagonal().argsort(stable=True)
    lower, failed = torch.linalg.cholesky_ex(matrix[backwards][:, backwards])
    if failed:
        raise InputError("The covariance is not positive definite. Add a hundredth of its mean to its diagonal.")
    return backwards.flip(0), lower.flip(0, 1)


def round_columns(values: Tensor, root: Tensor, dead_zone: float, largest_code: int = LARGEST_CODE) -> Tensor:
    """Whole numbers near ``values``, whose columns are in the order of ``factor``."""
    costs = root.diagonal().square()
    # A code other than 0 takes the same bits anywhere, so a column that matters less must be further from 0 to get one.
    zones = (0.5 + (dead_zone * costs.log().mean().exp() / costs).clamp(max=0.5)).tolist()
    errors, targets = values.T.clone(memory_format=torch.contiguous_format), values.T.contiguous().clone()
    for start in range(0, len(root), _BLOCK):
        end = start + _BLOCK
        passed = (root[:end, start:end] / root.diagonal()[start:end]).T.contiguous()
        targets[start:end].addmm_(passed[:, :start], errors[:start])
        within = errors[start:end].T
        for j, (target, error) in enumerate(zip(targets[start:end], errors[start:end], strict=True)):
            target.addmv_(within[:, :j], passed[j, start : start + j])
            torch.round(torch.hardshrink(target, zones[start + j]), out=target)
            error -= target.clamp_(-largest_code, largest_code)
    return targets.T


def round_both_ways(weight: Tensor, inputs: Tensor, outputs: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Codes, and a step for each row at which one more bit buys the same everywhere.

    ``inputs`` is ``H`` and ``outputs`` is ``G``. Each weight's rounding costs about ``level / 12``.
    """
    (columns, across), (rows, down) = factor(inputs), factor(outputs)
    weight, typical = weight[rows][:, columns], across.diagonal().square().log().mean().exp()
    codes, errors, steps = torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros(len(weight))
    for start, end in pairwise(sorted({round(share * len(weight)) for share in WAVES})):
        own, earlier = down[start:end, start:end], down[:start, start:end]
        wanted = weight[start:end] + torch.linalg.solve_triangular(own.T, earlier.T @ errors[:start], upper=False)
        steps[start:end] = step = usable_steps(level / (own.square().sum(1) * typical), wanted)
        codes[start:end] = round_columns(wanted / step[:, None], across, DEAD_ZONE)
        errors[start:end] = weight[start:end] - codes[start:end] * step[:, None]
    return codes[rows.argsort()][:, columns.argsort()].to(torch.int8), steps[rows.argsort()]


def usable_steps(squares: Tensor, values: Tensor) -> Tensor:
    """The roots of ``squares``, raised to where the codes reach each row's values, and to a power of ``2 ** 0.125``."""
    steps = torch.maximum(squares.sqrt(), values.abs().amax(1) / (LARGEST_CODE - 3)).clamp(2**-24, 2**7)
    return 2 ** ((8 * steps.log2()).ceil() / 8)
