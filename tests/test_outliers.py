"""What a calibration set adds to an int8 plan: float channels, bias correction, GPTQ and exact rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from families import family_model
from tiny import both, make_batch, make_model, relative_error

import recipes
from recipes.models import input_names
from recipes.quantize import layer_sensitivity
from recipes.quantize.calibrated import input_scales, int8_plan, refined
from recipes.quantize.smoothquant import channel_statistics
from recipes.runtime import Exporter, count_operators
from recipes.runtime.stored_codes import store_scales, stored_scales
from recipes.tensor import Int8Plan, can_saturate, round_weights
from recipes.tensor.rounding import without_saturation

DOWN = "model.layers.0.mlp.Wo.weight"


def rows(model, count=16):
    batches = (make_batch(1, length, padded=False) for length in range(10, 10 + count))
    return [{name: batch[name] for name in input_names(model)} for batch in batches]


def error(model, plan, tmp_path):
    return relative_error(*both(model, Exporter(model).write(tmp_path / "model.onnx", plan), make_batch(32, 17, False)))


@pytest.fixture
def massive():
    """One neuron is 10,000 times the size of the rest, as in the real ModernBERT. The bias takes its effect back."""
    model = family_model("modernbert", "TokenClassification", num_hidden_layers=1, mlp_bias=True)
    with torch.no_grad():
        mlp = model.model.layers[0].mlp
        mlp.Wi.bias[[0, 64]], mlp.Wi.weight[[0, 64]] = 100, 0
        mlp.Wo.bias -= 100 * 100 * mlp.Wo.weight[:, 0]
    return model


@pytest.mark.parametrize("options", [{}, {"single_texts": True}, {"batch_invariant": True}, {"standard": True}])
def test_a_massive_activation_stays_in_float_and_its_layer_in_int8(massive, tmp_path, options):
    plan = int8_plan(massive, channel_statistics(massive, rows(massive)), Int8Plan(**options))
    assert (plan.input_scales[DOWN] == 0).nonzero().tolist() == [[0]] and DOWN in plan.weights
    plain = replace(Int8Plan(**options), weights=round_weights(massive).weights)
    assert error(massive, replace(plan, bias_corrections={}), tmp_path) < 0.05 < 0.5 < error(massive, plain, tmp_path)
    shifts = [layer_sensitivity(massive, each, rows(massive, 4))[DOWN] for each in (plan, plain)]
    assert shifts[0] < shifts[1] / 10


def test_a_float_channel_survives_the_config_of_a_file(massive, tmp_path):
    store_scales(massive, input_scales(massive, channel_statistics(massive, rows(massive))))
    loaded = recipes.load(recipes.save(massive, tmp_path / "model.h5"))
    assert stored_scales(loaded)[DOWN][0] == 0
    assert recipes.export_onnx(loaded, tmp_path / "model.onnx", int8=True).error < 0.05


def test_bias_correction_removes_the_error_that_a_large_mean_causes(tmp_path):
    model = family_model("modernbert", "TokenClassification", num_hidden_layers=1, norm_bias=True, classifier_bias=True)
    with torch.no_grad():
        model.model.final_norm.bias += 30
        model.head.dense.bias -= 30 * model.head.dense.weight.sum(1)
    plan = int8_plan(model, channel_statistics(model, rows(model)), Int8Plan(standard=True))
    assert error(model, plan, tmp_path) < error(model, replace(plan, bias_corrections={}), tmp_path) / 4


def test_debertas_table_of_positions_is_not_taken_for_text():
    model = family_model("deberta-v3")
    (batch,), query = rows(model, 1), model.deberta.encoder.layer[0].attention.self.query_proj
    with torch.no_grad():
        expected = model.deberta.embeddings(torch.from_numpy(batch["input_ids"]))[0].mean(0)
    names, seen = next(iter(channel_statistics(model, [batch]).items()))
    assert len(names) == 3 and model.get_parameter(names[0]) is query.weight
    torch.testing.assert_close(seen.mean, expected)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_a_refined_plan_is_closer_on_other_text_with_the_same_kernels(kind, tmp_path, tokenizer, sample):
    model, path = make_model(kind, "TokenClassification"), tmp_path / "model.onnx"
    texts = [tokenizer([text], return_tensors="np") for text in sample["train"][:100]["text"]]
    texts = [{name: text[name] for name in input_names(model)} for text in texts]
    other = tokenizer(sample["validation"][:]["text"], truncation=True, max_length=8, return_tensors="np", padding=True)
    exporter, plan = Exporter(model), int8_plan(model, channel_statistics(model, texts), Int8Plan())
    plans, errors, kernels = (plan, better := refined(model, plan, texts)), [], []
    for each in plans:
        errors.append(
            relative_error(*both(model, exporter.write(path, replace(each, weight_only=plan.weights)), other))
        )
        kernels.append(count_operators(exporter.write(path, each))["DynamicQuantizeMatMul"])
    assert errors[1] < 0.9 * errors[0] and kernels[0] == kernels[1]
    assert not any(can_saturate(w.codes) for name, w in better.weights.items() if name not in better.float_rows)


@pytest.mark.parametrize("seed", range(5))
def test_only_the_pairs_that_could_saturate_are_moved(seed):
    codes = torch.from_numpy(np.random.default_rng(seed).integers(-127, 128, (40, 7 + seed), dtype=np.int8))
    moved = without_saturation(codes)
    assert can_saturate(codes) and not can_saturate(moved) and without_saturation(moved).equal(moved)
    assert (moved != codes).float().mean() < 0.2 and (moved.abs() <= codes.abs()).all()
