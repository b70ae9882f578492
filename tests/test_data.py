import tempfile
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes import InputError, load_data
from recipes.data import builtin, data_name, held_out_split, load_data_or_sample, sample_rows

COUNTS = {
    "cola": (8551, 1043),
    "mnli": (9999, 1000),
    "mnli-mm": (9999, 1000),
    "mrpc": (3667, 408),
    "qnli": (9999, 5463),
    "qqp": (8999, 1000),
    "rte": (2490, 277),
    "sst2": (67349, 872),
    "stsb": (5749, 1500),
    "wnli": (635, 71),
}


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.delenv("RECIPES_DATA", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", refuse)


def write_sst2(root, dev):
    folder = root / "glue" / "SST-2"
    folder.mkdir(parents=True)
    (folder / "train.tsv").write_text("sentence\tlabel\nfine\t1\n")
    (folder / "dev.tsv").write_bytes(dev.encode())
    return folder


@pytest.mark.parametrize("name", COUNTS)
def test_every_glue_task_has_its_exact_row_counts(real_data, name):
    data = load_data(name)
    assert (len(data["train"]), len(data["validation"])) == COUNTS[name]
    columns = ["text", "label"] if name in ("cola", "sst2") else ["text", "text_pair", "label"]
    assert data["validation"].column_names == columns
    assert data_name(data["train"].shuffle(seed=0).select(range(3))) == name


def test_mnli_keeps_the_text_na_and_its_two_dev_sets_apart(real_data):
    matched, mismatched = load_data("mnli"), load_data("mnli-mm")
    assert matched["train"][:]["text_pair"].count("n/a") == 2
    assert matched["validation"][0] != mismatched["validation"][0]


def test_word_labels_are_numbered_by_their_names(real_data):
    rows = load_data("rte")["validation"]
    words = [line.split("\t")[-1] for line in (real_data / "glue/RTE/dev.tsv").read_text().splitlines()[1:]]
    assert rows.features["label"].int2str(rows[:]["label"]) == words


def test_the_sample_is_balanced_and_its_splits_share_nothing(sample):
    assert {name: sum(rows[:]["label"]) / len(rows) for name, rows in sample.items()} == dict.fromkeys(sample, 0.5)
    assert set(sample["train"][:]["text"]).isdisjoint(sample["validation"][:]["text"])


cells = st.text(st.characters(exclude_characters="\t\n", exclude_categories=["Cs"])) | st.sampled_from(
    ['"', '"open', "n/a", "NA", "null", "a\u2028b", "a\x85b", "\\"]
)


@given(st.lists(st.tuples(cells, st.integers(0, 1)), min_size=1), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_any_text_is_read_back_unchanged(rows, newline, bom):
    content = "\ufeff" * bom + "".join(f"{text}\t{label}{newline}" for text, label in [("sentence", "label"), *rows])
    with tempfile.TemporaryDirectory() as root:
        read = builtin.read_glue(write_sst2(Path(root), content), builtin.GLUE["sst2"], "sst2")["validation"]
    assert [(row["text"], row["label"]) for row in read] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("sentence\tlabel\n", "has no rows"),
        ("text\tlabel\nfine\t1\n", "no column 'sentence'"),
        ("sentence\tlabel\nfine\t1\nno label\n", "line 3 has 1 cells, not 2"),
        ("sentence\tlabel\nfine\t2\n", "line 2 has the label '2'"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, monkeypatch, content, message):
    write_sst2(tmp_path, content)
    monkeypatch.setenv("RECIPES_DATA", str(tmp_path))
    with pytest.raises(InputError, match=f"dev.tsv.*{message}"):
        load_data("sst2")


def test_the_hub_is_asked_when_there_is_no_local_copy(tmp_path, monkeypatch):
    """Against a local folder that is laid out like the hub's repository."""
    splits = {"train": 0, "validation_matched": 1, "validation_mismatched": 2}
    for split, label in splits.items():
        rows = {"premise": [split], "hypothesis": ["h"], "label": [label], "idx": [0]}
        datasets.Dataset.from_dict(rows).to_parquet(tmp_path / f"{split}.parquet")
    listed = "".join(f"  - split: {split}\n    path: {split}.parquet\n" for split in splits)
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: mnli\n  data_files:\n{listed}---\n")
    monkeypatch.setenv("RECIPES_DATA", str(tmp_path / "nothing"))
    monkeypatch.setattr(builtin, "GLUE_REPOSITORY", str(tmp_path))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert load_data("mnli-mm")["validation"][0] == {"text": "validation_mismatched", "text_pair": "h", "label": 2}


def test_with_no_source_the_error_says_how_to_get_the_data(no_hub):
    with pytest.raises(InputError, match=r"no route.*glue/MRPC.*RECIPES_DATA"):
        load_data("mrpc")


def test_only_sst2_falls_back_to_the_sample_and_only_on_request(no_hub, capsys):
    assert data_name(load_data_or_sample("sst2")["train"]) == "sample"
    assert "NOTICE" in capsys.readouterr().out
    for call, name in ((load_data, "sst2"), (load_data_or_sample, "mrpc")):
        with pytest.raises(InputError):
            call(name)


def test_columns_are_renamed_and_the_rest_dropped():
    rows = datasets.Dataset.from_dict({"review": ["good"], "stars": [1], "text": ["not this"]})
    assert load_data(rows, text="review", label="stars")["train"][0] == {"text": "good", "label": 1}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("SST-2", "Did you mean 'sst2'"),
        ([], "has no rows"),
        (7, "data is a int"),
        (datasets.Dataset.from_dict({"stars": [1]}), r"no column 'text', only \['stars'\]"),
        (datasets.Dataset.from_dict({"text": ["a", None]}), "Row 1 .* has no 'text'"),
        (datasets.Dataset.from_dict({"text": [1]}), "not text"),
        (datasets.DatasetDict(other=datasets.Dataset.from_dict({"text": ["a"]})), "splits"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        load_data(data)


@given(st.lists(st.sampled_from("abcdefg")).filter(lambda texts: len(set(texts)) > 1))
def test_splitting_loses_no_row_and_puts_no_text_on_both_sides(texts):
    tuning, held_out = (part[:]["text"] for part in held_out_split(load_data(texts))[:2])
    assert tuning and held_out and set(tuning).isdisjoint(held_out)
    assert sorted(tuning + held_out) == sorted(texts)


def test_held_out_rows_are_taken_out_of_the_tuning_rows():
    tuning, _, _ = held_out_split(load_data(["a", "b"]), load_data(["b", "c"]))
    assert tuning[:]["text"] == ["a"]
    with pytest.raises(InputError, match="No rows are left"):
        held_out_split(load_data(["a"]), load_data(["a"]))


def test_samples_depend_on_the_seed_alone(sample):
    first, again, other = (sample_rows(sample["train"], 10, seed)[:] for seed in (0, 0, 1))
    assert first == again != other


def test_a_test_split_serves_as_the_held_out_rows_and_an_unknown_one_is_not_dropped(sample):
    splits = sample["train"].train_test_split(10, seed=0)
    assert load_data(splits)["validation"][:] == splits["test"][:]
    with pytest.raises(InputError, match="holdout"):
        load_data(datasets.DatasetDict(train=splits["train"], holdout=splits["test"]))


def test_a_column_called_labels_holds_the_labels():
    assert load_data(datasets.Dataset.from_dict({"text": ["a"], "labels": [1]}))["train"][0]["label"] == 1
