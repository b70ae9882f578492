"""A few-shot classifier in SetFit's layout (Tunstall et al., 2022): an embedder, and a pickled head that reads its
vectors. The head becomes the embedder's last dense step. SetFit itself is not imported."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import joblib
import numpy as np
import torch
from scipy import sparse
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from torch import nn

from recipes.errors import InputError, first_line
from recipes.models.embedder import LOGITS, Embedder
from recipes.models.heads import MULTI_LABEL, label_settings
from recipes.models.sentence import require_known
from recipes.models.sources import find_file, read_json

HEAD, _SETTINGS = "model_head.pkl", "config_setfit.json"
_BODY_ALONE = "To compress its embedder alone, pass task='embedding'."
_CERTAIN = 20.0  # the logit of a class that every training text had


@dataclass(frozen=True)
class Head:
    """A linear layer whose softmax gives the head's probabilities, or whose sigmoid does if it is ``multi_label``."""

    rows: np.ndarray  # for each class, its weights and then its bias
    classes: Sequence[Any]
    multi_label: bool = False
    one_vs_rest: bool = False  # the probabilities are sigmoids over their sum, which is the softmax of their logarithms
    normalize: bool = False


def is_saved_in(source: str) -> bool:
    if not read_json(source, "modules.json"):
        return False
    return Path(source, _SETTINGS).is_file() or find_file(source, HEAD) is not None


def read_head(source: str, trust_code: bool) -> Head:
    """The head, with the class names and normalising of SetFit's own config."""
    if (path := find_file(source, HEAD)) is None:
        raise InputError(f"{source} is a SetFit classifier with no {HEAD}. Copy the whole folder. {_BODY_ALONE}")
    if not trust_code:
        raise InputError(
            f"{source} is a SetFit classifier. Its head, {HEAD}, is a pickle, and reading one can run any code. If "
            f"you trust it, pass trust_code=True. {_BODY_ALONE}"
        )
    saved = read_json(source, _SETTINGS) or {}
    require_known(source, _SETTINGS, saved, ("labels", "normalize_embeddings"))
    try:
        # Only fitted attributes are read, and they mean the same in every release of scikit-learn.
        with _stub_setfit(), warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            pickled = joblib.load(path)
    except Exception as error:  # a pickle raises anything
        raise InputError(f"Can't read {HEAD} of {source} ({first_line(error)}). Save the model again.") from error
    try:
        head = _linear(source, pickled)
    except (AttributeError, ValueError) as error:
        raise InputError(f"{HEAD} of {source} is not trained ({first_line(error)}). Train it, and save it.") from error
    names = _names(source, head.classes, saved.get("labels"))
    return replace(head, classes=names, normalize=bool(saved.get("normalize_embeddings")))


def classifier(source: str, body: Embedder, head: Head) -> Embedder:
    """The embedder with the head as its last step."""
    if body.settings.default_prompt:
        raise InputError(
            f"{source} is a SetFit classifier with the default prompt {body.settings.default_prompt!r}, which a "
            "classifier is not given. Save it with default_prompt_name=None, and put the prompt before each text."
        )
    steps, dense = list(body.settings.steps), list[Any](body.dense)
    dimension = min(body.dimension, body.settings.truncate or body.dimension)
    if head.rows.shape[1] - 1 != dimension:
        raise InputError(
            f"{HEAD} of {source} reads vectors of {head.rows.shape[1] - 1} numbers, and its embedder gives "
            f"{dimension}. Save the model again, with the head that was trained for it."
        )
    if dimension < body.dimension:  # an Embedder truncates last, so a dense layer does it here
        steps, dense = [*steps, "dense"], [*dense, _dense(np.eye(dimension, body.dimension + 1))]
    steps += [*["normalize"] * head.normalize, "dense", *["log_sigmoid"] * head.one_vs_rest]
    settings = replace(body.settings, steps=steps, truncate=None, output=LOGITS)
    model = Embedder(body.base_model, settings, [*dense, _dense(head.rows)])
    model.config.update(label_settings(head.classes))
    model.config.problem_type = MULTI_LABEL if head.multi_label else "single_label_classification"
    return model


