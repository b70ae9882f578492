"""Train a 3-bit layer whose step size starts far too small, both by ``log s`` and in the paper's way."""

import torch
from lsq import fake_quantize, initial_step, quantize, scale_gradient
from torch import nn

torch.manual_seed(0)
x, wanted, bits = torch.randn(256, 32), torch.randn(16, 32), 3

step = initial_step(wanted, bits)
no_clipping = wanted.abs().max() / 3
assert (fake_quantize(wanted, step, bits) - wanted).norm() < 0.8 * (
    fake_quantize(wanted, no_clipping, bits) - wanted
).norm()


def train(learned, step_of):
    weight = nn.Parameter(wanted / 4)
    optimizer = torch.optim.Adam([weight, learned], 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        loss = (x @ (fake_quantize(weight, step_of(learned), bits) - wanted).T).square().mean()
        loss.backward()
        optimizer.step()
    assert set(quantize(weight, step_of(learned), bits).unique().tolist()) == set(range(-4, 4))
    return loss.item() / (x @ wanted.T).square().mean()


assert train((step / 4).log(), torch.exp) > 0.3  # with a fixed step size, most weights end up clipped
assert train(nn.Parameter((step / 4).log()), torch.exp) < 0.1
assert train(nn.Parameter(step / 4), lambda s: scale_gradient(s, wanted, bits)) < 0.1

scale_gradient(s := nn.Parameter(step), wanted, bits).backward()
assert torch.isclose(s.grad, torch.tensor(16 * 32 * 3) ** -0.5)
