"""Layers whose channels were removed: their size attributes, and loading them into a full-size model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from astra_fx.model.architectures import CONVOLUTIONS, is_conv1d
from astra_fx.model.plan import Plan, get_narrowed_names
from astra_fx.model.rotated import CORE_KEY


def update_size_attributes(modules: Iterable[nn.Module]) -> None:
    """Set the size attributes of the standard layers among ``modules`` from the shapes of their tensors."""
    for module in modules:
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
        elif isinstance(module, CONVOLUTIONS):
            module.out_channels = len(module.weight)
            module.in_channels = module.weight.shape[1] * module.groups
        elif is_conv1d(type(module)):
            vars(module).update(zip(("nx", "nf"), module.get_parameter("weight").shape, strict=True))
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.num_features = next(
                (len(vector) for vector in (module.weight, module.running_mean) if vector is not None),
                module.num_features,
            )


@contextlib.contextmanager
def match_narrowed_shapes(model: nn.Module, state: Mapping[str, Any], plan: Plan) -> Iterator[None]:
    """Give the narrowed layers of ``plan`` uninitialized tensors with the shapes in ``state``.

    Other tensors, such as biases, are resized only between sizes that a narrowed weight is resized between, so a
    state of another architecture still mismatches. An exception rolls the change back.
    """
    tensors = dict([*model.named_buffers(), *model.named_parameters()])
    changes = {}
    for stored_name, stored in state.items():
        name = stored_name if stored_name in tensors else stored_name.replace(f".{CORE_KEY}.", ".")
        if name in tensors and len(shape := tuple(stored.shape)) == tensors[name].dim():
            size_pairs = {(old, new) for old, new in zip(tensors[name].shape, shape, strict=True) if old != new}
            changes[stored_name] = (name, shape, size_pairs)
    narrowed_names, allowed_pairs = get_narrowed_names(plan), set()
    for stored_name in changes.keys() & narrowed_names:
        name, shape, _ = changes[stored_name]
        sizes = zip(plan[stored_name].stats.original_shape or (), tensors[name].shape, shape, strict=False)
        allowed_pairs |= {(current, new) for original, current, new in sizes if new < current <= original}
    with contextlib.ExitStack() as rollback:
        modules: list[nn.Module] = []
        rollback.callback(update_size_attributes, modules)
        for name, shape, size_pairs in changes.values():
            if size_pairs and size_pairs <= allowed_pairs:
                path, _, key = name.rpartition(".")
                modules.append(model.get_submodule(path))
                rollback.callback(setattr, modules[-1], key, tensors[name])
                setattr(modules[-1], key, _create_resized_tensor(tensors[name], shape))
        update_size_attributes(modules)
        yield
        rollback.pop_all()


def _create_resized_tensor(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    values = tensor.detach().new_empty(shape)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
