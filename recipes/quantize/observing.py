"""Watch a model's linear and embedding layers while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from recipes.tensor import weight_layers


@contextmanager
def observing(model: nn.Module, watch: Callable[[str, nn.Module, Tensor, Tensor], Tensor | None]) -> Iterator[None]:
    """Call ``watch(weight's name, layer, input, output)`` after each layer. A tensor it returns replaces the output."""
    names = weight_layers(model)

    def hook(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return watch(names[layer], layer, inputs[0], output)

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
