"""The cases of the benchmark of tasks. Fine-tuned models and finished runs are kept in the cache folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import resumable

import recipes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("card", "transfer", "top_up", "payment", "cash", "exchange", "pending", "fee", "verify", "declined")


@dataclass(frozen=True)
class Case:
    model: str
    data: Callable[[], datasets.DatasetDict]
    eval_rows: int | None = None
    train_rows: int = 0  # if any, the model is first fine-tuned on that many
    epochs: int = 1
    task: str | None = None


def folder_data(name: str) -> datasets.DatasetDict:
    return recipes.load_data(Path(os.environ["RECIPES_DATA"], name))


def banking_topics() -> datasets.DatasetDict:
    """banking77 with several labels a text: the topics that the name of its intent contains."""

    def topics(rows: datasets.Dataset) -> datasets.Dataset:
        labels = [[topic for topic in TOPICS if topic in intent] for intent in rows[:]["label"]]
        return datasets.Dataset.from_dict({"text": rows[:]["text"], "label": labels})

    return datasets.DatasetDict({split: topics(rows) for split, rows in folder_data("banking77").items()})


stsb, squad = (partial(recipes.load_data, name) for name in ("stsb", "squad"))
TASKS = {
    "entities": Case("dslim/bert-base-NER", partial(folder_data, "wnut17")),
    "similarity": Case(MINILM, stsb),
    "retrieval": Case(MINILM, squad, 1000),
    "reranking": Case("cross-encoder/ms-marco-MiniLM-L6-v2", squad, 300),
    "answers": Case("distilbert/distilbert-base-cased-distilled-squad", squad, 1000),
    "intents": Case(MINILM, partial(folder_data, "banking77"), train_rows=10_003),
    "topics": Case(MINILM, banking_topics, train_rows=10_003, epochs=3),
    "regression": Case(MINILM, stsb, train_rows=2500),
}
FAMILIES = {
    "MPNet": Case("sentence-transformers/all-mpnet-base-v2", stsb, 300),
    "ModernBERT": Case("answerdotai/ModernBERT-base", stsb, 300, task="embedding"),
    "RoBERTa": Case("FacebookAI/roberta-base", stsb, 300, task="embedding"),
    "XLM-R": Case("FacebookAI/xlm-roberta-base", stsb, 300, task="embedding"),
}


def run(name: str, case: Case) -> tuple[Any, Path]:
    """The original model, and the folder that ``compress`` wrote for it with its defaults."""
    model, out = case.model, resumable.folder("tasks") / name
    if case.train_rows and not (model := resumable.folder("tasks") / f"{name}-model").exists():
        settings = {"epochs": case.epochs, "train_rows": case.train_rows, "learning_rate": 3e-4}
        recipes.fine_tune(case.model, case.data(), out=model, **settings)
    if not (out / "report.json").exists():
        data = case.data()
        if name in FAMILIES:
            data["train"] = recipes.data.sample_rows(data["train"], 128)
        recipes.compress(model, data, out=out, eval_rows=case.eval_rows, task=case.task)
    return model, out
