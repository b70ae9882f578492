"""Backends: padded token ids in, named outputs out. They know nothing of tasks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from recipes import machine
from recipes.errors import InputError, first_line
from recipes.models import input_names
from recipes.models.embedder import OUTPUT, EmbedderSettings, embed
from recipes.runtime.session import file_size, open_session
from recipes.tensor.dynamic import computes_in_int8, saved_size

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Backend(Protocol):
    inputs: Sequence[str]
    threads: int
    batch_sensitive: bool  # whether a row's result may depend on the other rows in its batch

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...

    def size(self) -> int:
        """Bytes on disk."""


class TorchBackend:
    """A model on the CPU, in eval mode."""

    def __init__(self, model: Any, tokenizer: Any, threads: int, size: int | None = None) -> None:
        self.model, self.threads, self._size = model, threads, size
        self.inputs: Sequence[str] = input_names(model, tokenizer)
        self.batch_sensitive = computes_in_int8(model) or getattr(tokenizer, "padding_side", None) == "left"

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with machine.torch_threads(self.threads), torch.no_grad():
            tensors = {name: torch.from_numpy(feed[name]) for name in self.inputs}
            outputs = self.model(**tensors, return_dict=True)
        return {name: value.numpy() for name, value in outputs.items() if torch.is_tensor(value)}

    def size(self) -> int:
        return self._size or saved_size(self.model)


class OnnxBackend:
    """Any ONNX model whose inputs have the names that transformers uses."""

    batch_sensitive = True

    def __init__(self, path: str | os.PathLike[str], threads: int) -> None:
        self.path, self.threads, self.session = path, threads, open_session(path, threads)
        self._types = {x.name: np.int32 if "int32" in x.type else np.int64 for x in self.session.get_inputs()}
        self.inputs: Sequence[str] = list(self._types)
        if not set(self.inputs) <= set(_INPUTS):
            raise InputError(
                f"{path} takes {self.inputs}, but a tokenizer makes {_INPUTS}. Export it with those names."
            )
        self.outputs = [output.name for output in self.session.get_outputs()]

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = {name: feed[name].astype(kind, copy=False) for name, kind in self._types.items()}
        try:
            return dict(zip(self.outputs, self.session.run(None, arrays), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                f"{self.path} failed on a batch of shape {feed['input_ids'].shape} ({first_line(error)}). "
                "Check that the tokenizer is its own, and that it was exported with free batch and length."
            ) from error

    def size(self) -> int:
        return file_size(self.path)


class PooledBackend:
    """Another exporter's file of an embedder, which stops at the tokens' vectors."""

    READS = ("last_hidden_state", "token_embeddings")
    batch_sensitive = True

    def __init__(self, encoder: OnnxBackend, settings: EmbedderSettings) -> None:
        if "dense" in settings.steps:
            raise InputError(f"{encoder.path} lacks the model's dense layer. Export it with an output {OUTPUT}.")
        self.encoder, self.settings, self.threads = encoder, settings, encoder.threads
        self.inputs: Sequence[str] = list(dict.fromkeys([*encoder.inputs, "attention_mask"]))

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        named = self.encoder(feed)
        first = torch.from_numpy(next(named[name] for name in (*self.READS, *named) if name in named))
        if first.ndim == 2:  # pooled already, under a name of its own
            return {OUTPUT: first.numpy()}
        return {OUTPUT: embed(first.float(), torch.from_numpy(feed["attention_mask"]), self.settings).numpy()}

    def size(self) -> int:
        return self.encoder.size()
