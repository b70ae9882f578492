"""Put the page together: its own files, its libraries, the model, and what it must know about the task."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from recipes import files, storage
from recipes.demo.libraries import library_files
from recipes.errors import InputError
from recipes.measure import Report
from recipes.models.embedder import EmbedderSettings
from recipes.models.heads import class_names
from recipes.runtime import export_onnx
from recipes.tasks import QuestionAnswering, TokenClassification
from recipes.tasks.regression import CrossEncoding
from recipes.tasks.token_classification import WORD, standard_tags

_PAGE = Path(__file__).with_name("page")
_SETTINGS = "demo.json"


def export_page(out: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write the page and the model of ``out`` to a new folder, which any static host can serve."""
    folder = Path(folder).expanduser()
    files.require_writable(folder)
    if not files.is_empty(folder):
        raise InputError(f"{folder} is not empty, and the page is not written over anything. Pass a new folder.")
    with files.staging(folder) as staged:
        write_site(Path(out).expanduser(), staged)
    return folder


def write_site(out: Path, site: Path) -> None:
    """The report is left out, since it may quote the user's rows."""
    if not (out / "report.json").is_file() or not any((out / name).is_file() for name in ("model.onnx", "model.h5")):
        raise InputError(f"{out} has no model with its report.json. Pass a folder that compress wrote.")
    if not (out / "tokenizer.json").is_file():
        raise InputError(f"{out} has no tokenizer.json, since its tokenizer is written in Python. Serve it there.")
    if (out / "model.onnx.data").exists():
        raise InputError(f"The model in {out} has 2 GB or more, which a browser can't hold. Compress a smaller one.")
    (site / _SETTINGS).write_text(json.dumps(_settings(out)), encoding="utf-8")
    sources = {path.name: path for path in _PAGE.iterdir()} | library_files()
    for name in ("model.onnx", "tokenizer.json"):
        sources |= {name: out / name} if (out / name).is_file() else {}
    for name, source in sources.items():
        (site / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, site / name)
    if "model.onnx" not in sources:  # the goal size of the first release wrote no graph
        export_onnx(storage.load(out / "model.h5"), site / "model.onnx", int8=True, tokenizer=out, packed=True)


def _settings(out: Path) -> dict[str, Any]:
    report, config = Report.load(out), transformers.PretrainedConfig.from_json_file(out / "config.json")
    task, classes = report.task or "classification", list(report.classes) or class_names(config)
    windowed: Any = QuestionAnswering if task == "question-answering" else TokenClassification
    found = {
        "model": report.model,
        "task": task,
        "pairs": report.pairs,  # an older report doesn't say, and the page then offers a second text
        "classes": classes,
        "max_length": report.max_length,
        "threshold": (report.threshold or {}).get("value", 0.5),
        "stride": windowed.stride,
    }
    if task == "embedding":
        return found | asdict(EmbedderSettings.of(config)) | {"max_length": report.max_length}
    if task == "question-answering":
        return found | {name: getattr(QuestionAnswering, name) for name in ("question_tokens", "answer_tokens")}
    if task == "token-classification":
        return found | {"tags": [standard_tags(classes)[name] for name in classes], "word": WORD}
    return found | asdict(CrossEncoding.of(config) if task in ("regression", "reranking") else CrossEncoding())
