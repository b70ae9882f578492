"""What a model costs to download, to keep on disk, and to hold in memory."""

from __future__ import annotations

import gzip
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from recipes.runtime.session import external_files

_GZIP_LEVEL = 6  # gzip's own default
_VOCABULARIES = "vocab*", "merges*", "*.model", "*.spm"  # of a tokenizer that has no tokenizer.json
# In a fresh process, since this one has freed memory to reuse.
_LOAD = """
import sys, onnxruntime, psutil
before = psutil.Process().memory_info().rss
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
print(psutil.Process().memory_info().rss - before)
"""


def sizes(path: Path) -> dict[str, int]:
    """In bytes: the "download", which is gzipped and has the tokenizer beside the file; the file on "disk"; and for an
    ONNX file, the "memory" that loading it adds to a process."""
    is_graph, folder = path.suffix == ".onnx", path.parent
    own = [path, *(folder / name for name in (external_files(path) if is_graph else ()))]
    tokenizer = set(folder.glob("tokenizer.json")) or {file for each in _VOCABULARIES for file in folder.glob(each)}
    found = {"download": sum(map(gzipped_size, [*own, *tokenizer])), "disk": sum(file.stat().st_size for file in own)}
    if is_graph:
        with suppress(subprocess.CalledProcessError, ValueError):  # a finished model is not given up for this figure
            found["memory"] = loaded_size(path)
    return found


def gzipped_size(path: Path) -> int:
    return len(gzip.compress(path.read_bytes(), _GZIP_LEVEL))


def loaded_size(path: Path) -> int:
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    return int(subprocess.check_output([sys.executable, "-P", "-c", _LOAD, path], env=environment))
