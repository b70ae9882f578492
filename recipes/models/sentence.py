"""Read what sentence-transformers saves beside a model's weights. That library is not imported, and no name in its
files is: each is looked up among the few that are known."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import nn

from recipes.errors import InputError
from recipes.models.embedder import ACTIVATIONS, POOLINGS, Embedder, EmbedderSettings
from recipes.models.sources import find_file, loading, read_json

_SETTINGS = "config_sentence_transformers.json"
_OLDER_POOLINGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ASSUMED = "The model doesn't say how it pools, so its vector is the mean of its tokens', as in sentence-transformers."


def is_loaded_wrapper(model: Any) -> bool:
    return any(kind.__name__ in ("SentenceTransformer", "CrossEncoder") for kind in type(model).__mro__)


def encoder_folder(source: str) -> str:
    """The first releases kept the encoder in a folder of its own."""
    inner = Path(source, "0_Transformer")
    return str(inner) if inner.is_dir() and not Path(source, "config.json").is_file() else source


def embedder(encoder: Any, sources: Sequence[str]) -> tuple[Embedder, list[str]]:
    """The encoder with the steps that the first of these sources to have any lists, and notes for the report."""
    for source in sources:
        if modules := read_json(source, "modules.json"):
            try:
                return Embedder(encoder, *_steps(source, modules)), []
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"Can't read the modules of {source} ({error!r}). Save the model again.") from error
    return Embedder(encoder, EmbedderSettings()), [_ASSUMED]


def fit_tokenizer(tokenizer: Any, config: Any) -> None:
    """Give the tokenizer an embedder's length and case, so that the one saved for serving has them too."""
    settings = EmbedderSettings.of(config)
    tokenizer.model_max_length = settings.max_length or tokenizer.model_max_length
    if settings.lower_case and tokenizer.tokenize("The A") != tokenizer.tokenize("the a"):
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        if "do_lower_case" in tokenizer.init_kwargs:  # transformers builds BERT's normalizer anew from this
            tokenizer.do_lower_case = tokenizer.init_kwargs["do_lower_case"] = True


def read_cross_encoder(source: str, config: Any) -> None:
    """Copy a cross-encoder's activation and prompt into the config, where older releases kept the first."""
    saved = read_json(source, _SETTINGS) or {}
    if saved.get("model_type") == "CrossEncoder":
        found = {"activation_fn": saved.get("activation_fn"), "prompt": _default_prompt(saved)}
        known = getattr(config, "sentence_transformers", {})
        config.sentence_transformers = known | {name: value for name, value in found.items() if value}


def _steps(source: str, modules: list[dict[str, str]]) -> tuple[EmbedderSettings, list[nn.Sequential]]:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    theirs = all(module["type"].startswith("sentence_transformers.") for module in modules)
    if not theirs or kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}:
        raise _unsupported(source, f"the modules {', '.join(module['type'] for module in modules)}")
    pooling = _part(source, modules[1], "config.json")
    modes = pooling.get("pooling_mode") or [
        mode for mode, older in zip(POOLINGS, _OLDER_POOLINGS, strict=True) if pooling.get(f"pooling_mode_{older}")
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(POOLINGS):
        raise _unsupported(source, f"the pooling {json.dumps(modes)}")
    own, saved = _part(source, modules[0], "sentence_bert_config.json", {}), read_json(source, _SETTINGS) or {}
    prompts, default = saved.get("prompts") or {}, _default_prompt(saved)
    sides = [prompts.get(side) or "" for side in ("query", "document")]
    query, document = sides if any(sides) else (default, default)  # with neither, the user calls plain encode
    steps = [kind.lower() for kind in kinds[2:] if kind != "Dropout"]
    similarity = saved.get("similarity_fn_name") or "cosine"
    settings = EmbedderSettings(modes, steps, saved.get("truncate_dim"), similarity, query, document, default)
    if not pooling.get("include_prompt", True) and (settings.query_prompt or settings.document_prompt):
        raise _unsupported(source, "a pooling that leaves out the prompt")
    dense = [_dense(source, module) for module, kind in zip(modules, kinds, strict=True) if kind == "Dense"]
    return replace(settings, max_length=own.get("max_seq_length"), lower_case=bool(own.get("do_lower_case"))), dense


def _dense(source: str, module: dict[str, str]) -> nn.Sequential:
    config = _part(source, module, "config.json")
    activation = config["activation_function"].rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual"):
        raise _unsupported(
            source, f"a dense layer with {activation if activation not in ACTIVATIONS else 'a residual'}"
        )
    paths = (find_file(source, _inside(module, name)) for name in ("model.safetensors", "pytorch_model.bin"))
    path = next(filter(None, paths), None)
    if path is None:
        raise InputError(f"{source} has no weights in {module['path']}. Copy the whole folder, or save it again.")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True), device="meta")
    with loading(source, "dense layer"):
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        linear.load_state_dict(
            {key.removeprefix("linear."): value.float() for key, value in state.items()}, assign=True
        )
    return nn.Sequential(linear, getattr(nn, activation)())


def _part(source: str, module: dict[str, str], name: str, default: Any = None) -> Any:
    found = read_json(source, _inside(module, name)) or default
    if found is None:
        raise InputError(f"{source} has no {_inside(module, name)}. Copy the whole folder, or save the model again.")
    return found


def _inside(module: dict[str, str], name: str) -> str:
    return str(PurePosixPath(PurePosixPath(module["path"]).name, name))


def _default_prompt(saved: dict[str, Any]) -> str:
    return (saved.get("prompts") or {}).get(saved.get("default_prompt_name")) or ""


def _unsupported(source: str, what: str) -> InputError:
    return InputError(
        f"{source} has {what}, which can't be put in the graph. Use a model of an encoder, pooling, and any dense or "
        "normalising steps; or convert its encoder alone with recipes.export_onnx."
    )
