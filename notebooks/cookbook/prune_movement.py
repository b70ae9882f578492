# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["accelerate>=1.10", "pandas>=2.2", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Prune by movement in a Trainer run
#
#     python prune_movement.py MODEL OUT --data labelled.csv --sparsity 0.9
#
# Movement pruning (Sanh et al., 2020) learns a score for each weight during fine-tuning, and keeps the weights that
# training moves away from zero. Use it to make a file small, with `sparse_hdf5.py`; zeros make a CPU no faster. The
# model may be pretrained or fine-tuned. The file has the columns `text` and `label`, which is the number of a class.
# Real data needs thousands of steps, and a dense model is trained first, for comparison.

# %%
import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

MAX_LENGTH = 128  # tokens
# Made-up reviews, so that the recipe runs with no data. They are too alike to say how it will do on yours.
WORDS = {"wonderful": 1, "clever": 1, "moving": 1, "funny": 1, "dull": 0, "clumsy": 0, "awful": 0, "bland": 0}
PARTS = ("plot", "cast", "music", "script")
SAMPLE = [(f"The {x} is {a}, but the film is {b}.", str(WORDS[b])) for x in PARTS for a in WORDS for b in WORDS]


# %%
class Mask(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        # The paper's scores start at zero. Starting from the magnitudes keeps a short run from pruning at random.
        self.scores = nn.Parameter(weight.detach().abs() / weight.detach().std())
        self.keep = nn.Buffer(torch.ones_like(weight))

    def forward(self, weight: Tensor) -> Tensor:
        """The straight-through estimator: the mask has the value of `keep`, and passes its gradient to the scores."""
        return weight * (self.keep + (self.scores - self.scores.detach()))

    def update(self, sparsity: float) -> None:
        if removed := round(sparsity * self.scores.numel()):
            self.keep.copy_(self.scores > self.scores.detach().flatten().kthvalue(removed).values)


class MovementPruning(transformers.TrainerCallback):
    """Masks the encoder's linear layers. Make it before the Trainer, and give the Trainer its `optimizer`."""

    def __init__(self, model: transformers.PreTrainedModel, sparsity: float, lr: float) -> None:
        blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
        self.masks = {layer: Mask(layer.weight) for layer in blocks.modules() if isinstance(layer, nn.Linear)}
        scores: dict = {"params": [mask.scores for mask in self.masks.values()], "lr": 1e-2, "weight_decay": 0}
        self.optimizer = torch.optim.AdamW([{"params": list(model.parameters())}, scores], lr, fused=True)
        self.sparsity = sparsity
        for layer, mask in self.masks.items():
            parametrize.register_parametrization(layer, "weight", mask)

    def on_step_end(self, args: object, state: transformers.TrainerState, control: object, **_: object) -> None:
        """Sparsity rises on a cubic from 10% to 70% of the run. Then the masks stay, and the weights recover."""
        start, end, step = 0.1 * state.max_steps, round(0.7 * state.max_steps), state.global_step
        if step == end or (start < step < end and step % 10 == 0):
            for mask in self.masks.values():
                mask.update(self.sparsity * (1 - ((end - step) / (end - start)) ** 3))

    def on_train_end(self, *_: object, **__: object) -> None:
        for layer in self.masks:
            parametrize.remove_parametrizations(layer, "weight")  # which leaves the zeros in an ordinary weight


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Prune by movement in a Trainer run.")
    parser.add_argument("model", nargs="?", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("out", nargs="?", default="out/prune_movement", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with the columns text and label")
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--steps", type=int, help="the default is three passes over the rows, and at least 150 steps")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args(argv)
    warnings.simplefilter("error", pd.errors.ParserWarning)  # or an unquoted comma would cut a text short
    if any(args.out.glob("model.*")):
        parser.error(f"{args.out} holds a model already. Delete it, or choose another OUT.")
    if not 0 < args.sparsity < 1:
        parser.error("--sparsity must be between 0 and 1. To remove 90% of the weights, pass 0.9.")
    table = pd.DataFrame(SAMPLE, columns=["text", "label"])
    if args.data:
        table = pd.read_csv(args.data, dtype=str, na_filter=False, index_col=False)
    if not {"text", "label"} <= set(table) or table["text"].nunique() < 50 or not table["label"].str.isdecimal().all():
        parser.error(f"{args.data} must have the columns text and label, a class's number, and 50 different texts.")
    table = table.drop_duplicates("text").sample(frac=1, random_state=0).astype({"label": int})
    tokenizer, held = transformers.AutoTokenizer.from_pretrained(args.model), min(len(table) // 5, 1000)
    limit = min(MAX_LENGTH, tokenizer.model_max_length)
    rows = [{**tokenizer(x.text, truncation=True, max_length=limit), "label": x.label} for x in table.itertuples()]
    classes = max(transformers.AutoConfig.from_pretrained(args.model).num_labels, int(table["label"].max()) + 1)
    steps = args.steps or max(150, 3 * len(rows) // 32)

    for when, sparsity in (("Before", 0), ("After", args.sparsity)):
        transformers.set_seed(0)
        options = {"num_labels": classes, "dtype": torch.float32}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, **options)
        pruning = MovementPruning(model, sparsity, args.lr)
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"save_strategy": "no", "report_to": "none", "dataloader_pin_memory": False}
            arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=32, max_steps=steps, **quiet)
            parts = {"processing_class": tokenizer, "callbacks": [pruning], "optimizers": (pruning.optimizer, None)}
            trainer = transformers.Trainer(model, arguments, train_dataset=rows[held:], **parts)
            trainer.train()
            accuracy = (trainer.predict(rows[:held]).predictions.argmax(1) == table["label"][:held]).mean()
        zeros = torch.cat([layer.weight.flatten() == 0 for layer in pruning.masks]).float().mean()
        print(f"{when}: {zeros:.1%} of the encoder's weights are zero, and accuracy is {accuracy:.1%} on {held} rows.")
    tokenizer.save_pretrained(args.out)
    model.save_pretrained(args.out)
    if zeros < args.sparsity - 0.001 or not accuracy > table["label"][:held].value_counts(normalize=True).max():
        sys.exit("The model is too dense, or no better than the commonest label. Raise --steps, or lower --sparsity.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
