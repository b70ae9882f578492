"""At the same step sizes, GPTQ loses far less than rounding to nearest, and the two-sided form less again."""

import torch
from gptq import gptq, two_sided_gptq

torch.manual_seed(0)


def damped_covariance(size):
    """Of values that mostly move together, as a layer's inputs and gradients do."""
    samples = torch.randn(2000, size) / torch.arange(1, size + 1) @ torch.randn(size, size)
    covariance = torch.cov(samples.T)
    return covariance + 0.01 * covariance.diagonal().mean() * torch.eye(size)


# Two inputs that are nearly the same: the second weight makes up for the first.
assert gptq(torch.tensor([[0.4, 0.4]]), torch.tensor([[1.01, 1], [1, 1]]), step=1).tolist() == [[0, 1]]

weight, hessian, fisher = torch.randn(80, 200), damped_covariance(200), damped_covariance(80)
two_sided, steps = two_sided_gptq(weight, hessian, fisher, distortion=1e-3)


def loss(codes):
    error = weight - codes * steps[:, None]
    return float(torch.trace(fisher @ error @ hessian @ error.T))


losses = loss((weight / steps[:, None]).round()), loss(gptq(weight, hessian, steps)), loss(two_sided)
print("round to nearest {:.3g}, GPTQ {:.3g}, two-sided GPTQ {:.3g}".format(*losses))
assert losses[1] < losses[0] / 10 and losses[2] < losses[1] / 2
assert 0.7 < losses[2] / (weight.numel() * 1e-3 / 12) < 1.5  # each weight costs about distortion / 12
