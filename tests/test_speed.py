"""The goal ``speed``, from end to end on tiny models, and the rules of its search."""

import errno
import subprocess
import sys
import time
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer import modules
from serving import served
from test_embedding import save_embedder
from tiny import WIDTH, make_model, snapshot

import recipes
from recipes import InputError, storage
from recipes.goals import ladder, speed, training_rows
from recipes.goals.judge import Judge
from recipes.goals.ladder import Ladder, Rung
from recipes.goals.workspace import open_workspace
from recipes.measure import Predictor
from recipes.models import load_checkpoint
from recipes.models.shapes import shape_of
from recipes.prune.encoder import Latency

PRICES = np.array([1, 0, 0, 1e-2, 1, 0.1, 1e-2, 0.1, 0.01, 1, 0.1, 1, 0.01])


@pytest.fixture
def quick(monkeypatch):
    """Two short rounds, in which nothing depends on a clock. A tiny model has no time to save."""
    monkeypatch.setattr(ladder, "MOST_RUNGS", 2)
    monkeypatch.setattr("recipes.training.cached_teacher.MOST_STEPS", 6)
    monkeypatch.setattr("recipes.goals.school.MOST_SURVEYED", 2)
    monkeypatch.setattr("recipes.measure.quality.RESAMPLES", 100)
    monkeypatch.setattr(speed, "measure_latency", lambda *args: Latency(PRICES, True))
    monkeypatch.setattr(Judge, "speed", lambda *args: 2.0)


@pytest.fixture
def lenient(quick, monkeypatch):
    """Every student passes, once it has been judged."""
    monkeypatch.setattr(Judge, "strain", lambda *args, real=Judge.strain: (0.7, real(*args)[1]))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def compress(model, out, data="sample", **options):
    return recipes.compress(model, data, "speed", **{"max_drop": 0.2, "out": out} | options)


def chosen(report):
    (one,) = (one for one in report.candidates if one["chosen"])
    return one


def test_the_report_gives_the_real_bytes_and_times_of_a_smaller_model(trained, out, quick, cache):
    report = compress(trained, out)
    assert report.verdict == "met" and report == recipes.Report.load(out) and "Pruned to width" in str(report)
    int8 = recipes.compress(trained, "sample", out=out.with_name("int8"))["int8"]
    assert report["speed"].bytes == (out / "model.onnx").stat().st_size < 0.9 * int8.bytes
    assert report["speed"].latency_ms > 0 and report["speed"].rows_per_second > 0
    shape, one = shape_of(recipes.load(out / "pruned.h5")), chosen(report)
    assert [shape.width, list(shape.heads), list(shape.units)] == [one["width"], one["heads"], one["units"]]
    assert recipes.evaluate(out, "sample").rows[0].metrics == report["speed"].metrics
    assert [each["label"] for each in served(out)["classify"](["a wonderful film"])] in (["POSITIVE"], ["NEGATIVE"])
    assert not list(cache.glob("work/*/*"))


def test_the_result_can_be_pruned_again(trained, out, lenient):
    first = compress(trained, out, max_drop=0.9)
    with pytest.raises(InputError, match=r"would replace .* the model that it starts from"):
        compress(out / "pruned.h5", out)
    second = compress(out / "pruned.h5", out.with_name("again"), max_drop=0.9)
    assert second["speed"].bytes < first["speed"].bytes


