"""Int8 in ONNX Runtime and in PyTorch."""

import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from tiny import amplify, both, make_batch, make_model, relative_error, run_onnx

import recipes
from recipes.quantize import dynamic_int8, layer_sensitivity, smoothing_scales
from recipes.runtime import Exporter, count_operators
from recipes.tensor import QuantizedTensor, dynamic, quantize_affine, quantized_weights, round_weights

OUTLIER_LAYER = "bert.encoder.layer.0.output.dense.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def stored(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def single_rows(count=8):
    return [make_batch(1, length, padded=False) for length in range(10, 10 + count)]


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_a_fused_graph_is_int8_down_to_its_embeddings_and_stays_close(path, kind):
    model = make_model(kind)
    recipes.export_onnx(model, path, int8=True)
    assert {array.dtype.name for array in stored(path).values() if array.ndim == 2 and min(array.shape) > 2} == {"int8"}
    assert count_operators(path)["DynamicQuantizeMatMul"] == 10
    assert 0 < relative_error(*both(model, path, make_batch(16, 17))) < 0.08


@pytest.mark.parametrize("single_texts", [False, True])
def test_padding_does_not_change_an_int8_result(path, single_texts):
    model = make_model("bert")
    Exporter(model).write(path, replace(round_weights(model), single_texts=single_texts))
    alone = make_batch(1, 12, padded=False)
    padded = {name: np.pad(ids, [(0, 0), (0, 100)]) for name, ids in alone.items()}
    np.testing.assert_allclose(run_onnx(path, padded), run_onnx(path, alone), atol=1e-5)


@pytest.mark.parametrize("single_texts", [False, True])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_batch_mates_change_a_result_unless_the_file_is_batch_invariant(path, batch_invariant, single_texts):
    model, batch = make_model("bert"), make_batch(16, 17)
    Exporter(model).write(
        path, replace(round_weights(model), batch_invariant=batch_invariant, single_texts=single_texts)
    )
    alone = np.concatenate([run_onnx(path, {name: ids[i : i + 1] for name, ids in batch.items()}) for i in range(16)])
    together, expected = both(model, path, batch)
    assert (np.abs(together - alone).max() < 1e-5) == batch_invariant
    assert relative_error(together, expected) < 0.08


