"""A layer's inputs are correlated, so the weights that stay can make up for the rest. Magnitude pruning can't."""

import torch
from second_order import Curvature, factor, prune

torch.manual_seed(0)
x = torch.randn(2000, 6) @ torch.randn(6, 32) + 0.1 * torch.randn(2000, 32) + 1
weight, bias, head = torch.randn(16, 32), torch.zeros(16), torch.randn(24, 16)
outputs = x @ weight.T @ head.T
by_magnitude = weight * (weight.abs() > weight.abs().quantile(0.75))

curvature = Curvature(factor(head.T @ head), factor(torch.cov(x.T)), x.mean(0))  # G is exact for the squared error
prune({"layer": (weight, bias)}, {"layer": curvature}, density=0.25)

assert weight.count_nonzero() == by_magnitude.count_nonzero() == 128
error = ((x @ weight.T + bias) @ head.T - outputs).square().mean()
assert error < (x @ by_magnitude.T @ head.T - outputs).square().mean() / 10
torch.testing.assert_close(((x @ weight.T + bias) @ head.T).mean(0), outputs.mean(0), atol=1e-3, rtol=1e-3)
