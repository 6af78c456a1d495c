"""Emits calls of onnxruntime's C API. Every generated function that can fail returns an ``OrtStatus`` address, or 0."""

from __future__ import annotations

from typing import Any, NamedTuple

from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView, create_struct
from astra_fx.kernels.cpu.codegen.values import F32, I32, I64, Value

API_VERSION = 17
"""The first with ``KernelContext_ParallelFor``. Later versions only append to the table."""
API_VARIABLE = "ort_api"
FLOAT, UINT8, INT8 = 1, 2, 3
"""ONNX element types."""
MAX_RANK = 8
_INVALID_ARGUMENT = 2
_API_INDICES = {
    "CreateStatus": 0,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorTypeAndShape": 65,
    "KernelInfoGetAttribute_float": 85,
    "KernelInfoGetAttribute_int64": 86,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "KernelInfoGetAttributeArray_int64": 163,
    "KernelInfo_GetInputCount": 230,
    "KernelInfo_GetOutputCount": 231,
    "KernelInfoGetConstantInput_tensor": 249,
    "KernelContext_ParallelFor": 274,
}


class TensorInfo(NamedTuple):
    """An ``OrtValue``. An absent one has a rank of -1."""

    data: int = 0
    element_type: int = 0
    element_count: int = 0
    rank: int = -1
    shape: int = 0
    """The address of `MAX_RANK` int64 values."""


class Api:
    """Emits calls into one function. A failed call or requirement returns its status from that function."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def call_unchecked(self, name: str, *arguments: Any) -> Value:
        """Call an entry of ``OrtApi``, and return its status."""
        table = self.b.load_value(I64, self.b.get_global_address(API_VARIABLE))
        return self.b.call_address(self.b.load_value(I64, table, 8 * _API_INDICES[name]), *arguments)

    def propagate_error(self, status: Value) -> None:
        """Return ``status`` from the function unless it is 0."""
        self.b.return_if(status != 0, status)

    def query_result(self, name: str, *arguments: Any, result_type: Any = I64) -> Value:
        """Call an entry whose last parameter receives the result."""
        result = self.b.reserve_stack(8)
        self.b.store_value(0, result)
        self.propagate_error(self.call_unchecked(name, *arguments, result))
        return self.b.load_value(result_type, result)

    def create_error(self, message: str) -> Value:
        """Return a new status."""
        return self.call_unchecked("CreateStatus", _INVALID_ARGUMENT, self.b.create_string(f"astra_fx: {message}"))

    def require_condition(self, condition: Value, message: str) -> None:
        """Return an error from the function unless ``condition`` holds."""
        with self.b.branch_if(~condition):
            self.b.ir_builder.ret(self.create_error(message).ir)

    def allocate_memory(self, byte_count: Any) -> Value:
        """Return uninitialized heap memory."""
        address = self.b.call_symbol("malloc", self.b.to_value(byte_count).clamp_min(1))
        self.require_condition(address != 0, "out of memory")
        return address

    def read_int(self, info: Value, name: str, low: int, high: int) -> Value:
        """Return an int attribute that lies between ``low`` and ``high`` inclusive."""
        value = self.query_result("KernelInfoGetAttribute_int64", info, self.b.create_string(name))
        self.require_condition(
            (value >= low) & (value <= high), f"attribute {name}: expected a value from {low} to {high}"
        )
        return value

    def read_float(self, info: Value, name: str) -> Value:
        """Return a float attribute."""
        return self.query_result("KernelInfoGetAttribute_float", info, self.b.create_string(name), result_type=F32)

    def read_ints(self, info: Value, name: str, target: Value, length: Any, low: Any, high: Any) -> None:
        """Copy an ints attribute of exactly ``length`` values, each between ``low`` and ``high``, to ``target``."""
        b, size = self.b, self.b.reserve_stack(8)
        b.store_value(length, size)
        self.propagate_error(
            self.call_unchecked("KernelInfoGetAttributeArray_int64", info, b.create_string(name), target, size)
        )
        self.require_condition(b.load_value(I64, size) == length, f"attribute {name} has too few values for this node")
        for index in b.loop_range(length):
            value = b.load_value(I64, target, 8 * index)
            self.require_condition((value >= low) & (value <= high), f"attribute {name} has a value out of range")

    def _describe_tensor(self, value: Value) -> StructView:
        tensor = create_struct(self.b, TensorInfo, shape=self.b.reserve_stack(8 * MAX_RANK))
        with self.b.branch_if(value != 0):
            self.propagate_error(self.b.call_symbol("describe_tensor", value, tensor.address))
        return tensor

    def get_constant(self, info: Value, index: Value, role: str) -> StructView:
        """Return the initializer that is input ``index``, or an absent tensor for index 0."""
        value = self.b.create_variable(0)
        with self.b.branch_if(index != 0):
            value.set_value(
                self.query_result("KernelInfoGetConstantInput_tensor", info, index, self.b.reserve_stack(8))
            )
            self.require_condition(value != 0, f"{role}: expected an initializer")
        return self._describe_tensor(value.get_value())

    def get_input(self, context: Value, index: Value | None, role: str) -> StructView:
        """Return a float32 input. None selects input 0, and an ``index`` of 0 gives an absent tensor."""
        value, is_present = self.b.create_variable(0), self.b.to_value(1 if index is None else index) != 0
        with self.b.branch_if(is_present):
            value.set_value(self.query_result("KernelContext_GetInput", context, 0 if index is None else index))
        tensor = self._describe_tensor(value.get_value())
        self.require_condition(~is_present | (tensor.element_type == FLOAT), f"{role}: expected a float32 tensor")
        return tensor

    def get_sized_input(self, context: Value, index: Value, role: str, element_count: Value) -> Value:
        """Return the data of an optional float32 input of ``element_count`` elements, or 0."""
        tensor = self.get_input(context, index, role)
        self.require_condition(
            (index == 0) | (tensor.element_count == element_count), f"{role} has the wrong number of elements"
        )
        return tensor.data

    def create_output(self, context: Value, index: Any, shape: Value, rank: Any) -> StructView:
        """Allocate a float32 output."""
        tensor = self._describe_tensor(self.query_result("KernelContext_GetOutput", context, index, shape, rank))
        self.require_condition(tensor.element_type == FLOAT, "every output has to be a float32 tensor")
        return tensor

    def get_size(self, tensor: StructView, dim: Any) -> Value:
        """Return the size of a dimension that is less than the tensor's rank."""
        return self.b.load_value(I64, tensor.shape, 8 * self.b.to_value(dim))


