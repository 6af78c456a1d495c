"""Verifies the sparsity pattern from the values in a module, a checkpoint or an ONNX file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx.export.packed_format import is_packed_file, read_packed_file, verify_packed_state
from astra_fx.export.safetensors_io import iterate_tensors
from astra_fx.export.weight_files import find_weight_files, read_config
from astra_fx.model.architectures import infer_checkpoint_axes
from astra_fx.model.plan import unwrap_model
from astra_fx.model.weight_access import to_dense_tensor
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.model import verify_model
from astra_fx.verification.result import VerificationResult, find_weight_violation, verify_by_values


def verify(model_or_path: Any, pattern: str | Pattern | None = None) -> VerificationResult:
    """Check from the values that the weights of a model or a file satisfy their sparsity patterns.

    Args:
        model_or_path: A module, a state dict, a safetensors file, a packed file, a Hugging Face directory or an
            ONNX file. In a directory, it checks the files that transformers would load.
        pattern: The pattern that the weights must satisfy. The default is each weight's pattern in the plan. With no
            plan it is 2:4, and a weight with few or no zeros is listed as dense.

    Returns:
        A `VerificationResult`. It is falsy if a weight violates its pattern or none is sparse. It prints the layer
        and the index of each violation.

    Raises:
        FileNotFoundError: If there is no such file, or a shard is missing.
        ValueError: If the file is corrupt, newer than this release, or a pickle.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> astra_fx.verify(model)
        no sparse weight found: all 2 are dense
    """
    Pattern.parse(pattern)
    if isinstance(model_or_path, torch.jit.ScriptModule):
        model_or_path = model_or_path.state_dict()
    if isinstance(model_or_path, nn.Module):
        return verify_model(unwrap_model(model_or_path), pattern)
    if isinstance(model_or_path, Mapping):
        return verify_by_values(_iterate_weights(model_or_path.items(), None, pattern), pattern)
    path = Path(model_or_path)
    if not path.exists():
        raise FileNotFoundError(f"there is no file or directory {path}")
    if path.suffix.lower() == ".onnx":
        from astra_fx.export.onnx.verification import verify_onnx

        return verify_onnx(path, pattern)
    if path.is_file() and path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl"):
        raise ValueError(f"{path} is a pickle, which astra_fx does not open: load it yourself and pass the state dict")
    weight_paths = find_weight_files(path) if path.is_dir() else [path]
    if len(weight_paths) == 1 and is_packed_file(weight_paths[0]):
        return verify_packed_state(*read_packed_file(weight_paths[0]), pattern)
    model_type = read_config(path if path.is_dir() else path.parent).get("model_type")
    tensors = (entry for weight_path in weight_paths for entry in iterate_tensors(weight_path))
    return verify_by_values(_iterate_weights(tensors, model_type, pattern), pattern)


def _iterate_weights(
    tensors: Iterable[tuple[str, Any]], model_type: str | None, pattern: str | Pattern | None
) -> Iterator[tuple[str, Tensor, Axes]]:
    """Yield the weight matrices among ``tensors``. If a name allows several axes, the zeros decide."""
    for name, tensor in tensors:
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()):
            continue
        if candidates := infer_checkpoint_axes(name, tuple(tensor.shape), model_type):
            values = to_dense_tensor(name, tensor)
            valid_axes = (
                axes
                for axes in candidates
                if len(candidates) > 1 and not find_weight_violation(values, axes, Pattern.parse(pattern))
            )
            yield name, values, next(valid_axes, candidates[0])
