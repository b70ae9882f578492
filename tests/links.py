"""Follow the relative links of Markdown files and notebooks."""

import json
import re


def prose(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(paths):
    dead = []
    for path in paths:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(path)):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{path.name}: {name}#{anchor}")
    return dead
