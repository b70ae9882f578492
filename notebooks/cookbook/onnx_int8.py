# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["onnxruntime>=1.23", "onnxscript>=0.6", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Export a classifier to fused int8 ONNX
#
#     python onnx_int8.py MODEL OUT
#
# Try this first. It needs no data, and writes `OUT/model.onnx`, at a quarter of the size, with the tokenizer beside it.
# Expect about one prediction in a hundred to change. The weights have 7 bits, since on an x86 CPU without VNNI the sum
# of two 8-bit products can overflow. Attention is fused for the model types in `FUSED`; others are only quantized.
# The operators are ONNX Runtime's own, so the file runs only there.

# %%
import argparse
import inspect
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # this must come before the import

import onnxruntime
import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic, symbolic_multi_out
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

FUSED = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
WORDS = ["wonderful", "dull", "not bad at all", "a waste of 2 hours!", "clever, if a little long", "hardly a film"]
TEXTS = [f"The plot is {a}, and the ending is {b}." for a in WORDS for b in WORDS] + WORDS


# %%
def quantize(weight: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Codes from -largest to largest, and a scale for each row."""
    scale = weight.detach().abs().amax(1).clamp(min=1e-12) / largest
    return (weight.detach() / scale[:, None]).round().to(torch.int8), scale


def node(op: str, inputs: list, shape: tuple[int, ...], **attributes: int) -> Tensor:
    """While a model is exported, this puts an operator in its graph. `shape` is that of the output."""
    return symbolic(op, inputs, dict(attributes), dtype=torch.float32, shape=shape, version=1 if "::" in op else None)


class Int8Embedding(nn.Module):
    def __init__(self, layer: nn.Embedding) -> None:
        super().__init__()
        self.codes, self.scale = map(nn.Buffer, quantize(layer.weight, 127))

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.codes).float() * nn.functional.embedding(ids, self.scale.view(-1, 1))


class Int8Linear(nn.Module):
    """One product for layers that share an input, whose largest value in each channel is `peak`."""

    def __init__(self, peak: Tensor, *layers: nn.Linear) -> None:
        super().__init__()
        weight = torch.cat([layer.weight.detach() for layer in layers])
        # SmoothQuant (Xiao et al., 2023) shrinks the input's outlier channels, and grows their weights to match.
        smoothing = (peak.clamp(min=peak.mean() + 1e-6) / weight.abs().amax(0).clamp(min=1e-3)).sqrt()
        codes, scale = quantize(weight * smoothing, 63)
        self.shrink, self.codes, self.scale = map(nn.Buffer, (1 / smoothing, codes.T.contiguous(), scale))
        self.bias = None if layers[0].bias is None else nn.Buffer(torch.cat([layer.bias.data for layer in layers]))

    def forward(self, x: Tensor) -> Tensor:
        inputs = [x * self.shrink, self.codes, self.scale, None, self.bias]
        return node("com.microsoft::DynamicQuantizeMatMul", inputs, (*x.shape[:-1], len(self.scale)))


class FusedLayer(nn.Module):
    def __init__(self, layer: nn.Module, peaks: dict[nn.Module, Tensor], heads: int, last: bool) -> None:
        super().__init__()
        query, key, value, *rest = (part for part in layer.modules() if isinstance(part, nn.Linear))
        self.qkv, self.heads, self.last = Int8Linear(peaks[query], query, key, value), heads, last
        self.mix, self.up, self.down = (Int8Linear(peaks[part], part) for part in rest)
        self.norm1, self.norm2 = (part for part in layer.modules() if isinstance(part, nn.LayerNorm))

    def forward(self, x: Tensor, attention_mask: Tensor, *args: object, **kwargs: object) -> Tensor:
        qkv, mask = self.qkv, (attention_mask[:, 0, 0] == 0).int()  # transformers' eager mask is 0 at real tokens
        types, shapes = (torch.uint8, torch.float32, torch.uint8), (x.shape, (), ())
        codes, scale, zero = symbolic_multi_out("DynamicQuantizeLinear", [x * qkv.shrink], dtypes=types, shapes=shapes)
        inputs = [codes, qkv.codes, qkv.bias, scale, qkv.scale, mask, zero]
        context = node("com.microsoft::QAttention", inputs, x.shape, num_heads=self.heads)
        if self.last:  # the classifier reads only the first token
            x, context = x[:, :1], context[:, :1]
        # ONNX Runtime would fuse an Add with the LayerNorm, into a kernel that is slower than the two. It leaves a Sum.
        x = self.norm1(node("Sum", [x, self.mix(context)], x.shape))
        hidden = node("com.microsoft::FastGelu", [up := self.up(x)], up.shape)
        return self.norm2(node("Sum", [x, self.down(hidden)], x.shape))


@torch.no_grad()
def export_int8(model: PreTrainedModel, batch: BatchEncoding) -> bytes:
    """`batch` is a few padded texts, which show the outlier channels. The model is changed, and can't be run again."""
    model.eval().set_attn_implementation("eager")
    config, peaks = model.config, dict[nn.Module, Tensor]()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda part, x: peaks.update({part: x[0].abs().flatten(0, -2).amax(0)}))
    model(**batch)
    if config.model_type in FUSED and "gelu" in (getattr(config, key, "") for key in ("activation", "hidden_act")):
        layers = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
        for index, layer in enumerate(layers):
            layers[index] = FusedLayer(layer, peaks, config.num_attention_heads, last=index == len(layers) - 1)
    for name, layer in list(model.named_modules()):
        if layer in peaks or (isinstance(layer, nn.Embedding) and "rel_" not in name):  # DeBERTa reads that whole
            model.set_submodule(name, Int8Linear(peaks[layer], layer) if layer in peaks else Int8Embedding(layer))
    inputs = {name: batch[name] for name in inspect.signature(model.forward).parameters if name in batch}
    shapes = {name: {0: "batch", 1: "length"} for name in inputs}
    program = torch.onnx.export(model.eval(), kwargs=inputs, dynamic_shapes=shapes, output_names=["logits"])
    assert program is not None
    return program.model_proto.SerializeToString()


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Export a classifier to fused int8 ONNX.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/onnx_int8", type=Path)
    args = parser.parse_args(argv)
    if (args.out / "model.safetensors").exists():
        parser.error(f"{args.out} holds a model, whose config would be replaced. Choose another OUT.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, info = AutoModelForSequenceClassification.from_pretrained(args.model, **options)
    if info["missing_keys"]:
        parser.error(f"{args.model} is not a trained classifier. Fine-tune it first.")
    calibration, test = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (TEXTS[1::3], TEXTS[::3]))
    before, size = model(**test).logits.detach(), 4 * model.num_parameters()

    onnx_file = export_int8(model, calibration)

    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    after = torch.tensor(session.run(["logits"], {x.name: test[x.name].numpy() for x in session.get_inputs()})[0])
    error, agreement = (after - before).norm() / before.norm(), (after.argmax(1) == before.argmax(1)).float().mean()
    print(f"Before: {size / 1e6:.1f} MB.")
    print(f"After: {len(onnx_file) / 1e6:.1f} MB, {agreement:.0%} agreement, and a logit error of {error:.1%}.")
    if not error < 0.2:
        sys.exit("The int8 logits are too far off, so nothing was written. Try sensitive_layers.py.")
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)
    (args.out / "model.onnx").write_bytes(onnx_file)


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
