"""Quantization-aware training with Intel Neural Compressor (INC). It runs in its own environment: see docs/qat.md."""

from recipes.quantize.inc.converted import export_onnx, read, ready
from recipes.quantize.inc.fake_quantizers import activation_quantizers, rounding_only, weigh_activations
from recipes.quantize.inc.training import (
    EPSILON,
    FLOAT,
    TaskRanges,
    arguments,
    padded,
    quiet,
    require_inc,
    student,
    take_rows,
    train,
    with_labels,
)

__all__ = [
    "EPSILON",
    "FLOAT",
    "TaskRanges",
    "activation_quantizers",
    "arguments",
    "export_onnx",
    "padded",
    "quiet",
    "read",
    "ready",
    "require_inc",
    "rounding_only",
    "student",
    "take_rows",
    "train",
    "weigh_activations",
    "with_labels",
]
