"""Refuse a checkpoint that holds more than transformers' own class would run: layers, a class or a head's file."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import transformers

from recipes.errors import InputError
from recipes.models.hub import file_names

LOAD_IT = "Load it with your own class, and pass the loaded model and its tokenizer."
# Buffers, the encoder's own pooler, and pre-training heads that were published under names that transformers lacks.
_UNUSED = re.compile(
    r"_ids$|^(lm_predictions|mask_predictions|(discriminator|generator)_predictions|generator_lm_head)\."
)
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|pkl|pickle|joblib|skops|npy|npz)", re.IGNORECASE)
_USUAL = re.compile(
    r"(model|pytorch_model|adapter_model|openvino_model\w*)(-\d+-of-\d+|\.\w+)?\.(safetensors|bin)"
    r"|(training_args|optimizer|scheduler|scaler|rng_state|random_states|openvino_|\.).*"
)
_HEAD = re.compile(r"head|classif|clf|regress|crf", re.IGNORECASE)


def unused_by(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of the weights that the model didn't take whose loss may change its outputs.

    The rest are the encoder's pooler, a pre-training head, or the head of the class that the config names.
    """
    prefix = f"{model.base_model_prefix}."
    pooler = re.compile(rf"({re.escape(prefix)}{'|' * (model.base_model is model)})pooler\.(dense\.)?\w+")
    if not (keys := sorted(key for key in keys if not _UNUSED.search(key) and not pooler.fullmatch(key))):
        return []
    config, layers = model.config, set()
    mappings = (transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.MODEL_FOR_PRETRAINING_MAPPING)
    kinds = [mapping.get(type(config), None) for mapping in mappings]
    for kind in filter(None, [*kinds, *(getattr(transformers, name, None) for name in config.architectures or [])]):
        with suppress(Exception), torch.device("meta"):  # not every config can build every head
            layers |= {key.rpartition(".")[0] for key in kind(copy.deepcopy(config)).state_dict()}
    return [key for key in keys if key.rpartition(".")[0] not in layers]


def require_known_class(source: str, config: Any, trust_code: bool) -> None:
    """A class of the user's may compute anything from the very weights that transformers' own class has."""
    own = [name for name in config.architectures or [] if not hasattr(transformers, name)]
    has_code = any(auto.startswith("AutoModel") for auto in getattr(config, "auto_map", None) or {})
    if own and has_code and not trust_code:
        raise InputError(
            f"{source} is a {own[0]}, which needs its own Python code. If you trust it, pass trust_code=True."
        )
    if own and not has_code:
        raise InputError(
            f"{source} was saved from {own[0]}, a class that transformers doesn't have, so its forward is unknown. "
            f"{LOAD_IT} If it computes what one of transformers' classes does, name that one under architectures in "
            "config.json."
        )


def files_beside(source: str, *, complete: bool, encoder_only: bool = False) -> list[str]:
    """Refuse a head in a file of its own, and give a note on any other weights beside the model's.

    ``complete`` says that the model has a head or a pooling without them, so that only a head's name gives one away.
    ``encoder_only`` says that the user asked for such a model's embeddings.
    """
    others = [name for name in file_names(source) if _WEIGHTS.fullmatch(name) and not _USUAL.fullmatch(name)]
    if heads := [name for name in others if not complete or (_HEAD.search(name) and not encoder_only)]:
        raise InputError(
            f"{source} has {heads[0]} beside its weights, which looks like a head that transformers would leave out. "
            f"{LOAD_IT} If the file is no part of the model, pass a folder without it."
        )
    return [f"Not read, since transformers doesn't load them with the model: {', '.join(others)}."] if others else []
