"""A quantizer's result as a state, as a model file and as a graph."""

import copy
import io
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from test_quantizers import KINDS, X, each_kind, network, same, state, train
from tiny import both, make_batch, relative_error
from torch import nn

import recipes
from recipes import InputError
from recipes.measure import Predictor
from recipes.models import Checkpoint
from recipes.quantize import (
    LSQ,
    BaseQuantizer,
    DiffQuantizer,
    UniformQuantizer,
    distil_quantized,
    restore_quantized_state,
)
from recipes.tensor import quantize_symmetric, quantized_weights
from recipes.training import Examples, training_arguments
from recipes.training.finetune import encode_labelled

FIXTURES = Path(__file__).with_name("fixtures")


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def scatter_bits(quantizer):
    for parameter in quantizer.parameters():
        parameter.data.normal_(0, 3, generator=torch.Generator().manual_seed(0))
    return quantizer


@each_kind
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("float16", [True, False])
def test_a_restored_model_gives_the_same_outputs_with_or_without_a_quantizer(attach, packed, float16):
    model, plain, other = network(), network(1).eval(), network(2).eval()
    quantizer = attach(model, float16=float16)
    expected = train(model, quantizer, 10, penalty=1)(X)
    saved = through_a_file(quantizer.get_quantized_state(packed, torch_pack=True))
    restore_quantized_state(plain, saved)
    second = attach(other)
    second.restore_quantized_state(saved)
    same(plain(X), expected)
    same(other(X), expected)
    assert second.quantize() is False and plain[1].num_batches_tracked == 10
    second.unquantize()
    same(other(X), expected)
    train(other, second)


@given(st.integers(1, 50), st.integers(0, 60), st.integers(1, 16), st.sampled_from([None, 0.0, 0.3, -7.0]))
def test_any_size_width_or_constant_packs_and_reloads_finite_and_right(count, group_size, bits, constant):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    values = values if constant is None else torch.full_like(values, constant)
    mixed = partial(DiffQuantizer, group_size=group_size, min_bits=1, max_bits=16)
    for attach in (partial(UniformQuantizer, bits=bits), partial(LSQ, bits=bits), mixed):
        model, other = (nn.ParameterList([tensor.clone()]) for tensor in (values, values + 1))
        quantizer = attach(model, min_size=0)
        quantizer = scatter_bits(quantizer) if attach is mixed else quantizer
        restore_quantized_state(other, quantizer.get_quantized_state())
        quantizer.quantize()
        same(other[0], model[0])
        assert other[0].isfinite().all() and (constant is None or torch.allclose(other[0], values))


@each_kind
def test_pruning_survives(attach):
    model, kept = network(), X.repeat(8, 1) > 1
    model[0].weight.data *= kept
    attach(model).quantize()
    assert not model[0].weight[~kept].any() and model[0].weight[kept].any()


@each_kind
@pytest.mark.parametrize("detect_bound", [True, False])
def test_a_shared_weight_is_restored_into_a_tied_or_an_untied_model(attach, detect_bound):
    tied, other, untied = (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).eval() for _ in range(3))
    tied[1].weight, other[1].weight = tied[0].weight, other[0].weight
    quantizer = attach(tied, detect_bound=detect_bound)
    expected, saved = train(tied, quantizer)(X), quantizer.get_quantized_state()
    assert ("1.weight" in saved["tensors"]) is not detect_bound
    for model in (other, untied):
        restore_quantized_state(model, saved)
        same(model(X), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["tensors"].pop("4.bias"), "the state lacks 4.bias"),
        (lambda s: s["tensors"].update(extra=X), "model lacks extra"),
        (lambda s: s["tensors"].update({"4.bias": X}), r"4.bias is \(16, 64\)"),
        (lambda s: s["tensors"].update({"4.bias": torch.arange(2)}), "int64"),
        (lambda s: s["tensors"]["3.weight"].update(packed=torch.zeros(3, dtype=torch.uint8)), "damaged"),
        (lambda s: s["tensors"]["3.weight"].pop("scale"), "damaged"),
        (lambda s: s.update(format=2), "Upgrade"),
        (lambda s: s.pop("format"), "no quantized state"),
    ],
)
@pytest.mark.parametrize("attached", [True, False])
def test_a_state_that_does_not_fit_is_refused_before_anything_changes(spoil, message, attached):
    saved, model = scatter_bits(DiffQuantizer(network(), 8)).get_quantized_state(), network(1)
    if attached:
        LSQ(model).quantize()
    before = state(model)
    spoil(saved)
    with pytest.raises(InputError, match=message):
        restore_quantized_state(model, saved)
    same(state(model), before)


