"""The encoder of an encoder-decoder such as T5, used without its decoder. Its config still describes both."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterable
from typing import Any

LEFT_OUT = "The model is an encoder-decoder, and its encoder alone was used, as in sentence-transformers."
_CLASSES = re.compile(r"\w+Encoder(Model)?|\w*T5(Stack|ForTokenClassification)")


def is_named(config: Any, classes: Iterable[str]) -> bool:
    """Whether a model of one of these classes is the encoder alone of a family that has both."""
    both = any(name.endswith("decoder_layers") or name == "decoder" for name in vars(config))
    return both and not getattr(config, "is_decoder", False) and any(_CLASSES.fullmatch(name) for name in classes)


def encoder_class(config: Any) -> Any:
    """The class that loads just the encoder of an encoder-decoder's checkpoint; None if none is known to."""
    kind = type(config)
    if not config.architectures or not kind.__module__.startswith("transformers.models."):
        return None
    saved = [name for name in config.architectures if is_named(config, [name]) and "For" not in name]
    if not saved and not getattr(config, "is_encoder_decoder", False):
        return None
    module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    return getattr(module, saved[0] if saved else f"{kind.__name__.removesuffix('Config')}EncoderModel", None)
