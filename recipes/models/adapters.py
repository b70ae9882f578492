"""Merge a LoRA adapter (Hu et al., 2021) into its base model, with the head that was saved beside it."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from recipes.errors import InputError, first_line
from recipes.models import heads
from recipes.models.sources import find_file, load_config, loading, read_json

MERGED = "The adapter was merged into a copy of its base model."
_HEADS = {
    "SEQ_CLS": heads.SEQUENCE,
    "TOKEN_CLS": heads.TOKEN,
    "QUESTION_ANS": heads.ANSWER,
    "FEATURE_EXTRACTION": heads.EMBEDDING,
}
_PREFIX = "base_model.model."  # of every key that peft saves


@dataclass(frozen=True)
class Adapter:
    source: str
    base: str
    head: str | None

    def config(self, trust_code: bool) -> Any:
        """The one saved with the adapter, or else the base's with as many classes as the saved head has."""
        try:
            config = load_config(self.base, trust_code)
        except InputError as error:
            raise InputError(
                f"{self.source} is an adapter for {self.base!r}, which didn't load. Pass base_model= with that "
                f"model's name or folder. The cause: {error}"
            ) from error
        if find_file(self.source, "config.json"):
            return load_config(self.source, trust_code)
        weights = self._weights()
        for name in ("classifier.weight", "classifier.out_proj.weight"):
            if (matrix := weights.get(name)) is not None and len(matrix) != config.num_labels:
                config.num_labels, config.problem_type = len(matrix), None
        return config

    def merge(self, base: Any, untrained: list[str]) -> tuple[Any, list[str]]:
        """The merged model, and which of the base's ``untrained`` weights the adapter has no values for either."""
        import peft

        saved = self._weights()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # it only warns of missing weights, which are an error below
                model = peft.PeftModel.from_pretrained(base, self.source, torch_device="cpu")
                wanted = {key.removeprefix(_PREFIX) for key in peft.get_peft_model_state_dict(model, None, "default")}
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise self._unfit(first_line(error)) from error
        if odd := sorted(key for key in wanted.symmetric_difference(saved) if "lora_" in key):
            raise self._unfit(f"only one of them has {odd[0]}")
        return merged(model), [key for key in untrained if key not in saved]

    def _weights(self) -> dict[str, torch.Tensor]:
        import peft

        if not any(find_file(self.source, f"adapter_model.{ending}") for ending in ("safetensors", "bin")):
            raise InputError(
                f"{self.source} has no adapter_model.safetensors. Copy the whole folder, or save it again."
            )
        with loading(self.source, "adapter"):
            weights = peft.load_peft_weights(self.source, device="cpu")
        return {key.removeprefix(_PREFIX): value for key, value in weights.items()}

    def _unfit(self, cause: str) -> InputError:
        return InputError(
            f"The adapter {self.source} doesn't fit {self.base} ({cause}). Pass base_model= with the model that it "
            "was trained on."
        )


def find_adapter(source: str, base_model: str | os.PathLike[str] | None) -> Adapter | None:
    if not find_file(source, "adapter_config.json", first=True):
        if base_model is not None:
            raise InputError(f"base_model is for an adapter, and {source} has no adapter_config.json. Leave it out.")
        return None
    settings = read_json(source, "adapter_config.json")
    base = base_model or settings.get("base_model_name_or_path")
    if not isinstance(base, str | os.PathLike) or not base:
        raise InputError(
            f"{source} is an adapter. Pass base_model= with the name or folder of the model that it is for."
        )
    trained_as = (settings.get("auto_mapping") or {}).get("base_model_class", "")
    return Adapter(
        source, os.path.expanduser(base), _HEADS.get(settings.get("task_type")) or heads.named_head([trained_as])
    )


def is_loaded_adapter(model: Any) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def merged(model: Any) -> Any:
    """A plain model from a ``PeftModel``, which is used up. In 16 bits, much of a small update would be lost."""
    try:
        return model.to("cpu", torch.float32).merge_and_unload().eval()
    except (AttributeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"This adapter can't be merged into its model's weights ({first_line(error)}). Train one that can, as "
            "LoRA can."
        ) from error
