"""Lesson 00: papermill checks what it measures, and nbval what it prints."""

import pytest
from lessons import FOLDER, SMALL, code_cells, read, run_closing_cell, run_nbval, run_papermill, tuned
from sentence_transformers import SentenceTransformer
from serving import served

from recipes import Report

LESSON = FOLDER / "00_your_own_model.ipynb"


@pytest.mark.slow
def test_under_papermill(tmp_path):
    out = run_papermill(LESSON, {"model_name": tuned}, tmp_path)
    report = Report.load(out / "compressed")
    assert (report.data, report.eval_rows, report.verdict) == ("reviews.csv", 250, "met")
    assert report["int8"].metrics["accuracy"] > 0.9 and report["int8"].bytes < 0.3 * report["original"].bytes
    assert "Dropped 1 row with no label" in " ".join(report.notes)
    # These cells are skipped for other tasks, so make sure that they ran for a classifier.
    outputs = [output for cell in code_cells(read(tmp_path / LESSON.name)) for output in cell.outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "'[CLS]', 'a', 'warm'" in printed and "%): A warm and funny film." in printed
    assert "label_names=['1', '0']" in printed


@pytest.mark.slow
def test_under_nbval(tmp_path):
    run_nbval(LESSON, {"model_name": SMALL, "task": "embedding", "eval_rows": 40}, tmp_path)


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    out = run_closing_cell(LESSON, tmp_path)
    embedder = Report.load(out / "my-embedder")
    assert (embedder.verdict, embedder.writer, embedder.reindex) == ("met", "direct", False)
    texts = ["Who keeps bees?", "Omar keeps bees, and Ada grows figs. " * 40]
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(texts)
    assert (served(out / "my-embedder")["encode"](texts) * expected).sum(axis=1).min() > 0.995
