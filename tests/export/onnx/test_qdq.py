"""ONNX export of quantized models."""

import collections
import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import astra_fx
from tests import models, utils


def count_optimized_operators(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return collections.Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def run_onnx(path, inputs):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {k: x.numpy() for k, x in inputs.items()})[0])


@pytest.mark.parametrize(
    ("name", "matmul_count", "convolution_count"), [("bert", 14, 0), ("gpt2", 9, 0), ("resnet", 1, 12)]
)
def test_export_writes_tensorrt_qdq_format_that_onnxruntime_fuses(tmp_path, name, matmul_count, convolution_count):
    model, inputs = models.create_quantized_model(name)
    path = astra_fx.export_onnx(model, inputs, tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert (
        len(astra_fx.verify(path).sparse)
        == len(astra_fx.verify(path, "2:4").sparse)
        == len(astra_fx.verify(model).sparse)
    )
    assert 1e-4 < utils.compute_relative_error(run_onnx(path, inputs), utils.compute_output(model, inputs)) < 0.05

    graph = onnx.load(path).graph
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert sum(array.size for array in initializers.values() if array.dtype == np.float32) < 0.3 * sum(
        array.size for array in initializers.values()
    )
    for node in graph.node:
        assert not node.op_type.startswith(("QLinear", "MatMulInteger"))
        if node.op_type.endswith("uantizeLinear"):
            scale, zero_point = initializers[node.input[1]], initializers[node.input[2]]
            assert (zero_point.dtype, zero_point.any(), (scale > 0).all()) == (np.int8, False, True)
            assert scale.ndim == (node.input[0] in initializers)

    fused = count_optimized_operators(path)
    assert fused["MatMulIntegerToFloat"] + fused["QLinearMatMul"] + fused["QGemm"] == matmul_count, fused
    assert (fused["QLinearConv"], fused["Conv"], fused["FusedConv"]) == (convolution_count, 0, 0)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_adjacent_int8_weights_cannot_saturate_16_bit_sums(tmp_path, name):
    model, inputs = models.create_quantized_model(name)
    graph = onnx.load(astra_fx.export_onnx(model, inputs, tmp_path / "model.onnx", check=False)).graph
    dequantized_names = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    weights = [
        numpy_helper.to_array(tensor).astype(int) for tensor in graph.initializer if tensor.name in dequantized_names
    ]
    assert len(weights) > 10
    for weight in weights:
        rows = weight.T if weight.ndim == 2 else np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
        assert 100 < np.abs(rows[:, 1:] + rows[:, :-1]).max() <= (2**15 - 1) // 255


def test_compact_export_handles_negative_batch_norm_scale(tmp_path):
    model, x = models.randomize_biases(models.create_convnet()), torch.randn(8, 3, 8, 8)
    model[4].weight.data.normal_()
    astra_fx.prune(model, [x])
    astra_fx.quantize(model, [x])
    path = astra_fx.export_onnx(astra_fx.accelerate(copy.deepcopy(model)), x, tmp_path / "model.onnx", compact=True)
    assert len(astra_fx.verify(path).sparse) == 2
    assert utils.compute_relative_error(run_onnx(path, {"input": x}), model(x)) < 0.03


def test_outlier_tokens_keep_float_activations_and_verify_finds_violation(tmp_path):
    model, x = utils.prune_by_magnitude_(nn.Linear(128, 128), "weight"), torch.randn(1, 300, 128)
    x[0, 0] *= 1000
    astra_fx.quantize(model, [x])
    path = astra_fx.export_onnx(model, x, tmp_path / "model.onnx")
    proto = onnx.load(path)
    assert "QuantizeLinear" not in {node.op_type for node in proto.graph.node}
    assert utils.compute_relative_error(run_onnx(path, {"input": x})[0, 1:], model(x)[0, 1:]) < 0.02
    weight = next(tensor for tensor in proto.graph.initializer if len(tensor.dims) == 2)
    values = numpy_helper.to_array(weight).copy()
    values[4:8, 3] = 1
    weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    onnx.save(proto, path)
    assert "[4, 3]" in str(astra_fx.verify(path))


def create_quantized_layer(dtype=torch.float32):
    torch.manual_seed(0)
    model, x = utils.prune_by_magnitude_(nn.Linear(16, 8), "weight").to(dtype), models.create_batch()[0].to(dtype)
    astra_fx.quantize(model, [x])
    return model, x


def test_check_rejects_error_that_rounding_does_not_explain(tmp_path):
    model, x = create_quantized_layer()
    model.register_forward_hook(lambda _, args, logits: logits.masked_fill(torch.arange(8) == 7, -1e9))
    path = astra_fx.export_onnx(model, x, tmp_path / "model.onnx")
    assert 0.05 < utils.compute_relative_error(run_onnx(path, {"input": 2 * x})[:, :7], model(2 * x)[:, :7]) < 0.25
    with pytest.raises(RuntimeError, match=r"rounding explains 0\.00"):
        astra_fx.export_onnx(model, x, path, check=[2 * x])
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_near_zero_batch_norm_scale_does_not_overflow_the_bias(tmp_path):
    model, x = models.create_convnet().eval()[:7], torch.randn(8, 3, 8, 8)
    model[4].weight.data[:3], model[4].bias.data[:3] = torch.tensor([1e-6, -1e-9, 0]), 0.5
    astra_fx.quantize(utils.prune_by_magnitude_(model, "6.weight"), [x])
    path = astra_fx.export_onnx(model, x, tmp_path / "model.onnx")
    assert count_optimized_operators(path)["QLinearConv"] == 3
    assert utils.compute_relative_error(run_onnx(path, {"input": x}), model(x)) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quantized_bfloat16_model_exports_int8(tmp_path, dtype):
    model, x = create_quantized_layer(torch.bfloat16)
    path = astra_fx.export_onnx(model.to(dtype), x.to(dtype), tmp_path / "model.onnx", check=dtype == torch.float32)
    onnx.checker.check_model(path, full_check=True)
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in onnx.load(path).graph.node}
    assert astra_fx.verify(path)


