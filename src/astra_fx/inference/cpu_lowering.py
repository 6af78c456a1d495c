"""Groups the matmuls, attention and norms of a fused graph into CPU programs. Each program is one native call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch import fx

from astra_fx.inference.fusion.layouts import has_dim_order, insert_copy
from astra_fx.inference.fusion.nodes import (
    are_equal,
    find_calls,
    get_value,
    insert_call,
    insert_cast,
    is_call,
    replace_node,
)
from astra_fx.inference.fusion.operators import attention, norm
from astra_fx.kernels.cpu.executor import run_cpu_program
from astra_fx.kernels.cpu.gemm import CpuGemmKernel
from astra_fx.kernels.cpu.program import Instruction, Program
from astra_fx.kernels.cpu.stages import NATIVE_DTYPES, TRANSFORM_MULTIPLE, AttentionStage, MatmulStage, NormStage, Stage
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.ops import flatten_matmul_call, packed_matmul, unflatten_matmul_call
from astra_fx.kernels.registry import get_kernel

_CHANNELS_LAST = (0, 2, 3, 1)


def lower_to_cpu_programs(graph_module: fx.GraphModule) -> None:
    """Replace each maximal sequence of natively supported operators by one `run_cpu_program` call, in place.

    Attention with a single query stays with torch, which is faster there. The programs of a generation step then do
    not depend on the cache's length, so they are planned once.
    """
    graph, converter = graph_module.graph, _OperandConverter()
    specs = [unflatten_matmul_call(node.args)[2] for node in find_calls(graph, packed_matmul)]
    is_int8 = any(spec.input_key for spec in specs)
    stages: dict[fx.Node, Stage] = {}
    for node in find_calls(graph, packed_matmul, attention, norm):
        x: Any = get_value(node.args[0])
        if not x.is_cpu or x.dtype == torch.float64:
            continue
        if is_call(node, attention) and not are_equal(get_value(node).shape[1:2], [1]):
            stage = AttentionStage(*node.args[4:], allow_int16=is_int8 or x.dtype == torch.bfloat16)  # type: ignore[arg-type, misc]
            stages[converter.convert_attention(node)] = stage
        elif is_call(node, norm) and x.dtype == torch.float32:
            node.args = (*(converter.convert_operand(node, operand) for operand in node.args[:3]), *node.args[3:])
            stages[node] = NormStage(*node.args[3:])  # type: ignore[arg-type]
        elif is_call(node, packed_matmul) and _is_native_matmul(node):
            stages[node] = converter.convert_matmul(node)
    for group in _schedule_groups(graph, stages):
        if not all(is_call(node, norm) for node in group):  # Inductor fuses those with the operators around them.
            _replace_by_program(group, stages)
    graph.eliminate_dead_code()
    graph.lint()
    graph_module.recompile()


def _is_native_matmul(node: fx.Node) -> bool:
    x, _, spec, transform, _ = unflatten_matmul_call(node.args)
    has_native_transform = transform is None or are_equal([get_value(transform).shape[-1] % TRANSFORM_MULTIPLE], [0])
    is_native_kernel = issubclass(get_kernel(spec.packing_format), CpuGemmKernel)
    return is_native_kernel and has_native_transform and get_value(x).dtype in NATIVE_DTYPES


class _OperandConverter:
    """Gives operands the dtype and the layout that their stage reads. Equal conversions share one node."""

    def __init__(self) -> None:
        self.conversions: dict[Any, fx.Node] = {}

    def convert_operand(
        self,
        user: fx.Node,
        source: Any,
        dtypes: Any = (torch.float32,),
        dim_order: Any = None,
        *,
        is_dense: bool = True,
    ) -> Any:
        """``dim_order`` defaults to contiguous. Unless ``is_dense``, only the last dimension must have stride 1."""
        if source is None:
            return None
        key = source, dtypes, dim_order, is_dense
        if key not in self.conversions:
            node = source if get_value(source).dtype in dtypes else insert_cast(user, source, dtypes[0])
            dims = dim_order or range(get_value(node).dim())
            if not has_dim_order(get_value(node), dims if is_dense else dims[-1:]):
                node = insert_copy(user, node, dims)
            self.conversions[key] = node
        return self.conversions[key]

    def convert_matmul(self, node: fx.Node) -> MatmulStage:
        """Convert the node's operands, and return its stage."""
        x, weights, spec, transform, epilogues = unflatten_matmul_call(node.args)
        dim_order = _CHANNELS_LAST if spec.geometry else None
        epilogues = [
            Epilogue(
                self.convert_operand(node, scale),
                self.convert_operand(node, bias, NATIVE_DTYPES),
                self.convert_operand(node, gate, NATIVE_DTYPES, dim_order),
                self.convert_operand(node, residual, NATIVE_DTYPES, dim_order),
                activation,
            )
            for scale, bias, gate, residual, activation in epilogues
        ]
        x = self.convert_operand(node, x, NATIVE_DTYPES, dim_order)
        node.args = flatten_matmul_call(x, weights, spec, self.convert_operand(node, transform), epilogues)
        return MatmulStage(spec, tuple(epilogue.activation for epilogue in epilogues))

    def convert_attention(self, node: fx.Node) -> fx.Node:
        """Replace the node by one in float32, and return that."""
        operands = [self.convert_operand(node, operand, is_dense=False) for operand in node.args[:4]]
        converted = insert_call(node, attention, *operands, *node.args[4:])
        replace_node(node, insert_cast(node, converted, get_value(node).dtype))
        return converted


