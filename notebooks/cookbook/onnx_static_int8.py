# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "onnx>=1.19", "onnxruntime>=1.23", "onnxscript>=0.6", "pandas>=2.2", "torch>=2.12", "transformers>=5.17",
# ]
# ///

# %% [markdown]
# # Quantize statically, with a calibration set
#
#     python onnx_static_int8.py MODEL OUT --data texts.csv
#
# Use this when the runtime or the hardware needs fixed activation ranges, or when a text's result must not depend on
# the rest of its batch. It needs about a hundred texts like those that you serve, with no labels. `OUT/model.onnx` has
# standard operators only, in the QDQ format. Attention is not fused, so on a CPU `onnx_int8.py` is faster.

# %%
import argparse
import inspect
import os
import random
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # this must come before the import

import onnx
import onnxruntime
import pandas as pd
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

MAX_LENGTH = 256  # tokens
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = ["wonderful", "clever", "moving", "funny", "charming", "dull", "clumsy", "tedious", "awful", "bland"]
SAMPLE = [f"The {x} is {a}, and the end is {b}." for x in ("plot", "cast", "music") for a in WORDS for b in WORDS]


# %%
@torch.no_grad()
def smooth(model: PreTrainedModel, rows: list[BatchEncoding]) -> None:
    """SmoothQuant (Xiao et al., 2023): shrink each linear layer's outlier input channels, and grow their weights."""
    peaks: dict[nn.Linear, Tensor] = {}

    def record(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        peaks[layer] = inputs[0].abs().flatten(0, -2).amax(0).clamp(min=peaks.get(layer, torch.tensor(1e-6)))

    hooks = [layer.register_forward_pre_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
    for row in rows:
        model.eval()(**row)
    for hook in hooks:
        hook.remove()
    for layer, peak in peaks.items():
        scales = (peak.clamp(min=peak.mean()) / layer.weight.abs().amax(0).clamp(min=1e-3)).sqrt()
        layer.weight = nn.Parameter(layer.weight * scales)
        layer.register_forward_pre_hook(partial(lambda shrink, _, inputs: inputs[0] * shrink, 1 / scales))


class Calibration(CalibrationDataReader):
    def __init__(self, rows: list[BatchEncoding], names: list[str]) -> None:
        self.feeds = ({name: row[name].numpy() for name in names} for row in rows)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def export_static_int8(model: PreTrainedModel, rows: list[BatchEncoding], path: Path) -> None:
    """`rows` are single texts, since padding would stretch the ranges. The model's weights are changed."""
    smooth(model, rows)
    model.set_attn_implementation("eager")
    names = [name for name in inspect.signature(model.forward).parameters if name in rows[0]]
    example = {name: rows[0][name].repeat(2, 1) for name in names}  # the exporter would take a size of 1 to be fixed
    shapes = {name: {0: "batch", 1: "length"} for name in names}
    program = torch.onnx.export(
        model, (), kwargs=example, dynamic_shapes=shapes, output_names=["logits"], verbose=False
    )
    assert program is not None
    graph = (proto := program.model_proto).graph
    # Only the embeddings and the inputs of linear layers are quantized. The rest is cheap, and has the outliers.
    weights = {
        tensor.name for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT
    }
    layers = [node.name for node in graph.node if node.op_type in ("MatMul", "Gather") and weights & set(node.input)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, Path(folder, "float.onnx"))
        quantize_static(
            Path(folder, "float.onnx"),
            path,
            Calibration(rows, names),
            nodes_to_quantize=layers,
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights, which can't overflow on a CPU without VNNI
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Quantize statically, with a calibration set.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/onnx_static_int8", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with a column named text")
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
    rows = [encode(text) for text in texts[:200]]
    test, calibration = rows[::2], rows[1::2]
    with torch.no_grad():
        before = torch.cat([model(**row).logits for row in test])
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)

    export_static_int8(model, calibration, path := args.out / "model.onnx")

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = Calibration(test, [x.name for x in session.get_inputs()]).feeds
    after = torch.cat([torch.tensor(session.run(["logits"], feed)[0]) for feed in feeds])
    error, agreement = (after - before).norm() / before.norm(), (after.argmax(1) == before.argmax(1)).float().mean()
    print(f"Before: {4 * model.num_parameters() / 1e6:.1f} MB.")
    print(f"After: {path.stat().st_size / 1e6:.1f} MB, {agreement:.1%} agreement, and a logit error of {error:.1%}.")
    if not error < 0.2:
        sys.exit(f"The logits of {path} are too far off. Try onnx_int8.py, whose ranges follow each input, or qat.py.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
