"""The recipes and the package were written apart, so each is a check on the other. These tests use tiny models."""

import functools
import importlib.util
import json
import queue
import re
import threading

import h5py
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from lessons import COOKBOOK, FOLDER
from searching import always_positive, output_error, redundant
from test_compress import broken
from test_vocabulary import TOKENIZERS, save_spelling_model
from tiny import make_batch, make_model, relative_error, run_onnx, snapshot
from tokenizers import Tokenizer

import recipes
from recipes.measure import Predictor
from recipes.measure.quality import paired_interval
from recipes.models import load_checkpoint
from recipes.models.shapes import shape_of
from recipes.prune import movement, structured, vocabulary
from recipes.quantize import dynamic_int8, layer_sensitivity, lsq
from recipes.quantize.gptq import gptq
from recipes.quantize.post_training import round_to_nearest
from recipes.runtime.session import count_operators
from recipes.storage import csr
from recipes.tensor import quantize_symmetric, round_weights
from recipes.training.distillation import logit_loss

pytestmark = pytest.mark.filterwarnings("ignore::recipes.AccuracyWarning")
READ_DATA = (
    "binary_index cascade compare_models distil dynamic_batching gptq onnx_static_int8 prune_heads prune_movement qat "
    "sensitive_layers serve_onnx trim_vocabulary"
)
WRITERS = [
    path.stem
    for path in COOKBOOK
    if path.stem not in ("binary_index", "compare_models", "dynamic_batching", "serve_onnx")
]


@functools.cache
def recipe(name):
    spec = importlib.util.spec_from_file_location(name, FOLDER / "cookbook" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def main(name, *arguments):
    recipe(name).main(list(map(str, arguments)))


def logits(model, feed):
    with torch.no_grad():
        return model(**{name: torch.as_tensor(ids) for name, ids in feed.items()}).logits.numpy()


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)  # which compare_models.py changes


@pytest.fixture(scope="module")
def reviews(sample, tmp_path_factory):
    """A file as a spreadsheet saves it, with a text that pandas would take for a missing one."""
    table = pd.concat([sample["train"].to_pandas(), pd.DataFrame({"text": ["NA"], "label": [0]})])
    path = tmp_path_factory.mktemp("data") / "reviews.csv"
    table.to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    return path


@pytest.fixture
def feed(sample, tokenizer):
    return dict(tokenizer(sample["validation"][:64]["text"], padding=True, return_tensors="np"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "fused"), [("bert", 2), ("roberta", 2), ("deberta-v2", 0)])
def test_onnx_int8_gives_the_logits_of_the_packages_file_and_cannot_overflow(kind, fused, tokenizer, tmp_path):
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True} if not fused else {}
    model, batch = make_model(kind, num_labels=3, initializer_range=0.1, **relative), make_batch(5, 40)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    batch["token_type_ids"] *= kind == "bert"  # the others have no segments
    main("onnx_int8", tmp_path / "model", tmp_path / "out")
    ours, path = recipes.export_onnx(model, tmp_path / "ours.onnx").path, tmp_path / "out" / "model.onnx"
    assert relative_error(run_onnx(path, batch), run_onnx(ours, batch)) < 0.05
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type in ("DynamicQuantizeMatMul", "QAttention")]
    assert count_operators(path)["QAttention"] == fused and len(products) >= 10
    assert all(2 * 255 * np.abs(stored[node.input[1]].astype(int)).max() < 2**15 for node in products)


