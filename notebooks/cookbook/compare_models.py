# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["numpy>=1.26", "onnxruntime>=1.23", "pandas>=2.2", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Is B worse than A, and is it faster?
#
#     python compare_models.py A B --data held_out.csv
#
# Each of A and B is a classifier: a hub name, a transformers folder, or a folder with `model.onnx`. The file has the
# columns `text` and `label`, which is a class's name or number. Use rows that neither model was trained on; a thousand
# measure a change to about a point. Both models read the same rows, so only the rows on which they differ add noise.
# They take turns at every row, so a busy machine slows both alike. With no B, it is A without its last layer.

# %%
import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # this must come before the import

import numpy as np
import onnxruntime
import pandas as pd
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

Classifier = Callable[[str], np.ndarray]  # from a text to its logits
MAX_LENGTH = 256  # tokens
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = {"wonderful": 1, "clever": 1, "moving": 1, "funny": 1, "dull": 0, "clumsy": 0, "awful": 0, "bland": 0}
PARTS = ("plot", "cast", "music", "script")
SAMPLE = [(f"The {x} is {a}, but the film is {b}.", str(WORDS[b])) for x in PARTS for a in WORDS for b in WORDS]


# %%
def paired_interval(a_right: np.ndarray, b_right: np.ndarray) -> tuple[float, float]:
    """A 95% confidence interval for B's accuracy minus A's (Agresti and Min, 2005).

    Half a row is added to each of the four outcomes, so that the interval has a width even if no row differs.
    """
    gained, lost, rows = (b_right & ~a_right).sum() + 0.5, (a_right & ~b_right).sum() + 0.5, len(a_right) + 2
    change, error = (gained - lost) / rows, np.sqrt(gained + lost - (gained - lost) ** 2 / rows) / rows
    return max(-1.0, change - 1.96 * error), min(1.0, change + 1.96 * error)


def interleave(models: list[Classifier], texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Logits of shape (models, texts, classes), and seconds of shape (models, texts). The first turn rotates."""
    logits: list[list[np.ndarray]] = [[] for _ in models]
    seconds = np.zeros((len(models), len(texts)))
    for model in models:
        model(texts[0])  # the first call is slow
    for row, text in enumerate(texts):
        for turn in np.roll(np.arange(len(models)), row):
            started = time.perf_counter()
            logits[turn].append(models[turn](text))
            seconds[turn, row] = time.perf_counter() - started
    return np.array(logits), seconds


def load(name: str, **changes: int) -> Classifier:
    """Each model gets one thread, since PyTorch's idle threads would spin during ONNX Runtime's turn."""
    tokenizer, path = AutoTokenizer.from_pretrained(name), Path(name, "model.onnx")
    limit = min(MAX_LENGTH, tokenizer.model_max_length)
    encode = partial(tokenizer, truncation=True, max_length=limit, return_tensors="pt")
    if not path.is_file():
        torch.set_num_threads(1)
        options = {"dtype": torch.float32, "output_loading_info": True, **changes}
        model, info = AutoModelForSequenceClassification.from_pretrained(name, **options)
        if info["missing_keys"]:
            sys.exit(f"{name} is not a trained classifier. Fine-tune it first.")
        return torch.no_grad()(lambda text: model(**encode(text)).logits[0].numpy())
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = {x.name for x in session.get_inputs()}
    return lambda text: session.run(None, {k: ids.numpy() for k, ids in encode(text).items() if k in names})[0][0]


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Is B worse than A, and is it faster?")
    parser.add_argument("a", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("b", nargs="?")
    parser.add_argument("--data", help="a UTF-8 CSV file with the columns text and label")
    args = parser.parse_args(argv)
    warnings.simplefilter("error", pd.errors.ParserWarning)  # or an unquoted comma would cut a text short
    table, config = pd.DataFrame(SAMPLE[:128], columns=["text", "label"]), AutoConfig.from_pretrained(args.a)
    if args.data:
        table = pd.read_csv(args.data, dtype=str, na_filter=False, index_col=False)
    names, numbers = {x: n for n, x in config.id2label.items()}, {str(n): n for n in config.id2label}
    classes = next((x for x in (names, numbers) if set(table.get("label", [""])) <= set(x)), None)
    if classes is None or "text" not in table or table.empty:
        parser.error(f"The data must have the columns text and label, with the labels {list(names)} or their numbers.")
    other = AutoConfig.from_pretrained(args.b or args.a).id2label
    if not 1 < len(other) == config.num_labels or any(names.get(x, n) != n for n, x in other.items()):
        parser.error(
            f"A and B must have the same two or more classes, in order, and not {config.id2label} and {other}."
        )
    table = table.drop_duplicates(["text", "label"])  # a copy of a row is no new evidence
    b = load(args.b) if args.b else load(args.a, num_hidden_layers=config.num_hidden_layers - 1)

    logits, seconds = interleave([load(args.a), b], list(table["text"]))
    right = logits.argmax(2) == table["label"].map(classes).to_numpy()
    low, high = paired_interval(*right)

    change, ms, ratios = right[1].mean() - right[0].mean(), 1000 * np.median(seconds, axis=1), seconds[0] / seconds[1]
    resamples = np.random.default_rng(0).choice(ratios, (1000, len(ratios)))  # a bootstrap; a median ignores stalls
    slow, fast = np.percentile(np.median(resamples, axis=1), [2.5, 97.5])
    print(f"Before (A): an accuracy of {right[0].mean():.4f} on {len(table)} rows, and {ms[0]:.1f} ms a text.")
    print(f"After (B): an accuracy of {right[1].mean():.4f}, and {ms[1]:.1f} ms a text.")
    print(f"The change is {100 * change:+.2f} points (95% interval: {100 * low:+.2f} to {100 * high:+.2f}).")
    print("B is worse." if high < 0 else "B is better." if low > 0 else "These rows can't tell which is better.")
    print(f"B has {np.median(ratios):.2f}x the speed of A (95% interval: {slow:.2f} to {fast:.2f}).")
    if not np.isfinite(logits).all() or not right[0].mean() > 1 / config.num_labels:
        sys.exit("Don't rely on this: a logit is not finite, or A is no better than chance. Check models and labels.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