def test_a_state_is_a_snapshot():
    model = network()
    quantizer = UniformQuantizer(model)
    saved = quantizer.get_quantized_state(packed=False)
    before = copy.deepcopy(saved["tensors"])
    train(model, quantizer)
    same(saved["tensors"], before)


class Cubes(BaseQuantizer):
    def encode(self, weight, name):
        return quantize_symmetric(weight.sign() * weight.abs() ** (1 / 3), 4, per_channel=True)

    def decode(self, quantized):
        return quantized.dequantize() ** 3


class Flipped(BaseQuantizer):
    def encode(self, weight, name):
        return quantize_symmetric(weight.flip(0), 4)

    def decode(self, quantized):
        return quantized.dequantize().flip(0)


def test_a_non_uniform_method_is_restored_without_its_class():
    model, other = network(), network(1).eval()
    quantizer = Cubes(model)
    expected = train(model, quantizer)(X)
    restore_quantized_state(other, through_a_file(quantizer.get_quantized_state()))
    same(other(X), expected)


def test_a_method_that_no_table_describes_is_restored_by_its_class():
    model, other = network().eval(), network(1).eval()
    saved = Flipped(model).get_quantized_state()
    with pytest.raises(InputError, match="Attach that quantizer"):
        restore_quantized_state(other, saved)
    Flipped(other).restore_quantized_state(saved)
    same(other(X), model(X))


def test_codes_wider_than_a_method_declares_are_refused():
    class Boastful(BaseQuantizer):
        def encode(self, weight, name):
            return replace(quantize_symmetric(weight, 8), bits=2)

    with pytest.raises(InputError, match="don't fit in bits=2"):
        Boastful(network()).true_model_size()


