"""From a training run's checkpoint to a dynamically quantized model, and to a file of plain tensors."""

from recipes.checkpoints.finding import find_checkpoint, weight_files
from recipes.checkpoints.pipeline import quantize_model_from_checkpoint
from recipes.checkpoints.quantized_file import destination, load_quantized_model, save_quantized_model

__all__ = [
    "destination",
    "find_checkpoint",
    "load_quantized_model",
    "quantize_model_from_checkpoint",
    "save_quantized_model",
    "weight_files",
]