@pytest.mark.slow
@pytest.mark.parametrize("step", [0.25, 0.05])
def test_packed_onnx_rounds_like_the_package_and_its_unpacking_is_folded(step, trained, model, feed, tmp_path):
    main("packed_onnx", trained, tmp_path, "--step", step)
    options, path = onnxruntime.SessionOptions(), tmp_path / "model.onnx"
    options.optimized_model_filepath = str(folded := tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    assert count_operators(path)["ScatterND"] >= 10 and not count_operators(folded)["ScatterND"]
    assert relative_error(run_onnx(path, feed), logits(round_to_nearest(model, step), feed)) < 0.05
    assert relative_error(run_onnx(path, feed), logits(model, feed)) < 0.1


@pytest.mark.slow
def test_static_int8_has_standard_operators_and_does_not_depend_on_the_batch(trained, model, reviews, feed, tmp_path):
    main("onnx_static_int8", trained, tmp_path, "--data", reviews)
    path = tmp_path / "model.onnx"
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert count_operators(path)["QuantizeLinear"] >= 12 and not count_operators(path)["DynamicQuantizeLinear"]
    together, few = run_onnx(path, feed), run_onnx(path, {name: ids[:2] for name, ids in feed.items()})
    assert relative_error(few, together[:2]) < 1e-3 and relative_error(together, logits(model, feed)) < 0.1


def test_torch_int8_has_the_packages_codes_and_its_logits(model, feed):
    weight, ours = model.classifier.weight.detach().clone(), logits(dynamic_int8(model, per_channel=True), feed)
    theirs = recipe("torch_int8").quantize(model)
    assert torch.equal(theirs.classifier.codes, quantize_symmetric(weight, 7, per_channel=True).codes)
    assert relative_error(logits(theirs, feed), ours) < 0.05


def test_serve_onnx_serves_the_packages_folder_in_the_order_given(trained, sample, reviews, tmp_path):
    recipes.compress(trained, "sample", out=tmp_path, batch_invariant=True)
    rows, serve = sample["validation"], recipe("serve_onnx")
    ours = Predictor.of(load_checkpoint(trained), rows).using(tmp_path / "model.onnx").predict(rows)
    theirs = serve.predict(*serve.load(tmp_path / "model.onnx", tmp_path, 1), rows[:]["text"])
    assert relative_error(np.stack(theirs), ours) < 0.01
    main("serve_onnx", tmp_path, "--data", reviews, "--threads", 1)


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (10, 2), (60, 45)])
def test_the_closed_form_interval_is_that_of_the_packages_bootstrap(lost, gained, trained, sample):
    task, rows = Predictor.of(load_checkpoint(trained), sample["train"]).task, np.arange(1000)
    a, b = rows >= gained, rows < 1000 - lost  # whether each is right, when every label is 1
    ours = paired_interval(task, np.eye(2)[b.astype(int)], np.eye(2)[a.astype(int)], np.ones(1000, int))
    assert recipe("compare_models").paired_interval(a, b) == pytest.approx(ours, abs=0.003)


def test_compare_models_finds_the_loss_that_evaluate_finds(trained, model, tokenizer, reviews, tmp_path, capsys):
    for part in (always_positive(model), tokenizer):
        part.save_pretrained(tmp_path)
    main("compare_models", trained, tmp_path, "--data", reviews)
    change, printed = recipes.evaluate(tmp_path, reviews, baseline=trained).rows[1].change, capsys.readouterr().out
    assert f"The change is {100 * change:+.2f} points" in printed and "B is worse." in printed


def test_trying_each_layer_finds_the_one_that_the_packages_gradients_find(model, tokenizer, sample):
    model, texts = broken(model), sample["train"][:16]["text"]
    theirs = recipe("sensitive_layers").sensitivity(model, tokenizer(texts, padding=True, return_tensors="pt"))
    ours = layer_sensitivity(model, round_weights(model), [tokenizer(text, return_tensors="pt") for text in texts])
    assert f"{next(iter(theirs))}.weight" == next(iter(ours)) == "bert.encoder.layer.1.output.dense.weight"


@pytest.mark.slow
def test_the_layers_that_are_named_stay_in_float_even_in_the_head(model, feed, tmp_path):
    mixed, kept = recipe("sensitive_layers"), ["classifier", "bert.encoder.layer.1.output.dense"]
    program = mixed.export(model, {name: torch.from_numpy(ids) for name, ids in feed.items()})
    mixed.quantize_except(program, kept, path := tmp_path / "model.onnx")
    linear_layers = sum(isinstance(layer, torch.nn.Linear) for layer in model.modules())
    assert count_operators(path)["MatMulInteger"] == linear_layers - len(kept)


def test_the_distillation_losses_are_equal():
    student, teacher = 3 * torch.randn(2, 8, 5)
    torch.testing.assert_close(recipe("distil").distillation_loss(student, teacher), logit_loss(student, teacher))


