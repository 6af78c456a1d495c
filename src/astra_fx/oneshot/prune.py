"""One-shot pruning of a pretrained model from calibration data.

It has four stages: resolve the plan, change the basis, allocate shared budgets, and run the sequential pipeline.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.model_calls import ProgressCallback
from astra_fx._utils.snapshot import ModelSnapshot, discard_changes
from astra_fx.calibration.activation_norms import compute_input_norms
from astra_fx.calibration.context import Calibration
from astra_fx.model.lora import exempt_trained_adapters
from astra_fx.model.module_swap import register_swap_hooks
from astra_fx.model.plan import Plan, get_plan, get_sparse_names, is_convolutional, serialize_plan, set_trace_status
from astra_fx.model.rotated import sync_rotation_state
from astra_fx.model.weight_access import check_model_weights, get_weight_values
from astra_fx.oneshot.accuracy_control import AccuracyController, NotAccepted
from astra_fx.oneshot.allocation import allocate_budgets
from astra_fx.oneshot.layer import create_solver
from astra_fx.oneshot.permutation import permute_channels
from astra_fx.oneshot.resume_cache import ResumeCache, compute_fingerprint
from astra_fx.oneshot.rotation import RotationPlan, plan_rotations
from astra_fx.oneshot.sequential_pipeline import SequentialPipeline, run_pipeline
from astra_fx.oneshot.solvers.admm import AdmmSolver
from astra_fx.oneshot.target_pruner import Objective, PruningJob
from astra_fx.passes.capture import CapturedGraph, describe_graph
from astra_fx.planning.resolve import check_plan_not_empty, get_existing_plan, merge_plans, resolve_plan
from astra_fx.planning.selection import Selection
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.reporting.measure import build_report
from astra_fx.reporting.reports import Report
from astra_fx.runtime.sparse_module import detach_searches, get_searches, get_step_callbacks
from astra_fx.verification.result import verify_by_plan

DEFAULT_TUNE_EPOCHS = 2


@dataclass(frozen=True, kw_only=True)
class PruneConfig:
    """The configuration of a pruning run. The fields are the arguments of `prune`."""

    selection: Selection
    method: str = "astra"
    options: dict[str, Any] = field(default_factory=dict)
    correction: float | None = None
    tune: int = DEFAULT_TUNE_EPOCHS
    permute: bool = False
    rotate: int | None = None
    device: torch.device | None = None
    journal: PathLike | None = None

    def __post_init__(self) -> None:
        create_solver(self.method, self.options)
        if self.correction is not None and not 0 <= self.correction <= 1:
            raise ValueError(f"correction: expected a fraction between 0 and 1, got {self.correction}")
        if operator.index(self.tune) < 0:
            raise ValueError(f"tune: expected a non-negative epoch count, got {self.tune}")
        if self.rotate is not None and operator.index(self.rotate) < 2:
            raise ValueError(f"rotate: expected a block size of at least 2, such as 64, got {self.rotate}")

    def create_job(self, model: nn.Module, plan: Plan) -> PruningJob:
        """Return the job that prunes ``model`` according to ``plan``, without an allocation or rotations."""
        job = PruningJob(
            model=model,
            plan=plan,
            solve=create_solver(self.method, self.options),
            objective=Objective.LAYER,
            correction=0.0,
        )
        if self.method != "astra":
            return job
        correction = _get_default_correction(plan) if self.correction is None else self.correction
        return dataclasses.replace(
            job, objective=Objective.TARGET, correction=correction, tune_epochs=self.tune, tunes_affine_parameters=True
        )


def _get_default_correction(plan: Plan) -> float:
    """Return 1 for a mostly convolutional ``plan``, and 0.5 otherwise: full correction overfits in a transformer."""
    return 1.0 if is_convolutional(plan) else 0.5


def run_pruning(
    config: PruneConfig,
    calibration: Calibration,
    *,
    recover: Callable[[], object] | None = None,
    accept: Callable[[nn.Module], bool] | None = None,
    metric: Callable[[nn.Module], float] | None = None,
    progress: ProgressCallback | None = None,
) -> Report:
    """Prune ``calibration.model`` according to ``config``, and return the report.

    ``recover`` may fine-tune the fully pruned model before ``accept`` is called. For the other arguments, see
    `prune`.
    """
    model = calibration.model
    summary: dict[str, Any] = {"method": config.method}

    def run_callback(callback: Callable[[nn.Module], Any]) -> Any:
        with discard_changes(model) if accept else contextlib.nullcontext():
            return callback(model)

    if metric:
        summary["dense_metric"] = float(run_callback(metric))
    start_time = time.perf_counter()
    with (
        _roll_back_on_error(model, parameter_values=config.permute or bool(recover))
        if accept
        else contextlib.ExitStack() as rollback
    ):
        pipeline, captured, names = _prepare_pipeline(config, calibration, summary)
        if controller := AccuracyController(calibration, captured, pipeline.job, names) if accept and names else None:
            rollback.callback(sync_rotation_state, model)
            rollback.callback(controller.restore_dense_weights)
        try:
            with calibration.enter_eval_mode():
                run_pipeline(pipeline, captured, names, progress)
        finally:
            sync_rotation_state(model)
        set_trace_status(model, "traced")
        exempt_trained_adapters(model)
        if recover:
            recover()
        if accept and controller:
            summary["trials"] = controller.find_accepted_model(accept, metric)
        elif accept and not run_callback(accept):
            raise NotAccepted(
                "accept returned False, and the model is sparse already, so no dense weights can be restored"
            )
        register_swap_hooks(model)
        summary["seconds"] = time.perf_counter() - start_time
        if metric:
            summary["sparse_metric"] = float(run_callback(metric))
        report = build_report(model, get_plan(model))
    return dataclasses.replace(report, summary=summary | report.summary)


def _prepare_pipeline(
    config: PruneConfig, calibration: Calibration, summary: dict[str, Any]
) -> tuple[SequentialPipeline, CapturedGraph, list[str]]:
    """Run the first three stages, and return the pipeline, the graph and the names of the weights to prune."""
    model, captured, cache = calibration.model, calibration.capture_graph(), None
    plan, names = _resolve_pruning_plan(model, config.selection, captured)
    if config.device and (
        len({parameter.device for parameter in model.parameters()}) > 1 or hasattr(model, "_hf_hook")
    ):
        raise ValueError(
            f"device={config.device} requires a model on a single device, but it is spread over devices; omit device"
        )
    rotations = plan_rotations(model, captured, plan, names, config.rotate) if config.rotate else RotationPlan()
    if config.journal is not None:
        cache = ResumeCache(config.journal, compute_cache_key(config, calibration, captured, plan))
    detach_searches(model)
    with calibration.enter_eval_mode():
        if config.permute and names == get_sparse_names(plan):
            summary["permuted_groups"] = permute_channels(model, captured, plan, compute_input_norms(calibration, plan))
        allocation = allocate_budgets(calibration, plan, names, masks={})
    job = dataclasses.replace(config.create_job(model, plan), allocation=allocation, rotations=rotations)
    return SequentialPipeline(job, calibration, config.device, cache), captured, names


def compute_cache_key(config: PruneConfig, calibration: Calibration, captured: CapturedGraph, plan: Plan) -> str:
    """Return a digest of every input of the result. The graph covers module attributes, such as a norm's epsilon."""
    with calibration.enter_eval_mode():
        norms = compute_input_norms(calibration, plan) if calibration.has_opaque_forward else None
    return compute_fingerprint(
        repr(dataclasses.replace(config, journal=None, device=None)),
        serialize_plan(plan),
        calibration.get_statistics_source().samples,
        norms,
        describe_graph(captured),
        [*calibration.model.parameters(), *calibration.model.buffers()],
    )


