"""Removes dynamo's guards on the metadata of packed weights, which run Python for every layer on every call."""

from __future__ import annotations

from torch._guards import TracingContext

_WEIGHT = "._parameters['weight']"


def remove_packed_weight_guards() -> None:
    """Call this only for a graph that reads no `PackedTensor` itself.

    Each weight's class, shape and dtype stay guarded, as does its descriptor. Its data is an input of the graph.
    """
    if (context := TracingContext.try_get()) is None:
        return
    guards = context.guards_context.dynamo_guards.inner
    modules = {guard.name.removesuffix(".descriptor") for guard in guards if guard.name.endswith(".descriptor")}
    weights = {guard.name.removesuffix(".packed_data") for guard in guards if guard.name.endswith(".packed_data")}
    weights &= {module + _WEIGHT for module in modules}
    for guard in list(guards):
        weight, flatten_call, _ = guard.name.partition(".__tensor_flatten__()")
        if weight in weights and (flatten_call or guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH"):
            guards.discard(guard)
