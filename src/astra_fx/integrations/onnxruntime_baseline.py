"""The dense model in onnxruntime int8 with fused operators, which is the standard baseline for CPU serving."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import isolate_forward, override_config
from astra_fx.export.onnx.graph_io import create_dynamic_shapes, create_feeds, export_float_graph, write_graph
from astra_fx.integrations.tasks.base import Batch
from astra_fx.kernels.cpu.isa import get_host_isa
from astra_fx.serving.output_check import OutputChecker, create_session

_FUSION_TOLERANCE = 1e-3
_DYNAMIC_OP_TYPES = ["MatMul", "Attention", "Gather", "EmbedLayerNormalization"]


def quantize_onnx(
    model: Any, output_path: Path, calibration_batches: Sequence[Batch] | None, *, use_external_data: bool = False
) -> None:
    """Quantize ``model`` statically on ``calibration_batches``, or dynamically if that is None.

    onnxruntime's manual recommends static quantization for convolutional models, and dynamic for the others.
    """
    import onnx
    from onnxruntime import quantization

    options: dict[str, Any] = {
        "per_channel": True,
        "use_external_data_format": use_external_data,
        # Without VNNI, full-range weights saturate the accumulator, which would understate the baseline's quality.
        "reduce_range": not getattr(get_host_isa(), "has_vnni", False),
    }
    if calibration_batches is None:
        options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # For the outputs of fused operators.
        quantization.quantize_dynamic(model, output_path, op_types_to_quantize=_DYNAMIC_OP_TYPES, **options)
        return
    feeds = ({key: tensor.numpy() for key, tensor in batch.items()} for batch in calibration_batches)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    quantization.quantize_static(model, output_path, reader, activation_type=quantization.QuantType.QUInt8, **options)


class _SelectedOutputs(nn.Module):
    """Takes positional inputs, as the TorchScript exporter requires."""

    def __init__(self, model: nn.Module, input_names: list[str], output_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names, self.output_names = model, input_names, output_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(**dict(zip(self.input_names, inputs, strict=True)))
        return tuple(outputs[name] for name in self.output_names)


def _export_for_bert_optimizer(wrapper: Any, batch: Batch, path: Path) -> Any:
    """onnxruntime's own optimizer matches the attention of text encoders, in the TorchScript exporter's graphs."""
    from onnxruntime.transformers import optimizer

    names = {"input_names": wrapper.input_names, "output_names": wrapper.output_names}
    axes = {name: {0: "batch", 1: "length"} for name in batch}
    with override_config(wrapper, "_attn_implementation", "eager"):
        torch.onnx.export(wrapper, (*batch.values(),), path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)
    sizes = wrapper.model.config.num_attention_heads, wrapper.model.config.hidden_size
    optimized = optimizer.optimize_model(str(path), "bert", *sizes, opt_level=0)
    optimized.topological_sort()
    optimized.model.opset_import.add(domain="com.microsoft", version=1)
    return optimized.model


def _export_for_onnxscript(wrapper: Any, batch: Batch, dynamic_shapes: Any) -> Any:
    """onnxscript's rewrite rules match the dynamo exporter's graphs."""
    from onnxscript.optimizer import optimize
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    names = {"input_names": wrapper.input_names, "output_names": wrapper.output_names}
    shapes = dynamic_shapes and ((*dynamic_shapes.values(),),)
    program: Any = torch.onnx.export(wrapper, (*batch.values(),), dynamic_shapes=shapes, verbose=False, **names)
    optimize_for_ort(program.model)
    optimize(program.model, input_size_limit=2**30, output_size_limit=2**30)  # It concatenates q, k and v.
    for node in program.model.graph:
        if (sizes := node.attributes.get("qkv_hidden_sizes")) and len(set(sizes.value)) == 1:
            del node.attributes["qkv_hidden_sizes"]  # The quantizer skips a node that has it.
    return program.model_proto


def _is_convolutional(model: nn.Module) -> bool:
    counts = [
        sum(isinstance(module, types) for module in model.modules()) for types in (nn.Conv1d | nn.Conv2d, nn.Linear)
    ]
    return counts[0] > counts[1]


def write_int8_model(
    model: Any, batches: Sequence[Batch], path: Path, *, output_count: int | None = None, is_dynamic: bool = True
) -> bool:
    """Write the first ``output_count`` outputs of a transformers ``model``, and return False if fusing it failed.

    ``batches[0]`` is traced, the last batch checks the fused graph, and all calibrate a convolutional model.
    """
    batch, float_path = dict(batches[0]), path.with_suffix(".float.onnx")
    use_external_data = sum(parameter.nbytes for parameter in model.parameters()) > 2**30
    dynamic_shapes, is_convolutional = create_dynamic_shapes(batch) if is_dynamic else None, _is_convolutional(model)

    def write_float_model(proto: Any) -> None:
        del proto.graph.value_info[:]
        write_graph(proto, float_path, external=use_external_data)

    with override_config(model, "use_cache", False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporters warn about their deprecation and about each traced branch.
        with isolate_forward(model):
            output_names = [name for name, value in model(**batch).items() if isinstance(value, Tensor)]
        wrapper, is_fused = _SelectedOutputs(model, list(batch), output_names[:output_count]).eval(), False
        if not is_convolutional:
            # The exporters and the optimizers raise many types for an architecture that they do not support.
            with contextlib.suppress(Exception):
                if model.main_input_name == "input_ids" and not model.can_generate():
                    write_float_model(_export_for_bert_optimizer(wrapper, batch, float_path))
                else:
                    write_float_model(_export_for_onnxscript(wrapper, batch, dynamic_shapes))
                checker = OutputChecker(wrapper, [((*batches[-1].values(),), {})], _FUSION_TOLERANCE)
                checker.check_errors(checker.measure_file_errors(float_path))
                is_fused = True
        if not is_fused:
            write_float_model(export_float_graph(model, ((), batch), {"dynamic_shapes": dynamic_shapes}))
    quantize_onnx(float_path, path, batches if is_convolutional else None, use_external_data=use_external_data)
    for file in (float_path, float_path.with_name(f"{float_path.name}.data")):
        file.unlink(missing_ok=True)
    return is_fused or is_convolutional


class OnnxModel:
    """An onnxruntime session with the call interface of the transformers model ``template``."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, path: Path, template: Any, *, use_library: bool = False) -> None:
        self.session = create_session(path, use_library=use_library)
        files = path, path.with_name(f"{path.name}.data")
        self.size_bytes = sum(file.stat().st_size for file in files if file.exists())
        self.forward, self.config = template.forward, template.config

    def can_generate(self) -> bool:
        """Return False, since the graph has no KV cache."""
        return False

    def __call__(self, **inputs: Any) -> dict[str, Tensor]:
        arrays = self.session.run(None, create_feeds(self.session, ((), inputs)))
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, arrays), strict=True))
