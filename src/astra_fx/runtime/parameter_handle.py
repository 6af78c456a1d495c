"""Handles to the weights under search: a single parameter, and the pool of parameters that share their scopes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from astra_fx.model import dtensor_utils
from astra_fx.model.weight_access import check_same_device
from astra_fx.sparsity import topk
from astra_fx.sparsity.layouts import Layout
from astra_fx.sparsity.pretrained_detection import is_likely_trained
from astra_fx.sparsity.scopes import broadcast_to_weights, compute_block_norms, find_pattern_violation


class ParameterHandle:
    """A parameter, its layout, and the search's state tensors of the same shape.

    It references the module's parameter dict, not the parameter or the module. It therefore resolves a parameter
    that FSDP2 or ``load_state_dict(assign=True)`` has replaced, and creates no reference cycle.
    """

    packed_mask: Tensor | None = None
    """One bit per weight, set where it is pruned. It replaces ``state`` once the support is frozen."""

    def __init__(self, name: str, parameters: dict[str, Any], key: str, layout: Layout) -> None:
        self.name, self.parameters, self.key, self.global_layout = name, parameters, key, layout
        self.state: dict[str, Tensor] = {}

    @property
    def parameter(self) -> Tensor:
        """The module's current parameter."""
        return self.parameters[self.key]

    @property
    def values(self) -> Tensor:
        """This rank's values, for in-place updates."""
        return dtensor_utils.to_local(self.parameter)

    @property
    def layout(self) -> Layout:
        """The layout of `values`."""
        if self.parameter.shape != self.global_layout.shape:
            raise RuntimeError(
                f"{self.name} was {list(self.global_layout.shape)} when it was sparsified and is now "
                f"{list(self.parameter.shape)}: call sparsify again"
            )
        return dtensor_utils.get_local_layout(self.global_layout, self.parameter)

    def get_state_tensor(self, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return ``state[key]`` on the weight's device and in its memory format, created as zeros of ``dtype``."""
        state_tensor, weight = self.state.get(key), self.parameter
        weight = getattr(weight, "_local_tensor", weight)
        if state_tensor is None:
            state_tensor = self.state[key] = torch.zeros_like(weight, dtype=dtype)
        elif state_tensor.device != weight.device or state_tensor.stride() != weight.stride():
            state_tensor = self.state[key] = torch.empty_like(weight, dtype=state_tensor.dtype).copy_(state_tensor)
        return state_tensor

    def get_packed_mask(self) -> Tensor | None:
        """Return ``packed_mask`` on the weight's device."""
        if self.packed_mask is not None:
            self.packed_mask = self.packed_mask.to(self.parameter.device)
        return self.packed_mask


class ParameterPool(tuple[ParameterHandle, ...]):
    """The weights of one search, usually a single one. Its rankings and norms span all shards."""

    @property
    def kappa(self) -> int:
        """The number of blocks that each scope keeps."""
        return self[0].global_layout.kappa

    @property
    def layouts(self) -> list[Layout]:
        """The layouts of this rank's values."""
        return [weight.layout for weight in self]

    @property
    def values(self) -> list[Tensor]:
        """This rank's values of each weight, for in-place updates."""
        return [weight.values for weight in self]

    @property
    def shard_group(self) -> Any:
        """The process group over which the weights are sharded, or None."""
        return dtensor_utils.get_shard_group(self[0].parameter)

    @property
    def scope_group(self) -> Any:
        """The process group over which each scope is distributed, or None."""
        is_scope_sharded = {
            dtensor_utils.get_shard_group(weight.parameter) is not None and weight.global_layout.roles[0] == "size"
            for weight in self
        }
        if len(self) > 1 and is_scope_sharded != {self.shard_group is not None}:
            raise ValueError(
                f"sharding splits the coupled scopes of {self[0].name} unevenly: expected all {len(self)} coupled "
                "weights to be sharded along their scopes, or none to be sharded"
            )
        return self.shard_group if is_scope_sharded == {True} else None

    def get_version_key(self) -> list[tuple[int, ...]]:
        """Return a key that changes when a weight is loaded, replaced or written. It changes on all ranks together."""
        return [(id(parameter := weight.parameters[weight.key]), parameter._version) for weight in self]

    def count_pretrained_votes(self, *, among_trained: bool = False) -> int:
        """Return the number of elements in pretrained weights minus the number in other weights, over all shards."""
        votes = sum(
            values.numel() * (1 if is_likely_trained(values, among_trained=among_trained) else -1)
            for values in self.values
            if values.numel()
        )
        return int(dtensor_utils.all_reduce_sum(torch.tensor(votes, device=self[0].values.device), self.shard_group))

    def has_gradient(self) -> bool:
        """Return whether any weight has a gradient."""
        return self[0].parameter.grad is not None or any(weight.parameter.grad is not None for weight in self)

    def check_layouts(self) -> None:
        """Raise the shape, sharding and device errors that the first steps would otherwise raise."""
        _ = self.layouts, self.scope_group
        check_same_device({weight.name: weight.parameter for weight in self})

    def find_topk_boundary(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the kappa-th and (kappa+1)-th largest of the block ``scores`` in each scope."""
        group = self.scope_group
        return (
            topk.find_topk_boundary(scores, self.kappa)
            if group is None
            else dtensor_utils.find_distributed_topk_boundary(scores, self.kappa, group)
        )

    def compute_topk_masks(self, magnitudes: Sequence[Tensor]) -> list[Tensor]:
        """Return masks of the kappa blocks of each scope with the largest norms of ``magnitudes``."""
        layouts = self.layouts
        norms = compute_block_norms(layouts, [magnitude.float() for magnitude in magnitudes])
        if self.scope_group is None:
            return broadcast_to_weights(layouts, topk.compute_topk_mask(norms, self.kappa))
        _, max_pruned_norm = self.find_topk_boundary(norms)
        return broadcast_to_weights(layouts, norms > max_pruned_norm)

    def compute_magnitude_masks(self) -> list[Tensor]:
        """Return masks of the kappa blocks of each scope with the largest weight magnitudes."""
        return self.compute_topk_masks([values.abs() for values in self.values])

    def compute_pruned_norm_ratio(self, masks: Sequence[Tensor]) -> float:
        """Return the fraction of the weights' L2 norm that lies outside ``masks``."""
        squares = [values.float().square() for values in self.values]
        sums = [
            torch.stack([(square * ~mask).sum(), square.sum()]) for square, mask in zip(squares, masks, strict=True)
        ]
        pruned_sum, total_sum = dtensor_utils.all_reduce_sum(torch.stack(sums).sum(0), self.shard_group).tolist()
        return math.sqrt(pruned_sum / total_sum) if total_sum else 0.0

    def is_exactly_sparse(self) -> bool:
        """Return whether the weights are unsharded and satisfy their pattern without masking."""
        return self.shard_group is None and not find_pattern_violation(self.layouts, self.values)
