"""LoRA on a sparse base: the adapter's update is masked, so merging it keeps the pattern and the outputs.

An adapter that was trained without the mask stays unmasked.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx._utils.introspection import iterate_callers
from astra_fx.model.plan import WeightPlan, get_plan, get_weight_plan, set_plan
from astra_fx.model.rotated import Rotated
from astra_fx.model.weight_stats import WeightStats

BASE_FILE_NAME = "base.astra.safetensors"
MASKED_INIT_MARKER = (
    "This adapter is masked by a sparse base. Before loading it, call astra_fx.load(base, 'ADAPTER/"
    f"{BASE_FILE_NAME}') if it has that file, or else astra_fx.sparsify(base, method='fixed') on the sparse base"
)
"""Saved as the adapter's ``init_lora_weights`` and compared on loading, so the text must not change.

Without astra_fx, peft would not mask the adapter; it rejects this value and prints it.
"""
_STANDARD_INIT_METHODS = (True, False, "gaussian", "orthogonal", "eva", "nora")
_UNMASKED_NOTE = "LoRA adapter {!r} is not masked"
"""Stored in the plan, for an adapter that was trained before its base was pruned."""
_FOLDED_NOTE = "its rotation is folded into the layer before"
"""Occurs in stored plans whose rotations changed the basis between two layers. Only the second layer has it."""

_tuners: weakref.WeakSet[Any] = weakref.WeakSet()
"""The peft models that store the adapter configs. Their layers have no reference to them."""


class MaskedLora(DynamicSubclassMixin):
    """peft's LoRA layer, computing ``base(x) + x @ (mask * B A).T``. The mask is the base weight's support."""

    class_name_prefix = "Masked"
    unmasked_adapters: frozenset[str] = frozenset()

    def update_layer(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """Add the adapter ``adapter_name``, and determine whether it is masked. Called by peft."""
        tuners = [tuner for tuner in list(_tuners) if any(module is self.base_layer for module in tuner.modules())]
        configs = (vars(tuner).get("peft_config", {}).get(adapter_name) for tuner in tuners)
        config = kwargs.get("config") or next(filter(None, configs), None)
        init_method, weight_plan = getattr(config, "init_lora_weights", True), _get_base_weight_plan(self.base_layer)
        is_stored = _is_loading_adapter()
        if is_stored and init_method != MASKED_INIT_MARKER and weight_plan and weight_plan.stats.basis_changed:
            raise ValueError(
                f"cannot load LoRA adapter {adapter_name!r}: prune's permute= or rotate= changed the basis of "
                f"{kwargs.get('target_name') or 'a target layer'}, and the adapter expects the original one. Merge it "
                "into the dense model before prune, or prune again without permute="
            )
        is_new = not (is_stored or getattr(config, "inference_mode", False))
        self.set_masked(adapter_name, is_new or init_method == MASKED_INIT_MARKER)
        super().update_layer(adapter_name, *args, **kwargs)  # type: ignore[misc]
        for tuner in tuners:
            if is_new and _is_unmarked(tuner, adapter_name):
                _mark_config(tuner, adapter_name)

    def set_masked(self: Any, adapter: str, is_masked: bool) -> None:
        """Set whether the update of ``adapter`` is masked. It never is if the base weight has no pattern."""
        if is_masked and _is_sparse(self.base_layer):
            self.unmasked_adapters -= {adapter}
        else:
            self.unmasked_adapters |= {adapter}

    def reset_lora_parameters(self, adapter_name: str, init_lora_weights: Any) -> None:
        """Initialize the adapter ``adapter_name``. Called by peft before it loads any saved weights."""
        is_masked = isinstance(init_lora_weights, str) and init_lora_weights == MASKED_INIT_MARKER
        super().reset_lora_parameters(adapter_name, is_masked or init_lora_weights)  # type: ignore[misc]

    def get_delta_weight(self: Any, adapter: str) -> Tensor:
        """Return the update that merging ``adapter`` adds to the base weight."""
        if adapter in self.unmasked_adapters:
            return super().get_delta_weight(adapter)  # type: ignore[misc]
        self._check_standard_lora(adapter)
        delta = super().get_delta_weight(adapter)  # type: ignore[misc]
        return delta * (self.get_base_layer().weight != 0)

    def _check_standard_lora(self, adapter: str) -> None:
        if adapter in getattr(self, "lora_variant", {}):
            raise NotImplementedError(f"adapter {adapter!r}: astra_fx masks standard LoRA, not variants such as DoRA")

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        selected = {name for name in kwargs.get("adapter_names") or self.active_adapters if name in self.lora_A}
        if self.disable_adapters or self.merged or selected <= self.unmasked_adapters:
            return super().forward(x, *args, **kwargs)
        if kwargs.get("adapter_names") is not None:
            raise NotImplementedError("adapter_names: astra_fx cannot mask several LoRA adapters within one batch")
        base = self.base_layer
        result = base(x, *args, **kwargs)
        for adapter in self.active_adapters:
            if adapter in self.lora_A:
                self._check_standard_lora(adapter)
                delta, lora_b = self.get_delta_weight(adapter), self.lora_B[adapter]
                bias = None if lora_b.bias is None else lora_b.bias * self.scaling[adapter]
                adapter_input = self.lora_dropout[adapter](x.to(delta.dtype))
                if hasattr(base, "_conv_forward"):
                    adapter_output = base._conv_forward(adapter_input, delta, bias)
                else:
                    adapter_output = F.linear(adapter_input, delta.T if self.fan_in_fan_out else delta, bias)
                result = result + adapter_output.to(result.dtype)
        return result


def _is_loading_adapter() -> bool:
    """Return whether peft or transformers is loading a stored adapter.

    With ``is_trainable=True``, the layer gets the same arguments as for a new adapter: only the caller differs.
    """
    return any(
        caller.function_name in ("from_pretrained", "load_adapter")
        and caller.module_name.startswith(("peft.", "transformers."))
        for caller in iterate_callers()
    )


def _get_base_weight_plan(layer: nn.Module) -> WeightPlan | None:
    return get_weight_plan(layer.core if isinstance(layer, Rotated) else layer, "weight")


def _is_sparse(layer: nn.Module) -> bool:
    return bool((weight_plan := get_weight_plan(layer, "weight")) and weight_plan.layout)


def _is_unmarked(tuner: Any, adapter: str) -> bool:
    config = vars(tuner).get("peft_config", {}).get(adapter)
    return getattr(config, "init_lora_weights", None) in _STANDARD_INIT_METHODS


def _mark_config(tuner: Any, adapter: str) -> None:
    config = tuner.peft_config[adapter] = copy.copy(tuner.peft_config[adapter])  # The user may reuse it.
    config.init_lora_weights = MASKED_INIT_MARKER


def mask_lora_layer(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Make ``module`` a `MaskedLora` if it is a LoRA layer and ``child`` is its sparse base layer."""
    if child is None or not type(module).__module__.startswith("peft.tuners.lora"):
        return
    if name == "model":
        _tuners.add(module)
    elif (
        name == "base_layer"
        and (weight_plan := _get_base_weight_plan(child))
        and (_is_sparse(child) or weight_plan.stats.basis_changed)
    ):
        MaskedLora.swap_class(module)


