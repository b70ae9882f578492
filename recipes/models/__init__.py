"""Load a checkpoint, and find its blocks."""

from recipes.models.blocks import Block, Encoder, find_encoder, input_names
from recipes.models.checkpoint import Checkpoint, Model, for_inference, load_checkpoint
from recipes.models.embedder import Embedder
from recipes.models.heads import answers_questions, head_of

__all__ = [
    "Block",
    "Checkpoint",
    "Embedder",
    "Encoder",
    "Model",
    "answers_questions",
    "find_encoder",
    "for_inference",
    "head_of",
    "input_names",
    "load_checkpoint",
]
