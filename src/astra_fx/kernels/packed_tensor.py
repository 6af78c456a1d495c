"""The tensor subclass that replaces an accelerated layer's weight."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from astra_fx.kernels import registry
from astra_fx.kernels.base import Kernel
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.ops import run_matmul, unpack_weight
from astra_fx.kernels.problem import GemmProblem, MatmulSpec

_READ_ONLY_MESSAGE = (
    "this weight is packed by astra_fx.accelerate and cannot be changed in place: use load_state_dict, or assign a "
    "new Parameter"
)
_JIT_MESSAGE = "torch.jit cannot trace a packed layer: trace the model before accelerate, or use torch.compile"


@dataclass(frozen=True)
class WeightDescriptor:
    """Everything about a packed weight except its data."""

    kernel: type[Kernel]
    problem: GemmProblem
    spec: MatmulSpec
    dtype: torch.dtype
    tensor_class: Any = None
    """The subclass of `PackedTensor` that repacking creates. None stands for that class itself."""

    def __deepcopy__(self, memo: Any) -> WeightDescriptor:
        return self  # A guard of torch.compile compares with a copy on every call, and identical objects are fastest.

    def prepare_input(self, x: Any, data: Tensor) -> Tensor | None:
        """Return ``x`` in the dtype that the dense layer would use. None if only the dense layer can serve it."""
        if not isinstance(x, Tensor) or x.is_nested or x.device != data.device:
            return None
        if not torch.compiler.is_compiling():
            if torch.jit.is_tracing():
                raise RuntimeError(_JIT_MESSAGE)
            if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
                return None
        device_type = self.kernel.device_type
        if torch.is_autocast_enabled(device_type) and x.is_floating_point() and x.dtype != torch.float64:
            return x.to(torch.get_autocast_dtype(device_type))
        return x if x.dtype == self.dtype else None

    def apply_layer(self, x: Tensor, data: Tensor, bias: Tensor | None, transform: Tensor | None = None) -> Tensor:
        """Return the layer's output for an input that `prepare_input` gave."""
        stride, epilogues = self.problem.stride, [Epilogue(None, bias)]
        if not stride:
            return run_matmul(x, [data], self.spec, transform, epilogues)[0]
        is_batched = x.dim() == len(stride) + 2
        images = x if is_batched else x[None]
        if self.spec.geometry is None:
            index: Any = (..., *(slice(None, None, step) for step in stride))
            y = run_matmul(images[index].movedim(1, -1), [data], self.spec, None, epilogues)[0].movedim(-1, 1)
        elif len(stride) == 1:
            y = run_matmul(images.unsqueeze(2), [data], self.spec, None, epilogues)[0].squeeze(2)
        else:
            y = run_matmul(images, [data], self.spec, None, epilogues)[0]
        y = y if images.stride(1) == 1 else y.contiguous()  # A convolution keeps its input's memory format.
        return y if is_batched else y[0]

    def replace_geometry(self, problem: GemmProblem) -> WeightDescriptor | None:
        """Return the descriptor for another stride, padding or dilation. None if the kernel cannot serve that."""
        if self.kernel.check_problem_support(problem):
            return None
        geometry = problem.geometry if self.kernel.supports_convolution else None
        return WeightDescriptor(
            self.kernel, problem, self.spec._replace(geometry=geometry), self.dtype, self.tensor_class
        )


