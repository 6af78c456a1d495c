"""Channel groups: the tensors, and the dimension of each, that must be permuted or sliced together.

A group starts at the outputs of a weight and propagates through every operator that treats all channels equally.
It is reported only if the graph contains all uses of its tensors; any other operator blocks it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from astra_fx.passes.capture import CapturedGraph, get_node_tensor
from astra_fx.passes.matmuls import MatmulUse, find_matmuls
from astra_fx.passes.operators import (
    ELEMENTWISE_OPS,
    LAYER_OPS,
    POOLING_OPS,
    RESHAPE_OPS,
    ZERO_PRESERVING_OPS,
    get_op_name,
    is_in_place,
)


@dataclass(eq=False)
class ChannelGroup:
    """The tensors that share ``size`` channels."""

    size: int
    members: set[tuple[str, int]] = field(default_factory=set)
    """The name and channel dimension of each parameter or buffer."""
    consumers: dict[str, MatmulUse] = field(default_factory=dict)
    """The weights whose matmul sums over these channels."""
    constant_masks: dict[str, Tensor] = field(default_factory=dict)
    """For each consumer, the channels of its input that do not depend on the model's input."""
    is_normalized: bool = False
    """Whether a layer norm spans the channels, so that they can be permuted but not removed."""
    is_blocked: bool = False
    nodes: set[fx.Node] = field(default_factory=set)


@dataclass
class _ChannelState:
    """The channels of a group in the output of one node."""

    group: ChannelGroup
    dim: int
    """The channel dimension, as a negative index."""
    is_constant: Tensor
    is_zero: Tensor


def find_channel_groups(model: nn.Module, captured: CapturedGraph) -> list[ChannelGroup]:
    """Return the groups of ``model`` that are safe to modify, or none if ``captured`` omits a weight matrix."""
    used_names = {name for node, name in captured.tensor_names.items() if node.users}
    if any(weight.dim() > 1 and name not in used_names for name, weight in model.named_parameters()):
        return []
    propagator = _ChannelPropagator(model, captured)
    for node in captured.graph.nodes:
        propagator.visit_node(node)
    users_by_name = captured.collect_tensor_users()
    return [
        group
        for group in dict.fromkeys(state.group for state in propagator.states.values())
        if group.consumers and not group.is_blocked
        if all(users_by_name[name] <= group.nodes for name, _ in group.members)
    ]


def select_channels(model: nn.Module, members: Iterable[tuple[str, int]], channels: Tensor) -> None:
    """Index the ``members`` of a group in ``model`` with ``channels``, in place. The tensors keep their identity."""
    tensors = dict([*model.named_buffers(), *model.named_parameters()])
    for name, dim in members:
        tensor = tensors[name]
        selected = tensor.detach().index_select(dim, channels.to(tensor.device))
        tensor.grad = None
        if selected.shape == tensor.shape:
            tensor.detach().copy_(selected)
        else:
            tensor.data = selected


