"""Error metrics between the outputs of two models."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import CallArgs, collect_tensors, get_device, move_to_device
from astra_fx.calibration.batches import has_decoder_inputs

_MASK_THRESHOLD, _MASK_RATIO = -900.0, 30.0
"""A masked entry is below the threshold, and this many times larger in magnitude than the other entries' RMS."""


class ModelOutput(NamedTuple):
    """A model's logits, or else its first floating-point output."""

    values: Tensor
    is_logits: bool


def get_float_tensors(result: Any) -> list[Tensor]:
    """Return the floating-point tensors in a module's ``result``."""
    return [tensor for tensor in collect_tensors(result) if tensor.is_floating_point()]


def compute_model_output(model: nn.Module, run: Callable[..., Any], call: CallArgs) -> ModelOutput:
    """Call ``run`` on a copy of ``call`` on the device of ``model``, and return the output to compare."""
    args, kwargs = move_to_device(call, get_device(model), copy=True)
    if not has_decoder_inputs(model):
        kwargs.pop("labels", None)
    result = run(*args, **kwargs)
    if isinstance(result, Mapping) and "logits" in result:
        return ModelOutput(result["logits"], result["logits"].shape[-1] > 1)
    if isinstance(result, Mapping) and "start_logits" in result:
        return ModelOutput(torch.stack([result["start_logits"], result["end_logits"]], 1), True)
    if not (float_tensors := get_float_tensors(result)):
        raise ValueError(
            f"model: expected an output to compare, got a {type(result).__name__} with no floating-point tensor"
        )
    return ModelOutput(float_tensors[0], False)


def zero_masked_entries(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors with 0 instead of mask values such as -1e4, -1e9 and -inf, which would dominate any norm.

    An entry that only one tensor masks still counts as an error, with the magnitude that it has in the other.
    """
    is_candidate = expected < _MASK_THRESHOLD
    if not is_candidate.any():
        return actual, expected
    others = expected.detach()[~is_candidate & expected.isfinite()].double()
    scale = float(others.square().mean().sqrt()) if others.any() else math.inf
    threshold = max(min(_MASK_THRESHOLD, -_MASK_RATIO * scale), torch.finfo(expected.dtype).min)
    return actual.masked_fill(actual <= threshold, 0), expected.masked_fill(expected <= threshold, 0)


def compute_output_error(actual: Tensor, expected: Tensor) -> float:
    """Return ``|actual - expected| / |expected|`` in the L2 norm, without masked entries.

    It is infinite if the shapes differ, or if the tensors differ at a NaN or an infinity that is not a mask value.
    """
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = zero_masked_entries(actual.double(), expected.double())
    is_ignored = ~expected.isfinite() & torch.isclose(actual, expected, equal_nan=True)
    actual, expected = actual.masked_fill(is_ignored, 0), expected.masked_fill(is_ignored, 0)
    error = float((actual - expected).norm() / expected.norm().clamp_min(1e-6))
    return math.inf if math.isnan(error) else error


def compute_relative_squared_errors(actual: Tensor, target: Tensor, *, by_row: bool) -> Tensor:
    """Return the elementwise squared error of ``actual``, divided by the mean square of ``target``.

    With ``by_row``, the mean is taken per row, which suits outputs that a normalization layer consumes.
    """
    actual, target = zero_masked_entries(actual.float(), target.float())
    mean_square = target.square().mean(-1, keepdim=True) if by_row else target.square().mean()
    return (actual - target).square() / mean_square.clamp_min(mean_square.median() / 4 + 1e-12)


@dataclass(frozen=True)
class OutputComparison:
    """Two outputs of equal shape. The loss is the KL divergence if ``is_logits``, else the relative squared error."""

    actual: Tensor
    target: Tensor
    is_logits: bool

    @classmethod
    def from_outputs(cls, actual: Tensor, target: Tensor, mask: Tensor | None, *, is_logits: bool) -> OutputComparison:
        """Move ``target`` to the device of ``actual``, and drop the positions where ``mask`` is False."""
        if actual.shape != target.shape:
            raise ValueError(
                f"expected equal shapes, but the teacher's output is {list(target.shape)} "
                f"and the model's is {list(actual.shape)}"
            )
        target = target.to(actual.device)
        if mask is not None and mask.shape == actual.shape[:-1] and not mask.all():
            actual, target = (tensor[mask.to(actual.device)] for tensor in (actual, target))
        return cls(torch.atleast_2d(actual), torch.atleast_2d(target), is_logits)

    def compute_losses(self) -> Tensor:
        """Return one loss for each index of the first dimension, which is usually the example index."""
        if self.is_logits:
            actual, target = (logits.float().log_softmax(-1) for logits in (self.actual, self.target))
            losses = (target.exp() * (target - actual)).nan_to_num(0.0).sum(-1, keepdim=True)
            is_masked_row = (self.target.isneginf() & self.actual.isneginf()).all(-1, keepdim=True)
            losses = losses.where(actual.amax(-1, keepdim=True).isfinite() | is_masked_row, math.nan)
        else:
            losses = compute_relative_squared_errors(self.actual, self.target, by_row=False)
        return losses.flatten(1).mean(1)

    def compute_surrogate_loss(self) -> Tensor:
        """Return a scalar with the gradient of the mean loss. For logits, this saves several passes over them."""
        if not self.is_logits:
            return self.compute_losses().mean()
        with torch.no_grad():
            gradient = self.actual.softmax(-1).sub_(self.target.softmax(-1))
            gradient.masked_fill_(self.target.amax(-1, keepdim=True).isneginf(), 0)  # A fully masked row is NaN.
        return _InjectGradient.apply(self.actual, gradient) / self.actual[..., 0].numel()


class _InjectGradient(torch.autograd.Function):
    """Returns 0 in the forward pass, and uses ``gradient`` as the gradient of ``values``."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return values.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return ctx.gradient.mul_(grad_output), None
