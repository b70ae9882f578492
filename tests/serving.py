"""Run the code of a README that compress wrote, as its reader would."""

import contextlib
import io
import re


def served(out, light=True):
    """The names that the code defines. Unless ``light``, it may use transformers' tokenizer."""
    *export, code = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(export) == (out / "model.h5").exists()
    heavy = "torch|recipes|transformers" if light else "torch|recipes"
    assert not re.search(rf"import ({heavy})|from ({heavy})", code)
    names = {}
    with contextlib.chdir(out), contextlib.redirect_stdout(io.StringIO()):
        exec("".join(export), {})
        exec(code, names)
    return names
