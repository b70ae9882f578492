"""Lesson 04: papermill checks what it measures, and nbval what it prints."""

import json

import pytest
from lessons import FOLDER, run_closing_cell, run_nbval, run_papermill, tuned

from recipes import Report

LESSON = FOLDER / "04_learned_bit_widths.ipynb"
QUICK = {"task": "sample", "fine_tune_rows": 0, "widths": [2], "penalties": [4], "timing_seconds": 0.2}


@pytest.mark.slow
def test_under_papermill(tmp_path):
    out = run_papermill(LESSON, QUICK | {"model_name": tuned, "steps": 20, "penalties": [0.01, 20]}, tmp_path)
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    runs, errors = steps["runs"], steps["logit_errors"]
    assert runs["LSQ, 2 bits"]["agreement"] >= 0.85 > runs["rounding, 2 bits"]["agreement"]
    assert runs["LSQ, 2 bits"]["packed MB"] == pytest.approx(runs["rounding, 2 bits"]["packed MB"], rel=0.01)
    assert report["DiffQ"].bytes == (out / "model.h5").stat().st_size < report["float"].bytes / 10
    assert report["DiffQ"].agreement >= 0.85 and errors["square root"] < errors["even grid"]
    mild, harsh, by_row = runs["DiffQ, penalty 0.01"], runs["DiffQ, penalty 20"], runs["DiffQ by row, penalty 0.01"]
    assert harsh["packed MB"] < 0.65 * mild["packed MB"] and harsh["logit error"] > 3 * mild["logit error"]
    assert mild["agreement"] >= 0.95 and harsh["agreement"] < 0.8
    assert max(harsh["packed MB"], by_row["packed MB"]) < 2.75  # they start at 5 bits, which take 2.8
    assert report["DiffQ"].bytes == round(1e6 * by_row["file MB"])
    assert report["LSQ"].bytes == (out / "lsq.h5").stat().st_size


@pytest.mark.slow
def test_under_nbval(tmp_path):
    run_nbval(LESSON, QUICK | {"fine_tune_rows": 32, "steps": 2, "eval_rows": 32}, tmp_path)


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    file = run_closing_cell(LESSON, tmp_path) / "my-quantized-model.h5"
    assert file.stat().st_size < 268e6 / 6  # 8 bits without entropy coding would give a quarter
