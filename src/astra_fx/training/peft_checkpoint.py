"""Saves a LoRA base model that was pruned during training.

peft saves only the adapters, because it assumes an unchanged base. A pruned base is written to the same directory.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx.export import packed_format
from astra_fx.model.lora import BASE_FILE_NAME, has_masked_adapters, mask_trainable_adapters
from astra_fx.model.plan import get_plan, set_plan
from astra_fx.model.weight_stats import StartMode
from astra_fx.verification.result import verify_by_plan


class SparseBaseMixin(DynamicSubclassMixin):
    """Overrides the two methods of ``PeftModel`` that Trainer calls to save and to resume a checkpoint."""

    class_name_prefix = "Sparse"

    def save_pretrained(self: Any, save_directory: PathLike, *args: Any, **kwargs: Any) -> Any:
        """Save the adapter to ``save_directory``, and the base model too if it was pruned during training."""
        result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        base = self.get_base_model()
        plan = {_strip_peft_wrappers(name): entry for name, entry in get_plan(base).items() if _is_base_tensor(name)}
        was_pruned = any(entry.stats.start_mode == StartMode.ONE_SHOT for entry in plan.values())
        if kwargs.get("is_main_process", True) and was_pruned:
            state = {
                _strip_peft_wrappers(key): value for key, value in base.state_dict().items() if _is_base_tensor(key)
            }
            failures = verify_by_plan(plan, state.__getitem__).failures
            verified_plan = {name: entry for name, entry in plan.items() if name not in failures}
            packed_format.write_packed_file(state, verified_plan, Path(save_directory, BASE_FILE_NAME))
        return result

    def load_adapter(self: Any, model_id: PathLike, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        """Load an adapter. If ``adapter_name`` already exists, as on resuming, also load the saved base model."""
        path = Path(model_id, BASE_FILE_NAME)
        if adapter_name in self.peft_config and path.is_file():
            base = self.get_base_model()
            wrapped_names = {_strip_peft_wrappers(name): name for name in base.state_dict() if _is_base_tensor(name)}
            state, plan = packed_format.read_packed_file(path)
            if mismatched := state.keys() ^ wrapped_names.keys():
                raise ValueError(f"{path} was saved from another base model: only one of them has {min(mismatched)}")
            for name, stored in state.items():
                base.load_state_dict({wrapped_names[name]: packed_format.unpack_tensor(stored)}, strict=False)
            set_plan(base, {wrapped_names[name]: entry for name, entry in plan.items()})
        return super().load_adapter(model_id, adapter_name, *args, **kwargs)  # type: ignore[misc]


def _is_base_tensor(name: str) -> bool:
    return not any(part.startswith("lora_") or part == "modules_to_save" for part in name.split("."))


def _strip_peft_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("base_layer", "original_module"))


def _swap_peft_class(module: nn.Module, name: str, child: nn.Module | None) -> None:
    is_peft = name == "base_model" and type(module).__module__ == "peft.peft_model"
    if is_peft and child is not None and has_masked_adapters(child):
        SparseBaseMixin.swap_class(module)


@functools.cache
def _register_module_hook() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_swap_peft_class)


def enable_base_saving(model: nn.Module) -> None:
    """Mask the trainable adapters, and make each ``PeftModel`` in ``model``, or built on it later, save its base."""
    _register_module_hook()
    mask_trainable_adapters(model)
    for module in model.modules():
        _swap_peft_class(module, "base_model", module._modules.get("base_model"))
