# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["numpy>=2", "onnx>=1.18", "onnxruntime>=1.23", "onnxscript>=0.6", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Write a packed low-bit ONNX file that runs at int8 speed
#
#     python packed_onnx.py MODEL OUT --step 0.25
#
# It needs no data, and writes `OUT/model.onnx` with the tokenizer beside it. Each weight is rounded to a multiple of
# `--step` standard deviations, which leaves small integers. Those from -7 to 7 take four bits, and the sixteenth value
# is an escape, which says that the integer is in a second list. Standard operators unpack them, once, when ONNX Runtime
# loads the file. Serve it with gzip: a larger step then gives a smaller download. `gptq.py` rounds with less error.

# %%
import argparse
import gzip
import inspect
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # this must come before the import

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

WORDS = ["wonderful", "dull", "not bad at all", "a waste of 2 hours!", "clever, if a little long", "hardly a film"]
TEXTS = [f"The plot is {a}, and the ending is {b}." for a in WORDS for b in WORDS[::2]] + WORDS
ESCAPE = -8


# %%
class Rounded(nn.Module):
    """A linear or embedding layer with int8 codes. They stay within ±63, so that no int8 kernel can overflow."""

    def __init__(self, layer: nn.Linear | nn.Embedding, step: float) -> None:
        super().__init__()
        weight, self.is_table = layer.weight.detach(), isinstance(layer, nn.Embedding)
        scale = (weight.abs().amax(1) / 63).clamp(min=step * float(weight.std()) + 1e-12)
        codes = (weight / scale[:, None]).round().to(torch.int8)
        self.codes, self.scale = nn.Buffer(codes if self.is_table else codes.T.contiguous()), nn.Buffer(scale)
        self.bias = getattr(layer, "bias", None)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_table:
            return nn.functional.embedding(x, self.codes).float() * nn.functional.embedding(x, self.scale[:, None])
        inputs, shape = [x, self.codes, self.scale, None, self.bias], (*x.shape[:-1], len(self.scale))
        return torch.onnx.ops.symbolic(
            "com.microsoft::DynamicQuantizeMatMul", inputs, dtype=x.dtype, shape=shape, version=1
        )


def export(model: PreTrainedModel, batch: BatchEncoding, step: float) -> onnx.ModelProto:
    """With a byte for each code. The model is changed, and can't be run again."""
    model.eval().set_attn_implementation("eager")
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, nn.Embedding) and len(layer.weight) >= 16 and "rel" not in name:
            model.set_submodule(name, Rounded(layer, step))
    inputs = {name: batch[name] for name in inspect.signature(model.forward).parameters if name in batch}
    shapes = {name: {0: "batch", 1: "length"} for name in inputs}
    program = torch.onnx.export(model.eval(), kwargs=inputs, dynamic_shapes=shapes, output_names=["logits"])
    assert program is not None
    return program.model_proto


def unpacking(name: str, codes: np.ndarray) -> onnx.GraphProto:
    """Packed constants, and the nodes that turn them into `codes` under this name. The codes' number is even."""
    large = np.abs(codes.astype(np.int16)) > 7
    nibbles = (np.where(large, ESCAPE, codes) + 8).astype(np.uint8).reshape(-1, 2)
    constants = {
        "bytes": nibbles[:, 0] | nibbles[:, 1] << 4,
        "table": ((np.arange(256)[:, None] >> [0, 4] & 15) - 8).astype(np.int8),  # the two codes in each byte
        "shape": np.array(codes.shape, np.int64),
        "escape": np.array(ESCAPE, np.int8),
        "large": codes[large],
    }
    steps: list[tuple[str, list[str], str, dict]] = [
        ("Cast", ["bytes"], "index", {"to": TensorProto.INT32}),
        ("Gather", ["table", "index"], "pairs", {}),
        ("Reshape", ["pairs", "shape"], "small", {}),
        ("Equal", ["small", "escape"], "escaped", {}),
        ("NonZero", ["escaped"], "where", {}),
        ("Transpose", ["where"], "places", {}),
        ("ScatterND", ["small", "places", "large"], "", {}),
    ]
    nodes = [helper.make_node(op, [name + x for x in xs], [name + y], **options) for op, xs, y, options in steps]
    # ONNX Runtime folds a node only if it knows how large the result will be.
    where = helper.make_tensor_value_info(name + "where", TensorProto.INT64, [codes.ndim, int(large.sum())])
    tensors = [numpy_helper.from_array(value, name + key) for key, value in constants.items()]
    return helper.make_graph(nodes, name, [], [], tensors, value_info=[where])


def pack(graph: onnx.GraphProto) -> None:
    """Replace each int8 matrix of any graph. Its results stay exactly as they are."""
    for tensor in list(graph.initializer):
        if tensor.data_type == TensorProto.INT8 and len(tensor.dims) == 2 and np.prod(tensor.dims) % 2 == 0:
            part = unpacking(tensor.name, numpy_helper.to_array(tensor))
            graph.initializer.remove(tensor)
            graph.initializer.extend(part.initializer)
            graph.value_info.extend(part.value_info)
            for place, node in enumerate(part.node):
                graph.node.insert(place, node)
    for node in graph.node:
        node.ClearField("metadata_props")  # the exporter's stack traces


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Write a classifier as a packed low-bit ONNX file.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/packed_onnx", type=Path)
    parser.add_argument("--step", type=float, default=0.25, help="in standard deviations of each matrix")
    args = parser.parse_args(argv)
    if (args.out / "model.safetensors").exists():
        parser.error(f"{args.out} holds a model, whose config would be replaced. Choose another OUT.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, info = AutoModelForSequenceClassification.from_pretrained(args.model, **options)
    if info["missing_keys"]:
        parser.error(f"{args.model} is not a trained classifier. Fine-tune it first.")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    before, size = model(**batch).logits.detach(), 4 * model.num_parameters()

    pack((proto := export(model, batch, args.step)).graph)

    session = onnxruntime.InferenceSession(file := proto.SerializeToString(), providers=["CPUExecutionProvider"])
    after = torch.tensor(session.run(["logits"], {x.name: batch[x.name].numpy() for x in session.get_inputs()})[0])
    error, zipped = (after - before).norm() / before.norm(), len(gzip.compress(file, 6))
    print(f"Before: {size / 1e6:.1f} MB.")
    print(f"After: {len(file) / 1e6:.1f} MB, {zipped / 1e6:.1f} MB gzipped, and a logit error of {error:.1%}.")
    if not error < 0.3:
        sys.exit("The logits are too far off, so nothing was written. Try a smaller --step.")
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)
    (args.out / "model.onnx").write_bytes(file)


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
