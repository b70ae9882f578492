"""Call a model whose ``forward`` or hooks are the user's own as any transformers model is called."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from recipes.errors import InputError, first_line

_LIBRARIES = ("transformers", "torch", "recipes", "accelerate", "peft")


def is_own(code: Any) -> bool:
    """Whether this class or function is the user's, so that we can't know what it computes."""
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.partition(".")[0] not in _LIBRARIES


def own_code(model: nn.Module) -> str | None:
    """The first place where a hook, a ``forward`` or a layer of the user's takes part, in words."""
    for name, module in model.named_modules():
        if any(map(is_own, hooks_of(module))):
            return f"a hook on {name or 'the model'}"
        if is_own(module.forward):
            return f"a forward of its own in {name or type(module).__name__}"
    return None


def takes(model: nn.Module, name: str) -> bool:
    """Whether ``forward`` reads this argument. One of the user's may pass on what it doesn't name."""
    parameters = inspect.signature(model.forward).parameters
    if name in parameters or not is_own(model.forward):
        return name in parameters
    inner = [part for part in model.modules() if part is not model and hasattr(part, "base_model_prefix")]
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return passes_on and (not inner or takes(inner[0], name))


def copy_sharing_weights(model: Any) -> Any:
    """A copy whose modules and hooks can be changed, at no cost in memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def with_named_outputs(model: Any) -> Any:
    """A model that takes ``return_dict`` and names its outputs: this one, or a copy that shares its weights."""
    hooks = hooks_of(model)
    if _name_outputs in hooks or not any(map(is_own, (model.forward, *hooks))):
        return model
    named = copy_sharing_weights(model)
    named.register_forward_pre_hook(_drop_return_dict, with_kwargs=True)
    named.register_forward_hook(_name_outputs)
    return named


def dummy_outputs(model: Any, padding: int = 0) -> dict[str, Tensor]:
    """The outputs for two dummy texts of five tokens, which have this much padding on the right."""
    config, mask = model.config, (torch.arange(5 + padding) < 5).long().repeat(2, 1)
    ids = torch.arange(5, 10 + padding) + torch.tensor([[0], [5]])
    ids = (ids % getattr(config, "vocab_size", 256)).where(mask.bool(), getattr(config, "pad_token_id", None) or 0)
    return run(model, {"input_ids": ids, "attention_mask": mask})


def run(model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that the model gives for inputs that any encoder should take."""
    segments = inspect.signature(model.forward).parameters.get("token_type_ids")
    if segments and segments.default is segments.empty:
        inputs = {"token_type_ids": torch.zeros_like(inputs["input_ids"]), **inputs}
    try:
        with torch.no_grad():
            outputs = model(**inputs, return_dict=True)
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"This {type(model).__name__} failed on {' and '.join(inputs)} ({first_line(error)}). Its forward must "
            "take input_ids and attention_mask by name, and need nothing else but token_type_ids."
        ) from error
    return {name: value for name, value in outputs.items() if torch.is_tensor(value)}


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _drop_return_dict(model: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    keep = "return_dict" in inspect.signature(model.forward).parameters
    return args, {name: value for name, value in options.items() if keep or name != "return_dict"}


def _name_outputs(model: nn.Module, args: Any, outputs: Any) -> Any:
    """Unnamed outputs are in transformers' order: any loss, and then the logits."""
    if isinstance(outputs, ModelOutput):
        return outputs
    if hasattr(outputs, "_asdict") or hasattr(outputs, "logits"):
        outputs = outputs._asdict() if hasattr(outputs, "_asdict") else vars(outputs)
    if not isinstance(outputs, Mapping):
        values = [x for x in (outputs if isinstance(outputs, tuple | list) else [outputs]) if torch.is_tensor(x)]
        names = ["start_logits", "end_logits"] if hasattr(model, "qa_outputs") else ["logits"]
        if hasattr(model, "base_model") and model.base_model is model and not hasattr(model, "classifier"):
            names = ["last_hidden_state" if values and values[0].ndim == 3 else "logits"]
        outputs = dict(zip(["loss", *names] if values and values[0].ndim == 0 else names, values, strict=False))
    if not (found := {name: value for name, value in outputs.items() if value is not None}):
        raise InputError(f"The forward of {type(model).__name__} returns no tensor. Return its logits.")
    if torch.is_tensor(logits := found.get("logits")) and logits.ndim == 1:  # a regressor's, squeezed
        found["logits"] = logits[:, None]
    return ModelOutput(found)
