import copy

import numpy as np
import pytest
import torch
from tiny import make_batch, make_model

from recipes import InputError, machine
from recipes.measure import Predictor
from recipes.models import load_checkpoint
from recipes.prune import (
    GradualPruning,
    encoder_density,
    encoder_layers,
    measure_curvature,
    prune_model,
    prune_second_order,
)
from recipes.training import DistillationTrainer, Examples, training_arguments
from recipes.training.distillation import distillation_loss, logit_loss, task_logits

QUICK = {"steps": 8, "calibration_tokens": 500, "batch_size": 8}


def logit_error(checkpoint, model, rows):
    original = Predictor.of(checkpoint, rows)
    return np.abs(original.using(model).predict(rows) - original.predict(rows)).mean()


def by_magnitude(model, density):
    model = copy.deepcopy(model)
    GradualPruning(model, density, method="magnitude").finish()
    return model.eval()


def test_the_second_order_step_is_far_closer_to_the_original_than_magnitude(trained, sample):
    dense, rows = load_checkpoint(trained), sample["validation"]
    pruned = prune_model(dense, sample, 0.1, steps=0).model
    assert encoder_density(pruned) == pytest.approx(0.1, abs=1e-4)
    assert logit_error(dense, pruned, rows) < logit_error(dense, by_magnitude(dense.model, 0.1), rows) / 4


def test_with_enough_rounds_the_refit_is_the_least_squares_solution(trained, sample):
    dense = load_checkpoint(trained)
    model = copy.deepcopy(dense.model)
    curvature = measure_curvature(model, Examples.of(dense, sample["train"]).sample(2000))
    prune_second_order(model, curvature, 0.3, scope="layer", rounds=200)
    name = "bert.encoder.layer.0.attention.self.value"
    g, h = (f.units[:, None] * (f.basis * f.values) @ f.basis.T * f.units for f in curvature[name][:2])
    hessian = torch.kron(g.double().contiguous(), h.double().contiguous())
    before, found = (m.get_submodule(name).weight.detach().double().flatten() for m in (dense.model, model))
    kept = found != 0
    exact = torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ before)
    assert (found[kept] - exact).norm() < 0.01 * exact.norm() < (before[kept] - exact).norm() / 5


