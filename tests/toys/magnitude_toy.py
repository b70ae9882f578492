"""A linear model needs 8 of its 40 inputs. Gradual magnitude pruning finds them."""

import torch
from magnitude import cubic_density, magnitude_masks

torch.manual_seed(0)
x, true = torch.randn(500, 40), torch.zeros(40)
true[::5] = 1 + torch.rand(8)
weight, mask = (0.1 * torch.randn(40)).requires_grad_(), torch.ones(40)
for step in range(200):
    if step % 10 == 0:
        mask = magnitude_masks({"w": weight}, cubic_density((step - 20) / 100, 1, 0.2))["w"]
    (gradient,) = torch.autograd.grad((x @ (weight * mask - true)).square().mean(), weight)
    weight.data -= 0.1 * gradient
torch.testing.assert_close(weight.detach() * mask, true, atol=1e-3, rtol=0)
assert torch.equal(mask, true != 0)

layers = {"large": torch.tensor([-9.0, 8.0]), "small": torch.tensor([1.0, -2.0])}
assert [m.tolist() for m in magnitude_masks(layers, 0.5).values()] == [[True, True], [False, False]]
assert [m.tolist() for m in magnitude_masks(layers, 0.5, scope="layer").values()] == [[True, False], [False, True]]
assert cubic_density(0.5, 1, 0) == 1 / 8
