"""Find the fake quantizers that INC puts into a model, and give them ranges of our choice.

INC has no setting for this: in training, each activation follows a moving average of its batches' extremes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from recipes.quantize.ranges import Histogram
from recipes.tensor import quantize_for_kernel


def plain_name(name: str) -> str:
    """The name in the float model. INC wraps some layers in a module of their own."""
    return ".".join(part for part in name.split(".") if part != "module")


def activation_quantizers(model: nn.Module) -> dict[str, Any]:
    """By ``LAYER.input`` and ``LAYER.output``, in a model that INC has prepared and not yet converted."""
    found = {}
    for prefix, called in _graphs(model):
        before_dropout = _around_dropout(called)
        for node, layer in called.items():
            if isinstance(layer, nn.Linear | nn.LayerNorm):
                for side, neighbour in {"input": node.all_input_nodes[0], "output": next(iter(node.users))}.items():
                    if _is_quantizer(quantizer := called.get(before_dropout.get(neighbour, neighbour))):
                        found[plain_name(f"{prefix}.{node.target}.{side}")] = quantizer
    return found


def match_conversion(model: nn.Module) -> None:
    """Conversion discards the range after a dropout and that after a tanh, so don't train with those."""
    for _, called in _graphs(model):
        for node in _around_dropout(called):
            called[node].disable_fake_quant()
        for node, module in called.items():
            if _is_quantizer(module) and node.all_input_nodes[0].target is torch.tanh:
                fix_range(module, -1, 127 / 128)  # what the int8 tanh always writes


@contextmanager
def rounding_only(model: nn.Module, quantizers: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Run a prepared model with its observers off, and in float but for these fake quantizers."""
    chosen = set(quantizers)
    every: list[Any] = [module for module in model.modules() if _is_quantizer(module)]
    before = [(bool(each.fake_quant_enabled), bool(each.observer_enabled)) for each in every]
    try:
        for each in every:
            each.enable_fake_quant(each in chosen)
            each.disable_observer()
        yield
    finally:
        for each, (rounds, observes) in zip(every, before, strict=True):
            each.enable_fake_quant(rounds)
            each.enable_observer(observes)


def weigh_activations(model: Any, batches: Iterable[Mapping[str, Tensor]], seed: int = 0) -> dict[str, Histogram]:
    """A histogram of each activation, weighted by its squared gradient, from one float pass over the batches."""
    quantizers = activation_quantizers(model)
    histograms = {quantizer: Histogram() for quantizer in quantizers.values()}
    calls: list[tuple[nn.Module, Tensor]] = []
    generator = torch.Generator().manual_seed(seed)
    with ExitStack() as hooks, rounding_only(model), torch.enable_grad():
        for quantizer in histograms:
            hooks.enter_context(quantizer.register_forward_hook(lambda q, _, x: calls.append((q, x.requires_grad_()))))
        for batch in batches:
            logits = model(**{name: ids for name, ids in batch.items() if name != "labels"}).logits
            direction = nn.functional.normalize(torch.randn(logits.shape, generator=generator)).to(logits.device)
            gradients = torch.autograd.grad((logits * direction).sum(), [x for _, x in calls], materialize_grads=True)
            for (quantizer, x), gradient in zip(calls, gradients, strict=True):
                # A few texts on the edge between two answers would otherwise outweigh all the rest.
                norms = gradient.norm(dim=tuple(range(1, x.ndim)), keepdim=True)
                histograms[quantizer].add(x, gradient.square() / norms.clamp(min=1e-20))
            calls.clear()
    return {name: histograms[quantizer] for name, quantizer in quantizers.items()}


def fix_range(quantizer: Any, low: float | Tensor, high: float | Tensor) -> None:
    """Set the scale and zero point from this range, and stop the observer from moving them."""
    observer = quantizer.activation_post_process
    observer.min_val, observer.max_val = (torch.as_tensor(end).to(quantizer.scale) for end in (low, high))
    quantizer.scale, zero_point = observer.calculate_qparams()
    quantizer.zero_point = zero_point.to(quantizer.zero_point)
    quantizer.disable_observer()


def fix_weight_ranges(model: nn.Module) -> None:
    """Give each linear layer, for its weights as they are now, scales with which no CPU's 16-bit sums overflow."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and hasattr(layer, "weight_fake_quant"):
            step = quantize_for_kernel(layer.weight).scale
            # PyTorch divides the range by 127 in training and by 127.5 when it converts. These ends suit both.
            fix_range(layer.weight_fake_quant, -127.5 * step, 127 * step)


def freeze_embeddings(model: nn.Module) -> None:
    """Round the tables once and for all. Rounding them at each step would take longer than the step."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and hasattr(layer, "weight_fake_quant"):
            quantizer: Any = layer.requires_grad_(False).weight_fake_quant
            layer.weight.copy_(quantizer(layer.weight))
            quantizer.disable_observer()
            quantizer.disable_fake_quant()


def _is_quantizer(module: object) -> bool:
    return hasattr(module, "fake_quant_enabled")


def _graphs(model: nn.Module) -> Iterator[tuple[str, dict[Node, Any]]]:
    """Each part that INC has traced: its name, and the module that each of its nodes calls."""
    for prefix, part in model.named_modules():
        if isinstance(part, torch.fx.GraphModule):
            calls = part.graph.find_nodes(op="call_module")
            yield prefix, {node: part.get_submodule(str(node.target)) for node in calls}


def _around_dropout(called: Mapping[Node, Any]) -> dict[Node, Node]:
    """From each fake quantizer that follows a dropout to the one before that dropout."""
    dropouts = [node for node, module in called.items() if isinstance(module, nn.Dropout)]
    pairs = [(next(iter(node.users)), node.all_input_nodes[0]) for node in dropouts]
    return dict(pair for pair in pairs if all(_is_quantizer(called.get(node)) for node in pair))
