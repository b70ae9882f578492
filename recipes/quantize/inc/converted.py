"""Read the integers and scales out of a model that INC has converted, and write them as ONNX."""

from __future__ import annotations

import copy
import os
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from recipes.errors import InputError
from recipes.quantize.inc.fake_quantizers import plain_name
from recipes.quantize.inc.training import quiet
from recipes.runtime import Export, Exporter
from recipes.tensor import Grid, Int8Plan, QuantizedTensor


def ready(loaded: Any) -> Any:
    """The transformers model inside an ``INCModel``, which is changed so that it is fit to call.

    INC loads it with dropout on, and with embeddings that refuse the strided ids that RoBERTa makes for itself.
    """
    for module in loaded.model.modules():
        if _is_packed(module) and hasattr(module, "num_embeddings"):
            module.register_forward_pre_hook(lambda _, inputs: tuple(ids.contiguous() for ids in inputs))
    return loaded.model.eval()


def read(model: Any) -> tuple[Any, Int8Plan]:
    """A float model with the values that the integers stand for, and the plan that holds the integers and scales."""
    model = model if isinstance(model, transformers.PreTrainedModel) else model.model  # from an INCModel
    layers: dict[str, Any] = {plain_name(name): module for name, module in model.named_modules() if _is_packed(module)}
    if not layers:
        raise InputError(f"The {type(model).__name__} has no int8 layers. Pass the model that INCTrainer has trained.")
    if any(isinstance(module, nn.LayerNorm) and hasattr(module, "zero_point") for module in model.modules()):
        raise InputError(
            "This model's LayerNorms are in int8, which ONNX Runtime has no kernel for. Train it with "
            "QuantizationAwareTrainingConfig(op_type_dict={'LayerNorm': recipes.quantize.inc.FLOAT})."
        )
    with quiet():
        weights = {f"{name}.weight": _quantized_tensor(layer.weight()) for name, layer in layers.items()}
        linears = {name: layer for name, layer in layers.items() if hasattr(layer, "in_features")}
        biases = {f"{name}.bias": layer.bias() for name, layer in linears.items()}
        inputs = _input_parameters(model, linears)
    activations = {
        f"{name}.weight": (inputs[layer], Grid(layer.scale, layer.zero_point)) for name, layer in linears.items()
    }
    state = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    state |= biases | {name: weight.dequantize() for name, weight in weights.items()}
    config = copy.deepcopy(model.config)
    config.torch_dtype = torch.float32  # INCTrainer writes "int8" here
    with transformers.modeling_utils.no_init_weights():
        float_model = type(model)(config)
    float_model.load_state_dict({name: state[name] for name in float_model.state_dict()})
    return float_model.eval(), Int8Plan(weights, activations=activations)


def export_onnx(model: Any, path: str | os.PathLike[str], tokenizer: Any = None) -> Export:
    """Write a model that INC has trained or loaded, with the same integers and scales. It is not changed."""
    float_model, plan = read(model)
    return Exporter(float_model, tokenizer).write(path, plan)


def _is_packed(module: nn.Module) -> bool:
    return hasattr(module, "_packed_params") and callable(getattr(module, "weight", None))


def _quantized_tensor(weight: Tensor) -> QuantizedTensor:
    # An embedding's zero points are fractions. Rounding one shifts a whole row alike, which the next LayerNorm undoes.
    zero_point = weight.q_per_channel_zero_points().float().round().int()
    return QuantizedTensor(weight.int_repr(), weight.q_per_channel_scales().float(), zero_point, weight.shape[1], 8)


def _input_parameters(model: Any, linears: dict[str, Any]) -> dict[nn.Module, Grid]:
    """A layer doesn't hold its input's scale and zero point, but each tensor that it is handed does."""
    found: dict[nn.Module, Grid] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        found[layer] = Grid(inputs[0].q_scale(), inputs[0].q_zero_point())

    with ExitStack() as hooks, torch.no_grad():
        for layer in linears.values():
            hooks.enter_context(layer.register_forward_pre_hook(record))
        ones = torch.ones(1, 2, dtype=torch.long)
        model(input_ids=ones, attention_mask=ones)
    return found
