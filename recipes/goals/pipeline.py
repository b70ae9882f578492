"""``recipes.compress``: check everything, pursue the goal on tuning rows, measure on held-out rows, publish."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from recipes import machine, progress
from recipes.data import Data, data_notes, held_out_split
from recipes.data.columns import Column
from recipes.data.loading import load_alike
from recipes.errors import (
    InputError,
    python_number,
    require_counts,
    require_flags,
    require_names,
    require_positive,
    require_seed,
    unknown,
)
from recipes.goals import output, size, training_rows
from recipes.goals.budget import plan_budget
from recipes.goals.hashing import function_hash
from recipes.goals.int8 import kernel_options, write_int8
from recipes.goals.speed import Search
from recipes.goals.workspace import fingerprint, open_workspace
from recipes.measure import Predictor, Report, compare
from recipes.measure.error_analysis import as_requested, check_requests
from recipes.measure.loading import model_file, open_checkpoint
from recipes.measure.notes import NOT_FASTER, require_finite, say_early
from recipes.measure.quality import check_max_drop
from recipes.models import Checkpoint, Model, find_encoder, head_of
from recipes.models.checkpoint import reconfigured
from recipes.models.heads import ANSWER, EMBEDDING, is_multi_label, settings_for
from recipes.runtime import Exporter
from recipes.tasks import ClassTask, Embedding, Metric, Task
from recipes.tasks.names import model_classes, numbered, renaming
from recipes.tensor.dynamic import computes_in_int8

GOALS = ("int8", "speed", "size")


def compress(
    model: Model,
    data: Data,
    goal: str = "int8",
    max_drop: float = 0.01,
    minutes: float = 30,
    out: str | os.PathLike[str] = "out",
    *,
    max_mb: float | None = None,
    task: str | None = None,
    tokenizer: Any = None,
    base_model: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    metric: Metric | None = None,
    threshold: float | None = None,
    show_changed: int = 0,
    eval_data: Data | None = None,
    eval_rows: int | None = None,
    max_length: int | None = None,
    batch_size: int = 1,
    threads: int | None = None,
    batch_invariant: bool | None = None,
    label_names: Sequence[str] | None = None,
    seed: int = 0,
    text: Column | None = None,
    text_pair: Column | None = None,
    label: Column | Sequence[Column] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    quoting: str | None = None,
    sheet: str | int | None = None,
) -> Report:
    """Write a faster or smaller model to ``out``, with its tokenizer, and report what was gained and lost.

    Args:
        model: A hub name, a folder, a LoRA adapter's folder, a ``SentenceTransformer`` or ``CrossEncoder``, a file of
            ``recipes.save``, or another loaded model with ``tokenizer``. It is not changed.
        data: Anything that ``load_data`` takes. Labels are optional.
        goal: "int8" writes a fused int8 ``model.onnx``. "speed" prunes the model and teaches it first, and also leaves
            ``pruned.h5``, for PyTorch. "size" writes the smallest ``model.h5``, for ``recipes.load``.
        max_drop: The loss allowed in the task's main metric, on a 0-1 scale: 0.01 is one point.
        minutes: An upper limit on the whole call. Fewer rows are used if that is what it takes, and "speed" and
            "size" search for most of it.
        out: A folder. It changes only at the end, and files that an earlier run didn't write are left alone.
        max_mb: With the goal "size", ask for the best model in at most this many million bytes. ``max_drop`` then
            only sets the verdict.
        task: One of ``recipes.tasks.TASKS``. By default, what the checkpoint was saved for.
        tokenizer: A tokenizer, or its name or folder, in place of the model's own.
        base_model: For an adapter, the model that it was trained on, in place of the one that it names.
        trust_code: Run the Python code that comes with the checkpoint, and unpickle a SetFit head.
        metric: What ``max_drop`` guards: a name such as "f1_macro", or a function of (references, predictions).
        threshold: The probability from which you act on a class. The report gives coverage and precision there.
        show_changed: List this many rows whose prediction changed, in the report and so in ``out``.
        eval_data: The held-out rows. By default the validation split, or half of a single split.
        eval_rows: Measure on a seeded sample of at most this many held-out rows.
        max_length: Cut texts at this many tokens. By default, the model's own limit.
        batch_size: Rows in each call, as you will serve them. The graph's kernels are chosen, and its quality and
            latency measured, for this size.
        threads: By default, the cores that this process may use.
        batch_invariant: Give each token its own activation scale, so that a text's result doesn't depend on the
            rest of its batch. Closer to the original, and slower. The default for an embedder.
        label_names: The data's name for each of the model's classes, in the model's order.
        seed: For choosing rows.
        text: This and the rest say how to read ``data`` and ``eval_data``; see ``load_data``.
    """
    started = time.monotonic()
    if goal not in GOALS:
        raise unknown("goal", goal, GOALS)
    check_max_drop(max_drop)
    check_requests(threshold, show_changed)
    require_positive(minutes=minutes)
    if max_mb is not None:
        require_positive(max_mb=max_mb)
        if goal != "size":
            raise InputError(f"max_mb is for the goal size, and this is {goal}. Pass goal='size', or leave it out.")
    require_seed(seed)
    require_counts(eval_rows=eval_rows, max_length=max_length, batch_size=batch_size, threads=threads)
    require_positive(batch_size=batch_size)  # which, unlike the others, can't be None
    require_flags(trust_code=trust_code, batch_invariant=batch_invariant)
    require_names(label_names=label_names)
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out is a {type(out).__name__}. Pass the path of a folder.")
    max_drop, minutes, max_mb, threshold = map(python_number, (max_drop, minutes, max_mb, threshold))
    eval_rows, max_length, batch_size, threads = map(python_number, (eval_rows, max_length, batch_size, threads))
    show_changed, seed = python_number(show_changed), python_number(seed)
    out, deadline = Path(out).expanduser(), started + 60 * minutes
    output.require_room(out, others={"speed": [output.PRUNED], "size": [output.SMALL]}.get(goal, []))
    output.require_apart(out, model_file(model))
    columns = {"text": text, "text_pair": text_pair, "label": label}
    layout = {"delimiter": delimiter, "decimal": decimal, "header": header, "quoting": quoting, "sheet": sheet}
    sources = [data] if eval_data is None else [data, eval_data]
    read = partial(load_alike, sources, encoding=encoding, **columns, **layout)
    splits, *given = read()
    checkpoint = float_checkpoint(
        model, tokenizer, label_names, task=task, base_model=base_model, trust_code=trust_code
    )
    if goal == "size":
        size.require_storable(checkpoint.model, max_mb)
    if is_multi_label(checkpoint.model.config):
        splits, *given = read(multi_label=True)
    judged = given[0] if given else splits
    judged = judged.get("validation", judged.get("train"))
    original = Predictor.of(checkpoint, judged, max_length=max_length, threads=threads, task=task)
    original = replace(original, task=(found := as_requested(original.task, metric, threshold)))
    tuning, held_out, how = held_out_split(splits, given[0] if given else None, seed, by_query=found.by_query)
    if ("text_pair" in tuning.features) != ("text_pair" in held_out.features):
        raise InputError("One of data and eval_data has pairs of texts and the other doesn't. Give both the same.")
    loaded = [*checkpoint.notes, *data_notes(tuning)]
    pool = tuning if goal == "int8" else training_rows.usable(original, tuning, seed)
    tuning = found.sample(tuning, found.tuning_rows, seed)
    wanted = found.sample(held_out, eval_rows, seed)
    say_early(original, wanted, max_drop, "original")
    if traced := goal != "size" and find_encoder(checkpoint.model) is None:
        progress.notice(f"Attention can't be fused for {checkpoint.name}. The fallback, tracing it, gains less speed.")
    batch_invariant = isinstance(found, Embedding) if batch_invariant is None else bool(batch_invariant)
    checkpoint = _as_served(checkpoint, found)
    threads = original.backend.threads
    settings = {"goal": goal, "length": original.max_length, "batch": [batch_size, batch_invariant], "seed": seed}
    if goal != "int8":
        settings |= {"promise": [max_drop, max_mb, threshold, found.metrics[0]], "threads": threads}
        settings["own_metric"] = found.own_metric and function_hash(found.own_metric)
    key = fingerprint(checkpoint, [tuning if goal == "int8" else pool, wanted], settings | {"task": found.name})

    with open_workspace(key, out, threads) as workspace, machine.torch_threads(threads):
        draft, config = workspace.draft, checkpoint.model.config
        output.save_companions(draft, config, checkpoint.tokenizer, original.backend.inputs, original.max_length)
        output.require_room(out, draft)
        weights = sum(parameter.numel() for parameter in checkpoint.model.parameters())
        budget = plan_budget(
            deadline,
            minutes,
            original,
            tuning,
            wanted,
            weights=weights,
            traced=traced,
            batch_size=batch_size,
            held_out_share=0.25 if goal == "size" else 0.5,
        )
        tuning, rows = found.sample(tuning, budget.tuning_rows, seed), found.sample(wanted, budget.held_out_rows, seed)
        held = partial(workspace.remember, f"held-out-{len(rows)}", lambda: original.predict(rows))
        require_finite(found, held(), checkpoint.name)
        exporter = None if goal == "size" else Exporter(checkpoint.model, checkpoint.tokenizer)
        if exporter is None:
            smallest = size.Search(checkpoint.model, original, workspace, rows, held(), max_drop, max_mb, seed)
            outcome = smallest.write(pool, budget)
        else:
            # Distance counts every changed prediction as a loss. Against labels some are gains: that is the margin.
            outcome = write_int8(
                draft / output.MODEL,
                exporter,
                original,
                tuning,
                workspace,
                budget,
                allowed=max_drop * found.margin if "label" in rows.features else max_drop / 2,
                leeway=found.leeway if "label" in rows.features else 1,
                batch_size=batch_size,
                batch_invariant=batch_invariant,
            )
        if goal == "speed":
            options = kernel_options(found, batch_size, batch_invariant)
            search = Search(
                checkpoint.model, original, workspace, options, outcome, rows, held(), max_drop, batch_size, seed
            )
            outcome = search.improve(pool, budget)

        result = original.using(draft / (output.SMALL if goal == "size" else output.MODEL))
        variants = {"original": original, goal: result}
        known = result.predict(rows, batch_size) if outcome.outputs is None else outcome.outputs
        outputs = {"original": held(), goal: known}
        report = compare(
            variants,
            rows,
            model=checkpoint.name,
            batch_size=batch_size,
            max_drop=max_drop,
            timing_seconds=min(20, budget.left() / 2),
            outputs=outputs,
            show_changed=show_changed,
        )
        del variants, result  # Windows can't move a file that a session holds open
        notes = [*loaded, *(note for note in report.notes if exporter or NOT_FASTER not in note), *outcome.notes]
        chosen_on = outcome.judged or (len(tuning) if exporter else 0)
        choices = f"Choices were made on {chosen_on:,} other rows; the" if chosen_on else "The"
        notes.append(f"{choices} held-out rows are from {how}.")
        if len(rows) < len(wanted):
            notes.append(f"There was time for {len(rows):,} of {len(wanted):,} held-out rows. Raise minutes for all.")
        report = replace(
            report,
            goal=goal,
            writer=exporter.writer if exporter else None,
            float_layers=outcome.float_layers,
            candidates=outcome.candidates,
            notes=tuple(dict.fromkeys(notes)),
        )
        pairs = "text_pair" in rows.features
        report = output.publish(draft, out, report, pairs=pairs, classes=_best_names(config, found), task=found)
    report.warn_unless_met()
    return report


def float_checkpoint(model: Model, tokenizer: Any, label_names: Sequence[str] | None, **loading: Any) -> Checkpoint:
    """The checkpoint, with ``label_names`` in its config so that they reach ``out``."""
    checkpoint = open_checkpoint(model, tokenizer, **loading)
    if computes_in_int8(checkpoint.model):
        raise InputError(
            "This model is already quantized. Pass the float model, or use recipes.export_onnx on this one."
        )
    if label_names is None:
        return checkpoint
    if head_of(checkpoint.model) in (ANSWER, EMBEDDING):
        raise InputError(f"{checkpoint.name} has no classes to name. Leave label_names out.")
    return replace(checkpoint, model=reconfigured(checkpoint.model, **renaming(checkpoint.model.config, label_names)))


def _as_served(checkpoint: Checkpoint, task: Task) -> Checkpoint:
    """With a config that says what only the data showed, so that ``out`` is measured alike on any other."""
    settings = settings_for(task.name, checkpoint.model.config)
    return replace(checkpoint, model=reconfigured(checkpoint.model, **settings)) if settings else checkpoint


def _best_names(config: Any, task: Task) -> list[str]:
    """For each logit, a name that is more than a number, if the config, the original or the data has one."""
    choices = [model_classes(config), getattr(config, "renamed_from", [])]
    if isinstance(task, ClassTask):
        choices.append([name for _, name in sorted(zip(task.columns, task.classes, strict=True))])
    return next((names for names in choices if not numbered(names)), choices[0])
