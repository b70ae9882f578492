"""GPTQ: of one matrix, and of a whole model."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import amplify, both, make_batch, make_model, relative_error

import recipes
from recipes import InputError
from recipes.models.shapes import require_encoder
from recipes.prune import measure_curvature
from recipes.prune.encoder import collect_statistics
from recipes.quantize import smoothing_scales
from recipes.quantize.gptq import two_sided_gptq
from recipes.quantize.post_training import GPTQQuantizer, fine_tune_scales, gptq, round_to_nearest
from recipes.runtime.stored_codes import store_scales, stored_scales
from recipes.tensor import quantized_weights
from recipes.training.augmentation import DataAugmentation
from recipes.training.cached_teacher import Teacher
from recipes.training.calibration import Moments


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def correlated(size, seed=0):
    x = normal(size, size, seed=seed) / torch.arange(1, size + 1)
    return x @ x.T + 1e-3 * torch.eye(size)


def test_the_second_of_two_like_inputs_makes_up_for_the_first():
    assert gptq(torch.tensor([[0.4, 0.4]]), torch.tensor([[1.01, 1], [1, 1]]), 1).tolist() == [[0, 1]]


@given(st.integers(1, 9), st.integers(1, 300), st.floats(0.1, 4))
def test_with_unrelated_inputs_it_rounds_to_nearest(rows, columns, step):
    weight = normal(rows, columns)
    assert torch.equal(gptq(weight, torch.diag(torch.arange(1.0, columns + 1)), step), (weight / step).round().char())


@pytest.mark.parametrize("columns", [5, 140])
def test_the_codes_are_those_of_the_papers_update(columns):
    weight, covariance = normal(6, columns), correlated(columns) + 0.01 * torch.eye(columns)
    left, inverse, expected = weight.double() / 0.5, covariance.double().inverse(), torch.zeros(6, columns)
    for j in covariance.diagonal().argsort(descending=True):
        expected[:, j] = left[:, j].round()
        left -= torch.outer((left[:, j] - expected[:, j]) / inverse[j, j], inverse[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert (gptq(weight, covariance, 0.5) == expected).float().mean() > 0.97  # a near tie may fall the other way


@pytest.mark.parametrize(
    ("covariance", "step", "message"),
    [(torch.eye(2), 1, "doesn't fit"), (torch.eye(3), 0, "positive step"), (torch.ones(3, 3), 1, "positive definite")],
)
def test_bad_arguments_are_named(covariance, step, message):
    with pytest.raises(InputError, match=message):
        gptq(torch.ones(4, 3), covariance, step)


def test_passing_errors_between_rows_beats_passing_them_along_rows_at_the_same_steps():
    weight, inputs, outputs = normal(80, 60), correlated(60), correlated(80, seed=1)
    codes, steps = two_sided_gptq(weight, inputs, outputs, 1e-4)
    errors = [weight - each * steps[:, None] for each in (codes, gptq(weight, inputs, steps))]
    ours, along_rows = (torch.trace(outputs @ error @ inputs @ error.T) for error in errors)
    assert ours < along_rows / 2


@pytest.fixture(scope="module")
def texts(tokenizer, sample):
    return [np.array([ids, [0] * len(ids)], np.int32) for ids in tokenizer(sample["train"][:]["text"])["input_ids"]]


@pytest.fixture
def batches(model, texts, tokenizer):
    return DataAugmentation(texts, require_encoder(model), tokenizer.all_special_ids).batches()


@pytest.fixture
def quantizer(model, batches, texts):
    return GPTQQuantizer(model, islice(batches, 8), texts)


@pytest.fixture
def teacher(model, batches):
    statistics = collect_statistics(model, list(islice(batches, 2)))
    teacher = Teacher(model, batches, statistics, memory=1e8)
    for _ in range(2):
        teacher.prepare(0)  # one batch each time
    return teacher


@pytest.fixture
def error(model, tokenizer, sample):
    feed = tokenizer(sample["validation"][:]["text"], padding=True, return_tensors="pt")
    expected = model(**feed).logits.detach()
    return lambda other: relative_error(other(**feed).logits.detach(), expected)


def size(model, folder):
    return sum(row.bytes for row in recipes.storage.describe(recipes.save(model, folder / "model.h5")))


def test_it_is_smaller_and_closer_than_rounding_to_nearest(model, quantizer, error, tmp_path):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    ours, nearest = quantizer.at(8), round_to_nearest(model, 1)
    assert size(ours, tmp_path) < size(nearest, tmp_path) and error(ours) < error(nearest) / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_larger_step_size_is_smaller_and_further_and_the_file_loses_nothing(quantizer, error, tmp_path):
    models = [quantizer.at(step_size) for step_size in (1, 64, 256)]
    sizes, errors = [size(each, tmp_path) for each in models], [error(each) for each in models]
    assert sizes[0] > sizes[1] > sizes[2] and errors[0] < errors[1] < errors[2]
    loaded = recipes.load(tmp_path / "model.h5")
    torch.testing.assert_close(loaded.state_dict(), models[-1].state_dict(), rtol=0, atol=0)


def test_a_model_whose_layers_are_all_too_narrow_for_codes_still_has_its_tables_quantized(texts, tokenizer, tmp_path):
    model = make_model("bert", hidden_size=8, intermediate_size=8)
    batches = DataAugmentation(texts, require_encoder(model), tokenizer.all_special_ids).batches()
    quantizer = GPTQQuantizer(model, islice(batches, 2), texts)
    fine, coarse = quantizer.at(0.1), quantizer.at(1)
    assert not quantizer.layers and size(coarse, tmp_path) < size(fine, tmp_path)
    before, after = (each.get_input_embeddings().weight.detach() for each in (model, fine))
    assert 0 < (after - before).norm() < 0.2 * before.norm()


def test_a_word_that_the_text_lacks_keeps_its_vector(batches, texts, model):
    unseen = np.setdiff1d(np.arange(5, model.config.vocab_size), np.concatenate([text[0] for text in texts]))
    rounded = GPTQQuantizer(model, islice(batches, 4), texts).at(0.1)
    before, after = (each.get_input_embeddings().weight.detach()[unseen] for each in (model, rounded))
    assert (
        len(unseen) > 100 and (torch.cdist(after, before).argmin(1) == torch.arange(len(unseen))).float().mean() > 0.9
    )


@pytest.mark.parametrize("name", ["intermediate.dense", "output.dense", "attention.self.value"])
def test_a_layer_of_zeros_is_rounded_to_finite_values(batches, texts, model, name):
    for parameter in model.bert.encoder.layer[0].get_submodule(name).parameters():
        parameter.detach().zero_()
    for rounded in (GPTQQuantizer(model, islice(batches, 2), texts).at(1), round_to_nearest(model, 1)):
        assert all(parameter.isfinite().all() for parameter in rounded.parameters())
        assert not rounded.bert.encoder.layer[0].get_submodule(name).weight.any()


def test_fine_tuning_the_scales_keeps_the_codes_and_comes_closer(teacher, model, error, monkeypatch):
    monkeypatch.setattr("recipes.training.cached_teacher.MOST_STEPS", 40)
    rounded = round_to_nearest(model, 3)
    codes, before = quantized_weights(rounded), error(rounded)
    fine_tune_scales(rounded, teacher, 1e6)
    after = quantized_weights(rounded)
    assert codes.keys() == after.keys() and all(torch.equal(codes[name].codes, after[name].codes) for name in codes)
    assert error(rounded) < 0.9 * before


def test_smoothquant_scales_survive_the_file_and_save_the_export_from_an_outlier_channel(model, tmp_path):
    amplify(model)
    batch = make_batch(16, 12)
    plain = relative_error(*both(model, recipes.export_onnx(model, tmp_path / "plain.onnx", int8=True), batch))
    store_scales(model, smoothing_scales(model, [batch]))
    loaded = recipes.load(recipes.save(model, tmp_path / "model.h5"))
    assert relative_error(*both(model, recipes.export_onnx(loaded, tmp_path / "a.onnx", int8=True), batch)) < plain / 3


@pytest.mark.parametrize("stored", ["kk", "K" * 32, 7, None])
def test_stored_smoothquant_scales_that_do_not_fit_are_ignored(stored):
    model = make_model("bert")
    model.config.smoothing = {"bert.pooler.dense.weight": stored, "classifier.weight": "jkl" + "k" * 29, "gone": "k"}
    assert {name: x[:3].tolist() for name, x in stored_scales(model).items()} == {"classifier.weight": [0.5, 1, 2]}


def test_an_eight_bit_step_uses_all_of_int8_and_a_smaller_one_is_refused():
    weight, covariance = normal(8, 64), torch.eye(64)
    step = weight.abs().amax(1) / 127
    nearest = (weight / step[:, None]).round().char()
    assert torch.equal(gptq(weight, covariance, step), nearest)
    assert torch.equal(gptq(weight, covariance, step, largest_code=np.int64(7)), nearest.clamp(-7, 7))
    with pytest.raises(InputError, match="needs codes up to 254"):
        gptq(weight, covariance, step / 2)
    with pytest.raises(InputError, match="not finite"):
        gptq(weight / 0, covariance, step)
    for wrong in (0, 128, "7", True):
        with pytest.raises(InputError, match="largest_code"):
            gptq(weight, covariance, step, largest_code=wrong)


def test_inputs_that_hardly_vary_still_get_their_covariance():
    moments, x = Moments(8, 1), 100 + 0.01 * normal(400, 8)
    for batch in x.split(100):
        moments.add(batch, torch.ones(100, 1))
    torch.testing.assert_close(moments.covariance(), x.double().T.cov(correction=0).float(), rtol=0, atol=1e-7)
    torch.testing.assert_close(moments.mean(), x.mean(0))


def test_gradients_that_are_not_finite_are_refused(model, batches, texts):
    batch = {name: torch.from_numpy(value) for name, value in make_batch(4, 12).items()}
    model.bert.pooler.dense.bias.detach()[0] = torch.nan
    with pytest.raises(InputError, match="gradients are not finite"):
        GPTQQuantizer(model, islice(batches, 1), texts)
    with pytest.raises(InputError, match="gradients are not finite"):
        measure_curvature(model, [batch])
