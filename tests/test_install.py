"""The wheel is whole, and ``recipes notebooks`` loses nothing of the user's."""

import json
import os
import re
import shutil
import site
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

import papermill
import pytest
import yaml
from lessons import COOKBOOK
from links import dead_links

from recipes import Report
from recipes.cli import main

ROOT = Path(__file__).parents[1]
LESSONS = sorted(path.name for path in ROOT.glob("notebooks/[0-9]*.ipynb"))


def test_the_copied_notebooks_have_their_manual_and_lock_file(tmp_path):
    assert main(["notebooks", str(folder := tmp_path / "new" / "lessons")]) == 0
    assert sorted(path.name for path in folder.glob("*.ipynb")) == LESSONS
    assert all(json.loads((folder / name).read_bytes())["cells"] for name in LESSONS)
    assert (folder / "requirements-inc.lock").read_bytes() == (ROOT / "requirements-inc.lock").read_bytes()
    assert len(list(folder.glob("basics/*.ipynb"))) == len(list(ROOT.glob("notebooks/basics/*.ipynb"))) > 0
    assert [(folder / "cookbook" / path.name).read_bytes() for path in COOKBOOK] == [x.read_bytes() for x in COOKBOOK]
    assert not dead_links([*folder.rglob("*.ipynb"), *folder.rglob("*.md")])


def test_an_edited_copy_is_kept_and_a_deleted_one_comes_back(tmp_path, capsys):
    main(["notebooks", str(tmp_path)])
    edited, deleted = (tmp_path / name for name in LESSONS[:2])
    edited.write_text("mine")
    deleted.unlink()
    assert main(["notebooks", str(tmp_path)]) == 0
    assert edited.read_text() == "mine" and deleted.exists()
    assert re.findall(r"Kept your (\S+),", capsys.readouterr().out) == [edited.name]
    assert main(["notebooks", str(edited)]) == 2 and "is a file" in capsys.readouterr().err


def test_conda_is_given_the_same_bounds_as_pip():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    *listed, from_pip = yaml.safe_load((ROOT / "environment.yml").read_bytes())["dependencies"]
    names = {"huggingface_hub": "huggingface-hub", "matplotlib-base": "matplotlib", "pytorch-cpu": "torch"}
    found = {names.get(name, name) + bounds for name, _, bounds in (x.partition(" ") for x in listed + from_pip["pip"])}
    wanted = [*project["dependencies"], *project["optional-dependencies"]["notebooks"]]
    assert found == {*wanted, "pip", "python" + project["requires-python"]}


@pytest.mark.slow
def test_the_wheel_compresses_and_gives_notebooks_that_run_outside_the_checkout(trained, tmp_path):
    """The new environment borrows this one's libraries, as plain folders, which leaves out the editable install."""
    source, home, work = tmp_path / "source", tmp_path / "environment", tmp_path / "work"
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out", "site", "tests", "website")
    shutil.copytree(ROOT, source, ignore=left_out)
    venv.create(home, with_pip=True)
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    work.mkdir()

    def run(program, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [shutil.which(program, path=paths["scripts"]), *map(str, arguments)]
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("pip", "wheel", "--no-deps", source)
    run("pip", "install", "--no-deps", *work.glob("*.whl"))
    shutil.rmtree(source)
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert Path(run("python", "-c", "import recipes; print(recipes.__file__)").strip()).is_relative_to(home)

    run("recipes", "compress", trained, "--data", "sample", "--max-drop", "0.015", "--out", "small")
    assert Report.load(work / "small").verdict == "met"
    run("recipes", "notebooks", ".")
    assert sorted(path.name for path in work.glob("*.ipynb")) == LESSONS and (work / "docs" / "qat.md").exists()
    assert not dead_links([*work.glob("*.ipynb"), *work.glob("basics/*.ipynb"), work / "cookbook" / "README.md"])
    settings = {"model_name": str(trained), "eval_rows": 150}
    papermill.execute_notebook(work / LESSONS[0], work / "prepared.ipynb", settings, prepare_only=True)
    run("python", "-m", "ipykernel", "install", "--sys-prefix", "--name", "wheel")
    run("python", "-m", "papermill", "--kernel", "wheel", "prepared.ipynb", "executed.ipynb")
    assert Report.load(work / "out" / "00" / "compressed").verdict == "met"
