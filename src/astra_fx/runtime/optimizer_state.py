"""Access to an optimizer's gradient average ``g`` and curvature ``D``, where an update is ``lr * g / D``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from astra_fx.model.dtensor_utils import to_local
from astra_fx.runtime import compiler, step
from astra_fx.runtime.parameter_handle import ParameterHandle

ParamGroup = dict[str, Any]
DEFAULT_RHO = 0.9
"""The decay of the gradient average, for optimizers that have no momentum buffer."""
_scalar_cache = WeakIdKeyDictionary()
"""Maps a scalar device tensor to its version counter and its value when it was last read."""


class Moments(NamedTuple):
    """``g = gradient_scale * average`` and ``D = scale * sqrt(second_moment) + floor``."""

    average: Tensor
    gradient_scale: float = 1.0
    second_moment: Tensor | None = None
    scale: float = 0.0
    floor: float = 1.0
    decay: float = 0.0
    """Weight decay that bypasses the gradient."""

    def compute_curvature(self) -> Tensor:
        """Return ``D``."""
        scalars = compiler.get_scalar_tensor(self.average.device, step.CurvatureScalars(self.scale, self.floor))
        return step.compute_curvature(self.second_moment, scalars)


def read_scalar(scalar: float | Tensor) -> float:
    """Return ``scalar`` as a float. A device tensor is read, which synchronizes, only if its version has changed."""
    if not isinstance(scalar, Tensor) or scalar.is_cpu:
        return float(scalar)
    version, value = _scalar_cache.get(scalar, (None, 0.0))
    if version != scalar._version:
        cache_scalar(scalar, value := float(scalar))
    return value


def cache_scalar(scalar: Tensor, value: float) -> None:
    """Record ``value`` as the current value of ``scalar``."""
    _scalar_cache[scalar] = (scalar._version, value)


def predict_step_counters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> list[tuple[Tensor, float]]:
    """Return each device counter that Adam's next step increments, with its value after that step."""
    if not isinstance(optimizer, torch.optim.Adam):
        return []
    counters = (
        optimizer.state.get(param, {}).get("step")
        for param in parameters
        if not param.is_cpu and param.grad is not None
    )
    return [
        (counter, read_scalar(counter) + 1)
        for counter in counters
        if isinstance(counter, Tensor) and not counter.is_cpu
    ]


def get_learning_rate(group: ParamGroup) -> float:
    """Return the learning rate of ``group``, or 1 for optimizers that have no ``lr``."""
    rate = group.get("lr")
    if type(rate) is float:
        return rate
    return 1.0 if rate is None else read_scalar(rate)


def get_groups_by_param_id(optimizer: Optimizer) -> dict[int, ParamGroup]:
    """Return the parameter group of each parameter of ``optimizer``, keyed by ``id(parameter)``."""
    return {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}


class OptimizerReader:
    """Supports any optimizer by averaging the updates that it applies.

    That average replaces ``g / D``, which is all that the step needs to keep a weight at zero. It costs a copy of
    the weight during each update, and ranks by magnitude alone.
    """

    elementwise = False
    """Whether each element's update is known to depend only on that element's gradient."""

    def __init__(self, optimizer: Optimizer, rho: float | None) -> None:
        self.state = optimizer.state
        self.rho = rho
        self.grad_scale = getattr(optimizer, "grad_scale", None)
        """The scale of a GradScaler, which a fused optimizer removes from the gradients only during its step."""

    def compute_gradient(self, raw_gradient: Tensor, values: Tensor, group: ParamGroup) -> Tensor:
        """Return the gradient that the optimizer's next step uses, from ``raw_gradient`` at ``values``."""
        gradient = raw_gradient if self.grad_scale is None else raw_gradient / self.grad_scale
        gradient = -gradient if group.get("maximize") else gradient
        if self.elementwise and group["weight_decay"] and not group.get("decoupled_weight_decay"):
            return gradient + group["weight_decay"] * values
        return gradient

    def pre_step(self, weight: ParameterHandle, group: ParamGroup) -> None:
        """Called when the gradient of ``weight`` is ready, before the update."""
        weight.get_state_tensor("average")  # A checkpoint has the same keys from the first step on.
        weight.state["previous"] = weight.values.clone()

    def post_step(self, weight: ParameterHandle, group: ParamGroup) -> None:
        """Called after each update of ``weight``."""
        if (previous := weight.state.pop("previous", None)) is not None:
            self._update_average(weight, previous.float().sub_(weight.values).div_(get_learning_rate(group)))

    def get_moments(self, weight: ParameterHandle, group: ParamGroup) -> Moments | None:
        """Return the moments of ``weight``, or None if the optimizer has not updated it yet."""
        return Moments(weight.get_state_tensor("average"))

    def _update_average(self, weight: ParameterHandle, value: Tensor) -> None:
        weight.get_state_tensor("average").lerp_(value.float(), 1 - (DEFAULT_RHO if self.rho is None else self.rho))


