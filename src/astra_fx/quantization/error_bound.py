"""Bounds the model's output error, which later layers can amplify far beyond the error of any single layer."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping

from astra_fx._utils.snapshot import TensorSnapshot
from astra_fx.calibration.context import Calibration
from astra_fx.calibration.output_error import compute_output_error
from astra_fx.model.plan import Plan
from astra_fx.quantization.fake_quantize import simulate_outputs
from astra_fx.quantization.weight_quantization import MAX_SQUARED_ERROR, QuantizationResult, create_float_fallback

MAX_OUTPUT_ERROR = math.sqrt(MAX_SQUARED_ERROR)
"""The limit on each model output's error, relative to its norm. It equals the limit for one layer."""
_SAMPLE_COUNT, _RANKING_SAMPLE_COUNT = 8, 2


def apply_within_error_bound(
    calibration: Calibration, plan: Plan, results: Mapping[str, QuantizationResult], dtype_name: str
) -> tuple[dict[str, QuantizationResult], float]:
    """Write the rounded weights, except for the most sensitive ones if the output error exceeds `MAX_OUTPUT_ERROR`.

    ``plan`` already has the quantization parameters of ``results``. Returns the results of the weights that stay in
    float, and the final output error. After an exception the weights are unchanged.
    """
    weights = {name: calibration.model.get_parameter(name) for name, result in results.items() if result.qparams}
    snapshot = TensorSnapshot(weights.values(), "cpu")
    originals = {name: original for name, (_, original) in zip(weights, snapshot, strict=True)}
    expected = {count: simulate_outputs(calibration, {}, count) for count in (_SAMPLE_COUNT, _RANKING_SAMPLE_COUNT)}
    rounded_names: set[str] = set()

    def measure_error(names: Collection[str], sample_count: int = _SAMPLE_COUNT) -> float:
        """Round exactly the weights in ``names``, leave them rounded, and return the output error."""
        for name in rounded_names.difference(names):
            weights[name].copy_(originals[name])
        for name in set(names) - rounded_names:
            _, qparams, values, _ = results[name]
            axes = plan[name].axes
            assert qparams is not None
            assert axes is not None
            assert values is not None
            weights[name].copy_(qparams.dequantize_weight(values, axes, weights[name].dtype))
        rounded_names.clear()
        rounded_names.update(names)
        float_plan = {name: dataclasses.replace(plan[name], qparams=None) for name in weights.keys() - rounded_names}
        actual = simulate_outputs(calibration, plan | float_plan, sample_count)
        return max(map(compute_output_error, actual, expected[sample_count]), default=0.0)

    with snapshot.restore_on_error():
        if (full_error := measure_error(weights)) <= MAX_OUTPUT_ERROR:
            return {}, full_error
        measure_sensitivity = functools.partial(measure_error, sample_count=_RANKING_SAMPLE_COUNT)
        ranked_names = sorted(weights, key=lambda name: measure_sensitivity([name]), reverse=True)
        float_count = bisect.bisect_left(
            range(len(ranked_names)),
            True,
            lo=min(1, len(ranked_names)),
            key=lambda count: measure_error(ranked_names[count:]) <= MAX_OUTPUT_ERROR,
        )
        error = measure_error(ranked_names[float_count:])
    reason = (
        f"with every layer in {dtype_name} the model's output would change by {full_error:.0%}, "
        "and this layer adds most"
    )
    float_names = ranked_names[:float_count]
    return {name: create_float_fallback(reason, results[name].error) for name in float_names}, error
