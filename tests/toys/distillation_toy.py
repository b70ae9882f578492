"""With no labels, a student learns a teacher's probabilities and hidden state. Two losses are checked by hand."""

import math

import torch
from distillation import distillation_loss, logit_loss, multi_label_loss
from torch import nn

torch.manual_seed(0)
teacher, student = (nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)) for _ in range(2))
teacher.requires_grad_(False)[2].weight.mul_(5)
optimizer = torch.optim.Adam(student.parameters(), 0.03)
for x in torch.randn(400, 64, 8):
    optimizer.zero_grad()
    distillation_loss(student(x), teacher(x), [(student[:2](x), teacher[:2](x))]).backward()
    optimizer.step()
x = torch.randn(500, 8)
assert (student(x).softmax(1) - teacher(x).softmax(1)).abs().mean() < 0.01
assert (student[:2](x) - teacher[:2](x)).abs().mean() < 0.02

logits = torch.tensor([[2 * math.log(3), 0.0]])  # at T = 2, probabilities of 3/4 and 1/4
by_hand = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
assert math.isclose(logit_loss(torch.zeros(1, 2), logits), by_hand, rel_tol=1e-5)
assert math.isclose(multi_label_loss(torch.zeros(1, 2), logits), by_hand / 2, rel_tol=1e-5)
