"""The manual's code runs, a page at a time and in order, with a tiny model and little time."""

import contextlib
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy
import torch
import transformers
from lessons import BENCHMARKS, COURSE
from links import dead_links
from test_methods import METHODS
from tiny import make_model

import recipes
from recipes.cli import main
from recipes.training import Examples, training_arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SMALLER = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "my-model",
    "distilbert/distilbert-base-cased-distilled-squad": "my-reader",
    '"sst2"': '"sample"',
    "minutes=30": "minutes=0.2",
    "density=0.1,": "density=0.1, steps=8,",
}


def network():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))


def for_checkpoints(_):
    Path("logs").mkdir()
    torch.save(network().state_dict(), "logs/best.pth")
    return {"Net": network}


def for_ci(_):
    main(["notebooks", "lessons"])
    recipes.load_data("sample")["validation"].to_csv("held-out.csv")
    for name in ("held-out.csv", "reviews.csv"):  # a gate at one point needs 300 different held-out rows
        rows = pd.read_csv(name)
        pd.concat([rows, rows.assign(text=rows["text"] + ".")]).to_csv(name, index=False)
    return {}


def for_format(checkpoint):
    weight = (model := torch.nn.Sequential(torch.nn.Linear(512, 512)))[0].weight.data
    weight[torch.rand_like(weight) < 0.95] = 0
    return {"file": h5py.File(recipes.save(model, "csr.h5", codec="csr")), "name": "0.weight", "shape": weight.shape}


def for_pruning(checkpoint):
    rows = Examples.of(checkpoint, recipes.load_data("sample")["train"].take(1)).inputs.add_column("labels", [0])
    return {"Trainer": transformers.Trainer, "arguments": training_arguments("run", max_steps=8), "rows": rows}


def for_quantizers(_):
    model, batches = network(), [(torch.randn(4, 64), torch.zeros(4).long())]
    optimizer, criterion = torch.optim.Adam(model.parameters()), torch.nn.CrossEntropyLoss()
    return {"model": model, "batches": batches, "optimizer": optimizer, "criterion": criterion}


def for_storage(_):
    return {"network": network(), "MyNetwork": network}


# What each page leaves to its reader, besides a model and a file of reviews.
READERS = {
    make.__name__.removeprefix("for_"): make
    for make in (for_checkpoints, for_ci, for_format, for_pruning, for_quantizers, for_storage)
}


def steps(page):
    """Python blocks, and the lines of shell blocks that call our command."""
    for language, code in BLOCKS.findall(page.read_text(encoding="utf-8")):
        for real, small in SMALLER.items():
            code = code.replace(real, small)
        if language == "python":
            yield code
        else:
            yield from (shlex.split(line, comments=True)[1:] for line in re.findall("^recipes .*", code, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::recipes.AccuracyWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "qat" and any(steps(p))], ids=lambda page: page.stem)
def test_the_code_of_a_page_runs(page, trained, tokenizer, sample, tmp_path):
    """tests/inc runs that of qat.md."""
    with contextlib.chdir(tmp_path):
        checkpoint = recipes.models.load_checkpoint(shutil.copytree(trained, "my-model"))
        for part in (make_model("bert", "QuestionAnswering"), tokenizer):
            part.save_pretrained("my-reader")
        rows = sample["train"].to_pandas()
        rows = rows.assign(label=np.take(sample["train"].features["label"].names, rows["label"]))
        rows.assign(review=rows["text"], stars=rows["label"]).to_csv("reviews.csv", index=False)
        names = {"recipes": recipes, "scipy": scipy, "model": checkpoint.model}
        names |= READERS.get(page.stem, lambda _: {})(checkpoint)
        for step in steps(page):
            if isinstance(step, str):
                exec(compile(step, page.name, "exec"), names)
            else:
                assert main(step) == 0, step


def test_no_link_is_dead():
    assert not dead_links([*PAGES, *COURSE, *BENCHMARKS, ROOT / "notebooks/cookbook/README.md"])


def test_the_readme_lists_every_page_and_lesson():
    listed = (ROOT / "README.md").read_text(encoding="utf-8")
    wanted = [path.relative_to(ROOT).as_posix() for path in (*PAGES[1:], *COURSE)]
    assert not [name for name in wanted if f"]({name})" not in listed]


def test_the_reference_lists_the_front_door_and_every_method_and_its_names_exist():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    names = set(re.findall(r"`(recipes\.[\w.]+)`", page))
    assert names >= {f"recipes.{name}" for name in recipes.__all__}
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
    assert sorted(re.findall(r"\| `(\w+/\w+)\.py`", page)) == METHODS
