"""``recipes.compress``: check everything, pursue the goal on tuning rows, measure on held-out rows, publish."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import datasets

from recipes import cache, machine, progress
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
from recipes.goals import int8, output, size, speed, tools, training_rows, trimming
from recipes.goals.budget import plan_budget
from recipes.goals.job import DRAFT, Job, Outcome, open_workspace
from recipes.goals.pretrained import load_student
from recipes.measure import Predictor, Report, compare
from recipes.measure.comparison import require_finite, warn_early
from recipes.measure.error_analysis import as_requested, check_requests
from recipes.measure.loading import file_provenance, model_file, open_checkpoint
from recipes.measure.quality import check_max_drop
from recipes.measure.render import vocabulary_line
from recipes.models import Checkpoint, Model, find_encoder, head_of
from recipes.models.checkpoint import reconfigured
from recipes.models.heads import ANSWER, EMBEDDING, is_multi_label, settings_for
from recipes.models.tokenization import tokenizer_state
from recipes.runtime.export import check_target
from recipes.tasks import ClassTask, Embedding, Metric, Task
from recipes.tasks.names import model_classes, numbered, renaming
from recipes.tensor.dynamic import computes_in_int8


@dataclass(frozen=True)
class Goal:
    run: Callable[[Job], Outcome]  # leaves the files in the job's draft
    files: tuple[str, ...]  # the first is the one that the report measures
    trains: bool = True  # whether it reads more rows than the tuning rows
    held_out_share: float = 0.5  # the most of the time that scoring the held-out rows may take
    check: Callable[[Any, float | None], None] | None = None  # of the model and max_mb, if the goal takes max_mb


GOAL_TABLE = {
    "int8": Goal(int8.run, (output.MODEL,), trains=False),
    "speed": Goal(speed.run, (output.MODEL, output.PRUNED)),
    "size": Goal(size.run, (output.SMALL, output.MODEL), held_out_share=0.25, check=size.check),
}
GOALS = tuple(GOAL_TABLE)


def compress(
    model: Model,
    data: Data,
    goal: str = "int8",
    max_drop: float = 0.01,
    minutes: float = 30,
    out: str | os.PathLike[str] = "out",
    *,
    max_mb: float | None = None,
    max_ms: float | None = None,
    cascade: bool = True,
    student: str | os.PathLike[str] | None = None,
    point: int | None = None,
    target: str = "compatible",
    trim_vocabulary: bool | str | Sequence[str] = False,
    revision: str | None = None,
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
        goal: "int8" writes a fused int8 ``model.onnx``. "speed" prunes and distils the model first, may make a
            cascade of it, and also leaves ``pruned.h5``, for PyTorch. "size" writes the smallest ``model.h5``, for
            ``recipes.load``, and a packed ``model.onnx`` with the same weights.
        max_drop: The loss allowed in the task's main metric, on a 0-1 scale: 0.01 is one point.
        minutes: An upper limit on the whole call. Fewer rows are used if that is what it takes, and "speed" and
            "size" search for most of it.
        out: A folder. It changes only at the end, and files that an earlier run didn't write are left alone.
        max_mb: With the goal "size", ask for the best ``model.h5`` of at most this many million bytes. ``max_drop``
            then only sets the verdict.
        max_ms: With the goal "speed", ask for the best model whose mean time for a call is at most this, on this
            machine. ``max_drop`` then only sets the verdict.
        cascade: With the goal "speed", whether n-grams may answer the easiest rows and the original the hardest.
        student: With the goal "speed", the hub name or folder of a small pretrained encoder to start from, in place of
            a pruned copy of the model. It must have the same vocabulary.
        point: Write this point of ``report.curve``, with no training. Repeat the call that made the curve, and add it.
        target: What will run the graph. "compatible" serves ONNX Runtime and the tools that are built on it, such as
            sentence-transformers. "onnxruntime" leaves out the token vectors that those tools need of an embedder.
            "standard" has standard ONNX operators alone, for other runtimes such as OpenVINO.
        trim_vocabulary: True keeps only the tokens that the training rows need, and single characters or bytes for
            other text. Names of scripts, such as "Latin", keep all of their tokens too. The tokens get new ids, so
            the result works only with the tokenizer in ``out``.
        revision: The branch, tag or commit of a hub model.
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
    chosen = GOAL_TABLE[goal]
    check_target(target)
    scripts = trimming.scripts_asked_for(trim_vocabulary)
    check_max_drop(max_drop)
    check_requests(threshold, show_changed)
    require_positive(minutes=minutes)
    if max_mb is not None:
        require_positive(max_mb=max_mb)
        if chosen.check is None:
            raise InputError(f"max_mb is for the goal size, and this is {goal}. Pass goal='size', or leave it out.")
    require_flags(cascade=cascade)
    require_counts(point=point)
    require_positive(**({} if max_ms is None else {"max_ms": max_ms}))
    for name, value in {"max_ms": max_ms, "student": student, "point": point}.items():
        if value is not None and goal != "speed":
            raise InputError(f"{name} is for the goal speed, and this is {goal}. Pass goal='speed', or leave it out.")
    max_ms, point = python_number(max_ms), python_number(point)
    require_seed(seed)
    require_counts(eval_rows=eval_rows, max_length=max_length, batch_size=batch_size, threads=threads)
    require_positive(batch_size=batch_size)  # which, unlike the others, can't be None
    require_flags(trust_code=trust_code, batch_invariant=batch_invariant)
    require_names(label_names=label_names)
    max_drop, minutes, max_mb, threshold, seed = map(python_number, (max_drop, minutes, max_mb, threshold, seed))
    eval_rows, max_length, batch_size, threads = map(python_number, (eval_rows, max_length, batch_size, threads))
    out = output.usable_folder(out, [*chosen.files, tools.JS_GRAPH], model_file(model))

    # The rows are read first, so that a mistake in them is reported before a model is downloaded.
    columns = {"text": text, "text_pair": text_pair, "label": label}
    layout = {"delimiter": delimiter, "decimal": decimal, "header": header, "quoting": quoting, "sheet": sheet}
    read = partial(
        load_alike, [data] if eval_data is None else [data, eval_data], encoding=encoding, **columns, **layout
    )
    sources = read()
    checkpoint = float_checkpoint(
        model, tokenizer, label_names, revision=revision, task=task, base_model=base_model, trust_code=trust_code
    )
    provenance = checkpoint.provenance()  # now, since its files may change during the run
    if chosen.check:
        chosen.check(checkpoint.model, max_mb)
    if is_multi_label(checkpoint.model.config):
        sources = read(multi_label=True)
    scored = sources[-1].get("validation", sources[-1].get("train"))
    original = Predictor.of(checkpoint, scored, max_length=max_length, threads=threads, task=task)
    original = replace(original, task=as_requested(original.task, metric, threshold))
    rows = _split(original, sources, chosen.trains, eval_rows, seed)
    warn_early(original, rows.held_out, max_drop, "original")
    if traced := find_encoder(checkpoint.model) is None:
        progress.notice(f"Attention can't be fused for {checkpoint.name}. The fallback, tracing it, gains less speed.")
    batch_invariant = isinstance(original.task, Embedding) if batch_invariant is None else bool(batch_invariant)
    checkpoint, threads = _as_served(checkpoint, original.task), original.backend.threads
    settings = max_drop, max_mb, batch_size, batch_invariant, seed, target
    kept = None
    if scripts is not None:
        kept = trimming.choose_tokens(original, checkpoint.model.config, rows.whole, rows.held_out, scripts, seed)
    start = None if student is None else load_student(student, checkpoint, original.max_length, seed)
    choices = bool(cascade), max_ms, start and cache.digest(None, start.model.parameters(), [])
    key = _resume_key(checkpoint, original, rows, [goal, threshold, *settings, kept, *choices])
    untrimmed = original  # the report compares the result with this, while a goal starts from the trimmed model
    if kept:
        checkpoint, start = trimming.trim(checkpoint, kept), start and trimming.trim(start, kept)
        original = replace(original, tokenizer=checkpoint.tokenizer).using(checkpoint.model)
        trimming.require_same(untrimmed, original, rows.tuning)

    with open_workspace(key, out, threads) as workspace, machine.torch_threads(threads):
        draft, config = workspace.folder / DRAFT, checkpoint.model.config
        output.save_companions(draft, config, checkpoint.tokenizer, original.backend.inputs, original.max_length)
        # sentence-transformers needs an embedder's token vectors.
        if modules := not (target == "onnxruntime" and isinstance(original.task, Embedding)):
            tools.save_modules(draft, checkpoint.model, checkpoint.model, original.max_length)
        output.require_room(out, draft)
        weights = sum(parameter.numel() for parameter in checkpoint.model.parameters())
        costs = {
            "weights": weights,
            "traced": traced,
            "batch_size": batch_size,
            "held_out_share": chosen.held_out_share,
        }
        budget = plan_budget(started + 60 * minutes, minutes, original, rows.tuning, rows.held_out, **costs)
        held_out = original.task.cut(rows.held_out, budget.held_out_rows, seed)
        reference = workspace.remember(f"held-out-{len(held_out)}", lambda: original.predict(held_out))
        require_finite(original.task, reference, checkpoint.name)
        tuning = original.task.sample(rows.tuning, budget.tuning_rows, seed)
        job = Job(checkpoint.model, original, rows.train, tuning, held_out, reference, budget, workspace, *settings)
        job = replace(job, key=key, cascade=bool(cascade), max_ms=max_ms, student=start and start.model, point=point)
        vocabulary = None
        if kept:
            reference = workspace.remember(f"untrimmed-{len(held_out)}", lambda: untrimmed.predict(held_out))
            job = replace(job, untrimmed=reference)
            vocabulary = trimming.summary(untrimmed, job, reference, kept)
            progress.notice(vocabulary_line(vocabulary))
        outcome = chosen.run(job)
        if modules and outcome.student is not None:
            tools.save_modules(draft, outcome.student, checkpoint.model, original.max_length)
        report = _report(job, goal, outcome, checkpoint, (untrimmed, reference), rows, python_number(show_changed))
        provenances = {"original": provenance, goal: file_provenance(draft / chosen.files[0])}
        report = replace(report, provenance=provenances, vocabulary=vocabulary)
        pairs, classes = "text_pair" in held_out.features, _best_names(config, original.task)
        report = output.publish(draft, out, report, pairs=pairs, classes=classes, task=original.task)
    report.warn_unless_met()
    return report


class _Rows(NamedTuple):
    whole: datasets.Dataset  # the training split
    train: datasets.Dataset  # as much of it as the goal can use
    tuning: datasets.Dataset
    held_out: datasets.Dataset  # all that were asked for, before the budget cuts them
    source: str  # of the held-out rows, for a note
    notes: Sequence[str]


def _split(original: Predictor, sources: Sequence[Any], trains: bool, eval_rows: int | None, seed: int) -> _Rows:
    """``sources`` are ``data``, and ``eval_data`` if it was given."""
    task, (data, *given) = original.task, sources
    train, held_out, source = held_out_split(data, given[0] if given else None, seed, by_query=task.by_query)
    if ("text_pair" in train.features) != ("text_pair" in held_out.features):
        raise InputError("One of data and eval_data has pairs of texts and the other doesn't. Give both the same.")
    tuning = task.sample(train, task.tuning_rows, seed)
    usable = training_rows.usable(original, train, seed) if trains else tuning
    return _Rows(train, usable, tuning, task.sample(held_out, eval_rows, seed), source, data_notes(train))


@progress.waiting("Looking for earlier work")
def _resume_key(checkpoint: Checkpoint, original: Predictor, rows: _Rows, arguments: list[Any]) -> str:
    """It changes with the weights, the tokenizer, the rows, the arguments, or the software and CPU."""
    task, model = original.task, checkpoint.model
    metric = task.name, task.metrics[0], task.own_metric and cache.function_hash(task.own_metric)
    inputs = original.max_length, model.config.to_dict(), tokenizer_state(checkpoint.tokenizer)
    settings = machine.describe(original.backend.threads), arguments, metric, inputs
    return cache.digest(settings, model.parameters(), [rows.train, rows.held_out])


def _report(
    job: Job,
    goal: str,
    outcome: Outcome,
    checkpoint: Checkpoint,
    before: tuple[Predictor, Any],
    rows: _Rows,
    show_changed: int,
) -> Report:
    """Score and time the file in the draft. Its session closes on return, since Windows can't move an open file.

    ``before`` is the user's model, and its outputs for the held-out rows.
    """
    cost = int8.cost_of_standard(job, outcome) if job.target == "standard" and outcome.writer else None
    result = job.original.using(job.draft / GOAL_TABLE[goal].files[0])
    outputs = result.predict(job.held_out, job.batch_size) if outcome.outputs is None else outcome.outputs
    graph = {} if outcome.graph_outputs is None else {output.MODEL: outcome.graph_outputs}
    report = compare(
        {"original": before[0], **{name: job.original.using(job.draft / name) for name in graph}, goal: result},
        job.held_out,
        model=checkpoint.name,
        batch_size=job.batch_size,
        max_drop=job.max_drop,
        timing_seconds=min(4 if job.point else 20, job.budget.left() / 2),
        outputs={"original": before[1], goal: outputs} | graph,
        show_changed=show_changed,
        expect_faster=goal != "size",
    )
    notes = [*checkpoint.notes, *rows.notes, *report.notes, *outcome.notes]
    choices = f"Choices were made on {outcome.tuning_rows:,} other rows; the" if outcome.tuning_rows else "The"
    notes.append(f"{choices} held-out rows are from {rows.source}.")
    if (count := len(job.held_out)) < len(rows.held_out):
        notes.append(f"There was time for {count:,} of {len(rows.held_out):,} held-out rows. Raise minutes for all.")
    found: dict[str, Any] = {
        "writer": outcome.writer,
        "float_layers": outcome.float_layers,
        "candidates": outcome.candidates,
        "curve": outcome.curve,
        "target": (outcome.target or job.target) if outcome.writer else None,
        "standard_speed": cost,
    }
    report = replace(report, goal=goal, notes=tuple(dict.fromkeys(notes)), **found)
    return size.with_sizes(job, report) if goal == "size" else report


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
