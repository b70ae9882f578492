"""SetFit's classifiers: the graph holds the head, and gives that head's own probabilities."""

import json
import shutil
import sys
from types import ModuleType

import joblib
import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from serving import served
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.svm import SVC
from test_embedding import save_embedder
from tiny import WIDTH

import recipes
from recipes.measure import Predictor
from recipes.models import load_checkpoint
from recipes.tasks import trainable_task

TWO, THREE = np.arange(60) % 2, np.arange(60) % 3
FLAGS = np.stack([TWO, THREE == 0, THREE == 1], axis=1).astype(int)


@pytest.fixture(scope="module")
def texts(sample):
    return sample["train"][:60]["text"]


@pytest.fixture(scope="module")
def body(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("body"))


@pytest.fixture(scope="module")
def vectors(body, texts):
    return SentenceTransformer(str(body), device="cpu").encode(texts)


def save(body, folder, head, **settings):
    shutil.copytree(body, folder := folder / "setfit")
    joblib.dump(head, folder / "model_head.pkl")
    if settings:
        (folder / "config_setfit.json").write_text(json.dumps(settings))
    return folder


def probabilities(folder, texts):
    """From PyTorch, after a check that the ONNX file gives the same."""
    checkpoint, rows = load_checkpoint(folder, trust_code=True), recipes.load_data(texts)["train"]
    ours = Predictor.of(checkpoint, rows)
    logits, file = ours.predict(rows), recipes.export_onnx(checkpoint, folder.parent / "model.onnx")
    np.testing.assert_allclose(ours.using(file).predict(rows), logits, atol=1e-3)
    assert file.writer == "direct" and ours.max_length == 16
    return expit(logits) if ours.task.name == "multi-label" else softmax(logits, axis=1)


@pytest.mark.filterwarnings("ignore:Label .* is present in all training examples")
@pytest.mark.parametrize(
    ("head", "labels"),
    [
        (LogisticRegression(), TWO),
        (LogisticRegression(fit_intercept=False), THREE),
        (OneVsRestClassifier(LogisticRegression()), TWO),
        (OneVsRestClassifier(LogisticRegression()), THREE),
        (OneVsRestClassifier(LogisticRegression()), np.column_stack([FLAGS, 0 * TWO])),
        (MultiOutputClassifier(LogisticRegression()), FLAGS),
    ],
)
def test_the_probabilities_are_scikit_learns(body, texts, vectors, tmp_path, head, labels):
    expected = head.fit(vectors, labels).predict_proba(vectors)
    expected = np.stack(expected, axis=1)[:, :, 1] if isinstance(expected, list) else expected
    np.testing.assert_allclose(probabilities(save(body, tmp_path, head), texts), expected, atol=1e-4)


def test_an_older_pickle_keeps_its_one_vs_rest_scheme(body, texts, vectors, tmp_path):
    head = LogisticRegression().fit(vectors, THREE)
    head.multi_class, odds = "ovr", expit(head.decision_function(vectors))
    expected = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(probabilities(save(body, tmp_path, head), texts), expected, atol=1e-4)


def test_vectors_are_cut_and_then_normalised_before_the_head(texts, tmp_path):
    body = save_embedder(tmp_path, steps=[modules.Dense(WIDTH, 24)], truncate_dim=10)
    vectors = SentenceTransformer(str(body), device="cpu").encode(texts, normalize_embeddings=True)
    head = LogisticRegression(C=100).fit(vectors, THREE)
    found = probabilities(save(body, tmp_path, head, normalize_embeddings=True), texts)
    np.testing.assert_allclose(found, head.predict_proba(vectors), atol=1e-4)


@pytest.mark.parametrize("multitarget", [False, True])
def test_a_pytorch_head_is_read_without_setfit(body, texts, vectors, tmp_path, monkeypatch, multitarget):
    with monkeypatch.context() as patch:
        for name in ("setfit", "setfit.modeling"):
            patch.setitem(sys.modules, name, module := ModuleType(name))
        module.SetFitHead = type("SetFitHead", (torch.nn.Module,), {"__module__": "setfit.modeling"})
        head = module.SetFitHead()
        head.linear, head.temperature, head.eps, head.multitarget = torch.nn.Linear(WIDTH, 3), 0.5, 1e-5, multitarget
        folder = save(body, tmp_path, head)
    logits = head.linear(torch.from_numpy(vectors)).detach().numpy() / (0.5 + 1e-5)
    expected = expit(logits) if multitarget else softmax(logits, axis=1)
    np.testing.assert_allclose(probabilities(folder, texts), expected, atol=1e-4)
    assert "setfit" not in sys.modules


