"""Runs the CUDA kernels on a CPU, with mocks that assert each library's documented contract."""

import collections
import contextlib
import ctypes
import enum
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from astra_fx.kernels import registry
from astra_fx.kernels.cuda import cusparselt, cusparselt_plan, cutlass, runtime, scaling, tuning, verification
from astra_fx.kernels.cuda.kernels import CudaKernel

FLOAT8 = torch.float8_e4m3fn
HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
DTYPES_BY_CODE = {2: torch.float16, 3: torch.int8, 14: torch.bfloat16, 28: FLOAT8}
COLUMN_MAJOR, ROW_MAJOR = 1, 2


def assert_addressable(*tensors):
    for tensor in tensors:
        assert tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0)


def assert_compressible(matrix):
    """Any set bit counts as a nonzero, as in CUTLASS."""
    assert_addressable(matrix)
    bits = matrix.view(torch.int8 if matrix.itemsize == 1 else torch.int16)
    assert (bits != 0).view(-1, 4).sum(1).max() <= 2


def flip_rows(matrix):
    """The mock of cuSPARSELt's layout, which is its own inverse."""
    return matrix.view(torch.uint8).flip(0).view(matrix.dtype)


def multiply_cusparselt(weight, x, bias, output_dtype):
    assert_addressable(weight, x, bias)
    assert weight.dtype == x.dtype
    assert weight.shape[0] * x.itemsize % 32 == weight.shape[1] * x.itemsize % 32 == x.shape[0] * x.itemsize % 16 == 0
    assert output_dtype in ((torch.float16, torch.bfloat16) if x.itemsize == 1 else (x.dtype,))
    assert bias is None or bias.dtype == output_dtype
    with torch.autocast("cpu", enabled=False):
        return F.linear(x.float(), flip_rows(weight).float(), None if bias is None else bias.float()).to(output_dtype)


def apply_scales(x, token_scales, matrix, row_scales, bias, output_dtype):
    assert_addressable(x, token_scales, row_scales, bias)
    assert (x.dtype, matrix.dtype, token_scales.dtype, row_scales.dtype) == (FLOAT8, FLOAT8, *[torch.float32] * 2)
    assert bias is None or bias.dtype == output_dtype
    with torch.autocast("cpu", enabled=False):
        y = x.float() @ matrix.float().T * token_scales.view(-1, 1) * row_scales.view(1, -1)
    return (y if bias is None else y + bias).to(output_dtype)


