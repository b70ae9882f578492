"""The students of the goal ``size``: those of the goal ``speed``, with weights for their cost in place of time."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from recipes import progress
from recipes.goals import proposals
from recipes.goals.job import Outcome
from recipes.goals.proposals import Proposal
from recipes.goals.search import Search, Trial
from recipes.models.shapes import head_size, require_encoder, shape_of
from recipes.prune.latency import weight_count

STAGE = "taught"  # as report.json names it
# Of the drop allowed: what a student that is pruned again may use, what a new one aims at, and the most for any.
ROOM_TO_PRUNE, AIM, STUDENT_DROP = 0.35, 0.5, 0.75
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
        trials = [replace(trial, speed=1 / trial.share) for trial in search.trials]
        proposal = proposals.propose_for_speed(trials, 1 / share, length == left) if share else propose(trials)
        if proposal is None:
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


def propose(trials: Sequence[Trial]) -> Proposal | None:
    """Prune a student only while it has much room. Otherwise distil into it again, or make a larger one.

    The drop grows about as the inverse square of the share.
    """
    if not trials:
        return Proposal(None, FIRST_SHARE)
    if len(trials) >= proposals.MOST_TRIALS:
        return None
    last = trials[-1]
    if last.drop_share <= ROOM_TO_PRUNE:
        return Proposal(last, last.share * max((last.drop_share / AIM) ** 0.5, proposals.LARGEST_STEP))
    if usable := [trial for trial in trials if trial.drop_share <= STUDENT_DROP]:
        return Proposal(usable[-1], None)
    share = last.share * (last.drop_share / AIM) ** 0.5
    return Proposal(None, share) if share <= _MOST_SHARE else None


def to_quantize(search: Search) -> list[Trial | None]:
    """The student that promises the smallest file, then the larger ones, and then None, which is the original.

    A file's bytes grow about as the cube root of ``share**2 / room``, where the room is what the student leaves of the
    drop allowed. For the original that is 1.
    """
    max_mb = search.job.max_mb
    limit = 0.99 / search.allowed if max_mb else STUDENT_DROP  # outputs that are not finite have a drop of 1
    latest = {t.share: t for t in search.trials if t.stage == STAGE and t.drop_share <= limit}  # of each shape
    if max_mb:
        return [latest[min(latest)] if latest else None]
    cubes = {share: share**2 / (1 - trial.drop_share) for share, trial in latest.items()} | {1.0: 1.0}
    best = min(cubes, key=cubes.__getitem__)
    return [*(latest[share] for share in sorted(latest) if share >= best), None]
