"""What a program could use at each release still works: names, signatures, flags, notebook parameters and files."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from released import describe, find, flags, notebook_parameters

from recipes.aliases import ALIASES

ROOT = Path(__file__).parent.parent
RELEASED = json.loads((ROOT / "tests/fixtures/released-77dc209.json").read_bytes())


def accepts(now, then):
    """Whether every call that fitted the old parameters means the same with the new."""
    now_positional, then_positional = (each[: each.index("*")] if "*" in each else each for each in (now, then))
    added = set(now) - set(then)
    return (
        now_positional[: len(then_positional)] == then_positional
        and set(then) - {"*"} <= set(now)
        and all("=" in each or "*" in each for each in added)
    )


@pytest.mark.parametrize("now", [["b", "a"], ["a", "c"], ["a", "b", "c"], ["a", "*", "b"], ["a"]])
def test_a_changed_signature_is_noticed(now):
    assert not accepts(now, ["a", "b"]) and accepts(["a", "b", "c=1", "*", "d=2"], ["a", "b"])


@pytest.mark.parametrize("place", RELEASED["names"])
def test_a_released_name_imports_and_keeps_its_signature(place):
    then, now = RELEASED["names"][place], describe(find(*place.split(":")))
    if isinstance(then, dict):
        assert not then.keys() - now.keys()
        assert not {name: now[name] for name, old in then.items() if old and not accepts(now[name], old)}
    elif isinstance(then, list):
        assert accepts(now, then), now
    else:
        assert now == then


@pytest.mark.parametrize("module", RELEASED["exported"])
def test_a_star_import_gives_what_it_gave(module):
    assert not set(RELEASED["exported"][module]) - set(import_module(module).__all__)


def test_every_released_flag_is_taken():
    now = flags()
    assert not {flag for command, then in RELEASED["flags"].items() for flag in then if flag not in now[command]}


def test_every_released_notebook_keeps_its_parameters():
    now = notebook_parameters(ROOT)
    assert not {(name, each) for name, then in RELEASED["notebooks"].items() for each in then if each not in now[name]}


@pytest.mark.parametrize(("old", "new"), ALIASES.items())
def test_an_alias_leads_to_its_new_place(old, new):
    if ":" in old:
        found, wanted = (find(*f"recipes.{each}".split(":")) for each in (old, new))
        assert wanted in (found, getattr(found, "__wrapped__", None), *getattr(found, "__bases__", ()))
    else:
        assert set(import_module(f"recipes.{old}").__all__) & set(vars(import_module(f"recipes.{new}")))


def test_an_old_module_is_an_attribute_of_its_package_and_an_unknown_one_is_not():
    code = (
        "import recipes, sys; assert 'torch' not in sys.modules; "
        "assert recipes.quantize.checkpoints.find_checkpoint is recipes.checkpoints.find_checkpoint; "
        "assert recipes.quantize.compensated.mend and not hasattr(recipes.quantize.compensated, 'nothing'); "
        "import recipes.quantize.nothing"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert "No module named 'recipes.quantize.nothing'" in done.stderr


def test_a_renamed_parameter_is_taken_by_its_released_name(model):
    old, new = find("recipes.quantize.compensated", "round_plainly"), find("recipes.quantize", "post_training")
    weights = [each.bert.pooler.dense.weight for each in (old(model, coarseness=2), new.round_to_nearest(model, 2))]
    assert weights[0].equal(weights[1]) and not weights[0].equal(model.bert.pooler.dense.weight)
