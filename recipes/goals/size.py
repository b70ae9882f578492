"""The goal ``size``: the smallest ``model.h5`` that stays close enough, or the closest under a size, and its graph."""

from __future__ import annotations

import shutil
import warnings
from dataclasses import replace
from typing import Any

import datasets

from recipes import machine, progress, storage
from recipes.errors import AccuracyWarning, InputError, first_line
from recipes.goals import output, size_files, size_students
from recipes.goals.int8 import smoothquant_scales
from recipes.goals.job import Job, Outcome
from recipes.goals.search import Search, Trial, trial_table
from recipes.measure import Report
from recipes.measure.quality import within
from recipes.measure.sizes import sizes
from recipes.models import find_encoder
from recipes.models.blocks import DESCRIBED
from recipes.quantize.post_training import round_to_nearest
from recipes.runtime import export_onnx
from recipes.runtime.stored_codes import store_scales
from recipes.storage.saving import checked_record

MOST_RATIO = 500  # that max_mb may ask for
_TUNING_SHARE = 0.07  # of the time, for the original to read the tuning rows: more of them let a smaller file pass
_QUANTIZING_SHARE = 0.3  # the least of the time that the students leave for making and testing files
_SECONDS_PER_MILLION_WEIGHTS = 0.3  # to write the graph, and maybe to round to nearest, save and load
_SEVEN_BITS = "so the weights were only rounded to 7 bits"
_NEAREST = "so the weights were only rounded to the nearest step"


def check(model: Any, max_mb: float | None) -> None:
    """Refuse, before any work, what no ``model.h5`` can be."""
    try:
        checked_record(model)
    except (InputError, TypeError) as error:
        raise InputError(
            "The goal size needs a model that transformers can rebuild from its config, since the file must load "
            f"alone, and for this one {first_line(error).partition('. ')[0]}. Use the goal int8."
        ) from error
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError("Some of the model's weights are NaN or infinite. Use a checkpoint from before it diverged.")
    least = 4 * _millions(model) / MOST_RATIO
    if max_mb is not None and max_mb < least:
        raise InputError(
            f"max_mb={max_mb:g} is over {MOST_RATIO} times smaller than the model, which no search reaches. "
            f"Try {10 * least:.2g}, which is {MOST_RATIO // 10} times."
        )


def run(job: Job) -> Outcome:
    """Put ``model.h5`` in the draft, and ``model.onnx`` with the same weights."""
    outcome = _smallest(job)
    machine.release_memory()
    model: Any = storage.load(job.draft / output.SMALL)
    try:
        return _with_graph(job, model, replace(outcome, student=model))
    except InputError as error:
        for part in job.draft.glob(f"{output.MODEL}*"):
            part.unlink()
        return replace(outcome, notes=(*outcome.notes, f"There is no model.onnx. {error}"))


def with_sizes(job: Job, report: Report) -> Report:
    """Add each file's sizes. The graph's row, which is the second of three if there is a graph, is set apart."""
    original, *graph, result = report.rows
    found = {name: sizes(job.draft / name) for name in (output.SMALL, *(row.variant for row in graph))}
    if graph and not within(graph[0].change or 0, job.max_drop) and report.verdict == "met":
        note = "The verdict is about model.h5. On these rows, model.onnx loses more than max_drop."
        report = replace(report, notes=(*report.notes, note))
    return replace(report, rows=(original, result), graph=graph[0] if graph else None, sizes=found)


def _with_graph(job: Job, model: Any, outcome: Outcome) -> Outcome:
    """In int8, unless nothing was rounded, or rounding the activations too is what misses ``max_drop``."""
    path, tokenizer = job.draft / output.MODEL, job.student_tokenizer()
    options: Any = {"tokenizer": tokenizer, "batch_invariant": job.batch_invariant, "packed": True}
    rounded = not outcome.lossless
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the report scores it on real text
        writer = export_onnx(model, path, rounded, target=job.target, **options).writer
        outputs, lost = job.check(path, job.batch_size)
        if lost and rounded and job.target != "standard" and job.lost(outcome.outputs) is None:
            export_onnx(model, path, True, target="standard", **options)
            note = f"In int8 the graph lost {100 * lost:.2f} points, so it computes in float, which is slower."
            outcome = replace(outcome, notes=(*outcome.notes, note), target="standard")
            outputs = job.check(path, job.batch_size)[0]
    return replace(outcome, graph_outputs=outputs, writer=writer)


