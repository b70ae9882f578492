"""The students of the goal ``size``: those of the goal ``speed``, with weights for their cost in place of time."""

from __future__ import annotations

import time
from dataclasses import replace

from recipes import progress
from recipes.goals import proposals
from recipes.goals.job import Outcome
from recipes.goals.search import Search, Trial
from recipes.models.shapes import head_size, require_encoder, shape_of
from recipes.prune.latency import weight_count

STAGE = "taught"  # as report.json names it
STUDENT_DROP = 0.75  # of the drop allowed. Quantization gets the rest, since it saves fewer bytes for the same loss.
BITS_A_KEPT_WEIGHT = 2.0  # of the whole file: under max_mb, fewer weights do better than fewer bits than this
FIRST_SHARE = 0.5  # of the weights: a student that passes hands its training on, and one that fails wastes it
PLANNED_TRIALS = 3  # that the time is cut into, if each is then long enough to be worth its pruning and evaluation
_MOST_SHARE = 0.85  # of the weights: a student that keeps more gains less than it loses
_LEAST_LEFT = 0.08  # of its parent's weights, if there is time for only one trial


def train(search: Search, spare: float) -> None:
    """Prune and distil again and again, until ``spare`` seconds are left."""
    students, job, pruning = search.students, search.job, search.students.pruning_seconds
    count = weight_count(head_size(job.model.config), require_encoder(job.model).blocks[0].gated)
    share = job.max_mb and 8e6 * job.max_mb / BITS_A_KEPT_WEIGHT / count(shape_of(job.model))
    if (share and share > _MOST_SHARE) or any(trial.step_size for trial in search.trials):
        return
    search.use_int8_teacher(Outcome())
    while (left := search.left - spare) > pruning + 2 * search.evaluating:
        length = max((search.seconds - spare) / PLANNED_TRIALS, 2.5 * (pruning + search.evaluating))
        length = left if left < 1.5 * length else length
        trials = [replace(t, drop_share=t.drop_share / STUDENT_DROP, speed=1 / t.share) for t in search.trials]
        if share:
            proposal = proposals.propose_for_speed(trials, 1 / share, length == left)
        else:
            proposal = proposals.propose(trials, length == left) if trials else proposals.Proposal(None, FIRST_SHARE)
        if proposal is None or (proposal.share or 0) > _MOST_SHARE:
            break
        started = time.monotonic()
        with progress.waiting(f"Trial {len(trials) + 1}: structured pruning"):
            student = search.load(proposal.parent)
            if proposal.share and (student := students.prune(student, count, proposal.share, _LEAST_LEFT)) is None:
                break
        pruning = time.monotonic() - started if proposal.share else pruning
        with progress.waiting(f"Trial {len(trials) + 1}: knowledge distillation"):
            students.distil(student, started + length - search.evaluating - time.monotonic(), not proposal.share)
        search.record(STAGE, student, students.share(count, student))


def to_quantize(search: Search) -> list[Trial | None]:
    """The students that left room for quantization, from the smallest up, and then None, which is the original."""
    limit = 0.99 / search.allowed if search.job.max_mb else STUDENT_DROP  # outputs that are not finite have a drop of 1
    students = [trial for trial in search.trials if trial.stage == STAGE and trial.drop_share <= limit]
    best_of_each_shape = {t.share: t for t in sorted(students, key=lambda trial: -trial.drop_share)}
    return [*sorted(best_of_each_shape.values(), key=lambda trial: trial.share), None]
