"""Two sublayers have four heads each, and six may stay. In the first, two heads nearly copy the other two."""

import torch
from structured import columns, knapsack, least_squares, rank

torch.manual_seed(0)
redundant, independent = torch.randn(2, 2000, 12)
redundant[:, 6:] = redundant[:, :6] + 0.05 * redundant[:, 6:]
weight = torch.randn(5, 12)

rankings = [rank(weight, torch.cov(a.T), 4) for a in (redundant, independent)]
options = [[(heads, loss, heads) for heads, loss in ranking.losses.items()] for ranking in rankings]
_, sizes = knapsack(options, budget=6.1)
assert sizes == (2, 4)
assert sorted((rankings[0].order[:2] % 2).tolist()) == [0, 1]  # one head of each pair

keep, y = columns(rankings[0].order[:2], 3), redundant @ weight.T
refitted, bias = least_squares(redundant[:, keep], y, torch.ones(2000), prior=weight[:, keep])
error = (redundant[:, keep] @ refitted.T + bias - y).square().mean()
assert error < (redundant[:, keep] @ weight[:, keep].T - y).square().mean() / 100
