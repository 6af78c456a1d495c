"""A sequence of CPU stages that runs in one native call."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from astra_fx.kernels.cpu.stages import AttentionStage, MatmulStage, NormStage, Stage
from astra_fx.kernels.problem import ConvGeometry, MatmulSpec


class Instruction(NamedTuple):
    """A stage, and the value number of each operand, or None for an absent one."""

    stage: Stage
    operands: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Values are numbered in order: the inputs, and then the results of each instruction.

    All results have the dtype of input 0. ``outputs`` are distinct results.
    """

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def evaluate_outputs(
        self, inputs: Sequence[Any], run_stage: Callable[[Stage, list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """Return the outputs, given a function that maps a stage and its operands to its results."""
        values = list(inputs)
        for stage, operands in self.instructions:
            values += run_stage(stage, [None if number is None else values[number] for number in operands])
        return [values[number] for number in self.outputs]

    def to_json(self) -> str:
        """Return the program as a string, which a graph can hold."""
        instructions = [[stage.name, dataclasses.astuple(stage), operands] for stage, operands in self.instructions]
        return json.dumps([instructions, self.outputs], separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def parse_program(text: str) -> Program:
    """The inverse of `Program.to_json`."""
    instructions, outputs = json.loads(text)
    return Program(
        tuple(Instruction(_parse_stage(name, fields), tuple(operands)) for name, fields, operands in instructions),
        tuple(outputs),
    )


def _parse_stage(name: str, fields: list[Any]) -> Stage:
    if name != MatmulStage.name:
        return {AttentionStage.name: AttentionStage, NormStage.name: NormStage}[name](*fields)
    (packing_format, in_features, out_features, input_key, geometry), activations = fields
    geometry = geometry and ConvGeometry(*map(tuple, geometry))
    return MatmulStage(
        MatmulSpec(packing_format, in_features, tuple(out_features), input_key, geometry), tuple(activations)
    )
