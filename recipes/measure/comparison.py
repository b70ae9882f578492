"""Put several variants of one model side by side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import datasets
import numpy as np

from recipes import machine
from recipes.data import data_name, sample_rows
from recipes.data.splits import distinct_rows
from recipes.errors import InputError
from recipes.measure.error_analysis import analyse_errors
from recipes.measure.notes import NAME_LABELS, NOT_FINITE, notes_on_scores, require_finite, too_few_rows
from recipes.measure.predictor import BULK_BATCH, Predictor
from recipes.measure.quality import Decision, decide, paired_interval
from recipes.measure.report import Report, Row
from recipes.measure.timing import time_predictors
from recipes.tasks import Task

TIMED_ROWS = 256


def compare(
    variants: Mapping[str, Predictor],
    rows: datasets.Dataset,
    *,
    model: str = "",
    batch_size: int = 1,
    max_drop: float | None = None,
    timing_seconds: float = 30,
    outputs: Mapping[str, np.ndarray] | None = None,
    show_changed: int = 0,
    expect_faster: bool = True,
) -> Report:
    """Score and time each variant. The first is the original, and ``max_drop`` asks for a verdict on the last.

    Quality and latency are measured at ``batch_size``, and throughput on batches of at least 32 rows of like length.
    ``outputs`` holds any outputs that are known already. ``show_changed`` lists that many rows that the last changes.
    With ``expect_faster``, a verdict comes with a note if the last variant is no faster than the original.
    """
    original, names = next(iter(variants.values())), list(variants)
    task, outputs = original.task, _outputs(variants, rows, batch_size, outputs)
    table = _with_times(score(variants, rows, outputs=outputs), variants, rows, batch_size, timing_seconds)
    aligned = {name: task.aligned(outputs[name], each.task) for name, each in variants.items()}
    before, after = aligned[names[0]], aligned[names[-1]] if len(names) > 1 else None
    differences = analyse_errors(task, rows, before, after, show_changed, 0.01 if max_drop is None else max_drop)
    broken = [name for name in names if task._broken(aligned[name])]
    if max_drop is None or after is None:
        max_drop, decision = None, Decision()
    elif names[-1] in broken:
        decision = Decision("missed", shown=False)
    else:
        reference = task.reference(task.labels(rows), before)
        decision = decide(task, table[0], table[-1], before, reference, max_drop, _copies(task, rows))

    notes = [f"{name} gives {NOT_FINITE}, which is a failure whatever its score is." for name in broken]
    notes += [*decision.notes, *notes_on_scores(original, names[0], rows, before)]
    if not decision.shown:
        notes += too_few_rows(task, rows, max_drop)
    if expect_faster and max_drop is not None and (table[-1].latency_ms or 0) >= (table[0].latency_ms or np.inf):
        notes.append(f"On this CPU, {names[-1]} is not faster than {names[0]}.")
    return Report(
        rows=table,
        model=model,
        data=data_name(rows),
        eval_rows=len(rows),
        metric=task.metrics[0],
        labelled="label" in rows.features,
        batch_size=batch_size,
        throughput_batch_size=max(BULK_BATCH, batch_size),
        max_length=original.max_length,
        environment=machine.describe(original.backend.threads),
        max_drop=max_drop,
        verdict=decision.verdict,
        shown=decision.shown,
        finite=names[-1] not in broken,
        rows_needed=decision.rows_needed,
        notes=tuple(notes),
        task=task.name,
        **differences,
    )


def score(
    variants: Mapping[str, Predictor],
    rows: datasets.Dataset,
    *,
    batch_size: int = 1,
    outputs: Mapping[str, np.ndarray] | None = None,
) -> list[Row]:
    """Quality and size, without timing. Unlabelled rows are scored against the first variant's predictions."""
    task, outputs = next(iter(variants.values())).task, _outputs(variants, rows, batch_size, outputs)
    table: list[Row] = []
    for name, predictor in variants.items():
        logits = task.aligned(outputs[name], predictor.task)
        if not table:
            require_finite(task, logits, name)
            original, reference = logits, task.reference(task.labels(rows), logits)
        row = Row(name, task.score(logits, reference), predictor.backend.size())
        if table:
            row = replace(
                row,
                change=row.metrics[task.metrics[0]] - table[0].metrics[task.metrics[0]],
                interval=paired_interval(task, logits, original, reference, _copies(task, rows)),
                agreement=task.agreement(logits, original),
            )
        table.append(row)
    return table


def _with_times(
    table: list[Row], variants: Mapping[str, Predictor], rows: datasets.Dataset, batch_size: int, seconds: float
) -> tuple[Row, ...]:
    """Spend half of the time on latency and half on throughput."""
    rows = sample_rows(rows, max(TIMED_ROWS, 4 * batch_size))
    latency, _ = time_predictors(variants, rows, batch_size, seconds=seconds / 2)
    totals, count = time_predictors(variants, rows, max(BULK_BATCH, batch_size), by_length=True, seconds=seconds / 2)
    return tuple(
        replace(
            row,
            latency_ms=float(np.median(latency[row.variant]) * 1000),
            latency_p95_ms=float(np.percentile(latency[row.variant], 95) * 1000),
            rows_per_second=float(count / totals[row.variant].sum()),
        )
        for row in table
    )


def _copies(task: Task, rows: datasets.Dataset) -> float:
    """How often a row occurs, on average. Its copies add no evidence. A ranking is scored once for each query."""
    return 1.0 if task.by_query else len(rows) / distinct_rows(rows)


def _outputs(
    variants: Mapping[str, Predictor], rows: datasets.Dataset, batch_size: int, known: Mapping[str, np.ndarray] | None
) -> dict[str, np.ndarray]:
    if "label" not in rows.features and len(variants) == 1:
        raise InputError(
            f"The rows have no labels, so there is nothing to score against. Pass a baseline. {NAME_LABELS}"
        )
    return {
        name: known[name] if known and name in known else predictor.predict(rows, batch_size, f"Scoring {name}")
        for name, predictor in variants.items()
    }
