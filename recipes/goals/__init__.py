"""The calls that go from a model to an ``out`` folder, each a short sequence of steps."""

from recipes.goals.pipeline import GOALS, compress
from recipes.goals.qat import train_quantized

__all__ = ["GOALS", "compress", "train_quantized"]
