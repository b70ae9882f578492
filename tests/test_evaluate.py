import copy
import itertools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import recipes
from recipes import InputError
from recipes.measure import Predictor, compare, interleave, timing
from recipes.models import load_checkpoint


def with_classes_swapped(model):
    swapped = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in swapped.classifier.parameters():
            parameter.copy_(parameter.flip(0))
    swapped.config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    return swapped


def test_the_score_is_that_of_plain_transformers(model, tokenizer, sample):
    rows = sample["validation"][:]
    with torch.no_grad():
        logits = model(**tokenizer(rows["text"], padding=True, return_tensors="pt")).logits.numpy()
    predicted = Predictor.of(load_checkpoint(model, tokenizer), sample["validation"]).predict(sample["validation"])
    np.testing.assert_allclose(predicted, logits, atol=1e-4)  # so sorting by length was undone
    report = recipes.evaluate(model, "sample", tokenizer=tokenizer)
    assert report.rows[0].metrics["accuracy"] == np.mean(logits.argmax(1) == rows["label"])
    assert report.verdict is None


@pytest.mark.parametrize("labelled", [True, False])
def test_permuting_a_models_named_classes_leaves_its_score_unchanged(model, tokenizer, sample, labelled):
    data = sample if labelled else sample.remove_columns("label")
    report = recipes.evaluate(with_classes_swapped(model), data, baseline=model, tokenizer=tokenizer)
    assert report["model"].metrics == report["baseline"].metrics
    assert report["model"].metrics["accuracy"] > 0.95 and report["model"].agreement == 1


def test_a_bare_onnx_file_carries_its_classes_but_needs_a_tokenizer(model, trained, tmp_path):
    path = recipes.export_onnx(with_classes_swapped(model), tmp_path / "bare.onnx")
    with pytest.raises(InputError, match="no tokenizer beside"):
        recipes.evaluate(path, "sample")
    report = recipes.evaluate(path, "sample", tokenizer=trained, baseline=trained, eval_rows=60)
    assert (report.verdict, report.eval_rows, report["model"].agreement) == ("unclear", 60, 1)


@pytest.mark.filterwarnings("ignore")
def test_a_file_from_another_exporter_is_scored_with_the_config_beside_it(model, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "theirs", ignore=shutil.ignore_patterns("*.safetensors"))
    names, ids = ["input_ids", "attention_mask"], torch.tensor([[2, 9, 3, 0]], dtype=torch.int32)
    model.set_attn_implementation("eager")
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        model, (ids, ids.sign()), folder / "model.onnx", input_names=names, dynamic_axes=axes, dynamo=False
    )
    assert recipes.evaluate(folder, "sample", baseline=trained)["model"].agreement == 1


def test_a_damaged_or_missing_file_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x09\x12")
    for name, message in (("cut.onnx", "can't load"), ("absent.onnx", "no file")):
        with pytest.raises(InputError, match=f"{message} .*{name}"):
            recipes.evaluate(tmp_path / name, "sample")


def test_unlabelled_rows_need_a_baseline(trained):
    with pytest.raises(InputError, match="no labels"):
        recipes.evaluate(trained, ["a text"])


def test_speed_is_measured_and_a_slower_variant_is_called_so(trained, sample, monkeypatch):
    now, rows = [0.0], sample["validation"]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    original = Predictor.of(load_checkpoint(trained), rows)

    class Costing:
        inputs, threads, batch_sensitive, size = ("input_ids",), 1, False, staticmethod(lambda: 1)

        def __init__(self, seconds_a_row):
            self.seconds = seconds_a_row

        def __call__(self, feed):
            now[0] += self.seconds * len(feed["input_ids"])
            return {"logits": np.zeros((len(feed["input_ids"]), 2))}

    variants = {"a": original.using(Costing(0.002)), "b": original.using(Costing(0.005))}
    report = compare(variants, rows, max_drop=0.01)
    assert [(row.latency_ms, row.rows_per_second) for row in report.rows] == [
        pytest.approx((2, 500)),
        pytest.approx((5, 200)),
    ]
    assert "On this CPU, b is not faster than a." in report.notes
    assert compare(variants, rows, max_drop=0.01, expect_faster=False).notes == report.notes[:-1]


def test_contestants_take_turns_on_the_same_items_until_time_is_up(monkeypatch):
    clock, calls = itertools.count(), []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: next(clock))
    contestants = {name: lambda item, name=name: calls.append((item, name)) for name in "ab"}
    times = interleave(contestants, range(1000), turn=1, seconds=100)
    assert 10 < len(times["a"]) == len(times["b"]) < 25
    assert [item for item, _ in calls] == sorted(item for item, _ in calls)
    assert len({name for _, name in calls[4::2]}) == 2  # each gets to go first


def test_a_checkpoints_folder_means_its_weights_even_with_an_onnx_file_in_it(model, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "both")
    report = recipes.evaluate(recipes.export_onnx(model, folder / "model.onnx", int8=True), "sample", baseline=folder)
    assert report["baseline"].bytes == (folder / "model.safetensors").stat().st_size
    assert "The baseline is both," in report.notes[-1]


def test_long_texts_get_smaller_batches(trained):
    rows = recipes.load_data(["good " * 600] * 20 + ["good"] * 32)["train"]
    batches = Predictor.of(load_checkpoint(trained), rows).batches(rows, 32, by_length=True)
    assert [len(batch) for batch in batches] == [32, 8, 8, 4]


@pytest.mark.parametrize("names", [["negative", "positive"], ["positive", "negative"]])
def test_a_model_that_is_no_better_than_guessing_is_called_so(trained, names):
    notes = recipes.evaluate(trained, "sample", label_names=names).notes
    assert any("no better than" in note for note in notes) == (names[0] == "positive")


def test_a_saved_file_is_scored_by_its_path_or_its_folder(trained, model, tokenizer, tmp_path):
    path = recipes.save(model, tmp_path / "model.h5", int8=True)
    with pytest.raises(InputError, match="no tokenizer beside"):
        recipes.evaluate(path, "sample")
    tokenizer.save_pretrained(tmp_path)
    for source in (path, tmp_path):
        row = recipes.evaluate(source, "sample", baseline=trained).rows[-1]
        assert row.bytes == path.stat().st_size and row.agreement > 0.98


@pytest.mark.slow
def test_scoring_needs_no_writable_hugging_face_cache(trained, tmp_path):
    (tmp_path / "file").touch()  # no folder can be made below a file, even by root
    (tmp_path / "rows.csv").write_text("text,label\nA dull mess.,0\nA warm delight.,1\n")
    command = [sys.executable, "-m", "recipes", "evaluate", trained, "--data", tmp_path / "rows.csv"]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    done = subprocess.run(command, env=settings | {"HF_HOME": str(tmp_path / "file" / "hf")}, capture_output=True)
    assert done.returncode == 0 and b"accuracy" in done.stdout, done.stderr
