"""The codecs are lossless and small, and docs/format.md is enough to read them."""

import contextlib
import hashlib
import json
import struct
import zlib
from itertools import accumulate
from urllib.parse import quote

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import sparse
from torch import nn

import recipes
from recipes.quantize.post_training import assign, per_channel_tensor
from recipes.storage import context_coding, csr, describe, entropy_bytes, entropy_coding, manifest
from recipes.tensor import LowRank

each_codec = pytest.mark.parametrize("codec", [csr, entropy_coding], ids=["csr", "entropy"])


def read_by_the_specification(path):
    """Each tensor's values, or its codes, with nothing but h5py and numpy."""
    raw = path.read_bytes()
    with h5py.File(path) as file:
        datasets = {name: dataset[...] for name, dataset in file.items()}
    manifest, tensors = json.loads(datasets["manifest"].tobytes()), {}
    version = 2 if any(entry["form"] == "context" for entry in manifest["tensors"].values()) else 1
    header = b"\x89RECIPES", version, len(raw), hashlib.sha256(raw[512:]).digest()
    assert struct.unpack("<8sIQ32s", raw[:52]) == header
    for name, entry in manifest["tensors"].items():
        prefix = quote(name, safe="") + ":"
        parts = {key.removeprefix(prefix): value for key, value in datasets.items() if key.startswith(prefix)}
        shape = [entry["shape"][0], entry["rank"]] if "rank" in entry else entry["shape"]
        array = np.zeros(shape, {"bfloat16": "uint16", "bool": "uint8"}.get(entry["stored"], entry["stored"]))
        if entry["form"] == "dense":
            array = parts["values"]
        elif entry["form"] == "csr":
            matrix = array.reshape(-1, array.shape[-1])
            matrix[np.repeat(np.arange(len(matrix)), np.diff(parts["indptr"])), parts["indices"]] = parts["data"]
        else:
            read_entropy(entry["form"], parts, array.reshape(-1, array.shape[-1]))
        assert zlib.crc32(array.tobytes()) == entry["crc32"]
        if "zero_point" in parts:
            of_groups = parts["zero_point"][parts.get("grids", ...)]
            offsets = np.repeat(of_groups, entry["quantized"]["group_size"])[: array.size]
            array = array + offsets.astype(array.dtype).reshape(array.shape)
        if "rank" in entry:
            sums = (array.astype(np.int64) @ parts["basis"].astype(np.int64)).astype(np.float32)
            array = sums * parts["scale"][parts.get("grids", ...)][:, None] + parts["centre"]
        tensors[name] = array
    return tensors | {name: tensors[first] for name, first in manifest["tied"].items()}