class ReadOnlyTensor(Tensor):
    """Any operator can read it, at the cost of unpacking. None can write to it or to a view of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to_dense_tensor(self) -> Tensor:
        """Return the values as a plain tensor."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise RuntimeError(_READ_ONLY_MESSAGE)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.to_dense_tensor()})"

    def numpy(self, *, force: bool = False) -> Any:
        return self.to_dense_tensor().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(weight := args[0], PackedTensor):
            if func is torch.ops.aten.detach.default:
                return weight.replace_data(weight.packed_data)
            if func is torch.ops.aten.embedding.default and weight.descriptor.kernel.supports_embedding:
                return unpack_weight(weight.packed_data, weight.descriptor.spec, weight.dtype, args[1])
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                target = args[index] if index < len(args) else kwargs.get(argument.name)
                if any(isinstance(item, ReadOnlyTensor) for item in (target if isinstance(target, list) else [target])):
                    raise RuntimeError(_READ_ONLY_MESSAGE)
        args, kwargs = tree_map_only(ReadOnlyTensor, lambda tensor: tensor.to_dense_tensor(), (args, kwargs))
        result = func(*args, **kwargs)
        # A tracer has already seen any write to a view, and cannot follow a change of tensor class.
        is_eager_view = func.is_view and type(args[0]) is Tensor
        return tree_map_only(Tensor, _ReadOnlyView, result) if is_eager_view else result


