"""The parts of gradual pruning, against hand arithmetic and dense PyTorch."""

import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import LAYERS, make_model
from torch import nn

import recipes
from recipes import InputError
from recipes.prune import GradualPruning, cubic_density, encoder_density, encoder_layers, keep_top
from recipes.prune.sparse_product import SparseMaskedLinear
from recipes.training import training_arguments

SCORES = {"loud": torch.tensor([[9.0, 8.0], [7.0, 6.0]]), "quiet": torch.tensor([[1.0, 4.0], [3.0, 2.0]])}


def counts(masks):
    return [int(mask.sum()) for mask in masks.values()]


def test_a_global_threshold_can_empty_a_matrix_and_a_floor_prevents_it():
    assert counts(keep_top(SCORES, 0.5)) == [4, 0]
    assert counts(keep_top(SCORES, 0.5, scope="layer")) == [2, 2]
    floored = keep_top(SCORES, 0.5, floor=0.5)
    assert floored["loud"].tolist() == [[True, True], [True, False]]
    assert floored["quiet"].tolist() == [[False, True], [False, False]]


@given(st.lists(st.lists(st.integers(-3, 3), min_size=1, max_size=30), min_size=1, max_size=4), st.floats(0, 1))
def test_exactly_the_share_asked_for_stays_even_among_ties(values, density):
    scores = {str(i): torch.tensor(part, dtype=torch.float32) for i, part in enumerate(values)}
    keep, flat = torch.cat(list(keep_top(scores, density).values())), torch.cat(list(scores.values()))
    assert keep.sum() == round(density * len(flat))
    assert min(flat[keep].tolist(), default=4) >= max(flat[~keep].tolist(), default=-4)


def test_the_cubic_schedule():
    assert [cubic_density(t, 1, 0.2) for t in (-1, 0, 0.5, 1, 2)] == pytest.approx([1, 1, 0.3, 0.2, 0.2])


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "electra", "mpnet"])
def test_the_encoder_is_six_matrices_a_block_and_no_head(kind):
    assert len(encoder_layers(make_model(kind))) == 6 * LAYERS


def test_a_model_with_nothing_to_prune_or_with_tied_matrices_is_refused():
    with pytest.raises(InputError, match="no blocks"):
        encoder_layers(nn.Linear(2, 2))
    model = make_model("bert")
    first, second = (block.output.dense for block in model.bert.encoder.layer)
    second.weight = first.weight
    with pytest.raises(InputError, match="shares its weight"):
        encoder_layers(model)


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 63, 64, 300]), st.sampled_from([0, 0.05, 0.2, 0.9]))
def test_a_masked_layer_has_the_gradients_of_the_paper(outputs, inputs, tokens, density):
    """Sanh et al.: dL/dW = dL/dW' * M and dL/dS = dL/dW' * W, with W' = W * M. Few entries take the sparse product."""
    torch.manual_seed(tokens)
    plain = nn.Linear(inputs, outputs)
    plain.weight.data *= torch.rand(outputs, inputs) < density
    present, weight = plain.weight != 0, plain.weight.detach().clone()
    masked = SparseMaskedLinear(copy.deepcopy(plain), weight.abs())
    masked.keep.copy_(torch.rand(len(masked.keep)) < 0.5)
    plain.weight.data[present] *= masked.keep
    x, target = torch.randn(1, tokens, inputs, requires_grad=True), torch.randn(1, tokens, outputs)

    for_x, for_weight = torch.autograd.grad((plain(x) * target).sum(), [x, plain.weight])
    found = torch.autograd.grad((masked(x) * target).sum(), [x, masked.values, masked.scores])
    expected = for_x, for_weight[present] * masked.keep, (for_weight * weight)[present]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(masked(x), plain(x))


@pytest.mark.parametrize(("method", "survivor"), [("magnitude", 0), ("movement", 1)])
def test_movement_keeps_the_small_weight_that_grows_and_magnitude_the_large_one_that_shrinks(method, survivor):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(2, 1, bias=False)])})
    model.blocks[0].weight.data = torch.tensor([[1.0, 0.5]])
    pruning = GradualPruning(model, 0.5, method=method)
    optimizer = pruning.optimizer(1e-3, score_rate=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        (model.blocks[0](torch.eye(2))[:, 0] - torch.tensor([0.0, 2.0])).square().sum().backward()
        optimizer.step()
    pruning.finish()
    assert model.blocks[0].weight[0].nonzero().tolist() == [[survivor]]


def test_what_is_left_is_an_ordinary_model_with_plain_zeros():
    model = make_model("bert")
    names = set(model.state_dict())
    GradualPruning(model, 0.25, method="magnitude").finish()
    assert set(model.state_dict()) == names and encoder_density(model) == 0.25
    assert not any(layer.weight[layer.weight == 0].signbit().any() for layer in encoder_layers(model).values())


@pytest.mark.parametrize("wrong", [{"density": 6}, {"density": 0}, {"scope": "per_layer"}, {"floor": 2}])
def test_a_wrong_target_is_refused_before_the_model_is_changed(wrong):
    model = make_model("bert")
    with pytest.raises(InputError, match=next(iter(wrong))):
        GradualPruning(model, **{"density": 0.1} | wrong)
    assert encoder_density(model) == 1


def test_frozen_layers_stay_frozen_in_any_float_type():
    model = make_model("bert").bfloat16()
    model.bert.encoder.layer[0].requires_grad_(False)
    before = {name: p.requires_grad for name, p in model.named_parameters()}
    pruning = GradualPruning(model, 0.25, method="magnitude")
    assert not any(p.requires_grad for p in model.bert.encoder.layer[0].parameters())
    pruning.finish()
    assert {name: p.requires_grad for name, p in model.named_parameters()} == before


def test_a_model_is_not_saved_halfway(tmp_path):
    model = make_model("bert")
    GradualPruning(model, 0.25)
    with pytest.raises(InputError, match=r"still being pruned.*finish\(\)"):
        recipes.save(model, tmp_path / "model.h5")


@pytest.mark.parametrize(
    ("settings", "cause"), [({"load_best_model_at_end": True}, "Turn it off"), ({}, "optimizers=")]
)
def test_trainer_settings_that_would_quietly_undo_the_method_are_refused(settings, cause, tmp_path):
    model, rows = make_model("bert"), [{"input_ids": [5, 6], "labels": 0}]
    pruning = GradualPruning(model, 0.25)
    trainer = transformers.Trainer(model, training_arguments(tmp_path, **settings), None, rows, callbacks=[pruning])
    with pytest.raises(InputError, match=cause):
        trainer.train()