def task_cases(name, sample, folder):
    texts = sample["train"][:]["text"]
    if name == "embedding":
        return save_embedder(folder, "distilbert", steps=[modules.Normalize()]), texts
    if name == "dense embedding":
        return save_embedder(folder, "roberta", ("cls", "max"), [modules.Dense(2 * WIDTH, 24)]), texts
    if name == "reranking":
        rows = [{"query": texts[i // 3], "passage": texts[i], "relevance": i % 3} for i in range(300)]
        return make_model("bert", num_labels=1), [*rows, *(row | {"query": f"a {row['query']}"} for row in rows)]
    if name == "question answering":
        rows = [{"question": a, "context": b} for a, b in zip(texts[:200], texts[100:], strict=True)]
        return make_model("distilbert", "QuestionAnswering"), rows
    return {
        "regression": make_model("roberta", num_labels=1),
        "multi-label": make_model("distilbert", num_labels=3, problem_type="multi_label_classification"),
        "tags": make_model("roberta", "TokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"}),
    }[name], texts


@pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning")
@pytest.mark.parametrize(
    "name", ["embedding", "dense embedding", "reranking", "question answering", "regression", "multi-label", "tags"]
)
def test_every_task_is_pruned_and_its_two_files_agree(name, sample, tokenizer, out, lenient, monkeypatch):
    monkeypatch.setattr(ladder, "MOST_RUNGS", 1)
    monkeypatch.setattr(speed.Search, "_missed_by", lambda *args: None)
    monkeypatch.setattr("recipes.goals.school.NARROWING_ALLOWANCE", np.inf)
    model, data = task_cases(name, sample, out.parent)
    report = compress(model, out, data, tokenizer=tokenizer, max_drop=0.9, eval_rows=20)
    assert chosen(report)["width"] < WIDTH
    feed = tokenizer(["a dull film , and a long one"], return_tensors="np")
    session, loaded = recipes.runtime.open_session(out / "model.onnx"), recipes.load(out / "pruned.h5")
    feed = {x.name: feed[x.name] for x in session.get_inputs()}
    expected = loaded(**{name: torch.from_numpy(value) for name, value in feed.items()}, return_dict=True)
    found = session.run(None, feed)[0]
    expected = expected[session.get_outputs()[0].name].detach().numpy()
    assert np.abs(found - expected).max() < 0.1 * max(1, np.abs(expected).max())


def fell_back(report, out, reason):
    return reason in " ".join(report.notes) and "pruned.h5" not in report.files and (out / "model.onnx").exists()


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1] * 100])
def test_too_few_different_rows_give_the_int8_result(trained, out, sample, rows):
    report = compress(trained, out, sample["train"].select(rows), eval_data=sample["validation"])
    assert fell_back(report, out, "Pruning needs 64 different rows")


@pytest.mark.slow
def test_another_architecture_gives_the_int8_result(out, tokenizer, sample):
    report = compress(make_model("mpnet"), out, sample["train"][:]["text"], tokenizer=tokenizer, max_drop=0.9)
    assert fell_back(report, out, "Only the BERT, DistilBERT and RoBERTa families can be pruned")


def test_a_promise_that_no_student_keeps_gives_the_int8_result_and_removes_an_old_student(trained, out, quick):
    assert "pruned.h5" in compress(trained, out, eval_rows=10).files  # not `met`, so that it may be replaced
    report = compress(trained, out, max_drop=1e-6)
    assert fell_back(report, out, "No pruned model was both close enough") and not (out / "pruned.h5").exists()
    assert report["speed"].change >= 0 and all(one["strain"] > 1 and not one["chosen"] for one in report.candidates)


def test_a_student_that_plainly_misses_on_the_held_out_rows_is_not_delivered(trained, out, lenient, monkeypatch):
    def spoil(self, student, *args, **kwargs):
        student.classifier.weight.detach().neg_()

    monkeypatch.setattr(speed.School, "teach", spoil)
    monkeypatch.setattr(ladder, "MOST_RUNGS", 1)
    report = compress(trained, out, max_drop=0.02)
    assert report.verdict == "met" and fell_back(report, out, "points on the held-out ones")


def test_too_few_minutes_are_refused_with_the_minimum(trained, out):
    with pytest.raises(InputError, match=r"too short .* Pass at least 0\.\d"):
        compress(trained, out, minutes=0.001)


def test_a_pruned_h5_of_the_users_own_is_not_replaced(out):
    out.mkdir()
    (out / "pruned.h5").write_text("mine")
    with pytest.raises(InputError, match=r"already holds pruned\.h5"):
        compress("never/loaded", out)


def test_two_runs_cant_write_to_one_out(trained, out):
    with open_workspace("other", out), pytest.raises(InputError, match="Another run is writing"):
        compress(trained, out)


def test_a_full_disk_leaves_out_as_it_was_and_the_finished_rounds_count(trained, out, lenient, monkeypatch):
    recipes.compress(trained, "sample", out=out)
    before, saved = snapshot(out), []

    def save(model, path, real=storage.save):
        saved.append(path.name)
        if len(saved) == 2:
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(model, path)

    monkeypatch.setattr(storage, "save", save)
    with pytest.raises(OSError, match="No space left"):
        compress(trained, out, max_drop=0.9)
    assert snapshot(out) == before
    assert len(compress(trained, out, max_drop=0.9).candidates) == 2
    assert saved == ["round-1.h5", "round-2.h5", "round-2.h5"]


@pytest.mark.slow
def test_a_killed_run_resumes_after_its_last_round(trained, out, cache, quick):
    code = (
        "import sys, numpy, recipes; from recipes.training import cached_teacher; from recipes.goals import speed; "
        f"speed.measure_latency = lambda *args: speed.Latency(numpy.array({PRICES.tolist()}), True); "
        "cached_teacher.MOST_STEPS = 40; "
        "recipes.compress(sys.argv[1], 'sample', 'speed', max_drop=0.2, out=sys.argv[2])"
    )
    with subprocess.Popen([sys.executable, "-c", code, trained, out]) as run:
        while run.poll() is None and not (found := list(cache.glob("work/*/ladder.json"))):
            time.sleep(0.01)
        run.kill()
    first = Ladder.open(found[0]).rungs[0]
    assert not out.exists() and first.speed > 0
    report = compress(trained, out)
    assert report.candidates[0]["seconds"] == first.seconds and len(report.candidates) > 1
    assert report.verdict == "met"


