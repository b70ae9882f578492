# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["pandas>=2.2", "safetensors>=0.8", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Train for quantization in plain PyTorch
#
#     python qat.py MODEL OUT --data texts.csv --bits 3
#
# Quantization-aware training (Jacob et al., 2018) rounds in the forward pass, so that the weights learn to bear it.
# Use it when rounding a trained model loses too much, as it may with few bits or fixed activation ranges. Here weights
# have `--bits` bits, and the inputs of linear layers have 8. The targets are the original's logits, so no labels are
# needed. It makes one pass, and 300 steps take 4,800 texts. The result is simulated in float, and is no faster: `OUT`
# has the codes and scales for an integer runtime, one code to a byte.

# %%
import argparse
import random
import sys
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

MAX_LENGTH, BATCH_SIZE = 128, 16
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = ["wonderful", "clever", "moving", "funny", "charming", "dull", "clumsy", "tedious", "awful", "bland"]
SAMPLE = [f"The {x} is {a}, and the end is {b}." for x in ("plot", "cast", "music") for a in WORDS for b in WORDS]


# %%
def fake_quantize(x: Tensor, scale: Tensor, low: float, high: float) -> Tensor:
    """The straight-through estimator: rounding passes the gradient on unchanged, and clipping stops it."""
    codes = (x / scale).clamp(low, high)
    return (codes + (codes.round() - codes).detach()) * scale


class QuantizedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, bits: int) -> None:
        super().__init__()
        self.weight, self.bias, self.largest, self.calibrating = layer.weight, layer.bias, 2 ** (bits - 1) - 1, False
        rms, peak = layer.weight.data.square().mean(1, keepdim=True).sqrt(), layer.weight.data.abs().amax(1, True)
        self.scale = nn.Buffer(peak.minimum(0.8 * bits * rms).clamp(min=1e-12) / self.largest)  # few bits clip more
        self.input_range = nn.Buffer(torch.tensor([0, 1e-6]))

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.input_range
        if self.calibrating:
            self.input_range.copy_(torch.stack([low.minimum(x.min()), high.maximum(x.max())]))
            return nn.functional.linear(x, self.weight, self.bias)
        zero_point = float((-255 * low / (high - low)).round())
        x = fake_quantize(x, (high - low) / 255, -zero_point, 255 - zero_point)
        return nn.functional.linear(x, fake_quantize(self.weight, self.scale, -self.largest, self.largest), self.bias)


def prepare(model: PreTrainedModel, bits: int) -> dict[str, QuantizedLinear]:
    """Replace the encoder's linear layers in place. The embeddings and the head stay in float."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    layers = {x: QuantizedLinear(model.get_submodule(x), bits) for x in names if x.startswith(model.base_model_prefix)}
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return layers


def train(model: PreTrainedModel, batches: list[BatchEncoding], targets: list[Tensor], lr: float) -> None:
    """Dropout stays off, since the model is to copy its own float logits."""
    model.eval().get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for step, (batch, target) in enumerate(zip(batches, targets, strict=True)):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 5, 1) * (1 - step / len(batches))
        nn.functional.mse_loss(model(**batch).logits, target).backward()
        optimizer.step()
        optimizer.zero_grad()


def load(folder: Path) -> PreTrainedModel:
    config, state = AutoConfig.from_pretrained(folder), load_file(folder / "qat.safetensors")
    model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    for name in prepare(model, int(state.pop("bits"))):
        state[f"{name}.weight"] = state[f"{name}.weight"] * state[f"{name}.scale"]
    model.load_state_dict(state)
    return model.eval()


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Train for quantization in plain PyTorch.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/qat", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with a column named text")
    parser.add_argument("--bits", type=int, default=3, choices=range(2, 9))
    parser.add_argument("--steps", type=int, default=300, help="training ends sooner if the texts run out")
    parser.add_argument("--lr", type=float, default=1e-5)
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
    encode = partial(tokenizer, padding=True, truncation=True, max_length=limit, return_tensors="pt")
    held = min(len(texts) // 5, 200)
    test, texts = encode(texts[:held]), texts[held : held + args.steps * BATCH_SIZE]
    batches = [encode(texts[i : i + BATCH_SIZE]) for i in range(0, len(texts), BATCH_SIZE)]
    with torch.no_grad():
        original, layers = model(**test).logits, prepare(model, args.bits)
        # One pass in float gives both the targets and the activation ranges.
        model.apply(lambda layer: setattr(layer, "calibrating", True))
        targets = [model(**batch).logits for batch in batches]
        model.apply(lambda layer: setattr(layer, "calibrating", False))

    @torch.no_grad()
    def error(when: str, model: PreTrainedModel) -> float:
        logits = model(**test).logits
        error, same = (logits - original).norm() / original.norm(), logits.argmax(1) == original.argmax(1)
        print(f"{when}: {same.float().mean():.1%} agreement with the float model, and a logit error of {error:.1%}.")
        return float(error)

    before = error("Before training", model)
    train(model, batches, targets, args.lr)
    state = model.state_dict() | {"bits": torch.tensor(args.bits)}
    for name, x in layers.items():
        state[f"{name}.weight"] = (x.weight / x.scale).round().clamp(-x.largest, x.largest).to(torch.int8)
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)
    save_file(state, args.out / "qat.safetensors")
    if not error("After training", load(args.out)) < min(0.4, max(before, 0.1)):
        sys.exit("Training did not help, or not enough. Pass more texts, more --bits or a lower --lr.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
