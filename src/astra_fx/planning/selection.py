"""The ``pattern``, ``include`` and ``exclude`` arguments, and their matching against parameter names."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from astra_fx.model.plan import get_parameter_refs
from astra_fx.sparsity.layouts import Layout
from astra_fx.sparsity.patterns import Pattern
from astra_fx.sparsity.sparsekit_specs import to_keep_spec

Selectors = str | Iterable[str] | None


@dataclass(frozen=True)
class Selection:
    """The validated selection arguments. It refers to parameters by name, and holds no tensors."""

    patterns: dict[str, Pattern | None]
    layouts: dict[str, Layout]
    """The layouts of sparsekit specs, by parameter name."""
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    is_default: bool
    """Whether all three arguments are None, in which case the model's existing plan takes precedence."""

    @classmethod
    def from_arguments(cls, model: nn.Module, pattern: Any, include: Selectors, exclude: Selectors) -> Selection:
        """Validate ``pattern``, ``include`` and ``exclude`` against the parameter names of ``model``."""
        is_spec_list = isinstance(pattern, list | tuple) and all(map(to_keep_spec, pattern))
        entries = (
            pattern.items()
            if isinstance(pattern, Mapping)
            else [("*", item) for item in (pattern if is_spec_list else [pattern])]
        )
        names_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
        patterns, layouts = {}, {}
        for index, (selector, entry) in enumerate(entries):
            spec = to_keep_spec(entry)
            if spec is None:
                patterns[selector] = None if entry is None and selector != "*" else Pattern.parse(entry)
            for tensor, layout in spec.to_layouts(f"spec {index}") if spec else ():
                if id(tensor) not in names_by_id:
                    raise ValueError(
                        f"pattern: sparsekit spec {index} refers to a tensor of shape {list(tensor.shape)} "
                        "that is not a parameter of this model"
                    )
                layouts[names_by_id[id(tensor)]] = layout
        is_default = pattern is None and include is None and exclude is None
        selection = cls(
            patterns,
            layouts,
            _normalize_selectors("include", include),
            _normalize_selectors("exclude", exclude),
            is_default,
        )
        paths = {
            path for refs in get_parameter_refs(model).values() for path in _expand_paths(name for name, *_ in refs)
        }
        for selector in (*patterns, *selection.include, *selection.exclude) if paths else ():
            if not any(fnmatchcase(path, selector) for path in paths):
                suggestions = [f"*.{selector}"] if any(fnmatchcase(path, f"*.{selector}") for path in paths) else []
                suggestions = suggestions or difflib.get_close_matches(selector, paths, cutoff=0.4)
                hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
                raise ValueError(f"the selector {selector!r} matches no module or parameter with weights.{hint}")
        return selection

    def get_rejection_reason(self, aliases: list[str]) -> str | None:
        """Return why ``include`` or ``exclude`` rejects the weight with the names ``aliases``, or None."""
        if excluded := _find_matching_selectors(self.exclude, aliases):
            return f"excluded by {excluded[0]!r}"
        if self.include and not _find_matching_selectors(self.include, aliases):
            return "not included"
        return None

    def is_explicitly_dense(self, aliases: list[str]) -> bool:
        """Return whether ``exclude`` or a None pattern matches ``aliases``. Omission from ``include`` is not enough."""
        has_dense_pattern = _find_matching_selectors(self.patterns, aliases) and self.get_pattern(aliases) is None
        return bool(has_dense_pattern or _find_matching_selectors(self.exclude, aliases))

    def is_selected_by_name(self, aliases: list[str]) -> bool:
        """Return whether a selector without a trailing wildcard matches one of ``aliases`` or its parent module."""
        layer_paths = [path for alias in aliases for path in (alias, alias.rpartition(".")[0])]
        layer_selectors = (selector.removesuffix(".weight") for selector in (*self.include, *self.patterns))
        return any(
            fnmatchcase(path, glob) for glob in layer_selectors if not glob.endswith("*") for path in layer_paths
        )

    def get_pattern(self, aliases: list[str]) -> Pattern | None:
        """Return the pattern of the selector for ``aliases`` with the most literal characters; the last wins ties."""
        selectors = _find_matching_selectors(self.patterns, aliases)
        if not selectors:
            return None
        return self.patterns[max(reversed(selectors), key=lambda selector: len(selector.replace("*", "")))]


def _find_matching_selectors(selectors: Iterable[str], aliases: list[str]) -> list[str]:
    paths = _expand_paths(aliases)
    return [selector for selector in selectors if any(fnmatchcase(path, selector) for path in paths)]


def _normalize_selectors(argument_name: str, selectors: Selectors) -> tuple[str, ...]:
    globs = (selectors,) if isinstance(selectors, str) else tuple(selectors or ())
    if not all(isinstance(selector, str) for selector in globs):
        raise TypeError(
            f"{argument_name}: expected globs on module or parameter names, such as '*.mlp.*', got {globs!r}"
        )
    if argument_name == "include" and selectors is not None and not globs:
        raise ValueError(
            f"include is empty: expected at least one glob, or None to select every layer, got {selectors!r}"
        )
    return globs


def _expand_paths(names: Iterable[str]) -> list[str]:
    """Return ``names`` and the paths of all their ancestor modules."""
    return [".".join(parts[:end]) for parts in (name.split(".") for name in names) for end in range(1, len(parts) + 1)]
