"""`export_onnx`: verifies the sparsity pattern in the exported graph, and its outputs in onnxruntime."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from astra_fx._utils.atomic_write import PathLike, atomic_write
from astra_fx._utils.model_calls import CallArgs, get_device, move_to_device, override_config, to_call_args
from astra_fx.export.onnx.graph_io import export_float_graph, write_graph
from astra_fx.export.onnx.record import WeightRecord, write_record
from astra_fx.kernels.cpu.packing import require_host_isa
from astra_fx.kernels.onnxruntime.library import build_library, find_linker
from astra_fx.kernels.onnxruntime.opset import LIBRARY_NAME
from astra_fx.kernels.packed_module import unpack_model_temporarily
from astra_fx.model.plan import Plan, unwrap_model
from astra_fx.model.rotated import keep_cores_in_state_dict
from astra_fx.serving.output_check import OutputChecker
from astra_fx.sparsity.counting import count_nonzeros
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.model import get_verified_plan

_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 3e-2
"""Relative to an output's norm."""
_STATIC_RANGE_ADVICE = (
    "The file clips activations to the calibrated range: quantize on data like these inputs, or exclude "
    "sensitive layers"
)
_MAX_SINGLE_FILE_BYTES = 1_800_000_000
"""Protobuf cannot hold 2 GiB, so a larger model gets an external data file."""


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    runtime: str | None = None,
    compact: bool = False,
    check: bool | Sequence[Any] = True,
    pattern: str | Pattern | None = None,
    **options: Any,
) -> Path:
    """Write the model, in eval mode, to an ONNX file. After `quantize`, it is int8.

    Nothing is written unless the pattern holds in the file too, along each node's reduction axis.

    Args:
        model: A sparse model.
        example_inputs: A tuple of positional inputs, a mapping of keyword inputs, or one tensor.
        path: The file, which is replaced atomically.
        runtime: ``"onnxruntime"`` also writes ``libastra_fx_ops.so`` beside the file. With that library registered,
            onnxruntime runs the sparse kernels; without it, standard operators. Inputs, outputs and activations are
            float32. The default is a file for TensorRT, with QuantizeLinear and DequantizeLinear for int8.
        compact: Store the weights without their zeros, as a ``runtime`` always does. Runtimes expand them on loading.
        check: Require that onnxruntime gives the model's outputs on the example, and on any further inputs that
            you list here.
        pattern: For a model with no plan, such as one from a plain checkpoint, the pattern of its zeros.
        options: For ``torch.onnx.export``, such as ``dynamic_shapes``. Outputs that the model names, as
            transformers' do, keep those names.

    Returns:
        The path.

    Raises:
        ValueError: If a weight violates its pattern.
        RuntimeError: If the exported graph violates it, or its outputs differ; or if ``runtime`` finds no linker.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> bool(astra_fx.verify(astra_fx.export_onnx(model, (x,), "model.onnx")))
        True
    """
    if runtime not in (None, "onnxruntime"):
        raise ValueError(f"runtime: expected None or 'onnxruntime', got {runtime!r}")
    if runtime:
        find_linker()
        require_host_isa()
    model = unwrap_model(model)
    with unpack_model_temporarily(model), override_config(model, "use_cache", False), keep_cores_in_state_dict():
        plan = get_verified_plan(model, "export the model", pattern)
        args, kwargs = move_to_device(to_call_args(example_inputs), get_device(model))
        call = (args, kwargs | (options.pop("kwargs", None) or {}))
        calls = [call, *map(to_call_args, () if check is True else check)] if check else []
        with atomic_write(path) as temporary_path:
            if runtime:
                _write_library_model(model, plan, call, calls, temporary_path, options)
            else:
                _write_standard_model(model, plan, call, calls, temporary_path, options, compact=compact)
    return Path(path)


