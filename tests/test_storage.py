"""What goes into a file comes out of it."""

import copy
import errno
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
import torch
import transformers
from tiny import make_batch, make_model, relative_error, snapshot
from torch import nn
from torch.nn.utils import prune

import recipes
from recipes import InputError
from recipes.models import Checkpoint
from recipes.quantize import dynamic_int8
from recipes.storage import describe
from recipes.tensor import QuantizedTensor, quantize_affine, quantized_weights
from recipes.tensor.attached_codes import attach_codes
from recipes.tensor.dynamic import computes_in_int8, int8_linear

sys.path.append(str(Path(__file__).parents[1] / "notebooks" / "benchmarks"))
import tutorial_layout

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*deprecated")

TABLE = "bert.embeddings.word_embeddings.weight"
UP = "bert.encoder.layer.0.intermediate.dense.weight"
BATCH = {name: torch.from_numpy(ids) for name, ids in make_batch(3, 17).items() if name != "token_type_ids"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def outputs(model):
    with torch.no_grad():
        return model(**BATCH)[0]


def assert_same(found, expected):
    assert torch.equal(outputs(found), outputs(expected))


def pruned(model, density=0.06):
    for layer in model.base_model.encoder.modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.data
            weight.masked_fill_(weight.abs() < weight.abs().quantile(1 - density), 0)
    return model


def scrambled(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data.normal_()
    return other


def codecs(path):
    return {row.name: row.form for row in describe(path)}


@pytest.mark.parametrize(
    "kind", ["bert", "distilbert", "roberta", "albert", "electra", "deberta-v2", "mpnet", "modernbert", "roformer"]
)
def test_a_float_model_comes_back_with_every_parameter_and_buffer(kind, path):
    model = make_model(kind)
    loaded = recipes.load(recipes.save(model, path))
    assert type(loaded) is type(model) and not any(module.training for module in loaded.modules())
    for members in ("named_parameters", "named_buffers"):
        torch.testing.assert_close(dict(getattr(loaded, members)()), dict(getattr(model, members)()), rtol=0, atol=0)
    assert_same(loaded, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_model_keeps_its_type_and_its_cast_rotary_buffers(dtype, path):
    model = make_model("modernbert").to(dtype)
    loaded = recipes.load(recipes.save(model, path))
    assert loaded.dtype == dtype
    assert_same(loaded, model)


def test_the_config_and_the_attention_are_kept_and_the_source_folder_is_not(path):
    model = make_model("bert", id2label={0: "_no", 1: "sí"}, label2id={"_no": 0, "sí": 1}, attn_implementation="eager")
    model.config.name_or_path = "/somebody/private"
    config = recipes.load(recipes.save(Checkpoint("tiny", model, None), path)).config
    assert (config.id2label, config.label2id) == (model.config.id2label, model.config.label2id)
    assert (config._attn_implementation, config.name_or_path) == ("eager", "")


def test_an_encoder_made_without_a_pooler_loads_without_one(path):
    model = transformers.BertModel(make_model("bert").config, add_pooling_layer=False).eval()
    loaded = recipes.load(recipes.save(model, path))
    assert loaded.pooler is None
    assert_same(loaded, model)


def test_a_new_process_gets_identical_logits(tmp_path):
    model = pruned(make_model("bert"))
    per_channel = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    variants = [model, tutorial_layout.quantize(model), torch.ao.quantization.quantize_dynamic(model, per_channel)]
    paths = [recipes.save(variant, tmp_path / f"{i}.h5") for i, variant in enumerate(variants)]
    torch.save(BATCH, tmp_path / "batch.pt")
    code = (
        "import sys, torch, recipes; batch = torch.load('batch.pt');"
        "torch.save([recipes.load(p)(**batch).logits.detach() for p in sys.argv[1:]], 'logits.pt')"
    )
    subprocess.run([sys.executable, "-c", code, *paths], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), list(map(outputs, variants)), rtol=0, atol=0)


@pytest.mark.parametrize("codec", ["entropy", "csr"])
def test_int8_keeps_the_zeros_computes_in_int8_and_leaves_the_model_alone(codec, path):
    model = pruned(make_model("bert", intermediate_size=2048)).train()
    before = copy.deepcopy(model.state_dict())
    loaded = recipes.load(recipes.save(model, path, int8=True, codec=codec))
    assert model.training and not quantized_weights(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    weight = quantized_weights(loaded)[UP]
    assert computes_in_int8(loaded) and len(weight.scale) == 1 and codecs(path)[UP] == codec
    assert torch.equal(weight.codes == 0, before[UP] == 0)
    assert_same(loaded, dynamic_int8(model))


def test_the_largest_codes_and_inputs_do_not_saturate(path):
    """Without VNNI, 8-bit inputs would clip each pair of products at 32,767, half of the true sum."""
    layer = nn.Linear(64, 32, bias=False)
    nn.init.ones_(layer.weight)
    loaded = recipes.load(recipes.save(layer, path, int8=True), into=layer)
    torch.testing.assert_close(loaded(torch.ones(4, 64)), torch.full((4, 32), 64.0), rtol=0.01, atol=0)


@pytest.mark.parametrize("embeddings", [None, "int8", "float16"])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("head", ["SequenceClassification", "MaskedLM"])
def test_saving_a_loaded_model_again_loses_nothing_and_does_not_grow(head, int8, embeddings, path):
    first = recipes.load(recipes.save(pruned(make_model("bert", head)), path, int8, embeddings=embeddings))
    assert {row.name: row.dtype for row in describe(path)}[TABLE] == (embeddings or "float32")
    for options in ({}, {"int8": int8, "embeddings": embeddings}):
        again = recipes.save(copy.deepcopy(first), path.with_name("again.h5"), **options)
        assert sum(row.bytes for row in describe(again)) == sum(row.bytes for row in describe(path))
        assert_same(recipes.load(again), first)


def test_int8_embeddings_are_handed_over_as_codes_until_they_are_changed(path, tmp_path):
    model = make_model("bert")
    loaded = recipes.load(recipes.save(model, path, embeddings="int8"))
    table = quantized_weights(loaded)[TABLE]
    assert ((table.dequantize() - model.get_parameter(TABLE)).abs() <= table.scale[:, None] * 0.501).all()
    assert not computes_in_int8(loaded) and recipes.export_onnx(loaded, tmp_path / "model.onnx").error < 1e-3
    loaded.get_parameter(TABLE).data[5] += 1
    assert TABLE not in quantized_weights(loaded)
    assert_same(recipes.load(recipes.save(loaded, path)), loaded)


def test_codes_of_any_width_and_grouping_survive(path):
    layer, codes = nn.Linear(7, 5), torch.arange(35, dtype=torch.int16).view(5, 7) * 900
    weight = QuantizedTensor(codes, torch.rand(9), torch.arange(9, dtype=torch.int32) * -5000, 4, 15)
    layer.weight.data = weight.dequantize()
    attach_codes(layer, "weight", weight)
    found = quantized_weights(recipes.load(recipes.save(layer, path), into=nn.Linear(7, 5)))["weight"]
    torch.testing.assert_close(vars(found), vars(weight), rtol=0, atol=0)


def test_a_zero_point_does_not_hide_the_zeros(path):
    weight = quantize_affine(torch.randn(256, 256) * (torch.rand(256, 256) < 0.05), per_channel=True)
    signed = QuantizedTensor((weight.codes.int() - 128).char(), weight.scale, weight.zero_point - 128, 256, 8)
    layer, x = int8_linear(signed, None), torch.randn(3, 256)
    assert torch.equal(recipes.load(recipes.save(layer, path), into=layer)(x), layer(x))
    assert describe(path)[0].bytes < 256 * 256 / 8


@pytest.mark.parametrize("options", [{}, {"int8": True, "embeddings": "int8"}])
def test_tied_weights_are_stored_once_and_stay_tied(options, path):
    model = make_model("bert", "MaskedLM")
    loaded = recipes.load(recipes.save(model, path, **options))
    assert codecs(path)["cls.predictions.decoder.weight"] == "tied"
    assert loaded.cls.predictions.decoder.weight is loaded.get_parameter(TABLE)
    assert relative_error(outputs(loaded), outputs(model)) <= (0.2 if options else 0)


def test_a_bias_that_an_int8_layer_shares_with_a_float_module_is_saved(path):
    model = torch.ao.quantization.quantize_dynamic(make_model("bert", "MaskedLM"))
    assert_same(recipes.load(recipes.save(model, path)), model)


def test_weights_that_were_untied_stay_apart_whatever_the_config_says(path):
    model = make_model("bert", "MaskedLM")
    model.cls.predictions.decoder.weight = nn.Parameter(torch.randn_like(model.get_parameter(TABLE)))
    assert_same(recipes.load(recipes.save(model, path)), model)


def test_a_shared_layer_is_stored_once_in_int8_and_stays_shared(path):
    layer = nn.Linear(8, 8)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    loaded = recipes.load(recipes.save(model, path, int8=True), into=model)
    assert loaded[0] is loaded[2] and computes_in_int8(loaded)
    assert list(codecs(recipes.save(loaded, path)).values()) == ["dense", "dense", "tied", "tied"]
    with pytest.raises(InputError, match=r"one layer for 0\.weight and 2\.weight"):
        recipes.load(recipes.save(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), path), into=model)


def test_torchs_own_transformer_runs_once_loaded_in_int8(path):
    """Its fused path would read the int8 layers' weights as tensors."""
    model, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2), torch.randn(2, 5, 8)
    loaded = recipes.load(recipes.save(model, path, int8=True), into=model)
    with torch.no_grad():
        torch.testing.assert_close(loaded(x), model.eval()(x), atol=0.1, rtol=0)


def test_any_module_loads_into_a_copy_of_another(path):
    model = nn.ModuleDict({"a/b:é": nn.LSTM(4, 6), "norm": nn.BatchNorm1d(6)})
    model.register_buffer("mask", torch.rand(9) < 0.5)
    model.register_buffer("nothing", torch.zeros(0, 3))
    model["norm"](torch.randn(5, 6))
    recipes.save(model, path)
    with pytest.raises(InputError, match=r"model\.h5.*no config.*into="):
        recipes.load(path)
    other = scrambled(model)
    before = copy.deepcopy(other.state_dict())
    loaded, x = recipes.load(path, into=other), torch.randn(3, 2, 4)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    assert other.training and torch.equal(loaded["a/b:é"](x)[0], model["a/b:é"](x)[0])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("prepare", [lambda m: m, dynamic_int8, lambda m: m.to("meta")], ids=["float", "int8", "meta"])
def test_the_file_and_not_into_decides_how_the_model_computes(int8, prepare, path):
    model = make_model("bert")
    loaded = recipes.load(recipes.save(model, path, int8), into=prepare(scrambled(model)))
    assert_same(loaded, dynamic_int8(model) if int8 else model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"the file lacks bert\.encoder\.layer\.2"),
        ({"num_hidden_layers": 1}, r"the model lacks bert\.encoder\.layer\.1"),
        ({"num_labels": 3}, r"classifier\.weight is \(2, 32\) in the file and \(3, 32\) in the model"),
    ],
)
def test_a_missing_surplus_or_reshaped_tensor_is_an_error(changes, message, path):
    recipes.save(make_model("bert"), path, int8=True)
    with pytest.raises(InputError, match=rf"model\.h5.*{message}"):
        recipes.load(path, into=make_model("bert", **changes), partial=True)


