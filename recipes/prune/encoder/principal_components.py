"""Principal components of the hidden state, weighted by how much the outputs depend on them.

With ``C`` the state's covariance and ``G = L @ L.T`` the second moment of its gradient, they are ``L @ u`` for the
leading eigenvectors ``u`` of ``L.T @ C @ L``. Control theory knows this as balanced truncation (Moore, 1981).
"""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.prune.encoder.moments import CalibrationStatistics
from recipes.training.cached_teacher import Projection
from recipes.training.calibration import damped

DISTILLED_COMPONENTS = 128  # of each layer's state, which the teacher caches
_DAMPING = 0.3  # of G


def principal_components(covariance: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """The loss from doing without each component, largest first, and the components as columns."""
    root = torch.linalg.cholesky(curvature)
    values, vectors = torch.linalg.eigh(root.T @ covariance @ root)
    return values.flip(0).clamp(min=0), root @ vectors.flip(1)


def shared_components(found: CalibrationStatistics) -> Tensor:
    """The components of all the layers at once, since the residual connections carry one space through them."""
    covariance, curvature = (
        torch.stack([matrix / matrix.trace().clamp(min=1e-30) for matrix in matrices]).mean(0)
        for matrices in zip(*((state.covariance(), state.curvature()) for state in found.states), strict=True)
    )
    return principal_components(covariance, damped(curvature, _DAMPING))[1]


def projections(found: CalibrationStatistics) -> list[Projection]:
    """For each layer, the components of its output that a student learns, scaled to a mean variance of 1.

    Each component's variance is the root of its share of the loss. At its full share, the last layers of a classifier
    with two classes would pass on one component alone.
    """
    made = []
    for state in found.states[1:]:
        values, components = principal_components(state.covariance(), damped(state.curvature(), _DAMPING))
        values = (values[:DISTILLED_COMPONENTS] + 1e-6 * values[0]).clamp(min=1e-30)
        spread = (values / values[0]) ** 0.25
        scales = spread / spread.square().mean().sqrt() / values.sqrt()
        made.append(Projection(state.mean(), components[:, :DISTILLED_COMPONENTS] * scales))
    return made
