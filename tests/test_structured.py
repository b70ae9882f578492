"""Structured pruning: models whose layers differ in size, and the steps that choose and fit them."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import both, make_batch, make_model, relative_error

import recipes
from recipes import InputError
from recipes.models import load_checkpoint
from recipes.models.shapes import Shape, require_encoder, shape_of
from recipes.prune.encoder import Latency, Ranking, allocate, collect_statistics, rank_sublayers, refit
from recipes.prune.structured import rank
from recipes.training import cached_teacher, packed
from recipes.training.augmentation import DataAugmentation
from recipes.training.calibration import Moments

UNEVEN = Shape(32, (3, 0, 1), (16, 48, 0))
NARROW = Shape(16, (2, 3, 0), (0, 32, 16))
FAMILIES = ["bert", "distilbert", "roberta"]


@pytest.fixture(autouse=True)
def in_float(monkeypatch):
    """Results are then the same on a CPU with bfloat16 and on one without."""
    monkeypatch.setattr(packed, "bfloat16_autocast", lambda: torch.autocast("cpu", enabled=False))


@pytest.fixture(scope="module")
def texts(tokenizer, sample):
    return [np.array([ids, [0] * len(ids)]) for ids in tokenizer(sample["train"][:]["text"])["input_ids"]]


def batches(model, texts, count=3):
    return list(itertools.islice(DataAugmentation(texts, require_encoder(model), range(5)).batches(512), count))


def pruned(model, texts, shape):
    found = collect_statistics(model, batches(model, texts))
    return refit(model, found, rank_sublayers(model, found), shape)


def logits(model, feed):
    with torch.no_grad():
        return model(**{name: torch.from_numpy(feed[name]) for name in ("input_ids", "attention_mask")})[0]


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_the_packed_pass_equals_transformers_and_the_graph_does_too(kind, head, texts, tmp_path):
    model = pruned(make_model(kind, head, num_hidden_layers=3), texts, NARROW if kind == "roberta" else UNEVEN)
    feed, encoder = make_batch(5, 11), require_encoder(model)
    real = feed["attention_mask"] == 1
    rows = [np.stack([ids[mask], 0 * ids[mask]]) for ids, mask in zip(feed["input_ids"], real, strict=True)]
    found = packed.forward(encoder, packed.Batch.of(rows, encoder.padding_index))[0].detach()
    expected = logits(model, feed)
    if head != "SequenceClassification":
        found = (found[:, 0] if head == "QuestionAnswering" else found)[real[:, : real.sum(1).max()]]
        expected = expected[real]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    file = recipes.export_onnx(model, tmp_path / "model.onnx")
    assert file.writer == "direct" and relative_error(*both(model, file.path, feed)) < 1e-4


@pytest.mark.slow
def test_uneven_layers_load_in_a_new_process_with_identical_logits(texts, tmp_path):
    ids, expected = torch.arange(5, 20)[None], {}
    for kind, shape in itertools.product(FAMILIES, (UNEVEN, NARROW)):
        model = pruned(make_model(kind, num_hidden_layers=3), texts, shape)
        recipes.save(model, tmp_path / (name := f"{kind}-{shape.width}.h5"))
        expected[name] = model(ids).logits.detach()
    code = (
        "import pathlib, torch, recipes; ids = torch.arange(5, 20)[None]; "
        "torch.save({p.name: recipes.load(p)(ids).logits.detach() for p in pathlib.Path().glob('*.h5')}, 'found.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_pruned_model_goes_through_save_pretrained_and_is_pruned_again(kind, texts, tokenizer, tmp_path):
    original = make_model(kind, num_hidden_layers=3)
    model, feed = pruned(original, texts, UNEVEN), make_batch(3, 9)
    model.save_pretrained(tmp_path)
    loaded = load_checkpoint(tmp_path, tokenizer).model
    assert shape_of(loaded) == UNEVEN and torch.equal(logits(loaded, feed), logits(model, feed))
    again = pruned(loaded, texts, shape := Shape(24, (1, 0, 1), (0, 16, 0)))
    assert shape_of(again) == shape and again.num_parameters() < model.num_parameters() < original.num_parameters()


def test_shapes_that_dont_fit_the_model_are_refused(texts, tokenizer, tmp_path):
    model = pruned(make_model("bert", num_hidden_layers=3), texts, UNEVEN)
    model.config.layer_shapes = [[1, -4]] * 3
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="layer_shapes doesn't fit"):
        load_checkpoint(tmp_path, tokenizer)


def test_keeping_everything_changes_nothing_and_leaves_the_original_alone(model, texts):
    feed = make_batch(8, 12)
    before = logits(model, feed)
    assert relative_error(logits(pruned(model, texts, shape_of(model)), feed), before) < 1e-3
    assert torch.equal(logits(model, feed), before)


def test_a_neuron_that_copies_another_goes_before_one_with_smaller_weights():
    x = torch.randn(4000, 18, generator=torch.Generator().manual_seed(0))
    x[:, 17] = x[:, 0] + 0.01 * x[:, 17]
    weight = torch.ones(3, 18)
    weight[:, [0, 17]] = 5
    ranking = rank(weight, torch.cov(x.T), 18)
    assert set(ranking.order[16:].tolist()) == {0, 17}
    assert ranking.losses[0] == pytest.approx(float((x @ weight.T).var(0).sum()), rel=1e-2)


def test_each_loss_is_that_of_a_least_squares_fit_from_the_heads_that_are_left():
    torch.manual_seed(0)
    x, weight = torch.randn(500, 12).double() @ torch.randn(12, 12).double(), torch.randn(5, 12).double()
    ranking, y = rank(weight, x.T @ x, 4), x @ weight.T
    for kept in (1, 2, 3):
        left = x.unflatten(1, (4, 3))[:, ranking.order[:kept]].flatten(1)
        residual = y - left @ torch.linalg.lstsq(left, y).solution
        assert ranking.losses[kept] == pytest.approx(float(residual.square().sum()))


@given(st.integers(0, 10_000), st.floats(0.2, 0.95), st.booleans())
def test_the_allocation_is_the_best_of_all_shapes_that_fit(seed, share, first_only):
    rng = np.random.default_rng(seed)
    rankings = [
        Ranking(torch.arange(2), dict(zip((2, 1, 0), [0, *rng.random(2).cumsum()], strict=True))) for _ in range(4)
    ]
    latency = Latency(rng.random(13) * [0.1, 0.01, 0.01, 0.01, 1, 0.1, 0.01, 1, 0.1, 1, 0.1, 1, 0.1], first_only)
    budget, losses = share * latency(Shape(8, (2, 2), (2, 2))), {}
    for sizes in itertools.product(range(3), repeat=4):
        if any(sizes[0::2]):
            losses[Shape(8, sizes[0::2], sizes[1::2])] = sum(r.losses[n] for r, n in zip(rankings, sizes, strict=True))
    safely = [loss for shape, loss in losses.items() if latency(shape) <= 0.998 * budget]
    if (found := allocate(rankings, latency, 8, budget)) is None:
        assert not safely
    else:
        assert latency(found[1]) <= 1.002 * budget and found[0] == pytest.approx(losses[found[1]])
        assert found[0] <= min(safely, default=np.inf) + 1e-9


def test_augmented_texts_keep_their_special_tokens_and_are_never_longer(model, texts):
    known, changed = {tuple(text[0]) for text in texts}, []
    for batch in batches(model, texts, 12):
        for rows, mask in zip(batch.rows, batch.mask, strict=True):
            ids = batch.ids[rows[mask]].tolist()
            assert ids[0] == 2 and ids[-1] == 3 and min(ids[1:-1]) > 4 and len(ids) <= max(map(len, known))
            changed.append(tuple(ids) not in known)
    assert 0.2 < np.mean(changed) < 0.9


def test_a_row_comes_with_its_label_once_and_again_after_starting_over(model, texts):
    augmentation = DataAugmentation(texts, require_encoder(model), range(5))
    augmentation.labels = np.eye(len(texts), dtype=np.float32)
    for _ in range(2):
        batches = itertools.islice(augmentation.batches(sum(text.shape[1] for text in texts)), 20)
        seen = torch.cat([batch.labels for batch in batches if batch.labels is not None]).nansum(0)
        assert seen.max() == 1 and seen.mean() > 0.9
        augmentation.start_over()


def test_distillation_brings_a_student_closer_on_new_text_within_the_memory_given(model, texts, monkeypatch):
    monkeypatch.setattr(cached_teacher, "MOST_STEPS", 80)
    stream, found = iter(batches(model, texts, 80)), collect_statistics(model, batches(model, texts))
    teacher = cached_teacher.Teacher(model, stream, found, memory=2e6)
    student = refit(model, found, rank_sublayers(model, found), Shape(8, (1, 0), (0, 0)))
    untrained = refit(model, found, rank_sublayers(model, found), shape_of(student))
    teacher.prepare(60)
    assert 1 < len(teacher.cache) < 40 and sum(cached.bytes for cached in teacher.cache) <= 2e6
    teacher.distil(student, 60)
    teacher.prepare(60)
    assert teacher.error(student) < 0.9 * teacher.error(untrained)


def test_distilling_from_cached_outputs_is_silent_and_leaves_the_random_state_alone(model, texts, monkeypatch, capsys):
    monkeypatch.setattr(cached_teacher, "MOST_STEPS", 4)
    found = collect_statistics(model, batches(model, texts))
    teacher = cached_teacher.Teacher(model, iter(found.batches), found, memory=2e6)
    student, before = pruned(model, texts, Shape(8, (1, 0), (0, 0))), torch.get_rng_state()
    teacher.prepare(60)
    assert teacher.distil(student, 60) and torch.equal(torch.get_rng_state(), before) and not any(capsys.readouterr())


def test_a_layer_that_many_tokens_depend_on_has_the_larger_curvature():
    gradient = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    for rows in (4, 40):
        moments = Moments(3, 3)
        moments.add(gradient[:rows], gradient[:rows])
        assert moments.curvature().trace() == pytest.approx(float(gradient[:rows].square().sum()), rel=1e-4)
