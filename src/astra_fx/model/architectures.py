"""The table of other libraries' layers, identified by name.

This module imports none of those libraries. A traced graph takes precedence for every weight that it contains.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from astra_fx.sparsity.layouts import Axes

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
HEAD_NAMES = {"lm_head", "head", "classifier", "score", "qa_outputs"}
ROUTER_NAMES = {"gate", "router"}
_CONV1D_NAMES = frozenset({"c_attn", "q_attn", "c_proj", "c_fc"})


@dataclass(frozen=True)
class ModelFamily:
    """A family of transformers models in which some weights are stored ``[in, out]``."""

    model_types: tuple[str, ...]
    """The ``model_type`` values in ``config.json``."""
    transposed_layers: frozenset[str] = frozenset()
    """The checkpoint names of the ``[in, out]`` layers. Most are transformers' ``Conv1D``."""
    transposed_experts: str | None = None
    """The class name prefix of the experts, if they are ``[expert, in, out]``."""


_FAMILIES = (
    ModelFamily(("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"), transposed_layers=_CONV1D_NAMES),
    ModelFamily(("ovis2_5",), transposed_layers=frozenset({"vte"})),
    ModelFamily(("gpt_oss",), transposed_experts="GptOss"),
    ModelFamily(("llama4", "llama4_text"), transposed_experts="Llama4"),
)


def is_conv1d(cls: type) -> bool:
    """Return whether ``cls`` is transformers' Conv1D, a Linear that stores ``[in, out]``."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def is_kv_cache(value: object) -> bool:
    """Return whether ``value`` is a transformers ``Cache``, to which each forward of a block appends."""
    return any(cls.__name__ == "Cache" and cls.__module__.startswith("transformers.") for cls in type(value).__mro__)


def is_standard_layer(module: nn.Module) -> bool:
    """Return whether the exact type of ``module`` is Linear, a convolution or Conv1D, whose forward is known."""
    return type(module) in (nn.Linear, *CONVOLUTIONS) or is_conv1d(type(module))


def infer_module_axes(module: nn.Module, key: str, shape: tuple[int, ...]) -> Axes | None:
    """Return the axes of the parameter ``key`` with ``shape``, if the type of ``module`` determines them."""
    class_name = type(module).__name__
    if key == "weight" and isinstance(module, CONVOLUTIONS):
        return Axes(shape, reduce_dim=1, is_conv=True, groups=module.groups)
    if key == "weight" and any(map(is_conv1d, type(module).__mro__)):
        return Axes(shape, reduce_dim=0)
    is_linear = key == "weight" and (isinstance(module, nn.Linear) or class_name.endswith("Router"))
    is_attention = isinstance(module, nn.MultiheadAttention) and key.endswith("proj_weight")
    if len(shape) == 2 and (is_linear or is_attention):
        return Axes(shape, reduce_dim=1)
    if len(shape) == 3 and class_name.endswith("Experts") and key.endswith("_proj"):
        prefixes = tuple(family.transposed_experts for family in _FAMILIES if family.transposed_experts)
        is_transposed = getattr(module, "is_transposed", False) or class_name.startswith(prefixes)
        return Axes(shape, reduce_dim=1 if is_transposed else 2)
    return None


def infer_checkpoint_axes(name: str, shape: tuple[int, ...], model_type: str | None) -> list[Axes]:
    """Return the candidate axes of the checkpoint tensor ``name`` with ``shape``, most likely first."""
    family = next((family for family in _FAMILIES if model_type in family.model_types), ModelFamily(()))
    parts = name.split(".")
    if len(shape) == 2:
        is_transposed = not family.transposed_layers.isdisjoint(parts)
        default_axes = Axes(shape, reduce_dim=0 if is_transposed else 1)
        return [default_axes] if "weight" in parts[-1] else [default_axes, Axes(shape, reduce_dim=0)]
    if len(shape) == 3 and "experts" in parts and family.transposed_experts:
        return [Axes(shape, reduce_dim=1)]
    stacked = (
        [Axes(shape, reduce_dim=2), Axes(shape, reduce_dim=1), Axes(shape, 0, is_per_head=True)]
        if len(shape) == 3
        else []
    )
    is_weight = any("weight" in part for part in parts[-2:])
    convolution = [Axes(shape, reduce_dim=1, is_conv=True)] if len(shape) > 2 and is_weight else []
    return [*stacked, *convolution] if "experts" in parts else [*convolution, *stacked]
