"""A Linear, Conv1D, convolution or Embedding whose weight is packed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx.kernels.ops import unpack_weight
from astra_fx.kernels.packed_tensor import PackedTensor, WeightDescriptor, repack_weight


class PackedModule(DynamicSubclassMixin):
    """Its ``weight`` reads as the dense one. Replacing or converting that weight unpacks or repacks the layer."""

    class_name_prefix = "Packed"
    descriptor: WeightDescriptor

    @classmethod
    def install_weight(cls, modules: Iterable[nn.Module], weight: nn.Parameter) -> None:
        """Give plain modules ``weight``. If it is packed, they become packed modules."""
        for module in modules:
            module._parameters["weight"] = weight
            if isinstance(weight, PackedTensor):
                (_PackedEmbedding if isinstance(module, nn.Embedding) else PackedModule).swap_class(module)
                vars(module)["descriptor"] = weight.descriptor
                weight.owners.add(module)

    def _restore_plain_class(self) -> None:
        del self.descriptor
        super().restore_class()

    def restore_class(self) -> None:
        """Become the plain module again, together with any module that is tied to this one."""
        self._unpack_tied_modules()

    def _unpack_tied_modules(self) -> list[nn.Module]:
        weight: Any = self._parameters["weight"]
        owners = (weight.list_owners() if isinstance(weight, PackedTensor) else []) or [self]
        if isinstance(weight, PackedTensor):
            with torch.inference_mode(False):
                weight = nn.Parameter(weight.to_dense_tensor(), weight.was_trainable)
        for owner in owners:
            owner._parameters["weight"] = weight
            owner._restore_plain_class()
        return owners

    @contextlib.contextmanager
    def unpack_temporarily(self) -> Iterator[None]:
        """Be the plain module inside the context. Afterward its weight is packed again, if the kernel supports it."""
        descriptor, owners = self.descriptor, self._unpack_tied_modules()
        try:
            yield
        finally:
            weight = self.get_parameter("weight")
            tied_modules = [owner for owner in owners if owner.weight is weight]
            PackedModule.install_weight(tied_modules, repack_weight(weight, descriptor))

    def _get_packed_data(self) -> Tensor | None:
        """Return None if the weight has been substituted, as by ``torch.func.functional_call``."""
        weight = self._parameters["weight"]
        return weight.packed_data if isinstance(weight, PackedTensor) and weight.descriptor is self.descriptor else None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x = args[0] if len(args) == 1 and not kwargs else self._get_keyword_input(args, kwargs)
        y = self.try_packed_forward(x)
        return super().forward(*args, **kwargs) if y is None else y

    def try_packed_forward(self, x: Any, transform: Tensor | None = None) -> Tensor | None:
        """Return the output for ``x`` times a block-diagonal ``transform``. None if the kernel cannot serve ``x``."""
        data, descriptor = self._get_packed_data(), self.descriptor
        if data is None or (x := descriptor.prepare_input(x, data)) is None:
            return None
        return descriptor.apply_layer(x, data, self._parameters.get("bias"), transform)

    def _get_keyword_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if args or len(kwargs) != 1 else kwargs.get(self.base_class.forward.__code__.co_varnames[1])

    def extra_repr(self) -> str:
        kernel_name = self.descriptor.kernel.describe_variant(self.descriptor.spec.variant)
        return ", ".join(filter(None, [super().extra_repr(), f"kernel={kernel_name}"]))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight" or param is None or param is self._parameters["weight"]:
            super().register_parameter(name, param)
            return
        self._restore_plain_class()
        self.register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self.get_parameter("weight")
        probe = torch.empty(0, dtype=weight.dtype, device=weight.device)
        if (fn(probe).dtype, fn(probe).device) != (probe.dtype, probe.device):
            with self.unpack_temporarily():
                self._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and isinstance(weight := self._parameters["weight"], PackedTensor):
            destination[prefix + "weight"] = weight.to_dense_tensor()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self.unpack_temporarily():
            self._load_from_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        plain_module = copy_module_shallowly(self)
        plain_module._restore_plain_class()
        return restore_packed_module, (plain_module,)


class _PackedEmbedding(PackedModule):
    """Dequantizes only the rows that are looked up."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        is_plain_call = len(args) == 1 and not kwargs and self.base_class.forward is nn.Embedding.forward
        if is_plain_call and (data := self._get_packed_data()) is not None:
            return unpack_weight(data, self.descriptor.spec, self.descriptor.dtype, args[0])
        return self.base_class.forward(self, *args, **kwargs)


def copy_module_shallowly(module: Any) -> Any:
    """Return a module that has the same tensors in its own dictionaries."""
    duplicate = object.__new__(type(module))
    attributes = vars(module).items()
    vars(duplicate).update({key: value.copy() if isinstance(value, dict | set) else value for key, value in attributes})
    return duplicate


def restore_packed_module(module: nn.Module) -> nn.Module:
    """Unpickle a `PackedModule`."""
    PackedModule.install_weight([module], module.get_parameter("weight"))
    return module


@contextlib.contextmanager
def unpack_model_temporarily(model: nn.Module) -> Iterator[None]:
    """Give all packed modules their plain class and their dense weight inside the context."""
    with contextlib.ExitStack() as stack:
        for module in list(model.modules()):
            if isinstance(module, PackedModule):
                stack.enter_context(module.unpack_temporarily())
        yield
