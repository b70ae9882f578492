"""Extractive question answering (Devlin et al., 2019): the span of ``text_pair`` that answers ``text``.

The model reads the question beside one window of the context at a time, and gives each token a start and an end
logit. The answer is the span with the largest sum of the two, in any window. Answers are scored by F1 and exact
match, as SQuAD v1.1 defines them (Rajpurkar et al., 2016).
"""

from __future__ import annotations

import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np

from recipes.errors import InputError, require_counts
from recipes.tasks.metrics import checked_metrics
from recipes.tasks.windows import WindowedTask, encode_windows, window_notes

_USE_QUESTIONS = "Pass 'squad', or rows with the columns question, context and, if you have them, answers."
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


@dataclass(frozen=True)
class QuestionAnswering(WindowedTask):
    """Outputs are a structured array: each answer's ``text``, which is ``context[start:end]``, and its ``score``."""

    name = "question-answering"
    kind = "a question-answering model"
    known_metrics = ("f1", "exact_match")
    logits = ("start_logits", "end_logits")
    usual_length = 384
    tuning_rows = 384
    discrete = True
    leeway = 5  # the answers that change are the doubtful ones, and many of those were wrong

    stride: int = 128  # tokens that neighbouring windows share
    question_tokens: int = 64  # a longer question is cut, as is one that would fill over half a window
    answer_tokens: int = 30

    def __post_init__(self) -> None:
        require_counts(stride=self.stride, question_tokens=self.question_tokens, answer_tokens=self.answer_tokens)

    @classmethod
    def of(
        cls, rows: datasets.Dataset, metrics: tuple[str, ...], label_names: Sequence[str] | None = None
    ) -> QuestionAnswering:
        if label_names is not None:
            raise InputError("The model answers questions, so it has no classes to name. Leave label_names out.")
        if "text_pair" not in rows.features:
            raise InputError(f"The model answers questions, but the data has no contexts. {_USE_QUESTIONS}")
        task = cls(checked_metrics(metrics or METRICS, METRICS), ())
        task.labels(rows)  # so that other labels are refused now
        return task

    def encode(self, rows: Mapping[str, list[Any]], tokenizer: Any, max_length: int, **options: Any) -> Any:
        """The windows of ``encode_windows``. ``context_start`` is the position of each one's first token of context."""
        questions = [question.strip() for question in rows["text"]]  # some tokenizers make a token of each space
        columns = [questions, rows["text_pair"]]
        windows = encode_windows(tokenizer, columns, max_length, self.stride, self.question_tokens, **options)
        windows["context_start"] = [start for start, _ in windows["text_start"]]
        return windows

    def length_notes(self, rows: datasets.Dataset, tokenizer: Any, max_length: int) -> list[str]:
        return window_notes(self, rows, tokenizer, max_length, "contexts")

    def read(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        """(windows, tokens, 2). Other exporters may name the start and end logits otherwise, but put them first."""
        found = [named[name] for name in self.logits if name in named] or list(named.values())[:2]
        if len(found) != 2 or found[0].ndim != 2 or found[0].shape != found[1].shape:
            raise InputError(f"The model gives {list(named)}, not {list(self.logits)}. Pass {self.kind}.")
        return np.stack(found, axis=-1)

    def join(
        self, rows: Mapping[str, list[Any]], windows: Mapping[str, list[Any]], logits: Sequence[np.ndarray]
    ) -> np.ndarray:
        spans: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
        places = zip(windows["row"], windows["context_start"], windows["offsets"], logits, strict=True)
        for row, start, offsets, found in places:
            if offsets:
                first, last, score = best_span(found[start : start + len(offsets)], self.answer_tokens)
                spans[row].append((offsets[first][0], offsets[last][1], score))
        answers = [_best_answer(context, spans[row]) for row, context in enumerate(rows["text_pair"])]
        width = max(1, *(len(text) for text, *_ in answers))
        return np.array(answers, [("text", f"U{width}"), ("start", "i8"), ("end", "i8"), ("score", "f4")])

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs["text"]

    def offsets(self, outputs: np.ndarray) -> np.ndarray:
        """(rows, 2): where each answer starts and ends in its context, in characters."""
        return np.stack([outputs["start"], outputs["end"]], axis=1)

    def labels(self, rows: datasets.Dataset) -> np.ndarray | None:
        """(rows, answers) texts. A row with fewer answers than others repeats them, which leaves its score the same."""
        if "label" not in rows.features:
            return None
        if not has_answers(rows):
            raise InputError(
                "The model answers questions, but the data's labels are not answers, such as "
                f"{{'text': ['Paris'], 'answer_start': [17]}}. {_USE_QUESTIONS}"
            )
        answers = [_answer_texts(label) for label in rows["label"][:]]
        for row, texts in enumerate(answers):
            if not texts or not all(isinstance(text, str) and text for text in texts):
                raise InputError(
                    f"Row {row} has no answer text. Unanswerable questions, as in SQuAD 2, can't be scored, since a "
                    "span is always chosen. Filter such rows out, or remove the column if the rows are unlabelled."
                )
        most = max(map(len, answers))
        return np.array([(texts * most)[:most] for texts in answers])

    def _scorer(self, outputs: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], float]:
        scores = answer_scores(self.metrics[0], self.decode(outputs), labels)
        return lambda rows: float(scores[rows].mean())

    def agreement(self, outputs: np.ndarray, original: np.ndarray) -> float:
        """The share of answers that are an exact match."""
        return float(answer_scores("exact_match", self.decode(outputs), self.decode(original)).mean())

    def _broken(self, outputs: np.ndarray) -> bool:
        return not np.isfinite(outputs["score"]).all()


