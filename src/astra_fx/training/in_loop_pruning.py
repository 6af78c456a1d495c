"""One-shot pruning inside the training loop, calibrated on the recorded batches."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import statistics
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from astra_fx._utils.model_calls import get_device, summarize_error
from astra_fx._utils.progress import show_progress
from astra_fx._utils.snapshot import TensorSnapshot
from astra_fx.calibration.context import Calibration, Sample, create_unpadded_samples
from astra_fx.calibration.observer import Observation
from astra_fx.model.plan import get_plan, set_plan
from astra_fx.model.process_group import RankGroup
from astra_fx.model.weight_stats import StartMode, WeightStats
from astra_fx.oneshot.prune import solve_weights
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.runtime.optimizer_hooks import suspend_hooks
from astra_fx.runtime.optimizer_state import adjust_optimizer_state
from astra_fx.runtime.search import Search
from astra_fx.training.batch_norm import use_batch_statistics
from astra_fx.training.input_recorder import InputBuffer, RecordedCall
from astra_fx.training.state_machine import freeze_one_shot_mask

_ROWS_PER_INPUT_FEATURE = 32
"""Calibration rows per input feature of the widest layer, beyond which more data gives little improvement."""
_MAX_ACTIVATION_BYTES = 1 << 30
"""The limit for one layer's inputs over all batches. The solver allocates a small multiple of it."""


def _create_calibration(model: nn.Module, recorded_calls: Sequence[RecordedCall]) -> Calibration:
    """Return a calibration whose samples replay ``recorded_calls`` on the submodules that received them."""

    def replay_calls(*calls: RecordedCall) -> list[Any]:
        return [model.get_submodule(path)(*args, **_disable_kv_cache(kwargs)) for path, (args, kwargs) in calls]

    samples: list[Sample] = []
    first_calls: dict[str, RecordedCall] = {}
    for path in dict.fromkeys(recorded.path for recorded in recorded_calls):
        module_calls = [recorded.call for recorded in recorded_calls if recorded.path == path]
        for batch_index, call in create_unpadded_samples(model.get_submodule(path), module_calls):
            samples.append(Sample(batch_index, ((RecordedCall(path, call),), {})))
            first_calls.setdefault(path, RecordedCall(path, call))
    return Calibration(model, replay_calls, samples, trace_call=(tuple(first_calls.values()), {}))


def _disable_kv_cache(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "use_cache": False} if kwargs.get("use_cache") else kwargs


@contextlib.contextmanager
def _suspend_training_context(model: nn.Module, input_buffer: InputBuffer) -> Iterator[None]:
    """Temporarily disable the optimizer hooks, input recording and the training loop's autocast."""
    # Accelerate wraps forward in an autocast, which would leak from one suspended forward pass into the others.
    wrapped_forwards = {module: module.forward for module in model.modules() if "_original_forward" in vars(module)}
    input_buffer.is_suspended = True
    try:
        for module in wrapped_forwards:
            module.forward = module._original_forward  # type: ignore[assignment]
        with suspend_hooks(), torch.autocast(get_device(model).type, enabled=False):
            yield
    finally:
        input_buffer.is_suspended = False
        for module, forward in wrapped_forwards.items():
            module.forward = forward
        torch.clear_autocast_cache()


def estimate_recording_steps(model: nn.Module, input_buffer: InputBuffer, names: Collection[str]) -> int:
    """Return the number of steps to record for the weights in ``names``, extrapolated from ``input_buffer``."""
    plan = get_plan(model)
    weights = {name: (model.get_parameter(name), axes) for name in names if (axes := plan[name].axes)}
    row_counts: dict[str, float] = collections.defaultdict(float)
    element_counts: dict[str, int] = collections.defaultdict(int)

    def count_inputs(observation: Observation) -> None:
        _, axes = weights[observation.name]
        row_counts[observation.name] += observation.inputs.numel() / (axes.shape[axes.reduce_dim] * axes.groups)
        element_counts[observation.name] += observation.inputs.numel()

    calibration = _create_calibration(model, input_buffer.calls)
    with _suspend_training_context(model, input_buffer), calibration.enter_eval_mode():
        calibration.observe_matmuls(weights, count_inputs)
    if not row_counts:
        return 1
    max_in_features = max(
        math.prod(axes.shape[1:]) if axes.is_conv else axes.shape[axes.reduce_dim] for _, axes in weights.values()
    )
    required_factor = _ROWS_PER_INPUT_FEATURE * max_in_features / statistics.median(row_counts.values())
    max_factor = _MAX_ACTIVATION_BYTES / (4 * max(element_counts.values()))
    return max(1, int(input_buffer.step_count * min(required_factor + 1, max_factor)))


def prune_in_loop(
    model: nn.Module, input_buffer: InputBuffer, searches: Sequence[Search], optimizer: Optimizer, replicas: RankGroup
) -> list[Search]:
    """Prune and freeze the weights of ``searches``. Return the searches that were not pruned.

    Every rank prunes on its local batches, so that no collective waits long, and then receives rank 0's result.
    If any rank fails, all ranks restore their weights.
    """
    weights = [weight.parameter for search in searches for weight in search.weights]
    snapshot = TensorSnapshot(weights, "cpu")
    pruned_flags, error_summary = [False] * len(searches), None
    with _suspend_training_context(model, input_buffer), snapshot.restore_on_error():
        try:
            with use_batch_statistics(model, input_buffer.calls):
                pruned_flags = _prune_weights(model, input_buffer, searches, hide_progress=not replicas.is_rank_zero)
        except Exception as error:
            error_summary = summarize_error(error)
    has_failed, *pruned_flags = replicas.all_reduce_flags(
        [error_summary is not None, *(is_pruned and replicas.is_rank_zero for is_pruned in pruned_flags)]
    )
    if has_failed:
        snapshot.restore_state()
        cause = error_summary or "another rank failed"
        warnings.warn(f"astra_fx could not prune from the training batches ({cause}).", stacklevel=2)
        return list(searches)
    replicas.broadcast_tensors(weights)
    with torch.no_grad():
        for parameter, previous_values in snapshot:
            if not parameter.equal(previous_values.to(parameter.device)):
                adjust_optimizer_state(optimizer, parameter, previous_values)
        for search in itertools.compress(searches, pruned_flags):
            freeze_one_shot_mask(search)
    return [search for search, is_pruned in zip(searches, pruned_flags, strict=True) if not is_pruned]


def _prune_weights(
    model: nn.Module, input_buffer: InputBuffer, searches: Sequence[Search], *, hide_progress: bool
) -> list[bool]:
    """Prune each search whose weights are all used by the recorded calls. Return one flag per search."""
    calibration = _create_calibration(model, input_buffer.calls)
    captured, plan = calibration.capture_graph(), get_plan(model)
    used_names = {matmul.name for matmul in find_matmuls(captured)}
    names_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
    pools = [[names_by_id[id(weight.parameter)] for weight in search.weights] for search in searches]
    used_flags = [used_names.issuperset(pool) for pool in pools]
    names = [name for pool in itertools.compress(pools, used_flags) for name in pool]
    with show_progress("astra_fx: pruning from the training batches", delay=1.0, disable=hide_progress) as progress:
        plan = solve_weights(calibration, captured, plan, names, progress=progress)
    set_plan(model, {name: plan[name].with_stats(WeightStats(start_mode=StartMode.ONE_SHOT.value)) for name in names})
    return used_flags
