"""Post-training quantization of a whole encoder, to codes that are cheap to store once they are entropy coded.

``GPTQQuantizer`` collects calibration statistics once, and then quantizes to any size. It gives every matrix the same
``distortion``: rounding one weight may add about a twelfth of it to the loss. That spends the bits where they matter
most. ``round_to_nearest`` is its baseline, and ``fine_tune_scales`` goes on from either.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.errors import InputError, require_counts, require_positive
from recipes.models import Embedder, find_encoder
from recipes.models.positions import Disentangled
from recipes.models.shapes import require_encoder
from recipes.quantize import gptq as method
from recipes.quantize.gptq import DEAD_ZONE, LARGEST_CODE, step_sizes, two_sided_gptq
from recipes.tensor import LowRank, QuantizedTensor, quantize_symmetric, weight_layers
from recipes.tensor.attached_codes import attach_codes, get_codes
from recipes.tensor.plan import FEWEST_ROWS
from recipes.training import packed
from recipes.training.cached_teacher import Teacher
from recipes.training.calibration import ForwardPass, Moments, calibrate, damped

# Of the layers' distortion. A component that a table drops is lost for every token alike, which costs more than noise.
EMBEDDING_DISTORTION = 0.6
HESSIAN_DAMPING, FISHER_DAMPING = 0.03, 0.1
FEW_TOKENS_DAMPING = 0.25  # more of both, times a matrix's dimensions over the tokens that it was measured on
PSEUDOCOUNT = 0.25  # of the mean count, added to each: a token that the calibration set lacks will come in other text
COUNT_POWER = 0.75  # a frequent token matters less each time
LEARNING_RATE = 1e-3  # of fine_tune_scales
SCALE_RATE = 10.0  # how many times faster than the other parameters the step sizes' logarithms move
_BASIS_BITS, _BIT = 6, 0.115  # of an entry of the basis; and what a bit is worth, over the distortion: 2 ln 2 / 12
_INT8 = 127


class GPTQQuantizer:
    def __init__(self, model: Any, batches: Iterable[packed.Batch], texts: Sequence[np.ndarray], seed: int = 0) -> None:
        """``batches`` are the calibration set, and ``texts`` give the tokens' counts. The model is not changed."""
        self.model, encoder = model, require_encoder(model)
        names = {module: name for name, module in model.named_modules()}
        linears = [m for m in names if type(m) is nn.Linear and m.in_features and m.out_features >= FEWEST_ROWS]

        def forward(batch: packed.Batch) -> ForwardPass:
            zeros = torch.zeros(len(batch.ids), encoder.words.embedding_dim, requires_grad=True)
            with packed.bfloat16_autocast():
                outputs, _ = packed.forward(encoder, batch, extra=zeros)
            # The gradient at these zeros is that at the embeddings, which have no inputs to measure.
            return ForwardPass(outputs, batch.mask, [("embeddings", zeros[:, :0], zeros)], batch.text_ids)

        moments, _ = calibrate(model, batches, forward, linears, seed)
        fisher = moments.pop("embeddings").curvature()
        self.layers = {names[layer]: LinearQuantizer(layer, moments.pop(layer)) for layer in list(moments)}

        first = 0 if encoder.padding_index is None else encoder.padding_index + 1
        words = np.concatenate([text[0] for text in texts])
        positions = np.concatenate([np.arange(text.shape[1]) + first for text in texts])
        self.tables = {}
        for table, ids in ((encoder.words, words), (encoder.positions, positions)):
            if table is not None:
                counts = torch.from_numpy(np.bincount(ids, minlength=len(table.weight))[: len(table.weight)])
                self.tables[names[table]] = EmbeddingQuantizer(table.weight, fisher, counts.float())
        # Pruning may leave no layer that is large enough to have codes. Then the tables set the scale of a step.
        parts: list[Any] = list(self.layers.values() or self.tables.values())
        parts.sort(key=lambda part: part.sensitivity)
        ends = np.cumsum([part.weight.numel() for part in parts])
        self.sensitivity = parts[np.searchsorted(ends, ends[-1] / 2)].sensitivity  # of the median weight
        # A table of relative positions is small, and every layer reads it, so it keeps eight bits.
        kinds = [block.positions for block in encoder.blocks]
        self.relative = {names[kind.table] for kind in kinds if isinstance(kind, Disentangled)}

    @torch.no_grad()
    def at(self, step_size: float) -> Any:
        """A quantized copy of the model, with its codes attached. ``step_size`` is about that of the median weight, in
        standard deviations. Every other row gets the step size at which one more bit would buy the same."""
        require_positive(step_size=step_size)
        model, distortion = _copy(self.model), step_size**2 * self.sensitivity
        for name, table in self.tables.items():
            assign(model.get_submodule(name), table.at(EMBEDDING_DISTORTION * distortion))
        for relative in map(model.get_submodule, self.relative):
            assign(relative, quantize_symmetric(relative.weight, per_channel=True))
        for name, layer in self.layers.items():
            assign(linear := model.get_submodule(name), layer.at(distortion))
            if linear.bias is not None:  # bias correction: the mean output stays where it was
                linear.bias += (layer.weight - linear.weight) @ layer.mean
        _round_rest_to_float16(model)
        return model


