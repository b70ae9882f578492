"""A packed graph is small, gives the very results of a plain one, and has the integers of the HDF5 file."""

import gzip
from itertools import islice
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from tiny import amplify, both, make_batch, make_model, relative_error, run_onnx

import recipes
from recipes.cli import main
from recipes.models.shapes import require_encoder
from recipes.quantize import smoothing_scales
from recipes.quantize.post_training import GPTQQuantizer, round_to_nearest
from recipes.runtime.graph import Graph
from recipes.runtime.session import count_operators
from recipes.runtime.stored_codes import store_scales, with_stored_codes
from recipes.storage import entropy_bytes
from recipes.tensor import Int8Plan, quantized_weights
from recipes.training.augmentation import DataAugmentation


def graph_of(array):
    g = Graph(SimpleNamespace(config=None, named_parameters=list, modules=list), Int8Plan(packed=True, standard=True))
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    g.proto.graph.output.append(helper.make_tensor_value_info(g.op("Identity", g.constant(array)), kind, array.shape))
    onnx.checker.check_model(g.proto, full_check=True)
    return g.proto.SerializeToString()


def unpacked(array):
    return onnxruntime.InferenceSession(graph_of(array), providers=["CPUExecutionProvider"]).run(None, {})[0]


def laplacian(shape, spread, seed=0):
    return np.random.default_rng(seed).laplace(0, spread, shape).round().clip(-128, 127).astype(np.int8)


@given(st.integers(1, 200), st.integers(1, 300), st.sampled_from([0, 0.1, 0.4, 1, 3, 10, 200]), st.integers(0, 3))
def test_every_code_comes_back(rows, columns, spread, shift):
    codes = laplacian((rows, columns), spread)
    codes[::3] <<= shift
    codes.flat[-1] = -128 if shift == 3 else codes.flat[-1]
    assert np.array_equal(unpacked(codes), codes)


@pytest.mark.parametrize("values", [[0.0, -0.0, np.nan, 1 / 3], np.arange(999) / 8, np.arange(999) / 7 * 1e5])
def test_every_bit_of_a_float_comes_back(values):
    array = np.resize(np.float32(values), (999, 1))
    assert unpacked(array).tobytes() == array.tobytes()


@pytest.mark.parametrize(("spread", "most"), [(0.3, 1.2), (0.6, 1.15), (1.5, 1.15), (5, 1.15)])
def test_gzip_comes_close_to_the_entropy(spread, most):
    """Under a bit for each code, gzip also finds repeats that cost more than they save."""
    entropy = entropy_bytes(torch.from_numpy(codes := laplacian((768, 1024), spread)))
    assert len(gzip.compress(file := graph_of(codes), 6)) < most * entropy
    assert len(file) < entropy + codes.size / 8  # within one bit for each code, like a Huffman code


@pytest.fixture
def small(tokenizer, sample):
    """With a low-rank table, and layers that need SmoothQuant."""
    amplify(model := make_model("bert", intermediate_size=512))
    texts = [np.array([ids, [0] * len(ids)], np.int32) for ids in tokenizer(sample["train"][:]["text"])["input_ids"]]
    batches = DataAugmentation(texts, require_encoder(model), tokenizer.all_special_ids).batches()
    store_scales(
        small := GPTQQuantizer(model, islice(batches, 2), texts).at(0.5), smoothing_scales(model, [make_batch(16, 12)])
    )
    assert small.config.smoothing
    return small


@pytest.mark.parametrize("target", ["compatible", "standard"])
def test_packing_changes_no_result(small, target, tmp_path):
    plain, packed = (
        recipes.export_onnx(small, tmp_path / f"{each}.onnx", True, packed=each, target=target).path
        for each in (False, True)
    )
    batch, tolerance = make_batch(4, 12), 1e-5 * (target == "standard")  # float products may be fused in another way
    np.testing.assert_allclose(run_onnx(plain, batch), run_onnx(packed, batch), rtol=0, atol=tolerance)
    assert relative_error(*both(small, packed, batch)) < 0.1 and packed.stat().st_size < plain.stat().st_size


def test_smoothquant_leaves_every_weight_as_it_is_in_the_file(small):
    plan = with_stored_codes(small, small, int8=True)
    assert any(scales.max() > 1 for scales in plan.input_scales.values()) and plan.factors
    for name, weight in quantized_weights(small).items():
        scales = plan.input_scales.get(name, torch.ones(())).clamp(min=1)
        assert torch.equal(plan.weights[name].dequantize() / scales, weight.dequantize())
        assert plan.weights[name].codes.abs().max() <= 63


def test_onnx_runtime_folds_the_unpacking_into_the_int8_kernels(tmp_path):
    model = round_to_nearest(make_model("bert", intermediate_size=2048), 1)
    packed = recipes.export_onnx(model, tmp_path / "packed.onnx", True, packed=True).path
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(packed, options, providers=["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "folded.onnx").graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    weights = [constants[node.input[1]] for node in graph.node if node.op_type == "DynamicQuantizeMatMul"]
    codes = quantized_weights(model)["bert.encoder.layer.0.output.dense.weight"].codes.T
    assert count_operators(packed)["ScatterElements"] and any(np.array_equal(each, codes) for each in weights)


def test_the_command_exports_any_hdf5_file(request, tmp_path, capsys):
    for name in ("int8", "csr", "pruned-embedder"):
        source = request.path.with_name("fixtures") / f"model-format-1-{name}.h5"
        assert main(["export", str(source), "--out", str(path := tmp_path / f"{name}.onnx")]) == 0
        assert f"{path.stat().st_size:,} bytes" in capsys.readouterr().out
        ids = np.arange(4, 12)[None]
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        plain = recipes.export_onnx(recipes.load(source), tmp_path / "plain.onnx", True, target="compatible").path
        assert np.array_equal(run_onnx(path, feed), run_onnx(plain, feed))


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [("a.onnx", "b.onnx", "not an HDF5"), ("a.h5", "a.h5", "ends in .onnx"), ("a.h5", "b.onnx", "a.h5")],
)
def test_the_command_names_a_mistake(source, out, message, tmp_path, capsys):
    assert main(["export", str(tmp_path / source), "--out", str(tmp_path / out)]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
