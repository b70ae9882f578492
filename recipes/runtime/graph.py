"""Build an ONNX graph node by node. This is where a layer becomes float or int8 operators, for both writers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from recipes import __version__
from recipes.runtime.packed_constants import packed
from recipes.runtime.standard import IN_STANDARD_OPERATORS
from recipes.tensor import Grid, Int8Plan, QuantizedTensor, can_saturate, quantize_for_kernel, weight_layers
from recipes.tensor.plan import input_factors

OPSET = 18
CONTRIB = "com.microsoft"  # ONNX Runtime's own operators, which every stock build has
EXTERNAL_DATA_BYTES = 1_900_000_000  # protobuf stops at 2 GiB, so larger weights go to NAME.data beside the file
_UNEVEN = 8  # a ratio of row norms that costs 3 of the 8 bits


class Graph:
    """Each method adds nodes and returns the name of the value that they make."""

    def __init__(self, model: Any, plan: Int8Plan) -> None:
        self.config, self.plan, self.names = model.config, plan, weight_layers(model)
        self.proto = helper.make_model(
            helper.make_graph([], type(model).__name__, [], []),
            opset_imports=[helper.make_opsetid("", OPSET), *[helper.make_opsetid(CONTRIB, 1)] * (not plan.standard)],
            ir_version=9,
            producer_name="compression-recipes",
            producer_version=__version__,
        )
        self._parameters = {parameter: name for name, parameter in model.named_parameters()}
        self._stored: set[str] = set()
        self._tables: set[str] = set()
        self._nodes: dict[str, list[str]] = {}

    def input(self, name: str) -> None:
        self.proto.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]))

    def output(self, name: str, value: str, shape: Sequence[int | str | None]) -> None:
        self.proto.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        if domain == CONTRIB and self.plan.standard:
            return IN_STANDARD_OPERATORS[kind](self, *inputs, **attributes)
        return self.node(kind, inputs, 1, domain, **attributes)[0]

    def node(self, kind: str, inputs: Sequence[str], count: int, domain: str = "", **attributes: Any) -> list[str]:
        """The ``count`` outputs of a node. It is added once, so layers share whatever they compute alike."""
        if (key := repr((kind, list(inputs), attributes))) not in self._nodes:
            name = f"{kind}.{len(self.proto.graph.node)}"
            outputs = self._nodes[key] = [name, *(f"{name}.{i}" for i in range(1, count))]
            self.proto.graph.node.append(helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes))
            if domain == CONTRIB:  # onnx can't infer this type, and tools such as ONNX Runtime's quantizer need it
                self.proto.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        return self._nodes[key]

    def constant(self, value: Tensor | np.ndarray | np.generic, name: str | None = None) -> str:
        """Store a tensor, packed if the plan says so. One that has a name is stored once, however often it is used."""
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        if not self.plan.packed or name in self._stored or not (unpacked := packed(self, array)):
            return self.plain(array, name)
        if name:
            self._stored.add(name)
            self.proto.graph.node.append(helper.make_node("Identity", [unpacked], [name]))
        return name or unpacked

    def plain(self, array: np.ndarray | np.generic, name: str | None = None) -> str:
        """A constant that is never packed."""
        name = name or f"constant.{len(self._stored)}"
        if name not in self._stored:
            self._stored.add(name)
            self.proto.graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(array), name))
        return name

    def ints(self, value: int | list[int]) -> str:
        return self.constant(np.array(value, dtype=np.int64), f"ints.{value}")

    def number(self, value: float) -> str:
        return self.constant(np.float32(value), f"float.{value}")

    def norm(self, x: str, norm: nn.LayerNorm | None) -> str:
        if norm is None:
            return x
        parameters = [self.constant(each, self._parameters[each]) for each in norm.parameters()]
        return self.op("LayerNormalization", x, *parameters, epsilon=norm.eps)

    def lookup(self, ids: str, layer: nn.Embedding) -> str:
        """Rows of an embedding table. In int8, only the rows that are read are turned back to float."""
        name = self.names[layer]
        if table := self.plan.factors.get(name):
            mix = self.op("Gather", self.constant(table.mix.codes, f"{name}.mix"), ids)
            basis = self.constant(table.basis, f"{name}.basis")
            factors = (self.op("Cast", codes, to=TensorProto.FLOAT) for codes in (mix, basis))
            scales = self.constant(table.mix.spread(table.mix.scale)[:, :1], f"{name}.row_scale")
            rows = self.op("Mul", self.op("MatMul", *factors), self.op("Gather", scales, ids))
            return self.op("Add", rows, self.constant(table.centre, f"{name}.centre"))
        self._tables.add(name)
        if name not in self.plan.weights:
            return self.op("Gather", self.constant(layer.weight, name), ids)
        tied = any(isinstance(other, nn.Linear) and own == name for other, own in self.names.items())
        codes, scale, zero_point = _kernel_operands([self.plan.weights[name]], multiplied=tied)
        rows = self.op("Cast", self.op("Gather", self.constant(codes, name), ids), to=TensorProto.FLOAT)
        if zero_point is not None:
            offsets = self.constant(zero_point.float()[:, None], f"{name}.row_zero_point")
            rows = self.op("Sub", rows, self.op("Gather", offsets, ids))
        rows = self.op("Mul", rows, self.op("Gather", self.constant(scale[:, None], f"{name}.row_scale"), ids))
        if (exact := self.plan.float_rows.get(name)) is None:
            return rows
        # Every other row is led to a correction of zeros.
        places = torch.zeros(len(codes), dtype=torch.uint8).index_put((exact,), torch.arange(1, len(exact) + 1).byte())
        errors = nn.functional.pad(layer.weight[exact] - codes[exact] * scale[exact, None], (0, 0, 1, 0))
        place = self.op("Cast", self.op("Gather", self.constant(places, f"{name}.places"), ids), to=TensorProto.INT32)
        corrections = self.op("Gather", self.constant(errors.half(), f"{name}.corrections"), place)
        return self.op("Add", rows, self.op("Cast", corrections, to=TensorProto.FLOAT))

    def linear(self, x: str, *layers: nn.Linear, weight_only: bool = False) -> str:
        """The outputs of these layers for the same input, side by side: one product if they are quantized alike.

        With ``weight_only`` the input stays in float, whatever the plan says.
        """
        if not self._quantized_alike(layers):
            return self.op("Concat", *(self.linear(x, layer, weight_only=weight_only) for layer in layers), axis=-1)
        names = [self.names[layer] for layer in layers]
        weight, name = torch.cat([layer.weight.detach() for layer in layers]), "+".join(names)
        if names[0] not in self.plan.weights:
            return self._plus(self.op("MatMul", x, self._matrix(weight, name)), self._bias(layers))
        operands = self._smoothquant(x, names[0]), self._kernel(names), self._bias(layers)
        before, after = self._grids(names[0])
        if weight_only or self._weight_only(names[0]):
            y = self._float_product(*operands)
        else:
            y = self._static_product(*operands, before, after) if before else self._dynamic_product(*operands)
        if not (outliers := self._outliers(names[0])):
            return y
        few = self.op("Gather", x, self.ints(outliers), axis=-1), self._matrix(weight[:, outliers], f"{name}.outliers")
        return self.op("Add", y, self.op("MatMul", *few))

    def transposed_linear(self, y: str, layer: nn.Linear) -> str:
        """``y @ weight``: from the layer's outputs to its inputs. In int8 the matrix is rounded for this direction."""
        name, weight = f"{self.names[layer]}.backwards", layer.weight.detach().T
        if self.names[layer] not in self.plan.weights:
            return self.op("MatMul", y, self._matrix(weight, name))
        # The output channels are now summed over and share a scale, so outliers among their norms are evened out.
        norms = weight.norm(dim=0)
        live = norms[norms > 0]
        if len(live) and live.max() > _UNEVEN * live.min():
            y, weight = self.op("Mul", y, self.constant(norms)), weight / norms.where(norms > 0, 1)
        product = self._float_product if self._weight_only(self.names[layer]) else self._dynamic_product
        return product(y, self._store([quantize_for_kernel(weight)], name), "")

    def int8_attention(self, x: str, rows: str, mask: str, heads: int, *layers: nn.Linear) -> str | None:
        """Query, key and value and their attention in one kernel, over ``x[rows]``; None if it can't take them."""
        names = [self.names[layer] for layer in layers]
        grid, _ = self._grids(names[0])
        per_token = self.plan.batch_invariant and not grid
        in_float = names[0] not in self.plan.weights or self._weight_only(names[0]) or self._outliers(names[0])
        if per_token or in_float or not self._quantized_alike(layers):
            return None
        codes, scale, zero_point = self._quantize(self._smoothquant(x, names[0]), grid)
        matrix, step, zero = self._kernel(names)
        inputs = self.op("Gather", codes, rows), matrix, self._bias(layers), scale, step, mask, zero_point, zero
        return self.op("QAttention", *inputs, num_heads=heads, domain=CONTRIB)

    def save(self, path: Path) -> None:
        """Write the file, with the config inside it so that it can be scored on its own."""
        helper.set_model_props(self.proto, {"config": self.config.to_json_string()})
        large = sum(len(tensor.raw_data) for tensor in self.proto.graph.initializer) > EXTERNAL_DATA_BYTES
        if large:
            for tensor in self.proto.graph.initializer:
                if len(tensor.raw_data) >= 1024:  # shape inference must be able to read the small ones
                    onnx.external_data_helper.set_external_data(tensor, f"{path.name}.data")
        onnx.save_model(self.proto, path, format="protobuf")

    def _quantized_alike(self, layers: Sequence[nn.Linear]) -> bool:
        names = [self.names[layer] for layer in layers]
        plan = self.plan
        kinds = {(n in plan.weights, self._weight_only(n), id(plan.input_scales.get(n)), self._grids(n)) for n in names}
        return len(kinds) == 1

    def _weight_only(self, name: str) -> bool:
        return self.plan.standard or name in self.plan.weight_only

    def _grids(self, name: str) -> tuple[Grid | None, Grid | None]:
        """The static scales of a layer's input and output, where it has them."""
        peak = self.plan.input_peaks.get(name)
        return self.plan.activations.get(name, (Grid(peak / 127, 128) if peak else None, None))

    def _quantize(self, x: str, grid: Grid | None) -> list[str]:
        """The uint8 codes of ``x``, their scale and their zero point. With no grid, those follow the range of ``x``."""
        if grid:
            fixed = [self.constant(np.float32(grid.scale)), self.constant(np.uint8(grid.zero_point))]
            return [self.op("QuantizeLinear", x, *fixed), *fixed]
        return self.node("DynamicQuantizeLinear", [x], 3)

    def _smoothquant(self, x: str, name: str) -> str:
        """The input over its SmoothQuant scales, which the weight has been multiplied by."""
        scales = self.plan.input_scales.get(name)
        return x if scales is None else self.op("Mul", x, self.constant(input_factors(scales), f"{name}.smoothing"))

    def _outliers(self, name: str) -> list[int]:
        """The input channels that stay in float."""
        scales = self.plan.input_scales.get(name)
        return [] if scales is None else (scales == 0).nonzero().flatten().tolist()

    def _bias(self, layers: Sequence[nn.Linear]) -> str:
        parts = [[each.bias, self.plan.bias_corrections.get(self.names[each])] for each in layers]
        if all(part is None for pair in parts for part in pair):
            return ""
        biases = [
            sum((part for part in pair if part is not None), torch.zeros(layer.out_features))
            for layer, pair in zip(layers, parts, strict=True)
        ]
        # Named by position, since layers that share a weight need not share a bias.
        return self.constant(torch.cat(biases), f"bias.{[list(self.names).index(layer) for layer in layers]}")

    def _plus(self, y: str, bias: str) -> str:
        return self.op("Add", y, bias) if bias else y

    def _kernel(self, names: Sequence[str]) -> tuple[str, str, str]:
        return self._store([self.plan.weights[name] for name in names], "+".join(names))

    def _store(self, weights: list[QuantizedTensor], name: str) -> tuple[str, str, str]:
        """The names of the stored codes, scales and zero points. The last is empty if all are 0."""
        codes, scale, zero_point = _kernel_operands(weights, multiplied=True)
        zero = "" if zero_point is None else self.constant(zero_point, f"{name}.zero_point")
        return self._matrix(codes, name), self.constant(scale, f"{name}.scale"), zero

    def _float_product(self, x: str, kernel: tuple[str, str, str], bias: str) -> str:
        """Weight-only quantization. ONNX Runtime turns the codes to float on loading, and OpenVINO keeps them."""
        matrix, step, zero = kernel
        weight = self.op("Cast", matrix, to=TensorProto.FLOAT)
        weight = self.op("Sub", weight, self.op("Cast", zero, to=TensorProto.FLOAT)) if zero else weight
        return self._plus(self.op("MatMul", x, self.op("Mul", weight, step)), bias)

    def _dynamic_product(self, x: str, kernel: tuple[str, str, str], bias: str) -> str:
        matrix, step, zero = kernel
        if not self.plan.batch_invariant:
            return self.op("DynamicQuantizeMatMul", x, matrix, step, zero, bias, domain=CONTRIB)
        # Per-token quantization: scale each token to [-1, 1], quantize with a fixed scale, and scale the result back.
        unit, middle = self.constant(np.float32(1 / 127), "unit"), self.constant(np.uint8(128), "middle")
        peak = self.op("ReduceMax", self.op("Abs", x), self.ints([-1]))
        peak = self.op("Max", peak, self.constant(np.float32(1e-20), "tiny"))
        codes = self.op("QuantizeLinear", self.op("Div", x, peak), unit, middle)
        y = self.op("MatMulIntegerToFloat", codes, matrix, unit, step, middle, zero, domain=CONTRIB)
        return self._plus(self.op("Mul", y, peak), bias)

    def _static_product(self, x: str, kernel: tuple[str, str, str], bias: str, before: Grid, after: Grid | None) -> str:
        """Static quantization: the input has a fixed scale and zero point, and so may the output."""
        (matrix, step, zero), (codes, scale, zero_point) = kernel, self._quantize(x, before)
        y = self.op("MatMulIntegerToFloat", codes, matrix, scale, step, zero_point, zero, bias, domain=CONTRIB)
        return self.op("DequantizeLinear", *self._quantize(y, after)) if after else y

    def _matrix(self, weight: Tensor, name: str) -> str:
        """The weight as (inputs, outputs). One that is tied to an embedding is transposed from it on loading."""
        if name in self._tables:
            return self.op("Transpose", name, perm=[1, 0])
        return self.constant(weight.T, f"{name}.T")


