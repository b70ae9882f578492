import argparse
import copy
import json
import shutil
import subprocess
import sys
import types
import warnings
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tiny import make_model, snapshot
from torch import nn
from torch.ao import quantization

from recipes import InputError, cli, load_quantized_model, save_quantized_model
from recipes import quantize_model_from_checkpoint as quantize
from recipes.quantize import DiffQuantizer

pytestmark = pytest.mark.filterwarnings("ignore:.*qnnpack incorrectly ignores")
FIXTURE = Path(__file__).parent / "fixtures" / "quantized-format-1.pth"
IDS = torch.arange(5, 17).view(2, 6)
ENGINES = [
    name for name in ("x86", "fbgemm", "onednn", "qnnpack") if name in torch.backends.quantized.supported_engines
]
needs_float16 = pytest.mark.skipif("fbgemm" not in ENGINES, reason="only x86 has dynamic float16 layers")

MODEL_PY = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=8, classes=3):
        super().__init__()
        self.embed, self.bag = nn.Embedding(20, width), nn.EmbeddingBag(20, width, mode="sum")
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(2 * width, width, batch_first=True)
        self.cells = nn.ModuleList([nn.GRUCell(width, width), nn.RNNCell(width, width, nonlinearity="relu")])
        self.last, self.norm = nn.LSTMCell(width, width), nn.BatchNorm1d(width)
        self.head = nn.Sequential(nn.Linear(width, width, bias=False), nn.Linear(width, classes))

    def forward(self, ids):
        x = self.gru(self.lstm(self.embed(ids))[0])[0][:, -1]
        x = x + self.bag(ids.flatten(), torch.arange(len(ids)) * ids.shape[1])
        return self.head(self.norm(self.last(self.cells[1](self.cells[0](x)))[0]))
"""
INIT_PY = """
from typing import Optional
import catalyst.contrib.nn
from catalyst.dl import Callback, CallbackOrder, ConfigExperiment, SupervisedRunner as Runner, registry
from .model import Net

class Experiment(ConfigExperiment):
    def get_datasets(self, runner: Optional[Runner], other: Runner | None): ...

@registry.Callback
class Mine(Callback):
    order = CallbackOrder.Metric + 1

