"""The packed format as a transformers quantizer. Importing this module registers it.

transformers resolves the files, builds the model on the meta device and initializes its non-persistent buffers. The
state dict is hidden from its weight loader, which would allocate every dense weight, and is loaded afterwards.
"""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from astra_fx._utils.threads import register_fork_handler
from astra_fx.export.packed_directory import INDEX_FILE, QUANT_METHOD, enable_packed_saving, get_unrotated_name
from astra_fx.export.packed_format import PACKED_FILE_NAME, StoredTensor, read_checkpoint_names, read_packed_file
from astra_fx.inference.packed_loading import load_packed_state_dict
from astra_fx.model.module_swap import register_global_hook
from astra_fx.model.plan import Plan, get_parameter_refs

register_global_hook()  # Now, so that no load changes process-wide state while another thread builds modules.


@register_quantization_config(QUANT_METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The ``quantization_config`` of a packed directory. With ``use_kernels=False`` the layers load unpacked."""

    def __init__(self, is_sharded: bool = False, use_kernels: bool = True, **_: Any) -> None:
        self.quant_method: Any = QUANT_METHOD
        self.is_sharded, self.use_kernels = is_sharded, use_kernels


@register_quantizer(QUANT_METHOD)
class PackedQuantizer(HfQuantizer):
    """Loads one packed checkpoint, then detaches itself: the result is an ordinary accelerated model."""

    quantization_config: Any

    @property
    def is_trainable(self) -> bool:
        """Packed weights are read-only."""
        return False

    def is_serializable(self) -> bool:
        """Return True: `enable_packed_saving` implements saving."""
        return True

    def update_device_map(self, device_map: Any) -> Any:
        """Resolve ``device_map`` to a single device."""
        if isinstance(device_map, str):  # A placement strategy, such as "auto".
            device_map = {"": "cuda" if torch.cuda.is_available() else "cpu"}
        devices = set((device_map or {"": "cpu"}).values())
        if len(devices) > 1 or "disk" in devices:
            raise ValueError(f"device_map: a packed model loads on a single device, got {device_map}")
        self.device = torch.device(devices.pop())
        return device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """Set the weights file name. This is the only hook that receives the config before the files are resolved."""
        config.transformers_weights = INDEX_FILE if self.quantization_config.is_sharded else PACKED_FILE_NAME
        return config

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Keep the key mapping, including the caller's ``key_mapping``, for `_map_names`."""
        self.conversions = weight_conversions
        return []

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.path = next(path for path in kwargs["checkpoint_files"] if str(path).endswith(PACKED_FILE_NAME))
        register_fork_handler()
        with torch.device("cpu"):  # This hook runs with meta as the default device.
            self.state, self.plan = read_packed_file(self.path)
        for tensor in model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        model._kernels_device = self.device  # Hub kernels are selected while model.device is still meta.
        self.state_dict_hook = model.register_state_dict_post_hook(lambda module, state, *_: state.clear())
        self.ignored_keys = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {".*"}
        return model

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        """Load the packed weights."""
        self.state_dict_hook.remove()
        model._keys_to_ignore_on_load_unexpected = self.ignored_keys
        self.remove_quantization_config(model)
        del model.config.transformers_weights
        model.tie_weights()
        _apply_dtype_plan(model)
        state, plan = self._pop_state(model)
        load_packed_state_dict(
            model, state, plan, self.path, self.device, use_kernels=self.quantization_config.use_kernels
        )
        # The default of transformers' save_pretrained, made explicit for save_packed_directory.
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [entry for entry in conversions if not isinstance(entry, PrefixChange)]
        enable_packed_saving(model)
        return model.eval()

    def _pop_state(self, model: Any) -> tuple[dict[str, StoredTensor], Plan]:
        """Return the file's state and plan under the model's names. The quantizer keeps no reference to a tensor."""
        names = self._map_names(model)
        state = {new_name: self.state[name] for name, new_name in names.items()}
        plan = {names[name]: weight_plan for name, weight_plan in self.plan.items() if name in names}
        plan_by_tensor_id = {
            id(self.state[name]): weight_plan for name, weight_plan in self.plan.items() if name in self.state
        }
        self.state.clear()
        for first_name, references in get_parameter_refs(
            model
        ).items():  # The file's class may lack some of the tied names.
            if source := next((name for name, *_ in references if name in state), None):
                for name, *_ in references:
                    state.setdefault(name, state[source])
                if weight_plan := plan_by_tensor_id.get(id(state[source])):
                    plan.setdefault(first_name, weight_plan)
        if getattr(model, "pooler", None) and not any(name.startswith("pooler.") for name in state):
            model.pooler = None  # Many encoders are saved without it.
        return state, plan

    def _map_names(self, model: Any) -> dict[str, str]:
        """Map the file's names to the model's. Those of a head that the requested class lacks are omitted."""
        expected = model.state_dict()
        unrotated_names = {name: get_unrotated_name(name, self.state, self.plan) for name in self.state}
        if set(unrotated_names.values()) == set(expected):
            return {name: name for name in self.state}
        checkpoint_names = read_checkpoint_names(self.path)
        renamings = [entry for entry in self.conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in self.conversions if isinstance(entry, WeightConverter)]
        is_saved_class = type(model).__name__ in (model.config.architectures or [])
        prefix, names = model.base_model_prefix, {}
        for name in sorted(self.state, key=dot_natural_key):
            key = unrotated_names[name]
            target, converter = rename_source_key(
                checkpoint_names.get(key, key), renamings, converters, prefix, expected
            )
            if (
                converter or target not in expected
            ):  # A converter reshapes values, which a packed weight does not support.
                target, _ = rename_source_key(key, [], [], prefix, expected)
            if target in expected or is_saved_class:
                suffix = name.removeprefix(key.rpartition(".")[0])
                names[name] = target if key == name else target.rpartition(".")[0] + suffix
        return names


def _apply_dtype_plan(model: Any) -> None:
    """Set the dtype of the meta tensors that transformers keeps in float32."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if tensor.is_meta and tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)
