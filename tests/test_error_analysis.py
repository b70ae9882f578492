"""What the report says beyond its table, and what is said before the long work."""

import json

import numpy as np
import pytest
import transformers
from serving import served
from tiny import make_model

import recipes
from recipes import InputError, cli
from recipes.measure import Predictor, compare, render
from recipes.tasks import find_task

NAMES = ["cat", "<b>dog</b>", "_eel_ [x](http://y)"]
CONFIG = transformers.BertConfig(id2label=dict(enumerate(NAMES)))


def report_on(tokenizer, labels, before, after, **options):
    """A report on given probabilities."""
    rows = recipes.load_data([{"text": f"<i>{i}</i>", "label": label} for i, label in enumerate(labels)])["train"]
    task = recipes.measure.error_analysis.as_requested(
        find_task(CONFIG, rows), options.pop("metric", None), options.pop("threshold", None)
    )
    predictor = Predictor(recipes.measure.TorchBackend(make_model("bert"), tokenizer, 1), tokenizer, task, 16)
    outputs = {"a": np.log(before), "b": np.log(after)}
    return compare(dict.fromkeys(outputs, predictor), rows, outputs=outputs, max_drop=0.01, timing_seconds=0, **options)


BEFORE = [[0.9, 0.05, 0.05], [0.1, 0.85, 0.05], [0.2, 0.6, 0.2], [0.05, 0.05, 0.9]]
AFTER = [[0.7, 0.25, 0.05], [0.1, 0.85, 0.05], [0.05, 0.1, 0.85], [0.05, 0.05, 0.9]]


def test_the_error_analysis_is_that_worked_out_by_hand(tokenizer, tmp_path):
    report = report_on(tokenizer, [0, 1, 1, 2], BEFORE, AFTER, threshold=0.8, show_changed=5)
    assert {one["class"]: (one["count"], one["f1_after"]) for one in report.worst_classes} == {
        NAMES[1]: (2, 2 / 3),
        NAMES[2]: (1, 2 / 3),
    }
    assert report.probability_shift == pytest.approx({"mean": (0.2 + 0.65) / 4, "largest": 0.65})
    assert report.threshold["before"] == {"coverage": 0.75, "precision": 1}
    assert report.threshold["after"] == {"coverage": 0.75, "precision": 2 / 3}
    assert report.changed == ({"text": "<i>2</i>", "before": NAMES[1], "after": NAMES[2]},)
    report.save(tmp_path)
    assert recipes.Report.load(tmp_path) == report
    for page in (render.html(report), render.markdown(report)):
        assert "dog" in page and "<b>dog" not in page and "<i>" not in page
    assert r"\_eel\_ \[x\](http\://y)" in render.markdown(report)


def test_no_text_of_the_users_is_in_a_report_unasked(tokenizer):
    assert "<i>" not in report_on(tokenizer, [0, 1, 1, 2], BEFORE, AFTER).to_json()


