"""The new task needs the 4 smallest of 16 pretrained weights. Magnitude would drop them, and movement keeps them."""

import torch
from movement import MaskedLinear, update_masks

torch.manual_seed(0)
pretrained = torch.nn.Linear(16, 1, bias=False)
pretrained.weight.data = torch.tensor([[1.0] * 6 + [0.3] * 4 + [-1.0] * 6])
x, wanted = torch.randn(500, 16), torch.tensor([[0.0] * 6 + [2.0] * 4 + [0.0] * 6])

layer = MaskedLinear(pretrained, saliency=torch.ones(1, 16))
optimizer = torch.optim.SGD([{"params": [layer.values]}, {"params": [layer.scores], "lr": 0.1}], lr=0.02)
for step in range(300):
    update_masks({"layer": layer}, max(0.25, 1 - step / 8))
    optimizer.zero_grad()
    (layer(x) - x @ wanted.T).square().mean().backward()
    optimizer.step()
pruned = layer.as_linear().weight.detach()
assert torch.equal(pruned != 0, wanted != 0)
torch.testing.assert_close(pruned, wanted, atol=0.01, rtol=0)
