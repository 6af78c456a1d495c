"""Capturing one batch's forward as an FX graph of ATen operators.

The graph is valid only for that batch, because data-dependent branches are resolved. It is analyzed, and never
executed as a whole.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map

from astra_fx._utils.model_calls import CallArgs, collect_tensors, isolate_forward, override_config


@dataclass(frozen=True)
class CapturedGraph:
    """A traced graph, and its mapping to the model's tensors and modules."""

    graph: fx.Graph
    tensor_names: dict[fx.Node, str]
    """The name of the parameter or buffer that each ``get_attr`` node reads."""
    call_ranges: dict[str, list[range]]
    """For each module that was called, the range of node indices of each call."""
    graph_module: fx.GraphModule
    """The owner of the graph's constants."""

    def collect_tensor_users(self) -> dict[str, set[fx.Node]]:
        """Return the nodes that read each parameter or buffer, by its name."""
        users_by_name: dict[str, set[fx.Node]] = {}
        for node, name in self.tensor_names.items():
            users_by_name.setdefault(name, set()).update(node.users)
        return users_by_name


def capture_graph(model: nn.Module, call_args: CallArgs, forward: Callable[..., Any] | None = None) -> CapturedGraph:
    """Trace ``forward``, by default ``model``, on ``call_args``, without modifying them, the model or the RNG state."""
    try:
        return _trace_forward(model, call_args, forward, pre_dispatch=True)
    except AssertionError:
        # pre_dispatch fails on, for example, a custom function under vmap. Decomposed operators show less, but trace.
        return _trace_forward(model, call_args, forward, pre_dispatch=False)


def _trace_forward(
    model: nn.Module, call_args: CallArgs, forward: Callable[..., Any] | None, *, pre_dispatch: bool
) -> CapturedGraph:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

    args, kwargs = tree_map(_copy_argument, call_args)
    buffers = [
        (module, key, buffer, None if buffer is None else buffer.clone())
        for module in model.modules()
        for key, buffer in module._buffers.items()
    ]

    call_ranges: dict[str, list[range]] = {}

    def run_forward(inputs: list[Tensor]) -> list[Tensor]:
        nodes = get_proxy_mode().tracer.graph.nodes  # type: ignore[union-attr]
        start_indices: list[int] = []

        def record_call_range(name: str, *_: Any) -> None:
            call_ranges.setdefault(name, []).append(range(start_indices.pop(), len(nodes)))

        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_: start_indices.append(len(nodes))))
                    hooks.enter_context(module.register_forward_hook(functools.partial(record_call_range, name)))
            return collect_tensors((forward or model)(*args, **kwargs))

    try:
        with (
            isolate_forward(model),
            override_config(model, "use_cache", False),
            torch._dynamo.config.patch(error_on_nested_fx_trace=False),
            # Otherwise each node creates a FakeTensorMode for its fake tensor, which takes half of the tracing time.
            torch._guards.tracing(torch._guards.TracingContext(FakeTensorMode())),
        ):
            # The private flag allows `if x.sum() > 0` and `.item()`; tests/passes/test_capture.py covers it.
            traced = make_fx(run_forward, pre_dispatch=pre_dispatch, _error_on_data_dependent_ops=False)(
                collect_tensors((args, kwargs))
            )
    finally:
        for module, key, buffer, values in buffers:
            module._buffers[key] = buffer
            if buffer is not None and values is not None and not buffer.equal(values):
                buffer.data.copy_(values)
    names_by_id = {id(tensor): name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
    tensor_names = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        tensor = fx.graph_module._get_attr(traced, str(node.target))
        if id(tensor) in names_by_id:
            tensor_names[node], node.meta["val"] = names_by_id[id(tensor)], tensor
    return CapturedGraph(traced.graph, tensor_names, call_ranges, traced)


def describe_graph(captured: CapturedGraph) -> tuple[str, list[Tensor]]:
    """Return the ``captured`` graph as text, and its tensor constants other than the model's parameters and buffers."""
    nodes = [node for node in captured.graph.find_nodes(op="get_attr") if node not in captured.tensor_names]
    constants = [fx.graph_module._get_attr(captured.graph_module, str(node.target)) for node in nodes]
    return re.sub(r" at 0x[0-9a-f]+", "", str(captured.graph)), collect_tensors(constants)


def _copy_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value if callable(value) else copy.deepcopy(value)


def get_node_tensor(node: Any) -> Tensor | None:
    """Return a tensor, usually fake, with the shape and strides of the output of ``node``, or None."""
    tensor = node.meta.get("val") if isinstance(node, fx.Node) else None
    return tensor if isinstance(tensor, Tensor) else None
