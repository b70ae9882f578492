"""Write the fused graph of a BERT, DistilBERT or RoBERTa classifier straight from its weights.

Nothing is traced or pattern-matched, so attention, GELU and LayerNorm are one node each however the model was
loaded, and layers may differ in shape. Two kinds of work are left out, neither of which changes the result:

* Padding. The batch's real tokens are packed into one (tokens, hidden) matrix, and only attention sees the padded
  rectangle. So padding costs no matrix product, and can't stretch an activation scale.
* Most of the last layer. The head reads the first token alone, so the others only supply its keys and values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto
from torch import nn

from recipes.models import Block, Encoder
from recipes.runtime.graph import CONTRIB, Graph


@dataclass(frozen=True)
class _Packing:
    """Names of the index tensors that lead between the padded rectangle and the packed rows."""

    columns: str  # (length,): 0, 1, 2, ...
    kept: str  # (tokens,): where each packed row is in the flattened rectangle
    rows: str  # (batch, length): each cell's packed row; padding points at a neighbour, which attention masks
    first: str  # (batch,): the packed row of each text's first token
    mask: str  # (batch, length), int32


def write_direct(g: Graph, encoder: Encoder, inputs: Sequence[str]) -> None:
    for name in inputs:
        g.input(name)
    packing = _pack(g)
    x = _embed(g, encoder, packing, "token_type_ids" in inputs)
    for block in encoder.blocks:
        if block is encoder.blocks[-1]:
            x, context = _attend_from_first(g, block, x, packing)
        else:
            context = _attend(g, block, x, packing)
        x = _add_and_norm(g, x, g.linear(context, block.attention_output), block.attention_norm)
        # GELU's tanh form is quicker, and within 0.0005 of the exact one: nothing beside an int8 step.
        rough = encoder.activation == "gelu" and g.names[block.down] in g.plan.weights
        hidden = _activate(g, g.linear(x, block.up), "gelu_tanh" if rough else encoder.activation)
        x = _add_and_norm(g, x, g.linear(hidden, block.down), block.output_norm)
    pooled = _activate(g, g.linear(x, encoder.pooler), encoder.pooler_activation)
    g.output("logits", g.linear(pooled, encoder.classifier), ["batch", encoder.classifier.out_features])


def _pack(g: Graph) -> _Packing:
    shape = g.op("Shape", "input_ids")
    columns = g.op("Range", g.ints(0), g.op("Gather", shape, g.ints(1)), g.ints(1))
    is_first = g.op("Cast", g.op("Equal", columns, g.ints(0)), to=TensorProto.INT64)  # the head reads it, masked or not
    wanted = g.op("Reshape", g.op("Max", "attention_mask", is_first), g.ints([-1]))
    kept = g.op("Reshape", g.op("NonZero", wanted), g.ints([-1]))
    rows = g.op("Reshape", g.op("Sub", g.op("CumSum", wanted, g.ints(0)), g.ints(1)), shape)
    first = g.op("Gather", rows, g.ints(0), axis=1)
    return _Packing(columns, kept, rows, first, g.op("Cast", "attention_mask", to=TensorProto.INT32))


def _embed(g: Graph, encoder: Encoder, packing: _Packing, has_segments: bool) -> str:
    def packed(rectangle: str) -> str:
        return g.op("Gather", g.op("Reshape", rectangle, g.ints([-1])), packing.kept)

    if encoder.padding_index is None:
        positions = g.op("Expand", packing.columns, g.op("Shape", "input_ids"))
    else:
        pad = g.ints(encoder.padding_index)
        real = g.op("Cast", g.op("Not", g.op("Equal", "input_ids", pad)), to=TensorProto.INT64)
        positions = g.op("Add", g.op("Mul", g.op("CumSum", real, g.ints(1)), real), pad)
    x = g.lookup(packed("input_ids"), encoder.words)
    if encoder.segments is not None:
        x = g.op("Add", x, g.lookup(packed("token_type_ids") if has_segments else g.ints([0]), encoder.segments))
    return _add_and_norm(g, x, g.lookup(packed(positions), encoder.positions), encoder.embedding_norm)


def _attend(g: Graph, block: Block, x: str, packing: _Packing) -> str:
    query, key, value = _project(g, x, packing, block.query, block.key, block.value)
    return g.op("Gather", _attention(g, block, query, key, value, packing), packing.kept)


def _attend_from_first(g: Graph, block: Block, x: str, packing: _Packing) -> tuple[str, str]:
    """The first token's row of ``x``, and what it gathers from the others."""
    key, value = _project(g, x, packing, block.key, block.value)
    first = g.op("Gather", x, packing.first)
    query = g.op("Unsqueeze", g.linear(first, block.query), g.ints([1]))
    return first, _attention(g, block, query, key, value, packing)


def _project(g: Graph, x: str, packing: _Packing, *layers: nn.Linear) -> list[str]:
    """One product for all the layers, then one copy that both splits the result and pads it again."""
    stacked = g.op("Reshape", g.linear(x, *layers), g.ints([-1, layers[0].out_features]))
    starts = g.op("Mul", packing.rows, g.ints(len(layers)))
    return [g.op("Gather", stacked, g.op("Add", starts, g.ints(i)) if i else starts) for i in range(len(layers))]


def _attention(g: Graph, block: Block, query: str, key: str, value: str, packing: _Packing) -> str:
    context = g.op("MultiHeadAttention", query, key, value, "", packing.mask, num_heads=block.heads, domain=CONTRIB)
    return g.op("Reshape", context, g.ints([-1, block.value.out_features]))


def _add_and_norm(g: Graph, x: str, y: str, norm: nn.LayerNorm) -> str:
    # Not SkipLayerNormalization: on x86 its kernel takes longer than these two.
    weight, bias = g.constant(norm.weight), g.constant(norm.bias)
    return g.op("LayerNormalization", g.op("Add", x, y), weight, bias, epsilon=norm.eps)


def _activate(g: Graph, x: str, activation: str) -> str:
    if activation in ("relu", "tanh"):
        return g.op(activation.capitalize(), x)
    return g.op({"gelu": "Gelu", "gelu_tanh": "FastGelu"}[activation], x, domain=CONTRIB)
