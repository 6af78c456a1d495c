"""`prune`: validates the arguments, and runs one-shot pruning or the search of ``pattern="auto"``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.model_calls import ProgressCallback
from astra_fx.calibration.batches import Forward, select_evenly, to_batch_iterable
from astra_fx.calibration.context import Calibration
from astra_fx.compression.search import DEFAULT_DISTILL_STEPS, SearchConfig, search_fastest_model
from astra_fx.model.plan import unwrap_model
from astra_fx.model.weight_access import check_model_weights
from astra_fx.oneshot.prune import DEFAULT_TUNE_EPOCHS, PruneConfig, run_pruning
from astra_fx.planning.selection import Selection, Selectors
from astra_fx.reporting.reports import Report
from astra_fx.sparsity.patterns import is_auto_pattern

_MAX_AUTO_CALIBRATION_BATCHES = 128
"""With ``pattern="auto"``, ``data`` also serves distillation, which gains from far more batches than calibration."""


def prune(
    model: nn.Module,
    data: Any,
    pattern: Any = None,
    *,
    method: str = "astra",
    include: Selectors = None,
    exclude: Selectors = None,
    forward: Forward | None = None,
    device: torch.device | str | None = None,
    correction: float | None = None,
    tune: int = DEFAULT_TUNE_EPOCHS,
    permute: bool = False,
    rotate: int | None = None,
    accept: Callable[[nn.Module], bool] | None = None,
    metric: Callable[[nn.Module], float] | None = None,
    kernel_dtype: torch.dtype | None = None,
    distill_steps: int | None = None,
    journal: PathLike | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Report:
    """Prune the model in one shot, with no labels.

    After an interruption, completed sequential targets stay pruned and the others dense; a second call resumes.
    With ``accept``, any error restores the original model.

    Args:
        model: A trained model. It is modified in place.
        data: Batches as the model takes them: tensors, mappings, or ``(inputs, labels)`` if it takes one input.
        pattern: As for `sparsify`, or ``"auto"``: the fastest model found that passes ``accept``, with a pattern for
            each layer, a width for each MLP and a head count for each attention.
        method: ``"astra"``, or ``"magnitude"``, ``"wanda"``, ``"sparsegpt"`` or ``"obs"``.
        include: Globs on module or parameter names. Only the layers that match are selected.
        exclude: Globs for layers that stay dense.
        forward: ``forward(model, batch)``, for any other batch type. Every model call in it is calibrated on.
        device: The device to which each sequential target is moved for solving. The rest of the model is not moved.
        correction: The fraction of the deviation from the dense model that each layer compensates. The default is 1
            for a convolutional model, and 0.5 otherwise.
        tune: Epochs of block reconstruction for each MLP or convolutional block, against its dense output.
        permute: First reorder channels, wherever the graph proves that no output changes.
        rotate: Put a learned transform with blocks of this size, such as 64, before the N:M linear layers. That
            costs far less quality, and some weights and time. Only `save` and `export_onnx` keep such a model sparse.
        accept: Returns whether a model is acceptable. The most sensitive layers are kept dense until it returns True.
            Its changes to the model, such as by `accelerate`, are undone after each call.
        metric: Called on the dense and on the pruned model, and on each model passed to ``accept``, for the report.
        kernel_dtype: For ``"auto"``: ``torch.int8`` times the int8 kernels, for a model that you will `quantize`.
        distill_steps: For ``"auto"``: the steps of each distillation on ``data``. The default is 300.
        journal: A directory that caches completed sequential targets, from which an interrupted run resumes.
        progress: Called with the completed and the total number of weight elements, or of trials for ``"auto"``.
        options: Solver options, as for `prune_layer`.

    Returns:
        The report, which prints the worst layer first.

    Raises:
        ValueError: If no weight is selected, the data is empty, or a batch gives a NaN.
        TypeError: If the data is not batches, or the method has no such option.
        NotAccepted: If ``accept`` rejects every sparse model. The original model is restored.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> astra_fx.prune(model, [x])["0.weight"].sparsity
        0.5
    """
    model = unwrap_model(model)
    check_model_weights(model)
    is_auto = is_auto_pattern(pattern)
    if not is_auto and (kernel_dtype, distill_steps) != (None, None):
        raise ValueError(f"kernel_dtype and distill_steps require pattern='auto', got pattern={pattern!r}")
    config = PruneConfig(
        selection=Selection.from_arguments(model, None if is_auto else pattern, include, exclude),
        method=method,
        options=options,
        correction=correction,
        tune=tune,
        permute=permute,
        rotate=rotate,
        device=None if device is None else torch.device(device),
        journal=journal,
    )
    if is_auto:
        if accept is None:
            raise ValueError("pattern='auto' requires accept, a function that returns whether a model is acceptable")
        batches = list(to_batch_iterable(data))
        search_config = SearchConfig(
            pruning=config,
            calibration_batches=select_evenly(batches, _MAX_AUTO_CALIBRATION_BATCHES),
            forward=forward,
            distillation_batches=batches,
            distillation_forward=forward,
            distill_steps=DEFAULT_DISTILL_STEPS if distill_steps is None else distill_steps,
            kernel_dtype=kernel_dtype,
        )
        return search_fastest_model(model, search_config, accept, metric, progress)
    return run_pruning(
        config, Calibration.from_data(model, data, forward), accept=accept, metric=metric, progress=progress
    )
