"""Open a model in any form for measuring: a checkpoint, an HDF5 file, or an ONNX file from any exporter."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from recipes import machine, storage
from recipes.errors import InputError
from recipes.measure.backends import Backend, OnnxBackend, PooledBackend, TorchBackend
from recipes.measure.report import Report
from recipes.models import Checkpoint, Model, heads, load_checkpoint
from recipes.models.embedder import OUTPUT, EmbedderSettings
from recipes.models.provenance import file_hashes, is_hub_name
from recipes.models.sentence import fit_tokenizer
from recipes.models.sources import find_file, load_config
from recipes.models.tokenization import load_tokenizer, token_limit
from recipes.runtime.session import external_files


@dataclass(frozen=True)
class LoadedModel:
    """A model behind a backend, with what ``Predictor.of`` needs to find its task."""

    name: str
    backend: Backend
    head: str | None
    config: Any
    tokenizer: Any
    provenance: Callable[[], dict[str, Any]]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, checkpoint: Checkpoint, threads: int | None) -> LoadedModel:
        model, tokenizer = checkpoint.model, checkpoint.tokenizer
        backend = TorchBackend(model, tokenizer, threads or machine.usable_cores(), checkpoint.size)
        head = heads.head_of(model)
        return cls(checkpoint.name, backend, head, model.config, tokenizer, checkpoint.provenance, checkpoint.notes)


def open_model(
    model: Model, *, tokenizer: Any = None, threads: int | None = None, like: LoadedModel | None = None, **loading: Any
) -> LoadedModel:
    """``loading`` goes to ``load_checkpoint``. A file takes the tokenizer and config that it lacks from ``like``."""
    if (path := model_file(model)) is not None and path.suffix.lower() == ".onnx":
        backend = OnnxBackend(path, threads or machine.usable_cores())
        return _open_onnx(backend, tokenizer, like, loading.get("trust_code", False))
    return LoadedModel.of(open_checkpoint(model, tokenizer, like, **loading), threads)


def open_models(
    models: dict[str, Model], base_model: Any, task: str | None, revision: str | None, **options: Any
) -> dict[str, LoadedModel]:
    """Open a model and its baseline. Another exporter's file comes last, since it may need the other's tokenizer."""
    named = {role: model for role, model in models.items() if isinstance(model, str | Path) and not model_file(model)}
    adapters = [role for role, model in named.items() if base_model and find_file(str(model), "adapter_config.json")]
    if base_model and not adapters:
        raise InputError("base_model is for an adapter's folder, and no model here is one. Leave it out.")
    pinned = next((role for role, model in named.items() if is_hub_name(model)), None)
    if revision is not None and pinned is None:
        raise InputError("revision is for a model on the hub, and no model here is one. Leave it out.")
    opened: dict[str, LoadedModel] = {}
    for role in sorted(models, key=lambda role: _may_be_incomplete(models[role])):
        like = next(iter(opened.values()), None)
        task = "embedding" if like and like.head == heads.EMBEDDING else task
        base = base_model if role in adapters else None
        own = revision if role == pinned else None
        opened[role] = open_model(models[role], like=like, task=task, base_model=base, revision=own, **options)
    return {role: opened[role] for role in models}


def open_checkpoint(model: Model, tokenizer: Any = None, like: LoadedModel | None = None, **loading: Any) -> Checkpoint:
    """Like ``load_checkpoint``, but it also opens a file that ``recipes.save`` wrote."""
    if (path := model_file(model)) is None or path.suffix.lower() == ".onnx":
        return load_checkpoint(model, tokenizer, **loading)
    checkpoint = load_checkpoint(storage.load(path), _tokenizer_for(path, tokenizer, like), **loading)
    return replace(checkpoint, name=_name(path), size=path.stat().st_size, source=partial(file_provenance, path))


def file_provenance(path: Path) -> dict[str, Any]:
    """The hash of an ONNX or HDF5 file, and of any weights that it keeps beside itself."""
    beside = external_files(path) if path.suffix.lower() == ".onnx" else ()
    return {"sha256": file_hashes(path.parent, [path, *(path.parent / name for name in beside)])}


def model_file(model: Model) -> Path | None:
    """The ONNX or HDF5 file that ``model`` names or holds. None for a folder that has PyTorch weights too."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(model))
    if path.suffix.lower() in (".onnx", ".h5", ".hdf5") and not path.is_dir():
        return path
    from_inc = (path / "inc_config.json").is_file()  # weights that only INC's environment can open
    if not from_inc and (any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))):
        return None
    found = [file for file in (path / "model.onnx", path / "model.h5") if file.is_file()]
    with suppress(InputError):  # the goal size writes both, and its report is of the second
        found = found[::-1] if len(found) == 2 and Report.load(path).goal == "size" else found
    return next(iter(found), None)


