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
from recipes.tensor import Int8Plan, QuantizedTensor, can_saturate, quantize_for_kernel, weight_layers

OPSET = 18
CONTRIB = "com.microsoft"  # ONNX Runtime's own operators, which every stock build has
EXTERNAL_DATA_BYTES = 1_900_000_000  # protobuf stops at 2 GiB, so larger weights go to NAME.data beside the file


class Graph:
    """Each method adds nodes and returns the name of the value that they make."""

    def __init__(self, model: Any, plan: Int8Plan) -> None:
        self.config, self.plan, self.names = model.config, plan, weight_layers(model)
        self.proto = helper.make_model(
            helper.make_graph([], type(model).__name__, [], []),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB, 1)],
            ir_version=9,
            producer_name="compression-recipes",
            producer_version=__version__,
        )
        self._stored: set[str] = set()
        self._tables: set[str] = set()

    def input(self, name: str) -> None:
        self.proto.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]))

    def output(self, name: str, value: str, shape: Sequence[int | str | None]) -> None:
        self.proto.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name = f"{kind}.{len(self.proto.graph.node)}"
        self.proto.graph.node.append(helper.make_node(kind, inputs, [name], name, domain=domain, **attributes))
        if domain == CONTRIB:  # onnx can't infer this type, and tools such as ONNX Runtime's quantizer need it
            self.proto.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        return name

    def constant(self, value: Tensor | np.ndarray | np.generic, name: str | None = None) -> str:
        """Store a tensor. One that has a name is stored once, however often it is used."""
        name = name or f"constant.{len(self._stored)}"
        if name not in self._stored:
            self._stored.add(name)
            array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
            self.proto.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
        return name

    def ints(self, value: int | list[int]) -> str:
        return self.constant(np.array(value, dtype=np.int64), f"ints.{value}")

    def lookup(self, ids: str, layer: nn.Embedding) -> str:
        """Rows of an embedding table. In int8, only the rows that are read are turned back to float."""
        name = self.names[layer]
        self._tables.add(name)
        if name not in self.plan.weights:
            return self.op("Gather", self.constant(layer.weight, name), ids)
        codes, scale, zero_point = _kernel_form([self.plan.weights[name]], multiplied=self._is_multiplied(name))
        rows = self.op("Cast", self.op("Gather", self.constant(codes, name), ids), to=TensorProto.FLOAT)
        if zero_point is not None:
            offsets = self.constant(zero_point.float()[:, None], f"{name}.row_zero_point")
            rows = self.op("Sub", rows, self.op("Gather", offsets, ids))
        return self.op("Mul", rows, self.op("Gather", self.constant(scale[:, None], f"{name}.row_scale"), ids))

    def linear(self, x: str, *layers: nn.Linear) -> str:
        """The outputs of these layers for the same input, side by side: one matrix product where they are alike."""
        names = [self.names[layer] for layer in layers]
        if len({(name in self.plan.weights, id(self.plan.input_scales.get(name))) for name in names}) > 1:
            return self.op("Concat", *(self.linear(x, layer) for layer in layers), axis=-1)
        name, bias = "+".join(names), ""
        if any(layer.bias is not None for layer in layers):
            biases: list[Tensor] = [
                torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
            ]
            # Layers that share a weight need not share a bias.
            bias = self.constant(torch.cat(biases), f"{name}.bias.{list(self.names).index(layers[0])}")
        if names[0] not in self.plan.weights:
            y = self.op("MatMul", x, self._matrix(torch.cat([layer.weight.detach() for layer in layers]), name))
            return self.op("Add", y, bias) if bias else y
        if (scales := self.plan.input_scales.get(names[0])) is not None:
            x = self.op("Mul", x, self.constant(1 / scales, f"{name}.smoothing"))
        codes, scale, zero_point = _kernel_form([self.plan.weights[name] for name in names], multiplied=True)
        matrix, step = self._matrix(codes, name), self.constant(scale, f"{name}.scale")
        zero = "" if zero_point is None else self.constant(zero_point, f"{name}.zero_point")
        if not self.plan.batch_invariant:
            return self.op("DynamicQuantizeMatMul", x, matrix, step, zero, bias, domain=CONTRIB)
        y = self._product_by_token(x, matrix, step, zero)
        return self.op("Add", y, bias) if bias else y

    def save(self, path: Path) -> None:
        """Write the file, with the config inside it so that it can be scored on its own."""
        helper.set_model_props(self.proto, {"config": self.config.to_json_string()})
        large = sum(len(tensor.raw_data) for tensor in self.proto.graph.initializer) > EXTERNAL_DATA_BYTES
        if large:
            for tensor in self.proto.graph.initializer:
                if len(tensor.raw_data) >= 1024:  # shape inference must be able to read the small ones
                    onnx.external_data_helper.set_external_data(tensor, f"{path.name}.data")
        onnx.save_model(self.proto, path, format="protobuf")

    def _product_by_token(self, x: str, matrix: str, step: str, zero: str) -> str:
        """Scale each token to [-1, 1], so that one fixed grid serves every batch, and scale its result back."""
        unit, middle = self.constant(np.float32(1 / 127), "unit"), self.constant(np.uint8(128), "middle")
        reach = self.op("ReduceMax", self.op("Abs", x), self.ints([-1]))
        reach = self.op("Max", reach, self.constant(np.float32(1e-20), "tiny"))
        codes = self.op("QuantizeLinear", self.op("Div", x, reach), unit, middle)
        y = self.op("MatMulIntegerToFloat", codes, matrix, unit, step, middle, zero, domain=CONTRIB)
        return self.op("Mul", y, reach)

    def _matrix(self, weight: Tensor, name: str) -> str:
        """The (inputs, outputs) form. A matrix tied to an embedding table is transposed from it when the file loads."""
        if name in self._tables:
            return self.op("Transpose", name, perm=[1, 0])
        return self.constant(weight.T, f"{name}.T")

    def _is_multiplied(self, name: str) -> bool:
        return any(isinstance(layer, nn.Linear) and own == name for layer, own in self.names.items())


def _kernel_form(weights: list[QuantizedTensor], multiplied: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The stacked codes, with a scale and, if they need one, a zero point for each row.

    Codes that have a zero point or could saturate are shifted to uint8, whose kernel is slower but exact everywhere.
    Only codes that no int8 kernel can take (more than 8 bits, or groups within a row) are rounded again.
    """
    centred, scales = [], []
    for weight in weights:
        rows, width = weight.codes.shape
        if weight.group_size not in (width, rows * width) or _span(_centred(weight)).max() > 255:
            weight = quantize_for_kernel(weight.dequantize())
        centred.append(_centred(weight))
        scales.append(weight.scale.expand(rows))
    codes, scale = torch.cat(centred), torch.cat(scales)
    if codes.min() >= -128 and codes.max() <= 127:
        if not (multiplied and can_saturate(codes)):
            return codes.to(torch.int8), scale, None
        zero_point = torch.full_like(codes[:, 0], 128)
    else:
        zero_point = -codes.amin(1).clamp(max=0)
    return (codes + zero_point[:, None]).to(torch.uint8), scale, zero_point.to(torch.uint8)


def _centred(weight: QuantizedTensor) -> Tensor:
    return weight.codes - weight.zero_point[:, None]


def _span(codes: Tensor) -> Tensor:
    """For each row, the number of steps that cover its codes and zero."""
    return codes.amax(1).clamp(min=0) - codes.amin(1).clamp(max=0)
