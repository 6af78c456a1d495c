"""``compile=True``: compiles a transformers model for every batch size and length before its first request."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from astra_fx.inference.merging import merge_sibling_weights
from astra_fx.inference.precompiled import Inputs, PrecompiledForward

_TEXT_SHAPES = ((3, 7), (1, 7), (3, 1), (1, 1))
"""The first shape's graph usually covers the others, which then cost no compilation."""
_COMMON_IMAGE_SIZE = 224


def compile_model(model: Any, example_inputs: Any = None) -> None:
    """Freeze ``model``, and replace the ``forward`` of its backbone by a `PrecompiledForward`.

    The task head stays eager, so that one graph serves all of its options. Of an encoder-decoder model, only the
    encoder is compiled.
    """
    model.requires_grad_(False)
    backbone = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    module = backbone if model.config.is_encoder_decoder else model
    examples = list(_create_examples(module, example_inputs))
    if not examples:
        raise ValueError(
            f"example_inputs: compile=True needs an example of {module.main_input_name} for {type(model).__name__}, "
            "got None"
        )
    merge_sibling_weights(model, backbone)
    module(**examples[0], output_hidden_states=True)  # The first such call installs hooks, which changes the module.
    parameter_names = frozenset(inspect.signature(backbone.forward).parameters)
    normalize_inputs = functools.partial(_normalize_inputs, backbone, parameter_names)
    backbone.forward = forward = PrecompiledForward(backbone, normalize_inputs, _mark_dynamic, _has_uniform_cache)
    try:
        with forward.allow_compilation():
            _warm_up(module, examples)
    except torch._dynamo.exc.TorchDynamoException as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"compile=True: {type(model).__name__} runs eagerly for some inputs: {reason}", stacklevel=4)


def _warm_up(module: Any, examples: list[Inputs]) -> None:
    if not (module.can_generate() and module.main_input_name == "input_ids"):
        for inputs in examples:
            module(**inputs)
        return
    for inputs in examples[:2]:  # A prompt of one token would need its own graphs, and is fast enough in eager mode.
        module(**inputs)
        module.generate(**inputs, min_new_tokens=4, max_new_tokens=4, do_sample=False, num_beams=1, pad_token_id=0)


def _create_examples(module: Any, example_inputs: Any) -> Iterator[Inputs]:
    name, config = module.main_input_name, module.config
    if name == "input_ids":
        for shape in _TEXT_SHAPES:
            input_ids = torch.full(shape, 3, device=module.device)
            yield {name: input_ids, "attention_mask": torch.ones_like(input_ids)}
    elif example_inputs is not None:
        first_input = example_inputs[0] if isinstance(example_inputs, tuple | list) else example_inputs
        inputs = example_inputs if isinstance(example_inputs, Mapping) else {name: first_input}
        yield from _vary_batch_size({key: value for key, value in inputs.items() if not key.startswith("decoder_")})
    elif name == "pixel_values" and hasattr(config, "num_channels"):
        configured_size = getattr(config, "image_size", _COMMON_IMAGE_SIZE)
        sizes = [
            size if isinstance(size, tuple | list) else (size, size) for size in (configured_size, _COMMON_IMAGE_SIZE)
        ]
        for size in dict.fromkeys(map(tuple, sizes)):
            inputs = {name: torch.zeros(1, config.num_channels, *size, dtype=module.dtype, device=module.device)}
            with contextlib.suppress(ValueError, RuntimeError):  # The model may accept only its configured size.
                module(**inputs)
                yield from _vary_batch_size(inputs)


def _vary_batch_size(inputs: Mapping[str, Any]) -> Iterator[Inputs]:
    for batch_size in (2, 1):
        yield {name: value[[0] * batch_size] if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _normalize_inputs(backbone: Any, parameter_names: frozenset[str], inputs: Inputs) -> Inputs:
    """Remove the options that equal their defaults, and add the optional tensors that a tokenizer may omit."""
    config = vars(backbone.config)
    defaults = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}
    inputs = {
        name: value
        for name, value in inputs.items()
        if value is not None and not (name in defaults and value is config.get(name, defaults[name]))
    }
    input_ids, cache = inputs.get("input_ids"), _find_cache(inputs)
    if not (isinstance(input_ids, Tensor) and input_ids.dim() == 2 and backbone._supports_sdpa):
        return inputs
    if "token_type_ids" in parameter_names and config.get("type_vocab_size") and "token_type_ids" not in inputs:
        inputs["token_type_ids"] = torch.zeros_like(input_ids)
    may_be_packed_sequences = "position_ids" in inputs and cache is None
    if "attention_mask" not in inputs and not may_be_packed_sequences:
        cached_length = 0 if cache is None else cache.get_seq_length()
        inputs["attention_mask"] = input_ids.new_ones(len(input_ids), cached_length + input_ids.shape[1])
    return inputs


def _find_cache(inputs: Inputs) -> Any:
    return inputs.get("cache", inputs.get("past_key_values"))


def _mark_dynamic(inputs: Inputs) -> None:
    """Mark every batch size and sequence length other than 1."""
    tensors: list[tuple[Any, tuple[int, ...]]]
    tensors = [(value, (0,) if value.dim() > 2 else (0, 1)) for value in inputs.values() if isinstance(value, Tensor)]
    for layer in getattr(_find_cache(inputs), "layers", ()):
        tensors += [(getattr(layer, name, None), (0, 2)) for name in ("keys", "values")]
    for tensor, dims in tensors:
        for dim in dims:
            if tensor is not None and dim < tensor.dim():
                (torch._dynamo.maybe_mark_dynamic if tensor.shape[dim] > 1 else torch._dynamo.mark_static)(tensor, dim)


def _has_uniform_cache(inputs: Inputs) -> bool:
    """Return whether all cache layers of one class have one length. The graph then needs one symbol for all."""
    lengths: dict[str, Any] = {}
    for layer in getattr(_find_cache(inputs), "layers", ()):
        for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            has_length = isinstance(tensor, Tensor) and tensor.dim() == 4
            if has_length and lengths.setdefault(type(layer).__name__, tensor.shape[2]) != tensor.shape[2]:  # type: ignore[union-attr]
                return False
    return True
