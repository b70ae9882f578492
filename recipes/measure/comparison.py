"""Put several variants of one model side by side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import datasets
import numpy as np

from recipes import machine
from recipes.data import data_name, sample_rows
from recipes.errors import InputError
from recipes.measure.predictor import BULK_BATCH, Predictor
from recipes.measure.quality import paired_interval, verdict
from recipes.measure.report import Report, Row
from recipes.measure.timing import time_predictors
from recipes.tasks import QuestionAnswering

TIMED_ROWS = 256
_NAME_LABELS = "If a column holds labels, name it with load_data(rows, label=...)."


def compare(
    variants: Mapping[str, Predictor],
    rows: datasets.Dataset,
    *,
    model: str = "",
    batch_size: int = 1,
    max_drop: float | None = None,
    timing_seconds: float = 30,
    outputs: Mapping[str, np.ndarray] | None = None,
) -> Report:
    """Score and time each variant. The first is the original, and ``max_drop`` asks for a verdict on the last.

    Quality and latency are measured at ``batch_size``, and throughput on batches of at least 32 rows of like length.
    ``outputs`` holds any outputs that are known already.
    """
    original = next(iter(variants.values()))
    scored = score(variants, rows, batch_size=batch_size, outputs=outputs)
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
    last, judged = table[-1], None
    if max_drop is not None and last.change is not None and last.interval is not None:
        judged = verdict(last.change, last.interval, max_drop)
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
        max_drop=max_drop if judged else None,
        verdict=judged,
        notes=(*original.task.notes, *_notes(table, original, rows, max_drop if judged else None)),
    )


def score(
    variants: Mapping[str, Predictor],
    rows: datasets.Dataset,
    *,
    batch_size: int = 1,
    outputs: Mapping[str, np.ndarray] | None = None,
) -> list[Row]:
    """Quality and size, without timing. Unlabelled rows are scored against the first variant's predictions."""
    task, known = next(iter(variants.values())).task, outputs or {}
    labels = task.labels(rows)
    if labels is None and len(variants) == 1:
        raise InputError(
            f"The rows have no labels, so there is nothing to score against. Pass a baseline. {_NAME_LABELS}"
        )
    table: list[Row] = []
    for name, predictor in variants.items():
        logits = known[name] if name in known else predictor.predict(rows, batch_size, f"Scoring {name}")
        logits = task.aligned(logits, predictor.task)
        if not table:
            original = logits
            reference = task.decode(original) if labels is None else labels
        row = Row(name, task.score(logits, reference), predictor.backend.size())
        if table:
            row = replace(
                row,
                change=row.metrics[task.metrics[0]] - table[0].metrics[task.metrics[0]],
                interval=paired_interval(task, logits, original, reference),
                agreement=task.agreement(logits, original),
            )
        table.append(row)
    return table


def _notes(table: tuple[Row, ...], original: Predictor, rows: datasets.Dataset, max_drop: float | None) -> list[str]:
    notes, first, last = [], table[0], table[-1]
    if "label" not in rows.features:
        notes.append(
            f"The rows have no labels, so scores are against the predictions of {first.variant}. {_NAME_LABELS}"
        )
    elif "accuracy" in first.metrics:
        commonest = np.bincount(np.asarray(original.task.labels(rows))).max() / len(rows)
        if first.metrics["accuracy"] <= commonest < 1:
            notes.append(
                f"{first.variant} is no better than always guessing the commonest class ({commonest:.1%}). Check "
                "that it is trained for this data, and that its classes are in the order assumed: see label_names."
            )
    if isinstance(original.task, QuestionAnswering):
        notes += original.task.length_notes(rows, original.tokenizer, original.max_length)
    elif cut := int((original.lengths(rows) >= original.max_length).sum()):
        notes.append(
            f"{cut:,} of {len(rows):,} rows reach the limit of {original.max_length} tokens, where they are cut."
        )
    if max_drop and len(rows) * max_drop < 3:  # the rule of three: no change in n rows only shows a rate under 3 / n
        notes.append(
            f"{len(rows):,} rows are too few to rule out a drop of {max_drop:g}, even if no prediction "
            f"changes. Use at least {round(3 / max_drop):,}."
        )
    if max_drop is not None and last.latency_ms and first.latency_ms and last.latency_ms >= first.latency_ms:
        notes.append(f"On this CPU, {last.variant} is not faster than {first.variant}.")
    return notes
