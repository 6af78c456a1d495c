"""Limiting memory use: trimming the host heap, and offloading a model that does not fit on the device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from astra_fx._utils.model_calls import get_device

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Return free heap pages to the system. glibc retains the gaps between live tensors, and seldom reuses them."""
    if _malloc_trim:
        _malloc_trim(0)


@contextlib.contextmanager
def offload_blocks(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move ``model`` to ``device``, except its ``ModuleList`` blocks: each is there only during its forward."""
    offload_device = get_device(model)
    if offload_device == device:
        yield
        return
    list_paths = [path for path, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    outermost_paths = [path for path in list_paths if not any(path.startswith(f"{other}.") for other in list_paths)]
    blocks = [block for path in outermost_paths for block in model.get_submodule(path).children()]
    blocks = [block for block in blocks if type(block).forward is not nn.Module.forward]
    offloaded_modules = {module for block in blocks for module in block.modules()}

    def move_module(target_device: torch.device, module: nn.Module, *_: Any) -> None:
        module.to(target_device)

    with contextlib.ExitStack() as stack:
        stack.callback(model.to, offload_device)
        for module in set(model.modules()) - offloaded_modules:
            module._apply(lambda tensor: tensor.to(device), recurse=False)
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(functools.partial(move_module, device)))
            offload_hook = functools.partial(move_module, offload_device)
            stack.enter_context(block.register_forward_hook(offload_hook, always_call=True))
        yield
