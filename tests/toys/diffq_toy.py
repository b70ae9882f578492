"""Train a layer half of whose inputs are always zero. The weights that read those should lose their bits."""

import torch
from diffq import add_noise, bits_from_logits, logits_from_bits, round_bits, size_in_bits
from torch import nn

torch.manual_seed(0)
x, weight, group_size = torch.randn(64, 32), nn.Parameter(torch.randn(16, 32)), 16  # a group is half a row
x[:, 16:] = 0
wanted = x @ weight.detach().T

logits = nn.Parameter(logits_from_bits(torch.full((32,), 5.0), 2, 15))
assert torch.allclose(bits_from_logits(logits, 2, 15), torch.tensor(5.0))
optimizer = torch.optim.Adam([{"params": [weight], "lr": 1e-3}, {"params": [logits], "lr": 0.1}])
for _ in range(300):
    bits = bits_from_logits(logits, 2, 15)
    task_loss = (x @ add_noise(weight, bits, group_size).T - wanted).square().mean()
    optimizer.zero_grad()
    (task_loss + 1e-5 * size_in_bits(weight, bits, group_size)).backward()
    optimizer.step()

bits = round_bits(bits_from_logits(logits, 2, 15))
assert (bits[0::2] >= 7).all() and (bits[1::2] == 2).all()
top = 2 ** bits.int()[:, None] - 1
delta = (weight.max() - weight.min()) / top
zero_point = (-weight.min() / delta).round()
codes = ((weight.view(-1, group_size) / delta).round() + zero_point).clamp(min=0).clamp(max=top)
quantized = ((codes - zero_point) * delta).view_as(weight)
assert codes[1::2].unique().tolist() == [0, 1, 2, 3]
assert (x @ quantized.T - wanted).norm() < 0.02 * wanted.norm()
