# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["onnxruntime>=1.23", "onnxscript>=0.6", "pandas>=2.2", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Find the layers that int8 hurts, and leave them in float
#
#     python sensitive_layers.py MODEL OUT --data texts.csv --keep 3
#
# Use this when dynamic int8 changes too many predictions. Most of the error often comes from a few layers whose inputs
# have outliers. This quantizes one layer at a time, in simulation, and ranks the layers by how far the logits move.
# The worst stay in float in `OUT/model.onnx`, which is called mixed precision. Each of them takes four times the bytes
# and several times as long. The ranking takes one pass over 16 texts for each layer, and needs no labels.

# %%
import argparse
import ast
import inspect
import os
import random
import sys
import warnings
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # this must come before the import

import onnxruntime
import pandas as pd
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

MAX_LENGTH = 128  # tokens
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = ["wonderful", "clever", "moving", "funny", "charming", "dull", "clumsy", "tedious", "awful", "bland"]
SAMPLE = [f"The {x} is {a}, and the end is {b}." for x in ("plot", "cast", "music") for a in WORDS for b in WORDS]


# %%
def simulate_int8(layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    """A forward hook that rounds as ONNX Runtime does: 7-bit weights per channel, and one 8-bit range for a text."""
    x, scale = inputs[0], layer.weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 64
    axes = tuple(range(1, x.ndim))
    step = (x.amax(axes, keepdim=True).clamp(min=0) - x.amin(axes, keepdim=True).clamp(max=0) + 1e-12) / 255
    return nn.functional.linear((x / step).round() * step, (layer.weight / scale).round() * scale, layer.bias)


@torch.no_grad()
def sensitivity(model: PreTrainedModel, batch: BatchEncoding) -> dict[str, float]:
    """For each linear layer, worst first, the relative error in the logits when it alone is in int8."""
    original, errors = model.eval()(**batch).logits, {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            with layer.register_forward_hook(simulate_int8):
                errors[name] = float((model(**batch).logits - original).norm() / original.norm())
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def export(model: PreTrainedModel, batch: BatchEncoding) -> torch.onnx.ONNXProgram:
    model.eval().set_attn_implementation("eager")
    inputs = {name: batch[name] for name in inspect.signature(model.forward).parameters if name in batch}
    shapes = {name: {0: "batch", 1: "length"} for name in inputs}
    program = torch.onnx.export(model, (), kwargs=inputs, dynamic_shapes=shapes, output_names=["logits"], verbose=False)
    assert program is not None
    return program


def quantize_except(program: torch.onnx.ONNXProgram, float_layers: list[str], path: Path) -> None:
    """The exporter records which modules each node came from, and that leads from a layer's name to its node."""
    scopes = {node.name: node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]") for node in program.model.graph}
    nodes = [name for name, scope in scopes.items() if set(ast.literal_eval(scope)) & set(float_layers)]
    nodes += [f"{name}_MatMul" for name in nodes]  # the quantizer renames a Gemm node
    proto = program.model_proto
    proto.graph.ClearField("value_info")  # the quantizer transposes some weights, and would trip over their old shapes
    quantize_dynamic(proto, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True, nodes_to_exclude=nodes)


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Find the layers that int8 hurts, and leave them in float.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/sensitive_layers", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with a column named text")
    parser.add_argument("--keep", type=int, default=3, help="how many layers stay in float")
    args = parser.parse_args(argv)
    if (args.out / "model.safetensors").exists():
        parser.error(f"{args.out} holds a model, whose config would be replaced. Choose another OUT.")
    warnings.simplefilter("error", pd.errors.ParserWarning)  # or an unquoted comma would cut a text short
    table = pd.read_csv(args.data, dtype=str, na_filter=False, index_col=False) if args.data else {"text": SAMPLE}
    if len(texts := sorted(set(table.get("text", [])))) < 50:
        parser.error(f"{args.data} must have a column named text, with 50 different rows or more.")
    random.Random(0).shuffle(texts)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, info = AutoModelForSequenceClassification.from_pretrained(args.model, **options)
    if info["missing_keys"]:
        parser.error(f"{args.model} is not a trained classifier. Fine-tune it first.")
    limit = min(MAX_LENGTH, tokenizer.model_max_length)
    encode = partial(tokenizer, truncation=True, max_length=limit, return_tensors="pt")
    batch, test = encode(texts[:16], padding=True), [encode(text) for text in texts[16:116]]
    with torch.no_grad():
        original = torch.cat([model(**row).logits for row in test])

    errors = sensitivity(model, batch)
    worst, program = list(errors)[: args.keep], export(model, batch)

    print("The most sensitive layers:", *(f"{errors[name]:8.2%}  {name}" for name in list(errors)[:8]), sep="\n")
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)
    results = []
    for when, float_layers in (("Before", []), ("After", worst)):
        quantize_except(program, float_layers, path := args.out / "model.onnx")
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feeds = ({x.name: row[x.name].numpy() for x in session.get_inputs()} for row in test)
        logits = torch.cat([torch.tensor(session.run(["logits"], feed)[0]) for feed in feeds])
        results.append(error := (logits - original).norm() / original.norm())
        size = path.stat().st_size / 1e6
        print(f"{when}: {len(float_layers)} layers in float, {size:.1f} MB, and a logit error of {error:.1%}.")
    if not results[1] < min(results[0], 0.2):
        sys.exit("That is no better, or still too far off. Raise --keep, or try onnx_int8.py.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
