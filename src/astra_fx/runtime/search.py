"""The base class of all training methods: step counting, freezing, and the checkpoint state."""

from __future__ import annotations

import dataclasses
import json
import math
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from astra_fx.model import dtensor_utils
from astra_fx.model.weight_stats import StartMode, WeightStats
from astra_fx.runtime import compiler, history, sentinels, step
from astra_fx.runtime.masks import apply_mask, decode_tensor, encode_tensor, pack_mask, unpack_mask
from astra_fx.runtime.optimizer_state import ParamGroup, create_reader, get_learning_rate
from astra_fx.runtime.parameter_handle import ParameterHandle, ParameterPool
from astra_fx.runtime.schedule import Settings, get_shared_schedule
from astra_fx.runtime.state import STATE_VERSION, SearchState
from astra_fx.sparsity.scopes import MAX_PRUNED_NORM_RATIO

MIN_COMPILE_COST = 5e8
"""The product of weight count and step count from which compilation costs less than it saves."""
_MAX_IDLE_STEPS = 8
"""Steps without a gradient, as for an expert or a dropped layer, after which the schedule pauses."""
_SPARED_SCORE_SCALE = 2.0**30
_CALL_COST = 50_000
"""The overhead of one layer's eager calls, as an equivalent number of weights."""
_RELEASED_KEYS = ("average", "pruned")
"""The keys other than ``threshold`` that ``ParameterHandle.state`` can have in a checkpoint before the freeze."""