def test_metric_chooses_what_max_drop_guards(tokenizer):
    def cats(references, predictions):
        return float(np.all(predictions[references == 0] == 0))

    own, named = (report_on(tokenizer, [0, 1, 1, 2], BEFORE, AFTER, metric=m) for m in (cats, "macro-F1"))
    assert (own.metric, own.verdict, own["b"].change, own["b"].metrics["accuracy"]) == ("cats", "unclear", 0, 0.75)
    assert named.metric == "f1_macro" and named["b"].change == pytest.approx(-2 / 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "f1_makro"}, "Did you mean 'f1_macro'"),
        ({"metric": lambda predictions: 1}, r"called as metric\(references, predictions\)"),
        ({"metric": lambda *_: float("nan")}, "returned nan"),
        ({"threshold": 90}, r"outside \(0, 1\)"),
        ({"show_changed": -1}, "not a count"),
        ({"task": "tagging"}, "Unknown task"),
        ({"text": "review"}, "for your own rows"),
    ],
)
def test_bad_requests_are_refused_before_the_long_work(trained, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("recipes.goals.int8.Exporter", None)
    with pytest.raises(InputError, match=message):
        recipes.compress(trained, "sample", out=tmp_path, **options)


@pytest.mark.parametrize("as_names", [False, True])
def test_the_suggested_order_of_classes_restores_the_score(as_names):
    labels, outputs = np.arange(30) % 3, np.eye(3)[(np.arange(30) + 1) % 3]
    rows = recipes.load_data([{"text": "a", "label": NAMES[i] if as_names else int(i)} for i in labels])["train"]
    suggested = [(NAMES if as_names else "012")[i] for i in (2, 0, 1)]
    assert f"label_names={suggested}" in find_task(CONFIG, rows).doubt(rows, outputs, "it")
    reordered = find_task(CONFIG, rows, label_names=suggested)
    assert (
        reordered.score(outputs, reordered.labels(rows))["accuracy"] == 1
        and reordered.doubt(rows, outputs, "it") is None
    )


@pytest.mark.parametrize("names", [["1", "0"], {0: "bad", 1: "good"}], ids=["reversed", "renamed"])
def test_a_model_with_label_names_is_still_compared_with_its_original(trained, sample, tmp_path, names):
    texts = sample["validation"][:40]["text"]
    recipes.compress(trained, texts, label_names=names, out=tmp_path, max_drop=0.1)
    assert recipes.evaluate(tmp_path, texts, baseline=trained, max_drop=0.1)["model"].agreement > 0.9
    expected = ("NEGATIVE", "POSITIVE") if names[0] == "1" else ("bad", "good")
    assert served(tmp_path)["classify"]("dull")[0]["label"] in expected


def test_a_metric_about_a_rare_class_survives_draws_that_lack_it(trained, sample, tmp_path):
    def rare(references, predictions):
        return (predictions[references == 0] == 0).mean()

    rows = sorted(sample["validation"], key=lambda row: row["label"])[99:]
    report = recipes.compress(trained, sample["train"], eval_data=rows, metric=rare, out=tmp_path, max_drop=0.1)
    assert report.metric == "rare" and np.isfinite(report["int8"].interval).all()


def test_one_model_alone_gets_its_coverage_and_labels_can_be_left_out(trained):
    assert "At a probability of 0.5 or more, coverage is 100.0%;" in str(
        recipes.evaluate(trained, "sample", threshold=0.5)
    )
    for data in ("sample", [{"text": "good", "label": "spam"}]):
        assert not recipes.evaluate(trained, data, baseline=trained, label=False).labelled


def test_stars_are_matched_to_the_classes_that_name_them():
    config = transformers.BertConfig(id2label={0: "1 star", 1: "2 stars", 2: "3 stars"})
    rows = recipes.load_data([{"text": "a", "label": stars} for stars in (3, 1)])["train"]
    assert find_task(config, rows).labels(rows).tolist() == [2, 0]
    places = recipes.load_data([{"text": "a", "label": place} for place in (0, 1, 2)])["train"]
    assert find_task(config, places).labels(places.select([1, 2])).tolist() == [1, 2]


def test_warnings_and_a_fallback_are_announced_before_the_long_work(model, tokenizer, tmp_path, monkeypatch, capsys):
    def stop(*_):
        raise KeyboardInterrupt

    class Subclass(type(model)):
        pass

    model.__class__ = Subclass
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    monkeypatch.setattr("recipes.goals.int8.Exporter", stop)
    with pytest.raises(KeyboardInterrupt):
        recipes.compress(model, "sample", tokenizer=tokenizer, label_names=["positive", "negative"], out=tmp_path)
    said = capsys.readouterr().err
    assert "200 rows are too few" in said and "label_names=['negative', 'positive']" in said and "fallback" in said


def test_the_command_takes_a_spreadsheet_and_the_readme_replaces_the_pipeline(trained, sample, tmp_path, capsys):
    rows = sample["validation"]
    lines = [f'{["Negative", "positive "][row["label"]]};"{row["text"]}"' for row in rows] + [";no label"]
    (tmp_path / "mine.csv").write_text("\r\n".join(["Mood;What they wrote", *lines]), encoding="utf-16")
    flags = ["--text", "what they wrote", "--label", "Mood", "--metric", "f1", "--threshold", "0.9", "--show-changed"]
    common = ["--data", str(tmp_path / "mine.csv"), "--max-drop", "0.05", "--json", *flags]
    assert cli.main(["compress", str(trained), "--out", str(tmp_path / "out"), *common]) == 0
    report = json.loads(capsys.readouterr().out)
    notes = " ".join(report["notes"])
    assert (report["data"], report["eval_rows"], report["metric"]) == ("mine.csv", 100, "f1")
    assert "Dropped 1 row with no label" in notes and "stratified by class" in notes and report["changed"] is not None

    texts = rows[:20]["text"]
    theirs = transformers.pipeline("text-classification", str(trained), device="cpu")(texts)
    for found, expected in zip(served(tmp_path / "out")["classify"](texts), theirs, strict=True):
        assert found == {"label": expected["label"], "score": pytest.approx(expected["score"], abs=0.03)}

    (tmp_path / "alone").mkdir()
    file = (tmp_path / "out/model.onnx").rename(tmp_path / "alone/mine.onnx")
    assert cli.main(["evaluate", str(trained), "--baseline", str(file), *common]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][1]["agreement"] > 0.97