@torch.no_grad()
def round_to_nearest(model: Any, step_size: float) -> Any:
    """A quantized copy of any model. ``step_size`` is in standard deviations of each tensor."""
    require_positive(step_size=step_size)
    model, rounded = _copy(model), {}
    for layer, name in weight_layers(model).items():
        weight = model.get_parameter(name)
        if len(weight) >= FEWEST_ROWS and weight.numel():
            if name not in rounded:
                steps = step_sizes(step_size**2 * weight.square().mean(), weight)
                codes = (weight / steps[:, None]).round().clamp(-LARGEST_CODE, LARGEST_CODE)
                rounded[name] = per_channel_tensor(codes.to(torch.int8), steps)
            assign(layer, rounded[name])
    _round_rest_to_float16(model)
    return model


def fine_tune_scales(model: Any, teacher: Teacher, seconds: float, per_octave: int = 16) -> int:
    """Distil into a quantized model's step sizes, biases and norms (Chen et al., 2024, EfficientQAT).

    The model is changed, but its codes stay, and so does the file's size. At the end the step sizes are rounded to
    ``per_octave`` values for each doubling, so that each takes few bits. Returns the tokens that it read.
    """
    codes = {m: found for m in model.modules() if type(m) is nn.Linear and (found := get_codes(m, "weight"))}
    log_gains = {layer: nn.Parameter(torch.zeros(layer.out_features)) for layer in codes}
    unquantized = _unquantized(model)

    def gain(layer: Any) -> Tensor:
        return (SCALE_RATE * log_gains[layer]).exp()

    model.requires_grad_(False)
    for parameter in unquantized:
        parameter.requires_grad_(True)
    with ExitStack() as hooks:
        for layer in codes:  # scaling a layer's output is the same as scaling its step sizes and its bias
            hooks.enter_context(layer.register_forward_hook(lambda layer, _, y: y * gain(layer).to(y.dtype)))
        tokens = teacher.train(model, [*log_gains.values(), *unquantized], seconds, LEARNING_RATE)
    model.requires_grad_(True)
    for layer, old in codes.items():
        octaves = (old.spread(old.scale)[:, 0] * gain(layer).detach()).log2()
        resolution = min(per_octave, 254 / max(float(octaves.max() - octaves.min()), 1))  # a byte must index them
        assign(layer, per_channel_tensor(old.codes, 2 ** ((octaves * resolution).round() / resolution)))
        if layer.bias is not None:
            layer.bias.detach().mul_(gain(layer).detach())
    _round_rest_to_float16(model)
    return tokens


class LinearQuantizer:
    """Two-sided GPTQ for one linear layer."""

    def __init__(self, layer: nn.Linear, moments: Moments) -> None:
        extra = FEW_TOKENS_DAMPING / moments.tokens
        self.weight, self.mean = layer.weight.detach(), moments.mean()
        # Both factors are scaled to a determinant of 1, and their sizes go into the sensitivity.
        self.hessian, h_size = _normalised(damped(moments.covariance(), HESSIAN_DAMPING + extra * layer.in_features))
        self.fisher, g_size = _normalised(damped(moments.curvature(), FISHER_DAMPING + extra * layer.out_features))
        self.variance = max(float(self.weight.square().mean()), 1e-20)
        self.sensitivity = self.variance * h_size * g_size  # the distortion at which a step is as large as a weight

    def at(self, distortion: float) -> QuantizedTensor:
        relative = min(distortion / self.sensitivity, 1e12)
        # Errors that are passed on make the later codes larger, and large codes cost bits. A ridge passes on less.
        ridge = math.sqrt(1 + relative / 12) - 1
        hessian, fisher = (each + ridge * torch.eye(len(each)) for each in (self.hessian, self.fisher))
        return per_channel_tensor(*two_sided_gptq(self.weight, hessian, fisher, relative * self.variance))


