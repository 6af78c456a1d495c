"""The operator library in a stock onnxruntime, on hand-built nodes."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from astra_fx.kernels.base import multiply_dense
from astra_fx.kernels.cpu import isa
from astra_fx.kernels.cpu.stages import AttentionStage, NormStage
from astra_fx.kernels.cpu.structs import ACTIVATIONS
from astra_fx.kernels.epilogue import Epilogue, apply_epilogue
from astra_fx.kernels.onnxruntime import library, opset
from astra_fx.kernels.problem import ConvGeometry, MatmulSpec

pytestmark = pytest.mark.skipif(not isa.get_host_isa(), reason="the kernel cannot serve this CPU")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / opset.LIBRARY_NAME
    path.write_bytes(library.build_library())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.register_custom_ops_library(str(path))
    return options


def create_model(op_type, operands, output_count=1, **attributes):
    """``operands`` follow ``x``, and become initializers."""
    present = [index for index, operand in enumerate(operands) if operand is not None]
    indices = [1 + present.index(index) if index in present else 0 for index in range(len(operands))]
    names, outputs = [f"operand_{index}" for index in present], [f"y_{index}" for index in range(output_count)]
    node = helper.make_node(
        op_type, ["x", *names], outputs, domain=opset.DOMAIN, version=1, operands=indices, **attributes
    )
    initializers = [
        numpy_helper.from_array(np.asarray(operands[index]), name) for index, name in zip(present, names, strict=True)
    ]
    x, *results = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ["x", *outputs])
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(opset.DOMAIN, 1)]
    return helper.make_model(
        helper.make_graph([node], "graph", [x], results, initializers), opset_imports=imports, ir_version=10
    )


def run_model(options, model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [torch.from_numpy(y) for y in session.run(None, {"x": x.numpy()})]


def create_matmul_case(seed):
    """Return a model, its input and its expected outputs."""
    choose = random.Random(seed).choice
    is_int8, geometry = choose([True, False]), choose([None, None, ConvGeometry((3, 2), (2, 1), (1, 0, 2, 1), (1, 2))])
    in_features = 48 * (6 if geometry else 1)
    x = torch.randn(2, 48, 7, 6) if geometry else torch.randn(*choose([(), (3, 5), (200,)]), 48)
    transform = None if geometry else choose([None, torch.randn(3, 16, 16) / 4])
    input_scales = torch.rand(in_features // (6 if geometry else 1)).add(0.5).repeat(6 if geometry else 1)
    operands, expected, activations, sizes = [input_scales if is_int8 else None, transform], [], [], []

    def to_onnx_layout(tensor):
        return tensor.movedim(1, -1).contiguous() if geometry and tensor is not None and tensor.dim() == 4 else tensor

    for _ in range(choose([1, 3])):
        out_features, (kept, window) = choose([9, 70]), choose([(2, 4), (4, 16), (8, 16), *[(4, 4)] * is_int8])
        mask = (torch.rand(out_features, in_features // window, window).argsort(2) < kept).flatten(1)
        values, row_scales = (
            torch.randint(-127, 128, mask.shape, dtype=torch.int8) * mask,
            torch.rand(out_features) / 300,
        )
        matrix = values * row_scales[:, None] * input_scales
        product = multiply_dense(x, matrix, MatmulSpec("", in_features, (out_features,), "", geometry), transform)
        shapes = (out_features,), (out_features,), product.shape, product.shape
        epilogue = Epilogue(*(choose([None, torch.randn(shape)]) for shape in shapes), choose(ACTIVATIONS))
        bits = None if kept == window else np.packbits(mask.numpy(), bitorder="little")
        operands += [
            bits,
            *([values[mask], row_scales] if is_int8 else [matrix[mask], None]),
            *map(to_onnx_layout, epilogue[:4]),
        ]
        expected.append(to_onnx_layout(apply_epilogue(product, epilogue, is_convolution=bool(geometry))))
        activations.append(ACTIVATIONS.index(epilogue.activation))
        sizes.append(out_features)
    attributes = {"in_features": in_features, "out_features": sizes, "activations": activations}
    attributes["geometry"] = (
        [1, *(size for field in geometry for size in field)] if geometry else list(opset.Geometry())
    )
    return create_model("PackedMatMul", operands, len(sizes), **attributes), to_onnx_layout(x), expected


def create_attention_case(seed):
    choose = random.Random(seed).choice
    query = choose([torch.randn(2, 30, 64), torch.randn(2, 4, 30, 16)])
    key, value = choose([torch.randn(2, 2, 21, 32), torch.randn(2, 2, 4, 21, 16)])
    bias = choose([None, torch.randn(21), torch.randn(2, 1, 30, 21), torch.randn(4, 1, 21)])
    stage = AttentionStage(16, 0.3, bias is None and choose([True, False]), choose([True, False]))
    attributes = {
        "head_size": 16,
        "scale": 0.3,
        "is_causal": int(stage.is_causal),
        "allow_int16": int(stage.allow_int16),
    }
    expected = stage.run_reference([query, key, value, None if bias is None else bias.expand(2, 4, 30, 21)])
    return create_model("Attention", [key, value, bias], **attributes), query, expected


def create_norm_case(seed):
    choose = random.Random(seed).choice
    x, stage = torch.randn(3, 50, 100), NormStage(0.25, choose([True, False]))
    operands = [choose([None, torch.randn(100)]) for _ in range(2)]
    model = create_model("Norm", operands, epsilon=0.25, subtracts_mean=int(stage.subtracts_mean))
    return model, x, stage.run_reference([x, *operands])


CASES = [create_matmul_case, create_attention_case, create_norm_case]


@pytest.mark.parametrize("create_case", CASES)
def test_operators_match_torch(options, create_case):
    for seed in range(40):
        model, x, expected = create_case(seed)
        for y, reference in zip(run_model(options, model, x), expected, strict=True):
            assert y.shape == reference.shape
            assert (y - reference).norm() < 0.02 * reference.norm()


def test_concurrent_runs_match_serial_ones(options):
    model, x, _ = create_matmul_case(1)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = [{"x": torch.randn_like(x).numpy()} for _ in range(8)]
    expected = [session.run(None, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(16) as executor:
        outputs = executor.map(lambda feed: session.run(None, feed)[0], feeds * 50)
    assert all(map(np.array_equal, outputs, expected * 50))


def test_non_finite_token_gives_nan_only_in_its_own_row(options):
    operands = [torch.ones(8), None, None, torch.ones(4, 8, dtype=torch.int8), torch.ones(4), *[None] * 4]
    model = create_model(
        "PackedMatMul", operands, in_features=8, out_features=[4], activations=[1], geometry=list(opset.Geometry())
    )
    x = torch.ones(5, 8)
    x[1, 2], x[3, 0] = math.nan, -math.inf
    assert run_model(options, model, x)[0].isnan().sum(1).tolist() == [0, 4, 0, 4, 0]


def test_newer_version_and_unsupported_cpu_are_errors(options, monkeypatch):
    model, x, _ = create_norm_case(0)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="run the model without the library"):
        patch.setenv("ASTRA_FX_CPU_ISA", "sse2")
        run_model(options, model, x)
    next(attribute for attribute in model.graph.node[0].attribute if attribute.name == "version").i = 2
    with pytest.raises(Exception, match="supports operator version 1"):
        run_model(options, model, x)


def damage_model(model, x, generator):
    """Change one attribute, initializer, input, output or the shape of ``x``."""
    node, numbers = model.graph.node[0], [-(2**62), -1, 0, 1, 2, 3, 7, 16, 1000, 2**24, 2**40]
    attribute, action = generator.choice(node.attribute), generator.randrange(7)
    if action < 2 and attribute.ints:
        attribute.ints[generator.randrange(len(attribute.ints))] = generator.choice(numbers)
    elif action < 2:
        attribute.i = generator.choice(numbers)
    elif action == 2:
        attribute.ints.append(1) if attribute.ints and generator.random() < 0.5 else node.attribute.remove(attribute)
    elif action in (3, 4) and model.graph.initializer:
        initializer = generator.choice(model.graph.initializer)
        array = numpy_helper.to_array(initializer)
        variants = [array[1:], array[:0], array[None], array.ravel()[0], array.astype(np.float64), np.flip(array) * 3]
        initializer.CopyFrom(numpy_helper.from_array(np.asarray(generator.choice(variants)), initializer.name))
    elif action == 5:
        names = generator.choice([node.input, node.input, node.output])
        names[generator.randrange(len(names))] = generator.choice(["", "x"] if names is node.input else [""])
    else:
        x = generator.choice(
            [
                x[:0],
                x[..., :0],
                x[..., 1:],
                x[None],
                x.flatten()[0],
                x.flatten(),
                x[..., :1, :][:1] if x.dim() > 1 else x,
            ]
        )
    return x.contiguous()


@pytest.mark.parametrize("create_case", CASES)
def test_damaged_models_give_errors_and_never_crash(options, create_case):
    generator, messages = random.Random(0), []
    for seed in range(20):
        original, x, _ = create_case(seed)
        for _ in range(25):
            model = copy.deepcopy(original)
            damaged_input = damage_model(model, x, generator)
            try:
                run_model(options, model, damaged_input)
            except Exception as error:
                messages.append(str(error))
    assert sum("astra_fx: " in message for message in messages) > 100


def test_missing_linker_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="install binutils"):
        library.find_linker()
