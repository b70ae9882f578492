"""What sentence-transformers' ``CrossEncoder.predict`` does before and after its model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from recipes.errors import InputError
from recipes.models.heads import cross_encoder

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"Identity": np.asarray, "Sigmoid": expit, "Tanh": np.tanh}


@dataclass(frozen=True)
class CrossEncoding:
    activation: str = "Identity"
    prompt: str = ""

    @classmethod
    def of(cls, config: Any) -> CrossEncoding:
        found = cls(**cross_encoder(config) or {})
        if found.activation not in ACTIVATIONS:
            raise InputError(
                f"The cross-encoder's activation is {found.activation}, which is not among {list(ACTIVATIONS)}. Save "
                "it with activation_fn=torch.nn.Identity(), and apply yours to the logits."
            )
        return found

    def prompted(self, texts: list[str]) -> list[str]:
        return [self.prompt + text for text in texts]

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """In 64 bits an activation keeps large logits apart."""
        return logits if self.activation == "Identity" else ACTIVATIONS[self.activation](logits.astype(np.float64))