def has_masked_adapters(model: nn.Module) -> bool:
    """Return whether ``model`` contains a `MaskedLora` layer."""
    return any(isinstance(module, MaskedLora) for module in model.modules())


def _get_lora_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if {"base_layer", "lora_B"} <= module._modules.keys()]


def _get_masked_adapters(layer: Any) -> set[str]:
    adapters = set(layer.lora_B)
    return adapters - layer.unmasked_adapters if isinstance(layer, MaskedLora) else set()


def _is_trained(layer: Any, adapter: str) -> bool:
    weight = layer.lora_B[adapter].weight
    return not weight.is_meta and bool(weight.any())


def _write_note(layer: Any, adapter: str, *, is_exempt: bool) -> None:
    if weight_plan := get_weight_plan(layer.base_layer, "weight"):
        note = _UNMASKED_NOTE.format(adapter)
        notes = (*(other for other in weight_plan.notes if other != note), *([note] if is_exempt else []))
        set_plan(layer.base_layer, {"weight": dataclasses.replace(weight_plan, notes=notes)})


def exempt_trained_adapters(model: nn.Module) -> None:
    """Record which adapters of ``model`` were trained on dense weights, so that `mask_adapters` skips them."""
    layers = _get_lora_layers(model)
    trained = {adapter for layer in layers for adapter in layer.lora_B if _is_trained(layer, adapter)}
    masked = {adapter for layer in layers for adapter in _get_masked_adapters(layer)}
    for layer in layers:
        for adapter in sorted((trained - masked).intersection(layer.lora_B)):
            _write_note(layer, adapter, is_exempt=True)


def mask_trainable_adapters(model: nn.Module) -> None:
    """Mask every adapter of ``model`` that requires gradients, even an exempt one, before sparse training starts."""
    for layer in _get_lora_layers(model):
        for adapter, factor in layer.lora_B.items():
            if factor.weight.requires_grad:
                _write_note(layer, adapter, is_exempt=False)
                if isinstance(layer, MaskedLora):
                    layer.set_masked(adapter, True)
    _mark_masked_adapters(model)


def mask_adapters(model: nn.Module) -> None:
    """Mask the LoRA layers on the sparse weights of ``model``."""
    plan = get_plan(model)
    if any(weight_plan.stats.rotation_skip_reason == _FOLDED_NOTE for weight_plan in plan.values()):
        set_plan(
            model, {name: weight_plan.with_stats(WeightStats(basis_changed=True)) for name, weight_plan in plan.items()}
        )
    new_layers = [layer for layer in _get_lora_layers(model) if not isinstance(layer, MaskedLora)]
    for module in model.modules():
        for name, child in module._modules.items():
            mask_lora_layer(module, name, child)
    configs = {
        name: config for module in model.modules() for name, config in vars(module).get("peft_config", {}).items()
    }
    for layer in new_layers:
        if isinstance(layer, MaskedLora) and (weight_plan := _get_base_weight_plan(layer.get_submodule("base_layer"))):
            for adapter in layer.get_submodule("lora_B")._modules:
                is_stored = getattr(configs.get(adapter), "inference_mode", False)
                layer.set_masked(adapter, not is_stored and _UNMASKED_NOTE.format(adapter) not in weight_plan.notes)
    _mark_masked_adapters(model)


def _mark_masked_adapters(model: nn.Module) -> None:
    for tuner in model.modules():
        for adapter in list(vars(tuner).get("peft_config", ())):
            layers = _get_lora_layers(tuner) if _is_unmarked(tuner, adapter) else []
            if any(adapter in _get_masked_adapters(layer) for layer in layers):
                _mark_config(tuner, adapter)
