"""The parts of a cascade: the n-grams, the routing, the graph, and the test that chooses the thresholds."""

import itertools
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from tiny import make_batch, make_model, make_tokenizer, relative_error, run_onnx, vocabulary

import recipes
from recipes.cascade import ngrams
from recipes.cascade.graph import write_cascade, write_ngrams
from recipes.cascade.learn_then_test import fixed_sequence, pareto_front
from recipes.cascade.routing import Calibration, Rule, calibrate, calibrated, route
from recipes.goals.drop import ERROR_RATE, DropBound
from recipes.goals.matching import drawn, spliced, stratified
from recipes.measure import Predictor
from recipes.models import find_encoder, load_checkpoint
from recipes.runtime import Exporter, open_session
from recipes.tensor import Int8Plan
from recipes.training import packed
from recipes.training.augmentation import DataAugmentation
from recipes.training.int8_teacher import Int8Teacher


def random_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, len(vocabulary()), rng.integers(1, 12)) for _ in range(count)]


def random_ngrams(classes):
    return ngrams.fit(random_texts(200), np.eye(classes)[np.arange(200) % classes], multi_label=classes == 1)


def test_the_ngrams_are_the_logistic_regression_of_scikit_learn():
    texts, labels = random_texts(300), np.random.default_rng(1).integers(3, size=300)
    model = ngrams.fit(texts, np.eye(3)[labels])
    found = ngrams.counts(texts, len(model.idf)).toarray()
    x = found * model.idf / np.sqrt(found @ model.idf**2)[:, None]
    wanted = LogisticRegression(C=ngrams.INVERSE_PENALTY, tol=1e-8, max_iter=500).fit(x, labels).predict_proba(x)
    np.testing.assert_allclose(softmax(model.logits(texts), axis=1), wanted, atol=0.01)


def test_bigrams_tell_the_order_of_two_tokens():
    texts = [np.array([7, 8]), np.array([8, 7])] * 20
    assert ngrams.fit(texts, np.eye(2)[[0, 1] * 20]).logits(texts[:2]).argmax(1).tolist() == [0, 1]


@pytest.fixture(scope="module")
def ngram_file(tmp_path_factory):
    model = random_ngrams(3)
    return model, open_session(write_ngrams(model, tmp_path_factory.mktemp("ngrams") / "model.onnx"))


@given(st.lists(st.lists(st.integers(0, 250_000), min_size=1, max_size=9), min_size=1, max_size=5), st.booleans())
def test_the_graph_of_the_ngrams_ignores_padding_on_either_side(ngram_file, rows, left):
    model, session = ngram_file
    pads = [(9 - len(row), 0) if left else (0, 9 - len(row)) for row in rows]
    feed = {
        "input_ids": np.array([np.pad(row, pad, constant_values=7) for row, pad in zip(rows, pads, strict=True)]),
        "attention_mask": np.array([np.pad([1] * len(row), pad) for row, pad in zip(rows, pads, strict=True)]),
    }
    np.testing.assert_allclose(session.run(None, feed)[0], model.logits(list(map(np.array, rows))), atol=0.01)


@pytest.mark.parametrize(
    ("rule", "classes", "kinds"),
    [
        (Rule("classification"), 3, ("n-grams", "distilbert", "bert")),
        (Rule("multi-label", 0.4), 3, ("n-grams", "modernbert")),
        (Rule("reranking"), 1, ("bert", "roberta")),
    ],
)
def test_the_graph_routes_each_row_as_numpy_does(rule, classes, kinds, tmp_path):
    files = {kind: tmp_path / f"{kind}.onnx" for kind in kinds}
    for kind, file in files.items():
        if kind == "n-grams":
            write_ngrams(random_ngrams(classes), file)
        else:
            recipes.export_onnx(make_model(kind, num_labels=classes), file)
    batch, calibrations = make_batch(40, 11), [Calibration(1.5, 0, 0.1), Calibration(0.7, 0.5), Calibration()]
    z = calibrated([run_onnx(file, batch) for file in files.values()], calibrations := calibrations[: len(kinds)])
    confidences = [rule.confidence(each) for each in z]
    for thresholds in [np.median(each) for each in confidences[:-1]], [-1e9] * len(z[1:]), [1e9] * len(z[1:]):
        stage = route(confidences, thresholds)
        session = open_session(write_cascade(files, rule, calibrations, thresholds, tmp_path / "all.onnx"))
        assert [each.name for each in session.get_outputs()] == ["logits", "stage"]
        assert set(stage) == set(range(len(z))) or abs(thresholds[0]) == 1e9
        for rows in slice(None), *(slice(row, row + 1) for row in range(8)):
            logits, found = session.run(None, {each.name: batch[each.name][rows] for each in session.get_inputs()})
            np.testing.assert_array_equal(found, stage[rows])
            np.testing.assert_allclose(logits, np.choose(stage[:, None], z)[rows], atol=1e-4)


