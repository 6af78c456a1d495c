"""The public loaders, which return an accelerated model for a directory that ``astra-fx prune`` wrote."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import torch

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.threads import register_fork_handler
from astra_fx.inference.accelerate import accelerate


def register_quantizer() -> None:
    """Register the packed format with transformers. Repeated calls have no effect.

    A packed directory or hub id then opens, accelerated, in ``AutoModel*.from_pretrained``, ``pipeline``,
    ``SentenceTransformer``, ``CrossEncoder`` and ``SparseEncoder``.

    Returns:
        None.

    Example:
        >>> import torch, transformers, astra_fx
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=64))
        >>> batches = [torch.randint(64, (4, 64))]
        >>> _ = astra_fx.prune(model, batches), astra_fx.quantize(model, batches)
        >>> model.save_pretrained("packed")
        >>> astra_fx.register_quantizer()
        >>> bool(astra_fx.verify(transformers.AutoModelForCausalLM.from_pretrained("packed")))
        True
    """
    importlib.import_module("astra_fx.integrations.quantizer")  # Its class decorators do the registration.


def from_pretrained(
    folder_or_id: PathLike, example_inputs: Any = None, *, device: Any = "cpu", compile: bool = False, **kwargs: Any
) -> Any:
    """Load and accelerate the Hugging Face model in a plain or a packed directory.

    On a CPU, packed weights are converted directly to their kernels' layout, so the dense model is never materialized.

    Args:
        folder_or_id: A directory or a hub id. Remote code does not run by default.
        example_inputs: As for `accelerate`: an input of the size that you serve, to time the kernels on.
        device: The device to run the model on.
        compile: Whether to freeze the model and compile it now, for every batch size and length. It then never
            compiles during a request: an input that no graph covers runs eagerly.
        **kwargs: Passed to transformers' ``from_pretrained``: ``revision``, ``subfolder``, ``dtype`` and so on.

    Returns:
        The model, in eval mode, for ``pipeline``, ``generate`` or calling.

    Raises:
        FileNotFoundError: If there is no such directory or hub id.
        ValueError: If the directory is corrupt or newer than this release, or its model is not sparse.

    Example:
        >>> import torch, transformers, astra_fx
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> _ = astra_fx.prune(model, [torch.randint(1000, (4, 64))])
        >>> model.save_pretrained("small")
        >>> bool(astra_fx.verify(astra_fx.from_pretrained("small")))
        True
    """
    from astra_fx.integrations import loading  # It imports transformers, which takes seconds.

    is_cpu = torch.device(device).type == "cpu"
    model, is_packed = loading.load_model(folder_or_id, use_kernels=is_cpu, **kwargs)
    if not is_cpu:
        model.to(device)
    _accelerate_loaded_model(model, example_inputs, is_packed, folder_or_id, kwargs, will_compile=compile)
    if compile:
        _compile_loaded_model(model, example_inputs)
    return model


def sentence_transformer(folder_or_id: PathLike, *, device: Any = "cpu", compile: bool = False, **kwargs: Any) -> Any:
    """Load a sentence-transformers pipeline, and accelerate its transformer as `from_pretrained` does.

    Args:
        folder_or_id: The directory or hub id of a pruned embedding model or reranker.
        device: The device to run the model on.
        compile: As for `from_pretrained`.
        **kwargs: Passed to the pipeline's constructor: ``revision``, ``truncate_dim``, ``model_kwargs`` and so on.

    Returns:
        The ``SentenceTransformer``, ``CrossEncoder`` or ``SparseEncoder`` that the directory was saved from.

    Raises:
        ImportError: If sentence-transformers is not installed.
        FileNotFoundError: If there is no such directory or hub id.

    Example:
        >>> import astra_fx
        >>> astra_fx.sentence_transformer("small").encode(["A sentence."])  # doctest: +SKIP
    """
    from astra_fx.integrations import loading

    pipeline, is_packed = loading.load_pipeline(folder_or_id, device=device, **kwargs)
    _accelerate_loaded_model(pipeline.transformers_model, None, is_packed, folder_or_id, kwargs, will_compile=compile)
    if compile:
        _compile_loaded_model(pipeline.eval().transformers_model, None)
    return pipeline


def _compile_loaded_model(model: Any, example_inputs: Any) -> None:
    from astra_fx.integrations import compilation, loading  # They import dynamo and transformers.

    with loading.get_lock():  # Another load would change torch's default dtype during tracing.
        compilation.compile_model(model, example_inputs)


def _accelerate_loaded_model(
    model: Any,
    example_inputs: Any,
    is_packed: bool,
    name_or_path: PathLike,
    loader_kwargs: dict[str, Any],
    *,
    will_compile: bool,
) -> None:
    """Select the kernels, unless the packed loader has already done so."""
    from astra_fx.integrations import loading
    from astra_fx.integrations.report_format import REPORT_FILE, read_report

    report_path = None if is_packed else loading.find_file(name_or_path, REPORT_FILE, loader_kwargs)
    pattern = read_report(Path(report_path).parent).pattern if report_path else None
    register_fork_handler()
    force = will_compile and model.device.type == "cuda"  # There, uncompiled layers are dominated by launch overhead.
    if not is_packed or example_inputs is not None or model.device.type != "cpu":
        with loading.get_lock():  # Another load would change torch's default dtype, and disturb the timings.
            accelerate(
                model.requires_grad_(False) if is_packed else model, example_inputs, force=force, pattern=pattern
            )
