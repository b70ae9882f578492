"""Copy the lessons and the cookbook out of the installed package, with the manual and the INC lock file."""

from __future__ import annotations

import re
from importlib import metadata
from pathlib import Path

from recipes import files
from recipes.errors import InputError

_DISTRIBUTION = "compression-recipes"
_LEFT_OUT = re.compile(rb"\[([^\[\]]*)\]\((?:\.\./|notebooks/)*(?:benchmarks|recipes)/[^)]*\)")  # a link's text
_README = """\
# Compression recipes: the notebooks

Install the package with its `notebooks` extra, run `jupyter lab` here, and start with
[notebook 00](00_your_own_model.ipynb). The manual is in `docs`, from [choosing a recipe](docs/choosing.md) on.
[The cookbook](cookbook/README.md) has scripts to paste into your own project.

Notebook 03 needs an environment of its own, on Python 3.11 or 3.12. `requirements-inc.lock` has its versions, and
[the manual](docs/qat.md#two-environments) has the commands to run in this folder.
"""


def copy_notebooks(folder: Path) -> tuple[list[str], list[str]]:
    """Returns the names that were written, and those that were left alone because they differ from ours."""
    files.require_writable(folder)
    contents = _contents(_source())
    missing = [name for name in contents if not (folder / name).exists() and not (folder / name).is_symlink()]
    kept = [name for name in contents if name not in missing and not _holds(folder / name, contents[name])]
    for parent in sorted({(folder / name).parent for name in missing}):
        files.require_writable(parent)
        with files.staging(parent) as staged:
            for name in missing:
                if (folder / name).parent == parent:
                    (staged / Path(name).name).write_bytes(contents[name])
    return missing, kept


def _source() -> Path:
    """The clone that the package is run from, or else the copy of its parts that pyproject.toml's data-files make."""
    places = [Path(__file__).parents[1] / "requirements-inc.lock"]
    for distribution in metadata.distributions(name=_DISTRIBUTION):
        places += [Path(file.locate()) for file in distribution.files or () if file.name == places[0].name]
    for place in places:
        if place.is_file():
            return place.parent
    raise InputError(f"This install has no notebooks. Install {_DISTRIBUTION} again with pip, and without --target.")


def _contents(source: Path) -> dict[str, bytes]:
    """In the copy the notebooks are at the top, and the benchmarks and the source are left out, so links change."""
    contents = {path.name: path.read_bytes() for path in sorted(source.glob("requirements-inc.*"))}
    for pattern in ("[0-9]*.ipynb", "basics/*.ipynb", "cookbook/*.py", "cookbook/README.md", "diagrams/*.svg"):
        for path in sorted(source.glob(f"notebooks/{pattern}")):
            name = path.relative_to(source / "notebooks").as_posix()
            contents[name] = _LEFT_OUT.sub(rb"\1", path.read_bytes()).replace(b"../docs/", b"docs/")
    for path in sorted(source.glob("docs/*.md")):
        contents[f"docs/{path.name}"] = _LEFT_OUT.sub(rb"\1", path.read_bytes()).replace(b"](../notebooks/", b"](../")
    return contents | {"README.md": _README.encode()}


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
