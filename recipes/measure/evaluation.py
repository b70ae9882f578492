"""``recipes.evaluate``: score and time a model in any form, alone or beside a baseline."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import transformers

from recipes import machine, storage
from recipes.data import Data, load_data, sample_rows
from recipes.errors import InputError, require_counts, require_seed
from recipes.measure.backends import OnnxBackend
from recipes.measure.comparison import compare
from recipes.measure.predictor import Predictor
from recipes.measure.quality import check_max_drop
from recipes.measure.report import Report
from recipes.models import Checkpoint, Model, load_checkpoint
from recipes.models.checkpoint import load_config, load_tokenizer, require_classifier, saved_to_answer
from recipes.tasks import WindowedTask, find_task


def evaluate(
    model: Model,
    data: Data,
    *,
    baseline: Model | None = None,
    tokenizer: Any = None,
    max_drop: float = 0.01,
    eval_rows: int | None = None,
    max_length: int | None = None,
    batch_size: int = 1,
    threads: int | None = None,
    label_names: Sequence[str] | None = None,
    seed: int = 0,
) -> Report:
    """Measure a hub name, a folder, an ONNX or HDF5 file or a loaded model on the validation split, or the only split.

    With a ``baseline``, in any of those forms, the report has the paired change from it and a verdict on ``max_drop``.
    Both then cut texts at the same length, by default the model's own. Question answering cuts no context:
    ``max_length`` is the size of its windows, by default 384.
    """
    check_max_drop(max_drop)
    require_seed(seed)
    require_counts(eval_rows=eval_rows, max_length=max_length, batch_size=batch_size, threads=threads)
    splits = load_data(data)
    rows = sample_rows(splits.get("validation", splits.get("train")), eval_rows, seed)
    shared = {"tokenizer": tokenizer, "threads": threads, "label_names": label_names}
    name, predictor = open_predictor(model, rows, max_length=max_length, **shared)
    variants, notes = {"model": predictor}, []
    if baseline is not None:
        other, first = open_predictor(baseline, rows, max_length=predictor.max_length, **shared)
        reads = "reads windows of" if isinstance(first.task, WindowedTask) else "cuts texts at"
        variants = {"baseline": first, **variants}
        notes = [f"The baseline is {other}, and it too {reads} {first.max_length} tokens."]
    report = compare(variants, rows, model=name, batch_size=batch_size, max_drop=max_drop)
    report = replace(report, notes=(*report.notes, *notes))
    report.warn_unless_met()
    return report


def open_predictor(
    model: Model,
    rows: datasets.Dataset,
    *,
    tokenizer: Any = None,
    max_length: int | None = None,
    threads: int | None = None,
    label_names: Sequence[str] | None = None,
) -> tuple[str, Predictor]:
    """A name for the model, and a predictor for it on rows like these."""
    path = _model_file(model)
    if path is None or path.suffix.lower() != ".onnx":
        checkpoint = load_checkpoint(model, tokenizer) if path is None else _stored_checkpoint(path, tokenizer)
        predictor = Predictor.of(checkpoint, rows, max_length=max_length, threads=threads, label_names=label_names)
        return checkpoint.name, predictor
    backend = OnnxBackend(path, threads or machine.usable_cores())
    config = _config_of(path, backend)
    require_classifier(str(path), config, config.architectures or [])
    tokenizer = load_tokenizer(_tokenizer_for(path, tokenizer))
    answers = "start_logits" in backend.outputs or ("logits" not in backend.outputs and saved_to_answer(config))
    task = find_task(config, rows, label_names=label_names, answers=answers)
    return _name(path), Predictor(backend, tokenizer, task, task.token_limit(config, tokenizer, max_length))


def _model_file(model: Model) -> Path | None:
    """The ONNX or HDF5 file that is meant. A folder with PyTorch weights means those."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    if path.suffix.lower() in (".onnx", ".h5", ".hdf5") and not path.is_dir():
        return path
    from_inc = (path / "inc_config.json").is_file()  # weights that only INC's environment can open
    if not from_inc and (any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))):
        return None
    return next((file for file in (path / "model.onnx", path / "model.h5") if file.is_file()), None)


def _stored_checkpoint(path: Path, tokenizer: Any) -> Checkpoint:
    checkpoint = load_checkpoint(storage.load(path), _tokenizer_for(path, tokenizer))
    return replace(checkpoint, name=_name(path), size=path.stat().st_size)


def _tokenizer_for(path: Path, tokenizer: Any) -> Any:
    if tokenizer is None and not any(path.parent.glob("tokenizer*.json")):
        raise InputError(
            f"There is no tokenizer beside {path}. Save it there, or pass tokenizer= with a name or folder."
        )
    return path.parent if tokenizer is None else tokenizer


def _name(path: Path) -> str:
    return f"{path.resolve().parent.name}/{path.name}"


def _config_of(path: Path, backend: OnnxBackend) -> Any:
    """The config that our writers put inside the file, or else the one beside it."""
    properties = backend.session.get_modelmeta()
    if properties.producer_name == "compression-recipes":
        settings = json.loads(properties.custom_metadata_map["config"])
        if settings["model_type"] in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        return transformers.PretrainedConfig.from_dict(settings)
    if not (path.parent / "config.json").is_file():
        raise InputError(f"There is no config.json beside {path} to name its classes. Copy the model's own there.")
    return load_config(str(path.parent))