def test_movement_pruning_has_the_packages_mask_and_gradients():
    layer, x = torch.nn.Linear(20, 10), torch.randn(4, 20)
    theirs, ours = recipe("prune_movement").Mask(layer.weight), movement.MaskedLinear(layer, layer.weight.data.abs())
    theirs.update(0.7)
    movement.update_masks({"layer": ours}, 0.3)
    torch.nn.functional.linear(x, theirs(layer.weight), layer.bias).square().sum().backward()
    ours(x).square().sum().backward()
    found = [tensor.flatten() for tensor in (theirs.keep, theirs.scores.grad, layer.weight.grad)]
    torch.testing.assert_close(found, [ours.keep, ours.scores.grad, ours.values.grad])


def test_the_refit_of_prune_heads_does_as_well_as_the_packages():
    layer, x, kept = torch.nn.Linear(40, 8), 1 + torch.randn(2000, 6) @ torch.randn(6, 40), torch.arange(20)
    y = layer(x).detach()
    weight, bias = structured.least_squares(x[:, kept], y, torch.ones(2000), layer.weight.data[:, kept])
    recipe("prune_heads").refit(layer, x, kept)
    assert relative_error(layer(x[:, kept]).detach().numpy(), (x[:, kept] @ weight.T + bias).numpy()) < 0.05


def test_prune_heads_removes_the_neurons_that_nothing_reads(model, tokenizer, sample, reviews, tmp_path):
    model = redundant(model, 256)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    main("prune_heads", tmp_path / "model", tmp_path / "out", "--data", reviews, "--keep", 0.75)
    pruned = recipe("prune_heads").load(tmp_path / "out")
    assert (sum(shape_of(pruned).heads), sum(shape_of(pruned).units)) == (6, 384)
    assert output_error(model, pruned, tokenizer, sample) < 0.25


def test_the_sparse_file_has_the_packages_codes_in_the_packages_csr(tmp_path):
    weight = torch.randn(9, 300) * (torch.rand(9, 300) < 0.1) * (torch.arange(9) > 0)[:, None]  # with an empty row
    state = {"sparse": weight, "dense": torch.randn(5, 7), "bias": torch.randn(9), "ids": torch.arange(6).view(2, 3)}
    recipe("sparse_hdf5").save(state, path := tmp_path / "sparse.h5")
    ours = {name: quantize_symmetric(state[name], per_channel=True) for name in ("sparse", "dense")}
    with h5py.File(path) as file:
        for part, values in csr.encode(ours["sparse"].codes.numpy()).items():
            np.testing.assert_array_equal(file["sparse"][part], values)
    torch.testing.assert_close(recipe("sparse_hdf5").load(path), state | {x: ours[x].dequantize() for x in ours})


def test_fake_quantization_has_the_packages_values_and_gradients():
    x, step = torch.randn(200, requires_grad=True), torch.tensor(0.2)
    results = recipe("qat").fake_quantize(x, step, -8, 7), lsq.fake_quantize(x, step, 4)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))


def test_the_papers_gptq_gives_the_codes_of_the_packages_form_without_an_inverse():
    x = torch.randn(1000, 300, dtype=torch.float64) @ torch.randn(300, 300, dtype=torch.float64)
    weight, hessian = torch.randn(16, 300, dtype=torch.float64), x.T @ x
    step, damping = weight.abs().amax(1, keepdim=True) / 7, 0.01 * hessian.diagonal().mean() * torch.eye(300)
    theirs = recipe("gptq").gptq(weight, hessian, step.expand_as(weight))
    assert torch.equal(theirs.to(torch.int8), gptq(weight, hessian + damping, step, largest_code=7))
    assert not torch.equal(theirs, (weight / step).round())


def test_packed_weights_load_as_the_package_rounds_them(model, tmp_path):
    packing, words = recipe("gptq"), model.get_input_embeddings().weight
    packing.save_file(state := packing.quantize(model, []), tmp_path / "gptq.safetensors")
    model.config.save_pretrained(tmp_path)
    assert state["bert.embeddings.word_embeddings.codes"].nbytes == words.numel() / 2
    loaded, ours = packing.load(tmp_path).get_input_embeddings().weight, quantize_symmetric(words, 4, per_channel=True)
    assert torch.isclose(loaded, ours.dequantize(), rtol=1e-3).float().mean() > 0.995  # float16 scales move a few ties


