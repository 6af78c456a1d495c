"""Named patterns, and their lowering to layouts."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from astra_fx.sparsity.counting import count_nonzeros
from astra_fx.sparsity.layouts import Axes, IncompatibleShapeError, Layout, PatternType

PATTERN_HELP = (
    "use N:M such as '2:4', or a sparsity such as '90%' (in each layer), '90%/global', '90%/row', '90%/4x4' "
    "(blocks) or '50%/channel'"
)
DEFAULT_PATTERN = "2:4"
AUTO_PATTERN = "auto"


def is_auto_pattern(pattern: object) -> bool:
    """Return whether ``pattern`` asks `prune` to choose each layer's pattern and width."""
    return isinstance(pattern, str) and pattern.strip().lower() == AUTO_PATTERN


@dataclass(frozen=True)
class Pattern:
    """A sparsity pattern that is independent of the weight's shape. Create one with `Pattern.parse`."""

    name: str
    density: float
    scope: int | Literal["row", "layer", "global"]
    """The weights ranked together: this many consecutive inputs, one output's inputs, one matrix, or all matrices."""
    block: tuple[int, int] | Literal["channel"] = (1, 1)
    """The ``(out, in)`` shape of the weights that are pruned together, or all weights of one output."""

    @classmethod
    def parse(cls, name: str | Pattern | None) -> Pattern:
        """Parse a ``name`` such as ``"2:4"`` (keep 2 of every 4) or ``"90%"`` (sparsity per layer). None is 2:4."""
        name = DEFAULT_PATTERN if name is None else name
        if isinstance(name, Pattern):
            return name
        if not isinstance(name, str):
            raise TypeError(f"{name!r} is not a pattern: {PATTERN_HELP}")
        text = " ".join(name.lower().split())
        if match := re.fullmatch(r"([0-9]{1,9}) ?: ?([0-9]{1,9})", text):
            kappa, group_size = map(int, match.groups())
            if not 0 < kappa < group_size:
                raise ValueError(f"pattern {name!r}: N:M keeps N of every M weights, so it needs 0 < N < M")
            return cls(f"{kappa}:{group_size}", kappa / group_size, group_size)
        block_regex = "[1-9][0-9]{0,8}x[1-9][0-9]{0,8}"
        match = re.fullmatch(rf"([0-9]+(?:\.[0-9]+)?) ?%(?: ?/ ?(global|row|channel|{block_regex}))?", text)
        if not match:
            raise ValueError(f"unknown pattern {name!r}: {PATTERN_HELP}")
        text = text.replace(" ", "")
        density = 1 - float(match[1]) / 100
        suffix = match[2] or "layer"
        if not 0 < density < 1:
            raise ValueError(f"pattern {name!r}: expected a sparsity strictly between 0% and 100%")
        if suffix == "channel":
            return cls(text, density, "layer", "channel")
        if "x" in suffix:
            row_count, column_count = map(int, suffix.split("x"))
            return cls(text, density, "layer", (row_count, column_count))
        return cls(text, density, suffix)  # type: ignore[arg-type]

    @property
    def pattern_type(self) -> Literal["n:m", "ratio"]:
        """``"n:m"`` for a name such as ``"2:4"``, and ``"ratio"`` for one such as ``"90%"``."""
        return "n:m" if isinstance(self.scope, int) else "ratio"

    def to_layout(self, axes: Axes) -> Layout:
        """Return the layout for a weight with ``axes``, or raise `IncompatibleShapeError`.

        For a global pattern, kappa covers this weight only; `pool_layouts` computes the shared budget.
        """
        shape = axes.shape
        has_trailing_inputs = axes.is_conv or (axes.is_per_head and axes.reduce_dim)
        input_dims = list(range(1, len(shape))) if has_trailing_inputs else [axes.reduce_dim]
        block_shape, scope_shape = [1] * len(shape), [1] * len(shape)
        if self.block == "channel":
            for dim in input_dims:
                block_shape[dim] = shape[dim]
        else:
            block_shape[axes.output_dim], block_shape[axes.reduce_dim] = self.block
        if isinstance(self.scope, int):
            scope_shape[axes.reduce_dim] = self.scope
        for dim, dim_name in ((axes.reduce_dim, "in_features"), (axes.output_dim, "out_features")):
            if shape[dim] % (divisor := block_shape[dim] * scope_shape[dim]):
                raise IncompatibleShapeError(
                    f"cannot be {self.name}: {dim_name}={shape[dim]} is not a multiple of {divisor}"
                )
        if not isinstance(self.scope, int):
            all_dims = list(range(len(shape)))
            layer_dims = [*input_dims, axes.output_dim] if axes.is_stack else all_dims
            for dim in {"row": input_dims, "layer": layer_dims, "global": all_dims}[self.scope]:
                scope_shape[dim] = shape[dim] // block_shape[dim]
        scope_size = math.prod(scope_shape)
        kappa = self.compute_kappa(scope_size)
        if self.scope != "global" and not 0 < kappa < scope_size:
            raise IncompatibleShapeError(f"cannot be {self.name}: it would keep {kappa} of {scope_size}")
        layout = Layout.from_view(self.name, shape, shape, block_shape, scope_shape, kappa)
        return dataclasses.replace(layout, pattern_type=self.pattern_type)

    def pool_layouts(self, layouts: Sequence[Layout], pool_name: str) -> list[Layout]:
        """Return the ``layouts`` of a global pattern as the parts of pool ``pool_name``, with one shared kappa."""
        scope_size = sum(layout.tile_shape[1] for layout in layouts)
        kappa = self.compute_kappa(scope_size)
        if not 0 < kappa < scope_size:
            raise ValueError(f"pattern {self.name!r} would keep {kappa} of the {scope_size} selected weights")
        return [
            dataclasses.replace(layout, kappa=kappa, pool=pool_name, part=part) for part, layout in enumerate(layouts)
        ]

    def compute_kappa(self, scope_size: int) -> int:
        """Return the number of blocks to keep in a scope of ``scope_size`` blocks."""
        return math.floor(self.density * scope_size + 1e-6)


def is_likely_sparse(weight: Tensor, pattern: Pattern) -> bool:
    """Return whether ``weight`` has at least half the zeros that ``pattern`` requires.

    An all-zero weight is excluded, because it is zero-initialized rather than masked.
    """
    return 0 < count_nonzeros(weight) <= weight.numel() * (1 + pattern.density) / 2


@functools.lru_cache(maxsize=256)
def infer_pattern_type(name: str) -> PatternType:
    """Return the `Layout.pattern_type` of a stored layout from its ``name``."""
    try:
        return Pattern.parse(name).pattern_type
    except ValueError:
        return "spec"
