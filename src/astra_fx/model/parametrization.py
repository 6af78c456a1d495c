"""Weights that ``weight_norm`` or ``spectral_norm`` store under another name, in torch's legacy or current API."""

from __future__ import annotations

import re

from torch import Tensor, nn

_SOURCE_NAME_REGEX = re.compile(r"(.*?)\.?(?:parametrizations\.weight\.original1?|weight_v|weight_orig)")


def get_parametrized_layer_path(name: str) -> str | None:
    """Return the path of the layer whose ``weight`` is computed from the parameter ``name``, or None."""
    match = _SOURCE_NAME_REGEX.fullmatch(name)
    return match[1] if match else None


def get_magnitude_name(model: nn.Module, name: str) -> str | None:
    """Return the name of ``g`` if ``name`` is ``v`` in ``weight_norm``'s ``g * v / |v|``, and otherwise None."""
    magnitude_name = re.sub("weight_v$", "weight_g", re.sub("original1$", "original0", name))
    return magnitude_name if magnitude_name != name and magnitude_name in dict(model.named_parameters()) else None


def rescale_magnitude(magnitude: Tensor, old_direction: Tensor, new_direction: Tensor) -> None:
    """Scale ``magnitude`` in place to preserve ``g / |v|`` when ``v`` changes from the old to the new direction."""
    old_norm, new_norm = (
        direction.detach().float().square().sum_to_size(magnitude.shape).sqrt()
        for direction in (old_direction, new_direction)
    )
    magnitude.detach().mul_((new_norm / old_norm).nan_to_num(1.0).to(magnitude))
