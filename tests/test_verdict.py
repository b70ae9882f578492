"""The verdict, and the claim that a drop is shown to be within ``max_drop`` at 95% confidence."""

import functools
import importlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tiny import make_model

import recipes
from recipes import InputError, cli
from recipes.cache import function_hash
from recipes.measure import Predictor, Row, TorchBackend, compare, plots, render
from recipes.measure.quality import bootstrap, cost_of_a_row, decide, paired_interval
from recipes.tasks import find_task

pytestmark = pytest.mark.filterwarnings("ignore::recipes.AccuracyWarning")

CONFIG = transformers.BertConfig(num_labels=2)
ANSWERS = np.eye(2)


def rows_of(labels):
    return recipes.load_data([{"text": f"row {i}", "label": int(label)} for i, label in enumerate(labels)])["train"]


@pytest.fixture(scope="module")
def task():
    return find_task(CONFIG, rows_of([0, 1]))


def decided(task, labels, before, after, max_drop):
    """The decision on two models' predicted classes, and its interval."""
    before, after = ANSWERS[before], ANSWERS[after]
    scores = [task.scorer(outputs, labels)(np.arange(len(labels))) for outputs in (before, after)]
    interval = paired_interval(task, after, before, labels)
    first, last = Row("a", {task.metrics[0]: scores[0]}, 0), Row("b", {}, 0, scores[1] - scores[0], interval)
    return decide(task, first, last, before, labels, max_drop), interval


def with_changes(task, rows, lost, gained, max_drop):
    labels, places = np.zeros(rows, int), np.arange(rows)
    return decided(task, labels, 1 * (places < gained), 1 * (places >= rows - lost), max_drop)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "max_drop", "gains", "draws"),
    [
        (100, 0.01, 0, 2000),
        (100, 0.01, 0.02, 2000),
        (100, 0.03, 0, 2000),
        (100, 0.05, 0, 2000),
        (100, 0.05, 0.02, 1000),
        (1000, 0.005, 0, 2000),
        (1000, 0.01, 0, 2000),
        (1000, 0.01, 0.005, 300),
        (10_000, 0.01, 0, 200),
    ],
)
def test_a_drop_just_over_max_drop_is_shown_in_at_most_one_draw_of_twenty(task, rows, max_drop, gains, draws):
    losses = gains + 1.01 * max_drop
    drawn = np.random.default_rng(0).multinomial(rows, [losses, gains, 1 - losses - gains], draws)[:, :2]
    shown = functools.cache(lambda lost, gained: with_changes(task, rows, lost, gained, max_drop)[0].shown)
    assert np.mean([shown(*counts) for counts in drawn.tolist()]) <= 0.055


@pytest.mark.parametrize(
    ("rows", "lost", "gained", "expected"),
    [
        (1, 0, 0, ("unclear", False, 300)),
        (299, 0, 0, ("unclear", False, 300)),
        (300, 0, 0, ("met", True, None)),
        (1000, 2, 1, ("met", True, None)),
        (1000, 10, 0, ("met", False, None)),
        (1000, 40, 0, ("missed", False, None)),
    ],
)
def test_decisions(task, rows, lost, gained, expected):
    decision, _ = with_changes(task, rows, lost, gained, 0.01)
    assert (decision.verdict, decision.shown, decision.rows_needed) == expected


def test_the_interval_has_width_when_no_row_differs(task):
    assert with_changes(task, 200, 0, 0, 0.01)[1] == pytest.approx((-3 / 200, 3 / 200))


def test_the_bootstrap_takes_a_single_row_and_leaves_out_resamples_that_have_no_score(task, recwarn):
    assert bootstrap(task, ANSWERS[[1]], ANSWERS[[0]], np.array([0])).tolist() == [-1] * 1000
    labels = 1 * (np.arange(50) == 0)  # a resample lacks this row with probability (49 / 50) ** 50 = 0.36
    recall = task.guarding(lambda references, predictions: predictions[references == 1].mean())
    changes = bootstrap(recall, ANSWERS[0 * labels], ANSWERS[labels], labels)
    assert 590 < len(changes) < 690 and set(changes) == {-1} and not recwarn


