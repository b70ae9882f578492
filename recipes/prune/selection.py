"""Which of a model's matrices are pruned, and the check of how far."""

from __future__ import annotations

from collections import Counter
from numbers import Real

from torch import nn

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
