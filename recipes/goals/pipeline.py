"""``recipes.compress``: check everything, pursue the goal on tuning rows, measure on held-out rows, publish."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes import machine
from recipes.data import Data, held_out_split, load_data, sample_rows
from recipes.errors import InputError, require_counts, require_positive, require_seed, unknown
from recipes.goals import output
from recipes.goals.budget import plan_budget
from recipes.goals.int8 import write_int8
from recipes.goals.workspace import fingerprint, open_workspace
from recipes.measure import Predictor, Report, compare
from recipes.measure.quality import check_max_drop
from recipes.models import Checkpoint, Model, answers_questions, find_encoder, load_checkpoint
from recipes.runtime import Exporter
from recipes.tasks.classification import model_classes
from recipes.tensor.dynamic import computes_in_int8

GOALS = ("int8",)


def compress(
    model: Model,
    data: Data,
    goal: str = "int8",
    max_drop: float = 0.01,
    minutes: float = 30,
    out: str | os.PathLike[str] = "out",
    *,
    tokenizer: Any = None,
    eval_data: Data | None = None,
    eval_rows: int | None = None,
    max_length: int | None = None,
    batch_size: int = 1,
    threads: int | None = None,
    batch_invariant: bool = False,
    label_names: Sequence[str] | None = None,
    seed: int = 0,
) -> Report:
    """Write a fused int8 ``model.onnx`` to ``out``, with its tokenizer, and report what was gained and lost.

    Args:
        model: A hub name, a folder, or a loaded model with ``tokenizer``. It is not changed.
        data: Anything that ``load_data`` takes. Labels are optional.
        goal: What to aim for; one of ``GOALS``.
        max_drop: The loss allowed in the task's main metric, on a 0-1 scale: 0.01 is one point.
        minutes: An upper limit on the whole call. Fewer rows are used if that is what it takes.
        out: A folder. It changes only at the end, and files that an earlier run didn't write are left alone.
        tokenizer: A tokenizer, or its name or folder, in place of the model's own.
        eval_data: The held-out rows. By default the validation split, or half of a single split.
        eval_rows: Measure on a seeded sample of at most this many held-out rows.
        max_length: Cut texts at this many tokens. By default, the model's own limit.
        batch_size: Rows in each call, as you will serve them. The graph's kernels are chosen, and its quality and
            latency measured, for this size.
        threads: By default, the cores that this process may use.
        batch_invariant: Give each token its own activation scale, so that a text's result doesn't depend on the
            rest of its batch. Closer to the original, and slower.
        label_names: The data's name for each of the model's classes, in the model's order.
        seed: For choosing rows.
    """
    started = time.monotonic()
    if goal not in GOALS:
        raise unknown("goal", goal, GOALS)
    check_max_drop(max_drop)
    require_positive(minutes=minutes)
    require_seed(seed)
    require_counts(eval_rows=eval_rows, max_length=max_length, batch_size=batch_size, threads=threads)
    out = Path(out)
    output.require_room(out)
    tuning, held_out, how = held_out_split(load_data(data), None if eval_data is None else load_data(eval_data), seed)
    wanted = sample_rows(held_out, eval_rows, seed)
    checkpoint = float_checkpoint(model, tokenizer, label_names)
    original = Predictor.of(checkpoint, held_out, max_length=max_length, threads=threads)
    config, threads = checkpoint.model.config, original.backend.threads
    settings = {"goal": goal, "length": original.max_length, "batch": [batch_size, batch_invariant], "seed": seed}
    key = fingerprint(checkpoint, [tuning, wanted], settings)

    with open_workspace(key, out) as workspace, machine.torch_threads(threads):
        draft = workspace.draft
        output.save_companions(draft, config, checkpoint.tokenizer, original.backend.inputs, original.max_length)
        output.require_room(out, draft)
        weights, traced = checkpoint.model.num_parameters(), find_encoder(checkpoint.model) is None
        budget = plan_budget(
            started + minutes * 60,
            minutes,
            original,
            tuning,
            wanted,
            weights=weights,
            traced=traced,
            batch_size=batch_size,
        )
        tuning, rows = sample_rows(tuning, budget.tuning_rows, seed), sample_rows(wanted, budget.held_out_rows, seed)
        exporter = Exporter(checkpoint.model, checkpoint.tokenizer)
        # Distance counts every changed prediction as a loss. Against labels some are gains, and that is the margin.
        allowed = max_drop if "label" in rows.features else max_drop / 2
        outcome = write_int8(
            draft / output.MODEL,
            exporter,
            original,
            tuning,
            workspace,
            budget,
            allowed=allowed,
            batch_size=batch_size,
            batch_invariant=batch_invariant,
        )

        variants = {"original": original, goal: original.using(draft / output.MODEL)}
        outputs = {
            "original": workspace.remember(f"held-out-{len(rows)}", lambda: original.predict(rows)),
            goal: variants[goal].predict(rows, batch_size),
        }
        report = compare(
            variants,
            rows,
            model=checkpoint.name,
            batch_size=batch_size,
            max_drop=max_drop,
            timing_seconds=min(20, budget.left() / 2),
            outputs=outputs,
        )
        del variants  # Windows can't move a file that a session holds open
        notes = [*outcome.notes, f"Choices were made on {len(tuning):,} other rows; the held-out rows are from {how}."]
        if len(rows) < len(wanted):
            notes.append(f"There was time for {len(rows):,} of {len(wanted):,} held-out rows. Raise minutes for all.")
        report = replace(
            report, goal=goal, writer=exporter.writer, float_layers=outcome.float_layers, notes=(*report.notes, *notes)
        )
        classes = model_classes(config) if config.num_labels > 1 else []
        report = output.publish(draft, out, report, pairs="text_pair" in rows.features, classes=classes)
    report.warn_unless_met()
    return report


def float_checkpoint(model: Model, tokenizer: Any, label_names: Sequence[str] | None) -> Checkpoint:
    """The checkpoint, with ``label_names`` in its config so that they reach ``out``."""
    checkpoint = load_checkpoint(model, tokenizer)
    if answers_questions(checkpoint.model):
        raise InputError(
            f"{checkpoint.name} is a {type(checkpoint.model).__name__}, and compress takes only classifiers and "
            "regressors, as does train_quantized. recipes.export_onnx(model, path, int8=True) converts it, and "
            "recipes.evaluate measures that."
        )
    if computes_in_int8(checkpoint.model):
        raise InputError(
            "This model is already quantized. Pass the float model, or use recipes.export_onnx on this one."
        )
    if label_names is None:
        return checkpoint
    names = model_classes(checkpoint.model.config, label_names)
    renamed = copy.copy(checkpoint.model)  # shares the layers, and leaves the caller's config alone
    renamed.config = copy.deepcopy(renamed.config)
    renamed.config.id2label = dict(enumerate(names))
    renamed.config.label2id = {name: i for i, name in enumerate(names)}
    return replace(checkpoint, model=renamed)