class _ReadOnlyView(ReadOnlyTensor):
    plain_tensor: Tensor

    @staticmethod
    def __new__(cls: Any, tensor: Tensor) -> _ReadOnlyView:
        with torch.inference_mode(False):  # A view shares its base's version counter, and needs one.
            view = Tensor._make_wrapper_subclass(
                cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        view.plain_tensor = tensor
        return view

    def to_dense_tensor(self) -> Tensor:
        return self.plain_tensor


class PackedTensor(ReadOnlyTensor):
    """Has the dense weight's shape, dtype and device. ``linear``, ``conv1d`` and ``conv2d`` run on its kernel."""

    packed_data: Tensor
    descriptor: WeightDescriptor
    follows_device = False
    """Whether its module selects another kernel when it moves to another type of device."""
    host_matrix: Tensor | None = None
    """For a lossy kernel, the weight before rounding, in host memory."""
    merged_source: tuple[PackedTensor, int] | None = None
    """If it shares its data with its siblings: the weight that has all their rows, and its own first row."""
    was_trainable: bool = False
    """Whether the dense weight required a gradient."""
    owners: weakref.WeakSet[Any]
    """The modules that hold it as their weight: several if they are tied."""

    @staticmethod
    def __new__(cls: Any, packed_data: Tensor, descriptor: WeightDescriptor) -> Any:
        shape = descriptor.problem.axes.shape
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=descriptor.dtype, device=packed_data.device)
        weight.packed_data, weight.descriptor = packed_data, descriptor
        return weight

    @classmethod
    def from_dense(cls, weight: Tensor, kernel: type[Kernel], problem: GemmProblem) -> Any:
        """Return a parameter that replaces a weight that ``kernel`` supports."""
        matrix = registry.get_kernel_matrix(kernel, weight, problem)
        assert matrix is not None
        return cls.from_matrix(matrix, kernel, problem, weight.dtype, was_trainable=weight.requires_grad)

    @classmethod
    def from_matrix(
        cls,
        matrix: Tensor,
        kernel: type[Kernel],
        problem: GemmProblem,
        dtype: torch.dtype,
        *,
        was_trainable: bool = False,
    ) -> Any:
        """Return a parameter of ``dtype`` from the matrix that ``kernel`` packs."""
        with torch.inference_mode(False), torch.no_grad():
            variant, data = kernel.pack_weight(matrix, problem)
            qparams = problem.qparams if kernel.is_quantized else None
            input_key = hashlib.sha256(qparams.input_scale_bytes).hexdigest()[:16] if qparams else ""
            geometry = problem.geometry if kernel.supports_convolution else None
            spec = MatmulSpec(
                f"{kernel.key}:{variant}", problem.in_features, (problem.out_features,), input_key, geometry
            )
            weight = cls(data, WeightDescriptor(kernel, problem, spec, dtype, cls))
            weight.host_matrix = matrix.to("cpu", copy=True) if kernel.is_lossy else None
            return weight.to_parameter(was_trainable)

    def replace_data(self, packed_data: Tensor) -> Any:
        """Return the same weight on an alias or a copy of its packed data."""
        weight = type(self)(packed_data, self.descriptor)
        weight.host_matrix, weight.merged_source = self.host_matrix, self.merged_source
        return weight

    def select_rows(self, start: int, descriptor: WeightDescriptor, was_trainable: bool) -> Any:
        """Return a parameter on the same data, for the rows from ``start`` that ``descriptor`` describes."""
        weight = type(self)(self.packed_data, descriptor)
        weight.merged_source = self, start
        if self.host_matrix is not None:
            weight.host_matrix = self.host_matrix[start : start + len(weight)]
        with torch.inference_mode(False):
            return weight.to_parameter(was_trainable)

    def to_parameter(self, was_trainable: bool) -> Any:
        """Return a frozen parameter on the same data."""
        parameter: Any = nn.Parameter(self, requires_grad=False)
        parameter.was_trainable, parameter.owners = was_trainable, weakref.WeakSet()
        return parameter

    def list_owners(self) -> list[Any]:
        """Return the modules of ``owners`` whose weight has not been replaced."""
        return [owner for owner in getattr(self, "owners", ()) if owner._parameters["weight"] is self]

    @property
    def kernel_name(self) -> str:
        """The kernel's name in a report."""
        return self.descriptor.kernel.describe_variant(self.descriptor.spec.variant)

    def list_notes(self) -> list[str]:
        """Return the kernel's notes for a report."""
        return self.descriptor.kernel.list_notes(self.packed_data, self.descriptor.spec)

    def to_dense_tensor(self) -> Tensor:
        if self.host_matrix is None:
            matrix = unpack_weight(self.packed_data, self.descriptor.spec, self.descriptor.dtype)
        else:
            matrix = self.host_matrix.to(self.device, copy=True)
        return self.descriptor.problem.axes.from_matrices(matrix).contiguous()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is F.linear or func is F.conv2d or func is F.conv1d:
            y = _try_packed_call({F.linear: 0, F.conv1d: 1, F.conv2d: 2}[func], *args, **kwargs)
            if y is not None:
                return y
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.merged_source:
            return restore_merged_weight, (*self.merged_source, self.descriptor, self.was_trainable)
        # Packed data fits one kind of device, so the matrix is pickled, as its nonzero bytes and their bitmask.
        weight, descriptor = self.to_dense_tensor().cpu(), self.descriptor
        matrix = registry.get_kernel_matrix(descriptor.kernel, weight, descriptor.problem)
        matrix = descriptor.problem.to_matrix(weight) if matrix is None else matrix
        data = matrix.contiguous().view(torch.uint8).numpy().ravel()
        arrays = [data[data != 0], np.packbits(data != 0)]
        # torch.save uses protocol 2, which inflates arrays but not tensors. multiprocessing uses a later one, and
        # would share a tensor's memory, which is freed before the other process reads it.
        state = *(map(torch.from_numpy, arrays) if protocol == 2 else arrays), matrix.dtype
        return restore_packed_weight, (state, self.device, descriptor, self.was_trainable)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.merged_source:
            source, start = copy.deepcopy(self.merged_source, memo)
            return memo.setdefault(id(self), source.select_rows(start, self.descriptor, self.was_trainable))
        with torch.inference_mode(False):
            weight = self.replace_data(self.packed_data.clone()).to_parameter(self.was_trainable)
        return memo.setdefault(id(self), weight)

    def __tensor_flatten__(self) -> tuple[list[str], WeightDescriptor]:
        return ["packed_data"], self.descriptor

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], descriptor: WeightDescriptor, *_: Any) -> PackedTensor:
        return cls(tensors["packed_data"], descriptor)


def _expand_sizes(value: Any, dim_count: int) -> tuple[int, ...]:
    sizes = (value,) if isinstance(value, int) else tuple(value)
    return sizes * dim_count if len(sizes) == 1 else sizes


