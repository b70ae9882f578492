"""Other ways to a small file. Each gives its bytes on disk, and the model that those bytes stand for."""

from __future__ import annotations

import copy
import gzip
import logging
import subprocess
import venv
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import safetensors.torch
import torch
import tutorial_layout

import recipes
from recipes.tensor import quantize_symmetric

_NNCODEC = """
import sys, numpy as np
from nncodec import nnc
weights, stream, decoded, qp = sys.argv[1:]
nnc.compress(dict(np.load(weights)), bitstream_path=stream, qp=int(qp))
np.savez(decoded, **nnc.decompress(stream))
"""


def float16(model: Any) -> tuple[int, Any]:
    half = copy.deepcopy(model).half()
    return len(safetensors.torch.save(half.state_dict())), half.float()


def int8_weights(model: Any) -> tuple[bytes, Any]:
    """Every matrix in int8 with per-channel scales, embeddings too, as one safetensors file."""
    model, tensors = copy.deepcopy(model), {}
    for name, tensor in model.state_dict().items():
        tensors[name] = tensor
        if tensor.ndim == 2:
            rounded = quantize_symmetric(tensor, per_channel=True)
            tensors |= {name: rounded.codes, f"{name}.scale": rounded.scale}
            tensor.copy_(rounded.dequantize())
    return safetensors.torch.save(tensors), model


def int8_zstd(model: Any) -> tuple[int, Any]:
    raw, rounded = int8_weights(model)
    return len(pyarrow.Codec("zstd", 19).compress(raw)), rounded


def int8_gzip(model: Any, path: Path) -> Path:
    path.write_bytes(gzip.compress(int8_weights(model)[0], 6))
    return path


def onnx_4_bit(model: Any, folder: Path) -> tuple[int, Path]:
    """ONNX Runtime's block quantizer at its defaults, with the embeddings too."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger().setLevel(logging.WARNING)  # that import makes every library log its progress
    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.ERROR)
    source, path = recipes.export_onnx(model, folder / "float.onnx").path, folder / "4-bit.onnx"
    quantizer = MatMulNBitsQuantizer(str(source), op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return path.stat().st_size, path


def nncodec(model: Any, folder: Path, qp: int) -> tuple[int, Any]:
    """Fraunhofer HHI's coder for the standard ISO/IEC 15938-17, with no data. A ``qp`` 4 higher doubles the step size.

    It needs NumPy 1, so it gets an environment of its own, which takes about 6 GB.
    """
    environment, weights = folder / "nncodec", folder / "weights.npz"
    stream, decoded = (folder / f"nncodec{qp}.{suffix}" for suffix in ("nnc", "npz"))
    if not decoded.exists():
        venv.create(environment, symlinks=True, with_pip=True)
        python = environment / "bin" / "python"
        subprocess.run([python, "-m", "pip", "install", "nncodec==2.1.3"], check=True, capture_output=True)
        np.savez(weights, **{name: tensor.numpy() for name, tensor in model.state_dict().items()})
        subprocess.run([python, "-I", "-c", _NNCODEC, weights, stream, decoded, str(qp)], check=True)
    model = copy.deepcopy(model)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in np.load(decoded).items()})
    return stream.stat().st_size, model


def prunebert(sparse: Any, folder: Path) -> tuple[int, torch.nn.Module]:
    """A sparse model in the layout of "Saving PruneBERT", whole."""
    tutorial_layout.write(quantized := tutorial_layout.quantize(sparse), path := folder / "prunebert.h5")
    return path.stat().st_size, quantized
