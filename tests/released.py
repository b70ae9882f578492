"""Describe a checkout's public names, flags and notebook parameters as plain data, for test_released.py.

To pin a release, run this file in a checkout of it: ``python -m tests.released > tests/fixtures/released-COMMIT.json``.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
from importlib import import_module
from pathlib import Path


def describe(value):
    """A function's parameters; a class's, with those of its methods; or a constant's value."""
    if inspect.isclass(value):
        ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("recipes")]
        names = {name for base in ours for name in vars(base) if name in ("__init__", "__call__") or name[0] != "_"}
        names |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        members = {name: getattr(value, name, None) for name in sorted(names)}
        return {name: parameters(each) if inspect.isroutine(each) else None for name, each in members.items()}
    if inspect.isroutine(value):
        return parameters(value)
    return repr(value) if isinstance(value, int | float | str | tuple) else None


def parameters(function):
    """Such as ["model", "seed=0", "*", "out=None"]."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    star = next((i for i, each in enumerate(bare) if each.kind == each.KEYWORD_ONLY), None)
    found = [re.sub(r"<.*>", "<object>", str(each)) for each in bare]
    return found if star is None else [*found[:star], "*", *found[star:]]


def find(module, name):
    scope = {}
    exec(f"from {module} import {name}", scope)
    return scope[name]


def flags():
    """By command, each flag with the argument that it fills and the number of values that it takes."""
    (commands,) = (a for a in import_module("recipes.cli")._parser()._actions if isinstance(a.choices, dict))
    return {
        name: [
            f"{flag} {action.dest} {action.nargs} {'required' if action.required else 'optional'}"
            for action in parser._actions
            for flag in action.option_strings or [action.metavar]
            if action.dest != "help" and action.help != argparse.SUPPRESS
        ]
        for name, parser in commands.choices.items()
    }


def code_cells(path):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]


def notebook_parameters(root):
    return {
        path.relative_to(root).as_posix(): [
            target.id
            for cell in code_cells(path)
            if "parameters" in cell["metadata"].get("tags", ())
            for target in ast.walk(ast.parse("".join(cell["source"])))
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
        ]
        for path in sorted(root.glob("notebooks/**/*.ipynb"))
        if ".ipynb_checkpoints" not in path.parts
    }


def imported_names(root):
    """The (module, name) pairs that the notebooks, their scripts and the docs import, or use as ``module.name``."""
    texts = [path.read_text("utf-8") for path in (*root.glob("*.md"), *root.glob("docs/*.md"))]
    texts += [path.read_text("utf-8") for path in root.glob("notebooks/**/*.py")]
    texts += ["\n".join("".join(c["source"]) for c in code_cells(root / name)) for name in notebook_parameters(root)]
    found = set()
    for page in root.glob("docs/reference.md"):
        found |= set(re.findall(r"`(recipes[\w.]*)\.(\w+)`", page.read_text("utf-8")))
    for text in texts:
        for module, names in re.findall(r"^ *from (recipes[\w.]*) import (\([^)]*|[\w, ]+)", text, re.MULTILINE):
            for name in re.findall(r"(\w+)(?: as \w+)?", names):
                if inspect.ismodule(inner := find(module, name)):
                    used = re.findall(rf"(?<![\w.]){name}\.(\w+)", text)
                    found |= {(f"{module}.{name}", each) for each in used if hasattr(inner, each)}
                else:
                    found.add((module, name))
    return found


def exported_names(root):
    """The (module, name) pairs of every ``__all__`` that is written in the source."""
    return {
        (".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), name)
        for path in root.glob("recipes/**/*.py")
        for names in re.findall(r"^__all__ = (\[[^]]*])", path.read_text("utf-8"), re.MULTILINE)
        for name in ast.literal_eval(names)
    }


if __name__ == "__main__":
    here = Path.cwd()
    exported = exported_names(here)
    pinned = {f"{module}:{name}": describe(find(module, name)) for module, name in exported | imported_names(here)}
    sections = {"names": pinned, "flags": flags(), "notebooks": notebook_parameters(here), "exported": {}}
    for module, name in sorted(exported):
        sections["exported"].setdefault(module, []).append(name)
    lines = {
        title: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(section.items()))
        for title, section in sections.items()
    }
    print("{" + ",\n".join(f'"{title}": {{\n{body}\n}}' for title, body in lines.items()) + "}")
