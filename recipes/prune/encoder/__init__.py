"""Remove whole heads, feed-forward units and hidden directions, so that the model is truly smaller."""

from recipes.prune.encoder.allocation import allocate
from recipes.prune.encoder.fitting import least_squares, refit
from recipes.prune.encoder.latency import Latency, measure_latency
from recipes.prune.encoder.moments import CalibrationStatistics, collect_statistics
from recipes.prune.encoder.ranking import Ranking, rank, rank_sublayers

__all__ = [
    "CalibrationStatistics",
    "Latency",
    "Ranking",
    "allocate",
    "collect_statistics",
    "least_squares",
    "measure_latency",
    "rank",
    "rank_sublayers",
    "refit",
]
