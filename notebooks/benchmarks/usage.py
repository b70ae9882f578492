"""Time and peak memory of work done in a fresh process. Unix only."""

import json
import subprocess
import sys
from pathlib import Path

# On Linux a child's ru_maxrss starts from its parent's, so a small go-between starts the process and reports on it.
_WATCH = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
printed = subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.PIPE, text=True).stdout
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([time.perf_counter() - start, peak / 1e9, printed]))
"""
_SCORE = """
import sys, time, datasets, recipes
from recipes.measure import score
from recipes.measure.evaluation import open_predictor
rows = datasets.concatenate_datasets([recipes.load_data("sst2")["validation"]] * int(sys.argv[2]))
name, predictor = open_predictor(sys.argv[1], rows, threads=int(sys.argv[3]))
start = time.perf_counter()
score({name: predictor}, rows)
print(time.perf_counter() - start)
"""


def run_command(*arguments: object) -> dict[str, float]:
    """One ``recipes`` command, from start to exit."""
    seconds, peak, _ = watch("-m", "recipes", *arguments)
    return {"seconds": seconds, "peak GB": peak}


def run_scoring(model: Path, repeats: int, threads: int) -> dict[str, float]:
    """Scoring SST-2's validation rows, repeated."""
    _, peak, printed = watch("-c", _SCORE, model, repeats, threads)
    return {"seconds": float(printed), "peak GB": peak}


def watch(*arguments: object) -> tuple[float, float, str]:
    """Python with these arguments: its seconds, its peak GB, and what it printed."""
    done = subprocess.run([sys.executable, "-c", _WATCH, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return tuple(json.loads(done.stdout))
