"""`sparsify`: the entry point for sparse training."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from astra_fx._utils.model_calls import ModuleT, get_device, move_to_device, to_call_args
from astra_fx.calibration.context import Calibration
from astra_fx.model.plan import Plan, get_plan, get_sparse_names, get_trace_status, set_trace_status, unwrap_model
from astra_fx.model.weight_access import check_model_weights, get_weight_values
from astra_fx.oneshot.prune import PruneConfig, run_pruning
from astra_fx.passes.capture import capture_graph
from astra_fx.passes.functional_to_module import convert_functional_nodes
from astra_fx.planning.resolve import check_plan_not_empty, get_existing_plan, merge_plans, resolve_plan
from astra_fx.planning.rules import UNKNOWN_AXES
from astra_fx.planning.selection import Selection, Selectors
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.runtime.astra import AstraSearch
from astra_fx.runtime.baselines import AspSearch, FixedMaskSearch, GmpSearch, IhtSearch, SrSteSearch
from astra_fx.runtime.optimizer_state import get_groups_by_param_id
from astra_fx.runtime.schedule import Settings
from astra_fx.runtime.sparse_module import add_step_callback, get_searches, prepend_hook, remove_hooks
from astra_fx.runtime.state_dict_hooks import register_state_dict_hooks
from astra_fx.training.attach import SearchConfig, attach_searches
from astra_fx.training.controller import SparseTrainingController
from astra_fx.training.lazy_trace import LazyTraceHook
from astra_fx.training.peft_checkpoint import enable_base_saving
from astra_fx.verification.model import verify_model
from astra_fx.verification.result import verify_by_plan

MAX_FIXED_MASK_STEPS = 500
"""In a run of up to this many steps, keeping the one-shot support gives a lower loss than searching from it."""
SEARCH_CLASSES = {
    search_class.method: search_class
    for search_class in (AstraSearch, AspSearch, SrSteSearch, GmpSearch, IhtSearch, FixedMaskSearch)
}


def sparsify(
    model: ModuleT,
    pattern: Any = None,
    *,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    data: Any = None,
    pretrained: bool | None = None,
    method: str = "astra",
    include: Selectors = None,
    exclude: Selectors = None,
    example_inputs: Any = None,
    forward: Any = None,
    **settings: Any,
) -> ModuleT:
    """Make the model's weights converge to a sparsity pattern during training.

    Args:
        model: Any module. It is modified in place, and keeps its class and its ``state_dict`` keys.
        pattern: A name such as ``"2:4"``, a `Pattern`, a sparsekit spec, or a mapping from selectors to those.
            Defaults to the model's existing plan, or to 2:4 if it has none.
        optimizer: Validated against the selected weights. The search attaches to any optimizer that updates them.
        steps: The total number of optimizer steps. The pattern is exact and frozen well before the last step.
        data: Calibration batches, as for `prune`. The search starts from the one-shot solution.
        pretrained: Without ``data``, whether to prune in one shot on the first training batches instead of
            searching. By default this is inferred from each weight's values.
        method: ``"astra"``, a baseline (``"asp"``, ``"srste"``, ``"gmp"``, ``"iht"``), or ``"fixed"`` to
            keep the zeros of a model that is already sparse.
        include: Globs on module or parameter names. Only the layers that match are selected.
        exclude: Globs for layers that stay dense.
        example_inputs: A batch to trace immediately. By default the model's first batch is traced.
        forward: How to call the model on a batch of ``data``, as for `prune`.
        settings: The fields of `astra_fx.runtime.Settings`.

    Returns:
        ``model``.

    Raises:
        ValueError: If no weight is selected, a weight has no usable values, or an argument is out of range.
        TypeError: For an unknown keyword.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> model = astra_fx.sparsify(model, steps=100)
        >>> optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     model(x).square().mean().backward()
        ...     optimizer.step()
        >>> astra_fx.verify(model)
        1 weights are 2:4; 1 are dense
    """
    unwrapped = unwrap_model(model)
    if method not in SEARCH_CLASSES:
        raise ValueError(f"unknown method {method!r}: expected one of {', '.join(SEARCH_CLASSES)}")
    if steps is not None and (steps := operator.index(steps)) < 1:
        raise ValueError(f"steps: expected a positive total number of optimizer steps, got {steps}")
    if unknown_keywords := settings.keys() - {field.name for field in dataclasses.fields(Settings)}:
        raise TypeError(f"sparsify got an unexpected keyword {min(unknown_keywords)!r}")
    if pretrained and method != "astra":
        raise ValueError(f"pretrained=True requires method='astra' for its one-shot start, got method={method!r}")
    config = SearchConfig(SEARCH_CLASSES[method], Settings(**settings), steps)
    check_model_weights(unwrapped)
    selection = Selection.from_arguments(unwrapped, pattern, include, exclude)
    convert_functional_nodes(unwrapped)
    new_plan, trace_status = _create_plan(
        unwrapped, selection, example_inputs, from_zeros=method == "fixed" and data is None
    )
    plan = merge_plans(unwrapped, selection, new_plan)
    previous_plan = {name: entry for name, entry in plan.items() if entry is not new_plan.get(name)}
    pending_names = [name for name, entry in plan.items() if entry.skip_reason == UNKNOWN_AXES and not trace_status]
    if not pending_names:
        check_plan_not_empty(plan)
    check_model_weights(unwrapped, plan)
    if optimizer is not None:
        optimizer = _validate_optimizer(optimizer, unwrapped, get_sparse_names(plan) + pending_names)
    if data is not None:
        run_pruning(PruneConfig(selection=selection), Calibration.from_data(unwrapped, data, forward))
        plan, trace_status = get_plan(unwrapped), "traced"
        config, pretrained = _adapt_config_to_one_shot(config), False
    if method != "astra" or pretrained is False:
        _check_lora_bases_sparse(unwrapped, plan)
    remove_hooks(unwrapped)
    attach_searches(unwrapped, plan, config)
    enable_base_saving(unwrapped)
    if trace_status:
        set_trace_status(unwrapped, trace_status)
    else:
        trace_hook = LazyTraceHook(unwrapped, selection, config, previous_plan)
        prepend_hook(unwrapped, trace_hook)
        add_step_callback(unwrapped, trace_hook)
    add_step_callback(unwrapped, SparseTrainingController(unwrapped, config, pretrained))
    if optimizer is not None:
        register_state_dict_hooks(optimizer)
    return model


def _create_plan(
    model: nn.Module, selection: Selection, example_inputs: Any, *, from_zeros: bool
) -> tuple[Plan, str | None]:
    """Return the plan and its trace status, which is None if the first batch still has to be traced."""
    if (from_zeros or not get_searches(model)) and (plan := get_existing_plan(model, selection)):
        if from_zeros:
            verify_model(model).raise_if_failed("train with method='fixed'")
        return plan, get_trace_status(model) or "kept from before"
    captured = None
    if example_inputs is not None:
        captured = capture_graph(model, move_to_device(to_call_args(example_inputs), get_device(model)))
    plan = resolve_plan(model, selection, analyze_weights(model, captured), from_zeros=from_zeros)
    if not from_zeros:
        return plan, "traced" if captured else None
    if not (result := verify_by_plan(plan, functools.partial(get_weight_values, model))):
        raise ValueError(f"method='fixed' keeps the zeros of a sparse model, so load its weights first: {result!r}")
    return plan, "by the weights' zeros"


def _validate_optimizer(optimizer: Any, model: nn.Module, names: list[str]) -> Optimizer:
    """Return the unwrapped ``optimizer``, after checking that it updates at least one weight in ``names``."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's and Lightning's wrappers.
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer: expected a torch.optim.Optimizer, got {type(optimizer).__name__}")
    groups_by_param_id = get_groups_by_param_id(optimizer)
    if not any(id(model.get_parameter(name)) in groups_by_param_id or ".base_layer." in name for name in names):
        raise ValueError(
            "optimizer contains none of the selected weights. Was it created for another copy of the model, or "
            "before the model was sharded?"
        )
    return optimizer


def _check_lora_bases_sparse(model: nn.Module, plan: Plan) -> None:
    """Reject a dense LoRA base weight: it is never updated, so only one-shot pruning can make it sparse."""
    base_plan = {
        name: entry
        for name, entry in plan.items()
        if ".base_layer." in name and not model.get_parameter(name).requires_grad
    }
    if failures := verify_by_plan(base_plan, functools.partial(get_weight_values, model)).failures:
        raise ValueError(
            f"{min(failures)} is dense and frozen under a LoRA adapter, so no search can make it sparse: omit "
            "method= and pretrained=, or prune the model first"
        )


def _adapt_config_to_one_shot(config: SearchConfig) -> SearchConfig:
    """Return the configuration for training a model that `prune` has just pruned."""
    settings = config.settings
    is_short_run = 0 < (config.total_steps or 0) <= MAX_FIXED_MASK_STEPS
    keeps_support = config.search_class is AstraSearch and not settings.is_tuned and is_short_run
    if settings.warmup == Settings.warmup:
        settings = dataclasses.replace(settings, warmup=0.0)
    return SearchConfig(FixedMaskSearch if keeps_support else config.search_class, settings, config.total_steps)
