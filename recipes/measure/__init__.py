"""Score and time any model with the same code, and report the result in one table."""

from recipes.measure.backends import Backend, OnnxBackend, TorchBackend
from recipes.measure.comparison import compare, score
from recipes.measure.evaluation import evaluate
from recipes.measure.predictor import Predictor
from recipes.measure.report import Report, Row
from recipes.measure.timing import interleave, time_predictors

__all__ = [
    "Backend",
    "OnnxBackend",
    "Predictor",
    "Report",
    "Row",
    "TorchBackend",
    "compare",
    "evaluate",
    "interleave",
    "score",
    "time_predictors",
]
