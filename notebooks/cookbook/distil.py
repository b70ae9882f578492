# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["pandas>=2.2", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Distil a classifier into a small pretrained student
#
#     python distil.py TEACHER OUT --data texts.csv --student sentence-transformers/all-MiniLM-L6-v2
#
# Use this when you need a far smaller model, and have many thousands of texts. They need no labels, since the student
# learns the teacher's softened probabilities (Hinton et al., 2015). The two may have different tokenizers. The default
# student, BERT-Tiny, trains in minutes but is weak. A larger one, such as MiniLM, takes longer and loses less.
# `OUT` is an ordinary transformers folder, so `onnx_int8.py` can take it further.

# %%
import argparse
import random
import sys
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

MAX_LENGTH, BATCH_SIZE = 128, 32
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = ["wonderful", "clever", "moving", "funny", "charming", "dull", "clumsy", "tedious", "awful", "bland"]
SAMPLE = [f"The {x} is {a}, and the end is {b}." for x in ("plot", "cast", "music") for a in WORDS for b in WORDS]


# %%
def distillation_loss(student: Tensor, teacher: Tensor, temperature: float = 2) -> Tensor:
    """The KL divergence of the softened probabilities. The factor T^2 keeps its gradient the same size at any T."""
    found, wanted = (student / temperature).log_softmax(1), (teacher / temperature).log_softmax(1)
    return torch.nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True) * temperature**2


def logits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Tensor:
    limit = min(MAX_LENGTH, tokenizer.model_max_length)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
    return model(**batch.to(model.device)).logits.cpu()


@torch.no_grad()
def predict(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Tensor:
    order = torch.tensor([len(text) for text in texts]).argsort()  # so that a batch has little padding
    batches = [logits(model.eval(), tokenizer, [texts[i] for i in rows]) for rows in order.split(BATCH_SIZE)]
    return torch.cat(batches)[order.argsort()]


def distil(
    student: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: list[str],
    targets: Tensor,
    steps: int,
    lr: float,
) -> None:
    """Train the student in place. `targets` are the teacher's logits, so the teacher reads each text only once."""
    optimizer = torch.optim.AdamW(student.train().parameters(), lr, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    batches: list[Tensor] = []
    for step in range(1, steps + 1):
        batches = batches or list(torch.randperm(len(texts)).split(BATCH_SIZE))
        rows = batches.pop(0)
        loss = distillation_loss(logits(student, tokenizer, [texts[i] for i in rows]), targets[rows])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"Step {step} of {steps}: the loss is {loss.item():.3f}.", flush=True)


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Distil a classifier into a small pretrained student.")
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("out", nargs="?", default="out/distil", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with a column named text")
    parser.add_argument("--student", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--steps", type=int, help="the default is three passes over the texts, and at least 150 steps")
    parser.add_argument("--lr", type=float, default=2e-4)
    args = parser.parse_args(argv)
    warnings.simplefilter("error", pd.errors.ParserWarning)  # or an unquoted comma would cut a text short
    if any(args.out.glob("model.*")):
        parser.error(f"{args.out} holds a model already. Delete it, or choose another OUT.")
    table = pd.read_csv(args.data, dtype=str, na_filter=False, index_col=False) if args.data else {"text": SAMPLE}
    if len(texts := sorted(set(table.get("text", [])))) < 50:
        parser.error(f"{args.data} must have a column named text, with 50 different rows or more.")
    random.Random(0).shuffle(texts)
    load = partial(AutoModelForSequenceClassification.from_pretrained, dtype=torch.float32)
    teacher, info = load(args.model, output_loading_info=True)
    config = teacher.config
    if info["missing_keys"] or config.num_labels < 2 or config.problem_type == "multi_label_classification":
        parser.error(f"{args.model} is not trained to choose one class of several. Pass a fine-tuned classifier.")
    torch.manual_seed(0)
    head = {"id2label": config.id2label, "label2id": config.label2id, "problem_type": "single_label_classification"}
    student = load(args.student, ignore_mismatched_sizes=True, **head)
    tokenizer, held = AutoTokenizer.from_pretrained(args.student), min(len(texts) // 5, 1000)
    targets = predict(teacher, AutoTokenizer.from_pretrained(args.model), texts)

    steps = args.steps or max(150, 3 * len(texts) // BATCH_SIZE)
    distil(student, tokenizer, texts[held:], targets[held:], steps, args.lr)
    tokenizer.save_pretrained(args.out)
    student.save_pretrained(args.out)

    wanted = targets[:held].argmax(1)
    agreement = (predict(student, tokenizer, texts[:held]).argmax(1) == wanted).float().mean()
    print(f"Before: {4 * teacher.num_parameters() / 1e6:.1f} MB.")
    print(f"After: {4 * student.num_parameters() / 1e6:.1f} MB, and {agreement:.1%} agreement on {held} other texts.")
    if not agreement > wanted.bincount().max() / held:
        sys.exit("That is no better than always giving the commonest answer. Pass more varied texts, or more --steps.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
