"""The method's components under their published names. They use the same searches as `sparsify`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from astra_fx.model.weight_stats import Certificate
from astra_fx.runtime.astra import AstraSearch
from astra_fx.runtime.baselines import IhtSearch
from astra_fx.runtime.optimizer_hooks import call_after_backward
from astra_fx.runtime.optimizer_state import ParamGroup, get_groups_by_param_id
from astra_fx.runtime.parameter_handle import ParameterHandle
from astra_fx.runtime.schedule import Settings
from astra_fx.runtime.search import Search
from astra_fx.sparsity.sparsekit_specs import Keep


class EMAController:
    """The gradient average: ``g = rho * g + (1 - rho) * gradient``."""

    def __init__(self, rho: float = 0.9) -> None:
        self.rho = rho


class AlphaController:
    """The alpha in ``|g - alpha * w|``: a number, or a tensor that broadcasts over the parameter."""

    def __init__(self, default: float | Tensor = 1.0) -> None:
        self.default = default
        self._alphas_by_parameter: dict[Tensor, float | Tensor] = {}

    def set(self, spec: Any, alpha: float | Tensor) -> None:
        """Set the ``alpha`` of ``spec``, a sparsekit ``BlockSpec`` or a parameter."""
        self._alphas_by_parameter[_get_parameter(spec)] = alpha

    def get(self, spec: Any) -> float | Tensor:
        """Return the alpha of ``spec``, a ``BlockSpec`` or a parameter."""
        return self._alphas_by_parameter.get(_get_parameter(spec), self.default)


def _get_parameter(spec: Any) -> Tensor:
    return spec if isinstance(spec, Tensor) else spec.view.param


class LambdaController:
    """Tracks lambda at a constant rate ``beta``, or, in the mode ``"RM"``, at the published ``1 / (t + 100)``.

    The mode defaults to ``"constant"`` if ``beta`` is given.
    """

    def __init__(self, *, beta: float | None = None, mode: Literal["constant", "RM"] | None = None) -> None:
        if mode not in (None, "constant", "RM") or (mode == "RM" and beta is not None):
            raise ValueError(
                f"expected mode=None or 'constant', or mode='RM' without beta, got mode={mode!r}, beta={beta!r}"
            )
        is_constant = mode == "constant" or beta is not None
        self.beta: float | Literal["published"] = (0.01 if beta is None else beta) if is_constant else "published"
        self._searches: dict[int, AstraSearch] = {}

    def get(self, group: Any) -> Tensor:
        """Return the lambda of each scope in ``group``, one of the sparsifier's groups, as a flat tensor."""
        return self._searches[id(group)].get_lambdas().flatten()


class _ControlledAstraSearch(AstraSearch):
    alphas: AlphaController

    def get_alpha(self, weight: ParameterHandle) -> float | Tensor:
        return self.alphas.get(weight.parameter)


class _Sparsifier:
    def __init__(
        self,
        method: type[Search],
        groups: Sequence[Any],
        kappas: Sequence[int],
        optimizer: Optimizer,
        settings: Settings,
    ) -> None:
        if len(groups) != len(kappas):
            raise ValueError(f"kappas: expected one for each of the {len(groups)} groups, got {len(kappas)}")
        self.groups, self.kappas, self.optimizer = list(groups), list(kappas), optimizer
        self.searches: list[Any] = []
        for index, (group, kappa) in enumerate(zip(groups, kappas, strict=True)):
            name = getattr(group, "name", None) or f"group {index}"
            weights = [
                ParameterHandle(name, {"": tensor}, "", layout)
                for tensor, layout in Keep(group, kappa).to_layouts(name)
            ]
            self.searches.append(method(weights, settings, None))
        Search.share_step_cost(self.searches)
        self._get_search_groups()
        optimizer.register_step_pre_hook(functools.partial(call_after_backward, self._run_pre_step_hook))

    def _get_search_groups(self) -> list[tuple[Search, list[ParamGroup]]]:
        groups_by_param_id = get_groups_by_param_id(self.optimizer)
        for weight in (weight for search in self.searches for weight in search.weights):
            if id(weight.parameter) not in groups_by_param_id:
                raise ValueError(f"optimizer: expected its param_groups to contain the parameter of {weight.name}")
        return [
            (search, [groups_by_param_id[id(weight.parameter)] for weight in search.weights])
            for search in self.searches
        ]

    @torch.no_grad()
    def _run_pre_step_hook(self, *_: Any) -> None:
        for search, groups in self._get_search_groups():
            search.pre_step(self.optimizer, groups)

    @torch.no_grad()
    def step(self) -> None:
        """Call after ``optimizer.step()`` and before the gradients are cleared."""
        for search, groups in self._get_search_groups():
            search.post_step(self.optimizer, groups)

    @torch.no_grad()
    def freeze_support(self) -> None:
        """Apply the mask of the current support, and keep it fixed in later steps."""
        for search in self.searches:
            search.freeze_masks(search.compute_support())

    def unfreeze(self) -> None:
        """Allow the support to change again."""
        for search in self.searches:
            search.state.frozen = False

    def state_dict(self) -> dict[str, Any]:
        """Return the searches' state, to be saved with the optimizer's."""
        return {str(index): search.state_dict() for index, search in enumerate(self.searches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the ``state`` that `state_dict` returned."""
        for index, search in enumerate(self.searches):
            search.load_state_dict(state[str(index)])


class ASTRASparsifier(_Sparsifier):
    """One ASTRA step for each call of `step`, with no warm-up and no freeze.

    ``groups`` are sparsekit ``ScopeSpec`` or ``ScopeCoupling`` objects. ``spare=False`` is the plain
    proximal step, and ``position`` interpolates the gauge as in `Settings`.
    """

    def __init__(
        self,
        groups: Sequence[Any],
        kappas: Sequence[int],
        lambdas: LambdaController,
        ema_grad: EMAController,
        alphas: AlphaController,
        optimizer: Optimizer,
        *,
        spare: bool = True,
        position: float = 0.0,
    ) -> None:
        settings = Settings(
            warmup=0.0,
            freeze=None,
            alpha=alphas.default,
            beta=lambdas.beta,
            position=position,
            spare=spare,
            rho=ema_grad.rho,
            every=1,
        )
        super().__init__(_ControlledAstraSearch, groups, kappas, optimizer, settings)
        self.lambdas, self.ema_grad, self.alphas = lambdas, ema_grad, alphas
        for group, search in zip(self.groups, self.searches, strict=True):
            search.alphas = alphas
            lambdas._searches[id(group)] = search

    @torch.no_grad()
    def certificates(self) -> list[Certificate | None]:
        """Return each group's certificate, as `report` shows it, or None before the first step."""
        return [search.compute_stats().certificate for search in self.searches]


class IHTSparsifier(_Sparsifier):
    """Keeps the kappa largest blocks of each scope at each call of `step`."""

    def __init__(self, groups: Sequence[Any], kappas: Sequence[int], optimizer: Optimizer) -> None:
        super().__init__(IhtSearch, groups, kappas, optimizer, Settings(warmup=0.0, freeze=None))
