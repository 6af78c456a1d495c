"""Verifying the sparsity of an in-memory model."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterator

from torch import Tensor, nn

from astra_fx.model.plan import Plan, get_narrowed_names, get_sparse_names
from astra_fx.model.torchao_weights import is_convertible
from astra_fx.model.weight_access import check_not_quantized, get_weight_values
from astra_fx.planning.resolve import get_completed_plan, resolve_plan
from astra_fx.planning.rules import infer_axes
from astra_fx.planning.selection import Selection
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.result import VerificationResult, verify_by_plan, verify_by_values


def verify_model(model: nn.Module, pattern: str | Pattern | None = None) -> VerificationResult:
    """Verify ``model`` against its plan, or by its values if it has none. ``pattern`` overrides the planned ones."""
    get_values = functools.partial(get_weight_values, model)
    plan = get_completed_plan(model)
    torch_ao_weights = list(_iterate_torch_ao_weights(model))
    if get_sparse_names(plan) and not torch_ao_weights:
        return verify_by_plan(plan, get_values, pattern)
    parameters = ((name, get_values(name), axes) for name, axes in infer_axes(model).items())
    result = verify_by_values(itertools.chain(parameters, torch_ao_weights), pattern)
    if pattern is None:
        result.narrowed = get_narrowed_names(plan)
    return result


def _iterate_torch_ao_weights(model: nn.Module) -> Iterator[tuple[str, Tensor, Axes]]:
    """Yield the weights of layers that ``torch.ao`` converted. These have no plan, and ``weight`` is a method."""
    for path, module in model.named_modules():
        is_torch_ao = type(module).__module__.startswith("torch.ao.nn")
        if is_torch_ao and inspect.ismethod(get_weight := getattr(module, "weight", None)):
            weight = get_weight().dequantize()
            axes = Axes(tuple(weight.shape), reduce_dim=1, is_conv=weight.dim() > 2)
            yield f"{path}.weight".lstrip("."), weight, axes


def get_verified_plan(
    model: nn.Module, action: str, pattern: str | Pattern | None = None, *, allow_torchao: bool = False
) -> Plan:
    """Return the plan of ``model``, or infer one from its zeros. Raise, naming ``action``, if verification fails.

    With ``allow_torchao``, a sparse weight may be one that `convert_weight` takes.
    """
    result = verify_model(model, pattern)
    result.raise_if_failed(action)
    if torch_ao_weight := next(_iterate_torch_ao_weights(model), None):
        raise ValueError(f"cannot {action}: {torch_ao_weight[0]} is quantized by torch.ao. Work on the float model")
    for name in result.sparse:
        if not (allow_torchao and is_convertible(model.get_parameter(name))):
            check_not_quantized(name, model.get_parameter(name))
    plan = get_completed_plan(model)
    if get_sparse_names(plan) or not result.sparse:
        return plan
    return resolve_plan(
        model, Selection.from_arguments(model, pattern, None, None), analyze_weights(model), from_zeros=True
    )
