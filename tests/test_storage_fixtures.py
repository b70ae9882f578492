"""Files of each format, of tiny random models. They are never rewritten: every later release must open them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from test_storage_codecs import holding, read_by_the_specification

import recipes
from recipes.storage import describe
from recipes.tensor import quantized_weights

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize(
    ("name", "codecs", "logits", "tolerance"),
    [
        (
            "int8",
            {"dense", "entropy", "tied"},
            [0.0558, 0.0471, 1.6954, -1.4052],
            0.1,
        ),  # int8 engines round differently
        ("csr", {"dense", "csr"}, [0.2338, -0.2986], 1e-4),
    ],
)
def test_a_model_of_format_1_gives_the_logits_that_it_gave(name, codecs, logits, tolerance):
    path = FIXTURES / f"model-format-1-{name}.h5"
    model = recipes.load(path)
    found = model(torch.arange(4, 12)[None]).logits.flatten()[: len(logits)]
    assert found.tolist() == pytest.approx(logits, abs=tolerance)
    assert {row.form for row in describe(path)} == codecs
    expected = read_by_the_specification(path)
    codes = {name: weight.codes for name, weight in quantized_weights(model).items()}
    for key, tensor in (dict(model.named_parameters()) | codes).items():
        np.testing.assert_array_equal(tensor.detach().numpy(), expected[key])


def test_a_plain_module_of_format_1_has_the_values_that_it_had():
    expected = holding(
        sparse=torch.eye(200) / 3,
        brain=torch.arange(100, dtype=torch.bfloat16) / 4,
        mask=torch.arange(7) % 3 == 0,
        steps=torch.tensor(3),
    )
    expected.weight = torch.nn.Parameter(torch.arange(-3.0, 13).expand(4, 16) * torch.tensor([[1], [2], [4], [8]]))
    path = FIXTURES / "model-format-1-module.h5"
    loaded = recipes.load(path, into=expected)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    weight = quantized_weights(loaded)["weight"]
    assert (weight.bits, weight.scale.tolist(), weight.zero_point.tolist()) == (4, [1, 2, 4, 8], [3] * 4)
    assert read_by_the_specification(path)["weight"].tolist() == [list(range(16))] * 4
    assert {row.name: row.form for row in describe(path)}["sparse"] == "entropy"


def test_a_pruned_embedder_of_format_1_gives_the_vector_that_it_gave():
    model, ids = recipes.load(FIXTURES / "model-format-1-pruned-embedder.h5"), torch.arange(4, 12)[None]
    vector = model(ids, torch.ones_like(ids))["sentence_embedding"][0]
    assert model.config.layer_shapes == [[1, 0], [0, 16]] and len(vector) == 32
    assert vector[:4].tolist() == pytest.approx([0.3124, -0.2927, 0.0915, 0.0532], abs=1e-4)


def test_a_low_rank_table_of_format_1_has_the_values_that_it_had():
    path = FIXTURES / "model-format-1-low-rank.h5"
    mix, basis = torch.arange(120).reshape(40, 3) % 7 - 3, torch.arange(24).reshape(3, 8) - 12
    expected = (mix @ basis) * 2.0 ** -(torch.arange(40)[:, None] % 2) + torch.arange(8)
    assert torch.equal(recipes.load(path, into=torch.nn.Embedding(40, 8)).weight, expected)
    np.testing.assert_array_equal(read_by_the_specification(path)["weight"], expected)


def test_a_matrix_of_format_2_has_the_values_that_it_had():
    path, rows, columns = FIXTURES / "model-format-2-context.h5", torch.arange(96)[:, None], torch.arange(256)
    codes = ((rows * columns**2 + rows**2 * columns) % 101 - 50) * rows * columns // 50_000
    loaded = recipes.load(path, into=torch.nn.Linear(256, 96, bias=False))
    assert torch.equal(loaded.weight, codes * 2.0 ** -(rows % 2)) and describe(path)[0].form == "context"
    np.testing.assert_array_equal(read_by_the_specification(path)["weight"], codes)
