"""Run a lesson as CI does: with small parameters, with its exercises answered, and with its sliders moved."""

import re
import subprocess
import sys
from pathlib import Path

import datasets
import nbformat
import papermill
import transformers
from nbformat.v4 import new_code_cell

import recipes
from recipes.prune import GradualPruning

FOLDER = Path(__file__).parents[1] / "notebooks"
NUMBERED = sorted(FOLDER.glob("[0-9][0-9]_*.ipynb"))
BASICS = sorted(FOLDER.glob("basics/*.ipynb"))
BENCHMARKS = sorted(FOLDER.glob("benchmarks/*.ipynb"))
COOKBOOK = sorted(FOLDER.glob("cookbook/*.py"))
COURSE = [NUMBERED[0], *BASICS, *NUMBERED[1:]]
SMALL = "google/bert_uncased_L-2_H-128_A-2"
OPTIONS = {"progress_bar": False, "execution_timeout": 900}  # seconds for one cell

# papermill fails a run for any error, even an expected one.
TRY_CHECK = """
try:
    exec({!r})
except AssertionError as _error:
    print(_error, "Wrong.", sep="\\n")
"""

# A widget shows an error inside itself, where no test would see it, so the function is called directly.
MOVE_SLIDERS = """
_panel = {cell}
_values = {{_control._kwarg: _control.value for _control in _panel.kwargs_widgets}}
assert _values
for _control in _panel.kwargs_widgets:
    if hasattr(_control, "options"):
        _ends = _control._options_values[0], _control._options_values[-1]
    elif hasattr(_control, "base"):
        _ends = _control.base**_control.min, _control.base**_control.max
    else:
        _ends = (_control.min, _control.max) if hasattr(_control, "min") else ()
    for _end in _ends:
        _panel.f(**_values | {{_control._kwarg: _end}})
"""


def tuned(folder):
    """It has learnt the validation rows too, so that any loss shows."""
    rows = datasets.concatenate_datasets(list(recipes.load_data("sample").values()))
    recipes.fine_tune(SMALL, rows, out=folder, epochs=8, learning_rate=5e-4)


def sparse(folder, kind=transformers.AutoModelForSequenceClassification):
    model = kind.from_pretrained(SMALL)
    GradualPruning(model, 0.1, method="magnitude").finish()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)


def read(lesson):
    return nbformat.read(lesson, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def tagged(cell, tag):
    return tag in cell.metadata.get("tags", [])


def answers(solution):
    """The right answer and the common mistake, from a folded solution."""
    right, wrong = re.findall(r"```python\n(.*?)```", solution.source, re.DOTALL)
    return right, wrong


def run_papermill(lesson, parameters, tmp_path):
    """Each check must turn down the blank and the common mistake, and pass the solution. Returns the ``out`` folder."""
    notebook, cells = _body(lesson), []
    for cell in notebook.cells:
        cells.append(cell)
        if tagged(cell, "solution"):
            check, (right, wrong) = cells[-2].source, answers(cell)
            for answer in (wrong, right):
                cells += [new_code_cell(answer), new_code_cell(TRY_CHECK.format(check), metadata={"tags": ["check"]})]
        elif tagged(cell, "slider"):
            cells.append(new_code_cell(MOVE_SLIDERS.format(cell=cell.source)))
    notebook.cells = cells
    parameters = _made(
        lesson, parameters | ({"out": str(tmp_path / "results")} if lesson in NUMBERED else {}), tmp_path
    )
    done = papermill.execute_notebook(notebook, tmp_path / lesson.name, parameters, cwd=tmp_path, **OPTIONS)
    checks = [cell for cell in done.cells if tagged(cell, "check")]
    found = ["".join(output.get("text", "") for output in cell.outputs).splitlines()[-1] for cell in checks]
    assert found == ["Not solved yet.", "Wrong.", "Correct."] * sum(tagged(cell, "exercise") for cell in cells)
    return tmp_path / "results"


def run_nbval(lesson, parameters, tmp_path):
    """The cells that are tagged ``nbval-check-output`` must print what is committed."""
    copy, sanitize = tmp_path / lesson.name, Path(__file__).with_name("nbval-sanitize.cfg")
    papermill.execute_notebook(_body(lesson), copy, _made(lesson, parameters, tmp_path), prepare_only=True)
    kept = [cell.outputs for cell in code_cells(read(copy)) if not tagged(cell, "injected-parameters")]
    assert kept == [cell.outputs for cell in code_cells(_body(lesson))]
    options = ["--nbval-lax", "--nbval-sanitize-with", sanitize, "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", *options, copy], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(code_cells(read(copy)))} passed" in done.stdout


def run_closing_cell(lesson, tmp_path):
    """The last code cell must run alone in a fresh kernel, and write a model. Returns the folder that it writes in."""
    alone = read(lesson)
    alone.cells = code_cells(alone)[-1:]
    papermill.execute_notebook(alone, tmp_path / lesson.name, cwd=tmp_path, **OPTIONS)
    assert [path for path in (tmp_path / "out").rglob("*") if path.suffix in (".onnx", ".h5", ".pth")]
    return tmp_path / "out"


def _body(lesson):
    """Without a numbered lesson's closing cell, which takes no parameters and has a run of its own."""
    notebook = read(lesson)
    if lesson in NUMBERED:
        notebook.cells.remove(code_cells(notebook)[-1])
    return notebook


def _made(lesson, parameters, tmp_path):
    """A parameter that is a function is a model to make, and stands for its folder."""
    assert set(parameters) <= set(papermill.inspect_notebook(lesson))  # papermill would only warn of a misspelt one
    folders = {name: tmp_path / name for name, value in parameters.items() if callable(value)}
    for name, folder in folders.items():
        parameters[name](folder)
    return parameters | {name: str(folder) for name, folder in folders.items()}
