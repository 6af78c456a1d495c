"""A rotated layer: a small block-diagonal transform of the input, and then a sparse *core*.

The core is a separate standard layer, so every operation on sparse layers applies to it. The rotated layer still
exposes a ``weight``: the equivalent dense one.
"""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin, disable_fused_encoder_paths
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.model.dtensor_utils import copy_local_shard, from_local_like, gather_full_tensor, is_dtensor, to_local
from astra_fx.model.plan import PLAN_ATTRIBUTE
from astra_fx.model.weight_access import to_dense_tensor
from astra_fx.sparsity.block_diagonal import fit_core, fit_transform, multiply_block_diagonal

CORE_KEY, TRANSFORM_KEY = "core", "transform"
_READ_ONLY_MESSAGE = (
    "this layer is rotated, so its weight is computed from a transform and a sparse core, and cannot be changed in "
    "place. Use load_state_dict, or load this model's state_dict() into an unrotated model and change that"
)
_DENSE_STATE_DICT_WARNING = (
    "astra_fx: a rotated model's state dict holds the equivalent unrotated weights, which are dense. To keep it "
    "sparse, use astra_fx.save."
)
_METADATA_ATTRIBUTES = {
    "dtype",
    "device",
    "shape",
    "ndim",
    "is_cuda",
    "is_meta",
    "size",
    "dim",
    "numel",
    "is_floating_point",
}
_REFIT_HOOK_ID = -1
"""The key of the `refit_transforms` hook. torch's hook ids are non-negative, so it cannot collide."""
_keeps_cores = contextvars.ContextVar("keeps_cores", default=False)


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _LazyDenseWeight(Tensor):
    """A rotated layer's read-only ``weight`` or a view of it. It is lazy, because many forwards read only its dtype."""

    materialize: Callable[[], Tensor]

    @classmethod
    def from_function(cls, template: Tensor, materialize: Callable[[], Tensor]) -> Tensor:
        proxy = torch.empty((), dtype=template.dtype, device=template.device).expand(template.shape).as_subclass(cls)
        proxy.materialize = materialize
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _METADATA_ATTRIBUTES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_mutating = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        first_arg = args[0] if args else kwargs.get("tensor")
        if isinstance(kwargs.get("out"), cls) or (is_mutating and isinstance(first_arg, cls)):
            raise RuntimeError(_READ_ONLY_MESSAGE)
        dense_args, dense_kwargs = tree_map_only(cls, lambda tensor: tensor.materialize(), (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        is_view = (
            isinstance(first_arg, cls)
            and args
            and type(result) is Tensor
            and _get_storage_address(result) == _get_storage_address(dense_args[0])
        )
        return cls.from_function(result, lambda: result) if is_view else result


class Rotated(DynamicSubclassMixin):
    """``core(x @ transform)``, replacing a Linear or a Conv1D. Layers with the same input share their transform."""

    class_name_prefix = "Rotated"
    core: Any
    transform: nn.Parameter
    """``[block_count, block_size, block_size]``"""
    reduce_dim: int
    """The dimension of the core's weight that its matmul sums over."""

    @classmethod
    def convert_layer(cls, layer: nn.Module, transform: nn.Parameter, reduce_dim: int) -> None:
        """Convert ``layer`` in place, moving its parameters and their plan to a new core that follows ``transform``."""
        core = object.__new__(type(layer))
        nn.Module.__init__(core)
        attributes = vars(layer)
        vars(core).update(
            {key: value for key, value in attributes.items() if not key.startswith("_") and key != "forward"}
        )
        core._parameters.update(layer._parameters)
        layer._parameters.clear()
        if PLAN_ATTRIBUTE in attributes:
            vars(core)[PLAN_ATTRIBUTE] = attributes.pop(PLAN_ATTRIBUTE)
        cls.swap_class(layer)
        layer._modules[CORE_KEY], layer._parameters[TRANSFORM_KEY] = core, transform
        attributes["reduce_dim"] = reduce_dim

    def restore_class(self) -> None:
        """Undo `convert_layer`. The core's weight becomes the layer's weight, without applying the transform."""
        core = self._modules.pop(CORE_KEY)
        assert core is not None
        del self._parameters[TRANSFORM_KEY], self.reduce_dim
        self._parameters.update(core._parameters)
        if PLAN_ATTRIBUTE in vars(core):
            vars(self)[PLAN_ATTRIBUTE] = vars(core)[PLAN_ATTRIBUTE]
        super().restore_class()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles store reduce_dim as "reduce".
        super().__setstate__({"reduce_dim" if key == "reduce" else key: value for key, value in state.items()})

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        [x] = (*args, *kwargs.values())
        can_fuse = isinstance(self.core, PackedModule) and not self.core._forward_pre_hooks
        if can_fuse and (y := self.core.try_packed_forward(x, self.transform)) is not None:
            return y
        return self.core(multiply_block_diagonal(x, self.transform))

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Convert ``weight`` between the core's orientation and ``[out, in]``, in either direction."""
        return weight if self.reduce_dim else weight.T

    def compute_dense_weight(self) -> Tensor:
        """Return the dense weight that is equivalent to the transform followed by the core."""
        factors: list[Any] = [self.core.weight, self.transform]
        weight, transform = (factor.full_tensor() if is_dtensor(factor) else factor for factor in factors)
        compute_dtype = torch.promote_types(weight.dtype, torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            matrix = multiply_block_diagonal(self.to_matrix(weight).to(compute_dtype), transform.to(compute_dtype).mT)
        return self.to_matrix(matrix).to(weight.dtype).contiguous()

    @property
    def weight(self) -> Tensor:
        """The read-only result of `compute_dense_weight`."""
        if torch.compiler.is_compiling():
            return self.compute_dense_weight()
        return _LazyDenseWeight.from_function(self.core.weight, self.compute_dense_weight)

    @property
    def bias(self) -> Tensor | None:
        """The bias of the core."""
        return self.core.bias

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(_READ_ONLY_MESSAGE)
        if name == "bias":
            self.core.bias = value
        else:
            super().__setattr__(name, value)

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:  # type: ignore[override]
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if _keeps_cores.get():
            return state
        warnings.warn(_DENSE_STATE_DICT_WARNING, stacklevel=1)
        del state[prefix + TRANSFORM_KEY]
        for key in self.core._parameters:
            if f"{prefix}{CORE_KEY}.{key}" in state:
                state[prefix + key] = state.pop(f"{prefix}{CORE_KEY}.{key}")
        with torch.no_grad():
            state[prefix + "weight"] = self.compute_dense_weight()
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Convert the unrotated keys of ``state`` in place. torch then passes the same ``state`` to the core."""
        for key in self.core._parameters:
            if prefix + key in state:
                state[f"{prefix}{CORE_KEY}.{key}"] = state.pop(prefix + key)
                if key == "weight":
                    state[f"{prefix}{CORE_KEY}.weight"] = self._compute_core_weight(state[f"{prefix}{CORE_KEY}.weight"])
        state.setdefault(prefix + TRANSFORM_KEY, self.transform)
        super()._load_from_state_dict(state, prefix, *args)

    def _compute_core_weight(self, weight: Tensor) -> Tensor:
        """Return the core equivalent to the dense ``weight``. It is sparse if ``weight`` came from this layer."""
        if weight.shape != self.core.weight.shape:
            return weight  # torch reports the shape mismatch.
        core, transform = to_dense_tensor("weight", self.core.weight), gather_full_tensor(self.transform)
        matrix = self.to_matrix(gather_full_tensor(weight).to(core.device))
        fitted = fit_core(matrix, transform, self.to_matrix(core))
        if fitted is None:
            warnings.warn(
                "astra_fx: a rotated layer has loaded a weight with no sparse core, and is dense now.", stacklevel=1
            )
            fitted = multiply_block_diagonal(matrix.double(), torch.linalg.inv(transform.double()).mT)
        fitted = self.to_matrix(fitted).to(core.dtype).contiguous()
        return from_local_like(copy_local_shard(fitted, self.core.weight), self.core.weight, fitted.shape)


@contextlib.contextmanager
def keep_cores_in_state_dict() -> Iterator[None]:
    """Temporarily make state dicts contain cores and transforms instead of the equivalent dense weights."""
    token = _keeps_cores.set(True)
    try:
        yield
    finally:
        _keeps_cores.reset(token)


def get_rotated_layers(model: nn.Module) -> dict[str, Rotated]:
    """Return the rotated layers of ``model`` by path."""
    return {path: module for path, module in model.named_modules() if isinstance(module, Rotated)}


def get_layers_by_core_name(model: nn.Module) -> dict[str, Rotated]:
    """Return the rotated layers of ``model`` by the name of their core's weight."""
    return {f"{path}.{CORE_KEY}.weight".lstrip("."): layer for path, layer in get_rotated_layers(model).items()}


def get_transforms(model: nn.Module) -> list[nn.Parameter]:
    """Return the transforms of ``model``, without duplicates."""
    return list(dict.fromkeys(layer.transform for layer in get_rotated_layers(model).values()))


def resolve_parameter_name(model: nn.Module, name: str) -> str:
    """Return the current name in ``model`` of the parameter ``name``, which moves to the core of a rotated layer."""
    path, _, key = name.rpartition(".")
    return f"{path}.{CORE_KEY}.{key}".lstrip(".") if isinstance(model.get_submodule(path), Rotated) else name


def refit_transforms(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Recover the transforms of the dense weights in ``state`` from the cores' zeros, before ``load_state_dict``.

    A state dict contains no transforms, and training updates them. Pickled models store this hook's import path.
    """
    layers_by_transform: dict[nn.Parameter, list[tuple[Rotated, Any]]] = {}
    for path, layer in get_rotated_layers(model).items():
        layers_by_transform.setdefault(layer.transform, []).append(
            (layer, state.get(prefix + f"{path}.weight".lstrip(".")))
        )
    for transform, pairs in layers_by_transform.items():
        if any(weight is None or weight.shape != layer.core.weight.shape for layer, weight in pairs):
            continue
        old_transform = gather_full_tensor(transform)
        matrix = torch.cat(
            [layer.to_matrix(gather_full_tensor(weight)).to(old_transform.device) for layer, weight in pairs]
        )
        core = torch.cat([layer.to_matrix(to_dense_tensor("weight", layer.core.weight)) for layer, _ in pairs])
        if fit_core(matrix, old_transform, core) is core:
            continue
        new_transform = fit_transform(matrix, core == 0, old_transform)
        if fit_core(matrix, new_transform, core) is not None:
            to_local(transform).copy_(copy_local_shard(new_transform, transform))


def sync_rotation_state(model: nn.Module) -> None:
    """Update ``model`` after layers were rotated or restored.

    A transform requires gradients if one of its cores does, and `refit_transforms` is registered if any remains.
    """
    layers = get_rotated_layers(model).values()
    trainable_transforms = {layer.transform for layer in layers if layer.core.weight.requires_grad}
    for layer in layers:
        layer.transform.requires_grad_(layer.transform in trainable_transforms)
    hooks = model._load_state_dict_pre_hooks
    hooks.pop(_REFIT_HOOK_ID, None)
    if layers:
        hooks[_REFIT_HOOK_ID] = nn.modules.module._WrappedHook(refit_transforms, model)
        disable_fused_encoder_paths(model, Rotated)