class EmbeddingQuantizer:
    """Keeps a table's leading principal components, with a larger step size for a rarer token.

    An error ``e`` in the row of a token costs ``frequency * e @ G @ e``. In coordinates where ``G`` is the identity and
    the table's columns are uncorrelated, errors don't interact, so rounding to nearest is enough. Most of those columns
    are smaller than a step, round to zero, and need not be stored at all.
    """

    def __init__(self, weight: Tensor, fisher: Tensor, counts: Tensor) -> None:
        """``fisher`` is ``G`` at the embeddings, and ``counts`` says how often each row is read."""
        counts = (counts + PSEUDOCOUNT * counts.mean()) ** COUNT_POWER
        self.frequencies = (counts / counts.sum())[:, None]
        self.weight = weight.detach()
        self.centre = (self.weight * self.frequencies).sum(0).half().float()
        self.root = torch.linalg.cholesky(damped(fisher, FISHER_DAMPING))
        self.rows = (self.weight - self.centre) @ self.root
        variances, components = torch.linalg.eigh(self.rows.T @ (self.rows * self.frequencies))
        self.components, self.sensitivity = components.flip(1), float(variances.sum()) / weight.numel()

    def at(self, distortion: float) -> LowRank:
        # A component is kept if the loss that it saves pays for the bits of its row in the basis.
        saved = (self.rows @ self.components).square_().mul_(self.frequencies).sub_(distortion / 2).clamp_(min=0).sum(0)
        rank = max(1, int((saved > _BIT * distortion * _BASIS_BITS * len(self.root)).sum()))
        basis = torch.linalg.solve_triangular(self.root.T, self.components[:, :rank], upper=True).T
        basis_step = basis.abs().max() / (LARGEST_CODE - 3)
        basis = gptq(basis, self.root @ self.root.T, basis_step, largest_code=LARGEST_CODE)
        # The rows are fitted to the basis as it is stored, so that its own rounding costs next to nothing.
        mix = self.rows @ torch.linalg.pinv(basis.float() @ self.root)
        steps = step_sizes(distortion * basis_step**2 / self.frequencies[:, 0], mix)
        codes = torch.hardshrink(mix / steps[:, None], 0.5 + DEAD_ZONE).round().clamp(-LARGEST_CODE, LARGEST_CODE)
        return LowRank(per_channel_tensor(codes.to(torch.int8), steps), basis, self.centre)


def gptq(
    weight: Tensor, covariance: Tensor, step: float | Tensor, dead_zone: float = 0, *, largest_code: int | None = None
) -> Tensor:
    """The int8 codes for an (outputs, inputs) matrix, which stand for ``codes * step``.

    ``covariance`` is that of the inputs, and ``step`` is one number or one for each row. Codes are clipped to
    ``±largest_code`` if that is given. Otherwise they have int8's range, and a step too small for it is refused.
    This checks the arguments, and ``recipes.quantize.gptq`` has the method.
    """
    require_counts(largest_code=largest_code)
    if largest_code is not None and largest_code > _INT8:
        raise InputError(f"largest_code={largest_code} doesn't fit in int8. Pass at most {_INT8}.")
    if weight.ndim != 2 or covariance.shape != (weight.shape[1],) * 2:
        raise InputError(f"A weight of {tuple(weight.shape)} doesn't fit a covariance of {tuple(covariance.shape)}.")
    weight, steps = weight.detach().float(), torch.as_tensor(step, dtype=torch.float32).reshape(-1, 1)
    if len(steps) not in (1, len(weight)) or not (steps > 0).all():
        raise InputError("Pass one positive step, or one for each row of the weight.")
    if not (values := weight / steps).isfinite().all():
        raise InputError("The weight has values that are not finite. Use a checkpoint from before it diverged.")
    if largest_code is None and (values.round().abs() > _INT8).any():
        raise InputError(
            f"This step needs codes up to {float(values.abs().max()):.0f}, and int8 ends at {_INT8}. "
            "Pass a larger step, or largest_code to clip them."
        )
    try:
        return method.gptq(weight, covariance.float(), steps, dead_zone, int(largest_code or _INT8))
    except ValueError as error:
        raise InputError(str(error)) from None


def per_channel_tensor(codes: Tensor, steps: Tensor) -> QuantizedTensor:
    """A per-channel quantized tensor, with each different step size listed once. There may be 256."""
    scale, index = steps.unique(return_inverse=True)
    bits = int(codes.abs().max()).bit_length() + 1
    return QuantizedTensor(codes, scale, torch.zeros_like(scale).int(), codes.shape[1], bits, index.to(torch.uint8))


def assign(module: Any, codes: QuantizedTensor | LowRank) -> None:
    """Set the module's weight to the values of these codes, and attach the codes for ``recipes.save``."""
    module.weight.detach().copy_(codes.dequantize())
    attach_codes(module, "weight", codes)


def _unquantized(model: Any) -> list[nn.Parameter]:
    """The biases, the norms, and the matrices that are too small to be given codes."""
    return [p for p in model.parameters() if p.numel() and (p.ndim <= 1 or len(p) < FEWEST_ROWS)]


def _round_rest_to_float16(model: Any) -> None:
    """Round what has no codes to values that float16 holds, which ``recipes.save`` stores in half the bytes."""
    for parameter in _unquantized(model):
        if parameter.half().isfinite().all():
            parameter.detach().copy_(parameter.half())


def _copy(model: Any) -> Any:
    """Without BERT's own pooler, if this is an embedder, which never reads it."""
    model = copy.deepcopy(model)
    if isinstance(model, Embedder) and find_encoder(model) and hasattr(model.base_model, "pooler"):
        model.base_model.pooler = None
    return model


def _normalised(matrix: Tensor) -> tuple[Tensor, float]:
    """The matrix over the geometric mean of its eigenvalues, and that mean."""
    root, failed = torch.linalg.cholesky_ex(matrix)
    if failed:  # the inputs hardly vary, and what was measured is float32's noise
        matrix = torch.diag(matrix.diagonal().abs() + 1e-20)
        root = matrix.sqrt()
    size = math.exp(2 * float(root.diagonal().log().mean()))
    return matrix / size, size
