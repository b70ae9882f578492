"""Run the code of a README that compress wrote, as its reader would."""

import contextlib
import io
import re


def served(out):
    """The names that the code defines."""
    *export, code = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(export) == (out / "model.h5").exists()
    assert not re.search(r"import (torch|recipes|transformers)|from (torch|recipes|transformers)", code)
    names = {}
    with contextlib.chdir(out), contextlib.redirect_stdout(io.StringIO()):
        exec("".join(export), {})
        exec(code, names)
    return names