def test_float16_int8_needs_opset_19(tmp_path):
    model, x = create_quantized_layer(torch.float16)
    with pytest.raises(ValueError, match="opset_version=19 or higher, but the opset is 18"):
        astra_fx.export_onnx(model, x, tmp_path / "model.onnx", opset_version=18)
    assert astra_fx.verify(astra_fx.export_onnx(model, x, tmp_path / "model.onnx"))


def test_embedding_and_compact_format_use_types_that_tensorrt_documents(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 30), nn.Linear(30, 256), nn.ReLU(), nn.Linear(256, 512))
    x = torch.randint(50, (4, 32))
    astra_fx.quantize(utils.prune_by_magnitude_(model, "3.weight"), [x])
    plain, compact = (astra_fx.export_onnx(model, x, tmp_path / f"{flag}.onnx", compact=flag) for flag in (False, True))
    assert compact.stat().st_size < 0.85 * plain.stat().st_size
    assert run_onnx(compact, {"input": x}).equal(run_onnx(plain, {"input": x}))
    assert count_optimized_operators(compact) == count_optimized_operators(plain)
    assert astra_fx.verify(compact)
    graph = onnx.shape_inference.infer_shapes(onnx.load(compact)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.input)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    operators = collections.defaultdict(set)
    for node in graph.node:
        operators[types[node.input[0]]].add(node.op_type)
    assert operators[onnx.TensorProto.INT8] == {"DequantizeLinear"}
    assert not operators[onnx.TensorProto.UINT8]
    assert "CumSum" in operators[onnx.TensorProto.FLOAT] - operators[onnx.TensorProto.INT32]


def test_verify_reads_weights_after_onnxruntime_dynamic_quantization(tmp_path):
    model, x = models.create_convnet().eval(), torch.randn(2, 3, 8, 8)
    astra_fx.prune(model, [x], method="magnitude", include=["3", "6", "10"])
    float_path = astra_fx.export_onnx(model, x, tmp_path / "float.onnx")
    proto = onnx.load(float_path)
    del proto.graph.value_info[:]  # quantize_dynamic transposes a Gemm's weight without updating its shape here.
    onnx.save(proto, float_path)
    for weight_type in (QuantType.QInt8, QuantType.QUInt8):
        quantize_dynamic(float_path, tmp_path / "int8.onnx", weight_type=weight_type, per_channel=True)
        result = astra_fx.verify(tmp_path / "int8.onnx")
        assert (len(result.sparse), result.failures) == (3, {})