def test_a_model_that_its_config_would_not_rebuild_says_so_when_it_is_saved(path):
    class BertForSequenceClassification(transformers.BertForSequenceClassification):
        pass

    reshaped, masked = make_model("bert"), make_model("bert")
    reshaped.classifier = nn.Linear(32, 5)
    prune.l1_unstructured(masked.classifier, "weight", 0.5)
    for model in (reshaped, masked, BertForSequenceClassification(masked.config).eval()):
        with pytest.warns(UserWarning, match="load only with into="):
            recipes.save(model, path)
        assert_same(recipes.load(path, into=model), model)


def write_ours(model, path, encoder_only=False):
    recipes.save(model, path, encoder_only=encoder_only)


@pytest.mark.parametrize("write", [write_ours, tutorial_layout.write])
def test_an_encoder_loads_only_on_request_and_tells_what_was_kept(write, path):
    model = tutorial_layout.quantize(pruned(make_model("bert")))
    write(model, path, encoder_only=True)
    assert not [name for name in codecs(path) if "embedding" in name or "pooler" in name]
    other = tutorial_layout.quantize(scrambled(make_model("bert")))
    other.bert.embeddings, other.bert.pooler = model.bert.embeddings, model.bert.pooler
    with pytest.raises(InputError, match=r"model\.h5.*encoder-only.*partial=True"):
        recipes.load(path, into=other)
    with pytest.raises(InputError, match="into="):
        recipes.load(path, partial=True)
    with pytest.warns(UserWarning, match=rf"kept from into: {TABLE}.*pooler\.dense\.bias"):
        loaded = recipes.load(path, into=other, partial=True)
    assert_same(loaded, model)
    assert loaded.get_parameter(TABLE).data_ptr() != other.get_parameter(TABLE).data_ptr()


