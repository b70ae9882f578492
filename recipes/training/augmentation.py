"""Data augmentation: endless unlabelled text for distillation, from a finite set of rows.

A student soon learns its teacher's answers on the rows themselves, and it is on other text that the two differ. So most
rows are changed first (Tang et al., 2019; Jiao et al., 2020): a span is replaced by one from another row, and some
tokens by their neighbours in the teacher's embedding table. That brings in words that no row has. A change may alter
the right answer, which does no harm, since the teacher is asked about the changed text.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from recipes.models import Encoder
from recipes.training.packed import Batch, bfloat16_autocast

BATCH_TOKENS = 1024
UNCHANGED = 0.5  # the chance that a row is left as it is, the first time that it is drawn
SPAN_REPLACED = 0.5  # the chance that a changed row also has a span replaced
MOST_REPLACED = 0.3  # the largest share of a row's tokens that are replaced by neighbours
_NEIGHBOURS, _MOST_CANDIDATES = 24, 50_000
_SORTED_TOGETHER = 4  # batches; more would save a little padding, and make each batch less varied


class DataAugmentation:
    def __init__(self, texts: Sequence[np.ndarray], encoder: Encoder, special: Collection[int], seed: int = 0) -> None:
        """Each text is (2, length): its token ids and their segments. ``special`` tokens are never changed."""
        self.texts, self.encoder, self.rng = texts, encoder, np.random.default_rng(seed)
        self.labels: np.ndarray | None = None  # (texts, classes), which go along with the rows that are not changed
        self.chances: Callable[[Sequence[np.ndarray]], np.ndarray] | None = None  # of each new text, to be kept
        lengths = np.array([text.shape[1] for text in texts])
        self._ends, self._longest, self._drawn = lengths.cumsum(), lengths.max(), np.zeros(len(texts), bool)
        self._ordinary = np.ones(encoder.words.num_embeddings, bool)
        self._ordinary[list(special)] = False
        self._candidates = self.rng.permutation(np.flatnonzero(self._ordinary))[:_MOST_CANDIDATES]
        table = encoder.words.weight.detach()[self._candidates]
        self._centre = table.mean(0)
        self._unit_vectors = functional.normalize(table - self._centre, dim=1)
        self._neighbours = np.full((len(self._ordinary), min(_NEIGHBOURS, len(table))), -1, np.int32)

    def batches(self, tokens: int = BATCH_TOKENS) -> Iterator[Batch]:
        """Batches of like length, for ever. Long rows are likelier to be drawn: they hold more to learn."""
        while True:
            drawn: list[int] = []
            while sum(self.texts[row].shape[1] for row in drawn) < _SORTED_TOGETHER * tokens:
                drawn += self._draw(4)
            self._find_neighbours(np.concatenate([self.texts[row][0] for row in drawn]))
            texts = list(map(self._augmented, drawn))
            kept = np.argsort([text.shape[1] for text in texts], kind="stable")
            if self.chances:
                kept = kept[self.rng.random(len(kept)) < self.chances(texts)[kept]]
            ends = np.cumsum([texts[i].shape[1] for i in kept])
            places = (ends - 1) * max(1, ends[-1] // tokens) // ends[-1]
            for place in self.rng.permutation(np.unique(places)):
                chosen = kept[places == place]
                yield self._batch([texts[i] for i in chosen], [drawn[i] for i in chosen])

    def start_over(self) -> None:
        """Let each row come unchanged once more, with its label, since a teacher's cache forgets its oldest batches."""
        self._drawn[:] = False

    def _batch(self, texts: Sequence[np.ndarray], rows: list[int]) -> Batch:
        batch = Batch.of(texts, self.encoder.padding_index)
        unchanged = np.array([text is self.texts[row] for text, row in zip(texts, rows, strict=True)])
        if self.labels is None or not unchanged.any():
            return batch
        return replace(batch, labels=torch.from_numpy(np.where(unchanged[:, None], self.labels[rows], np.nan)))

    def _draw(self, count: int) -> list[int]:
        return np.searchsorted(self._ends, self.rng.integers(self._ends[-1], size=count), "right").tolist()

    def _augmented(self, row: int) -> np.ndarray:
        text, new = self.texts[row], not self._drawn[row]
        if new and self.rng.random() < UNCHANGED:
            self._drawn[row] = True
            return text
        text = self._replace_tokens(text)
        return self._replace_span(text) if self.rng.random() < SPAN_REPLACED else text

    def _replace_tokens(self, text: np.ndarray) -> np.ndarray:
        """A token is replaced alike wherever it is, so that a pair's two texts still share what they shared."""
        distinct, places = np.unique(text[0], return_inverse=True)
        chosen = self._ordinary[distinct] & (self.rng.random(len(distinct)) < self.rng.uniform(0, MOST_REPLACED))
        others = self._neighbours[distinct, self.rng.integers(self._neighbours.shape[1], size=len(distinct))]
        return np.stack([np.where(chosen, others, distinct)[places], text[1]])

    def _replace_span(self, text: np.ndarray) -> np.ndarray:
        donor = self.texts[self._draw(1)[0]]
        (start, end), (first, last) = self._span(text[0]), self._span(donor[0])
        if start == end:
            return text
        ids = donor[0, first:last][: self._longest - text.shape[1] + end - start]
        return np.concatenate([text[:, :start], [ids, np.full_like(ids, text[1, start])], text[:, end:]], axis=1)

    def _span(self, ids: np.ndarray) -> tuple[int, int]:
        """The ends of a random run of ordinary tokens."""
        ordinary = self._ordinary[ids]
        if not ordinary.any():
            return 0, 0
        start = int(self.rng.choice(np.flatnonzero(ordinary)))
        room = int(np.append(ordinary[start:], False).argmin())
        return start, start + int(self.rng.integers(room)) + 1

    def _find_neighbours(self, ids: np.ndarray) -> None:
        if len(ids := np.unique(ids[self._neighbours[ids, 0] < 0])):
            with bfloat16_autocast():
                alike = (self.encoder.words.weight.detach()[ids] - self._centre) @ self._unit_vectors.T
            self._neighbours[ids] = self._candidates[torch.topk(alike.float(), self._neighbours.shape[1]).indices]