def _linear(source: str, head: Any) -> Head:
    if type(head).__name__ == "SetFitHead":
        weight, bias = head.linear.weight, head.linear.bias
        both = torch.column_stack([weight, weight.new_zeros(len(weight)) if bias is None else bias])
        rows = both.detach().double().numpy()
        several = getattr(head, "multitarget", False)
        if len(rows) == 1 and not several:
            raise _unsupported(source, "a SetFitHead with one output")
        return Head(rows / (head.temperature + getattr(head, "eps", 0)), range(len(rows)), several)
    if type(head) in (OneVsRestClassifier, MultiOutputClassifier):
        rows = np.stack([_log_odds(source, each, head.n_features_in_) for each in head.estimators_])
        if type(head) is MultiOutputClassifier or head.multilabel_:
            return Head(rows, range(len(rows)), multi_label=True)
        one_vs_rest = True
    else:
        rows, one_vs_rest = _logistic(source, head)
    if len(rows) == 1:
        return Head(np.concatenate([-rows, rows]) / 2, head.classes_.tolist())
    return Head(rows, head.classes_.tolist(), one_vs_rest=one_vs_rest)


def _logistic(source: str, head: Any) -> tuple[np.ndarray, bool]:
    """Its rows, or for two classes the one of their log odds; and whether each class was fitted against the rest."""
    if type(head) not in (LogisticRegression, LogisticRegressionCV):
        raise _unsupported(source, f"a {type(head).__name__}")
    weights = head.coef_.toarray() if sparse.issparse(head.coef_) else head.coef_
    rows = np.column_stack([weights, np.broadcast_to(head.intercept_, len(weights))])
    scheme = getattr(head, "multi_class", "auto")  # older releases of scikit-learn have the choice
    if scheme == "multinomial":
        return 2 * rows if len(rows) == 1 else rows, False
    return rows, scheme == "ovr" or head.solver == "liblinear"


def _log_odds(source: str, one: Any, dimension: int) -> np.ndarray:
    """The row of one class among several that each have a classifier."""
    if type(one).__name__ == "_ConstantPredictor":
        return np.append(np.zeros(dimension), _CERTAIN if one.y_.all() else -_CERTAIN)
    rows, _ = _logistic(source, one)
    if one.classes_.tolist() != [0, 1]:
        raise _unsupported(source, "a MultiOutputClassifier whose outputs are not all 0 or 1")
    return rows[0]


def _names(source: str, classes: Sequence[Any], labels: Any) -> list[str]:
    """As in SetFit, a class that is a number is a place in ``labels``, and one that is a text is its own name."""
    own = [str(int(each) if isinstance(each, float) else each) for each in classes]
    if not labels or isinstance(classes[0], str):
        return own
    names = [str(label) for label in labels] if isinstance(labels, list) else []
    if 0 <= min(classes) <= max(classes) < len(names) == len(set(names)):
        return [names[int(each)] for each in classes]
    if names != own:
        raise InputError(
            f"The labels in {_SETTINGS} of {source} don't name the head's classes, {own[0]} to {own[-1]}. List a "
            "different name for each number from 0 there, or set labels to null."
        )
    return own


def _dense(rows: np.ndarray) -> nn.Sequential:
    linear, values = nn.Linear(rows.shape[1] - 1, len(rows), device="meta"), torch.tensor(rows, dtype=torch.float32)
    linear.load_state_dict({"weight": values[:, :-1].contiguous(), "bias": values[:, -1].contiguous()}, assign=True)
    return nn.Sequential(linear, nn.Identity())


@contextmanager
def _stub_setfit() -> Iterator[None]:
    """The pickle of a PyTorch head names a class of SetFit's. A plain module of that name holds its attributes."""
    absent = [] if "setfit" in sys.modules else ["setfit", "setfit.modeling"]
    module = ModuleType("setfit")
    vars(module)["SetFitHead"] = type("SetFitHead", (nn.Module,), {})
    sys.modules.update(dict.fromkeys(absent, module))
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def _unsupported(source: str, what: str) -> InputError:
    return InputError(
        f"The SetFit head of {source} has {what}, which can't be put in the graph. Use a LogisticRegression, alone or "
        f"in a OneVsRestClassifier or MultiOutputClassifier, or a SetFitHead. {_BODY_ALONE}"
    )
