"""Lesson 07: papermill checks what it measures, and nbval what it prints."""

import json

import pytest
from lessons import FOLDER, run_closing_cell, run_nbval, run_papermill, tuned

from recipes import Report

LESSON = FOLDER / "07_smallest_file.ipynb"
QUICK = {"task": "sample", "calibration_tokens": 3000, "coarseness": [0.5, 1], "plain": [0.5], "max_drop": 0.1}


@pytest.mark.slow
def test_under_papermill(tmp_path, one_download):
    out = run_papermill(LESSON, QUICK | {"model_name": tuned, "minutes": 0.5}, tmp_path)
    report, steps = Report.load(out / "small"), json.loads((out / "steps.json").read_text())
    assert all(a < 0.8 * b for a, b in zip(steps["errors"]["GPTQ"], steps["errors"]["nearest"], strict=True))
    assert min(row["agreement"] for row in steps["files"] if row["way"] == "GPTQ") > 0.9
    assert report["size"].bytes == (out / "small" / "model.h5").stat().st_size < report["original"].bytes / 4
    assert report.verdict != "missed" and report["size"].metrics["accuracy"] > 0.8 and steps["exported"] > 0.93


@pytest.mark.slow
def test_under_nbval(tmp_path, one_download):
    run_nbval(LESSON, QUICK | {"model_name": tuned, "minutes": 0.5, "eval_rows": 32}, tmp_path)


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    out = run_closing_cell(LESSON, tmp_path)
    assert Report.load(out / "my-small-model")["size"].bytes <= 15e6
