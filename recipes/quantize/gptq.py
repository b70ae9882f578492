"""GPTQ: round a weight matrix one column at a time, and let the columns that are left make up for each error.

Frantar, Ashkboos, Hoefler and Alistarh (2022), "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers". The two-sided form follows Tseng, Sun and De Sa (2025), "Model-Preserving Adaptive Rounding" (YAQA).

Rounding the weights of ``y = x @ W.T`` to ``Q`` leaves an error ``E = W - Q``, and a squared error in ``y`` of

    trace(E @ H @ E.T)

The Hessian ``H`` is the covariance of ``x`` on a calibration set, with a little damping:

    H = torch.cov(x.T)
    H += 0.01 * H.diagonal().mean() * torch.eye(len(H))

With ``H = R @ R.T`` for an upper triangular ``R``, the best choice for column ``j``, given the ones before it, is

    Q[:, j] = round(W[:, j] + E[:, :j] @ R[:j, j] / R[j, j])

The paper writes this update with the Cholesky factor of the inverse of ``H``. The form here needs no inverse, and gives
the same codes (Chee et al., 2023, QuIP). ``two_sided_gptq`` lowers ``trace(G @ E @ H @ E.T)`` instead, where the Fisher
factor ``G`` is the second moment of the gradient at ``y``, so errors also pass from row to row.

Departures from the papers, most of them because the codes are meant for an entropy coder:
- The columns go in the order of the diagonal of ``H``, largest first, which GPTQ's code calls act-order.
- A step size is given, or chosen for each row, and not a number of bits. The zero point is 0.
- A dead zone can round a few more weights to 0, the cheapest code.
- Errors pass between a few blocks of rows, and not between single rows.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

LARGEST_CODE = 63  # so that no pair of codes can saturate an int8 kernel
DEAD_ZONE = 0.1  # of a step: what is added to the half step within which a weight becomes 0
ROW_BLOCKS = (0, 0.4, 0.7, 0.87, 0.96, 1)  # where the rows are cut; nothing makes up for the last block, so it is small
COLUMN_BLOCK = 128  # the paper's B: errors reach a block of columns in one matrix product, which is quicker


def gptq(
    weight: Tensor, hessian: Tensor, step: float | Tensor, dead_zone: float = 0, largest_code: int = 127
) -> Tensor:
    """The int8 codes for an (outputs, inputs) matrix, which stand for ``codes * step``. The weight is not changed.

    ``step`` is one number, or one for each row. Codes are clipped to ``±largest_code``.
    """
    order, root = ordered_cholesky(hessian)
    values = weight.detach() / torch.as_tensor(step, device=weight.device).reshape(-1, 1)
    codes = round_columns(values[:, order], root, dead_zone, largest_code)
    return codes[:, order.argsort()].to(torch.int8)


def ordered_cholesky(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """An order, from the largest diagonal entry down, and the ``R`` of the Hessian in that order.

    ``R[j, j] ** 2`` is what an error in place ``j`` still costs once the later places have made up for it.
    """
    backwards = hessian.diagonal().argsort(stable=True)
    lower, failed = torch.linalg.cholesky_ex(hessian[backwards][:, backwards])
    if failed:
        raise ValueError("The covariance is not positive definite. Add a hundredth of its mean to its diagonal.")
    return backwards.flip(0), lower.flip(0, 1)


def round_columns(values: Tensor, root: Tensor, dead_zone: float, largest_code: int) -> Tensor:
    """The paper's Algorithm 1, for weights in units of their step size. ``root`` is ``R``."""
    costs = root.diagonal().square()
    # A code other than 0 takes the same bits anywhere, so a column that matters less must be further from 0 to get one.
    zones = (0.5 + (dead_zone * costs.log().mean().exp() / costs).clamp(max=0.5)).tolist()
    # Both are transposed, so that a column is contiguous, and both hold W until the column's turn comes.
    errors, codes = (values.T.clone(memory_format=torch.contiguous_format) for _ in range(2))
    for start in range(0, len(root), COLUMN_BLOCK):
        end = start + COLUMN_BLOCK
        feedback = (root[:end, start:end] / root.diagonal()[start:end]).T.contiguous()  # row j is R[:, j] / R[j, j]
        codes[start:end].addmm_(feedback[:, :start], errors[:start])  # the errors of all earlier blocks
        block_errors = errors[start:end].T
        for j, (code, error) in enumerate(zip(codes[start:end], errors[start:end], strict=True)):
            code.addmv_(block_errors[:, :j], feedback[j, start : start + j])  # those of this block's earlier columns
            torch.round(torch.hardshrink(code, zones[start + j]), out=code)
            error -= code.clamp_(-largest_code, largest_code)
    return codes.T


def two_sided_gptq(weight: Tensor, hessian: Tensor, fisher: Tensor, distortion: float) -> tuple[Tensor, Tensor]:
    """The int8 codes, and a step size for each row. ``fisher`` is ``G``, (outputs, outputs).

    A step size ``s`` leaves a squared error of ``s ** 2 / 12``. Each row gets the one at which rounding a weight adds
    about ``distortion / 12`` to the loss. One more bit then buys the same in every row, which is the best use of bits.
    """
    (columns, h_root), (rows, g_root) = ordered_cholesky(hessian), ordered_cholesky(fisher)
    weight, column_cost = weight[rows][:, columns], h_root.diagonal().square().log().mean().exp()
    codes, errors, steps = torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(len(weight))
    for start, end in pairwise(sorted({round(share * len(weight)) for share in ROW_BLOCKS})):
        own, earlier = g_root[start:end, start:end], g_root[:start, start:end]
        target = weight[start:end] + torch.linalg.solve_triangular(own.T, earlier.T @ errors[:start], upper=False)
        steps[start:end] = step = step_sizes(distortion / (own.square().sum(1) * column_cost), target)
        codes[start:end] = round_columns(target / step[:, None], h_root, DEAD_ZONE, LARGEST_CODE)
        errors[start:end] = weight[start:end] - codes[start:end] * step[:, None]
    return codes[rows.argsort()][:, columns.argsort()].to(torch.int8), steps[rows.argsort()]


def step_sizes(squares: Tensor, weight: Tensor) -> Tensor:
    """For each row, the root of ``squares``, or more if the codes would not reach the row's largest weight.

    Three codes are left spare for the errors that are passed on. The result is rounded up to a power of ``2 ** 0.125``,
    and in its range there are under 256 of those, so a byte can store it.
    """
    steps = torch.maximum(squares.sqrt(), weight.abs().amax(1) / (LARGEST_CODE - 3)).clamp(2**-24, 2**7)
    return 2 ** ((8 * steps.log2()).ceil() / 8)
