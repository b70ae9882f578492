"""A tag for each word, as in named-entity recognition. A word has the tag of its first piece (Devlin et al., 2019).

``text`` is a list of words, or a plain text, which is cut at spaces and punctuation. No text is cut short: a long one
is read in overlapping windows, and each piece takes its tag from the window in which it is furthest from an edge.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import datasets
import numpy as np

from recipes.errors import InputError
from recipes.tasks.base import Change, checked_metrics
from recipes.tasks.entities import OUTSIDE, find_entities, same_type, split_tag, standard_tags
from recipes.tasks.multi_label import listed_classes
from recipes.tasks.names import RETRAIN, model_classes, numbered
from recipes.tasks.windows import WindowedTask, encode_whole, overlapping

# A run of letters or digits; or one punctuation mark, or one character of a script that has no spaces.
WORD = r"[^\s!-/:-@\[-\x60{-~\xa1\xab\xbb\xbf\u2010-\u205e\u3000-\u9fff\uff01-\uff0f]+|\S"
_METRICS: dict[str, Callable[[int, int, int], float]] = {  # of the entities that are right, found, and in the labels
    "f1": lambda right, found, labelled: 2 * right / (found + labelled) if found + labelled else 1.0,
    "precision": lambda right, found, labelled: right / found if found else float(not labelled),
    "recall": lambda right, found, labelled: right / labelled if labelled else 1.0,
}
_GAP = "\t"  # between a row's tags
_NOT_FINITE = "<not finite>"  # the type of the words in a window with such logits, which argmax would hide


@dataclass(frozen=True)
class TokenClassification(WindowedTask):
    """Outputs and labels are one string for each row: its words' tags, such as B-PER, with a tab between them."""

    name: ClassVar[str] = "token-classification"
    kind: ClassVar[str] = "a token classifier"
    discrete: ClassVar[bool] = True
    leeway: ClassVar[float] = 5  # the entities that change are the doubtful ones, and many of those were wrong

    tags: tuple[str, ...]  # for each column of the logits
    scored: tuple[str, ...] | None = None  # the entity types that count, if not all
    stride: int = 64  # tokens that neighbouring windows share

    @classmethod
    def of(
        cls, config: Any, rows: datasets.Dataset, metrics: tuple[str, ...], label_names: Sequence[str] | None = None
    ) -> TokenClassification:
        if "text_pair" in rows.features:
            raise InputError("The model tags the words of one text, but the data has pairs. Pass single texts.")
        own, listed, notes = model_classes(config, label_names), listed_classes(rows), []
        if numbered(own) and len(listed) == len(own):
            own, notes = listed, [f"The model's tags have no names, so they were taken to be {', '.join(listed)}."]
        elif numbered(own):
            notes = ["The model's tags have no names, so each word counts as an entity. Name them with label_names."]
        task = cls(checked_metrics(metrics or tuple(_METRICS), _METRICS), (), tuple(map(standard_tags(own).get, own)))  # type: ignore[arg-type]
        if "label" not in rows.features:
            return replace(task, notes=tuple(notes))
        theirs = _types(standard_tags({tag for row in task._tags_in_data(rows) for tag in row}).values())
        shared = {kind: found for kind in theirs if (found := same_type(kind, _types(task.tags)))}
        if theirs and not shared:
            raise InputError(
                f"The data has the entity types {theirs}, and the model {_types(task.tags)}. If they are the same "
                f"under other names, pass label_names with the data's name for each of the model's tags. {RETRAIN}"
            )
        left = [kind for kind in theirs if kind not in shared] + sorted({*_types(task.tags)} - {*shared.values()})
        if shared and (left or any(kind != found for kind, found in shared.items())):
            both = ", ".join(kind if kind == found else f"{kind} as {found}" for kind, found in shared.items())
            notes.append(f"Scored on the entity types that both have: {both}. Left out: {', '.join(left) or 'none'}.")
        return replace(task, notes=tuple(notes), scored=tuple(shared.values()) or None)

    def metric_choices(self) -> Collection[str]:
        return _METRICS

    def encode(self, rows: Mapping[str, list[Any]], tokenizer: Any, max_length: int, **options: Any) -> Any:
        """Lists with an entry for each window: the model's inputs, and these.

        ``row`` is the window's row, ``text_start`` the position of its first piece in it and among the row's pieces,
        and ``offsets`` has its pieces' characters.
        """
        padding, windows = options.pop("padding", False), defaultdict[str, list[Any]](list)
        whole, offsets, sequences = encode_whole(tokenizer, rows["text"], **options)
        for row, parts in enumerate(sequences):
            first = parts.index(0) if 0 in parts else 0
            pieces = range(first, first + parts.count(0))
            for window in overlapping(pieces, max_length - parts.count(None), self.stride):
                for name, values in whole.items():
                    ids = values[row]
                    windows[name].append(ids[:first] + ids[window.start : window.stop] + ids[pieces.stop :])
                windows["row"].append(row)
                windows["text_start"].append((first, window.start - first))
                windows["offsets"].append(offsets[row][window.start : window.stop])
        return self._padded(dict(windows), tokenizer, padding, max_length)

    def length_notes(self, rows: datasets.Dataset, tokenizer: Any, max_length: int) -> list[str]:
        split = sum(
            int((np.bincount(self.encode(part, tokenizer, max_length)["row"]) > 1).sum()) for part in rows.iter(1024)
        )
        note = (
            f"{split:,} of {len(rows):,} texts don't fit in {max_length} tokens, and are read in overlapping windows."
        )
        return [note] if split else []

    def read(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        logits = named.get("logits", next(iter(named.values())))
        if logits.ndim != 3 or logits.shape[2] != len(self.tags):
            raise InputError(f"The model gives a tensor of shape {logits.shape}. Pass one with {len(self.tags)} tags.")
        return logits

    def join(
        self, rows: Mapping[str, list[Any]], windows: Mapping[str, list[Any]], logits: Sequence[np.ndarray]
    ) -> np.ndarray:
        pieces: list[dict[int, tuple[int, tuple[int, int], str]]] = [{} for _ in rows["text"]]
        places = zip(windows["row"], windows["text_start"], windows["offsets"], logits, strict=True)
        for row, (start, skipped), offsets, found in places:
            finite = np.isfinite(found[start : start + len(offsets)]).all()
            for i, (span, column) in enumerate(zip(offsets, found[start:].argmax(axis=1), strict=False)):
                piece = min(i, len(offsets) - 1 - i), span, self.tags[column] if finite else f"B-{_NOT_FINITE}"
                if piece[0] > pieces[row].get(skipped + i, (-1,))[0]:
                    pieces[row][skipped + i] = piece
        tagged = (
            _word_tags(words_of(text)[1], list(found.values()))
            for text, found in zip(rows["text"], pieces, strict=True)
        )
        return np.array([_GAP.join(tags) for tags in tagged])

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def entities(self, text: str | list[str], output: str) -> list[tuple[str, str]]:
        """The type and the text of each entity in one row."""
        joined, words = words_of(text)
        return [(kind, joined[words[first][0] : words[end - 1][1]]) for kind, first, end in _entities(output)]

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        if "label" not in rows.features:
            return None
        given, ours = self._tags_in_data(rows), {}
        for tag, standard in standard_tags({tag for row in given for tag in row}).items():
            place, kind = split_tag(standard)
            ours[tag] = f"{place}-{found}" if (found := same_type(kind, _types(self.tags))) else OUTSIDE
        return np.array([_GAP.join(ours[tag] for tag in row) for row in given])

    def compared(self, outputs: np.ndarray, reference: Any) -> tuple[np.ndarray, np.ndarray]:
        """Lists of tags, as seqeval takes them."""

        def lists(strings: np.ndarray) -> np.ndarray:
            rows = ([t if self._is_scored(t[2:]) else OUTSIDE for t in row.split(_GAP)] for row in strings.tolist())
            return np.fromiter(rows, object, len(strings))

        return lists(reference), lists(outputs)

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """The F1 of one model's entities, of every type, against the other's."""
        return replace(self, scored=None)._scores(["f1"], outputs, original)["f1"]

    def distance(self, outputs: np.ndarray, original: np.ndarray) -> float:
        return WindowedTask.distance(replace(self, scored=None), outputs, original)

    def by_class(self, outputs: np.ndarray, reference: Any) -> dict[str, tuple[float, int]]:
        kinds = self.scored or _types(self.tags)
        counts = {
            kind: replace(self, scored=(kind,))._entity_counts(outputs, reference).sum(axis=0).tolist()
            for kind in kinds
        }
        return {kind: (_METRICS["f1"](*found), found[2]) for kind, found in counts.items()}

    def _tags_in_data(self, rows: datasets.Dataset) -> list[list[str]]:
        """The data's tags by name. Numbers that have no names are the model's."""
        if not all(hasattr(rows.features[column], "feature") for column in ("text", "label")):
            raise InputError(
                "The model tags words, but the data's labels are not one tag for each word. Pass a CoNLL file, rows "
                "with lists named tokens and tags, or texts with no labels."
            )
        given, names = rows.select_columns("label")[:]["label"], listed_classes(rows) or self.tags
        for tag in {tag for row in given for tag in row}:
            if not isinstance(tag, str) and tag not in range(len(names)):
                raise InputError(f"The data has the tag {tag!r}, but the tags are 0 to {len(names) - 1}. Use names.")
        return [[tag if isinstance(tag, str) else names[int(tag)] for tag in row] for row in given]

    def _is_scored(self, kind: str) -> bool:
        return self.scored is None or kind in self.scored

    def _entity_counts(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(rows, 3): the entities that are right, found, and in the labels."""
        counts = []
        for pair in zip(outputs.tolist(), labels.tolist(), strict=True):
            found, labelled = (Counter(each for each in _entities(row) if self._is_scored(each[0])) for row in pair)
            counts.append([(found & labelled).total(), found.total(), labelled.total()])
        return np.array(counts)

    def _scorer(self, outputs: np.ndarray, labels: Any) -> Callable[[np.ndarray], float]:
        counts = self._entity_counts(outputs, labels)
        return lambda rows: _METRICS[self.metrics[0]](*counts[rows].sum(axis=0).tolist())

    def _broken(self, outputs: np.ndarray) -> bool:
        return any(_NOT_FINITE in tags for tags in outputs.tolist())

    def changes(self, rows: datasets.Dataset, outputs: np.ndarray, original: np.ndarray) -> list[Change]:
        """With only the entities that differ."""
        found, texts = [], rows[:]["text"]
        for row in np.flatnonzero(outputs != original).tolist():
            before, after = (Counter(self.entities(texts[row], str(each[row]))) for each in (original, outputs))
            lost, gained = (
                ", ".join(f"{text} ({kind})" for kind, text in odd) for odd in (before - after, after - before)
            )
            if lost or gained:
                found.append((row, lost or "none", gained or "none"))
        return found


def words_of(text: str | list[str]) -> tuple[str, list[tuple[int, int]]]:
    """One string, and where each word is in it."""
    if isinstance(text, str):
        return text, [word.span() for word in re.finditer(WORD, text)]
    ends = np.cumsum([len(word) + 1 for word in text]).tolist()
    return " ".join(text), [(end - 1 - len(word), end - 1) for word, end in zip(text, ends, strict=True)]


def _word_tags(words: list[tuple[int, int]], pieces: list[tuple[int, tuple[int, int], str]]) -> list[str]:
    """A word that has no piece is outside. One that shares its piece with the word before continues that."""
    tags, piece, taken = [], 0, -1
    for start, end in words:
        while piece < len(pieces) and pieces[piece][1][1] <= start:
            piece += 1
        if piece == len(pieces) or pieces[piece][1][0] >= end:
            tags.append(OUTSIDE)
            continue
        tag = pieces[piece][2]
        tags.append(f"I{tag[1:]}" if piece == taken and tag.startswith("B") else tag)
        taken = piece
    return tags


def _entities(tags: str) -> list[tuple[str, int, int]]:
    return find_entities(tags.split(_GAP) if tags else [])


def _types(tags: Collection[str]) -> list[str]:
    return sorted({tag[2:] for tag in tags} - {""})
