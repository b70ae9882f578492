"""What a goal is given, what it gives back, and the place where it works."""

from __future__ import annotations

import copy
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import filelock
import numpy as np

from recipes import cache, files, machine
from recipes.errors import InputError
from recipes.goals.budget import Budget
from recipes.goals.busy import watch_cores
from recipes.measure import Predictor, score
from recipes.measure.quality import verdict

DRAFT = "draft"  # the folder of the workspace in which the files for `out` are put together


@dataclass(frozen=True)
class Job:
    """One call of ``compress``, with its arguments checked and its model and rows loaded."""

    model: Any  # in float; no goal changes it
    original: Predictor  # that model behind its tokenizer and task
    train: datasets.Dataset  # the rows that a goal may learn from and make choices on
    tuning: datasets.Dataset  # a sample of those, which is all that int8 needs
    held_out: datasets.Dataset
    reference: np.ndarray  # the original's outputs for the held-out rows
    budget: Budget
    workspace: cache.Entry
    max_drop: float
    max_mb: float | None
    batch_size: int
    batch_invariant: bool
    seed: int
    target: str
    key: str = ""  # a hash of all that decides the result
    cascade: bool = False  # this and the rest are for the goal speed
    max_ms: float | None = None
    student: Any = None  # a pretrained model to start from
    point: int | None = None
    untrimmed: np.ndarray | None = None  # like `reference`, from before the vocabulary was trimmed

    @property
    def allowed(self) -> float:
        """The scale on which a search judges drops. With a limit on size or time, ``max_drop`` may be 0."""
        return self.max_drop or 0.01

    @property
    def draft(self) -> Path:
        return self.workspace.folder / DRAFT

    @property
    def labelled(self) -> bool:
        """Whether ``max_drop`` is measured against labels, and not against the original's predictions."""
        return "label" in self.held_out.features

    def student_tokenizer(self) -> Any:
        """For exporting a student, whose graph must not ask for more inputs than the original does."""
        tokenizer = copy.copy(self.original.tokenizer)
        tokenizer.model_input_names = list(self.original.backend.inputs)
        return tokenizer

    def check(self, model: Any, batch_size: int = 1) -> tuple[np.ndarray, float | None]:
        """A model's or a file's outputs for the held-out rows, and what it lost there if its verdict is ``missed``.

        Such a model is not delivered, which is the only choice that a candidate's held-out score makes.
        """
        outputs = self.original.using(model).predict(self.held_out, batch_size, "Scoring the result")
        return outputs, self.lost(outputs)

    def lost(self, outputs: Any) -> float | None:
        variants = dict.fromkeys(("original", "result"), self.original)
        row = score(variants, self.held_out, outputs={"original": self.reference, "result": outputs})[-1]
        assert row.change is not None and row.interval is not None
        return -row.change if verdict(row.change, row.interval, self.max_drop) == "missed" else None


@dataclass(frozen=True)
class Outcome:
    """What the report says about the model that a goal has left in the draft."""

    notes: tuple[str, ...] = ()
    writer: str | None = None  # of the ONNX graph
    float_layers: tuple[str, ...] = ()
    candidates: tuple[dict[str, Any], ...] = ()
    tuning_rows: int = 0  # that the choices were made on
    outputs: np.ndarray | None = None  # for the held-out rows, if the goal has them already
    weight_only: tuple[str, ...] = ()  # the weights of those float layers that are stored in int8
    refined: bool = False  # whether the weights were rounded by GPTQ
    student: Any = None  # the model in the graph, if it is not the job's
    curve: tuple[dict[str, Any], ...] = ()
    graph_outputs: np.ndarray | None = None  # for the held-out rows, of the graph that the goal size writes too
    lossless: bool = False  # whether that goal left the weights as they were
    target: str | None = None  # of the graph, if it is not the job's


@contextmanager
def open_workspace(key: str, out: Path, threads: int | None = None) -> Iterator[cache.Entry]:
    """Hold the lock on ``out`` and an entry of the resume cache. The entry outlives an exception, without its draft.

    Meanwhile there is a notice if other programs take the cores that ``threads`` need.
    """
    place = hashlib.sha256(bytes(out.resolve())).hexdigest()[:16]
    with files.sole_writer(out), ExitStack() as stack:
        try:
            workspace = stack.enter_context(cache.claim("work", f"{place}-{key}"))
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {out}. Wait for it to end, or pass another out.") from None
        except OSError as error:
            raise InputError(
                f"Can't write to {machine.cache_folder()} ({error.strerror}). Set RECIPES_CACHE to another folder."
            ) from error
        for draft in workspace.folder.parent.glob(f"{place}-*/{DRAFT}"):  # left by a run that was killed
            shutil.rmtree(draft, ignore_errors=True)
        stack.callback(shutil.rmtree, workspace.folder / DRAFT, ignore_errors=True)
        (workspace.folder / DRAFT).mkdir(parents=True, exist_ok=True)
        with watch_cores(threads or machine.usable_cores()):
            yield workspace
        workspace.remove()
