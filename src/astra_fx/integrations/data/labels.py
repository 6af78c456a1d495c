"""Parsing regression and class labels."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from astra_fx.integrations.data.sources import NamedClassIndex


class LabelError(ValueError):
    """An invalid label. The message is a predicate, to be appended to the example's location."""


def parse_score(label: Any) -> float:
    """Convert a regression label. Raises ValueError for NaN, which pandas writes for a missing value, and infinity."""
    if not math.isfinite(score := float(label)):
        raise ValueError("expected a finite number")
    return score


class LabelEncoder:
    """Maps a label to a class index. The label is an index, a name in ``id2label``, or a comma-separated synonym.

    Where class names are numbers too, the labels passed to `observe_label` decide between names and indices.
    """

    def __init__(self, id2label: Mapping[Any, str]) -> None:
        self.class_names = {int(index): _normalize_label(name) for index, name in id2label.items()}
        indices_by_synonym: dict[str, set[int]] = {}
        indices_by_full_name: dict[str, set[int]] = {}
        for index, name in self.class_names.items():
            indices_by_full_name.setdefault(name, set()).add(index)
            for synonym in name.split(","):
                indices_by_synonym.setdefault(synonym.strip(), set()).add(index)
        self._indices_by_name = indices_by_synonym | indices_by_full_name
        self._tables = [self._indices_by_name, {str(index): {index} for index in self.class_names}]
        self._consistent_tables = self._tables
        self._dataset_names_match = True

    def observe_label(self, label: Any) -> None:
        """Exclude each lookup table in which ``label``, or an element of it, is not a class."""
        for element in label if isinstance(label, list) else [label]:
            self._consistent_tables = [table for table in self._consistent_tables if _normalize_label(element) in table]
            if isinstance(element, NamedClassIndex):
                self._dataset_names_match &= _normalize_label(element.name) in self._indices_by_name

    def encode_label(self, label: Any) -> int:
        """Return the class index of ``label``. A dataset's class name takes precedence over its index.

        Raises:
            LabelError: Unless ``label`` matches exactly one class.
        """
        indices: set[int] = set()
        if isinstance(label, NamedClassIndex):
            indices.update(self._indices_by_name.get(_normalize_label(label.name), ()))
        if not (indices and self._dataset_names_match):
            tables = self._consistent_tables or self._tables
            indices.update(*(table.get(_normalize_label(label), ()) for table in tables))
        if len(indices) == 1:
            return min(indices)
        listed_indices = sorted(indices or self.class_names)[:10]
        classes = ", ".join(f"{index} ({self.class_names[index]})" for index in listed_indices)
        if indices:
            raise LabelError(
                f"has the label {label!r}, which may mean {classes}: use distinct, non-numeric names in id2label"
            )
        raise LabelError(f"has the label {label!r}, expected a class of id2label, such as {classes}")


def _normalize_label(label: Any) -> str:
    text = str(int(label) if isinstance(label, int) else label).replace("_", " ").strip().casefold()
    return re.sub(r"^(\d+)([.,]0+)?(e\+0+)?$", r"\1", text)  # pandas and spreadsheets write integers as floats.
