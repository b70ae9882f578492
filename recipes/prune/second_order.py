"""Prune without training: remove the weights that the task misses least, and refit the rest to make up for them.

This is the problem of Optimal Brain Surgeon (Hassibi and Stork, 1993) and oBERT (Kurtic et al., 2022),

    minimise the sum over layers of trace(G @ D @ H @ D.T), D = Z - W, with few nonzero entries in Z,

solved by ADMM with a falling density, as in Boza (2024), whose loss has ``H`` alone. Each round takes three steps:

    F = argmin trace(G (F - W) H (F - W).T) + rho |F - (Z - U)|^2   dense, faithful, and drawn towards the sparse Z
    Z = the largest entries of F + U                                sparse
    U = U + F - Z                                                   the pull that is still owed

Weights are first put in units in which ``G`` and ``H`` have ones on their diagonals. An entry's size is then the root
of the loss from removing it alone, in any layer, and in the eigenvectors of the two the first step is a division.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from recipes import progress
from recipes.prune.curvature import Curvature
from recipes.prune.selection import cubic_density, encoder_layers, keep_top

ROUNDS = 16
_FALLING = 0.7  # the share of the rounds in which the density falls. The rest only refit.
_RHO = 0.5  # beside a mean curvature of 1


class _Layer:
    def __init__(self, layer: nn.Linear, curvature: Curvature) -> None:
        self.g, self.h = curvature.outputs, curvature.inputs
        self.w = layer.weight.detach() * torch.outer(self.g.units, self.h.units)
        self.z, self.u = self.w.clone(), torch.zeros_like(self.w)

    def fit(self) -> None:
        """The first step. ``u`` then holds F + U, until ``project``."""
        pull = self.z - self.u - self.w
        if pull.any():
            pull = self.g.basis.T @ pull @ self.h.basis
            pull *= _RHO / (torch.outer(self.g.values, self.h.values) + _RHO)
            self.u += self.g.basis @ pull @ self.h.basis.T
        self.u += self.w

    def project(self, keep: Tensor) -> None:
        self.z = torch.where(keep, self.u, 0)
        self.u -= self.z


@torch.no_grad()
def prune_second_order(
    model: nn.Module,
    curvature: Mapping[str, Curvature],
    density: float,
    *,
    scope: str = "global",
    floor: float = 0.0,
    rounds: int = ROUNDS,
) -> None:
    """Prune and refit ``model``, which is changed."""
    linears = encoder_layers(model)
    layers = {name: _Layer(linear, curvature[name]) for name, linear in linears.items()}
    falling = max(1, round(_FALLING * rounds))
    with progress.bar("Pruning and refitting", rounds, "round") as bar:
        for step in range(rounds):
            for layer in layers.values():
                layer.fit()
            if step <= falling + 1:
                now = cubic_density((step + 1) / falling, 1, density)
                keep = keep_top({name: layer.u.abs() for name, layer in layers.items()}, now, scope=scope, floor=floor)
            for name, layer in layers.items():
                layer.project(keep[name])
            bar.update()
    for name, layer in layers.items():
        linear, weight = linears[name], layer.z / torch.outer(layer.g.units, layer.h.units)
        if linear.bias is not None:
            linear.bias.add_((linear.weight - weight) @ curvature[name].mean)  # the mean output stays where it was
        linear.weight.copy_(weight)


def saliency(model: nn.Module, curvature: Mapping[str, Curvature]) -> dict[str, Tensor]:
    """By layer name, the root of the loss from removing each weight with no refit, not even of the bias."""
    scores = {}
    for name, layer in encoder_layers(model).items():
        g, h, mean = curvature[name]
        scores[name] = layer.weight.detach().abs() * torch.outer(g.units, h.units.hypot(mean))
    return scores
