"""Notebooks are the integration tests: papermill checks what they measure, and nbval what they print."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest

from recipes import Report

FOLDER = Path(__file__).parents[1] / "notebooks"
LESSONS = sorted(FOLDER.glob("[0-9][0-9]_*.ipynb"))
BENCHMARKS = sorted(FOLDER.glob("benchmarks/*.ipynb"))


def check_01(out):
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    original, *others, standard, ours = report.rows
    assert report.eval_rows == 100 and len(others) == 2
    assert original.metrics["accuracy"] > 0.8 and original.metrics["f1"] > 0.8
    assert report["ONNX Runtime float"].agreement == 1
    assert min(row.agreement for row in (*others, standard)) >= 0.93 and ours.agreement >= 0.98
    assert max(standard.bytes, ours.bytes) < 69e6 < report["PyTorch int8"].bytes < 0.55 * original.bytes
    first_error, *_, last_error = steps["error"].values()
    assert last_error < first_error / 2
    assert steps["fused"] == 6
    assert len(steps["ms"]) == 7 and len(steps["texts_a_second"]) == 4


# For each lesson: papermill's parameters, the check on what that run recorded, and nbval's parameters.
# The two runs take different paths through the notebook where it has any.
RUNS = {
    "01_onnx_runtime_int8": (
        {"eval_rows": 100, "timing_seconds": 1},
        check_01,
        {
            "model_name": "google/bert_uncased_L-2_H-128_A-2",
            "task": "sample",
            "fine_tune_epochs": 1,
            "eval_rows": 64,
            "timing_seconds": 1,
        },
    ),
}


def each(notebooks):
    return pytest.mark.parametrize("notebook", notebooks, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in nbformat.read(notebook, as_version=4).cells if cell.cell_type == "code"]


@each(LESSONS)
def test_every_lesson_is_run_with_parameters_that_it_has(notebook):
    """papermill would only warn of a misspelt one, and run with the default."""
    for_papermill, _, for_nbval = RUNS[notebook.stem]
    assert {"out", *for_papermill, *for_nbval} <= set(papermill.inspect_notebook(notebook))


@each(LESSONS)
def test_nbval_has_outputs_to_compare(notebook):
    checked = [cell for cell in code_cells(notebook) if "nbval-check-output" in cell.metadata.get("tags", [])]
    assert checked and all(cell.outputs for cell in checked)


@each(LESSONS + BENCHMARKS)
def test_committed_outputs_come_from_one_clean_run(notebook):
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert "image/png" in kinds and kinds <= {"image/png", "text/plain", "text/html"}  # so, no progress widgets
    text = "\n".join(output.get("text") or output["data"].get("text/plain", "") for output in outputs)
    assert not re.search(r"/(home|Users|root|tmp|work)/|[A-Z]:\\|Warning|NOTICE|it/s", text)


@pytest.mark.slow
@each(LESSONS)
def test_under_papermill(notebook, tmp_path):
    parameters, check, _ = RUNS[notebook.stem]
    parameters = parameters | {"out": str(tmp_path / "results")}
    papermill.execute_notebook(notebook, tmp_path / notebook.name, parameters, cwd=tmp_path, progress_bar=False)
    check(tmp_path / "results")


@pytest.mark.slow
@each(LESSONS)
def test_under_nbval(notebook, tmp_path):
    copy, sanitize = tmp_path / notebook.name, Path(__file__).with_name("nbval-sanitize.cfg")
    papermill.execute_notebook(notebook, copy, RUNS[notebook.stem][2], prepare_only=True)
    kept = [cell.outputs for cell in code_cells(copy) if "injected-parameters" not in cell.metadata.get("tags", [])]
    assert kept == [cell.outputs for cell in code_cells(notebook)]
    options = ["--nbval-lax", "--nbval-current-env", "--nbval-sanitize-with", sanitize, "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", *options, copy], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(code_cells(copy))} passed" in done.stdout
