"""A checkpoint's tokenizer, and the length that it may cut texts at."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
import transformers

from recipes.errors import InputError
from recipes.models.calling import dummy_outputs
from recipes.models.sources import find_file, from_pretrained, loading, quiet_transformers

_NO_LIMIT = 1_000_000  # tokenizers that state no limit say 1e30
_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
_SENTENCEPIECE = ("spiece.model", "sentencepiece.bpe.model", "spm.model", "sentencepiece.model", "tokenizer.model")


def load_tokenizer(source: Any, trust_code: bool = False) -> Any:
    """Our own copy of a tokenizer, since calling one changes its truncation settings."""
    if isinstance(source, str | os.PathLike):
        with loading(source := os.path.expanduser(source), "tokenizer"):
            # transformers takes a file that it can't fetch for absent, and loses the case, length or added tokens.
            find_file(source, "tokenizer_config.json")
            find_file(source, "tokenizer.json") or find_file(source, "added_tokens.json")
            try:
                tokenizer = from_pretrained(transformers.AutoTokenizer, source, trust_code)
            except ValueError as error:
                if "TokenizersBackend" not in str(error):  # transformers 5's name for the class below
                    raise
                tokenizer = from_pretrained(transformers.PreTrainedTokenizerFast, source, trust_code)
    else:
        tokenizer = copy.deepcopy(source)
    # For a folder with no vocabulary, transformers makes up a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise _no_tokenizer(source)
    return tokenizer


def find_tokenizer(source: str, fallbacks: Iterable[str], config: Any, trust_code: bool) -> tuple[Any, list[str]]:
    """The source's own tokenizer; if it has none, that of the first fallback whose vocabulary fits, with a note."""
    if not any(find_file(source, name) for name in (*_FILES, *_SENTENCEPIECE)):
        for fallback in fallbacks:
            with suppress(InputError):
                tokenizer = load_tokenizer(fallback, trust_code)
                if 0 <= getattr(config, "vocab_size", 0) - len(tokenizer) < 128:  # tables are padded to round sizes
                    name = os.path.basename(fallback) if os.path.isdir(fallback) else fallback
                    return tokenizer, [f"The model has no tokenizer, so that of {name} was used: see tokenizer=."]
        if os.path.isdir(source) and not find_file(source, "config.json"):
            raise _no_tokenizer(source)
    return load_tokenizer(source, trust_code), []


def fit_padding(tokenizer: Any, model: Any) -> list[str]:
    """Make the tokenizer pad on the right, unless that changes this model's outputs; and a note if it padded left.

    Most encoders read the first position or count from it, so padding there makes a result depend on its batch.
    """
    if tokenizer.padding_side != "left":
        return []
    alone, padded = (next(iter(dummy_outputs(model, padding).values())) for padding in (0, 3))
    if not torch.allclose(alone, padded[:, : alone.shape[1]], rtol=1e-3, atol=1e-4):
        return ["The tokenizer pads on the left, which this model needs. A text's result may depend on its batch."]
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return [
        "The tokenizer has padding_side='left'. Texts were padded on the right, where each gets the result that it "
        "gets alone, and a tokenizer that is saved with the result does the same."
    ]


def tokenizer_state(tokenizer: Any) -> Any:
    """What decides a tokenizer's output, as plain data, without the settings that each call overwrites."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return json.loads(backend.to_str()) | {"truncation": tokenizer.truncation_side, "padding": None}
    return sorted(tokenizer.get_vocab().items())


def token_limit(config: Any, tokenizer: Any = None, asked: int | None = None) -> int:
    """The length that texts are cut at: ``asked``, or else the most that both model and tokenizer allow."""
    positions = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
    if positions < _NO_LIMIT:
        unnamed = copy.copy(config)
        unnamed.id2label = unnamed.label2id = None  # there may be thousands
        positions -= _first_position(config.__class__, json.dumps(unnamed.to_dict(), default=str))
    if asked is None:
        limit = min(positions, getattr(tokenizer, "model_max_length", _NO_LIMIT))
        return int(limit) if limit < _NO_LIMIT else 512
    shortest = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if not shortest <= asked <= positions:
        raise InputError(f"max_length={asked} doesn't fit this model; pass from {shortest} to {positions} tokens.")
    return asked


@lru_cache(maxsize=16)
def _first_position(kind: Any, settings: str) -> int:
    """0, or the row after the position embedding's padding row, as in RoBERTa. A model with no weights shows it."""
    saved = json.loads(settings)
    stock = next((each for each in kind.__mro__ if each in transformers.MODEL_MAPPING), None)
    if stock is not None:
        with suppress(Exception), torch.device("meta"), quiet_transformers():  # some need a package that is missing
            layers = transformers.AutoModel.from_config(stock.from_dict(saved)).named_modules()
            table = next((layer for name, layer in layers if name.endswith("embeddings.position_embeddings")), None)
            return 0 if (row := getattr(table, "padding_idx", None)) is None else row + 1
    # A class that comes with the checkpoint can't be built here, but tables with such rows have sizes such as 514.
    offset = (saved.get("pad_token_id") or 0) + 1
    padded = "roberta" in saved.get("model_type", "") or saved.get("max_position_embeddings", 0) % 64 == offset
    return offset if padded else 0


def _no_tokenizer(source: Any) -> InputError:
    return InputError(f"{source} has no tokenizer files. Save them there, or pass tokenizer= with a name or folder.")
