"""Build the site from the committed notebooks and Markdown. No notebook is run."""

import argparse
import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from website.links import broken_links
from website.sources import copy_file, gather, write_api_page, write_home_page

HERE = Path(__file__).parent
KATEX = HERE / "node_modules" / "katex"


def build(root: Path, out: Path) -> bool:
    """Replace ``out`` with the site of the repository at ``root``, and return whether it has no fault."""
    if not KATEX.is_dir() or not shutil.which("node"):
        sys.exit("The site's maths needs Node.js and KaTeX. Install Node.js and npm, and run `make site`.")
    if out.exists():
        if any(out.iterdir()) and not (out / "_static" / "katex").is_dir():
            sys.exit(
                f"{out} holds something other than an earlier build of the site. Move it, or choose another --out."
            )
        shutil.rmtree(out)
    shutil.copytree(KATEX / "dist" / "fonts", out / "_static" / "katex" / "fonts")
    for path in (KATEX / "dist" / "katex.min.css", KATEX / "LICENSE"):
        shutil.copy(path, out / "_static" / "katex")

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source").resolve()
        gather(root, source)
        shutil.make_archive(str(out / "course"), "zip", source)
        for notebook in (*source.rglob("*.ipynb"), *source.glob("notebooks/cookbook/*.py")):  # for their download links
            copy_file(notebook.relative_to(source), source, out)
        write_home_page(root, source)
        write_api_page(root, source)
        options = ["--quiet", "--fail-on-warning", "--conf-dir", str(HERE), "--doctree-dir", f"{scratch}/doctrees"]
        # myst-nb writes the notebooks' plots beside the output folder, so that is in the scratch folder too.
        with contextlib.redirect_stderr(io.StringIO()) as warnings:
            status = build_main([*options, str(source), f"{scratch}/html"])
        print(warnings.getvalue().replace(f"{source}{os.sep}", ""), end="", file=sys.stderr)
        shutil.copytree(f"{scratch}/html", out, dirs_exist_ok=True)

    broken = broken_links(out)
    for message in broken:
        print(message, file=sys.stderr)
    return status == 0 and not broken


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m website", description=__doc__)
    parser.add_argument("--root", type=Path, default=HERE.parent, help="the repository (default: this one)")
    parser.add_argument("--out", type=Path, default=HERE.parent / "site", help="where the site goes (default: site)")
    arguments = parser.parse_args(argv)
    if not build(arguments.root.resolve(), arguments.out.resolve()):
        sys.exit("The site has the faults that are listed above.")
    print(f"The site is built. Open {(arguments.out.resolve() / 'index.html').as_uri()}")


if __name__ == "__main__":
    main()
