"""Partitioning a model into sequential targets: the smallest modules that can be calibrated and pruned separately."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.matmuls import MatmulUse, find_matmuls
from astra_fx.passes.operators import ATTENTION_OPS, SELECTION_OPS, get_op_name
from astra_fx.passes.residuals import find_residual_adds

_MAX_STAGE_COUNT = 7
"""A module with more stages is split into several targets, because each stage reruns its target up to that stage."""


@dataclass
class SequentialTarget:
    """A module and its sparse weights, in stages: each weight's input depends only on earlier stages."""

    path: str
    stages: list[list[str]] = field(default_factory=list)
    residual_weights: set[str] = field(default_factory=set)
    """Weights whose output is added to the residual stream within this module."""
    row_aligned_weights: set[str] = field(default_factory=set)
    """Weights that are used once and without data-dependent routing, so their input rows match the dense model's."""
    attention_weights: set[str] = field(default_factory=set)
    """Weights whose outputs are inputs of attention."""
    is_repeated: bool = False
    """Whether the traced forward calls the module more than once."""
    affine_parameters: dict[str, list[str]] = field(default_factory=dict)
    """For each weight, its bias, and the scale and shift of a BatchNorm that directly follows it."""

    @property
    def weight_names(self) -> list[str]:
        """The names of all weights, in stage order."""
        return [name for stage in self.stages for name in stage]

    @property
    def post_attention_stages(self) -> list[list[str]]:
        """The stages after attention and its output projection, such as an MLP; all stages without attention."""
        attention_indices = [index for index, stage in enumerate(self.stages) if self.attention_weights & set(stage)]
        return self.stages[attention_indices[-1] + 2 if attention_indices else 0 :]


def is_within_module(path: str, module_path: str) -> bool:
    """Return whether the module or parameter ``path`` equals ``module_path`` or is nested in it."""
    return not module_path or path == module_path or path.startswith(module_path + ".")


