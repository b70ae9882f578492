"""The long runs of the two pruning benchmarks. Each is kept in the cache folder once it has ended.

Time is counted in the process's own CPU minutes, which on one thread is what a clock shows on an idle machine.
"""

from __future__ import annotations

import copy
import json
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import resumable

from recipes import files
from recipes.data import sample_rows
from recipes.models import Checkpoint, load_checkpoint
from recipes.models.sources import quiet_transformers
from recipes.prune import GradualPruning, distil, measure_curvature, prune_second_order, saliency
from recipes.prune.pipeline import FLOOR, HEAD_START
from recipes.training import Examples


def trained(name: str, work: Callable[[], Any], before: Callable[[], float] = float) -> tuple[Path, float]:
    """The folder of the model that ``work`` returns, and its minutes, with those that ``before`` says it builds on."""
    folder = resumable.folder(name)
    if not (folder / "minutes.json").exists():
        earlier, begun = before(), time.process_time()
        model = work()
        minutes = earlier + (time.process_time() - begun) / 60
        with files.staging(folder) as staged, quiet_transformers():
            model.save_pretrained(staged)
            (staged / "minutes.json").write_text(json.dumps(minutes))
    return folder, json.loads((folder / "minutes.json").read_text())


class SharedStart:
    """The steps of ``prune_model``, for many runs that collect the calibration statistics once and share first cuts."""

    def __init__(self, name: str, dense: Checkpoint, train: datasets.Dataset, calibration_tokens: int) -> None:
        self.name, self.dense, self.tokens = name, dense, calibration_tokens
        self.examples = Examples.of(dense, sample_rows(train, calibration_tokens // 2))

    @cached_property
    def _curvature(self) -> tuple[Any, float]:
        begun = time.process_time()
        curvature = measure_curvature(self.dense.model, self.examples.sample(self.tokens), self.examples.outputs)
        return curvature, (time.process_time() - begun) / 60

    def cut(self, density: float) -> tuple[Path, float]:
        def work() -> Any:
            model = copy.deepcopy(self.dense.model)
            prune_second_order(model, self._curvature[0], density, floor=FLOOR)
            return model

        return trained(f"{self.name}/cut-{density:.3f}", work, lambda: self._curvature[1])

    def run(self, method: str, density: float, steps: int) -> tuple[Path, float]:
        start, minutes = self.cut(density if method == "second_order" else HEAD_START * density)

        def work() -> Any:
            model = self.load(start).model
            scores = saliency(model, self._curvature[0]) if method == "movement" else None
            kind = "movement" if method == "movement" else "magnitude"
            pruning = GradualPruning(model, density, method=kind, floor=FLOOR, saliency=scores)
            return distil(pruning, self.dense.model, self.examples, steps)

        return trained(f"{self.name}/{method}-{density}-{steps}", work, lambda: minutes)

    def load(self, folder: Path) -> Checkpoint:
        return load_checkpoint(folder, self.dense.tokenizer)
