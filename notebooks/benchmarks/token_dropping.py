"""What a classifier would answer if, after some layer, it kept only the tokens that its first token attends to most."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from recipes.models.shapes import require_encoder
from recipes.training import packed


@torch.no_grad()
def logits(model: Any, text: np.ndarray, after: int, keep: float) -> np.ndarray:
    """To hide a token from later attention gives the first token the same result as to remove it."""
    encoder = require_encoder(model)
    batch = packed.Batch.of([text], encoder.padding_index)
    x, attended = encoder.embedding_norm(packed.summed_embeddings(encoder, batch)), torch.zeros(batch.count)
    for index, sublayer in enumerate(packed.sublayers(encoder)):
        if index == 2 * after:
            attended[0] = torch.inf
            kept = attended.topk(max(2, round(keep * batch.count))).indices
            batch = replace(batch, mask=torch.isin(torch.arange(batch.count), kept)[None])
        if index < 2 * after and sublayer.activation is None and sublayer.size:
            query, key = (layer(x[: batch.count]).unflatten(1, (sublayer.size, -1)) for layer in sublayer.readers[:2])
            attended = ((key * query[0]).sum(2) / key.shape[2] ** 0.5).softmax(0).sum(1)
        x = sublayer.norm(sublayer.total(*sublayer.activations(x, batch)))
    return packed.outputs(encoder, x, batch)[0].numpy()
