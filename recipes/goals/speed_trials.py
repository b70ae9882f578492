"""The trials of the goal ``speed``: prune and distil again and again, and keep the students that no other beats."""

from __future__ import annotations

import copy
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recipes import progress
from recipes.cascade.learn_then_test import pareto_front
from recipes.goals import first_stage, int8, pretrained, proposals
from recipes.goals.curve import Outputs, can_cascade, rule_for
from recipes.goals.job import Job, Outcome
from recipes.goals.proposals import Proposal, fastest, without_pruning
from recipes.goals.search import Search, Trial
from recipes.goals.students import TEACHER_SHARE
from recipes.models.shapes import require_encoder, shape_of
from recipes.prune.encoder import Latency, measure_latency
from recipes.runtime import Exporter
from recipes.tasks import ClassTask

PLANNED_TRIALS = 8  # that the time is cut into, if each is then long enough to be worth its pruning and evaluation
# A smaller student passes more rows on. A cascade is fastest when the original takes this much of the student's time.
_PASSED_ON = 0.75


def run(job: Job, search: Search, baseline: Outcome, outputs: Outputs, speed: float | None) -> None:
    """``outputs`` gets each student's for the search's rows. ``speed``, over int8, is what ``max_ms`` asks for."""
    students, trials, bound = search.students, search.trials, search.bound
    latency, pruning = _latency(search), students.pruning_seconds
    search.use_int8_teacher(baseline)
    has_ngrams, resumed = can_cascade(job) and isinstance(job.original.task, ClassTask), len(trials)
    reached = 1.0  # the share of the rows that the n-grams leave to the student
    search.reserve(1.5 * first_stage.fitting_seconds(search) if has_ngrams else 0)

    def drop(trial: Trial, found: np.ndarray) -> float:
        """For a cascade, a student is judged with the original answering its least sure rows."""
        outputs[trial.name] = found
        if has_ngrams:
            share = min(1, trial.share if job.student is None else 1 / trial.speed)  # of the original's time
            margins = rule_for(job).confidence(found)
            unsure = margins < np.quantile(margins, min(share * reached * _PASSED_ON, (1 - share) / 2))
            found = np.where(unsure[:, None], bound.original, found)
        return bound(found)

    def export(student: Any, path: Path) -> Path:
        like = replace(baseline, float_layers=float_layers(job, student, baseline))
        tokenizer = job.student_tokenizer()
        return Exporter(student, tokenizer).write(path, int8.plan_like(like, job, student, search.rows)).path

    while True:
        left, length = search.left, max(search.seconds / PLANNED_TRIALS, 2.5 * (pruning + search.evaluating))
        if job.student is not None and not trials:  # it has the whole task to learn, and for max_ms may need pruning
            length = min(3 * length, left / 2) if speed else 3 * length
        length = left if left < 1.5 * length else length
        proposal = _propose(search, speed and speed * max(reached, 0.5), last_chance=length == left)
        if proposal and trials and left < 1.3 * pruning + 2 * search.evaluating:
            proposal = without_pruning(trials[-1]) if left > 3 * search.evaluating else None
        if proposal is None:
            break
        started = time.monotonic()
        with progress.waiting(f"Trial {len(trials) + 1}: structured pruning"):
            student = search.load(proposal.parent)
            if proposal.share and (student := students.prune(student, latency, proposal.share)) is None:
                break
            if student is search.start:
                students.teacher.prepare(TEACHER_SHARE * length / 4)
                pretrained.align(student := copy.deepcopy(student), students.teacher.cache[:100])
        taken = time.monotonic() - started
        pruning = taken if proposal.share else pruning
        with progress.waiting(f"Trial {len(trials) + 1}: knowledge distillation"):
            seconds = min(max(length - taken, length / 2), search.left) - search.evaluating
            students.distil(student, seconds, again=bool(proposal.parent and not proposal.share))
        if has_ngrams and len(trials) == resumed:
            reached = 1 - first_stage.fit(search, bound)
        search.record("distilled", student, students.share(latency, student), export=export, drop=drop)
        kept = pareto_front([trial.share for trial in trials], [trial.drop_share for trial in trials])
        for index, trial in enumerate(trials[:-1]):
            if index not in kept and trial is not fastest(trials):
                search.discard(trial)
    if has_ngrams and len(trials) > resumed + 1:  # again, since the teacher has read more by now
        first_stage.fit(search, bound)


def report_row(trial: Trial) -> dict[str, Any]:
    return {**(trial.shape or {}), "speed": trial.speed}


def float_layers(job: Job, student: Any, baseline: Outcome) -> tuple[str, ...]:
    """Those of the int8 result. A smaller hidden size spreads the outlier channels that they were kept for over all."""
    if job.student is not None or shape_of(student).width < shape_of(job.model).width:
        return ()
    return tuple(name for name in baseline.float_layers if student.get_submodule(name).weight.numel())


def _propose(search: Search, speed: float | None, last_chance: bool) -> Proposal | None:
    """A pretrained student is not pruned before it has learnt the task."""
    trials = search.trials
    if search.job.student is not None and not (trials and (speed or fastest(trials))):
        return Proposal(trials[-1] if trials else None, None) if len(trials) < proposals.MOST_TRIALS else None
    return proposals.propose_for_speed(trials, speed, last_chance) if speed else proposals.propose(trials, last_chance)


def _latency(search: Search) -> Latency:
    """Fitted to typical calls of the graph. Large batches are cut down, since two dozen graphs hold their buffers."""
    job, original = search.job, search.job.original

    @progress.waiting("Timing shapes")
    def prices(calls: int = 48, tokens: int = 1024) -> np.ndarray:
        if job.batch_size == 1:
            feeds = list(original.unpadded(search.rows, calls))
        else:
            texts = original.task.texts(search.rows)
            feeds = [original.encode(texts[batch]) for batch in original.batches(texts, job.batch_size)[:calls]]
            feeds = [{name: ids[: max(1, tokens // ids.shape[1])] for name, ids in feed.items()} for feed in feeds]
        return measure_latency(search.start, feeds, int8.kernel_options(job), original.backend.threads).prices

    first_only = require_encoder(search.start).reads_first and not int8.kernel_options(job).token_vectors
    return Latency(job.workspace.remember("latency", prices), first_only)
