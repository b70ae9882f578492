"""Training on ``transformers.Trainer``: the one place that sets one up and runs it, and its subclass that distils."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from torch import Tensor

from recipes import files, machine, processes, progress
from recipes.errors import InputError, python_number
from recipes.models import Checkpoint, for_inference
from recipes.models.sources import TRANSFORMERS_5, quiet_transformers
from recipes.training.distillation import HIDDEN_WEIGHT, distillation_loss, task_logits
from recipes.training.resuming import checkpointing


def train(
    model: Any,
    rows: datasets.Dataset,
    batch_size: int,
    settings: dict[str, Any],
    *,
    key: Sequence[Any] = (),
    until: ExitStack | None = None,
    teacher: Any = None,
    **options: Any,
) -> Any:
    """Distil ``teacher`` into ``model``, or fine-tune it on the rows' labels if there is none. Returns the model.

    ``batch_size`` is for each process, ``settings`` are for ``training_arguments``, and ``options`` for the Trainer.
    A killed run resumes, and ``key`` holds whatever else decides its result. The checkpoint is removed at the end, or
    when ``until`` closes without an error: save the result within that.
    """
    if (count := launched().world_size) > 1:
        settings = settings | {
            "accelerator_config": {"split_batches": True},  # so they read what one process would at the total size
            "average_tokens_across_devices": False,  # our losses are means over rows
            "ddp_broadcast_buffers": False,  # masks follow from the weights, which are the same everywhere
            "ddp_find_unused_parameters": True,  # such as movement's scores, once the masks are fixed
        }
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers(), ExitStack() as own:
        arguments = training_arguments(scratch, per_device_train_batch_size=batch_size * count, **settings)
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would use DataParallel, whose copies lose a quantizer
        if teacher is None:
            trainer = transformers.Trainer(model, arguments, train_dataset=rows, **options)
        else:
            model.to(arguments.device)
            teacher = teacher if teacher.device == model.device else copy.deepcopy(teacher).to(model.device)
            trainer = DistillationTrainer(model, arguments, train_dataset=rows, teacher=teacher, **options)
        checkpoint = (until or own).enter_context(checkpointing(trainer, key))
        with files.os_errors():
            return run_trainer(trainer, "Fine-tuning" if teacher is None else "Distilling", checkpoint)


class DistillationTrainer(transformers.Trainer):
    """A Trainer whose loss is the distance from ``teacher``, which must be on the student's device. It is not changed.

    ``penalty`` gives a term to add to the loss. Dropout stays off: the teacher's outputs are the regulariser, and
    noise only slows a short run.
    """

    def __init__(
        self,
        *args: Any,
        teacher: Any,
        outputs: Sequence[str] = ("logits",),
        hidden_weight: float = HIDDEN_WEIGHT,
        penalty: Callable[[], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.teacher, self.outputs, self.hidden_weight, self._penalty = teacher, outputs, hidden_weight, penalty
        self.model_accepts_loss_kwargs = False  # the loss is a mean already

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        mask, hidden = inputs["attention_mask"], self.hidden_weight > 0
        with torch.no_grad(), self.accelerator.autocast():
            wanted = self.teacher(**inputs, output_hidden_states=hidden, return_dict=True)
        model.eval()
        self.model.training = True  # on the outermost module alone, where a quantizer looks and no dropout does
        found = model(**inputs, output_hidden_states=hidden, return_dict=True)
        student, teacher = (torch.cat(task_logits(each, self.outputs, mask)) for each in (found, wanted))
        layers = list(zip(found.hidden_states, wanted.hidden_states, strict=True)) if hidden else []
        states = [(a[mask.bool()].float(), b[mask.bool()].float()) for a, b in layers[1:]]  # not the embeddings'
        variances = [_variance_over_processes(state) for _, state in states]
        loss = distillation_loss(student, teacher, states, hidden_weight=self.hidden_weight, variances=variances)
        if self._penalty is not None:
            loss = loss + self._penalty()
        return (loss, found) if return_outputs else loss


def _variance_over_processes(state: Tensor) -> Tensor:
    """The variance of a state in the whole batch, of which each process has a part.

    It is scaled by the size of this part, so that the mean of the processes' losses is the loss of the whole batch.
    """
    size, total = processes.mean(torch.stack([state.new_tensor(state.numel()), state.sum()]))
    variance = processes.mean((state - total / size).square().sum()) / (size - 1 / processes.count())
    return variance * size / state.numel()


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
