"""Tiny models of many architectures through prune, rotate, quantize, accelerate, save and load, with outputs compared.

python benchmarks/architectures.py [NAME ...]

For the other libraries' models: pip install timm diffusers
"""

from __future__ import annotations

import argparse
import collections
import copy
import logging
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import tiny
import torch
from torch import Tensor, nn

import astra_fx
from astra_fx._utils.model_calls import summarize_error
from astra_fx.calibration.output_error import get_float_tensors
from astra_fx.integrations import hub

FLOAT_TOLERANCE, INT8_TOLERANCE = 1e-3, 0.15
"""Relative output errors. The int8 kernels round activations, and the reference model does not. A random model that
amplifies rounding errors is allowed twice the error that `quantize` reports.
"""


def compute_outputs(model: nn.Module, inputs: dict[str, Any]) -> list[Tensor]:
    torch.manual_seed(0)
    with torch.no_grad():
        return [
            tensor.double().nan_to_num(posinf=0, neginf=0)
            for tensor in get_float_tensors(model(**copy.deepcopy(inputs)))
        ]


def assert_outputs_close(
    stage: str, actual_outputs: list[Tensor], expected_outputs: list[Tensor], tolerance: float
) -> None:
    """Compare the first pair of outputs with equal shapes, since a speech model predicts its output length."""
    actual, expected = next(
        pair for pair in zip(actual_outputs, expected_outputs, strict=True) if pair[0].shape == pair[1].shape
    )
    if not (actual - expected).norm() <= tolerance * expected.norm():
        error = (actual - expected).norm() / expected.norm()
        raise AssertionError(f"{stage}: expected a relative error of at most {tolerance:.2g}, got {error:.2g}")


def run_all_calls(dense: nn.Module, inputs: dict[str, Any], directory: Path) -> None:
    """Run copies of ``dense`` through every call. A rotated model's state dict must also load into ``dense``."""
    model = copy.deepcopy(dense)
    astra_fx.prune(model, [inputs], iterations=2, tune=1)
    assert astra_fx.verify(model)
    if isinstance(model, tiny.transformers.PreTrainedModel):
        model.save_pretrained(directory)
        assert (result := astra_fx.verify(directory)), f"saved directory: {result}"
    expected = compute_outputs(model, inputs)
    assert_outputs_close(
        "accelerate", compute_outputs(astra_fx.accelerate(model, force=True), inputs), expected, FLOAT_TOLERANCE
    )
    model = copy.deepcopy(dense)
    try:
        astra_fx.prune(model, [inputs], rotate=16, method="wanda")
    except ValueError as error:
        if "rotate" not in str(error):
            raise
        astra_fx.prune(model, [inputs], method="wanda")  # It has no linear layer.
    reloaded = copy.deepcopy(dense)
    reloaded.load_state_dict(model.state_dict())
    assert_outputs_close(
        "the state dict", compute_outputs(reloaded, inputs), compute_outputs(model, inputs), FLOAT_TOLERANCE
    )
    reported_error = astra_fx.quantize(model, [inputs]).summary["int8_output_error"]
    astra_fx.save(model, directory / "packed.safetensors")
    expected, loaded = (
        compute_outputs(model, inputs),
        astra_fx.load(copy.deepcopy(dense), directory / "packed.safetensors"),
    )
    assert_outputs_close("load", compute_outputs(loaded, inputs), expected, FLOAT_TOLERANCE)
    assert_outputs_close(
        "int8",
        compute_outputs(astra_fx.accelerate(loaded, force=True), inputs),
        expected,
        max(INT8_TOLERANCE, 2 * reported_error),
    )


def check_architecture(name: str) -> tuple[str, str]:
    try:
        dense, inputs = tiny.build_model(name)
        assert_outputs_close("a copy", compute_outputs(copy.deepcopy(dense), inputs), compute_outputs(dense, inputs), 0)
    except Exception as error:
        return "not built", summarize_error(error)
    try:
        with tempfile.TemporaryDirectory() as directory:
            run_all_calls(dense, inputs, Path(directory))
    except Exception as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        is_rejection = "astra_fx" in origin.filename and (origin.line or "").startswith("raise ValueError")
        return (
            "refused" if is_rejection else "FAILED",
            f"{summarize_error(error)} ({Path(origin.filename).name}:{origin.lineno})",
        )
    return "works", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    args = parser.parse_args()
    hub.silence_logging()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for architecture in args.names or tiny.list_architectures():
        status, cause = check_architecture(architecture)
        counts[status] += 1
        print(f"{architecture}: {status} {cause[:300]}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["FAILED"]))
