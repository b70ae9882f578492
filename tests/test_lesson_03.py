"""Lesson 03: papermill checks what it measures, and nbval what it prints."""

import json
import re

import papermill
import pytest
from lessons import FOLDER, SMALL, code_cells, read, run_closing_cell, run_nbval, run_papermill

import recipes
from recipes import Report

LESSON = FOLDER / "03_quantization_aware_training.ipynb"
QUICK = {"model_name": SMALL, "train_rows": 64, "eval_rows": 100, "max_length": 48, "timing_seconds": 1}


@pytest.mark.slow
def test_under_papermill(tmp_path):
    out = run_papermill(LESSON, QUICK | {"task": "sample", "fine_tune_epochs": 8, "fine_tune_rate": 5e-4}, tmp_path)
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    first, *_, last = steps["error"].values()
    assert len(steps["error"]) == 4 and last < 0.8 * first
    assert steps["error_without_training"] < 0.8 * first  # calibration alone removes error
    assert report["QAT, ONNX Runtime"].agreement >= 0.92 and steps["agreement"] >= 0.92
    assert report["QAT, ONNX Runtime"].bytes == (out / "model.onnx").stat().st_size < report["original"].bytes / 3.5
    assert steps["integer_products"] == 14
    in_this_environment = recipes.evaluate(out, "sample", eval_rows=report.eval_rows).rows[0]
    assert in_this_environment.metrics == pytest.approx(report["QAT, ONNX Runtime"].metrics)


@pytest.mark.slow
def test_under_nbval(tmp_path):
    run_nbval(LESSON, QUICK | {"task": "sample", "fine_tune_epochs": 1, "train_rows": 16, "eval_rows": 32}, tmp_path)


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    report = Report.load(run_closing_cell(LESSON, tmp_path) / "my-qat-model")
    assert min(row.metrics["accuracy"] for row in report.rows) > 0.8
    assert report["QAT, ONNX Runtime"].agreement > 0.95


def test_lesson_03_as_a_lone_file_installs_what_its_environment_has():
    listed = (FOLDER.parent / "requirements-inc.in").read_text(encoding="utf-8")
    wanted = set(re.findall(r"^(?!#|torch=|hypothesis|pytest|ipykernel)\S+", listed, re.MULTILINE))
    first = code_cells(read(LESSON))[0].source
    assert set("".join(re.findall(r'^# +"(.*)"$', first, re.MULTILINE)).split()) == wanted


@pytest.mark.slow
def test_lesson_03_runs_a_regression_on_pairs(real_data, tmp_path):
    parameters = QUICK | {"task": "stsb", "fine_tune_epochs": 1, "fine_tune_rows": 200, "train_rows": 16}
    run_papermill(LESSON, parameters, tmp_path)
    report = Report.load(tmp_path / "results")
    assert report.metric == "spearmanr" and report["QAT, ONNX Runtime"].agreement > 0.9


@pytest.mark.slow
def test_on_the_wrong_kernel_lesson_03_says_what_to_run(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="make setup-inc") as caught:
        papermill.execute_notebook(LESSON, tmp_path / LESSON.name, kernel_name="python3", progress_bar=False)
    assert caught.value.exec_count == 1