def test_padding_does_not_count_in_the_curvature():
    model = make_model("bert")
    batch = {name: torch.from_numpy(value) for name, value in make_batch(4, 12).items()}
    padded = {name: torch.nn.functional.pad(value, (0, 9)) for name, value in batch.items()}
    for plain, other in zip(*(measure_curvature(model, [b]).values() for b in (batch, padded)), strict=True):
        torch.testing.assert_close(plain.mean, other.mean, atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(plain.outputs.units, other.outputs.units, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("method", ["magnitude", "movement"])
def test_each_method_alone_reaches_the_density_and_beats_pruning_without_training(trained, sample, method):
    dense, rows = load_checkpoint(trained), sample["validation"]
    pruned = prune_model(dense, sample, 0.1, method=method, start=1, steps=60, learning_rate=3e-3).model
    assert encoder_density(pruned) == pytest.approx(0.1, abs=1e-4)
    assert logit_error(dense, pruned, rows) < logit_error(dense, by_magnitude(dense.model, 0.1), rows) / 2


def test_the_result_is_a_checkpoint_like_any_other_and_the_given_model_is_unchanged(model, tokenizer, sample, tmp_path):
    before = copy.deepcopy(model.state_dict())
    texts = sample["train"][:]["text"]  # no labels
    pruned = prune_model(
        model, texts, 0.2, method="movement", scope="layer", tokenizer=tokenizer, out=tmp_path / "m", **QUICK
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.requires_grad and p.grad is None for p in (*model.parameters(), *pruned.model.parameters()))
    reloaded = load_checkpoint(tmp_path / "m").model
    torch.testing.assert_close(reloaded.state_dict(), pruned.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(reloaded.get_input_embeddings().weight, model.get_input_embeddings().weight)
    for layer in encoder_layers(reloaded).values():
        assert (layer.weight != 0).float().mean() == pytest.approx(0.2, abs=1e-3)


def test_the_seed_decides_the_result(trained):
    first, again, other = (prune_model(trained, "sample", 0.2, seed=seed, **QUICK).model for seed in (0, 0, 1))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.classifier.weight, other.classifier.weight)


@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("distilbert", "QuestionAnswering", {}),
        ("roberta", "SequenceClassification", {"num_labels": 1}),
        ("modernbert", "SequenceClassification", {}),
        ("albert", "SequenceClassification", {}),
        ("deberta-v2", "SequenceClassification", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_families_and_tasks(kind, head, changes, tokenizer, sample):
    texts = sample["train"][:40]["text"]
    rows = [{"text": text, "text_pair": " ".join(texts[i : i + 6])} for i, text in enumerate(texts)]
    model = make_model(kind, head, **changes)
    pruned = prune_model(model, rows, 0.2, tokenizer=tokenizer, max_length=48, **QUICK).model
    assert type(pruned) is type(model) and encoder_density(pruned) == pytest.approx(0.2, abs=1e-3)


def test_training_in_bfloat16_gives_a_float32_model_close_to_that_of_float32_training(trained, sample, monkeypatch):
    pruned = []
    for features in ([], ["avx512_bf16"]):
        monkeypatch.setattr(machine, "cpu_features", features.copy)
        pruned.append(prune_model(trained, sample, 0.1, method="movement", **QUICK))
    full, half = pruned
    assert {p.dtype for p in half.model.parameters()} == {torch.float32}
    assert half.model.config._attn_implementation == "sdpa"
    assert encoder_density(half.model) == pytest.approx(0.1, abs=1e-3)
    assert 0 < logit_error(full, half.model, sample["validation"]) < 0.05


def test_the_distillation_losses_by_hand():
    teacher, student = torch.tensor([[2 * np.log(3), 0.0]]), torch.zeros(1, 2).double()  # at T = 2: 3/4 and 1/2
    assert logit_loss(student, teacher) == pytest.approx(4 * (0.75 * np.log(1.5) + 0.25 * np.log(0.5)))
    assert logit_loss(torch.tensor([[1.0]]), torch.tensor([[4.0]])) == 9
    mask = torch.tensor([[1, 0]])
    found, wanted = torch.tensor([[2.0, 2.0]]), torch.tensor([[1.0, 3.0]])  # an error of 1, and a variance of 2
    assert distillation_loss(student, student, [(found, wanted)], hidden_weight=1) == 0.5
    assert task_logits({"start_logits": torch.tensor([[0.0, 9.0]])}, ["start_logits"], mask)[0].argmax() == 0


def test_the_trainer_s_loss_is_the_distillation_loss_of_the_real_tokens_plus_the_penalty(tmp_path):
    student, teacher = make_model("bert"), make_model("bert")
    teacher.bert.encoder.layer[0].output.dense.weight.data *= 3
    batch = {name: torch.from_numpy(value) for name, value in make_batch(4, 12).items()}
    found, wanted = (each(**batch, output_hidden_states=True) for each in (student, teacher))
    real = batch["attention_mask"].bool()
    states = [(a[real], b[real]) for a, b in zip(found.hidden_states[1:], wanted.hidden_states[1:], strict=True)]
    expected = distillation_loss(found.logits, wanted.logits, states)
    arguments = training_arguments(tmp_path, bf16=False, use_cpu=True)
    trainer = DistillationTrainer(student, arguments, teacher=teacher, penalty=lambda: expected)
    assert not real.all() and expected > 0
    torch.testing.assert_close(trainer.compute_loss(student, batch), 2 * expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 6}, "for 6%, pass 0.06"),
        ({"density": 0.2, "start": 0.1, "method": "movement"}, "start=0.1 is outside"),
        ({"method": "movment"}, "Did you mean 'movement'"),
        ({"scope": "local"}, "Unknown scope"),
        ({"floor": 2}, "floor=2"),
        ({"steps": -1}, "steps=-1"),
        ({"start": 1}, "Leave it out"),
        ({"steps": 0, "method": "magnitude"}, "during training"),
        ({"hidden_weight": -1}, "hidden_weight=-1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_loads(options, message):
    with pytest.raises(InputError, match=message):
        prune_model("no-such-model", "sample", **options)


@pytest.mark.parametrize("changes", [{"head": "TokenClassification"}, {"problem_type": "multi_label_classification"}])
def test_a_task_that_distillation_has_no_loss_for_is_refused(changes, tokenizer):
    with pytest.raises(InputError, match="distillation takes only single-label classifiers"):
        prune_model(make_model("bert", **changes), "sample", 0.5, tokenizer=tokenizer)


def test_a_full_folder_or_a_model_that_is_sparser_already_is_refused(trained, model, tokenizer):
    with pytest.raises(InputError, match="not empty"):
        prune_model(trained, "sample", out=trained)
    with pytest.raises(InputError, match=r"5\.0% of its encoder left already"):
        prune_model(by_magnitude(model, 0.05), "sample", 0.1, tokenizer=tokenizer)


def test_labels_of_another_task_and_a_config_that_returns_tuples_do_no_harm(tokenizer, sample):
    model = make_model("bert", id2label={0: "ham", 1: "spam", 2: "other"}, return_dict=False)
    pruned = prune_model(model, sample, 0.2, tokenizer=tokenizer, **QUICK).model
    assert encoder_density(pruned) == pytest.approx(0.2, abs=1e-3)
