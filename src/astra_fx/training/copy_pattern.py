"""`copy_pattern`: applies a model's sparsity masks to a copy of the model."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import ModuleT
from astra_fx.model.dtensor_utils import to_local
from astra_fx.model.module_swap import register_swap_hooks
from astra_fx.model.plan import set_plan, unwrap_model
from astra_fx.runtime.sparse_module import detach_searches
from astra_fx.verification.model import get_verified_plan


def copy_pattern(source: nn.Module, target: ModuleT) -> ModuleT:
    """Apply the masks and the plan of a sparse model to a copy of it, such as its EMA.

    Args:
        source: The sparse model.
        target: The copy, or an ``AveragedModel`` that wraps it. It is modified in place.

    Returns:
        ``target``.

    Raises:
        ValueError: If ``source`` is not sparse, or ``target`` lacks one of its weights.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> ema = torch.optim.swa_utils.AveragedModel(model)
        >>> _ = astra_fx.prune(model, [x])
        >>> bool(astra_fx.verify(astra_fx.copy_pattern(model, ema)))
        True
    """
    source_model, target_model = unwrap_model(source), unwrap_model(target)
    if isinstance(target_model, torch.optim.swa_utils.AveragedModel):
        target_model = unwrap_model(target_model.module)
    plan = get_verified_plan(source_model, "copy the source's pattern")
    target_parameters: dict[str, Tensor] = dict(target_model.named_parameters())
    for name in plan:
        expected_shape = list(source_model.get_parameter(name).shape)
        actual_shape = list(target_parameters[name].shape) if name in target_parameters else None
        if actual_shape != expected_shape:
            raise ValueError(
                f"target must be a copy of source: expected {name} with shape {expected_shape}, got "
                f"{'no such parameter' if actual_shape is None else actual_shape}"
            )
    for name, weight_plan in plan.items():
        if weight_plan.layout:
            to_local(target_parameters[name]).masked_fill_(to_local(source_model.get_parameter(name)) == 0, 0)
    detach_searches(target_model)
    set_plan(target_model, plan)
    register_swap_hooks(target_model)
    return target
