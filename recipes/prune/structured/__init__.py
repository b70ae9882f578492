"""Remove whole heads, feed-forward units and hidden directions, so that the model is truly smaller."""

from recipes.prune.structured.allocation import allocate
from recipes.prune.structured.fitting import least_squares, refit
from recipes.prune.structured.latency import Latency, measure_latency
from recipes.prune.structured.moments import Survey, survey
from recipes.prune.structured.ranking import Ranking, rank, rank_sublayers

__all__ = [
    "Latency",
    "Ranking",
    "Survey",
    "allocate",
    "least_squares",
    "measure_latency",
    "rank",
    "rank_sublayers",
    "refit",
    "survey",
]
