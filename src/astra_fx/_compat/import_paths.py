"""Resolves the removed import paths that stored pickles name. It imports only the standard library."""

from __future__ import annotations

import functools
import importlib.machinery
import pickle
import pkgutil
import sys
from types import ModuleType
from typing import Any

_LEGACY_PATHS: dict[str, dict[str, str | None]] = {
    "astra_fx.checks": {},
    "astra_fx.checks.verdict": {"Verdict": "astra_fx.verification.result:VerificationResult"},
    "astra_fx.inference.cpu.kernel": {
        "Cpu": "astra_fx.kernels.cpu.gemm:CpuSparseFloatKernel",
        "DenseInt8": "astra_fx.kernels.cpu.gemm:CpuDenseInt8Kernel",
        "SparseInt8": "astra_fx.kernels.cpu.gemm:CpuSparseInt8Kernel",
    },
    "astra_fx.inference.cpu.onednn": {"OneDnnInt8": "astra_fx.kernels.cpu.onednn:OneDnnInt8Kernel"},
    "astra_fx.inference.cpu.table": {"Int8Table": "astra_fx.kernels.cpu.int8_embedding:Int8EmbeddingKernel"},
    "astra_fx.inference.cuda": {
        "Float8": "astra_fx.kernels.cuda.kernels:CudaRoundingFloat8Kernel",
        "SemiStructured": "astra_fx.kernels.cuda.kernels:CudaHalfKernel",
    },
    "astra_fx.inference.kernel": {"Operation": "types:SimpleNamespace", "Packing": "types:SimpleNamespace"},
    "astra_fx.inference.modules": {"_with_weight": "astra_fx.kernels.packed_module:restore_packed_module"},
    "astra_fx.inference.weight": {"_revive": "astra_fx._compat.packed_weight:restore_legacy_weight"},
    "astra_fx.model.derived": {"_empty": "astra_fx._utils.dynamic_subclass:create_uninitialized_module"},
    "astra_fx.runtime.hooks": {"HookedRider": None},
    "astra_fx.runtime.modules": {"SparseModule": None},
    "astra_fx.sparsity.grid": {"Grid": "astra_fx.sparsity.qparams:QuantizationParams"},
    "astra_fx.sparsity.specs": {"Keep": "astra_fx.sparsity.sparsekit_specs:Keep"},
    "astra_fx.training.first_batch": {"FirstBatch": None},
    "astra_fx.training.memory": {"Recorder": None},
    "astra_fx.training.run": {"Run": None},
}
"""For each removed module, the object that replaces each of its pickled names, as ``module:attribute``.

None marks the objects of an unfinished search, whose stored format is the optimizer's state dict.
"""


def _resolve_attribute(module_name: str, name: str) -> Any:
    if name not in _LEGACY_PATHS[module_name]:
        raise AttributeError(f"module {module_name!r} exists only for stored pickles, and has no attribute {name!r}")
    if (target := _LEGACY_PATHS[module_name][name]) is None:
        raise pickle.UnpicklingError(
            f"this pickle has a {module_name}.{name}: an earlier astra_fx wrote it between sparsify and finalize. Open "
            "it with that release, and save the state_dict() of the model and of the optimizer, which this one loads"
        )
    return pkgutil.resolve_name(target)


class _LegacyFinder:
    """The finder and the loader of the modules in ``_LEGACY_PATHS``."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _LEGACY_PATHS:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_resolve_attribute, module.__name__)


@functools.cache
def install_legacy_finder() -> None:
    """Make the removed modules importable. The finder comes last, so it cannot shadow a module that exists."""
    sys.meta_path.append(_LegacyFinder())
