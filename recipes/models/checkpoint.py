"""A model with its tokenizer, from a hub name, a folder or memory, checked before any work is spent on it."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import are_progress_bars_disabled
from huggingface_hub.utils import logging as hub_logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from recipes import progress
from recipes.errors import InputError, first_line
from recipes.tensor.remembered import as_evaluated

TRANSFORMERS_5 = not transformers.__version__.startswith("4.")  # the INC environment has 4.45
_ANSWERING_HEAD = "ForQuestionAnswering"
_OTHER_HEADS = ("ForTokenClassification", "ForMultipleChoice")
_NO_LIMIT = 1_000_000  # tokenizers that state no limit say 1e30


@dataclass(frozen=True)
class Checkpoint:
    """A float32 model on the CPU in eval mode, and the tokenizer that goes with it."""

    name: str
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    size: int | None = None  # the bytes of its weight files, if it came from files


Model: TypeAlias = str | os.PathLike[str] | torch.nn.Module | Checkpoint


def load_checkpoint(model: Model, tokenizer: Any = None, *, new_head: Sequence[str] | None = None) -> Checkpoint:
    """Load a sequence classifier, a regressor or a question-answering model. One that is loaded is not changed.

    ``new_head`` lists the classes of a head that is about to be trained (one name for a regression). Without it, a
    checkpoint that lacks trained weights is refused. No code in a checkpoint is run.
    """
    if isinstance(model, Checkpoint):
        checked = load_checkpoint(model.model, model.tokenizer if tokenizer is None else tokenizer, new_head=new_head)
        return replace(checked, name=model.name, size=model.size)
    if isinstance(model, torch.nn.Module):
        if not hasattr(model, "config"):
            raise InputError(f"A {type(model).__name__} is not a transformers model. Pass one, its folder or its name.")
        if tokenizer is None:
            raise InputError("A loaded model needs its tokenizer: pass tokenizer=AutoTokenizer.from_pretrained(...).")
        name = type(model).__name__
        require_classifier(name, model.config, [name])
        classifies = name.endswith("ForSequenceClassification") or hasattr(model, "classifier")
        if not classifies and (new_head or not answers_questions(model)):
            raise InputError(f"A {name} has no classifier. Load it with AutoModelForSequenceClassification.")
        return _paired(name, for_inference(model), load_tokenizer(tokenizer))
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is a {type(model).__name__}. Pass a hub name, a folder or a transformers model.")
    source = os.fspath(model)
    if Path(source, "inc_config.json").is_file():
        raise InputError(f"{source} holds a model that INC has quantized. Pass the float checkpoint it was made from.")
    config = load_config(source)
    require_classifier(source, config, [] if new_head else config.architectures or [])
    # A head that has these classes already keeps its own order of them.
    if new_head and sorted(map(str.lower, new_head)) != sorted(str(name).lower() for name in config.id2label.values()):
        config.id2label = dict(enumerate(new_head))
        config.label2id = {name: i for i, name in enumerate(new_head)}
        config.problem_type = None
    tokenizer = load_tokenizer(source if tokenizer is None else tokenizer)
    answers = saved_to_answer(config) and not new_head
    auto = transformers.AutoModelForQuestionAnswering if answers else transformers.AutoModelForSequenceClassification
    with _loading(source, "weights"):
        loaded, info = auto.from_pretrained(
            source,
            config=config,
            **{"dtype" if TRANSFORMERS_5 else "torch_dtype": torch.float32},
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    _require_whole(source, loaded, info, head_is_new=bool(new_head))
    name = Path(source).resolve().name if Path(source).is_dir() else source
    return replace(_paired(name, loaded.eval(), tokenizer), size=_weights_size(source))


def answers_questions(model: Any) -> bool:
    """Whether a loaded model has a question-answering head, whatever its config says."""
    return any(kind.__name__.endswith(_ANSWERING_HEAD) for kind in type(model).__mro__)


def saved_to_answer(config: Any) -> bool:
    """Whether the config was saved from a model with a question-answering head."""
    return any(name.endswith(_ANSWERING_HEAD) for name in getattr(config, "architectures", None) or [])


def load_config(source: str) -> Any:
    if Path(source).is_file():
        raise InputError(f"{source} is a file. Pass the folder that save_pretrained wrote, or a hub name.")
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise InputError(f"The folder {source} has no config.json. Pass the folder that save_pretrained wrote.")
    with _loading(source, "config"):
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def load_tokenizer(source: Any) -> Any:
    """Our own copy of a tokenizer, since calling one changes its truncation settings."""
    if isinstance(source, str | os.PathLike):
        with _loading(os.fspath(source), "tokenizer"):
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            except ValueError as error:
                if "TokenizersBackend" not in str(error):  # transformers 5's name for the class below
                    raise
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    else:
        tokenizer = copy.deepcopy(source)
    # For a folder with no vocabulary, transformers makes up a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(f"{source} has no tokenizer files. Save them there, or pass tokenizer= with a name or folder.")
    return tokenizer


def tokenizer_state(tokenizer: Any) -> Any:
    """What decides a tokenizer's output, as plain data, without the settings that each call overwrites."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return json.loads(backend.to_str()) | {"truncation": tokenizer.truncation_side, "padding": None}
    return sorted(tokenizer.get_vocab().items())


