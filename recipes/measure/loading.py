"""Open a model in any form for measuring: a checkpoint, an HDF5 file, or an ONNX file from any exporter."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import transformers

from recipes import machine, storage
from recipes.errors import InputError
from recipes.measure.backends import Backend, OnnxBackend, PooledBackend, TorchBackend
from recipes.measure.predictor import Predictor
from recipes.models import Checkpoint, Model, heads, load_checkpoint
from recipes.models.embedder import OUTPUT, EmbedderSettings
from recipes.models.sentence import fit_tokenizer
from recipes.models.sources import load_config
from recipes.models.tokenization import load_tokenizer, token_limit
from recipes.tasks import find_task


@dataclass(frozen=True)
class Opened:
    name: str
    backend: Backend
    head: str
    config: Any
    tokenizer: Any
    notes: tuple[str, ...] = ()

    def predictor(
        self,
        rows: datasets.Dataset,
        task: str | None = None,
        max_length: int | None = None,
        label_names: Sequence[str] | None = None,
    ) -> Predictor:
        found = find_task(self.config, rows, label_names=label_names, head=self.head, task=task)
        return Predictor(
            self.backend, self.tokenizer, found, found.token_limit(self.config, self.tokenizer, max_length)
        )


def open_model(
    model: Model, *, tokenizer: Any = None, threads: int | None = None, like: Opened | None = None, **loading: Any
) -> Opened:
    """``loading`` goes to ``load_checkpoint``. A file takes the tokenizer and config that it lacks from ``like``."""
    path, threads = model_file(model), threads or machine.usable_cores()
    if path is not None and path.suffix.lower() == ".onnx":
        return _open_onnx(OnnxBackend(path, threads), tokenizer, like, loading.get("trust_code", False))
    checkpoint = open_checkpoint(model, tokenizer, like, **loading)
    network = checkpoint.model
    backend = TorchBackend(network, checkpoint.tokenizer, threads, checkpoint.size)
    head = str(heads.head_of(network))
    return Opened(checkpoint.name, backend, head, network.config, checkpoint.tokenizer, checkpoint.notes)


def open_checkpoint(model: Model, tokenizer: Any = None, like: Opened | None = None, **loading: Any) -> Checkpoint:
    """``load_checkpoint``, for a file of ``recipes.save`` too."""
    if (path := model_file(model)) is None or path.suffix.lower() == ".onnx":
        return load_checkpoint(model, tokenizer, **loading)
    checkpoint = load_checkpoint(storage.load(path), _tokenizer_for(path, tokenizer, like), **loading)
    return replace(checkpoint, name=_name(path), size=path.stat().st_size)


def model_file(model: Model) -> Path | None:
    """The ONNX or HDF5 file that is meant. A folder with PyTorch weights means those."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(model))
    if path.suffix.lower() in (".onnx", ".h5", ".hdf5") and not path.is_dir():
        return path
    from_inc = (path / "inc_config.json").is_file()  # weights that only INC's environment can open
    if not from_inc and (any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))):
        return None
    return next((file for file in (path / "model.onnx", path / "model.h5") if file.is_file()), None)


def stands_alone(model: Model) -> bool:
    """Whether it has all that it needs. Another exporter's file may lack a tokenizer, a config or its pooling."""
    return (path := model_file(model)) is None or (path.parent / "report.json").is_file()


def _open_onnx(backend: OnnxBackend, tokenizer: Any, like: Opened | None, trust_code: bool) -> Opened:
    path = Path(backend.path)
    config = _config_of(path, backend, like, trust_code)
    heads.require_classifier(str(path), config, config.architectures or [])
    tokenizer = load_tokenizer(_tokenizer_for(path, tokenizer, like), trust_code)
    head = _onnx_head(backend, heads.saved_head(config), like)
    if head != heads.EMBEDDING:
        return Opened(_name(path), backend, head, config, tokenizer)
    if not hasattr(config, "embedder") and like and like.head == heads.EMBEDDING:
        config.embedder = like.config.embedder | {"max_length": token_limit(like.config, like.tokenizer)}
        fit_tokenizer(tokenizer, config)
    if OUTPUT in backend.outputs:
        return Opened(_name(path), backend, head, config, tokenizer)
    pooled = PooledBackend(backend, EmbedderSettings.of(config))
    note = f"{path.name} gives a vector for each token, which were pooled by {' and '.join(pooled.settings.pooling)}."
    return Opened(_name(path), pooled, head, config, tokenizer, (note,))


def _onnx_head(backend: OnnxBackend, saved: str | None, like: Opened | None) -> str:
    """Outputs with transformers' names say what the file is; failing those, its config or the other model does."""
    ranks = {output.name: len(output.shape) for output in backend.session.get_outputs()}
    if "start_logits" in ranks:
        return heads.ANSWER
    if ranks.get("logits"):
        return heads.TOKEN if ranks["logits"] == 3 else heads.SEQUENCE
    if OUTPUT in ranks or (saved is None and backend.outputs[0] in PooledBackend.READS):
        return heads.EMBEDDING
    return saved or (like.head if like else heads.SEQUENCE)


def _tokenizer_for(path: Path, tokenizer: Any, like: Opened | None) -> Any:
    if tokenizer is not None or any(path.parent.glob("tokenizer*.json")):
        return path.parent if tokenizer is None else tokenizer
    if like is None:
        raise InputError(
            f"There is no tokenizer beside {path}. Save it there, or pass tokenizer= with a name or folder."
        )
    return like.tokenizer


def _name(path: Path) -> str:
    return f"{Path(os.path.abspath(path)).parent.name}/{path.name}"


def _config_of(path: Path, backend: OnnxBackend, like: Opened | None, trust_code: bool) -> Any:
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
