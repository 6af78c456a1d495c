"""Preserving the plan when another library wraps or replaces a layer."""

from __future__ import annotations

import functools

import torch
from torch import nn

from astra_fx.model.lora import mask_adapters, mask_lora_layer
from astra_fx.model.plan import PLAN_ATTRIBUTE, SEARCH_HANDLES_ATTRIBUTE


def register_swap_hooks(model: nn.Module) -> None:
    """Mask current and future LoRA layers on sparse weights of ``model``, and transfer the plans of replaced layers."""
    register_global_hook()
    mask_adapters(model)


@functools.cache
def register_global_hook() -> None:
    """Register one module registration hook, which ignores modules without a plan.

    torch iterates over its hooks without a lock, so adding a second one could raise in a thread that runs the first.
    """
    torch.nn.modules.module.register_module_module_registration_hook(_handle_module_registration)


def _handle_module_registration(parent: nn.Module, name: str, new_module: nn.Module | None) -> None:
    _transfer_plan(parent, name, new_module)
    mask_lora_layer(parent, name, new_module)


def _transfer_plan(parent: nn.Module, name: str, new_module: nn.Module | None) -> None:
    """Copy the plan of the child ``name`` to ``new_module``, which replaces it, as in quantization-aware training."""
    old_module = parent._modules.get(name)
    if old_module is None or new_module is None or PLAN_ATTRIBUTE not in vars(old_module):
        return
    old_keys = {id(parameter): key for key, parameter in old_module._parameters.items() if parameter is not None}
    for module in new_module.modules():
        for key, parameter in module._parameters.items():
            for attribute in (PLAN_ATTRIBUTE, SEARCH_HANDLES_ATTRIBUTE):
                if entry := vars(old_module).get(attribute, {}).get(old_keys.get(id(parameter))):
                    vars(module).setdefault(attribute, {}).setdefault(key, entry)
