"""`distill`: validates the arguments and sets up the distillation trainer."""

from __future__ import annotations

import contextlib
import math
import operator
import warnings
from typing import Any, Literal

from torch import Tensor, nn

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.model_calls import ModuleT, ProgressCallback, override_config, restrict_gradients, use_eval_mode
from astra_fx.calibration.batches import Forward
from astra_fx.calibration.compute_dtype import upcast_parameters
from astra_fx.model.dtensor_utils import to_local
from astra_fx.model.plan import (
    Plan,
    get_narrowed_names,
    get_plan,
    get_sparse_names,
    is_convolutional,
    set_plan,
    unwrap_model,
)
from astra_fx.model.process_group import RankGroup, reshard_model
from astra_fx.model.rotated import get_transforms
from astra_fx.model.weight_access import check_model_weights
from astra_fx.oneshot.masked_adam import TrainableParameters
from astra_fx.oneshot.resume_cache import ResumeCache, compute_fingerprint
from astra_fx.runtime.sparse_module import get_searches
from astra_fx.training.distillation.batches import DistillationBatches
from astra_fx.training.distillation.checkpoints import CheckpointManager
from astra_fx.training.distillation.loss import DistillationLoss
from astra_fx.training.distillation.requantize import find_int8_weights
from astra_fx.training.distillation.trainer import DistillationTrainer
from astra_fx.training.finalize import finalize
from astra_fx.verification.model import get_verified_plan

ROLLBACK_WARNING = (
    "astra_fx: distillation gave no gain beyond noise on the validation batches, so it is undone. Use more data, more "
    "steps or a lower lr."
)
_RETRY_LR_DIVISOR = 5
"""If the default learning rate increases the loss, as on T5, the run is repeated with the rate divided by this."""
_LOW_LR_DIVISOR = 3
"""For a convolutional model, and for one that starts close to its teacher: the noise of the full rate would cancel
the gain."""


