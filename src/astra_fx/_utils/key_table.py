"""Explicit mappings from field names to stored keys, so that renaming a field cannot change a file format."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any


class KeyTable:
    """The stored key of each field of one record type.

    Args:
        format_name: The name of the record type in error messages.
        keys_by_field: The stored key of each field, in stored order.
        optional: The fields whose keys may be missing from stored data.
    """

    def __init__(self, format_name: str, keys_by_field: Mapping[str, str], optional: Collection[str] = ()) -> None:
        self.format_name = format_name
        self.keys_by_field = dict(keys_by_field)
        self._fields_by_key = {key: field for field, key in keys_by_field.items()}
        self._required_keys = {key for field, key in keys_by_field.items() if field not in optional}

    def to_stored(self, instance: Any) -> dict[str, Any]:
        """Return the field values of ``instance`` by stored key."""
        return {key: getattr(instance, field) for field, key in self.keys_by_field.items()}

    def from_stored(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of ``data`` by field name. Raise ValueError for an unknown or missing key."""
        if unknown_keys := [key for key in data if key not in self._fields_by_key]:
            raise ValueError(
                f"{self.format_name}: expected keys from {list(self._fields_by_key)}, got unknown keys {unknown_keys}"
            )
        if missing_keys := self._required_keys - data.keys():
            raise ValueError(f"{self.format_name}: missing keys {sorted(missing_keys)}, got {list(data)}")
        return self.rename_keys(data)

    def rename_keys(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return ``state`` with stored keys renamed to field names and other keys unchanged, for ``__setstate__``."""
        return {self._fields_by_key.get(key, key): value for key, value in state.items()}
