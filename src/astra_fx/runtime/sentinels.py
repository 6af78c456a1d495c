"""Detection of writes through ``.data`` into frozen weights, which change no version counter.

A frozen search has a sentinel: one pruned element, which is zero before each step unless the weight was overwritten.
On the CPU, each step reads it. On other devices a read would synchronize, so the comparison with zero stays on the
device and gates the mask: an overwritten weight trains dense until the next periodic read restarts its search.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

READ_INTERVAL = 32
"""The number of steps between two host reads of the sentinels that are not on the CPU."""


class GatedSearch(Protocol):
    """The part of `Search` that `gate_masks` uses."""

    mask_gate: Tensor | None

    def restart_if_modified(self) -> Tensor | None: ...


def is_on_host(tensor: Tensor) -> bool:
    """Return whether ``tensor`` can be read without synchronizing with a device."""
    return tensor.is_cpu


def find_sentinel_index(keep_mask: Tensor) -> tuple[int, ...] | None:
    """Return the index of the first False element of ``keep_mask``, or None if there is none."""
    if keep_mask.all():
        return None
    flat_index = keep_mask.reshape(-1).view(torch.uint8).argmin().cpu()
    return tuple(map(int, torch.unravel_index(flat_index, keep_mask.shape)))


def gate_masks(sentinels: Iterable[tuple[GatedSearch, Tensor]], step_count: int) -> None:
    """Set each search's ``mask_gate`` from its sentinel element, with one comparison per device.

    If ``step_count`` is a multiple of `READ_INTERVAL`, read the comparison and restart the modified searches instead.
    That depends on no timing, so all ranks restart at the same step.
    """
    sentinels_by_device: dict[torch.device, list[tuple[GatedSearch, Tensor]]] = {}
    for pair in sentinels:
        sentinels_by_device.setdefault(pair[1].device, []).append(pair)
    for pairs in sentinels_by_device.values():
        searches, elements = zip(*pairs, strict=True)
        is_zero = torch.stack(elements) == 0
        if step_count % READ_INTERVAL:
            for search, gate in zip(searches, is_zero.unbind(), strict=True):
                search.mask_gate = gate
        else:
            for search, is_unmodified in zip(searches, is_zero.tolist(), strict=True):
                if not is_unmodified:
                    search.restart_if_modified()
