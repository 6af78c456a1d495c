"""Exports a float ONNX graph, writes it, and converts a model's inputs for onnxruntime. It imports onnx lazily."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import (
    CallArgs,
    collect_tensors,
    get_device,
    isolate_forward,
    move_to_device,
    override_config,
    use_eval_mode,
)

_MIN_EXTERNAL_BYTES = 1024


def export_float_graph(
    model: nn.Module, call: CallArgs, options: dict[str, Any], capture: Callable[[CallArgs], Any] | None = None
) -> Any:
    """Return the ``ModelProto`` that ``torch.onnx.export`` gives with ``options``, without any verification.

    ``capture`` replaces the exporter's own tracing, and returns the ``ExportedProgram`` of ``model`` for a call.
    """
    with use_eval_mode(model), contextlib.ExitStack() as stack, warnings.catch_warnings():
        # transformers' grouped matmul for experts has no ONNX operator; its batched one has.
        stack.enter_context(override_config(model, "_experts_implementation", "batched_mm"))
        if capture is None:
            # The exporter computes wrong strides for fused attention with a bias, as in T5. It decomposes it anyway.
            stack.enter_context(override_config(model, "_attn_implementation", "eager"))
        warnings.simplefilter("ignore", FutureWarning)  # The exporter itself calls deprecated functions.
        warnings.filterwarnings("ignore", "# The axis name")  # It warns even if the two names are equal.
        # Its constant folding evaluates log(0) in T5, on a branch that is never selected.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"onnx\.reference")
        # Copy the inputs, since the exporter merges two inputs that are the same tensor.
        args, kwargs = move_to_device(call, get_device(model), copy=True)
        options = {"verbose": False, "output_names": _get_output_names(model, call), **options}
        program = torch.onnx.export(capture((args, kwargs)) if capture else model, args, kwargs=kwargs, **options)
    if program is None:
        raise ValueError("export_onnx needs the dynamo exporter: omit dynamo=False")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It has stack traces, with the paths of the exporting machine.
    return program.model_proto


def _get_output_names(model: nn.Module, call: CallArgs) -> list[str] | None:
    args, kwargs = move_to_device(call, get_device(model), copy=True)
    with isolate_forward(model):
        outputs = model(*args, **kwargs)
    if not isinstance(outputs, Mapping):
        return None
    counts = {str(key): len(collect_tensors(value)) for key, value in outputs.items()}
    names = [key if count == 1 else f"{key}.{index}" for key, count in counts.items() for index in range(count)]
    return [f"{name}.output" if name in kwargs else name for name in names]


def write_graph(proto: Any, path: Path, *, external: bool) -> None:
    """Write ``proto`` to ``path``. With ``external``, large initializers go into ``{path}.data``."""
    import onnx

    # onnx.save could mark them itself, but raises if the working directory has a file of that name.
    for tensor in proto.graph.initializer if external else ():
        if len(tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
            onnx.external_data_helper.set_external_data(tensor, path.name + ".data")
    onnx.save(proto, path, "protobuf")


def create_feeds(session: Any, call: CallArgs) -> dict[str, Any]:
    """Return the tensors of ``call`` as inputs of an onnxruntime ``session``: matched by name, or else in order."""
    names = [graph_input.name for graph_input in session.get_inputs()]
    inputs = [call[1][name] for name in names] if set(names) <= set(call[1]) else collect_tensors(call)
    return {name: x.detach().cpu().numpy() for name, x in zip(names, inputs, strict=True)}


def create_dynamic_shapes(inputs: Mapping[str, Tensor]) -> dict[str, dict[int, Any]]:
    """Return ``dynamic_shapes`` with a dynamic batch size, and a dynamic length for tokens and raw audio."""
    return {key: dict.fromkeys(range(2 if x.dim() == 2 else 1), torch.export.Dim.AUTO) for key, x in inputs.items()}
