"""Run notebooks with their default parameters, and keep the outputs. A notebook that fails is left as it was."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True, resources=resources).execute()
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                print(f"Cell {cell.execution_count} wrote to stderr, which the tests will refuse:\n{output.text}")


if __name__ == "__main__":
    os.environ |= {"RECIPES_PROGRESS": "0", "HF_HUB_VERBOSITY": "error"}
    for name in sys.argv[1:]:
        print(f"Running {name}", flush=True)
        refresh(Path(name))