AVX2_CHECK = """
import sys, numpy as np, onnxruntime
batch = np.load(sys.argv[1])
for path in sys.argv[2:]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    np.save(path + ".npy", onnxruntime.InferenceSession(path, options).run(None, dict(batch))[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86-64")
def test_the_default_file_is_right_on_a_cpu_without_vnni(tmp_path, monkeypatch):
    """valgrind offers the program AVX2 and nothing newer. The full-range file shows that this test can tell."""
    model, batch = make_model("bert"), make_batch(16, 17)
    safe = Exporter(model).write(tmp_path / "safe.onnx", replace(round_weights(model), single_texts=True)).path
    monkeypatch.setattr("recipes.runtime.graph.can_saturate", lambda codes: False)
    unsafe = recipes.export_onnx(dynamic_int8(model, per_channel=True), tmp_path / "unsafe.onnx").path
    np.savez(tmp_path / "batch.npz", **batch)
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", AVX2_CHECK, tmp_path / "batch.npz", safe, unsafe]
    subprocess.run(command, check=True, timeout=600)
    expected = both(model, safe, batch)[1]
    assert relative_error(np.load(f"{safe}.npy"), expected) < 0.08 < relative_error(np.load(f"{unsafe}.npy"), expected)


def test_pytorchs_own_integers_are_exported_unchanged_and_cannot_saturate(path):
    model = make_model("bert")
    quantized = dynamic_int8(model)
    recipes.export_onnx(quantized, path)
    codes = quantized_weights(quantized)[OUTLIER_LAYER].codes.numpy()
    assert stored(path)[f"{OUTLIER_LAYER}.T"].dtype == np.uint8
    np.testing.assert_array_equal(stored(path)[f"{OUTLIER_LAYER}.T"].astype(int) - 128, codes.T)
    assert relative_error(*both(model, path, make_batch(16, 17))) < 0.1


@pytest.mark.parametrize("single_texts", [False, True])
def test_zero_points_odd_groups_and_a_lone_float_layer_are_all_written(path, single_texts):
    model = make_model("bert", num_hidden_layers=3)
    plan = replace(round_weights(model), single_texts=single_texts)
    weights = {name: quantize_affine(model.get_parameter(name), per_channel=True) for name in plan.weights}
    grouped = quantize_affine(model.get_parameter(OUTLIER_LAYER).view(-1, 16), per_channel=True)
    codes = grouped.codes.view_as(model.get_parameter(OUTLIER_LAYER))
    weights[OUTLIER_LAYER] = QuantizedTensor(codes, grouped.scale, grouped.zero_point, 16, 8)
    Exporter(model).write(
        path, replace(plan, weights=weights).without(["bert.encoder.layer.0.attention.self.key.weight"])
    )
    assert relative_error(*both(model, path, make_batch(16, 17))) < 0.08


def test_smoothquant_repairs_a_channel_that_is_1000_times_too_large(path):
    model, batch = amplify(make_model("bert", hidden_act="relu")), make_batch(16, 17)
    exporter, scales = Exporter(model), smoothing_scales(model, single_rows())
    assert list(scales) == [OUTLIER_LAYER]  # the other layers have nothing to gain
    plain = relative_error(*both(model, exporter.write(path, round_weights(model)), batch))
    smoothed = relative_error(*both(model, exporter.write(path, round_weights(model, input_scales=scales)), batch))
    assert smoothed < 0.08 and plain > 0.2


def test_query_key_and_value_are_smoothed_together_and_dead_columns_are_harmless(path):
    model = make_model("bert")
    attention = model.bert.encoder.layer[0].attention.self
    with torch.no_grad():
        model.bert.embeddings.LayerNorm.bias[3] = 100
        for layer in (attention.query, attention.key, attention.value):
            layer.weight[:, 3] /= 100
            layer.weight[:, 4] = 0
    plan = round_weights(model, input_scales=smoothing_scales(model, single_rows()))
    assert sum("layer.0.attention.self" in name for name in plan.input_scales) == 3
    assert Exporter(model).write(path, plan).error < 0.08
    assert count_operators(path)["DynamicQuantizeMatMul"] == 10


@pytest.mark.parametrize("head", ["TokenClassification", "QuestionAnswering", ""])
def test_the_layer_with_an_outlier_ranks_first_under_every_head(head, tokenizer):
    model = make_model("bert", head or "TokenClassification", hidden_act="relu")
    amplify(model)
    model = model if head else recipes.models.load_checkpoint(model.bert, tokenizer, task="embedding").model
    ranking = layer_sensitivity(model, round_weights(model), [make_batch(1, 9, padded=False)])
    assert next(iter(ranking)).endswith("layer.0.output.dense.weight")


@pytest.mark.parametrize("layer", [0, 1])
def test_sensitivity_finds_the_broken_layer_even_in_a_frozen_model(layer):
    model = amplify(make_model("bert", hidden_act="relu"), layer=layer).requires_grad_(False)
    with torch.no_grad():
        (worst, harm), (_, next_harm), *_ = layer_sensitivity(model, round_weights(model), single_rows()).items()
    assert worst == f"bert.encoder.layer.{layer}.output.dense.weight"
    assert harm > 5 * next_harm


def test_export_without_data_warns_when_the_file_is_noise(path):
    model = make_model("bert", hidden_act="relu")
    for layer in (0, 1):
        amplify(model, 1e5, layer)
    with pytest.warns(recipes.AccuracyWarning, match="recipes.compress"):
        recipes.export_onnx(model, path, int8=True)


@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
def test_dynamic_int8_matches_pytorchs_own_recipe_and_leaves_the_model_alone():
    model, batch = make_model("bert"), {name: torch.from_numpy(ids) for name, ids in make_batch(16, 17).items()}
    ours = dynamic_int8(model)
    theirs = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    assert not quantized_weights(model)
    assert list(quantized_weights(ours)) == list(quantized_weights(theirs))
    for mine, other in zip(quantized_weights(ours).values(), quantized_weights(theirs).values(), strict=True):
        assert (mine.codes.int() - other.codes).abs().max() <= 1  # PyTorch divides the range by 127.5, and we by 127
    with torch.no_grad():
        assert relative_error(ours(**batch).logits, model(**batch).logits) < 0.15


@pytest.mark.skipif("qnnpack" not in torch.backends.quantized.supported_engines, reason="this torch has no qnnpack")
def test_dynamic_int8_works_where_qnnpack_is_the_only_engine_and_none_is_selected(monkeypatch):
    real, before = torch.backends.quantized, torch.backends.quantized.engine
    apple = SimpleNamespace(supported_engines=["qnnpack", "none"], engine="none")
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends, "quantized", apple)
        patch.setattr(dynamic.platform, "machine", lambda: "arm64")
        assert dynamic.choose_engine() == apple.engine == "qnnpack"
    model, batch = make_model("bert"), {name: torch.from_numpy(ids) for name, ids in make_batch(16, 17).items()}
    real.engine = "qnnpack"
    try:
        with torch.no_grad():
            assert relative_error(dynamic_int8(model)(**batch).logits, model(**batch).logits) < 0.15
        assert real.engine == "qnnpack"
    finally:
        real.engine = before


def test_onnx_runtimes_own_quantizer_takes_our_fused_float_graph(path):
    from onnxruntime.quantization import quantize_dynamic

    model, quantized = make_model("bert"), path.with_name("theirs.onnx")
    quantize_dynamic(recipes.export_onnx(model, path).path, quantized, reduce_range=True)
    assert count_operators(quantized)["MatMulInteger"] >= 10
    assert relative_error(*both(model, quantized, make_batch(16, 17))) < 0.2


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_the_graph_for_single_texts_is_exact_in_float_and_fused_in_int8(path, kind):
    model = make_model(kind, num_hidden_layers=3)
    exporter, plan = Exporter(model), replace(round_weights(model), single_texts=True)
    exporter.write(path, plan.without(plan.weights))
    for shape in ((1, 2), (3, 17), (5, 512)):
        np.testing.assert_allclose(*both(model, path, make_batch(*shape)), atol=1e-4)
    exporter.write(path, plan)
    nodes = count_operators(path)
    assert (nodes["QAttention"], nodes["MultiHeadAttention"], nodes["MatMul"]) == (2, 1, 1)
    assert relative_error(*both(model, path, make_batch(16, 17))) < 0.08


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_an_outlier_key_channel_does_not_harm_the_graph_for_single_texts(path, factor):
    model = make_model("bert")
    attention = model.bert.encoder.layer[-1].attention.self
    with torch.no_grad():
        for layer, scale in ((attention.key, factor), (attention.query, 1 / factor)):
            layer.weight[0] *= scale
            layer.bias[0] *= scale
    Exporter(model).write(path, replace(round_weights(model), single_texts=True))
    assert relative_error(*both(model, path, make_batch(16, 17))) < 0.08