def partition_model(captured: CapturedGraph, names: Collection[str]) -> list[SequentialTarget]:
    """Return the sequential targets of ``captured`` that contain the weights ``names``, in execution order."""
    node_indices = {node: index for index, node in enumerate(captured.graph.nodes)}
    matmuls, call_ranges = find_matmuls(captured), captured.call_ranges
    uses_by_name: dict[str, list[MatmulUse]] = {}
    for use in matmuls:
        uses_by_name.setdefault(use.name, []).append(use)
    residual_adds = find_residual_adds(captured, matmuls)

    def has_nodes(path: str, nodes: list[fx.Node]) -> bool:
        return all(any(node_indices[node] in call for call in call_ranges.get(path, ())) for node in nodes)

    def find_enclosing_module(name: str, nodes: list[fx.Node]) -> str:
        paths = (name.rsplit(".", split_count)[0] for split_count in range(1, name.count(".") + 1))
        return next((path for path in paths if path in call_ranges and has_nodes(path, nodes)), "")

    node_depths, attention_inputs = _compute_depths(captured, matmuls), _find_attention_inputs(captured, matmuls)
    weight_depths = {
        name: max((node_depths[use.node] for use in uses_by_name.get(name, ())), default=len(node_indices))
        for name in names
    }

    @functools.cache
    def is_shallow(path: str) -> bool:
        return len({weight_depths[name] for name in names if is_within_module(name, path)}) <= _MAX_STAGE_COUNT

    def select_target_path(name: str) -> str:
        """Prefer the outermost shallow numbered module, then one with the residual addition, then the innermost."""
        uses = uses_by_name.get(name, ())
        nodes = [node for use in uses for node in (use.node, *(use.derivation.nodes if use.derivation else ()))]
        innermost_path = find_enclosing_module(name, nodes)
        candidates = [innermost_path[: match.end()] for match in re.finditer(r"(^|\.)\d+(?=\.)", innermost_path)]
        candidates += [find_enclosing_module(name, [*nodes, residual_adds[name]])] if name in residual_adds else []
        valid_paths = (path for path in candidates if path in call_ranges and has_nodes(path, nodes))
        return next(filter(is_shallow, valid_paths), innermost_path)

    target_paths = {name: select_target_path(name) for name in names}
    shallow_paths = sorted(filter(is_shallow, set(target_paths.values())), key=len)
    target_paths = {
        name: next((path for path in shallow_paths if is_within_module(target_path, path)), target_path)
        for name, target_path in target_paths.items()
    }
    selection_indices = [node_indices[node] for node in captured.graph.nodes if get_op_name(node) in SELECTION_OPS]
    add_indices = [node_indices[node] for node in residual_adds.values()]

    def is_routed(use: MatmulUse) -> bool:
        """Return whether a data-dependent selection runs between the previous residual addition and ``use``."""
        end_index = node_indices[use.node]
        start_index = max((index for index in add_indices if index < end_index), default=0)
        return any(start_index < index < end_index for index in selection_indices)

    targets = []
    for path in dict.fromkeys(target_paths.values()):
        target = SequentialTarget(path, is_repeated=len(call_ranges.get(path, ())) > 1)
        names_by_depth: dict[int, list[str]] = {}
        for name in (name for name, target_path in target_paths.items() if target_path == path):
            uses = uses_by_name.get(name, [])
            names_by_depth.setdefault(weight_depths[name], []).append(name)
            if len(uses) == 1 and not uses[0].axes.is_stack and not is_routed(uses[0]):
                target.row_aligned_weights.add(name)
                affine_names = _find_affine_parameters(captured, uses[0].node)
                target.affine_parameters[name] = [affine for affine in affine_names if is_within_module(affine, path)]
                if name in residual_adds and has_nodes(path, [residual_adds[name]]):
                    target.residual_weights.add(name)
                if uses[0].node in attention_inputs:
                    target.attention_weights.add(name)
        target.stages = [names_by_depth[depth] for depth in sorted(names_by_depth)]
        targets.append(target)
    return sorted(targets, key=lambda target: call_ranges.get(target.path, [range(0)])[0].start)


def _compute_depths(captured: CapturedGraph, matmuls: list[MatmulUse]) -> dict[fx.Node, int]:
    """Return the maximum number of ``matmuls`` on any path to each node."""
    matmul_nodes = {use.node for use in matmuls}
    depths: dict[fx.Node, int] = {}
    for node in captured.graph.nodes:
        depths[node] = max((depths[source] for source in node.all_input_nodes), default=0) + (node in matmul_nodes)
    return depths


def _find_attention_inputs(captured: CapturedGraph, matmuls: list[MatmulUse]) -> set[fx.Node]:
    """Return the nodes that reach a matmul of two activations before any of ``matmuls`` or a residual addition."""
    matmul_nodes, attention_inputs = {use.node for use in matmuls}, set()
    add_nodes = set(find_residual_adds(captured, matmuls).values())
    for node in reversed(captured.graph.nodes):
        for user in node.users.keys() - matmul_nodes - add_nodes:
            if user in attention_inputs or get_op_name(user) in ATTENTION_OPS:
                attention_inputs.add(node)
    return attention_inputs


def _find_affine_parameters(captured: CapturedGraph, matmul: fx.Node) -> list[str]:
    """Return the parameters that shift or scale each output of ``matmul`` and have no other use."""
    norms = [user for user in matmul.users if get_op_name(user) == "batch_norm" and len(matmul.users) == 1]
    operands: list[Any] = [*matmul.all_input_nodes, *(operand for norm in norms for operand in norm.args[1:3])]
    single_use_nodes = [node for node in operands if node in captured.tensor_names and len(node.users) == 1]
    tensors = {captured.tensor_names[node]: node.meta["val"] for node in single_use_nodes}
    return [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter) and tensor.dim() == 1]
