"""Static activation ranges: how they are chosen and written. Training with them is tested in tests/inc."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_batch, make_model, run_onnx
from torch import nn

import recipes
from recipes import InputError
from recipes.quantize.ranges import Histogram
from recipes.runtime import Exporter
from recipes.tensor import Grid, round_weights


def best_range(values, weights=None):
    histogram = Histogram()
    histogram.add(values, torch.ones_like(values) if weights is None else weights)
    return histogram.best_range()


@given(st.floats(1e-3, 1e3), st.floats(1e-3, 1e3))
def test_a_range_covers_both_signs(below, above):
    low, high = best_range(torch.tensor([-below, above]))
    step = (high - low) / 255
    assert below - step <= -low <= 1.1 * below + step and above - step <= high <= 1.1 * above + step


def test_an_outlier_is_clipped_only_if_the_output_ignores_it():
    values = torch.cat([torch.linspace(-2, 1, 1000), torch.tensor([-500.0])])
    assert best_range(values)[0] < -450
    assert best_range(values, torch.cat([torch.ones(1000), torch.tensor([1e-12])])) == pytest.approx((-2, 1), rel=0.1)


def test_a_histogram_takes_any_shapes_and_does_not_grow():
    histogram, whole, generator = Histogram(), Histogram(), torch.Generator().manual_seed(0)
    before = {name: value.shape for name, value in vars(histogram).items()}
    parts = [torch.randn(3, length, 8, generator=generator, requires_grad=True) for length in range(1, 30)]
    for part in parts:
        histogram.add(part, part.square())
    whole.add(torch.cat(parts, 1), torch.cat(parts, 1).square())
    assert {name: value.shape for name, value in vars(histogram).items()} == before
    assert not histogram.weights.requires_grad
    torch.testing.assert_close(histogram.weights, whole.weights)


def test_zeros_get_a_usable_range_and_nan_is_refused():
    low, high = best_range(torch.zeros(5))
    assert low < 0 < high
    with pytest.raises(InputError, match="not finite"):
        best_range(torch.tensor([1.0, torch.nan]))


@pytest.mark.parametrize(("kind", "single_texts"), [("bert", False), ("distilbert", True)])
def test_the_file_rounds_as_fake_quantization_does(kind, single_texts, tmp_path):
    model, batch, grids = make_model(kind), make_batch(64, 9), (Grid(0.03, 120), Grid(0.025, 135))
    plan = round_weights(model)
    linears = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    plan = replace(plan, activations=dict.fromkeys(linears.keys() & plan.weights, grids), single_texts=single_texts)
    exporter = Exporter(model)
    found = run_onnx(exporter.write(tmp_path / "model.onnx", plan), batch)

    for name, weight in plan.weights.items():
        model.get_parameter(name).data = weight.dequantize()
    for name in plan.activations:
        linears[name].register_forward_pre_hook(
            lambda _, x: torch.fake_quantize_per_tensor_affine(*x, *grids[0], 0, 255)
        )
        linears[name].register_forward_hook(lambda _, x, y: torch.fake_quantize_per_tensor_affine(y, *grids[1], 0, 255))
    with torch.no_grad():
        expected = model(**{name: torch.from_numpy(batch[name]) for name in exporter.inputs}).logits
    assert np.isclose(found, expected, atol=1e-5).all(axis=1).mean() > 0.9


def test_outside_its_environment_the_recipe_says_how_to_get_there(tmp_path):
    with pytest.raises(InputError, match="make setup-inc"):
        recipes.train_quantized("any/model", "sample", tmp_path)
