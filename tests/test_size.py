"""The goal ``size``, from end to end on tiny models, and the rules by which it chooses a file."""

import errno
import gzip
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
from searching import DISCRETE, TASKS, always_positive, chosen, output_error, says, task_case
from serving import served
from tiny import make_model, snapshot

import recipes
from recipes import InputError, storage
from recipes.cli import main
from recipes.goals import size
from recipes.goals.job import open_workspace
from recipes.goals.search import Search

pytestmark = pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning")
STAGES = ["taught", "rounded"]  # as report.json names them


@pytest.fixture
def out(tmp_path, short_search):
    return tmp_path / "out"


def compress(model, out, data="sample", **options):
    return recipes.compress(model, data, "size", **{"max_drop": 0.02, "out": out} | options)


@pytest.mark.slow
def test_the_report_is_of_a_file_that_loads_alone_and_of_a_graph_that_can_be_served(
    trained, out, cache, tokenizer, sample
):
    recipes.compress(trained, "sample", out=out)
    report = compress(trained, out)
    assert report["original"].metrics["accuracy"] > 0.95 and report.verdict == "met"
    assert report == recipes.Report.load(out) and "x smaller than" in str(report)
    assert report["size"].bytes == (out / "model.h5").stat().st_size == chosen(report)["bytes"]
    assert sum(row.bytes for row in storage.describe(out / "model.h5")) < report["original"].bytes / 15
    assert sorted(path.name for path in out.glob("model.*")) == ["model.h5", "model.onnx"] and not list(
        cache.glob("work/*/*")
    )
    alone = recipes.load(shutil.copy(out / "model.h5", out.parent))
    assert recipes.evaluate(alone, "sample", tokenizer=tokenizer).rows[0].metrics == report["size"].metrics
    texts, labels = sample["validation"][:20].values()
    answers = [each["label"] == "POSITIVE" for each in served(out)["classify"](texts)]
    assert sum(answer == label for answer, label in zip(answers, labels, strict=True)) >= 18
    again = recipes.evaluate(out / "model.onnx", "sample", baseline=out)
    assert [row.bytes for row in again.rows] == [report["size"].bytes, report.graph.bytes]
    assert again.rows[1].agreement >= 0.98 and again.rows[1].metrics == report.graph.metrics
    zipped = {name: len(gzip.compress((out / name).read_bytes(), 6)) for name in ("tokenizer.json", *report.sizes)}
    for name, row in {"model.h5": report["size"], "model.onnx": report.graph}.items():
        assert report.sizes[name]["download"] == zipped[name] + zipped["tokenizer.json"]
        assert report.sizes[name]["disk"] == row.bytes
    assert row.bytes < report.sizes["model.onnx"]["memory"] < 1e8 and "MB in memory" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_every_task_goes_through_every_stage_and_keeps_its_answers(name, sample, tokenizer, out):
    model, data = task_case(name, sample, out.parent, neurons=256)
    # A correlation that falls by d allows a relative error of sqrt(2 * d), which must be within the 0.25 below.
    max_drop = 0.05 if name in DISCRETE else 0.02 if "embedding" in name else 0.03
    report = compress(model, out, data, tokenizer=tokenizer, max_drop=max_drop)
    loaded = recipes.load(out / "model.h5")
    assert list(dict.fromkeys(one["stage"] for one in report.candidates)) == STAGES
    assert chosen(report)["share"] <= 0.51 and isinstance(loaded.config.smoothing, dict)
    weights = sum(row.bytes for row in storage.describe(out / "model.h5"))  # HDF5's own 30 kB would swamp them
    assert report["size"].change >= -0.05 and weights < report["original"].bytes / 8
    if name not in DISCRETE:
        assert output_error(model, loaded, tokenizer, sample) < 0.25
    assert output_error(loaded, out / "model.onnx", tokenizer, sample) < 0.1


@pytest.mark.slow
def test_max_mb_is_nearly_filled_and_never_exceeded(trained, out):
    arguments = ["compress", str(trained), "--data", "sample", "--goal", "size", "--out", str(out)]
    assert main([*arguments, "--max-mb", "0.075", "--max-drop", "0.02"]) == 0
    assert 67_000 < (out / "model.h5").stat().st_size <= 75_000


