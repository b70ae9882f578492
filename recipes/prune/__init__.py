"""Pruning. The methods are ``magnitude``, ``movement``, ``second_order`` and ``structured``, each in one file.

``pipeline`` and ``gradual`` apply the three unstructured ones to a model, and ``encoder`` applies the last.
"""

from recipes.prune.gradual import GradualPruning, distil
from recipes.prune.magnitude import cubic_density, keep_top
from recipes.prune.pipeline import measure_curvature, prune_model, prune_second_order, saliency
from recipes.prune.selection import encoder_density, encoder_layers

__all__ = [
    "GradualPruning",
    "cubic_density",
    "distil",
    "encoder_density",
    "encoder_layers",
    "keep_top",
    "measure_curvature",
    "prune_model",
    "prune_second_order",
    "saliency",
]
