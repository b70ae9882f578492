"""The ``out`` folder: what goes into it, and what may be replaced there."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes import files
from recipes.errors import InputError
from recipes.goals.readme import readme
from recipes.measure import Report
from recipes.measure.quality import within
from recipes.tasks import Task

MODEL = "model.onnx"
PRUNED = "pruned.h5"
SMALL = "model.h5"
_ALWAYS = (MODEL, f"{MODEL}.data", "README.md", "report.json", "config.json")  # a model.onnx would hide a model.h5
# What transformers keeps of the source's way to cut and pad. Other tools would cut texts by these.
_CUTTING = ("max_length", "max_len", "stride", "truncation", "truncation_strategy", "padding", "pad_to_multiple_of")


def save_companions(folder: Path, config: Any, tokenizer: Any, inputs: Sequence[str], max_length: int) -> None:
    """The config, and a tokenizer that makes just these inputs, cuts at ``max_length`` and pads to the longest."""
    config.to_json_file(folder / "config.json")
    tokenizer = copy.deepcopy(tokenizer)
    for name in _CUTTING:
        tokenizer.init_kwargs.pop(name, None)
    tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = max_length
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = list(inputs)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
        backend.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id,
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=tokenizer.pad_token,
        )
    with files.os_errors():
        tokenizer.save_pretrained(folder)


def require_room(out: Path, draft: Path | None = None, others: Sequence[str] = ()) -> None:
    """Refuse an ``out`` that can't be written, or where one of our names is taken by a file that isn't ours."""
    files.require_writable(out)
    wanted = {*_ALWAYS, *others, *(path.name for path in (draft.iterdir() if draft else ()))}
    ours = _our_files(_previous(out))
    if taken := sorted(
        name for name in wanted if (out / name).is_dir() or ((out / name).exists() and name not in ours)
    ):
        raise InputError(
            f"{out} already holds {', '.join(taken)}, which recipes did not write and will not replace. "
            "Pass a new folder as out."
        )


def usable_folder(out: Any, names: Sequence[str], source: Path | None = None) -> Path:
    """``out`` as a path, if it has room for these files and ``source``, the model being compressed, would stay."""
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out is a {type(out).__name__}. Pass the path of a folder.")
    out = Path(out).expanduser()
    require_room(out, others=names)
    if source and source.resolve().parent == out.resolve() and source.name in _our_files(_previous(out)):
        raise InputError(f"This run would replace {source}, the model that it starts from. Pass another folder as out.")
    return out


def publish(
    draft: Path, out: Path, report: Report, *, pairs: bool, classes: Sequence[str], task: Task | None = None
) -> Report:
    """Move the draft into ``out`` with its report and README, unless that would replace a better result."""
    require_room(out, draft)
    previous = _previous(out)
    has_model = any(name.startswith("model.") and (out / name).is_file() for name in _our_files(previous))
    if has_model and previous and _standing(previous) > _standing(report):
        note = "Nothing was written: out holds a model with a better verdict. To keep this one, pass another out."
        return replace(report, notes=(*report.notes, note))
    report = replace(
        report, files=tuple(sorted({path.name for path in draft.iterdir()} | {"README.md", "report.json"}))
    )
    files.remove_leftovers(out)
    with files.staging(out, stale=_our_files(previous)) as staged:
        for path in list(draft.iterdir()):
            shutil.move(path, staged)
        page = readme(report, pairs=pairs, classes=classes, task=task)
        (staged / "README.md").write_text(page, encoding="utf-8", errors="backslashreplace")  # a name may not be UTF-8
        report.save(staged / "report.json")
    return report


def _standing(report: Report) -> int:
    """Best is ``met``, and next a drop that is within ``max_drop`` on too few rows."""
    if report.verdict == "met":
        return 1 if report.shown is None else 2  # a report without that field may rest on any number of rows
    return int(report.verdict == "unclear" and within(report.rows[-1].change or 0, report.max_drop or 0))


def _previous(out: Path) -> Report | None:
    try:
        return Report.load(out / "report.json")
    except InputError:
        return None


def _our_files(previous: Report | None) -> set[str]:
    """Plain names only, so that an edited report can't point outside the folder."""
    return {name for name in (previous.files if previous else ()) if Path(name).name == name and name != ".."}
