# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["pandas>=2.2", "safetensors>=0.8", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Remove attention heads and neurons
#
#     python prune_heads.py MODEL OUT --data texts.csv --keep 0.6
#
# Whole heads and feed-forward neurons go, so the matrices are smaller, and ordinary kernels run them faster. They
# are ranked by a first-order estimate of their effect on the logits (Michel et al., 2019). Least squares then lets
# the others make up for them (Kwon et al., 2022). It needs a few hundred texts, with no labels and no training; to
# remove more than half, fine-tune afterwards. A config can't describe the new shapes, so open `OUT` with `load`.

# %%
import argparse
import random
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding, PreTrainedModel

FAMILIES = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
MAX_LENGTH = 128  # tokens
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = ["wonderful", "clever", "moving", "funny", "charming", "dull", "clumsy", "tedious", "awful", "bland"]
SAMPLE = [f"The {x} is {a}, and the end is {b}." for x in ("plot", "cast", "music") for a in WORDS for b in WORDS]


# %%
def resize(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)
    layer.out_features, layer.in_features = weight.shape


def refit(layer: nn.Linear, x: Tensor, kept: Tensor) -> None:
    """Keep these inputs, and predict the others from them by ridge regression. `x` is (tokens, inputs)."""
    weight, mean = layer.weight.data, x.mean(0)
    x = x - mean
    covariance = x[:, kept].T @ x[:, kept]
    covariance += (0.1 * covariance.diagonal().mean() + 1e-6) * torch.eye(len(kept))
    lost = x @ weight.T - x[:, kept] @ weight[:, kept].T
    new = weight[:, kept] + torch.linalg.solve(covariance, x[:, kept].T @ lost).T
    resize(layer, new, layer.bias + weight @ mean - new @ mean[kept])


def prune(model: PreTrainedModel, batches: list[BatchEncoding], keep: float) -> None:
    """Keep this share of all the heads, and of all the neurons. The model is changed in place."""
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    layers = [[part for part in block.modules() if isinstance(part, nn.Linear)] for block in blocks]
    # The layer that reads the heads or neurons, and the layers that make them.
    attention = {output: [query, key, value] for query, key, value, output, _, _ in layers}
    feed_forward = {down: [up] for *_, up, down in layers}
    readers = [*attention, *feed_forward]
    seen: dict[nn.Linear, Tensor] = {}
    hooks = [layer.register_forward_pre_hook(lambda part, x: seen.update({part: x[0]})) for layer in readers]
    tokens, effects = ({layer: list[Tensor]() for layer in readers} for _ in range(2))
    for batch in batches:
        logits, real = model.eval()(**batch).logits, batch["attention_mask"].bool()
        margin = logits.topk(2).values.diff() if logits.shape[1] > 1 else logits
        for (layer, x), gradient in zip(seen.items(), torch.autograd.grad(margin.sum(), [*seen.values()]), strict=True):
            tokens[layer].append(x.detach()[real])
            effects[layer].append(((x.detach() - tokens[layer][-1].mean(0)) * gradient).sum(1))  # for each text
    for hook in hooks:
        hook.remove()
    head_size = model.config.hidden_size // model.config.num_attention_heads
    for sublayers, size in ((attention, head_size), (feed_forward, 1)):
        scores = [torch.cat(effects[layer]).unflatten(1, (-1, size)).sum(2).square().mean(0) for layer in sublayers]
        best = torch.cat(scores).topk(round(keep * len(scores) * len(scores[0]))).indices  # across all the layers
        counts = (best // len(scores[0])).bincount(minlength=len(scores)).clamp(min=1)
        for (reader, writers), score, count in zip(sublayers.items(), scores, counts, strict=True):
            kept = (score.topk(int(count)).indices.sort().values[:, None] * size + torch.arange(size)).flatten()
            refit(reader, torch.cat(tokens.pop(reader)), kept)
            for layer in writers:
                resize(layer, layer.weight[kept], layer.bias[kept])


def load(folder: Path) -> PreTrainedModel:
    """transformers' attention counts its heads from the width of its weights, so only the weights need replacing."""
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    weights = load_file(folder / "pruned.safetensors")
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            resize(layer, weights[f"{name}.weight"], weights[f"{name}.bias"])
    model.load_state_dict(weights)
    return model.eval()


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Remove attention heads and neurons.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/prune_heads", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with a column named text")
    parser.add_argument("--keep", type=float, default=0.6, help="the share of the heads and neurons that stay")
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
    if model.config.model_type not in FAMILIES or not 0 < args.keep <= 1:
        parser.error(f"The model's type must be one of {FAMILIES}, and --keep must be a share, such as 0.6.")
    limit = min(MAX_LENGTH, tokenizer.model_max_length)
    encode = partial(tokenizer, truncation=True, max_length=limit, return_tensors="pt")
    held = min(len(texts) // 5, 200)
    calibration = sorted(texts[held : held + 512], key=len)

    @torch.no_grad()
    def run(when: str, model: PreTrainedModel) -> Tensor:
        started = time.perf_counter()
        logits = torch.cat([model(**encode(text)).logits for text in texts[:held]])
        ms = 1000 * (time.perf_counter() - started) / held
        print(f"{when}: {4 * model.num_parameters() / 1e6:.1f} MB, and {ms:.1f} ms a text.")
        return logits

    before = run("Before", model)
    prune(model, [encode(calibration[i : i + 16], padding=True) for i in range(0, len(calibration), 16)], args.keep)
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)
    save_file(model.state_dict(), args.out / "pruned.safetensors")

    after = run("After", load(args.out))
    error, agreement = (after - before).norm() / before.norm(), (after.argmax(1) == before.argmax(1)).float().mean()
    print(f"On {held} other texts, agreement is {agreement:.1%}, and the logit error is {error:.1%}.")
    if not error < 0.4:
        sys.exit("The pruned model is too far off. Raise --keep, or pass more texts.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
