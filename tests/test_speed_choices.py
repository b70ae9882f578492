"""What the user can ask of the goal ``speed``: a cascade, a limit on the time, another point, and a given student."""

import json
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import transformers
from searching import CALM, chosen, fitted, output_error, redundant, says
from sentence_transformers.sentence_transformer import modules
from serving import served
from test_embedding import save_embedder
from tiny import make_model, make_tokenizer, snapshot, vocabulary

import recipes
from recipes import InputError
from recipes.cascade.routing import Calibration
from recipes.cli import main
from recipes.goals.curve import Outputs, Point, rule_for, timed_rows
from recipes.goals.students import Students
from recipes.measure import Predictor
from recipes.measure.stages import stage_shares
from recipes.models import load_checkpoint
from recipes.runtime import open_session

pytestmark = pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning")


@pytest.fixture
def out(tmp_path, short_search):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def many(sample, tmp_path_factory):
    """A folder with enough rows for a test: each is two reviews of one class."""
    folder, rng = tmp_path_factory.mktemp("many"), np.random.default_rng(0)
    texts, labels = map(np.array, sample["train"][:].values())
    for split, count in ("train", 1600), ("validation", 300):
        rows = [{"text": " ".join(rng.choice(texts[labels == i % 2], 2)), "label": i % 2} for i in range(count)]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def compress(model, data, out, **options):
    return recipes.compress(model, data, "speed", **{"max_drop": 0.05, "out": out} | options)


def written(report):
    (one,) = (one for one in report.curve if one["chosen"])
    return one


@pytest.mark.slow
def test_a_cascade_is_one_file_and_any_other_point_needs_no_training(wide, many, out, monkeypatch, capsys):
    with pytest.raises(InputError, match="there is none for this model"):
        compress(wide, many, out, point=1)
    report = compress(wide, many, out)
    assert report.stages, report
    assert report.verdict == "met" and says(report, "fixed-sequence test") and "pruned.h5" in report.files
    assert [one["stage"] for one in report.stages] == written(report)["stages"] and report == recipes.Report.load(out)
    assert report.stages[0]["stage"] == "n-grams" and report.stages[0]["share"] > 0.5
    assert sum(one["share"] for one in report.stages) == pytest.approx(1) and written(report)["bound"] <= 0.05
    assert all(words in str(report) for words in ("mean", "Cascade", "(written)")) and report.plot_curve().axes
    again = recipes.evaluate(out, many)
    assert again.rows[0].metrics == report["speed"].metrics and again.stages[0]["share"] == report.stages[0]["share"]
    texts, labels = recipes.load_data(many)["validation"][:20].values()
    answers = [each["label"] == "POSITIVE" for each in served(out)["classify"](texts)]
    assert sum(answer == label for answer, label in zip(answers, labels, strict=True)) >= 18

    monkeypatch.delattr(Students, "distil")
    alone = next(one["point"] for one in report.curve if one["stages"] == ["student"])
    for number, stages in (1, ["original"]), (alone, ["student"]):
        folder = out.with_name(f"point{number}")
        other = compress(wide, many, folder, point=number)
        assert written(other)["stages"] == stages and not other.stages and other.verdict == "met"
        assert ("pruned.h5" in other.files) == (number > 1)
        assert [each.name for each in open_session(folder / "model.onnx").get_outputs()] == ["logits"]
    command = ["compress", str(wide), "--data", str(many), "--goal", "speed", "--max-drop", "0.05", "--out", str(out)]
    before = snapshot(out)
    assert main([*command, "--point", "99"]) == 2 and "There is no point 99" in capsys.readouterr().err
    assert snapshot(out) == before
    monkeypatch.setattr("recipes.goals.output._standing", lambda report: -written(report)["point"])
    compress(wide, many, out.with_name("point1"), point=alone)  # in place of a point with a better verdict
    assert written(recipes.Report.load(out.with_name("point1")))["point"] == alone


@pytest.mark.slow
def test_without_a_cascade_the_curve_has_single_models(wide, many, out):
    report = compress(wide, many, out, cascade=False)
    assert written(report)["stages"] == ["student"] and all(len(one["stages"]) == 1 for one in report.curve)


@pytest.mark.slow
def test_max_ms_gives_the_best_model_within_it_or_says_what_can_be_had(wide, out):
    """Here a megabyte stands for a millisecond."""
    whole = compress(wide, "sample", out, max_ms=100)
    assert says(whole, "The whole model is within max_ms") and not whole.candidates
    limit = 0.7 * whole["speed"].bytes / 1e6
    report = compress(wide, "sample", out.with_name("less"), max_ms=limit, max_drop=0)
    assert report["speed"].bytes <= 1e6 * limit and report["speed"].agreement > 0.95
    with pytest.raises(InputError, match=r"max_ms=1e-06 can't be reached.* add point=(\d+)") as error:
        compress(wide, "sample", out.with_name("tiny"), max_ms=1e-6)
    number = int(str(error.value).partition("point=")[2].split()[0])
    assert "pruned.h5" in compress(wide, "sample", out.with_name("tiny"), max_ms=1e-6, point=number).files