@pytest.mark.parametrize(("lost", "gained", "now", "then"), [(9, 6, "met", "met"), (12, 3, "unclear", "missed")])
def test_about_the_rows_that_are_asked_for_do_settle_it(task, lost, gained, now, then):
    decision, _ = with_changes(task, 600, lost, gained, 0.01)
    assert (decision.verdict, decision.shown) == (now, False)
    for share, settles in ((0.6, False), (1.3, True)):
        times = round(share * decision.rows_needed / 600)
        later, _ = with_changes(task, 600 * times, lost * times, gained * times, 0.01)
        assert (later.shown or later.verdict == "missed") == settles
    assert later.verdict == then


def test_many_rows_are_few_for_a_metric_that_rests_on_a_rare_class(task):
    labels = 1 * (np.arange(1000) < 4)
    assert decided(task, labels, labels, labels, 0.01)[0].shown
    decision, interval = decided(task.guarding("f1"), labels, labels, labels, 0.01)
    assert (decision.verdict, decision.shown) == ("unclear", False) and interval[0] < -0.3
    assert "One row can move f1 by 14 points" in decision.notes[0]


@pytest.mark.parametrize(("metric", "right"), [("accuracy", False), (lambda references, predictions: 1.0, True)])
def test_a_score_that_could_not_have_dropped_is_unclear(task, metric, right):
    labels = np.arange(1000) % 2
    predictions = labels if right else 1 - labels
    decision, _ = decided(task.guarding(metric), labels, predictions, predictions, 0.01)
    assert (decision.verdict, decision.shown) == ("unclear", False) and "could not have shown" in decision.notes[0]


def test_the_rarest_class_that_the_original_gets_right_sets_the_cost_of_a_row():
    labels = np.repeat(range(8), [1, 1, 1, 1, 2, 600, 600, 601])
    task = find_task(transformers.BertConfig(num_labels=8), rows_of(range(8))).guarding("balanced_accuracy")
    outputs = np.eye(8)[np.where(labels < 4, 7, labels)]
    assert cost_of_a_row(task, outputs, labels) == pytest.approx(1 / 2 / 8)


def test_a_metric_of_ones_own_may_be_about_any_class():
    labels = np.repeat(range(7), range(400, 470, 10))
    task = find_task(transformers.BertConfig(num_labels=7), rows_of(range(7)))
    recall = task.guarding(lambda references, predictions: np.mean(predictions[references == 5] == 5))
    assert cost_of_a_row(recall, np.eye(7)[labels], labels) == pytest.approx(1 / 450)


def test_copies_of_a_row_are_no_more_evidence_than_the_row(tokenizer):
    model, texts = make_model("bert"), [f"a {word} film" for word in ("good", "bad", "dull", "warm")] * 100
    report = recipes.evaluate(model, texts, baseline=model, tokenizer=tokenizer, threads=1)
    assert (report.verdict, report.shown, report["model"].interval) == ("unclear", False, pytest.approx((-0.75, 0.75)))
    assert "4 different rows are too few" in str(report)