def for_inference(model: Any) -> Any:
    """The model itself if it is float32, on the CPU, in eval mode and has no quantizer; otherwise a copy that is."""
    with as_evaluated(model) as attached:
        if attached:
            return copy.deepcopy(model).to("cpu", torch.float32).eval()
    ready = all(p.device.type == "cpu" and p.dtype == torch.float32 for p in model.parameters())
    if ready and not any(module.training for module in model.modules()):
        return model
    return copy.deepcopy(model).to("cpu", torch.float32).eval()


def token_limit(config: Any, tokenizer: Any = None, asked: int | None = None) -> int:
    """The length that texts are cut at: ``asked``, or else the most that both model and tokenizer allow."""
    positions = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
    if any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        positions -= config.pad_token_id + 1  # these number their positions from after the padding index
    if asked is None:
        limit = min(positions, getattr(tokenizer, "model_max_length", _NO_LIMIT))
        return int(limit) if limit < _NO_LIMIT else 512
    shortest = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if not shortest <= asked <= positions:
        raise InputError(f"max_length={asked} doesn't fit this model; pass from {shortest} to {positions} tokens.")
    return asked


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' own load reports, which our errors replace, and its bars if ours are off."""
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    hide_bars = not progress.enabled() and logging.is_progress_bar_enabled() and not are_progress_bars_disabled()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hide_bars:
            logging.enable_progress_bar()


def _require_whole(source: str, model: Any, info: dict[str, Any], head_is_new: bool) -> None:
    """transformers only warns of weights that are missing or left over, and runs another network than was saved."""

    def in_encoder(key: str) -> bool:
        part = key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        return part != "pooler" and part in dict(model.base_model.named_children()) and not key.endswith("_ids")

    untrained = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    if unfit := [key for key in (*untrained, *sorted(info["unexpected_keys"])) if in_encoder(key)]:
        raise InputError(
            f"The weights of {source} don't fit its config: {unfit[0]} and {len(unfit) - 1} more are missing, left "
            "over or of another shape. Save the model again with save_pretrained."
        )
    if untrained and not head_is_new:
        raise InputError(
            f"{source} has no trained weights for {', '.join(untrained[:4])}, so its predictions would be random. "
            "Use a checkpoint that is fine-tuned for your task, or make one with recipes.fine_tune."
        )


def _paired(name: str, model: Any, tokenizer: Any) -> Checkpoint:
    vocabulary = getattr(model.config, "vocab_size", None)
    if vocabulary is not None and len(tokenizer) > vocabulary:
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, but {name} has embeddings for {vocabulary:,}. "
            "Pass the tokenizer that the model was trained with."
        )
    return Checkpoint(name, model, tokenizer)


def _weights_size(source: str) -> int | None:
    folder = Path(str(transformers.utils.cached_file(source, "config.json", local_files_only=True))).parent
    weights = [*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")]
    return sum(file.stat().st_size for file in weights) or None


def require_classifier(name: str, config: Any, architectures: list[str]) -> None:
    """Refuse a model that no task can score. One that answers questions classifies spans, and passes."""
    kind = config.model_type
    generates = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if generates or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is a {kind} model, which has a decoder. Use an encoder, such as BERT or RoBERTa.")
    other = [head for head in architectures if head.endswith(_OTHER_HEADS)]
    if architectures and getattr(config, "problem_type", None) == "multi_label_classification":
        other.append("multi-label classifier")
    if other:
        raise InputError(
            f"{name} is a {other[0]}, and only single-label classification, regression and question answering can be "
            "scored. recipes.export_onnx(model, path, int8=True) converts it without a report."
        )


@contextmanager
def _loading(source: str, part: str) -> Iterator[None]:
    """Turn the many ways in which ``from_pretrained`` fails into one message."""
    level = hub_logging.get_verbosity()
    hub_logging.set_verbosity_error()  # with no network it logs each retry
    try:
        with quiet_transformers(), progress.waiting(f"Loading the {part}"):
            yield
    except Exception as error:
        raise InputError(_why(source, part, error)) from error
    finally:
        hub_logging.set_verbosity(level)


def _why(source: str, part: str, error: Exception) -> str:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    if "trust_remote_code" in str(error):
        return f"{source} needs its own Python code, which is never run unasked. Load it yourself and pass the model."
    if part == "weights" and Path(source, "model.onnx").is_file():
        return f"{source} holds an ONNX model and no PyTorch weights that load. Pass the checkpoint it was made from."
    if Path(source).is_dir():
        return f"Can't load the {part} in {source} ({first_line(error)}). Write it again with save_pretrained."
    refused = hub_errors.HfHubHTTPError | hub_errors.HFValidationError
    if any(isinstance(cause, refused) for cause in causes):
        return (
            f"{source!r} is not a folder, and the Hugging Face hub did not serve a model of that name. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if isinstance(error, OSError | RuntimeError) or "connect" in str(error).lower():
        return (
            f"Can't get the {part} of {source!r}: it is not a folder or in the cache, and the Hugging Face hub can't "
            f"be reached ({first_line(error)}). Check the network and HF_HUB_OFFLINE, or pass a local folder."
        )
    return f"Can't load the {part} of {source!r} ({first_line(error)}). Check that it is a transformers encoder."
