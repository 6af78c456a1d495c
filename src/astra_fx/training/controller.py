"""Drives each search of a model through the states in `astra_fx.training.state_machine`.

A pretrained weight trains dense for a few steps while batches are recorded. It is then pruned in one shot and keeps
that support. A search that has not converged by its deadline is pruned in the same way.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from astra_fx.model.lora import has_masked_adapters
from astra_fx.model.process_group import RankGroup
from astra_fx.runtime.astra import AstraSearch
from astra_fx.runtime.baselines import FixedMaskSearch
from astra_fx.runtime.optimizer_hooks import OptimizerSearches, StepCallback
from astra_fx.runtime.optimizer_state import get_groups_by_param_id
from astra_fx.runtime.schedule import Settings
from astra_fx.runtime.search import Search
from astra_fx.runtime.search_registry import SearchHandle
from astra_fx.runtime.sparse_module import get_handles_by_name
from astra_fx.sparsity.counting import count_nonzeros
from astra_fx.training import state_machine
from astra_fx.training.attach import SearchConfig
from astra_fx.training.frameworks.detection import FrameworkDetector
from astra_fx.training.input_recorder import RecorderTree
from astra_fx.training.master_weights import MasterWeightDetector
from astra_fx.training.one_shot_scheduler import STALL_STEPS, OneShotScheduler
from astra_fx.training.state_machine import TrainingState, get_training_state


class SparseTrainingController(StepCallback):
    """Optimizer-step callback that selects each weight's start mode and triggers one-shot pruning.

    It is owned by the model, to which it keeps a weak reference.
    """

    def __init__(self, model: nn.Module, config: SearchConfig, pretrained: bool | None) -> None:
        recorders = RecorderTree(model)
        self.__setstate__(
            {"model": model, "config": config, "pretrained": pretrained, "recorders": recorders, "handles": []}
        )
        self.on_searches_changed()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "pretrained": self.pretrained,
            "recorders": self.recorders,
            "model": self._model_ref(),
            "handles": self.handles,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._model_ref: Callable[[], Any] = weakref.ref(state["model"])
        self.config: SearchConfig = state["config"]
        self.pretrained: bool | None = state["pretrained"]
        self.recorders: RecorderTree = state["recorders"]
        self.handles: list[SearchHandle] = state["handles"]
        self._scheduler = OneShotScheduler(self.recorders)
        self._framework_detector = FrameworkDetector()
        self._master_weight_detector = MasterWeightDetector()
        self._is_model_optimizer: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._has_lora = False
        self._is_mostly_pretrained: bool | None = None

    @property
    def searches(self) -> list[Search]:
        """The model's searches, without duplicates."""
        return [handle.search for handle in self.handles]

    @property
    def total_steps(self) -> int | None:
        """The number of optimizer steps in the run, or None if it is unknown."""
        return next((search.steps for search in self.searches if search.steps), None)

    def on_searches_changed(self) -> None:
        if (model := self._model_ref()) is not None:
            self.handles = list(dict.fromkeys(get_handles_by_name(model).values()))

    def get_unfinished_searches(self) -> list[Search]:
        """Return the searches that have yet to freeze, except those whose weights are not being trained."""
        if self.config.settings.freeze is None:
            return []
        return [
            search
            for search in self.searches
            if (state := get_training_state(search)) is not TrainingState.FROZEN
            and (state is TrainingState.AWAITING_ONE_SHOT or search.state.update_count)
        ]

    def is_sparse(self) -> bool:
        """Return whether a checkpoint saved now would have the run's final sparsity."""
        return not self.get_unfinished_searches()

    def warn_if_dense(self) -> None:
        """Warn about the trained weights that are still dense."""
        if names := [search.weights[0].name for search in self.get_unfinished_searches()]:
            warnings.warn(
                f"astra_fx: the run ends with {len(names)} weights still dense, such as {names[0]}, because their "
                "search has not converged. Continue training, or call finalize(model, data).",
                stacklevel=2,
            )

    def pre_step(self, optimizer: Optimizer, optimizer_searches: OptimizerSearches) -> None:
        model, scheduler = self._model_ref(), self._scheduler
        if model is None:
            return
        stepped_searches = {handle.search for handle, _ in optimizer_searches}
        self._master_weight_detector.check_step(self.searches, stepped_searches)
        if optimizer not in self._is_model_optimizer:
            self._register_optimizer(model, optimizer)
        if not self._is_model_optimizer[optimizer]:
            return
        is_trial = self._framework_detector.observe_step(optimizer, self)
        scheduler.step_count += self.recorders.input_buffer.flush_deferred_calls() and not is_trial
        for handle in self.handles:
            search = handle.search
            if get_training_state(search) is TrainingState.UNINITIALIZED:
                self._initialize_search(search, is_stepped=search in stepped_searches, is_trial=is_trial)
            handle.paused = is_trial and not (search.state.frozen or isinstance(search, FixedMaskSearch))
            if search in stepped_searches:
                scheduler.mark_search_active(search)

    def post_step(self, optimizer: Optimizer) -> None:
        model, scheduler, input_buffer = self._model_ref(), self._scheduler, self.recorders.input_buffer
        if model is None or not self._is_model_optimizer.get(optimizer):
            return
        scheduler.step_count = max([scheduler.step_count, *(search.state.step_count for search in self.searches)])
        is_trial, total_steps = self._framework_detector.is_trial, self.total_steps
        due_searches = scheduler.select_due_searches([] if is_trial else self.get_unfinished_searches(), total_steps)
        if due_searches:
            for search in scheduler.prune_ready_searches(model, optimizer, due_searches, total_steps):
                self._cancel_one_shot(search)
        input_buffer.is_recording = any(not search.state.frozen for search in due_searches)
        if not input_buffer.is_recording:
            input_buffer.clear_calls()
        if not is_trial and scheduler.step_count == total_steps:
            self.warn_if_dense()

    def _register_optimizer(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Inspect the model at the first step of ``optimizer``, when it has been wrapped, sharded and loaded."""
        is_model_optimizer = not get_groups_by_param_id(optimizer).keys().isdisjoint(map(id, model.parameters()))
        self._is_model_optimizer[optimizer] = is_model_optimizer
        if is_model_optimizer:
            self._scheduler.replicas = RankGroup.find_replicas(model)
            self._has_lora = has_masked_adapters(model)

    def _initialize_search(self, search: Search, *, is_stepped: bool, is_trial: bool) -> None:
        """Leave the UNINITIALIZED state once the weights are being trained, by a gradient or through LoRA."""
        weights, settings, run_step = search.weights, self.config.settings, self._scheduler.step_count
        is_lora_base = self._is_lora_base(search)
        if not (is_lora_base or (is_stepped and weights.has_gradient())):
            return
        is_automatic = self.config.search_class is AstraSearch and settings.warmup == Settings.warmup
        if (is_automatic or is_lora_base) and weights.is_exactly_sparse() and all(map(count_nonzeros, weights.values)):
            state_machine.freeze_existing_mask(search)
            return
        if is_trial:
            return
        if is_stepped and search.state.step_count == 0 and run_step > STALL_STEPS:
            # The weights were added to the optimizer in the middle of the run.
            search.state.step_count = run_step - 1
            search.state.schedule_offset = max(0, search.state.step_count - search.schedule.start_step)
        is_pretrained = self.pretrained
        if is_pretrained is None:
            is_pretrained = is_automatic and settings.freeze is not None and self._is_likely_pretrained(search)
        if is_pretrained or is_lora_base:
            state_machine.schedule_one_shot(search)
        else:
            state_machine.start_search(search)

    def _cancel_one_shot(self, search: Search) -> None:
        """Continue ``search`` without one-shot pruning, for which no calibration batches are available."""
        if get_training_state(search) is not TrainingState.AWAITING_ONE_SHOT:
            self._scheduler.disable_search_deadline(search)
        elif self._is_lora_base(search):
            raise RuntimeError(
                f"{search.weights[0].name} is dense and frozen under LoRA, and cannot be pruned from the training "
                "batches: pass data= to sparsify, before any sharding"
            )
        else:
            state_machine.fall_back_to_search(search)

    def _is_lora_base(self, search: Search) -> bool:
        return self._has_lora and not search.weights[0].parameter.requires_grad

    def _is_likely_pretrained(self, search: Search) -> bool:
        if self._is_mostly_pretrained is None:
            self._is_mostly_pretrained = sum(other.weights.count_pretrained_votes() for other in self.searches) > 0
        return search.weights.count_pretrained_votes(among_trained=self._is_mostly_pretrained) > 0
