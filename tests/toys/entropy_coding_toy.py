"""Entropy-code a pruned int8 matrix: it comes back exactly, from about as many bits as its entropy."""

import numpy as np
from entropy_coding import decode, encode, entropy_bits

rng = np.random.default_rng(0)
codes = rng.normal(0, 20, (768, 768)).clip(-127, 127).astype(np.int8)


def bits_over_entropy(matrix):
    parts, restored = encode(matrix), np.zeros_like(matrix)
    decode(parts, restored)
    assert np.array_equal(restored, matrix)
    return 8 * sum(part.nbytes for part in parts.values()) / entropy_bits(matrix)


assert entropy_bits(np.array([0, 0, 1, 2])) == 1 + 1 + 2 + 2

# With the nonzeros spread evenly, no coder beats the entropy. Ours adds its tables.
even = bits_over_entropy(codes * (rng.random(codes.shape) < 0.1))
assert 1 < even < 1.06, even

# With some rows and columns far fuller than others, a model for each block beats one model for all.
density = rng.random((768, 1)) ** 3 * rng.random(768) ** 3
uneven = bits_over_entropy(codes * (rng.random(codes.shape) < density))
assert uneven < 0.95, uneven
