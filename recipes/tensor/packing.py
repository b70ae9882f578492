"""Store integers of 1 to 16 bits in just that many bits each.

A width is a sum of 8, 4, 2 and 1, and each of those divides a byte. So the codes are cut into planes of these widths,
from the highest bits down: 13 is 8 + 4 + 1. A plane of width w is cut into 8 / w runs of equal length, padded with
zeros, and run i goes into bits ``i * w`` and up of the plane's bytes. Every step is one shift of a whole run.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from recipes.errors import InputError

MOST_BITS = 16


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """The bytes, as uint8, of integers from 0 to ``2**bits - 1`` in any shape. At most 4 bytes are padding."""
    planes, codes = list(_planes(bits, codes.numel())), codes.flatten()
    if codes.is_floating_point() or (len(codes) and (int(codes.min()) < 0 or int(codes.max()) >> bits)):
        raise InputError(f"{bits} bits hold the integers from 0 to {2**bits - 1}. Shift the codes, or add bits.")
    codes = codes.to(code_type(bits))
    packed = codes.new_zeros(packed_length(len(codes), bits), dtype=torch.uint8)
    for (width, shift, size), plane in zip(planes, packed.split([size for *_, size in planes]), strict=True):
        for place, run in enumerate(codes.split(size)):
            plane[: len(run)] |= ((run >> shift).to(torch.uint8) & (2**width - 1)) << (place * width)
    return packed


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The ``count`` integers that ``pack_bits`` took, flat: uint8 up to 8 bits, int16 up to 15, and int32 for 16."""
    planes = list(_planes(bits, count))
    if packed.dtype != torch.uint8 or packed.shape != (packed_length(count, bits),):
        raise InputError(
            f"{count:,} codes of {bits} bits take {packed_length(count, bits):,} bytes, but these are "
            f"{tuple(packed.shape)} of {packed.dtype}. Pass what pack_bits returned, with the same bits and count."
        )
    codes = packed.new_zeros(count, dtype=code_type(bits))
    for (width, shift, size), plane in zip(planes, packed.split([size for *_, size in planes]), strict=True):
        for place, run in enumerate(codes.split(size)):
            run |= ((plane[: len(run)] >> (place * width)) & (2**width - 1)).to(run.dtype) << shift
    return codes


def packed_length(count: int, bits: int) -> int:
    return sum(size for *_, size in _planes(bits, count))


def code_type(bits: int) -> torch.dtype:
    """The narrowest type that PyTorch computes with and that holds unsigned codes of this width."""
    return torch.uint8 if bits <= 8 else torch.int16 if bits < 16 else torch.int32


def require_bits(**widths: int) -> None:
    for name, bits in widths.items():
        if isinstance(bits, bool) or bits not in range(1, MOST_BITS + 1):
            raise InputError(f"{name}={bits!r} is out of range; pass a whole number from 1 to {MOST_BITS}.")


def _planes(bits: int, count: int) -> Iterator[tuple[int, int, int]]:
    """Each plane's width, the position of its lowest bit in a code, and its bytes."""
    require_bits(bits=bits)
    for width in (8, 8, 4, 2, 1):
        if bits >= width:
            bits -= width
            yield width, bits, -(-count * width // 8)
