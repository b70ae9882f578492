"""HDF5 as a flat set of numeric arrays behind a checksummed header. Every other feature of HDF5 is refused."""

from __future__ import annotations

import hashlib
import io
import itertools
import math
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from recipes import files, machine
from recipes.errors import InputError

VERSION = 2  # the latest; a file has the lowest that can hold it, so that older releases read what they can
AGAIN = "Copy or save it again."
SMALL = 2**16  # bytes; up to here, trying a second way to deflate costs no time worth saving

_MAGIC = b"\x89RECIPES"
_HEADER = struct.Struct("<8sIQ32s460s")  # magic, version, size of the file, SHA-256 of what follows the header, zeros
_FILTERS: tuple[list[int], ...] = ([], [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE])
_DEFLATE_RATIO = 1032  # deflate can shrink nothing by more
_DATASET_BYTES = 200  # about what HDF5 spends on a dataset's name and description


@dataclass(frozen=True)
class Compressed:
    """An array that is ready to be written, so that its size can be compared first."""

    array: np.ndarray
    deflated: bytes | None

    @property
    def size(self) -> int:
        return _DATASET_BYTES + (self.array.nbytes if self.deflated is None else len(self.deflated))

    def add_to(self, file: h5py.File, name: str) -> None:
        if self.deflated is None:
            file.create_dataset(name, data=self.array)
        else:
            shape = self.array.shape
            dataset = file.create_dataset(name, shape, self.array.dtype, chunks=shape, shuffle=True, compression="gzip")
            dataset.id.write_direct_chunk((0,) * len(shape), self.deflated)


def compress(array: np.ndarray, find_repeats: bool = False) -> Compressed:
    """Apply HDF5's shuffle and gzip filters, if they help.

    Weights have no repeated strings, so Huffman codes alone do as well as all of deflate, several times faster.
    """
    if not array.ndim or not 64 < array.nbytes < 2**31:
        return Compressed(array, None)
    planes = array.reshape(-1, 1).view(np.uint8).T

    def deflate(strategy: int) -> bytes:
        coder = zlib.compressobj(memLevel=9, strategy=strategy)
        return b"".join([*(coder.compress(p.tobytes()) + coder.flush(zlib.Z_BLOCK) for p in planes), coder.flush()])

    deflated = deflate(zlib.Z_HUFFMAN_ONLY)
    if find_repeats or array.nbytes <= SMALL:
        deflated = min(deflated, deflate(zlib.Z_DEFAULT_STRATEGY), key=len)
    return Compressed(
        array, deflated if len(deflated) + 64 < array.nbytes else None
    )  # naming the filters takes 64 bytes


def create(image: io.BytesIO) -> h5py.File:
    """An empty file with room for the header. It is made in memory, since libhdf5 does not recover from a full disk."""
    return h5py.File(image, "w", libver=("v110", "v110"), userblock_size=_HEADER.size)


def write(path: Path, image: memoryview, version: int) -> None:
    """Fill in the header of a file that ``create`` made, and put it on the disk."""
    _HEADER.pack_into(image, 0, _MAGIC, version, len(image), hashlib.sha256(image[_HEADER.size :]).digest(), b"")
    with files.staging(path.parent) as folder, open(folder / path.name, "wb") as file:
        file.write(image)
        file.flush()
        os.fsync(file.fileno())


def verify(path: Path) -> bool:
    """Whether the file has our header. If so, every byte is checked, before libhdf5 parses any."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if not header.startswith(_MAGIC):
            return False
        _, version, size, digest, rest = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if version > VERSION:
            raise InputError(f"it has format {version}, which is newer than {VERSION}. Upgrade compression-recipes.")
        if (found := path.stat().st_size) < max(size, _HEADER.size):
            raise InputError(f"it is cut short, at {found:,} of {max(size, _HEADER.size):,} bytes. {AGAIN}")
        if not version or size != found or any(rest) or hashlib.file_digest(file, "sha256").digest() != digest:
            raise InputError(f"its checksum is wrong, so it was damaged or changed after it was saved. {AGAIN}")
    return True


def growth_limit(file_size: int) -> int:
    """The most bytes that a file may decode to. Zeros take no room, so a small file could otherwise declare any."""
    return 2**28 + 4096 * file_size


def require_room(needed: int, file_size: int) -> None:
    if needed > growth_limit(file_size):
        raise InputError(f"it declares {needed:,} bytes, more than a file of {file_size:,} can hold. {AGAIN}")
    if needed > (memory := machine.total_memory()):
        raise InputError(f"it needs {needed:,} bytes of memory, and there are {memory:,}. Use a larger machine.")


def datasets(file: h5py.File, file_size: int) -> dict[str, h5py.Dataset]:
    """The file's arrays, none of them read yet. No link is followed."""
    found = {}
    for name in file:
        if "/" in name or file.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise _foreign(name, "is a soft or external link")
        found[name] = _checked(name, file[name], file_size)
    require_room(sum(dataset.nbytes for dataset in found.values()), file_size)
    return found


def read(dataset: h5py.Dataset) -> np.ndarray:
    """The array. libhdf5 would fill a missing chunk with zeros and a short one from the heap, so we inflate them."""
    if dataset.chunks is None:
        return dataset[...]
    array, chunks = np.empty(dataset.shape, dataset.dtype), dataset.chunks
    size, deflated, shuffled = math.prod(chunks) * array.itemsize, dataset.compression, dataset.shuffle
    for corner in itertools.product(*(range(0, n, step) for n, step in zip(array.shape, chunks, strict=True))):
        skipped_filters, raw = dataset.id.read_direct_chunk(corner)
        inflater = zlib.decompressobj()
        data = np.frombuffer(inflater.decompress(raw, size + 1) if deflated else raw, np.uint8)
        if skipped_filters or len(data) != size or (deflated and not inflater.eof):
            raise ValueError(f"a chunk of {len(data):,} bytes should have {size:,}")
        if shuffled:
            data = np.stack(list(data.reshape(array.itemsize, -1)), axis=1)
        target = array[tuple(slice(start, start + step) for start, step in zip(corner, chunks, strict=True))]
        target[...] = data.view(array.dtype).reshape(chunks)[tuple(map(slice, target.shape))]
    return array


def is_number(kind: Any) -> bool:
    """Whether an HDF5 type is a plain integer or IEEE float, which needs none of libhdf5's conversions."""
    plain = kind.get_class() in (h5py.h5t.INTEGER, h5py.h5t.FLOAT) and kind.get_size() in (1, 2, 4, 8)
    return plain and kind.dtype.isnative and kind.dtype.itemsize <= 8 and kind == h5py.h5t.py_create(kind.dtype)


def _checked(name: str, dataset: Any, file_size: int) -> h5py.Dataset:
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None or not is_number(dataset.id.get_type()):
        raise _foreign(name, "is not an array of numbers")
    settings = dataset.id.get_create_plist()
    if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise _foreign(name, "keeps its data in another file")
    filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
    if filters not in _FILTERS:
        raise _foreign(name, f"needs the filters {filters}, and not just shuffle and gzip")
    stored, chunk = dataset.id.get_storage_size(), dataset.chunks or ()
    declared = max(math.prod(dataset.shape), math.prod(chunk)) * dataset.dtype.itemsize
    if dataset.size and not declared / (_DEFLATE_RATIO if filters else 1) <= stored <= file_size:
        raise InputError(f"{name!r} declares {declared:,} bytes and stores {stored:,}. {AGAIN}")
    return dataset


def _foreign(name: str, fault: str) -> InputError:
    return InputError(f"{name!r} {fault}, which this format does not allow. Pass a file that recipes.save wrote.")
