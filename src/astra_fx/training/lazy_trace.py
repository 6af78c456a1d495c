"""Completes the plan by tracing the model's first batch."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from astra_fx._utils.model_calls import CallArgs, summarize_error
from astra_fx.model.dtensor_utils import is_dtensor
from astra_fx.model.plan import Plan, get_plan, set_plan, set_trace_status
from astra_fx.passes.capture import capture_graph
from astra_fx.planning.resolve import check_plan_not_empty, resolve_plan
from astra_fx.planning.rules import WeightAnalysis
from astra_fx.planning.selection import Selection
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.runtime.optimizer_hooks import StepCallback, get_active_callbacks
from astra_fx.runtime.sparse_module import ForwardHook
from astra_fx.training.attach import SearchConfig, attach_searches


class LazyTraceHook(StepCallback, ForwardHook):
    """Forward pre-hook that traces the first batch and completes the plan.

    Tracing is impossible inside ``torch.compile``. There the hook only stores a reference to the call, which adds no
    guard and no graph break, and the next optimizer step traces it.
    """

    def __init__(self, model: nn.Module, selection: Selection, config: SearchConfig, previous_plan: Plan) -> None:
        self.__setstate__({"selection": selection, "config": config, "previous_plan": previous_plan, "done": False})
        self.model_ref: Callable[[], nn.Module | None] = weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "selection": self.selection,
            "config": self.config,
            "previous_plan": self.previous_plan,
            "done": self.done,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self.selection: Selection = state["selection"]
        self.config: SearchConfig = state["config"]
        self.previous_plan: Plan = state["previous_plan"]
        """The sparse entries of an earlier plan, which the new plan extends."""
        self.done = state["done"]
        self.deferred_call: tuple[nn.Module, CallArgs] | None = None
        self.model_ref = lambda: None
        self.compiled_graphs: list[tuple[fx.GraphModule, list[Any]]] = []

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            if self.is_real_call(args):
                self.deferred_call = (module, (args, kwargs))
        elif not self.done:
            # Dynamo skips a frame that has no tensor operations, but would still compile its callees.
            torch.compiler.disable(self._trace_eager_call)(module, (args, kwargs))

    def _trace_eager_call(self, model: nn.Module, call: CallArgs) -> None:
        if self.is_real_call(call[0]):
            self._trace_call(model, call, is_eager=True)

    def complete_plan(self, captured: Any) -> None:
        if not self.done and (model := self.model_ref()) is not None:
            set_plan(model, self._build_plan(model, analyze_weights(model, captured)))

    def _build_plan(self, model: nn.Module, analyses: dict[str, WeightAnalysis]) -> Plan:
        plan = resolve_plan(model, self.selection, analyses)
        return plan | {name: entry for name, entry in self.previous_plan.items() if not plan.get(name, entry).layout}

    def run_deferred_work(self) -> None:
        """Trace the deferred call or, if there is none, the recorded dynamo graphs."""
        deferred_call, self.deferred_call = self.deferred_call, None
        if deferred_call and not self.done:
            self._trace_call(*deferred_call, is_eager=False)
        graphs, self.compiled_graphs = self.compiled_graphs, []
        if graphs and not self.done and (model := self.model_ref()) is not None:
            self._trace_compiled_graphs(model, graphs)

    @staticmethod
    def record_compiled_graph(graph: fx.GraphModule, inputs: list[Any]) -> None:
        """Store a dynamo ``graph`` for each model in it whose hook never runs, as when only a method is compiled."""
        input_ids = set(map(id, inputs))
        for hook in get_active_callbacks():
            if not isinstance(hook, LazyTraceHook) or hook.done:
                continue
            model = hook.model_ref()
            if model is not None and not input_ids.isdisjoint(map(id, model.parameters())):
                values = [value.node.hint if isinstance(value, torch.SymInt) else value for value in inputs]
                hook.compiled_graphs.append((fx.GraphModule(graph, copy.deepcopy(graph.graph)), values))

    def _trace_compiled_graphs(self, model: nn.Module, graphs: list[tuple[fx.GraphModule, list[Any]]]) -> None:
        """Infer missing axes from ``graphs``. Each may be any part of the forward pass, so it cannot find the head."""
        if any(map(is_dtensor, model.parameters())):
            return
        analyses = analyze_weights(model, None)
        for graph, inputs in graphs:
            parameters = [value if isinstance(value, nn.Parameter) else None for value in inputs]

            def run_graph(*args: Any, graph: fx.GraphModule = graph, parameters: list[Any] = parameters) -> Any:
                return graph(*(arg if param is None else param for param, arg in zip(parameters, args, strict=True)))

            args = tuple(value if param is None else None for param, value in zip(parameters, inputs, strict=True))
            traced = analyze_weights(model, capture_graph(model, (args, {}), run_graph))
            analyses |= {name: traced[name] for name in analyses if traced[name].axes and not analyses[name].axes}
        attach_searches(model, self._build_plan(model, analyses), self.config, swap_classes=False)
        set_trace_status(model, "completed from the compiled graph")

    def _trace_call(self, model: nn.Module, call: CallArgs, is_eager: bool) -> None:
        """Trace ``call`` and update the searches. Module classes and hooks change only if ``is_eager``."""
        self.done = True
        if any(map(is_dtensor, model.parameters())) or hasattr(model, "unshard"):
            set_trace_status(model, "not traced, as the model is sharded")
            check_plan_not_empty(get_plan(model))
            return
        try:
            captured = capture_graph(model, call)
        except Exception as error:
            status = f"the trace failed ({summarize_error(error)})"
            set_trace_status(model, status)
            warnings.warn(f"astra_fx: {status}; the plan is based on module types.", stacklevel=2)
            check_plan_not_empty(get_plan(model))
            return
        plan = self._build_plan(model, analyze_weights(model, captured))
        check_plan_not_empty(plan)
        attach_searches(model, plan, self.config, swap_classes=is_eager)
        set_trace_status(model, "traced")
