"""The sparse training step, its schedule and its optimizer hooks. This package does not depend on FX."""

from astra_fx.runtime.schedule import Settings
from astra_fx.runtime.sparsifiers import (
    AlphaController,
    ASTRASparsifier,
    EMAController,
    IHTSparsifier,
    LambdaController,
)

__all__ = ["ASTRASparsifier", "AlphaController", "EMAController", "IHTSparsifier", "LambdaController", "Settings"]
