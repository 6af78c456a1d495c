"""`shrink`: removes pruned channels from the tensors, which gives a smaller dense model."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx._utils.model_calls import (
    CallArgs,
    ModuleT,
    collect_tensors,
    get_device,
    isolate_forward,
    move_to_device,
    override_config,
    to_call_args,
)
from astra_fx.calibration.observer import MatmulObserver, Observation
from astra_fx.model.plan import Plan, WeightPlan, get_plan, set_plan, unwrap_model
from astra_fx.model.pretrained_config import update_config_sizes
from astra_fx.model.resizing import update_size_attributes
from astra_fx.model.weight_access import check_model_weights
from astra_fx.model.weight_stats import WeightStats
from astra_fx.passes.capture import capture_graph
from astra_fx.passes.channel_groups import ChannelGroup, find_channel_groups, select_channels
from astra_fx.planning.rules import infer_axes

_NOT_SHRUNK_NOTE = "not shrunk: its pruned channels still affect what follows"


def shrink(model: ModuleT, example_inputs: Any) -> ModuleT:
    """Remove the channels that pruning has made constant, wherever the graph shows all their uses.

    Args:
        model: A model pruned with a pattern such as ``"50%/channel"``. It is modified in place.
        example_inputs: An input that uses every layer. It is traced, and the outputs on it are checked.

    Returns:
        The model, smaller and dense. `report` names any layer that kept its pruned channels.

    Raises:
        ValueError: If no channel can be removed, or the model is under search or accelerated.
        RuntimeError: If the outputs would change. The model is then unchanged.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x], "50%/channel")
        >>> astra_fx.shrink(model, (x,))[0].out_features
        32
    """
    inner_model = unwrap_model(model)
    if any(isinstance(module, DynamicSubclassMixin) for module in inner_model.modules()):
        raise ValueError("shrink needs plain layers: call it after finalize and before accelerate")
    check_model_weights(inner_model)
    call = move_to_device(to_call_args(example_inputs), get_device(inner_model))
    groups = [
        group
        for group in find_channel_groups(inner_model, capture_graph(inner_model, call))
        if not group.is_normalized and _find_constant_channels(group).any()
    ]
    consumers = {
        name: (inner_model.get_parameter(name), use.axes) for group in groups for name, use in group.consumers.items()
    }
    channel_values: dict[str, Tensor] = {}

    def record_channel_values(observation: Observation) -> None:
        channels = observation.inputs.movedim(1 if observation.geometry else -1, -1)
        channel_values[observation.name] = channels[(0,) * (channels.dim() - 1)].clone()

    with MatmulObserver(consumers, record_channel_values):
        expected_outputs = _compute_outputs(inner_model, call)
    modified_names = {name for group in groups for name, _ in group.members}
    modified_names |= {name.removesuffix("weight") + "bias" for name in consumers}
    named_tensors = (*inner_model.named_buffers(), *inner_model.named_parameters())
    originals = {name: tensor for name, tensor in named_tensors if name in modified_names}
    # Modify copies: the originals are needed for a rollback, and autograd caches their shapes.
    copies = {name: copy.deepcopy(tensor) for name, tensor in originals.items()}
    try:
        _replace_tensors(inner_model, originals, copies)
        for group in groups:
            select_channels(inner_model, group.members, _fold_constant_channels(inner_model, group, channel_values))
        update_size_attributes(inner_model.modules())
        original_shapes = {name: old.shape for name, old in originals.items() if old.shape != copies[name].shape}
        if not original_shapes:
            raise ValueError(
                "there is no channel to remove. Prune with a pattern such as '50%/channel'. Channels stay "
                "where they feed a norm, attention heads or the output, and all do if example_inputs leaves a "
                "layer unused."
            )
        min_itemsize = min(tensor.itemsize for tensor in originals.values())
        _check_outputs(_compute_outputs(inner_model, call), expected_outputs, min_itemsize)
    except BaseException:
        _replace_tensors(inner_model, copies, originals)
        update_size_attributes(inner_model.modules())
        raise
    record_narrowed_shapes(inner_model, original_shapes)
    _note_remaining_channels(inner_model)
    return model


def _check_outputs(outputs: list[Tensor], expected_outputs: list[Tensor], min_itemsize: int) -> None:
    """Raise RuntimeError unless the outputs agree. ``min_itemsize`` is that of the modified tensors."""
    for index, (expected, actual) in enumerate(zip(expected_outputs, outputs, strict=True)):
        tolerance = 3e-2 if min(expected.itemsize, min_itemsize) == 2 else 1e-3
        max_error = tolerance * expected.double().norm()
        if expected.shape != actual.shape or (expected.double() - actual.double()).norm() > max_error:
            raise RuntimeError(
                f"without the pruned channels, output {index} changes its shape or by more than {tolerance:g} of its "
                "norm, so the model is unchanged"
            )


def record_narrowed_shapes(model: nn.Module, original_shapes: Mapping[str, torch.Size]) -> None:
    """Update the plan and the configs of ``model`` for its resized tensors, which had ``original_shapes``."""
    plan = get_plan(model)
    for name, axes in infer_axes(model).items():
        if name in original_shapes:
            previous = plan.get(name, WeightPlan(axes))
            axes = previous.axes and dataclasses.replace(previous.axes, shape=tuple(model.get_parameter(name).shape))
            stats = WeightStats(original_shape=tuple(original_shapes[name]))
            plan[name] = WeightPlan(axes, skip_reason="has no pattern", stats=stats).with_stats(
                previous.stats.get_structural_stats()
            )
    set_plan(model, plan)
    update_config_sizes(model)


def _note_remaining_channels(model: nn.Module) -> None:
    """Add a note to each channel-pruned weight that kept its shape."""
    updates: Plan = {}
    for name, weight_plan in get_plan(model).items():
        if weight_plan.layout and weight_plan.layout.name.endswith("/channel"):
            other_notes = (note for note in weight_plan.notes if note != _NOT_SHRUNK_NOTE)
            updates[name] = dataclasses.replace(weight_plan, notes=(*other_notes, _NOT_SHRUNK_NOTE))
    set_plan(model, updates)


def _replace_tensors(model: nn.Module, old_tensors: dict[str, Tensor], new_tensors: dict[str, Tensor]) -> None:
    replacements = {id(tensor): new_tensors[name] for name, tensor in old_tensors.items()}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            updates = {key: replacements[id(tensor)] for key, tensor in tensors.items() if id(tensor) in replacements}
            tensors.update(updates)  # type: ignore[arg-type]


def _compute_outputs(model: nn.Module, call: CallArgs) -> list[Tensor]:
    with isolate_forward(model), override_config(model, "use_cache", False):
        args, kwargs = move_to_device(call, get_device(model), copy=True)
        return collect_tensors(model(*args, **kwargs))


def _find_constant_channels(group: ChannelGroup) -> Tensor:
    return torch.stack(list(group.constant_masks.values())).all(0)


@torch.no_grad()
def _fold_constant_channels(model: nn.Module, group: ChannelGroup, channel_values: dict[str, Tensor]) -> Tensor:
    """Fold the constant channels' contribution into each consumer, and return the indices of the channels to keep.

    The contribution is added to the consumer's bias. With padding or without a bias, one constant channel is kept,
    and its weights produce the whole contribution.
    """
    is_removed, retained_indices = _find_constant_channels(group), []
    for name, use in group.consumers.items():
        weight = model.get_parameter(name).movedim(use.axes.reduce_dim, -1)
        layer = model.get_submodule(name.rpartition(".")[0])
        values = channel_values[name] * is_removed.to(weight.device)
        contribution, bias = weight @ values.to(weight.dtype), getattr(layer, "bias", None)
        if not values.any():
            continue
        if (
            isinstance(bias, Tensor)
            and name.endswith("weight")
            and not (use.axes.is_conv and layer.padding not in ("valid", (0,) * len(use.axes.shape[2:])))
        ):
            bias += contribution.reshape(len(bias), -1).sum(1)
            weight[..., is_removed] = 0
        else:
            retained_indices.append(index := int(values.abs().argmax()))
            weight[..., is_removed] = 0
            weight[..., index] = contribution / values[index]
    is_removed[retained_indices] = False
    if is_removed.all():
        is_removed[0] = False  # A layer needs at least one channel.
    return (~is_removed).nonzero()[:, 0]
