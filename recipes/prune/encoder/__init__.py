"""Structured pruning of a whole encoder: fewer heads, fewer feed-forward neurons and a smaller hidden size.

The steps are ``collect_statistics``, ``rank_sublayers``, ``measure_latency``, ``allocate`` and ``refit``.
"""

from recipes.prune.encoder.allocation import allocate, rank_sublayers
from recipes.prune.encoder.fitting import refit
from recipes.prune.encoder.latency import Latency, measure_latency
from recipes.prune.encoder.moments import CalibrationStatistics, collect_statistics
from recipes.prune.structured import Ranking

__all__ = [
    "CalibrationStatistics",
    "Latency",
    "Ranking",
    "allocate",
    "collect_statistics",
    "measure_latency",
    "rank_sublayers",
    "refit",
]
