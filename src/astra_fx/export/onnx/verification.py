"""Verifies the sparsity pattern of the weights in an ONNX file."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from astra_fx.export.onnx.constants import iterate_weights
from astra_fx.export.onnx.record import read_record
from astra_fx.kernels.onnxruntime.opset import DOMAIN
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.result import VerificationResult, verify_by_values


def verify_onnx(path: Path, pattern: str | Pattern | None) -> VerificationResult:
    """Verify the file against ``pattern``, or else against the record from `export_onnx`, or else by its values."""
    model = _load_graph(path)
    try:
        return _verify_graph(model, pattern)
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError, ArithmeticError, MemoryError) as error:
        raise ValueError(f"{path} is corrupt or cannot be read ({type(error).__name__}: {error})") from error


def count_library_weights(path: Path) -> int:
    """Return how many weights of the file the operator library multiplies."""
    nodes = onnx.load(path, format="protobuf", load_external_data=False).graph.node
    return sum(len(node.output) for node in nodes if (node.domain, node.op_type) == (DOMAIN, "PackedMatMul"))


def _load_graph(path: Path) -> onnx.ModelProto:
    """Return the model with its external data."""
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"{path} is truncated, corrupt or no ONNX file ({error})") from error
    if not model.graph.node:
        raise ValueError(f"{path} holds no ONNX graph")
    return model


def _verify_graph(model: onnx.ModelProto, pattern: str | Pattern | None) -> VerificationResult:
    if pattern is not None or (records := read_record(model)) is None:
        return verify_by_values(iterate_weights(model), pattern)
    result = VerificationResult()
    for name, weight, axes in iterate_weights(model):
        if name in records:
            result.add_outcome(name, records[name].pattern_name, records[name].find_violation(weight, axes))
        else:
            result.dense.append(name)
    missing_names = records.keys() - result.sparse.keys() - result.failures.keys()
    if missing_names and not result.failures:  # A graph optimizer has renamed the weights.
        return verify_by_values(iterate_weights(model), records[min(missing_names)].pattern_name)
    return result
