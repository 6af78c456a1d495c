"""Cached cuSPARSELt plans with timed algorithms, through nvmath-python's bindings."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import ALIGNMENT_BYTES, GemmEpilogue, GemmShape, get_output_dtype
from astra_fx.kernels.cuda.probe import create_test_matrix, is_close

# The values of cudaDataType, cusparseOrder_t and cusparseOperation_t.
_DATA_TYPES = {torch.float16: 2, torch.int8: 3, torch.bfloat16: 14, torch.float8_e4m3fn: 28}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_NON_TRANSPOSE, _TRANSPOSE = 0, 1
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)
_MIN_SELECTION_DESTROY_VERSION = 800
_MAX_CACHED_PLANS = 4096

Algorithm = tuple[tuple[str, int], ...]
"""Names in ``MatmulAlgAttribute``, each with its value. The default algorithm is empty."""


class PlanKey(NamedTuple):
    """Everything that a plan depends on."""

    shape: GemmShape
    token_count: int
    bias_address: int
    """0 without a bias. The library does not document that a plan follows a later change of this pointer."""
    has_relu: bool


_algorithms: dict[PlanKey, Algorithm] = {}
"""The token count of a key is a power of two, and its ``bias_address`` is 0 or 1."""


@functools.cache
def load_bindings() -> Any:
    """Import nvmath's bindings, which use the library that torch has loaded."""
    from nvmath.bindings import cusparseLt

    return cusparseLt


@functools.cache
def _get_handle(device: torch.device) -> int:
    """Return the library's handle for ``device``, which must be current."""
    return load_bindings().init()


