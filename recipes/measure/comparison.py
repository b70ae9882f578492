"""Put several variants of one model side by side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import datasets
import numpy as np

from recipes import machine
from recipes.data import data_name, sample_rows
from recipes.errors import InputError
from recipes.measure.decision import Decision, decide
from recipes.measure.error_analysis import alone, findings
from recipes.measure.notes import NAME_LABELS, NOT_FINITE, notes_on, require_finite
from recipes.measure.predictor import BULK_BATCH, Predictor
from recipes.measure.quality import paired_interval
from recipes.measure.report import Report, Row
from recipes.measure.sensitivity import copies_of_a_row
from recipes.measure.timing import time_predictors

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
    original = next(iter(variants.values()))
    outputs = _outputs(variants, rows, batch_size, outputs)
    scored = score(variants, rows, outputs=outputs)
    first, *others = (original.task.aligned(outputs[name], each.task) for name, each in variants.items())
    bulk = max(BULK_BATCH, batch_size)
    timed = sample_rows(rows, max(TIMED_ROWS, 4 * batch_size))
    latency, _ = time_predictors(variants, timed, batch_size, seconds=timing_seconds / 2)
    totals, count = time_predictors(variants, timed, bulk, by_length=True, seconds=timing_seconds / 2)
    table = tuple(
        replace(
            row,
            latency_ms=float(np.median(latency[row.variant]) * 1000),
            latency_p95_ms=float(np.percentile(latency[row.variant], 95) * 1000),
            rows_per_second=float(count / totals[row.variant].sum()),
        )
        for row in scored
    )
    found = alone(original.task, rows, first)
    if others:
        found = findings(original.task, rows, others[-1], first, show_changed, 0.01 if max_drop is None else max_drop)
    task, decision = original.task, Decision()
    broken = [name for name, logits in zip(variants, (first, *others), strict=True) if task._broken(logits)]
    if max_drop is None or not others:
        max_drop = None
    elif table[-1].variant in broken:
        decision = Decision("missed", shown=False)
    else:
        reference, copies = task.reference(task.labels(rows), first), copies_of_a_row(task, rows)
        decision = decide(task, table[0], table[-1], first, reference, max_drop, copies)
    failures = [f"{name} gives {NOT_FINITE}, which is a failure whatever its score is." for name in broken]
    notes = [*failures, *decision.notes, *notes_on(table, original, rows, first, max_drop, bool(decision.shown))]
    if (
        expect_faster
        and max_drop is not None
        and np.median(latency[table[-1].variant]) >= np.median(latency[table[0].variant])
    ):
        notes.append(f"On this CPU, {table[-1].variant} is not faster than {table[0].variant}.")
    return Report(
        rows=table,
        model=model,
        data=data_name(rows),
        eval_rows=len(rows),
        metric=original.task.metrics[0],
        labelled="label" in rows.features,
        batch_size=batch_size,
        throughput_batch_size=bulk,
        max_length=original.max_length,
        environment=machine.describe(original.backend.threads),
        max_drop=max_drop,
        verdict=decision.verdict,
        shown=decision.shown,
        finite=table[-1].variant not in broken,
        rows_needed=decision.rows_needed,
        notes=tuple(notes),
        task=original.task.name,
        **found,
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
                interval=paired_interval(task, logits, original, reference, copies_of_a_row(task, rows)),
                agreement=task.agreement(logits, original),
            )
        table.append(row)
    return table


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
