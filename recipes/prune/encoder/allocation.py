"""Spend a budget of time on the heads and units that are worth most: a knapsack, solved by dynamic programming.

Each sublayer offers several sizes, each with a loss and a latency, and exactly one is taken (Frantar and Alistarh,
2022, SPDY). The size 0 saves the sublayer's fixed price too, so sublayers go whole where that is cheaper.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recipes.models.shapes import Shape
from recipes.prune.encoder.latency import Latency
from recipes.prune.encoder.ranking import Ranking

_SLOTS = 2000  # that the budget is cut into


def allocate(rankings: Sequence[Ranking], latency: Latency, width: int, seconds: float) -> tuple[float, Shape] | None:
    """The least loss of any shape of this width that takes ``seconds`` or less, and that shape. None if none does.

    ``rankings`` are for attention and feed-forward in turn. One head always stays, so that tokens meet somewhere.
    """
    layers, found = len(rankings) // 2, []
    # What a layer costs may depend on which is the last with attention, so each is tried.
    for last in (layer for layer in range(layers) if len(rankings[2 * layer].order)):
        menus = []
        for index, ranking in enumerate(rankings):
            layer, attention = index // 2, index % 2 == 0
            sizes = [n for n in ranking.losses if not attention or layer < last or (n > 0) == (layer == last)]
            first_only = latency.first_only and layer >= last
            menus.append([(n, ranking.losses[n], latency.sublayer(attention, first_only, width, n)) for n in sizes])
        if best := _knapsack(menus, seconds - latency.base(width, last if latency.first_only else layers)):
            found.append((best[0], Shape(width, best[1][0::2], best[1][1::2])))
    return min(found, key=lambda each: each[0], default=None)


def _knapsack(menus: list[list[tuple[int, float, float]]], budget: float) -> tuple[float, tuple[int, ...]] | None:
    """One (size, loss, cost) from each menu."""
    if budget <= 0:
        return None
    least, choices = np.zeros(_SLOTS + 1), []  # the least loss so far, for each number of slots
    for menu in menus:
        slots = [min(round(cost / budget * _SLOTS), _SLOTS + 1) for _, _, cost in menu]
        table = np.full((len(menu), _SLOTS + 1), np.inf)
        for row, (_, loss, _), used in zip(table, menu, slots, strict=True):
            row[used:] = least[: _SLOTS + 1 - used] + loss
        least = table.min(0)
        choices.append((menu, slots, table.argmin(0)))
    if np.isinf(least[-1]):
        return None
    sizes: list[int] = []
    left = _SLOTS
    for menu, slots, chosen in reversed(choices):
        sizes.insert(0, menu[chosen[left]][0])
        left -= slots[chosen[left]]
    return float(least[-1]), tuple(sizes)