@contextlib.contextmanager
def _roll_back_on_error(model: nn.Module, *, parameter_values: bool) -> Iterator[contextlib.ExitStack]:
    """On an error, run the yielded stack's callbacks, then restore the modules and buffers of ``model``.

    With ``parameter_values``, the values of all parameters are restored too.
    """
    if get_searches(model) or get_step_callbacks(model):
        raise ValueError("accept requires a model with no active search, but sparsify is active; call finalize first")
    with contextlib.ExitStack() as rollback:
        rollback.callback(ModelSnapshot(model, parameter_values=parameter_values).restore_state)
        yield rollback
        rollback.pop_all()


def _resolve_pruning_plan(model: nn.Module, selection: Selection, captured: CapturedGraph) -> tuple[Plan, list[str]]:
    """Return the plan, and the names of its sparse weights that do not yet satisfy their pattern."""
    for callback in get_step_callbacks(model):
        callback.complete_plan(captured)
    existing_plan = get_plan(model)
    plan = get_existing_plan(model, selection)
    if plan is None:
        pruned_names = verify_by_plan(existing_plan, functools.partial(get_weight_values, model)).sparse
        plan = merge_plans(
            model, selection, resolve_plan(model, selection, analyze_weights(model, captured)), pruned_names
        )
    check_plan_not_empty(plan)
    check_model_weights(model, plan)
    verified = verify_by_plan(plan, model.get_parameter).sparse
    plan |= {name: plan[name].with_stats(existing_plan[name].stats) for name in verified.keys() & existing_plan.keys()}
    return plan, [name for name in get_sparse_names(plan) if name not in verified]


def solve_weights(
    calibration: Calibration,
    captured: CapturedGraph,
    plan: Plan,
    names: Collection[str],
    *,
    masks: Mapping[str, Tensor] | None = None,
    tune: int = DEFAULT_TUNE_EPOCHS,
    progress: ProgressCallback | None = None,
) -> Plan:
    """Prune the weights ``names`` of ``plan`` with ASTRA's defaults, and return the updated plan.

    A weight in ``masks`` is refitted on that support. ``tune`` and ``progress`` are as for `prune`.
    """
    with calibration.enter_eval_mode():
        job = PruningJob(
            model=calibration.model,
            plan=plan,
            solve=AdmmSolver(),
            objective=Objective.TARGET,
            correction=_get_default_correction(plan),
            tune_epochs=tune,
            allocation=allocate_budgets(calibration, plan, names, masks or {}),
        )
        return run_pipeline(SequentialPipeline(job, calibration), captured, names, progress)
