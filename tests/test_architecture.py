"""The package's public API, import layering and import-time dependencies."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import astra_fx

LAYERS = [
    "_utils",
    "sparsity",
    "kernels",
    "_compat",
    "model",
    "passes",
    "planning",
    "verification",
    "calibration",
    "runtime",
    "reporting",
    "export",
    "oneshot",
    "quantization",
    "training",
    "inference",
    "serving",
    "compression",
    "integrations",
    "__init__",
    "cli",
]
ROOT = Path(astra_fx.__file__).parent
MODULES = {".".join(["astra_fx", *file.relative_to(ROOT).with_suffix("").parts]): file for file in ROOT.rglob("*.py")}
SIGNATURES = {
    "accelerate": "model example_inputs float8 force merge pattern",
    "copy_pattern": "source target",
    "distill": "model teacher data steps lr loss forward journal progress",
    "export_onnx": "model example_inputs path runtime compact check pattern options",
    "finalize": "model data forward",
    "from_pretrained": "folder_or_id example_inputs device compile kwargs",
    "sentence_transformer": "folder_or_id device compile kwargs",
    "register_quantizer": "",
    "load": "model path",
    "prune": "model data pattern method include exclude forward device correction tune permute rotate accept "
    "metric kernel_dtype distill_steps journal progress options",
    "prune_layer": "weight hessian pattern method target options",
    "quantize": "model data include exclude forward dtype",
    "report": "model",
    "save": "model path pattern",
    "shrink": "model example_inputs",
    "sparsify": "model pattern optimizer steps data pretrained method include exclude example_inputs forward settings",
    "verify": "model_or_path pattern",
}


def test_public_api_matches_snapshot():
    assert sorted(astra_fx.__all__) == sorted(
        [*SIGNATURES, "Keep", "NotAccepted", "NotConverged", "Pattern", "Report", "Verdict", "VerificationResult"]
    )
    assert astra_fx.Verdict is astra_fx.VerificationResult
    for name in astra_fx.__all__:
        assert getattr(astra_fx, name).__doc__
    assert {name: " ".join(inspect.signature(getattr(astra_fx, name)).parameters) for name in SIGNATURES} == SIGNATURES
    runtime_names = [
        "ASTRASparsifier",
        "AlphaController",
        "EMAController",
        "IHTSparsifier",
        "LambdaController",
        "Settings",
    ]
    assert astra_fx.runtime.__all__ == runtime_names


def iterate_imports(source):
    """Yield the module names that ``source`` imports, also inside functions. Relative imports are rejected."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or f"{name}.__init__" in MODULES else node.module


IMPORTS = {module: set(iterate_imports(file.read_text("utf-8"))) for module, file in MODULES.items()}


def test_iterate_imports_finds_import_inside_function():
    assert list(iterate_imports("def f():\n    from astra_fx.runtime import optimizer_hooks")) == [
        "astra_fx.runtime.optimizer_hooks"
    ]


def test_top_level_has_two_modules_and_tests_mirror_packages():
    assert sorted(file.stem for file in ROOT.glob("*.py")) == ["__init__", "cli"]
    assert {module.split(".")[1] for module in MODULES} == set(LAYERS)
    tested_packages = {
        file.relative_to(Path(__file__).parent).parts[0] for file in Path(__file__).parent.glob("*/**/test_*.py")
    }
    assert tested_packages == set(LAYERS) - {"__init__", "cli"}


def test_modules_import_only_from_same_or_lower_layers():
    for module, names in IMPORTS.items():
        for name in names:
            if name.partition(".")[0] == "astra_fx":
                assert LAYERS.index(f"{name}.__init__".split(".")[1]) <= LAYERS.index(module.split(".")[1]), (
                    module,
                    name,
                )


def test_import_graph_has_no_cycles():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # Raises CycleError, which names the cycle.
    assert order.index("astra_fx.runtime.search") < order.index("astra_fx.runtime.optimizer_hooks")


def test_only_integrations_import_hugging_face_libraries():
    libraries = {"transformers", "peft", "lm_eval", "datasets", "lightning", "accelerate", "sentence_transformers"}
    for module, names in IMPORTS.items():
        if not module.startswith("astra_fx.integrations."):
            assert libraries.isdisjoint(name.partition(".")[0] for name in names), module


def test_import_loads_no_heavy_package_and_named_patterns_need_no_sparsekit():
    script = """
import sys, torch
sys.modules["sparsekit"] = None
from astra_fx import *
heavy = {"transformers", "torchao", "onnx", "onnxruntime", "llvmlite", "matplotlib", "torch._dynamo", "torch._inductor"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
layer = torch.nn.Linear(8, 8)
prune(layer, [torch.randn(16, 8)])
assert verify(layer)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
