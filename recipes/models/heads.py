"""What a model gives for a text, its head, and which tasks each head can serve."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from recipes.errors import InputError, unknown
from recipes.models.embedder import Embedder

SEQUENCE, TOKEN, ANSWER, EMBEDDING = "text-classification", "token-classification", "question-answering", "embedding"
CLASS_ENDINGS = {"ForSequenceClassification": SEQUENCE, "ForTokenClassification": TOKEN, "ForQuestionAnswering": ANSWER}
AUTO = {head: getattr(transformers, f"AutoModel{ending}") for ending, head in CLASS_ENDINGS.items()}
AUTO[EMBEDDING] = transformers.AutoModel

TASK_HEADS = {
    "classification": SEQUENCE,
    "multi-label": SEQUENCE,
    "regression": SEQUENCE,
    "question-answering": ANSWER,
    "token-classification": TOKEN,
    "embedding": EMBEDDING,
    "reranking": SEQUENCE,
}
MULTI_LABEL = "multi_label_classification"  # as a config's problem_type
_OTHER_NAMES = {  # those of transformers' pipelines and of the hub, among others
    "classification": ("text-classification", "sequence-classification", "sentiment-analysis"),
    "multi-label": ("multilabel", "multi-label-classification"),
    "question-answering": ("qa",),
    "token-classification": ("ner",),
    "embedding": (
        "embeddings",
        "sentence-embedding",
        "sentence-embeddings",
        "sentence-similarity",
        "feature-extraction",
    ),
    "reranking": ("rerank", "reranker", "text-ranking"),
}


def task_name(task: str | None) -> str | None:
    """Our name for a task."""
    if task is None:
        return None
    plain = str(task).lower().replace("_", "-")
    name = next((ours for ours, others in _OTHER_NAMES.items() if plain in others), plain)
    if name not in TASK_HEADS:
        raise unknown("task", task, TASK_HEADS)
    return name


def head_of(model: Any) -> str | None:
    """The head of a loaded model, whatever its config says."""
    if isinstance(model, Embedder):
        return EMBEDDING
    named = named_head(kind.__name__ for kind in type(model).__mro__)
    return named or (SEQUENCE if hasattr(model, "classifier") else None)


def saved_head(config: Any) -> str | None:
    """The head of the model that a config was saved from."""
    return EMBEDDING if hasattr(config, "embedder") else named_head(getattr(config, "architectures", None) or [])


def named_head(classes: Iterable[str]) -> str | None:
    return next((head for name in classes for ending, head in CLASS_ENDINGS.items() if name.endswith(ending)), None)


def answers_questions(model: Any) -> bool:
    return head_of(model) == ANSWER


def saved_to_answer(config: Any) -> bool:
    return saved_head(config) == ANSWER


def is_multi_label(config: Any) -> bool:
    return getattr(config, "problem_type", None) == MULTI_LABEL


def require_head(head: str | None, task: str | None) -> None:
    if task is not None and TASK_HEADS[task] != head:
        raise InputError(f"task={task!r} doesn't fit a model with no {TASK_HEADS[task]} head. Leave task out.")


def require_classifier(name: str, config: Any, architectures: list[str]) -> None:
    """Refuse a model that no task can score."""
    kind = config.model_type
    generates = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    causal = getattr(config, "is_decoder", False) and any(
        c.endswith(("CausalLM", "LMHeadModel")) for c in architectures
    )
    if generates or causal or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is a {kind} model, which has a decoder. Use an encoder, such as BERT or RoBERTa.")
    if other := [head for head in architectures if head.endswith("ForMultipleChoice")]:
        raise InputError(
            f"{name} is a {other[0]}, which no task can score. recipes.export_onnx(model, path, int8=True) converts "
            "it without a report."
        )


def cross_encoder(config: Any) -> dict[str, str] | None:
    """The ``activation`` class and ``prompt`` of a model that sentence-transformers saved; None for any other."""
    saved = getattr(config, "sentence_transformers", None)
    older = getattr(config, "sbert_ce_default_activation_function", None)
    if saved is None and older is None:
        return None
    path = (saved or {}).get("activation_fn") or older or "Sigmoid"
    return {"activation": path.rpartition(".")[2], "prompt": (saved or {}).get("prompt", "")}


def settings_for(task: str | None, config: Any) -> dict[str, Any]:
    """What the config must say for this task to be found again from the files that ``compress`` writes."""
    several = is_multi_label(config)
    if task in ("multi-label", "classification") and several != (task == "multi-label"):
        return {"problem_type": None if several else MULTI_LABEL}
    if task == "reranking" and cross_encoder(config) is None:
        return {"sentence_transformers": {}}
    return {}
