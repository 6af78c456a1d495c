"""Runs CPU programs. This is the hot path of generation, so everything that depends only on layouts is cached."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from astra_fx._utils.threads import register_fork_handler
from astra_fx.kernels.cpu.planner import create_plan
from astra_fx.kernels.cpu.program import Program, parse_program
from astra_fx.kernels.cpu.stages import StrideMismatchError
from astra_fx.kernels.library import define_operator

_CPU = torch.device("cpu")
_MAX_POOLED_BYTES = 128 << 20
_MAX_POOL_SIZE = 4
_workspace_pool: list[Tensor] = []
"""Idle workspaces. Reusing one avoids the page faults of fresh memory."""


def _acquire_workspace(byte_count: int) -> Tensor:
    try:
        workspace = _workspace_pool.pop()  # Atomic, so no two threads get the same one.
        if workspace.nbytes >= byte_count:
            return workspace
    except IndexError:
        register_fork_handler()
    return torch.empty(byte_count, dtype=torch.uint8, device=_CPU)


def execute_program(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs. If an input is not finite, dense operators compute them, so that NaNs spread as usual."""
    try:
        layouts = tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu) for tensor in inputs])
        plan = create_plan(program, layouts, torch.get_num_threads())
    except StrideMismatchError as error:
        inputs, index = list(inputs), error.operand.address.slot - 1
        if not 0 <= index < len(inputs):
            raise
        inputs[index] = inputs[index].new_empty_strided(error.operand.shape, error.strides).copy_(inputs[index])
        return execute_program(program, inputs)
    dtype, workspace = inputs[0].dtype, _acquire_workspace(plan.workspace_bytes)
    outputs = [torch.empty_strided(shape, strides, dtype=dtype, device=_CPU) for shape, strides in plan.output_layouts]
    addresses = array("q", map(Tensor.data_ptr, (workspace, *inputs, *outputs)))
    has_non_finite = plan.run(plan.header_address, addresses.buffer_info()[0])
    if plan.workspace_bytes <= _MAX_POOLED_BYTES and len(_workspace_pool) < _MAX_POOL_SIZE:
        _workspace_pool.append(workspace)
    if has_non_finite:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            references = program.evaluate_outputs(inputs, lambda stage, operands: stage.run_reference(operands))
            return [output.copy_(reference) for output, reference in zip(outputs, references, strict=True)]
    return outputs


def _create_fake_outputs(inputs: Sequence[Tensor], program: str) -> list[Tensor]:
    def create_results(stage: Any, operands: list[Any]) -> list[Tensor]:
        layouts = stage.compute_output_layouts([None if operand is None else operand.shape for operand in operands])
        return [inputs[0].new_empty_strided(*layout) for layout in layouts]

    return parse_program(program).evaluate_outputs(inputs, create_results)


run_cpu_program = define_operator(
    "run_cpu_program(Tensor[] inputs, str program) -> Tensor[]",
    lambda inputs, program: execute_program(parse_program(program), inputs),
    _create_fake_outputs,
)
"""`execute_program` for the graphs of the ``astra`` backend. It has no gradient, and is not a stored format."""
