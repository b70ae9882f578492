"""Multi-label classification, from every way of writing the labels."""

import numpy as np
import pandas as pd
import pytest
import transformers
from serving import served
from sklearn.metrics import f1_score
from tiny import make_model

import recipes
from recipes.tasks import MultiLabel, find_task

CLASSES = ["long", "comma", "liked"]
CONFIG = transformers.BertConfig(id2label=dict(enumerate(CLASSES)), problem_type="multi_label_classification")


@pytest.mark.parametrize(
    "labels",
    [
        [["liked", "long"], [], ["Comma"]],
        [[2, 0], [], [1]],
        [[1, 0, 1], [0, 0, 0], [0, 1, 0]],
        [[1.0, 0.0, 1.0], [0.0, 0.0, 0.0], [0.0, 1.0, 0.0]],
        ["liked|long", "", "comma"],
        ["liked, long", "", "comma"],
        ["2|0", "", "1"],
    ],
)
def test_labels_may_be_names_numbers_or_flags(labels):
    rows = recipes.load_data([{"text": "a", "label": label} for label in labels])["train"]
    assert find_task(CONFIG, rows).labels(rows).tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_an_empty_cell_is_a_row_with_no_class(tokenizer, tmp_path):
    (tmp_path / "rows.csv").write_text("text,labels\ngood,liked\nbad,\nfine,long\n")
    model = make_model("bert", id2label=CONFIG.id2label, problem_type=CONFIG.problem_type)
    assert recipes.evaluate(model, tmp_path / "rows.csv", tokenizer=tokenizer).eval_rows == 3


def test_lists_of_labels_make_the_task_unless_the_config_rules_it_out():
    rows = recipes.load_data([{"text": "a", "label": [0, 2]}])["train"]
    assert isinstance(find_task(transformers.BertConfig(num_labels=3), rows), MultiLabel)
    with pytest.raises(recipes.InputError, match="pass task='multi-label'"):
        find_task(transformers.BertConfig(num_labels=3, problem_type="single_label_classification"), rows)
    with pytest.raises(recipes.InputError, match="label 2, but the model's classes are 0 to 1"):
        find_task(transformers.BertConfig(num_labels=2), rows)


def test_from_a_sheet_of_flags_to_a_served_model(tokenizer, sample, tmp_path):
    frame = sample["train"].to_pandas().rename(columns={"label": "liked"})
    frame = frame.assign(long=(frame.text.str.len() > 60).astype(int), comma=frame.text.str.contains(",").astype(int))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    start = make_model("bert", initializer_range=0.05, id2label=dict(enumerate(CLASSES)))
    data = recipes.load_data(tmp_path / "rows.csv", label=CLASSES[::-1])
    tuned = recipes.fine_tune(start, data, tokenizer=tokenizer, epochs=30, learning_rate=3e-3)
    assert start.config.problem_type is None

    options = {"label": ["comma", "liked", "long"], "threshold": 0.6}
    report = recipes.compress(tuned, tmp_path / "rows.csv", out=tmp_path / "out", max_drop=0.05, **options)
    assert (report.task, report.metric, report.verdict) == ("multi-label", "f1_micro", "met")
    classify, texts = served(tmp_path / "out")["classify"], frame.text.tolist()
    found = pd.DataFrame([{one["label"]: one["score"] for one in row} for row in classify(texts)], columns=CLASSES)
    again = recipes.evaluate(tmp_path / "out", tmp_path / "rows.csv", **options)["model"].metrics
    assert again["f1_micro"] == pytest.approx(f1_score(frame[CLASSES], found.notna(), average="micro"))
    assert again["f1_micro"] > 0.8

    pipeline = transformers.pipeline("text-classification", tuned.model, tokenizer=tokenizer, top_k=None, device="cpu")
    for ours, theirs in zip(classify(texts[:8], threshold=0), pipeline(texts[:8]), strict=True):
        scores = [[one["score"] for one in sorted(row, key=lambda one: one["label"])] for row in (ours, theirs)]
        np.testing.assert_allclose(*scores, atol=0.05)