class _ChannelPropagator:
    """A forward dataflow analysis that assigns a `_ChannelState` to each supported node."""

    def __init__(self, model: nn.Module, captured: CapturedGraph) -> None:
        self.tensor_names = captured.tensor_names
        self.states: dict[fx.Node, _ChannelState] = {}
        supported_ops = LAYER_OPS | {"addmm"}
        direct_uses = (use for use in find_matmuls(captured) if use.axes.groups == 1 and not use.derivation)
        self.matmuls = {use.node: use for use in direct_uses if get_op_name(use.node) in supported_ops}
        self.model = model

    def visit_node(self, node: fx.Node) -> None:
        input_states = [self.states[source] for source in node.all_input_nodes if source in self.states]
        if node in self.matmuls and self._visit_matmul(self.matmuls[node]):
            return
        has_channels = input_states and get_node_tensor(node) is not None
        state = self._propagate_state(node, input_states) if has_channels else None
        if state:
            state.group.nodes.add(node)
            self.states[node] = state
            if node.args[0] in self.states and is_in_place(node):
                self.states[node.args[0]] = state  # type: ignore[index]
        else:
            for input_state in input_states:
                input_state.group.is_blocked = True

    def _visit_matmul(self, use: MatmulUse) -> bool:
        """Add ``use`` to its input's group and start a group at its output. Return whether it is supported."""
        axes, node = use.axes, use.node
        bias: Any = node.args[0] if get_op_name(node) == "addmm" else (*node.args, None)[2]
        if (len(axes.shape) > 2 and not axes.is_conv) or (bias is not None and bias not in self.tensor_names):
            return False
        dim = 1 - len(axes.shape) if axes.is_conv else -1
        if state := self.states.get(use.input):
            group = state.group
            group.is_blocked |= state.dim != dim or use.name in group.consumers
            group.members.add((use.name, axes.reduce_dim))
            group.nodes.add(node)
            group.consumers[use.name], group.constant_masks[use.name] = use, state.is_constant
        group = ChannelGroup(axes.shape[axes.output_dim], {(use.name, axes.output_dim)}, nodes={node})
        is_constant = is_zero = ~axes.to_matrices(self.model.get_parameter(use.name).detach())[0].any(1).cpu()
        if bias is not None:
            group.members.add((self.tensor_names[bias], 0))
            is_zero = is_constant & (bias.meta["val"] == 0).cpu()
        self.states[node] = _ChannelState(group, dim, is_constant, is_zero)
        return True

    def _propagate_state(self, node: fx.Node, input_states: list[_ChannelState]) -> _ChannelState | None:
        op, first = get_op_name(node), input_states[0]
        if op in ELEMENTWISE_OPS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return self._propagate_elementwise(node, input_states)
        if len(input_states) > 1 or node.args[0] not in self.states:
            return None
        args: Any = node.args
        input_shape, output_shape = args[0].meta["val"].shape, node.meta["val"].shape
        if op in ("batch_norm", "layer_norm"):
            vectors = [source for source in node.all_input_nodes if source is not node.args[0]]
            is_aligned = first.dim == 1 - len(input_shape) if op == "batch_norm" else first.dim == -1 == -len(args[1])
            if not is_aligned or any(vector not in self.tensor_names for vector in vectors):
                return None
            first.group.members |= {(self.tensor_names[vector], 0) for vector in vectors}
            first.group.is_normalized |= op == "layer_norm"
            return _ChannelState(first.group, first.dim, first.is_constant, torch.zeros_like(first.is_zero))
        dim = _map_channel_dim(node, op, first.dim, input_shape, output_shape)
        if dim is None:
            return None
        # If an average includes padding, only a zero channel stays constant at the border.
        is_padded = op.startswith("avg_pool") and len(args) > 3 and any(args[3])
        return _ChannelState(first.group, dim, first.is_zero if is_padded else first.is_constant, first.is_zero)

    def _propagate_elementwise(self, node: fx.Node, input_states: list[_ChannelState]) -> _ChannelState | None:
        op, first = get_op_name(node), input_states[0]
        if any((state.dim, state.group.size) != (first.dim, first.group.size) for state in input_states):
            return None
        is_constant, members = torch.stack([state.is_constant for state in input_states]).all(0), set()
        untracked_inputs = [source for source in node.all_input_nodes if source not in self.states]
        for source in untracked_inputs:
            tensor = get_node_tensor(source)
            is_per_channel = tensor is not None and tensor.dim() >= -first.dim and tensor.size(first.dim) > 1
            if tensor is None or op == "prelu" or (is_per_channel and source not in self.tensor_names):
                return None
            members |= {(self.tensor_names[source], tensor.dim() + first.dim)} if is_per_channel else set()
            if source not in self.tensor_names or tensor.numel() > (first.group.size if is_per_channel else 1):
                is_constant = torch.zeros_like(is_constant)
        zero_masks = torch.stack([state.is_zero for state in input_states])
        is_tracked_sum = op in ("add", "sub") and all(arg in self.states for arg in node.args[:2])
        preserves_zeros = op in ZERO_PRESERVING_OPS or is_tracked_sum
        is_zero = zero_masks.any(0) if op == "mul" else zero_masks.all(0) & preserves_zeros
        for state in input_states[1:]:
            self._merge_groups(first.group, state.group)
        first.group.members |= members
        return _ChannelState(first.group, first.dim, is_constant | is_zero, is_zero)

    def _merge_groups(self, group: ChannelGroup, other: ChannelGroup) -> None:
        if other is not group:
            group.members |= other.members
            group.consumers |= other.consumers
            group.constant_masks |= other.constant_masks
            group.nodes |= other.nodes
            group.is_normalized |= other.is_normalized
            group.is_blocked |= other.is_blocked
            for state in self.states.values():
                state.group = group if state.group is other else state.group


def _map_channel_dim(node: fx.Node, op: str, dim: int, input_shape: torch.Size, output_shape: torch.Size) -> int | None:
    """Return the output dimension of the input's ``dim`` for a view or pooling ``op``, or None if it has none."""
    args: Any = node.args
    input_ndim, output_ndim = len(input_shape), len(output_shape)
    if op in POOLING_OPS:
        return dim if dim < -POOLING_OPS[op] else None
    if op in RESHAPE_OPS:
        trailing_numel = input_shape[input_ndim + dim + 1 :].numel()
        matching_dims = (
            candidate
            for candidate in range(-output_ndim, 0)
            if output_shape[candidate] == input_shape[dim]
            and output_shape[output_ndim + candidate + 1 :].numel() == trailing_numel
        )
        return next(matching_dims, None)
    if op in ("transpose", "permute"):
        order = [index % input_ndim for index in args[1]] if op == "permute" else list(range(input_ndim))
        if op == "transpose":
            order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
        return order.index(input_ndim + dim) - input_ndim
    if op == "mean" and len(args) > 1 and args[1]:
        reduced_dims = {index % input_ndim - input_ndim for index in args[1]}
        if dim not in reduced_dims:
            return dim if output_ndim == input_ndim else dim + sum(index > dim for index in reduced_dims)
    return None
