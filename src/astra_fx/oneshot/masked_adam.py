"""Adam for weights with a fixed support, used by block reconstruction and by `distill`."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from astra_fx.model import dtensor_utils
from astra_fx.model.process_group import RankGroup
from astra_fx.sparsity.counting import count_nonzeros

TRANSFORM_STEP_SIZE = 0.5
"""A transform's learning rate, relative to that of the weights."""
_FLOAT16_LOSS_SCALE = 2.0**14
"""Initial loss scale for float16 parameters, whose gradients would otherwise underflow."""
_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainableParameters:
    """The parameters to optimize."""

    sparse: Sequence[Tensor]
    """Weights whose zeros are preserved."""
    transforms: Sequence[Tensor] = ()
    others: Sequence[Tensor] = ()

    def __iter__(self) -> Iterator[Tensor]:
        return iter((*self.sparse, *self.transforms, *self.others))


class MaskedAdam:
    """Adam with masked gradients, linear warm-up and linear decay over ``total_steps``.

    ``learning_rate`` is relative to each tensor's mean non-zero magnitude. Sharded and 16-bit parameters are
    trained through float32 master copies. Gradients are averaged over ``rank_group``.
    """

    def __init__(
        self,
        trainable: TrainableParameters,
        learning_rate: float,
        total_steps: int,
        rank_group: RankGroup | None = None,
    ) -> None:
        self.parameters, self.total_steps, self.rank_group = list(trainable), total_steps, rank_group or RankGroup()
        self.masters = [_create_master(parameter) for parameter in self.parameters]
        self.masks = [master.detach() != 0 for master in self.masters[: len(trainable.sparse)]]
        self.transforms = self.masters[len(trainable.sparse) :][: len(trainable.transforms)]
        # A transform row's magnitude is inversely proportional to its input's, so its steps are scaled to match.
        self.row_scales = [transform.detach().abs().mean(2, keepdim=True) for transform in self.transforms]
        self.peak_learning_rates = [learning_rate * step_size for step_size in _compute_step_sizes(trainable)]
        betas = (0.8, 0.95) if total_steps < 100 else (0.9, 0.99)
        self.optimizer = torch.optim.Adam(
            [{"params": [tensor]} for tensor in self.masters], betas=betas, eps=1e-12, fused=True
        )
        self.loss_scale = (
            _FLOAT16_LOSS_SCALE if any(tensor.dtype == torch.float16 for tensor in self.parameters) else 1.0
        )
        self.step_count = 0

    def step(self, backward: Callable[[float], None], batch: Any) -> None:
        """Run one update. ``backward`` is called with the loss scale; ``batch`` identifies the data in errors."""
        while not self._compute_gradients(backward):
            if self.loss_scale <= 1:
                raise FloatingPointError(f"the gradient on batch {batch} holds a NaN or an infinity")
            self.loss_scale /= 4
        schedule_factor = min(
            (self.step_count + 1) / (2 + self.total_steps / 30), 1 - self.step_count / self.total_steps
        )
        for group, peak_learning_rate in zip(self.optimizer.param_groups, self.peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * schedule_factor
        previous_transforms = [transform.detach().clone() for transform in self.transforms]
        self.optimizer.step()
        self.optimizer.zero_grad()
        for transform, previous, row_scales in zip(self.transforms, previous_transforms, self.row_scales, strict=True):
            transform.detach().sub_(previous).mul_(row_scales).add_(previous)
        self._copy_masters_to_parameters()
        self.step_count += 1

    def _compute_gradients(self, backward: Callable[[float], None]) -> bool:
        """Compute the gradients of the master copies, and return whether they are finite on every rank."""
        self.optimizer.zero_grad()
        with torch.enable_grad():
            backward(self.loss_scale)
        gradients = []
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            if master is not parameter and parameter.grad is not None:
                master.grad, parameter.grad = dtensor_utils.to_local(parameter.grad).to(master.dtype), None
            if master.grad is None and self.rank_group.group:  # Another rank may have one.
                master.grad = torch.zeros_like(master)
            if master.grad is not None:
                gradients.append(master.grad if self.loss_scale == 1 else master.grad.div_(self.loss_scale))
        self.rank_group.average_gradients(gradients)
        for master, mask in zip(self.masters, self.masks, strict=False):
            if master.grad is not None:
                master.grad.mul_(mask.view(torch.uint8))
        return not self.rank_group.is_set_on_any_rank(not torch.nn.utils.get_total_norm(gradients).isfinite())

    def _copy_masters_to_parameters(self) -> None:
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            if master is not parameter:
                dtensor_utils.to_local(parameter).copy_(master)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors needed to resume. The keys are stored in checkpoints, and must not change."""
        state = {"done": torch.tensor(self.step_count), "loss_scale": torch.tensor(self.loss_scale)}
        for index, master in enumerate(self.masters):
            master_state = {"values": master, **self.optimizer.state.get(master, {})}
            state |= {f"{index}.{key}": tensor.detach().cpu().contiguous() for key, tensor in master_state.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the optimizer and the parameters from a ``state`` that `state_dict` returned."""
        self.step_count, self.loss_scale = int(state["done"]), float(state["loss_scale"])
        for index, master in enumerate(self.masters):
            master.detach().copy_(state[f"{index}.values"])
            if f"{index}.step" in state:
                moments = {key: torch.empty_like(master).copy_(state[f"{index}.{key}"]) for key in _MOMENT_KEYS}
                self.optimizer.state[master] = {**moments, "step": state[f"{index}.step"].to(master.device, copy=True)}
        self._copy_masters_to_parameters()


def _create_master(parameter: Tensor) -> Tensor:
    if parameter.itemsize > 2 and not dtensor_utils.is_dtensor(parameter):
        return parameter
    return dtensor_utils.to_local(parameter).to(torch.promote_types(parameter.dtype, torch.float32))


def _compute_step_sizes(trainable: TrainableParameters) -> list[float]:
    sparse_sizes, other_sizes = (
        [_compute_mean_magnitude(tensor) for tensor in tensors] for tensors in (trainable.sparse, trainable.others)
    )
    matrix_sizes = sparse_sizes + [
        size for size, tensor in zip(other_sizes, trainable.others, strict=True) if tensor.dim() > 1
    ]
    min_size = sum(matrix_sizes) / len(matrix_sizes)  # For biases, which may be all zero.
    other_sizes = [
        size if tensor.dim() > 1 else max(size, min_size)
        for size, tensor in zip(other_sizes, trainable.others, strict=True)
    ]
    return [*sparse_sizes, *[TRANSFORM_STEP_SIZE] * len(trainable.transforms), *other_sizes]


def _compute_mean_magnitude(parameter: Tensor) -> float:
    """Return the mean absolute value of the non-zeros of ``parameter``, over all its shards."""
    shard = dtensor_utils.to_local(parameter)
    sums = torch.tensor([float(shard.abs().sum(dtype=torch.float32)), count_nonzeros(shard)], device=shard.device)
    total, nonzero_count = dtensor_utils.all_reduce_sum(sums, dtensor_utils.get_shard_group(parameter)).tolist()
    return total / max(1, nonzero_count)


def iter_shuffled_indices(count: int) -> Iterator[int]:
    """Yield the indices in ``range(count)`` indefinitely, reshuffled for each epoch with a fixed seed."""
    order, generator = list(range(count)), random.Random(0)
    while True:
        generator.shuffle(order)
        yield from order
