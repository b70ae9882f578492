# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["safetensors>=0.8", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Run in int8 in PyTorch, save, and load again
#
#     python torch_int8.py MODEL OUT
#
# Use this when the model must stay in PyTorch, on an x86 CPU. It needs no data, and leaves a quarter of the size.
# `torch.ao.quantization.quantize_dynamic` is deprecated, and its successor, torchao, needs `torch.compile` to be fast
# on a CPU. So this calls oneDNN's int8 kernel, which comes with PyTorch but is not part of its documented API. Each
# token gets its own scale, so a text's result does not depend on its batch. The file is safetensors, with no pickle.

# %%
import argparse
import json
import subprocess
import sys
import timeit
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

WORDS = ["wonderful", "dull", "not bad at all", "a waste of 2 hours!", "clever, if a little long"]
TEXTS = [f"The plot is {a}, and the ending is {b}." for a in WORDS for b in WORDS]


# %%
class Int8(nn.Module):
    """A matrix as codes from -largest to largest, with a scale for each row."""

    def __init__(self, weight: Tensor, largest: int) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight.detach().abs().amax(1).clamp(min=1e-12) / largest)
        self.codes = nn.Buffer((weight.detach() / self.scale[:, None]).round().to(torch.int8))


class Int8Embedding(Int8):
    def __init__(self, layer: nn.Embedding) -> None:
        super().__init__(layer.weight, 127)

    def forward(self, ids: Tensor) -> Tensor:
        return self.codes[ids] * self.scale[ids, None]


class Int8Linear(Int8):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.weight, 63)  # 7 bits, since two 8-bit products can overflow on a CPU without VNNI
        self.bias = None if layer.bias is None else nn.Buffer(layer.bias.detach())
        self.packed: Tensor | None = None  # the codes in this CPU's layout, made at the first call; it can't be copied

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = torch.ops.onednn.qlinear_prepack(self.codes, None)
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        codes = (x / step).add_(128.5).to(torch.uint8)  # rounded, with a zero point of 128
        weight = self.packed, self.scale, torch.zeros_like(self.scale, dtype=torch.int64)
        y = torch.ops.onednn.qlinear_pointwise(codes, 1.0, 128, *weight, None, 1.0, 0, torch.float32, "none", [], "")
        return y * step if self.bias is None else torch.addcmul(self.bias, y, step)


def quantize(model: PreTrainedModel) -> PreTrainedModel:
    """Replace the linear layers and the word embeddings, in place."""
    model.set_input_embeddings(Int8Embedding(model.get_input_embeddings()))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, Int8Linear(layer))
    return model.eval().requires_grad_(False)


def load(folder: Path) -> PreTrainedModel:
    """Build a model with the same int8 layers, and then fill it from the file."""
    config = AutoConfig.from_pretrained(folder)
    model = quantize(AutoModelForSequenceClassification.from_config(config, dtype=torch.float32))
    model.load_state_dict(load_file(folder / "int8.safetensors"))
    return model


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Run in int8 in PyTorch, save, and load again.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/torch_int8", type=Path)
    parser.add_argument("--load", action="store_true", help="MODEL is an earlier OUT: load it, and print some logits")
    args = parser.parse_args(argv)
    if not args.load and (args.out / "model.safetensors").exists():
        parser.error(f"{args.out} holds a model, whose config would be replaced. Choose another OUT.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    if args.load:
        return print(load(Path(args.model))(**batch).logits.tolist())
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, info = AutoModelForSequenceClassification.from_pretrained(args.model, **options)
    if info["missing_keys"]:
        parser.error(f"{args.model} is not a trained classifier. Fine-tune it first.")

    def run() -> tuple[Tensor, float]:
        with torch.no_grad():
            return model(**batch).logits, 1000 * min(timeit.repeat(lambda: model(**batch), number=1, repeat=3))

    before, ms = run()
    print(f"Before: {4 * model.num_parameters() / 1e6:.1f} MB, and {ms:.0f} ms for {len(TEXTS)} texts.")

    quantize(model)
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)
    save_file(model.state_dict(), path := args.out / "int8.safetensors")

    after, ms = run()
    error = (after - before).norm() / before.norm()
    print(f"After: {path.stat().st_size / 1e6:.1f} MB, {ms:.0f} ms, and a logit error of {error:.1%}.")
    if not error < 0.2:
        sys.exit(f"The logits of {path} are too far off. Try sensitive_layers.py.")
    command = [sys.executable, globals().get("__file__", "torch_int8.py"), "--load", "--", args.out]
    torch.testing.assert_close(torch.tensor(json.loads(subprocess.check_output(command))), after)
    print("A new process loaded the file, and gave the same logits.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