def distill(
    model: ModuleT,
    teacher: nn.Module,
    data: Any,
    *,
    steps: int,
    lr: float | None = None,
    loss: Literal["kl", "mse"] | None = None,
    forward: Forward | None = None,
    journal: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> ModuleT:
    """Train the model to match the teacher's outputs, and finalize it.

    A pruned model keeps its support, and is restored unless the validation loss improves significantly. A model with
    an active `sparsify` search continues that search. Under torchrun, every rank passes its model, in DDP or after
    ``fully_shard``, and its local batches. Weights that are in int8 are quantized again after training.

    Args:
        model: The pruned model. It is modified in place.
        teacher: The dense model: a deep copy from before pruning. It is not modified.
        data: Batches as for `prune`, repeated if there are too few. Up to a fifth of them are held out for
            validation; a single batch is split by examples.
        steps: The number of optimizer steps. Each uses one batch, or several if they are very small.
        lr: Adam's peak learning rate, relative to each tensor's typical magnitude. The default depends on the
            layers' width, and is lower for a rotated or a convolutional model.
        loss: By default ``"kl"`` for outputs that are named ``logits``, and ``"mse"`` for any others.
        forward: How to call a model on a batch, as for `prune`.
        journal: A directory for checkpoints. After an interruption, the same call resumes from them.
        progress: Called with the number of completed steps and the total number of steps.

    Returns:
        ``model``.

    Raises:
        ValueError: If the model is not sparse, shares weights with the teacher, or has outputs of another shape;
            or if ``data`` is a single batch that cannot be split.
        FloatingPointError: If a gradient contains a NaN or an infinity.

    Example:
        >>> import copy
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> teacher = copy.deepcopy(model)
        >>> _ = astra_fx.prune(model, [x], method="magnitude")
        >>> before = (model(x) - teacher(x)).norm()
        >>> model = astra_fx.distill(model, teacher, [x], steps=40)
        >>> bool((model(x) - teacher(x)).norm() < before)
        True
    """
    student, teacher = unwrap_model(model), unwrap_model(teacher)
    if operator.index(steps) < 1:
        raise ValueError(f"steps: expected at least 1, got {steps}")
    if loss not in (None, "kl", "mse"):
        raise ValueError(f"loss: expected 'kl', 'mse' or None, got {loss!r}")
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr: expected a positive finite rate, relative to each tensor's typical magnitude, got {lr}")
    reshard_model(student)
    reshard_model(teacher)
    searches, ranks = get_searches(student), RankGroup.from_model(model)
    if searches and (journal is not None or ranks.is_sharded):
        raise ValueError(
            "distill supports neither journal= nor sharding during a search: prune or finalize model first"
        )
    plan = get_plan(student) if searches else get_verified_plan(student, "distill")
    check_model_weights(student, plan)
    trainable = _select_trainable_parameters(student, teacher, plan)
    int8_names = find_int8_weights(student, plan)
    learning_rate = lr or compute_default_lr(student, plan, steps, is_close_to_teacher=bool(trainable.transforms))
    if searches:
        trainable = TrainableParameters((), trainable.transforms, [*trainable.sparse, *trainable.others])
    with contextlib.ExitStack() as stack:
        for network in (student, teacher):
            stack.enter_context(use_eval_mode(network))
            stack.enter_context(override_config(network, "use_cache", False))
        stack.enter_context(restrict_gradients(student, trainable))
        criterion = DistillationLoss(student, teacher, _get_trained_names(plan), loss, forward)
        batches = DistillationBatches.from_data(criterion, data, steps, ranks, with_validation=not searches)
        checkpoints = None
        if journal is not None:
            state = [[*network.parameters(), *network.buffers()] for network in (student, teacher)]
            # The outputs make the fingerprint depend on ``forward``.
            outputs = criterion.compute_outputs(next(iter(batches.training_calls.values())))
            fingerprint = compute_fingerprint(steps, lr, loss, batches, state, outputs)
            checkpoints = CheckpointManager(ResumeCache(journal, fingerprint), ranks)
        trainer = DistillationTrainer(criterion, batches, trainable, steps, ranks, checkpoints, progress, int8_names)
        if searches:
            for search in searches:
                search.set_steps(search.state.step_count + steps)
            with upcast_parameters(list(trainable)):  # A search needs the parameters themselves, not master copies.
                trainer.train_student(learning_rate)
        elif not trainer.train_with_rollback([lr] if lr else [learning_rate, learning_rate / _RETRY_LR_DIVISOR]):
            warnings.warn(ROLLBACK_WARNING, stacklevel=2)
    if searches:
        set_plan(student, plan)
        finalize(model)
        trainer.requantize_student()
        return model
    set_plan(student, plan | get_plan(student))
    return finalize(model)


def _get_trained_names(plan: Plan) -> list[str]:
    """Return the names of the sparse and the narrowed weights."""
    return list(dict.fromkeys([*get_sparse_names(plan), *get_narrowed_names(plan)]))


def _select_trainable_parameters(student: nn.Module, teacher: nn.Module, plan: Plan) -> TrainableParameters:
    """Return the pruned weights, the rotations, and the trainable vectors that ``teacher`` does not share."""

    def get_address(parameter: Tensor) -> int:
        return to_local(parameter).data_ptr()

    sparse_weights = [student.get_parameter(name) for name in _get_trained_names(plan)]
    teacher_addresses = {get_address(parameter) for parameter in teacher.parameters()} - {0}
    if any(get_address(weight) in teacher_addresses for weight in sparse_weights):
        raise ValueError("teacher shares its weights with model: pass a copy.deepcopy from before pruning")
    vectors = [
        parameter
        for parameter in student.parameters()
        if parameter.dim() < 2 and parameter.requires_grad and get_address(parameter) not in teacher_addresses
    ]
    return TrainableParameters(sparse_weights, get_transforms(student), vectors)


def compute_default_lr(student: nn.Module, plan: Plan, steps: int, *, is_close_to_teacher: bool) -> float:
    """Return a learning rate that is higher for narrow layers, and lower if ``steps`` is too small for a warmup."""
    names = _get_trained_names(plan)
    width = math.sqrt(sum(student.get_parameter(name).numel() for name in names) / len(names))
    learning_rate = min(0.02, max(0.001, 1.5 / width)) * min(1.0, steps / 40)
    return learning_rate / _LOW_LR_DIVISOR if is_close_to_teacher or is_convolutional(plan) else learning_rate
