"""`finalize`: applies the final masks and detaches the searches."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from astra_fx._utils.model_calls import ModuleT
from astra_fx.calibration.context import Calibration
from astra_fx.model.plan import Plan, get_plan, get_sparse_names, set_plan, unwrap_model
from astra_fx.model.weight_access import check_model_weights
from astra_fx.oneshot.prune import solve_weights
from astra_fx.runtime.parameter_handle import ParameterHandle
from astra_fx.runtime.search import Search
from astra_fx.runtime.sparse_module import detach_searches, get_searches_by_name
from astra_fx.verification.result import verify_by_plan

NEVER_UPDATED_REASON = "no optimizer ever updated it"


class NotConverged(RuntimeError):
    """The search has not converged, so applying its masks would degrade the model."""


def finalize(model: ModuleT, data: Any = None, *, forward: Any = None) -> ModuleT:
    """End the search: apply the masks exactly and restore the original module classes.

    Args:
        model: A model that has a plan from `sparsify` or `prune`. It is modified in place.
        data: Calibration batches, as for `prune`. If provided, a least-squares refit compensates for the pruned
            weights. Otherwise a mask is applied only if its search has converged.
        forward: How to call the model on a batch of ``data``, as for `prune`.

    Returns:
        ``model``.

    Raises:
        NotConverged: If a search has not converged and ``data`` is None. The model is then unchanged.
        ValueError: If the model has no plan, or a weight contains a NaN.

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
        >>> type(astra_fx.finalize(model)[0]).__name__
        'Linear'
    """
    unwrapped_model = unwrap_model(model)
    plan, searches_by_name = get_plan(unwrapped_model), get_searches_by_name(unwrapped_model)
    if not plan:
        raise ValueError("this model has no plan: call sparsify or prune first")
    check_model_weights(unwrapped_model)
    with torch.no_grad():
        searches = list(dict.fromkeys(searches_by_name.values()))
        dense_searches = [search for search in searches if not search.weights.is_exactly_sparse()]
        dense_plan = {name: plan[name] for name, search in searches_by_name.items() if search in dense_searches}
        check_model_weights(unwrapped_model, dense_plan)
        trained_searches = {search for search in searches if search.state.update_count or search.state.frozen}
        for search in searches:
            search.restart_if_modified()
        converged_masks = {search: masks for search in dense_searches if (masks := search.find_converged_mask())}
        unconverged = [search for search in dense_searches if search not in converged_masks]
        # An unused branch or a frozen layer must not prevent the other weights from being finalized.
        has_finished_search = len(unconverged) < len(searches)
        untrained = [search for search in unconverged if has_finished_search and search not in trained_searches]
        if data is None and len(untrained) < len(unconverged):
            raise NotConverged(_format_convergence_error([search for search in unconverged if search not in untrained]))
        stats = {search: search.get_stats() for search in searches}
        plan |= {name: plan[name].with_stats(stats[search]) for name, search in searches_by_name.items()}
        weight_masks = [
            pair for search, masks in converged_masks.items() for pair in zip(search.weights, masks, strict=True)
        ]
        if data is not None:
            plan = _refit_weights(Calibration.from_data(unwrapped_model, data, forward), plan, weight_masks)
        else:
            for weight, mask in weight_masks:
                weight.values.mul_(mask)
            for weight in (weight for search in searches for weight in search.weights):
                weight.values.add_(0.0)  # Converts -0.0 to +0.0.
            untrained_names = [name for name, search in searches_by_name.items() if search in untrained]
            for name in untrained_names:
                plan[name] = dataclasses.replace(plan[name], layout=None, skip_reason=NEVER_UPDATED_REASON)
            if untrained_names:
                warnings.warn(
                    f"astra_fx left {', '.join(untrained_names)} dense: {NEVER_UPDATED_REASON}.", stacklevel=2
                )
    detach_searches(unwrapped_model)
    set_plan(unwrapped_model, plan)
    return model


def _refit_weights(calibration: Calibration, plan: Plan, weight_masks: list[tuple[ParameterHandle, Tensor]]) -> Plan:
    """Refit the weights in ``weight_masks`` on their masks, and prune the other dense weights in one shot."""
    model, captured = calibration.model, calibration.capture_graph()
    verified_names = verify_by_plan(plan, model.get_parameter).sparse
    names = [name for name in get_sparse_names(plan) if name not in verified_names]
    names_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
    masks = {names_by_id[id(weight.parameter)]: mask for weight, mask in weight_masks}
    return solve_weights(calibration, captured, plan, names, masks=masks, tune=0)


def _format_convergence_error(searches: list[Search]) -> str:
    ratios = {search: search.weights.compute_pruned_norm_ratio(search.compute_support()) for search in searches}
    worst_search = max(ratios, key=ratios.__getitem__)
    schedule = worst_search.schedule
    remaining_steps = schedule.start_step + schedule.search_steps - worst_search.schedule_step
    required_steps = max(schedule.search_steps // 4, remaining_steps)
    return (
        f"the search has not converged for {len(searches)} weights: after {worst_search.state.update_count} updates, "
        f"masking {worst_search.weights[0].name} would remove {ratios[worst_search]:.0%} of its norm. Continue "
        f"training (about {required_steps} more steps; sparsify(model, steps=...) fits the search to a shorter run), "
        "or call finalize(model, data) with a few batches to prune and refit now."
    )
