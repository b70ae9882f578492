"""Which matrices are pruned, how many of their weights stay at each step, and which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from torch import Tensor, nn

from recipes.errors import InputError, unknown

SCOPES = ("global", "layer")


def encoder_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers inside the model's stack of blocks. A density is always a share of their weights.

    Embeddings, the pooler and the task's head are left out, as in Sanh et al. (2020).
    """
    stacks = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    layers = {name: m for name, m in model.named_modules() if name.startswith(stacks) and type(m) is nn.Linear}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    if tied := [name for name, layer in layers.items() if uses[id(layer.weight)] > 1]:
        raise InputError(f"{tied[0]} shares its weight with another layer. Give each its own copy before pruning.")
    if not layers:
        raise InputError(f"The {type(model).__name__} has no blocks with float linear layers. Pass a float encoder.")
    return layers


def encoder_density(model: nn.Module) -> float:
    """The share of the encoder's weights that are not zero."""
    weights = [layer.weight for layer in encoder_layers(model).values()]
    return sum(int(weight.count_nonzero()) for weight in weights) / sum(weight.numel() for weight in weights)


def check_target(density: float, scope: str, floor: float) -> None:
    if not isinstance(density, Real) or not 0 < density < 1:
        raise InputError(f"density={density!r} is outside (0, 1). It is the share that stays: for 6%, pass 0.06.")
    if scope not in SCOPES:
        raise unknown("scope", scope, SCOPES)
    if not isinstance(floor, Real) or not 0 <= floor <= 1:
        raise InputError(f"floor={floor!r} is outside [0, 1]. Each matrix keeps at least floor * density of its own.")


def cubic_density(progress: float, start: float, end: float) -> float:
    """The schedule of Zhu and Gupta (2017): fast while many weights are spare, slow near the end."""
    return end + (start - end) * (1 - min(max(progress, 0.0), 1.0)) ** 3


def keep_top(
    scores: Mapping[str, Tensor],
    density: float,
    *,
    scope: str = "global",
    floor: float = 0.0,
    sizes: Mapping[str, int] | None = None,
) -> dict[str, Tensor]:
    """For each matrix, True at the weights that stay: those with the highest scores, ``density`` of all.

    With ``scope="layer"`` every matrix keeps that share of its own. With ``"global"`` they compete for places, but
    each keeps at least ``floor * density`` of its own. ``sizes`` gives the matrices' full numbers of weights, where
    ``scores`` covers only some of them.
    """
    sizes = sizes or {name: score.numel() for name, score in scores.items()}
    if scope == "layer":
        return {name: _top(score, round(density * sizes[name])) for name, score in scores.items()}
    ranked = [
        score.detach().masked_fill(_top(score, int(floor * density * sizes[name])), torch.inf).flatten()
        for name, score in scores.items()
    ]
    kept = _top(torch.cat(ranked), round(density * sum(sizes.values()))).split([len(part) for part in ranked])
    return {name: mask.view_as(score) for (name, score), mask in zip(scores.items(), kept, strict=True)}


def _top(scores: Tensor, count: int) -> Tensor:
    """True at exactly ``count`` scores, or at all if there are fewer. Among equals, the first stay."""
    if not 0 < count < scores.numel():
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    values = scores.detach().float().cpu().numpy().ravel()
    threshold = np.partition(values, -count)[-count]  # several times faster than torch.topk or torch.kthvalue
    keep = values > threshold
    keep[np.flatnonzero(values == threshold)[: count - np.count_nonzero(keep)]] = True
    return torch.from_numpy(keep).view_as(scores).to(scores.device)