def _schedule_groups(graph: fx.Graph, stages: dict[fx.Node, Stage]) -> Iterator[list[fx.Node]]:
    """Yield groups of stages, after moving every other reader of a group's results behind its last stage.

    Nodes that do not depend on a group, such as a mask's conversion or a BatchNorm's scale, do not interrupt it.
    """
    group: list[fx.Node] = []
    members: set[fx.Node] = set()
    dependents: dict[fx.Node, None] = {}
    for node in list(graph.nodes):
        if is_call(node, getitem) and node.args[0] in members:
            members.add(node)
            continue
        is_dependent = any(source in dependents for source in node.all_input_nodes)
        starts_group = bool(group) and node in stages and (is_dependent or _get_dtype(node) != _get_dtype(group[0]))
        if starts_group or (group and node.op == "output"):
            for dependent in reversed([dependent for dependent in dependents if dependent < group[-1]]):
                group[-1].append(dependent)
            yield group
            group, members, dependents = [], set(), {}
        if node in stages:
            group.append(node)
            members.add(node)
        elif is_dependent or not members.isdisjoint(node.all_input_nodes):
            dependents[node] = None


def _get_dtype(node: fx.Node) -> torch.dtype:
    return get_value(node.args[0]).dtype


def _list_operands(node: fx.Node) -> list[Any]:
    if not is_call(node, packed_matmul):
        return list(node.args[: 4 if is_call(node, attention) else 3])
    x, weights, _, transform, epilogues = unflatten_matmul_call(node.args)
    per_weight = ([weight, *epilogue[:-1]] for weight, epilogue in zip(weights, epilogues, strict=True))
    return [x, transform, *itertools.chain.from_iterable(per_weight)]


def _list_results(node: fx.Node) -> list[Any]:
    """Return the node of each result, or None for a result that nothing reads."""
    if not is_call(node, packed_matmul):
        return [node]
    by_index = {user.args[1]: user for user in node.users}
    return [by_index.get(index) for index in range(len(get_value(node)))]


def _replace_by_program(group: list[fx.Node], stages: dict[fx.Node, Stage]) -> None:
    operands = [_list_operands(node) for node in group]
    results = [result for node in group for result in _list_results(node)]
    internal = {None, *group, *results}
    inputs = list(dict.fromkeys(operand for operand in itertools.chain(*operands) if operand not in internal))
    numbers = {node: number for number, node in enumerate([*inputs, *results]) if node is not None}
    outputs = [result for result in results if result is not None and not internal.issuperset(result.users)]
    instructions = [
        Instruction(stages[node], tuple(map(numbers.get, node_operands)))
        for node, node_operands in zip(group, operands, strict=True)
    ]
    program = Program(tuple(instructions), tuple(numbers[output] for output in outputs))
    call = insert_call(group[-1], run_cpu_program, inputs, program.to_json())
    for index, output in enumerate(outputs):
        output.replace_all_uses_with(insert_call(group[-1], getitem, call, index), lambda user: user not in internal)
