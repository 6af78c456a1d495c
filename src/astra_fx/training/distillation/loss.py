"""The distillation loss: on the teacher's output, and also on its hidden states if that output is small."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import CallArgs
from astra_fx.calibration.batches import Forward, bind_mask_arguments, create_runner, get_output_mask
from astra_fx.calibration.compute_dtype import create_autocast
from astra_fx.calibration.output_error import (
    ModelOutput,
    OutputComparison,
    compute_model_output,
    compute_relative_squared_errors,
    get_float_tensors,
)
from astra_fx.model.process_group import reshard_model
from astra_fx.training.distillation.attention import UnfusedAttention

HIDDEN_LOSS_WEIGHT = 2.0
"""The coefficient of the hidden states' mean relative error. It decays linearly to zero over the run."""


class _Activations(NamedTuple):
    output: ModelOutput
    hidden_states: list[Tensor]
    mask: Tensor | None
    """True at the output positions that are not padding."""


class DistillationLoss:
    """Compares the activations of ``student`` with those of ``teacher``."""

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        sparse_names: Iterable[str],
        loss_type: str | None,
        forward: Forward | None,
    ) -> None:
        self.student, self.teacher, self.loss_type, self.forward = student, teacher, loss_type, forward
        self.autocasts = {network: create_autocast(network) for network in (student, teacher)}
        matches = (re.match(r"(.*?\.)??\d+(?=\.)", name) for name in sparse_names)
        teacher_modules = dict(teacher.named_modules())
        self.block_paths = list(dict.fromkeys(match[0] for match in matches if match and match[0] in teacher_modules))
        """The outermost numbered modules, whose outputs are the hidden states."""

    def inspect_outputs(self, call: CallArgs) -> int:
        """Disable the hidden-state loss if the output for ``call`` is large. Return the output's row count."""
        with torch.no_grad():
            output, hidden_states, mask = self._run_network(self.teacher, call, self.block_paths)
        if not hidden_states or output.values.numel() >= hidden_states[-1].numel():
            self.block_paths = []
        return OutputComparison.from_outputs(output.values, output.values, mask, is_logits=False).actual[..., 0].numel()

    def _run_network(self, network: nn.Module, call: CallArgs, block_paths: Sequence[str]) -> _Activations:
        hidden_states: list[Tensor] = []
        model_calls: list[CallArgs] = []

        def record_hidden_state(module: nn.Module, args: Any, result: Any) -> None:
            # Cloned because a later operator may modify the tensor in place.
            hidden_states.extend(tensor.clone() for tensor in get_float_tensors(result)[:1])

        with contextlib.ExitStack() as hooks, self.autocasts[network], UnfusedAttention():
            hooks.enter_context(
                network.register_forward_pre_hook(lambda _, *arguments: model_calls.append(arguments), with_kwargs=True)
            )
            for path in block_paths:
                hooks.enter_context(network.get_submodule(path).register_forward_hook(record_hidden_state))
            output = compute_model_output(network, create_runner(network, self.forward), call)
        if not torch.is_grad_enabled():
            reshard_model(network)
        # If ``forward`` calls the model several times, no single mask is known to describe its result.
        model_call = bind_mask_arguments(network, model_calls[0]) if len(model_calls) == 1 else call
        return _Activations(output, hidden_states, get_output_mask(self.student, model_call))

    def _compare_activations(
        self, call: CallArgs, block_paths: Sequence[str]
    ) -> tuple[OutputComparison, list[OutputComparison]]:
        with torch.no_grad():
            target, teacher_states, _ = self._run_network(self.teacher, call, block_paths)
        actual, student_states, mask = self._run_network(self.student, call, block_paths)
        is_logits = self.loss_type == "kl" or (not self.loss_type and actual.is_logits)
        pairs = [pair for pair in zip(student_states, teacher_states, strict=False) if pair[0].shape == pair[1].shape]
        outputs = OutputComparison.from_outputs(actual.values, target.values, mask, is_logits=is_logits)
        return outputs, [OutputComparison.from_outputs(*pair, mask, is_logits=False) for pair in pairs]

    @torch.no_grad()
    def compute_outputs(self, call: CallArgs) -> list[Tensor]:
        """Return the student's and the teacher's output for ``call``."""
        return [self._run_network(network, call, ()).output.values for network in (self.student, self.teacher)]

    @torch.no_grad()
    def compute_example_losses(self, call: CallArgs) -> list[float]:
        """Return the output loss of each example in ``call``, without the hidden-state term."""
        return self._compare_activations(call, ())[0].compute_losses().tolist()

    def accumulate_gradients(self, calls: Sequence[CallArgs], progress: float, scale: float) -> None:
        """Backpropagate ``scale`` times the mean loss of ``calls``. ``progress`` goes from 0 to 1 over the run."""
        for call in calls:
            outputs, hidden_states = self._compare_activations(call, self.block_paths)
            loss = outputs.compute_surrogate_loss()
            for state in hidden_states:
                errors = compute_relative_squared_errors(state.actual, state.target, by_row=state.actual.dim() <= 3)
                loss = loss + HIDDEN_LOSS_WEIGHT * (1 - progress) / len(hidden_states) * errors.mean()
            (loss * (scale / len(calls))).backward()
