"""What the site adds to Sphinx: maths rendered at build time, pages for source files, and links to the API."""

import json
import subprocess
from pathlib import Path

import jupytext
from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

from website.sources import PUBLIC_NAME

SLIDER_NOTE = '<p class="slider-note">This slider moves when you run the notebook in JupyterLab.</p>'


def prepare_source(app: Sphinx, docname: str, source: list[str]) -> None:
    """Turn a Python file into a page that shows it, and put a note under each slider of a notebook."""
    path = Path(app.env.doc2path(docname, base=False))
    if path.match("cookbook/*.py"):  # its introduction, and then the whole script under one copy button
        introduction = next(
            c.source for c in jupytext.reads(source[0], "py:percent").cells if c.cell_type == "markdown"
        )
        source[0] = f"{introduction}\n\n``````python\n{source[0]}``````\n"
    elif path.suffix == ".py":
        settings = "---\norphan: true\nno-search: true\nhide-toc: true\n---"
        code = highlight(source[0], PythonLexer(), HtmlFormatter(lineanchors="line"))
        source[0] = f"{settings}\n# `{path.as_posix()}`\n\n``````{{raw}} html\n<div>{code}</div>\n``````\n"
    elif path.suffix == ".ipynb":
        notebook, cells = json.loads(source[0]), []
        for cell in notebook["cells"]:
            cells.append(cell)
            if "slider" in cell["metadata"].get("tags", ()):
                cells.append(
                    {"cell_type": "markdown", "id": f"note-{len(cells)}", "metadata": {}, "source": SLIDER_NOTE}
                )
        notebook["metadata"]["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}
        source[0] = json.dumps(notebook | {"cells": cells, "nbformat_minor": 5})


def render_maths(app: Sphinx, doctree: nodes.document) -> None:
    """Give each formula its HTML. TeX that KaTeX cannot read is a warning, which fails the build."""
    formulas = [*doctree.findall(nodes.math), *doctree.findall(nodes.math_block)]
    if not formulas:
        return
    request = json.dumps([{"tex": node.astext(), "display": isinstance(node, nodes.math_block)} for node in formulas])
    script = Path(__file__).with_name("maths.js")
    done = subprocess.run(["node", script], input=request, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    for node, result in zip(formulas, json.loads(done.stdout), strict=True):
        node["html"] = result.get("html", "")
        if "error" in result:
            logging.getLogger(__name__).warning("%s, in %s", result["error"], node.astext(), location=node)


def write_formula(translator: HTML5Translator, node: nodes.Element) -> None:
    translator.body.append(node["html"])
    raise nodes.SkipNode


def link_public_names(app: Sphinx, doctree: nodes.document) -> None:
    """Link code such as `recipes.compress` to its entry in the API reference. A name with no entry stays as it is."""
    for node in list(doctree.findall(nodes.literal)):
        if isinstance(node.parent, nodes.paragraph) and PUBLIC_NAME.fullmatch(f"`{node.astext()}`"):
            link = addnodes.pending_xref("", node.deepcopy(), refdomain="py", reftype="obj", reftarget=node.astext())
            node.parent.replace(node, link)


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("katex", (write_formula, None), (write_formula, None))
    app.connect("source-read", prepare_source)
    app.connect("doctree-read", render_maths, priority=400)  # before the headings are copied into the contents
    app.connect("doctree-read", link_public_names)
