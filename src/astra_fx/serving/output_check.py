"""Compares the outputs of an ONNX file in onnxruntime with those of the model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import CallArgs, collect_tensors, get_device, isolate_forward, move_to_device
from astra_fx.calibration.output_error import compute_output_error
from astra_fx.export.onnx.graph_io import create_feeds, write_graph
from astra_fx.kernels.onnxruntime.library import get_library_path

_ROUNDING_FACTOR, _ROUNDING_MARGIN, _MAX_INT8_TOLERANCE = 3.0, 0.01, 0.25
"""An int8 file's tolerance adds a multiple of the measured rounding error and a margin, up to the maximum."""


def create_session(path: Path, *, use_library: bool = False, optimize: bool = True) -> Any:
    """Return a CPU session with torch's thread count. The library is this package's, never a file beside ``path``."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if use_library:
        options.register_custom_ops_library(get_library_path())
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _compute_outputs(model: nn.Module, call: CallArgs) -> list[Tensor]:
    with isolate_forward(model):
        args, kwargs = move_to_device(call, get_device(model), copy=True)
        return move_to_device(collect_tensors(model(*args, **kwargs)), torch.device("cpu"))


class OutputChecker:
    """Holds a model's outputs for ``calls``. Each measurement is the maximum relative error of each output."""

    def __init__(self, model: nn.Module, calls: Sequence[CallArgs], tolerance: float) -> None:
        self.calls, self.tolerance = calls, tolerance
        self.expected = [_compute_outputs(model, call) for call in calls]
        self.has_bfloat16 = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())

    def _compute_errors(self, outputs_by_call: Iterable[list[Tensor]]) -> list[float]:
        errors = [
            [compute_output_error(*pair) for pair in zip(outputs, expected, strict=True)]
            for outputs, expected in zip(outputs_by_call, self.expected, strict=True)
        ]
        return [max(output_errors) for output_errors in zip(*errors, strict=True)]

    def measure_model_errors(self, model: nn.Module) -> list[float]:
        """Measure another torch model."""
        return self._compute_errors(_compute_outputs(model, call) for call in self.calls)

    def measure_graph_errors(self, proto: Any, parent_directory: Path) -> list[float]:
        """Measure an intermediate graph, without fusion. It moves the data out of ``proto``."""
        with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
            path = Path(directory) / "model.onnx"
            write_graph(proto, path, external=True)
            return self.measure_file_errors(path, optimize=False)

    def measure_file_errors(self, path: Path, **session_options: bool) -> list[float]:
        """Measure a file. ``session_options`` are for `create_session`."""
        if not self.calls:
            return []
        try:
            session = create_session(path, **session_options)
            arrays_by_call = [session.run(None, create_feeds(session, call)) for call in self.calls]
        except Exception as error:
            advice = ". It has few bfloat16 kernels: export model.float(), or pass check=False" * self.has_bfloat16
            raise RuntimeError(f"onnxruntime cannot run the exported model on a CPU ({error}){advice}") from error
        return self._compute_errors(list(map(torch.from_numpy, arrays)) for arrays in arrays_by_call)

    def check_errors(
        self, errors: Sequence[float], rounding_errors: Sequence[float] | None = None, advice: str = ""
    ) -> None:
        """Raise RuntimeError if an error exceeds the tolerance, which ``rounding_errors`` widen for int8."""
        for index, error in enumerate(errors):
            limit, details = self.tolerance, ""
            if rounding_errors:
                limit = min(limit + _ROUNDING_MARGIN + _ROUNDING_FACTOR * rounding_errors[index], _MAX_INT8_TOLERANCE)
                details = f". int8 rounding explains {rounding_errors[index]:.2g}. {advice}"
            if error > limit:
                raise RuntimeError(
                    f"in onnxruntime, output {index} is off by {error:.2g} of its norm (limit {limit:.2g}){details}"
                )
