"""The calibration context: a model and its calibration samples."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import (
    CallArgs,
    collect_tensors,
    get_device,
    isolate_forward,
    move_to_device,
    override_config,
    restrict_gradients,
)
from astra_fx.calibration.batches import Forward, create_runner, has_padding, read_calls, split_padded_call
from astra_fx.calibration.observer import MatmulObserver, Observation
from astra_fx.calibration.recording import CallRecorder, RecordedCall, replay_calls
from astra_fx.calibration.suspended_forward import annotate_errors
from astra_fx.model import dtensor_utils
from astra_fx.passes.capture import CapturedGraph, capture_graph
from astra_fx.sparsity.layouts import Axes

_MAX_TOKENS_PER_SAMPLE = 512
_PADDING_ERROR = (
    "batch {batch} has padding that would distort the calibration, and it cannot be removed because {reason}. "
    "Pass data without padding, such as one example in each batch"
)


class Sample(NamedTuple):
    """The arguments of one model call without padding. ``batch`` identifies the source batch or batches."""

    batch: int | str
    call: CallArgs


def create_unpadded_samples(
    model: nn.Module, calls: Iterable[CallArgs], batch_indices: Iterable[int] | None = None
) -> list[Sample]:
    """Convert ``calls`` to samples: split padded batches into unpadded rows, and stack the rows of equal shape.

    ``batch_indices`` has the source batch of each call. The default is the call's index.
    """
    samples: list[Sample] = []
    rows_by_shape: dict[Any, list[tuple[int, CallArgs]]] = {}
    for batch, call in enumerate(calls) if batch_indices is None else zip(batch_indices, calls, strict=True):
        for row_call in split_padded_call(model, call):
            if row_call is call or (shape := _get_stacking_key(row_call)) is None:
                samples.append(Sample(batch, row_call))
            else:
                rows_by_shape.setdefault(shape, []).append((batch, row_call))
    for stackable_rows in rows_by_shape.values():
        _, (_, first_kwargs) = stackable_rows[0]
        rows_per_sample = max(
            1, _MAX_TOKENS_PER_SAMPLE // max(tensor.numel() for tensor in collect_tensors(first_kwargs))
        )
        samples += [
            _stack_rows(stackable_rows[start : start + rows_per_sample])
            for start in range(0, len(stackable_rows), rows_per_sample)
        ]
    return samples


def _check_no_padding(samples: Iterable[Sample], calls: Iterable[CallArgs]) -> None:
    """Raise ValueError if `create_unpadded_samples` returned one of the padded ``calls`` unchanged."""
    call_ids = set(map(id, calls))
    for batch, call in samples:
        if id(call) in call_ids and has_padding(call):
            reason = "an input is nested, or does not have one row for each row of the mask"
            raise ValueError(_PADDING_ERROR.format(batch=batch, reason=reason))


def _get_stacking_key(call: CallArgs) -> Any:
    """Return a key that is equal for rows that can be stacked, or None if ``call`` cannot be stacked."""
    args, kwargs = call
    tensors = {key: value for key, value in kwargs.items() if isinstance(value, Tensor)}
    non_tensor_items = tuple((key, value) for key, value in kwargs.items() if key not in tensors)
    if args or "src" in kwargs or not all(isinstance(value, int | float | str | None) for _, value in non_tensor_items):
        return None
    return tuple((key, value.shape, value.dtype) for key, value in tensors.items()), non_tensor_items


def _stack_rows(rows: list[tuple[int, CallArgs]]) -> Sample:
    batches = list(dict.fromkeys(batch for batch, _ in rows))
    inputs = [kwargs for _, (_, kwargs) in rows]
    stacked_kwargs = {
        key: torch.cat([row_kwargs[key] for row_kwargs in inputs])
        if isinstance(value, Tensor) and value.dim()
        else value
        for key, value in inputs[0].items()
    }
    return Sample(batches[0] if len(batches) == 1 else " or ".join(map(str, batches)), ((), stacked_kwargs))


@dataclass(frozen=True)
class Calibration:
    """A model and its calibration samples. ``run`` calls ``model`` with the arguments of a sample."""

    model: nn.Module
    run: Callable[..., Any]
    samples: list[Sample]
    trace_call: CallArgs | None = None
    """The call to trace. If None, the first sample is traced."""
    recorded: Calibration | None = None
    """The module calls that the user's ``forward`` makes, without padding, if they can be replayed."""
    has_opaque_forward: bool = False
    """Whether statistics come from running the user's ``forward`` itself, since its calls cannot be replayed."""

    @classmethod
    def from_data(cls, model: nn.Module, data: Any, forward: Forward | None) -> Calibration:
        """Create a calibration from the batches in ``data``, which is iterated once."""
        if any(map(dtensor_utils.is_dtensor, model.parameters())):
            raise ValueError(
                "model: expected unsharded parameters, got DTensors; prune in one shot before the model is sharded"
            )
        calls = read_calls(model, data, forward)
        samples = create_unpadded_samples(model, calls)
        if not samples:
            raise ValueError("data is all padding: expected at least one unmasked token, got 0")
        _check_no_padding(samples, calls)
        calibration = cls(model, create_runner(model, forward), samples)
        if forward is None:
            return calibration
        with calibration.enter_eval_mode():
            recorded = calibration._record_calls()
        return dataclasses.replace(calibration, recorded=recorded, has_opaque_forward=recorded is None)

    def _record_calls(self) -> Calibration | None:
        """Return a calibration with one sample for each module call of ``run``, or None if replay is not possible."""
        model, recorder = self.model, CallRecorder(self.model)
        for batch_index, sample in enumerate(self.samples):
            with recorder.record_batch(batch_index):
                self.run_sample(sample)
        # Replaying submodules hides the data flow between them, so do it only to remove padding.
        targets = dict.fromkeys(recorded.target for _, recorded in recorder.calls)
        if recorder.padded_batch_index is None and any(target.path for target in targets):
            return None
        if not recorder.verify_replay():
            if recorder.padded_batch_index is not None:
                reason = "forward uses parameters directly, passes a cache, or sets state that the model's calls need"
                raise ValueError(_PADDING_ERROR.format(batch=recorder.padded_batch_index, reason=reason))
            return None
        samples = []
        for target in targets:
            indices, calls = zip(
                *((i, entry.call) for i, entry in recorder.calls if entry.target == target), strict=True
            )
            target_samples = create_unpadded_samples(model.get_submodule(target.path), calls, indices)
            _check_no_padding(target_samples, calls)
            samples += [Sample(batch, ((RecordedCall(target, call),), {})) for batch, call in target_samples]
        if not samples:
            raise ValueError("data is all padding: expected at least one unmasked token, got 0")
        return Calibration(model, functools.partial(replay_calls, model), samples, (tuple(recorder.covering_calls), {}))

    def get_statistics_source(self) -> Calibration:
        """Return the calibration to collect layer inputs from. Model outputs are always compared on ``self``."""
        return self.recorded or self

    def run_sample(self, sample: Sample) -> Any:
        """Call ``run`` on a copy of the arguments of ``sample``, and return its output."""
        args, kwargs = move_to_device(sample.call, get_device(self.model), copy=True)
        with annotate_errors(sample.batch):
            return self.run(*args, **kwargs)

    def capture_graph(self) -> CapturedGraph:
        """Return the graph of ``trace_call`` or of the first sample."""
        source = self.get_statistics_source()
        return capture_graph(
            self.model, move_to_device(source.trace_call or source.samples[0].call, get_device(self.model)), source.run
        )

    @contextlib.contextmanager
    def enter_eval_mode(self) -> Iterator[None]:
        """Temporarily run the model eagerly in eval mode, with gradients and the KV cache disabled."""
        with (
            isolate_forward(self.model),
            restrict_gradients(self.model, ()),
            override_config(self.model, "use_cache", False),
        ):
            yield

    def observe_matmuls(
        self, weights: Mapping[str, tuple[Tensor, Axes]], on_matmul: Callable[[Observation], None]
    ) -> None:
        """Run the model on every sample, and call ``on_matmul`` for each matmul with one of ``weights``."""
        source = self.get_statistics_source()
        for sample in source.samples:
            with MatmulObserver(weights, on_matmul):
                source.run_sample(sample)
