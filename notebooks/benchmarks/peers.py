"""The other tools that the benchmarks measure, each used as its own documentation suggests."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

# ONNX Runtime, OpenVINO and NNCF all send usage data unless these are set before they load.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "CI": "true", "NNCF_CI": "1"}


def tutorial_recipe(model: Any, example: Mapping[str, np.ndarray], folder: Path) -> dict[str, Path]:
    """ONNX Runtime's BERT tutorial: export, fuse, ``quantize_dynamic``. Returns each stage's file."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    logging.getLogger().setLevel(logging.ERROR)
    paths = {stage: folder / f"{stage}.onnx" for stage in ("exported", "fused", "int8")}
    config, usual = model.config, model.config._attn_implementation
    model.set_attn_implementation("eager")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            kwargs={name: torch.from_numpy(ids) for name, ids in example.items()},
            f=paths["exported"],
            input_names=list(example),
            output_names=["logits"],
            dynamic_axes={name: {0: "batch", 1: "length"} for name in example},
            opset_version=17,
            dynamo=False,
        )
    model.set_attn_implementation(usual)
    fused = optimize_model(str(paths["exported"]), "bert", config.num_attention_heads, config.hidden_size)
    assert fused.get_fused_operator_statistics()["Attention"] == config.num_hidden_layers, "the peer must be fused"
    fused.save_model_to_file(str(paths["fused"]))
    quantize_dynamic(paths["fused"], paths["int8"], extra_options={"DefaultTensorType": TensorProto.FLOAT})
    return paths


class OpenVinoInt8:
    """A back end: NNCF's post-training quantization for transformers, run by OpenVINO."""

    batch_sensitive = True  # its activation scales are fixed, but it is scored like the others

    def __init__(self, exported: Path, calibration: Sequence[Mapping[str, np.ndarray]], threads: int) -> None:
        import nncf
        import openvino
        import rich

        nncf.set_log_level(logging.ERROR)
        self.inputs, self.threads, self.path = list(calibration[0]), threads, exported.with_name("openvino.xml")
        rich.reconfigure(force_jupyter=False, quiet=True)  # NNCF's progress bars
        quantized = nncf.quantize(
            openvino.convert_model(exported),
            nncf.Dataset(calibration),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(calibration),
        )
        openvino.save_model(quantized, self.path, compress_to_fp16=False)
        # The precision hint keeps what lies between the int8 layers in float32, as in the other contestants.
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        self.request = openvino.compile_model(self.path, "CPU", settings).create_infer_request()

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"logits": self.request.infer(dict(feed))[0]}

    def size(self) -> int:
        return self.path.stat().st_size + self.path.with_suffix(".bin").stat().st_size
