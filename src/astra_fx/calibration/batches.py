"""Conversion of calibration batches to model call arguments, and removal of their padding."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import CallArgs, collect_tensors

Forward = Callable[[nn.Module, Any], Any]
"""Signature of the ``forward`` argument: ``forward(model, batch)`` calls the model on one batch."""
_MASK_NAMES = frozenset({"attention_mask", "decoder_attention_mask", "src_key_padding_mask"})


def to_batch_iterable(data: Any) -> Iterable[Any]:
    """Return ``data`` as an iterable of batches. A tensor or a mapping is a single batch."""
    if isinstance(data, Tensor | Mapping):
        return [data]
    if isinstance(data, str | bytes) or (not isinstance(data, Iterable) and not hasattr(data, "__getitem__")):
        raise TypeError(f"data: expected an iterable of batches of model inputs, got {type(data).__name__}")
    return data


def read_next_calls(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, batch_indices: range
) -> list[CallArgs]:
    """Read one of ``batches`` for each of ``batch_indices``, and return the call arguments.

    If ``forward`` is not None, the only argument of each call is the batch itself.
    """
    indexed_batches = zip(batch_indices, batches, strict=False)
    return [((batch,), {}) if forward else _convert_batch(model, batch, index) for index, batch in indexed_batches]


def read_calls(model: nn.Module, data: Any, forward: Forward | None, limit: int = sys.maxsize) -> list[CallArgs]:
    """Return the call arguments of the first ``limit`` batches of ``data``, which is iterated once."""
    calls = read_next_calls(model, to_batch_iterable(data), forward, range(limit))
    if all(tensors and not any(tensor.numel() for tensor in tensors) for tensors in map(collect_tensors, calls)):
        raise ValueError(
            f"data is empty: expected at least one non-empty batch, got {len(calls)} batches with no elements"
        )
    return calls


def select_evenly(items: Sequence[Any], max_count: int) -> list[Any]:
    """Return at most ``max_count`` evenly spaced elements of ``items``."""
    return [items[i * len(items) // max_count] for i in range(max_count)] if max_count < len(items) else list(items)


def create_runner(model: nn.Module, forward: Forward | None) -> Callable[..., Any]:
    """Return the callable that takes the arguments from `read_calls`: ``model``, or ``forward`` bound to it."""
    return model if forward is None else lambda batch: forward(model, batch)


def _convert_batch(model: nn.Module, batch: Any, index: int) -> CallArgs:
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor | Mapping):
        if len(batch) == 1 or (len(batch) == 2 and len(inspect.signature(model.forward).parameters) == 1):
            return _convert_batch(model, batch[0], index)
        raise ValueError(
            f"data: batch {index} is a tuple of {len(batch)} items, so the model's inputs are ambiguous; "
            "pass mappings of keyword arguments, or forward=lambda model, batch: ..."
        )
    raise TypeError(
        f"data: expected a tensor or a mapping for batch {index}, got {type(batch).__name__}; text must be tokenized"
    )


def bind_mask_arguments(module: nn.Module, call: CallArgs) -> CallArgs:
    """Return ``call`` with keyword arguments only, if it has a padding mask and ``module`` names every argument."""
    args, kwargs = call
    parameters = list(inspect.signature(module.forward).parameters.values())[: len(args)]
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args) or _MASK_NAMES.isdisjoint([*names, *kwargs]):
        return call
    return (), {**dict(zip(names, args, strict=True)), **kwargs}


def split_padded_call(model: nn.Module, call: CallArgs) -> Iterator[CallArgs]:
    """Yield one call without padding for each row of ``call``, or ``call`` itself if it has no removable padding."""
    args, kwargs = call
    is_encoder_decoder = has_decoder_inputs(model)
    masks = {"": _get_input_mask(kwargs), "decoder": _get_decoder_mask(kwargs, is_encoder_decoder)}
    row_counts = {len(mask) for mask in masks.values() if mask is not None and not mask.all()}
    tensors = {key: value for key, value in kwargs.items() if isinstance(value, Tensor) and value.dim()}
    is_sequence_first = any(
        not module.batch_first for module in model.modules() if isinstance(module, nn.MultiheadAttention)
    )
    if is_sequence_first and "src" in tensors:
        tensors["src"] = tensors["src"].transpose(0, 1)
    mask_shapes = {mask.shape[1]: mask.shape for mask in masks.values() if mask is not None}
    for key, tensor in tensors.items():
        if (
            tensor.dim() == 2 and len(tensor) == 1 and tensor.shape[1] in mask_shapes
        ):  # Broadcast, as position_ids often is.
            tensors[key] = tensor.expand(mask_shapes[tensor.shape[1]])
    nested_tensors = collect_tensors((args, [value for value in kwargs.values() if not isinstance(value, Tensor)]))
    if nested_tensors or len(row_counts) != 1 or any(len(tensor) not in row_counts for tensor in tensors.values()):
        yield call
        return
    for row in range(row_counts.pop()):
        row_kwargs = {}
        for key, tensor in tensors.items():
            mask = masks["decoder" if key.startswith("decoder_") or (is_encoder_decoder and key == "labels") else ""]
            matches_mask = mask is not None and tensor.shape[:2] == mask.shape
            # A mask that matches no input's shape, such as an audio model's, must not be trimmed.
            is_trimmable = matches_mask and sum(other.shape[:2] == tensor.shape[:2] for other in tensors.values()) > 1
            row_kwargs[key] = (
                tensor[row, mask[row]][None] if mask is not None and is_trimmable else tensor[row : row + 1]
            )
        if is_sequence_first and "src" in row_kwargs:
            row_kwargs["src"] = row_kwargs["src"].transpose(0, 1)
        if all(tensor.numel() for tensor in row_kwargs.values()):
            yield args, {**kwargs, **row_kwargs}


def has_padding(call: CallArgs) -> bool:
    """Return whether a mask in ``call`` marks padding. A square mask is ignored: it may be an attention pattern."""
    masks = (_get_input_mask(call[1]), _get_token_mask(call[1], "decoder_attention_mask", True))
    return any(mask is not None and not mask.all() and len(mask) != mask.shape[1] for mask in masks)


def has_decoder_inputs(model: nn.Module) -> bool:
    """Return whether ``model`` is a transformers encoder-decoder model."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def get_output_mask(model: nn.Module, call: CallArgs) -> Tensor | None:
    """Return a mask that is True at the output positions that are not padding, or None if ``call`` has none."""
    mask = _get_decoder_mask(call[1], has_decoder_inputs(model))
    return mask if mask is not None or has_decoder_inputs(model) else _get_token_mask(call[1], "attention_mask", True)


def _get_input_mask(kwargs: dict[str, Any]) -> Tensor | None:
    mask = _get_token_mask(kwargs, "attention_mask", True)
    return _get_token_mask(kwargs, "src_key_padding_mask", False) if mask is None else mask


def _get_decoder_mask(kwargs: dict[str, Any], use_labels: bool) -> Tensor | None:
    mask, labels = _get_token_mask(kwargs, "decoder_attention_mask", True), kwargs.get("labels")
    return labels != -100 if mask is None and use_labels and isinstance(labels, Tensor) else mask


def _get_token_mask(kwargs: dict[str, Any], key: str, nonzero_is_token: bool) -> Tensor | None:
    """Return ``kwargs[key]`` as a boolean mask that is False at padding, or None if it is not a 2-D tensor."""
    mask = kwargs.get(key)
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    if mask.is_floating_point() and (mask <= 0).all():  # An additive mask: 0 for a token, and negative for padding.
        return mask == 0
    return torch.eq(mask != 0, nonzero_is_token)
