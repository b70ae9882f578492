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


def require_plain_classes(config: Any, multi_label: bool) -> None:
    """A classifier's texts get no prompt, and its probabilities are a softmax, or a sigmoid for each class."""
    saved = CrossEncoding(**cross_encoder(config) or {})
    if saved.prompt:
        raise InputError(
            f"The cross-encoder has classes and the default prompt {saved.prompt!r}, which a classifier is not given. "
            "Save it with default_prompt_name=None, and put the prompt before each first text."
        )
    if saved.activation not in ("Identity", "Sigmoid" if multi_label else "Softmax"):
        raise InputError(
            f"The cross-encoder has classes and the activation {saved.activation}, which this task does not apply. "
            "Save it with activation_fn=torch.nn.Identity(), and apply yours to the logits."
            + " If a text may have several classes, pass task='multi-label'."
            * (saved.activation == "Sigmoid")
        )
