"""Train or prune PyTorch models to exact 2:4 sparsity with one line: ``astra_fx.sparsify(model)``."""

import importlib
from typing import TYPE_CHECKING, Any

from astra_fx._compat.import_paths import install_legacy_finder

if TYPE_CHECKING:
    from astra_fx.compression.prune import prune as prune
    from astra_fx.export.checkpoint import load as load
    from astra_fx.export.checkpoint import save as save
    from astra_fx.export.verify import verify as verify
    from astra_fx.inference.accelerate import accelerate as accelerate
    from astra_fx.inference.shrink import shrink as shrink
    from astra_fx.inference.torchao_config import SemiStructuredConfig as SemiStructuredConfig
    from astra_fx.integrations.pretrained import from_pretrained as from_pretrained
    from astra_fx.integrations.pretrained import register_quantizer as register_quantizer
    from astra_fx.integrations.pretrained import sentence_transformer as sentence_transformer
    from astra_fx.oneshot.accuracy_control import NotAccepted as NotAccepted
    from astra_fx.oneshot.layer import prune_layer as prune_layer
    from astra_fx.quantization.quantize import quantize as quantize
    from astra_fx.reporting.measure import report as report
    from astra_fx.reporting.reports import Report as Report
    from astra_fx.serving.writer import export_onnx as export_onnx
    from astra_fx.sparsity.patterns import Pattern as Pattern
    from astra_fx.sparsity.sparsekit_specs import Keep as Keep
    from astra_fx.training.copy_pattern import copy_pattern as copy_pattern
    from astra_fx.training.distillation.distill import distill as distill
    from astra_fx.training.finalize import NotConverged as NotConverged
    from astra_fx.training.finalize import finalize as finalize
    from astra_fx.training.sparsify import sparsify as sparsify
    from astra_fx.verification.result import Verdict as Verdict
    from astra_fx.verification.result import VerificationResult as VerificationResult

_EXPORT_MODULES = {
    "Keep": "sparsity.sparsekit_specs",
    "NotAccepted": "oneshot.accuracy_control",
    "NotConverged": "training.finalize",
    "Pattern": "sparsity.patterns",
    "Report": "reporting.reports",
    "Verdict": "verification.result",
    "VerificationResult": "verification.result",
    "accelerate": "inference.accelerate",
    "copy_pattern": "training.copy_pattern",
    "distill": "training.distillation.distill",
    "export_onnx": "serving.writer",
    "finalize": "training.finalize",
    "from_pretrained": "integrations.pretrained",
    "load": "export.checkpoint",
    "prune": "compression.prune",
    "prune_layer": "oneshot.layer",
    "quantize": "quantization.quantize",
    "register_quantizer": "integrations.pretrained",
    "report": "reporting.measure",
    "save": "export.checkpoint",
    "sentence_transformer": "integrations.pretrained",
    "shrink": "inference.shrink",
    "sparsify": "training.sparsify",
    "verify": "export.verify",
}
__all__ = list(_EXPORT_MODULES)
_EXPORT_MODULES["SemiStructuredConfig"] = "inference.torchao_config"  # Not in __all__: it imports torchao.

install_legacy_finder()


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line can answer --help without importing torch.
    if name == "runtime":
        return importlib.import_module("astra_fx.runtime")
    if name in _EXPORT_MODULES:
        return getattr(importlib.import_module(f"astra_fx.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module 'astra_fx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_EXPORT_MODULES, "runtime"]
