"""Converting the functional linear and convolution calls of an ``fx.GraphModule`` to module calls_by_path."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn

from astra_fx.model.architectures import CONVOLUTIONS
from astra_fx.passes.operators import LAYER_OPS, get_op_name

_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def convert_functional_nodes(model: nn.Module) -> None:
    """In each ``fx.GraphModule`` of ``model``, rewrite ``F.linear(x, self.fc.weight, self.fc.bias)`` to ``self.fc(x)``.

    Tracing reduces ``fc`` to a parameter container. It is replaced by a layer with the same parameters and keys,
    which can then become a sparse module. Convolutions are rewritten likewise.
    """
    for root in [module for module in model.modules() if isinstance(module, fx.GraphModule)]:
        calls_by_path: dict[str, list[tuple[fx.Node, dict[str, Any]]]] = {}
        for node in root.graph.nodes:
            if get_op_name(node) in LAYER_OPS:
                arguments = {**dict(zip(_CONV_ARGUMENTS, node.args, strict=False)), **node.kwargs}
                path, _, key = (_get_attribute_path(arguments["weight"]) or "").rpartition(".")
                if path and key == "weight":
                    calls_by_path.setdefault(path, []).append((node, arguments))
        for path, [(node, arguments), *others] in calls_by_path.items():
            if not others and (layer := _create_layer(root, path, get_op_name(node), arguments)):
                root.set_submodule(path, layer)
                with root.graph.inserting_after(node):
                    node.replace_all_uses_with(root.graph.call_module(path, (arguments["input"],)))
                attribute_nodes = [source for source in node.all_input_nodes if source.op == "get_attr"]
                root.graph.erase_node(node)
                for source in attribute_nodes:
                    if not source.users:
                        root.graph.erase_node(source)
                root.recompile()


def _get_attribute_path(argument: Any) -> str | None:
    return str(argument.target) if isinstance(argument, fx.Node) and argument.op == "get_attr" else None


def _create_layer(root: fx.GraphModule, path: str, op: str, arguments: dict[str, Any]) -> nn.Module | None:
    """Return a layer that is equivalent to calling ``op`` with ``arguments`` on the container at ``path``, or None."""
    container, bias = root.get_submodule(path), arguments.get("bias")
    weight, bias_parameter = container._parameters.get("weight"), container._parameters.get("bias")
    options = {name: arguments[name] for name in _CONV_ARGUMENTS[3:] if name in arguments}
    is_container = type(container) is nn.Module and not (container._modules or container._buffers)
    if not is_container or weight is None or set(container._parameters) - {"weight", "bias"}:
        return None
    if (bias is None) != (bias_parameter is None) or (bias is not None and _get_attribute_path(bias) != f"{path}.bias"):
        return None
    if any(isinstance(option, fx.Node) for option in options.values()) or weight.dim() < 2:
        return None
    layer: nn.Module
    with torch.device("meta"):
        if op == "linear":
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        else:
            in_channels = weight.shape[1] * options.get("groups", 1)
            conv_class: Any = CONVOLUTIONS[weight.dim() - 3]
            layer = conv_class(in_channels, weight.shape[0], tuple(weight.shape[2:]), **options)
    layer.weight, layer.bias, layer.training = weight, bias_parameter, container.training  # type: ignore[assignment]
    return layer
