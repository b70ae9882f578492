"""Which of a model's weights are int8, and how they are to be computed with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from recipes.errors import InputError
from recipes.tensor.quantized import LowRank, QuantizedTensor
from recipes.tensor.rounding import quantize_for_kernel, quantize_symmetric

FEWEST_ROWS = 16  # a smaller matrix, such as a classifier's last, stays in float: rounding it would save nothing


class Grid(NamedTuple):
    """An activation's static scale and zero point: ``value = (code - zero_point) * scale``, for codes 0 to 255."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Int8Plan:
    """Keys are parameter names. A weight that ``weights`` lacks stays in float, so the empty plan is the float model.

    ``input_scales`` are SmoothQuant scales s: the layer computes ``(x / s) @ (W * s).T``, with the codes of ``W * s``.
    A channel whose s is 0 is multiplied in float, apart from the rest. ``bias_corrections`` are added to the biases.
    Activations are quantized dynamically: per-tensor over the whole batch, or with ``batch_invariant`` per-token.
    A layer in ``input_peaks`` has a static range for its input, ``x / s``, from minus that number to plus it.
    ``single_texts`` prefers the kernels that are quickest on one unpadded text. Any batch still works.
    A layer in ``activations`` is quantized statically, with one fixed scale and zero point for its input and one for
    its output. The kernels for single texts can't keep to those, and are then not used.
    A layer in ``weight_only`` is stored in int8, and computes in float.
    A table's ``float_rows``, at most 255, also store their rounding error, in float16.
    With ``token_vectors``, an embedder has a second output, ``last_hidden_state``, for tools that do their own pooling.
    With ``hidden_states``, the first outputs are what each layer passes on, for distillation.
    With ``standard``, the graph has standard ONNX operators alone, and its activations stay in float.
    A table in ``factors`` is stored as that low-rank product, and only the rows that are read are multiplied out.
    With ``packed``, the file holds its constants in as few bits as they need, and unpacks them on loading.
    """

    weights: Mapping[str, QuantizedTensor] = field(default_factory=dict)
    input_scales: Mapping[str, Tensor] = field(default_factory=dict)
    batch_invariant: bool = False
    single_texts: bool = False
    activations: Mapping[str, tuple[Grid, Grid]] = field(default_factory=dict)
    input_peaks: Mapping[str, float] = field(default_factory=dict)
    token_vectors: bool = False
    standard: bool = False
    weight_only: Collection[str] = ()
    bias_corrections: Mapping[str, Tensor] = field(default_factory=dict)
    float_rows: Mapping[str, Tensor] = field(default_factory=dict)
    hidden_states: bool = False
    factors: Mapping[str, LowRank] = field(default_factory=dict)
    packed: bool = False

    def without(self, names: Collection[str]) -> Int8Plan:
        """The same plan, with these weights in float."""
        if stray := set(names) - set(self.weights):
            raise InputError(f"{sorted(stray)} are not quantized in this plan. Use names from plan.weights.")
        kept: dict[str, Any] = {
            part: {name: value for name, value in getattr(self, part).items() if name not in names}
            for part in ("weights", "input_scales", "activations", "input_peaks", "bias_corrections", "float_rows")
        }
        return replace(self, **kept)


def input_factors(scales: Tensor) -> Tensor:
    """What an int8 product's input is multiplied by: ``1 / s``, and 0 for a channel that stays in float."""
    return scales.reciprocal().where(scales > 0, 0)


def weight_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Each plain linear or embedding layer, and its weight's name. Layers that share a weight get the same name."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    plain = (nn.Linear.forward, nn.Embedding.forward)
    layers = [module for module in model.modules() if type(module).forward in plain]
    return {layer: names[id(layer.weight)] for layer in layers if id(layer.weight) in names}


def round_weights(
    model: nn.Module, *, per_channel: bool = True, input_scales: Mapping[str, Tensor] | None = None
) -> Int8Plan:
    """Round every linear and embedding matrix to int8. The model is not changed."""
    layers, scales = weight_layers(model), input_scales or {}
    multiplied = {name for layer, name in layers.items() if isinstance(layer, nn.Linear)}
    weights = {}
    for name in dict.fromkeys(layers.values()):
        weight = model.get_parameter(name).detach()
        if len(weight) >= FEWEST_ROWS and weight.numel():
            rounding = quantize_for_kernel if name in multiplied else quantize_symmetric
            weights[name] = rounding(weight * scales[name] if name in scales else weight, per_channel=per_channel)
    if not weights:
        raise InputError(f"The {type(model).__name__} has no linear or embedding layer to round. Export it in float.")
    return Int8Plan(weights, {name: scales[name] for name in scales if name in weights})