def read_entropy(form, parts, matrix):
    words, state, total = parts["words"].tolist(), 0, 2**24 - 256

    def symbols(shares, count):
        nonlocal state
        starts = np.array([0, *accumulate(share + 1 for share in shares)])
        for _ in range(count):
            while state < 2**32 and words:
                state = state << 32 | words.pop()
            symbol = int(starts.searchsorted(state % 2**24, "right")) - 1
            state = (state >> 24) * (shares[symbol] + 1) + state % 2**24 - int(starts[symbol])
            yield symbol

    def counted(counts):
        shares = [n * total // max(sum(counts), 1) for n in counts[1:]]
        return np.array(list(symbols([total - sum(shares), *shares], sum(counts))), np.uint8).view(matrix.dtype)

    row_levels, column_levels = np.split(parts["levels"], [len(matrix)])
    if form == "context":
        for context, counts in enumerate(parts["counts"].tolist()):
            matrix[np.add.outer(row_levels, column_levels) == context] = counted(counts)
        return
    values = iter(counted(parts["counts"].tolist()) if "counts" in parts else parts.get("data", []))
    blocks = iter(parts["blocks"].tolist())
    for rows in (np.flatnonzero(row_levels == level) for level in sorted(set(row_levels) - {0})):
        for columns in (np.flatnonzero(column_levels == level) for level in sorted(set(column_levels) - {0})):
            count, length = next(blocks)
            mean = 256 * (len(rows) * len(columns) - count) // max(count, 1)
            mean -= mean % 2 ** max(mean.bit_length() - 4, 0)
            shares, place = [], 0
            for _ in range(255):
                shares.append((total - sum(shares)) * 256 // (256 + mean))
            for symbol in symbols([*shares, total - sum(shares)], length):
                place += symbol
                if symbol < 255:
                    matrix[rows[place // len(columns)], columns[place % len(columns)]] = next(values)
                    place += 1
    assert state == 0 and not words


def holding(**arrays):
    module = nn.Module()
    for name, array in arrays.items():
        module.register_buffer(name, torch.as_tensor(array))
    return module


def codes(shape, density, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(0, 20, shape).clip(-127, 127) * (rng.random(shape) < density)).astype(np.int8)


def arrays(*dtypes):
    """Mostly one value, often zero; NaN and -0.0 occur."""
    shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9) | st.just((3, 700))
    return st.sampled_from(dtypes).flatmap(lambda dtype: hnp.arrays(dtype, shapes))


def decoded(codec, parts, like):
    out = np.zeros_like(like)
    codec.decode(parts, out)
    return out


@each_codec
@given(arrays("int8", "uint8", "int16", "int64", "float16", "float32", "float64"))
def test_every_bit_comes_back(codec, array):
    assert decoded(codec, codec.encode(array), array).tobytes() == array.tobytes()


@given(st.integers(1, 40), st.integers(1, 600), st.floats(0, 1), st.sampled_from(["int8", "float32"]))
def test_the_specification_reads_any_entropy_coded_matrix(rows, columns, density, dtype):
    matrix = codes((rows, columns), density**4 * np.linspace(0, 2, rows)[:, None]).astype(dtype)
    out = np.zeros_like(matrix)
    read_entropy("entropy", entropy_coding.encode(matrix), out)
    np.testing.assert_array_equal(out, matrix)


@each_codec
@given(st.data())
def test_a_changed_part_raises_an_ordinary_error_or_stays_inside_the_array(codec, data):
    """constriction panics, which is no Exception, on some tables."""
    matrix = codes((9, 300), 0.05)
    parts = codec.encode(matrix)
    part = parts[data.draw(st.sampled_from(sorted(parts)))].ravel()
    part[data.draw(st.integers(0, len(part) - 1))] = data.draw(hnp.from_dtype(part.dtype))
    padded = np.zeros((11, 300), np.int8)
    with contextlib.suppress(ValueError, IndexError):
        codec.decode(parts, padded[1:-1])
    assert not padded[[0, -1]].any()


@pytest.mark.parametrize("codec", ["entropy", "csr"])
def test_the_specification_reads_a_file_with_zeros_of_both_signs_and_nan(codec, tmp_path):
    floats = codes((64, 300), 0.05).astype(np.float32) / 7
    floats.view(np.uint32)[0, :3] = 0x80000000, 0x7FC01234, 0xFF800000
    saved = {"floats": floats, "codes": codes((4, 64, 300), 0.03), "zeros": np.zeros((200, 200), np.float16)}
    path = recipes.save(holding(**saved), tmp_path / "model.h5", codec=codec)
    assert [row.form for row in describe(path)][:2] == [codec] * 2
    for found in (read_by_the_specification(path), recipes.load(path, into=holding(**saved)).state_dict()):
        assert {name: np.asarray(a).tobytes() for name, a in found.items()} == {
            n: a.tobytes() for n, a in saved.items()
        }


def test_the_specification_covers_groups_that_share_scales(tmp_path):
    torch.manual_seed(0)
    quantizer = recipes.quantize.DiffQuantizer(torch.nn.Linear(64, 64), group_size=7, min_bits=1, max_bits=8)
    quantizer.learned("weight").data.normal_(std=3)
    expected = quantizer.get_quantized_state(packed=False)["tensors"]["weight"]
    assert len(expected["scale"]) == 8
    found = read_by_the_specification(recipes.save(quantizer.model, tmp_path / "model.h5"))
    assert np.array_equal(found["weight"], expected["codes"])


@given(hnp.arrays("int8", hnp.array_shapes(min_dims=2, max_dims=2, max_side=20)), st.booleans())
def test_context_coding_gives_back_every_code(array, transposed):
    array = array.T if transposed else array
    parts, ours, by_hand = context_coding.encode(array), *np.zeros((2, *array.shape), np.int8)
    context_coding.decode(parts, ours)
    read_entropy("context", parts, by_hand)
    assert np.array_equal(ours, array) and np.array_equal(by_hand, array)


def test_context_coding_beats_one_table_where_rows_and_columns_differ():
    rng = np.random.default_rng(0)
    spread = np.outer(np.geomspace(0.3, 4, 400), np.geomspace(0.3, 4, 600))
    array = (rng.normal(size=spread.shape) * spread).round().astype(np.int8)
    ours, gaps = (codec.encode(array)["words"].nbytes for codec in (context_coding, entropy_coding))
    assert ours < 0.88 * entropy_bytes(torch.from_numpy(array)) and ours < 0.92 * gaps


@pytest.mark.parametrize("part", ["levels", "counts", "words"])
def test_context_coding_refuses_parts_that_do_not_fit(part):
    parts = context_coding.encode(array := codes((30, 40), 0.5))
    with pytest.raises(ValueError, match=r"level for each|its counts|longer than"):
        decoded(context_coding, parts | {part: np.concatenate([parts[part]] * 2)}, array)


def low_rank_table(rows, rank, columns, density):
    steps = 2.0 ** (torch.arange(rows) % 5 / -3)
    mix = per_channel_tensor(torch.from_numpy(codes((rows, rank), density)), steps)
    table = nn.Embedding(rows, columns)
    assign(table, LowRank(mix, torch.from_numpy(codes((rank, columns), 1, seed=1)), torch.arange(columns) / 7))
    return table


@given(st.integers(1, 90), st.integers(1, 12), st.integers(0, 12), st.floats(0, 1))
def test_a_low_rank_table_comes_back_bit_for_bit_and_by_the_specification(tmp_path_factory, rows, rank, more, density):
    table, folder = low_rank_table(rows, rank, rank + more, density), tmp_path_factory.mktemp("table")
    loaded = recipes.load(path := recipes.save(table, folder / "model.h5"), into=table)
    assert torch.equal(loaded.weight, table.weight)
    np.testing.assert_array_equal(read_by_the_specification(path)["weight"], table.weight.detach())
    assert describe(recipes.save(loaded, folder / "again.h5")) == describe(path)


def test_a_low_rank_table_that_has_been_trained_since_is_saved_as_it_is_now(tmp_path):
    table = low_rank_table(50, 3, 8, 1)
    table.weight.data[7, 2] += 1
    assert torch.equal(recipes.load(recipes.save(table, tmp_path / "model.h5"), into=table).weight, table.weight)


@pytest.mark.parametrize("rank", [0, 2, 4, -3, 2**40, "3", None])
def test_a_rank_that_the_parts_lack_is_refused(rank, tmp_path, monkeypatch):
    def encode(value, codec, real=manifest.encode):
        entry, parts = real(value, codec)
        return entry | ({"rank": rank} if isinstance(value, LowRank) else {}), parts

    monkeypatch.setattr(manifest, "encode", encode)
    table = low_rank_table(50, 3, 8, 1)
    with pytest.raises(recipes.InputError, match="declares a rank"):
        recipes.load(recipes.save(table, tmp_path / "model.h5"), into=table)


@pytest.mark.parametrize(("columns", "index_type"), [(65536, np.uint16), (65537, np.int32)])
def test_csr_is_scipys_with_indices_as_narrow_as_they_can_be(columns, index_type):
    matrix = codes((3, columns), 0.01)
    matrix[1, -1] = 5
    parts, expected = csr.encode(matrix), sparse.csr_matrix(matrix)
    assert parts["indices"].dtype == index_type
    for name, part in parts.items():
        np.testing.assert_array_equal(part, getattr(expected, name))


def stored_bytes(array, tmp_path, **options):
    return describe(recipes.save(holding(array=array), tmp_path / "model.h5", **options))[0].bytes


@pytest.mark.parametrize("density", [0.02, 0.06, 0.3, 0.8, 1])
def test_codes_take_within_five_percent_of_their_entropy(density, tmp_path):
    matrix = codes((768, 768), density)
    assert 0.99 < stored_bytes(matrix, tmp_path) / entropy_bytes(matrix) < 1.05


def test_empty_and_uneven_rows_and_columns_beat_the_entropy(tmp_path):
    rng = np.random.default_rng(0)
    rows, columns = (rng.random(768) ** 2 * (rng.random(768) < 0.6) for _ in range(2))
    matrix = codes((768, 768), rows[:, None] * columns)
    assert stored_bytes(matrix, tmp_path) < 0.87 * entropy_bytes(matrix)
    assert stored_bytes(np.zeros_like(matrix), tmp_path) < 100


@pytest.mark.parametrize("codec", ["entropy", "csr"])
@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_noise_never_grows(codec, size, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    assert stored_bytes(noise, tmp_path, codec=codec) == size


def test_entropy_by_hand():
    assert entropy_bytes(torch.tensor([0, 0, 0, 0, -1, -1, 3, 4] * 8, dtype=torch.int8)) == 64 * 1.75 / 8
    assert entropy_bytes(np.array([7, 70_000] * 8)) == 2
    assert entropy_bytes(torch.zeros(9, dtype=torch.int8)) == 0
    with pytest.raises(recipes.InputError, match="float32"):
        entropy_bytes(torch.rand(3))