@pytest.mark.parametrize("task", ["multi-label", "reranking"])
def test_a_points_file_gives_what_the_curve_worked_out_for_it(task, sample, tokenizer, tmp_path):
    texts, classes = sample["train"][:60]["text"], 1 if task == "reranking" else 3
    rows = [{"query": texts[i // 5 + i // 7], "passage": texts[i], "relevance": i % 3} for i in range(60)]
    rows = recipes.load_data(rows if task == "reranking" else texts)["train"]
    for name, kind in ("history-1", "distilbert"), ("original", "bert"):
        model = make_model(kind, num_labels=classes)
        recipes.export_onnx(model, tmp_path / f"{name}.onnx")
    original = Predictor.of(load_checkpoint(model, tokenizer, task=task), rows, task=task)
    job = SimpleNamespace(original=original, workspace=SimpleNamespace(folder=tmp_path), batch_size=4)
    outputs, rule = Outputs(job, rows := original.task.sample(rows)), rule_for(job)
    first = outputs["history-1"][np.isfinite(outputs["history-1"])].reshape(-1, classes)
    threshold = float(np.sort(rule.confidence(2 * first))[19:21].mean())
    point = Point(["history-1", "original"], 0, 0, [Calibration(2), Calibration()], [threshold])
    cascade = original.using(point.write(job, tmp_path, tmp_path / "cascade.onnx"))
    np.testing.assert_allclose(found := cascade.predict(rows, 4), point.outputs(rule, outputs), atol=1e-4)
    stages = stage_shares(cascade, rows, 4, found, outputs["original"])
    assert stages[1]["stage"] == "original" and stages[1]["share"] == pytest.approx(20 / len(first))
    assert stages[1]["agreement"] == (None if task == "reranking" else 1)


@pytest.mark.parametrize(("batch_size", "count"), [(1, 200), (64, 192), (256, 200)])
def test_whole_batches_are_timed(trained, sample, batch_size, count):
    original = Predictor.of(load_checkpoint(trained), rows := sample["validation"])
    job = SimpleNamespace(original=original, held_out=rows, tuning=sample["train"], batch_size=batch_size, seed=0)
    assert len(timed_rows(job)) == count


def save_student(folder, kind="bert", tokenizer=None, **changes):
    make_model(kind, None, num_hidden_layers=1, initializer_range=0.05, **changes).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_pretrained_student_serves_a_family_that_cant_be_pruned(trained, sample, tokenizer, out, monkeypatch):
    """The student is an encoder that knows the words, and has no head."""
    monkeypatch.setattr("recipes.training.cached_teacher.MOST_STEPS", 150)
    model = make_model("albert", intermediate_size=512, num_hidden_layers=1, id2label={0: "no", 1: "yes"}, **CALM)
    rows = datasets.concatenate_datasets(list(sample.values()))
    texts, labels = rows[:].values()
    feed = tokenizer(texts, padding=True, return_tensors="pt")
    model = fitted(model, feed, labels=feed["input_ids"].new_tensor(labels))
    for part in (load_checkpoint(trained).model.base_model, tokenizer):
        part.save_pretrained(student := out.with_name("student"))
    report = compress(model, texts, out, tokenizer=tokenizer, student=student, max_drop=0.4)
    assert "pruned.h5" in report.files, report
    config = recipes.load(out / "pruned.h5").config
    assert (config.model_type, config.id2label[1]) == (load_checkpoint(trained).model.config.model_type, "yes")
    assert report["speed"].agreement > 0.75  # with no labels to learn from, and half of the rows in each class


@pytest.mark.slow
def test_a_pretrained_student_of_an_embedder_gives_vectors_in_the_originals_space(sample, tokenizer, out):
    """The student is the embedder without its spare neurons, so all that it lacks is the right new linear layer."""
    student = save_embedder(out.with_name("student"), "bert", steps=[modules.Normalize()])
    model = redundant(load_checkpoint(student).model)
    report = compress(model, sample["train"][:]["text"], out, tokenizer=tokenizer, student=student, max_drop=0.1)
    assert chosen(report) and report.retrieval and "2_Dense/config.json" in report.files
    assert output_error(model, out / "model.onnx", tokenizer, sample) < 0.25


def test_a_student_that_cant_stand_in_is_refused(trained, out):
    other = transformers.BertTokenizer(vocab=vocabulary() | {"zzz": len(vocabulary())})
    for student, words in (
        (save_student(out.with_name("a"), tokenizer=other), "has another vocabulary"),
        (save_student(out.with_name("b"), max_position_embeddings=8), "Pass max_length=8"),
        (save_student(out.with_name("c"), "albert"), "can't be a student"),
        (3, "Pass a hub name or a folder"),
    ):
        with pytest.raises(InputError, match=words):
            compress(trained, "sample", out, student=student)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"goal": "int8", "max_ms": 1}, "max_ms is for the goal speed"),
        ({"goal": "size", "student": "x"}, "student is for the goal speed"),
        ({"goal": "speed", "max_ms": 0}, "max_ms"),
        ({"goal": "speed", "point": 0}, "point"),
        ({"goal": "speed", "cascade": "no"}, "cascade"),
    ],
)
def test_bad_choices_are_refused_before_a_model_is_loaded(options, words, out):
    with pytest.raises(InputError, match=words):
        recipes.compress("never/loaded", "sample", out=out, **options)