def report_on(tokenizer, task, before, after, name="b"):
    predictor = Predictor(TorchBackend(make_model("bert"), tokenizer, 1), tokenizer, task, 16)
    outputs = {"a": before, name: after}
    rows = rows_of(np.zeros(len(before)))
    return compare(dict.fromkeys(outputs, predictor), rows, outputs=outputs, max_drop=0.01, timing_seconds=0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_output_that_is_not_finite_is_a_failure_although_the_score_is_the_same(tokenizer, task, value):
    before = ANSWERS[np.zeros(400, int)]
    after = before.copy()
    after[7, 0] = value
    report = report_on(tokenizer, task, before, after)
    assert (report["b"].change, report.verdict, report.shown) == (0, "missed", False) and "not finite" in str(report)
    json.loads(report.to_json(), parse_constant=pytest.fail)
    with pytest.raises(InputError, match="a gives outputs that are not finite"):
        report_on(tokenizer, task, after, before)


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("SequenceClassification", {}),
        ("SequenceClassification", {"num_labels": 1}),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}),
        ("TokenClassification", {"id2label": {0: "O", 1: "B-DISH"}}),
        ("QuestionAnswering", {}),
        ("", {}),
    ],
)
def test_a_model_of_any_task_that_gives_nan_never_passes(tokenizer, sample, tmp_path, head, options):
    good, broken = (make_model("bert", head, **options) for _ in range(2))
    with torch.no_grad():
        broken.base_model.encoder.layer[-1].output.LayerNorm.bias[0] = np.nan
    texts = sample["train"][:40]["text"]
    data = [{"question": "What?", "context": text} for text in texts] if head == "QuestionAnswering" else texts
    settings = {"tokenizer": tokenizer, "threads": 1, "task": None if head else "embedding"}
    assert recipes.evaluate(broken, data, baseline=good, max_drop=0.9, **settings).verdict == "missed"
    with pytest.raises(InputError, match="not finite"):
        recipes.compress(broken, data, out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("style", [render.text, render.markdown, render.html])
def test_the_report_says_in_a_sentence_whether_the_drop_is_shown(tokenizer, task, style):
    few, many = (report_on(tokenizer, task, *[ANSWERS[np.zeros(rows, int)]] * 2) for rows in (50, 300))
    assert "The drop is shown to be within max_drop at 95% confidence." in style(many)
    assert "is not shown to be within max_drop at 95% confidence; about 300 held-out rows would settle it" in style(few)


def test_require_shown_fails_a_result_that_strict_lets_pass(tokenizer, task, monkeypatch, capsys):
    before = ANSWERS[np.zeros(400, int)]
    command = ["evaluate", "model", "--data", "sample", "--baseline", "other"]
    for lost, status in ((0, 0), (2, 3)):
        report = report_on(tokenizer, task, before, ANSWERS[1 * (np.arange(400) < lost)])
        monkeypatch.setattr(recipes, "evaluate", lambda report=report, **options: report, raising=False)
        assert (cli.main([*command, "--strict"]), cli.main([*command, "--require-shown"])) == (0, status)
    assert cli.main([*command[:4], "--require-shown"]) == 2 and "--baseline" in capsys.readouterr().err


def test_names_with_formulas_and_control_characters_stay_text(tokenizer, task):
    name, outputs = "$\\frac$ \x1b[2J \udcff", ANSWERS[np.zeros(4, int)]
    report = replace(report_on(tokenizer, task, outputs, outputs, name), model=name, data=name, notes=(name,))
    assert plots.png(report.plot()).startswith(b"\x89PNG")
    for style in (render.text, render.markdown, render.html):
        assert b"\x1b" not in style(report).encode() and "x1b" in style(report)


def test_a_metric_with_a_new_body_or_new_values_has_a_new_hash(tmp_path, monkeypatch):
    def recall(of):
        return lambda references, predictions: np.mean(predictions[references == of] == of)

    assert function_hash(recall(0)) == function_hash(recall(0)) != function_hash(recall(1))
    assert function_hash(lambda a, b: a) != function_hash(lambda a, b: b)
    monkeypatch.syspath_prepend(tmp_path)
    hashes = set()
    for value in ("1", "0.5"):
        (tmp_path / "my_metrics.py").write_text(f"def part(): return {value}\ndef metric(a, b): return part()\n")
        hashes.add(function_hash(importlib.reload(importlib.import_module("my_metrics")).metric))
    assert len(hashes) == 2
