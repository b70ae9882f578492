"""Train a student to give a teacher's outputs (Hinton et al., 2015) and hidden states (Jiao et al., 2020).

``loss = T^2 KL(softmax(teacher / T) || softmax(student / T)) + hidden_weight * mean over layers of relative MSE``

A regression's first term is its squared error. No label is read, so any text of the right kind will do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from recipes import processes

TEMPERATURE = 2.0
HIDDEN_WEIGHT = 5.0


def task_logits(outputs: Mapping[str, Tensor], names: Sequence[str], attention_mask: Tensor) -> list[Tensor]:
    """A (rows, choices) matrix for each name. Where the choices are tokens, padding is not among them."""
    if tuple(names) == ("logits",):
        return [outputs["logits"].float()]
    return [outputs[name].float().masked_fill(attention_mask == 0, -1e4) for name in names]


def logit_loss(student: Tensor, teacher: Tensor) -> Tensor:
    if student.shape[1] == 1:
        return functional.mse_loss(student, teacher)
    found, wanted = (student / TEMPERATURE).log_softmax(dim=1), (teacher / TEMPERATURE).log_softmax(dim=1)
    return functional.kl_div(found, wanted, reduction="batchmean", log_target=True) * TEMPERATURE**2


def hidden_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
    """The squared error on real tokens as a share of the teacher's variance, so that each layer counts alike."""
    return _hidden_loss(student, teacher, attention_mask, lambda alone: alone, 1)


def _hidden_loss(
    student: Sequence[Tensor], teacher: Sequence[Tensor], mask: Tensor, mean: Callable[[Tensor], Tensor], parts: int
) -> Tensor:
    """For one of a batch's ``parts``, which ``mean`` averages over. The mean of their losses is that of the whole."""
    found, wanted = ([state[mask.bool()].float() for state in states] for states in (student, teacher))
    sizes = mean(wanted[0].new_tensor([state.numel() for state in wanted]))
    centres = mean(torch.stack([state.sum() for state in wanted])) / sizes
    spreads = mean(
        torch.stack([(state - centre).square().sum() for state, centre in zip(wanted, centres, strict=True)])
    )
    errors = torch.stack([functional.mse_loss(*pair, reduction="sum") for pair in zip(found, wanted, strict=True)])
    return (errors / sizes / (spreads / (sizes - 1 / parts))).mean()


class DistillationTrainer(transformers.Trainer):
    """A Trainer whose loss is the distance from ``teacher``, which must be on the student's device. It is not changed.

    Dropout stays off: the teacher's outputs are the regulariser, and noise only slows a short run.
    """

    def __init__(
        self,
        *args: Any,
        teacher: Any,
        outputs: Sequence[str] = ("logits",),
        hidden_weight: float = HIDDEN_WEIGHT,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.teacher, self.outputs, self.hidden_weight = teacher, outputs, hidden_weight
        self.model_accepts_loss_kwargs = False  # the loss is a mean already

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        mask, hidden = inputs["attention_mask"], self.hidden_weight > 0
        with torch.no_grad(), self.accelerator.autocast():
            wanted = self.teacher(**inputs, output_hidden_states=hidden, return_dict=True)
        model.eval()
        self.model.training = True  # on the outermost module alone, where a quantizer looks and no dropout does
        found = model(**inputs, output_hidden_states=hidden, return_dict=True)
        pairs = zip(task_logits(found, self.outputs, mask), task_logits(wanted, self.outputs, mask), strict=True)
        loss = torch.stack([logit_loss(*pair) for pair in pairs]).mean()
        if hidden:  # the first hidden state is the embeddings'
            states = found.hidden_states[1:], wanted.hidden_states[1:]
            loss = loss + self.hidden_weight * _hidden_loss(*states, mask, processes.mean, processes.count())
        return (loss, found) if return_outputs else loss
