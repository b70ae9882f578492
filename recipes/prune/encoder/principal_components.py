"""The directions of the hidden state that matter: those that vary from token to token, and that the outputs depend on.

With ``C`` the state's covariance and ``G = L @ L.T`` the second moment of its gradient, they are ``L @ u`` for the
leading eigenvectors ``u`` of ``L.T @ C @ L``. Control theory knows this as balanced truncation (Moore, 1981).
"""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.prune.encoder.moments import CalibrationStatistics, damped
from recipes.training.cached_teacher import Projection

LENS_WIDTH = 128
NARROW_DAMPING = 0.3
LENS_DAMPING = 0.3
LENS_POWER = 0.25


def leading(covariance: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """The loss from doing without each direction, largest first, and the directions as columns."""
    root = torch.linalg.cholesky(curvature)
    values, vectors = torch.linalg.eigh(root.T @ covariance @ root)
    return values.flip(0).clamp(min=0), root @ vectors.flip(1)


def shared_directions(found: CalibrationStatistics) -> tuple[Tensor, Tensor]:
    """``leading`` for all the layers at once, since the residual connections carry one space through them."""
    covariance, curvature = (
        torch.stack([matrix / matrix.trace().clamp(min=1e-30) for matrix in matrices]).mean(0)
        for matrices in zip(*((state.covariance(), state.curvature()) for state in found.states), strict=True)
    )
    return leading(covariance, damped(curvature, NARROW_DAMPING))


def projections(found: CalibrationStatistics) -> list[Projection]:
    """For each layer, the part of its output that a student is taught, scaled to a mean variance of 1.

    Each direction's variance is the root of its share of the loss. At its full share, the last layers of a classifier
    with two classes would teach one direction alone.
    """
    made = []
    for state in found.states[1:]:
        values, directions = leading(state.covariance(), damped(state.curvature(), LENS_DAMPING))
        values = (values[:LENS_WIDTH] + 1e-6 * values[0]).clamp(min=1e-30)
        spread = (values / values[0]) ** LENS_POWER
        scales = spread / spread.square().mean().sqrt() / values.sqrt()
        made.append(Projection(state.mean(), directions[:, :LENS_WIDTH] * scales))
    return made
