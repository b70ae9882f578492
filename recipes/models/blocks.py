"""One view of the BERT, DistilBERT and RoBERTa families, which are the same network under different names."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Block:
    """One post-norm layer: ``x = attention_norm(x + attention(x))``, then ``x = output_norm(x + down(act(up(x))))``."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_output: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    output_norm: nn.LayerNorm
    heads: int  # read from the weights, so that layers may differ


@dataclass(frozen=True)
class Encoder:
    """Embeddings, blocks, and a head of two linear layers that reads the first token."""

    words: nn.Embedding
    positions: nn.Embedding
    segments: nn.Embedding | None
    embedding_norm: nn.LayerNorm
    padding_index: int | None  # RoBERTa numbers positions from here, skipping padding; the others count from 0
    blocks: tuple[Block, ...]
    activation: str
    pooler: nn.Linear
    pooler_activation: str
    classifier: nn.Linear


_BERT_BLOCK = attrgetter(
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT_BLOCK = attrgetter(
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_FAMILIES = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "Camembert")


def find_encoder(model: Any) -> Encoder | None:
    """The parts of a sequence classifier from these families, or None for any other model or an unusual config."""
    config, kind = model.config, type(model)
    family = kind.__name__.removesuffix("ForSequenceClassification")
    if family not in _FAMILIES or not kind.__module__.startswith("transformers."):
        return None  # another head, another family, or a subclass whose forward we can't know
    distilled = family == "DistilBert"
    activation = config.activation if distilled else config.hidden_act
    if activation not in _ACTIVATIONS or getattr(config, "is_decoder", False):
        return None
    base, embeddings = model.base_model, model.base_model.embeddings
    if distilled:
        parts = [_DISTILBERT_BLOCK(layer) for layer in base.transformer.layer]
        head = model.pre_classifier, "relu", model.classifier
    else:
        parts = [_BERT_BLOCK(layer) for layer in base.encoder.layer]
        if family == "Bert":
            head = base.pooler.dense, "tanh", model.classifier
        else:
            head = model.classifier.dense, "tanh", model.classifier.out_proj
    modules = [head[0], head[2], embeddings.word_embeddings, *(module for block in parts for module in block)]
    if not parts or any(type(module) not in (nn.Linear, nn.LayerNorm, nn.Embedding) for module in modules):
        return None  # wrapped layers, such as an adapter's
    head_size = config.hidden_size // config.num_attention_heads
    return Encoder(
        embeddings.word_embeddings,
        embeddings.position_embeddings,
        None if distilled else embeddings.token_type_embeddings,
        embeddings.LayerNorm,
        None if family in ("Bert", "DistilBert") else embeddings.padding_idx,
        tuple(Block(*block, heads=block[0].out_features // head_size) for block in parts),  # type: ignore[misc]
        _ACTIVATIONS[activation],
        *head,
    )


def input_names(model: Any, tokenizer: Any = None) -> list[str]:
    """The inputs that the model reads and its tokenizer makes. Without a tokenizer, the config decides."""
    if tokenizer is not None:
        segments = "token_type_ids" in tokenizer.model_input_names
    else:
        segments = getattr(model.config, "type_vocab_size", 0) > 1 and "roberta" not in model.config.model_type
    segments = segments and "token_type_ids" in inspect.signature(model.forward).parameters
    return ["input_ids", "attention_mask", *(["token_type_ids"] if segments else [])]
