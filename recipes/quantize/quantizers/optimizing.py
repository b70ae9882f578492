"""Put a quantizer's own parameters into an optimizer and take them out, and know whether anything trains them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from recipes.errors import InputError


class OwnGroup:
    def __init__(self) -> None:
        self.added = self.waived = self._ever_added = False

    def add(self, optimizer: torch.optim.Optimizer, own: Mapping[str, nn.Parameter], **options: Any) -> None:
        _require_optimizer(optimizer)
        # A group that is cleared and added again, as around a checkpoint, is one that the scheduler knows.
        if own and not self._ever_added and hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            raise InputError(
                "This optimizer has a scheduler, which would not know the quantizer's group. "
                "Call setup_optimizer on a new optimizer, and make the scheduler after that."
            )
        self.remove(optimizer, own.values())
        if own:
            named = "param_names" in optimizer.param_groups[0]  # then every group must have names
            optimizer.add_param_group({"params": list(own.items() if named else own.values()), **options})
        self.added = self._ever_added = True

    def remove(self, optimizer: torch.optim.Optimizer, parameters: Collection[nn.Parameter]) -> None:
        _require_optimizer(optimizer)
        own = set(parameters)
        for group in [group for group in optimizer.param_groups if own.intersection(group["params"])]:
            kept, self.added = [parameter not in own for parameter in group["params"]], False
            for key in {"params", "param_names"} & set(group):
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
            if not any(kept):
                optimizer.param_groups[:] = [other for other in optimizer.param_groups if other is not group]
        for parameter in own:
            optimizer.state.pop(parameter, None)


def _require_optimizer(optimizer: Any) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise InputError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim optimizer, such as Adam.")