def _smallest(job: Job) -> Outcome:
    if not job.max_mb and not job.max_drop:
        return _lossless(job, "No rounded model can promise max_drop=0")
    if job.max_mb and job.max_mb > 4 * _millions(job.model):
        outcome = _lossless(job, "The whole model fits in max_mb")
        if (job.draft / output.SMALL).stat().st_size <= 1e6 * job.max_mb:
            return outcome
    # The original has read the held-out rows by now. That time goes to the graph, which must read them too.
    search = Search(
        job, job.budget.left_to_search() - _SECONDS_PER_MILLION_WEIGHTS * _millions(job.model), _TUNING_SHARE
    )
    count, notes = len(search.rows), []
    reading = count * job.budget.row_seconds / 2  # for the original to read the tuning rows
    if not search.has_rows:
        result = _NEAREST if job.max_mb else _SEVEN_BITS
        notes.append(f"The search needs {search.rows_needed}, {result}. Pass more, labelled or not.")
        if not job.max_mb:
            return _seven_bits(job, job.train, notes[0])
    elif find_encoder(job.model) is None:
        notes.append(f"Pruning and GPTQ take only {DESCRIBED}, {_NEAREST}.")
    elif not search.trials and 2.5 * search.students.pruning_seconds + 3 * reading > search.left:
        advice = "Raise minutes, or pass threads=1 if other work shares the CPU."
        notes.append(f"There was no time for pruning or GPTQ, {_NEAREST}. {advice}")
    if notes:  # a step size means something else without GPTQ, so the two kinds of trial never mix
        progress.notice(notes[0])
        search.resume("history-nearest")
    search.begin(reading / 2)
    outcome = _deliver(search, *_acceptable(search, gptq=not notes))
    return replace(outcome, notes=(*notes, *outcome.notes), tuning_rows=count)


def _acceptable(search: Search, gptq: bool) -> tuple[list[Trial], bool]:
    """The files that pass the test, or that fit ``max_mb``, with the best one last; and whether the test began anew."""
    if gptq:
        size_students.train(search, max(_QUANTIZING_SHARE * search.seconds, size_files.seconds_for(search, 4, 0.7)))
        search.students.stop_training()
    models = [size_files.Files(search, student, gptq) for student in size_students.to_quantize(search)]
    if search.job.max_mb:
        return models[0].fitting(1e6 * search.job.max_mb), False
    files, again = models.pop(0), False
    while not (passed := files.passing()):
        if not models or not (models[0].made or search.left > size_files.seconds_for(search, 1, models[0].share)):
            return files.retry(), True
        files, again = models.pop(0), True
    return passed, again or passed[0].tested  # a resumed search may find the file of a retry


def _deliver(search: Search, acceptable: list[Trial], again: bool) -> Outcome:
    """A file whose verdict on the held-out rows is ``missed`` gives way to the safest one."""
    job = search.job
    if job.max_mb and not acceptable:
        job.workspace.remove()  # no rerun could use it
        least = min(trial.bytes for trial in search.trials if trial.step_size) / 1e6
        raise InputError(f"max_mb={job.max_mb:g} can't be reached: the smallest file had {least:.3g} MB. Raise it.")
    notes = list[str]()
    for trial in dict.fromkeys(acceptable[-1:] + acceptable[:1]):
        shutil.copyfile(search.file(trial.number), job.draft / output.SMALL)
        outputs, lost = _check_draft(job)
        if lost is None or job.max_mb:
            notes = notes or ([] if job.max_mb else [search.test_note("smallest")])
            if again:
                notes.append("A smaller file had failed the test first, and each further try adds to its error rate.")
            return Outcome(tuple(notes), candidates=trial_table(search.trials, _report_row, trial), outputs=outputs)
        notes.append(
            f"A file of {trial.bytes / 1e6:.2f} MB was rejected, since it lost {100 * lost:.2f} points on "
            "the held-out rows. Pass more training rows, or ones more like those."
        )
    note = f"No smaller file was close enough, {_SEVEN_BITS}. Raise minutes or max_drop."
    outcome = _seven_bits(job, search.rows, note)
    return replace(outcome, notes=(*notes, *outcome.notes), candidates=trial_table(search.trials, _report_row))


def _report_row(trial: Trial) -> dict[str, Any]:
    size = {"coarseness": trial.step_size or None, "bytes": trial.bytes if trial.step_size else None}
    return {"stage": trial.stage, "share": trial.share, **size}


def _seven_bits(job: Job, rows: datasets.Dataset, note: str) -> Outcome:
    progress.notice(note)
    small = round_to_nearest(job.model, size_files.STEP_SIZES[0])
    store_scales(small, smoothquant_scales(job, job.model, rows))
    storage.save(small, job.draft / output.SMALL)
    outputs, lost = _check_draft(job)
    if lost is not None:
        return _lossless(job, f"Even at 7 bits the model lost {100 * lost:.2f} points on the held-out rows")
    return Outcome((note,), outputs=outputs)


def _lossless(job: Job, reason: str) -> Outcome:
    storage.save(job.model, job.draft / output.SMALL)
    return Outcome((f"{reason}, so nothing was rounded.",), outputs=_check_draft(job)[0], lossless=True)


def _check_draft(job: Job) -> tuple[Any, float | None]:
    model: Any = storage.load(job.draft / output.SMALL)
    model.config.to_json_file(job.draft / "config.json")
    return job.check(model)


def _millions(model: Any) -> float:
    return sum(parameter.numel() for parameter in model.parameters()) / 1e6
