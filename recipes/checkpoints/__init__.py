"""From a training run's checkpoint to a dynamically quantized model, and to a file of plain tensors."""

from recipes.checkpoints.quantized_file import destination, load_quantized_model, save_quantized_model
from recipes.checkpoints.quantizing import quantize_model_from_checkpoint
from recipes.checkpoints.training_run import find_checkpoint, weight_files

__all__ = [
    "destination",
    "find_checkpoint",
    "load_quantized_model",
    "quantize_model_from_checkpoint",
    "save_quantized_model",
    "weight_files",
]
