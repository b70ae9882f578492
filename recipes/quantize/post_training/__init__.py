"""Post-training quantization of a whole encoder, to codes that are cheap to store once they are entropy coded."""

from recipes.quantize.post_training.encoder import GPTQQuantizer, round_to_nearest
from recipes.quantize.post_training.linear import gptq
from recipes.quantize.post_training.scale_tuning import fine_tune_scales

__all__ = ["GPTQQuantizer", "fine_tune_scales", "gptq", "round_to_nearest"]
