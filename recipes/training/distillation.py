"""The loss of knowledge distillation: a student learns to give a teacher's outputs and hidden states.

Hinton, Vinyals and Dean (2015), "Distilling the Knowledge in a Neural Network".
Jiao et al. (2020), "TinyBERT: Distilling BERT for Natural Language Understanding".

    loss = T^2 KL(softmax(teacher / T) || softmax(student / T)) + hidden_weight * mean over layers of MSE / variance

The temperature ``T`` softens the teacher's probabilities, so that its unlikely classes count too. The factor ``T^2``
keeps the size of the gradient the same at any temperature. For a regression, the first term is the squared error.

Departures from the papers: no label is read, so any text of the right kind will do. Attention maps and embeddings are
not matched. Each layer's error is divided by the variance of the teacher's state, so that the layers count alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

TEMPERATURE = 2.0  # above 1, since a fine-tuned teacher's own probabilities say little more than a label does
HIDDEN_WEIGHT = 5.0  # above 1, since the states hold far more to learn from than the outputs do


def logit_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The soft-target loss for logits of shape (..., classes). A single class is taken to be a regression's score."""
    if student.shape[-1] == 1:
        return regression_loss(student, teacher)
    found, wanted = ((logits.flatten(0, -2) / TEMPERATURE).log_softmax(dim=1) for logits in (student, teacher))
    return functional.kl_div(found, wanted, reduction="batchmean", log_target=True) * TEMPERATURE**2


def multi_label_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Each class is a choice of its own between yes and no, since sigmoid(z) is the softmax of z and zero."""
    return logit_loss(*(torch.stack([logits, torch.zeros_like(logits)], -1) for logits in (student, teacher)))


def regression_loss(student: Tensor, teacher: Tensor, variance: Tensor | float = 1) -> Tensor:
    """For scores, embeddings and hidden states: the mean squared error, as a share of ``variance``."""
    return functional.mse_loss(student, teacher) / variance


def distillation_loss(
    student: Tensor,
    teacher: Tensor,
    states: Sequence[tuple[Tensor, Tensor]] = (),
    *,
    output_loss: Callable[[Tensor, Tensor], Tensor] = logit_loss,
    hidden_weight: float = HIDDEN_WEIGHT,
    variances: Sequence[Tensor | float] | None = None,
) -> Tensor:
    """The whole loss, from the two models' outputs and, for each layer, the student's and the teacher's hidden state.

    States are (tokens, hidden size), without padding. Pass a smaller student's through a learned linear layer first.
    ``variances`` are those of the teacher's states, where they are known from more than this batch.
    """
    variances = variances or [wanted.var() for _, wanted in states]
    errors = [regression_loss(*pair, variance) for pair, variance in zip(states, variances, strict=True)]
    return output_loss(student, teacher) + hidden_weight * sum(errors) / max(1, len(errors))


def task_logits(outputs: Mapping[str, Tensor], names: Sequence[str], attention_mask: Tensor) -> list[Tensor]:
    """A (rows, classes) matrix for each name. For an answer's start and end, the classes are the real tokens."""
    if tuple(names) == ("logits",):
        return [outputs["logits"].float()]
    return [outputs[name].float().masked_fill(attention_mask == 0, -1e4) for name in names]