def _write_standard_model(
    model: nn.Module,
    plan: Plan,
    call: CallArgs,
    calls: list[CallArgs],
    path: Path,
    options: dict[str, Any],
    *,
    compact: bool,
) -> None:
    """Trace ``call``, write a file of standard operators, and check it on ``calls``."""
    from astra_fx.export.onnx.bitmask import clear_negative_zeros, compact_initializers
    from astra_fx.export.onnx.qdq import collect_int8_weights, quantize_graph, simulate_rounding

    byte_count = sum(tensor.nbytes for tensor in model.state_dict().values())
    use_external_data = options.pop("external_data", byte_count > _MAX_SINGLE_FILE_BYTES)
    proto = export_float_graph(model, call, options)
    records = _create_weight_records(proto, model, plan)
    clear_negative_zeros(proto)
    checker, rounding_errors = OutputChecker(model, calls, _get_tolerance(model)), None
    if weights := collect_int8_weights(model, plan):
        if calls:  # Otherwise an error of the exporter would be measured as rounding.
            checker.check_errors(checker.measure_graph_errors(copy.deepcopy(proto), path.parent))
        new_names = quantize_graph(proto, weights)
        records = {new_names.get(name, name): record for name, record in records.items()}
        if calls:
            rounding_errors = checker.measure_graph_errors(simulate_rounding(proto), path.parent)
    write_record(proto, records)
    if compact:
        compact_initializers(proto)
    write_graph(proto, path, external=use_external_data)
    del proto
    checker.check_errors(checker.measure_file_errors(path), rounding_errors, _STATIC_RANGE_ADVICE)


def _write_library_model(
    model: nn.Module, plan: Plan, call: CallArgs, calls: list[CallArgs], path: Path, options: dict[str, Any]
) -> None:
    """Trace ``call``, write the file and the operator library, and check ``calls`` with and without that library."""
    from astra_fx.export.onnx.bitmask import compact_initializers, narrow_initializers
    from astra_fx.serving.lowering import export_library_graph
    from astra_fx.serving.packed_copy import create_float32_copy, pack_for_library, to_cpu_float32

    use_external_data = options.pop("external_data", None)
    model_copy, (call, calls) = create_float32_copy(model), tree_map_only(Tensor, to_cpu_float32, (call, calls))
    checker = OutputChecker(model_copy, calls, _get_tolerance(model))
    pack_for_library(model_copy, plan)
    is_int8 = any(entry.qparams and entry.qparams.dtype_name == "int8" for entry in plan.values())
    rounding_errors = checker.measure_model_errors(model_copy) if is_int8 else None
    proto = export_library_graph(model_copy, call, options)
    del model_copy
    write_record(proto, _create_weight_records(proto, model, plan))
    compact_initializers(proto)
    narrow_initializers(proto)
    if use_external_data is None:
        use_external_data = sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > _MAX_SINGLE_FILE_BYTES
    write_graph(proto, path, external=use_external_data)
    del proto
    path.with_name(LIBRARY_NAME).write_bytes(build_library())
    checker.check_errors(
        checker.measure_file_errors(path, use_library=True), rounding_errors, "Exclude sensitive layers from quantize"
    )
    checker.check_errors(checker.measure_file_errors(path))


def _get_tolerance(model: nn.Module) -> float:
    is_exact = get_device(model).type == "cpu" and all(parameter.itemsize > 2 for parameter in model.parameters())
    return _TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE


def _create_weight_records(proto: Any, model: nn.Module, plan: Plan) -> dict[str, WeightRecord]:
    """Return a record for each sparse operand in ``proto``.

    The exporter renames, transposes, splits and rescales weights, but preserves their zeros. So an unsplit weight is
    identified by its element and nonzero counts, and a slice by satisfying one of the patterns in ``plan``.
    """
    from astra_fx.export.onnx.constants import iterate_weights

    records_by_counts: dict[tuple[int, int], list[WeightRecord]] = {}
    records_by_pattern: dict[str, WeightRecord] = {}
    for name, weight_plan in plan.items():
        if layout := weight_plan.layout:
            counts = (model.get_parameter(name).numel(), count_nonzeros(model.get_parameter(name)))
            if layout.pool or layout.pattern_type == "spec":
                record = WeightRecord(layout.name, counts[1])
            else:
                record = records_by_pattern[layout.name] = WeightRecord(layout.name)
            records_by_counts.setdefault(counts, []).append(record)
    records = {}
    for name, weight, axes in iterate_weights(proto):
        count_matches = records_by_counts.get((weight.numel(), count_nonzeros(weight)), [])
        candidates = count_matches or records_by_pattern.values()
        if satisfied := [record for record in candidates if not record.find_violation(weight, axes)]:
            records[name] = satisfied[0]
        elif count_matches:
            raise RuntimeError(f"in the exported graph, {name} {count_matches[0].find_violation(weight, axes)}")
    if records_by_counts and not records:
        raise RuntimeError("no matmul or convolution in the exported graph reads a sparse weight")
    return records
