"""Open an ONNX file. The only module that imports ONNX Runtime."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from recipes import machine
from recipes.errors import InputError, first_line


def open_session(path: str | os.PathLike[str], threads: int | None = None) -> Any:
    """An ``onnxruntime.InferenceSession`` on the CPU, with ONNX Runtime's telemetry off."""
    # Official builds send usage data unless this is set before they initialise.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows, and in case the caller imported it first
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Pass an ONNX file, or the folder that compress wrote.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or machine.usable_cores()
    options.log_severity_level = 4  # errors come as exceptions, and need not be printed too
    # Otherwise an idle session's threads keep spinning, and slow down whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise InputError(f"ONNX Runtime can't load {path} ({first_line(error)}). Copy or export it again.") from error


def count_operators(path: str | os.PathLike[str]) -> Counter[str]:
    """How many nodes of each type the file's graph has."""
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def file_size(path: str | os.PathLike[str]) -> int:
    """The bytes of an ONNX file, and of any weights that it keeps beside itself."""
    return Path(path).stat().st_size + sum((Path(path).parent / name).stat().st_size for name in external_files(path))


def external_files(path: str | os.PathLike[str]) -> set[str]:
    """The files in which this one keeps its weights. A file that isn't ONNX has none."""
    try:
        tensors = onnx.load(path, "protobuf", load_external_data=False).graph.initializer
    except (OSError, DecodeError):
        return set()
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
