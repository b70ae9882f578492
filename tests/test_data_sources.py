from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes import InputError, load_data
from recipes.data import data_name, data_notes, held_out_split, sample_queries


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *args: pytest.fail("the hub was asked"))


@pytest.mark.parametrize(
    ("data", "row"),
    [
        (pd.DataFrame({"Tweet": ["a", None, "c"], "Class": [1, 0, None]}), {"text": "a", "label": 1}),
        (pd.Series(["a"], name="anything"), {"text": "a"}),
        ([("a", "b")], {"text": "a", "text_pair": "b"}),
        ([("a", 1)], {"text": "a", "label": 1}),
        ([{"Premise": "a", "Hypothesis": "b", "Label": True}], {"text": "a", "text_pair": "b", "label": 1}),
        ([{"text": "a", "label": 1.0}], {"text": "a", "label": 1.0}),
        ([{"words": ["a"], "tags": ["O"]}], {"text": ["a"], "label": ["O"]}),
    ],
)
def test_rows_in_memory_get_our_columns(data, row):
    rows = load_data(data)["train"]
    assert repr(rows.to_list()) == repr([row]) and data_name(rows) == "your data"


def test_a_dataset_with_a_text_column_takes_no_other_labels_unasked():
    rows = load_data([{"text": "a", "score": 0.5}])["train"]
    assert rows.column_names == ["text"] and "'score'" in data_notes(rows)[0]


def test_a_folder_gives_both_splits_and_is_no_glue_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cola").mkdir()
    for name, label in {"my_train.csv": 0.5, "dev.csv": 1, "test.csv": 2, "latest.csv": 3}.items():
        Path("cola", name).write_text(f"text,label\n{name},{label}\n")
    for folder in (Path("cola"), "./cola"):
        data = load_data(folder)
        assert repr([rows[0]["label"] for rows in data.values()]) == "[0.5, 1.0]"
        assert data_name(data["validation"]) == "cola (your folder)"
    Path("cola", "train.txt").write_text("a\n")
    with pytest.raises(InputError, match="several train files"):
        load_data("./cola")


def test_a_split_is_named_by_a_whole_word_if_it_has_one(tmp_path):
    for name in ("Constraint_Train.csv", "Constraint_Val.csv"):
        (tmp_path / name).write_text(f"text,label\n{name},1\n")
    assert [rows[0]["text"] for rows in load_data(tmp_path).values()] == ["Constraint_Train.csv", "Constraint_Val.csv"]


def test_a_saved_data_set_is_read_and_left_as_it_was(tmp_path, sample):
    sample.save_to_disk(tmp_path / "saved")
    before = sorted(tmp_path.rglob("*"))
    rows = held_out_split(load_data(tmp_path / "saved"))[1]
    assert (rows[:], rows.features) == (sample["validation"][:], sample["validation"].features)
    assert data_name(rows) == "saved" and sorted(tmp_path.rglob("*")) == before


def test_a_hub_name_is_passed_on_with_its_configuration(monkeypatch):
    classes = datasets.ClassLabel(names=["no", "yes"])
    rows = datasets.Dataset.from_dict({"sentence": ["a", "b"], "label": [1, -1]}).cast_column("label", classes)
    monkeypatch.setattr(datasets, "load_dataset", lambda *args: {("me/set", "en"): {"train": rows, "test": rows}}[args])
    found = load_data("me/set:en")["validation"]
    assert (found.to_list(), found.features["label"]) == ([{"text": "a", "label": 1}], classes)
    assert data_name(found) == "me/set:en"
    with pytest.raises(InputError, match="hub did not serve"):
        load_data("me/other")


@pytest.mark.parametrize("name", ["reviws.csv", "other/reviews.csv", "data/reviws", "stsbb", "/no/such", ""])
def test_a_mistyped_name_never_reaches_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    with pytest.raises(InputError, match=r"no file or folder|Unknown data"):
        load_data(name)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=30), st.integers(0, 9))
@settings(max_examples=25)
def test_each_class_is_halved_to_within_a_row(labels, seed):
    data = load_data([(f"text {i}", label) for i, label in enumerate(labels)])
    *sides, how = held_out_split(data, seed=seed)
    tuning, held_out = (Counter(side[:]["label"]) for side in sides)
    assert tuning + held_out == Counter(labels) and "stratified" in how
    assert all(abs(tuning[label] - held_out[label]) <= 1 for label in labels)


@pytest.mark.parametrize("texts", [["a b", "c", " A  B"], [["a", "b"], ["c"], ["A", "B"]]])
def test_texts_that_differ_in_case_or_spaces_stay_together(texts):
    for seed in range(4):
        sides = held_out_split(load_data([{"text": text} for text in texts]), seed=seed)[:2]
        assert [texts[1]] in [side[:]["text"] for side in sides]


def test_rows_left_out_of_tuning_are_counted():
    assert "2 rows" in held_out_split(load_data(["a", "b", "B"]), load_data(["b"]))[2]


def test_a_querys_rows_stay_together():
    data = load_data([(query, passage) for passage in "xyz" for query in "abcdef"])
    for side in held_out_split(data, by_query=True)[:2]:
        assert list(Counter(side[:]["text"]).values()) == [3, 3, 3]
    for count, sizes in ((1, [3]), (7, [3, 3]), (None, [3] * 6)):
        assert list(Counter(sample_queries(data["train"], count, 0)[:]["text"]).values()) == sizes


@pytest.mark.parametrize("answer", ["1990", ["1990"], {"text": ["1990"], "answer_start": [3]}], ids=str)
def test_a_spreadsheet_of_questions_has_its_answers_as_texts(tmp_path, answer):
    frame = pd.DataFrame([{"question": "When?", "context": "In 1990.", "Answer": answer}] * 2)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert load_data(tmp_path / "rows.csv")["train"][0]["label"] == {"text": ["1990"], "answer_start": [3]}
    assert load_data(frame.assign(Answer=["yes", "no"]))["train"][:]["label"] == ["yes", "no"]
