"""The contract that every registered kernel passes."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from astra_fx.kernels import registry
from astra_fx.kernels.base import multiply_dense
from astra_fx.kernels.cpu import onednn
from astra_fx.kernels.cpu.isa import INSTRUCTION_SETS
from astra_fx.kernels.cpu.onednn import OneDnnInt8Kernel
from astra_fx.kernels.cuda.kernels import CudaKernel
from astra_fx.kernels.epilogue import ACTIVATION_FUNCTIONS, Epilogue, apply_epilogue
from astra_fx.kernels.ops import flatten_matmul_call, packed_matmul, unpack_rows
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.kernels.problem import GemmProblem
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import DTYPE_NAMES, MAX_VALUES, QuantizationParams, encode_floats, round_to_dtype
from tests import utils

SHAPES = [(64, 128), (37, 52), (1, 4), (130, 1000)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LOSSLESS_KERNELS = [kernel for kernel in registry.KERNELS if not kernel.is_lossy]


@dataclass
class Case:
    kernel: type
    weight: torch.Tensor
    problem: GemmProblem
    packed: PackedTensor

    @classmethod
    def create(cls, kernel, dtype, shape=SHAPES[0]):
        weight, axes, qparams = utils.apply_n_m_mask_(torch.rand(shape) * 2 - 1, "2:4"), Axes(shape, reduce_dim=1), None
        weight[3:4] = weight[:, 5:6] = 0
        if kernel.is_quantized:
            qparams = QuantizationParams(
                encode_floats(torch.rand(shape[0]) / 999 + 1e-3),
                encode_floats(torch.rand(shape[1]) + 1),
                dtype_name=DTYPE_NAMES[kernel.quantized_dtype],
            )
            max_value = 63 if kernel is OneDnnInt8Kernel else MAX_VALUES[kernel.quantized_dtype]
            weight = qparams.dequantize_weight(round_to_dtype(weight * max_value, kernel.quantized_dtype), axes, dtype)
        weight, problem = weight.to(kernel.device_type, dtype), GemmProblem(axes, qparams=qparams)
        if reason := find_unsupported_reason(kernel, weight, problem):
            pytest.skip(reason)
        return cls(kernel, weight, problem, PackedTensor.from_dense(weight, kernel, problem))

    def create_input(self, *shape):
        return torch.randn(shape).to(self.weight)

    def create_arguments(self, x, epilogue, transform=None):
        return flatten_matmul_call(x, [self.packed.packed_data], self.packed.descriptor.spec, transform, [epilogue])

    def assert_close(self, actual, expected):
        tolerance = 0.025 if self.kernel.is_quantized else 8 * torch.finfo(actual.dtype).eps
        tolerance = 0.06 if self.kernel.quantized_dtype.is_floating_point else tolerance
        assert (actual.shape, actual.dtype) == (expected.shape, self.weight.dtype)
        assert (actual - expected).double().norm() <= tolerance * expected.double().norm()

    def check_linear(self, x, bias=None):
        y = F.linear(x, self.packed, bias)
        self.assert_close(y, F.linear(x.double(), self.weight.double(), None if bias is None else bias.double()))
        assert y.is_contiguous()


def find_unsupported_reason(kernel, weight, problem):
    matrix = registry.get_kernel_matrix(kernel, weight, problem)
    return registry.get_unsupported_reason(kernel, matrix, problem, weight.dtype)


def get_kernel_name(kernel):
    return kernel.name


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=[kernel for kernel in LOSSLESS_KERNELS if kernel.supports_matmul], ids=get_kernel_name)
def kernel(request, monkeypatch):
    if issubclass(request.param, CudaKernel):
        request.getfixturevalue("cuda_device")
    # oneDNN is exact without VNNI too for the 7-bit weights that `Case` gives it.
    monkeypatch.setattr(onednn, "require_host_isa", lambda: INSTRUCTION_SETS["avx_vnni"])
    return request.param


@pytest.fixture
def case(kernel, dtype):
    return Case.create(kernel, dtype)


@pytest.mark.parametrize("kernel", LOSSLESS_KERNELS, ids=get_kernel_name, indirect=True)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_unpacking_and_copying_are_exact(kernel, dtype, shape):
    case = Case.create(kernel, dtype, shape)
    for packed in (case.packed, copy.deepcopy(case.packed), pickle.loads(pickle.dumps(case.packed))):
        assert packed.kernel_name == case.packed.kernel_name
        assert packed.to_dense_tensor().equal(case.weight)
    if kernel.supports_embedding:
        indices = torch.randint(shape[0], (3, 5))
        assert F.embedding(indices, case.packed).equal(case.weight[indices])
        for index in (-1, shape[0]):
            with pytest.raises(IndexError):
                F.embedding(torch.tensor([index]), case.packed)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_runs_on_the_kernel_for_any_sizes_and_strides(kernel, dtype, shape, monkeypatch):
    case = Case.create(kernel, dtype, shape)
    monkeypatch.setattr(PackedTensor, "to_dense_tensor", None)
    for leading_shape in [(0,), (7,), (2, 3), (1000,), *[(), (1,)] * (shape[0] > 1)]:
        case.check_linear(case.create_input(*leading_shape, shape[1]))
        case.check_linear(case.create_input(*leading_shape, shape[1]), case.create_input(2 * shape[0])[::2])
    case.check_linear(case.create_input(8, 5, shape[1])[:, 0])
    case.check_linear(case.create_input(shape[1], 16).T)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
def test_zero_and_non_finite_inputs_match_the_dense_layer(case, value):
    x, bias = case.create_input(9, 128), case.create_input(64)
    x[2], x[4, 5], x[6, 6] = 0, value, value
    y, expected = F.linear(x, case.packed, bias), F.linear(x, case.weight, bias)
    torch.testing.assert_close(y[2], bias, atol=1e-12, rtol=0)
    if issubclass(case.kernel, CudaKernel):  # Sparse tensor cores never multiply by a pruned weight.
        assert (y[6, case.weight[:, 6] != 0].isfinite() == (value == 0)).all()
        case.assert_close(*(rows[[0, 1, 3, 5, 7, 8]] for rows in (y, expected)))
    else:
        torch.testing.assert_close(y, expected, atol=0.1, rtol=0.05, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATION_FUNCTIONS)
def test_epilogue_and_gradients_match_the_dense_operators(case, activation):
    shapes = (5, 128), (4, 32, 32), (64,), (64,), (5, 64), (5, 64)
    x, transform, *operands = leaves = [case.create_input(*shape).requires_grad_() for shape in shapes]
    epilogue, output_gradient = Epilogue(*operands, activation), case.create_input(5, 64)
    [y] = packed_matmul(*case.create_arguments(x, epilogue, transform))
    expected = apply_epilogue(
        multiply_dense(x, case.weight, case.packed.descriptor.spec, transform), epilogue, is_convolution=False
    )
    case.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, leaves, output_gradient) for output in (y, expected)))


def test_operators_pass_opcheck(kernel):
    case = Case.create(kernel, torch.bfloat16)
    x, bias = case.create_input(2, 3, 128).requires_grad_(), case.create_input(64)
    torch.library.opcheck(packed_matmul, case.create_arguments(x, Epilogue(bias=bias, activation="relu")))
    spec = case.packed.descriptor.spec
    torch.library.opcheck(unpack_rows, (case.packed.packed_data, spec.packing_format, 128, 64, None, torch.float32))


def test_linear_compiles_to_one_operator(kernel):
    case, targets = Case.create(kernel, torch.bfloat16), []

    def record_targets(module, _):
        targets.extend(node.target for node in module.graph.nodes)
        return make_boxed_func(module)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record_targets)
    compiled = torch.compile(lambda x: F.linear(x, case.packed), backend=backend, fullgraph=True, dynamic=True)
    for x in (case.create_input(5, 128), case.create_input(9, 128)):
        assert compiled(x).equal(F.linear(x, case.packed))
    assert targets.count(packed_matmul) == 1


def test_unsupported_weights_have_a_reason(case):
    for weight in (torch.ones_like(case.weight), case.weight.double(), case.weight * torch.nan):
        assert find_unsupported_reason(case.kernel, weight, case.problem)
