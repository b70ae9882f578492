"""Which distillation loss compares a student's outputs with its teacher's, for each kind of head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recipes.models import head_of
from recipes.models.heads import EMBEDDING, SEQUENCE, TOKEN, is_multi_label
from recipes.training.distillation import logit_loss, multi_label_loss, regression_loss


@dataclass(frozen=True)
class Objective:
    """Classes are compared by their soft targets, and scores and embeddings by their squared error."""

    kind: str  # "regression", "multi-label", "token classification" or "classification"
    variance: float = 1  # of the teacher's outputs in a regression, whose error is divided by it

    @classmethod
    def of(cls, model: Any, outputs: list[Tensor] | None = None) -> Objective:
        head, config = head_of(model), model.config
        if head == SEQUENCE and is_multi_label(config):
            return cls("multi-label")
        if head == EMBEDDING or (head == SEQUENCE and config.num_labels == 1):
            variance = float(torch.cat(outputs).var(0, correction=0).mean()) if outputs else 1
            return cls("regression", max(variance, 1e-12))
        return cls("token classification" if head == TOKEN else "classification")

    def __call__(self, student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
        """Both are as ``packed.outputs`` gives them."""
        if self.kind == "regression":
            return regression_loss(student, teacher, self.variance)
        if self.kind == "token classification":
            return logit_loss(student[mask], teacher[mask])
        return (multi_label_loss if self.kind == "multi-label" else logit_loss)(student, teacher)
