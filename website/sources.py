"""Lay out what Sphinx reads. Every file keeps its place in the repository, so relative links need no rewriting."""

import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import unquote

PAGES = ("README.md", "docs/*.md", "notebooks/*.ipynb", "notebooks/[!.]*/*.ipynb", "notebooks/cookbook/*.md")
LINK = re.compile(r"""(?:\]\(|<img [^>]*src=")([^)"#\s]+)""")
PUBLIC_NAME = re.compile(r"`(recipes(?:\.\w+)+)`")
API_HEADER = """\
API reference
=============

These are the signatures and docstrings of the public names. :doc:`The reference <docs/reference>` says what each is
for, and links to its page of the manual.
"""
BENCHMARKS = """
```{toctree}
:hidden:
:glob:

../notebooks/benchmarks/*
```
"""


def gather(root: Path, source: Path) -> None:
    """Copy the pages, and the files of the repository that they link to."""
    pages = {page for pattern in PAGES for page in root.glob(pattern)}
    linked = {(page.parent / unquote(name)).resolve() for page in pages for name in LINK.findall(_prose(page))}
    for path in pages | linked:
        if path.is_relative_to(root) and path.is_file():
            copy_file(path.relative_to(root), root, source)


def copy_file(name: Path, origin: Path, destination: Path) -> None:
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(origin / name, destination / name)


def _prose(page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        return "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")
    return text


def write_home_page(root: Path, source: Path) -> None:
    """Move the home page to the top, and list the benchmarks' notebooks under their page of the manual."""
    home = (root / "website" / "index.md").read_text(encoding="utf-8")
    (source / "index.md").write_text(home.replace("](../", "]("), encoding="utf-8")
    if any(source.glob("notebooks/benchmarks/*.ipynb")):
        with (source / "docs" / "benchmarks.md").open("a", encoding="utf-8") as page:
            page.write(BENCHMARKS)


def write_api_page(root: Path, source: Path) -> None:
    """Write one section for each module, with the names that docs/reference.md makes public."""
    modules: dict[str, list[str]] = {}
    for name in dict.fromkeys(PUBLIC_NAME.findall((source / "docs" / "reference.md").read_text(encoding="utf-8"))):
        module, found = name.rpartition(".")[0], pkgutil.resolve_name(name)
        if callable(found) and inspect.ismodule(pkgutil.resolve_name(module)):  # a method is listed under its class
            directive = "autoclass" if inspect.isclass(found) else "autofunction"
            modules.setdefault(module, []).append(f".. {directive}:: {name}\n")
            copy_file(_file_of(found), root, source)
    parts = [API_HEADER]
    for module, entries in sorted(modules.items()):
        parts += [f"{module}\n{'-' * len(module)}\n", *entries]
    (source / "api.rst").write_text("\n".join(parts), encoding="utf-8")


def source_link(domain: str, entry: dict[str, str]) -> str | None:
    """The address, from the API page, of the line that defines a function or class. A method or field has no link."""
    if "." in entry["fullname"]:
        return None
    found = pkgutil.resolve_name(f"{entry['module']}:{entry['fullname']}")
    return f"{_file_of(found).with_suffix('.html').as_posix()}#line-{inspect.getsourcelines(found)[1]}"


def _file_of(definition: Any) -> Path:
    return Path(*definition.__module__.split(".")).with_suffix(".py")
