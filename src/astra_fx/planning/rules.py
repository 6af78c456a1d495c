"""Analysis of each weight from module types and names, without an example input."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from astra_fx.model.architectures import HEAD_NAMES, ROUTER_NAMES, infer_module_axes
from astra_fx.model.parametrization import get_parametrized_layer_path
from astra_fx.model.plan import ParameterRef, get_parameter_refs
from astra_fx.model.rotated import Rotated
from astra_fx.passes.head_detection import HEAD_ROLE, ROUTER_ROLE
from astra_fx.sparsity.layouts import Axes

EMBEDDING = "embedding"
TIED_HEAD = "head tied to the embedding"
LORA = "LoRA factor"
UNKNOWN_AXES = "its reduction axis is unknown, and no batch has been traced"


@dataclass(frozen=True)
class WeightAnalysis:
    """The properties of one weight, before the user's selection is applied."""

    axes: Axes | None
    role: str | None = None
    """With ``axes``, why the weight is skipped unless selected by name. Without, why it cannot be sparse."""
    shared_input_id: str | None = None
    note: str | None = None


def analyze_by_rules(model: nn.Module) -> dict[str, WeightAnalysis]:
    """Return an analysis of every parameter of ``model`` that has at least two dimensions."""
    analyses = {}
    heads = _find_heads(model)
    for name, refs in get_parameter_refs(model).items():
        weight = model.get_parameter(name)
        if (path := get_parametrized_layer_path(name)) is not None:
            refs = [ParameterRef(name, model.get_submodule(path), "weight")]
        candidate_axes = {
            module_axes
            for _, module, key in refs
            if (module_axes := infer_module_axes(module, key, tuple(weight.shape)))
        }
        if isinstance(refs[0].module, Rotated) or (not candidate_axes and sum(size > 1 for size in weight.shape) < 2):
            continue
        if not weight.numel():
            analyses[name] = WeightAnalysis(None, "it has no values")
        elif len(candidate_axes) > 1:
            analyses[name] = WeightAnalysis(None, "tied to layers that sum over different axes")
        elif any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for _, module, _ in refs):
            analyses[name] = (
                WeightAnalysis(candidate_axes.pop(), TIED_HEAD) if candidate_axes else WeightAnalysis(None, EMBEDDING)
            )
        elif candidate_axes:
            analyses[name] = WeightAnalysis(candidate_axes.pop(), _infer_role(model, name, refs[0].module in heads))
        else:
            is_transposed = isinstance(refs[0].module, nn.modules.conv._ConvTransposeNd)
            analyses[name] = WeightAnalysis(None, "transposed convolution" if is_transposed else UNKNOWN_AXES)
    return analyses


def _infer_role(model: nn.Module, name: str, is_head: bool) -> str | None:
    path = name.split(".")[:-1]
    if any(part.startswith("lora_") for part in path):
        return LORA
    if path and path[-1] in ROUTER_NAMES and hasattr(model.get_submodule(".".join(path[:-1])), "experts"):
        return ROUTER_ROLE
    return HEAD_ROLE if is_head else None


def _find_heads(model: nn.Module) -> set[nn.Module]:
    """Return the layers with a name in ``HEAD_NAMES`` and the last layer, except those inside a ModuleList."""
    repeated_modules = {
        submodule for module in model.modules() if isinstance(module, nn.ModuleList) for submodule in module.modules()
    }
    layers = [(name, module) for name, module in model.named_modules() if module._parameters]
    heads = {module for name, module in layers if name.rpartition(".")[2] in HEAD_NAMES}
    return (heads | {module for _, module in layers[-1:]}) - repeated_modules


def infer_axes(model: nn.Module) -> dict[str, Axes | None]:
    """Return the axes of each weight of ``model``. Where the rules give none, ``[out, in]`` is assumed."""
    axes_by_name = {}
    for name, analysis in analyze_by_rules(model).items():
        shape = tuple(model.get_parameter(name).shape)
        axes_by_name[name] = Axes(shape, len(shape) - 1) if analysis.role == UNKNOWN_AXES else analysis.axes
    return axes_by_name
