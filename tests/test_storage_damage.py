"""A cut, damaged, foreign or newer file gets an error that names it and the cause."""

import hashlib
import json
import struct
import zlib

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_storage import UP, pruned, tutorial_layout
from tiny import make_model

import recipes
from recipes import InputError

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*deprecated")

BIAS = "classifier.bias"
CSR = "classifier._packed_params.weight.int_repr"


@pytest.fixture(scope="module")
def tiny():
    return pruned(make_model("bert", vocab_size=32, num_hidden_layers=1, intermediate_size=1024))


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory):
    return recipes.save(tiny, tmp_path_factory.mktemp("good") / "good.h5", int8=True)


@pytest.fixture
def ours(good, tmp_path):
    (tmp_path / "bad.h5").write_bytes(good.read_bytes())
    return tmp_path / "bad.h5"


@pytest.fixture
def theirs(tiny, tmp_path):
    tutorial_layout.write(tutorial_layout.quantize(tiny), tmp_path / "bad.h5")
    return tmp_path / "bad.h5"


def reseal(path, version=1):
    body = path.read_bytes()[512:]
    header = struct.pack("<8sIQ32s", b"\x89RECIPES", version, 512 + len(body), hashlib.sha256(body).digest())
    path.write_bytes(header.ljust(512, b"\0") + body)


