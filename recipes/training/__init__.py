"""Fine-tuning, knowledge distillation and calibration statistics."""

from recipes.processes import is_main_process
from recipes.training.examples import Examples
from recipes.training.finetune import fine_tune
from recipes.training.trainer import DistillationTrainer, run_trainer, training_arguments

__all__ = ["DistillationTrainer", "Examples", "fine_tune", "is_main_process", "run_trainer", "training_arguments"]
