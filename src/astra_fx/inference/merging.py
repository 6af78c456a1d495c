"""Packs CUDA weights that read one input as one matrix, which the compile backend multiplies by once."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from astra_fx.kernels import registry
from astra_fx.kernels.cuda.kernels import CudaKernel
from astra_fx.kernels.cuda.packing_format import MergedRows
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.plan import get_plan
from astra_fx.model.rotated import get_layers_by_core_name


def merge_sibling_weights(model: nn.Module, scope: nn.Module) -> None:
    """Merge the packed siblings in the submodule ``scope`` that have one parent or one transform. No value changes."""
    scope_weights, rotated_layers = set(map(id, scope.parameters())), get_layers_by_core_name(model)
    groups: dict[Any, list[str]] = {}
    for name, entry in get_plan(model).items():
        weight = model.get_parameter(name) if entry.shared_input_id else None
        if isinstance(weight, PackedTensor) and id(weight) in scope_weights and _is_mergeable(weight):
            descriptor, rotated_layer = weight.descriptor, rotated_layers.get(name)
            scope_key = id(rotated_layer.transform) if rotated_layer else tuple(name.split(".")[:-2])
            key = entry.shared_input_id, scope_key, descriptor.kernel, descriptor.spec.input_key
            groups.setdefault((*key, weight.shape[1], weight.dtype, weight.device), []).append(name)
    for names in groups.values():
        if len(names) > 1:
            _merge_weights(list(map(model.get_parameter, names)))


def _is_mergeable(weight: PackedTensor) -> bool:
    is_linear = weight.dim() == 2 and weight.descriptor.problem.axes.reduce_dim == 1
    return is_linear and issubclass(weight.descriptor.kernel, CudaKernel) and weight.merged_source is None


@torch.no_grad()
def _merge_weights(weights: Sequence[Any]) -> None:
    """Replace ``weights`` in their modules, unless no backend supports the shape of their concatenation."""
    first, problems = weights[0].descriptor, [weight.descriptor.problem for weight in weights]
    kernel, qparams, row_count = first.kernel, None, sum(map(len, weights))
    if kernel.is_quantized:
        row_scale_bytes = b"".join(problem.qparams.row_scale_bytes for problem in problems)
        qparams = dataclasses.replace(first.problem.qparams, row_scale_bytes=row_scale_bytes)
    axes = dataclasses.replace(first.problem.axes, shape=(row_count, first.problem.in_features))
    problem = dataclasses.replace(first.problem, axes=axes, qparams=qparams)
    matrix = registry.get_kernel_matrix(kernel, torch.cat([weight.to_dense_tensor() for weight in weights]), problem)
    if matrix is None or registry.get_unsupported_reason(kernel, matrix, problem, first.dtype):
        return
    source = type(weights[0]).from_matrix(matrix, kernel, problem, first.dtype)
    checksums = source.packed_data.view(-1, 64).sum(0).cpu()
    key, start = hashlib.sha256(checksums.numpy().tobytes()).hexdigest()[:16], 0
    for weight in weights:
        packing_format = source.descriptor.spec.packing_format + MergedRows(key, start, row_count).suffix
        spec = weight.descriptor.spec._replace(packing_format=packing_format)
        merged = source.select_rows(start, dataclasses.replace(weight.descriptor, spec=spec), weight.was_trainable)
        owners = weight.list_owners()
        for owner in owners:
            owner.register_parameter("weight", merged)
        PackedModule.install_weight(owners, merged)
        start += len(weight)