@pytest.mark.parametrize("kind", ["classification", "multi-label", "reranking"])
def test_calibration_finds_the_temperature_and_the_earlier_stages_share(kind):
    own, earlier = np.random.default_rng(0).normal(size=(2, 500, 1 if kind == "reranking" else 4))
    bias = 0 if kind == "classification" else -1
    assert calibrate(Rule(kind), own, earlier, 3 * own + 0.5 * earlier + bias) == pytest.approx(
        (3, 0.5, bias), abs=0.01
    )


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_the_pareto_front_has_just_what_nothing_beats_and_starts_with_the_safest(points):
    front = [points[i] for i in pareto_front([cost for cost, _ in points], [risk for _, risk in points])]
    best = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)}
    assert front == sorted(best, reverse=True)


def test_the_fixed_sequence_stops_at_the_first_failure_whatever_follows():
    assert fixed_sequence([0.1, 0.5, 2, 0.3], float, 1) == [0.1, 0.5]
    assert fixed_sequence([np.nan, 0.1], float, 1) == []


# The bound on the drop

ROWS = datasets.Dataset.from_dict({"text": ["a"] * 1000, "label": [0, 1] * 500})
LABELS = np.array(ROWS[:]["label"])
RIGHT = 20 * np.eye(2)[LABELS]


@pytest.fixture
def task(trained):
    return Predictor.of(load_checkpoint(trained), ROWS).task


def flipped(where):
    return np.where(where[:, None], RIGHT[:, ::-1], RIGHT)


def test_the_sequence_keeps_its_error_rate_where_the_estimate_does_not(task, monkeypatch):
    monkeypatch.setattr("recipes.measure.quality.RESAMPLES", 200)
    bound, rng, rates = DropBound(task, RIGHT, None, None, 0.03), np.random.default_rng(0), [0.015, 0.031, 0.04]
    tested, estimated = [], []
    for _ in range(150):
        noise = rng.random(len(RIGHT))
        candidates = [flipped(noise < rate) for rate in rates]
        tested.append(len(fixed_sequence(candidates, bound, 0.03)))
        estimated.append(len(fixed_sequence(candidates, bound.estimate, 0.03)))
    assert np.mean(np.array(tested) > 1) <= ERROR_RATE < 0.3 < np.mean(np.array(estimated) > 1)
    assert np.mean(np.array(tested) >= 1) > 0.9


def test_changes_count_for_less_the_more_often_the_original_is_wrong(task):
    outputs = flipped(np.arange(1000) < 30)
    unlabelled, easy, usual = (DropBound(task, RIGHT, None, error, 0.02) for error in (None, 0, 0.1))
    assert unlabelled(outputs) == easy(outputs) == pytest.approx(0.038, abs=0.002)  # Clopper-Pearson gives 0.0382
    assert usual(outputs) == pytest.approx(np.hypot(easy(outputs), 0.1) - 0.1)
    assert usual(RIGHT * np.nan) == 1


def test_labels_excuse_changes_that_are_gains(task):
    original = flipped(np.arange(1000) < 200)
    assert (
        DropBound(task, original, LABELS, 0.1, 0.01)(RIGHT)
        < 0
        < 0.1
        < DropBound(task, original, None, 0.1, 0.01)(RIGHT)
    )


def test_too_few_rows_for_a_test_earn_no_credit_for_gains(task):
    bound = DropBound(task, RIGHT[:50], None, 0.1, 0.01)
    assert not bound.enough_rows and bound(flipped(np.arange(1000) < 1)[:50]) == pytest.approx(0.02)


