"""Other ways to a small file. Each gives its bytes on disk, and the model that those bytes stand for."""

from __future__ import annotations

import copy
import gzip
import logging
from pathlib import Path
from typing import Any

import pyarrow
import safetensors.torch
import torch
import tutorial_layout

import recipes
from recipes.tensor import quantize_symmetric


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

    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.ERROR)
    source, path = recipes.export_onnx(model, folder / "float.onnx").path, folder / "4-bit.onnx"
    quantizer = MatMulNBitsQuantizer(str(source), op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return path.stat().st_size, path


def prunebert(sparse: Any, folder: Path) -> tuple[int, torch.nn.Module]:
    """A sparse model in the layout of "Saving PruneBERT", whole."""
    tutorial_layout.write(quantized := tutorial_layout.quantize(sparse), path := folder / "prunebert.h5")
    return path.stat().st_size, quantized