@pytest.mark.parametrize(
    ("classes", "labels", "names"),
    [
        ([0, 1], ["tea", "soup"], ["tea", "soup"]),
        ([0, 2], ["tea", "soup", "bread"], ["tea", "bread"]),
        (["tea", "soup"], ["tea", "soup"], ["soup", "tea"]),
        ([1, 5], None, ["1", "5"]),
    ],
)
def test_classes_are_named_as_setfit_names_them(body, vectors, tmp_path, classes, labels, names):
    folder = save(body, tmp_path, LogisticRegression().fit(vectors, np.array(classes)[TWO]), labels=labels)
    assert load_checkpoint(folder, trust_code=True).model.config.id2label == dict(enumerate(names))


def test_compress_serves_a_classifier_that_is_measured_again_as_one(body, texts, vectors, tmp_path):
    head, names = LogisticRegression().fit(vectors, THREE), np.array(["tea", "soup", "bread"])
    folder, expected = save(body, tmp_path, head, labels=names.tolist()), names[head.predict(vectors)]
    rows = [{"text": text, "label": str(label)} for text, label in zip(texts, expected, strict=True)]
    report = recipes.compress(folder, rows, out=tmp_path / "out", max_drop=0.3, trust_code=True)
    assert (report.task, report.writer, report["original"].metrics["accuracy"]) == ("classification", "direct", 1)
    assert np.mean([one["label"] for one in served(tmp_path / "out")["classify"](texts)] == expected) > 0.9
    assert recipes.evaluate(tmp_path / "out", rows)["model"].metrics["accuracy"] > 0.9


def test_a_saved_file_keeps_the_head_and_its_classes(body, texts, vectors, tmp_path):
    head = OneVsRestClassifier(LogisticRegression()).fit(vectors, FLAGS)
    checkpoint = load_checkpoint(save(body, tmp_path, head, labels=["a", "b", "c"]), trust_code=True)
    recipes.save(checkpoint.model, tmp_path / "model.h5")
    again, rows = load_checkpoint(recipes.load(tmp_path / "model.h5"), checkpoint.tokenizer), recipes.load_data(texts)
    ours = Predictor.of(again, rows["train"])
    assert (ours.task.name, ours.task.classes) == ("multi-label", ("a", "b", "c"))
    np.testing.assert_allclose(expit(ours.predict(rows["train"])), head.predict_proba(vectors), atol=1e-4)
    with pytest.raises(recipes.InputError, match="can't be given a new head"):
        load_checkpoint(checkpoint, new_head=["a", "b"])


def test_distillation_refuses_it_by_name(body, vectors, tmp_path):
    checkpoint = load_checkpoint(save(body, tmp_path, LogisticRegression().fit(vectors, TWO)), trust_code=True)
    with pytest.raises(recipes.InputError, match="a head on a sentence embedder"):
        trainable_task(checkpoint)


def test_the_pickle_is_read_only_with_trust_code(body, tmp_path, monkeypatch):
    folder = save(body, tmp_path, None)
    monkeypatch.setattr(joblib, "load", lambda _: pytest.fail("The pickle was read."))
    with pytest.raises(recipes.InputError, match=r"model_head\.pkl, is a pickle.*trust_code=True"):
        load_checkpoint(folder)
    assert "model_head.pkl" in " ".join(load_checkpoint(folder, task="embedding").notes)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda x: SVC().fit(x, TWO), {}, "a SVC"),
        (lambda x: ClassifierChain(LogisticRegression()).fit(x, FLAGS), {}, "a ClassifierChain"),
        (lambda x: MultiOutputClassifier(LogisticRegression()).fit(x, np.c_[TWO, THREE]), {}, "not all 0 or 1"),
        (lambda x: LogisticRegression(), {}, "is not trained"),
        (lambda x: LogisticRegression().fit(x[:, :5], TWO), {}, "vectors of 5 numbers"),
        (lambda x: LogisticRegression().fit(x, THREE), {"labels": ["a", "b"]}, "don't name the head's classes"),
        (lambda x: LogisticRegression().fit(x, TWO), {"span_context": 3}, "span_context=3"),
    ],
)
def test_any_other_head_is_refused_by_name(body, vectors, tmp_path, make, settings, message):
    with pytest.raises(recipes.InputError, match=message):
        load_checkpoint(save(body, tmp_path, make(vectors), **settings), trust_code=True)
