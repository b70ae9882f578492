import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes import InputError
from recipes.tensor import QuantizedTensor, can_saturate, quantize_affine, quantize_for_kernel, quantize_symmetric


@st.composite
def matrices(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    values = torch.randn(draw(st.integers(1, 7)), draw(st.integers(1, 19)), generator=generator)
    shape = draw(st.sampled_from([torch.clone, torch.abs, torch.sign, torch.zeros_like, torch.ones_like, torch.exp]))
    return shape(values) * draw(st.sampled_from([-1.0, 1e-6, 1.0, 1e6]))


def test_affine_rounding_matches_hand_arithmetic():
    rounded = quantize_affine(torch.tensor([-1.0, 0.0, 0.4, 2.0]), bits=2)
    assert (rounded.codes.tolist(), rounded.scale.item(), rounded.zero_point.item()) == ([0, 1, 1, 3], 1.0, 1)
    assert rounded.dequantize().tolist() == [-1.0, 0.0, 0.0, 2.0]


@given(matrices(), st.integers(2, 8), st.booleans(), st.sampled_from([quantize_affine, quantize_symmetric]))
def test_error_is_at_most_half_a_step_and_zero_stays_zero(weight, bits, per_channel, rounding):
    weight[0, 0] = 0
    groups = weight if per_channel else weight.reshape(1, -1)
    if rounding is quantize_affine:
        step = (groups.amax(1).clamp(min=0) - groups.amin(1).clamp(max=0)) / (2**bits - 1)
    else:
        step = groups.abs().amax(1) / (2 ** (bits - 1) - 1)
    restored = rounding(weight, bits, per_channel=per_channel).dequantize()
    assert ((restored - weight).abs() <= step[:, None] * 0.5001).all()
    assert restored[0, 0] == 0


@given(matrices(), st.booleans())
def test_kernel_codes_fit_int16_for_the_worst_input_and_are_no_coarser_than_7_bits(weight, per_channel):
    rounded = quantize_for_kernel(weight, per_channel=per_channel)
    for row in rounded.codes.tolist():
        for pair in (row[i : i + 2] for i in range(0, len(row), 2)):
            assert 255 * sum(code for code in pair if code > 0) <= 32767
            assert 255 * sum(code for code in pair if code < 0) >= -32768
    assert not can_saturate(rounded.codes)
    assert (rounded.scale <= quantize_symmetric(weight, 7, per_channel=per_channel).scale).all()
    assert ((rounded.dequantize() - weight).abs() <= rounded.scale[:, None] * 0.5001).all()


@pytest.mark.parametrize(("row", "saturates"), [([64, 64], False), ([65, 64], True), ([0, 127, 127, 0], False)])
def test_only_neighbours_in_a_pair_saturate(row, saturates):
    assert can_saturate(torch.tensor([row], dtype=torch.int8)) == saturates


def test_the_last_group_may_be_short():
    codes, scale, zero_point = torch.tensor([1, 2, 3]), torch.tensor([1.0, 10.0]), torch.tensor([0, 1])
    assert QuantizedTensor(codes, scale, zero_point, 2, 8).dequantize().tolist() == [1, 2, 20]
    with pytest.raises(ValueError, match="need 3 scales"):
        QuantizedTensor(codes, scale, zero_point, 1, 8)


def test_bad_bits_and_nan_are_refused():
    with pytest.raises(InputError, match="bits=9"):
        quantize_affine(torch.ones(2), bits=9)
    with pytest.raises(InputError, match="NaN"):
        quantize_symmetric(torch.tensor([1.0, float("nan")]))
