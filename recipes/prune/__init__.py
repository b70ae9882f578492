"""Set most of an encoder's weights to zero, and keep its answers."""

from recipes.prune.curvature import measure_curvature
from recipes.prune.gradual import GradualPruning
from recipes.prune.pipeline import distil, prune_model
from recipes.prune.second_order import prune_second_order, saliency
from recipes.prune.selection import cubic_density, encoder_density, encoder_layers, keep_top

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
