"""Load a checkpoint, and find its blocks."""

from recipes.models.blocks import Block, Encoder, find_encoder, input_names
from recipes.models.checkpoint import Checkpoint, Model, answers_questions, for_inference, load_checkpoint

__all__ = [
    "Block",
    "Checkpoint",
    "Encoder",
    "Model",
    "answers_questions",
    "find_encoder",
    "for_inference",
    "input_names",
    "load_checkpoint",
]
