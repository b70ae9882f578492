"""INC's training runs only on old libraries, so it is imported late, and its absence is explained."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from recipes.errors import InputError
from recipes.models.checkpoint import TRANSFORMERS_5, quiet_transformers


def require_inc() -> None:
    """Import INC quietly, or say how to get the environment that has it."""
    if TRANSFORMERS_5 or not (find_spec("neural_compressor") and find_spec("optimum")):
        raise InputError(
            f"Intel Neural Compressor needs its own environment, and this is {sys.executable}. Run `make setup-inc`, "
            "or outside a clone see docs/qat.md, which `recipes notebooks DIR` writes. "
            "Then choose the kernel 'Python (INC)' in JupyterLab, pass `-k recipes-inc` to papermill, "
            "or run your script with .venv-inc/bin/python."
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # optimum may load ONNX Runtime before we do
    with quiet():
        from optimum.intel import INCTrainer  # noqa: F401


@contextmanager
def quiet() -> Iterator[None]:
    """Hide INC's logs and PyTorch's notices that its quantization is deprecated. Errors still show."""
    disabled = logging.root.manager.disable
    with warnings.catch_warnings(), quiet_transformers():
        warnings.filterwarnings("ignore", module=r"(torch|transformers|optimum|neural_compressor)\b")
        warnings.filterwarnings("ignore", message="(?s).*deprecated")
        logging.disable(max(disabled, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(disabled)
