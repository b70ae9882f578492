"""Lesson 01: papermill checks what it measures, and nbval what it prints."""

import json

import pytest
from lessons import FOLDER, SMALL, run_closing_cell, run_nbval, run_papermill

from recipes import Report

LESSON = FOLDER / "01_onnx_runtime_int8.ipynb"


@pytest.mark.slow
def test_under_papermill(tmp_path):
    out = run_papermill(LESSON, {"eval_rows": 100, "timing_seconds": 1}, tmp_path)
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    original, *others, standard, ours = report.rows
    assert report.eval_rows == 100 and len(others) == 2
    assert original.metrics["accuracy"] > 0.8 and original.metrics["f1"] > 0.8
    assert report["ONNX Runtime float"].agreement == 1
    assert min(row.agreement for row in (*others, standard)) >= 0.93 and ours.agreement >= 0.98
    assert max(standard.bytes, ours.bytes) < 69e6 < report["PyTorch int8"].bytes < 0.55 * original.bytes
    first_error, *_, last_error = steps["error"].values()
    assert last_error < first_error / 2
    assert steps["error"]["per-channel, pair-safe (recipes.export_onnx)"] < 0.85 * first_error
    # The lesson's own InferenceSession loop and the package must give the same file the same scores.
    compressed = Report.load(out / "compressed")["int8"]
    assert (ours.metrics["accuracy"], ours.agreement) == (compressed.metrics["accuracy"], compressed.agreement)
    written = {path.stem for path in out.glob("*.onnx")}
    assert written == {"exported", "fused", "int8", "per_channel", "full_range", "pair_safe"}
    assert steps["fused"] == 6
    assert len(steps["ms"]) == 7 and len(steps["texts_a_second"]) == 4


@pytest.mark.slow
def test_under_nbval(tmp_path):
    run_nbval(
        LESSON,
        {
            "model_name": SMALL,
            "task": "sample",
            "fine_tune_epochs": 1,
            "eval_rows": 64,
            "timing_seconds": 1,
        },
        tmp_path,
    )


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    run_closing_cell(LESSON, tmp_path)