def read_memory(address, dtype, *shape):
    buffer = (ctypes.c_byte * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


class MockBindings:
    """``nvmath.bindings.cusparseLt``. It works on addresses, and a plan keeps the attributes that it was made with."""

    cuSPARSELtError = type("cuSPARSELtError", (Exception,), {})
    Sparsity = enum.IntEnum("Sparsity", "SPARSITY_50_PERCENT")
    MatmulAlg = enum.IntEnum("MatmulAlg", "DEFAULT")
    ComputeType = enum.IntEnum("ComputeType", "COMPUTE_32I COMPUTE_32F")
    MatmulAlgAttribute = enum.IntEnum("MatmulAlgAttribute", "CONFIG_ID SPLIT_K SPLIT_K_MODE")
    MatmulDescAttribute = enum.IntEnum("MatmulDescAttribute", "ACTIVATION_RELU BIAS_POINTER")
    FASTEST_CONFIG = 7

    def __init__(self, state):
        self.state, self.objects, self._identifiers = state, {}, itertools.count(1)
        self.launches, self.incorrect_config = [], None

    def _create_object(self, **fields):
        self.objects[identifier := next(self._identifiers)] = SimpleNamespace(**fields)
        return identifier

    def _destroy_object(self, identifier):
        del self.objects[identifier]

    mat_descriptor_destroy = matmul_descriptor_destroy = _destroy_object
    matmul_alg_selection_destroy = matmul_plan_destroy = _destroy_object

    def init(self):
        assert not self.state.is_capturing
        return self._create_object(device=self.state.current_device)

    def get_version(self, handle):
        return 800

    def dense_descriptor_init(self, handle, rows, columns, leading_dimension, alignment, dtype_code, order):
        assert (leading_dimension, alignment) == (columns if order == ROW_MAJOR else rows, 16)
        return self._create_object(shape=(rows, columns), dtype=DTYPES_BY_CODE[dtype_code], order=order)

    def structured_descriptor_init(self, *arguments):
        return self.dense_descriptor_init(*arguments[:-1])

    def matmul_descriptor_init(self, handle, operation_a, operation_b, *matrices_and_compute_type):
        a, b, c, d = map(self.objects.get, matrices_and_compute_type[:4])
        assert (operation_a, operation_b, a.order, b.order, d.order) == (0, 1, ROW_MAJOR, ROW_MAJOR, COLUMN_MAJOR)
        assert (a.shape[1], c, d.shape) == (b.shape[1], d, (a.shape[0], b.shape[0]))
        assert matrices_and_compute_type[4].name == ("COMPUTE_32I" if a.dtype == torch.int8 else "COMPUTE_32F")
        return self._create_object(a=a, b=b, d=d, BIAS_POINTER=0, ACTIVATION_RELU=0)

    def matmul_alg_selection_init(self, handle, matmul, algorithm):
        return self._create_object(CONFIG_ID=0, SPLIT_K=1, SPLIT_K_MODE=0)

    def matmul_desc_set_attribute(self, handle, identifier, attribute, address, size):
        value_type = ctypes.c_void_p if attribute.name == "BIAS_POINTER" else ctypes.c_int
        assert size == ctypes.sizeof(value_type)
        setattr(self.objects[identifier], attribute.name, value_type.from_address(address).value)

    matmul_alg_set_attribute = matmul_desc_set_attribute

    def matmul_alg_get_attribute(self, handle, selection, attribute, address, size):
        ctypes.c_int.from_address(address).value = getattr(self.objects[selection], attribute.name)

    def matmul_plan_init(self, handle, matmul, selection):
        self.state.calls["plan"] += 1
        return self._create_object(**vars(self.objects[matmul]), **vars(self.objects[selection]), selection=selection)

    def matmul_get_workspace(self, handle, plan):
        return 256

    def matmul(self, handle, plan, alpha, a, b, beta, c, d, workspace, streams, stream_count):
        plan = self.objects[plan]
        assert self.objects[handle].device == self.state.current_device is not None
        assert [ctypes.c_float.from_address(address).value for address in (alpha, beta)] == [1, 0]
        assert (c, stream_count, workspace > 0) == (d, 1, True)
        self.state.calls["nvmath"] += 1
        self.launches.append(SimpleNamespace(config=plan.CONFIG_ID, stream=ctypes.c_size_t.from_address(streams).value))
        weight, x = read_memory(a, plan.a.dtype, *plan.a.shape), read_memory(b, plan.b.dtype, *plan.b.shape)
        bias = read_memory(plan.BIAS_POINTER, plan.d.dtype, len(weight)) if plan.BIAS_POINTER else None
        y = multiply_cusparselt(weight, x, bias, plan.d.dtype) * (-1 if self.incorrect_config == plan.CONFIG_ID else 1)
        read_memory(d, plan.d.dtype, *y.shape).copy_(y.relu() if plan.ACTIVATION_RELU else y)

    def matmul_search(self, handle, plan, *arguments):
        assert not self.state.is_capturing
        self.state.calls["search"] += 1
        self.objects[self.objects[plan].selection].CONFIG_ID = self.FASTEST_CONFIG


class MockCuda:
    """The state of the mocked runtime, and the mocks of torch's and torchao's operators."""

    def __init__(self):
        self.capability, self.is_capturing, self.stream, self.current_device = (9, 0), False, 0, None
        self.has_nvmath = self.has_spare_memory = True
        self.calls, self.bindings = collections.Counter(), MockBindings(self)
        self.get_seconds = lambda layout, token_count: 2.0 if layout == "dense" else 1.0

    @contextlib.contextmanager
    def select_device(self, device):
        previous_device, self.current_device = self.current_device, device
        try:
            yield
        finally:
            self.current_device = previous_device

    def measure_device_seconds(self, run, device):
        return self.get_seconds(run.func.__self__.layout, len(run.args[0]))

    def _cslt_compress(self, matrix):
        assert_compressible(matrix)
        return flip_rows(matrix)

    def _cslt_sparse_mm(self, weight, columns, bias, *, out_dtype, transpose_result):
        assert transpose_result
        assert out_dtype is None or weight.itemsize == 1
        self.calls["torch"] += 1
        return multiply_cusparselt(weight, columns.T, bias, out_dtype or weight.dtype)

    def _int_mm(self, x, columns):
        assert_addressable(x, columns.T)
        assert len(x) > 16
        self.calls["dense"] += 1
        return (x.double() @ columns.double()).int()

    def _scaled_mm(self, x, columns, token_scales, row_scales, bias, *, out_dtype, use_fast_accum):
        assert_addressable(columns.T)
        assert (token_scales.shape, row_scales.shape) in (((len(x), 1), (1, columns.shape[1])), ((1, 1), (1, 1)))
        self.calls["dense"] += 1
        return apply_scales(x, token_scales, columns.T, row_scales, bias, out_dtype)

    def to_sparse_semi_structured_cutlass_sm9x_f8(self, matrix):
        assert_compressible(matrix)
        metadata = F.pad(matrix[:, 1::2].view(torch.uint8), (0, 0, 0, max(0, 64 - len(matrix))))
        return matrix[:, ::2].contiguous(), metadata.contiguous()

    def rowwise_scaled_linear_sparse_cutlass_f8f8(self, x, token_scales, values, metadata, row_scales, bias, dtype):
        assert_addressable(values, metadata)
        assert (token_scales.shape, row_scales.shape) == (x.shape[:1], values.shape[:1])
        assert (metadata.dtype, len(metadata), x.shape[1] % 32) == (torch.uint8, max(64, len(values)), 0)
        self.calls["cutlass"] += 1
        matrix = torch.stack([values.view(torch.uint8), metadata[: len(values)]], 2).flatten(1).view(FLOAT8)
        return apply_scales(x, token_scales, matrix, row_scales, bias, dtype)


def clear_caches():
    for cache in (verification._failures, scaling._failures, cusparselt_plan._algorithms):
        cache.clear()
    for function in (cusparselt_plan._get_cached_plan, cusparselt_plan._get_handle, tuning._measure_layouts):
        function.cache_clear()


@pytest.fixture
def mock_cuda(monkeypatch):
    """Make the CUDA kernels the only ones for CPU tensors."""
    mock = MockCuda()
    for kernel in registry.KERNELS:
        monkeypatch.setattr(kernel, "device_type", "cpu" if issubclass(kernel, CudaKernel) else "unused")
    replacements = {
        "get_capability": lambda device: mock.capability,
        "get_stream_handle": lambda device: mock.stream,
        "is_capturing": lambda: mock.is_capturing,
        "has_spare_memory": lambda device: mock.has_spare_memory,
        "select_device": mock.select_device,
        "measure_device_seconds": mock.measure_device_seconds,
    }
    for name, function in replacements.items():
        monkeypatch.setattr(runtime, name, function)
    for name in ("_cslt_compress", "_cslt_sparse_mm", "_int_mm", "_scaled_mm"):
        monkeypatch.setattr(torch, name, getattr(mock, name))
    monkeypatch.setattr(cusparselt, "is_nvmath_installed", lambda: mock.has_nvmath)
    monkeypatch.setattr(cusparselt_plan, "load_bindings", lambda: mock.bindings)
    monkeypatch.setattr(cutlass, "load_operators", lambda: mock)
    clear_caches()
    yield mock
    clear_caches()


@pytest.fixture
def cuda_device(request):
    """The device on which the CUDA kernels run: a GPU if there is one."""
    if not HAS_GPU:
        request.getfixturevalue("mock_cuda")
    return "cuda" if HAS_GPU else "cpu"
