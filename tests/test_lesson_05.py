"""Lesson 05: papermill checks what it measures, and nbval what it prints."""

import runpy

import pytest
import torch
from lessons import FOLDER, run_closing_cell, run_nbval, run_papermill

import recipes
from recipes import Report
from recipes.checkpoints import find_checkpoint
from recipes.tensor.dynamic import engines

LESSON = FOLDER / "05_quantize_a_checkpoint.ipynb"
QUICK = {"task": "sample", "bert_steps": 45, "lstm_steps": 60, "lstm_width": 64, "timing_seconds": 0.2}


@pytest.mark.slow
def test_under_papermill(tmp_path):
    out = run_papermill(LESSON, QUICK, tmp_path)
    bert, lstm = Report.load(out / "bert.json"), Report.load(out / "lstm.json")
    for report in (bert, lstm):
        original, *others = report.rows
        assert min(row.agreement for row in others) >= 0.9
        assert report["int8 + embeddings"].bytes < 0.32 * original.bytes < report["int8"].bytes < original.bytes
    assert bert["int8 + embeddings"].bytes == (out / "bert.pth").stat().st_size
    assert (out / "catalyst/quantized/best_quantized.pth").stat().st_size == pytest.approx(lstm["int8"].bytes, rel=1e-3)
    assert not list(out.rglob("__pycache__"))
    assert torch.load(out / "catalyst/checkpoints/best.pth")["stage"] == "full"
    if {"x86", "qnnpack"} <= set(engines()):
        backends = [torch.load(out / f"lstm {name}.pth")["backend"] for name in ("int8", "int8, qnnpack")]
        assert backends == ["x86", "qnnpack"] and lstm["int8, qnnpack"].agreement >= 0.9
    # So short a run leaves many rows near the boundary, which makes logits a sharper test than agreement.
    trained = recipes.models.load_checkpoint(find_checkpoint(out / "trainer", "best"))
    reader = runpy.run_path(out / "catalyst/code/reviews/model.py")["Reader"](len(trained.tokenizer), 64)
    reader.load_state_dict(torch.load(out / "catalyst/checkpoints/best.pth")["model_state_dict"])
    feed = trained.tokenizer(recipes.load_data("sample")["train"][:64]["text"], padding=True, return_tensors="pt")
    for model, file in ((trained.model, "bert.pth"), (reader, "lstm int8 + embeddings.pth")):
        expected, found = (m(**feed)["logits"] for m in (model, recipes.load_quantized_model(out / file, into=model)))
        assert 0 < (found - expected).norm() < 0.15 * (expected - expected.mean(0)).norm()


@pytest.mark.slow
def test_under_nbval(tmp_path):
    run_nbval(LESSON, QUICK | {"eval_rows": 100, "bert_steps": 30, "lstm_steps": 20}, tmp_path)


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    folder = run_closing_cell(LESSON, tmp_path) / "my-run" / "quantized"
    original, quantized = Report.load(folder / "report.json").rows
    assert original.metrics["accuracy"] > 0.8 and quantized.agreement >= 0.93
    assert (folder / "last_quantized.pth").stat().st_size < 0.27 * original.bytes