@pytest.mark.parametrize("name", READ_DATA.split())
def test_a_file_without_the_column_is_refused_before_anything_is_written(name, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrong.csv").write_text("review,label\n" + "good,1\n" * 100)
    with pytest.raises(SystemExit, match="2"):
        main(name, trained, "--data", "wrong.csv")
    assert re.search("error: .* must have .*text", capsys.readouterr().err) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", WRITERS)
def test_the_result_does_not_replace_a_model(name, trained, capsys):
    before = snapshot(trained)
    with pytest.raises(SystemExit, match="2"):
        main(name, "never/loaded", trained)
    assert "holds a model" in capsys.readouterr().err and snapshot(trained) == before


@pytest.mark.parametrize("name", sorted(set(WRITERS) - {"prune_movement", "trim_vocabulary"}))
def test_a_model_without_a_trained_head_is_refused(name, tokenizer, tmp_path, capsys):
    for part in (make_model("bert", head=None), tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(name, tmp_path, tmp_path / "out")
    assert re.search("is not (a )?trained", capsys.readouterr().err) and not (tmp_path / "out").exists()


def test_compare_models_refuses_classes_in_another_order(trained, model, tmp_path, capsys):
    model.config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    model.config.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main("compare_models", trained, tmp_path)
    assert "in order" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "function", "fault", "message"),
    [
        ("gptq", "gptq", lambda weight, *_: torch.zeros_like(weight), "too far off"),
        ("qat", "train", lambda model, *_: model.classifier.weight.data.neg_(), "did not help"),
        ("prune_heads", "prune", lambda model, *_: always_positive(model), "too far off"),
        ("torch_int8", "quantize", always_positive, "too far off"),
    ],
)
def test_a_recipes_own_check_fails_if_its_method_is_broken(
    name, function, fault, message, trained, reviews, tmp_path, monkeypatch
):
    monkeypatch.setattr(recipe(name), function, fault)
    with pytest.raises(SystemExit, match=message):
        main(name, trained, tmp_path, *(("--data", reviews) if name in READ_DATA.split() else ()))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_trim_vocabulary_writes_the_packages_tokenizer(kind, sample, tmp_path):
    texts, source, out = sample["train"][:10]["text"], save_spelling_model(kind, tmp_path), tmp_path / "out"
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "texts.csv")
    main("trim_vocabulary", source, out, "--data", tmp_path / "texts.csv")
    old, new = (load_checkpoint(folder).tokenizer for folder in (source, out))
    spec = json.loads(old.backend_tokenizer.to_str())
    kept = vocabulary.tokens_to_keep(spec, [token for ids in old(texts)["input_ids"] for token in ids])
    ours, others = Tokenizer.from_str(json.dumps(vocabulary.trimmed(spec, kept))), sample["validation"][:]["text"]
    assert len(new) < len(old)
    assert list(map(new.tokenize, others)) == [ours.encode(text, add_special_tokens=False).tokens for text in others]


@pytest.mark.parametrize("classes", [(0, 1), (0, 2), (0, 1, 2)])
def test_the_ngrams_learn_the_classes_that_have_rows(classes):
    x = (module := recipe("cascade")).features([[2, 10 + label, 3] for label in classes * 5])
    table, bias = module.fit_ngrams(x, np.array(classes * 5), 3)
    assert (x @ table + bias).argmax(1).tolist() == list(classes * 5)


def test_learn_then_test_needs_299_rows_for_one_percent_and_keeps_its_error_rate():
    choose, rng = recipe("cascade").learn_then_test, np.random.default_rng(0)
    assert [choose(np.tile([0.0, 1], (n, 1)), np.ones(n), 0.01) for n in (298, 299)] == [np.inf, 0]
    # The margins are uniform from 0 to 10, and half of the answers under 4 differ, so the risk is 5% at a margin of 3.
    margins, coins = rng.uniform(0, 10, (400, 500)), rng.random((400, 500)) < 0.5
    chosen = [choose(np.c_[0 * row, row], (row > 4) | coin, 0.05) for row, coin in zip(margins, coins, strict=True)]
    assert np.mean(np.array(chosen) < 3) <= 0.05 and np.median(chosen) < 3.5


