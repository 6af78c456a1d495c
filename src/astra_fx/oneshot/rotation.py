"""Selection of the weights to rotate, and of their block sizes."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import nn

from astra_fx.model.architectures import is_standard_layer
from astra_fx.model.plan import Plan, WeightPlan, get_parameter_refs
from astra_fx.model.rotated import get_rotated_layers
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.linear_subclass import is_equivalent_to_linear
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.runtime.sparse_module import SparseModule


@dataclass(frozen=True)
class RotationPlan:
    """Both mappings are keyed by the name of the weight that consumes the rotated input."""

    block_sizes: Mapping[str, int] = field(default_factory=dict)
    skip_reasons: Mapping[str, str] = field(default_factory=dict)
    """The reason for each weight that is not rotated."""


def plan_rotations(
    model: nn.Module, captured: CapturedGraph, plan: Plan, names: Collection[str], max_block_size: int
) -> RotationPlan:
    """Select a block size of at most ``max_block_size`` for each of ``names``.

    Raises ValueError if no weight can be rotated.
    """
    matmuls, refs_by_name = find_matmuls(captured), get_parameter_refs(model)
    node_indices = {node: index for index, node in enumerate(captured.graph.nodes)}
    use_indices: dict[str, list[int]] = {}
    for matmul in matmuls:
        use_indices.setdefault(matmul.name, []).append(node_indices[matmul.node])

    def is_rotatable(name: str) -> bool:
        (_, layer, key), *tied_refs = refs_by_name[name]
        call_ranges, axes = captured.call_ranges.get(name.rpartition(".")[0], ()), plan[name].axes
        if tied_refs or key != "weight" or axes is None or name not in use_indices or ".base_layer." in name:
            return False
        is_linear = is_standard_layer(layer) or isinstance(layer, SparseModule) or is_equivalent_to_linear(layer, axes)
        is_used_only_by_layer = "forward" not in vars(layer) and all(
            any(use_index in call_range for call_range in call_ranges) for use_index in use_indices[name]
        )
        return is_linear and is_used_only_by_layer

    rotatable_names = {name for name in names if is_rotatable(name)}
    cores = {layer.core for layer in get_rotated_layers(model).values()}
    shared_out_features: collections.Counter[str] = collections.Counter()
    for name in rotatable_names:
        shared_out_features[plan[name].shared_input_id or name] += _get_matrix_shape(plan[name])[0]
    block_sizes, skip_reasons = {}, {}
    for name in names:
        block_size = _select_block_size(
            plan[name], max_block_size, shared_out_features[plan[name].shared_input_id or name]
        )
        if refs_by_name[name][0].module in cores:
            continue
        if isinstance(block_size, int) and name in rotatable_names:
            block_sizes[name] = block_size
        else:
            reason = block_size if isinstance(block_size, str) else "it is not a standard, untied linear layer"
            skip_reasons[name] = f"not rotated: {reason}"
    if skip_reasons and not block_sizes and not cores:
        name = next(iter(skip_reasons))
        raise ValueError(f"rotate={max_block_size} fits none of the selected weights: {name} is {skip_reasons[name]}")
    return RotationPlan(block_sizes, skip_reasons)


def _get_matrix_shape(weight_plan: WeightPlan) -> tuple[int, int]:
    """Return ``(out_features, in_features)``."""
    assert weight_plan.axes is not None
    return weight_plan.axes.shape[weight_plan.axes.output_dim], weight_plan.axes.shape[weight_plan.axes.reduce_dim]


def _select_block_size(weight_plan: WeightPlan, max_block_size: int, shared_out_features: int) -> int | str:
    """Return the largest valid block size, or the reason why there is none.

    ``shared_out_features`` is summed over all layers that would share the transform.
    """
    if not (weight_plan.layout and weight_plan.axes and (group_size := weight_plan.layout.group_size)):
        return "its pattern is not N:M"
    if weight_plan.axes.is_conv or len(weight_plan.axes.shape) != 2:
        return "it is not a linear layer"
    out_features, in_features = _get_matrix_shape(weight_plan)
    pruned_per_column = (shared_out_features or out_features) * (group_size - weight_plan.layout.kappa) // group_size
    candidates = range(group_size, min(max_block_size, pruned_per_column // 2) + 1, group_size)
    if valid_sizes := [block_size for block_size in candidates if in_features % block_size == 0]:
        return valid_sizes[-1]
    return f"a block needs {group_size} inputs or more, and far fewer weights than pruning saves"