@pytest.mark.parametrize(
    "attach",
    [
        *KINDS.values(),
        partial(UniformQuantizer, bits=1),
        partial(UniformQuantizer, bits=16),
        partial(LSQ, bits=1, float16=True),
        lambda model: scatter_bits(DiffQuantizer(model, 8, min_bits=1)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_and_load_keep_the_codes_and_leave_the_quantizer_attached(attach, dtype, tmp_path):
    model = network().to(dtype).eval()
    quantizer = attach(model)
    before, expected = state(model), model(X.to(dtype))
    path = recipes.save(model, tmp_path / "model.h5")
    same(state(model), before)
    same(model(X.to(dtype)), expected)
    for into in (network(1), model):
        loaded = recipes.load(path, into=into)
        same(loaded(X.to(dtype)), expected)
    found, wanted = quantized_weights(loaded), quantized_weights(model)
    assert set(found) == {"0.weight", "3.weight"}
    for name in found:
        same(vars(found[name]), vars(wanted[name]))
    assert sum(row.bytes for row in recipes.storage.describe(path)) < 1.4 * 2**20 * quantizer.true_model_size()


def test_files_of_format_1_with_several_bit_widths_have_the_values_that_they_had():
    expected = [[-1, -1, 2, 2], [-1, 0, 1, 2], [-1, -0.2, 0.4, 1.4]]  # 1, 2 and 4 bits
    layer = nn.Linear(4, 3, bias=False)
    assert torch.allclose(recipes.load(FIXTURES / "model-format-1-grids.h5", layer).weight, torch.tensor(expected))
    restore_quantized_state(layer, torch.load(FIXTURES / "state-format-1.pth", weights_only=True))
    assert torch.allclose(layer.weight, torch.tensor(expected))


@pytest.mark.parametrize("attach", [partial(LSQ, bits=4), partial(DiffQuantizer, group_size=8)], ids=["lsq", "diffq"])
def test_the_graph_of_a_quantized_model_is_exact_in_float_and_near_in_int8(attach, model, tmp_path):
    scatter_bits(attach(model, min_size=0.001)) if attach.func is DiffQuantizer else attach(model, min_size=0.001)
    for int8, tolerance in ((False, 1e-5), (True, 0.1)):
        written = recipes.export_onnx(model, tmp_path / "model.onnx", int8)
        assert written.writer == "direct" and relative_error(*both(model, written, make_batch(3, 9))) < tolerance


@each_kind
def test_a_stock_trainer_trains_evaluates_and_resumes_with_a_quantizer(attach, trained, tokenizer, sample, tmp_path):
    def run(**options):
        model = recipes.models.load_checkpoint(trained).model
        quantizer, rows = attach(model, min_size=0.001), sample["train"].select(range(16))
        quantizer.no_optimizer()
        encoded = encode_labelled(rows, recipes.tasks.find_task(model.config, rows), tokenizer, 32)
        arguments = training_arguments(tmp_path, max_steps=4, save_strategy="steps", save_steps=2, eval_steps=2)
        arguments.eval_strategy = "steps"
        before = state(model)
        transformers.Trainer(model, arguments, None, encoded, encoded, tokenizer).train(**options)
        assert not any(torch.equal(before[n], p) for n, p in model.named_parameters() if n.endswith("_learned"))
        return model.eval()

    first, resumed = run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(state(resumed), state(first))
    loaded = recipes.load(recipes.save(first, tmp_path / "model.h5"))
    assert {n: w.bits for n, w in quantized_weights(loaded).items()} == {
        n: w.bits for n, w in quantized_weights(first).items()
    }


def test_distilling_with_a_penalty_sheds_bits_and_keeps_the_predictions(model, tokenizer, sample):
    dense, student = Checkpoint("tiny", model, tokenizer), copy.deepcopy(model)
    quantizer, examples = DiffQuantizer(student, 32, min_size=0.001), Examples.of(dense, sample["train"])
    before = quantizer.true_model_size()
    distil_quantized(quantizer, model, examples, 60, penalty=1, quantizer_rate=0.1)
    original, rows = Predictor.of(dense, sample["train"]), sample["train"]
    assert quantizer.true_model_size() < 0.65 * before
    assert original.task.agreement(original.using(student).predict(rows), original.predict(rows)) > 0.97
    with pytest.raises(InputError, match="learns no bits"):
        distil_quantized(LSQ(student), model, examples, penalty=1)


@each_kind
def test_a_part_of_a_model_is_saved_quantized_and_copied_as_the_error_advises(attach, tmp_path):
    model = nn.Sequential(network(), nn.Linear(2, 2)).eval()
    quantizer = attach(model)
    expected, before = model[0](X), state(model)
    same(recipes.load(recipes.save(model[0], tmp_path / "part.h5"), into=network(1))(X), expected)
    same(state(model), before)
    with pytest.raises(InputError, match="plain_model"):
        attach(copy.deepcopy(model[0]))
    with quantizer.plain_model():
        part = copy.deepcopy(model[0])
    attach(part)


@pytest.mark.parametrize("options", [{"min_bits": 1}, {"param": "noise", "extra_bits": 1}, {"group_size": 0}])
def test_a_restored_diffq_has_the_bits_of_the_state(options):
    first, second = (DiffQuantizer(network(seed), **{"group_size": 7} | options) for seed in range(2))
    second.restore_quantized_state(scatter_bits(first).get_quantized_state())
    same(second.bits(), first.bits())
    assert second.model_size().item() == pytest.approx(first.model_size().item(), rel=0.1)


def test_a_restored_lsq_has_the_steps_of_the_state():
    first, second = LSQ(network(), 16), LSQ(network(1), 16)
    for parameter in first.parameters():
        parameter.data.fill_(-6)
    second.restore_quantized_state(first.get_quantized_state())
    torch.testing.assert_close(second.parameters(), first.parameters())
