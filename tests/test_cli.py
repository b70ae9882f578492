import inspect
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import recipes
from recipes import cli, progress
from recipes.models import load_checkpoint


def run(*arguments):
    try:
        return cli.main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def test_compress_then_evaluate(trained, tmp_path, capsys):
    assert run("compress", trained, "--data", "sample", "--out", tmp_path, "--eval-rows", 50, "--threads", 1) == 0
    assert "Verdict: unclear. The change in accuracy is +0.00 (-6.00 to +6.00)" in capsys.readouterr().out
    assert run("evaluate", tmp_path, "--data", "sample", "--baseline", trained, "--eval-rows", 50, "--json") == 0
    printed, saved = json.loads(capsys.readouterr().out), json.loads((tmp_path / "report.json").read_text())
    assert [row["metrics"] for row in printed["rows"]] == [row["metrics"] for row in saved["rows"]]
    assert saved["environment"]["threads"] == "1"


@pytest.mark.parametrize(("verdict", "status", "strict"), [("met", 0, 0), ("unclear", 0, 3), ("missed", 3, 3)])
def test_the_exit_status_follows_the_verdict(monkeypatch, verdict, status, strict):
    report = replace(recipes.Report.load(Path(__file__).parent / "fixtures/report-format-1.json"), verdict=verdict)
    monkeypatch.setattr(recipes, "compress", lambda **options: report, raising=False)
    command = ["compress", "model", "--data", "sample", "--out", "out"]
    assert (run(*command), run(*command, "--strict")) == (status, strict)
    report = replace(report, files=())  # nothing was written
    assert run(*command) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--goal", "int9"], "Did you mean 'int8'"),
        (["--data", "mrcp"], "Did you mean 'mrpc'"),
        (["--max-drop", "1"], "one point is 0.01"),
        (["--max-drop", "nan"], "one point is 0.01"),
        (["--max-drop", "little"], "--max-drop: invalid float"),
        (["--minutes", "-1"], "minutes=-1"),
        (["--threads", "0"], "threads=0"),
        (["--seed", "-1"], "seed=-1"),
        (["--max-length", "9999"], "max_length=9999"),
        (["--label-names", "one"], "list 2 different, separate names"),
        (["--fast"], "unrecognized arguments: --fast"),
    ],
)
def test_a_bad_flag_gets_one_line_and_status_2(trained, tmp_path, capsys, flags, message):
    assert run("compress", trained, "--data", "sample", "--out", tmp_path / "out", *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["compress", "evaluate"])
def test_every_keyword_is_a_flag(command, capsys):
    assert run(command, "--help") == 0
    usage = capsys.readouterr().out
    _, *keywords = inspect.signature(getattr(recipes, command)).parameters
    assert [name for name in keywords if f"--{name.replace('_', '-')} " not in usage] == []


def test_every_checkpoint_keyword_that_a_shell_can_express_is_a_flag(capsys):
    assert run("quantize-checkpoint", "--help") == 0
    usage = capsys.readouterr().out
    functions = (recipes.quantize_model_from_checkpoint, recipes.save_quantized_model)
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    flags = [f"--{name.removesuffix('_name').replace('_', '-')} " for name in keywords - {"logdir", "model"}]
    assert [flag for flag in flags if flag not in usage] == []


def test_importing_the_package_and_the_command_loads_nothing_heavy():
    code = (
        "import sys, recipes.cli; print(sorted({'torch', 'numpy', 'transformers', 'onnxruntime'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_progress_goes_to_stderr_and_leaves_the_json_clean(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    monkeypatch.setattr(progress, "DELAY", 0)
    assert run("compress", trained, "--data", "sample", "--out", tmp_path, "--eval-rows", 40, "--json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["rows_needed"] == 300
    assert all(step in printed.err for step in ("Checking the graph", "Calibrating", "Scoring", "Timing"))


@pytest.mark.slow
def test_the_demo_runs_with_no_data_and_no_hub(tmp_path):
    load_checkpoint("distilbert/distilbert-base-uncased-finetuned-sst-2-english")  # into the cache
    settings = {"RECIPES_DATA": "", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    script = Path(__file__).parents[1] / "scripts" / "demo.py"
    done = subprocess.run(
        [sys.executable, script], env=os.environ | settings, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "NOTICE" in done.stdout and "on sample, 400 rows" in done.stdout
    assert "Verdict: met" in done.stdout and "too few" not in done.stdout
    assert recipes.Report.load(tmp_path / "out" / "demo").rows[-1].agreement >= 0.985
