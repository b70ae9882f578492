"""The file layout of Hugging Face's notebook "Saving PruneBERT", on today's torch: SciPy's CSR in HDF5 with gzip."""

import copy
import warnings
from os import PathLike
from typing import Any

import h5py
import numpy as np
import torch
from scipy import sparse
from torch import nn

PARTS = ("data", "indices", "indptr")


def quantize(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):  # torch.ao is deprecated
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, dtype=torch.qint8)


def write(quantized: nn.Module, path: PathLike, encoder_only: bool = False) -> None:
    """Write a dynamically quantized model."""
    flat: dict[str, Any] = {}
    for name, value in quantized.state_dict().items():
        if isinstance(value, tuple):
            weight, bias = value
            prefix = name.removesuffix("._packed_params")
            matrix = sparse.csr_matrix(weight.int_repr().numpy())
            flat |= {
                f"{prefix}.weight.scale": weight.q_scale(),
                f"{prefix}.weight.zero_point": weight.q_zero_point(),
                f"{prefix}.weight.int_repr.data": matrix.data,
                f"{prefix}.weight.int_repr.indptr": matrix.indptr,
                f"{prefix}.weight.int_repr.indices": matrix.indices.astype(np.uint16),
                f"{prefix}.weight.int_repr.shape": matrix.shape,
                f"{prefix}.bias": bias.detach().numpy(),
            }
        else:
            flat[name] = "qint8" if isinstance(value, torch.dtype) else value.numpy()
    with h5py.File(path, "w") as file:
        for name, value in flat.items():
            if encoder_only and ("embedding" in name or "pooler" in name):
                continue
            if isinstance(value, np.ndarray) and (value.size != 1 or "int_repr" in name):
                file.create_dataset(name, data=value, compression="gzip", compression_opts=9)
            else:
                file.attrs[name] = value


def read(path: PathLike, quantized: nn.Module) -> nn.Module:
    """Load a whole-model file into a dynamically quantized model, which is changed."""
    with h5py.File(path, "r") as file:
        flat = dict(file.attrs) | {name: dataset[...] for name, dataset in file.items()}
    with warnings.catch_warnings(action="ignore"):
        for path_in_model, layer in quantized.named_modules():
            if f"{path_in_model}._packed_params.dtype" in flat:
                prefix = f"{path_in_model}._packed_params.weight"
                parts = tuple(flat[f"{prefix}.int_repr.{part}"] for part in PARTS)
                codes = sparse.csr_matrix(parts, shape=flat[f"{prefix}.int_repr.shape"]).toarray()
                scale, zero_point = float(flat[f"{prefix}.scale"]), int(flat[f"{prefix}.zero_point"])
                weight = torch._make_per_tensor_quantized_tensor(torch.from_numpy(codes), scale, zero_point)
                layer.set_weight_bias(weight, torch.from_numpy(flat[f"{path_in_model}._packed_params.bias"]))
    for name, parameter in quantized.named_parameters():
        parameter.data = torch.from_numpy(flat[name])
    return quantized.eval()


def blank(kind: type, config: Any) -> nn.Module:
    """A quantized model to load into, made as the tutorial makes one."""
    return quantize(kind(copy.deepcopy(config)))
