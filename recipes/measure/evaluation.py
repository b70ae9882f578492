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

from recipes import machine
from recipes.data import Data, load_data, sample_rows
from recipes.errors import InputError, require_counts, require_seed
from recipes.measure.backends import OnnxBackend
from recipes.measure.comparison import compare
from recipes.measure.predictor import Predictor
from recipes.measure.quality import check_max_drop
from recipes.measure.report import Report
from recipes.models import Model, load_checkpoint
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
    """Measure a hub name, a folder, an ``.onnx`` file or a loaded model on the validation split, or the only split.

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
    path = _onnx_file(model)
    if path is None:
        checkpoint = load_checkpoint(model, tokenizer)
        predictor = Predictor.of(checkpoint, rows, max_length=max_length, threads=threads, label_names=label_names)
        return checkpoint.name, predictor
    backend = OnnxBackend(path, threads or machine.usable_cores())
    config = _config_of(path, backend)
    require_classifier(str(path), config, config.architectures or [])
    if tokenizer is None and not any(path.parent.glob("tokenizer*.json")):
        raise InputError(
            f"There is no tokenizer beside {path}. Save it there, or pass tokenizer= with a name or folder."
        )
    tokenizer = load_tokenizer(path.parent if tokenizer is None else tokenizer)
    answers = "start_logits" in backend.outputs or ("logits" not in backend.outputs and saved_to_answer(config))
    task = find_task(config, rows, label_names=label_names, answers=answers)
    name = f"{path.resolve().parent.name}/{path.name}"
    return name, Predictor(backend, tokenizer, task, task.token_limit(config, tokenizer, max_length))


def _onnx_file(model: Model) -> Path | None:
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return path
    is_checkpoint = any(path.glob("*.safetensors")) or any(
        path.glob("pytorch_model*.bin")
    )  # then the folder means that
    return path / "model.onnx" if (path / "model.onnx").is_file() and not is_checkpoint else None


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
