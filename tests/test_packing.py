import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes import InputError
from recipes.tensor import pack_bits, quantize_min_max, unpack_bits

WIDTHS = range(1, 17)


def test_three_bits_are_a_plane_of_two_and_a_plane_of_one():
    packed = pack_bits(torch.tensor([0b101, 0b010, 0b111, 0b001]), 3)
    assert packed.tolist() == [0b00_11_01_10, 0b1101]


@given(st.data(), st.sampled_from(WIDTHS))
def test_any_codes_come_back_from_at_most_four_bytes_over_their_bits(data, bits):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), max_size=70))
    packed = pack_bits(torch.tensor(codes, dtype=torch.int64), bits)
    assert packed.dtype == torch.uint8 and 0 <= len(packed) - len(codes) * bits / 8 < 4
    assert unpack_bits(packed, bits, len(codes)).tolist() == codes


@pytest.mark.parametrize("bits", WIDTHS)
def test_every_code_of_every_width_comes_back_in_row_major_order(bits):
    codes = torch.arange(2**bits).repeat(3, 1).T
    assert torch.equal(unpack_bits(pack_bits(codes, bits), bits, codes.numel()).long(), codes.flatten())


@pytest.mark.parametrize(
    ("codes", "bits", "message"),
    [([8], 3, "0 to 7"), ([-1], 3, "0 to 7"), ([1.0], 3, "integers"), ([1], 0, "1 to 16"), ([1], 17, "1 to 16")],
)
def test_codes_that_do_not_fit_are_refused(codes, bits, message):
    with pytest.raises(InputError, match=message):
        pack_bits(torch.tensor(codes), bits)


def test_bytes_of_another_length_are_refused():
    with pytest.raises(InputError, match="take 5 bytes"):
        unpack_bits(torch.zeros(4, dtype=torch.uint8), 4, 10)


@given(st.integers(0, 2**16), st.integers(1, 60), st.integers(1, 9), st.sampled_from([-3.0, 0.0, 3.0]))
def test_each_group_is_within_half_of_its_own_step_and_keeps_its_zeros(seed, count, size, centre):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(count, generator=generator) + centre) * (torch.rand(count, generator=generator) < 0.8)
    bits = torch.randint(1, 17, (-(-count // size),), generator=generator)
    found, each = quantize_min_max(values, bits, size).dequantize(), bits.repeat_interleave(size)[:count]
    reach = values.max().clamp(min=0) - values.min().clamp(max=0)
    assert ((found - values).abs() <= reach / (2**each - 1) / 2 + 2e-6).all()
    assert not found[(values == 0) & (each > 1)].any()


def test_one_bit_keeps_the_least_and_the_greatest_value():
    assert quantize_min_max(torch.tensor([-1.0, 0.5, 1.5, 3.0]), 1).dequantize().tolist() == [-1, -1, 3, 3]
