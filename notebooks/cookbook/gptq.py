# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["pandas>=2.2", "safetensors>=0.8", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Pack four-bit weights with GPTQ
#
#     python gptq.py MODEL OUT --data texts.csv
#
# GPTQ (Frantar et al., 2022) rounds a matrix one column at a time, and changes the columns that are left to make up
# for each error. Use it for a small download with no training: it needs a few hundred texts, and no labels. Two codes
# share a byte, and each group of 64 has a float16 scale. Embeddings are looked up and not multiplied, so they are
# rounded to the nearest code. `load` gives a float model again, so only the file is smaller.

# %%
import argparse
import math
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

MAX_LENGTH, GROUP, BLOCK = 128, 64, 128
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = ["wonderful", "clever", "moving", "funny", "charming", "dull", "clumsy", "tedious", "awful", "bland"]
SAMPLE = [f"The {x} is {a}, and the end is {b}." for x in ("plot", "cast", "music") for a in WORDS for b in WORDS]


# %%
def gptq(weight: Tensor, hessian: Tensor, scale: Tensor) -> Tensor:
    """Codes from -7 to 7, by the paper's Algorithm 1. `scale` has the weight's shape, and `hessian` is X.T @ X."""
    order = hessian.diagonal().argsort(descending=True)  # act-order: the columns with the largest inputs go first
    hessian = hessian[order][:, order] + (0.01 * hessian.diagonal().mean() + 1e-8) * torch.eye(len(order))
    root = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    columns, scale = weight.T[order], scale.T[order]
    codes, errors = torch.zeros_like(columns), torch.zeros_like(columns)
    for start in range(0, len(order), BLOCK):
        end = min(start + BLOCK, len(order))
        for j in range(start, end):
            codes[j] = (columns[j] / scale[j]).round().clamp(-7, 7)
            errors[j] = (columns[j] - codes[j] * scale[j]) / root[j, j]
            columns[j:end].addr_(root[j, j:end], errors[j], alpha=-1)
        columns[end:] -= root[start:end, end:].T @ errors[start:end]  # one product updates all the later blocks
    return codes[order.argsort()].T


@torch.no_grad()
def quantize(model: PreTrainedModel, batches: list[BatchEncoding]) -> dict[str, Tensor]:
    """The tensors of the file. With no batches, every weight is rounded to the nearest code."""
    hessians: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x, real = inputs[0], batch["attention_mask"].bool()
        x = x[real] if x.shape[:-1] == real.shape else x.flatten(0, -2)  # without the padding
        hessians[layer] = hessians[layer].addmm_(x.T, x) if layer in hessians else x.T @ x

    hooks = [layer.register_forward_pre_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
    for batch in batches:
        model.eval()(**batch)
    for hook in hooks:
        hook.remove()
    state = model.state_dict()  # in which the tiniest matrices stay as they are
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and len(layer.weight) >= 16 and layer.weight.shape[1] % 2 == 0:
            weight, group = state.pop(f"{name}.weight"), math.gcd(layer.weight.shape[1], GROUP)
            scales = (weight.unflatten(1, (-1, group)).abs().amax(2) / 7).clamp(min=1e-4).half()
            scale = scales.float().repeat_interleave(group, 1)
            codes = gptq(weight, hessians.pop(layer), scale) if layer in hessians else (weight / scale).round()
            nibbles = (codes + 8).to(torch.uint8).contiguous()
            state |= {f"{name}.codes": nibbles[:, ::2] | nibbles[:, 1::2] << 4, f"{name}.scales": scales}
    return state


def load(folder: Path) -> PreTrainedModel:
    state = load_file(folder / "gptq.safetensors")
    for name in [key.removesuffix(".codes") for key in state if key.endswith(".codes")]:
        packed, scales = state.pop(f"{name}.codes"), state.pop(f"{name}.scales")
        codes = torch.stack([packed & 15, packed >> 4], 2).float() - 8
        state[f"{name}.weight"] = (codes.view(*scales.shape, -1) * scales[..., None]).flatten(1)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model.load_state_dict(state)
    return model.eval()


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Pack four-bit weights with GPTQ.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/gptq", type=Path)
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
    encode = partial(tokenizer, padding=True, truncation=True, max_length=limit, return_tensors="pt")
    held = min(len(texts) // 5, 200)
    test, calibration = encode(texts[:held]), sorted(texts[held : held + 512], key=len)
    batches = [encode(calibration[i : i + 16]) for i in range(0, len(calibration), 16)]
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)

    with torch.no_grad():
        original, errors = model(**test).logits, []
        print(f"Before: {4 * model.num_parameters() / 1e6:.1f} MB.")
        for when, rows in (("Rounded to nearest", []), ("After GPTQ", batches)):
            save_file(quantize(model, rows), path := args.out / "gptq.safetensors")
            logits, size = load(args.out)(**test).logits, path.stat().st_size / 1e6
            errors.append((logits - original).norm() / original.norm())
            agreement = (logits.argmax(1) == original.argmax(1)).float().mean()
            print(f"{when}: {size:.1f} MB, {agreement:.1%} agreement, and a logit error of {errors[-1]:.1%}.")
    if not errors[-1] < 0.2:
        sys.exit(f"The logits of {path} are too far off. Pass more texts, or try qat.py.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