def edit_manifest(path, place, value):
    with h5py.File(path, "a") as file:
        manifest = inner = json.loads(file.pop("manifest")[...].tobytes())
        for key in place[:-1]:
            inner = inner[key]
        inner[place[-1]] = value
        file["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    reseal(path)


def assert_refused(path, cause, **options):
    with pytest.raises(InputError, match=rf"bad\.h5: .*({cause})"):
        recipes.load(path, **options)


@given(st.data())
def test_any_changed_bit_or_cut_is_found_before_libhdf5_opens_the_file(good, data):
    raw, path = bytearray(good.read_bytes()), good.with_name("bad.h5")
    place = data.draw(st.integers(8, 600) | st.integers(8, len(raw) - 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(h5py, "File")
        path.write_bytes(raw[:place])
        assert_refused(path, "cut short")
        raw[place] ^= 1 << data.draw(st.integers(0, 7))
        path.write_bytes(raw)
        assert_refused(path, "checksum|cut short|newer")


def test_other_files_are_told_apart(ours, theirs, good, tiny):
    theirs.write_bytes(theirs.read_bytes()[:-100])
    assert_refused(theirs, "truncated", into=tiny)
    ours.write_bytes(good.read_bytes())
    reseal(ours, version=3)
    assert_refused(ours, "format 3.*Upgrade")
    ours.write_bytes(b"?" + good.read_bytes()[1:])
    assert_refused(ours, "header is damaged")
    with h5py.File(ours, "w") as file:
        file["temperatures"] = [1.0, 2.0]
    assert_refused(ours, "another kind")
    torch.save({}, ours)
    assert_refused(ours, "not an HDF5 file")
    ours.unlink()
    assert_refused(ours, "no such file")


def virtual(file, name, other):
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource(other, "secret", (2,))
    file.create_virtual_dataset(name, layout)


def plug_in(file, name, _):
    dataset = file.create_dataset(name, (2,), "f4", compression=32015, allow_unknown_filter=True)
    dataset.id.write_direct_chunk((0,), bytes(8))


def half_written(file, name, _):
    file.create_dataset(name, (2,), "f4", chunks=(1,), compression="gzip")[0] = 1


def huge_chunk(file, name, _):
    dataset = file.create_dataset(name, (2,), "f4", maxshape=(None,), chunks=(2**29,), compression="gzip")
    dataset.id.write_direct_chunk((0,), zlib.compress(bytes(8)))


def short_chunk(file, name, _):
    dataset = file.create_dataset(name, (2,), "f4", chunks=(2,), compression="gzip")
    dataset.id.write_direct_chunk((0,), zlib.compress(bytes(4)))


FEATURES = {
    "soft link": (lambda file, name, _: file.update({name: h5py.SoftLink("/elsewhere")}), "link"),
    "external link": (lambda file, name, other: file.update({name: h5py.ExternalLink(other, "secret")}), "link"),
    "virtual": (virtual, "another file"),
    "external": (lambda file, name, other: file.create_dataset(name, 2, "f4", external=other), "another file"),
    "plug-in": (plug_in, "32015"),
    "text": (lambda file, name, _: file.create_dataset(name, data=["a", "b"]), "not an array of numbers"),
    "records": (lambda file, name, _: file.create_dataset(name, 2, "f4,i4"), "not an array of numbers"),
    "group": (lambda file, name, _: file.create_group(name), "not an array of numbers"),
    "terabytes": (lambda file, name, _: file.create_dataset(name, 2**40, "f4", chunks=(64,)), "declares 4,398,046"),
    "huge chunk": (huge_chunk, "declares 2,147"),
    "short chunk": (short_chunk, "4 bytes should have 8"),
    "missing chunk": (half_written, "damaged"),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("layout", ["ours", "theirs"])
def test_hdf5_features_that_reach_outside_the_file_or_exhaust_memory_are_refused(feature, layout, tiny, request):
    path, (add, cause) = request.getfixturevalue(layout), FEATURES[feature]
    with h5py.File(other := str(path.with_name("other.h5")), "w") as file:
        file["secret"] = np.ones(2, "f4")
    name = f"{BIAS}:values" if layout == "ours" else "classifier._packed_params.bias"
    with h5py.File(path, "a") as file:
        del file[name]
        add(file, name, other)
    if layout == "ours":
        reseal(path)
    assert_refused(path, cause, into=tiny)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("model", "class"), "os.system", "no model class"),
        (("model", "class"), "Trainer", "no model class"),
        (("model", "class"), "YosoModel", "never built"),
        (("model", "class"), "CLIPModel", "never built"),
        (("model", "attention"), "somebody/kernel", "never fetched"),
        (("model", "config", "num_hidden_layers"), 10**9, "num_hidden_layers=1000000000"),
        (("model", "config", "num_hidden_layers"), 9999, "far more layers"),
        (("model", "config", "num_labels"), 10**9, "num_labels"),
        (("model", "config", "vocab_size"), 10**12, r"\(1000000000000, 32\) in the model"),
        (("model", "config", "hidden_size"), "wide", "makes no Bert"),
        (("factors",), {}, "'factors'.*newer"),
        (("tensors", BIAS, "form"), "low_rank", "'low_rank'.*newer"),
        (("tensors", BIAS, "transposed"), True, "'transposed'.*newer"),
        (("tensors", BIAS, "shape"), [-2], "not a shape"),
        (("tensors", BIAS, "crc32"), 1, f"{BIAS}, its checksum"),
        (("tensors", BIAS, "compute"), "int8", "nn.Linear"),
        (("tensors", UP, "shape"), [2**20, 2**20], "don't fit"),
        (("tensors", UP, "quantized", "group_size"), 0, "groups of 0"),
        (("tensors",), {}, "does not list"),
        (("tied", "extra"), BIAS, "the model lacks extra"),
    ],
)
def test_a_wrong_manifest_is_refused_even_with_a_right_checksum(place, value, cause, ours):
    edit_manifest(ours, place, value)
    assert_refused(ours, cause)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_choose_the_attention_code(key, ours):
    edit_manifest(ours, ("model", "config", key), "not an implementation")
    assert recipes.load(ours).config._attn_implementation == "sdpa"


def test_a_config_and_a_shape_that_agree_on_gigabytes_are_refused(ours):
    edit_manifest(ours, ("model", "config", "vocab_size"), 10**7)
    edit_manifest(ours, ("tensors", "bert.embeddings.word_embeddings.weight", "shape"), [10**7, 32])
    assert_refused(ours, "declares 1,280,.*more than a file of")


@pytest.mark.parametrize(("part", "place", "value"), [("indices", 0, 32), ("indices", 1, 0), ("indptr", 1, 1000)])
def test_the_tutorials_indices_are_checked(part, place, value, theirs, tiny):
    with h5py.File(theirs, "a") as file:
        file[f"{CSR}.{part}"][place] = value
    assert_refused(theirs, rf"classifier\.weight.*{part}", into=tiny)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("int_repr.shape", (2**31, 2**31), "don't fit"),
        ("scale", float("nan"), "scale"),
        ("scale", "small", "not a number"),
        ("zero_point", 300, "zero point"),
    ],
)
def test_the_tutorials_attributes_are_checked(name, value, cause, theirs, tiny):
    with h5py.File(theirs, "a") as file:
        file.attrs[f"classifier._packed_params.weight.{name}"] = value
    assert_refused(theirs, cause, into=tiny)
