"""Observation of each weight's matmul inputs at the dispatcher level, independently of the calling module."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from astra_fx._utils.model_calls import collect_tensors
from astra_fx.passes.operators import COPY_OPS, MATMUL_OPS, get_base_name
from astra_fx.sparsity.layouts import Axes

_MAX_PATCH_NUMEL = 1 << 24


class StopForward(Exception):
    """Raised to abort the model's forward once all required observations are collected."""


class Observation(NamedTuple):
    """The ``inputs`` of one matmul with matrix ``matrix_index`` of weight ``name``.

    ``geometry`` is the stride, padding and dilation of a convolution, and None otherwise.
    """

    name: str
    matrix_index: int
    inputs: Tensor
    geometry: tuple[Any, ...] | None = None

    def iter_rows(self, axes: Axes) -> Iterator[Tensor]:
        """Yield ``inputs`` as float32 ``[matrices, rows, in]``. Convolution patches are chunked to bound memory."""
        if self.geometry is None:
            yield self.inputs.reshape(1, -1, self.inputs.shape[-1]).float()
            return
        (stride, padding, dilation) = (list(values) * (len(axes.shape[2:]) // len(values)) for values in self.geometry)
        kernel = axes.shape[2:]
        for samples in self.inputs.split(max(1, _MAX_PATCH_NUMEL // (self.inputs[0].numel() * math.prod(kernel)))):
            patches = F.pad(samples.float(), [side for pad in reversed(padding) for side in (pad, pad)])
            for dim, (size, step, spacing) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
                patches = patches.unfold(dim, (size - 1) * spacing + 1, step)[..., ::spacing]
            grouped = patches.unflatten(1, (axes.groups, -1)).movedim((1, 2), (0, -1))
            yield grouped.reshape(axes.groups, -1, math.prod(axes.shape[1:]))


def _get_storage_pointer(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class MatmulObserver(TorchDispatchMode):
    """Calls ``on_matmul`` for each matmul with one of ``weights``, which are identified by their storage.

    For each of ``residual_weights``, it also calls ``on_stream`` with the result of the residual addition. It
    raises `StopForward` once all weights in ``stop_after`` have been reported.
    """

    def __init__(
        self,
        weights: Mapping[str, tuple[Tensor, Axes]],
        on_matmul: Callable[[Observation], None],
        on_stream: Callable[[str, Tensor], None] | None = None,
        residual_weights: Collection[str] = (),
        stop_after: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.weights = weights
        self.on_matmul = on_matmul
        self.on_stream = on_stream
        self.residual_weights = residual_weights
        self.pending_names = set(stop_after)
        self.stops_early = bool(stop_after)
        # By storage pointer: each weight or copy of one, its name, and the matrix indices of a partial copy.
        self.regions: dict[int, list[tuple[Tensor, str, Tensor | None]]] = {}
        for name, (weight, _) in weights.items():
            self.regions.setdefault(_get_storage_pointer(weight), []).append((weight, name, None))
        self.residual_branches: dict[int, tuple[str, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = get_base_name(func)
        observations = list(self._iter_observations(op, args))
        for observation in observations:
            if observation.inputs.numel():
                self.on_matmul(observation)
            self._mark_reported(None if observation.name in self.residual_weights else observation.name)
        branch_name = self._find_residual_branch(args) if self.residual_branches else None
        result = func(*args, **kwargs or {})
        if (
            branch_name
            and op == "add"
            and all(isinstance(operand, Tensor) and operand.shape == result.shape for operand in args[:2])
        ):
            self.residual_branches = {
                key: entry for key, entry in self.residual_branches.items() if entry[0] != branch_name
            }
            if self.on_stream:
                self.on_stream(branch_name, result)
            self._mark_reported(branch_name)
        elif source := next(
            (observation.name for observation in observations if observation.name in self.residual_weights), branch_name
        ):
            self.residual_branches |= {
                _get_storage_pointer(tensor): (source, tensor) for tensor in collect_tensors(result)
            }
        elif (op in COPY_OPS or op == "index") and not func.is_view and (match := self._find_weight(args[0])):
            name, matrix_indices = match
            selected_indices = (
                matrix_indices[args[1][0].cpu()].flatten() if op == "index" and args[0].dim() == 3 else matrix_indices
            )
            self.regions[_get_storage_pointer(result)] = [(result, name, selected_indices)]
        elif not (observations or func.is_view or op == "embedding"):
            self._register_derived_weight(args, result)
        return result

    def _register_derived_weight(self, args: Any, result: Any) -> None:
        """Register ``result`` as a weight's alias if it derives from it with equal shape, like ``weight * 0.5``."""
        output = result[0] if isinstance(result, tuple) and result else result
        for operand in args[:2] if isinstance(output, Tensor) and output.layout == torch.strided else ():
            if isinstance(operand, Tensor) and operand.shape == output.shape and (match := self._find_weight(operand)):
                self.regions.setdefault(_get_storage_pointer(output), [(output, *match)])

    def _mark_reported(self, name: str | None) -> None:
        self.pending_names -= {name}
        if self.stops_early and not self.pending_names:
            raise StopForward

    def _find_residual_branch(self, args: Any) -> str | None:
        """Return the name of the residual weight from whose output an operand in ``args`` was computed, if any."""
        entries = (self.residual_branches.get(_get_storage_pointer(arg)) for arg in args[:2] if isinstance(arg, Tensor))
        return next((entry[0] for entry in entries if entry), None)

    def _find_weight(self, operand: Any) -> tuple[str, Tensor] | None:
        """Return the name of the weight that ``operand`` aliases and the indices of its matrices, or None."""
        if type(operand) not in (Tensor, torch.nn.Parameter) or operand.dim() < 2 or operand.layout != torch.strided:
            return None
        for region, name, matrix_indices in self.regions.get(_get_storage_pointer(operand), ()):
            offset = operand.storage_offset() - region.storage_offset()
            if 0 <= offset < region.numel():
                axes, matrix_count = self.weights[name][1], len(operand) if operand.dim() == 3 else 1
                if not axes.is_stack:
                    return name, torch.zeros(matrix_count, dtype=torch.long)
                region_indices = (offset + torch.arange(matrix_count) * operand.stride(0)) // math.prod(axes.shape[-2:])
                return name, region_indices if matrix_indices is None else matrix_indices[region_indices]
        return None

    def _reorder_head_inputs(self, name: str, operand: Tensor, inputs: Tensor) -> Tensor:
        """Return ``inputs`` in the feature order of weight ``name``.

        einsum may flatten its two contracted dimensions in either order. The values of ``operand`` show which.
        """
        weight, axes = self.weights[name]
        if not axes.reduce_dim or operand[0].T.equal(axes.to_matrices(weight)[0].to(operand.dtype)):
            return inputs
        return inputs.unflatten(-1, axes.shape[:0:-1]).mT.flatten(-2)

    def _iter_observations(self, op: str, args: Any) -> Iterator[Observation]:
        if op == "convolution" and (match := self._find_weight(args[1])):
            weight = self.weights[match[0]][0]
            has_extra_dim = args[0].dim() > weight.dim()  # A 1-D convolution that runs as a 2-D one.
            yield Observation(
                match[0],
                0,
                args[0].squeeze(2) if has_extra_dim else args[0],
                tuple(values[has_extra_dim:] for values in args[3:6]),
            )
        if op not in MATMUL_OPS:
            return
        left, right = args[MATMUL_OPS[op] :][:2]
        for weight, inputs in ((right, left), (left, right.mT)):
            if (match := self._find_weight(weight)) is None:
                continue
            name, matrix_indices = match
            axes = self.weights[name][1]
            if axes.is_per_head:
                yield Observation(
                    name, 0, self._reorder_head_inputs(name, weight if weight is right else weight.mT, inputs)
                )
                continue
            if inputs.shape[-1] != axes.shape[axes.reduce_dim] * (math.prod(axes.shape[2:]) if axes.is_conv else 1):
                continue
            if op.startswith("grouped_mm"):
                ends = args[2].tolist()
                for matrix_index, start, end in zip(matrix_indices.tolist(), [0, *ends], ends, strict=False):
                    yield Observation(name, matrix_index, inputs[start:end])
            elif len(unique_indices := matrix_indices.unique().tolist()) == 1:
                yield Observation(name, unique_indices[0], inputs)
            else:
                yield from (
                    Observation(name, matrix_index, inputs[matrix_indices == matrix_index])
                    for matrix_index in unique_indices
                )
