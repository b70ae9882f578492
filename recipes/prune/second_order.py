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

import torch
from torch import Tensor

ROUNDS = 16  # each costs four matrix products a layer; more of them come closer to the exact least-squares refit
FALLING = 0.7  # the share of the rounds in which the density falls. The rest refit the weights that are left.
RHO = 0.5  # ADMM's penalty, which is of the order of the rescaled factors' mean eigenvalue, 1

Tensors = Mapping[str, Tensor]  # by the name of the layer
# A matrix M as (scale, eigenvalues, eigenvectors): the root of its diagonal, and eigh(M / outer(scale, scale)).
Factor = tuple[Tensor, Tensor, Tensor]
# G, H and the mean of x. For a layer without a bias, H is not centred and the mean is zero.
Curvature = tuple[Factor, Factor, Tensor]


def saliency(weight: Tensor, curvature: Curvature) -> Tensor:
    """The root of the loss from removing each weight with no refit, not even of the bias."""
    (g_scale, _, _), (h_scale, _, _), mean = curvature
    return weight.abs() * torch.outer(g_scale, h_scale.hypot(mean))


class _ADMM:
    """One layer's rescaled ``W``, ``Z`` and ``U``."""

    def __init__(self, weight: Tensor, curvature: Curvature) -> None:
        (self.g_scale, self.g_values, self.g_vectors), (self.h_scale, self.h_values, self.h_vectors), _ = curvature
        self.w = weight * torch.outer(self.g_scale, self.h_scale)
        self.z, self.u = self.w.clone(), torch.zeros_like(self.w)

    def fit(self) -> None:
        """The first step. To save memory, ``u`` then holds F + U until ``project``."""
        change = self.z - self.u - self.w
        if change.any():
            change = self.g_vectors.T @ change @ self.h_vectors
            change *= RHO / (torch.outer(self.g_values, self.h_values) + RHO)
            self.u += self.g_vectors @ change @ self.h_vectors.T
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
        (weight, bias), (_, _, mean) = layers[name], curvature[name]
        pruned = solver.z / torch.outer(solver.g_scale, solver.h_scale)
        if bias is not None:
            bias.add_((weight - pruned) @ mean)  # the mean output stays where it was
        weight.copy_(pruned)
