"""Importing this package registers the operators that a program from ``torch.export`` of an accelerated model calls."""

import astra_fx._compat.operators
import astra_fx.kernels.ops  # noqa: F401
