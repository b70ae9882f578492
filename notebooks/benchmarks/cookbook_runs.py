"""Run the cookbook's recipes and the package's calls. Each result is kept, so that a rerun only measures."""

import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import resumable

FOLDER = resumable.folder("cookbook")
ROOT = Path(__file__).parents[2]
MINUTES: dict[Path, float] = {}  # that each result took to make


def made(name: str, make: Callable[[Path], object]) -> Path:
    """The folder that ``make`` fills."""
    out, record = FOLDER / name, FOLDER / f"{name}.json"
    if not record.exists():
        out.mkdir(parents=True, exist_ok=True)
        started = time.monotonic()
        make(out)
        record.write_text(json.dumps((time.monotonic() - started) / 60))
    MINUTES[out] = json.loads(record.read_bytes())
    return out


def python(*arguments: object, interpreter: str | Path = sys.executable) -> str:
    done = subprocess.run([interpreter, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(recipe: str) -> Path:
    return ROOT / "notebooks" / "cookbook" / f"{recipe}.py"


def cook(recipe: str, model: str | Path, *options: object, name: str = "") -> Path:
    """Run a recipe as a reader would, in a process of its own."""
    return made(name or recipe, lambda out: python(script(recipe), model, out, *options))


def module(recipe: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(recipe, script(recipe))
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    return loaded


def train_quantized(model: str, data: Path, out: Path) -> None:
    """In the environment of Intel Neural Compressor."""
    code = "import sys, recipes; recipes.train_quantized(*sys.argv[1:], eval_rows=300, timing_seconds=2)"
    python("-c", code, model, data, out, interpreter=ROOT / ".venv-inc" / "bin" / "python")
