"""Run notebooks with their default parameters, and keep the outputs. A notebook that fails is left as it was."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    client = NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True, resources=resources)
    try:
        client.execute()
    except CellExecutionError as error:
        nbformat.write(notebook, partial := Path(tempfile.mkdtemp(), path.name))
        sys.exit(f"{error}\nThe run up to this error is in {partial}.")
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "slider" in cell.metadata.get("tags", []):  # a widget needs a kernel; the cell before has a still picture
            cell.outputs = []
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                print(f"Cell {cell.execution_count} wrote to stderr, which the tests will refuse:\n{output.text}")
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ |= {"RECIPES_PROGRESS": "0", "HF_HUB_VERBOSITY": "error"}
    for name in sys.argv[1:]:
        print(f"Running {name}", flush=True)
        refresh(Path(name))