def test_the_tutorials_whole_model_loads_and_its_pooler_is_dropped_with_a_notice(path):
    model = pruned(make_model("bert", "QuestionAnswering"))
    old = copy.deepcopy(model)
    old.bert.pooler = make_model("bert").bert.pooler
    tutorial_layout.write(tutorial_layout.quantize(old), path)
    with h5py.File(path, "a") as file:  # transformers 3 kept these in the state dict
        file["bert.embeddings.position_ids"] = model.bert.embeddings.position_ids.numpy()
    with pytest.warns(UserWarning, match=r"Dropped bert\.pooler\.dense\.weight"):
        assert_same(recipes.load(path, into=scrambled(model)), tutorial_layout.quantize(model))


def test_the_tutorials_one_element_tensors_are_read_from_attributes(path):
    model = tutorial_layout.quantize(make_model("bert", num_labels=1))
    tutorial_layout.write(model, path)
    with h5py.File(path) as file:
        assert "classifier._packed_params.bias" in file.attrs
    assert_same(recipes.load(path, into=make_model("bert", num_labels=1)), model)


def with_weight(name, value):
    model = make_model("bert")
    model.get_parameter(name).data[1, 1] = value
    return model


def torch_quantized(**options):
    return torch.ao.quantization.quantize_dynamic(make_model("bert"), **options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "bert-base", {}, "model is a str"),
        (nn.ReLU, {"codec": "zip"}, "Unknown codec"),
        (nn.ReLU, {"embeddings": "int4"}, "Unknown embeddings"),
        (nn.ReLU, {"int8": True}, "no nn.Linear"),
        (nn.ReLU, {"encoder_only": True}, "no embeddings or pooler"),
        (lambda: make_model("bert"), {"embeddings": "int8", "encoder_only": True}, "no embedding table"),
        (lambda: make_model("bert").half(), {"int8": True}, r"model\.float\(\)"),
        (lambda: make_model("bert").to("meta"), {}, "no values"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), {}, "complex64"),
        (lambda: with_weight(UP, float("nan")), {"int8": True}, f"{UP}.*NaN"),
        (lambda: with_weight(TABLE, 1e6), {"embeddings": "float16"}, f"{TABLE}.*float16's range"),
        (lambda: torch_quantized(dtype=torch.float16), {}, "dynamic float16"),
        (
            lambda: torch_quantized(
                qconfig_spec={nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
            ),
            {},
            "quantized Embedding.*embeddings='int8'",
        ),
    ],
)
def test_what_cannot_be_stored_is_refused_and_the_old_file_stays(make, options, message, path):
    path.write_text("old")
    with pytest.raises(InputError, match=message):
        recipes.save(make(), path, **options)
    assert snapshot(path.parent) == {"model.h5": b"old"}


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match=r"model\.h5.*No space"):
        recipes.save(nn.Linear(2, 2), path)
    assert snapshot(path.parent) == {"model.h5": b"old"}


