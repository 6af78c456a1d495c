"""Channel permutation before pruning, applied where the graph proves that the model's outputs are unchanged."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from astra_fx.calibration.activation_norms import compute_saliency
from astra_fx.model.plan import Plan, set_plan
from astra_fx.model.weight_stats import WeightStats
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.channel_groups import find_channel_groups, select_channels
from astra_fx.sparsity.topk import MAX_NETWORK_SIZE, apply_sorting_network

_SEARCH_ROUNDS = 40
_MAX_SAMPLED_ROWS = 1024


def permute_channels(model: nn.Module, captured: CapturedGraph, plan: Plan, norms: dict[str, Tensor]) -> int:
    """Permute channels so that the salient ones fall in different N:M groups, and return the permutation count.

    The permuted weights get ``basis_changed`` in ``plan``, and the input ``norms`` are permuted to match.
    """
    permuted_count = 0
    for group in find_channel_groups(model, captured):
        layouts = {name: layout for name in group.consumers if (layout := plan[name].layout) and layout.group_size}
        shapes = {(layout.kappa, layout.tile_shape[1]) for layout in layouts.values()}
        if len(shapes) != 1:
            continue
        [(kappa, group_size)] = shapes
        if group_size > MAX_NETWORK_SIZE or group.size < 2 * group_size:
            continue
        columns = [
            compute_saliency(model, name, plan, norms).movedim(group.consumers[name].axes.reduce_dim, -1)
            for name in layouts
        ]
        order = search_permutation(
            torch.cat([scores.reshape(-1, group.size) for scores in columns]).square(), kappa, group_size
        )
        select_channels(model, group.members, order)
        for name in plan.keys() & {name for name, _ in group.members}:
            plan[name] = plan[name].with_stats(WeightStats(basis_changed=True))
            set_plan(model, {name: plan[name]})
        for name in group.consumers.keys() & norms.keys():
            norms[name] = norms[name].unflatten(2, (-1, group.size))[..., order].flatten(2)
        permuted_count += 1
    return permuted_count


def search_permutation(energy: Tensor, kappa: int, group_size: int) -> Tensor:
    """Return a column order that reduces the pruned ``energy``, by greedy swaps between random pairs of groups."""
    generator = torch.Generator().manual_seed(0)
    energy = energy[torch.randperm(len(energy), generator=generator)[:_MAX_SAMPLED_ROWS]].T.contiguous()
    groups = torch.arange(len(energy)).view(-1, group_size)
    swaps = torch.arange(2 * group_size).repeat(group_size * group_size + 1, 1)
    for row, (left, right) in enumerate(itertools.product(range(group_size), range(group_size, 2 * group_size)), 1):
        swaps[row, left], swaps[row, right] = right, left
    for _ in range(_SEARCH_ROUNDS):
        group_pairs = torch.randperm(len(groups), generator=generator)[: len(groups) // 2 * 2].view(-1, 2)
        for pairs in group_pairs.split(32):
            candidates = groups[pairs].flatten(1)[:, swaps]
            scores = energy[candidates.view(-1, group_size)]
            pruned_energy = sum(
                (column * is_pruned).sum(2)
                for column, is_pruned in zip(
                    scores.split(1, 1), apply_sorting_network(scores, kappa).is_pruned, strict=True
                )
            )
            best_indices = pruned_energy.view(len(pairs), -1, 2).sum(2).argmin(1).cpu()  # type: ignore[union-attr]
            groups[pairs] = candidates[torch.arange(len(pairs)), best_indices].view(-1, 2, group_size)
    return groups.flatten()
