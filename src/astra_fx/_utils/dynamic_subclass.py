"""In-place replacement of a module's class by a subclass that is created at run time."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn


class DynamicSubclassMixin(nn.Module):
    """Base of mixins that are added to an existing module's class. Pickles reference the mixin and the base class."""

    class_name_prefix: str
    mixin_class: type[DynamicSubclassMixin]
    base_class: type[nn.Module]

    @classmethod
    def swap_class(cls, module: nn.Module) -> None:
        """Set the class of ``module`` to a subclass of this mixin and its base class, replacing any previous mixin."""
        base_class: Any = module.base_class if isinstance(module, DynamicSubclassMixin) else type(module)
        module.__class__ = _create_subclass(cls, base_class)  # type: ignore[arg-type]

    def restore_class(self) -> None:
        """Restore ``base_class``, unless another library, such as FSDP2, has subclassed the dynamic class."""
        if "base_class" in vars(type(self)):
            self.__class__ = self.base_class  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return create_uninitialized_module, (self.mixin_class, self.base_class), self.__getstate__()


@functools.cache
def _create_subclass(mixin_class: Any, base_class: Any) -> Any:
    namespace = {"mixin_class": mixin_class, "base_class": base_class, "__module__": mixin_class.__module__}
    return type(mixin_class.class_name_prefix + base_class.__name__, (mixin_class, base_class), namespace)


def create_uninitialized_module(mixin_class: Any, base_class: Any) -> nn.Module:
    """Allocate an instance of the dynamic subclass for unpickling. Pickles store this function's import path."""
    return object.__new__(_create_subclass(mixin_class, base_class))


def disable_fused_encoder_paths(model: nn.Module, mixin_class: type[DynamicSubclassMixin]) -> None:
    """Disable the fast path of each torch transformer encoder in ``model`` that contains a ``mixin_class`` layer.

    The fast path reads the weights without calling the layers, so it would densify them on every call.
    """
    flags = ("use_nested_tensor", "activation_relu_or_gelu")
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(submodule, mixin_class) for submodule in module.modules()):
            vars(module).update({flag: False for flag in flags if flag in vars(module)})
