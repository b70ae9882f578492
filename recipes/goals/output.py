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
from recipes.goals.tools import JS_GRAPH, link_graph, use_older_names
from recipes.measure import Report
from recipes.measure.quality import within
from recipes.tasks import Task

MODEL = "model.onnx"
PRUNED = "pruned.h5"
SMALL = "model.h5"
_ALWAYS = (MODEL, f"{MODEL}.data", "README.md", "report.json", "config.json")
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
    use_older_names(folder / "tokenizer_config.json")


def require_room(out: Path, draft: Path | None = None, others: Sequence[str] = ()) -> None:
    """Refuse an ``out`` that can't be written, or where one of our names is taken by a file that isn't ours."""
    files.require_writable(out)
    wanted, ours = {*_ALWAYS, *others, *(files.names_in(draft) if draft else ())}, _our_files(out)
    taken = [name for name in wanted if (out / name).is_dir() or ((out / name).exists() and name not in ours)]
    taken += [name.partition("/")[0] for name in wanted if not _stays_inside(out, name)]
    if taken:
        raise InputError(
            f"{out} already holds {', '.join(sorted(set(taken)))}, which recipes did not write and will not replace. "
            "Pass a new folder as out."
        )


def usable_folder(out: Any, names: Sequence[str], source: Path | None = None) -> Path:
    """``out`` as a path, if it has room for these files and ``source``, the model being compressed, would stay."""
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out is a {type(out).__name__}. Pass the path of a folder.")
    out = Path(out).expanduser()
    require_room(out, others=names)
    if source and source.resolve().parent == out.resolve() and source.name in _our_files(out):
        raise InputError(f"This run would replace {source}, the model that it starts from. Pass another folder as out.")
    return out


def publish(
    draft: Path, out: Path, report: Report, *, pairs: bool, classes: Sequence[str], task: Task | None = None
) -> Report:
    """Move the draft into ``out`` with its report and README, unless that would replace a better result."""
    linked = (draft / MODEL).is_file() and not (draft / f"{MODEL}.data").exists()  # transformers.js can't read that
    require_room(out, draft, [JS_GRAPH] * linked)
    previous = _previous(out)
    has_model = any(name.startswith("model.") and (out / name).is_file() for name in _our_files(out))
    if has_model and previous and _standing(previous) > _standing(report) and not _same_curve(previous, report):
        note = "Nothing was written: out holds a model with a better verdict. To keep this one, pass another out."
        return replace(report, notes=(*report.notes, note))
    names = tuple(sorted({*files.names_in(draft), *[JS_GRAPH] * linked, "README.md", "report.json"}))
    report = replace(report, files=names, pairs=pairs, classes=tuple(map(str, classes)))
    files.remove_leftovers(out)
    with files.staging(out, stale=_our_files(out)) as staged:
        for path in list(draft.iterdir()):
            shutil.move(path, staged)
        if linked:
            link_graph(staged / MODEL)
        page = readme(report, pairs=pairs, classes=classes, task=task)
        (staged / "README.md").write_text(page, encoding="utf-8", errors="backslashreplace")  # a name may not be UTF-8
        report.save(staged / "report.json")
    return report


def _standing(report: Report) -> int:
    """Best is ``met``, and next a drop that is within ``max_drop`` on too few rows."""
    if report.verdict == "met":
        return 1 if report.shown is None else 2  # a report without that field may rest on any number of rows
    return int(report.verdict == "unclear" and within(report.rows[-1].change or 0, report.max_drop or 0))


def _same_curve(one: Report, other: Report) -> bool:
    """Then the user has asked for another point, and can have the first one back at any time."""
    return bool(one.curve) and [point["ms"] for point in one.curve] == [point["ms"] for point in other.curve]


def _previous(out: Path) -> Report | None:
    try:
        return Report.load(out / "report.json")
    except InputError:
        return None


def _our_files(out: Path) -> set[str]:
    """Those that the report there lists. One that was edited can't point outside the folder."""
    return {name for name in getattr(_previous(out), "files", ()) if _stays_inside(out, name)}


def _stays_inside(out: Path, name: str) -> bool:
    """Whether this is a plain name, or one in a subfolder that is neither a link nor a file."""
    *above, _ = parts = name.split("/")
    if len(above) > 1 or any(Path(part).name != part or part in ("", "..") for part in parts):
        return False
    return not any((out / part).is_symlink() or (out / part).is_file() for part in above)
