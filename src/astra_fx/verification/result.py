"""The verification result, and its computation from a plan or from the weight values alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from astra_fx.model.plan import Plan, get_narrowed_names, group_by_pool
from astra_fx.sparsity.counting import count_nonzeros
from astra_fx.sparsity.layouts import Axes, IncompatibleShapeError
from astra_fx.sparsity.patterns import Pattern, is_likely_sparse
from astra_fx.sparsity.scopes import NON_FINITE_MESSAGE, find_pattern_violation

_MAX_PRINTED_FAILURES = 5
_FAILURE_HINT = (
    "\nTrain until the support is frozen, or call finalize or prune first. An EMA copy needs copy_pattern(model, copy)."
)


@dataclass(repr=False)
class VerificationResult:
    """The result of `verify`. It is truthy if there are sparse or narrowed weights, and none violates its pattern."""

    sparse: dict[str, str] = field(default_factory=dict)
    """The pattern name of each weight that satisfies its pattern."""
    dense: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """A description of the violation for each weight that does not."""
    narrowed: list[str] = field(default_factory=list)
    """The weights from which channels were removed. Each is also in one of the other fields."""

    def __bool__(self) -> bool:
        return bool(self.sparse or self.narrowed) and not self.failures

    def __repr__(self) -> str:
        if self:
            patterns = " or ".join(dict.fromkeys(self.sparse.values()))
            suffix = f"; {len(self.narrowed)} are narrowed" if self.narrowed else ""
            return f"{len(self.sparse)} weights are {patterns or 'sparse'}; {len(self.dense)} are dense{suffix}"
        lines = [f"{name} {failure}" for name, failure in list(self.failures.items())[:_MAX_PRINTED_FAILURES]]
        if len(self.failures) > _MAX_PRINTED_FAILURES:
            lines.append(f"and {len(self.failures) - _MAX_PRINTED_FAILURES} more weights")
        return "\n".join(lines) or f"no sparse weight found: all {len(self.dense)} are dense"

    def add_outcome(self, name: str, pattern: str, failure: str | None) -> None:
        """Record that the weight ``name`` has the violation ``failure``, or satisfies ``pattern`` if that is None."""
        if failure:
            self.failures[name] = failure
        else:
            self.sparse[name] = pattern

    def raise_if_failed(self, action: str) -> None:
        """Raise ValueError, naming the rejected ``action``, if the result is falsy."""
        if not self:
            has_non_finite = any(failure.startswith(NON_FINITE_MESSAGE) for failure in self.failures.values())
            raise ValueError(f"cannot {action}: {self!r}{'' if has_non_finite else _FAILURE_HINT}")


Verdict = VerificationResult
"""A public alias of `VerificationResult`."""


def verify_by_plan(
    plan: Plan, get_values: Callable[[str], Tensor], pattern: str | Pattern | None = None
) -> VerificationResult:
    """Verify each sparse weight in ``plan``, read with ``get_values``, against ``pattern`` or else its layout."""
    result = VerificationResult(dense=[name for name, weight_plan in plan.items() if not weight_plan.layout])
    if pattern is not None:
        entries = ((name, get_values(name), entry.axes) for name, entry in plan.items() if entry.layout)
        _verify_weights(result, entries, Pattern.parse(pattern))
        return result
    result.narrowed = get_narrowed_names(plan)
    for pool in group_by_pool(plan):
        layouts, weights = list(pool.values()), [get_values(name) for name in pool]
        is_reshaped = any(weight.shape != layout.shape for weight, layout in zip(weights, layouts, strict=True))
        failure = "no longer has its planned shape" if is_reshaped else find_pattern_violation(layouts, weights)
        for name in pool:
            result.add_outcome(name, layouts[0].name, failure)
    return result


def verify_by_values(
    weights: Iterable[tuple[str, Tensor, Axes | None]], pattern: str | Pattern | None
) -> VerificationResult:
    """Verify those of ``weights`` that are likely sparse against ``pattern``, and list the others as dense."""
    result, parsed_pattern = VerificationResult(), Pattern.parse(pattern)

    def classify_weight(name: str, weight: Tensor, axes: Axes | None) -> bool:
        is_sparse = axes is not None and is_likely_sparse(weight, parsed_pattern)
        if not is_sparse:
            result.dense.append(name)
        return is_sparse

    _verify_weights(result, (entry for entry in weights if classify_weight(*entry)), parsed_pattern)
    return result


def find_weight_violation(weight: Tensor, axes: Axes | None, pattern: Pattern) -> str | None:
    """Return a description of how ``weight`` violates ``pattern`` along ``axes``, or None if it does not."""
    if axes is None:
        return "has no known reduction axis"
    try:
        return find_pattern_violation([pattern.to_layout(axes)], [weight])
    except IncompatibleShapeError as error:
        return str(error)


def _verify_weights(
    result: VerificationResult, weights: Iterable[tuple[str, Tensor, Axes | None]], pattern: Pattern
) -> None:
    if pattern.scope != "global":
        for name, weight, axes in weights:
            result.add_outcome(name, pattern.name, find_weight_violation(weight, axes, pattern))
        return
    counts = {name: (count_nonzeros(weight), weight.numel()) for name, weight, _ in weights}
    total_nonzeros = sum(nonzero_count for nonzero_count, _ in counts.values())
    total_numel = sum(numel for _, numel in counts.values())
    failure = None
    if total_nonzeros > pattern.compute_kappa(total_numel):
        failure = f"is not {pattern.name}: together the weights keep {total_nonzeros} of {total_numel}"
    for name in counts:
        result.add_outcome(name, pattern.name, failure)
