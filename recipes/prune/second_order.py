"""Second-order pruning: remove the weights that the loss depends on least, and refit the rest, with no training.

Hassibi and Stork (1993), "Second Order Derivatives for Network Pruning: Optimal Brain Surgeon".
Martens and Grosse (2015), "Optimizing Neural Networks with Kronecker-factored Approximate Curvature" (K-FAC).
Boza (2024), "Fast and Effective Weight Update for Pruned Large Language Models".

For a layer ``y = x @ W.T``, K-FAC approximates the Hessian by two factors: ``H``, the covariance of ``x``, and ``G``,
the second moment of the gradient at ``y``. The problem of Optimal Brain Surgeon is then to find sparse ``Z`` that

    minimise the sum over layers of trace(G @ D @ H @ D.T), where D = Z - W.

ADMM solves it while the density falls. Each round takes three steps:

    F = argmin trace(G (F - W) H (F - W).T) + rho |F - (Z - U)|^2   dense weights, drawn towards the sparse Z
    Z = the largest entries of F + U                                their projection on the sparse matrices
    U = U + F - Z                                                   the dual variable

The weights are first rescaled so that ``G`` and ``H`` have ones on their diagonals. An entry's magnitude is then the
root of the loss from removing it alone, in any layer. In the eigenvectors of the two, the first step is a division.

Departures from Boza: that loss has ``H`` alone, and takes one layer at a time. Here all layers share one threshold.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

ROUNDS = 16  # each costs four matrix products a layer; more of them come closer to the exact least-squares refit
FALLING = 0.7  # the share of the rounds in which the density falls. The rest refit the weights that are left.
RHO = 0.5  # ADMM's penalty, which is of the order of the rescaled factors' mean eigenvalue, 1

Tensors = Mapping[str, Tensor]  # by the name of the layer


class Factor(NamedTuple):
    """``G`` or ``H`` as ``U @ basis @ diag(values) @ basis.T @ U``, with ``U = diag(units)``."""

    units: Tensor  # the diagonal scale: the matrix divided by it on both sides has ones on its diagonal
    values: Tensor  # the eigenvalues of that scaled matrix
    basis: Tensor  # its eigenvectors, as columns


class Curvature(NamedTuple):
    outputs: Factor  # G
    inputs: Factor  # H
    mean: Tensor  # of the inputs, which a bias can absorb. For a layer without one it is zero, and H is not centred.


def factor(matrix: Tensor, floor: float = 0, damping: float = 0) -> Factor:
    """A calibration set misses many directions, and those must not look free. So the diagonal gains ``floor`` times its
    mean, and the eigenvalues move ``damping`` of the way to 1."""
    diagonal = matrix.diagonal().clamp(min=0)
    scale = (diagonal + floor * diagonal.mean() + 1e-20).sqrt()
    scaled = matrix / scale / scale[:, None]
    scaled.diagonal().fill_(1)
    values, basis = torch.linalg.eigh(scaled if matrix.is_cuda else scaled.cpu(), UPLO="U")  # Apple's GPUs have no eigh
    return Factor(scale, ((1 - damping) * values.clamp(min=0) + damping).to(matrix.device), basis.to(matrix.device))


def saliency(weight: Tensor, curvature: Curvature) -> Tensor:
    """The root of the loss from removing each weight with no refit, not even of the bias."""
    return weight.abs() * torch.outer(curvature.outputs.units, curvature.inputs.units.hypot(curvature.mean))


class _ADMM:
    """One layer's rescaled ``W``, ``Z`` and ``U``."""

    def __init__(self, weight: Tensor, curvature: Curvature) -> None:
        self.g, self.h = curvature.outputs, curvature.inputs
        self.w = weight * torch.outer(self.g.units, self.h.units)
        self.z, self.u = self.w.clone(), torch.zeros_like(self.w)

    def fit(self) -> None:
        """The first step. To save memory, ``u`` then holds F + U until ``project``."""
        change = self.z - self.u - self.w
        if change.any():
            change = self.g.basis.T @ change @ self.h.basis
            change *= RHO / (torch.outer(self.g.values, self.h.values) + RHO)
            self.u += self.g.basis @ change @ self.h.basis.T
        self.u += self.w

    def project(self, keep: Tensor) -> None:
        """The second and third steps."""
        self.z = torch.where(keep, self.u, 0)
        self.u -= self.z


def global_threshold(magnitudes: Tensors, density: float) -> Tensors:
    """True at the largest entries of all the layers together."""
    ordered = torch.cat([each.flatten() for each in magnitudes.values()]).sort(descending=True).values
    return {name: each >= ordered[max(0, round(density * len(ordered)) - 1)] for name, each in magnitudes.items()}


@torch.no_grad()
def prune(
    layers: Mapping[str, tuple[Tensor, Tensor | None]],
    curvature: Mapping[str, Curvature],
    density: float,
    rounds: int = ROUNDS,
    select: Callable[[Tensors, float], Tensors] = global_threshold,
    after_round: Callable[[], object] = lambda: None,
) -> None:
    """Prune and refit each layer's (weight, bias) in place, so that ``density`` of all the weights are left."""
    solvers = {name: _ADMM(weight, curvature[name]) for name, (weight, _) in layers.items()}
    falling = max(1, round(FALLING * rounds))
    for step in range(rounds):
        for solver in solvers.values():
            solver.fit()
        if step <= falling + 1:
            now = density + (1 - density) * (1 - min((step + 1) / falling, 1)) ** 3
            keep = select({name: solver.u.abs() for name, solver in solvers.items()}, now)
        for name, solver in solvers.items():
            solver.project(keep[name])
        after_round()
    for name, solver in solvers.items():
        weight, bias = layers[name]
        pruned = solver.z / torch.outer(solver.g.units, solver.h.units)
        if bias is not None:
            bias.add_((weight - pruned) @ curvature[name].mean)  # the mean output stays where it was
        weight.copy_(pruned)