class Search:
    """The search for the support of one weight, or of a pool of weights.

    A weight's ``threshold`` is zero where it is spared, and infinite where `set_masks` has pruned it. Freezing
    replaces all of a weight's state with its ``packed_mask``.
    """

    method: ClassVar[str]
    state_class: ClassVar[type[SearchState]] = SearchState
    step_cost: int
    mask_gate: Tensor | None = None
    """A boolean scalar on the weights' device. If it is False, `apply_mask` leaves the weights unchanged."""

    def __init__(self, weights: Iterable[ParameterHandle], settings: Settings, steps: int | None) -> None:
        self.weights = ParameterPool(weights)
        self.settings = settings
        self.state = self.state_class()
        self.optimizer: weakref.ref[Optimizer] | None = None
        self.awaits_one_shot = False
        """Whether the weights train dense until one-shot pruning."""
        self._version_key: list[tuple[int, ...]] | None = None
        self._sentinel_index: tuple[int, ...] | None = None
        """The index of one pruned element of the first weight, if it is frozen and not sharded."""
        self.set_steps(steps)
        Search.share_step_cost([self])

    @staticmethod
    def share_step_cost(searches: Collection[Search]) -> None:
        """Set ``step_cost`` to the total over ``searches``, since one compilation serves all of them."""
        cost = sum(
            math.prod(weight.global_layout.shape) + _CALL_COST for search in searches for weight in search.weights
        )
        for search in searches:
            search.step_cost = cost

    @property
    def compiled(self) -> bool:
        """Whether the step is compiled. This depends on no timing, so a resumed run has the same rounding."""
        if self.settings.compile is None:
            return self.step_cost * max(self.steps or 0, self.state.step_count) >= MIN_COMPILE_COST
        return self.settings.compile

    def set_steps(self, steps: int | None) -> None:
        """Set the total number of steps of the run."""
        skips_warmup = self.state.initialization == StartMode.EARLY_SEARCH
        self.steps = steps
        self.schedule = get_shared_schedule(
            dataclasses.replace(self.settings, warmup=0.0) if skips_warmup else self.settings, steps
        )

    def set_initialization(self, initialization: StartMode | None) -> None:
        """Record the weights' ``initialization``, and update the schedule for it."""
        self.state.initialization = initialization and initialization.value
        self.awaits_one_shot = False
        self.set_steps(self.steps)

    @property
    def schedule_step(self) -> int:
        """The current step of the schedule."""
        return self.state.step_count - self.state.schedule_offset

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "optimizer": None, "awaits_one_shot": False, "_version_key": None, "mask_gate": None}

    def move_state_to_device(self) -> None:
        """Move the state tensors to the device of the weights."""
        for weight in self.weights:
            weight.get_packed_mask()
            for key in weight.state:
                weight.get_state_tensor(key)

    @property
    def phase(self) -> str:
        """``warm-up``, ``search`` or ``frozen``."""
        if self.state.frozen:
            return "frozen"
        return "search" if self.schedule_step > self.schedule.start_step and not self.awaits_one_shot else "warm-up"

    def is_frozen_between_samples(self) -> bool:
        """Return whether the search is frozen and samples no gradient in this step."""
        return self.state.frozen and self.state.step_count % self.schedule.threshold_interval != 0

    def pre_step(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """Called when the gradients are ready, before the step of ``optimizer``."""
        if not self.state.frozen:
            self.prepare_update(optimizer, groups)
        elif not create_reader(optimizer, None).elementwise:
            # Optimizers such as Muon would mix the gradient of pruned weights into the update of the kept ones.
            for weight in self.weights:
                if weight.parameter.grad is not None:
                    dtensor_utils.to_local(weight.parameter.grad).masked_fill_(self.get_pruned_mask(weight), 0)

    def post_step(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """Called once after each step of ``optimizer``. ``groups`` has the parameter group of each weight."""
        if all(map(get_learning_rate, groups)):
            self._advance_step(optimizer, groups)
        else:
            self.skip_update()
        if self.optimizer is None or self.optimizer() is not optimizer:
            self.optimizer = weakref.ref(optimizer)
        self._version_key = self.weights.get_version_key()

    def _advance_step(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        state, has_gradient = self.state, self.weights.has_gradient()
        state.step_count += 1
        state.update_count += has_gradient
        state.idle_steps = 0 if has_gradient else state.idle_steps + 1
        if state.frozen:
            self.apply_mask()
            return
        if has_gradient and not self.awaits_one_shot:
            self.apply_update(optimizer, groups)
        else:
            self.skip_update()
        if state.idle_steps > _MAX_IDLE_STEPS and self.schedule_step > self.schedule.start_step:
            # Pause the schedule while grad is None, so that the threshold scale does not increase without updates.
            state.schedule_offset += 1
        overdue = state.step_count >= self.schedule.deadline_step and has_gradient and not state.frozen
        if overdue and (masks := self.find_converged_mask()):
            self.freeze_masks(masks)
        if state.step_count % (self.schedule.search_steps // history.SAMPLE_COUNT or 1) == 0 and not state.frozen:
            self._record_history()

    def restart_if_modified(self, optimizer: Optimizer | None = None) -> Tensor | None:
        """Restart the search if the weights were modified externally and no longer match its state.

        In a step of ``optimizer``, a sentinel that is not on the host is returned unread, for `sentinels.gate_masks`.
        """
        self.mask_gate = None
        same_optimizer = optimizer is None or (self.optimizer is not None and self.optimizer() is optimizer)
        if same_optimizer and self._version_key == self.weights.get_version_key():
            if self._sentinel_index is None:
                return None
            sentinel = self.weights[0].values[self._sentinel_index]
            if optimizer is not None and not sentinels.is_on_host(sentinel):
                return sentinel
            if sentinel.is_meta or not sentinel:
                return None
        if self.state.frozen:
            if self.weights.compute_pruned_norm_ratio([~self.get_pruned_mask(weight) for weight in self.weights]) != 0:
                self.restart_search()
        elif self.is_stale():
            self.restart_search()
        self._version_key = self.weights.get_version_key()
        return None

    def is_stale(self) -> bool:
        """Return whether the state of an unfrozen search is inconsistent with its weights."""
        return False

    def restart_search(self) -> None:
        """Reset the state, except ``step_count`` and ``history``, and start the search at the current step."""
        step_count = self.state.step_count
        self.state = self.state_class(step_count=step_count, history=self.state.history)
        self.set_initialization(None)
        self.state.schedule_offset = max(0, step_count - self.schedule.start_step)
        self._sentinel_index = None
        for weight in self.weights:
            weight.state.clear()
            weight.packed_mask = None

    def _select_sentinel(self, keep_mask: Tensor) -> None:
        """Select one pruned element, which reveals most writes through ``.data``: those change no version counter."""
        if self.weights.shard_group is None:
            self._sentinel_index = sentinels.find_sentinel_index(keep_mask)

    def prepare_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """The method-specific part of `pre_step`."""

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """The method-specific part of `post_step`, for a step that updated the weights."""
        raise NotImplementedError

    def skip_update(self) -> None:
        """The method-specific part of `post_step`, for a step that did not update the weights."""

    def compute_stats(self) -> WeightStats:
        """Return the method-specific statistics for the report."""
        return self.state.stats

    def get_stats(self) -> WeightStats:
        """Return the result of `compute_stats`, with the initialization and the history."""
        samples = tuple(history.read_samples(self.state.history))
        return dataclasses.replace(self.compute_stats(), start_mode=self.state.initialization, history=samples)

    def get_mean_lambda(self) -> float:
        """Return the mean of the scopes' lambdas, or NaN for methods without lambda."""
        return float(self.compute_mean_lambda())

    def compute_mean_lambda(self) -> float | Tensor:
        """Return the mean lambda without synchronizing with the device."""
        return math.nan

    def get_thresholds(self, weight: ParameterHandle) -> Tensor:
        """Return the thresholds of ``weight`` at a learning rate of 1."""
        return weight.get_state_tensor("threshold", torch.bfloat16 if self.settings.spare else torch.float32)

    def get_pruned_mask(self, weight: ParameterHandle) -> Tensor:
        """Return a mask that is True for each of this rank's elements of ``weight`` that is not spared."""
        packed = weight.get_packed_mask()
        return self.get_thresholds(weight) != 0 if packed is None else unpack_mask(packed, weight.values.shape)

    def compute_support(self) -> list[Tensor]:
        """Return the current keep masks, which rank spared blocks first and then by magnitude."""
        scales = [torch.where(self.get_pruned_mask(weight), 1.0, _SPARED_SCORE_SCALE) for weight in self.weights]
        return self.weights.compute_topk_masks(
            [values.abs().float() * scale for values, scale in zip(self.weights.values, scales, strict=True)]
        )

    def find_converged_mask(self) -> list[Tensor] | None:
        """Return keep masks with a negligible pruned norm ratio, or None.

        The magnitude masks are a candidate too, since the values may have been loaded.
        """
        for compute_masks in (self.compute_support, self.weights.compute_magnitude_masks):
            if self.weights.compute_pruned_norm_ratio(masks := compute_masks()) <= MAX_PRUNED_NORM_RATIO:
                return masks
        return None

    def set_masks(self, masks: Sequence[Tensor]) -> None:
        """Zero all elements outside ``masks``, and store the masks for `apply_mask`."""
        self.mask_gate = None
        for weight, keep_mask in zip(self.weights, masks, strict=True):
            weight.packed_mask = None
            self.get_thresholds(weight).fill_(math.inf).masked_fill_(keep_mask, 0)
        self.apply_mask()

    def freeze_masks(self, masks: Sequence[Tensor]) -> None:
        """Fix the support to ``masks`` for the rest of the run."""
        self.state.stats = self.compute_stats()
        self.state.frozen = True
        self.set_masks(masks)
        self._record_history()
        self._select_sentinel(masks[0])
        self._release_if_final()
        self._version_key = self.weights.get_version_key()

    def _release_if_final(self) -> None:
        """Release a frozen search's state, except with ``settings.freeze=None``, where the caller may unfreeze it."""
        if self.state.frozen and self.settings.freeze is not None:
            self.release_state()

    def release_state(self) -> None:
        """Replace the search's tensors with bit masks."""
        for weight in self.weights:
            weight.packed_mask = pack_mask(self.get_pruned_mask(weight))
            weight.state.clear()

    def freeze_current_mask(self, initialization: StartMode) -> None:
        """Freeze the support of weights that were pruned outside this search, as ``initialization`` describes."""
        update_count = self.state.update_count
        self.restart_search()
        self.state.update_count = update_count
        self.set_initialization(initialization)
        self.freeze_masks(self.weights.compute_magnitude_masks())

    def apply_mask(self) -> None:
        """Zero the elements outside the support, which the optimizer may have updated."""
        for weight in self.weights:
            if (packed := weight.get_packed_mask()) is not None:
                apply_mask(weight.values, packed, compiled=self.compiled, gate=self.mask_gate)
            elif self.mask_gate is not None:
                weight.values.masked_fill_(self.get_pruned_mask(weight) & self.mask_gate, 0)
            else:
                self.shrink_weight(weight, step.ShrinkScalars(rate=1.0, dither=0.0))

    def shrink_weight(self, weight: ParameterHandle, shrink_scalars: step.ShrinkScalars) -> None:
        """Soft-threshold ``weight`` in place."""
        values = weight.values
        scalars = compiler.get_scalar_tensor(values.device, shrink_scalars)
        compiler.update_in_place(step.shrink_weight, values, self.get_thresholds(weight), scalars, self.compiled)

    def _record_history(self) -> None:
        first_weight = self.weights[0]
        has_pruned_blocks = self.settings.spare and self.phase != "warm-up"
        thresholds = self.get_thresholds(first_weight) if has_pruned_blocks else None
        history.record_sample(
            self.state.history, self.state.step_count, self.compute_mean_lambda(), first_weight.values, thresholds
        )

    @property
    def has_compact_checkpoint(self) -> bool:
        """False before the first step, where `state_dict` is the template that a distributed checkpoint loads into."""
        return self.weights[0].packed_mask is not None and self.state.step_count > 0

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and strings, which ``weights_only=True`` and distributed checkpoints accept.

        ``torch.distributed.checkpoint`` requires every key of the loading run, and equal shapes for tensors. A
        compact checkpoint therefore keeps all keys, with strings as values: ``threshold`` contains the full
        packed mask, which every rank has to gather.
        """
        progress = {"version": STATE_VERSION, **self._get_identity(), "steps": self.steps, **self.state.to_dict()}
        state: dict[str, Any] = {"progress": json.dumps(progress)}
        for index, weight in enumerate(self.weights):
            state |= {f"{key}_{index}": value for key, value in self._save_weight_state(weight).items()}
        return state

    def _save_weight_state(self, weight: ParameterHandle) -> Mapping[str, Tensor | str]:
        def distribute_tensor(tensor: Tensor) -> Tensor:
            return dtensor_utils.from_local_like(tensor, weight.parameter, weight.global_layout.shape)

        if weight.packed_mask is None:
            self.get_thresholds(weight)
            return {key: distribute_tensor(weight.get_state_tensor(key)) for key in weight.state}
        pruned = self.get_pruned_mask(weight)
        if not self.has_compact_checkpoint:
            return {"threshold": distribute_tensor(torch.where(pruned, math.inf, 0.0).bfloat16())}
        packed = pack_mask(dtensor_utils.gather_full_tensor(distribute_tensor(pruned.byte())).bool())
        return {"threshold": encode_tensor(packed), **dict.fromkeys(_RELEASED_KEYS, "")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the ``state`` that `state_dict` returned."""
        progress = json.loads(state["progress"])
        if progress["version"] not in range(1, STATE_VERSION + 1):
            raise ValueError(
                f"the optimizer's checkpoint has version {progress['version']}, expected 1 to {STATE_VERSION}: "
                "upgrade astra_fx"
            )
        for key, expected in self._get_identity().items():
            if progress[key] != expected:
                raise ValueError(
                    f"the optimizer's checkpoint has {key} {progress[key]!r} for {self.weights[0].name}, and "
                    f"this run has {expected!r}"
                )
        self.state = self.state.from_dict(progress)
        self.awaits_one_shot, self._version_key, self._sentinel_index = False, None, None
        self.set_steps(self.steps or progress["steps"])
        for index, weight in enumerate(self.weights):
            weight_state = {
                key.removesuffix(f"_{index}"): value for key, value in state.items() if key.endswith(f"_{index}")
            }
            weight.packed_mask = None
            if isinstance(weight_state["threshold"], str):
                pruned = unpack_mask(
                    decode_tensor(weight_state["threshold"], torch.uint8)[:, None], weight.global_layout.shape
                )
                weight.state, weight.packed_mask = (
                    {},
                    pack_mask(dtensor_utils.copy_local_shard(pruned, weight.parameter)),
                )
            else:
                weight.state = {
                    key: dtensor_utils.copy_local_shard(tensor, weight.parameter)
                    for key, tensor in weight_state.items()
                }
        self.load_method_state(state)
        if self.state.frozen:
            self._select_sentinel(~self.get_pruned_mask(self.weights[0]))
        self._release_if_final()

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        """The method-specific part of `load_state_dict`."""

    def _get_identity(self) -> dict[str, Any]:
        layouts = [[weight.global_layout.name, list(weight.global_layout.shape)] for weight in self.weights]
        return {"method": self.method, "pattern": layouts}