# The search's rules


def climb(path, strain_at, last=16):
    found = Ladder(path / "ladder.json")
    while len(found.rungs) < last and (step := found.next_step()):
        share = step.share or step.parent.share
        assert step.parent is None or step.parent is found.best or step.parent is found.rungs[-1]  # the files kept
        found.add(Rung(len(found.rungs) + 1, share, 8, [1], [1], strain_at(share), 1, 1 / share, 1))
    return found


@pytest.mark.parametrize("edge", [0.03, 0.1, 0.3, 0.7])
def test_the_ladder_ends_near_the_smallest_share_that_passes(tmp_path, edge):
    found = climb(tmp_path, lambda share: edge / share)
    assert edge <= found.best.share < 1.15 * edge
    assert Ladder.open(tmp_path / "ladder.json") == found


def test_the_ladder_gives_up_when_nothing_passes(tmp_path):
    found = climb(tmp_path, lambda share: 50)
    assert found.best is None and len(found.rungs) < 6


def ladder_of(path, *tried):
    return Ladder(path, [Rung(n, share, 8, [1], [1], strain, 1, 1, 1) for n, (share, strain) in enumerate(tried, 1)])


def test_the_ladder_does_not_step_down_past_a_hopeless_share(tmp_path):
    assert ladder_of(tmp_path, (0.6, 0.3)).next_step().share < 0.4
    assert 0.4 < ladder_of(tmp_path, (0.4, 3), (0.6, 0.3)).next_step().share < 0.6


def test_the_ladder_steps_further_back_from_a_worse_failure(tmp_path):
    assert ladder_of(tmp_path, (0.4, 2)).next_step().share < ladder_of(tmp_path, (0.4, 6)).next_step().share < 1


def test_with_nothing_to_deliver_the_last_round_cuts_less(tmp_path):
    assert ladder_of(tmp_path, (0.4, 1.1)).next_step().share is None
    assert ladder_of(tmp_path, (0.4, 1.1)).next_step(last_chance=True).share > 0.4


@pytest.fixture
def judge(trained, sample):
    rows = datasets.Dataset.from_dict({"text": ["a"] * 4000, "label": [0, 1] * 2000})
    original = Predictor.of(load_checkpoint(trained), rows)
    return Judge(original, rows, 20 * np.eye(2)[rows[:]["label"]], 0.01, 1, True)


def flipped(outputs, rows):
    outputs = outputs.copy()
    outputs[rows] = outputs[rows, ::-1]
    return outputs


def test_changes_count_in_full_without_labels_and_for_less_with_them(judge):
    outputs = flipped(judge.reference, np.arange(80))
    assert judge.strain(outputs)[0] < 1 < 2 < replace(judge, labelled=False).strain(outputs)[0]
    assert judge.strain(judge.reference) == (0, 0)


def test_changes_count_in_full_on_a_task_that_an_earlier_student_found_easy(judge):
    assert judge.strain(flipped(judge.reference, np.arange(80)), hardness=0)[0] > 2


def test_labels_excuse_changes_that_are_gains_but_not_any_number_of_them(judge):
    for wrong, passes in ((200, True), (1200, False)):
        flawed = replace(judge, reference=flipped(judge.reference, np.arange(wrong)))
        assert (flawed.strain(judge.reference)[0] <= 1) == passes


def test_outputs_that_are_not_finite_never_pass(judge):
    assert judge.strain(judge.reference * np.nan)[0] > 1


def test_no_tuning_row_or_piece_of_one_is_taught(trained, sample, tokenizer):
    whole = sample["train"][:]["text"]
    pool = datasets.Dataset.from_dict({"text": [*whole, *(" ".join(text.split()[:5]) for text in whole)]})
    tuning, texts = training_rows.divide(Predictor.of(load_checkpoint(trained), pool), pool, 50, 0)
    held = [tokenizer.decode(ids[1:-1]) for ids in tokenizer(tuning[:]["text"])["input_ids"]]
    taught = [tokenizer.decode(text[0, 1:-1]) for text in texts]
    assert len(tuning) == 50 and len(taught) > 400
    assert not [text for text in taught if any(text in row for row in held) and len(text.split()) > 4]
