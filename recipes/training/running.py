"""What every training run shares: Trainer's settings for this machine, a progress bar, and saving the result."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from recipes import files, machine, processes, progress
from recipes.errors import InputError, python_number
from recipes.models import Checkpoint, for_inference
from recipes.models.checkpoint import TRANSFORMERS_5, quiet_transformers


def training_arguments(folder: str | os.PathLike[str], **overrides: Any) -> transformers.TrainingArguments:
    """Trainer's settings for this machine: a GPU if there is one, and bfloat16 only where the hardware has it."""
    gpu = torch.accelerator.is_available()
    if torch.cuda.is_available():
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        bf16 = not gpu and any("bf16" in feature for feature in machine.cpu_features())
    settings: dict[str, Any] = {
        "use_cpu": not gpu,
        "bf16": bf16,
        "dataloader_pin_memory": torch.cuda.is_available(),
        "weight_decay": 0.01,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if TRANSFORMERS_5:  # rows are grouped by length since padding costs as much to train on as text
        settings |= {"train_sampling_strategy": "group_by_length", "warmup_steps": 0.1}
    else:
        settings |= {"group_by_length": True, "warmup_ratio": 0.1}
    overrides = {name: python_number(value) for name, value in overrides.items()}
    return transformers.TrainingArguments(os.fspath(folder), **settings | overrides)


def shared_arguments(folder: str, batch_size: int, **overrides: Any) -> transformers.TrainingArguments:
    """``training_arguments`` for ``batch_size`` rows in each process.

    The processes draw one batch and divide it, so they read just what a single one would at the total size.
    """
    if (count := launched().world_size) > 1:
        overrides |= {
            "accelerator_config": {"split_batches": True},
            "average_tokens_across_devices": False,  # our losses are means over rows
            "ddp_broadcast_buffers": False,  # masks follow from the weights, which are the same everywhere
            "ddp_find_unused_parameters": True,  # such as movement's scores, once the masks are fixed
        }
    arguments = training_arguments(folder, per_device_train_batch_size=batch_size * count, **overrides)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would use DataParallel, whose copies lose a quantizer
    return arguments


def launched() -> transformers.TrainingArguments:
    """Join the launcher's other processes, if there are any. The result has this one's ``device``."""
    return training_arguments(tempfile.gettempdir())


def run_trainer(trainer: transformers.Trainer, what: str, checkpoint: Path | None = None) -> Any:
    """Train under a progress bar, and return the model in float32, on the CPU and in eval mode."""
    trainer.remove_callback(transformers.PrinterCallback)
    if processes.is_main_process():
        trainer.add_callback(_Bar(what))
    with quiet_transformers(), _quickest_attention(trainer):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(model).pop("forward", None)  # unwrapping mixed precision leaves one that lacks transformers' own decorators
    return for_inference(model.eval())


def require_empty(out: Path) -> None:
    files.require_writable(out)
    if not files.is_empty(out):
        raise InputError(f"{out} is not empty, and a trained model is not written over anything. Pass a new out.")


def save_checkpoint(checkpoint: Checkpoint, out: Path) -> None:
    """The main process writes, and the others wait, so that each can read ``out`` afterwards."""
    processes.wait_for_all()
    if processes.is_main_process():
        with files.staging(out) as staged, quiet_transformers(), tempfile.TemporaryDirectory() as plain:
            checkpoint.model.save_pretrained(staged)
            checkpoint.tokenizer.save_pretrained(plain)  # tokenizers can't write to a path that is not UTF-8
            for path in list(Path(plain).iterdir()):
                shutil.move(path, staged)
    processes.wait_for_all()


@contextmanager
def _quickest_attention(trainer: transformers.Trainer) -> Iterator[None]:
    """On a CPU, the fused kernel's backward pass in bfloat16 is several times slower than the plain products'."""
    model = trainer.model
    fused = getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa"
    if not (TRANSFORMERS_5 and fused and trainer.args.bf16 and trainer.args.use_cpu):
        yield
        return
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


class _Bar(transformers.TrainerCallback):
    def __init__(self, what: str) -> None:
        self.what = what

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress.bar(self.what, state.max_steps, "step", initial=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
