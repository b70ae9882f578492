"""``recipes.compress``, and the short sequence of calls behind each of its goals."""

from recipes.goals.pipeline import GOALS, compress

__all__ = ["GOALS", "compress"]
