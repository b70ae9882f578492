"""Move outliers from activations into weights (Xiao et al., 2023, SmoothQuant).

A few input channels of an encoder's layers reach 20 to 50 times the size of the rest. They set the activation scale,
and leave the rest a handful of the 256 levels. For any positive s, ``x @ W.T == (x / s) @ (W * s).T``, so a loud
channel can be turned down in x and up in W, where each output has its own scale and more room.

With ``peak`` a channel's largest magnitude and ``norm`` that of its column of W, its effect on the output is
``peak * norm``, and ``s = max(effect, median effect) ** STRENGTH / norm``.

Departures from the paper: columns are measured by their L2 norm, not their maximum; channels quieter than the median
are not turned up, since text that we haven't seen may wake them; and dividing costs a pass over the activations (a
post-norm residual needs the undivided x, so it can't be folded away), so only layers that gain enough are smoothed.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipes.quantize.observing import observing
from recipes.tensor import weight_layers

STRENGTH = 0.75  # 0 leaves an outlier in the activations, and 1 moves all of it to the weights
LEAST_GAIN = 3.0  # how many times smaller a layer's rounding noise must become


def smooth(peak: Tensor, weight: Tensor) -> Tensor | None:
    """The divisor for each input channel of an (outputs, inputs) matrix, or None if it would gain too little."""
    norm = weight.norm(dim=0)
    effect = peak * norm
    if not (effect > 0).any():
        return None
    norm = norm.clamp(min=norm.max() * 1e-8)  # a pruned column is all zeros
    scales = effect.clamp(min=effect[effect > 0].median()) ** STRENGTH / norm
    scales = scales / scales.median()
    # Rounding noise in the output is about the input's range times the matrix's norm.
    gain = peak.max() * weight.norm() / ((peak / scales).max() * (weight * scales).norm())
    return scales if gain >= LEAST_GAIN else None


def channel_peaks(model: Any, batches: Iterable[Mapping[str, Any]]) -> dict[tuple[str, ...], Tensor]:
    """The largest magnitude of each input channel, for each group of linear layers that read the same tensor."""
    peaks: dict[str, Tensor] = {}
    leaders: dict[str, str] = {}
    latest: list[Any] = [None, ""]  # the last input seen, and the first layer that read it

    def watch(name: str, layer: nn.Module, x: Tensor, _: Tensor) -> None:
        if isinstance(layer, nn.Linear) and layer.weight.numel():
            if x is not latest[0]:
                latest[:] = x, name
            leader = leaders.setdefault(name, latest[1])
            peak = x.abs().reshape(-1, x.shape[-1]).amax(0)
            peaks[leader] = torch.maximum(peaks.get(leader, peak), peak)

    with observing(model, watch), torch.no_grad():
        for batch in batches:
            model(**{name: torch.as_tensor(ids) for name, ids in batch.items()})
    return {tuple(name for name in leaders if leaders[name] == leader): peak for leader, peak in peaks.items()}


def smoothing_scales(model: Any, batches: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
    """``input_scales`` for ``round_weights``, from batches of model inputs. The model is not changed.

    Layers that read the same tensor, such as query, key and value, get the same scales and so still share a product.
    """
    tables = {name for layer, name in weight_layers(model).items() if isinstance(layer, nn.Embedding)}
    scales: dict[str, Tensor] = {}
    for names, peak in channel_peaks(model, batches).items():
        found = smooth(peak, torch.cat([model.get_parameter(name).detach() for name in names]))
        if found is not None and tables.isdisjoint(names):  # a tied table must keep its values
            scales |= dict.fromkeys(names, found)
    return scales
