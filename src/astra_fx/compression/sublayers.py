"""The MLPs and the attention blocks that can be narrowed, and their candidate widths."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from astra_fx.calibration.context import Calibration, Sample
from astra_fx.calibration.observer import StopForward
from astra_fx.passes.attention_blocks import AttentionBlock, find_attention_blocks
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.channel_groups import find_channel_groups
from astra_fx.sparsity.layouts import Axes

_WIDTH_FRACTIONS = (15 / 16, 7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 1 / 8, 1 / 16)
_WIDTH_MULTIPLE = 16
"""Every N:M pattern and every kernel tiles a multiple of this."""
_PROBE_TOLERANCE = 0.02
"""Relative. It exceeds the rounding error of bfloat16, and a wrong split into heads gives an error near 1."""


@dataclass(frozen=True)
class Sublayer:
    """``width`` hidden features that one linear layer reads, and that one or more produce."""

    output_name: str
    """The weight of the output projection."""
    output_axes: Axes
    bias_name: str | None
    """The bias of the output projection."""
    members: tuple[tuple[str, int], ...]
    """The name and hidden dimension of each tensor."""
    attention: AttentionBlock | None = field(default=None, compare=False)

    @property
    def width(self) -> int:
        """The number of hidden features before narrowing."""
        return self.output_axes.shape[self.output_axes.reduce_dim]

    @property
    def unit_size(self) -> int:
        """The number of consecutive features that are removed together: a head, or one neuron."""
        return self.attention.head_size if self.attention else 1

    def list_widths(self) -> list[int]:
        """Return the candidate widths in descending order, starting with the full width."""
        multiple = math.lcm(_WIDTH_MULTIPLE, self.unit_size)
        widths = {round(self.width * fraction / multiple) * multiple for fraction in _WIDTH_FRACTIONS}
        return [self.width, *sorted((width for width in widths if 0 < width < self.width), reverse=True)]


def find_sublayers(calibration: Calibration, captured: CapturedGraph, names: Collection[str]) -> list[Sublayer]:
    """Return the MLPs and then the attention blocks whose weights are all in ``names``. No weight is in two of them."""
    model, available_names, sublayers = calibration.model, set(names), []
    tensors = dict([*model.named_buffers(), *model.named_parameters()])

    def add_sublayer(
        name: str, axes: Axes, members: Collection[tuple[str, int]], attention: AttentionBlock | None = None
    ) -> None:
        weight_names = {member for member, _ in members if tensors[member].dim() > 1}
        if not (weight_names <= available_names and all(tensors[member].dim() == 2 for member in weight_names)):
            return
        if attention is None or _runs_without_first_head(calibration.get_statistics_source(), attention):
            available_names.difference_update(weight_names)
            bias_name = name.removesuffix("weight") + "bias"
            sublayers.append(
                Sublayer(name, axes, bias_name if bias_name in tensors else None, (*sorted(members),), attention)
            )

    for group in find_channel_groups(model, captured):
        (output_name, use), *other_consumers = group.consumers.items()
        if not (group.is_normalized or other_consumers):
            add_sublayer(output_name, use.axes, group.members)
    for block in find_attention_blocks(captured):
        inputs = block.query, block.key, block.value
        members = [(captured.tensor_names[node], 0) for use in inputs for node in use.node.all_input_nodes[1:]]
        add_sublayer(block.output.name, block.output.axes, [*members, (block.output.name, 1)], block)
    return sublayers


def _runs_without_first_head(calibration: Calibration, block: AttentionBlock) -> bool:
    """Return whether the other heads' outputs are unchanged. Code may fix the head count, or have a bias per head."""
    for sample in calibration.samples:
        if (expected := _compute_attention_output(calibration, sample, block, 0)) is not None:
            try:
                actual = _compute_attention_output(calibration, sample, block, block.head_size)
            except (RuntimeError, ValueError, AssertionError):
                return False
            expected = expected[..., block.head_size :]
            if actual is None or actual.shape != expected.shape:
                return False
            return bool(torch.dist(actual, expected) < _PROBE_TOLERANCE * expected.norm())
    return False


def _compute_attention_output(
    calibration: Calibration, sample: Sample, block: AttentionBlock, first_feature: int
) -> Tensor | None:
    """Return the output projection's input if the other projections start at ``first_feature``. None if not reached."""
    results: list[Tensor] = []

    def record_input(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        results.extend(args[:1])
        raise StopForward

    *input_layers, output_layer = (
        calibration.model.get_submodule(use.name.rpartition(".")[0])
        for use in (block.query, block.key, block.value, block.output)
    )
    with contextlib.ExitStack() as hooks, contextlib.suppress(StopForward):
        for layer in input_layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y: y[..., first_feature:].contiguous()))
        hooks.enter_context(output_layer.register_forward_pre_hook(record_input))
        calibration.run_sample(sample)
    return results[0].float() if results else None
