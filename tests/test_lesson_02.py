"""Lesson 02: papermill checks what it measures, and nbval what it prints."""

import json

import h5py
import numpy as np
import pytest
import transformers
from lessons import FOLDER, run_closing_cell, run_nbval, run_papermill, sparse, tuned
from scipy.sparse import csr_array

import recipes
from recipes import Report
from recipes.prune import encoder_density
from recipes.tensor.dynamic import quantized_weights, with_float_layers

LESSON = FOLDER / "02_saving_prunebert.ipynb"
QUICK = {"task": "sample", "small_steps": 8, "calibration_tokens": 3000, "steps": 10, "timing_seconds": 1}


@pytest.mark.slow
def test_under_papermill(tmp_path):
    out = run_papermill(LESSON, QUICK | {"model_name": tuned}, tmp_path)
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    assert steps["density"] == pytest.approx(0.06, abs=1e-3)
    assert report["pruned"].agreement >= 0.85 and report["model.h5"].agreement >= 0.85
    assert steps["quality"]["pruned"]["accuracy"] > steps["quality"]["cut by magnitude"]["accuracy"] + 0.02
    encoder, whole = ({step: size[part] for step, size in steps["MB"].items()} for part in ("encoder", "whole model"))
    assert encoder["entropy-coded"] < 0.7 * encoder["CSR, torch.save"] < encoder["int8"] / 3
    assert report["model.h5"].bytes == round(1e6 * whole["+ int8 embeddings"]) < report["as given"].bytes / 4
    assert encoder_density(with_float_layers(recipes.load(out / "model.h5"))) == pytest.approx(0.06, abs=2e-3)
    counted = steps["uncompressed bytes"]
    assert counted["formula"] == counted["datasets"] < counted["file"] < 1.01 * counted["formula"]
    assert steps["quality"]["rebuilt by hand"] == pytest.approx(steps["quality"]["pruned"], abs=0.03)
    # The file that is written by hand and the library's have the same codes, in all 12 pruned matrices.
    with h5py.File(out / "by-hand.h5") as file:
        matrices = {name: group for name, group in file.items() if ".layer." in name and isinstance(group, h5py.Group)}
        assert len(matrices) == 12
        saved = quantized_weights(recipes.load(out / "model.h5"))
        for name, group in matrices.items():
            arrays = tuple(group[part][()] for part in ("data", "indices", "indptr"))
            assert [array.dtype for array in arrays] == ["int8", "uint16", "int32"]
            assert np.array_equal(csr_array(arrays, shape=tuple(group["shape"])).toarray(), saved[name].codes)


@pytest.mark.slow
def test_under_nbval(tmp_path):
    run_nbval(LESSON, QUICK | {"model_name": sparse}, tmp_path)


@pytest.mark.slow
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(tmp_path):
    original, pruned = Report.load(run_closing_cell(LESSON, tmp_path) / "my-sparse-model").rows
    assert min(original.metrics["accuracy"], pruned.metrics["accuracy"]) > 0.8 and pruned.bytes < original.bytes / 6


@pytest.mark.slow
def test_lesson_02_stores_a_sparse_question_answering_model_without_pruning_it(real_data, tmp_path):
    sparse(tmp_path / "reader", transformers.AutoModelForQuestionAnswering)
    parameters = QUICK | {"model_name": str(tmp_path / "reader"), "task": "squad", "eval_rows": 16}
    run_papermill(LESSON, parameters, tmp_path)
    report, steps = Report.load(tmp_path / "results"), json.loads((tmp_path / "results" / "steps.json").read_text())
    assert [row.variant for row in report.rows] == ["as given", "as given, int8", "model.h5"]
    assert list(report.rows[-1].metrics) == ["f1", "exact_match"] and steps["density"] == pytest.approx(0.1, abs=1e-3)