@pytest.mark.parametrize(("changed", "added"), [(0, 0), (4, 0.004), (300, 0.02)])
def test_what_trimming_changed_is_added_to_the_bound_up_to_half_of_max_drop(task, changed, added):
    known = {"original": SimpleNamespace(task=task), "labelled": False, "allowed": 0.04}
    whole, trimmed = (
        DropBound.of(
            SimpleNamespace(**known, reference=flipped(np.arange(1000) < changed), untrimmed=before), ROWS, RIGHT, False
        )
        for before in (None, RIGHT)
    )
    outputs = flipped(np.arange(1000) < 10)
    assert trimmed(outputs) - whole(outputs) == pytest.approx(added)


def test_spliced_rows_come_first_only_if_the_real_ones_have_lost_most_of_their_hard_rows():
    rng = np.random.default_rng(0)
    new, made = rng.uniform(0, 9, 900), rng.uniform(0, 9, 2000)
    unseen, memorised = (drawn(np.append(rng.uniform(least, 9, 2000), made), new) for least in (0, 1.5))
    assert np.mean(unseen < 2000) > 0.9 and np.mean(memorised < 2000) < 0.1


def test_matching_gives_the_margins_of_the_held_out_rows_and_prefers_real_rows():
    rng = np.random.default_rng(0)
    new, memorised, made = rng.uniform(0, 9, 900), rng.uniform(2, 9, 2000), rng.uniform(0, 6, 2000)
    chosen = stratified(margins := np.concatenate([memorised, made]), new, 2000)
    assert len(set(chosen)) == pytest.approx(2000, abs=3) and np.mean(chosen < 2000) > 0.7
    assert np.mean(margins[chosen] < 1) == pytest.approx(np.mean(new < 1), abs=0.015)
    assert len(stratified(margins + 100, new, 2000)) >= 1000


@given(st.lists(st.text("ab 中", min_size=1), min_size=1, max_size=4))
def test_splicing_gives_a_text_for_each_from_the_same_characters(texts):
    found = spliced(texts, np.random.default_rng(0))
    assert len(found) == len(texts) and all(found) and set("".join(found)) <= set("".join(texts))


# What the student learns from


def augmentation(model):
    texts = [np.stack([ids, np.zeros_like(ids)]) for ids in random_texts(300)]
    return DataAugmentation(texts, find_encoder(model), range(5))


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("bert", "SequenceClassification"),
        ("modernbert", "SequenceClassification"),
        ("roberta", "TokenClassification"),
        ("distilbert", "QuestionAnswering"),
    ],
)
def test_the_teachers_graph_gives_the_outputs_and_hidden_states_of_pytorch(kind, head, tmp_path):
    model = make_model(kind, head)
    path = Exporter(model, make_tokenizer()).write(tmp_path / "teacher.onnx", Int8Plan(hidden_states=True)).path
    batch = next(augmentation(model).batches(200))
    with torch.no_grad():
        wanted, states = packed.forward(find_encoder(model), batch)
    found, found_states = Int8Teacher(model, path, 1)(batch)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    for a, b in zip(found_states, states, strict=True):
        assert a.shape == b.shape and relative_error(a[: batch.count].numpy(), b[: batch.count].numpy()) < 1e-4


def test_only_a_row_that_is_not_changed_keeps_its_label():
    source = augmentation(make_model("bert"))
    source.labels, seen = np.eye(300, dtype=np.float32), 0
    for batch in itertools.islice(source.batches(200), 6):
        for ids, mask, label in zip(batch.ids[batch.rows], batch.mask, batch.labels, strict=True):
            if label.isfinite().all():
                seen += 1
                assert ids[mask].tolist() == source.texts[label.argmax()][0].tolist()
    assert 30 < seen < 150


def test_texts_are_kept_by_their_chances():
    source = augmentation(make_model("bert"))
    source.chances = lambda texts: np.array([1 if text[0, 0] % 2 else 0.25 for text in texts])
    firsts = torch.cat([batch.firsts(batch.ids) for batch in itertools.islice(source.batches(200), 30)])
    assert 0.7 < (firsts % 2).float().mean() < 0.9
