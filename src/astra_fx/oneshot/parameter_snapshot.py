"""Snapshots of the parameters that pruning modifies, for rollback and for the resume cache."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from astra_fx.model.parametrization import get_magnitude_name
from astra_fx.model.plan import Plan
from astra_fx.model.rotated import Rotated, resolve_parameter_name
from astra_fx.model.weight_stats import WeightStats
from astra_fx.oneshot.resume_cache import ResumeCache
from astra_fx.passes.partition import SequentialTarget


def get_modified_parameters(model: nn.Module, target: SequentialTarget, names: Iterable[str]) -> list[str]:
    """Return the names, before any rotation, of the parameters that pruning ``names`` in ``target`` may modify."""
    modified_names = []
    for name in names:
        path, _, key = name.rpartition(".")
        has_bias = key == "weight" and isinstance(getattr(model.get_submodule(path), "bias", None), nn.Parameter)
        modified_names += [name, *target.affine_parameters.get(name, ()), *[f"{path}.bias".lstrip(".")] * has_bias]
        modified_names += filter(None, [get_magnitude_name(model, name)])
    return list(dict.fromkeys(modified_names))


@dataclass(frozen=True)
class ParameterSnapshot:
    """A copy of some parameters. Both mappings are keyed by the parameter names before any rotation."""

    tensors: dict[str, Tensor]
    transforms: dict[str, nn.Parameter]
    """The transform of each rotated weight. Weights with a shared input share one."""

    @classmethod
    def from_model(cls, model: nn.Module, names: Iterable[str], device: torch.device | str) -> ParameterSnapshot:
        """Copy the parameters ``names`` of ``model`` to ``device``. Transforms are referenced, not copied."""
        tensors = {
            name: model.get_parameter(resolve_parameter_name(model, name)).detach().to(device, copy=True)
            for name in names
        }
        layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in tensors if name.endswith("weight")}
        return cls(tensors, {name: layer.transform for name, layer in layers.items() if isinstance(layer, Rotated)})

    def restore_parameters(self, model: nn.Module, plan: Plan) -> None:
        """Write the snapshot to ``model``, and restore each layer's rotation. ``plan`` provides the axes."""
        for name in self.tensors:
            layer = model.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, Rotated) and name.endswith("weight"):
                layer.restore_class()
        for name, values in self.tensors.items():
            model.get_parameter(resolve_parameter_name(model, name)).detach().copy_(values)
        for name, transform in self.transforms.items():
            axes = plan[name].axes
            assert axes is not None
            transform.data = transform.data.to(model.get_parameter(name).device)
            Rotated.convert_layer(model.get_submodule(name.rpartition(".")[0]), transform, axes.reduce_dim)

    def save_to_cache(self, cache: ResumeCache, stats: Mapping[str, WeightStats]) -> None:
        """Write the snapshot and the ``stats`` of its weights to ``cache``."""
        keys_by_transform: dict[Tensor, str] = {}
        transform_keys = {
            name: keys_by_transform.setdefault(transform, f"{name}::transform")
            for name, transform in self.transforms.items()
        }
        metadata = {
            "transforms": transform_keys,
            "results": {name: weight_stats.to_dict() for name, weight_stats in stats.items()},
        }
        cache.write_entry(
            " ".join(self.tensors),
            self.tensors | {key: transform for transform, key in keys_by_transform.items()},
            metadata,
        )

    @classmethod
    def load_from_cache(
        cls, cache: ResumeCache, names: Collection[str]
    ) -> tuple[ParameterSnapshot, dict[str, WeightStats]] | None:
        """Return the snapshot and the stats that `save_to_cache` wrote for ``names``, or None on a cache miss."""
        if not (entry := cache.read_entry(" ".join(names))):
            return None
        transform_keys = entry.metadata["transforms"]
        transforms = {
            key: nn.Parameter(entry.tensors[key].clone(), requires_grad=False) for key in transform_keys.values()
        }
        snapshot = cls(
            {name: entry.tensors[name] for name in names},
            {name: transforms[key] for name, key in transform_keys.items()},
        )
        return snapshot, {
            name: WeightStats.from_dict(stored_stats) for name, stored_stats in entry.metadata["results"].items()
        }