def test_the_same_model_gives_the_same_bytes_in_a_folder_that_is_made_for_it(tmp_path):
    first, second = (recipes.save(make_model("bert"), tmp_path / name / "model.h5") for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    with pytest.raises(InputError, match="is a folder"):
        recipes.save(make_model("bert"), first.parent)


@pytest.mark.parametrize("setting", [{"num_attention_heads": 1}, {"hidden_act": "tanh"}, {"layer_norm_eps": 0.1}])
def test_a_model_with_the_same_shapes_that_computes_otherwise_is_refused(path, setting):
    recipes.save(make_model("bert"), path)
    with pytest.raises(InputError, match=rf"model\.h5.*saved with {next(iter(setting))}="):
        recipes.load(path, into=make_model("bert", **setting))


def test_the_classes_are_named_by_the_file_and_dropout_may_differ(path):
    model = make_model("bert", id2label={0: "ham", 1: "spam"})
    other = make_model("bert", id2label={0: "spam", 1: "ham"}, hidden_dropout_prob=0.3)
    loaded = recipes.load(recipes.save(model, path), into=Checkpoint("other", other, None))
    assert loaded.config.id2label == {0: "ham", 1: "spam"} and other.config.id2label == {0: "spam", 1: "ham"}
    assert_same(loaded, model)


def test_arguments_in_the_wrong_place_are_named(path):
    model = nn.Linear(2, 2)
    with pytest.raises(InputError, match="model is a str"):
        recipes.save("model.h5", model)
    with pytest.raises(InputError, match="codec='csr'"):
        recipes.save(model, path, "csr")
    with pytest.raises(InputError, match="it is a folder"):
        recipes.load(path.parent)
