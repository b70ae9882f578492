"""The shape of the notebooks as they are committed. ``test_basics.py`` and ``test_lesson_*.py`` run them."""

import ast
import re
from itertools import pairwise

import papermill
import pytest
from lessons import BENCHMARKS, COURSE, FOLDER, NUMBERED, answers, code_cells, read, tagged


def each(notebooks):
    return pytest.mark.parametrize("path", notebooks, ids=lambda path: path.stem)


@each(NUMBERED)
def test_a_numbered_lesson_has_tests_an_out_folder_and_outputs_for_nbval(path):
    assert path.name in (FOLDER.parent / "tests" / f"test_lesson_{path.name[:2]}.py").read_text(encoding="utf-8")
    assert "out" in papermill.inspect_notebook(path)
    checked = [cell for cell in code_cells(read(path)) if tagged(cell, "nbval-check-output")]
    assert checked and all(cell.outputs for cell in checked)


@each(COURSE + BENCHMARKS)
def test_committed_outputs_come_from_one_clean_run(path):
    cells = code_cells(read(path))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert "image/png" in kinds and kinds <= {"image/png", "text/plain", "text/html"}  # so, no progress widgets
    text = "\n".join(output.get("text") or output["data"].get("text/plain", "") for output in outputs)
    assert not re.search(r"/(home|Users|root|tmp|work)/|[A-Z]:\\|Warning|NOTICE|it/s", text)


@each(COURSE)
def test_a_lesson_opens_with_its_aims_and_ends_with_papers_and_the_next_lesson(path):
    notebook, following = read(path), COURSE[(COURSE.index(path) + 1) % len(COURSE)]
    first, last = notebook.cells[0].source, notebook.cells[-1].source
    assert all(f"**{each}.**" in first for each in ("What you will learn", "What you need first", "How long it takes"))
    assert re.search(r'^# %pip install .*torch=={version\("torch"\)}', code_cells(notebook)[0].source, re.MULTILINE)
    assert last.startswith("## Read next") and last.count("](https://") >= 2 and f"{following.name})" in last
    assert re.search(r"cookbook/\w+\.py\)", last), "it must link to its recipe"


@each(COURSE)
def test_a_lesson_has_a_diagram_equations_and_a_slider_after_a_still_picture(path):
    notebook = read(path)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    diagrams = re.findall(r"!\[[^\]]+\]\(([^)]+\.svg)\)", prose)
    assert diagrams and all((path.parent / name).is_file() for name in diagrams) and "$$" in prose
    stills = [before for before, cell in pairwise(code_cells(notebook)) if tagged(cell, "slider")]
    assert stills and all(any("image/png" in output.get("data", {}) for output in cell.outputs) for cell in stills)


@each(COURSE)
def test_a_lesson_has_two_or_three_blank_exercises_each_with_a_check_and_a_folded_solution(path):
    cells = read(path).cells
    places = [index for index, cell in enumerate(cells) if tagged(cell, "exercise")]
    assert len(places) in (2, 3)
    for number, place in enumerate(places, 1):
        question, blank, check, solution = cells[place - 1 : place + 3]
        assert f"### Exercise {number}" in question.source and "raise NotImplementedError" in blank.source
        assert tagged(check, "check") and check.outputs[-1].text.endswith("Not solved yet.\n")
        assert tagged(solution, "solution") and solution.source.startswith("<details>")
        assert len({ast.dump(ast.parse(code)) for code in (blank.source, *answers(solution))}) == 3


@each(COURSE)
def test_what_a_lesson_imports_from_the_package_is_in_the_reference(path):
    reference = (FOLDER.parent / "docs" / "reference.md").read_text(encoding="utf-8")
    code = "\n".join(cell.source for cell in code_cells(read(path)))
    imports = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{name.name}" for node in imports for name in node.names}
    names |= set(re.findall(r"\b(recipes(?:\.\w+)+)\(", code))
    for module in names & {"recipes.quantize.inc", "recipes.training.packed"}:
        used = re.findall(rf"\b{module.rpartition('.')[2]}\.(\w+)\(", code)
        names = names - {module} | {f"{module}.{name}" for name in used}
    assert not [name for name in names if name.startswith("recipes.") and f"`{name}`" not in reference]
