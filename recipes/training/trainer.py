"""Knowledge distillation on ``transformers.Trainer``, and the one place that sets up a Trainer and runs it."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import datasets
import torch
import transformers
from torch import Tensor

from recipes import processes
from recipes.models.checkpoint import quiet_transformers
from recipes.training.distillation import HIDDEN_WEIGHT, distillation_loss, task_logits
from recipes.training.resuming import run_resumably
from recipes.training.running import shared_arguments


def train(
    model: Any,
    rows: datasets.Dataset,
    arguments: Mapping[str, Any],
    *,
    key: Sequence[Any] = (),
    until: ExitStack | None = None,
    teacher: Any = None,
    **options: Any,
) -> Any:
    """Distil ``teacher`` into ``model``, or fine-tune it on the rows' labels if there is none. Returns the model.

    ``arguments`` are for ``shared_arguments``, and ``options`` for the Trainer. A killed run resumes: ``key`` holds
    whatever else decides its result, and ``until`` keeps its checkpoint, as in ``run_resumably``.
    """
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        settings = shared_arguments(scratch, **arguments)
        if teacher is None:
            trainer = transformers.Trainer(model, settings, train_dataset=rows, **options)
        else:
            model.to(settings.device)
            teacher = teacher if teacher.device == model.device else copy.deepcopy(teacher).to(model.device)
            trainer = DistillationTrainer(model, settings, train_dataset=rows, teacher=teacher, **options)
        return run_resumably(trainer, "Fine-tuning" if teacher is None else "Distilling", *key, until=until)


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