def _may_be_incomplete(model: Model) -> bool:
    """A file that ``compress`` didn't write may lack a tokenizer, a config or its pooling."""
    return (path := model_file(model)) is not None and not (path.parent / "report.json").is_file()


def _open_onnx(backend: OnnxBackend, tokenizer: Any, like: LoadedModel | None, trust_code: bool) -> LoadedModel:
    path = Path(backend.path)
    config = _config_of(path, backend, like, trust_code)
    heads.require_classifier(str(path), config, config.architectures or [])
    tokenizer = load_tokenizer(_tokenizer_for(path, tokenizer, like), trust_code)
    if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, but {path} has embeddings for {config.vocab_size:,}. If its "
            "vocabulary was trimmed, pass tokenizer= with the folder that compress wrote it to."
        )
    head = _onnx_head(backend, heads.saved_head(config), like)
    if like and head == like.head == heads.EMBEDDING and not hasattr(config, "embedder"):
        config.embedder = like.config.embedder | {"max_length": token_limit(like.config, like.tokenizer)}
        fit_tokenizer(tokenizer, config)
    provenance = partial(file_provenance, path)
    if head != heads.EMBEDDING or OUTPUT in backend.outputs:
        return LoadedModel(_name(path), backend, head, config, tokenizer, provenance)
    pooled = PooledBackend(backend, EmbedderSettings.of(config))
    note = f"{path.name} gives a vector for each token, which were pooled by {' and '.join(pooled.settings.pooling)}."
    return LoadedModel(_name(path), pooled, head, config, tokenizer, provenance, (note,))


def _onnx_head(backend: OnnxBackend, saved: str | None, like: LoadedModel | None) -> str:
    """The file's head: by its outputs if they have transformers' names, or else by its config or the other model."""
    ranks = {output.name: len(output.shape) for output in backend.session.get_outputs()}
    if "start_logits" in ranks:
        return heads.ANSWER
    if ranks.get("logits"):
        return heads.TOKEN if ranks["logits"] == 3 else heads.SEQUENCE
    if OUTPUT in ranks or (saved is None and backend.outputs[0] in PooledBackend.READS):
        return heads.EMBEDDING
    return saved or (like.head if like else None) or heads.SEQUENCE


def _tokenizer_for(path: Path, tokenizer: Any, like: LoadedModel | None) -> Any:
    if tokenizer is not None or any(path.parent.glob("tokenizer*.json")):
        return path.parent if tokenizer is None else tokenizer
    if like is None:
        raise InputError(
            f"There is no tokenizer beside {path}. Save it there, or pass tokenizer= with a name or folder."
        )
    return like.tokenizer


def _name(path: Path) -> str:
    return f"{Path(os.path.abspath(path)).parent.name}/{path.name}"


def _config_of(path: Path, backend: OnnxBackend, like: LoadedModel | None, trust_code: bool) -> Any:
    """The config that our writers put inside the file, or else the one beside it."""
    properties = backend.session.get_modelmeta()
    if properties.producer_name == "compression-recipes":
        settings = json.loads(properties.custom_metadata_map["config"])
        if settings["model_type"] in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        return transformers.PretrainedConfig.from_dict(settings)
    if (path.parent / "config.json").is_file():
        return load_config(str(path.parent), trust_code)
    if like is None:
        raise InputError(f"There is no config.json beside {path} to name its classes. Copy the model's own there.")
    return like.config
