"""Notebooks are the integration tests: papermill checks what they measure, and nbval what they print."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import datasets
import nbformat
import papermill
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from serving import served

import recipes
from recipes import Report
from recipes.checkpoints import find_checkpoint
from recipes.prune import GradualPruning, encoder_density
from recipes.tensor.dynamic import with_float_layers

FOLDER = Path(__file__).parents[1] / "notebooks"
LESSONS = sorted(FOLDER.glob("[0-9][0-9]_*.ipynb"))
BENCHMARKS = sorted(FOLDER.glob("benchmarks/*.ipynb"))


def check_00(out):
    report = Report.load(out / "compressed")
    assert (report.data, report.eval_rows, report.verdict) == ("reviews.csv", 250, "met")
    assert report["int8"].metrics["accuracy"] > 0.9 and report["int8"].bytes < 0.3 * report["original"].bytes
    assert "Dropped 1 row with no label" in " ".join(report.notes)
    embedder = Report.load(out.parent / "out" / "my-embedder")
    assert (embedder.verdict, embedder.writer, embedder.reindex) == ("met", "direct", False)
    texts = ["Who keeps bees?", "Omar keeps bees, and Ada grows figs. " * 40]
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(texts)
    assert (served(out.parent / "out" / "my-embedder")["encode"](texts) * expected).sum(axis=1).min() > 0.995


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


def check_02(out):
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    assert steps["density"] == pytest.approx(0.06, abs=1e-3)
    assert report["pruned"].agreement >= 0.85 and report["model.h5"].agreement >= 0.85
    assert steps["quality"]["pruned"]["accuracy"] > steps["quality"]["cut by magnitude"]["accuracy"] + 0.02
    encoder, whole = ({step: size[part] for step, size in steps["MB"].items()} for part in ("encoder", "whole model"))
    assert encoder["entropy-coded"] < 0.7 * encoder["CSR, torch.save"] < encoder["int8"] / 3
    assert report["model.h5"].bytes == round(1e6 * whole["+ int8 embeddings"]) < report["as given"].bytes / 4
    assert encoder_density(with_float_layers(recipes.load(out / "model.h5"))) == pytest.approx(0.06, abs=2e-3)


def check_03(out):
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    first, *_, last = steps["error"].values()
    assert len(steps["error"]) == 4 and last < 0.8 * first
    assert report["QAT, ONNX Runtime"].agreement >= 0.92 and steps["agreement"] >= 0.92
    assert report["QAT, ONNX Runtime"].bytes == (out / "model.onnx").stat().st_size < report["original"].bytes / 3.5
    assert steps["integer_products"] == 14
    in_this_environment = recipes.evaluate(out, "sample", eval_rows=report.eval_rows).rows[0]
    assert in_this_environment.metrics == pytest.approx(report["QAT, ONNX Runtime"].metrics)


def check_04(out):
    report, steps = Report.load(out), json.loads((out / "steps.json").read_text())
    runs, errors = steps["runs"], steps["logit_errors"]
    assert runs["LSQ, 2 bits"]["agreement"] >= 0.85 > runs["rounding, 2 bits"]["agreement"]
    assert runs["LSQ, 2 bits"]["packed MB"] == pytest.approx(runs["rounding, 2 bits"]["packed MB"], rel=0.01)
    assert runs["DiffQ, penalty 4"]["packed MB"] < 2.75  # it starts at 5 bits, which take 2.8
    assert report["DiffQ"].bytes == (out / "model.h5").stat().st_size < report["float"].bytes / 10
    assert report["DiffQ"].agreement >= 0.85 and errors["square root"] < errors["even grid"]


def check_05(out):
    bert, lstm = Report.load(out / "bert.json"), Report.load(out / "lstm.json")
    for report in (bert, lstm):
        original, *others = report.rows
        assert min(row.agreement for row in others) >= 0.9
        assert report["int8 + embeddings"].bytes < 0.32 * original.bytes < report["int8"].bytes < original.bytes
    assert bert["int8 + embeddings"].bytes == (out / "bert.pth").stat().st_size
    assert (out / "catalyst/quantized/best_quantized.pth").stat().st_size == pytest.approx(lstm["int8"].bytes, rel=1e-3)
    assert not list(out.rglob("__pycache__"))
    # So short a run leaves many rows near the boundary, which makes logits a sharper test than agreement.
    trained = recipes.models.load_checkpoint(find_checkpoint(out / "trainer", "best"))
    reader = runpy.run_path(out / "catalyst/code/reviews/model.py")["Reader"](len(trained.tokenizer), 64)
    reader.load_state_dict(torch.load(out / "catalyst/checkpoints/best.pth")["model_state_dict"])
    feed = trained.tokenizer(recipes.load_data("sample")["train"][:64]["text"], padding=True, return_tensors="pt")
    for model, file in ((trained.model, "bert.pth"), (reader, "lstm int8 + embeddings.pth")):
        expected, found = (m(**feed)["logits"] for m in (model, recipes.load_quantized_model(out / file, into=model)))
        assert 0 < (found - expected).norm() < 0.15 * (expected - expected.mean(0)).norm()


def check_06(out):
    report, steps = Report.load(out / "fast"), json.loads((out / "steps.json").read_text())
    deleted, refitted, ordered = (sum(errors) for errors in steps["errors"].values())
    assert max(refitted, ordered) < 0.8 * deleted
    assert steps["cuts"]["reduced hidden size, 60%"]["hidden size"] < 128
    # At the full hidden size, 60% of the time leaves so little of two layers that agreement follows the timings.
    assert min(cut["agreement"] for name, cut in steps["cuts"].items() if name != "full hidden size, 60%") > 0.85
    assert (report.goal, report.verdict) == ("speed", "met") and report["speed"].metrics["accuracy"] > 0.8
    # How far the search gets depends on the machine; tests/test_speed.py holds what it does without a clock.
    assert ("pruned.h5" in report.files) == any(one["chosen"] for one in report.candidates)
    assert Report.load(out.parent / "out" / "my-fast-model").verdict != "missed"


def check_07(out):
    report, steps = Report.load(out / "small"), json.loads((out / "steps.json").read_text())
    assert all(a < 0.8 * b for a, b in zip(steps["errors"]["GPTQ"], steps["errors"]["nearest"], strict=True))
    assert min(row["agreement"] for row in steps["files"] if row["way"] == "GPTQ") > 0.9
    assert report["size"].bytes == (out / "small" / "model.h5").stat().st_size < report["original"].bytes / 4
    assert report.verdict != "missed" and report["size"].metrics["accuracy"] > 0.8 and steps["exported"] > 0.93
    assert Report.load(out.parent / "out" / "my-small-model")["size"].bytes <= 1e6


SMALL = "google/bert_uncased_L-2_H-128_A-2"
QUICK_02 = {"task": "sample", "small_steps": 8, "calibration_tokens": 3000, "steps": 10, "timing_seconds": 1}
QUICK_03 = {"model_name": SMALL, "train_rows": 64, "eval_rows": 100, "max_length": 48, "timing_seconds": 1}
QUICK_04 = {"task": "sample", "fine_tune_rows": 0, "widths": [2], "penalties": [4], "timing_seconds": 0.2}
QUICK_05 = {"task": "sample", "bert_steps": 45, "lstm_steps": 60, "lstm_width": 64, "timing_seconds": 0.2}
QUICK_06 = {"task": "sample", "calibration_tokens": 3000, "shares": [0.9, 0.7, 0.6], "max_drop": 0.1}
QUICK_07 = {"task": "sample", "calibration_tokens": 3000, "coarseness": [0.5, 1], "plain": [0.5], "max_drop": 0.1}


def tuned(folder):
    """It has learnt the validation rows too, so that any loss shows."""
    rows = datasets.concatenate_datasets(list(recipes.load_data("sample").values()))
    recipes.fine_tune(SMALL, rows, out=folder, epochs=8, learning_rate=5e-4)


def sparse(folder, kind=transformers.AutoModelForSequenceClassification):
    model = kind.from_pretrained(SMALL)
    GradualPruning(model, 0.1, method="magnitude").finish()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)


def made(parameters, tmp_path):
    """A parameter that is a function is a model to make, and stands for its folder."""
    folders = {name: tmp_path / name for name, value in parameters.items() if callable(value)}
    for name, folder in folders.items():
        parameters[name](folder)
    return parameters | {name: str(folder) for name, folder in folders.items()}


# For each lesson: papermill's parameters, the check on what that run recorded, and nbval's parameters.
# The two runs take different paths through the notebook where it has any.
RUNS = {
    "00_your_own_model": ({"model_name": tuned}, check_00, {"model_name": SMALL, "task": "embedding", "eval_rows": 40}),
    "01_onnx_runtime_int8": (
        {"eval_rows": 100, "timing_seconds": 1},
        check_01,
        {
            "model_name": SMALL,
            "task": "sample",
            "fine_tune_epochs": 1,
            "eval_rows": 64,
            "timing_seconds": 1,
        },
    ),
    "02_saving_prunebert": (QUICK_02 | {"model_name": tuned}, check_02, QUICK_02 | {"model_name": sparse}),
    "03_quantization_aware_training": (
        QUICK_03 | {"task": "sample", "fine_tune_epochs": 8, "fine_tune_rate": 5e-4},
        check_03,
        QUICK_03 | {"task": "sample", "fine_tune_epochs": 1, "train_rows": 16, "eval_rows": 32},
    ),
    "04_learned_bit_widths": (
        QUICK_04 | {"model_name": tuned, "steps": 20},
        check_04,
        QUICK_04 | {"fine_tune_rows": 32, "steps": 2, "eval_rows": 32},
    ),
    "05_quantize_a_checkpoint": (QUICK_05, check_05, QUICK_05 | {"eval_rows": 100, "bert_steps": 30, "lstm_steps": 20}),
    "06_fastest_model": (
        QUICK_06 | {"model_name": tuned, "minutes": 0.5},
        check_06,
        QUICK_06 | {"model_name": tuned, "minutes": 0.25, "eval_rows": 32},
    ),
    "07_smallest_file": (
        QUICK_07 | {"model_name": tuned, "minutes": 0.5},
        check_07,
        QUICK_07 | {"model_name": tuned, "minutes": 0.2, "eval_rows": 32},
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
    parameters = made(parameters, tmp_path) | {"out": str(tmp_path / "results")}
    papermill.execute_notebook(notebook, tmp_path / notebook.name, parameters, cwd=tmp_path, progress_bar=False)
    check(tmp_path / "results")


@pytest.mark.slow
@each(LESSONS)
def test_under_nbval(notebook, tmp_path):
    copy, sanitize = tmp_path / notebook.name, Path(__file__).with_name("nbval-sanitize.cfg")
    papermill.execute_notebook(notebook, copy, made(RUNS[notebook.stem][2], tmp_path), prepare_only=True)
    kept = [cell.outputs for cell in code_cells(copy) if "injected-parameters" not in cell.metadata.get("tags", [])]
    assert kept == [cell.outputs for cell in code_cells(notebook)]
    options = ["--nbval-lax", "--nbval-sanitize-with", sanitize, "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", *options, copy], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(code_cells(copy))} passed" in done.stdout


@each(LESSONS)
def test_a_lesson_starts_with_an_install_line_and_links_to_the_next(notebook):
    cells = nbformat.read(notebook, as_version=4).cells
    assert re.search(r'^# %pip install .*torch=={version\("torch"\)}', code_cells(notebook)[0].source, re.MULTILINE)
    assert f"]({LESSONS[(LESSONS.index(notebook) + 1) % len(LESSONS)].name})" in cells[-2].source


def test_lesson_03_as_a_lone_file_installs_what_its_environment_has():
    listed = (FOLDER.parent / "requirements-inc.in").read_text(encoding="utf-8")
    wanted = set(re.findall(r"^(?!#|torch=|hypothesis|pytest|ipykernel)\S+", listed, re.MULTILINE))
    first = code_cells(FOLDER / "03_quantization_aware_training.ipynb")[0].source
    assert set("".join(re.findall(r'^# +"(.*)"$', first, re.MULTILINE)).split()) == wanted


@pytest.mark.slow
@each(LESSONS)
def test_the_closing_cell_runs_alone_in_a_fresh_kernel(notebook, tmp_path):
    alone = nbformat.read(notebook, as_version=4)
    alone.cells = alone.cells[-1:]
    papermill.execute_notebook(alone, None, cwd=tmp_path, progress_bar=False)
    assert [path for path in (tmp_path / "out").rglob("*") if path.suffix in (".onnx", ".h5", ".pth")]


@pytest.mark.slow
def test_lesson_02_stores_a_sparse_question_answering_model_without_pruning_it(real_data, tmp_path):
    sparse(tmp_path / "reader", transformers.AutoModelForQuestionAnswering)
    parameters = QUICK_02 | {"model_name": str(tmp_path / "reader"), "task": "squad", "eval_rows": 16, "out": "results"}
    notebook = FOLDER / "02_saving_prunebert.ipynb"
    papermill.execute_notebook(notebook, tmp_path / notebook.name, parameters, cwd=tmp_path, progress_bar=False)
    report, steps = Report.load(tmp_path / "results"), json.loads((tmp_path / "results" / "steps.json").read_text())
    assert [row.variant for row in report.rows] == ["as given", "as given, int8", "model.h5"]
    assert list(report.rows[-1].metrics) == ["f1", "exact_match"] and steps["density"] == pytest.approx(0.1, abs=1e-3)


@pytest.mark.slow
def test_lesson_03_runs_a_regression_on_pairs(real_data, tmp_path):
    parameters = QUICK_03 | {"task": "stsb", "fine_tune_epochs": 1, "fine_tune_rows": 200, "train_rows": 16}
    notebook = FOLDER / "03_quantization_aware_training.ipynb"
    papermill.execute_notebook(notebook, tmp_path / notebook.name, parameters, cwd=tmp_path, progress_bar=False)
    report = Report.load(tmp_path / "out" / "03")
    assert report.metric == "spearmanr" and report["QAT, ONNX Runtime"].agreement > 0.9


@pytest.mark.slow
def test_on_the_wrong_kernel_lesson_03_says_what_to_run(tmp_path):
    notebook = FOLDER / "03_quantization_aware_training.ipynb"
    with pytest.raises(papermill.PapermillExecutionError, match="make setup-inc") as caught:
        papermill.execute_notebook(notebook, tmp_path / notebook.name, kernel_name="python3", progress_bar=False)
    assert caught.value.exec_count == 1
