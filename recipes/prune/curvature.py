"""The two K-FAC factors of each linear layer of any encoder, as the eigenvectors that second-order pruning needs.

``training.calibration`` says what the Hessian ``H`` and the Fisher factor ``G`` are, and measures them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes import progress
from recipes.prune.selection import encoder_layers
from recipes.training.calibration import ForwardPass, Moments, calibrate
from recipes.training.distillation import task_logits


class Factor(NamedTuple):
    """``G`` or ``H`` as ``U @ basis @ diag(values) @ basis.T @ U``, with ``U = diag(units)``."""

    units: Tensor  # the diagonal scale: the matrix divided by it on both sides has ones on its diagonal
    values: Tensor  # the eigenvalues of that scaled matrix
    basis: Tensor  # its eigenvectors, as columns


class Curvature(NamedTuple):
    outputs: Factor  # G
    inputs: Factor  # H
    mean: Tensor  # of the inputs, which a bias can absorb; zero for a layer without one


def measure_curvature(
    model: Any, batches: Iterable[Mapping[str, Tensor]], outputs: Sequence[str] = ("logits",), seed: int = 0
) -> dict[str, Curvature]:
    """By layer name, for a transformers model in eval mode on any device. ``batches`` are the calibration set."""
    layers = encoder_layers(model)

    def forward(batch: Mapping[str, Tensor]) -> ForwardPass:
        inputs = {name: value.to(model.device) for name, value in batch.items()}
        logits = task_logits(model(**inputs, return_dict=True), outputs, mask := inputs["attention_mask"])
        bar.update(int(mask.sum()))
        return ForwardPass(torch.stack(logits, dim=1) if len(logits) > 1 else logits[0], mask.bool())

    with progress.bar("Collecting calibration statistics", None, "token") as bar:
        moments, _ = calibrate(model, batches, forward, layers.values(), seed)
    with progress.waiting("Factoring the Hessians"):
        return {name: _curvature(layer, moments.pop(layer, None)) for name, layer in layers.items()}


def _curvature(layer: nn.Linear, moments: Moments | None) -> Curvature:
    moments = moments or Moments(layer.in_features, layer.out_features)  # the model may never have called the layer
    fisher, hessian, mean = (x.to(layer.weight) for x in (moments.curvature(), moments.covariance(), moments.mean()))
    if layer.bias is None:  # nothing can absorb the inputs' mean, so it counts in the Hessian
        hessian, mean = hessian + torch.outer(mean, mean), torch.zeros_like(mean)
    return Curvature(_factor(fisher, floor=0.1, damping=0.1), _factor(hessian, floor=1e-3, damping=0.03), mean)


def _factor(matrix: Tensor, floor: float, damping: float) -> Factor:
    """A calibration set misses many directions, and those must not look free. So the diagonal gains ``floor`` times its
    mean, and the eigenvalues move ``damping`` of the way to 1."""
    diagonal = matrix.diagonal().clamp(min=0)
    scale = (diagonal + floor * diagonal.mean() + 1e-20).sqrt()
    scaled = matrix / scale / scale[:, None]
    scaled.diagonal().fill_(1)
    values, basis = torch.linalg.eigh(scaled if matrix.is_cuda else scaled.cpu(), UPLO="U")  # Apple's GPUs have no eigh
    return Factor(scale, ((1 - damping) * values.clamp(min=0) + damping).to(matrix.device), basis.to(matrix.device))
