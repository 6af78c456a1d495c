"""``torch.compile(model, backend="astra")``: the fusion passes on AOTAutograd's graph, and then inductor."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils._pytree import tree_leaves

from astra_fx.inference.cpu_lowering import lower_to_cpu_programs
from astra_fx.inference.cuda_lowering import lower_to_cuda_gemms
from astra_fx.inference.fusion.decomposition import MATCHED_OPERATORS, decompose_operators
from astra_fx.inference.fusion.nodes import find_calls
from astra_fx.inference.fusion.pipeline import find_mutation, fuse_graph
from astra_fx.inference.guards import remove_packed_weight_guards
from astra_fx.kernels.ops import packed_matmul
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.training.lazy_trace import LazyTraceHook


def backend(module: fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Any:
    """Complete the plan of a model in training, fuse the operators around packed layers, and compile.

    Args:
        module: The graph that dynamo traced.
        example_inputs: Its inputs.
        **settings: The ``mode`` and the ``options`` of ``torch.compile``, for inductor.

    Returns:
        The compiled function.
    """
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    LazyTraceHook.record_compiled_graph(module, example_inputs)
    if not any(isinstance(value, PackedTensor) for value in example_inputs):
        remove_packed_weight_guards()
    if all(value.is_cpu for value in example_inputs if isinstance(value, Tensor)) and not _has_cpp_compiler():
        return compile_without_inductor(module, example_inputs)
    options = {**list_mode_options(settings.get("mode") or "default"), **(settings.get("options") or {})}
    if not _is_packed_inference_graph(module):
        return compile_fx(module, example_inputs, config_patches=options)
    # Our operators check their own inputs, and inductor's assertions would cost as much again.
    options = {"size_asserts": False, **options, "joint_custom_pre_pass": _FusionPass()}
    decompositions = {key: value for key, value in select_decomp_table().items() if key not in MATCHED_OPERATORS}
    return compile_fx(module, example_inputs, config_patches=options, decompositions=decompositions)


def compile_without_inductor(module: fx.GraphModule, example_inputs: list[Any]) -> Any:
    """A dynamo backend that runs the fused graph with torch's eager kernels."""

    def compile_graph(graph_module: fx.GraphModule, _: Any, *, is_inference: bool = False) -> Any:
        if is_inference:
            optimize_graph(graph_module)
        return make_boxed_func(graph_module)

    inference_compiler = functools.partial(compile_graph, is_inference=True)
    return aot_autograd(fw_compiler=compile_graph, inference_compiler=inference_compiler)(module, example_inputs)


def optimize_graph(graph_module: fx.GraphModule, decompositions: Mapping[Any, Any] | None = None) -> None:
    """Fuse and lower an inference graph in place, if it has packed layers. New operators get ``decompositions``."""
    if find_calls(graph_module.graph, packed_matmul) and find_mutation(graph_module.graph) is None:
        fuse_graph(graph_module)
        lower_to_cuda_gemms(graph_module, decompositions or {})
        lower_to_cpu_programs(graph_module)


class _FusionPass(CustomGraphPass):
    """Runs before inductor's own passes, so that the model is traced once and both of torch's caches apply."""

    def __call__(self, graph: fx.Graph) -> None:
        from torch._inductor.decomposition import select_decomp_table

        if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            optimize_graph(cast(fx.GraphModule, graph.owning_module), select_decomp_table())
        decompose_operators(graph, select_decomp_table())

    def uuid(self) -> bytes:
        package = Path(__file__).parents[1]
        patterns = "inference/**/*.py", "kernels/*.py", "kernels/c*/*.py", "sparsity/qparams.py"
        files = (file for pattern in patterns for file in package.glob(pattern))
        return get_hash_for_files(tuple(sorted(map(str, files))))


def _is_packed_inference_graph(module: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"])
    has_gradient = any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)
    has_packed_input = any(
        isinstance(node.meta.get("example_value"), PackedTensor) for node in module.graph.find_nodes(op="placeholder")
    )
    return not has_gradient and (has_packed_input or bool(find_calls(module.graph, packed_matmul)))


def _has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False
    return True
