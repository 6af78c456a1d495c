"""First-order estimates of how much a change of one layer changes the model's output."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astra_fx.calibration.context import Calibration
from astra_fx.calibration.observer import MatmulObserver, Observation
from astra_fx.calibration.output_error import ModelOutput, compute_model_output
from astra_fx.calibration.suspended_forward import annotate_errors
from astra_fx.oneshot.solvers.problem import SENSITIVITY_DAMPING, compute_cholesky
from astra_fx.sparsity.layouts import Axes

_SENSITIVITY_DAMPINGS = (SENSITIVITY_DAMPING, 1.0, 3.0)
_MAX_HELD_OUT_ERROR = 0.6
"""Relative to no weighting. A solver realizes only a part of the predicted gain, and takes four times as long."""
_MAX_CLASS_COUNT = 1024
"""Wider logits are a vocabulary, in which only the errors of likely tokens matter."""


@dataclass(frozen=True)
class GradientRows:
    """Rows of a layer's input, and the gradient of a random projection of the model's output at each."""

    inputs: Tensor
    gradients: Tensor

    def estimate_error(self, matrix_change: Tensor, bias_change: Tensor | float = 0.0) -> float:
        """Return the squared change of the model's output, in a unit that is the same for all layers."""
        return float(((self.inputs @ matrix_change.T + bias_change) * self.gradients).sum(1).square().sum())

    def _get_weighted_gradients(self, indices: Tensor | None) -> Tensor:
        """In their second moment, each row counts by its norm, as in the layer's Hessian."""
        gradients = self.gradients if indices is None else self.gradients[:, indices]
        return gradients * torch.linalg.vector_norm(gradients, dim=1, keepdim=True).clamp_min(1e-30).rsqrt()

    def compute_sensitivity(self, indices: Tensor | None = None) -> Tensor:
        """Return the weighting of each direction of error in the outputs at ``indices``, with a unit mean diagonal."""
        gradients = self._get_weighted_gradients(indices)
        moment = gradients.T @ gradients
        return moment.div_(moment.diagonal().mean().clamp_min(1e-30))

    def compute_validated_sensitivity(self, indices: Tensor | None = None) -> Tensor | None:
        """Return `compute_sensitivity` with the damping that does best on held-out rows. None if it gains too little.

        With many output directions and few examples, a solver would move its error to directions that matter but were
        not sampled. Under a weighting ``G``, the error's covariance is about ``inverse(G) * det(G) ** (1 / size)``.
        """
        gradients = self._get_weighted_gradients(indices)
        energies = gradients.square().mean(0)
        training, held_out = (gradients * (energies + 1e-3 * energies.mean()).clamp_min(1e-30).rsqrt()).tensor_split(2)
        moment, errors = training.T @ training / len(training), {}
        for damping in _SENSITIVITY_DAMPINGS:
            factor = compute_cholesky(moment + damping * torch.eye(len(moment), device=moment.device))
            energy = torch.linalg.solve_triangular(factor, held_out.T, upper=False).square().sum()
            errors[damping] = float(energy * factor.diagonal().log().mean().mul(2).exp())
        damping = min(errors, key=errors.__getitem__)
        if not errors[damping] < _MAX_HELD_OUT_ERROR * float(held_out.square().sum()):
            return None
        sensitivity = self.compute_sensitivity(indices)
        sensitivity.diagonal().mul_((1 + damping) / (1 + SENSITIVITY_DAMPING))  # The solver adds the rest.
        return sensitivity


class LayerCall(NamedTuple):
    """The input rows of one call of a layer, and the gradient at each output row."""

    observation: Observation
    inputs: Tensor
    gradients: Tensor


def iter_layer_calls(calibration: Calibration, axes_by_name: Mapping[str, Axes]) -> Iterator[LayerCall]:
    """Backpropagate once through each sample, and yield the calls that affect its output."""
    model, generator = calibration.model, torch.Generator().manual_seed(0)
    weights = {name: (model.get_parameter(name), axes) for name, axes in axes_by_name.items()}
    observations: dict[str, Observation] = {}
    calls: list[tuple[Observation, Tensor]] = []

    def record_input(observation: Observation) -> None:
        observations[observation.name] = observation._replace(inputs=observation.inputs.detach().clone())

    def record_output(name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if name in observations:
            calls.append((observations.pop(name), output.requires_grad_()))
        return output.clone()  # A later operator may modify it in place.

    for batch, call in calibration.samples:
        calls.clear()
        with contextlib.ExitStack() as hooks, torch.enable_grad():
            for name in axes_by_name:
                layer = model.get_submodule(name.rpartition(".")[0])
                hooks.enter_context(layer.register_forward_hook(functools.partial(record_output, name)))
            with annotate_errors(batch), MatmulObserver(weights, record_input):
                output = compute_model_output(model, calibration.run, call)
            if not (calls and output.values.requires_grad):
                continue
            gradients = torch.autograd.grad(
                output.values, [y for _, y in calls], _create_probe(output, generator), allow_unused=True
            )
        for (observation, _), gradient in zip(calls, gradients, strict=True):
            if gradient is not None and gradient.any():
                axes = axes_by_name[observation.name]
                inputs = torch.cat(list(observation.iter_rows(axes)), 1)[0]
                gradient = (gradient.movedim(1, -1) if axes.is_conv else gradient).reshape(len(inputs), -1)
                yield LayerCall(observation, inputs, gradient.float())


def _create_probe(output: ModelOutput, generator: torch.Generator) -> Tensor:
    """Return a random vector whose covariance is isotropic or, for a vocabulary, the Hessian of the KL loss."""
    values = output.values.detach()
    probe = torch.randn(values.shape, generator=generator).to(values.device)
    if output.is_logits and values.shape[-1] > _MAX_CLASS_COUNT:
        probabilities = values.float().softmax(-1)
        probe *= probabilities.sqrt()
        probe -= probabilities * probe.sum(-1, keepdim=True)
    elif output.is_logits:  # Softmax ignores a shift of all logits.
        probe = F.normalize(probe - probe.mean(-1, keepdim=True), dim=-1)
    else:  # With one score per example, a probe near zero would remove that example.
        probe = probe.sign()
    return probe.to(values.dtype)


def sample_rows(inputs: Tensor, gradients: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw ``count`` rows by squared gradient norm, scaled so that sums of squares stay unbiased."""
    if len(inputs) <= count:
        return inputs, gradients
    energies = gradients.double().square().sum(1).cpu()
    probabilities = energies / energies.sum()
    indices = torch.multinomial(probabilities, count, replacement=True, generator=generator)
    scales = (count * probabilities[indices]).rsqrt().to(gradients)
    return inputs[indices], gradients[indices] * scales[:, None]
