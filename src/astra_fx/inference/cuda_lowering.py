"""Expands each packed matmul on CUDA into ATen operators around `cuda_gemm`.

Inductor then fuses the activation quantization into the norm before it, and what the backend's epilogue lacks into the
operators after it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from astra_fx.inference.fusion.decomposition import inline_call
from astra_fx.inference.fusion.nodes import aten, find_calls, replace_node
from astra_fx.kernels.base import split_spec
from astra_fx.kernels.cuda.gemm import multiply_merged_rows, multiply_rows, prepare_rows, select_merged_output
from astra_fx.kernels.cuda.kernels import CudaKernel
from astra_fx.kernels.cuda.packing_format import CudaFormat, get_stored_spec
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.ops import packed_matmul, unflatten_matmul_call
from astra_fx.kernels.problem import MatmulSpec
from astra_fx.kernels.registry import get_kernel


def lower_to_cuda_gemms(graph_module: fx.GraphModule, decompositions: Mapping[Any, Callable[..., Any]]) -> None:
    """Lower a fused graph in place.

    Weights that read one input share its rotation and its quantization. Merged weights also share their matmul.
    """
    graph = graph_module.graph
    specs = {node: unflatten_matmul_call(node.args)[2] for node in find_calls(graph, packed_matmul)}
    nodes = [node for node, spec in specs.items() if issubclass(get_kernel(spec.packing_format), CudaKernel)]
    merge_keys = {node: _get_merge_key(node) for node in nodes}
    # The outputs of a merged matmul are strided views, unless an operator depends on the original strides.
    select_output = _copy_merged_output if find_calls(graph, aten.as_strided.default) else select_merged_output
    prepared_inputs: dict[Any, Any] = {}
    products: dict[Any, tuple[fx.Node, bool]] = {}
    for node in nodes:
        x, weights, spec, transform, epilogues = unflatten_matmul_call(node.args)
        # Siblings of different sizes have different formats, so `merge_siblings` has not merged them all.
        key = x, transform, spec.input_key, CudaFormat.parse(spec.variant).dtype
        if key not in prepared_inputs:
            prepared_inputs[key] = inline_call(node, prepare_rows, (x, weights[0], spec, transform), decompositions)
        inputs, outputs, merge_key = (x, *prepared_inputs[key]), [], merge_keys[node]
        if merge_key and merge_key not in products:
            biases = _find_merged_biases([sibling for sibling in nodes if merge_keys[sibling] == merge_key])
            product = inline_call(node, multiply_merged_rows, (*inputs, weights[0], spec, biases), decompositions)
            products[merge_key] = product, bool(biases)
        for weight, weight_spec, epilogue in zip(weights, split_spec(spec), epilogues, strict=True):
            if merge_key:
                product, has_bias = products[merge_key]
                arguments = product, weight_spec, epilogue._replace(bias=None) if has_bias else epilogue
                outputs.append(inline_call(node, select_output, arguments, decompositions))
            else:
                outputs.append(
                    inline_call(node, multiply_rows, (*inputs, weight, weight_spec, epilogue), decompositions)
                )
        for user in list(node.users):
            replace_node(user, outputs[user.args[1]])  # type: ignore[index]
        graph.erase_node(node)
    for node in find_calls(graph, aten.view.default, aten._unsafe_view.default) if products else ():
        node.target = aten.reshape.default
    graph.eliminate_dead_code()
    graph_module.recompile()


def _get_merge_key(node: fx.Node) -> Any:
    """Return a key that is equal for the calls that one matmul serves. None unless the call's weight is merged."""
    x, _, spec, transform, _ = unflatten_matmul_call(node.args)
    stored_spec, merged_rows = get_stored_spec(spec)
    return merged_rows and (x, transform, stored_spec, merged_rows.key)


def _find_merged_biases(nodes: Sequence[fx.Node]) -> list[Any]:
    """Return the biases of ``nodes`` in row order if the matmul, at the first node, can add them all. Otherwise []."""
    siblings: list[tuple[int, int, fx.Node]] = []
    for node in nodes:
        _, _, spec, _, [epilogue, *other_epilogues] = unflatten_matmul_call(node.args)
        bias, (_, merged_rows) = epilogue.bias, get_stored_spec(spec)
        if other_epilogues or epilogue.scale is not None or not (isinstance(bias, fx.Node) and bias < nodes[0]):
            return []
        assert merged_rows is not None
        siblings.append((merged_rows.start, spec.out_features[0], bias))
    is_complete = sum(size for _, size, _ in siblings) == merged_rows.total_count  # type: ignore[union-attr]
    is_disjoint = len({start for start, _, _ in siblings}) == len(siblings)
    return [bias for _, _, bias in sorted(siblings)] if is_complete and is_disjoint else []


def _copy_merged_output(product: Tensor, spec: MatmulSpec, epilogue: Epilogue) -> Tensor:
    return select_merged_output(product, spec, epilogue).contiguous()
