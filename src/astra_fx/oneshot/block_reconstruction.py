"""Block reconstruction: tunes a sequential target's weights, on fixed supports, to match its dense output."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from astra_fx._utils.snapshot import TensorSnapshot
from astra_fx.calibration.output_error import compute_relative_squared_errors
from astra_fx.oneshot.masked_adam import MaskedAdam, TrainableParameters, iter_shuffled_indices

LINEAR_LEARNING_RATE, CONVOLUTION_LEARNING_RATE = 1e-2, 6e-3


def reconstruct_block(
    trainable: TrainableParameters, forwards: Sequence[Callable[[], Tensor]], targets: Sequence[Tensor], epochs: int
) -> None:
    """Train ``trainable`` for ``epochs`` passes, so that each of ``forwards`` approximates its entry of ``targets``.

    The parameters are restored if the loss increases or is NaN.
    """
    by_row = all(weight.dim() == 2 for weight in trainable.sparse)

    def compute_loss(index: int) -> Tensor:
        output = forwards[index]()
        return compute_relative_squared_errors(output, targets[index].to(output.device), by_row=by_row).mean()

    def run_backward(index: int, loss_scale: float) -> None:
        if (sample_loss := compute_loss(index)).requires_grad:
            (sample_loss * loss_scale).backward()

    def compute_check_loss() -> float:
        return sum(float(compute_loss(index)) for index in {0, len(forwards) // 2})

    snapshot, initial_loss = TensorSnapshot(trainable), compute_check_loss()
    optimizer = MaskedAdam(
        trainable, LINEAR_LEARNING_RATE if by_row else CONVOLUTION_LEARNING_RATE, epochs * len(forwards)
    )
    with contextlib.suppress(FloatingPointError):
        for index in itertools.islice(iter_shuffled_indices(len(forwards)), optimizer.total_steps):
            optimizer.step(functools.partial(run_backward, index), index)
    if not compute_check_loss() <= initial_loss:
        snapshot.restore_state()