def _set_attribute(setter: Any, handle: int, descriptor: int, attribute: int, value: Any) -> None:
    setter(handle, descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class MatmulPlan:
    """Computes ``weight @ x.T`` in column-major order, which is ``x @ weight.T`` in row-major order.

    Each call has its own workspace from torch's allocator, so streams and CUDA graphs can share a plan.
    """

    def __init__(self, key: PlanKey, algorithm: Algorithm) -> None:
        self.key, self._lock, self._bindings = key, threading.Lock(), load_bindings()
        self._handle = _get_handle(key.shape.device)
        bindings, handle, destructors = self._bindings, self._handle, contextlib.ExitStack()
        weakref.finalize(self, destructors.close).atexit = False  # type: ignore[misc]
        matmul = self._create_matmul_descriptor(destructors)
        self._selection = bindings.matmul_alg_selection_init(handle, matmul, bindings.MatmulAlg.DEFAULT)
        if bindings.get_version(handle) >= _MIN_SELECTION_DESTROY_VERSION:
            destructors.callback(bindings.matmul_alg_selection_destroy, self._selection)
        for name, value in algorithm:
            attribute = bindings.MatmulAlgAttribute[name]
            _set_attribute(bindings.matmul_alg_set_attribute, handle, self._selection, attribute, ctypes.c_int(value))
        self._plan = bindings.matmul_plan_init(handle, matmul, self._selection)
        destructors.callback(bindings.matmul_plan_destroy, self._plan)
        self._workspace_bytes = bindings.matmul_get_workspace(handle, self._plan)

    def _create_matmul_descriptor(self, destructors: contextlib.ExitStack) -> int:
        bindings, handle = self._bindings, self._handle
        (_, dtype, out_features, in_features), token_count, bias_address, has_relu = self.key
        input_format = in_features, in_features, ALIGNMENT_BYTES, _DATA_TYPES[dtype], _ROW_MAJOR
        output_format = out_features, ALIGNMENT_BYTES, _DATA_TYPES[get_output_dtype(dtype)], _COLUMN_MAJOR
        sparsity = bindings.Sparsity.SPARSITY_50_PERCENT
        weight = bindings.structured_descriptor_init(handle, out_features, *input_format, sparsity)
        destructors.callback(bindings.mat_descriptor_destroy, weight)
        x = bindings.dense_descriptor_init(handle, token_count, *input_format)
        destructors.callback(bindings.mat_descriptor_destroy, x)
        y = bindings.dense_descriptor_init(handle, out_features, token_count, *output_format)
        destructors.callback(bindings.mat_descriptor_destroy, y)
        compute_type = bindings.ComputeType["COMPUTE_32I" if dtype == torch.int8 else "COMPUTE_32F"]
        matmul = bindings.matmul_descriptor_init(handle, _NON_TRANSPOSE, _TRANSPOSE, weight, x, y, y, compute_type)
        destructors.callback(bindings.matmul_descriptor_destroy, matmul)
        attributes: dict[str, Any] = {
            "BIAS_POINTER": ctypes.c_void_p(bias_address),
            "ACTIVATION_RELU": ctypes.c_int(has_relu),
        }
        for name, value in attributes.items():
            if value.value:
                attribute = bindings.MatmulDescAttribute[name]
                _set_attribute(bindings.matmul_desc_set_attribute, handle, matmul, attribute, value)
        return matmul

    def compute_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Launch the matmul on the current stream."""
        return self._launch_matmul(self._bindings.matmul, x, weight)

    def search_algorithm(self, x: Tensor, weight: Tensor) -> Algorithm:
        """Time the library's algorithms, and return the fastest. This synchronizes the device."""
        bindings, value = self._bindings, ctypes.c_int()
        self._launch_matmul(bindings.matmul_search, x, weight)

        def read_attribute(name: str) -> tuple[str, int]:
            attribute, address = bindings.MatmulAlgAttribute[name], ctypes.addressof(value)
            bindings.matmul_alg_get_attribute(self._handle, self._selection, attribute, address, ctypes.sizeof(value))
            return name, value.value

        config, split_count, mode = map(read_attribute, ("CONFIG_ID", "SPLIT_K", "SPLIT_K_MODE"))
        return config, *[split_count] * (split_count[1] != 1), *[mode] * (mode[1] > 0)

    def _launch_matmul(self, function: Any, x: Tensor, weight: Tensor) -> Tensor:
        shape = self.key.shape
        y = x.new_empty((self.key.token_count, shape.out_features), dtype=get_output_dtype(shape.dtype))
        workspace = x.new_empty(self._workspace_bytes, dtype=torch.uint8) if self._workspace_bytes else None
        stream = ctypes.c_void_p(runtime.get_stream_handle(shape.device))
        product = ctypes.addressof(_ONE), weight.data_ptr(), x.data_ptr()
        outputs = ctypes.addressof(_ZERO), y.data_ptr(), y.data_ptr(), 0 if workspace is None else workspace.data_ptr()
        with self._lock:
            function(self._handle, self._plan, *product, *outputs, ctypes.addressof(stream), 1)
        return y


@functools.lru_cache(_MAX_CACHED_PLANS)
def _get_cached_plan(key: PlanKey, algorithm: Algorithm) -> MatmulPlan:
    try:
        return MatmulPlan(key, algorithm)
    except load_bindings().cuSPARSELtError:  # The algorithm was timed at another token count, and may not fit this one.
        return MatmulPlan(key, ())


def get_plan(token_count: int, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> MatmulPlan:
    """Return the plan for these operands. The first call for each power of two of tokens times the algorithms."""
    bias_address = 0 if epilogue.bias is None else epilogue.bias.data_ptr()
    key = PlanKey(shape, token_count, bias_address, epilogue.has_relu)
    if torch.are_deterministic_algorithms_enabled():  # Timing can select another summation order in each process.
        return _get_cached_plan(key, ())
    algorithm_key = PlanKey(shape, 1 << (token_count - 1).bit_length(), bool(bias_address), key.has_relu)
    if algorithm_key not in _algorithms and not runtime.is_capturing():
        _algorithms[algorithm_key] = _select_algorithm(key, weight)
    return _get_cached_plan(key, _algorithms.get(algorithm_key, ()))


def _select_algorithm(key: PlanKey, weight: Tensor) -> Algorithm:
    """Return the fastest algorithm if it reproduces the result of the default one, and otherwise the default."""
    x = create_test_matrix(key.token_count, key.shape.in_features, key.shape)
    expected = _get_cached_plan(key, ()).compute_product(x, weight)
    try:
        algorithm = MatmulPlan(key, ()).search_algorithm(x, weight)
    except load_bindings().cuSPARSELtError:
        return ()
    return algorithm if is_close(_get_cached_plan(key, algorithm).compute_product(x, weight), expected) else ()
