"""The few things that the processes of ``torchrun`` or ``accelerate launch`` must do together.

Trainer starts their group, when its arguments are made. Without a group, each of these acts for the one process.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def is_main_process() -> bool:
    """Whether this is the process that should write files. Ask after training, or once its arguments are made."""
    return count() == 1 or distributed.get_rank() == 0


def wait_for_all() -> None:
    if count() > 1:
        distributed.barrier()


def from_each(value: Value) -> list[Value]:
    """Every process's value, the main one's first."""
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def mean(tensor: Tensor) -> Tensor:
    """Over the processes, with no gradient."""
    total = tensor.detach().clone()
    if count() > 1:
        distributed.all_reduce(total)
    return total / count()


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), 0)
