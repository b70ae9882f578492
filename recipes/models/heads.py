"""Which head a model has on top of its encoder, which tasks that head serves, and what its classes are called."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from recipes.errors import InputError, unknown
from recipes.models.calling import dummy_outputs, is_own, own_code
from recipes.models.embedder import LOGITS, Embedder, EmbedderSettings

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
PROBLEM_TYPES: dict[str, tuple[str | None, ...]] = {  # what a config may say for each task
    "classification": (None, "single_label_classification"),
    "token-classification": (None, "single_label_classification"),
    "multi-label": (MULTI_LABEL,),
    "regression": (None, "regression"),
}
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
_ENCODER_CLASSES = re.compile(r"\w+Encoder(Model)?|\w*T5(Stack|ForTokenClassification)")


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
        return SEQUENCE if model.settings.output == LOGITS else EMBEDDING
    named = named_head(kind.__name__ for kind in type(model).__mro__)
    wraps_encoder = getattr(model, "base_model", None) is not model and is_own(getattr(model, "forward", None))
    own_head = wraps_encoder and not type(model).__name__.endswith(("MaskedLM", "PreTraining"))
    return named or (SEQUENCE if hasattr(model, "classifier") or own_head else None)


def saved_head(config: Any) -> str | None:
    """The head of the model that a config was saved from."""
    if hasattr(config, "embedder"):
        return SEQUENCE if EmbedderSettings.of(config).output == LOGITS else EMBEDDING
    return named_head(getattr(config, "architectures", None) or [])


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


def require_outputs(model: Any) -> None:
    """Refuse a model whose own code gives something else than its class and its config say."""
    if (head := head_of(model)) == EMBEDDING or not own_code(model):
        return
    outputs, name, count = dummy_outputs(model), type(model).__name__, model.config.num_labels
    shapes = {key: tuple(value.shape) for key, value in outputs.items()}
    found = shapes.get("start_logits" if head == ANSWER else "logits", next(iter(shapes.values()), ()))
    if found != (wanted := {ANSWER: (2, 5), TOKEN: (2, 5, count)}.get(str(head), (2, count))):
        raise InputError(
            f"For 2 texts of 5 tokens, this {name} gives {shapes}, but {head} needs logits of shape {wanted}. Set "
            f"config.num_labels to its number of outputs, and end its class's name with {', '.join(CLASS_ENDINGS)}."
        )


def label_settings(names: Sequence[str]) -> dict[str, Any]:
    """The settings of a config whose classes have these names, in the order of the logits."""
    return {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}


def numbered_from_zero(config: Any) -> tuple[dict[str, Any], list[str]]:
    """The settings that key ``id2label`` by the columns of the logits, and a note, if it has other keys."""
    saved = getattr(config, "id2label", None) or {}
    if set(saved) == set(range(len(saved))):
        return {}, []
    names = class_names(config)
    note = (
        f"The keys of the model's id2label are not 0 to {len(names) - 1}, so its outputs were named in the order of "
        f"those keys, starting with {names[0]!r}. If they have another order, pass label_names."
    )
    return label_settings(names), [note] if set(map(str, saved)) != set(map(str, range(len(saved)))) else []


def class_names(config: Any) -> list[str]:
    """The names in ``id2label`` in the order of its keys, which transformers allows to be any whole numbers."""
    try:
        return [str(config.id2label[key]) for key in sorted(config.id2label, key=int)]
    except (TypeError, ValueError) as error:
        raise InputError(
            "The model's id2label has keys that aren't numbers. Map each output's number to its name."
        ) from error


def require_classifier(name: str, config: Any, architectures: list[str]) -> None:
    """Refuse a model that no task can score."""
    if hasattr(config, "embedder") or is_encoder_alone(config, architectures):
        return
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


def is_encoder_alone(config: Any, classes: Iterable[str]) -> bool:
    """Whether one of these classes is only the encoder of a family such as T5, whose config describes a decoder too."""
    both = any(name.endswith("decoder_layers") or name == "decoder" for name in vars(config))
    return both and not getattr(config, "is_decoder", False) and any(map(_ENCODER_CLASSES.fullmatch, classes))


def encoder_class(config: Any) -> Any:
    """The class that loads just the encoder of an encoder-decoder's checkpoint; None if none is known to."""
    kind = type(config)
    if not config.architectures or not kind.__module__.startswith("transformers.models."):
        return None
    saved = [name for name in config.architectures if is_encoder_alone(config, [name]) and "For" not in name]
    if not saved and not getattr(config, "is_encoder_decoder", False):
        return None
    module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    return getattr(module, saved[0] if saved else f"{kind.__name__.removesuffix('Config')}EncoderModel", None)


def cross_encoder(config: Any) -> dict[str, str] | None:
    """The ``activation`` class and ``prompt`` of a model that sentence-transformers saved; None for any other."""
    saved = getattr(config, "sentence_transformers", None)
    older = getattr(config, "sbert_ce_default_activation_function", None)
    if saved is None and older is None:
        return None
    path = (saved or {}).get("activation_fn") or older or ("Sigmoid" if config.num_labels == 1 else "Identity")
    return {"activation": path.rpartition(".")[2], "prompt": (saved or {}).get("prompt", "")}


def settings_for(task: str | None, config: Any) -> dict[str, Any]:
    """What the config must say for this task to be found again from the files that ``compress`` writes."""
    fitting = PROBLEM_TYPES.get(str(task))
    if fitting and getattr(config, "problem_type", None) not in fitting:
        return {"problem_type": fitting[0]}
    if task == "reranking" and cross_encoder(config) is None:
        return {"sentence_transformers": {}}
    return {}