@pytest.mark.parametrize(
    ("max_mb", "message"),
    [
        (1e-5, "over 500 times"),
        pytest.param(0.005, "smallest file had", marks=pytest.mark.slow),
        (0, "above 0"),
        ("5", "is a str"),
    ],
)
def test_a_size_that_cant_be_reached_is_an_error(trained, out, max_mb, message):
    with pytest.raises(InputError, match=message):
        compress(trained, out, max_mb=max_mb)
    assert not out.exists()


def test_max_mb_is_refused_for_another_goal(out):
    with pytest.raises(InputError, match="max_mb is for the goal size"):
        recipes.compress("never/loaded", "sample", max_mb=5, out=out)


@pytest.mark.parametrize("options", [{"max_drop": 0}, {"max_mb": 100}])
def test_nothing_is_rounded_if_nothing_may_be_lost_or_need_be(trained, model, out, options, tokenizer, sample):
    assert says(compress(trained, out, **options), "nothing was rounded")
    torch.testing.assert_close(recipes.load(out / "model.h5").state_dict(), model.state_dict(), rtol=0, atol=0)
    assert output_error(model, out / "model.onnx", tokenizer, sample) < 1e-4


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1] * 100])
def test_too_few_different_rows_give_seven_bits(trained, out, sample, rows):
    report = compress(trained, out, sample["train"].select(rows), eval_data=sample["validation"])
    assert says(report, "needs 64 different rows") and report["size"].agreement > 0.98
    assert report["size"].bytes < report["original"].bytes / 2


@pytest.mark.parametrize("rows", [3, 5])
def test_too_few_rows_for_a_search_still_fit_max_mb(trained, out, sample, rows):
    report = compress(trained, out, sample["train"].select(range(rows)), eval_data=sample["validation"], max_mb=0.1)
    assert says(report, "nearest step") and 85_000 < report["size"].bytes <= 100_000


def test_another_architecture_is_rounded_to_nearest(out, tokenizer, sample):
    model = make_model("mpnet", num_labels=1, hidden_act="silu")
    report = compress(model, out, sample["train"][:]["text"], tokenizer=tokenizer, max_drop=0.05)
    assert says(report, "take only the families Bert") and report["size"].change >= -0.05
    assert {one["stage"] for one in report.candidates} == {"rounded"} and chosen(report)["share"] == 1
    assert sum(row.bytes for row in storage.describe(out / "model.h5")) < report["original"].bytes / 5


def test_a_model_that_could_not_load_alone_or_is_broken_is_refused(out, tokenizer, model):
    class Mine(transformers.BertForSequenceClassification):
        pass

    with pytest.raises(InputError, match="that transformers can rebuild"):
        compress(Mine(model.config), out, tokenizer=tokenizer)
    model.classifier.bias.data[0] = np.nan
    with pytest.raises(InputError, match="NaN or infinite"):
        compress(model, out, tokenizer=tokenizer)


def test_if_no_trial_passes_the_result_is_seven_bits(out, tokenizer, sample):
    model = make_model("mpnet", num_labels=1, hidden_act="silu")
    report = compress(model, out, sample["train"][:]["text"], tokenizer=tokenizer, max_drop=1e-4, eval_rows=5)
    assert (
        says(report, "No smaller file was close enough")
        and output_error(model, recipes.load(out / "model.h5"), tokenizer, sample) < 0.15
    )
    assert report.candidates and not any(one["chosen"] for one in report.candidates)


@pytest.mark.slow
def test_a_file_that_plainly_misses_on_the_held_out_rows_gives_way_to_a_finer_one(trained, model, out, monkeypatch):
    """The search is real, and then its best file is replaced by one that gets half of the reviews wrong."""

    def spoilt(search, gptq, real=size._acceptable):
        storage.save(always_positive(model), search.file((passed := real(search, gptq))[0][-1].number))
        return passed

    monkeypatch.setattr(size, "_acceptable", spoilt)
    report = compress(trained, out)
    assert says(report, "was rejected") and report.verdict == "met", report


def test_a_model_h5_of_the_users_own_is_not_replaced(out):
    out.mkdir()
    (out / "model.h5").write_text("mine")
    with pytest.raises(InputError, match=r"already holds model\.h5"):
        compress("never/loaded", out)


