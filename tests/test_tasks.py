import datasets
import numpy as np
import pytest
import transformers

from recipes import InputError, load_data
from recipes.measure.quality import paired_interval, verdict
from recipes.tasks import find_task

NLI = ["entailment", "neutral", "contradiction"]


def config(*names):
    return transformers.BertConfig(id2label=dict(enumerate(names)))


def rows(labels, classes=None):
    made = datasets.Dataset.from_dict({"text": ["x"] * len(labels), "label": labels})
    return made.cast_column("label", datasets.ClassLabel(names=classes)) if classes else made


def test_classification_metrics_match_hand_arithmetic():
    # 2 true positives, 1 false negative, 2 false positives, 3 true negatives
    references, predictions = np.array([[1, 1, 1, 0, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0, 0, 0]])
    task = find_task(config("no", "yes"), rows([0]), metrics=["accuracy", "f1", "matthews_correlation"])
    scores = task.score(np.eye(2)[predictions], references)
    assert scores == pytest.approx({"accuracy": 5 / 8, "f1": 4 / 7, "matthews_correlation": 4 / 240**0.5})


def test_correlations_match_hand_arithmetic_and_a_constant_scores_zero():
    task = find_task(config("score"), rows([0.5]))
    scores = task.score(np.array([[0.0], [1.0], [5.0]]), np.array([1.0, 2.0, 3.0]))
    assert scores == pytest.approx({"spearmanr": 1, "pearson": 5 / 28**0.5})
    assert task.score(np.array([[3.0], [3.0]]), np.array([1.0, 2.0])) == {"spearmanr": 0, "pearson": 0}


@pytest.mark.parametrize(
    ("name", "labels", "metrics"),
    [
        ("cola", 2, ("matthews_correlation",)),
        ("mrpc", 2, ("accuracy", "f1")),
        ("mnli-mm", 3, ("accuracy",)),
        ("stsb", 1, ("spearmanr", "pearson")),
    ],
)
def test_glue_tasks_get_their_official_metrics(real_data, name, labels, metrics):
    assert find_task(transformers.BertConfig(num_labels=labels), load_data(name)["validation"]).metrics == metrics


def test_classes_are_matched_by_name_in_any_order_and_case():
    task = find_task(config("CONTRADICTION", "Entailment", "neutral"), rows([0], NLI))
    assert task.decode(np.eye(3)).tolist() == [2, 0, 1]


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize(("names", "labels"), [(["NO", "YES"], ["yes", "Yes", "no"]), (["0", "1"], [1, 1, 0])])
def test_scores_of_plain_labels_dont_depend_on_the_models_order(names, labels, order):
    data, logits = rows(labels), np.eye(2)[[1, 0, 0]]
    task = find_task(config(*np.take(names, order)), data)
    assert task.score(logits[:, order], task.labels(data)) == pytest.approx({"accuracy": 2 / 3, "f1": 2 / 3})
    assert task.score(np.eye(2)[[0, 0, 0]][:, order], task.labels(data))["f1"] == 0


def test_unnamed_classes_go_by_position_and_say_so_unless_names_are_given():
    unnamed, data = config("LABEL_0", "LABEL_1", "LABEL_2"), rows([0], NLI)
    assert "label_names" in find_task(unnamed, data).notes[0]
    named = find_task(unnamed, data, label_names=NLI[::-1])
    assert named.decode(np.eye(3)).tolist() == [2, 1, 0]
    assert not named.notes


@pytest.mark.parametrize(
    ("names", "data", "message"),
    [
        (["no", "yes"], rows([0], NLI), "2 classes, but the data has 3"),
        (["bad", "good"], rows([0], ["negative", "positive"]), "class 'negative'.*label_names"),
        (["no", "yes"], rows([0.5]), "labels are scores"),
        (["score"], rows([0], NLI), "labels are classes"),
        (["no", "yes"], rows([0, -1]), "Row 1 has the label -1"),
    ],
)
def test_a_model_and_data_that_dont_belong_together_are_refused(names, data, message):
    with pytest.raises(InputError, match=message):
        find_task(config(*names), data)


def test_distance_sees_harm_before_predictions_change_and_rejects_nan():
    task, original = find_task(config("no", "yes"), rows([0])), np.log([[0.9, 0.1]])
    assert task.distance(original, original) == 0
    assert task.distance(np.log([[0.6, 0.4]]), original) == pytest.approx(0.3)
    assert task.distance(np.log([[0.4, 0.6]]), original) == 1
    assert task.distance(np.full((1, 2), np.nan), original) == 1


def test_the_paired_interval_matches_the_normal_approximation():
    labels = np.zeros(2000, dtype=int)
    before, after = labels.copy(), labels.copy()
    before[:800], after[:800] = 1, 1  # shared mistakes, which must cancel
    after[800:860], before[860:880] = 1, 1  # 60 lost, 20 gained
    task = find_task(config("no", "yes"), rows([0]))
    half_width = 1.96 * ((80 / 2000 - 0.02**2) / 2000) ** 0.5
    interval = paired_interval(task, np.eye(2)[after], np.eye(2)[before], labels)
    assert interval == pytest.approx((-0.02 - half_width, -0.02 + half_width), abs=0.001)


@pytest.mark.parametrize(
    ("change", "interval", "expected"),
    [(0.89 - 0.9, (-0.03, 0.01), "met"), (-0.02, (-0.04, -0.005), "unclear"), (-0.03, (-0.05, -0.011), "missed")],
)
def test_verdicts(change, interval, expected):
    assert verdict(change, interval, 0.01) == expected
