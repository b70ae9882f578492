"""The goal ``size``, from end to end on tiny models, and the rules of its search."""

import errno
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
from serving import served
from test_speed import chosen, task_cases
from tiny import make_model, snapshot

import recipes
from recipes import InputError, storage
from recipes.cli import main
from recipes.goals import shrinking
from recipes.goals.judge import Judge
from recipes.goals.trials import Trial, Trials, next_point
from recipes.goals.workspace import open_workspace

pytestmark = pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A few short trials, in which nothing depends on a clock."""
    for name, value in {"MOST_CUTS": 1, "MOST_ROUNDINGS": 3, "MOST_MEASURED": 3}.items():
        monkeypatch.setattr(shrinking, name, value)
    monkeypatch.setattr("recipes.training.cached_teacher.MOST_STEPS", 6)
    monkeypatch.setattr("recipes.goals.school.MOST_SURVEYED", 2)
    monkeypatch.setattr("recipes.measure.quality.RESAMPLES", 100)


@pytest.fixture
def lenient(monkeypatch):
    """Every trial passes, and each is closer than the last."""
    strains = iter(np.linspace(0.8 * shrinking.PRUNING_STRAIN, 0.1, 50).tolist())
    monkeypatch.setattr(Judge, "strain", lambda *args, real=Judge.strain: (next(strains), real(*args)[1]))
    monkeypatch.setattr(shrinking, "MOST_ROUNDINGS", 1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def compress(model, out, data="sample", **options):
    return recipes.compress(model, data, "size", **{"max_drop": 0.1, "out": out} | options)


def says(report, words):
    return words in " ".join(report.notes)


def test_the_report_is_of_the_file_which_loads_alone_and_can_be_served(trained, out, cache, tokenizer, tmp_path):
    report = compress(trained, out)
    assert report.verdict == "met" and report == recipes.Report.load(out) and "x smaller than" in str(report)
    assert report["size"].bytes == (out / "model.h5").stat().st_size == chosen(report)["bytes"]
    assert sum(row.bytes for row in storage.describe(out / "model.h5")) < report["original"].bytes / 15
    assert "model.onnx" not in report.files and not list(cache.glob("work/*/*"))
    alone = recipes.load(shutil.copy(out / "model.h5", tmp_path))
    assert recipes.evaluate(alone, "sample", tokenizer=tokenizer).rows[0].metrics == report["size"].metrics
    assert served(out)["classify"](["a wonderful film"])[0]["label"] in ("POSITIVE", "NEGATIVE")
    assert recipes.evaluate(out / "fast.onnx", "sample", baseline=out).rows[1].agreement >= 0.98


@pytest.mark.parametrize(
    "name", ["embedding", "dense embedding", "reranking", "question answering", "regression", "multi-label", "tags"]
)
def test_every_task_goes_through_every_stage(name, sample, tokenizer, out, lenient, monkeypatch):
    monkeypatch.setattr(shrinking, "FIRST_COARSENESS", 0.2)
    model, data = task_cases(name, sample, out.parent)
    report = compress(model, out, data, tokenizer=tokenizer, max_drop=0.99, eval_rows=20)
    assert [one["stage"] for one in report.candidates] == ["pruned", "taught", "rounded", "mended"]
    assert chosen(report) == report.candidates[-1] and 0.3 < chosen(report)["share"] <= 0.51
    loaded, feed = recipes.load(out / "model.h5"), tokenizer(["a dull film , and a long one"], return_tensors="np")
    assert isinstance(loaded.config.smoothing, dict)
    session = recipes.runtime.open_session(recipes.export_onnx(loaded, out / "fast.onnx", int8=True, tokenizer=out))
    feed = {x.name: feed[x.name] for x in session.get_inputs()}
    expected = loaded(**{name: torch.from_numpy(value) for name, value in feed.items()}, return_dict=True)
    expected = expected[session.get_outputs()[0].name].detach().numpy()
    assert np.abs(session.run(None, feed)[0] - expected).max() < 0.1 * max(1, np.abs(expected).max())


def test_max_mb_is_nearly_filled_and_never_exceeded(trained, out, monkeypatch):
    monkeypatch.setattr(shrinking, "MOST_ROUNDINGS", 7)
    arguments = ["compress", str(trained), "--data", "sample", "--goal", "size", "--out", str(out)]
    assert main([*arguments, "--max-mb", "0.075", "--max-drop", "0.1"]) == 0
    assert 67_000 < (out / "model.h5").stat().st_size <= 75_000


@pytest.mark.parametrize(
    ("max_mb", "message"), [(1e-5, "over 500 times"), (0.005, "smallest file had"), (0, "above 0"), ("5", "is a str")]
)
def test_a_size_that_cant_be_reached_is_an_error(trained, out, max_mb, message):
    with pytest.raises(InputError, match=message):
        compress(trained, out, max_mb=max_mb)
    assert not out.exists()


def test_max_mb_is_refused_for_another_goal(out):
    with pytest.raises(InputError, match="max_mb is for the goal size"):
        recipes.compress("never/loaded", "sample", max_mb=5, out=out)


@pytest.mark.parametrize("options", [{"max_drop": 0}, {"max_mb": 100}])
def test_nothing_is_rounded_if_nothing_may_be_lost_or_need_be(trained, model, out, options):
    assert says(compress(trained, out, **options), "nothing was rounded")
    torch.testing.assert_close(recipes.load(out / "model.h5").state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1] * 100])
def test_too_few_different_rows_give_seven_bits(trained, out, sample, rows):
    report = compress(trained, out, sample["train"].select(rows), eval_data=sample["validation"])
    assert says(report, "needs 64 different rows") and report["size"].agreement > 0.98
    assert report["size"].bytes < report["original"].bytes / 2


def test_another_architecture_is_rounded_plainly(out, tokenizer, sample):
    report = compress(make_model("mpnet"), out, sample["train"][:]["text"], tokenizer=tokenizer, max_drop=0.3)
    assert says(report, "Only the BERT, DistilBERT and RoBERTa families") and report.verdict == "met"
    assert {one["stage"] for one in report.candidates} == {"rounded"} and chosen(report)["share"] == 1


def test_a_model_that_could_not_load_alone_or_is_broken_is_refused(out, tokenizer, model):
    class Mine(transformers.BertForSequenceClassification):
        pass

    with pytest.raises(InputError, match="that transformers can rebuild"):
        compress(Mine(model.config), out, tokenizer=tokenizer)
    model.classifier.bias.data[0] = np.nan
    with pytest.raises(InputError, match="NaN or infinite"):
        compress(model, out, tokenizer=tokenizer)


def test_if_no_trial_passes_the_result_is_seven_bits(trained, out, monkeypatch):
    monkeypatch.setattr(Judge, "strain", lambda *args: (3.0, 1.0))
    report = compress(trained, out)
    assert says(report, "No smaller file was close enough") and report["size"].agreement > 0.98
    assert report.candidates and not any(one["chosen"] for one in report.candidates)


def test_a_file_that_plainly_misses_on_the_held_out_rows_is_not_delivered(trained, out, lenient, monkeypatch):
    monkeypatch.setattr(shrinking, "fine_tune_scales", lambda model, *args: model.classifier.weight.detach().neg_())
    report = compress(trained, out, max_drop=0.02)
    assert report.verdict == "met" and says(report, "points on the held-out rows")


def test_a_finer_trial_stands_in_for_one_that_misses(trained, out, monkeypatch):
    monkeypatch.setattr(Judge, "strain", lambda *args: (0.0, 1.0))
    monkeypatch.setattr(shrinking, "fine_tune_scales", lambda *args: None)
    monkeypatch.setattr(shrinking, "FIRST_COARSENESS", 0.5)
    monkeypatch.setattr(shrinking, "MOST_ROUNDINGS", 7)
    report = compress(trained, out, max_drop=0.05)
    assert report.verdict == "met" and says(report, "was rejected") and chosen(report)["coarseness"] == 0.5


def test_a_rerun_with_another_goal_leaves_one_model(trained, out, lenient):
    recipes.compress(trained, "sample", out=out)
    compress(trained, out, max_drop=0.5)
    assert [path.name for path in out.glob("model.*")] == ["model.h5"]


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


@pytest.mark.parametrize("failing", [2, 3, 4])
def test_a_full_disk_leaves_out_as_it_was_and_the_finished_trials_count(trained, out, lenient, monkeypatch, failing):
    recipes.compress(trained, "sample", out=out)
    before, saved = snapshot(out), []

    def save(model, path, real=storage.save):
        saved.append(int(path.stem.removeprefix("trials-")))
        if len(saved) == failing:
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(model, path)

    monkeypatch.setattr(storage, "save", save)
    with pytest.raises(OSError, match="No space left"):
        compress(trained, out, max_drop=0.9)
    assert snapshot(out) == before
    assert chosen(compress(trained, out, max_drop=0.9))["stage"] == "mended"
    assert saved == sorted([1, 2, 3, 4, failing])


@pytest.mark.slow
def test_a_killed_run_resumes_after_its_last_trial(trained, out, cache):
    code = "import sys, recipes; recipes.compress(sys.argv[1], 'sample', 'size', max_drop=0.1, out=sys.argv[2])"
    with subprocess.Popen([sys.executable, "-c", code, trained, out]) as run:
        while run.poll() is None and not (found := list(cache.glob("work/*/trials.json"))):
            time.sleep(0.01)
        run.kill()
    first = Trials.open(found[0]).done[0]
    assert not out.exists()
    report = compress(trained, out)
    assert report.candidates[0]["seconds"] == first.seconds and report.verdict == "met"


# The search's rules


def after(tmp_path, strains):
    """A search that is out of time, and has tried these values of coarseness."""
    done = [Trial(n, "rounded", 1.0, x, 1000, strain, 1.0, 1.0) for n, (x, strain) in enumerate(strains.items(), 1)]
    search = shrinking.Shrinking(None, None, None, Trials(tmp_path / "trials.json", done), None, 0, 1)
    search._round = lambda: None
    return search


def test_a_pass_beside_a_far_worse_failure_is_taken_for_luck(tmp_path):
    assert after(tmp_path, {1.5: 0.6, 1.6: 1.2, 1.0: 0.4}).run().coarseness == 1.5
    assert after(tmp_path, {1.5: 0.6, 1.6: 3.4, 1.0: 0.4}).run().coarseness == 1.0
    alone = after(tmp_path, {1.5: 0.6, 1.6: 3.4})
    assert alone._next_coarseness(None, 0) < 1.5
    assert alone.run().coarseness == 1.5
    assert after(tmp_path, {1.5: 1.1, 1.6: 3.4}).run() is None


def searched(load):
    points, x = [], 1.5
    while x is not None:
        points.append((x, load(x)))
        x = next_point(points, 2, (1 / 32, 64), 1.1)
    return points


@pytest.mark.parametrize("edge", [0.05, 0.9, 1.5, 20])
@pytest.mark.parametrize("power", [1, 2, 4])
def test_the_search_ends_near_the_largest_value_that_passes(edge, power):
    points = searched(lambda x: (x / edge) ** power)
    assert edge / 1.17 < max(x for x, load in points if load <= 1) <= edge and len(points) < 10


@pytest.mark.parametrize(("load", "end"), [(0, 64), (1.001, 1 / 32), (1000, 1 / 32)])
def test_the_search_stops_at_either_end(load, end):
    assert searched(lambda x: load)[-1][0] == pytest.approx(end, rel=0.05)
