"""The distillation loop, with validation and rollback."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from astra_fx._utils.model_calls import ProgressCallback
from astra_fx._utils.snapshot import TensorSnapshot
from astra_fx.model.dtensor_utils import to_local
from astra_fx.model.plan import get_plan, set_plan
from astra_fx.model.process_group import RankGroup
from astra_fx.oneshot.masked_adam import MaskedAdam, TrainableParameters
from astra_fx.training.distillation.batches import DistillationBatches
from astra_fx.training.distillation.checkpoints import CheckpointManager
from astra_fx.training.distillation.loss import DistillationLoss
from astra_fx.training.distillation.requantize import requantize_weights

_MIN_STANDARD_ERRORS = 2.0


def _is_significant_improvement(losses_before: Tensor, losses_after: Tensor) -> bool:
    """Return whether the mean loss decreased and the mean relative gain per example is significant.

    The mean loss alone is insufficient, because a few examples dominate it.
    """
    gains = (losses_before - losses_after) / (losses_before + losses_after).clamp_min(1e-30)
    standard_error = gains.std() / math.sqrt(len(gains)) if len(gains) > 1 else 0.0
    return bool(losses_after.mean() < losses_before.mean() and gains.mean() > _MIN_STANDARD_ERRORS * standard_error)


@dataclass(frozen=True)
class DistillationTrainer:
    """Trains ``trainable`` to minimize ``criterion`` on ``batches``."""

    criterion: DistillationLoss
    batches: DistillationBatches
    trainable: TrainableParameters
    total_steps: int
    ranks: RankGroup
    checkpoints: CheckpointManager | None
    progress: ProgressCallback | None
    int8_names: list[str]

    def requantize_student(self) -> None:
        """Quantize the weights in ``int8_names`` again, calibrating on the training batches."""
        calls = list(self.batches.training_calls.values())
        requantize_weights(self.criterion.student, self.int8_names, calls, self.criterion.forward, self.ranks)

    def train_student(self, learning_rate: float, attempt: int = 0, state: dict[str, Tensor] | None = None) -> None:
        """Run the optimizer up to ``total_steps``, resuming from the optimizer ``state`` if there is one."""
        total_steps = self.total_steps
        optimizer = MaskedAdam(self.trainable, learning_rate, total_steps, self.ranks)
        if state:
            optimizer.load_state_dict(state)
        for batch_label, calls in itertools.islice(self.batches.iterate_steps(), optimizer.step_count, total_steps):
            backward = functools.partial(self.criterion.accumulate_gradients, calls, optimizer.step_count / total_steps)
            optimizer.step(backward, batch_label)
            if self.checkpoints:
                self.checkpoints.save_checkpoint_if_due(attempt, optimizer)
            if self.progress:
                self.progress(attempt * total_steps + optimizer.step_count, (attempt + 1) * total_steps)

    def train_with_rollback(self, learning_rates: list[float]) -> bool:
        """Try ``learning_rates`` in order until one lowers the validation loss. Return whether the result was kept."""
        student = self.criterion.student
        modified_parameters = dict.fromkeys([*self.trainable, *map(student.get_parameter, self.int8_names)])
        snapshot = TensorSnapshot(map(to_local, modified_parameters), "cpu")
        losses_before, plan = self._compute_validation_losses(), get_plan(student)
        first_attempt, state = (self.checkpoints and self.checkpoints.load_latest_checkpoint()) or (0, None)
        for attempt in range(first_attempt, len(learning_rates)):
            with contextlib.ExitStack() as rollback:
                rollback.callback(snapshot.restore_state)
                rollback.callback(set_plan, student, plan)
                self.train_student(learning_rates[attempt], attempt, state if attempt == first_attempt else None)
                self.requantize_student()
                losses_after = self._compute_validation_losses()
                if is_improved := _is_significant_improvement(losses_before, losses_after):
                    rollback.pop_all()
            if losses_after.mean() < losses_before.mean():
                break
        if self.checkpoints:
            self.checkpoints.remove_checkpoints()
        return is_improved

    def _compute_validation_losses(self) -> Tensor:
        calls = self.batches.validation_calls
        local_losses = [loss for call in calls for loss in self.criterion.compute_example_losses(call)]
        losses_by_rank = self.ranks.all_gather_object(local_losses)
        return torch.tensor([loss for losses in losses_by_rank for loss in losses], dtype=torch.float64)
