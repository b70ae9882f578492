"""How far a student's outputs are from its teacher's, for each kind of head. No label is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recipes.models import head_of
from recipes.models.heads import EMBEDDING, SEQUENCE, TOKEN, is_multi_label
from recipes.training.distillation import logit_loss


@dataclass(frozen=True)
class Objective:
    """Choices are compared by their softened probabilities, and scores and vectors by their squared error."""

    kind: str  # "values", "flags", "tags" or "choices"
    variance: float = 1  # of the teacher's values, which makes their error a share

    @classmethod
    def of(cls, model: Any, outputs: list[Tensor] | None = None) -> Objective:
        head, config = head_of(model), model.config
        if head == SEQUENCE and is_multi_label(config):
            return cls("flags")
        if head == EMBEDDING or (head == SEQUENCE and config.num_labels == 1):
            variance = float(torch.cat(outputs).var(0, correction=0).mean()) if outputs else 1
            return cls("values", max(variance, 1e-12))
        return cls("tags" if head == TOKEN else "choices")

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
        """Both are as ``packed.outputs`` gives them."""
        if self.kind == "values":
            return (student - teacher).square().mean() / self.variance
        if self.kind == "tags":
            student, teacher = student[mask], teacher[mask]
        if self.kind == "flags":  # each class is a choice between its logit and zero
            student, teacher = (torch.stack([each, torch.zeros_like(each)], -1) for each in (student, teacher))
        return logit_loss(student.flatten(0, -2), teacher.flatten(0, -2))