@pytest.mark.parametrize("passed_on", [0, 20, 64])
def test_a_cascade_routes_each_row_of_a_padded_batch_by_itself(passed_on, model, tokenizer, feed, tmp_path):
    module, rng = recipe("cascade"), np.random.default_rng(0)
    table, bias = rng.normal(size=(module.BUCKETS, 2)), np.array([0.3, -0.2])
    rows = [ids[mask == 1] for ids, mask in zip(feed["input_ids"], feed["attention_mask"], strict=True)]
    margins = np.ptp(cheap := module.features(rows) @ table + bias, axis=1)
    threshold = np.r_[0, np.sort(margins), 100][passed_on : passed_on + 2].mean()
    recipes.export_onnx(model, tmp_path / "model.onnx", tokenizer=tokenizer)
    onnx.checker.check_model(whole := module.cascade(onnx.load(tmp_path / "model.onnx"), table, bias, threshold))
    found, stage = onnxruntime.InferenceSession(whole.SerializeToString()).run(["logits", "stage"], feed)
    assert stage.sum() == passed_on and np.array_equal(stage, margins < threshold)
    np.testing.assert_allclose(found, np.where(stage[:, None], logits(model, feed), cheap), atol=1e-3)


def test_cascade_takes_an_int8_folder_and_writes_nothing_that_it_cannot_vouch_for(
    model, tokenizer, reviews, tmp_path, capsys, monkeypatch
):
    recipes.export_onnx(model, tmp_path / "model.onnx", int8=True, tokenizer=tokenizer)
    for part in (model.config, tokenizer):
        part.save_pretrained(tmp_path)
    arguments = "cascade", tmp_path, tmp_path / "out", "--data", reviews, "--tolerance"
    with pytest.raises(SystemExit, match="2"):
        main(*arguments, 0.01)
    assert "9 / tolerance texts" in capsys.readouterr().err
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="nothing was written"):
        patch.setattr(recipe("cascade"), "learn_then_test", lambda *_: 0)
        main(*arguments, 0.05)
    assert not (tmp_path / "out").exists()
    main(*arguments, 0.2)
    assert [x.name for x in onnx.load(tmp_path / "out" / "model.onnx").graph.output] == ["logits", "stage"]


def test_a_binary_index_with_a_whole_shortlist_is_an_exact_search(tmp_path):
    vectors = np.random.default_rng(0).normal(1, 1, (300, 100)).astype(np.float32)  # not a multiple of eight
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    (module := recipe("binary_index")).build(vectors, tmp_path)
    index = module.load(tmp_path)
    assert index["bits"].shape == (300, 13) and isinstance(index["codes"], np.memmap)
    assert [module.search(index, vector, 1, 1)[0] for vector in vectors] == list(range(300))
    lost = [np.sort(vectors @ q)[::-1][:5] - vectors[module.search(index, q, 5, 100)] @ q for q in vectors]
    assert np.abs(lost).max() < 0.005


def test_a_batcher_takes_what_waits_and_outlives_errors_and_cancelled_requests():
    calls, started, go = [], threading.Event(), threading.Event()

    def predict(texts):
        calls.append(texts)
        started.set()
        assert go.wait(60)
        return [10 // len(text) for text in texts]

    batcher = recipe("dynamic_batching").Batcher(predict, most=3, longest_queue=4)
    first = batcher.submit("")
    assert started.wait(60)
    futures = [batcher.submit(text) for text in ("a", "bb", "ccc", "ddddd")]
    with pytest.raises(queue.Full):
        batcher.submit("e")
    futures.pop(1).cancel()
    go.set()
    assert [future.result(60) for future in futures] == [10, 3, 2] and isinstance(first.exception(), ZeroDivisionError)
    assert calls == [[""], ["a", "ccc"], ["ddddd"]]
