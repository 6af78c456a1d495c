"""Keeps the config of a narrowed transformers model consistent with its checkpoints.

A config usually has one intermediate size for all layers. It is set to the largest remaining width, and an ordinary
checkpoint pads narrower layers to it with zeros, which changes no output. The packed format stores the exact widths.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astra_fx.model.plan import get_narrowed_names, get_plan

Shapes = dict[str, tuple[int, ...]]
_OPTIONAL_SIZE_NAME = re.compile("inner|intermediate|ffn|mlp")
"""Attributes for which None means a derived size, as for GPT-2's ``n_inner``."""


def iterate_pretrained_models(model: nn.Module) -> Iterator[Any]:
    """Yield the outermost transformers models in ``model``."""
    if hasattr(type(model), "save_pretrained") and hasattr(type(model), "base_model_prefix"):
        yield model
    else:
        for child in model.children():
            yield from iterate_pretrained_models(child)


def update_config_sizes(model: nn.Module) -> None:
    """Lower the sizes in the configs of ``model`` to its widest layers, and pad the others in ``save_pretrained``."""
    for pretrained in iterate_pretrained_models(model):
        if not get_narrowed_names(get_plan(pretrained)):
            continue
        shapes = _get_shapes(pretrained)
        config_shapes = _compute_config_shapes(pretrained)
        narrowed_sizes = {
            config_size: size
            for name, shape in config_shapes.items()
            for config_size, size in zip(shape, shapes.get(name, ()), strict=False)
            if size < config_size
        }
        if not narrowed_sizes:
            continue
        _unshare_configs(pretrained)
        for config in _iterate_configs(pretrained.config):
            for key, value in list(vars(config).items()):
                if (type(value) is int and value in narrowed_sizes) or (
                    value is None and _OPTIONAL_SIZE_NAME.search(key)
                ):
                    config_shapes = _lower_config_size(pretrained, config, key, config_shapes)
        if any(shapes.get(name, shape) != shape for name, shape in config_shapes.items()):
            vars(pretrained).setdefault("save_pretrained", PaddedSaver(pretrained))


def _unshare_configs(model: Any) -> None:
    """Give ``model`` a copy of its config, from which another model may have been constructed too."""
    originals = list(_iterate_configs(model.config))
    copies = dict(zip(map(id, originals), _iterate_configs(copy.deepcopy(model.config)), strict=True))
    for module in model.modules():
        vars(module).update({key: copies[id(value)] for key, value in vars(module).items() if id(value) in copies})


def _lower_config_size(model: Any, config: Any, key: str, config_shapes: Shapes) -> Shapes:
    """Set ``key`` to the largest dimension of ``model`` that it determines, and return the config's new shapes.

    Those dimensions are found by building the architecture with another value, so no architecture is named.
    """
    shapes, original_value = _get_shapes(model), getattr(config, key)
    probe_size = 2 * max(size for shape in config_shapes.values() for size in shape)
    setattr(config, key, probe_size)
    try:
        probe_shapes = _compute_config_shapes(model)
    finally:
        setattr(config, key, original_value)
    if probe_shapes.keys() != config_shapes.keys():
        return config_shapes
    dims = [
        (name, dim)
        for name, shape in probe_shapes.items()
        for dim, size in enumerate(shape)
        if size != config_shapes[name][dim]
    ]
    if not dims or any(name not in shapes or probe_shapes[name][dim] != probe_size for name, dim in dims):
        return config_shapes
    if (width := max(shapes[name][dim] for name, dim in dims)) == max(config_shapes[name][dim] for name, dim in dims):
        return config_shapes
    setattr(config, key, width)
    return {
        name: tuple(width if size == probe_size else size for size in shape) for name, shape in probe_shapes.items()
    }


def _iterate_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if hasattr(value, "sub_configs"):
            yield from _iterate_configs(value)


def _get_shapes(model: nn.Module) -> Shapes:
    named_tensors = (*model.named_buffers(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    return {name: tuple(tensor.shape) for name, tensor in named_tensors}


def _compute_config_shapes(model: Any) -> Shapes:
    """Return the shapes that the config of ``model`` describes, or nothing if its class rejects that config."""
    try:
        with torch.random.fork_rng([]), torch.device("meta"):
            return _get_shapes(type(model)(copy.deepcopy(model.config)))
    except Exception:  # Each architecture validates its config with its own exception types.
        return {}


def _pad_state_dict(state: Mapping[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    padded = dict(state)
    for name in shapes.keys() & state.keys():
        extra_sizes = [target - size for target, size in zip(shapes[name], state[name].shape, strict=False)]
        if any(extra_sizes) and min(extra_sizes) >= 0:
            padded[name] = F.pad(state[name], [side for extra in reversed(extra_sizes) for side in (0, extra)])
    return padded


class PaddedSaver:
    """One model's ``save_pretrained``, which pads narrowed layers with zeros to the sizes in its config."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self.model
        if get_narrowed_names(get_plan(model)):
            state = kwargs.get("state_dict") or model.state_dict()
            kwargs["state_dict"] = _pad_state_dict(state, _compute_config_shapes(model))
        type(model).save_pretrained(model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> PaddedSaver:
        return type(self)(copy.deepcopy(self.model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model has to open without this package, so it gets transformers' method back.
        return functools.partial, (type(self.model).save_pretrained, self.model)
