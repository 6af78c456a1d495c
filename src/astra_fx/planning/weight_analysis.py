"""Analysis of each weight: the static rules, refined by a captured graph."""

from __future__ import annotations

import dataclasses
import math

from torch import nn

from astra_fx.model.rotated import get_layers_by_core_name
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.head_detection import ROUTER_ROLE, detect_roles
from astra_fx.passes.matmuls import find_embedding_weights, find_matmuls
from astra_fx.passes.shared_inputs import find_shared_inputs
from astra_fx.planning import rules
from astra_fx.planning.rules import WeightAnalysis
from astra_fx.sparsity.layouts import Axes


def analyze_weights(model: nn.Module, captured: CapturedGraph | None = None) -> dict[str, WeightAnalysis]:
    """Return the analysis of each weight of ``model``. For weights in ``captured``, the graph overrides the rules."""
    analyses = rules.analyze_by_rules(model)
    if captured is None:
        return analyses
    matmuls = [matmul for matmul in find_matmuls(captured) if matmul.name in analyses]
    axes_by_name: dict[str, set[Axes]] = {}
    for matmul in matmuls:
        axes_by_name.setdefault(matmul.name, set()).add(matmul.axes)
    embedding_names, graph_roles, shared_input_ids = (
        find_embedding_weights(captured),
        detect_roles(captured, matmuls),
        find_shared_inputs(matmuls),
    )
    densified_names = {matmul.name for matmul in matmuls if matmul.derivation and not matmul.derivation.preserves_zeros}
    shared_input_ids |= _find_shared_transforms(model)
    for name, rule_analysis in analyses.items():
        graph_axes = axes_by_name.get(name, set())
        if name in densified_names:
            analyses[name] = WeightAnalysis(None, "the forward changes it in a way that would fill its zeros")
        elif not math.prod(model.get_parameter(name).shape):
            continue
        elif len(graph_axes) > 1:
            analyses[name] = WeightAnalysis(None, "used in matmuls over different axes")
        elif graph_axes:
            rule_role = rule_analysis.role if rule_analysis.role in (rules.TIED_HEAD, rules.LORA, ROUTER_ROLE) else None
            rule_role = (
                rules.TIED_HEAD if name in embedding_names or rule_analysis.role == rules.EMBEDDING else rule_role
            )
            # A convolution weight keeps its axes, even where the graph applies it as a matrix.
            axes = rule_analysis.axes if rule_analysis.axes and rule_analysis.axes.is_conv else graph_axes.pop()
            analyses[name] = WeightAnalysis(axes, rule_role or graph_roles.get(name), shared_input_ids.get(name))
        elif rule_analysis.axes:
            analyses[name] = dataclasses.replace(
                rule_analysis, note="axes inferred from the module type: no matmul of the traced batch uses it"
            )
        elif rule_analysis.role == rules.UNKNOWN_AXES:
            analyses[name] = WeightAnalysis(
                None, rules.EMBEDDING if name in embedding_names else "in no matmul of the traced batch"
            )
    return analyses


def _find_shared_transforms(model: nn.Module) -> dict[str, str]:
    """Map each rotated weight to the first weight with the same transform.

    Each rotated layer computes the transformed input separately, so the graph does not show a shared input.
    """
    first_names: dict[nn.Parameter, str] = {}
    return {
        name: first_names.setdefault(layer.transform, name) for name, layer in get_layers_by_core_name(model).items()
    }
