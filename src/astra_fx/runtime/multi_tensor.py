"""Multi-tensor apply: one kernel launch for many layers, since a small layer's launch takes longer than its kernel.

Each search's part of a step runs in a greenlet, which suspends when it needs a kernel. Once all are suspended,
calls with equal keys are concatenated into one. The searches are therefore written for a single layer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

BATCHED_DEVICE_TYPES = {"cuda"}
_MAX_BATCHED_NUMEL = 1 << 22
"""A layer with this many weights saturates the device, and copying it would cost more than its launches."""
_MAX_BUCKET_NUMEL = 1 << 25
"""The maximum number of weights in one batch, which bounds the memory of the concatenated copies."""
Tensors = Sequence[Tensor | None]


class _Request(NamedTuple):
    key: Hashable
    run_batch: Callable[[list[Tensors]], Iterable[Any]]
    """Maps the tensors of several requests with this key to the result of each request."""
    tensors: Tensors


class _Job(greenlet):
    """A greenlet that suspends with a `_Request` and resumes with its result."""


def is_batchable(weights: Iterable[Tensor]) -> bool:
    """Return whether any of ``weights`` is on a device for which `run_batched` batches launches."""
    return any(device.type in BATCHED_DEVICE_TYPES for device in {weight.device for weight in weights})


def run_batched(jobs: Iterable[tuple[Callable[[], None], Sequence[Tensor]]]) -> None:
    """Run ``jobs``, pairs of a callable and the weights that it updates, batching those with small weights."""
    bucket: list[Callable[[], None]] = []
    bucket_numel = 0
    for job, weights in jobs:
        if (
            weights[0].device.type not in BATCHED_DEVICE_TYPES
            or (numel := sum(tensor.numel() for tensor in weights)) >= _MAX_BATCHED_NUMEL
        ):
            job()
            continue
        if bucket_numel + numel > _MAX_BUCKET_NUMEL:
            _run_bucket(bucket)
            bucket, bucket_numel = [], 0
        bucket.append(job)
        bucket_numel += numel
    _run_bucket(bucket)


def _run_bucket(jobs: list[Callable[[], None]]) -> None:
    suspended = [(job, job.switch()) for job in map(_Job, jobs)]
    while suspended := [(job, request) for job, request in suspended if not job.dead]:
        requests_by_key: dict[Hashable, list[tuple[_Job, _Request]]] = {}
        for job, request in suspended:
            requests_by_key.setdefault(request.key, []).append((job, request))
        suspended = []
        for batch in requests_by_key.values():
            results = batch[0][1].run_batch([request.tensors for _, request in batch])
            suspended += [(job, job.switch(result)) for (job, _), result in zip(batch, results, strict=True)]


def batch_call(key: Hashable, function: Callable[..., Any], tensors: Tensors, *, in_place: bool = False) -> Any:
    """Return ``function(*tensors)`` for a ``function`` that treats each index of dimension 0 independently.

    Calls with equal ``key`` must have equivalent functions. With ``in_place``, ``function`` mutates its first
    tensor.
    """
    if not isinstance(job := getcurrent(), _Job):
        return function(*tensors)

    def run_batch(calls: list[Tensors]) -> Iterable[Any]:
        if len(calls) == 1:
            return [function(*calls[0])]
        columns: list[Any] = list(zip(*calls, strict=True))
        concatenated: list[Any] = [None if column[0] is None else torch.cat(column) for column in columns]
        result, row_counts = function(*concatenated), [len(tensor) for tensor in columns[0]]
        if in_place:
            torch._foreach_copy_(columns[0], concatenated[0].split(row_counts))
            return [None] * len(calls)
        return (
            result.split(row_counts)
            if isinstance(result, Tensor)
            else zip(*(tensor.split(row_counts) for tensor in result), strict=True)
        )

    tensor_specs = tuple(
        None if tensor is None else (tensor.device, tensor.dtype, tensor.shape[1:]) for tensor in tensors
    )
    return job.parent.switch(_Request((key, tensor_specs), run_batch, tensors))


def take_elements(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return ``tensor.take(indices)`` in float32."""
    if not isinstance(job := getcurrent(), _Job):
        return tensor.take(indices).float()
    key = (take_elements, tensor.device, tensor.dtype, indices.shape[1:])
    return job.parent.switch(_Request(key, _take_batch, (tensor.reshape(-1), indices)))


def _take_batch(calls: list[Any]) -> Iterable[Tensor]:
    tensors, indices = zip(*calls, strict=True)
    offsets = [0, *itertools.accumulate(map(len, tensors))][:-1]
    return (
        torch.cat(tensors).take(torch.cat(torch._foreach_add(indices, offsets))).float().split(list(map(len, indices)))
    )
