"""The models and data of the speed and size benchmarks. Those that are fine-tuned here are kept in the cache folder."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import datasets
import resumable
import usage

import recipes
from recipes.measure.sizes import gzipped_size

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = "google/bert_uncased_L-2_H-128_A-2"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


def articles() -> datasets.DatasetDict:
    """The paragraphs of the 16 longest articles of SQuAD's dev file, labelled by article. Half are held out."""
    found = json.loads(Path(os.environ["RECIPES_DATA"], "squad", "dev-v1.1.json").read_bytes())["data"]
    longest = sorted(found, key=lambda article: -len(article["paragraphs"]))[:16]
    rows = [{"text": each["context"], "label": one["title"]} for one in longest for each in one["paragraphs"]]
    halves = datasets.Dataset.from_list(rows).train_test_split(0.5, seed=0)
    return datasets.DatasetDict(train=halves["train"], validation=halves["test"])


def load(name: str) -> datasets.DatasetDict:
    """banking77's test rows are its held-out ones."""
    if name != "banking77":
        return recipes.load_data(name)
    files = (Path(os.environ["RECIPES_DATA"], name, f"{split}.csv") for split in ("train", "test"))
    train, test = (recipes.load_data(file)["train"] for file in files)
    return datasets.DatasetDict(train=train, validation=test)


def tuned(name: str, base: str, data: datasets.DatasetDict, **settings: Any) -> Path:
    if not (folder := resumable.folder("speed") / name).exists():
        recipes.fine_tune(base, data, out=folder, **settings)
    return folder


def case(name: str) -> tuple[str | Path, datasets.DatasetDict]:
    """A model, and its data."""
    if name == "articles":
        data = articles()
        settings = {"epochs": 2, "learning_rate": 1e-4, "batch_size": 8, "max_length": 96}
        return tuned("distilroberta-articles", "distilbert/distilroberta-base", data, **settings), data
    data = load(name)
    if name == "banking77":
        return tuned("minilm-banking77", MINILM, data, epochs=4, learning_rate=4e-4, batch_size=32), data
    if name == "mrpc":
        settings = {"epochs": 1, "learning_rate": 5e-5, "batch_size": 16}
        return tuned("bert-base-mrpc", "google-bert/bert-base-uncased", data, **settings), data
    return {"sst2": SST2, "stsb": MINILM, "squad": SQUAD}[name], data


def compressed(
    name: str,
    minutes: float,
    max_drop: float = 0.01,
    after: Path | None = None,
    goal: str = "speed",
    **options: Any,
) -> Path:
    """The ``out`` folder of a run in a fresh process, with ``usage.json``. ``after`` is a result to prune again."""
    parts = after.name if after else name, f"{minutes:g}", f"{max_drop:g}", *(f"{k}={v}" for k, v in options.items())
    out = resumable.folder(goal) / "_".join(parts)
    if not (out / "usage.json").exists():
        case(name)
        seconds, peak, _ = usage.watch(
            __file__, goal, name, minutes, max_drop, out, json.dumps(options), *([after / "pruned.h5"] if after else [])
        )
        (out / "usage.json").write_text(json.dumps({"minutes taken": seconds / 60, "peak GB": peak}))
    return out


def size_summary(out: Path) -> dict[str, Any]:
    """What a run of the goal size gave, and what it took."""
    report = recipes.Report.load(out)
    before, after = report.rows
    return {
        "rows": report.eval_rows,
        "metric": report.metric,
        "original": round(before.metrics[report.metric], 4),
        "points": f"{100 * after.change:+.2f} ({100 * after.interval[0]:+.2f} to {100 * after.interval[1]:+.2f})",
        "verdict": report.verdict,
        "agreement": round(after.agreement, 3),
        "MB": round(after.bytes / 1e6, 2),
        "times smaller": round(before.bytes / after.bytes, 1),
        "tokenizer, gzipped MB": round(gzipped_size(out / "tokenizer.json") / 1e6, 2),
        "graph and tokenizer, gzipped MB": round(report.sizes["model.onnx"]["download"] / 1e6, 2),
        "graph's points": round(100 * report.graph.change, 2),
        "share kept": round(next((one["share"] for one in report.candidates if one["chosen"]), 1), 2),
    } | {key: round(value, 1) for key, value in json.loads((out / "usage.json").read_text()).items()}


def point(name: str, out: Path, number: int) -> Path:
    """Another point of the curve of the run at one point that wrote ``out``."""
    other = out.with_name(f"{out.name}_point{number}")
    if not (other / "report.json").exists():
        recipes.compress(*case(name), "speed", out=other, threads=2, point=number)
    return other


if __name__ == "__main__":
    goal, name, minutes, max_drop, out, options, *pruned = sys.argv[1:]
    model, data = case(name)
    settings = {"threads": 2} | json.loads(options)
    recipes.compress(*(pruned or [model]), data, goal, float(max_drop), float(minutes), out, **settings)
