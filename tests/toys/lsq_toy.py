"""Train a 3-bit layer whose step size starts far too small, by learning ``log s``."""

import torch
from lsq import fake_quantize, initial_step, quantize
from torch import nn

torch.manual_seed(0)
x, wanted, bits = torch.randn(256, 32), torch.randn(16, 32), 3

step = initial_step(wanted, bits)
no_clipping = wanted.abs().max() / 3
assert (fake_quantize(wanted, step, bits) - wanted).norm() < 0.8 * (
    fake_quantize(wanted, no_clipping, bits) - wanted
).norm()


def train(log_step):
    weight = nn.Parameter(wanted / 4)
    optimizer = torch.optim.Adam([weight, log_step], 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        loss = (x @ (fake_quantize(weight, log_step.exp(), bits) - wanted).T).square().mean()
        loss.backward()
        optimizer.step()
    assert set(quantize(weight, log_step.exp(), bits).unique().tolist()) == set(range(-4, 4))
    return loss.item() / (x @ wanted.T).square().mean()


assert train((step / 4).log()) > 0.3  # with a fixed step size, most weights end up clipped
assert train(nn.Parameter((step / 4).log())) < 0.1