def test_too_few_minutes_and_a_second_run_are_refused(trained, out):
    with pytest.raises(InputError, match=r"too short .* Pass at least 0\.\d"):
        compress(trained, out, minutes=0.001)
    with open_workspace("other", out), pytest.raises(InputError, match="Another run is writing"):
        compress(trained, out)


@pytest.mark.slow
def test_a_kill_or_a_full_disk_in_any_stage_leaves_out_as_it_was_and_the_finished_trials_count(
    trained, out, cache, monkeypatch
):
    recipes.compress(trained, "sample", out=out)
    before, saved = snapshot(out), []
    command = ["compress", trained, "--data", "sample", "--goal", "size", "--max-drop", "0.02", "--out", out]
    with subprocess.Popen([sys.executable, "-m", "recipes", *command]) as run:
        while run.poll() is None and not (found := list(cache.glob("work/*/history.json"))):
            time.sleep(0.01)
        run.kill()
    first = json.loads(found[0].read_bytes())[0]

    def save_at_the_second_try(model, path, real=storage.save):
        saved.append(path.name)
        if saved.count(path.name) == 1:
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(model, path)

    monkeypatch.setattr(storage, "save", save_at_the_second_try)
    for _ in range(20):
        try:
            report = compress(trained, out)
            break
        except OSError:
            assert snapshot(out) == before
    assert report.candidates[0]["seconds"] == first["seconds"] and report.verdict == "met"
    assert list(dict.fromkeys(one["stage"] for one in report.candidates)) == STAGES
    assert saved[::2] == saved[1::2] and len(set(saved)) == len(saved) // 2  # no finished trial was made again


@pytest.mark.slow
def test_the_test_stops_at_its_first_failure_though_a_smaller_file_would_pass(trained, out, monkeypatch):
    tested = []

    def second_fails(search, trial):
        tested.append(trial.step_size)
        return float(len(tested) == 2)

    monkeypatch.setattr(Search, "tested", second_fails)
    report = compress(trained, out, max_drop=0.1)
    steps = sorted(one["coarseness"] for one in report.candidates if one["coarseness"])
    assert len(steps) == 2 and tested == steps and chosen(report)["coarseness"] == steps[0]


@pytest.mark.slow
def test_a_student_whose_first_file_fails_the_test_gives_way_to_a_larger_model(wide, out, monkeypatch):
    monkeypatch.setattr(Search, "tested", lambda search, trial: float(trial.share < 1))
    report = compress(wide, out, max_drop=0.1)
    shares = [one["share"] for one in report.candidates if one["coarseness"]]
    assert shares == sorted(shares) and len(set(shares)) == 3 and chosen(report)["share"] == 1
    assert says(report, "adds to its error rate")


def test_a_graph_that_int8_activations_would_spoil_computes_in_float(trained, model, out, sample, monkeypatch):
    def spoilt(own, path, *rest, target, **options):
        return recipes.export_onnx(own if target == "standard" else always_positive(model), path, *rest, target=target)

    monkeypatch.setattr(size, "export_onnx", spoilt)
    report = compress(trained, out, sample["train"].select(range(3)), eval_data=sample["validation"])
    assert says(report, "so it computes in float") and report.graph.agreement > 0.98 and report.target == "standard"


def test_a_table_that_has_codes_does_not_make_a_lossless_graph_int8(model, tokenizer, out, sample):
    source = recipes.save(model, out.with_name("table.h5"), embeddings="int8")
    assert says(compress(source, out, tokenizer=tokenizer, max_drop=0), "nothing was rounded")
    assert output_error(recipes.load(source), out / "model.onnx", tokenizer, sample) < 1e-4


def test_a_model_that_has_no_graph_still_gets_its_file(trained, out, sample, monkeypatch):
    def refuse(_, path, *__, **___):
        path.write_bytes(b"a graph that doesn't load")
        raise InputError("It can't be written as ONNX.")

    monkeypatch.setattr(size, "export_onnx", refuse)
    report = compress(trained, out, sample["train"].select(range(3)), eval_data=sample["validation"])
    assert says(report, "There is no model.onnx") and report.verdict == "met" and list(report.sizes) == ["model.h5"]
    assert not (out / "model.onnx").exists() and "onnxruntime.Inference" not in (out / "README.md").read_text()
