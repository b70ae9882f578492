"""Load a checkpoint's weights, and refuse one that transformers would run as another network than was saved.

transformers only warns of weights that are missing or left over, and ignores a class or a head's file that it doesn't
know.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from recipes.errors import InputError
from recipes.models.shapes import LAYER_SHAPES, fit_to_config
from recipes.models.sources import TRANSFORMERS_5, file_names, find_file, from_pretrained, loading

DTYPE = "dtype" if TRANSFORMERS_5 else "torch_dtype"  # the name of the argument, and of the config's setting
USE_OWN_CLASS = "Load it with your own class, and pass the loaded model and its tokenizer."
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


def load_weights(
    source: str, config: Any, auto: Any, trust_code: bool = False, *, new_head: bool = False
) -> tuple[Any, list[str]]:
    """The model in float32, and the weights of its head that the source has no values for.

    With ``new_head``, whatever was on top of the encoder may be left over.
    """
    if hasattr(config, LAYER_SHAPES):
        return _load_pruned(source, config, auto), []
    with loading(source, "weights"):
        options = {DTYPE: torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, info = from_pretrained(auto, source, trust_code, config=config, **options)

    def in_encoder(key: str) -> bool:
        part = key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        return part != "pooler" and part in dict(model.base_model.named_children()) and not key.endswith("_ids")

    untrained = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    if unfit := [key for key in (*untrained, *sorted(info["unexpected_keys"])) if in_encoder(key)]:
        raise InputError(
            f"The weights of {source} don't fit its config: {unfit[0]} and {len(unfit) - 1} more are missing, left "
            "over or of another shape. Save the model again with save_pretrained."
        )
    if not new_head and (extra := _left_over(model, info["unexpected_keys"])):
        raise InputError(
            f"{source} has weights that are left over in a {type(model).__name__}, which would be another network "
            f"without them: {', '.join(extra[:4])}. {USE_OWN_CLASS}"
        )
    return model.eval(), [] if model.base_model is model else untrained  # an embedder reads no pooler


def _load_pruned(source: str, config: Any, auto: Any) -> Any:
    """``from_pretrained`` would build every layer at full size."""
    if (path := find_file(source, "model.safetensors")) is None:
        raise InputError(f"{source} has a pruned model's config and no model.safetensors. Pass its pruned.h5 file.")
    with loading(source, "weights"), torch.random.fork_rng(devices=[]):
        model = fit_to_config(auto.from_config(config, trust_remote_code=False)).float()
        model.load_state_dict(load_file(path))
    return model.eval()


def _left_over(model: Any, keys: Iterable[str]) -> list[str]:
    """Of the saved weights that the model didn't take, those that may matter to its outputs.

    The harmless ones are the encoder's pooler, a pre-training head, or the head of the class that the config names.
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
            f"{USE_OWN_CLASS} If it computes what one of transformers' classes does, name that one under "
            "architectures in config.json."
        )


def check_other_files(source: str, *, complete: bool, encoder_only: bool = False) -> list[str]:
    """Refuse a head in a file of its own, and give a note on any other weights beside the model's.

    ``complete`` says that the model has a head or a pooling without them, so that only a file that is named
    like a head is refused. ``encoder_only`` says that the user asked for such a model's embeddings.
    """
    others = [name for name in file_names(source) if _WEIGHTS.fullmatch(name) and not _USUAL.fullmatch(name)]
    if heads := [name for name in others if not complete or (_HEAD.search(name) and not encoder_only)]:
        raise InputError(
            f"{source} has {heads[0]} beside its weights, which looks like a head that transformers would leave out. "
            f"{USE_OWN_CLASS} If the file is no part of the model, pass a folder without it."
        )
    return [f"Not read, since transformers doesn't load them with the model: {', '.join(others)}."] if others else []


def weights_size(source: str) -> int | None:
    folder = Path(str(transformers.utils.cached_file(source, "config.json", local_files_only=True))).parent
    weights = [*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")]
    return sum(file.stat().st_size for file in weights) or None