def _try_packed_call(
    dim_count: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Run ``F.linear`` (``dim_count`` is 0) or a convolution on the weight's kernel. None if that is not possible."""
    if not isinstance(weight, PackedTensor) or groups != 1:
        return None
    descriptor: WeightDescriptor | None = weight.descriptor
    problem = weight.descriptor.problem
    if (
        len(problem.axes.shape) != dim_count + 2
        or problem.axes.reduce_dim != 1
        or not weight.descriptor.kernel.supports_matmul
    ):
        return None
    if bias is not None and tuple(bias.shape) != (problem.out_features,):
        return None
    if dim_count:
        stride, dilation = _expand_sizes(stride, dim_count), _expand_sizes(dilation, dim_count)
        if padding == "same" and set(stride) == {1}:
            totals = [step * (size - 1) for step, size in zip(dilation, problem.axes.shape[2:], strict=True)]
            padding = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
        elif padding == "valid" or not isinstance(padding, str):
            padding = 2 * _expand_sizes(0 if padding == "valid" else padding, dim_count)
        else:
            return None
        problem = dataclasses.replace(problem, stride=stride, dilation=dilation, padding=padding, pads_with_zeros=True)
        descriptor = weight.descriptor.replace_geometry(problem)
    if descriptor is None or (x := descriptor.prepare_input(input, weight.packed_data)) is None:
        return None
    return descriptor.apply_layer(x, weight.packed_data, bias)


def repack_weight(weight: nn.Parameter, descriptor: WeightDescriptor) -> nn.Parameter:
    """Return ``weight`` packed by the descriptor's kernel, or unchanged if that kernel does not support it."""
    kernel, problem, tensor_class = descriptor.kernel, descriptor.problem, descriptor.tensor_class or PackedTensor
    if weight.shape != problem.axes.shape:
        return weight
    if weight.device.type != kernel.device_type:
        if not tensor_class.follows_device:
            return weight
        kernels = registry.find_supported_kernels(weight.detach(), problem, is_sparse=True, is_tied_to_embedding=False)
        return weight if isinstance(kernels, str) else tensor_class.from_dense(weight, kernels[0], problem)
    matrix = registry.get_kernel_matrix(kernel, weight, problem)
    if matrix is None or registry.get_unsupported_reason(kernel, matrix, problem, weight.dtype):
        return weight
    return tensor_class.from_matrix(matrix, kernel, problem, weight.dtype, was_trainable=weight.requires_grad)


def restore_merged_weight(source: Tensor, start: int, descriptor: WeightDescriptor, was_trainable: bool) -> Any:
    """Unpickle rows of ``source``. They are packed alone if this device has changed the format of ``source``."""
    if isinstance(source, PackedTensor):
        if descriptor.spec.packing_format.startswith(source.descriptor.spec.packing_format):
            return source.select_rows(start, descriptor, was_trainable)
        source = source.to_dense_tensor()
    rows = source.detach()[start : start + descriptor.problem.out_features].clone()
    return repack_weight(nn.Parameter(rows, was_trainable), descriptor)


def restore_packed_weight(state: Any, device: torch.device, descriptor: WeightDescriptor, was_trainable: bool) -> Any:
    """Unpickle a `PackedTensor`."""
    (nonzero_bytes, bitmask, dtype), problem = state, descriptor.problem
    data = np.unpackbits(np.asarray(bitmask), count=math.prod(problem.axes.shape) * dtype.itemsize)
    data[data != 0] = np.asarray(nonzero_bytes)
    matrix = torch.from_numpy(data).view(dtype).view(problem.out_features, -1).to(device)
    # An exported program names the packing format, so that format is kept wherever the device can run it.
    if (packed_data := descriptor.kernel.repack_matrix(matrix, problem, descriptor.spec.variant)) is not None:
        packed = (descriptor.tensor_class or PackedTensor)(packed_data, descriptor)
        packed.host_matrix = matrix.cpu() if descriptor.kernel.is_lossy else None
        return packed.to_parameter(was_trainable)
    if problem.qparams and dtype != descriptor.dtype:
        weight = problem.qparams.dequantize_weight(matrix, problem.axes, descriptor.dtype)
    else:
        weight = problem.axes.from_matrices(matrix).contiguous()
    return repack_weight(nn.Parameter(weight.to(device), was_trainable), descriptor)
