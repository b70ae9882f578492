"""Read the parts of a checkpoint from a folder or the hub. Each way in which that fails becomes one clear message."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import are_progress_bars_disabled
from huggingface_hub.utils import logging as hub_logging
from safetensors.torch import load_file

from recipes import progress
from recipes.errors import InputError, first_line
from recipes.models import hub
from recipes.models.leftovers import LOAD_IT, unused_by
from recipes.models.shapes import LAYER_SHAPES, fit_to_config

TRANSFORMERS_5 = not transformers.__version__.startswith("4.")  # the INC environment has 4.45


def find_file(source: str, name: str, *, first: bool = False) -> Path | None:
    """A file of this folder or hub repository, or None if it has none. It is an error if the hub doesn't say which.

    The ``first`` request for a model finds its latest revision.
    """
    if os.path.exists(source):
        return Path(source, name) if Path(source, name).is_file() else None
    with loading(source, "config"):
        return hub.fetch(source, name, latest=first)


def read_json(source: str, name: str) -> Any:
    """The content of ``find_file``, or None."""
    try:
        return json.loads(path.read_bytes()) if (path := find_file(source, name)) else None
    except ValueError as error:
        raise InputError(f"Can't read {name} of {source} ({first_line(error)}). Save the model again.") from error


def load_config(source: str, trust_code: bool = False) -> Any:
    if Path(source).is_file():
        raise InputError(f"{source} is a file. Pass the folder that save_pretrained wrote, or a hub name.")
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise InputError(f"The folder {source} has no config.json. Pass the folder that save_pretrained wrote.")
    with loading(source, "config"):
        return transformers.AutoConfig.from_pretrained(
            hub.location(source), trust_remote_code=trust_code, local_files_only=hub.cache_only(source)
        )


def load_weights(
    source: str, config: Any, auto: Any, trust_code: bool = False, *, new_head: bool = False
) -> tuple[Any, list[str]]:
    """The model in float32, and the weights of its head that the source has no values for.

    transformers only warns of weights that are missing or left over, and runs another network than was saved. With
    ``new_head``, whatever was on top of the encoder may be left over.
    """
    if hasattr(config, LAYER_SHAPES):
        return _load_pruned(source, config, auto), []
    with loading(source, "weights"):
        model, info = auto.from_pretrained(
            hub.location(source),
            config=config,
            **{"dtype" if TRANSFORMERS_5 else "torch_dtype": torch.float32},
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=trust_code,
            local_files_only=hub.cache_only(source),
        )

    def in_encoder(key: str) -> bool:
        part = key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        return part != "pooler" and part in dict(model.base_model.named_children()) and not key.endswith("_ids")

    untrained = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    if unfit := [key for key in (*untrained, *sorted(info["unexpected_keys"])) if in_encoder(key)]:
        raise InputError(
            f"The weights of {source} don't fit its config: {unfit[0]} and {len(unfit) - 1} more are missing, left "
            "over or of another shape. Save the model again with save_pretrained."
        )
    if not new_head and (extra := unused_by(model, info["unexpected_keys"])):
        raise InputError(
            f"{source} has weights that are left over in a {type(model).__name__}, which would be another network "
            f"without them: {', '.join(extra[:4])}. {LOAD_IT}"
        )
    return model.eval(), [] if model.base_model is model else untrained  # an embedder reads no pooler


def _load_pruned(source: str, config: Any, auto: Any) -> Any:
    """``from_pretrained`` would build every layer at full size."""
    if (path := find_file(source, "model.safetensors")) is None:
        raise InputError(f"{source} has a pruned model's config and no model.safetensors. Pass its pruned.h5 file.")
    with loading(source, "weights"), torch.random.fork_rng(devices=[]):
        model = fit_to_config(auto.from_config(config, trust_remote_code=False)).float()
        model.load_state_dict(load_file(path))
    return model.eval()


def require_trained(source: str, untrained: Collection[str]) -> None:
    if untrained:
        raise InputError(
            f"{source} has no trained weights for {', '.join(list(untrained)[:4])}, so its predictions would be "
            "random. Use a checkpoint that is fine-tuned for your task, or make one with recipes.fine_tune. To use it "
            "for sentence embeddings, pass task='embedding'."
        )


def weights_size(source: str) -> int | None:
    folder = Path(str(transformers.utils.cached_file(source, "config.json", local_files_only=True))).parent
    weights = [*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")]
    return sum(file.stat().st_size for file in weights) or None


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


@contextmanager
def loading(source: str, part: str) -> Iterator[None]:
    """Turn the many ways in which ``from_pretrained`` fails into one message."""
    level = hub_logging.get_verbosity()
    hub_logging.set_verbosity_error()  # with no network it logs each retry
    try:
        with quiet_transformers(), progress.waiting(f"Loading the {part}"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(_why(source, part, error)) from error
    finally:
        hub_logging.set_verbosity(level)


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _why(source: str, part: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"{source} needs its own Python code, which is never run unasked. If you trust it, pass trust_code=True."
    if part == "weights" and Path(source, "model.onnx").is_file():
        return f"{source} holds an ONNX model and no PyTorch weights that load. Pass the checkpoint it was made from."
    if Path(source).is_dir():
        return f"Can't load the {part} in {source} ({first_line(error)}). Write it again with save_pretrained."
    refused = hub_errors.HfHubHTTPError | hub_errors.HFValidationError
    if any(isinstance(cause, refused) for cause in _causes(error)):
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