def has_answers(rows: datasets.Dataset) -> bool:
    """Whether the labels are answers, as on the hub (lists in a record) or in the files (a list of records)."""
    label = rows.features.get("label")
    record = getattr(label, "feature", label)
    return isinstance(record, dict) and "text" in record


def _answer_texts(answers: Any) -> list[Any]:
    """The texts in one row's label, in either of those forms."""
    texts = answers["text"] if isinstance(answers, dict) else [answer and answer["text"] for answer in answers]
    return texts if isinstance(texts, list) else [texts]


def best_span(logits: np.ndarray, longest: int) -> tuple[int, int, float]:
    """The first and last token, and the score, of the best span of up to ``longest`` in (tokens, 2) logits."""
    first, extra = np.nonzero(np.arange(len(logits))[:, None] + np.arange(longest) < len(logits))
    scores = logits[first, 0] + logits[first + extra, 1]
    best = scores.argmax()
    return int(first[best]), int(first[best] + extra[best]), float(scores[best])


def _best_answer(context: str, spans: list[tuple[int, int, float]]) -> tuple[str, int, int, float]:
    """Without the space that some tokenizers count as part of a word. A context with no token has an empty answer."""
    if not spans:
        return "", 0, 0, 0.0
    start, end, score = spans[np.argmax([score for *_, score in spans])]
    text = context[start:end].lstrip()
    start, text = end - len(text), text.rstrip()
    return text, start, start + len(text), score


def _words(text: str) -> list[str]:
    """In lower case, without ASCII punctuation and English articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(found: list[str], right: list[str]) -> float:
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right)) if shared else 0.0


METRICS = {"f1": _f1, "exact_match": lambda found, right: found == right}


def answer_scores(name: str, predictions: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Each prediction's best score against its references, which are (rows,) or (rows, answers)."""
    metric, choices = METRICS[name], np.reshape(references, (len(references), -1)).tolist()
    pairs = zip(map(_words, predictions), choices, strict=True)
    return np.array([max(metric(found, _words(right)) for right in set(answers)) for found, answers in pairs], float)
