"""Training, on ``transformers.Trainer``."""

from recipes.training.finetune import fine_tune, training_arguments

__all__ = ["fine_tune", "training_arguments"]