def _kernel_operands(weights: list[QuantizedTensor], multiplied: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The stacked 8-bit codes, per-channel scales and any zero points that ONNX Runtime's kernels take.

    Codes that have a zero point, or that could saturate when they are ``multiplied`` (an embedding's are not), are
    shifted to uint8, whose kernel is slower but exact everywhere. Only codes that no int8 kernel can take (more than
    8 bits, an offset, or groups within a row) are rounded again.
    """
    centred, scales = [], []
    for weight in weights:
        weight = weight if fits_kernel(weight) else quantize_for_kernel(weight.dequantize())
        centred.append(_centred(weight))
        scales.append(weight.spread(weight.scale)[:, 0])
    codes, scale = torch.cat(centred), torch.cat(scales)
    if codes.min() >= -128 and codes.max() <= 127:
        if not (multiplied and can_saturate(codes)):
            return codes.to(torch.int8), scale, None
        zero_point = torch.full_like(codes[:, 0], 128)
    else:
        zero_point = -codes.amin(1).clamp(max=0)
    return (codes + zero_point[:, None]).to(torch.uint8), scale, zero_point.to(torch.uint8)


def fits_kernel(weight: QuantizedTensor) -> bool:
    """Whether a matrix's codes can be kept as they are."""
    if weight.offset is not None or weight.group_size % weight.codes.shape[1]:
        return False
    codes = _centred(weight)
    return bool((codes.amax(1).clamp(min=0) - codes.amin(1).clamp(max=0)).max() <= 255)  # a row's range includes zero


def _centred(weight: QuantizedTensor) -> Tensor:
    return weight.codes - weight.spread(weight.zero_point)
