"""From a file to a model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import transformers
from torch import nn

from recipes import progress
from recipes.errors import InputError, first_line
from recipes.models import Checkpoint
from recipes.storage import architecture, container
from recipes.storage.contents import MANIFEST, Contents, read_manifest
from recipes.storage.materialize import fill, state_of
from recipes.storage.state_dict import find_slots, listed, outside_encoder, require_fit
from recipes.storage.tutorial import read_tutorial
from recipes.tensor.attached_codes import as_evaluated
from recipes.tensor.dynamic import empty_copy, require_plain_int8


@dataclass(frozen=True)
class TensorInfo:
    name: str
    form: str  # "dense", "csr" or "entropy"; or "tied", for another name of a tensor that is listed already
    dtype: str  # as stored
    shape: tuple[int, ...]
    bytes: int  # with its scales and tables, and without HDF5's own records


def describe(path: str | os.PathLike[str]) -> list[TensorInfo]:
    """Where a file's bytes go. No tensor is decoded. ``pandas.DataFrame`` takes the result."""
    rows, seen = [], set()
    with _opened(Path(path).expanduser()) as contents:
        for name, tensor in contents.tensors.items():
            form, size = ("tied", 0) if tensor in seen else (tensor.form, tensor.size)
            rows.append(TensorInfo(name, form, tensor.stored, tensor.shape, size))
            seen.add(tensor)
    return rows


def load(
    path: str | os.PathLike[str], into: nn.Module | Checkpoint | None = None, *, partial: bool = False
) -> nn.Module:
    """A new model on the CPU in eval mode, from a file of ``save`` or of the notebook "Saving PruneBERT".

    ``into`` gives the architecture in place of the file's config. It is copied and never changed, so use the result.
    ``partial`` allows an encoder-only file: the embeddings and the pooler are copied from ``into``, with a warning.
    """
    into = into.model if isinstance(into, Checkpoint) else into
    if not isinstance(into, nn.Module | None):
        raise InputError(f"into is a {type(into).__name__}. Pass a torch module like the one that was saved.")
    path = Path(path).expanduser()
    with _opened(path) as contents, progress.waiting("Loading"):
        model = _empty_model(contents, into)
        slots = find_slots(model)
        tensors = {name: t for name, t in contents.tensors.items() if name in slots or not t.derived}
        dropped = [name for name in tensors if contents.from_tutorial and "pooler" in name and name not in slots]
        tensors = {name: tensor for name, tensor in tensors.items() if name not in dropped}
        outside = outside_encoder(slots)
        kept = [name for name, slot in slots.items() if name in outside and name not in tensors and not slot.derived]
        require_fit({name: tensor.shape for name, tensor in tensors.items()}, slots, kept)
        if into is not None and contents.architecture and isinstance(model, transformers.PreTrainedModel):
            architecture.reconcile(contents.architecture, model.config)
        if kept and (into is None or not partial):
            raise InputError(
                f"it lacks {listed(kept)}, as an encoder-only file does. "
                "To take those from a model of yours, call recipes.load with into=model, partial=True."
            )
        derived = [slot.tensor.nbytes for slot in slots.values() if slot.derived and slot.tensor.is_meta]
        container.require_room(sum(t.decoded_size for t in set(tensors.values())) + sum(derived), path.stat().st_size)
        model = fill(model, tensors | (state_of(into, kept) if into is not None and kept else {}))
    if dropped:
        warnings.warn(f"Dropped {', '.join(dropped)} from {path}: the model has no pooler.", stacklevel=2)
    if kept:
        warnings.warn(f"{path} lacks these, which were kept from into: {', '.join(kept)}.", stacklevel=2)
    return model


def _empty_model(contents: Contents, into: nn.Module | None) -> nn.Module:
    if into is not None:
        require_plain_int8(into)
        with as_evaluated(into):
            return empty_copy(into)
    if contents.architecture is None:
        raise InputError("it holds no config. Build a model like the saved one, and pass it as into=.")
    return architecture.build(contents.architecture, len(contents.tensors))


@contextmanager
def _opened(path: Path) -> Iterator[Contents]:
    """Whatever goes wrong in the block becomes one error that names the file."""
    try:
        if path.is_dir():
            raise InputError(f"it is a folder. Pass the file that recipes.save wrote, such as {path / 'model.h5'}.")
        if not path.is_file():
            raise InputError("there is no such file. Pass the .h5 file that recipes.save wrote.")
        ours = container.verify(path)
        if not ours and not h5py.is_hdf5(path):
            raise InputError("it is not an HDF5 file. Pass the .h5 file that recipes.save wrote.")
        with h5py.File(path, "r", locking=False) as file:
            datasets = container.datasets(file, path.stat().st_size)
            if not ours and MANIFEST in datasets:
                raise InputError(f"its header is damaged, or a tool that rewrote it left that out. {container.AGAIN}")
            yield read_manifest(datasets) if ours else read_tutorial(file, datasets)
    except InputError as error:
        raise InputError(f"Can't load {path}: {error}") from error
    except PermissionError as error:
        raise InputError(f"Can't load {path}: {error.strerror}. Ask for the right to read it.") from error
    except MemoryError:
        raise
    except Exception as error:  # h5py, json, numpy and torch each have several ways to refuse malformed data
        cause = f"{first_line(error)} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Can't load {path}: it is damaged ({cause}). {container.AGAIN}") from error