class _ElementwiseReader(OptimizerReader):
    """Uses the optimizer's momentum as ``g``, unless it has no momentum or ``rho`` is set."""

    elementwise = True

    def pre_step(self, weight: ParameterHandle, group: ParamGroup) -> None:
        # Read the gradient before the step: Nesterov SGD with foreach adds its momentum to the gradient in place.
        if self._needs_average(group):
            weight.get_state_tensor("average")
            if weight.parameter.grad is not None and get_learning_rate(group):
                self._update_average(
                    weight, self.compute_gradient(to_local(weight.parameter.grad), weight.values, group)
                )

    def post_step(self, weight: ParameterHandle, group: ParamGroup) -> None:
        pass

    def _needs_average(self, group: ParamGroup) -> bool:
        return self.rho is not None or group.get("momentum") == 0


class _SgdReader(_ElementwiseReader):
    def get_moments(self, weight: ParameterHandle, group: ParamGroup) -> Moments | None:
        curvature = (1 - group["momentum"]) / (1 - group["dampening"]) if group["momentum"] else 1.0
        if self._needs_average(group):
            return Moments(weight.get_state_tensor("average"), floor=curvature)
        buffer = self.state.get(weight.parameter, {}).get("momentum_buffer")
        return None if buffer is None else Moments(to_local(buffer), gradient_scale=curvature, floor=curvature)


class _AdamReader(_ElementwiseReader):
    def get_moments(self, weight: ParameterHandle, group: ParamGroup) -> Moments | None:
        state = self.state.get(weight.parameter)
        if not state or not (step_count := read_scalar(state["step"])):
            return None
        bias_correction1, bias_correction2 = (1 - read_scalar(beta) ** step_count for beta in group["betas"])
        needs_average = self._needs_average(group)
        return Moments(
            average=weight.get_state_tensor("average") if needs_average else to_local(state["exp_avg"]),
            gradient_scale=1.0 if needs_average else 1 / bias_correction1,
            second_moment=to_local(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]),
            scale=bias_correction2**-0.5,
            floor=max(group["eps"], 1e-30),
            decay=float(group["weight_decay"]) if group.get("decoupled_weight_decay") else 0.0,
        )


def has_gradient_average(optimizer: Optimizer, rho: float | None) -> bool:
    """Return whether the reader's ``pre_step`` and ``post_step`` are known no-ops, which a step can skip."""
    return rho is None and isinstance(optimizer, torch.optim.Adam)


def create_reader(optimizer: Optimizer, rho: float | None) -> OptimizerReader:
    """Return the most specific reader that supports ``optimizer``."""
    if isinstance(optimizer, torch.optim.Adam):
        return _AdamReader(optimizer, rho)
    if isinstance(optimizer, torch.optim.SGD) and all(group["momentum"] < 1 for group in optimizer.param_groups):
        return _SgdReader(optimizer, rho)
    return OptimizerReader(optimizer, rho)


def adjust_optimizer_state(optimizer: Optimizer, parameter: Tensor, previous_values: Tensor) -> None:
    """Adjust the state of ``optimizer`` after ``parameter`` was overwritten. It contained ``previous_values``.

    Momentum refers to the previous values, so it is reset. A copy of the weight, as in schedule-free optimizers
    and Lookahead, would restore them, so it is shifted by the same difference. Second moments are scales, and are
    unchanged.
    """
    state = getattr(optimizer, "optim", optimizer).state.get(parameter, {})  # ZeRO wraps an inner optimizer.
    for key, state_tensor in state.items():
        if not (
            isinstance(state_tensor, Tensor)
            and state_tensor.shape == parameter.shape
            and state_tensor.is_floating_point()
        ):
            continue
        if key in ("exp_avg", "momentum_buffer"):
            state_tensor.zero_()
        elif (
            type(state_tensor) is Tensor
            and (state_tensor - previous_values.to(state_tensor)).norm() < 0.5 * previous_values.norm()
        ):
            state_tensor.add_(parameter.detach().to(state_tensor) - previous_values.to(state_tensor))