def define_api_functions(module: Module) -> None:
    """Define what `Api` calls."""
    module.define_table(API_VARIABLE, [0], is_constant=False)
    module.define_function("read_tensor_shape", _emit_read_tensor_shape)
    module.define_function("describe_tensor", _emit_describe_tensor)


def _emit_read_tensor_shape(b: Builder, shape_info: Value, address: Value) -> None:
    api, tensor = Api(b), StructView(b, TensorInfo, address)
    tensor.element_type = api.query_result("GetTensorElementType", shape_info, result_type=I32).convert_type(I64)
    tensor.rank, tensor.element_count = api.query_result("GetDimensionsCount", shape_info), 1
    api.require_condition(tensor.rank <= MAX_RANK, f"expected tensors of at most {MAX_RANK} dimensions")
    api.propagate_error(api.call_unchecked("GetDimensions", shape_info, tensor.shape, tensor.rank))
    for dim in b.loop_range(tensor.rank):
        tensor.element_count *= api.get_size(tensor, dim)


def _emit_describe_tensor(b: Builder, value: Value, address: Value) -> None:
    api = Api(b)
    shape_info = api.query_result("GetTensorTypeAndShape", value)
    status = b.call_symbol("read_tensor_shape", shape_info, address)
    api.call_unchecked("ReleaseTensorTypeAndShapeInfo", shape_info)
    api.propagate_error(status)
    StructView(b, TensorInfo, address).data = api.query_result("GetTensorMutableData", value)
