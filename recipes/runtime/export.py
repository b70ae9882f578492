"""From a PyTorch model to an ONNX file that has been checked against it."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recipes import files, progress
from recipes.errors import AccuracyWarning, InputError, first_line, require_flags, unknown
from recipes.models import Checkpoint, Encoder, for_inference, head_of, input_names, load_checkpoint
from recipes.models.blocks import encoder_parts
from recipes.models.calling import own_code, run
from recipes.models.checkpoint import plain_model
from recipes.models.heads import EMBEDDING, task_name
from recipes.models.sentence import is_loaded_wrapper
from recipes.models.sources import quiet_transformers
from recipes.models.tokenization import load_tokenizer, token_limit
from recipes.runtime.direct import write_direct
from recipes.runtime.graph import Graph
from recipes.runtime.session import external_files, open_session
from recipes.runtime.stored_codes import with_stored_codes
from recipes.runtime.traced import trace, write_traced
from recipes.tasks import check_task_name
from recipes.tensor import Int8Plan
from recipes.tensor.dynamic import with_float_layers

FLOAT_TOLERANCE = 1e-3  # errors are relative, in the L2 norm; a right float graph is near 1e-6
INT8_TOLERANCE = 0.5  # int8 is usually within a few percent; beyond this the file predicts noise
TARGETS = ("compatible", "onnxruntime", "standard")


@dataclass(frozen=True)
class Export:
    """A written file. It can be used wherever a path can."""

    path: Path
    writer: str  # "direct", or "torch.onnx.export" for the fallback
    error: float  # from float PyTorch on padded dummy batches, relative

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def export_onnx(
    model: Any,
    path: str | os.PathLike[str],
    int8: bool = False,
    *,
    tokenizer: Any = None,
    task: str | None = None,
    batch_invariant: bool | None = None,
    target: str = "onnxruntime",
    packed: bool = False,
) -> Export:
    """Write a loaded transformers encoder as ONNX, with free batch and length. The model is not changed.

    ``int8`` rounds the linear and embedding weights without looking at any data; ``compress`` calibrates and
    measures too. Weights that are quantized already keep their integers. ``packed`` stores those in as few bits as they
    need, which gives the same results from a smaller file that takes longer to load.
    ``tokenizer`` decides whether the graph takes ``token_type_ids``. The outputs
    are those of the model's head, and ``task`` is checked against that; ``task="embedding"`` gives a bare encoder its
    pooling, which a ``SentenceTransformer`` has already.
    ``batch_invariant`` makes an int8 result independent of the other texts in its batch, at some cost in speed. It
    is the default for an embedder. ``target`` is as in ``compress``.
    """
    require_flags(int8=int8, packed=packed)
    check_target(target)
    if is_loaded_wrapper(model):
        model = load_checkpoint(model, tokenizer)
    if isinstance(model, Checkpoint):
        model, tokenizer = model.model, model.tokenizer if tokenizer is None else tokenizer
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        loader = "recipes.load" if str(model).endswith(".h5") else "transformers"
        raise InputError(f"model is a {type(model).__name__}. Load it with {loader}, or use recipes.compress.")
    model, notes = plain_model(model, task_name(task))
    any_head = task_name(task) in ("classification", "regression")  # these two are checked by the number of outputs
    check_task_name(task, model.config, head=None if any_head else head_of(model))
    batch_invariant = head_of(model) == EMBEDDING if batch_invariant is None else batch_invariant
    for note in notes:
        progress.notice(note)
    if (path := Path(path).expanduser()).is_dir():
        raise InputError(f"{path} is a folder. Pass a file name, such as {path / 'model.onnx'}.")
    files.require_writable(path.parent)
    exporter = Exporter(with_float_layers(model), None if tokenizer is None else load_tokenizer(tokenizer))
    plan = replace(with_stored_codes(model, exporter.model, int8), batch_invariant=batch_invariant, packed=packed)
    result = exporter.write(path, for_target(plan, target, model))
    if not result.error <= INT8_TOLERANCE:
        warnings.warn(
            f"In int8, {path} is {result.error:.0%} away from the float model. "
            "Use recipes.compress, which finds the layers that cause this.",
            AccuracyWarning,
            stacklevel=2,
        )
    return result


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise unknown("target", target, TARGETS)


def for_target(plan: Int8Plan, target: str, model: Any) -> Int8Plan:
    """The plan with the operators and the outputs that this target asks for."""
    token_vectors = target != "onnxruntime" and head_of(model) == EMBEDDING
    return replace(plan, token_vectors=token_vectors, standard=target == "standard")


class Exporter:
    """Finds a way to write this model that agrees with PyTorch in float, then writes it under any ``Int8Plan``."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self.model = for_inference(model)
        self.inputs = input_names(self.model, tokenizer)
        self._batches = [self._dummy_batch(3, 13), self._dummy_batch(1, 6), self._dummy_batch(2, 150)]
        with quiet_transformers():
            results = [run(self.model, batch) for batch in self._batches]
        self._expected = [{name: value.numpy() for name, value in result.items()} for result in results]
        if not all(np.isfinite(value).all() for value in self._expected[0].values()):
            raise InputError("The model's own outputs are NaN or infinite. Use a checkpoint from before it diverged.")
        encoder, failures = encoder_parts(self.model), []
        with progress.waiting("Checking the graph"), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for writer in ("direct", "torch.onnx.export") if encoder else ("torch.onnx.export",):
                try:
                    self.writer, self._fill = writer, self._prepare(encoder if writer == "direct" else None)
                    error = self._write(Path(folder, "float.onnx"), Int8Plan())
                except OSError:
                    raise
                except Exception as failure:  # the exporter raises anything
                    failures.append(first_line(failure.__cause__ or failure))
                    continue
                if not error <= FLOAT_TOLERANCE:
                    failures.append(f"its outputs were {error:.2%} away from PyTorch's")
                elif writer == "direct" and (own := own_code(self.model)):  # it may act on other inputs than ours
                    failures.append(f"the fused graph would leave out {own}")
                else:
                    return
        raise InputError(
            f"This {type(model).__name__} can't be written as ONNX ({'; then '.join(failures)}). "
            "recipes.quantize.dynamic_int8(model) gives an int8 model that runs in PyTorch."
        )

    def write(self, path: str | os.PathLike[str], plan: Int8Plan | None = None) -> Export:
        """Write the file, which appears whole or not at all. With no plan it is in float."""
        path = Path(path)
        data = path.with_name(f"{path.name}.data")
        foreign = data.exists() and data.name not in external_files(path)
        with (
            progress.waiting("Writing the graph"),
            files.staging(path.parent, [] if foreign else [data.name]) as folder,
        ):
            error = self._write(folder / path.name, plan or Int8Plan())
            if foreign and (folder / data.name).exists():
                raise InputError(f"This model needs {data} too, and that belongs to another file. Choose another name.")
        return Export(path, self.writer, error)

    def _write(self, path: Path, plan: Int8Plan) -> float:
        """Write the graph, run it on the dummy batches, and return its relative error from PyTorch."""
        graph = Graph(self.model, plan)
        self._fill(graph)
        graph.save(path)
        del graph
        session = open_session(path)
        found, wanted = [], []
        for batch, expected in zip(self._batches, self._expected, strict=True):
            outputs = session.run(list(expected), {name: tensor.numpy() for name, tensor in batch.items()})
            real = batch["attention_mask"].numpy() > 0
            for output, value in zip(outputs, expected.values(), strict=True):
                # What padding gets when its window holds no token differs even between transformers' own kernels.
                compared = real if value.shape[:2] == real.shape else ...
                found.append(output.reshape(value.shape)[compared].ravel())
                wanted.append(value[compared].ravel())
        difference = np.linalg.norm(np.concatenate(found) - np.concatenate(wanted))
        return float(difference / max(float(np.linalg.norm(np.concatenate(wanted))), 1e-12))

    def _prepare(self, encoder: Encoder | None) -> Callable[[Graph], None]:
        """The function that fills a graph: from the encoder's parts, or without them from a trace of the model."""
        if encoder:
            return partial(write_direct, encoder=encoder, inputs=self.inputs)
        traced = trace(self.model, self._batches[0], list(self._expected[0]))
        shapes = {}  # an axis whose size differs between two batches is the batch or the length
        for name, value in self._expected[0].items():
            sizes = zip(value.shape, self._expected[1][name].shape, strict=True)
            shapes[name] = [a if a == b else "length" if axis else "batch" for axis, (a, b) in enumerate(sizes)]
        return partial(write_traced, traced=traced, inputs=self.inputs, shapes=shapes)

    def _dummy_batch(self, batch: int, length: int) -> dict[str, torch.Tensor]:
        """Random tokens in two segments, each row shorter than the one before."""
        config, generator = self.model.config, torch.Generator().manual_seed(batch)
        length = min(length, token_limit(config))
        columns = torch.arange(length)
        mask = (columns < (length * (batch + 1 - torch.arange(batch)) // (batch + 1))[:, None]).long()
        vocabulary = getattr(config, "vocab_size", 256)
        ids = torch.randint(min(5, vocabulary - 1), vocabulary, (batch, length), generator=generator)
        tensors = {
            "input_ids": ids.where(mask.bool(), getattr(config, "pad_token_id", None) or 0),
            "attention_mask": mask,
            "token_type_ids": mask * (columns >= length // 3) * (getattr(config, "type_vocab_size", 0) > 1),
        }
        return {name: tensors[name] for name in self.inputs}