registry.Model(Net)
"""
exec(MODEL_PY, space := {"__name__": __name__})
Net = space["Net"]


def net(seed=0, **sizes):
    torch.manual_seed(seed)
    model = Net(**sizes)
    model(IDS)  # moves the norm's running statistics
    return model.eval()


def pytorch(model, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return quantization.quantize_dynamic(model, *args, **kwargs)


def same(one, other, x=IDS):
    with torch.no_grad():
        found, expected = one(x), other(x)
    return torch.equal(*((found, expected) if torch.is_tensor(found) else (found[0], expected[0])))


def catalyst_run(folder, model=None, init=INIT_PY, code=MODEL_PY, **changes):
    stages = {"data_params": {"batch_size": 4}, "warm": {}, "wide": {"model_params": {"classes": 5}}}
    config = {"args": {"expdir": "./my/src/"}, "model_params": {"model": "Net", "width": 8}, "stages": stages} | changes
    texts = {"configs/_config.json": json.dumps(config), "code/src/__init__.py": init, "code/src/model.py": code}
    for name, text in (texts | {"code/catalyst/__init__.py": "raise SystemError"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "checkpoints").mkdir()
    torch.save({"model_state_dict": (model or net()).state_dict(), "epoch": 3}, folder / "checkpoints/best.pth")
    return folder


@pytest.fixture
def logdir(tmp_path):
    return catalyst_run(tmp_path / "logs")


@pytest.fixture
def from_state(tmp_path):
    def run(model, saved=None, **options):
        torch.save(model.state_dict() if saved is None else saved, tmp_path / "state.pt")
        return quantize(tmp_path / "state.pt", model=model, **options)

    return run


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


# Catalyst


def test_a_catalyst_folder_gives_what_pytorch_gives_and_nothing_is_left_behind(logdir, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setitem(sys.modules, "src", mine := types.ModuleType("src"))
    before, path, finders = snapshot(logdir), sys.path[:], sys.meta_path[:]
    assert same(quantize(str(logdir), "best", trust_code=True), pytorch(net()))
    assert snapshot(logdir) == before and (sys.path, sys.meta_path) == (path, finders) and not sys.dont_write_bytecode
    assert sys.modules["src"] is mine and not [name for name in sys.modules if name.startswith(("catalyst", "src."))]


def test_code_runs_only_when_trusted_and_a_model_avoids_it(tmp_path):
    logdir = catalyst_run(tmp_path / "logs", init=f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{INIT_PY}")
    for trust in (False, "no"):
        with pytest.raises(InputError, match="trust_code="):
            quantize(logdir, "best", trust_code=trust)
    assert same(quantize(logdir, "best", model=Net()), pytorch(net())) and not (tmp_path / "ran").exists()


def test_a_stage_overrides_the_model_params_and_the_first_is_the_default(tmp_path):
    logdir = catalyst_run(tmp_path, net(classes=5))
    assert same(quantize(logdir, "best", "wide", trust_code=True), pytorch(net(classes=5)))
    with pytest.raises(InputError, match=r"head.1.weight is \(5, 8\) in the file and \(3, 8\) in the model"):
        quantize(logdir, "best", trust_code=True)


@pytest.mark.parametrize("imports", ["from src.model import Net", "from model import Net", "from . import model"])
def test_two_folders_with_one_package_name_each_get_their_own_code(tmp_path, imports):
    codes = {"a": MODEL_PY, "b": MODEL_PY.replace("return self.head", "return -self.head")}
    a, b = (quantize(catalyst_run(tmp_path / k, init=imports, code=v), trust_code=True) for k, v in codes.items())
    assert torch.equal(a(IDS), -b(IDS))


@pytest.mark.parametrize(
    "line",
    [
        "registry.Model(Net, name='Alias')",
        "registry.MODELS.add(Alias=Net)",
        "@registry.Model\ndef Alias(**sizes): return Net(**sizes)",
        "@registry.Model(name='Alias')\nclass Child(Net): pass",
    ],
)
def test_a_model_is_found_under_its_registered_name(tmp_path, line):
    logdir = catalyst_run(tmp_path, init=INIT_PY + line, model_params={"model": "Alias"})
    assert same(quantize(logdir, trust_code=True), pytorch(net()))


def test_several_models_under_keys_become_a_module_dict(tmp_path):
    params = {"_key_value": True, "a": {"model": "Net"}, "b": {"model": "Net", "classes": 2}}
    logdir = catalyst_run(tmp_path, nn.ModuleDict({"a": net(), "b": net(classes=2)}), model_params=params)
    assert same(quantize(logdir, trust_code=True)["b"], pytorch(net(classes=2)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init": "import no_such_module"}, "ModuleNotFoundError.*no_such_module"),
        ({"model_params": {"model": "Nett"}}, "Choose from: Net"),
        ({"model_params": {"model": "Net", "depth": 1}}, "TypeError.*depth"),
        ({"model_params": {}}, "model_params.model"),
        ({"args": {"expdir": "other"}}, "no code/other"),
        ({"stages": ["warm"]}, "'stages'.*not a JSON object"),
        ({"code": f"from catalyst.contrib.nn import Flatten\n{MODEL_PY}".replace("nn.BatchNorm1d", "Flatten")}, "Flat"),
    ],
)
def test_a_broken_experiment_is_explained_and_cleaned_up(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        quantize(catalyst_run(tmp_path, **changes), trust_code=True)
    assert not {"catalyst", "src"} & set(sys.modules)


def test_a_full_checkpoint_with_numpy_metrics_needs_no_trust(logdir):
    metrics = defaultdict(float, loss=np.float64(0.3), matrix=np.eye(2), nested=OrderedDict(top=np.int32(1)))
    full = {"model_state_dict": net(1).state_dict(), "valid_metrics": metrics, "args": argparse.Namespace(out=Path())}
    torch.save(full | {"optimizer_state_dict": {}}, logdir / "checkpoints/warm.3_full.pth")
    allowed = torch.serialization.get_safe_globals()
    for name in ("warm.3", "warm.3_full", "warm.3_full.pth"):
        assert same(quantize(logdir, name, model=Net()), pytorch(net(1)))
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


# Trainer


@pytest.fixture(scope="module")
def trainer_run(tmp_path_factory):
    """A real run of 10 steps, saved at each, whose best is the second. Its folder has moved since."""
    home, scores = tmp_path_factory.mktemp("trainer"), iter([0, 1, *[0] * 8])
    rows = [{"input_ids": ids, "labels": i} for i, ids in enumerate(IDS)]
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "score"}
    arguments = transformers.TrainingArguments(
        home / "old", max_steps=10, learning_rate=1e-2, use_cpu=True, report_to="none", disable_tqdm=True, **every
    )
    data = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": lambda _: {"score": next(scores)}}
    transformers.Trainer(make_model("bert"), arguments, **data).train()
    return (home / "old").rename(home / "new")


@pytest.mark.parametrize(("name", "step"), [("best", 2), ("last", 10), ("checkpoint-9", 9)])
def test_a_trainer_folder_that_has_moved_gives_the_named_checkpoint(trainer_run, name, step):
    folder = trainer_run / f"checkpoint-{step}"
    expected = pytorch(transformers.AutoModelForSequenceClassification.from_pretrained(folder))
    assert same(quantize(trainer_run, name), expected) and same(quantize(folder), expected)


def test_a_run_with_a_learned_quantizer_loads_into_a_model_that_has_one(tmp_path):
    model, blank = make_model("bert").eval(), make_model("bert", initializer_range=0.01)
    quantizer = DiffQuantizer(model, init_bits=3, min_size=0.001)
    model.save_pretrained(tmp_path)
    for given in (None, blank):
        with pytest.raises(InputError, match=r"quantizer attached.*weight_learned.*model="):
            quantize(tmp_path, model=given)
    DiffQuantizer(blank, min_size=0.001).quantize()
    path = save_quantized_model(quantize(tmp_path, model=blank), tmp_path)
    with quantizer.plain_model():
        assert same(load_quantized_model(path, into=blank), pytorch(model))


def test_best_is_never_guessed(trainer_run, tmp_path):
    shutil.copytree(trainer_run / "checkpoint-9", tmp_path / "checkpoint-9")
    with pytest.raises(InputError, match=r"checkpoint-2, is gone\. Choose from: checkpoint-9, last"):
        quantize(tmp_path, "best")
    (tmp_path / "checkpoint-9/trainer_state.json").write_text('{"best_model_checkpoint": null}')
    with pytest.raises(InputError, match="recorded no best"):
        quantize(tmp_path, "best")


@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("distilbert", "TokenClassification"), ("bert", "")])
def test_any_head_loads_from_shards_and_survives_the_file(tmp_path, kind, head):
    model, blank = make_model(kind, head), make_model(kind, head, initializer_range=0.01)
    model.save_pretrained(tmp_path / "checkpoint-1", max_shard_size="20KB")
    assert len(list(tmp_path.glob("*/*.safetensors"))) > 1
    assert same(quantize(tmp_path, "last", model=blank), pytorch(model))
    path = save_quantized_model(quantize(tmp_path, "last"), tmp_path, "last")
    assert same(load_quantized_model(path, into=blank), pytorch(model))


@pytest.mark.parametrize(("layers", "message"), [(3, "file lacks bert.encoder.layer.2"), (1, "the model lacks")])
def test_weights_that_transformers_would_only_warn_of_are_an_error(tmp_path, layers, message):
    make_model("bert").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    for model in (None, make_model("bert", num_hidden_layers=layers)):
        with pytest.raises(InputError, match=message):
            quantize(tmp_path, model=model)


def test_a_transformers_folder_with_its_own_code_needs_trust(tmp_path):
    make_model("bert").save_pretrained(tmp_path)
    own = {"architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    with pytest.raises(InputError, match="trust_code=True"):
        quantize(tmp_path)


# Lightning and bare state dicts


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.", "net._orig_mod.module."])
@pytest.mark.parametrize("key", [None, "state_dict"])
def test_the_prefix_of_a_wrapper_is_dropped_and_the_given_model_is_unchanged(from_state, prefix, key):
    state, given = {prefix + name: value for name, value in net().state_dict().items()}, net(1).train()
    assert same(from_state(given, {key: state} if key else state), pytorch(net()))
    assert given.training and same(given.eval(), net(1))


def test_lightnings_best_is_the_one_that_its_latest_checkpoint_names(tmp_path):
    for step, best in [(9, 9), (10, 10), (11, 10)]:
        callbacks = {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_path": f"C:\\gone\\epoch=0-step={best}.ckpt"}}
        saved = {"state_dict": net(step).state_dict(), "global_step": step, "callbacks": callbacks}
        torch.save(saved, tmp_path / f"epoch=0-step={step}.ckpt")
    assert same(quantize(tmp_path, "best", model=nn.DataParallel(Net())), pytorch(net(10)))


def test_a_pickled_object_is_opened_only_when_trusted(from_state, tmp_path):
    saved = {"state_dict": net().state_dict(), "extra": Touches(tmp_path / "ran")}
    with pytest.raises(InputError, match=r"pickled object.*trust_code=True"):
        from_state(Net(), saved)
    assert not (tmp_path / "ran").exists()
    assert same(from_state(Net(), saved, trust_code=True), pytorch(net())) and (tmp_path / "ran").exists()


@pytest.mark.parametrize("cut", [0, 100, -100])
def test_a_checkpoint_that_is_cut_short_is_bad_input(logdir, cut):
    path = logdir / "checkpoints/best.pth"
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(InputError, match="Check that it is whole"):
        quantize(logdir, model=Net())


def test_a_full_name_comes_first_and_a_shared_stem_is_refused(tmp_path):
    names = ["s.pth", "s.pt", "model_best.pth.tar"]
    for seed, name in enumerate(names):
        torch.save(net(seed).state_dict(), tmp_path / name)
    for seed, name in [*enumerate(names), (2, "model_best")]:
        assert same(quantize(tmp_path, name, model=Net()), pytorch(net(seed)))
    with pytest.raises(InputError, match=r"could be s\.pt or s\.pth"):
        quantize(tmp_path, "s", model=Net())


def test_untied_weights_do_not_load_into_a_tied_model(from_state):
    tied, untied = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    tied[1].weight = tied[0].weight
    from_state(tied)
    with pytest.raises(InputError, match=r"ties 1\.weight to 0\.weight"):
        from_state(tied, untied.state_dict())


def test_missing_and_surplus_weights_are_named(from_state):
    state = net().state_dict()
    state["extra.bias"] = state.pop("head.1.bias")
    with pytest.raises(InputError, match=r"the file lacks head.1.bias; the model lacks extra.bias"):
        from_state(Net(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint_name": "bets"}, "Choose from: best"),
        ({"stage": "data_params"}, "Choose from: warm, wide"),
        ({"backend": "cuda"}, f"Choose from: .*{ENGINES[-1]}"),
        ({"dtype": torch.int8}, "Choose from: qint8, float16"),
        ({"qconfig_spec": {nn.Conv1d}}, "selects no layer"),
        ({"qconfig_spec": set()}, "selects no layer"),
        ({"qconfig_spec": {"head", "lsmt"}}, "Did you mean 'lstm'"),
        ({"qconfig_spec": nn.Linear}, "no set or dict"),
        ({"qconfig_spec": {nn.Linear: torch.qint8}}, "must be QConfigs"),
        ({"model": Net}, "an instance"),
    ],
)
def test_a_bad_argument_says_what_would_do(logdir, options, message):
    with pytest.raises(InputError, match=message):
        quantize(logdir, **{"model": Net()} | options)


# Which layers are quantized, and the file

PER_CHANNEL, TABLE = quantization.per_channel_dynamic_qconfig, quantization.float_qparams_weight_only_qconfig
SETTINGS = [
    {},
    {"qconfig_spec": {nn.LSTM, "head"}},
    {"qconfig_spec": {nn.Linear: PER_CHANNEL, nn.GRU: PER_CHANNEL, "head.0": None, nn.Embedding: TABLE, "bag": TABLE}},
    pytest.param({"dtype": torch.float16}, marks=needs_float16),
]


@pytest.mark.parametrize("options", SETTINGS)
def test_settings_mean_what_they_do_in_pytorch_and_survive_the_file(from_state, tmp_path, options):
    expected, blank = pytorch(net(), **options), net(1)
    with warnings.catch_warnings(action="error"):
        model = from_state(net(), **options)
        path = save_quantized_model(model, out_dir=tmp_path)
        loaded = load_quantized_model(str(path), into=blank)
    assert str(model) == str(loaded) == str(expected) and not loaded.training
    assert same(model, expected) and same(loaded, expected) and same(blank, net(1)) and not same(loaded, net())
    assert same(load_quantized_model(path, into=pytorch(net(1), **options)), expected)
    saved = torch.load(path, weights_only=True)
    tensors = [tensor for part in ("tensors", "scales", "zero_points") for tensor in saved[part].values()]
    assert all(type(tensor) is torch.Tensor and not tensor.is_quantized for tensor in tensors)
    assert set(saved["tensors"]) == set(blank.state_dict())


@pytest.mark.parametrize("backend", ENGINES)
def test_a_backend_goes_with_the_model_and_the_process_keeps_its_own(from_state, tmp_path, monkeypatch, backend):
    before = torch.backends.quantized.engine
    model = from_state(net(), backend=backend)
    loaded = load_quantized_model(save_quantized_model(model, tmp_path), into=Net())
    outputs = model(IDS), loaded(IDS)
    assert torch.backends.quantized.engine == before
    monkeypatch.setattr(torch.backends.quantized, "engine", backend)
    assert all(torch.equal(output, pytorch(net())(IDS)) for output in outputs)


@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM])
def test_a_model_that_is_one_layer_is_quantized_too(from_state, tmp_path, kind):
    layer, x = kind(4, 3), torch.randn(2, 5, 4)
    loaded = load_quantized_model(save_quantized_model(from_state(layer), tmp_path), into=kind(4, 3))
    assert same(loaded, pytorch(nn.Sequential(layer)), x) and not same(loaded, layer, x)


def test_two_saved_layers_keep_their_own_weights_where_into_has_one_for_both(tmp_path):
    model, shared = pytorch(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))), nn.Linear(4, 4)
    loaded = load_quantized_model(save_quantized_model(model, tmp_path), into=nn.Sequential(shared, shared))
    assert same(loaded, model, torch.randn(3, 4))


def test_recurrent_layers_still_have_flatten_parameters(from_state, tmp_path):
    model = from_state(net())
    for each in (model, copy.deepcopy(model), load_quantized_model(save_quantized_model(model, tmp_path), into=Net())):
        each.lstm.flatten_parameters()
        each.gru.flatten_parameters()


def test_torchs_own_transformer_runs_once_quantized(from_state, tmp_path):
    """After ``quantize_dynamic`` it raises, in its fused path."""
    model, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2), torch.randn(2, 5, 8)
    loaded = load_quantized_model(save_quantized_model(from_state(model), tmp_path), into=model)
    with torch.no_grad():
        found = loaded(x, src_key_padding_mask=torch.zeros(2, 5, dtype=torch.bool))
        torch.testing.assert_close(found, model.eval()(x), atol=0.1, rtol=0)


def test_a_set_may_name_embeddings(from_state):
    model = make_model("bert")
    expected = pytorch(model, {nn.Linear: quantization.default_dynamic_qconfig, nn.Embedding: TABLE})
    found = from_state(model, qconfig_spec={nn.Linear, nn.Embedding})
    assert same(found, expected, IDS[:1]) and found(IDS[:, ::2]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.LSTM(4, 4, proj_size=2), "projection"),
        (nn.GRU(4, 4, bias=False), "bias"),
        (nn.EmbeddingBag(4, 4, mode="mean"), "mode='sum'"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "computed"),
        (nn.Linear(4, 4).apply(lambda layer: nn.init.constant_(layer.weight, torch.nan)), "not all finite"),
    ],
)
def test_a_layer_that_would_come_out_wrong_is_refused_by_name(from_state, layer, message):
    with pytest.raises(InputError, match=f"Can't quantize odd .*{message}"):
        from_state(nn.ModuleDict({"odd": layer}), qconfig_spec={"odd"})


def test_out_model_comes_before_out_dir_and_that_before_logdir(tmp_path):
    model, places = pytorch(net()), [str(tmp_path / "logs"), "best", str(tmp_path / "a/b"), str(tmp_path / "c/m.pt")]
    for count, name in [(4, "c/m.pt"), (3, "a/b/best_quantized.pth"), (2, "logs/quantized/best_quantized.pth")] * 2:
        assert save_quantized_model(model, *places[:count]) == tmp_path / name
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 3
    with pytest.raises(ValueError, match="logdir, out_dir and out_model"):
        save_quantized_model(model, checkpoint_name="best")


@pytest.mark.parametrize("target", ["checkpoints/best.pth", "new/../checkpoints/best.pth", "configs/_config.json"])
def test_a_save_never_replaces_a_file_of_the_run(logdir, target):
    before = snapshot(logdir)
    with pytest.raises(InputError, match="so it is kept"):
        save_quantized_model(quantize(logdir, model=Net()), out_model=logdir / target)
    assert snapshot(logdir) == before


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    save_quantized_model(model := pytorch(net()), tmp_path)
    before = snapshot(tmp_path)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(extra=Touches(tmp_path / "ran")))
    with pytest.raises(InputError, match="other than tensors"):
        save_quantized_model(model, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_file_that_is_damaged_newer_or_for_another_model_is_refused(logdir, tmp_path):
    path = save_quantized_model(pytorch(net()), tmp_path)
    data, saved = path.read_bytes(), torch.load(path)
    with pytest.raises(InputError, match=r"head.1.weight is \(3, 8\) in the file"):
        load_quantized_model(path, into=Net(classes=4))
    with pytest.raises(InputError, match="quantized already"):
        quantize(path, model=Net())
    flipped = bytearray(data)
    flipped[data.index(saved["tensors"]["lstm.weight_ih_l0"].numpy().tobytes())] ^= 1
    for damaged in (flipped, data[:-100], b"", (logdir / "checkpoints/best.pth").read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_quantized_model(path, into=Net())
    for change, message in [({"recipes_quantized_format": 2}, "Upgrade"), ({"scales": {}}, "Can't load")]:
        torch.save(saved | change, path)
        with pytest.raises(InputError, match=message):
            load_quantized_model(path, into=Net())


def fixture_model():
    """Its weights are a formula, so that they don't depend on torch's random numbers."""
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 4), nn.LSTM(4, 2))
    for i, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) * 0.7 + i).sin().view_as(parameter)
    return model, {"0": TABLE, "1": PER_CHANNEL, "2": quantization.default_dynamic_qconfig}


def test_a_file_of_format_1_still_opens():
    model, spec = fixture_model()
    blank = copy.deepcopy(model).apply(lambda layer: getattr(layer, "reset_parameters", int)())
    loaded = load_quantized_model(FIXTURE, into=blank, backend=torch.backends.quantized.engine)
    torch.testing.assert_close(loaded(IDS), pytorch(model, spec)(IDS), atol=1e-4, rtol=0)


# The command


def test_the_command_writes_a_file_from_which_a_new_process_gets_identical_outputs(logdir, tmp_path, capsys):
    flags = ["--trust-code", "--stage", "warm", "--qconfig-spec", "LSTM", "head"]
    assert cli.main(["quantize-checkpoint", str(logdir), *flags]) == 0
    path, printed = logdir / "quantized/best_quantized.pth", capsys.readouterr().out
    assert all(f"{file}: {file.stat().st_size:,} bytes" in printed for file in (path, logdir / "checkpoints/best.pth"))
    code = f"import recipes\nmodel = recipes.load_quantized_model({str(path)!r}, into=Net())\n"
    code += f"print(model(torch.tensor({IDS.tolist()})).tolist())"
    done = subprocess.run([sys.executable, "-c", MODEL_PY + code], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (str(pytorch(net(), {nn.LSTM, "head"})(IDS).tolist()), "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "--trust-code"), (["-c", "last"], "Choose from: best"), (["--dtype", "int4"], "qint8, float16")],
)
def test_bad_input_gets_one_line_and_status_2(logdir, capsys, flags, message):
    assert cli.main(["quantize-checkpoint", str(logdir), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (logdir / "quantized").exists()
