"""Load a checkpoint, and find its blocks."""

from recipes.models.blocks import Block, Encoder, find_encoder, input_names
from recipes.models.checkpoint import Checkpoint, Model, for_inference, load_checkpoint

__all__ = [
    "Block",
    "Checkpoint",
    "Encoder",
    "Model",
    "find_encoder",
    "for_inference",
    "input_names",
    "load_checkpoint",
]
