"""Merge a LoRA adapter (Hu et al., 2021) into its base model, with the head that was saved beside it."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from recipes.errors import InputError, first_line
from recipes.models import heads
from recipes.models.calling import dummy_outputs, with_named_outputs
from recipes.models.sources import find_file, load_config, loading, quiet_transformers, read_json
from recipes.models.weights import USE_OWN_CLASS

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
    """An adapter's folder or hub name, and that of the model that it is for."""

    source: str
    base: str
    head: str | None
    replicates_layers: bool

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
            own = load_config(self.source, trust_code)
            # The base is loaded at its own size, and grows as the adapter is merged.
            sizes = ("vocab_size", *["num_hidden_layers"] * self.replicates_layers)
            own.update({name: getattr(config, name) for name in sizes if hasattr(config, name)})
            return own
        weights = self._weights()
        for name in ("classifier.weight", "classifier.out_proj.weight"):
            if (matrix := weights.get(name)) is not None and len(matrix) != config.num_labels:
                config.num_labels, config.problem_type = len(matrix), None
        return config

    def merge(self, base: Any, untrained: list[str]) -> tuple[Any, list[str]]:
        """The merged model, and which of the base's ``untrained`` weights the adapter has no values for either."""
        import peft

        saved = self._weights()
        _fit_vocabulary(base, saved)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # it only warns of missing weights, which are an error below
                model = peft.PeftModel.from_pretrained(base, self._folder(), torch_device="cpu")
                state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
                wanted = {key.removeprefix(_PREFIX) for key in state}
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise self._unfit(first_line(error)) from error
        if odd := sorted(key for key in wanted.symmetric_difference(saved) if "lora_" in key):
            raise self._unfit(f"only one of them has {odd[0]}")
        known = wanted | {key.removeprefix(_PREFIX).replace(".default.", ".") for key in model.state_dict()}
        if extra := sorted(set(saved) - known):
            raise InputError(
                f"The adapter {self.source} has weights that are left over in a {type(base).__name__}: "
                f"{', '.join(extra[:4])}. {USE_OWN_CLASS}"
            )
        return merged(model), [key for key in untrained if key not in saved]

    def _folder(self) -> str:
        """Where its files are on this machine, so that peft needs no network."""
        for ending in ("safetensors", "bin"):
            if path := find_file(self.source, f"adapter_model.{ending}"):
                return str(path.parent)
        raise InputError(f"{self.source} has no adapter_model.safetensors. Copy the whole folder, or save it again.")

    def _weights(self) -> dict[str, torch.Tensor]:
        import peft

        with loading(self.source, "adapter"):
            weights = peft.load_peft_weights(self._folder(), device="cpu")
        return {key.removeprefix(_PREFIX): value for key, value in weights.items()}

    def _unfit(self, cause: str) -> InputError:
        return InputError(
            f"The adapter {self.source} doesn't fit {self.base} ({cause}). Pass base_model= with the model that it "
            "was trained on."
        )


def find_adapter(source: str, base_model: str | os.PathLike[str] | None) -> Adapter | None:
    if not find_file(source, "adapter_config.json", latest=True):
        if base_model is not None:
            raise InputError(f"base_model is for an adapter, and {source} has no adapter_config.json. Leave it out.")
        return None
    settings = read_json(source, "adapter_config.json")
    base = base_model or settings.get("base_model_name_or_path")
    if not isinstance(base, str | os.PathLike) or not base:
        raise InputError(
            f"{source} is an adapter. Pass base_model= with the name or folder of the model that it is for."
        )
    revision = settings.get("revision")
    if revision not in (None, "main") and base_model is None and not Path(base).expanduser().is_dir():
        raise InputError(
            f"{source} is an adapter for revision {revision!r} of {base}, and only the latest is fetched by name. Run "
            f"`hf download {base} --revision {revision} --local-dir base`, and pass base_model='base'."
        )
    base, trained_as = os.path.expanduser(base), (settings.get("auto_mapping") or {}).get("base_model_class", "")
    is_unknown = trained_as and not hasattr(transformers, trained_as)
    if is_unknown and "auto_map" not in (read_json(base, "config.json") or {}):  # the base may bring its own code
        raise InputError(
            f"{source} is an adapter for a {trained_as}, a class that transformers doesn't have. {USE_OWN_CLASS}"
        )
    head = _HEADS.get(settings.get("task_type")) or heads.named_head([trained_as])
    return Adapter(source, base, head, bool(settings.get("layer_replication")))


def is_loaded_adapter(model: Any) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def merged(model: Any) -> Any:
    """A plain model from a ``PeftModel``, which is used up. In 16 bits, much of a small update would be lost."""
    model = model.to("cpu", torch.float32).eval()
    expected = dummy_outputs(with_named_outputs(model.get_base_model()))
    if any(getattr(settings, "layer_replication", None) for settings in model.peft_config.values()):
        for module in model.modules():  # the copies of a layer share their weights, and each has its own update
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(weight.detach().clone(), weight.requires_grad))
    try:
        plain = model.merge_and_unload().eval()
    except (AttributeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"This adapter can't be merged into its model's weights ({first_line(error)}). Train one that can, as "
            "LoRA can."
        ) from error
    found = dummy_outputs(with_named_outputs(plain))
    if any((found[name] - value).norm() > 1e-3 * value.norm() + 1e-5 for name, value in expected.items()):
        raise InputError(
            "Merging this adapter changes the model's outputs, as it does if the adapter is disabled or its layers "
            "share weights. Enable it, or train a plain LoRA adapter."
        )
    return plain


def _fit_vocabulary(base: Any, saved: dict[str, torch.Tensor]) -> None:
    """Give the base as many tokens as the embeddings that were saved with the adapter have."""
    table = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is table)
    rows = [len(value) for key, value in saved.items() if key.startswith(f"{name}.") and key.endswith(".weight")]
    if rows and rows[0] != len(table.weight):
        with torch.random.fork_rng(devices=[]), quiet_transformers():
            base.resize_token_embeddings(rows[0])
