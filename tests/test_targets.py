"""What each target writes: its operators, its outputs, and the static ranges of a batch-invariant graph."""

import json

import numpy as np
import onnx
import pytest
import torch
from serving import SAMPLE
from test_embedding import save_embedder
from tiny import both, make_batch, make_model, relative_error

import recipes
from recipes import InputError
from recipes.models import load_checkpoint
from recipes.runtime import count_operators, open_session

pytestmark = pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning")


def is_standard(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return {each.domain for each in (*model.graph.node, *model.opset_import)} == {""}


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("bert", "SequenceClassification", {}),
        ("roberta", "TokenClassification", {"hidden_act": "gelu_new"}),
        ("albert", "SequenceClassification", {}),
    ],
)
def test_a_standard_graph_has_no_other_operator_and_matches_pytorch(tmp_path, kind, head, changes, int8):
    model = make_model(kind, head, **changes)
    file = recipes.export_onnx(model, tmp_path / "model.onnx", int8, target="standard")
    assert is_standard(file.path) and relative_error(*both(model, file, make_batch(4, 19))) < (0.1 if int8 else 1e-5)


def test_the_report_gives_what_standard_operators_cost(trained, tmp_path):
    fused = recipes.compress(trained, "sample", out=tmp_path / "fused")
    report = recipes.compress(trained, "sample", out=tmp_path / "standard", target="standard")
    assert is_standard(tmp_path / "standard/model.onnx") and not is_standard(tmp_path / "fused/model.onnx")
    assert report["int8"].agreement > 0.98 and report["int8"].bytes < 1.1 * fused["int8"].bytes
    assert fused.standard_speed is None and set(report.standard_speed) == {"latency", "throughput"}
    assert f"{report.standard_speed['latency']:.2f}x the speed of the default target" in " ".join(str(report).split())


def test_a_student_can_have_standard_operators(trained, tmp_path, short_search):
    report = recipes.compress(trained, "sample", "speed", 0.3, out=tmp_path, target="standard")
    assert "pruned.h5" in report.files and is_standard(tmp_path / "model.onnx") and report.standard_speed


@pytest.mark.parametrize(("kind", "pooling"), [("bert", "cls"), ("distilbert", "mean"), ("albert", "mean")])
def test_an_embedders_second_output_is_its_last_hidden_state(tmp_path, kind, pooling):
    checkpoint, batch = load_checkpoint(save_embedder(tmp_path, kind, pooling)), make_batch(3, 11)
    sessions = [
        open_session(recipes.export_onnx(checkpoint, tmp_path / f"{target}.onnx", target=target))
        for target in ("onnxruntime", "compatible")
    ]
    feed = {x.name: batch[x.name] for x in sessions[0].get_inputs()}
    (alone,), (vectors, tokens) = (session.run(None, feed) for session in sessions)
    assert [x.name for x in sessions[1].get_outputs()] == ["sentence_embedding", "last_hidden_state"]
    with torch.no_grad():
        hidden = checkpoint.model.base_model(**{name: torch.from_numpy(ids) for name, ids in feed.items()})[0].numpy()
    real = batch["attention_mask"].astype(bool)
    assert relative_error(vectors, alone) < 1e-5 and relative_error(tokens[real], hidden[real]) < 1e-5


def test_every_prompt_reaches_sentence_transformers(tmp_path):
    prompts = {"query": "a : ", "document": "", "topic": "the story : "}
    source = save_embedder(tmp_path, prompts=prompts, default_prompt_name="topic")
    recipes.compress(source, SAMPLE[:20], out=tmp_path / "out", max_drop=0.5)
    saved = json.loads((tmp_path / "out/config_sentence_transformers.json").read_bytes())
    assert (saved["prompts"], saved["default_prompt_name"]) == (prompts, "topic")


def test_static_ranges_hold_on_text_that_calibration_never_saw(tmp_path):
    source = save_embedder(tmp_path)
    recipes.compress(source, ["good", "bad", "a film", "the story"], out=tmp_path / "out", max_drop=0.5)
    operators, model = count_operators(tmp_path / "out/model.onnx"), load_checkpoint(source).model
    assert (operators["QAttention"], operators["Abs"], operators["DynamicQuantizeLinear"]) == (2, 4, 0)
    per_token = recipes.export_onnx(model, tmp_path / "per_token.onnx", int8=True)
    batch, errors = make_batch(16, 16), []
    with torch.no_grad():
        wanted = model(**{name: torch.from_numpy(ids) for name, ids in batch.items()})["sentence_embedding"].numpy()
    for path in (tmp_path / "out/model.onnx", per_token):
        errors.append(relative_error(open_session(path).run(None, batch)[0], wanted))
    assert errors[0] < 2 * errors[1]
    alone = open_session(tmp_path / "out/model.onnx").run(None, {name: ids[:1] for name, ids in batch.items()})[0]
    np.testing.assert_allclose(alone[0], open_session(tmp_path / "out/model.onnx").run(None, batch)[0][0], atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"), [({"target": "openvino"}, "standard"), ({"target": "x", "goal": "size"}, "standard")]
)
def test_a_target_that_doesnt_fit_is_refused_first(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        recipes.compress("never/loaded", SAMPLE, out=tmp_path, **options)
